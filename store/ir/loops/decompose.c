// Each tensor of the loop nest becomes an ONNX tensor whose shape is its extents, without some leading
// extents of 1. A Load or Store then needs no data movement if it accesses its buffer in order, a Transpose
// if it accesses all of the buffer in another order, and otherwise a Gather with indices that are computed
// from the strides.
#include "ir/loops/decompose.h"

#include "ir/loops/decomposer.h"
#include "ir/order.h"
#include "ir/verify.h"

constexpr int FIRST_OPSET_WITH_BROADCASTS = 7;
constexpr int FIRST_OPSET_WITH_ALLOWZERO = 14;
// From these opsets on, the axes of ReduceSum, and of the other reductions, are an operand.
constexpr int FIRST_OPSET_WITH_SUM_AXES_INPUT = 13;
constexpr int FIRST_OPSET_WITH_REDUCTION_AXES_INPUT = 18;

// The ONNX tensor for a tensor of the loop nest. Its shape is the last `rank` extents.
typedef struct {
    Value *value;
    int rank;
} DecomposedTensor;

typedef struct {
    KernelDecomposer decomposer;
    const Node *kernel;
    LoopAxes axes;
    SizePairs equal_sizes;
    HashMap decomposed; // from a value of the loop nest to its DecomposedTensor
    Error *error;
} LoopNest;

static DecomposedTensor get_decomposed(const LoopNest *nest, const Value *value) {
    return *(DecomposedTensor *)hash_map_get(&nest->decomposed, HASH_KEY(value));
}

static LoopSizes get_trailing_sizes(const LoopSizes *sizes, int count) {
    LoopSizes last = {.rank = count};
    memcpy(last.items, sizes->items + sizes->rank - count, (size_t)count * sizeof(Expr *));
    return last;
}

static Value *emit_range(KernelDecomposer *decomposer, const Expr *count) {
    Value *range[] = {decomposer_emit_size(decomposer, decomposer->loops->zero),
                      decomposer_emit_size(decomposer, count),
                      decomposer_emit_size(decomposer, decomposer->loops->one)};
    return decomposer_emit_node(decomposer, OP_Range, nullptr, range, COUNT_OF(range));
}

// Returns the tensor offset + i·strides.
static Value *emit_addresses(KernelDecomposer *decomposer, const Expr *offset, const LoopTensor *tensor) {
    int64_t unsqueezed_axes[MAX_RANK];
    Value *indices = decomposer_emit_size(decomposer, offset);
    for (int i = 0, rank = tensor->extents.rank; i < rank; i++) {
        Value *counter = emit_range(decomposer, tensor->extents.items[i]);
        Value *steps = DECOMPOSER_EMIT(decomposer, OP_Mul, nullptr, counter,
                                       decomposer_emit_size(decomposer, tensor->strides.items[i]));
        for (int j = i + 1; j < rank; j++) unsqueezed_axes[j - i - 1] = j - i;
        indices = DECOMPOSER_EMIT(
            decomposer, OP_Add, nullptr, indices,
            decomposer_emit_with_axes(decomposer, OP_Unsqueeze, steps, unsqueezed_axes, rank - 1 - i));
    }
    return indices;
}

static Value *emit_gather(KernelDecomposer *decomposer, Value *buffer, Value *indices) {
    return DECOMPOSER_EMIT(decomposer, OP_Gather, nullptr,
                           DECOMPOSER_EMIT(decomposer, OP_Reshape, nullptr, buffer,
                                           decomposer_emit_vector(decomposer, &(int64_t){-1}, 1)),
                           indices);
}

static Value *emit_for_unit_axes(KernelDecomposer *decomposer, OpCode opcode, Value *value,
                                 const LoopSizes *sizes) {
    int64_t unit_axes[MAX_RANK];
    int count = 0;
    for (int i = 0; i < sizes->rank; i++)
        if (sym_equals_constant(sizes->items[i], 1)) unit_axes[count++] = i;
    return decomposer_emit_with_axes(decomposer, opcode, value, unit_axes, count);
}

