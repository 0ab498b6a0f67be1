// An operator lists its input edges as strings: "name:k" is a data edge, "name:-1" a control edge, and "" an
// unconnected port.
#include "formats/graphengine/ge_builder.h"
#include "ir/edit.h"

#include <stdlib.h>

static bool fail_on_edge(const GeGraphBuilder *builder, const GeValue *edge, const char *message) {
    error_set(builder->error, ERROR_INVALID, "edge \"%.200s\" %s",
              ge_intern_name(builder->graph, edge->bytes), message);
    return fail_in_file(builder->file, edge->offset, builder->error);
}

bool ge_read_edge(GeGraphBuilder *builder, const GeValue *reference, GeEdge *edge) {
    Bytes bytes = reference->bytes;
    *edge = (GeEdge){};
    if (!bytes.size) return true;
    const char *colon = memrchr(bytes.data, ':', bytes.size);
    size_t name_size = colon ? (size_t)(colon - bytes.data) : 0;
    int64_t port;
    builder->buffer->size = 0;
    buffer_append(builder->buffer, bytes.data + name_size + 1, bytes.size - name_size - 1);
    if (!colon || !string_parse_integer(buffer_get_string(builder->buffer), &port) || port < CONTROL_PORT ||
        port >= INT32_MAX)
        return fail_on_edge(builder, reference, "does not have the form \"<operator>:<port>\"");
    *edge = (GeEdge){.producer = hash_map_get(&builder->operators, (Bytes){bytes.data, name_size}),
                     .port = (int32_t)port};
    if (!edge->producer) return fail_on_edge(builder, reference, "names no operator of its graph");
    return !edge->producer->is_ambiguous || fail_on_edge(builder, reference, "names several operators");
}

bool ge_register_use(GeGraphBuilder *builder, const GeValue *reference) {
    GeEdge edge;
    TRY(ge_read_edge(builder, reference, &edge));
    if (!edge.producer || edge.port == CONTROL_PORT) return true;
    edge.producer->is_used = true;
    if ((size_t)edge.port < edge.producer->output_count) return true;
    size_t missing_count = (size_t)edge.port + 1 - edge.producer->output_count;
    if (ge_get_first_value(edge.producer->op, "output_desc") ||
        missing_count > builder->inferred_output_budget)
        return fail_on_edge(builder, reference, "names an output that its operator does not have");
    builder->inferred_output_budget -= missing_count;
    edge.producer->output_count += missing_count;
    return true;
}

// Graphs are acyclic, so the back edge of a TensorFlow loop is stored as an annotation. Returns whether
// `edge` is one.
static bool annotate_back_edge(const GeGraphBuilder *builder, Node *node, const GeEdge *edge,
                               const GeValue *reference) {
    const char *producer_op = edge->producer->node->op->name;
    MATCH(string_equal(producer_op, "NextIteration") || string_equal(producer_op, "RefNextIteration"));
    Graph *owner_graph = builder->attrs->owner_graph;
    const char *key = arena_printf(builder->arena, "back_edge.%u", node->operand_count);
    node_set_annotations(node,
                         attrs_set(owner_graph->arena, node->annotations,
                                   attr_from_string(owner_graph->arena,
                                                    graph_intern_string(owner_graph, bytes_from_string(key)),
                                                    ge_intern_name(owner_graph, reference->bytes))));
    return true;
}

static int compare_node_names(const void *a, const void *b) {
    return strcmp((*(Node *const *)a)->name->string, (*(Node *const *)b)->name->string);
}

bool ge_connect_inputs(GeGraphBuilder *builder, Node *node, const GeValue *input, const GeValue *descriptor) {
    Nodes predecessors = {};
    for (GeEdge edge; input; input = ge_get_next_value(input)) {
        TRY(ge_read_edge(builder, input, &edge));
        bool is_control = edge.producer && edge.port == CONTROL_PORT;
        if (is_control) PUSH(builder->arena, predecessors, edge.producer->node);
        if (is_control || node_get_opcode(node) == OP_Data) continue;
        bool is_connected = edge.producer && (node_get_opcode(node) == OP_NetOutput ||
                                              !annotate_back_edge(builder, node, &edge, input));
        node_set_operand(node, node->operand_count,
                         is_connected ? &edge.producer->node->outputs[edge.port] : nullptr);
        if (is_connected)
            TRY(ge_convert_value_info(builder->attrs, descriptor,
                                      &node->inputs[node->operand_count - 1].info));
        descriptor = descriptor ? ge_get_next_value(descriptor) : nullptr;
    }
    // The order of control edges is not significant and varies between stages.
    if (predecessors.count) qsort(predecessors.items, predecessors.count, sizeof(Node *), compare_node_names);
    EACH (predecessor, predecessors) node_add_control_edge(*predecessor, node);
    return true;
}
