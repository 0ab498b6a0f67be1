// The part of rewriter.h that replaces values and erases dead nodes, while keeping the outputs of each scope
// valid.
#include "ir/constant.h"
#include "ir/order.h"
#include "rewrite/rewriter.h"

bool rewriter_is_protected(const Rewriter *rewriter, const Node *node) {
    return (node->id < rewriter->kept_count && rewriter->is_kept[node->id]) ||
           attrs_find(node->annotations, ANNOTATION_PINNED);
}

bool rewriter_is_opaque(const Rewriter *rewriter, const Node *node) {
    for (size_t i = 0; i < attrs_count(node->attrs); i++)
        if (node->attrs->items[i].reference) return true;
    return rewriter_is_protected(rewriter, node) || node_has_control_edges(node);
}

void rewriter_enqueue_node(Rewriter *rewriter, Node *node) {
    PUSH(rewriter->arena, rewriter->worklist, node);
}

bool rewrite_has_users(const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++)
        if (node->outputs[i].uses) return true;
    return false;
}

static bool is_dead_node(Rewriter *rewriter, const Node *node) {
    MATCH(!rewrite_has_users(node));
    MATCH(node->scope && node_get_opcode(node) != OP_NetOutput &&
          (node_get_opcode(node) != OP_Data || node->outer));
    MATCH(!(node->control && node->control->uses) && !rewriter_is_protected(rewriter, node));
    return effect_classify_node(&rewriter->effects, node) != EFFECT_UNKNOWN;
}

int64_t rewrite_estimate_node_bytes(const Node *node) {
    constexpr int FIELD_BYTES = 2;
    constexpr int ATTRIBUTE_BYTES = 12;
    if (node->outer) return 0;
    int64_t total = 3 * FIELD_BYTES + node->name->size +
                    (int64_t)(node->passthrough_fields.size + ATTRIBUTE_BYTES * attrs_count(node->attrs));
    for (uint32_t i = 0; i < node->operand_count; i++)
        total += FIELD_BYTES + (node->inputs[i].value ? node->inputs[i].value->name->size : 0);
    // An initializer's name is written once.
    for (uint32_t i = 0; i < node->output_count && !node_is_input_or_initializer(node); i++)
        total += FIELD_BYTES + node->outputs[i].name->size;
    return total + attrs_count_payload_bytes(node->attrs);
}

Node *rewriter_notify_inserted(Rewriter *rewriter, Node *node) {
    if (rewriter->analysis) analysis_infer_node(rewriter->analysis, node);
    rewriter->saved_bytes -= rewrite_estimate_node_bytes(node);
    rewriter_enqueue_node(rewriter, node);
    return node;
}

bool rewriter_erase_if_dead(Rewriter *rewriter, Node *node) {
    return rewriter_erase_replaced_if_dead(rewriter, node, nullptr);
}

bool rewriter_erase_replaced_if_dead(Rewriter *rewriter, Node *node, Node *replacement) {
    MATCH(is_dead_node(rewriter, node));
    Nodes *worklist = &rewriter->erase_worklist;
    PUSH(rewriter->arena, *worklist, node);
    while (worklist->count) {
        Node *dead = POP(*worklist);
        if (!is_dead_node(rewriter, dead)) continue;
        for (uint32_t i = 0; i < dead->input_count; i++)
            if (dead->inputs[i].value) PUSH(rewriter->arena, *worklist, dead->inputs[i].value->node);
        if (dead->outer) PUSH(rewriter->arena, *worklist, dead->outer->value->node);
        if (replacement && replacement->scope) edit_log_add_origin(replacement, dead);
        rewriter->saved_bytes += rewrite_estimate_node_bytes(dead);
        node_remove(dead);
    }
    return true;
}

// Runtimes require each scope output to be produced by a node of the scope, and to differ from the other
// outputs.
bool rewriter_can_replace_uses(const Rewriter *rewriter, const Value *old, const Value *value) {
    if (!value_is_output(old)) return true;
    const Node *node = value->node;
    bool is_produced_in_scope =
        node_is_operation(node) || (node_get_opcode(node) == OP_Const &&
                                    (attrs_find(node->annotations, ANNOTATION_FORM) || !value->uses));
    return is_produced_in_scope && !attrs_find(node->annotations, ANNOTATION_INPUT) &&
           !value_is_output(value) && !rewriter_is_protected(rewriter, node);
}

void rewrite_set_constant_node_form(Node *constant) {
    if (!attrs_find(constant->annotations, ANNOTATION_FORM) && constant_is_valid_as_node(constant))
        node_set_annotation(constant,
                            attr_from_string(constant->scope->graph->arena, ANNOTATION_FORM, "value"));
}

// Redirects the scope outputs that use `old` to `value`. In the root, `value` takes the name of `old`, since
// output names are the model's interface.
static void redirect_scope_outputs(Value *old, Value *value) {
    Graph *graph = old->node->scope->graph;
    bool is_root = old->node->scope == graph->root;
    // A partition's types are only copied or inferred from its members, and the outputs of a body need no
    // type.
    bool was_declared = is_root || !node_is_partition(old->node);
    if (node_get_opcode(value->node) == OP_Const) rewrite_set_constant_node_form(value->node);
    for (Input *use = old->uses, *next; use; use = next) {
        next = use->next_use;
        if (node_get_opcode(use->user) != OP_NetOutput) continue;
        // An output without a ValueInfo is declared by the type of its value.
        if (was_declared && !use->info && !value->info.type) value_set_type(value, old->info.type);
        input_set_value(use, value);
    }
    if (!is_root) return;
    Name *name = old->name;
    value_set_name(old, graph_make_unique_name(graph, name->string, old->node->id));
    value_set_name(value, name);
}

bool rewrite_is_identity_of(const Value *old, const Value *value) {
    return node_get_opcode(old->node) == OP_Identity && node_get_operand(old->node, 0) == value;
}

Value *rewriter_replace_output_uses(Rewriter *rewriter, Value *old, Value *value) {
    if (!value_is_output(old)) return value;
    if (!rewriter_can_replace_uses(rewriter, old, value)) {
        if (rewrite_is_identity_of(old, value)) return old;
        value = rewriter_notify_inserted(rewriter, node_add(old->node, OP_Identity, nullptr, &value, 1, 1))
                    ->outputs;
    }
    redirect_scope_outputs(old, value);
    return value;
}

void rewriter_replace_uses(Rewriter *rewriter, Value *old, Value *value) {
    // Outputs come first, since a constant that has users cannot become an output.
    rewriter_replace_output_uses(rewriter, old, value);
    for (Input *use = old->uses, *next; use; use = next) {
        next = use->next_use;
        if (node_get_opcode(use->user) != OP_NetOutput) input_set_value(use, value);
    }
}

bool rewriter_replace_node(Rewriter *rewriter, Node *node, Value *value) {
    rewriter_replace_uses(rewriter, node->outputs, value);
    rewriter_erase_replaced_if_dead(rewriter, node, value->node);
    rewriter_erase_if_dead(rewriter, value->node);
    return true;
}