static Value *emit_reshape(KernelDecomposer *decomposer, Value *value, const LoopSizes *from,
                           const LoopSizes *to) {
    LoopSizes varying[] = {loop_sizes_remove_ones(from), loop_sizes_remove_ones(to)};
    LoopTensor contiguous;
    bool is_positive = true;
    for (int i = 0; i < to->rank; i++)
        is_positive &= sym_is_at_least_constant(decomposer->loops->symbols, to->items[i], 1);
    if (loop_sizes_equal(from, to)) return value;
    if (loop_sizes_equal(&varying[0], &varying[1]))
        return emit_for_unit_axes(decomposer, OP_Unsqueeze,
                                  emit_for_unit_axes(decomposer, OP_Squeeze, value, from), to);
    // Reshape interprets a size of 0 as "copy the input's size".
    if (is_positive)
        return DECOMPOSER_EMIT(decomposer, OP_Reshape, nullptr, value, decomposer_emit_sizes(decomposer, to));
    if (decomposer->opset >= FIRST_OPSET_WITH_ALLOWZERO) {
        Attr allowzero = attr_from_int(decomposer->body->graph->arena, "allowzero", 1);
        return DECOMPOSER_EMIT(decomposer, OP_Reshape, &allowzero, value,
                               decomposer_emit_sizes(decomposer, to));
    }
    if (loops_make_contiguous_tensor(decomposer->loops, to, &contiguous))
        return emit_gather(decomposer, value,
                           emit_addresses(decomposer, decomposer->loops->zero, &contiguous));
    decomposer->failure_reason = "the strides of the result are too complex";
    return value;
}

static bool is_identity_layout(const LoopLayout *layout) {
    for (int i = 0; i < layout->sizes.rank; i++) MATCH(layout->order[i] == i);
    return true;
}

static Value *emit_transpose(KernelDecomposer *decomposer, Value *value, const int64_t *order, int rank) {
    Attr perm = attr_from_ints(decomposer->body->graph->arena, "perm", order, (size_t)rank);
    return DECOMPOSER_EMIT(decomposer, OP_Transpose, &perm, value);
}

// Returns the term that an IndexedLoad adds to its addresses. The Gather checks and wraps the indexes.
static Value *emit_index_offsets(LoopNest *nest, const Node *load) {
    KernelDecomposer *decomposer = &nest->decomposer;
    const Expr *stride, *size;
    ASSERT_SUCCEEDS(loops_read_size_attr(decomposer->loops, load, "index_stride", &stride, nest->error));
    ASSERT_SUCCEEDS(loops_read_size_attr(decomposer->loops, load, "index_size", &size, nest->error));
    Value *range = emit_range(decomposer, size);
    Value *indexes = DECOMPOSER_EMIT(decomposer, OP_Gather, nullptr, range,
                                     get_decomposed(nest, node_get_operand(load, 1)).value);
    return DECOMPOSER_EMIT(decomposer, OP_Mul, nullptr, indexes, decomposer_emit_size(decomposer, stride));
}

