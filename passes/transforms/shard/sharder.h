// The state and internal interface of the pass shard. shard.c creates a Sharder and visits each node.
//
// Abstract values always describe the unsharded tensors of the original graph. The functions here take those
// tensors, and return values that are built next to them.
#pragma once

#include "analysis/estimates.h"
#include "manager/pass.h"
#include "ops/op_table.h"
#include "transforms/shard/deployment.h"
#include "transforms/shard/sizes.h"

typedef enum { SHARDING_REPLICATED, SHARDING_TILED, SHARDING_PARTIAL } ShardingKind;

// The distribution of one tensor over the devices.
typedef struct {
    ShardingKind kind; // replicated, tiled or partial
    Value *value;      // each device's local value
    ShardingSpec spec; // if tiled, the tiling; if replicated, the tiling that users should prefer, if any
    bool depends_on_sharded_input; // only then is the work on the tensor worth sharding

    ReductionKind reduction; // combines the partial results
    Value *divisor;          // of a partial mean: divides the sum
    OpCode epilogue_op;      // unless OP_Unknown: applied to the combined partial results
    DType dtype;             // of a partial result once it is combined; `value` has its accumulator dtype
    bool has_single_use;     // in the original graph

    ValueInfo declared;        // the type and attributes before sharding
    Value *replicated;         // caches the result of the gather or reduction
    Value *output_replacement; // the value that took the tensor's name as a graph output
} TensorSharding;

typedef struct {
    double total;      // of the unsharded graph
    double per_device; // of the device with the most work
} Flops;

typedef struct {
    PassRun *run;           // the parameters, remarks and error
    Graph *graph;           // rewritten in place
    Arena *scratch;         // cleared after each node
    Analysis *analysis;     // of the original graph
    NodeBuilder *builder;   // builds the new nodes
    SizeBuilder *sizes;     // builds the size computations
    int64_t device_count;   // parameter "devices"
    bool is_height_sharded; // the height is tiled, rather than the batch
    bool is_exact;          // parameter "exact"
    HashMap batch_sizes;    // the set of the inputs' sizes on their tiled axes

    TensorSharding **shardings; // by node id, then by port
    HashMap gradients;          // the set of the Values that are gradients averaged over the batch
    EffectCache effects;        // identifies random operators
    const Estimates *estimates; // of the original graph
    Flops flops;                // of the nodes visited so far
    double bytes_exchanged;     // received by all devices together
    int64_t sharded_node_count; // the nodes that run on shards
} Sharder;

// prepare.c
// Inlines all functions, and raises the opset to the first in which Slice takes its bounds as operands.
[[nodiscard]] bool shard_prepare_graph(PassRun *run);

// inputs.c
// Chooses the tiled axis of each graph input. Fails if "axes" is invalid or no input can be tiled.
[[nodiscard]] bool sharder_choose_input_axes(Sharder *sharder);
// Reads an entry of parameter "axes" for a tensor of `rank` axes. null gives AXIS_REPLICATED.
[[nodiscard]] bool shard_read_axis(const json_t *axis_json, int rank, int *axis, Error *error);

// tensor/tensor_cut.c
// Analyses the graph, shards its weights, and connects its outputs. Fails if none can be sharded.
[[nodiscard]] bool sharder_shard_weights(Sharder *sharder);

// layouts.c
typedef struct {
    int batch, height; // axis indices; AXIS_REPLICATED if absent or unknown
} AxisRoles;
// Returns a map to AxisRoles from each origin Value that flows into a convolution, pool or recurrent layer.
HashMap sharder_infer_axis_roles(Sharder *sharder);
// Returns whether `node` is a convolution, a transposed convolution or a pool.
bool shard_is_image_operator(const Node *node);
// Returns the height axis of a channels-first tensor with `rank` axes.
int shard_get_height_axis(int rank);
// Sets `*axis` to the axis of `letter` in a layout such as NC1HWC0, or to AXIS_REPLICATED if it has none.
// Returns false if `info` has no layout of `rank` axes.
bool shard_find_layout_axis(const ValueInfo *info, int rank, char letter, int *axis);

