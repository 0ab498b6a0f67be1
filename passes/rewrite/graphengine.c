#include "rewrite/graphengine.h"

#include "ir/edit.h"
#include "ir/order.h"
#include "ir/plan/plan.h"
#include "ops/graphengine/descriptor.h"

// Bounds the control edges that replace those of one constant, so that the graph grows linearly.
constexpr size_t MAX_FORWARDED_EDGES = 256;

static void convert_to_input(Node *placeholder, int64_t index) {
    Graph *graph = placeholder->scope->graph;
    node_set_op(placeholder, graph_get_known_op(graph, OP_Data));
    node_set_operands(placeholder, nullptr, 0);
    node_set_attr(placeholder, attr_from_int(graph->arena, "index", index));
}

static bool has_users(const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++)
        if (node->outputs[i].uses) return true;
    return node->control && node->control->uses;
}

static void convert_to_output(Node *end) {
    Node *output = end->scope->output;
    node_set_operand(output, output->operand_count, node_get_operand(end, 0));
    for (uint32_t i = end->operand_count; i < end->input_count; i++)
        node_add_control_edge(end->inputs[i].value->node, output);
    node_remove(end);
}

static void convert_interface(Scope *root, Arena *arena) {
    Nodes members = {};
    scope_append_nodes(arena, &members, root);
    int64_t input_count = (int64_t)scope_list_inputs(root, arena).count;
    EACH (entry, members) {
        Node *node = *entry;
        GeFamily family = ge_schema_get_family(node);
        if (family == GE_FAMILY_INPUT && node->output_count == 1 && node->outputs->uses)
            convert_to_input(node, input_count++);
        else if (family == GE_FAMILY_OUTPUT && node_get_operand(node, 0) && !has_users(node))
            convert_to_output(node);
    }
}

int64_t graphengine_get_stream(const Node *node) {
    return attrs_get_int(node->annotations, ANNOTATION_STREAM, attrs_get_int(node->attrs, "stream_id", -1));
}

// A file omits a stream_id of 0, so its absence means stream 0 only once streams have been assigned.
static void assign_default_stream(Graph *graph, Nodes nodes) {
    bool has_streams = attrs_get_int(graph->root->info->attrs, "model.stream_num", 0) > 0;
    EACH (node, nodes) has_streams |= attrs_get_int((*node)->attrs, "stream_id", 0) > 0;
    EACH (node, nodes)
        if (has_streams && ge_schema_get_family(*node) != GE_FAMILY_CONSTANT &&
            !attrs_find((*node)->attrs, "stream_id") && !attrs_find((*node)->annotations, ANNOTATION_STREAM))
            node_set_attr(*node, attr_from_int(graph->arena, "stream_id", 0));
}

static bool connect_events(PassRun *run, Nodes nodes) {
    HashMap senders = hash_map_new(run->arena);
    Scopes changed_scopes = {};
    for (GeFamily family = GE_FAMILY_SEND; family <= GE_FAMILY_RECEIVE; family++) {
        EACH (node, nodes) {
            if (ge_schema_get_family(*node) != family) continue;
            const int64_t key[] = {(*node)->scope->id, ge_schema_get_int(*node, "event_id", 0)};
            HashMapEntry *entry =
                hash_map_get_or_add(&senders, bytes_copy(run->arena, (Bytes){(const char *)key, sizeof key}));
            if (family == GE_FAMILY_SEND) entry->value = *node;
            if (family == GE_FAMILY_SEND || !entry->value) continue;
            node_add_control_edge(entry->value, *node);
            if (!changed_scopes.count || LAST(changed_scopes) != (*node)->scope)
                PUSH(run->arena, changed_scopes, (*node)->scope);
        }
    }
    EACH (scope, changed_scopes) {
        if (scope_sort_topologically(*scope, run->arena, &(Nodes){}, run->error)) continue;
        run->error->kind = ERROR_UNPROCESSABLE;
        return fail_with_context(run->error, "the Send and Recv operators would deadlock");
    }
    return true;
}

// GraphEngine leaves the control edges of a folded operator on its constant, which then cannot move with its
// users. The users take the edges over.
static void bypass_constant(Node *constant, Arena *arena) {
    Nodes users = {};
    EACH_USE (use, constant->outputs) PUSH(arena, users, use->user);
    if (constant->control)
        EACH_USE (use, constant->control) PUSH(arena, users, use->user);
    if (users.count * constant->input_count > MAX_FORWARDED_EDGES) return;
    nodes_sort_by_id(&users);
    while (constant->input_count > constant->operand_count) {
        Input *edge = &constant->inputs[constant->input_count - 1];
        EACH (user, users) node_add_control_edge(edge->value->node, *user);
        input_remove(edge);
    }
    while (constant->control && constant->control->uses) input_remove(constant->control->uses);
}

