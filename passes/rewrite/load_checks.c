#include "rewrite/load_checks.h"

#include "ops/op_table.h"

// The ranks that an operator accepts for its first operand. A `max` of 0 means that it has no entry.
typedef struct {
    uint8_t min, max;
} RankRange;

// clang-format off
static const RankRange rank_ranges[OP_COUNT] = {
    [OP_Gemm] = {2, 2}, [OP_EyeLike] = {2, 2}, [OP_Multinomial] = {2, 2},
    [OP_LSTM] = {3, 3}, [OP_GRU] = {3, 3}, [OP_RNN] = {3, 3}, [OP_NonMaxSuppression] = {3, 3},
    [OP_DepthToSpace] = {4, 4}, [OP_SpaceToDepth] = {4, 4}, [OP_RoiAlign] = {4, 4},
    [OP_MatMul] = {1, MAX_RANK}, [OP_GatherND] = {1, MAX_RANK}, [OP_Compress] = {1, MAX_RANK},
    [OP_BatchNormalization] = {1, MAX_RANK}, [OP_Trilu] = {2, MAX_RANK}, [OP_Det] = {2, MAX_RANK},
    [OP_ReverseSequence] = {2, MAX_RANK}, [OP_GlobalAveragePool] = {2, MAX_RANK},
    [OP_GlobalMaxPool] = {2, MAX_RANK}, [OP_GridSample] = {3, MAX_RANK}};
// clang-format on

// `rank` is that of the tensor that the attribute "axis" refers to.
static bool has_invalid_axis(const OpContext *context, int64_t default_axis, int rank) {
    return !op_read_axis_or_default(context, default_axis, rank, &(int){});
}

static bool has_invalid_axes(const OpContext *context, size_t input, int rank) {
    IntList axes;
    bool is_listed[MAX_RANK];
    MATCH(op_read_int_list(context, "axes", input, &axes) == LIST_KNOWN);
    if (context->code == OP_Unsqueeze) rank += axes.count;
    if (!op_make_axis_mask(&axes, rank, is_listed)) return true;
    for (int i = 0; i < rank && context->code == OP_Squeeze; i++)
        if (is_listed[i] && sym_is_constant(op_get_input(context, 0)->dims[i]) &&
            !sym_equals_constant(op_get_input(context, 0)->dims[i], 1))
            return true;
    return false;
}

// Returns whether the operand at index `input` is a non-empty list whose length is not `expected_length`.
static bool has_wrong_length(const OpContext *context, size_t input, int expected_length) {
    int64_t length = abstract_value_count_elements(op_get_input(context, input));
    return length > 0 && length != expected_length;
}

// A 0 in the target copies the size of the input's axis with the same index, and only one size may be -1.
static bool has_invalid_target(const OpContext *context, int rank) {
    ExprList target;
    MATCH(op_read_expr_list(context, nullptr, 1, &target) == LIST_KNOWN);
    int free_axis_count = 0;
    for (int i = 0; i < target.count; i++) {
        if (!sym_is_constant(target.items[i])) continue;
        int64_t size = target.items[i]->constant;
        if (size < -1 || (!size && i >= rank && !attrs_get_int(context->attrs, "allowzero", 0))) return true;
        free_axis_count += size == -1;
    }
    return free_axis_count > 1;
}

static bool has_other_weight_rank(const OpContext *context, int rank) {
    return op_get_input(context, 1)->rank >= 0 && op_get_input(context, 1)->rank != rank;
}

static bool has_wrong_window_rank(const OpContext *context, int rank) {
    const Attr *kernel = attrs_find_list(context->attrs, "kernel_shape", ATTR_INT);
    return kernel && (int64_t)kernel->count + 2 != rank;
}

static bool has_invalid_slice_lists(const OpContext *context, int rank) {
    ExprList starts, ends;
    IntList steps;
    if (has_invalid_axes(context, 3, rank)) return true;
    if (op_read_int_list(context, nullptr, 4, &steps) == LIST_KNOWN)
        for (int i = 0; i < steps.count; i++)
            if (!steps.items[i]) return true;
    MATCH(op_read_expr_list(context, "starts", 1, &starts) == LIST_KNOWN &&
          op_read_expr_list(context, "ends", 2, &ends) == LIST_KNOWN);
    return starts.count > rank || starts.count != ends.count;
}

