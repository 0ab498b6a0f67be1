#include "ir/edit.h"

#include "ir/delta.h"

#include <assert.h>
#include <stdio.h>

constexpr int MAX_PREFIX_LENGTH = 96;

static Graph *get_graph(const Node *node) {
    return node->scope->graph;
}

// Invalidates the cached topological order. If it equals the order of the members, it remains valid when an
// edge is removed or a forward edge is added.
static void invalidate_order(const Input *input, const Value *source) {
    Scope *scope = input->user->scope;
    if (!scope->is_in_order || (source && source->node->member_index >= input->user->member_index))
        scope->topological_order.count = 0;
}

static void link_use(Input *input, Value *value) {
    invalidate_order(input, value);
    input->value = value;
    if (!value) return;
    input->next_use = value->uses;
    input->previous_link = &value->uses;
    if (value->uses) value->uses->previous_link = &input->next_use;
    value->uses = input;
    value->use_count++;
}

static void unlink_use(Input *input) {
    if (!input->value) return;
    invalidate_order(input, nullptr);
    *input->previous_link = input->next_use;
    if (input->next_use) input->next_use->previous_link = input->previous_link;
    input->value->use_count--;
    input->value = nullptr;
}

// Moves an input in memory, and updates the pointers to it.
static void relocate_input(Input *to, Input *from) {
    if (to == from) return;
    *to = *from;
    if (to->capture) to->capture->outer = to;
    if (!to->value) return;
    *to->previous_link = to;
    if (to->next_use) to->next_use->previous_link = &to->next_use;
}

static void reserve_inputs(Node *node, size_t count) {
    if (count <= node->input_capacity) return;
    node->input_capacity = (uint32_t)MAX(count, 2 * (size_t)node->input_capacity);
    Input *inputs = arena_alloc_raw(get_graph(node)->arena, node->input_capacity * sizeof(Input));
    for (uint32_t i = 0; i < node->input_count; i++) relocate_input(&inputs[i], &node->inputs[i]);
    node->inputs = inputs;
}

static void resize_operands(Node *node, size_t count) {
    size_t old_count = node->operand_count, non_operand_count = node->input_count - old_count;
    reserve_inputs(node, count + non_operand_count);
    for (size_t i = count; i < old_count; i++) unlink_use(&node->inputs[i]);
    for (size_t i = 0; i < non_operand_count; i++) {
        size_t index = count > old_count ? non_operand_count - 1 - i : i;
        relocate_input(&node->inputs[count + index], &node->inputs[old_count + index]);
    }
    for (size_t i = old_count; i < count; i++) node->inputs[i] = (Input){.user = node};
    node->operand_count = (uint32_t)count;
    node->input_count = (uint32_t)(count + non_operand_count);
}

void input_set_value(Input *input, Value *value) {
    if (input->value == value) return;
    edit_log_record_node(input->user);
    unlink_use(input);
    link_use(input, value);
    if (input->capture && value) value_set_name(input->capture->outputs, value->name);
}

void input_set_info(Input *input, const ValueInfo *info) {
    edit_log_record_node(input->user);
    input->info = info;
}

void node_set_operands(Node *node, Value *const *operands, size_t count) {
    edit_log_record_node(node);
    resize_operands(node, count);
    for (size_t i = 0; i < count; i++) input_set_value(&node->inputs[i], operands ? operands[i] : nullptr);
}

void node_remove_last_operand(Node *node) {
    edit_log_record_node(node);
    resize_operands(node, node->operand_count - 1);
}

void node_set_operand(Node *node, size_t index, Value *value) {
    if (index >= node->operand_count) {
        edit_log_record_node(node);
        resize_operands(node, index + 1);
    }
    input_set_value(&node->inputs[index], value);
}

Input *node_append_input(Node *node, Value *value, Node *capture) {
    edit_log_record_node(node);
    reserve_inputs(node, node->input_count + 1);
    Input *input = &node->inputs[node->input_count++];
    *input = (Input){.user = node, .capture = capture};
    if (capture && !capture->outer) capture->outputs->name->tensor_count--;
    if (capture) capture->outer = input;
    input_set_value(input, value);
    return input;
}

