// The edit steps that remove nodes or change edges: remove, bypass, rewire, add_control and drop_control.
#include "manager/selection.h"
#include "transforms/edit/editor.h"
#include "transforms/edit/type_preserving.h"

#include <inttypes.h>
#include <stdlib.h>

typedef VEC(Input *) Inputs;

static bool check_node_removable(Editor *editor, const Node *node) {
    if (node_get_opcode(node) == OP_NetOutput || (node_get_opcode(node) == OP_Data && !node->outer))
        return fail_edit(editor, node, "the node is an input or output; use drop_input or drop_output");
    return editor_check_not_pinned(editor, node);
}

void editor_remove_node(Node *node) {
    while (node->control && node->control->uses) input_remove(node->control->uses);
    node_remove(node);
}

bool edit_remove_nodes(Editor *editor) {
    uint32_t removed_visit_id = graph_allocate_visit_id(editor->graph);
    EACH (node, editor->selected) (*node)->visit_id = removed_visit_id;
    EACH (node, editor->selected) {
        const Node *owner = (*node)->scope->owner;
        while (owner && owner->visit_id != removed_visit_id) owner = owner->scope->owner;
        if (owner) continue;
        TRY(check_node_removable(editor, *node));
        for (uint32_t i = 0; i < (*node)->output_count; i++)
            TRY(editor_check_no_users(editor, &(*node)->outputs[i], removed_visit_id));
    }
    EACH (node, editor->selected)
        if ((*node)->scope) editor_remove_node(*node);
    return true;
}

static bool check_output_name_movable(Editor *editor, const Input *use) {
    if (!use->value || use->user != editor->graph->root->output) return true;
    const Node *producer = use->value->node;
    if (node_get_opcode(producer) == OP_Data)
        return fail_edit(editor, producer,
                         "\"%.200s\" names both an input and an output; use drop_output and add_output",
                         use->value->name->string);
    return editor_check_not_pinned(editor, producer);
}

// Redirects `uses` from `old` to `value`. A model output keeps its name, which moves to `value`. `old` is
// nullptr for an omitted operand.
static bool redirect_uses(Editor *editor, Inputs uses, Value *old, Value *value) {
    bool preserves_types = old && type_preserving_can_substitute_value(&editor->type_updater, old, value);
    EACH (use, uses)
        TRY(check_output_name_movable(editor, *use) &&
            (preserves_types || editor_invalidate_types(editor, (*use)->user)));
    EACH (entry, uses) {
        Input *use = *entry;
        if (use->value != old) continue; // one value was two outputs, and both have been redirected
        Value *new_value = node_get_opcode(use->user) == OP_NetOutput
                               ? rewriter_replace_output_uses(&editor->rewriter, old, value)
                               : value;
        input_set_value(use, new_value);
        // The operand of the old producer already precedes the user, so that edge cannot close a cycle.
        if (!old || value != node_get_operand(old->node, 0)) editor_record_new_edge(editor, use->user);
        if (!preserves_types) type_updater_record_substitution(&editor->type_updater, old, new_value);
    }
    return true;
}

// Makes `source` a control predecessor of the control successors of `node`. Those successors and the users of
// `node` inherit its control predecessors.
static void transfer_control_edges(Editor *editor, Node *node, Node *source) {
    Nodes successors = {};
    if (node->control)
        EACH_USE (use, node->control) PUSH(editor->scratch, successors, use->user);
    EACH (successor, successors)
        if (node_is_operation(source)) node_add_control_edge(source, *successor);
    EACH_USE (use, node->outputs) PUSH(editor->scratch, successors, use->user);
    EACH (successor, successors)
        for (uint32_t i = node->operand_count; i < node->input_count; i++)
            if (input_is_control(&node->inputs[i]))
                node_add_control_edge(node->inputs[i].value->node, *successor);
}