static bool has_too_deep_indices(const OpContext *context, int rank) {
    const Expr *depth = abstract_value_get_dim(op_get_input(context, 1), -1);
    return sym_is_constant(depth) &&
           depth->constant > rank - MAX(attrs_get_int(context->attrs, "batch_dims", 0), 0);
}

static bool is_not_square(const AbstractValue *matrix) {
    const Expr *rows = abstract_value_get_dim(matrix, -2), *columns = abstract_value_get_dim(matrix, -1);
    return sym_is_constant(rows) && sym_is_constant(columns) && rows->constant != columns->constant;
}

static bool has_wrong_pad_count(const OpContext *context, int rank) {
    ExprList pads;
    if (op_has_input(context, 3)) return has_invalid_axes(context, 3, rank);
    return op_read_expr_list(context, "pads", 1, &pads) == LIST_KNOWN && pads.count != 2 * rank;
}

static bool has_wrong_resize_length(const OpContext *context, int rank) {
    if (attrs_find(context->attrs, "axes")) return has_invalid_axes(context, NO_INPUT, rank);
    if (context->opset < 11) return has_wrong_length(context, 1, rank);
    return has_wrong_length(context, 2, rank) || has_wrong_length(context, 3, rank);
}

static bool has_invalid_flatten_axis(const OpContext *context, int rank) {
    int64_t axis = attrs_get_int(context->attrs, "axis", 1);
    return axis < -rank || axis > rank;
}

// Compares all axes but `ignored_axis`, which may be -1.
static bool has_static_shape_conflict(const AbstractValue *a, const AbstractValue *b, int ignored_axis) {
    MATCH(a->rank >= 0 && b->rank >= 0);
    if (a->rank != b->rank) return true;
    for (int i = 0; i < a->rank; i++)
        if (i != ignored_axis && sym_is_constant(a->dims[i]) && sym_is_constant(b->dims[i]) &&
            a->dims[i]->constant != b->dims[i]->constant)
            return true;
    return false;
}

// At run time an empty input may have any sizes, but not when they are static.
static bool has_invalid_concat_inputs(const OpContext *context, int rank) {
    int axis;
    if (!op_read_axis_or_default(context, 0, rank, &axis)) return true;
    const Expr *sizes[MAX_RANK] = {};
    for (uint32_t i = 0; i < context->node->operand_count; i++) {
        const AbstractValue *input = op_get_input(context, i);
        if (has_static_shape_conflict(&(AbstractValue){.rank = rank, .dims = sizes}, input, axis))
            return true;
        for (int j = 0; j < input->rank; j++)
            if (sym_is_constant(input->dims[j])) sizes[j] = input->dims[j];
    }
    return false;
}

static bool has_invalid_top_count(const OpContext *context, int rank) {
    int axis;
    if (!op_read_axis_or_default(context, -1, rank, &axis)) return true;
    const Expr *count = context->opset < 10
                            ? op_make_constant_dim(context, attrs_get_int(context->attrs, "k", 0))
                            : op_get_scalar_input(context, 1);
    return sym_is_constant(count) && sym_is_constant(op_get_input(context, 0)->dims[axis]) &&
           count->constant > op_get_input(context, 0)->dims[axis]->constant;
}

// Inference propagates the elements of shape vectors, and so detects an index beyond the result of a Shape.
static bool has_invalid_gather_index(const OpContext *context, int rank) {
    if (has_invalid_axis(context, 0, rank)) return true;
    const Expr **indices = abstract_value_get_elements(context->analysis, op_get_input(context, 1));
    int64_t length = rank == 1 ? abstract_value_count_elements(op_get_input(context, 0)) : -1;
    for (int64_t i = 0; indices && length >= 0 && i < abstract_value_count_elements(op_get_input(context, 1));
         i++)
        if (sym_is_constant(indices[i]) && (indices[i]->constant >= length || indices[i]->constant < -length))
            return true;
    return false;
}

