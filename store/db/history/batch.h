// Inserts rows in batches, and hashes them. SQLite reads them from a virtual table, which is faster than
// binding each value.
//
// Append a row's values to `cells` (see cells.h), call batch_end_row, and after the last row call
// batch_finish. The graph and the version are the first two columns of every row, and are not among its
// cells.
#pragma once

#include "db/history/cells.h"

typedef struct {
    Connection *connection; // the writer's
    const char *sql;        // the INSERT statement
    int column_count;       // cells per row
    int64_t graph, version; // of every row
    Buffer *cells;          // the rows that have not been inserted yet
    Hasher *hasher;         // receives the cells of each inserted row
} RowBatch;

// Registers the virtual table. Call it once for each connection that writes.
void batch_register_module(Connection *connection);
// Returns an empty batch for `table`.
RowBatch batch_new(Connection *connection, Arena *arena, const RowTable *table, int64_t graph,
                   int64_t version, Hasher *hasher);
// Compiles the batch's statement ahead of its first use.
void batch_prepare_statement(const RowBatch *batch);
// Ends a row, and inserts the buffered rows if the batch is full.
void batch_end_row(RowBatch *batch);
// Inserts the buffered rows.
void batch_finish(RowBatch *batch);
