// The edit steps that change the model's inputs and outputs.
#include "base/suggest.h"
#include "codec/json/decode_graph.h"
#include "ir/names.h"
#include "ir/order.h"
#include "manager/selection.h"
#include "rewrite/declared_types.h"
#include "transforms/edit/editor.h"

#include <stdlib.h>

// Returns the index of `node` among the model's inputs, or -1. Before IR version 4, constants are inputs too.
static int64_t get_input_index(const Node *node) {
    return node_get_opcode(node) == OP_Data ? attrs_get_int(node->attrs, "index", -1)
                                            : attrs_get_int(node->annotations, ANNOTATION_INPUT, -1);
}

// Returns the nodes that have an input index. The list is cached, so some may have been removed since.
static Nodes *get_input_nodes(Editor *editor) {
    if (editor->inputs) return editor->inputs;
    Nodes members = scope_get_nodes(editor->graph->root);
    editor->inputs = NEW(editor->run->arena, Nodes);
    EACH (member, members) {
        if (get_input_index(*member) >= 0) PUSH(editor->run->arena, *editor->inputs, *member);
        editor->next_input_index = MAX(editor->next_input_index, get_input_index(*member) + 1);
    }
    return editor->inputs;
}

static bool append_input(Editor *editor, const json_t *port) {
    GraphDecoder decoder = graph_decoder_new(editor->graph, editor->scratch, editor->error);
    Scope *root = editor->graph->root;
    const char *name = "";
    TRY(json_check_keys(port, STRINGS("name", "default", VALUE_INFO_KEYS), editor->error) &&
        json_read_string_field(port, "name", &name, editor->error));
    if (!*name || (!json_get_field(port, "dtype") && !json_get_field(port, "type")))
        return fail(editor->error, ERROR_INVALID, "an input needs a \"name\" and a \"dtype\"");
    TRY(editor_check_name_unused(editor, name, true));
    Nodes *inputs = get_input_nodes(editor);
    TRY(graph_decoder_read_input(&decoder, port, (size_t)editor->next_input_index++, root));
    PUSH(editor->run->arena, *inputs, LAST(root->members));
    return declared_types_check_default(LAST(*inputs), editor->error);
}

bool edit_add_input(Editor *editor) {
    return append_input(editor, json_get_field(editor->step, "input")) || fail_in_field(editor, "input");
}

bool edit_drop_input(Editor *editor) {
    Graph *graph = editor->graph;
    Value *input;
    TRY(editor_read_tensor(editor, "input", graph->root, &input));
    if (node_get_opcode(input->node) != OP_Data)
        return fail_edit(editor, input->node, "\"input\" must name an input of the model");
    TRY(editor_check_not_pinned(editor, input->node) && editor_check_no_users(editor, input, 0));
    editor_remove_node(input->node);
    editor->has_input_gaps = true;
    return true;
}

static int compare_input_indices(const void *left, const void *right) {
    return COMPARE(get_input_index(*(Node *const *)left), get_input_index(*(Node *const *)right));
}

void editor_renumber_inputs(Editor *editor) {
    if (!editor->has_input_gaps) return;
    Graph *graph = editor->graph;
    editor->inputs = nullptr;
    Nodes inputs = *get_input_nodes(editor);
    if (inputs.count) qsort(inputs.items, inputs.count, sizeof(Node *), compare_input_indices);
    edit_log_set_rule(graph, "drop_input", false);
    for (size_t index = 0; index < inputs.count; index++) {
        Node *input = inputs.items[index];
        if (get_input_index(input) == (int64_t)index) continue;
        if (node_get_opcode(input) == OP_Data)
            node_set_attr(input, attr_from_int(graph->arena, "index", (int64_t)index));
        else
            node_set_annotation(input, attr_from_int(graph->arena, ANNOTATION_INPUT, (int64_t)index));
    }
}