void input_remove(Input *input) {
    Node *node = input->user;
    assert(input_get_index(input) >= node->operand_count);
    edit_log_record_node(node);
    unlink_use(input);
    if (input->capture && input->capture->outer == input) {
        input->capture->outer = nullptr;
        input->capture->outputs->name->tensor_count++;
    }
    relocate_input(input, &node->inputs[--node->input_count]);
}

Value *node_ensure_control_output(Node *node) {
    if (!node->control) {
        node->control = NEW(get_graph(node)->arena, Value);
        *node->control = (Value){.node = node, .port = CONTROL_PORT, .name = get_graph(node)->empty_name};
    }
    return node->control;
}

void node_add_control_edge(Node *before, Node *after) {
    Value *control = node_ensure_control_output(before);
    // Search the shorter of the two edge lists for a duplicate.
    if (control->use_count < after->input_count - after->operand_count) {
        EACH_USE (use, control)
            if (use->user == after) return;
    } else {
        for (uint32_t i = after->operand_count; i < after->input_count; i++)
            if (after->inputs[i].value == control) return;
    }
    node_append_input(after, control, nullptr);
}

void node_set_output_count(Node *node, size_t count) {
    edit_log_record_node(node);
    for (size_t i = count; i < node->output_count; i++) node->outputs[i].name->tensor_count--;
    if (count > node->output_count) {
        Graph *graph = get_graph(node);
        Value *outputs = NEW_ARRAY(graph->arena, Value, count);
        for (size_t i = 0; i < count; i++) {
            if (i < node->output_count)
                outputs[i] = node->outputs[i];
            else
                outputs[i] = (Value){.node = node, .port = (int32_t)i, .name = graph->empty_name};
            if (outputs[i].uses) outputs[i].uses->previous_link = &outputs[i].uses;
            EACH_USE (use, &outputs[i]) use->value = &outputs[i];
        }
        node->outputs = outputs;
    }
    node->output_count = (uint32_t)count;
}

static void add_to_scope(Node *node, Scope *scope) {
    node->scope = scope;
    node->member_index = (uint32_t)scope->members.count;
    PUSH(scope->graph->arena, scope->members, node);
    if (node_get_opcode(node) == OP_NetOutput) scope->output = node;
}

Node *node_create(Scope *scope, uint32_t id, const Op *op, size_t output_count, int64_t order) {
    Graph *graph = scope->graph;
    if (++graph->node_count > MAX_NODES)
        error_throw(ERROR_TOO_LARGE, "a graph may have at most %d nodes", MAX_NODES);
    Node *node = NEW(graph->arena, Node);
    *node = (Node){
        .id = id ? id : (uint32_t)graph->nodes.count, .order = order, .name = graph->empty_name, .op = op};
    while (graph->nodes.count <= node->id) PUSH(graph->arena, graph->nodes, nullptr);
    graph->nodes.items[node->id] = node;
    add_to_scope(node, scope);
    edit_log_record_new_node(node);
    node_set_output_count(node, output_count);
    return node;
}

Name *graph_make_unique_name(Graph *graph, const char *requested, uint32_t id) {
    Name *name = graph_intern_name(graph, bytes_from_string(requested));
    while (!name->size || name->tensor_count || name->node_count) {
        Arena *arena = graph->arena;
        char *suffixed = arena_alloc_raw(arena, name->size + 12);
        snprintf(suffixed, name->size + 12, "%s_%u", name->string, id);
        name = graph_intern_name(graph, bytes_from_string(suffixed));
    }
    return name;
}

// As in "/layer.0/attention/Reshape_417": the path prefix of the anchor's name, the operator and the id.
void node_derive_names(Node *node, const Node *anchor) {
    const char *prefix = node_get_label(anchor), *slash = strrchr(prefix, '/');
    int prefix_size = slash && slash - prefix < MAX_PREFIX_LENGTH ? (int)(slash - prefix) + 1 : 0;
    char string[MAX_PREFIX_LENGTH + 96];
    int size = snprintf(string, sizeof string, "%.*s%.48s_%u", prefix_size, prefix, node->op->name, node->id);
    Graph *graph = get_graph(node);
    Name *name = graph_make_unique_name(graph, string, node->id);
    node_set_name(node, name);
    for (uint32_t i = 0; i < node->output_count; i++) {
        if (i) snprintf(string + size, sizeof string - (size_t)size, ".%u", i);
        value_set_name(&node->outputs[i], i ? graph_make_unique_name(graph, string, node->id) : name);
    }
}

