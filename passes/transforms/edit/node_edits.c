// The edit steps that create nodes: add and replace.
#include "manager/selection.h"
#include "rewrite/fragment.h"
#include "rewrite/type_check.h"
#include "transforms/edit/editor.h"
#include "transforms/edit/type_preserving.h"

// In a replacement, "$0" is the first operand of the replaced node, and "$output0" an output that keeps its
// name.
static constexpr char OPERAND_PREFIX = '$';
static constexpr char KEPT_OUTPUT[] = "$output";

static bool resolve_free_input(Editor *editor, Node *free_input, const Scope *from, Value **value) {
    const char *name = free_input->outputs->name->string;
    Nodes named;
    *value = nullptr;
    if (rewrite_has_users(free_input)) {
        TRY(selection_resolve_tensor(editor->graph, name, from, editor->scratch, value, editor->error));
        free_input->pass_data = (*value)->node;
        return true;
    }
    TRY(selection_resolve_nodes(editor->graph, json_own(editor->scratch, json_string(name)), nullptr,
                                editor->scratch, &named, editor->error));
    free_input->pass_data = named.items[0];
    return named.count == 1 || fail(editor->error, ERROR_UNPROCESSABLE,
                                    "\"after\" names \"%.200s\", which is %zu nodes", name, named.count);
}

// Binds `free_input` to a value in `scope`. `replaced` is nullptr in the step "add".
static bool bind_free_input(Editor *editor, Node *free_input, Scope *scope, const Node *replaced) {
    const char *name = free_input->outputs->name->string;
    int64_t index;
    Value *value;
    if (replaced && !free_input->control && *name == OPERAND_PREFIX &&
        string_parse_integer(name + 1, &index) && index >= 0) {
        free_input->outputs->pass_data = node_get_operand(replaced, (size_t)index);
        return true;
    }
    TRY(resolve_free_input(editor, free_input, scope, &value));
    if (free_input->control && ((Node *)free_input->pass_data)->scope != scope)
        return fail(editor->error, ERROR_UNPROCESSABLE,
                    "\"after\" names \"%.200s\", which is in another scope", name);
    free_input->outputs->pass_data = value ? editor_ensure_capture(editor, scope, value) : nullptr;
    return true;
}

static bool check_created_nodes(Editor *editor, Nodes created_nodes) {
    EACH (entry, created_nodes) {
        TRY(type_check_node(*entry, editor->error));
        editor_record_new_edge(editor, *entry);
    }
    return true;
}

// Without "beside", new nodes go into the innermost scope of their operands, after the producers.
static bool choose_insertion_point(Editor *editor, const Fragment *fragment, InsertionPoint *insertion) {
    Nodes beside;
    Value *value;
    TRY(editor_read_nodes(editor, "beside", &beside));
    if (json_get_field(editor->step, "beside") && beside.count != 1)
        return fail(editor->error, ERROR_UNPROCESSABLE, "\"beside\" must select one node, not %zu",
                    beside.count);
    const Node *latest = beside.count ? beside.items[0] : nullptr;
    for (size_t i = 0; i < fragment->free_inputs.count && !beside.count; i++) {
        TRY(resolve_free_input(editor, fragment->free_inputs.items[i], nullptr, &value) ||
            fail_in_field(editor, "nodes"));
        const Node *source = fragment->free_inputs.items[i]->pass_data;
        if (!latest || (source->scope == latest->scope ? source->order > latest->order
                                                       : scope_is_within(source->scope, latest->scope)))
            latest = source;
    }
    insertion->scope = latest ? latest->scope : editor->graph->root;
    insertion->order = latest ? latest->order : 0;
    return true;
}

static bool insert_fragment(Editor *editor, const Fragment *fragment, const InsertionPoint *insertion) {
    EACH (free_input, fragment->free_inputs)
        TRY(bind_free_input(editor, *free_input, insertion->scope, nullptr));
    EACH (node, fragment->nodes) {
        TRY(editor_check_name_unused(editor, (*node)->name->string, false));
        for (uint32_t i = 0; i < (*node)->output_count; i++)
            TRY(editor_check_name_unused(editor, (*node)->outputs[i].name->string, true));
    }
    EACH (node, fragment->nodes) fragment_copy_node(insertion, *node);
    return check_created_nodes(editor, *insertion->created_nodes);
}

bool edit_add_nodes(Editor *editor) {
    Fragment fragment;
    InsertionPoint insertion = {.created_nodes = &(Nodes){}, .arena = editor->scratch};
    TRY(fragment_read(editor->run, json_get_field(editor->step, "nodes"), &fragment) ||
        fail_in_field(editor, "nodes"));
    return choose_insertion_point(editor, &fragment, &insertion) &&
           (insert_fragment(editor, &fragment, &insertion) || fail_in_field(editor, "nodes"));
}

static json_t *make_numbered_names(const char *prefix, uint32_t count) {
    json_t *names = arena_check_allocation(json_array());
    for (uint32_t i = 0; i < count; i++) json_append_item(names, json_sprintf("%s%u", prefix, i));
    return names;
}

