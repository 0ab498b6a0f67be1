// The search that a pass's parameter "max_error" requests: finds a cheap set of nodes that the pass must
// leave unconverted for the outputs to stay within the bound. It runs the pass on copies of the graph, and
// the results in the worker process, a number of times that grows with the logarithm of the candidates.
#pragma once

#include "compare/comparator.h"
#include "manager/runner.h"

// A node that the search kept.
typedef struct {
    uint32_t id;           // in the graph before the pass
    const char *name, *op; // its label and operator
    double cost;           // as the pass stated it
    double layer_error;    // the relative error that converting it adds to its output; 0 if not measured
} KeptNode;

typedef struct {
    double error;             // the largest relative L2 error of an output, with `kept_nodes` unconverted
    double unbounded_error;   // the same with no node kept
    int64_t model_run_count;  // how often a model was loaded and run on the inputs
    size_t candidate_count;   // the nodes that the pass offered
    VEC(KeptNode) kept_nodes; // sorted by id
} SearchResult;

// Sets `step->measurements->kept_nodes`, and `*result` in `arena`. `graph` is not changed. Fails if the pass
// does, or if the bound leaves nothing to convert.
[[nodiscard]] bool error_search_choose_nodes(Arena *arena, Graph *graph, const PassStep *step,
                                             const SqlSelector *selector, const StoredInputs *inputs,
                                             SearchResult *result, Error *error);
// Adds the statistics of `search`, and a remark for each kept node, to `result`, and writes the field
// "search" into the JSON object that is open in `out`.
void error_search_write_report(Arena *arena, const SearchResult *search, PassResult *result, Buffer *out);