static bool bypass_node(Editor *editor, Node *node, int64_t index) {
    Value *input = index >= 0 ? node_get_operand(node, (size_t)index) : nullptr;
    Inputs uses = {};
    TRY(check_node_removable(editor, node));
    if (!input || !node->output_count)
        return fail_edit(editor, node, "the node needs an output, and the \"input\" %" PRId64, index);
    for (uint32_t i = 1; i < node->output_count; i++)
        TRY(editor_check_no_users(editor, &node->outputs[i], 0));
    transfer_control_edges(editor, node, input->node);
    EACH_USE (use, node->outputs) PUSH(editor->scratch, uses, use);
    TRY(redirect_uses(editor, uses, node->outputs, input));
    if (node->outputs->uses)
        pass_emit_remark(editor->run, node,
                         "the node is not bypassed, because an output needs the node's tensor name");
    else
        editor_remove_node(node);
    return true;
}

bool edit_bypass_nodes(Editor *editor) {
    int64_t index = 0;
    TRY(json_read_integer_field(editor->step, "input", &index, editor->error));
    EACH (node, editor->selected) TRY(!(*node)->scope || bypass_node(editor, *node, index));
    return true;
}

// Sets a new visit id on the nodes of this edit that `value` depends on, and returns it. Rewiring skips them,
// so that a node can be inserted after "from".
static uint32_t mark_new_producers(Editor *editor, Value *value) {
    uint32_t visit_id = graph_allocate_visit_id(editor->graph);
    Nodes pending = {};
    PUSH(editor->scratch, pending, value->node);
    while (pending.count) {
        Node *node = POP(pending);
        if (node->id < editor->first_new_id || node->visit_id == visit_id) continue;
        node->visit_id = visit_id;
        for (uint32_t i = 0; i < node->input_count; i++)
            if (node->inputs[i].value) PUSH(editor->scratch, pending, node->inputs[i].value->node);
    }
    return visit_id;
}

static bool rewire_all_uses(Editor *editor) {
    Value *from, *to;
    Inputs uses = {};
    TRY(editor_read_tensor(editor, "from", nullptr, &from) &&
        editor_read_tensor(editor, "to", from->node->scope, &to));
    if (from == to) return true;
    if (node_is_wrapper(from->node) &&
        node_get_operand(from->node->bodies->output, (size_t)from->port)->use_count > 1)
        return fail_edit(
            editor, from->node,
            "the tensor \"from\" is read both inside and outside the node's body; choose the users with "
            "\"select\", or run inline");
    to = editor_ensure_capture(editor, from->node->scope, to);
    uint32_t skipped_visit_id = mark_new_producers(editor, to);
    EACH_USE (use, from)
        if (use->user->visit_id != skipped_visit_id) PUSH(editor->scratch, uses, use);
    return redirect_uses(editor, uses, from, to);
}

static bool rewire_operand(Editor *editor, Node *node, size_t index, Value *to) {
    Value *old = node_get_operand(node, index);
    if (old == to) return true;
    if (index >= node->operand_count) node_set_operand(node, index, nullptr);
    // Only an operand that was omitted changes the node's arity.
    return redirect_uses(editor, (Inputs){&(Input *){&node->inputs[index]}, 1}, old, to) &&
           (old || node_verify(node, editor->error));
}

static int compare_inputs_descending(const void *left, const void *right) {
    return COMPARE(input_get_index(*(Input *const *)right), input_get_index(*(Input *const *)left));
}

// Returns the inputs of `node` that use `value`, directly or through captures, by descending index. Searches
// from the end that has fewer edges.
static Inputs find_edges(Editor *editor, Node *node, Value *value) {
    Inputs edges = {};
    if (value->node->scope == node->scope && value->use_count < node->input_count) {
        EACH_USE (use, value)
            if (use->user == node) PUSH(editor->scratch, edges, use);
        if (edges.count) qsort(edges.items, edges.count, sizeof(Input *), compare_inputs_descending);
        return edges;
    }
    for (uint32_t i = node->input_count; i--;) {
        Value *operand = node->inputs[i].value;
        if (operand && (input_is_control(&node->inputs[i]) ? operand : value_get_origin(operand)) == value)
            PUSH(editor->scratch, edges, &node->inputs[i]);
    }
    return edges;
}

