// Runs a write transaction that consists of a single SQL statement.
#pragma once

#include "db/internal.h"

// The type of writer_run_transaction and writer_run_unsynced_transaction.
typedef bool TransactionRunner(Writer *writer, Transaction *work, void *context, Error *error);

// Executes `sql` through `run_transaction`, and returns the number of rows changed. `types` and the arguments
// are as for connection_prepare. Throws on failure.
int session_execute_write(Session *session, TransactionRunner *run_transaction, const char *sql,
                          const char *types, ...);
