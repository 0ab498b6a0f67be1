// The shape rule of Concat.
//
// ONNX Runtime takes the sizes of the other axes from the first non-empty input, and checks them only in
// non-empty inputs. So an input that may be empty on the concatenation axis, such as a cache at the first
// step, does not constrain them.
#include "ops/infer/rules.h"

// The tensors that a node concatenates, which all have the rank of the result or an unknown one.
typedef struct {
    const OpContext *context;
    uint32_t first, stride; // of the operand indices
    int axis;
} ConcatInputs;

static bool is_positive_size(const OpContext *context, const Expr *size) {
    return sym_is_at_least_constant(context->symbols, size, 1);
}

static bool has_positive_other_sizes(const OpContext *context, const AbstractValue *input, int axis) {
    for (int i = 0; i < input->rank; i++) MATCH(i == axis || is_positive_size(context, input->dims[i]));
    return true;
}

// Returns the size on `axis` of the inputs that are provably non-empty on the concatenation axis, or nullptr
// if there is none.
static const Expr *get_required_size(const ConcatInputs *inputs, int axis) {
    const OpContext *context = inputs->context;
    const Expr *size = nullptr, *checked_size = nullptr;
    for (uint32_t i = inputs->first; i < context->node->operand_count; i += inputs->stride) {
        const AbstractValue *input = op_get_input(context, i);
        if (!is_positive_size(context, abstract_value_get_dim(input, inputs->axis))) continue;
        size = op_merge_dims(size, input->dims[axis]);
        // Inputs that are all empty may differ in any size, but constant sizes are compared when a model is
        // loaded.
        if (!sym_is_constant(input->dims[axis]) && !has_positive_other_sizes(context, input, axis)) continue;
        op_require_equal(context, "the sizes of a non-concatenated axis", checked_size, input->dims[axis]);
        checked_size = op_merge_dims(checked_size, input->dims[axis]);
    }
    return size;
}

// Returns the size on `axis` if all inputs that can determine it agree, or else a new anonymous symbol.
static const Expr *get_shared_size(const ConcatInputs *inputs, int axis) {
    const OpContext *context = inputs->context;
    const Expr *size = abstract_value_get_dim(op_get_input(context, inputs->first), axis);
    bool is_shared = size;
    double estimate = 0;
    for (uint32_t i = inputs->first; i < context->node->operand_count; i += inputs->stride) {
        const Expr *input_size = abstract_value_get_dim(op_get_input(context, i), axis);
        is_shared &= input_size == size ||
                     sym_equals_constant(abstract_value_get_dim(op_get_input(context, i), inputs->axis), 0);
        estimate = MAX(estimate, input_size ? sym_estimate(input_size) : 1);
    }
    return is_shared ? size : sym_make_symbol(context->symbols, nullptr, estimate);
}

void infer_concat(OpContext *context) {
    // The operands of QLinearConcat are the result's scale and zero point, then a triple for each tensor.
    uint32_t first = context->code == MS_QLinearConcat ? 2 : 0;
    ConcatInputs inputs = {.context = context, .first = first, .stride = first + 1};
    int rank = -1;
    DType dtype = DT_UNDEFINED;
    bool is_consistent = true;
    for (uint32_t i = first; i < context->node->operand_count; i += inputs.stride) {
        is_consistent &=
            rank < 0 || op_get_input(context, i)->rank < 0 || op_get_input(context, i)->rank == rank;
        rank = MAX(rank, op_get_input(context, i)->rank);
        dtype = dtype ? dtype : op_get_input(context, i)->dtype;
    }
    is_consistent = is_consistent && op_read_axis_or_default(context, INT64_MAX, rank, &inputs.axis);
    AbstractValue *output = op_set_output(context, 0, dtype, is_consistent ? rank : -1);
    if (!is_consistent) return;
    const Expr *length = op_make_constant_dim(context, 0);
    for (uint32_t i = first; i < context->node->operand_count; i += inputs.stride)
        length =
            sym_add(context->symbols, length, abstract_value_get_dim(op_get_input(context, i), inputs.axis));
    for (int axis = 0; axis < rank; axis++) {
        output->dims[axis] = axis == inputs.axis ? length : get_required_size(&inputs, axis);
        if (!output->dims[axis] && axis != inputs.axis) output->dims[axis] = get_shared_size(&inputs, axis);
    }
}
