#include "transforms/shard/rank_copy.h"

#include "ir/delta.h"
#include "ir/order.h"
#include "ops/op_table.h"
#include "transforms/shard/collective_decompose.h"
#include "transforms/shard/deployment.h"

// The numbers of leading ports that all ranks share. Each later port is repeated for every rank.
typedef struct {
    size_t operand_count; // of the node
    size_t input_count;   // of each body
    size_t result_count;  // of each body
} SharedPorts;

static SharedPorts count_shared_ports(const Node *node) {
    if (node_get_opcode(node) == OP_Loop)
        return (SharedPorts){.operand_count = 2, .input_count = 2, .result_count = 1};
    return (SharedPorts){.operand_count = control_flow_is_branch(control_flow_get_inferable_kind(node))};
}

static size_t map_port(size_t port, size_t shared_count, RankRange ranks, size_t rank) {
    return port < shared_count ? port
                               : shared_count + (port - shared_count) * ranks.count + rank - ranks.first;
}

Value **rank_merger_get_copies(RankMerger *merger, Value *value) {
    if (value->port != CONTROL_PORT) value = value_get_origin(value);
    Value ***ports = &merger->copies[value->node->id];
    if (!*ports)
        *ports = NEW_ARRAY(merger->arena, Value *, (value->node->output_count + 1) * merger->device_count);
    return *ports + (size_t)(value->port - CONTROL_PORT) * merger->device_count;
}

static Name *make_rank_name(RankMerger *merger, const char *name, size_t rank, const Node *copy,
                            bool is_node_name) {
    Buffer *buffer = merger->builder.key;
    buffer->size = 0;
    buffer_printf(buffer, "rank%zu/%s", rank, name);
    Name *requested = graph_intern_name(merger->graph, buffer_get_bytes(buffer));
    return (is_node_name ? requested->node_count : requested->tensor_count)
               ? graph_make_unique_name(merger->graph, requested->string, copy->id)
               : requested;
}

static void copy_tensor(RankMerger *merger, Value *tensor, Value *copy, size_t rank) {
    Arena *arena = merger->graph->arena;
    ValueInfo info = tensor->info;
    info.attrs = attrs_remove(arena, attrs_remove(arena, info.attrs, ATTR_SPLIT_AXIS), ATTR_PARTIAL);
    value_set_info(copy, info);
    bool shares_name = tensor->name == tensor->node->name && copy->node->output_count == 1 &&
                       !copy->node->name->tensor_count;
    if (tensor->name->size)
        value_set_name(copy, shares_name
                                 ? copy->node->name
                                 : make_rank_name(merger, tensor->name->string, rank, copy->node, false));
    rank_merger_get_copies(merger, tensor)[rank] = copy;
}

static Node *create_node_copy(RankMerger *merger, Node *node, Scope *target_scope, const Op *op,
                              size_t output_count, RankRange ranks) {
    cancellation_check();
    Node *copy = node_create(target_scope, 0, op, output_count, node->order);
    node_set_name(copy, make_rank_name(merger, node_get_label(node), ranks.first, copy, true));
    bool is_partition_member = attrs_find(node->annotations, ANNOTATION_SCOPE_ID);
    node_set_annotations(copy, is_partition_member
                                   ? builder_add_int_attr(&merger->builder, node->annotations,
                                                          ANNOTATION_SCOPE_ID, target_scope->id)
                                   : node->annotations);
    node_set_passthrough_fields(copy, node->passthrough_fields);
    edit_log_add_origin(copy, node);
    for (size_t rank = ranks.first; rank < ranks.first + ranks.count && node->control; rank++)
        rank_merger_get_copies(merger, node->control)[rank] = node_ensure_control_output(copy);
    return copy;
}

static void copy_control_edges(RankMerger *merger, const Node *node, Node *copy, RankRange ranks) {
    for (uint32_t i = node->operand_count; i < node->input_count; i++) {
        for (size_t rank = ranks.first;
             rank < ranks.first + ranks.count && input_is_control(&node->inputs[i]); rank++) {
            Value *predecessor = rank_merger_get_copies(merger, node->inputs[i].value)[rank];
            if (predecessor) node_add_control_edge(predecessor->node, copy);
        }
    }
}

// Wraps `value` in an Identity if necessary, since a result that ranks share would be several outputs at
// once.
static Value *ensure_distinct_result(RankMerger *merger, Node *output, Value *value) {
    if (value->node->scope == output->scope && node_is_operation(value->node) && !value_is_output(value))
        return value;
    value = builder_ensure_capture(&merger->builder, output->scope, value);
    return node_add(output, OP_Identity, nullptr, &value, 1, 1)->outputs;
}

static void copy_operands(RankMerger *merger, const Node *node, Node *copy, size_t shared_count,
                          RankRange ranks) {
    node_set_operands(copy, nullptr, map_port(node->operand_count, shared_count, ranks, ranks.first));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        for (size_t rank = ranks.first; rank < ranks.first + (i < shared_count ? 1 : ranks.count); rank++) {
            Input *input = &copy->inputs[map_port(i, shared_count, ranks, rank)];
            Value *value = node_get_operand(node, i)
                               ? rank_merger_get_copies(merger, node_get_operand(node, i))[rank]
                               : nullptr;
            if (value && node == node->scope->output && ranks.count > 1)
                value = ensure_distinct_result(merger, copy, value);
            builder_set_input(&merger->builder, input, value);
            input_set_info(input, node->inputs[i].info);
        }
    }
    copy_control_edges(merger, node, copy, ranks);
}

