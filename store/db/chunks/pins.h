// Pins protect the weights that a running request needs from gc, in whichever process that runs.
//
// A pin id (the column `holder` of held_chunk_rows) is a graph's id, a random number for an upload, or
// derived from the id of a run in progress. A pin is active while a session has a shared lock on that byte of
// the write-ahead log, which SQLite itself never locks. So the pins of a killed process end with it, and need
// no timeout.
#pragma once

#include "db/internal.h"

// Activates `pin_id` until the session closes.
void pin_acquire(Session *session, int64_t pin_id);
// Returns whether another session has activated `pin_id`.
bool pin_is_active(Session *session, int64_t pin_id);
// Inside the transaction that deletes `graph`: pins its chunks under its id, for the sessions that are still
// reading it.
void pin_graph_chunks(Connection *connection, int64_t graph);