static bool rewire_selected_node(Editor *editor, Node *node, int64_t index) {
    Value *from = nullptr, *to;
    bool is_user = false;
    TRY(editor_read_tensor(editor, "to", node->scope, &to));
    to = editor_ensure_capture(editor, node->scope, to);
    if (!json_get_field(editor->step, "from")) {
        if (node == editor->graph->root->output) editor_restore_output_order(editor);
        if (index < 0 ||
            index > node->operand_count + (node_get_opcode(node) == OP_NetOutput ? -1 : MAX_RANK))
            return fail_edit(editor, node, "the node can have no \"input\" %" PRId64, index);
        return rewire_operand(editor, node, (size_t)index, to);
    }
    TRY(editor_read_tensor(editor, "from", node->scope, &from));
    Inputs edges = find_edges(editor, node, from);
    while (edges.count) {
        const Input *edge = POP(edges);
        // If one value was two outputs, the first rewiring has redirected both.
        if (input_get_index(edge) >= node->operand_count || value_get_origin(edge->value) != from) continue;
        is_user = true;
        TRY(rewire_operand(editor, node, input_get_index(edge), to));
    }
    return is_user || fail_edit(editor, node, "\"from\" is \"%.200s\", which the node does not read",
                                from->name->string);
}

bool edit_rewire_inputs(Editor *editor) {
    int64_t index = 0;
    bool has_selection = json_get_field(editor->step, "select"),
         has_index = json_get_field(editor->step, "input");
    TRY(json_read_integer_field(editor->step, "input", &index, editor->error));
    if (has_index == !!json_get_field(editor->step, "from") || (has_index && !has_selection))
        return fail(editor->error, ERROR_INVALID, "give either \"from\", or \"select\" and \"input\"");
    EACH (node, editor->selected) TRY(rewire_selected_node(editor, *node, index));
    return has_selection || rewire_all_uses(editor);
}

bool edit_add_control_edges(Editor *editor) {
    Nodes predecessors;
    TRY(editor_read_nodes(editor, "after", &predecessors));
    if (predecessors.count * editor->selected.count > MAX_NODES)
        return fail(editor->error, ERROR_TOO_LARGE, "a step may add at most %d edges, not %zu", MAX_NODES,
                    predecessors.count * editor->selected.count);
    EACH (node, editor->selected) {
        EACH (predecessor, predecessors) {
            if ((*predecessor)->scope != (*node)->scope || node_get_opcode(*predecessor) == OP_NetOutput)
                return fail_edit(editor, *node,
                                 "\"after\" holds \"%.200s\", which is not a node of the same scope",
                                 node_get_label(*predecessor));
            node_add_control_edge(*predecessor, *node);
        }
        editor_record_new_edge(editor, *node);
    }
    return true;
}

// Removes the control edges from `predecessors`, which have `visit_id`, to `node`. Returns whether there was
// one.
static bool remove_control_edges(Editor *editor, Node *node, Nodes predecessors, uint32_t visit_id) {
    uint32_t old_count = node->input_count;
    if (predecessors.count == 1 && predecessors.items[0]->control) {
        Inputs edges = find_edges(editor, node, predecessors.items[0]->control);
        EACH (edge, edges) input_remove(*edge);
        return edges.count;
    }
    for (uint32_t i = node->input_count; i-- > node->operand_count;) {
        Input *edge = &node->inputs[i];
        if (input_is_control(edge) && edge->value->node->visit_id == visit_id) input_remove(edge);
    }
    return node->input_count < old_count;
}

bool edit_drop_control_edges(Editor *editor) {
    Nodes predecessors;
    TRY(editor_read_nodes(editor, "after", &predecessors));
    uint32_t visit_id = graph_allocate_visit_id(editor->graph);
    bool succeeded = !predecessors.count || !editor->selected.count;
    EACH (predecessor, predecessors) (*predecessor)->visit_id = visit_id;
    EACH (node, editor->selected) succeeded |= remove_control_edges(editor, *node, predecessors, visit_id);
    return succeeded ||
           fail(editor->error, ERROR_UNPROCESSABLE, "no control edge leads from \"after\" to \"select\"");
}
