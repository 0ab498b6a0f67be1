// The records that let a request survive a lost connection or a server crash: one for each Idempotency-Key,
// and one for each run that has started but not finished. server/service maintains them.
#pragma once

#include "base/digest.h"
#include "db/db.h"

typedef struct {
    Digest key, request; // of the actor and Idempotency-Key; of the request up to the start of its body
    int64_t run;         // the id of the run; 0 until it has started
    Bytes body;          // the digest of the whole request body; empty if it is not known
    int status;          // of the response; 0 until there is one
    Bytes response;      // the response body
} IdempotencyRecord;

// Fills `record` from `record->key`, and returns whether the key exists. If the run took effect but its
// response was not stored, the response is reconstructed from the run.
bool idempotency_find_record(Session *session, IdempotencyRecord *record);
// Inserts `record`. Returns false if its key exists already. Keys expire after a day.
bool idempotency_acquire_key(Session *session, const IdempotencyRecord *record);
// Stores the run, body digest and response of `record`.
void idempotency_update_record(Session *session, const IdempotencyRecord *record);
// Deletes `record`, unless its run took effect.
void idempotency_release_key(Session *session, const IdempotencyRecord *record);

// Returns whether run `id` has the status "running".
bool run_is_unfinished(Session *session, int64_t id);
// Marks the run as failed, if it is still recorded as running. Returns whether it was.
bool run_mark_failed(Session *session, int64_t id, const char *reason);
// Shows other processes, until the session closes, that run `id` is in progress.
void run_pin(Session *session, int64_t id);
// Marks the running runs that no process has pinned as failed, and releases their keys.
void run_recover_interrupted(Session *session);
