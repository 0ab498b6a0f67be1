#include "rewrite/type_check.h"

#include "analysis/validation/validation.h"
#include "ir/schema/schema.h"
#include "ir/verify.h"

#include <inttypes.h>

static bool check_operator(const Node *node, Error *error) {
    int64_t opset = scope_get_opset(node->scope, "");
    OpVersions versions = schema_get_versions(node_get_opcode(node));
    int64_t since = versions.count ? versions.items->since : 1;
    if (!*node->op->domain && opset && since > opset)
        return fail(error, ERROR_UNPROCESSABLE, "%s needs opset %" PRId64 ", and the graph has %" PRId64,
                    node->op->name, since, opset);
    for (size_t i = 0; i < attrs_count(node->attrs); i++) {
        const Attr *attr = &node->attrs->items[i];
        if (attr->kind != ATTR_FLOAT && schema_get_attr_kind(node_get_opcode(node), attr->name) == ATTR_FLOAT)
            return fail(error, ERROR_INVALID, "the attribute \"%s\" must be a number", attr->name);
    }
    return true;
}

bool type_check_node(const Node *node, Error *error) {
    return node_verify(node, error) && (check_operator(node, error) || fail_at_node(node, error));
}

const char *type_check_format_type(Analysis *analysis, const Value *value, Arena *arena) {
    Buffer *buffer = buffer_new(arena);
    type_print(buffer, abstract_value_to_type(analysis, abstract_value_get(value), nullptr));
    return buffer_get_string(buffer);
}

// Returns why the sizes of the operands of `node` are incompatible, or nullptr. Leaves the abstract values of
// its outputs unchanged.
static const char *find_size_mismatch(Analysis *analysis, const Node *node) {
    // The nodes of a body are checked individually.
    if (node->bodies || !node_is_operation(node)) return nullptr;
    Node copy = *node;
    copy.outputs = CLONE(analysis->arena, node->outputs, node->output_count);
    Analysis trial = *analysis;
    trial.mismatch = trial.conditional_mismatch = (SizeMismatch){};
    analysis_infer_node(&trial, &copy);
    // The branches of a function may never run with the sizes of this call.
    return trial.mismatch.node || node_get_callee(node) ? trial.mismatch.message
                                                        : trial.conditional_mismatch.message;
}

const char *type_check_find_mismatch(Arena *arena, const Node *node) {
    Violations violations = {.arena = arena};
    validation_check_inferred_types(node, &violations);
    bool is_mismatch = violations.count && string_equal(violations.items->key, SCHEMA_KEY_EQUAL_TYPES);
    return is_mismatch ? violations.items->message : nullptr;
}

bool type_check_operands(Analysis *analysis, const Node *node, Error *error) {
    const char *reason = type_check_find_mismatch(analysis->arena, node);
    if (!reason) reason = find_size_mismatch(analysis, node);
    if (!reason) return true;
    Buffer *types = buffer_new(analysis->scratch);
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i))
            buffer_printf(types, "%s%s", types->size ? " and " : "",
                          type_check_format_type(analysis, node_get_operand(node, i), analysis->scratch));
    error_set(error, ERROR_UNPROCESSABLE, "the operands %.200s would be incompatible: %.300s",
              buffer_get_string(types), reason);
    return fail_at_node(node, error);
}
