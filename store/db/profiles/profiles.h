// Stores and reads profiles, and the measurements that are recorded with versions. Their inputs, statistics
// and measurements are opaque blobs here, each stored once under its SHA-256.
#pragma once

#include "base/stream.h"
#include "db/db.h"

// One row of the view `profiles`. A NaN is stored as NULL.
typedef struct {
    const Node *node;        // of the profiled version
    double duration_us;      // of one run
    double flops;            // of that run
    double output_bytes;     // the largest sum of its outputs in any sample
    double min, max;         // of the finite elements of its outputs
    double non_finite_count; // of the other elements
} ProfileNodeRow;
typedef VEC(ProfileNodeRow) ProfileNodeRows;

// A profile that has not been stored yet.
typedef struct {
    int64_t version;         // that was profiled
    int64_t sample_count;    // the input sets that were run
    ProfileNodeRows rows;    // for the view
    Bytes statistics;        // for the passes
    int input_file;          // the descriptor of a file with the inputs, one after the other
    VEC(size_t) input_sizes; // in bytes
} NewProfile;

// A stored profile.
typedef struct {
    int64_t version;    // 0 if a fork inherited it from before the forked version
    Digest statistics;  // for profile_read_blob()
    VEC(Digest) inputs; // likewise
} StoredProfile;
typedef VEC(StoredProfile) StoredProfiles;

// Stores `profile` and `run` in one transaction, replacing an earlier profile of the version.
[[nodiscard]] bool profile_store(Session *session, const Run *run, const GraphHead *head,
                                 const NewProfile *profile, int64_t *run_id, Error *error);
// Returns the newest `max_count` profiles of the graph, newest first.
StoredProfiles profile_list_newest(Session *session, const GraphHead *head, int64_t max_count);
// Reads the blob `digest` into `arena`. Fails if gc has removed it.
[[nodiscard]] bool profile_read_blob(Session *session, const Digest *digest, Arena *arena, Bytes *blob,
                                     Error *error);
// Returns NewVersion.measurements of `version` in `arena`, or empty bytes if there are none.
Bytes profile_read_measurements(Session *session, const GraphHead *head, int64_t version, Arena *arena);
