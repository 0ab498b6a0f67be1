// Operators get the domain "ge", except Data and NetOutput nodes that are valid as Passbook's. A subgraph
// becomes a body of the first operator that names it, or an uncalled function if none does.
#include "formats/graphengine/ge_graph.h"

#include "formats/graphengine/ge_builder.h"
#include "ir/edit.h"
#include "ir/matching/assign_ids.h"
#include "ir/order.h"
#include "ir/verify.h"

constexpr char DOMAIN[] = "ge";
constexpr char SUBGRAPH_DOMAIN[] = "ge.subgraph";
constexpr int64_t IR_VERSION = 10;
constexpr int64_t OPSET = 21;

static const char *intern_string_field(const GeGraphBuilder *builder, const GeValue *message,
                                       const char *field) {
    return ge_intern_name(builder->attrs->owner_graph, ge_get_bytes(message, field));
}

static bool has_type(const GeOperator *item, const char *type) {
    return bytes_equal(ge_get_bytes(item->op, "type"), bytes_from_string(type));
}

static bool register_operator(GeGraphBuilder *builder, const GeValue *op, GeOperator *item) {
    *item = (GeOperator){.op = op};
    if (!ge_get_bytes(op, "name").size || !ge_get_bytes(op, "type").size) {
        error_set(builder->error, ERROR_INVALID, "the operator has no \"%s\"",
                  ge_get_bytes(op, "name").size ? "type" : "name");
        return fail_in_file(builder->file, op->offset, builder->error);
    }
    EACH_GE(descriptor, op, "output_desc") item->output_count++;
    HashMapEntry *entry = hash_map_get_or_add(&builder->operators, ge_get_bytes(op, "name"));
    item->is_ambiguous = entry->value;
    entry->value = item;
    return true;
}

// Returns OP_Data or OP_NetOutput if the operator is valid as such, else OP_Unknown.
static OpCode get_builtin_opcode(GeGraphBuilder *builder, const GeOperator *item, const Scope *scope) {
    bool is_data = has_type(item, "Data") && item->output_count <= 1,
         is_output = has_type(item, "NetOutput") && !item->is_used && !scope->output;
    GeEdge edge;
    for (const GeValue *input = ge_get_first_value(item->op, "input"); input && (is_data || is_output);
         input = ge_get_next_value(input)) {
        ASSERT_SUCCEEDS(ge_read_edge(builder, input, &edge));
        is_data &= !edge.producer || edge.port == CONTROL_PORT;
        is_output &= edge.producer != nullptr;
    }
    return is_data ? OP_Data : is_output ? OP_NetOutput : OP_Unknown;
}

// Returns "name:port", as in edges. If another subgraph uses that name, the scope's name is prefixed.
static Name *make_tensor_name(GeGraphBuilder *builder, const Node *node, uint32_t port) {
    builder->buffer->size = 0;
    buffer_printf(builder->buffer, "%s:%u", node->name->string, port);
    Name *name = graph_intern_name(builder->graph, buffer_get_bytes(builder->buffer));
    if (!name->tensor_count) return name;
    return graph_make_unique_name(
        builder->graph, arena_printf(builder->arena, "%s/%s", node->scope->info->name, name->string),
        node->id);
}

static bool create_subgraph_scope(GeGraphBuilder *builder, GeSubgraph *subgraph, Node *owner,
                                  ScopeInfo info) {
    info.name = intern_string_field(builder, subgraph->definition, "name");
    TRY(ge_convert_attrs(builder->attrs, subgraph->definition, "", &info.attrs));
    subgraph->scope =
        scope_create(builder->graph, 0, owner, CLONE(builder->attrs->owner_graph->arena, &info, 1));
    PUSH(builder->arena, builder->build_queue, subgraph);
    return true;
}

// Missing subgraphs are skipped: the dump of one partition names subgraphs that it does not contain.
static bool attach_subgraphs(GeGraphBuilder *builder, const GeOperator *item) {
    int64_t position = 0;
    EACH_GE(name, item->op, "subgraph_name") {
        GeSubgraph *subgraph = hash_map_get(&builder->subgraphs, name->bytes);
        if (subgraph && !subgraph->scope)
            TRY(create_subgraph_scope(builder, subgraph, item->node,
                                      (ScopeInfo){.attribute_name = "subgraphs", .position = ++position}));
    }
    return true;
}

