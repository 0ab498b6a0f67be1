#include "db/integrity/record_hash.h"

#include "db/history/cells.h"

const RowTable row_tables[ROW_TABLE_COUNT] = {
    [ROW_TABLE_CHANGES] = {"change_rows", "version", "version, node", "node, change, rule"},
    [ROW_TABLE_ORIGINS] = {"origin_rows", "version", "version, node, from_node", "node, from_node"},
    [ROW_TABLE_SCOPES] = {"scope_rows", "born", "id, born", "id, owner, slot, position, attrs"},
    [ROW_TABLE_NODES] = {"node_rows", "born", "id, born",
                         "id, scope, position, name, op, domain, operands, attrs, marks, notes"},
    [ROW_TABLE_EDGES] = {"edge_rows", "born", "dst, born, dst_port",
                         "dst, dst_port, src, src_port, capture, info"},
    [ROW_TABLE_TENSORS] = {"tensor_rows", "born", "node, born, port",
                           "node, port, name, dtype, shape, layout, bytes, listed, info"},
};

static void compute_record_hash(sqlite3_context *context, int value_count, sqlite3_value **values) {
    Hasher hasher = hasher_new();
    for (int i = 0; i < value_count; i++) cell_hash_value(&hasher, values[i]);
    Digest digest = hasher_finish(&hasher);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    sqlite3_result_text(context, digest_to_hex(&digest).string, -1, SQLITE_TRANSIENT);
}

void record_hash_register_function(Connection *connection) {
    connection_check_status(connection, sqlite3_create_function(connection->sqlite, "record_hash", -1,
                                                                SQLITE_UTF8 | SQLITE_DIRECTONLY, nullptr,
                                                                compute_record_hash, nullptr, nullptr));
}

RowHashers row_hashers_new() {
    RowHashers hashers = {.ended_scopes = hasher_new(), .ended_nodes = hasher_new()};
    for (int i = 0; i < ROW_TABLE_COUNT; i++) hashers.added[i] = hasher_new();
    return hashers;
}

Digest row_hashers_finish(RowHashers *hashers) {
    Digest digests[ROW_TABLE_COUNT + 2] = {[ROW_TABLE_COUNT] = hasher_finish(&hashers->ended_scopes),
                                           hasher_finish(&hashers->ended_nodes)};
    for (int i = 0; i < ROW_TABLE_COUNT; i++) digests[i] = hasher_finish(&hashers->added[i]);
    return digest_compute(digests, sizeof digests);
}
