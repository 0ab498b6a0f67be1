// Queries about a graph's newest versions, for ETags and for the Passbook-Source header.
#pragma once

#include "db/db.h"

// Returns the hash of version `head->version`, which covers the whole history, or "" if it has been deleted.
const char *head_info_get_hash(Session *session, const GraphHead *head);
// Returns whether the last submit that added a version to the graph recorded `source_id`.
bool head_info_has_source(Session *session, const GraphHead *head, const char *source_id);
