#include "transforms/simplify/permutation.h"

#include "ir/schema/schema.h"
#include "transforms/simplify/rules.h"

// The argument of an AxisRule.
typedef struct {
    Rewriter *rewriter;
    Node *node;
    OpContext context;
    const Permutation *input;
    Permutation *output; // initially equal to `input`
    bool is_rewriting;   // if false, the rule only checks the node and sets `output`
} Commutation;

// Returns whether the node commutes with the Transpose, and adapts its axes if `is_rewriting` is set.
typedef bool AxisRule(Commutation *commutation);

// An explicit perm gives the rank even where shapes do not.
bool permutation_read_transpose(Rewriter *rewriter, Node *node, Permutation *permutation) {
    OpContext context = op_make_context(rewriter->analysis, node);
    const Attr *listed = attrs_find_list(node->attrs, "perm", ATTR_INT);
    permutation->rank = listed ? (int)MIN(listed->count, MAX_RANK) : op_get_input(&context, 0)->rank;
    return op_read_transpose_perm(&context, permutation->rank, permutation->axes);
}

bool permutation_equal(const Permutation *a, const Permutation *b) {
    return a->rank == b->rank && !memcmp(a->axes, b->axes, (size_t)a->rank * sizeof *a->axes);
}

bool permutation_is_identity(const Permutation *permutation) {
    for (int i = 0; i < permutation->rank; i++) MATCH(permutation->axes[i] == i);
    return true;
}

const Attrs *permutation_make_attrs(const Rewriter *rewriter, const Permutation *permutation) {
    Arena *arena = rewriter->graph->arena;
    int64_t axes[MAX_RANK];
    for (int i = 0; i < permutation->rank; i++) axes[i] = permutation->axes[i];
    return attrs_set(arena, nullptr, attr_from_ints(arena, "perm", axes, (size_t)permutation->rank));
}

Value *permutation_emit_constant(Rewriter *rewriter, Node *anchor, const Value *constant,
                                 const Permutation *permutation) {
    const Literal *literal = abstract_value_get(constant)->literal;
    int rank = permutation->rank;
    int64_t sizes[MAX_RANK] = {}, strides[MAX_RANK] = {}, index[MAX_RANK] = {}, stride = 1;
    for (int i = rank - 1, axis = literal->rank - 1; i >= 0; i--, axis--) {
        strides[permutation->axes[i]] = stride;
        stride *= sizes[permutation->axes[i]] = axis >= 0 ? literal->dims[axis] : 1;
    }
    int64_t element_size = dtype_count_bytes(literal->dtype, 1), offset = 0;
    const char *source =
        abstract_value_load_data(rewriter->analysis, abstract_value_get(constant), rewriter->scratch);
    char *permuted = arena_alloc_raw(rewriter->scratch, literal->blob->size);
    for (int64_t i = 0; i < literal->count; i++) {
        memcpy(permuted + i * element_size, source + offset * element_size, (size_t)element_size);
        for (int axis = rank - 1; axis >= 0; axis--) {
            offset += strides[axis];
            if (++index[axis] < sizes[axis]) break;
            offset -= strides[axis] * sizes[axis];
            index[axis] = 0;
        }
    }
    return rewriter_emit_constant(rewriter, anchor, literal->dtype, rank, sizes, permuted);
}

// Removes from the output's permutation the axes of the transposed operand that `is_removed` selects.
static void remove_axes(Commutation *commutation, const bool *is_removed) {
    const Permutation *input = commutation->input;
    commutation->output->rank = 0;
    for (int i = 0; i < input->rank; i++) {
        if (is_removed[i]) continue;
        int axis = input->axes[i];
        for (int j = 0; j < input->rank; j++) axis -= is_removed[j] && input->axes[j] < input->axes[i];
        commutation->output->axes[commutation->output->rank++] = axis;
    }
}

