// Converts a node whose dtype the target opset lacks, by computing it in a wider dtype between Casts.
#include "analysis/validation/validation.h"
#include "transforms/opset/conversion.h"

// Returns the dtypes, terminated by DT_UNDEFINED and in order of preference, in which `code` gives the same
// result as in `dtype` if they can represent it.
static const DType *get_wider_dtypes(OpCode code, DType dtype) {
    static const DType none[] = {DT_UNDEFINED}, wrapping[] = {DT_INT32, DT_UNDEFINED},
                       rounding[] = {DT_FLOAT32, DT_UNDEFINED},
                       ordered[] = {DT_FLOAT32, DT_FLOAT64, DT_INT32, DT_INT64, DT_UNDEFINED},
                       boolean[] = {DT_UINT8, DT_FLOAT32, DT_UNDEFINED};
    switch (code) {
    // The dtype of the input determines the rounding, or the dtype of the output.
    case OP_Cast:
    case OP_CastLike:
    case OP_BitCast:
    case OP_EyeLike:
    case OP_QuantizeLinear:
    case OP_QLinearMatMul:
    case OP_Bernoulli:
    case OP_RandomNormalLike:
    case OP_RandomUniformLike: return none;
    // These only copy or compare elements.
    case OP_Clip:
    case OP_DepthToSpace:
    case OP_Equal:
    case OP_Flatten:
    case OP_Greater:
    case OP_Less:
    case OP_Max:
    case OP_MaxPool:
    case OP_Min:
    case OP_Pad:
    case OP_ReduceMax:
    case OP_ReduceMin:
    case OP_Relu:
    case OP_TopK: return dtype == DT_BOOL ? boolean : ordered;
    case OP_Add:
    case OP_Sub:
    case OP_Mul:
    case OP_Div: return dtype_is_integer(dtype) ? wrapping : rounding;
    default: return dtype_is_float(dtype) ? rounding : none;
    }
}

// The operator versions that ONNX defines for `dtype`, and for which ONNX Runtime has no CPU kernel.
static bool lacks_kernel(OpCode code, int64_t opset, DType dtype) {
    return code == OP_DepthToSpace && opset < 11 && dtype == DT_UINT8;
}

static bool is_allowed(const Conversion *conversion, const OpSchema *schema, const OperandSchema *operand,
                       DType dtype) {
    return schema_allows_type(schema, operand, conversion->target_opset, CONTAINER_TENSOR, dtype) &&
           !lacks_kernel(node_get_opcode(conversion->node), conversion->target_opset, dtype);
}

// Casts the operands of the schema type `type` from `narrow` to `wide`, and such outputs back.
static void widen_operands(Conversion *conversion, const OpSchema *schema, uint8_t type, DType narrow,
                           DType wide) {
    Node *node = conversion->node;
    opset_set_rule(conversion, "widen-dtype");
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const OperandSchema *input = schema_get_input(schema, i);
        if (input && input->type == type && opset_get_input(conversion, i)->dtype == narrow)
            node_set_operand(node, i, opset_emit_cast(conversion, node_get_operand(node, i), wide));
    }
    for (uint32_t i = 0; i < node->output_count; i++) {
        const OperandSchema *output = schema_get_output(schema, i);
        if (output && output->type == type && node->outputs[i].name->size &&
            abstract_value_get(&node->outputs[i])->dtype == narrow)
            opset_append_cast(conversion, i, wide);
    }
}

static void widen_input(Conversion *conversion, const OpSchema *schema, uint32_t index) {
    const OperandSchema *input = schema_get_input(schema, index);
    const AbstractValue *value = opset_get_input(conversion, index);
    DType dtype = value->dtype;
    if (!input || value->kind != TYPE_TENSOR || !dtype_is_numeric(dtype) ||
        is_allowed(conversion, schema, input, dtype))
        return;
    for (const DType *wide = get_wider_dtypes(node_get_opcode(conversion->node), dtype); *wide; wide++) {
        if (!(dtype == DT_BOOL || dtype_can_represent(*wide, dtype)) ||
            !is_allowed(conversion, schema, input, *wide))
            continue;
        widen_operands(conversion, schema, input->type, dtype, *wide);
        return;
    }
}

// The schema's own check omits the outputs of control flow.
static bool check_body_outputs(Conversion *conversion, const OpSchema *schema) {
    const Node *node = conversion->node;
    for (uint32_t i = 0; node->bodies && i < node->output_count; i++) {
        const OperandSchema *output = schema_get_output(schema, i);
        const AbstractValue *value = abstract_value_get(&node->outputs[i]);
        Container container = value->kind == TYPE_TENSOR     ? CONTAINER_TENSOR
                              : value->kind == TYPE_SEQUENCE ? CONTAINER_SEQUENCE
                              : value->kind == TYPE_OPTIONAL ? CONTAINER_OPTIONAL_TENSOR
                                                             : CONTAINER_UNKNOWN;
        DType dtype = value->kind == TYPE_TENSOR ? value->dtype : DT_UNDEFINED;
        if (output && !schema_allows_type(schema, output, conversion->target_opset, container, dtype))
            return opset_refuse(conversion, "opset %d does not allow the type of output %u (%s)",
                                (int)conversion->target_opset, i,
                                dtype ? dtype_get_name(dtype) : type_kind_names[value->kind]);
    }
    return true;
}

bool opset_convert_dtypes(Conversion *conversion) {
    Node *node = conversion->node;
    const OpSchema *schema = schema_find(node_get_opcode(node), conversion->target_opset);
    for (uint32_t i = 0; !node->bodies && i < node->operand_count; i++) widen_input(conversion, schema, i);
    Violations violations = {.arena = conversion->rewriter->scratch};
    validation_check_inferred_types(node, &violations);
    if (violations.count) return opset_refuse(conversion, "%s", violations.items->message);
    return check_body_outputs(conversion, schema);
}

static bool has_constraint_between(const OpSchema *schema, int64_t older_opset, int64_t newer_opset) {
    for (size_t i = 0; i < schema->constraint_count; i++)
        if (schema->constraints[i].since > older_opset && schema->constraints[i].since <= newer_opset)
            return true;
    return false;
}

bool opset_has_changed_types(const Node *node, int64_t source_opset, int64_t target_opset) {
    const OpSchema *schema = schema_find(node_get_opcode(node), source_opset);
    return !schema || schema != schema_find(node_get_opcode(node), target_opset) ||
           has_constraint_between(schema, target_opset, source_opset);
}
