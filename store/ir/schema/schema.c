// Looks up versions, operands and type constraints.
#include "ir/schema/schema.h"

constexpr int NEWEST_KNOWN_ML_OPSET = 5;

const OpSchema *schema_find(OpCode opcode, int64_t opset) {
    OpVersions versions = schema_get_versions(opcode);
    for (size_t i = versions.count; i--;)
        if (versions.items[i].since <= opset)
            return versions.items[i].is_removed ? nullptr : &versions.items[i];
    return nullptr;
}

int64_t schema_get_opset(const Scope *scope, OpCode opcode) {
    const char *domain = schema_get_signature(opcode)->domain;
    int64_t opset = scope_get_opset(scope, domain);
    int newest = !*domain ? NEWEST_KNOWN_OPSET : string_equal(domain, ML_DOMAIN) ? NEWEST_KNOWN_ML_OPSET : 1;
    return opset > 0 && opset <= newest ? opset : 0;
}

const OpSchema *schema_find_for_node(const Node *node) {
    return schema_find(node_get_opcode(node), schema_get_opset(node->scope, node_get_opcode(node)));
}

int schema_get_first_opset(OpCode opcode) {
    OpVersions versions = schema_get_versions(opcode);
    return versions.items[versions.count > 1 && versions.items->is_runtime_only].since;
}

static bool is_variadic(const OperandSchema *operands, size_t count) {
    return count && operands[count - 1].arity >= ARITY_VARIADIC;
}

static const OperandSchema *get_operand(const OperandSchema *operands, size_t count, size_t index) {
    if (index < count) return &operands[index];
    return is_variadic(operands, count) ? &operands[count - 1] : nullptr;
}

const OperandSchema *schema_get_input(const OpSchema *schema, size_t index) {
    return get_operand(schema->inputs, schema->input_count, index);
}

const OperandSchema *schema_get_output(const OpSchema *schema, size_t index) {
    return get_operand(schema->outputs, schema->output_count, index);
}

int schema_find_replacing_input(const OpSchema *schema, const char *name) {
    for (int i = 0; i < schema->input_count; i++)
        if (string_equal(schema->inputs[i].former_attribute, name)) return i;
    return -1;
}

bool schema_allows_type(const OpSchema *schema, const OperandSchema *operand, int64_t opset,
                        Container container, DType dtype) {
    if (!operand->type || !container) return true;
    if (operand->type < FIRST_TYPE_VARIABLE)
        return container == CONTAINER_TENSOR && (!dtype || dtype == operand->type);
    for (size_t i = 0; i < schema->constraint_count; i++) {
        const TypeConstraint *constraint = &schema->constraints[i];
        unsigned containers = constraint->containers ? constraint->containers : CONTAINER_TENSOR;
        if (constraint->variable == operand->type && constraint->since <= opset && containers & container &&
            (!dtype || constraint->dtypes >> dtype & 1))
            return true;
    }
    return false;
}

OperandLimits schema_get_limits(const OpSchema *schema) {
    unsigned required = 0;
    while (required < schema->input_count &&
           (schema->inputs[required].arity == ARITY_ONE || schema->inputs[required].arity == ARITY_VARIADIC))
        required++;
    return (OperandLimits){
        .required_inputs = required,
        .max_inputs = is_variadic(schema->inputs, schema->input_count) ? VARIADIC : schema->input_count,
        .max_outputs = is_variadic(schema->outputs, schema->output_count) ? VARIADIC : schema->output_count};
}

OperandLimits schema_get_widest_limits(OpCode opcode) {
    OpVersions versions = schema_get_versions(opcode);
    if (!versions.count)
        return (OperandLimits){.required_inputs = 0, .max_inputs = VARIADIC, .max_outputs = VARIADIC};
    OperandLimits widest = {.required_inputs = VARIADIC};
    EACH (version, versions) {
        if (version->is_removed) continue;
        OperandLimits limits = schema_get_limits(version);
        widest = (OperandLimits){.required_inputs = MIN(widest.required_inputs, limits.required_inputs),
                                 .max_inputs = MAX(widest.max_inputs, limits.max_inputs),
                                 .max_outputs = MAX(widest.max_outputs, limits.max_outputs)};
    }
    return widest;
}
