#include "db/integrity/replay.h"

#include "db/history/cells.h"
#include "db/internal.h"

#include <stdlib.h>

typedef struct {
    StateKey key;
    int64_t valid_to;
} RowState;

// Iterates over the states of node_rows or scope_rows.
typedef struct {
    VEC(RowState) all;   // in order of `born`
    size_t next_index;   // in `all`, of the first state that was added after the current version
    VEC(RowState) valid; // at the current version
} StateCursor;

struct ReplayReader {
    Session *session;
    const GraphHead *head;
    Arena *arena, *scratch;
    StateCursor nodes, scopes;
    Digest *fingerprints; // by version; nullptr until they are needed
};

static void read_states(ReplayReader *reader, const RowTable *table, StateCursor *cursor) {
    const char *sql = arena_printf(
        reader->arena, "SELECT id, born, died FROM %s WHERE graph = ? ORDER BY born", table->name);
    sqlite3_stmt *row = connection_prepare(session_get_reader(reader->session), sql, "i", reader->head->id);
    while (statement_fetch_row(row))
        PUSH(reader->arena, cursor->all,
             (RowState){{sqlite3_column_int64(row, 0), sqlite3_column_int64(row, 1)},
                        sqlite3_column_int64(row, 2)});
}

ReplayReader *replay_open_reader(Session *session, const GraphHead *head, Arena *arena) {
    ReplayReader *reader = NEW(arena, ReplayReader);
    *reader =
        (ReplayReader){.session = session, .head = head, .arena = arena, .scratch = arena_new_child(arena)};
    read_states(reader, &row_tables[ROW_TABLE_NODES], &reader->nodes);
    read_states(reader, &row_tables[ROW_TABLE_SCOPES], &reader->scopes);
    return reader;
}

static int compare_ids(const void *left, const void *right) {
    return COMPARE(((const StateKey *)left)->id, ((const StateKey *)right)->id);
}

// Returns the keys of the states that are valid at `version`, in order of id.
static StateKeys advance_cursor(const ReplayReader *reader, StateCursor *cursor, int64_t version) {
    while (cursor->next_index < cursor->all.count &&
           cursor->all.items[cursor->next_index].key.valid_from <= version) {
        RowState state = cursor->all.items[cursor->next_index++];
        PUSH(reader->arena, cursor->valid, state);
    }
    StateKeys keys = {};
    EACH (state, cursor->valid) {
        if (state->valid_to <= version) continue;
        cursor->valid.items[keys.count] = *state;
        PUSH(reader->scratch, keys, state->key);
    }
    cursor->valid.count = keys.count;
    if (keys.count) qsort(keys.items, keys.count, sizeof *keys.items, compare_ids);
    return keys;
}

bool replay_lease_version(ReplayReader *reader, int64_t version, Lease **lease, Error *error) {
    TRY(pin_graph(reader->session, reader->head, error));
    arena_clear(reader->scratch);
    VersionStates states = {.version = version,
                            .nodes = advance_cursor(reader, &reader->nodes, version),
                            .scopes = advance_cursor(reader, &reader->scopes, version)};
    *lease = lease_acquire_empty(reader->session);
    return rows_load_states(reader->session, reader->head, &states, (*lease)->graph, error);
}

static void xor_digest(Digest *target, const Digest *digest) {
    for (size_t i = 0; i < sizeof target->bytes; i++) target->bytes[i] ^= digest->bytes[i];
}

// XORs the digest of each row of `table` into the versions in its columns `born` and `died`. `node_column`
// names the node whose state the row belongs to, or is nullptr if the table has `died` itself.
static void xor_row_digests(const ReplayReader *reader, const RowTable *table, const char *node_column) {
    const char *valid_to = node_column ? arena_printf(reader->arena,
                                                      "(SELECT died FROM node_rows WHERE graph = r.graph"
                                                      " AND id = r.%s AND born = r.born)",
                                                      node_column)
                                       : "died";
    const char *sql = arena_printf(reader->arena, "SELECT born, %s, %s FROM %s r WHERE graph = ?", valid_to,
                                   table->columns, table->name);
    // With a known key, a forger could choose rows whose digests cancel.
    Digest key = digest_generate_random();
    sqlite3_stmt *row = connection_prepare(session_get_reader(reader->session), sql, "i", reader->head->id);
    while (statement_fetch_row(row)) {
        cancellation_check();
        Hasher hasher = hasher_new();
        hasher_update(&hasher, &key, sizeof key);
        for (int i = 2; i < sqlite3_column_count(row); i++)
            cell_hash_value(&hasher, sqlite3_column_value(row, i));
        Digest digest = hasher_finish(&hasher);
        for (int i = 0; i < 2; i++) {
            int64_t version = sqlite3_column_int64(row, i);
            if (version > 0 && version <= reader->head->version)
                xor_digest(&reader->fingerprints[version], &digest);
        }
    }
}

// The fingerprint of a version is the XOR of the keyed digests of its rows.
static void compute_fingerprints(ReplayReader *reader) {
    reader->fingerprints = NEW_ARRAY(reader->arena, Digest, reader->head->version + 1);
    xor_row_digests(reader, &row_tables[ROW_TABLE_SCOPES], nullptr);
    xor_row_digests(reader, &row_tables[ROW_TABLE_NODES], nullptr);
    xor_row_digests(reader, &row_tables[ROW_TABLE_EDGES], "dst");
    xor_row_digests(reader, &row_tables[ROW_TABLE_TENSORS], "node");
    for (int64_t version = 1; version <= reader->head->version; version++)
        xor_digest(&reader->fingerprints[version], &reader->fingerprints[version - 1]);
}

bool replay_has_equal_rows(ReplayReader *reader, int64_t first_version, int64_t second_version) {
    MATCH(MIN(first_version, second_version) > 0 &&
          MAX(first_version, second_version) <= reader->head->version);
    if (!reader->fingerprints) compute_fingerprints(reader);
    return !memcmp(&reader->fingerprints[first_version], &reader->fingerprints[second_version],
                   sizeof(Digest));
}