// The last node inherits the operands and outputs that it does not list, so the fragment is parsed once for
// each pair of counts, and kept in `cache`.
static bool read_replacement(Editor *editor, const Node *node, HashMap *cache, Fragment **fragment) {
    uint32_t counts[] = {node->operand_count, node->output_count};
    HashMapEntry *entry = hash_map_get_or_add(cache, HASH_KEY(counts));
    *fragment = entry->value;
    if (*fragment) return true;
    json_t *nodes = json_own(editor->scratch, json_deep_copy(json_get_field(editor->step, "nodes"))),
           *last = json_get_item(nodes, json_count_items(nodes) - 1);
    if (json_is_object(last) && !json_get_field(last, "inputs"))
        json_set_field(last, "inputs", make_numbered_names((char[]){OPERAND_PREFIX, 0}, counts[0]));
    if (json_is_object(last) && !json_get_field(last, "outputs"))
        json_set_field(last, "outputs", make_numbered_names(KEPT_OUTPUT, counts[1]));
    // A constant has no operands to inherit.
    const char *op = json_get_string(json_get_field(last, "op"));
    if (string_equal(op, "Const") || string_equal(op, "Constant")) json_object_del(last, "inputs");
    *fragment = entry->value = NEW(editor->scratch, Fragment);
    return fragment_read(editor->run, nodes, *fragment);
}

static bool assign_name(Editor *editor, const Name *given, Name **name, bool is_tensor) {
    if (string_equal(given->string, (*name)->string)) return true;
    *name = graph_intern_name(editor->graph, bytes_from_string(given->string));
    return editor_check_name_unused(editor, given->string, is_tensor);
}

static bool overwrite_outputs(Editor *editor, Node *original, Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++)
        if (i >= original->output_count || !original->outputs[i].name->size)
            TRY(editor_check_no_users(editor, &node->outputs[i], 0));
    node_set_output_count(node, original->output_count);
    for (uint32_t i = 0; i < node->output_count; i++) {
        Value *given = &original->outputs[i], *value = given->pass_data = &node->outputs[i];
        Name *name = value->name;
        TRY(bytes_start_with(bytes_from_string(given->name->string), KEPT_OUTPUT) ||
            assign_name(editor, given->name, &name, true));
        value_set_name(value, name);
        if (given->info.type || given->info.attrs) value_set_info(value, given->info);
        if (given->info.type) type_updater_record_declaration(&editor->type_updater, value);
    }
    return true;
}

static bool overwrite_node(Editor *editor, const InsertionPoint *insertion, Node *original, Node *node) {
    Name *name = node->name;
    TRY(!original->name->size || assign_name(editor, original->name, &name, false));
    node_set_name(node, name);
    for (const char *const *annotation =
             STRINGS(ANNOTATION_FORM, ANNOTATION_INPUT, ANNOTATION_OVERLOAD, ANNOTATION_COPY_OF);
         *annotation; annotation++)
        node_set_annotations(node, attrs_remove(editor->graph->arena, node->annotations, *annotation));
    TRY(overwrite_outputs(editor, original, node));
    fragment_overwrite_node(insertion, original, node);
    if (node_get_opcode(node) == OP_Const && value_is_output(node->outputs))
        rewrite_set_constant_node_form(node);
    PUSH(insertion->arena, *insertion->created_nodes, node);
    return true;
}

// Returns whether only the operator and attributes change, in a way that cannot alter a type.
static bool is_type_preserving_replacement(Editor *editor, const Fragment *fragment, Node *node) {
    const Node *last = fragment->last;
    MATCH(fragment->nodes.count == 1 && last->operand_count == node->operand_count &&
          last->output_count == 1 && !last->outputs->info.type);
    for (uint32_t i = 0; i < last->operand_count; i++)
        MATCH(node_get_operand(last, i) &&
              fragment_get_copy(node_get_operand(last, i)) == node_get_operand(node, i));
    return type_preserving_can_set_operator(&editor->type_updater, node, node_get_opcode(last));
}

static bool replace_node(Editor *editor, const Fragment *fragment, Node *node) {
    InsertionPoint insertion = {.scope = node->scope,
                                .order = node->order,
                                .anchor = node,
                                .created_nodes = &(Nodes){},
                                .arena = editor->scratch};
    EACH (free_input, fragment->free_inputs) TRY(bind_free_input(editor, *free_input, node->scope, node));
    bool preserves_types = is_type_preserving_replacement(editor, fragment, node);
    TRY(preserves_types || editor_invalidate_types(editor, node));
    size_t old_scope_count = editor->scopes_with_new_edges.count;
    EACH (original, fragment->nodes) {
        if (*original != fragment->last)
            fragment_copy_node(&insertion, *original);
        else
            TRY(overwrite_node(editor, &insertion, *original, node));
    }
    TRY(check_created_nodes(editor, *insertion.created_nodes));
    if (preserves_types && fragment->last->input_count == node->operand_count)
        editor->scopes_with_new_edges.count = old_scope_count;
    return true;
}

bool edit_replace_nodes(Editor *editor) {
    HashMap cache = hash_map_new(editor->scratch);
    EACH (entry, editor->selected) {
        Node *node = *entry;
        Fragment *fragment;
        cancellation_check();
        if (!node->scope) continue; // it was in a body that has been replaced
        if (!node_is_operation(node) && node_get_opcode(node) != OP_Const)
            return fail_edit(editor, node, "inputs and outputs cannot be replaced");
        TRY(editor_check_not_pinned(editor, node));
        TRY((read_replacement(editor, node, &cache, &fragment) && replace_node(editor, fragment, node)) ||
            fail_in_field(editor, "nodes"));
    }
    return true;
}
