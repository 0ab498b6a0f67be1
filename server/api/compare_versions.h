// The "verify" option of a run, which compares the outputs of the result with those of the head.
#pragma once

#include "api/handler.h"
#include "compare/comparator.h"

// Reads "verify" from the request `body`. Sets `*settings` to nullptr if verification is not requested.
[[nodiscard]] bool api_read_verify_settings(HandlerContext *handler, const json_t *body,
                                            const CompareSettings **settings);
// Fails unless the outputs of `result` equal those of `head`. Writes "verification" into the JSON object that
// is open in `report`.
[[nodiscard]] bool api_verify_result(HandlerContext *handler, const CompareSettings *settings,
                                     const GraphHead *head, Graph *result, Buffer *report);
