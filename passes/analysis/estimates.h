// Estimates of FLOPs and tensor sizes, with each symbolic size of an input at an assumed value. Create them
// with estimates_analyse_graph(), and query them with the estimates_get_ functions.
//
// A size that symbolic inference loses, such as one computed in floating point, is recovered by a second
// analysis with the assumed values as constants. What that does not determine is reported as unknown.
#pragma once

#include "analysis/analysis.h"
#include "ops/cost/size_estimate.h"

// The cost of a node includes its bodies and its function. Each sum omits the parts that are unknown.
typedef struct {
    double flops;                 // of the most expensive branch, and of all iterations of a loop
    double activation_bytes;      // the outputs of all operators, each once
    int64_t unknown_flops_nodes;  // operators with unknown FLOPs, and loops with an unknown trip count
    int64_t unknown_size_tensors; // outputs with an unknown size in bytes
} Cost;

typedef struct Estimates Estimates;

// Analyses the root, as analysis_infer_scope() does, and returns the estimates, which live in the analysis's
// arena. Afterwards sym_estimate() and abstract_value_estimate_bytes() also use the sizes that the second
// analysis recovered.
const Estimates *estimates_analyse_graph(Analysis *analysis);
// As estimates_analyse_graph(), for an `analysis` that has already inferred the root. The assumed values are
// sym_estimate() of the input sizes. The abstract values are not changed.
const Estimates *estimates_compute_costs(Analysis *analysis);

// Returns the cost of the whole graph.
Cost estimates_get_total_cost(const Estimates *estimates);
// Returns the cost of `node`, which is zero for a node that is newer than `estimates`.
Cost estimates_get_node_cost(const Estimates *estimates, const Node *node);
// Returns the number of elements of `value`, or -1 if it is unknown. It looks through newer wrappers.
double estimates_get_element_count(const Estimates *estimates, const Value *value);
// Returns the size of `value` in bytes, or -1 if it is unknown. It looks through newer wrappers.
double estimates_get_bytes(const Estimates *estimates, const Value *value);
// Returns the assumed values as integer attributes in the analysis's arena: one for each symbol of an input,
// for each unnamed size (as in "x[1]"), and for the device id of a sharded graph.
const Attrs *estimates_get_assumptions(const Estimates *estimates);
