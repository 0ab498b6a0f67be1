// Reverts a delta in place.
#include "ir/delta.h"
#include "ir/edit.h"

static void remove_inputs(Node *node) {
    while (node->input_count > node->operand_count) input_remove(&node->inputs[node->input_count - 1]);
    node_set_operands(node, nullptr, 0);
}

// The users of a removed node are in the delta too, so their edges are removed by now, unless the pass failed
// midway.
static bool has_no_uses(const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++) MATCH(!node->outputs[i].uses);
    return !node->control || !node->control->uses;
}

bool delta_undo(Graph *graph, const Delta *delta) {
    EACH (change, delta->scopes) {
        MATCH(change->before && change->after && change->before->owner == change->after->owner &&
              string_equal(change->before->info->attribute_name, change->after->info->attribute_name));
        scope_set_info(graph->scopes.items[change->before->id], change->before->info);
    }
    // Undoing a later delta may have recreated a node, so look it up by id.
    EACH (change, delta->nodes)
        if (change->after) remove_inputs(graph_find_node(graph, change->after->id));
    EACH (change, delta->nodes) {
        if (!change->after) MATCH(has_no_uses(change->node));
        if (!change->before) node_remove(graph_find_node(graph, change_get_latest_record(change)->id));
    }
    EACH (change, delta->nodes) MATCH(!change->before || record_restore_node(graph, change->before));
    EACH (change, delta->nodes) MATCH(!change->before || record_restore_edges(graph, change->before));
    return true;
}
