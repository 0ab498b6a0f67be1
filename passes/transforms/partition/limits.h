// The resource limits of a partition, and each node's cost against them. Call limits_read_params(), then
// limits_analyse_graph() before computing costs.
#pragma once

#include "analysis/estimates.h"
#include "manager/pass.h"
#include "rewrite/constant_copies.h"

constexpr int MAX_LIMITS = 16;

typedef enum {
    LIMIT_NODES,
    LIMIT_WEIGHT_BYTES,
    LIMIT_FLOPS,
    LIMIT_ACTIVATION_BYTES,
    LIMIT_DURATION,
    LIMIT_ATTR
} LimitKind;

typedef struct {
    LimitKind kind;             // the limited resource
    const char *name;           // the key in parameter "limits"
    double max;                 // the inclusive upper bound
    const Estimates *estimates; // the source of FLOPs and activation bytes
    const PassRun *run;         // the source of measured times
} Limit;

typedef struct {
    Limit items[MAX_LIMITS];    // sorted by name
    size_t count;               // of `items`
    const Estimates *estimates; // from the latest limits_analyse_graph()
} Limits;

// Returns whether `node` is neither an input, a constant (including GraphEngine's) nor a scope's output.
bool limits_counts_node(const Node *node);

// Parses parameter "limits". Fails if a limit, or a node's cost attribute for it, is invalid.
[[nodiscard]] bool limits_read_params(PassRun *run, Limits *limits);
// Analyses the root, and stores the resulting estimates in `limits`.
void limits_analyse_graph(Limits *limits, Analysis *analysis);
// Emits a remark for a result of limits_find_exceeded().
void limits_report_exceeded(PassRun *run, const Node *node, const Limit *limit, double cost);
// Returns whether `limits` has a limit of `kind`.
bool limits_include_kind(const Limits *limits, LimitKind kind);
// Returns the cost of `node` with its bodies and callee, or infinity if unknown. Constant operands are
// excluded, since nodes can share them.
double limits_compute_node_cost(const Analysis *analysis, const Limit *limit, const Node *node);
// Returns the bytes of the weights that `constant` holds or declares.
double limits_count_constant_bytes(const Node *constant);
// Returns the first limit that `node` alone exceeds, with the node's cost in `*cost`; or nullptr.
const Limit *limits_find_exceeded(const Analysis *analysis, const Limits *limits, Node *node, double *cost);
