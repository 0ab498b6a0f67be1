// Updates the types inside the bodies and the callee of a node, which are analysed as a whole.
#include "ir/loops/loops.h"
#include "ir/order.h"
#include "rewrite/declared_types.h"
#include "transforms/edit/type_updater.h"

void type_updater_declare_type(Value *value, const Type *type) {
    ValueInfo info = value->info;
    info.type = type;
    info.in_value_info &= type != nullptr;
    if (!type_equal(type, value->info.type)) value_set_info(value, info);
}

static void push_nested_nodes(TypeUpdater *updater, const Node *node, Nodes *pending) {
    Scope *callee = node_get_callee(node);
    for (Scope *body = node->bodies; body; body = body->next_body)
        scope_append_nodes(updater->run->arena, pending, body);
    if (!callee || hash_map_get(&updater->invalidated, HASH_KEY(callee))) return;
    hash_map_get_or_add(&updater->invalidated, HASH_KEY(callee))->value = callee;
    scope_append_nodes(updater->run->arena, pending, callee);
}

void type_updater_clear_nested_types(TypeUpdater *updater, const Node *outer) {
    Graph *graph = updater->run->graph;
    Nodes pending = {};
    push_nested_nodes(updater, outer, &pending);
    while (pending.count) {
        Node *node = POP(pending);
        push_nested_nodes(updater, node, &pending);
        if (hash_map_get(&updater->declared, HASH_KEY(node->outputs))) continue;
        declared_types_clear_node(graph, node);
        // Calls share a function's body, so its dtypes cannot be inferred again for one call. Runtimes need
        // the dtypes of a loop's inputs.
        bool is_needed = node_get_opcode(node) == OP_Const ||
                         (node_get_opcode(node) == OP_Data && node->scope->owner) ||
                         scope_is_kernel(node->scope);
        for (uint32_t i = 0;
             i < node->output_count && !is_needed && scope_get_top_level(node->scope) != graph->root; i++)
            type_updater_declare_type(&node->outputs[i], nullptr);
    }
}

void type_updater_record_nested_types(TypeUpdater *updater, const Node *owner) {
    for (Scope *body = owner->bodies; body && !scope_is_kernel(body); body = body->next_body) {
        Nodes members = scope_get_nodes(body);
        EACH (member, members) {
            for (uint32_t i = 0; i < (*member)->output_count; i++) {
                Value *value = &(*member)->outputs[i];
                if (value->info.type)
                    type_updater_declare_type(value, abstract_value_to_type(updater->analysis,
                                                                            abstract_value_get(value),
                                                                            value->info.type));
            }
            type_updater_record_nested_types(updater, *member);
        }
        declared_types_record_outputs(updater->analysis, body);
    }
}
