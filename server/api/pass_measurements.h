// Resolves what a pass needs from a profile before it runs: its measurements, and the search for "max_error".
// Call pass_measurements_resolve(), run the step, and store pass_measurements_encode() with the version.
#pragma once

#include "api/handler.h"
#include "compare/error_search.h"

typedef struct {
    PassStep step;           // set by the caller; it has `measurements` afterwards if a profile is used
    int64_t profile_version; // of that profile
    bool is_remeasured;      // the graph was run again on the profile's inputs
    SearchResult *search;    // nullptr without "max_error"
} MeasuredStep;

// Completes `measured` for `graph`, which is `head` after the `uncommitted` versions. Does not change
// `graph`.
[[nodiscard]] bool pass_measurements_resolve(HandlerContext *handler, const GraphHead *head,
                                             NewVersions uncommitted, Graph *graph, MeasuredStep *measured);
// Returns what the pass has read, for NewVersion.measurements.
Bytes pass_measurements_encode(HandlerContext *handler, const MeasuredStep *measured);
// Adds to the step's report, an object that is open in `out`, and to `result`. `encoded` may be empty.
void pass_measurements_write_report(HandlerContext *handler, const MeasuredStep *measured, Bytes encoded,
                                    PassResult *result, Buffer *out);
// Sets `*inputs` to those of the graph's newest profile. Fails if it has none.
[[nodiscard]] bool api_find_profile_inputs(HandlerContext *handler, const GraphHead *head,
                                           const StoredInputs **inputs);
