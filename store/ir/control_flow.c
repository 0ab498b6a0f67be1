#include "ir/control_flow.h"

static ControlFlowKind find_kind_by_name(const Op *op) {
    static const char *const names[] = {
        [CONTROL_FLOW_IF] = "If", [CONTROL_FLOW_CASE] = "Case", [CONTROL_FLOW_WHILE] = "While"};
    if (*op->domain && !string_equal(op->domain, "ge")) return CONTROL_FLOW_NONE;
    for (ControlFlowKind kind = CONTROL_FLOW_IF; kind <= CONTROL_FLOW_WHILE; kind++)
        if (string_equal(op->name, names[kind])) return kind;
    return CONTROL_FLOW_NONE;
}

ControlFlowKind control_flow_get_kind(const Node *node) {
    switch (node_get_opcode(node)) {
    case OP_If: return CONTROL_FLOW_IF;
    case OP_Loop: return CONTROL_FLOW_LOOP;
    case OP_Scan: return CONTROL_FLOW_SCAN;
    case OP_Unknown: return find_kind_by_name(node->op);
    default: return CONTROL_FLOW_NONE;
    }
}

ControlFlowKind control_flow_get_inferable_kind(const Node *node) {
    return node->bodies && !*domain_normalize(node->op->domain) ? control_flow_get_kind(node)
                                                                : CONTROL_FLOW_NONE;
}
