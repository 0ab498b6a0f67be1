// Runs evaluators, on literals or on the symbolic elements of shape tensors.
#include "ops/op_table.h"

// Evaluators read their optional inputs without checking the operand count.
constexpr uint32_t MIN_INPUT_CAPACITY = 5;

static bool init_array_shape(const AbstractValue *tensor, Array *array) {
    array->dtype = tensor->dtype;
    array->rank = tensor->rank;
    array->element_size = (size_t)dtype_get_bit_width(tensor->dtype) / 8;
    array->count = abstract_value_get_static_sizes(tensor, array->dims)
                       ? literal_count_elements(array->rank, array->dims)
                       : -1;
    // An empty tensor can have axes whose product overflows.
    for (int i = 0; !array->count && i < array->rank; i++) MATCH(array->dims[i] < 1 << 16 && array->rank < 4);
    return array->element_size && array->count >= 0;
}

static bool is_copied_input(const OpInfo *info, uint32_t index) {
    return (info->traits & TRAIT_COPIES_INPUTS) || ((info->traits & TRAIT_COPIES_FIRST_INPUT) && index == 0);
}

// Returns the outputs, or nullptr. With `is_symbolic`, the copied inputs and the outputs are arrays of
// expressions.
static Array *run_evaluator(const OpContext *context, bool is_symbolic, Arena *scratch) {
    const Node *node = context->node;
    const OpInfo *info = op_get_info(node);
    Array *inputs = NEW_ARRAY(scratch, Array, MAX(node->operand_count, MIN_INPUT_CAPACITY)),
          *outputs = NEW_ARRAY(scratch, Array, node->output_count);
    for (uint32_t i = 0; i < node->output_count; i++) {
        if (!init_array_shape(abstract_value_get(&node->outputs[i]), &outputs[i])) return nullptr;
        if (is_symbolic) outputs[i].element_size = sizeof(Expr *);
        outputs[i].data = arena_alloc(scratch, (size_t)outputs[i].count, outputs[i].element_size);
    }
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const AbstractValue *input = op_get_input(context, i);
        if (!op_has_input(context, i)) continue;
        if (!init_array_shape(input, &inputs[i]) ||
            (is_copied_input(info, i) && input->dtype != outputs->dtype))
            return nullptr;
        if (is_symbolic && is_copied_input(info, i)) {
            const Expr **elements = abstract_value_get_elements(context->analysis, input);
            inputs[i].element_size = sizeof(Expr *);
            inputs[i].data =
                elements ? (char *)elements : arena_alloc(scratch, (size_t)inputs[i].count, sizeof(Expr *));
        } else if (input->literal) {
            inputs[i].data = (char *)abstract_value_load_data(context->analysis, input, scratch);
        } else {
            return nullptr;
        }
    }
    return info->evaluate(
               &(Evaluation){.context = context, .inputs = inputs, .outputs = outputs, .scratch = scratch})
               ? outputs
               : nullptr;
}

bool evaluate_node(const OpContext *context, Weights *weights, Arena *scratch, const Literal **results) {
    const Array *outputs = run_evaluator(context, false, scratch);
    for (uint32_t i = 0; outputs && i < context->node->output_count; i++)
        results[i] =
            literal_new(weights, outputs[i].dtype, outputs[i].rank, outputs[i].dims, outputs[i].data);
    return outputs;
}

static bool can_track_elements(const AbstractValue *tensor) {
    int64_t count = abstract_value_count_elements(tensor);
    return count >= 0 && count <= MAX_TRACKED_ELEMENTS;
}

void evaluate_symbolic_movement(OpContext *context) {
    const Node *node = context->node;
    bool has_known_elements = false;
    for (uint32_t i = 0; i < node->operand_count && is_copied_input(op_get_info(node), i); i++) {
        if (!can_track_elements(op_get_input(context, i))) return;
        has_known_elements |=
            abstract_value_get_elements(context->analysis, op_get_input(context, i)) != nullptr;
    }
    for (uint32_t i = 0; i < node->output_count; i++)
        has_known_elements &= can_track_elements(&context->outputs[i]);
    const Array *outputs =
        has_known_elements ? run_evaluator(context, true, context->analysis->scratch) : nullptr;
    for (uint32_t i = 0; outputs && i < node->output_count; i++)
        context->outputs[i].elements =
            arena_copy(context->analysis->arena, outputs[i].data, (size_t)outputs[i].count * sizeof(Expr *));
}
