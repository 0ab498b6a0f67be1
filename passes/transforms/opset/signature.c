// The part of a conversion that the schema determines: attributes that became inputs, and attributes, inputs
// and outputs that one of two versions lacks.
#include "transforms/opset/conversion.h"

#include <math.h>

static bool has_default_value(const Attr *attr, const AttrSchema *declared) {
    MATCH(declared->has_default && !declared->is_incompatible && attr->kind == declared->kind);
    if (attr->kind == ATTR_STRING)
        return !attr->is_list && attr->count && string_equal(attr->strings->data, declared->default_string);
    MATCH(!*declared->default_string);
    for (size_t i = 0; i < attr->count; i++)
        MATCH(attr->kind == ATTR_INT ? attr->ints[i] == (int64_t)declared->default_number
                                     : attr->floats[i] == (float)declared->default_number);
    return true;
}

// Returns a Const with the value of `attr`, for the input `input`; nullptr after a refusal.
static Value *convert_attr_to_operand(Conversion *conversion, const Attr *attr, const OpSchema *to,
                                      const OperandSchema *input) {
    if ((attr->kind != ATTR_INT && attr->kind != ATTR_FLOAT) || (!attr->is_list && !attr->count)) {
        opset_refuse(conversion, "the attribute \"%s\" is not numeric", attr->name);
        return nullptr;
    }
    DType dtype = attr->kind == ATTR_INT ? DT_INT64 : DT_FLOAT32;
    if (attr->is_list || attr->kind == ATTR_INT) {
        int rank = attr->is_list || node_get_opcode(conversion->node) == OP_TopK;
        return opset_emit_constant(conversion, dtype, rank, &(int64_t){(int64_t)attr->count}, attr->items);
    }
    if (input->type == to->inputs->type) dtype = opset_get_input(conversion, 0)->dtype;
    if (dtype_is_float(dtype)) return opset_emit_scalar(conversion, dtype, *attr->floats);
    opset_refuse(conversion, "the input \"%s\" needs the float dtype of input 0, which is unknown",
                 input->name);
    return nullptr;
}

// Sets `attr`, which `declared` describes, to the value of the constant operand `index`.
static bool convert_operand_to_attr(Conversion *conversion, size_t index, const AttrSchema *declared,
                                    const OpSchema *to, Attr *attr) {
    const AbstractValue *operand = opset_get_input(conversion, index);
    int64_t count = abstract_value_count_elements(operand);
    if (count &&
        (!operand->literal || !dtype_is_numeric(operand->dtype) || (!declared->is_list && count > 1)))
        return opset_refuse(conversion,
                            "input %zu is not constant, and before opset %d it is the attribute \"%s\"",
                            index, (int)MAX(conversion->opset, to->since), declared->name);
    *attr = (Attr){
        .name = declared->name, .kind = declared->kind, .is_list = declared->is_list, .count = (size_t)count};
    if (!count) return true;
    const void *data =
        abstract_value_load_data(conversion->rewriter->analysis, operand, conversion->rewriter->scratch);
    void *items = arena_alloc_raw(conversion->arena, attr->count * attr_get_item_size(attr->kind));
    for (int64_t i = 0; i < count; i++) {
        double value = element_get_double(operand->dtype, data, i);
        if (attr->kind == ATTR_INT && !dtype_is_float(operand->dtype))
            ((int64_t *)items)[i] = element_get_integer(operand->dtype, data, i);
        else if (attr->kind == ATTR_FLOAT && ((float)value == value || isnan(value)))
            ((float *)items)[i] = (float)value;
        else
            return opset_refuse(conversion, "the attribute \"%s\" cannot hold %.17g exactly", attr->name,
                                value);
    }
    attr->items = items;
    return true;
}

// The attributes and operands of the node in the next version.
typedef struct {
    const Attrs *attrs;
    Value **operands;
    size_t operand_count;
} Arguments;

static bool convert_attrs(Conversion *conversion, const OpSchema *from, const OpSchema *to,
                          Arguments *arguments) {
    const Attrs *attrs = conversion->node->attrs;
    for (size_t i = 0; i < attrs_count(attrs); i++) {
        const Attr *attr = &attrs->items[i];
        const AttrSchema *declared = schema_find_attr(from, attr->name);
        if (!declared || schema_find_attr(to, attr->name)) continue;
        int index = schema_find_replacing_input(to, attr->name);
        if (index >= 0) {
            arguments->operands[index] = convert_attr_to_operand(conversion, attr, to, &to->inputs[index]);
            TRY(arguments->operands[index]);
            arguments->operand_count = MAX(arguments->operand_count, (size_t)index + 1);
        } else if (!has_default_value(attr, declared)) {
            return opset_refuse(conversion,
                                "opset %d has no equivalent of the attribute \"%s\" at this value",
                                (int)conversion->target_opset, attr->name);
        }
        arguments->attrs = attrs_remove(conversion->arena, arguments->attrs, attr->name);
    }
    return true;
}

static bool convert_operands(Conversion *conversion, const OpSchema *from, const OpSchema *to,
                             Arguments *arguments) {
    size_t max_count = schema_get_limits(to).max_inputs;
    for (size_t i = max_count; i < arguments->operand_count; i++) {
        if (!arguments->operands[i]) continue;
        const OperandSchema *input = schema_get_input(from, i);
        const AttrSchema *declared = input ? schema_find_attr(to, input->former_attribute) : nullptr;
        if (!declared)
            return opset_refuse(conversion, "opset %d has no equivalent of input %zu (\"%s\")",
                                (int)conversion->target_opset, i, input ? input->name : "");
        Attr attr = {};
        TRY(convert_operand_to_attr(conversion, i, declared, to, &attr));
        if (attr.count || (declared->is_required && attr.is_list))
            arguments->attrs = attrs_set(conversion->arena, arguments->attrs, attr);
    }
    arguments->operand_count = MIN(arguments->operand_count, max_count);
    return true;
}

bool opset_convert_signature(Conversion *conversion, const OpSchema *from, const OpSchema *to) {
    Node *node = conversion->node;
    uint32_t output_count = MIN(node->output_count, schema_get_limits(to).max_outputs);
    for (uint32_t i = output_count; i < node->output_count; i++)
        if (node->outputs[i].uses)
            return opset_refuse(conversion, "opset %d has no equivalent of output %u",
                                (int)conversion->target_opset, i);
    Arguments arguments = {.attrs = node->attrs,
                           .operands = NEW_ARRAY(conversion->rewriter->scratch, Value *,
                                                 MAX(node->operand_count, to->input_count)),
                           .operand_count = node->operand_count};
    for (uint32_t i = 0; i < node->operand_count; i++) arguments.operands[i] = node_get_operand(node, i);
    TRY(convert_attrs(conversion, from, to, &arguments) &&
        convert_operands(conversion, from, to, &arguments));
    if (output_count < node->output_count) node_set_output_count(node, output_count);
    if (arguments.attrs == node->attrs && arguments.operand_count == node->operand_count) return true;
    node_set_attrs(node, arguments.attrs);
    node_set_operands(node, arguments.operands, arguments.operand_count);
    return true;
}