Node *node_add(Node *anchor, OpCode opcode, const Attrs *attrs, Value *const *operands, size_t operand_count,
               size_t output_count) {
    Node *node = node_create(anchor->scope, 0, graph_get_known_op(get_graph(anchor), opcode), output_count,
                             anchor->order);
    node->attrs = attrs;
    node_set_operands(node, operands, operand_count);
    node_derive_names(node, anchor);
    edit_log_add_origin(node, anchor);
    return node;
}

Value *constant_add(Node *anchor, const Literal *literal) {
    Arena *arena = get_graph(anchor)->arena;
    Node *node =
        node_add(anchor, OP_Const, attrs_set(arena, nullptr, attr_from_tensor(arena, "value", literal)),
                 nullptr, 0, 1);
    node->outputs->info.type = type_from_sizes(arena, literal->dtype, literal->rank, literal->dims);
    return node->outputs;
}

void node_remove(Node *node) {
    edit_log_record_removal(node);
    while (node->bodies) scope_remove(node->bodies);
    if (node->outer) input_remove(node->outer);
    for (uint32_t i = 0; i < node->input_count; i++) unlink_use(&node->inputs[i]);
    for (uint32_t i = 0; i < node->output_count; i++) node->outputs[i].name->tensor_count--;
    node->name->node_count--;
    Graph *graph = get_graph(node);
    graph->nodes.items[node->id] = nullptr;
    graph->node_count--;
    if (node->scope->output == node) node->scope->output = nullptr;
    node->scope->has_stale_members = true;
    node->scope = nullptr;
}

void node_move(Node *node, Scope *scope, int64_t order) {
    edit_log_record_node(node);
    node->scope->has_stale_members = true;
    node->order = order;
    add_to_scope(node, scope);
}

void node_set_name(Node *node, Name *name) {
    edit_log_record_node(node);
    node->name->node_count--;
    node->name = name;
    name->node_count++;
    name->last_named_node = node;
}

void node_set_op(Node *node, const Op *op) {
    edit_log_record_node(node);
    node->op = op;
}

void node_set_attrs(Node *node, const Attrs *attrs) {
    edit_log_record_node(node);
    node->attrs = attrs;
}

void node_set_attr(Node *node, Attr attr) {
    node_set_attrs(node, attrs_set(get_graph(node)->arena, node->attrs, attr));
}

void node_set_annotations(Node *node, const Attrs *annotations) {
    edit_log_record_node(node);
    node->annotations = annotations;
}

void node_set_annotation(Node *node, Attr annotation) {
    node_set_annotations(node, attrs_set(get_graph(node)->arena, node->annotations, annotation));
}

void node_set_passthrough_fields(Node *node, Bytes passthrough_fields) {
    edit_log_record_node(node);
    node->passthrough_fields = passthrough_fields;
}

void value_set_name(Value *value, Name *name) {
    if (value->name == name) return;
    edit_log_record_node(value->node);
    if (!value->node->outer) {
        value->name->tensor_count--;
        name->tensor_count++;
        name->last_producer = value->node;
    }
    value->name = name;
    EACH_USE (use, value)
        if (use->capture) value_set_name(use->capture->outputs, name);
}

void value_set_info(Value *value, ValueInfo info) {
    edit_log_record_node(value->node);
    value->info = info;
}

void value_set_type(Value *value, const Type *type) {
    if (type_equal(value->info.type, type)) return;
    edit_log_record_node(value->node);
    value->info.type = type;
}

void value_replace_uses(Value *old, Value *replacement) {
    while (old->uses && old != replacement) input_set_value(old->uses, replacement);
}

Node *scope_add_input(Scope *scope, Name *name, size_t index) {
    Graph *graph = scope->graph;
    Node *node = node_create(scope, 0, graph_get_known_op(graph, OP_Data), 1, 0);
    node_set_attr(node, attr_from_int(graph->arena, "index", (int64_t)index));
    node_set_name(node, name);
    value_set_name(node->outputs, name);
    return node;
}