bool graphengine_canonicalize(PassRun *run) {
    Graph *graph = run->graph;
    if (!scope_get_opset(graph->root, GRAPHENGINE_DOMAIN)) return true;
    edit_log_set_rule(graph, "graphengine", false);
    convert_interface(graph->root, run->arena);
    Nodes nodes = {};
    Scopes scopes = graph_list_scopes(graph, run->arena);
    EACH (scope, scopes) {
        cancellation_check();
        Nodes members = scope_get_sorted_nodes(*scope, run->arena);
        EACH (node, members)
            if (ge_schema_has_domain(*node)) PUSH(run->arena, nodes, *node);
    }
    EACH (node, nodes)
        if (ge_schema_get_family(*node) == GE_FAMILY_CONSTANT && node_has_control_edges(*node))
            bypass_constant(*node, run->arena);
    assign_default_stream(graph, nodes);
    return connect_events(run, nodes);
}

static Value *add_shape_constant(Node *anchor, const GeDescriptor *target) {
    return constant_add(anchor, literal_new(&anchor->scope->graph->weights, DT_INT64, 1,
                                            &(int64_t){target->rank}, target->sizes));
}

// Returns whether `value` has the elements of `target`, of which there must be at least one.
static bool can_reshape(const Value *value, const GeDescriptor *target) {
    int64_t count = ge_descriptor_count_elements(target);
    return count > 0 && count == type_count_elements(value->info.type) && target->dtype &&
           target->dtype == value->info.type->dtype;
}

GeOperandRelation graphengine_compare_operand(const Input *input) {
    if (!input->value->info.type) return GE_OPERAND_EQUAL;
    GeDescriptor source = ge_descriptor_read(&input->value->info),
                 target = ge_descriptor_read_input(input->user, input_get_index(input));
    if (source.dtype == target.dtype && ge_descriptor_has_same_shape(&source, &target))
        return GE_OPERAND_EQUAL;
    // Until TransData nodes are inserted, an edge between two layouts implies one, which moves elements.
    bool is_plain = source.kind == GE_LAYOUT_PLAIN && target.kind == GE_LAYOUT_PLAIN;
    bool keeps_order = string_equal(source.layout, target.layout) ||
                       (is_plain && (source.rank != 4 || target.rank != 4 ||
                                     string_equal(source.layout, "ND") || string_equal(target.layout, "ND")));
    return keeps_order && can_reshape(input->value, &target) ? GE_OPERAND_RESHAPED : GE_OPERAND_INCOMPATIBLE;
}

void graphengine_insert_reshapes(Node *node) {
    for (uint32_t i = 0; i < node->operand_count; i++) {
        Value *operand = node_get_operand(node, i);
        if (operand && !(node->inputs[i].info && node->inputs[i].info->type))
            input_set_info(&node->inputs[i], CLONE(node->scope->graph->arena, &operand->info, 1));
        if (!operand || graphengine_compare_operand(&node->inputs[i]) != GE_OPERAND_RESHAPED) continue;
        GeDescriptor target = ge_descriptor_read_input(node, i);
        Value *operands[] = {operand, add_shape_constant(node, &target)};
        Value *reshaped = node_add(node, OP_Reshape, nullptr, operands, 2, 1)->outputs;
        value_set_info(reshaped, *node->inputs[i].info);
        input_set_value(&node->inputs[i], reshaped);
    }
}

void graphengine_replace_operator(Node *node, OpCode opcode, const Attrs *attrs) {
    Graph *graph = node->scope->graph;
    int64_t stream = graphengine_get_stream(node);
    if (stream >= 0) node_set_annotation(node, attr_from_int(graph->arena, ANNOTATION_STREAM, stream));
    node_set_op(node, graph_get_known_op(graph, opcode));
    node_set_attrs(node, attrs);
    for (uint32_t i = 0; i < node->operand_count; i++) input_set_info(&node->inputs[i], nullptr);
}

void graphengine_convert_reshape(Node *node) {
    if (ge_schema_get_family(node) != GE_FAMILY_RESHAPE) return;
    GeDescriptor target = ge_descriptor_read_output(node);
    if (!can_reshape(node_get_operand(node, 0), &target)) return;
    node_set_operands(node, (Value *[]){node_get_operand(node, 0), add_shape_constant(node, &target)}, 2);
    graphengine_replace_operator(node, OP_Reshape, nullptr);
}