static DecomposedTensor emit_buffer_read(LoopNest *nest, const Node *load, const LoopTensor *tensor) {
    KernelDecomposer *decomposer = &nest->decomposer;
    const LoopSizes *extents = &tensor->extents;
    Value *buffer = get_decomposed(nest, node_get_operand(load, 0)).value;
    LoopSizes shape, varying = loop_sizes_remove_ones(extents);
    LoopLayout layout;
    const Expr *offset;
    ASSERT_SUCCEEDS(loops_read_shape(decomposer->loops, node_get_operand(load, 0), &shape, nest->error));
    ASSERT_SUCCEEDS(loops_read_offset(decomposer->loops, load, &offset, nest->error));
    bool is_indexed = node_get_opcode(load) == PB_IndexedLoad;
    if (is_indexed || offset != decomposer->loops->zero ||
        !loops_tensor_covers_buffer_given(decomposer->loops, tensor, &shape, nest->equal_sizes, &layout)) {
        Value *addresses = emit_addresses(decomposer, offset, tensor);
        if (is_indexed)
            addresses =
                DECOMPOSER_EMIT(decomposer, OP_Add, nullptr, addresses, emit_index_offsets(nest, load));
        return (DecomposedTensor){.value = emit_gather(decomposer, buffer, addresses), .rank = extents->rank};
    }
    int rank = extents->rank;
    while (rank > shape.rank && extents->items[extents->rank - rank] == decomposer->loops->one) rank--;
    LoopSizes target = get_trailing_sizes(extents, rank);
    if (is_identity_layout(&layout))
        return (DecomposedTensor){.value = emit_reshape(decomposer, buffer, &shape, &target), .rank = rank};
    int64_t inverse[MAX_RANK];
    for (int i = 0; i < varying.rank; i++) inverse[layout.order[i]] = i;
    Value *transposed = emit_transpose(decomposer, emit_reshape(decomposer, buffer, &shape, &layout.sizes),
                                       inverse, varying.rank);
    return (DecomposedTensor){.value = emit_reshape(decomposer, transposed, &varying, &target), .rank = rank};
}

static DecomposedTensor decompose_load(LoopNest *nest, const Node *load, const LoopTensor *tensor) {
    DecomposedTensor result = emit_buffer_read(nest, load, tensor);
    if (loops_get_load_dtype(load) == node_get_operand(load, 0)->info.type->dtype) return result;
    Attr to = attr_from_int(load->scope->graph->arena, "to", loops_get_load_dtype(load));
    return (DecomposedTensor){.value = DECOMPOSER_EMIT(&nest->decomposer, OP_Cast, &to, result.value),
                              .rank = result.rank};
}

// The result has the shape of the buffer.
static DecomposedTensor decompose_store(LoopNest *nest, const Node *store, const LoopTensor *tensor) {
    KernelDecomposer *decomposer = &nest->decomposer;
    DecomposedTensor operand = get_decomposed(nest, node_get_operand(store, 0));
    LoopSizes shape, actual = get_trailing_sizes(&tensor->extents, operand.rank),
                     varying = loop_sizes_remove_ones(&actual);
    LoopLayout layout;
    ASSERT_SUCCEEDS(
        loops_read_shape(decomposer->loops, store->outputs->uses->user->outputs, &shape, nest->error));
    loops_tensor_covers_buffer(decomposer->loops, tensor, &shape, &layout);
    if (is_identity_layout(&layout))
        return (DecomposedTensor){.value = emit_reshape(decomposer, operand.value, &actual, &shape)};
    Value *transposed = emit_transpose(decomposer, emit_reshape(decomposer, operand.value, &actual, &varying),
                                       layout.order, varying.rank);
    return (DecomposedTensor){.value = emit_reshape(decomposer, transposed, &layout.sizes, &shape)};
}

static DecomposedTensor decompose_broadcast(LoopNest *nest, const Node *node, const LoopTensor *tensor) {
    KernelDecomposer *decomposer = &nest->decomposer;
    LoopTensor operand;
    LoopSizes target = tensor->extents;
    ASSERT_SUCCEEDS(
        loops_read_tensor(decomposer->loops, &nest->axes, node_get_operand(node, 0), &operand, nest->error));
    for (int i = 0; i < target.rank; i++)
        if (target.items[i] == operand.extents.items[i]) target.items[i] = decomposer->loops->one;
    Value *value = get_decomposed(nest, node_get_operand(node, 0)).value;
    return (DecomposedTensor){.value = DECOMPOSER_EMIT(decomposer, OP_Expand, nullptr, value,
                                                       decomposer_emit_sizes(decomposer, &target)),
                              .rank = target.rank};
}

// Adds or removes leading axes of size 1.
static Value *adjust_rank(KernelDecomposer *decomposer, DecomposedTensor tensor, int rank) {
    int64_t leading[MAX_RANK];
    for (int i = 0; i < MAX_RANK; i++) leading[i] = i;
    return rank > tensor.rank
               ? decomposer_emit_with_axes(decomposer, OP_Unsqueeze, tensor.value, leading,
                                           rank - tensor.rank)
               : decomposer_emit_with_axes(decomposer, OP_Squeeze, tensor.value, leading, tensor.rank - rank);
}

