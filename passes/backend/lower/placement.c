#include "backend/lower/placement.h"

#include "ir/constant.h"
#include "ir/order.h"
#include "ir/schema/graphengine.h"
#include "ir/verify.h"
#include "ops/sharding/sharded_graph.h"

#include <math.h>

// The device model that duration estimates assume.
constexpr int LAUNCH_NS = 2000;
constexpr int FLOPS_PER_NS = 10000;
constexpr int BYTES_PER_NS = 500;
constexpr double MAX_DURATION_NS = 1e12;

ControlFlowKind placement_get_control_flow(const Node *node) {
    ControlFlowKind kind = control_flow_get_kind(node);
    // Opset 8's Scan runs a whole batch of loops.
    return kind == CONTROL_FLOW_SCAN && scope_get_opset(node->scope, "") <= 8 ? CONTROL_FLOW_NONE : kind;
}

Scopes placement_list_scopes(Graph *graph, Arena *arena) {
    Scopes scopes = {};
    PUSH(arena, scopes, graph->root);
    for (size_t i = 0; i < scopes.count; i++) {
        Nodes members = scope_get_nodes(scopes.items[i]);
        EACH (node, members)
            for (Scope *body = placement_get_control_flow(*node) ? (*node)->bodies : nullptr; body;
                 body = body->next_body)
                PUSH(arena, scopes, body);
    }
    return scopes;
}

const Attr *placement_find_hint(const Node *node, const char *name) {
    const Attr *annotation = attrs_find(node->annotations, name);
    return annotation ? annotation : attrs_find(node->attrs, name);
}

const char *placement_get_string_hint(const Node *node, const char *name) {
    return attrs_get_string(node->annotations, name, attrs_get_string(node->attrs, name, nullptr));
}

const Attrs *placement_strip_hints(const Node *node) {
    static const char *const hint_names[] = {"lowering", "engine", "host_inputs", ANNOTATION_STREAM,
                                             "stream_id"};
    const Attrs *attrs = node->attrs;
    for (size_t i = 0; i < COUNT_OF(hint_names); i++)
        if (attrs_find(attrs, hint_names[i]))
            attrs = attrs_remove(node->scope->graph->arena, attrs, hint_names[i]);
    return attrs;
}

// A fused node without a stream of its own runs on that of its first member that has one.
static const Attr *find_stream_hint(const Node *node) {
    const Attr *hint = placement_find_hint(node, ANNOTATION_STREAM);
    if (!hint) hint = placement_find_hint(node, "stream_id");
    if (hint || !node_is_fused(node) || !node->bodies || !scope_get_opset(node->scope, GRAPHENGINE_DOMAIN))
        return hint;
    Nodes members = scope_get_nodes(node->bodies);
    for (size_t i = 0; i < members.count && !hint; i++) hint = find_stream_hint(members.items[i]);
    return hint;
}

bool placement_read_stream(const Node *node, int *stream, Error *error) {
    const Attr *hint = find_stream_hint(node);
    *stream = -1;
    if (!hint) return true;
    // GraphEngine writes -1 for a node without a stream.
    if (hint->kind != ATTR_INT || hint->is_list || !hint->count || hint->ints[0] < -1 ||
        hint->ints[0] >= MAX_STREAMS) {
        error_set(error, ERROR_UNPROCESSABLE, "\"%s\" must be an integer from 0 to %d", hint->name,
                  MAX_STREAMS - 1);
        return fail_at_node(node, error);
    }
    *stream = (int)hint->ints[0];
    return true;
}

// Returns whether the hints of `node` request the converter or engine `name`.
static bool has_lowering_hint(const Node *node, const char *name) {
    const char *lowering = placement_get_string_hint(node, "lowering");
    return string_equal(lowering ? lowering : placement_get_string_hint(node, "engine"), name);
}

bool placement_is_collective(const Node *node) {
    return op_has_trait(node, TRAIT_COLLECTIVE) || sharding_is_group_collective(node) ||
           has_lowering_hint(node, "collective");
}

bool placement_reads_only_shape(const Node *node) {
    return node_get_opcode(node) == OP_Shape || node_get_opcode(node) == OP_Size;
}

bool placement_is_view(const Node *node) {
    if (ge_schema_get_family(node) != GE_FAMILY_RESHAPE) return op_has_trait(node, TRAIT_VIEW);
    return type_count_bytes(node->outputs->info.type) ==
           type_count_bytes(node_get_operand(node, 0)->info.type);
}

bool placement_only_orders(const Node *node) {
    GeFamily family = ge_schema_get_family(node);
    for (uint32_t i = 0; i < node->output_count && family; i++) MATCH(!node->outputs[i].uses);
    return node_get_opcode(node) == OP_NoOp || family == GE_FAMILY_SEND || family == GE_FAMILY_RECEIVE ||
           family == GE_FAMILY_INPUT || family == GE_FAMILY_OUTPUT;
}

