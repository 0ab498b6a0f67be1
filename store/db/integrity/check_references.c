// Checks the tables that no hash covers against the rows that one does: weight_rows against the JSON cells,
// and fork_rows against the parameters of each fork's first version.
#include "db/chunks/chunk_refs.h"
#include "db/integrity/checker.h"

typedef struct {
    Arena *arena;
    HashMap by_payload; // the elements of `references`
    // Each has the first version that references the payload, or 0 once a row of weight_rows has matched.
    VEC(WeightReference *) references;
} ExpectedReferences;

static HashMapEntry *get_payload_entry(ExpectedReferences *expected, WeightReference reference) {
    reference.version = 0;
    return hash_map_get_or_add(&expected->by_payload, HASH_KEY(reference));
}

static void add_expected_reference(void *context, const WeightReference *reference) {
    ExpectedReferences *expected = context;
    HashMapEntry *entry = get_payload_entry(expected, *reference);
    if (!entry->value) {
        entry->value = CLONE(expected->arena, reference, 1);
        PUSH(expected->arena, expected->references, entry->value);
    }
    WeightReference *first = entry->value;
    first->version = MIN(first->version, reference->version);
}

void integrity_check_weight_references(IntegrityChecker *checker, const GraphHead *head, Arena *scratch) {
    ExpectedReferences expected = {.arena = scratch, .by_payload = hash_map_new(scratch)};
    if (!head->is_deleted)
        chunk_refs_scan_cells(checker->connection, head->id, add_expected_reference, &expected);
    sqlite3_stmt *row = connection_prepare(
        checker->connection, "SELECT version, bytes, hash FROM weight_rows WHERE graph = ?", "i", head->id);
    while (statement_fetch_row(row)) {
        WeightReference stored = chunk_refs_read_row(row);
        WeightReference *match = get_payload_entry(&expected, stored)->value;
        if (match && match->version == stored.version)
            match->version = 0;
        else
            check_report_add_problem(checker->report, head->name, 0,
                                     "weight_rows has a reference to the weights %s that matches no row",
                                     digest_to_hex(&stored.digest).string);
    }
    EACH (reference, expected.references)
        if ((*reference)->version)
            check_report_add_problem(
                checker->report, head->name, (*reference)->version,
                "weight_rows lacks the version's reference to the weights %s, which gc may therefore delete",
                digest_to_hex(&(*reference)->digest).string);
}

void integrity_check_fork_reference(IntegrityChecker *checker, const GraphHead *head) {
    // The parent must have the recorded name, have the forked version, and be older than the fork.
    if (statement_fetch_integer(connection_prepare(
            checker->connection,
            "SELECT 1 FROM version_rows v LEFT JOIN fork_rows f USING (graph) WHERE graph = ? AND version = 1"
            " AND iif(v.pass != 'fork' OR NOT json_valid(v.params), f.graph NOT NULL,"
            "  f.parent_version IS NOT json_extract(v.params, '$.version') OR f.parent NOT NULL AND NOT "
            "EXISTS ("
            "   SELECT 1 FROM version_rows p WHERE p.graph = f.parent AND p.version = f.parent_version"
            "   AND p.graph < v.graph"
            "   AND (SELECT name FROM stored_graph_rows WHERE id = p.graph) = json_extract(v.params, "
            "'$.graph')))",
            "i", head->id)))
        check_report_add_problem(
            checker->report, head->name, 1,
            "the graph's parent in fork_rows is missing, or is not the version that was forked");
}
