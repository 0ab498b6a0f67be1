#include "transforms/edit/editor.h"

#include "ir/loops/verify.h"
#include "ir/order.h"
#include "ir/plan/plan.h"
#include "manager/selection.h"

// A SQL query may give other results on replay, so the version records the selected ids instead.
static bool has_query(const json_t *items) {
    for (size_t i = 0; i < json_count_items(items); i++)
        if (json_is_object(json_get_item(items, i))) return true;
    return false;
}

bool editor_read_nodes(Editor *editor, const char *key, Nodes *nodes) {
    const json_t *items = json_get_field(editor->step, key);
    TRY(selection_resolve_nodes(editor->graph, items, editor->run->selector, editor->scratch, nodes,
                                editor->error) ||
        fail_in_field(editor, key));
    if (has_query(items)) json_set_field(editor->step, key, selection_from_nodes(*nodes));
    return true;
}

bool editor_read_tensor(Editor *editor, const char *key, const Scope *from, Value **tensor) {
    const char *name = "";
    TRY(json_require_field(editor->step, key, editor->error) &&
        json_read_string_field(editor->step, key, &name, editor->error));
    return selection_resolve_tensor(editor->graph, name, from, editor->scratch, tensor, editor->error) ||
           fail_in_field(editor, key);
}

bool editor_check_name_unused(Editor *editor, const char *name, bool is_tensor) {
    const Name *interned = graph_find_name(editor->graph, name);
    return !interned || !interned->size || !(is_tensor ? interned->tensor_count : interned->node_count) ||
           fail(editor->error, ERROR_UNPROCESSABLE, "a %s named \"%.200s\" already exists",
                is_tensor ? "tensor" : "node", name);
}

bool editor_check_not_pinned(Editor *editor, const Node *node) {
    return !attrs_find(node->annotations, ANNOTATION_PINNED) ||
           fail_edit(editor, node, "the file's training or quantisation records refer to the node by name");
}

bool editor_check_no_users(Editor *editor, const Value *tensor, uint32_t removed_visit_id) {
    const Node *user = nullptr;
    EACH_USE (use, tensor)
        if ((!removed_visit_id || use->user->visit_id != removed_visit_id) &&
            (!user || use->user->id < user->id))
            user = use->user;
    if (!user) return true;
    if (node_get_opcode(user) == OP_NetOutput)
        return fail_edit(editor, tensor->node, "\"%.200s\" is an output of the enclosing graph",
                         tensor->name->string);
    return fail_edit(editor, tensor->node, "\"%.200s\" is still read by \"%.200s\"", tensor->name->string,
                     node_get_label(user));
}

void editor_record_new_edge(Editor *editor, Node *node) {
    type_updater_set_cause(&editor->type_updater, node, editor->step);
    PUSH(editor->run->arena, editor->scopes_with_new_edges, node->scope);
}

Value *editor_ensure_capture(Editor *editor, Scope *scope, Value *value) {
    for (Scope *inner = scope; inner != value->node->scope; inner = inner->owner->scope)
        editor_record_new_edge(editor, inner->owner);
    return scope_ensure_capture(scope, value);
}

// Sets `editor->step` to the step that closed `cycle`, so that the error names that step.
static void select_cycle_step(Editor *editor, Nodes cycle) {
    HashMap causes = hash_map_new(editor->scratch);
    json_t *step;
    size_t i;
    EACH (node, cycle) {
        step = type_updater_get_cause(&editor->type_updater, *node);
        hash_map_get_or_add(&causes, HASH_KEY(step))->value = step;
    }
    const json_t *steps = json_get_field(editor->run->params, "steps");
    json_array_foreach(steps, i, step) {
        if (hash_map_get(&causes, HASH_KEY(step))) editor->step = step;
    }
    editor->error->kind = ERROR_UNPROCESSABLE;
}

bool editor_verify_structure(Editor *editor, bool verifies_kernels) {
    bool *checked = NEW_ARRAY(editor->scratch, bool, editor->graph->scopes.count);
    while (editor->scopes_with_new_edges.count) {
        Scope *scope = POP(editor->scopes_with_new_edges);
        Nodes sorted;
        if (scope->is_removed || checked[scope->id]) continue;
        checked[scope->id] = true;
        if (scope_sort_topologically(scope, editor->scratch, &sorted, editor->error)) continue;
        select_cycle_step(editor, sorted);
        return false;
    }
    return !verifies_kernels || loops_verify(editor->graph, nullptr, editor->scratch, editor->error);
}

bool editor_invalidate_types(Editor *editor, Node *node) {
    // Shape inference does not apply to an execution plan.
    if (!editor->type_updater.analysis && plan_find_main(editor->graph)) return true;
    TRY(editor->type_updater.analysis || editor_verify_structure(editor, true));
    type_updater_invalidate_node(&editor->type_updater, node, editor->step);
    return true;
}
