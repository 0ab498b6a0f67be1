// The references from graphs to weights, which weight_rows stores. A commit adds them; gc and `check` visit
// them.
#pragma once

#include "base/digest.h"
#include "db/connection/connection.h"

// A graph's reference to the payload of a tensor.
typedef struct {
    int64_t version; // the version that references the payload
    int64_t size;    // of the payload, in bytes
    Digest digest;   // of the payload
} WeightReference;

// Stores the reference, unless an earlier version of `graph` has it.
void chunk_refs_add(Connection *connection, int64_t graph, const WeightReference *reference);

// Decodes a row of "SELECT version, bytes, hash FROM weight_rows". A malformed hash reads as zeros.
WeightReference chunk_refs_read_row(sqlite3_stmt *row);

// Receives one chunk. An index chunk, which lists the digests of a large payload's chunks, is visited before
// those, and they are skipped if the visitor returns false for it.
typedef bool ChunkRefVisitor(void *context, int64_t version, const Digest *chunk);

// Visits the chunks of the stored references that `graph` first made after version `after`.
void chunk_refs_visit(Connection *connection, int64_t graph, int64_t after, ChunkRefVisitor *visit,
                      void *context);

// Receives one reference.
typedef void WeightReferenceVisitor(void *context, const WeightReference *reference);

// Visits each reference in the JSON cells of `graph`, with duplicates. It does not read weight_rows, so that
// `check` can verify that table and the migration can fill it.
void chunk_refs_scan_cells(Connection *connection, int64_t graph, WeightReferenceVisitor *visit,
                           void *context);
// Fills weight_rows from the cells of every graph.
void chunk_refs_backfill(Connection *connection);
