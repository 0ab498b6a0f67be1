// Commits a submitted archive that contains version histories (see formats/import_history.h).
#pragma once

#include "api/handler.h"
#include "formats/archive/bundle.h"

// Appends each history in `files` to its own graph, all in one transaction, and writes the response.
// `expected` is as for api_check_expected_version, and applies to each of the graphs.
[[nodiscard]] bool api_submit_histories(HandlerContext *handler, const Run *run, ArchiveMembers files,
                                        int64_t expected);