// Replaces a `tensor` inside partitions by a new output of each enclosing call, with the same name.
static bool expose_value_in_root(Editor *editor, Value **tensor) {
    while ((*tensor)->node->scope != editor->graph->root) {
        Scope *body = (*tensor)->node->scope;
        Node *call = body->owner;
        if (!call || !attrs_find(call->annotations, ANNOTATION_PARTITION))
            return fail_edit(
                editor, (*tensor)->node,
                "\"%.200s\" is in a branch, loop, kernel or function, which the model's outputs cannot reach",
                (*tensor)->name->string);
        TRY(editor_invalidate_types(editor, call));
        node_set_operand(body->output, body->output->operand_count, *tensor);
        node_set_output_count(call, call->output_count + 1);
        Value *outer = &call->outputs[call->output_count - 1];
        value_set_name(outer, (*tensor)->name);
        value_set_info(outer, (*tensor)->info);
        *tensor = outer;
    }
    return true;
}

static bool append_output(Editor *editor, const json_t *port) {
    Graph *graph = editor->graph;
    GraphDecoder decoder = graph_decoder_new(graph, editor->scratch, editor->error);
    Node *output = graph->root->output;
    ValueInfo *info = NEW(graph->arena, ValueInfo);
    Name *name;
    Value *tensor;
    TRY(graph_decoder_read_port(&decoder, port, STRINGS("name", VALUE_INFO_KEYS), &name, info) &&
        selection_resolve_tensor(graph, name->string, nullptr, editor->scratch, &tensor, editor->error) &&
        expose_value_in_root(editor, &tensor));
    if (value_is_output(tensor))
        return fail(editor->error, ERROR_UNPROCESSABLE, "\"%.200s\" is an output already", name->string);
    TRY(info->type || editor_invalidate_types(editor, output));
    if (!info->type) type_updater_require_type(&editor->type_updater, info, editor->step);
    node_set_operand(output, output->operand_count, tensor);
    if (editor->output_positions.count)
        PUSH(editor->run->arena, editor->output_positions, editor->next_output_position++);
    input_set_info(&output->inputs[output->operand_count - 1], info);
    return true;
}

bool edit_add_output(Editor *editor) {
    return append_output(editor, json_get_field(editor->step, "output")) || fail_in_field(editor, "output");
}

// The last port takes the index of the removed one.
static void remove_port(Editor *editor, Input *port) {
    Node *output = port->user;
    const Input *last = &output->inputs[output->operand_count - 1];
    if (!editor->output_positions.count) {
        for (uint32_t i = 0; i < output->operand_count; i++)
            PUSH(editor->run->arena, editor->output_positions, i);
        editor->next_output_position = output->operand_count;
    }
    uint32_t last_position = POP(editor->output_positions);
    if (port != last) editor->output_positions.items[input_get_index(port)] = last_position;
    input_set_value(port, last->value);
    input_set_info(port, last->info);
    node_remove_last_operand(output);
}

void editor_restore_output_order(Editor *editor) {
    if (!editor->output_positions.count) return;
    Node *output = editor->graph->root->output;
    Input *ports = NEW_ARRAY(editor->scratch, Input, editor->next_output_position);
    for (uint32_t i = 0; i < output->operand_count; i++)
        ports[editor->output_positions.items[i]] = output->inputs[i];
    for (uint32_t position = 0, index = 0; position < editor->next_output_position; position++) {
        if (!ports[position].value) continue;
        input_set_value(&output->inputs[index], ports[position].value);
        input_set_info(&output->inputs[index++], ports[position].info);
    }
    editor->output_positions.count = 0;
}

// Returns a port of `output` that uses one of `tensors`, or nullptr.
static Input *find_port(const Node *output, Values tensors) {
    EACH (tensor, tensors)
        EACH_USE (use, *tensor)
            if (use->user == output) return use;
    return nullptr;
}

bool edit_drop_output(Editor *editor) {
    Node *output = editor->graph->root->output;
    Suggestion suggestion = {.input = ""};
    uint32_t old_count = output->operand_count;
    TRY(json_read_string_field(editor->step, "output", &suggestion.input, editor->error));
    Values tensors =
        names_find_tensors(editor->graph, graph_find_name(editor->graph, suggestion.input), editor->scratch);
    for (Input *port; (port = find_port(output, tensors));) remove_port(editor, port);
    if (output->operand_count < old_count) return true;
    for (uint32_t i = 0; i < old_count; i++)
        suggestion_add_candidate(&suggestion, node_get_operand(output, i)->name->string);
    return fail_unknown(&suggestion, "output", editor->error) || fail_in_field(editor, "output");
}