// Sets a list that older opsets pass as the attribute `attr_name` and newer ones as operand `index`.
static void set_list(Commutation *commutation, const char *attr_name, size_t index, const IntList *list) {
    Rewriter *rewriter = commutation->rewriter;
    Node *node = commutation->node;
    if (!commutation->is_rewriting) return;
    if (attr_name && schema_find_attr(schema_find_for_node(node), attr_name)) {
        rewriter_set_list_operand(rewriter, node, attr_name, list->items, list->count);
        return;
    }
    // The index operands of a Slice must have one dtype.
    DType dtype =
        commutation->context.code == OP_Slice ? op_get_input(&commutation->context, 1)->dtype : DT_INT64;
    int64_t data[COUNT_OF(list->items)];
    for (int i = 0; i < list->count; i++) element_set_integer(dtype, data, i, list->items[i]);
    rewriter_replace_operand(rewriter, node, index,
                             rewriter_emit_constant(rewriter, node, dtype, 1, &(int64_t){list->count}, data));
}

// Sets the list "axes" to the untransposed axes that `mask` selects, in ascending order.
static void set_axis_mask(Commutation *commutation, const bool *mask) {
    IntList axes = {};
    for (int axis = 0; axis < commutation->input->rank; axis++)
        for (int i = 0; i < commutation->input->rank; i++)
            if (mask[i] && commutation->input->axes[i] == axis) axes.items[axes.count++] = axis;
    set_list(commutation, "axes", 1, &axes);
}

// Maps the items of `axes`, and stores them as set_list() does.
static bool map_axis_list(Commutation *commutation, const char *attr_name, size_t index, IntList *axes) {
    for (int i = 0, axis; i < axes->count; i++) {
        MATCH(op_normalize_axis(axes->items[i], commutation->input->rank, &axis));
        axes->items[i] = commutation->input->axes[axis];
    }
    set_list(commutation, attr_name, index, axes);
    return true;
}

// Reorders a list that has `group_count` runs of one item per axis.
static bool reorder_list(Commutation *commutation, const char *attr_name, size_t index, int group_count) {
    int rank = commutation->input->rank;
    IntList list, reordered = {.count = group_count * rank};
    MATCH(op_read_int_list(&commutation->context, attr_name, index, &list) == LIST_KNOWN &&
          list.count == reordered.count);
    for (int i = 0; i < list.count; i++)
        reordered.items[i / rank * rank + commutation->input->axes[i % rank]] = list.items[i];
    set_list(commutation, attr_name, index, &reordered);
    return true;
}

static bool commute_elementwise(Commutation *) {
    return true;
}

static bool commute_axis_attr(Commutation *commutation) {
    int axis;
    MATCH(op_read_axis(&commutation->context, commutation->input->rank, &axis));
    if (commutation->is_rewriting)
        node_set_attr(commutation->node, attr_from_int(commutation->rewriter->graph->arena, "axis",
                                                       commutation->input->axes[axis]));
    return true;
}

// Before opset 13, these operators cover all axes from "axis" on.
static bool commute_softmax(Commutation *commutation) {
    return commutation->context.opset >= 13 && commute_axis_attr(commutation);
}

static bool commute_quantisation(Commutation *commutation) {
    const AbstractValue *scale = op_get_input(&commutation->context, 1);
    MATCH(!attrs_get_int(commutation->node->attrs, "block_size", 0));
    return abstract_value_count_elements(scale) == 1 ||
           (scale->rank == 1 && commutation->context.opset >= 13 && commute_axis_attr(commutation));
}

static bool commute_gather(Commutation *commutation) {
    int axis, index_rank = op_get_input(&commutation->context, 1)->rank;
    bool is_removed[MAX_RANK] = {};
    MATCH((index_rank == 0 || index_rank == 1) &&
          op_read_axis(&commutation->context, commutation->input->rank, &axis));
    is_removed[axis] = index_rank == 0;
    remove_axes(commutation, is_removed);
    return commute_axis_attr(commutation);
}

// Returns whether `mean` is the mean or the variance of a normalisation, which runtimes fuse on the last
// axes.
static bool is_normalisation_statistic(const Node *mean) {
    const Value *x = node_get_operand(mean, 0);
    MATCH(node_get_opcode(mean) == OP_ReduceMean && rewriter_get_int_attr(mean, "keepdims"));
    EACH_USE (use, mean->outputs)
        if (node_get_opcode(use->user) == OP_Sub) return true;
    return node_get_opcode(x->node) == OP_Pow;
}

