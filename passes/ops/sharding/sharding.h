// Sharding propagation through one operator: given that one operand is sharded along an axis, how the other
// operands and the outputs are sharded. The caller creates a ShardingQuery with sharding_make_query() and
// passes it to OpInfo.propagate_sharding.
//
// A rule only fills in the query; transforms/shard edits the graph. The abstract values that a rule reads are
// those of the unsharded tensors.
#pragma once

#include "ops/context.h"

// Special values of a sharded axis. Every device has the whole tensor:
constexpr int AXIS_REPLICATED = -1;
// The operand is added to a partial sum, so all devices but one use zeros:
constexpr int AXIS_SINGLE_DEVICE = -2;

// The sharding of one axis, whose size is factored as outer * units * block. Only `units` is divided among
// the devices. So a batch of 3 that a Reshape has merged with 8 heads is sharded into 8 and 16 rows, not 12
// and 12.
typedef struct {
    int axis;          // the sharded axis
    const Expr *outer; // the leading factor, which is not sharded
    const Expr *units; // the number of indivisible units
    const Expr *block; // the number of rows per unit
} ShardingSpec;

// How the partial results of the devices are combined.
typedef enum {
    REDUCTION_NONE,
    REDUCTION_SUM,
    REDUCTION_MEAN,
    REDUCTION_MAX,
    REDUCTION_MIN,
    REDUCTION_PROD
} ReductionKind;

typedef enum {
    HALO_NONE,    // each output row needs only the input row with the same index
    HALO_EXACT,   // the node receives exactly the rows that its shard needs, and computes exactly its shard
    HALO_CROPPED, // the node keeps its padding and receives more rows; its output is cropped to its shard
} HaloKind;

// Output row r needs the input rows from (r * stride - before) / upsampling to (r * stride + after) /
// upsampling.
typedef struct {
    HaloKind kind;              // the other fields are unused for HALO_NONE
    int64_t stride, upsampling; // at least one of them is 1
    const Expr *before, *after; // the margins in the formula above
    int64_t zero_padding[2];    // HALO_EXACT: zero rows before and after the input, counted as input rows
    IntList pads;               // HALO_EXACT: unless empty, the node's new "pads"
    bool keeps_phase;           // HALO_CROPPED: the padding depends on the input's size modulo the stride
} Halo;

// As OperandPatch.value: the size of the sharded axis of the device's output.
constexpr int LOCAL_SIZE = -1;

// Replaces the element of an int64 operand that refers to the sharded axis.
typedef struct {
    size_t operand; // the operand index, or 0 for no patch
    int index;      // the element index
    int64_t value;  // the new element, or LOCAL_SIZE
} OperandPatch;

typedef struct {
    // Set by the caller. A rule may request another `source_operand` or `spec` by changing them.
    const OpContext *context; // the node
    int64_t device_count;     // the number of shards
    size_t source_operand;    // the index of the sharded operand
    ShardingSpec spec;        // the sharding of that operand
    bool is_exact;            // see sharding_requires_summation_order()

    // Set by the rule.
    int *input_axes, *output_axes; // the sharded axis of each port; AXIS_REPLICATED by default
    ShardingSpec result_spec;      // of the first output, if its factors are not those of `spec`
    ReductionKind reduction;       // for the outputs that have no sharded axis
    OpCode local_op;               // unless OP_Unknown: replaces the node's operator on each device
    OpCode epilogue_op;            // unless OP_Unknown: is applied to the reduced result
    Halo halo;                     // the rows that a device needs beyond its own shard
    OperandPatch patches[2];       // changes to the operands that hold sizes or indices
} ShardingQuery;

// Fills in the results of `query`. Returns false if the sharding cannot be propagated through the operator.
typedef bool ShardingRule(ShardingQuery *query);

// Returns the spec that shards `axis`, of `size` rows, in units of one row.
ShardingSpec sharding_make_spec(Symbols *symbols, int axis, const Expr *size);
// Returns the unsharded size of the axis of `spec`.
const Expr *sharding_get_axis_size(Symbols *symbols, ShardingSpec spec);
// Returns a query in which only `source_operand` is sharded. Its arrays are allocated in `arena`.
ShardingQuery sharding_make_query(const OpContext *context, int64_t device_count, size_t source_operand,
                                  ShardingSpec spec, Arena *arena);

// Shards every output along `axis`. Returns true, so that a rule can end with it.
bool sharding_set_output_axis(ShardingQuery *query, int axis);
// Shards every output along the sharded axis of the source operand. Returns true.
bool sharding_keep_axis(ShardingQuery *query);
// Shards an `operand` that is broadcast to `rank` axes, of which `axis` is sharded. Returns false if the
// operand's rank is unknown or above `rank`.
[[nodiscard]] bool sharding_set_broadcast_operand(ShardingQuery *query, size_t operand, int rank, int axis);

// Returns the index of `axis` of the first operand in the node's per-axis lists, or -1 if "axes", which is an
// attribute or the operand `axes_operand`, omits it.
int sharding_find_axis_list_index(const OpContext *context, size_t axes_operand, int axis);

// Returns whether `is_exact` is set and the node's float result is about to be quantized. The last bit of a
// sum can then select another quantization level, and later layers amplify the difference, so the order of
// summation must not change.
bool sharding_requires_summation_order(const ShardingQuery *query);

// Returns the rank of the source operand.
static inline int sharding_get_source_rank(const ShardingQuery *query) {
    return op_get_input(query->context, query->source_operand)->rank;
}

// For pools: returns whether the source operand is the data, and is sharded by batch or has its channels
// first. Quantized pools have further operands, and may have the channels last.
static inline bool sharding_is_channels_first(const ShardingQuery *query) {
    return query->source_operand == 0 &&
           (query->spec.axis == 0 || !attrs_get_int(query->context->attrs, "channels_last", 0));
}

// Returns the abstract value of the node's first output.
static inline const AbstractValue *sharding_get_first_result(const ShardingQuery *query) {
    return abstract_value_get(query->context->node->outputs);
}
