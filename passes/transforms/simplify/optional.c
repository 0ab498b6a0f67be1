// optional: resolves OptionalHasElement and OptionalGetElement where the contents of the optional are known.
#include "transforms/simplify/rules.h"

// Sets `element` to the contents of `optional`, or to nullptr if it is empty. Returns false if that is
// unknown. From opset 18, a tensor or sequence stands for itself, and an omitted operand is empty.
static bool find_element(Rewriter *rewriter, Value *optional, Value **element) {
    const AbstractValue *type = abstract_value_get(optional);
    *element = optional;
    if (!optional || type->kind == TYPE_SEQUENCE || (type->kind == TYPE_TENSOR && type->dtype)) return true;
    const Node *producer = rewriter_match_producer(rewriter, value_get_origin(optional), OP_Optional);
    MATCH(producer);
    *element = node_get_operand(producer, 0);
    return true;
}

static bool resolve_optional(Rewriter *rewriter, Node *node) {
    Value *element;
    MATCH(find_element(rewriter, node_get_operand(node, 0), &element));
    if (node_get_opcode(node) == OP_OptionalHasElement)
        return rewriter_replace_node(
            rewriter, node, rewriter_emit_constant(rewriter, node, DT_BOOL, 0, nullptr, &(bool){element}));
    return element && rewriter_replace_node(rewriter, node, scope_ensure_capture(node->scope, element));
}

const Rule optional_rule = {
    .name = "optional", .ops = OPS(OP_OptionalHasElement, OP_OptionalGetElement), .apply = resolve_optional};