static bool create_node(GeGraphBuilder *builder, GeOperator *item, Scope *scope) {
    cancellation_check();
    Graph *graph = builder->graph;
    OpCode opcode = get_builtin_opcode(builder, item, scope);
    const Op *op = opcode ? graph_get_known_op(graph, opcode)
                          : graph_intern_op(graph, DOMAIN, intern_string_field(builder, item->op, "type"));
    size_t output_count = opcode ? opcode == OP_Data : item->output_count;
    Node *node = item->node = node_create(scope, 0, op, output_count, 0);
    node_set_name(
        node, graph_intern_name(graph, bytes_from_string(intern_string_field(builder, item->op, "name"))));
    TRY(ge_convert_attrs(builder->attrs, item->op, "", &node->attrs));
    if (opcode == OP_Data && attrs_get_int(node->attrs, "index", -1) < 0) {
        Arena *owner_arena = builder->attrs->owner_graph->arena;
        int64_t index = attrs_get_int(node->attrs, "_parent_node_index", -1);
        node->attrs =
            attrs_set(owner_arena, node->attrs,
                      attr_from_int(owner_arena, "index", index < 0 ? (int64_t)builder->input_count : index));
    }
    builder->input_count += opcode == OP_Data;
    const GeValue *descriptor = ge_get_first_value(item->op, "output_desc");
    for (uint32_t port = 0; port < output_count;
         port++, descriptor = descriptor ? ge_get_next_value(descriptor) : nullptr) {
        const ValueInfo *info;
        TRY(ge_convert_value_info(builder->attrs, descriptor, &info));
        if (info) node->outputs[port].info = *info;
        value_set_name(&node->outputs[port], make_tensor_name(builder, node, port));
    }
    return attach_subgraphs(builder, item);
}

static bool build_scope(GeGraphBuilder *builder, const GeValue *definition, Scope *scope) {
    struct {
        GeOperator *items;
        size_t count;
    } operators = {};
    EACH_GE(op, definition, "op") operators.count++;
    GeOperator *next = operators.items = NEW_ARRAY(builder->arena, GeOperator, operators.count);
    builder->operators = hash_map_new(builder->arena);
    builder->input_count = 0;
    EACH_GE(op, definition, "op") TRY(register_operator(builder, op, next++));
    bool has_output = false;
    EACH (item, operators) {
        EACH_GE(input, item->op, "input") TRY(ge_register_use(builder, input));
        has_output |= has_type(item, "NetOutput");
    }
    // Early stages have no NetOutput yet, only a list of outputs.
    const GeValue *outputs = has_output ? nullptr : ge_get_first_value(definition, "output");
    for (const GeValue *output = outputs; output; output = ge_get_next_value(output))
        TRY(ge_register_use(builder, output));
    EACH (item, operators) TRY(create_node(builder, item, scope));
    EACH (item, operators)
        TRY(ge_connect_inputs(builder, item->node, ge_get_first_value(item->op, "input"),
                              ge_get_first_value(item->op, "input_desc")));
    if (!scope->output)
        TRY(ge_connect_inputs(builder,
                              node_create(scope, 0, graph_get_known_op(builder->graph, OP_NetOutput), 0, 0),
                              outputs, nullptr));
    return scope_sort_topologically(scope, builder->arena, &(Nodes){}, builder->error) ||
           fail_in_file(builder->file, definition->offset, builder->error);
}

static bool create_top_level_scope(GeGraphBuilder *builder, GeSubgraph *subgraph, int64_t position) {
    static Opset opsets[] = {{.domain = "", .version = OPSET}, {.domain = DOMAIN, .version = 1}};
    ScopeInfo info = {.opsets = {opsets, COUNT_OF(opsets)}};
    if (builder->graph->root) {
        info.domain = SUBGRAPH_DOMAIN;
        info.position = position;
        TRY(create_subgraph_scope(builder, subgraph, nullptr, info));
        graph_register_function(subgraph->scope);
        return true;
    }
    const Attrs *model_attrs;
    info.ir_version = IR_VERSION;
    TRY(ge_convert_attrs(builder->attrs, builder->file->model, "model", &model_attrs) &&
        create_subgraph_scope(builder, subgraph, nullptr, info));
    ScopeInfo *root_info = (ScopeInfo *)subgraph->scope->info;
    root_info->attrs = attrs_merge(builder->attrs->owner_graph->arena, model_attrs, root_info->attrs);
    return true;
}

bool ge_build_graph(Graph *graph, const GeFile *file, GeAttrConverter *attrs, Arena *scratch) {
    GeGraphBuilder builder = {.graph = graph,
                              .file = file,
                              .attrs = attrs,
                              .arena = scratch,
                              .error = attrs->error,
                              .buffer = buffer_new(scratch),
                              .subgraphs = hash_map_new(scratch),
                              .inferred_output_budget = file->contents.size};
    VEC(GeSubgraph) subgraphs = {};
    attrs->file = file;
    EACH_GE(definition, file->model, "graph")
    PUSH(scratch, subgraphs, (GeSubgraph){.definition = definition});
    if (!subgraphs.count) {
        error_set(builder.error, ERROR_INVALID, "the file ends without a graph");
        return fail_in_file(file, file->contents.size, builder.error);
    }
    EACH (subgraph, subgraphs)
        hash_map_get_or_add(&builder.subgraphs, ge_get_bytes(subgraph->definition, "name"))->value = subgraph;
    size_t built_count = 0;
    int64_t top_level_count = 0;
    EACH (subgraph, subgraphs) {
        TRY(subgraph->scope || create_top_level_scope(&builder, subgraph, top_level_count++));
        for (; built_count < builder.build_queue.count; built_count++)
            TRY(build_scope(&builder, builder.build_queue.items[built_count]->definition,
                            builder.build_queue.items[built_count]->scope));
    }
    TRY(graph_verify(graph, scratch, builder.error));
    matching_number_graph(graph, scratch);
    return true;
}