// tensor_sharding.c
// Returns the sharding of the origin of `tensor`, which must have been marked.
TensorSharding *sharder_get_sharding(const Sharder *sharder, Value *tensor);
// Records `tensor` as replicated, and returns the record.
TensorSharding *sharder_mark_replicated(Sharder *sharder, Value *tensor, bool depends_on_sharded_input);
// Records `tensor` as tiled by `spec`, which must be computable. `shard` is its local value.
void sharder_mark_tiled(Sharder *sharder, Value *tensor, ShardingSpec spec, Value *shard);
// Records `tensor` as the partial result that `partial` describes.
void sharder_mark_partial(Sharder *sharder, Value *tensor, TensorSharding partial);
// Registers the untiled axes of `tensor` as run-time sources of their symbolic sizes.
void sharder_register_size_sources(Sharder *sharder, Value *tensor);
// Connects `input` to the shard of its tensor under `spec`, and updates the port's declared type.
void sharder_use_shard(Sharder *sharder, Input *input, ShardingSpec spec);
// Connects `input` to its replicated tensor, and emits a remark if that requires a gather.
void sharder_use_replicated(Sharder *sharder, Input *input);
// Renames `tensor` to NAME/local, and gives its name to `result` unless that is nullptr.
void sharder_transfer_name(Sharder *sharder, Value *tensor, Value *result);
// Connects `port`, an output of a scope, to its replicated tensor.
void sharder_replicate_output(Sharder *sharder, Input *port);

// reshard.c
// Returns `tensor` replicated, gathering or reducing it on the first request.
Value *sharder_get_replicated(Sharder *sharder, Value *tensor);
// Returns the local shard of `tensor` under `spec`.
Value *sharder_get_shard(Sharder *sharder, Value *tensor, ShardingSpec spec);
// Returns each device's rows [starts, stops) of `tensor`, after padding it with `zero_padding[0]` leading and
// `zero_padding[1]` trailing rows of zeros. `zero_padding` may be nullptr.
Value *sharder_fetch_rows(Sharder *sharder, Value *tensor, int axis, SizeExpr *starts, SizeExpr *stops,
                          const int64_t *zero_padding);
// Returns each device's rows [starts, stops) of its local `tensor`, which has `rank` axes.
Value *sharder_slice_local_rows(Sharder *sharder, Value *tensor, int rank, int axis, SizeExpr *starts,
                                SizeExpr *stops);
// Returns the output of a collective over all devices. `bytes` is the total that they receive.
Value *sharder_emit_collective(Sharder *sharder, OpCode opcode, const Attrs *attrs, Values operands,
                               double bytes);
// Returns `list`, a vector of `count` integers, with element `index` replaced by the vector `replacement`.
Value *sharder_replace_list_element(Sharder *sharder, Value *list, int64_t count, int index,
                                    Value *replacement);

// accumulator.c
// Returns the dtype in which partial results of `dtype` are computed and combined.
[[nodiscard]] DType shard_get_accumulator_dtype(DType dtype);
// Returns `value` cast from `source_dtype` to `target_dtype`.
[[nodiscard]] Value *sharder_emit_cast(Sharder *sharder, Value *value, DType source_dtype,
                                       DType target_dtype);
// Casts the operand of `input` from `dtype` to its accumulator dtype, and updates the port's declared type.
void sharder_widen_input(Sharder *sharder, Input *input, DType dtype);
// Declares `output` with its accumulator dtype. It must have been marked, which saves the original type.
void sharder_widen_output(Sharder *sharder, Value *output);

// partial.c
// Records `tensor`, computed from shards, as a partial result. `local_dtype` is the dtype that its node now
// produces.
void sharder_record_partial_result(Sharder *sharder, Value *tensor, const ShardingQuery *query,
                                   DType local_dtype);
