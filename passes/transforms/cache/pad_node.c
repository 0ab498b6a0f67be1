// Chooses the padding rule of a node, and has the rules of the operators that compute.
#include "ir/verify.h"
#include "transforms/cache/padder.h"

#include <math.h>

// Returns whether the leading `rank` sizes of `operand` are each 1 or that of `result`, aligned at
// `result_rank`.
static bool broadcasts_unchanged(const AbstractValue *operand, int rank, const AbstractValue *result,
                                 int result_rank) {
    MATCH(rank <= result_rank);
    for (int i = 1; i <= rank; i++)
        MATCH(sym_equals_constant(operand->dims[rank - i], 1) ||
              operand->dims[rank - i] == result->dims[result_rank - i]);
    return true;
}

static bool pad_elementwise(Padder *padder, const OpContext *context) {
    const AbstractValue *result = abstract_value_get(padder->node->outputs);
    for (uint32_t i = 0; i < padder->node->operand_count; i++) {
        const AbstractValue *operand = op_get_input(context, i);
        MATCH(!op_has_input(context, i) ||
              broadcasts_unchanged(operand, operand->rank, result, result->rank));
    }
    // The padding of an integer divisor could be zero.
    if ((context->code == OP_Div || context->code == OP_Mod) && dtype_is_integer(result->dtype))
        MATCH(abstract_value_count_elements(op_get_input(context, 1)) >= 0);
    return true;
}

// For Expand and ConstantOfShape, whose last operand is a shape.
static bool pad_shape_operand(Padder *padder, const OpContext *context) {
    const AbstractValue *input = op_get_input(context, 0),
                        *result = abstract_value_get(padder->node->outputs);
    MATCH(context->code != OP_Expand || broadcasts_unchanged(input, input->rank, result, result->rank));
    int64_t shape[MAX_RANK];
    padder_get_padded_shape(padder, result, shape);
    node_set_operand(padder->node, padder->node->operand_count - 1,
                     padder_emit_ints(padder, shape, result->rank));
    return true;
}

static void fill_operand(Padder *padder, size_t index, const AbstractValue *tensor, int axis, double fill) {
    node_set_operand(padder->node, index,
                     padder_emit_fill(padder, node_get_operand(padder->node, index), tensor, axis, fill));
}

static bool pad_softmax(Padder *padder, const OpContext *context) {
    const AbstractValue *input = op_get_input(context, 0);
    int axis;
    MATCH(op_read_axis(context, input->rank, &axis) && dtype_is_float(input->dtype));
    fill_operand(padder, 0, input, axis, -INFINITY);
    return true;
}

// Both operands get zeros, since zero times a NaN in the other's padding is NaN.
static bool pad_matmul(Padder *padder, const OpContext *context) {
    const AbstractValue *left = op_get_input(context, 0), *right = op_get_input(context, 1),
                        *result = abstract_value_get(padder->node->outputs);
    MATCH(left->rank >= 2 && right->rank >= 2 && dtype_is_numeric(result->dtype));
    MATCH(left->dims[left->rank - 1] == right->dims[right->rank - 2]);
    MATCH(broadcasts_unchanged(left, left->rank - 2, result, result->rank - 2) &&
          broadcasts_unchanged(right, right->rank - 2, result, result->rank - 2));
    fill_operand(padder, 0, left, left->rank - 1, 0);
    fill_operand(padder, 1, right, right->rank - 2, 0);
    return true;
}

static bool pad_reduction(Padder *padder, const OpContext *context) {
    const AbstractValue *input = op_get_input(context, 0);
    bool is_reduced[MAX_RANK];
    MATCH(op_read_reduced_axes(context, input->rank, is_reduced));
    bool is_sum = context->code == OP_ReduceSum && dtype_is_numeric(input->dtype),
         is_float_max = context->code == OP_ReduceMax && dtype_is_float(input->dtype);
    for (int axis = 0; axis < input->rank; axis++) {
        if (!is_reduced[axis] || sym_is_constant(input->dims[axis])) continue;
        MATCH(is_sum || is_float_max);
        fill_operand(padder, 0, input, axis, is_sum ? 0 : -INFINITY);
    }
    return true;
}

static bool pad_attention(Padder *padder, const OpContext *context) {
    const AbstractValue *query = op_get_input(context, 0), *key = op_get_input(context, 1),
                        *value = op_get_input(context, 2), *mask = op_get_input(context, 3);
    MATCH(padder->node->operand_count <= 4 && padder->node->output_count == 1 && key->rank >= 3 &&
          value->rank == key->rank && query->rank == key->rank && abstract_value_count_elements(query) >= 0);
    int axis = key->rank - 2;
    const Expr *length = key->dims[axis];
    MATCH(value->dims[axis] == length);
    if (op_has_input(context, 3)) {
        MATCH(abstract_value_get_dim(mask, -1) == length &&
              (mask->dtype == DT_BOOL || dtype_is_float(mask->dtype)));
        fill_operand(padder, 3, mask, mask->rank - 1, -INFINITY);
    } else {
        Value *is_valid = padder_emit_validity(padder, &(AbstractValue){.rank = 1, .dims = &length}, 0);
        int64_t shape[] = {query->dims[axis]->constant, 1};
        node_set_operand(padder->node, 3,
                         PADDER_EMIT(padder, OP_Expand, is_valid, padder_emit_ints(padder, shape, 2)));
    }
    fill_operand(padder, 1, key, axis, 0);
    fill_operand(padder, 2, value, axis, 0);
    return true;
}

