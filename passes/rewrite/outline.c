// Values have the same name inside and outside the body. A partition contains its constants and annotates its
// members. A kernel receives constants as operands.
#include "rewrite/outline.h"

#include "ir/delta.h"
#include "rewrite/constant_copies.h"

typedef struct {
    Analysis *analysis;
    Node *call;
    Scope *body;
    uint32_t visit_id;    // the visit id of the group's nodes
    HashMap inner_values; // from an outer value to its counterpart in the body
} Outliner;

static bool is_group_member(const Outliner *outliner, const Node *node) {
    return node->scope == outliner->body || node->visit_id == outliner->visit_id;
}

static void copy_name_and_info(const Outliner *outliner, Value *to, const Value *from) {
    ValueInfo info = from->info;
    if (outliner->analysis)
        info.type = abstract_value_to_type(outliner->analysis, abstract_value_get(from), info.type);
    value_set_name(to, from->name);
    value_set_info(to, info);
    to->pass_data = from->pass_data;
}

static void move_node_into_body(const Outliner *outliner, Node *node) {
    Arena *arena = outliner->body->graph->arena;
    if (node_is_partition(outliner->call))
        node_set_annotation(node, attr_from_int(arena, ANNOTATION_SCOPE_ID, outliner->body->id));
    else
        node_set_annotations(node, attrs_remove(arena, node->annotations, ANNOTATION_SCOPE_ID));
    if (node->scope != outliner->body) node_move(node, outliner->body, node->order);
}

// Returns the body's version of `constant`. The last partition that uses it gets the node itself. Earlier
// ones get copies, which share its payload.
static Value *import_constant(const Outliner *outliner, Node *constant) {
    bool is_shared = false;
    for (const Input *use = constant->outputs->uses; use && !is_shared; use = use->next_use)
        is_shared = !is_group_member(outliner, use->user);
    Node *node = constant;
    if (is_shared) {
        Graph *graph = outliner->body->graph;
        node = node_create(outliner->body, 0, constant->op, 1, constant->order);
        node_set_attrs(node, constant->attrs);
        const char *original =
            attrs_get_string(constant->annotations, ANNOTATION_COPY_OF, constant->outputs->name->string);
        node_set_annotation(node, attr_from_string(graph->arena, ANNOTATION_COPY_OF, original));
        node_set_name(node, graph_make_unique_name(graph, constant->outputs->name->string, node->id));
        value_set_name(node->outputs, node->name);
        ValueInfo info = constant->outputs->info;
        value_set_info(node->outputs, (ValueInfo){.type = info.type, .attrs = info.attrs});
        edit_log_add_origin(node, constant);
    }
    move_node_into_body(outliner, node);
    return node->outputs;
}

// Returns the producer of `value` inside any wrappers. A wrapper derives from all its members, but `value`
// from only one.
static Node *get_inner_producer(const Value *value) {
    while (node_is_wrapper(value->node))
        value = node_get_operand(value->node->bodies->output, (size_t)value->port);
    return value->node;
}

static Value *add_body_input(const Outliner *outliner, Value *outer) {
    uint32_t index = outliner->call->operand_count;
    Node *data = scope_add_input(outliner->body, outliner->body->graph->empty_name, index);
    node_set_operand(outliner->call, index, outer);
    copy_name_and_info(outliner, data->outputs, outer);
    edit_log_add_origin(data, get_inner_producer(outer));
    return data->outputs;
}

static void connect_inputs(Outliner *outliner, Node *node) {
    for (uint32_t i = 0; i < node->input_count; i++) {
        Input *input = &node->inputs[i];
        if (!input->value || is_group_member(outliner, input->value->node)) continue;
        if (input_is_control(input)) {
            node_add_control_edge(input->value->node, outliner->call);
            input_remove(input);
            i--;
            continue;
        }
        HashMapEntry *entry = hash_map_get_or_add(&outliner->inner_values, HASH_KEY(input->value));
        if (!entry->value)
            entry->value = node_is_partition(outliner->call) && constant_copies_get_movable(input)
                               ? import_constant(outliner, input->value->node)
                               : add_body_input(outliner, input->value);
        input_set_value(input, entry->value);
    }
}