static DecomposedTensor decompose_reduce(LoopNest *nest, const Node *node) {
    KernelDecomposer *decomposer = &nest->decomposer;
    DecomposedTensor operand = get_decomposed(nest, node_get_operand(node, 0));
    LoopReduction reduction;
    int64_t axes[MAX_RANK];
    int axis_count = nest->axes.sizes.rank, count = 0;
    ASSERT_SUCCEEDS(loops_read_reduction(node, axis_count, &reduction, nest->error));
    // The leading axes that the operand omits have the extent 1, so reducing them has no effect.
    for (int i = 0; i < operand.rank; i++)
        if (reduction.axis_mask >> (axis_count - operand.rank + i) & 1) axes[count++] = i;
    if (!count) return operand;
    OpCode opcode = loops_reductions[reduction.kind].opcode;
    int first_opset =
        opcode == OP_ReduceSum ? FIRST_OPSET_WITH_SUM_AXES_INPUT : FIRST_OPSET_WITH_REDUCTION_AXES_INPUT;
    Attr attr = attr_from_ints(decomposer->body->graph->arena, "axes", axes, (size_t)count);
    Value *result = decomposer->opset < first_opset
                        ? DECOMPOSER_EMIT(decomposer, opcode, &attr, operand.value)
                        : DECOMPOSER_EMIT(decomposer, opcode, nullptr, operand.value,
                                          decomposer_emit_vector(decomposer, axes, count));
    return (DecomposedTensor){.value = result, .rank = operand.rank};
}

static DecomposedTensor decompose_iota(LoopNest *nest, const Node *node, const LoopTensor *tensor) {
    const Expr *offset;
    ASSERT_SUCCEEDS(loops_read_offset(nest->decomposer.loops, node, &offset, nest->error));
    return (DecomposedTensor){.value = emit_addresses(&nest->decomposer, offset, tensor),
                              .rank = tensor->extents.rank};
}

static DecomposedTensor decompose_operator(LoopNest *nest, Node *node) {
    OpCode opcode = node_get_opcode(node);
    int axis, axis_count = nest->axes.sizes.rank, rank = 0;
    bool is_concat = opcode == OP_Concat && loops_read_concat_axis(node, axis_count, &axis, nest->error);
    for (uint32_t i = 0; i < (opcode == OP_Clip ? 1 : node->operand_count); i++)
        rank = MAX(rank, get_decomposed(nest, node_get_operand(node, i)).rank);
    if (is_concat) rank = MAX(rank, axis_count - axis);
    if (is_concat)
        node_set_attr(node, attr_from_int(node->scope->graph->arena, "axis", axis - (axis_count - rank)));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        if (!node_get_operand(node, i)) continue;
        DecomposedTensor operand = get_decomposed(nest, node_get_operand(node, i));
        int target = is_concat || (opcode == OP_PRelu && !i) ? rank
                     : opcode == OP_Clip && i                ? 0
                                                             : operand.rank;
        node_set_operand(node, i, adjust_rank(&nest->decomposer, operand, target));
    }
    return (DecomposedTensor){.value = node->outputs, .rank = rank};
}

// Unless the operand is known to have the declared shape, a Reshape enforces that shape at run time.
static DecomposedTensor decompose_input(LoopNest *nest, Node *data) {
    Value *operand = node_get_operand(nest->kernel, (size_t)attrs_get_int(data->attrs, "index", 0));
    const Type *declared = data->outputs->info.type, *actual = loops_get_buffer_source(operand)->info.type;
    int64_t sizes[MAX_RANK];
    bool is_known = actual && actual->rank == declared->rank;
    for (int i = 0; i < declared->rank; i++) {
        sizes[i] = declared->dims[i].has_size ? declared->dims[i].size : 0;
        is_known = is_known && (!sizes[i] || (actual->dims[i].has_size && actual->dims[i].size == sizes[i]));
    }
    if (is_known) return (DecomposedTensor){.value = data->outputs};
    KernelDecomposer *decomposer = &nest->decomposer;
    return (DecomposedTensor){.value =
                                  DECOMPOSER_EMIT(decomposer, OP_Reshape, nullptr, data->outputs,
                                                  decomposer_emit_vector(decomposer, sizes, declared->rank))};
}

