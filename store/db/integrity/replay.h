// Reads the versions of one graph in ascending order, at a cost that does not depend on the length of its
// history. Versions after `head` are ignored.
#pragma once

#include "db/db.h"

typedef struct ReplayReader ReplayReader;

// The reader lives in `arena`, and `head` must outlive it.
ReplayReader *replay_open_reader(Session *session, const GraphHead *head, Arena *arena);
// As lease_acquire_version, but the graph is never cached. `version` must not be less than that of the
// previous call.
[[nodiscard]] bool replay_lease_version(ReplayReader *reader, int64_t version, Lease **lease, Error *error);
// Returns whether the two versions consist of equal rows.
[[nodiscard]] bool replay_has_equal_rows(ReplayReader *reader, int64_t first_version, int64_t second_version);
