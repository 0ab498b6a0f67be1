#include "db/chunks/chunk_refs.h"

#include "ir/blob.h"

#include <stdlib.h>

#define DIGEST_KEY ",\"sha256\":\""
#define SELECT_CELLS(table, column) \
    "SELECT born, " column " FROM " table " WHERE graph = ?1 AND instr(" column ", ?2)"

// Moves `*cursor` back over `suffix`, and then over any of `characters`. Returns false if `suffix` is absent.
static bool skip_backward(const char *start, const char **cursor, const char *suffix,
                          const char *characters) {
    size_t size = strlen(suffix);
    MATCH((size_t)(*cursor - start) >= size && memcmp(*cursor - size, suffix, size) == 0);
    for (*cursor -= size; *cursor > start && strchr(characters, (*cursor)[-1]);) --*cursor;
    return true;
}

// Parses the reference whose DIGEST_KEY is at `key`. A payload is serialized as
// ,"shape":[…],"bytes":N,"sha256":"…". A user's string cannot match that, since its quotes are escaped, nor
// can a user's attributes, whose keys are in alphabetical order.
static bool parse_reference(const char *cell, const char *key, Digest *digest, int64_t *size) {
    DigestHex hex = {{}};
    const char *cursor = key;
    MATCH(skip_backward(cell, &cursor, "", "0123456789"));
    *size = strtoll(cursor, nullptr, 10);
    strncpy(hex.string, key + strlen(DIGEST_KEY), sizeof hex.string - 1);
    return skip_backward(cell, &cursor, "],\"bytes\":", "0123456789,") &&
           skip_backward(cell, &cursor, ",\"shape\":[", "") && digest_parse(hex.string, digest);
}

static void visit_indexed_chunks(Connection *connection, int64_t version, const Digest *index_digest,
                                 ChunkRefVisitor *visit, void *context) {
    sqlite3_stmt *row = connection_prepare(connection, "SELECT data FROM chunk_rows WHERE hash = ?", "b",
                                           HASH_KEY(*index_digest));
    while (statement_fetch_row(row)) {
        Bytes digests = statement_get_bytes(row, 0);
        for (size_t i = 0; i < digests.size / sizeof(Digest); i++)
            visit(context, version, (const Digest *)digests.data + i);
    }
}

void chunk_refs_add(Connection *connection, int64_t graph, const WeightReference *reference) {
    statement_execute(
        connection_prepare(connection,
                           "INSERT INTO weight_rows VALUES (?1, ?2, ?3, ?4)"
                           " ON CONFLICT (graph, hash, bytes) DO UPDATE SET version = ?4 WHERE ?4 < version",
                           "ibii", graph, HASH_KEY(reference->digest), reference->size, reference->version));
}

WeightReference chunk_refs_read_row(sqlite3_stmt *row) {
    WeightReference reference = {.version = sqlite3_column_int64(row, 0),
                                 .size = sqlite3_column_int64(row, 1)};
    Bytes hash = statement_get_bytes(row, 2);
    if (hash.size == sizeof reference.digest) memcpy(&reference.digest, hash.data, hash.size);
    return reference;
}

void chunk_refs_visit(Connection *connection, int64_t graph, int64_t after, ChunkRefVisitor *visit,
                      void *context) {
    sqlite3_stmt *row = connection_prepare(
        connection, "SELECT version, bytes, hash FROM weight_rows WHERE graph = ? AND version > ?", "ii",
        graph, after);
    while (statement_fetch_row(row)) {
        WeightReference reference = chunk_refs_read_row(row);
        if (visit(context, reference.version, &reference.digest) && reference.size > CHUNK_BYTES)
            visit_indexed_chunks(connection, reference.version, &reference.digest, visit, context);
    }
}

void chunk_refs_scan_cells(Connection *connection, int64_t graph, WeightReferenceVisitor *visit,
                           void *context) {
    static const char *const queries[] = {
        SELECT_CELLS("node_rows", "attrs"), SELECT_CELLS("node_rows", "marks"),
        SELECT_CELLS("scope_rows", "attrs"), SELECT_CELLS("edge_rows", "info"),
        SELECT_CELLS("tensor_rows", "info")};
    for (size_t i = 0; i < COUNT_OF(queries); i++) {
        sqlite3_stmt *row = connection_prepare(connection, queries[i], "it", graph, DIGEST_KEY);
        while (statement_fetch_row(row)) {
            const char *cell = arena_check_allocation((void *)sqlite3_column_text(row, 1));
            WeightReference reference = {.version = sqlite3_column_int64(row, 0)};
            for (const char *key = cell; (key = strstr(key, DIGEST_KEY)); key++)
                if (parse_reference(cell, key, &reference.digest, &reference.size))
                    visit(context, &reference);
        }
    }
}

typedef struct {
    Connection *connection;
    int64_t graph;
} Backfill;

static void add_scanned_reference(void *context, const WeightReference *reference) {
    const Backfill *backfill = context;
    chunk_refs_add(backfill->connection, backfill->graph, reference);
}

void chunk_refs_backfill(Connection *connection) {
    sqlite3_stmt *row = connection_prepare(connection, "SELECT id FROM graph_rows", "");
    while (statement_fetch_row(row)) {
        Backfill backfill = {connection, sqlite3_column_int64(row, 0)};
        chunk_refs_scan_cells(connection, backfill.graph, add_scanned_reference, &backfill);
    }
}