static bool commute_reduction(Commutation *commutation) {
    const OpContext *context = &commutation->context;
    int rank = commutation->input->rank;
    bool is_reduced[MAX_RANK];
    MATCH(rank && op_read_reduced_axes(context, rank, is_reduced) && memchr(is_reduced, true, (size_t)rank) &&
          !(is_reduced[rank - 1] && is_normalisation_statistic(commutation->node)));
    if (!op_get_int_attr(context, "keepdims")) remove_axes(commutation, is_reduced);
    if (context->code == OP_ArgMax || context->code == OP_ArgMin) return commute_axis_attr(commutation);
    set_axis_mask(commutation, is_reduced);
    return true;
}

static bool commute_squeeze(Commutation *commutation) {
    IntList axes;
    bool is_removed[MAX_RANK];
    MATCH(op_read_int_list(&commutation->context, "axes", 1, &axes) == LIST_KNOWN && axes.count &&
          op_make_axis_mask(&axes, commutation->input->rank, is_removed));
    remove_axes(commutation, is_removed);
    set_axis_mask(commutation, is_removed);
    return true;
}

// The new axes keep their indices, so the node does not change.
static bool commute_unsqueeze(Commutation *commutation) {
    IntList axes;
    bool is_new[MAX_RANK];
    MATCH(op_read_int_list(&commutation->context, "axes", 1, &axes) == LIST_KNOWN);
    int rank = commutation->input->rank + axes.count, old_axes[MAX_RANK], old_count = 0;
    MATCH(rank <= MAX_RANK && op_make_axis_mask(&axes, rank, is_new));
    for (int i = 0; i < rank; i++)
        if (!is_new[i]) old_axes[old_count++] = i;
    commutation->output->rank = rank;
    for (int i = 0, next = 0; i < rank; i++)
        commutation->output->axes[i] = is_new[i] ? i : old_axes[commutation->input->axes[next++]];
    return true;
}

static bool commute_slice(Commutation *commutation) {
    const OpContext *context = &commutation->context;
    IntList axes;
    ExprList starts;
    ListState state = op_read_int_list(context, "axes", 3, &axes);
    MATCH(state && (!op_has_input(context, 1) || dtype_is_integer(op_get_input(context, 1)->dtype)));
    if (state == LIST_ABSENT) {
        MATCH(op_read_expr_list(context, "starts", 1, &starts) == LIST_KNOWN);
        for (axes.count = 0; axes.count < starts.count; axes.count++) axes.items[axes.count] = axes.count;
    }
    return map_axis_list(commutation, "axes", 3, &axes);
}

static bool commute_pad(Commutation *commutation) {
    IntList axes;
    ListState state = op_read_int_list(&commutation->context, nullptr, 3, &axes);
    return state == LIST_KNOWN ? map_axis_list(commutation, nullptr, 3, &axes)
                               : state == LIST_ABSENT && reorder_list(commutation, "pads", 1, 2);
}

static bool commute_repetition(Commutation *commutation) {
    return reorder_list(commutation, nullptr, 1, 1);
}

static bool commute_cumulative(Commutation *commutation) {
    const Expr *operand = op_get_scalar_input(&commutation->context, 1);
    int axis;
    MATCH(sym_is_constant(operand) && op_normalize_axis(operand->constant, commutation->input->rank, &axis));
    if (commutation->is_rewriting)
        rewriter_replace_operand(commutation->rewriter, commutation->node, 1,
                                 rewriter_emit_constant(commutation->rewriter, commutation->node, DT_INT64, 0,
                                                        nullptr, &(int64_t){commutation->input->axes[axis]}));
    return true;
}