Effect placement_classify_effect(PlacementAnalysis *placement, const Node *node) {
    return ge_schema_is_pure(node) ? EFFECT_NONE : effect_classify_node(&placement->effects, node);
}

static bool is_size_arithmetic(const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++) {
        const AbstractValue *output = abstract_value_get(&node->outputs[i]);
        int64_t element_count = abstract_value_count_elements(output);
        MATCH((dtype_is_integer(output->dtype) || output->dtype == DT_BOOL) && element_count >= 0 &&
              element_count <= MAX_TRACKED_ELEMENTS);
    }
    return op_get_info(node)->evaluate;
}

static MemorySpace infer_input_memory_space(const PlacementAnalysis *placement, const Node *data) {
    const Node *owner = data->scope->owner;
    if (data->outer) return placement->memory_spaces[data->outer->value->node->id];
    // A Loop's counter and condition.
    if (owner)
        return (MemorySpace){.on_host = placement_get_control_flow(owner) == CONTROL_FLOW_LOOP &&
                                        attrs_get_int(data->attrs, "index", 0) < 2};
    return (MemorySpace){
        .on_host = string_equal(attrs_get_string(data->outputs->info.attrs, "placement", nullptr), "host")};
}

static MemorySpace infer_memory_space(PlacementAnalysis *placement, const Node *node) {
    cancellation_check();
    if (node_get_opcode(node) == OP_Data) return infer_input_memory_space(placement, node);
    if (constant_is_any_dialect(node)) return (MemorySpace){.on_host = true, .is_constant = true};
    if (!node_is_operation(node) || placement_get_control_flow(node) || placement_is_collective(node))
        return (MemorySpace){};
    MemorySpace inputs = {.on_host = true,
                          .is_constant = placement_classify_effect(placement, node) == EFFECT_NONE};
    for (uint32_t i = 0; i < node->input_count; i++) {
        if (!node->inputs[i].value) continue;
        MemorySpace input = placement->memory_spaces[node->inputs[i].value->node->id];
        inputs = (MemorySpace){.on_host = inputs.on_host && input.on_host,
                               .is_constant = inputs.is_constant && input.is_constant};
    }
    if (placement_reads_only_shape(node))
        return (MemorySpace){
            .on_host = true,
            .is_constant = abstract_value_count_elements(abstract_value_get(node_get_operand(node, 0))) >= 0};
    if (placement_is_view(node))
        inputs.on_host = placement->memory_spaces[node_get_operand(node, 0)->node->id].on_host;
    else
        inputs.on_host = has_lowering_hint(node, "host") ||
                         (inputs.on_host && (is_size_arithmetic(node) ||
                                             ge_schema_get_family(node) == GE_FAMILY_HOST_CONSTANT));
    return inputs;
}

PlacementAnalysis placement_analyse_graph(const PassRun *run, Arena *arena) {
    Graph *graph = run->graph;
    PlacementAnalysis placement = {.analysis = pass_begin_analysis(run, arena),
                                   .effects = {.scopes = hash_map_new(arena)},
                                   .memory_spaces = NEW_ARRAY(arena, MemorySpace, graph->nodes.count)};
    placement.estimates = estimates_analyse_graph(placement.analysis);
    Scopes scopes = placement_list_scopes(graph, arena);
    EACH (scope, scopes) {
        Nodes sorted = scope_get_sorted_nodes(*scope, arena);
        EACH (node, sorted) placement.memory_spaces[(*node)->id] = infer_memory_space(&placement, *node);
    }
    return placement;
}

static bool is_launch_free(const PlacementAnalysis *placement, const Node *node) {
    return placement->memory_spaces[node->id].on_host || placement_is_view(node) ||
           placement_only_orders(node);
}

int64_t placement_estimate_duration_ns(const PlacementAnalysis *placement, const Node *node) {
    if (is_launch_free(placement, node)) return 0;
    double bytes = 0;
    for (uint32_t i = 0; i < node->input_count; i++)
        bytes += fmax(estimates_get_bytes(placement->estimates, node->inputs[i].value), 0);
    for (uint32_t i = 0; i < node->output_count; i++)
        bytes += fmax(estimates_get_bytes(placement->estimates, &node->outputs[i]), 0);
    double duration_ns =
        MAX(estimates_get_node_cost(placement->estimates, node).flops / FLOPS_PER_NS, bytes / BYTES_PER_NS);
    return LAUNCH_NS + (int64_t)MIN(duration_ns, MAX_DURATION_NS);
}

bool placement_has_unknown_cost(const PlacementAnalysis *placement, const Node *node) {
    Cost cost = estimates_get_node_cost(placement->estimates, node);
    return !is_launch_free(placement, node) && (cost.unknown_flops_nodes || cost.unknown_size_tensors);
}