// For operators in which no original element depends on a later index of a padded axis.
static bool check_unaffected_by_padding(Padder *, const OpContext *context) {
    int axis;
    if (context->code == OP_CumSum) return !op_get_int_attr(context, "reverse");
    if (context->code != OP_Split) return true;
    const AbstractValue *input = op_get_input(context, 0);
    return op_read_axis(context, input->rank, &axis) && sym_is_constant(input->dims[axis]);
}

static PaddingRule *find_rule(const Node *node) {
    switch (node_get_opcode(node)) {
    case OP_Reshape:
    case OP_Flatten:
    case OP_Squeeze:
    case OP_Unsqueeze: return padder_pad_view;
    case OP_Range: return padder_pad_range;
    case OP_Slice: return padder_pad_slice;
    case OP_Concat: return padder_pad_concat;
    case OP_Gather:
    case OP_GatherND: return padder_pad_gather;
    case OP_Expand:
    case OP_ConstantOfShape: return pad_shape_operand;
    case OP_Softmax:
    case OP_LogSoftmax: return pad_softmax;
    case OP_MatMul: return pad_matmul;
    case OP_ReduceSum:
    case OP_ReduceMax:
    case OP_ReduceMin:
    case OP_ReduceMean: return pad_reduction;
    case OP_Attention: return pad_attention;
    case OP_Identity:
    case OP_Cast:
    case OP_CastLike:
    case OP_Transpose:
    case OP_Trilu:
    case OP_CumSum:
    case OP_Split: return check_unaffected_by_padding;
    default: return op_has_trait(node, TRAIT_ELEMENTWISE) ? pad_elementwise : nullptr;
    }
}

// Computes a small integer result, such as a shape, from the position, since the padded shapes no longer give
// it.
static bool replace_size_arithmetic(Padder *padder) {
    MATCH(padder->node->output_count == 1 && !padder->node->bodies);
    const AbstractValue *result = abstract_value_get(padder->node->outputs);
    const Expr **elements = abstract_value_get_elements(padder->analysis, result);
    int64_t shape[MAX_RANK];
    MATCH(elements && abstract_value_get_static_sizes(result, shape));
    for (int64_t i = 0; i < abstract_value_count_elements(result); i++)
        MATCH(padder_is_linear(padder, elements[i]));
    Value *sizes = padder_emit_sizes(padder, elements, result->rank, shape);
    bool needs_cast = result->dtype != DT_INT64;
    padder_replace_node(padder, needs_cast ? OP_Cast : OP_Identity,
                        needs_cast ? padder_make_int_attrs(padder, "to", result->dtype) : nullptr,
                        VALUE_LIST(sizes));
    return true;
}

static bool has_linear_shape(const Padder *padder, const Value *value) {
    const AbstractValue *tensor = abstract_value_get(value);
    MATCH(tensor->kind == TYPE_TENSOR && tensor->rank >= 0);
    for (int axis = 0; axis < tensor->rank; axis++) {
        const Expr *size = tensor->dims[axis];
        // The padded size must be the largest.
        MATCH(padder_is_linear(padder, size) && padder_get_padded_size(padder, size) >= size->constant);
    }
    return true;
}

// Returns whether an operand or output is padded, or an operand that determines the output's shape is
// computed.
static bool needs_rule(const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++)
        if (node->outputs[i].name->size &&
            abstract_value_count_elements(abstract_value_get(&node->outputs[i])) < 0)
            return true;
    OpCode opcode = node_get_opcode(node);
    bool takes_sizes_only = opcode == OP_Range || opcode == OP_ConstantOfShape,
         takes_sizes = takes_sizes_only || opcode == OP_Reshape || opcode == OP_Expand || opcode == OP_Slice;
    for (uint32_t i = 0; i < node->input_count; i++) {
        const Value *value = node->inputs[i].value;
        if (!value || input_is_control(&node->inputs[i])) continue;
        const AbstractValue *operand = abstract_value_get(value);
        if (abstract_value_count_elements(operand) < 0 ||
            (takes_sizes && (i || takes_sizes_only) && !operand->literal))
            return true;
    }
    return false;
}

bool padder_pad_node(Padder *padder, Node *node) {
    Error *error = padder->run->error;
    padder->node = node;
    if (!node_is_operation(node) || replace_size_arithmetic(padder) || !needs_rule(node)) return true;
    for (uint32_t i = 0; i < node->output_count; i++) {
        if (!node->outputs[i].name->size || has_linear_shape(padder, &node->outputs[i])) continue;
        error_set(error, ERROR_UNPROCESSABLE,
                  "the shape of output \"%.200s\" is not a linear function of the position",
                  node->outputs[i].name->string);
        return fail_at_node(node, error);
    }
    OpContext context = op_make_context(padder->analysis, node);
    PaddingRule *rule = find_rule(node);
    if (rule && rule(padder, &context)) return true;
    error_set(error, ERROR_UNPROCESSABLE,
              "the operator would read the padding of an axis that grows with the cache; `legalize` may "
              "decompose it");
    return fail_at_node(node, error);
}