// Returns the AllReduce of `partial`, a tensor of `bytes` bytes. REDUCTION_MEAN yields the sum.
Value *sharder_emit_all_reduce(Sharder *sharder, Value *partial, ReductionKind reduction, double bytes);
// Returns the replicated value of `tensor`, which is a partial result.
Value *sharder_reduce_partial(Sharder *sharder, Value *tensor);
// Returns `tensor` on the last device and zeros on the others, in its accumulator dtype.
Value *sharder_mask_to_single_device(Sharder *sharder, Value *tensor);
// Rewrites a node that is linear in its partial operands, or already sums them across devices. Returns false
// for any other node.
bool sharder_propagate_partials(Sharder *sharder, const OpContext *context);
// Returns whether `node` is an AllReduce, or an unknown operator whose name ends in AllReduce.
bool shard_is_all_reduce(const Node *node);
// The name of each ReductionKind.
extern const char *const shard_reduction_names[];

// propagate.c
// Propagates `spec` from `source_operand` and rewrites the node to run on shards. Returns false if its
// sharding rule does not allow that.
bool sharder_propagate_sharding(Sharder *sharder, const OpContext *context, size_t source_operand,
                                ShardingSpec spec);
// Returns whether Slice accepts `dtype` in the opset of `graph`.
bool shard_is_sliceable_dtype(const Graph *graph, DType dtype);

// result_size.c
// Returns a new symbol for the result's size on the tiled axis, computed at run time from the sizes of the
// tiled operands; nullptr if one is not computable. The outer and block factors of `query->spec` must be 1.
[[nodiscard]] const Expr *shard_compute_result_size(SizeBuilder *sizes, const ShardingQuery *query);

// reshape_exchange.c
// Keeps a Reshape tiled on axis 0 where its input and result are not proved to have the same size on that
// axis. Returns whether it rewrote the node.
[[nodiscard]] bool sharder_reshape_by_exchange(Sharder *sharder, const OpContext *context);

// global_query.c
// Rewrites an operator that needs only the shape or range of the unsharded tensor. Returns false for any
// other node.
bool sharder_handle_global_query(Sharder *sharder, const OpContext *context);

// control.c
// Shards the bodies of a branch, a loop or a partition. Returns false if the node has no supported bodies.
bool sharder_shard_bodies(Sharder *sharder, const OpContext *context);

// cut_info.c
// Analyses the graph and finds the gradients. Fails if a cut_info attribute is invalid.
[[nodiscard]] bool cut_info_analyse_graph(Sharder *sharder);
// Returns whether `node` is an unknown operator with cut_info on every port.
bool cut_info_is_present(const Node *node);
// The ShardingRule of an operator that is described by cut_info.
bool cut_info_propagate_sharding(const Sharder *sharder, ShardingQuery *query);
// Returns whether the operator name of `node` is that of an optimiser update, such as ApplyAdam.
bool shard_is_optimiser(const Node *node);

// shard.c
// Shards the nodes of `scope`, whose inputs must have been marked. The caller handles its outputs.
void sharder_shard_scope(Sharder *sharder, Scope *scope);
// Adds the device id input and the deployment records.
void sharder_add_deployment(Sharder *sharder);
// Replaces the outputs of a random `node`, which must be marked as replicated, by those of device 0.
void sharder_broadcast_random_outputs(Sharder *sharder, Node *node);
// Adds the node's FLOPs to the totals. `work_fraction` is the largest fraction that one device computes.
void sharder_count_flops(Sharder *sharder, const OpContext *context, double work_fraction);
// Returns the first axis whose size is the tiled size of an input, or AXIS_REPLICATED.
int sharder_find_batch_axis(const Sharder *sharder, const AbstractValue *abstract_value);
// Returns whether `size` is computable, and is symbolic or at least the device count.
bool sharder_is_shardable_size(Sharder *sharder, const Expr *size);

// Returns whether the node concatenates its operands, and so does not broadcast them.
static inline bool shard_is_concat(const OpContext *context) {
    return context->code == OP_Concat || context->code == MS_QLinearConcat;
}

// Returns `spec` with its axis replaced by `axis`.
static inline ShardingSpec sharding_spec_set_axis(ShardingSpec spec, int axis) {
    spec.axis = axis;
    return spec;
}

// Returns whether `a` and `b` have the same axis and factors.
static inline bool sharding_spec_equal(ShardingSpec a, ShardingSpec b) {
    return a.axis == b.axis && a.outer == b.outer && a.units == b.units && a.block == b.block;
}