static void redirect_outside_uses(const Outliner *outliner, Value *from, Value *to) {
    for (Input *use = from->uses, *next; use; use = next) {
        next = use->next_use;
        if (!is_group_member(outliner, use->user)) input_set_value(use, to);
    }
}

// Moves the control edges that leave the group to the call. Edges to the same successor merge into one.
static void move_control_successors(const Outliner *outliner, const Node *node) {
    for (Input *use = node->control ? node->control->uses : nullptr; use;) {
        Node *successor = use->user;
        if (is_group_member(outliner, successor)) {
            use = use->next_use;
            continue;
        }
        // Removing an input moves another, so the traversal continues from the link, not from the input.
        Input **link = use->previous_link;
        input_remove(use);
        node_add_control_edge(outliner->call, successor);
        use = *link;
    }
}

static Values find_outputs(const Outliner *outliner, Nodes group, Arena *scratch) {
    Values outputs = {};
    Value *last = nullptr;
    EACH (node, group) {
        for (Value *value = (*node)->outputs; value && value < (*node)->outputs + (*node)->output_count;
             value++) {
            bool is_used_outside = false;
            EACH_USE (use, value) is_used_outside |= !is_group_member(outliner, use->user);
            if (is_used_outside) PUSH(scratch, outputs, value);
            if (value->name->size) last = value;
        }
    }
    // Runtimes reject a function or a model without outputs.
    if (!outputs.count && last) PUSH(scratch, outputs, last);
    return outputs;
}

static Node *create_call(const Node *first, OpCode code, Arena *scratch) {
    Graph *graph = first->scope->graph;
    Node *call = node_create(first->scope, 0, graph_get_known_op(graph, code), 0, first->order);
    const char *prefix = code == OP_PartitionedCall ? "partition" : code == PB_Kernel ? "kernel" : "fused";
    const Attr *membership = attrs_find(first->annotations, ANNOTATION_SCOPE_ID);
    node_set_name(call,
                  graph_make_unique_name(graph, arena_printf(scratch, "%s_%u", prefix, call->id), call->id));
    if (code == OP_PartitionedCall)
        node_set_annotation(call, attr_from_int(graph->arena, ANNOTATION_PARTITION, 1));
    else if (membership)
        node_set_annotation(call, *membership);
    return call;
}

Node *outline_nodes(Nodes group, OpCode code, Analysis *analysis, Arena *scratch) {
    Node *call = create_call(group.items[0], code, scratch);
    Graph *graph = call->scope->graph;
    Outliner outliner = {.analysis = analysis,
                         .call = call,
                         .visit_id = graph_allocate_visit_id(graph),
                         .inner_values = hash_map_new(scratch)};
    EACH (node, group) (*node)->visit_id = outliner.visit_id;
    outliner.body = scope_create(
        graph, 0, call,
        CLONE(graph->arena, (&(ScopeInfo){.name = call->name->string, .attribute_name = "body"}), 1));
    Values outputs = find_outputs(&outliner, group, scratch);
    node_set_output_count(call, outputs.count);
    for (size_t i = 0; i < outputs.count; i++) {
        copy_name_and_info(&outliner, &call->outputs[i], outputs.items[i]);
        redirect_outside_uses(&outliner, outputs.items[i], &call->outputs[i]);
    }
    EACH (node, group) {
        connect_inputs(&outliner, *node);
        move_control_successors(&outliner, *node);
        move_node_into_body(&outliner, *node);
        edit_log_add_origin(call, *node);
    }
    Node *output =
        node_create(outliner.body, 0, graph_get_known_op(graph, OP_NetOutput), 0, LAST(group)->order);
    node_set_operands(output, outputs.items, outputs.count);
    edit_log_add_origin(output, LAST(group));
    return call;
}