// A Scan's attributes count and describe its ports, so they are scaled by `repeat_count`.
static const Attrs *repeat_scan_attrs(const RankMerger *merger, const Node *node, size_t repeat_count) {
    const Attrs *attrs = node->attrs;
    Arena *arena = merger->graph->arena;
    for (size_t i = 0; i < attrs_count(node->attrs) && node_get_opcode(node) == OP_Scan; i++) {
        Attr attr = node->attrs->items[i];
        if (attr.kind != ATTR_INT) continue;
        int64_t *values = NEW_ARRAY(arena, int64_t, attr.count *repeat_count);
        for (size_t j = 0; j < attr.count * repeat_count; j++) values[j] = attr.ints[j / repeat_count];
        if (attr.is_list)
            attr.count *= repeat_count;
        else if (attr.count)
            values[0] = (int64_t)((uint64_t)values[0] * repeat_count);
        attr.ints = values;
        attrs = attrs_set(arena, attrs, attr);
    }
    return attrs;
}

static void copy_body(RankMerger *merger, Scope *body, Node *owner, RankRange ranks);

static Node *copy_node(RankMerger *merger, Node *node, Scope *target_scope, RankRange ranks) {
    Node *copy =
        create_node_copy(merger, node, target_scope, node->op, node->output_count * ranks.count, ranks);
    node_set_attrs(copy, repeat_scan_attrs(merger, node, ranks.count));
    copy_operands(merger, node, copy, count_shared_ports(node).operand_count, ranks);
    for (Scope *body = node->bodies; body; body = body->next_body) copy_body(merger, body, copy, ranks);
    for (uint32_t port = 0; port < node->output_count; port++)
        for (size_t rank = ranks.first; rank < ranks.first + ranks.count; rank++)
            copy_tensor(merger, &node->outputs[port], &copy->outputs[map_port(port, 0, ranks, rank)], rank);
    return copy;
}

// Each rank's result is an Identity, which carries the name and the control edges.
static void copy_collective(RankMerger *merger, Node *node, Scope *target_scope) {
    size_t device_count = merger->device_count;
    Value **operands = NEW_ARRAY(merger->arena, Value *, (node->operand_count + 1) * device_count);
    Value **results = operands + node->operand_count * device_count;
    for (uint32_t i = 0; i < node->operand_count; i++)
        memcpy(operands + i * device_count, rank_merger_get_copies(merger, node_get_operand(node, i)),
               device_count * sizeof(Value *));
    for (uint32_t port = 0; port < node->output_count; port++) {
        for (size_t rank = 0; rank < device_count; rank++) {
            Node *copy =
                create_node_copy(merger, node, target_scope, graph_get_known_op(merger->graph, OP_Identity),
                                 1, (RankRange){rank, 1});
            merger->builder.anchor = copy;
            if (!rank)
                collective_decompose_node(&merger->builder, node, device_count, operands, port, results);
            node_set_operand(copy, 0, builder_ensure_capture(&merger->builder, target_scope, results[rank]));
            copy_control_edges(merger, node, copy, (RankRange){rank, 1});
            copy_tensor(merger, &node->outputs[port], copy->outputs, rank);
        }
    }
}

void rank_merger_share_node(RankMerger *merger, Node *node, Node *copy, RankRange ranks) {
    for (size_t rank = ranks.first; rank < ranks.first + ranks.count; rank++) {
        rank_merger_get_copies(merger, node->outputs)[rank] = copy->outputs;
        if (node->control)
            rank_merger_get_copies(merger, node->control)[rank] = node_ensure_control_output(copy);
    }
}

void rank_merger_copy_node(RankMerger *merger, Node *node, Scope *target_scope, RankRange ranks) {
    if (sharding_is_group_collective(node))
        copy_collective(merger, node, target_scope);
    else if (merger->has_collective[node->id])
        copy_node(merger, node, target_scope, ranks);
    else if (node_get_opcode(node) == OP_Const && !node->input_count)
        rank_merger_share_node(merger, node,
                               target_scope == node->scope
                                   ? node
                                   : copy_node(merger, node, target_scope, (RankRange){ranks.first, 1}),
                               ranks);
    else
        for (size_t rank = ranks.first; rank < ranks.first + ranks.count; rank++)
            copy_node(merger, node, target_scope, (RankRange){rank, 1});
}

static void copy_body_input(RankMerger *merger, Node *input, Scope *target_scope, size_t shared_count,
                            RankRange ranks) {
    size_t index = (size_t)attrs_get_int(input->attrs, "index", 0);
    for (size_t rank = ranks.first; rank < ranks.first + (index < shared_count ? 1 : ranks.count); rank++) {
        Node *copy = copy_node(merger, input, target_scope, (RankRange){rank, 1});
        node_set_attr(copy, attr_from_int(merger->graph->arena, "index",
                                          (int64_t)map_port(index, shared_count, ranks, rank)));
        if (index < shared_count) rank_merger_share_node(merger, input, copy, ranks);
    }
}

static void copy_body(RankMerger *merger, Scope *body, Node *owner, RankRange ranks) {
    Scope *target_scope = scope_create(merger->graph, 0, owner, body->info);
    SharedPorts shared_ports = count_shared_ports(owner);
    if (control_flow_get_inferable_kind(owner) == CONTROL_FLOW_WHILE &&
        string_equal(body->info->attribute_name, "cond"))
        shared_ports.result_count = 1;
    Nodes sorted = scope_get_sorted_nodes(body, merger->arena);
    EACH (node, sorted) {
        if (node_get_opcode(*node) != OP_Data && *node != body->output)
            rank_merger_copy_node(merger, *node, target_scope, ranks);
        else if (*node != body->output && !(*node)->outer)
            copy_body_input(merger, *node, target_scope, shared_ports.input_count, ranks);
    }
    Node *output = node_create(target_scope, 0, body->output->op, 0, body->output->order);
    edit_log_add_origin(output, body->output);
    copy_operands(merger, body->output, output, shared_ports.result_count, ranks);
}
