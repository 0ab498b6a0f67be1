// The state that the steps of convert-precision share, and those steps in their order.
//
// The pass sees a graph as Tensors and PortGroups. A Tensor is a floating-point value, together with its
// captures and the Casts of it to other convertible dtypes. A PortGroup is a set of operands and results that
// must have one dtype. The pass assigns a dtype to each group, and then derives the Casts from that.
#pragma once

#include "rewrite/rewriter.h"
#include "transforms/precision/elements.h"

typedef struct PortGroup PortGroup;
typedef struct Tensor Tensor;

// A constant with more elements than this is a weight: it is stored once, and never copied in another dtype.
constexpr int MAX_SMALL_CONSTANT_ELEMENTS = 256;

constexpr int FIRST_OPSET_WITH_BFLOAT16 = 13;

// What is known about the elements of a Tensor, as bits of a set.
typedef enum {
    FROM_ACTIVATION = 1 << 0,     // depends on the model's data
    FROM_INTEGER = 1 << 1,        // computed from sizes, positions or indices
    FROM_WEIGHT = 1 << 2,         // computed from a weight
    RANGE_EXCEEDED = 1 << 3,      // computed from a constant beyond the target's range
    RANGE_SUSPECT = 1 << 4,       // the result of an operator that is known to overflow
    RANGE_MEASURED = 1 << 5,      // a profile or the constant's value shows an overflow or an underflow
    EPSILON_CONSTANT = 1 << 6,    // a scalar below the target's normal range
    EPSILON_GUARDED = 1 << 7,     // only such a scalar prevents it from being 0
    NEEDS_PRECISION = 1 << 8,     // its rounding error would be amplified, so its producer needs float32
    NEEDS_EXACT_WEIGHTS = 1 << 9, // the weights that it is a copy of must not be rounded
} TensorProperty;

// One operand.
typedef struct {
    Node *node;       // the consumer
    uint32_t index;   // in `node->inputs`
    Tensor *tensor;   // what it reads
    PortGroup *group; // determines its dtype
    Name *name;       // of the value that it read before the pass
} Use;

struct Tensor {
    Value *value;           // neither a capture nor the result of a removable Cast
    DType source_dtype;     // before the pass
    DType dtype;            // after the pass
    PortGroup *producer;    // nullptr for a constant that may be converted
    const Literal *literal; // the value of such a constant before the pass
    VEC(Use *) uses;        // in graph order
    unsigned properties;    // a set of TensorProperty bits
    bool is_container;      // a sequence or an optional, which no Cast accepts
    bool is_measured;       // its range is known from a profile or from its constant value
    double weight_bytes;    // the size of the weights that it is a copy of
    Value *variants[3];     // the same elements in each dtype, by precision_get_variant_index(), or nullptr
    Value *saturated;       // likewise in the target dtype, after clamping to its range
};

typedef enum {
    GROUP_ARITHMETIC, // a node that computes: it takes the target dtype unless there is a reason against it
    GROUP_MOVEMENT,   // a node that only copies or creates elements: it takes the dtype that saves Casts
    GROUP_BOUNDARY,   // a value that enters or leaves a body or function: likewise
    GROUP_INTERFACE,  // an input or output of the graph
    GROUP_OPAQUE,     // a port whose dtype cannot change
    GROUP_ANY_DTYPE,  // an operand that accepts its tensor in any dtype
} GroupKind;

// The constraints on the dtype of a group. A later one overrides an earlier one.
typedef enum { DEMAND_NONE, DEMAND_TARGET, DEMAND_FLOAT32, DEMAND_SOURCE } Demand;

struct PortGroup {
    GroupKind kind;
    Node *node;            // the node that it belongs to; nullptr for a boundary
    VEC(Use *) uses;       // its operands
    VEC(Tensor *) results; // its results
    DType source_dtype;    // of its first port, before the pass
    bool has_mixed_dtypes; // the other ports did not all have that dtype
    Demand demand;         // the strongest constraint
    const char *reason;    // of `demand`, for a remark; nullptr if it needs none
    bool is_queued;        // it is in a worklist
    PortGroup *parent;     // joins the groups that share a container, as a union-find forest
    uint32_t vertex;       // in the flow network; 0 if it has none
    DType dtype;           // the result of precision_assign_dtypes()
};

typedef struct {
    PassRun *run;
    Rewriter rewriter;       // protects only the pinned nodes
    Arena *arena;            // owns everything below
    DType target;            // the parameter "dtype"
    bool keeps_io;           // the parameter "keep_io"
    HashMap kept_nodes;      // the Nodes that the parameter "keep" selects, or that were inlined from those
    HashMap opaque_scopes;   // the functions that must not change
    VEC(Tensor *) tensors;   // in graph order
    VEC(PortGroup *) groups; // in graph order
    Nodes maybe_dead_nodes;  // the removable Casts, and other nodes that may lose their last use
} Converter;

// Returns the index of a convertible `dtype` in Tensor.variants.
static inline int precision_get_variant_index(DType dtype) {
    return dtype == DT_FLOAT32 ? 0 : dtype == DT_FLOAT16 ? 1 : 2;
}

// Returns whether `tensor` is a constant that is a weight.
static inline bool precision_is_weight(const Tensor *tensor) {
    return tensor->literal && tensor->literal->count > MAX_SMALL_CONSTANT_ELEMENTS;
}

// Returns whether all ports of `group` had the target dtype before the pass.
static inline bool precision_has_target_dtype(const Converter *converter, const PortGroup *group) {
    return group->source_dtype == converter->target && !group->has_mixed_dtypes;
}

// Raises the demand of `group`, unless it has one that is at least as strong.
static inline void precision_raise_demand(PortGroup *group, Demand demand, const char *reason) {
    if (demand <= group->demand) return;
    group->demand = demand;
    group->reason = reason;
}

// Inlines the calls that one converted function cannot serve, finds the opaque functions, and analyses the
// graph.
[[nodiscard]] bool precision_prepare_functions(Converter *converter);
// Returns whether the dtypes in the bodies of `node` may change.
bool precision_has_convertible_bodies(const Node *node);
// Returns the name of the attribute that sets the dtype of the result of `node`, or nullptr.
const char *precision_get_dtype_attribute(const Node *node);

// Creates the tensors and the groups, with the demands that follow from the schema and the parameters.
void precision_collect_groups(Converter *converter);

// Demands float32 where the target dtype would overflow, underflow or cancel, and where the search for
// "max_error" keeps a node.
void precision_find_hazards(Converter *converter);
// Returns whether the result of the consumer stays the same if `use` is clamped to the target's range.
bool precision_is_saturating_use(const Use *use);

// Sets the dtype of each group and tensor, so that the demands hold with the fewest Casts.
void precision_assign_dtypes(Converter *converter);

// Edits the graph to have the assigned dtypes.
void precision_apply_dtypes(Converter *converter);