static DecomposedTensor decompose_node(LoopNest *nest, Node *node) {
    LoopTensor tensor;
    if (node_get_opcode(node) == OP_Data) return decompose_input(nest, node);
    if (node_get_opcode(node) == PB_Output) return get_decomposed(nest, node_get_operand(node, 0));
    ASSERT_SUCCEEDS(
        loops_read_tensor(nest->decomposer.loops, &nest->axes, node->outputs, &tensor, nest->error));
    switch (node_get_opcode(node)) {
    case PB_Reduce: return decompose_reduce(nest, node);
    case PB_Iota: return decompose_iota(nest, node, &tensor);
    case PB_IndexedLoad:
    case PB_Load: return decompose_load(nest, node, &tensor);
    case PB_Store: return decompose_store(nest, node, &tensor);
    case PB_Broadcast: return decompose_broadcast(nest, node, &tensor);
    default: return decompose_operator(nest, node);
    }
}

// A loop-level node with control edges becomes an Identity, which keeps those edges.
static DecomposedTensor preserve_control_edges(Node *node, DecomposedTensor result) {
    if (!loops_is_loop_level_node(node) || !node_has_control_edges(node)) return result;
    node_set_op(node, graph_get_known_op(node->scope->graph, OP_Identity));
    node_set_attrs(node, nullptr);
    node_set_operands(node, &result.value, 1);
    return (DecomposedTensor){.value = node->outputs, .rank = result.rank};
}

static void finalize_decomposed_node(const LoopNest *nest, Node *node) {
    Value *value = node->outputs;
    if (loops_is_loop_level_node(node)) {
        value_replace_uses(value, get_decomposed(nest, value).value);
        node_remove(node);
    } else if (node_is_operation(node)) {
        const Attrs *attrs = loops_remove_loop_attrs(node->scope->graph->arena, value->info.attrs);
        value_set_info(value, (ValueInfo){.type = nullptr,
                                          .attrs = attrs,
                                          .passthrough_fields = value->info.passthrough_fields});
    }
}

bool loops_decompose_kernel(LoopContext *loops, const Node *kernel, Scope *body, Arena *scratch,
                            Error *error) {
    LoopNest nest = {.decomposer = {.loops = loops,
                                    .body = body,
                                    .scratch = scratch,
                                    .opset = scope_get_opset(kernel->scope, "")},
                     .kernel = kernel,
                     .decomposed = hash_map_new(scratch),
                     .error = error};
    Nodes sorted = scope_get_sorted_nodes(body, scratch);
    TRY(loops_read_axes(loops, kernel->bodies, &nest.axes, error) &&
        loops_read_equal_sizes(loops, kernel->bodies, scratch, &nest.equal_sizes, error));
    if (nest.decomposer.opset < FIRST_OPSET_WITH_BROADCASTS)
        nest.decomposer.failure_reason = "kernels need opset 7 or later";
    EACH (node, sorted) {
        if (!(*node)->output_count) continue;
        nest.decomposer.anchor = *node;
        DecomposedTensor result = preserve_control_edges(*node, decompose_node(&nest, *node));
        Value *value = (*node)->outputs;
        hash_map_get_or_add(&nest.decomposed, HASH_KEY(value))->value = CLONE(scratch, &result, 1);
        if (!nest.decomposer.failure_reason) continue;
        error_set(error, ERROR_UNPROCESSABLE, "the node cannot be decomposed into ONNX operators: %s",
                  nest.decomposer.failure_reason);
        return fail_at_node(*node, error) || fail_at_node(kernel, error);
    }
    EACH (node, sorted)
        if ((*node)->output_count) finalize_decomposed_node(&nest, *node);
    return true;
}