static bool has_negative_size(const OpContext *context, size_t input) {
    ExprList sizes;
    MATCH(op_read_expr_list(context, nullptr, input, &sizes) == LIST_KNOWN);
    for (int i = 0; i < sizes.count; i++)
        if (sym_is_constant(sizes.items[i]) && sizes.items[i]->constant < 0) return true;
    return false;
}

// If the ranks of all inputs are known, only an invalid equation leaves the result's rank unknown.
static bool has_invalid_equation(const OpContext *context) {
    for (uint32_t i = 0; i < context->node->operand_count; i++) MATCH(op_get_input(context, i)->rank >= 0);
    return abstract_value_get(context->node->outputs)->rank < 0;
}

// Before opset 11, inference requires both branches to give the same shapes.
static bool has_different_branch_shapes(const OpContext *context) {
    const Scope *first = context->node->bodies, *second = first ? first->next_body : nullptr;
    for (uint32_t i = 0; context->opset < 11 && second && i < context->node->output_count; i++)
        if (has_static_shape_conflict(abstract_value_get(node_get_operand(first->output, i)),
                                      abstract_value_get(node_get_operand(second->output, i)), -1))
            return true;
    return false;
}

static bool has_rank_conflict(const OpContext *context, int rank) {
    switch (context->code) {
    case OP_Softmax:
    case OP_LogSoftmax:
    case OP_Hardmax: return has_invalid_axis(context, context->opset < 13 ? 1 : -1, rank);
    case OP_TopK: return has_invalid_top_count(context, rank);
    case OP_LayerNormalization:
    case OP_RMSNormalization: return has_invalid_axis(context, -1, rank);
    case OP_ArgMax:
    case OP_ArgMin:
    case OP_Split:
    case OP_SplitToSequence: return has_invalid_axis(context, 0, rank);
    case OP_OneHot: return has_invalid_axis(context, -1, rank + 1);
    case OP_Flatten: return has_invalid_flatten_axis(context, rank);
    case OP_Gather: return has_invalid_gather_index(context, rank);
    case OP_Concat: return has_invalid_concat_inputs(context, rank);
    case OP_ConstantOfShape: return rank != 1 || has_negative_size(context, 0);
    case OP_Expand: return has_negative_size(context, 1);
    case OP_Einsum: return has_invalid_equation(context);
    case OP_Squeeze:
    case OP_Unsqueeze: return has_invalid_axes(context, 1, rank);
    case OP_Slice: return has_invalid_slice_lists(context, rank);
    case OP_GatherND: return has_too_deep_indices(context, rank);
    case OP_Det: return is_not_square(op_get_input(context, 0));
    case OP_Transpose: return !op_read_transpose_perm(context, rank, (int[MAX_RANK]){});
    case OP_Reshape: return has_invalid_target(context, rank);
    case OP_Tile: return has_wrong_length(context, 1, rank);
    case OP_Pad: return has_wrong_pad_count(context, rank);
    case OP_Upsample:
    case OP_Resize: return has_wrong_resize_length(context, rank);
    case OP_Gemm: return has_other_weight_rank(context, rank);
    case OP_MatMul: return op_get_input(context, 1)->rank == 0;
    case OP_Conv:
    case OP_ConvTranspose:
        return has_other_weight_rank(context, rank) || has_wrong_window_rank(context, rank);
    case OP_AveragePool:
    case OP_LpPool:
    case OP_MaxPool: return has_wrong_window_rank(context, rank);
    case OP_Range: return rank != 0;
    default:
        return context->code >= OP_ReduceL1 && context->code <= OP_ReduceSumSquare &&
               has_invalid_axes(context, 1, rank);
    }
}

bool load_checks_is_node_rejected(const OpContext *context) {
    if (context->code == OP_If) return has_different_branch_shapes(context);
    int rank = op_get_input(context, 0)->rank;
    MATCH(op_get_info(context->node)->infer && op_get_input(context, 0)->kind == TYPE_TENSOR && rank >= 0);
    RankRange range = rank_ranges[context->code];
    return (range.max && (rank < range.min || rank > range.max)) || has_rank_conflict(context, rank);
}