// Runtimes interpolate only the last two axes of four in every mode. "nearest" works on any axis.
static bool commute_resize(Commutation *commutation) {
    const OpContext *context = &commutation->context;
    int rank = commutation->input->rank;
    bool is_nearest = string_equal(op_get_string_attr(context, "mode"), "nearest");
    const float *scales = op_get_resize_scales(context, rank);
    MATCH(
        !attrs_find(context->attrs, "axes") &&
        (is_nearest || (rank == 4 && dtype_is_float(op_get_input(context, 0)->dtype))) &&
        !string_equal(op_get_string_attr(context, "coordinate_transformation_mode"), "tf_crop_and_resize") &&
        string_equal(attrs_get_string(context->attrs, "keep_aspect_ratio_policy", "stretch"), "stretch"));
    float reordered[MAX_RANK];
    for (int i = 0; i < rank; i++) {
        const Expr *size = abstract_value_get_dim(op_get_input(context, 0), i);
        bool is_unchanged =
            scales ? scales[i] == 1
                   : size && size == abstract_value_get_dim(abstract_value_get_result(commutation->node), i);
        MATCH(is_nearest || is_unchanged || commutation->input->axes[i] >= 2);
        reordered[commutation->input->axes[i]] = scales ? scales[i] : 1;
    }
    if (!scales) return reorder_list(commutation, nullptr, 3, 1);
    if (commutation->is_rewriting)
        rewriter_replace_operand(commutation->rewriter, commutation->node, context->opset >= 11 ? 2 : 1,
                                 rewriter_emit_constant(commutation->rewriter, commutation->node, DT_FLOAT32,
                                                        1, &(int64_t){rank}, reordered));
    return true;
}

static AxisRule *find_axis_rule(const Node *node) {
    OpCode code = node_get_opcode(node);
    switch (code) {
    case OP_Concat:
    case OP_GatherElements:
    case OP_LpNormalization:
    case OP_Split:
    case OP_TopK: return commute_axis_attr;
    case OP_Hardmax:
    case OP_LogSoftmax:
    case OP_Softmax: return commute_softmax;
    case OP_DequantizeLinear:
    case OP_QuantizeLinear: return commute_quantisation;
    case OP_CumProd:
    case OP_CumSum: return commute_cumulative;
    case OP_Expand:
    case OP_Tile: return commute_repetition;
    case OP_Gather: return commute_gather;
    case OP_Pad: return commute_pad;
    case OP_Resize: return commute_resize;
    case OP_Slice: return commute_slice;
    case OP_Squeeze: return commute_squeeze;
    case OP_Unsqueeze: return commute_unsqueeze;
    // Their bias must be a vector.
    case MS_BiasGelu:
    case MS_FastGelu: return node->operand_count == 1 ? commute_elementwise : nullptr;
    default:
        if (simplify_is_reduction(code)) return commute_reduction;
        return op_get_opcode_info(code)->traits & TRAIT_ELEMENTWISE ? commute_elementwise : nullptr;
    }
}

uint32_t permutation_count_data_operands(const Node *node) {
    AxisRule *rule = find_axis_rule(node);
    OpCode code = node_get_opcode(node);
    bool has_only_data = rule == commute_elementwise || code == OP_Concat || code == OP_GatherElements;
    return has_only_data ? node->operand_count : rule && node->operand_count;
}

static bool apply_axis_rule(Rewriter *rewriter, Node *node, const Permutation *input, Permutation *output,
                            bool is_rewriting) {
    *output = *input;
    return find_axis_rule(node)(&(Commutation){.rewriter = rewriter,
                                               .node = node,
                                               .context = op_make_context(rewriter->analysis, node),
                                               .input = input,
                                               .output = output,
                                               .is_rewriting = is_rewriting});
}

bool permutation_propagate(Rewriter *rewriter, Node *node, const Permutation *input, Permutation *output) {
    return permutation_count_data_operands(node) && rewriter_get_producer(rewriter, node->outputs) &&
           rewriter_can_create_op(rewriter, node_get_opcode(node)) &&
           apply_axis_rule(rewriter, node, input, output, false) &&
           abstract_value_get_result(node)->rank == output->rank;
}

void permutation_rewrite_axes(Rewriter *rewriter, Node *node, const Permutation *input) {
    apply_axis_rule(rewriter, node, input, &(Permutation){}, true);
}
