// The placement analysis that `assign-streams` and `lower` share: where each compute node runs, and for how
// long. Call placement_analyse_graph(), and again after the graph changes. A hint is an annotation or
// attribute that controls lowering, such as "engine" or "stream".
#pragma once

#include "analysis/estimates.h"
#include "ir/control_flow.h"
#include "ir/plan/plan.h"
#include "manager/pass.h"
#include "ops/op_table.h"

typedef struct {
    bool on_host;     // its outputs are in the host's memory
    bool is_constant; // it depends only on constants and static shapes
} MemorySpace;

typedef struct {
    Analysis *analysis;         // the shape analysis
    EffectCache effects;        // the side effects of scopes
    MemorySpace *memory_spaces; // by node id
    const Estimates *estimates; // FLOPs and bytes
} PlacementAnalysis;

// Analyses the root, and the bodies of its control flow.
PlacementAnalysis placement_analyse_graph(const PassRun *run, Arena *arena);
// Returns the kind of control flow that `node` lowers to, or CONTROL_FLOW_NONE if it is one launch.
ControlFlowKind placement_get_control_flow(const Node *node);
// Returns the root and the bodies of control flow at any depth, in preorder by nesting.
Scopes placement_list_scopes(Graph *graph, Arena *arena);
// Returns the annotation `name`, or else the attribute `name`, or nullptr.
const Attr *placement_find_hint(const Node *node, const char *name);
// Returns the hint `name` if it is a string, and otherwise nullptr.
const char *placement_get_string_hint(const Node *node, const char *name);
// Returns the attributes of `node` without the hints.
const Attrs *placement_strip_hints(const Node *node);
// Sets `*stream` to the stream that `node` is assigned to, or -1. Fails on an invalid hint.
[[nodiscard]] bool placement_read_stream(const Node *node, int *stream, Error *error);

// Returns whether `node` communicates with other devices.
bool placement_is_collective(const Node *node);
// Returns whether `node` reads the shape of its input but not the data.
bool placement_reads_only_shape(const Node *node);
// Returns the estimated duration of `node` on the device, in nanoseconds.
int64_t placement_estimate_duration_ns(const PlacementAnalysis *placement, const Node *node);
// Returns whether placement_estimate_duration_ns() omits FLOPs or bytes of `node` that are unknown.
bool placement_has_unknown_cost(const PlacementAnalysis *placement, const Node *node);
// Returns whether `node` only gives the buffer of its first operand another shape.
bool placement_is_view(const Node *node);
// Returns whether `node` computes nothing, and only orders other nodes.
bool placement_only_orders(const Node *node);
// As effect_classify_node(), but GraphEngine's known operators have no effect: instructions, unlike nodes,
// are compared with the shapes of their descriptors.
Effect placement_classify_effect(PlacementAnalysis *placement, const Node *node);
