// Checks one graph's versions. Each table is scanned once, and each row is added to the hash of the version
// in its version column, so the cost does not depend on how the rows are spread over versions.
#include "db/chunks/chunk_refs.h"
#include "db/history/cells.h"
#include "db/integrity/checker.h"
#include "db/integrity/record_hash.h"

#include <inttypes.h>

typedef struct {
    RowHashers hashers;
    bool has_bad_lifetime, has_bad_weights;
} VersionCheck;

typedef struct {
    IntegrityChecker *checker;
    Arena *arena;
    const GraphHead *head;
    HashMap versions;             // by number; also those that only orphaned rows refer to
    VEC(int64_t) version_numbers; // the keys of `versions`
} GraphCheck;

#define REPORT_PROBLEM(self, version, ...) \
    check_report_add_problem((self)->checker->report, (self)->head->name, version, __VA_ARGS__)

static VersionCheck *get_version_check(GraphCheck *self, int64_t number) {
    HashMapEntry *entry = hash_map_get_or_add(&self->versions, HASH_KEY(number));
    if (!entry->value) {
        entry->value = CLONE(self->arena, &(VersionCheck){.hashers = row_hashers_new()}, 1);
        PUSH(self->arena, self->version_numbers, number);
    }
    return entry->value;
}

// Returns 0 for a value that is not an integer, although SQLite would convert it to one.
static int64_t get_column_integer(sqlite3_stmt *row, int column) {
    return sqlite3_column_type(row, column) == SQLITE_INTEGER ? sqlite3_column_int64(row, column) : 0;
}

static void hash_added_rows(GraphCheck *self, int index) {
    const RowTable *table = &row_tables[index];
    const char *sql = arena_printf(self->arena, "SELECT %s, %s FROM %s WHERE graph = ? ORDER BY %s",
                                   table->version, table->columns, table->name, table->key);
    sqlite3_stmt *row = connection_prepare(self->checker->connection, sql, "i", self->head->id);
    while (statement_fetch_row(row)) {
        cancellation_check();
        Hasher *hasher = &get_version_check(self, get_column_integer(row, 0))->hashers.added[index];
        for (int i = 1, count = sqlite3_column_count(row); i < count; i++)
            cell_hash_value(hasher, sqlite3_column_value(row, i));
    }
}

// The hashes cover the ids that ended in each version. That determines the rows, if a node's states do not
// overlap.
static void hash_ended_rows(GraphCheck *self, int index, uint32_t next_id) {
    const char *sql =
        arena_printf(self->arena, "SELECT id, born, died FROM %s WHERE graph = ? ORDER BY id, born",
                     row_tables[index].name);
    sqlite3_stmt *row = connection_prepare(self->checker->connection, sql, "i", self->head->id);
    int64_t id = 0;
    for (int64_t previous_id = 0, previous_valid_to = 0; statement_fetch_row(row); previous_id = id) {
        id = get_column_integer(row, 0);
        int64_t valid_from = get_column_integer(row, 1), valid_to = get_column_integer(row, 2);
        if (valid_from >= valid_to || (id == previous_id && valid_from < previous_valid_to))
            get_version_check(self, valid_from)->has_bad_lifetime = true;
        previous_valid_to = valid_to;
        if (valid_to == INT32_MAX) continue;
        RowHashers *hashers = &get_version_check(self, valid_to)->hashers;
        hasher_update(index == ROW_TABLE_NODES ? &hashers->ended_nodes : &hashers->ended_scopes, &id,
                      sizeof id);
    }
    if (id >= next_id)
        REPORT_PROBLEM(self, 0, "the graph would reuse the id %" PRId64 " of %s", id, row_tables[index].name);
}

static bool check_referenced_chunk(void *context, int64_t number, const Digest *chunk) {
    GraphCheck *self = context;
    const char *problem = integrity_check_chunk(self->checker, chunk);
    if (!problem) return true;
    VersionCheck *version = get_version_check(self, number);
    if (!version->has_bad_weights)
        REPORT_PROBLEM(self, number, "the weights %s %s", digest_to_hex(chunk).string, problem);
    version->has_bad_weights = true;
    return false;
}

// Returns the expected hash of version `number`. `parent_hash` is the expected hash of the previous version,
// so that an altered hash is not reported for the next version too.
static const char *check_version(GraphCheck *self, int64_t number, const char *parent_hash) {
    VersionCheck *version = get_version_check(self, number);
    Digest rows = row_hashers_finish(&version->hashers);
    sqlite3_stmt *row = connection_prepare(
        self->checker->connection,
        "SELECT expected, hash IN (expected, rechained) FROM (SELECT hash, " VERSION_HASH(
            PARENT_HASH) " AS expected, " VERSION_HASH("?4") " AS rechained FROM version_rows v WHERE graph "
                                                             "= ?1 AND version = ?2)",
        "iibt", self->head->id, number, HASH_KEY(rows), parent_hash);
    const char *hash = nullptr;
    while (statement_fetch_row(row)) {
        hash = bytes_copy(self->arena, statement_get_bytes(row, 0)).data;
        if (!sqlite3_column_int(row, 1) || version->has_bad_lifetime)
            REPORT_PROBLEM(self, number,
                           "the version's rows or audit record are not those that were committed");
    }
    return hash;
}

static void check_hash_chain(GraphCheck *self) {
    int64_t last = 0, head = self->head->version;
    const char *parent_hash = nullptr;
    HashMap recorded = hash_map_new(self->arena);
    sqlite3_stmt *row = connection_prepare(
        self->checker->connection, "SELECT version FROM version_rows WHERE graph = ? ORDER BY version", "i",
        self->head->id);
    for (; statement_fetch_row(row); self->checker->report->version_count++) {
        int64_t number = get_column_integer(row, 0);
        if (number > last + 1) REPORT_PROBLEM(self, last + 1, "the version is missing from the history");
        if (number > head)
            REPORT_PROBLEM(self, number, "the version lies beyond the graph's head, which is %" PRId64, head);
        if (number < 1) {
            REPORT_PROBLEM(self, 0, "the history has an entry without a valid number");
            continue;
        }
        hash_map_get_or_add(&recorded, HASH_KEY(number))->value = self;
        parent_hash = check_version(self, last = number, parent_hash);
    }
    if (last < head || !last) REPORT_PROBLEM(self, last + 1, "the version is missing from the history");
    EACH (number, self->version_numbers)
        if (!hash_map_get(&recorded, HASH_KEY(*number)))
            REPORT_PROBLEM(self, *number, "rows belong to a version that the history lacks");
}

void integrity_check_graph(IntegrityChecker *checker, const GraphHead *head, Arena *scratch) {
    GraphCheck self = {.checker = checker, .arena = scratch, .head = head, .versions = hash_map_new(scratch)};
    for (int i = 0; i < ROW_TABLE_COUNT; i++) hash_added_rows(&self, i);
    hash_ended_rows(&self, ROW_TABLE_SCOPES, head->next_scope);
    hash_ended_rows(&self, ROW_TABLE_NODES, head->next_node);
    chunk_refs_visit(checker->connection, head->id, 0, check_referenced_chunk, &self);
    check_hash_chain(&self);
    integrity_check_weight_references(checker, head, scratch);
    integrity_check_fork_reference(checker, head);
}
