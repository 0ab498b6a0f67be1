// Prepares one copy of the graph for all ranks, and builds each rank from a further copy, so that only one
// rank's graph is in memory at a time.
#include "transforms/ranks/ranks.h"

#include "ir/delta.h"
#include "ir/names.h"
#include "ir/order.h"
#include "rewrite/dead_code.h"
#include "transforms/partition/stages.h"
#include "transforms/ranks/rank_builder.h"
#include "transforms/ranks/weight_view.h"
#include "transforms/shard/deployment.h"

#include <inttypes.h>

typedef struct {
    RankSource source;
    Graph *graph;      // without partitions and control edges
    StagePlan *stages; // nullptr for a sharded graph
} PreparedGraph;

// The copy has the same node ids, and shares the attributes and weights of `graph`.
static bool copy_graph(const Graph *graph, const Weights *weights, Arena *arena, Graph **copy, Error *error) {
    *copy = graph_new(arena, weights->store);
    return delta_restore_before(graph, &(Delta){}, *copy, error);
}

// ONNX has no control edges.
static void remove_control_edges(Graph *graph) {
    EACH (node, graph->nodes)
        while (*node && (*node)->control && (*node)->control->uses) input_remove((*node)->control->uses);
}

static bool is_dead_node(const RankBuilder *builder, EffectCache *effects, const Node *node) {
    MATCH(node != node->scope->output && (node_get_opcode(node) != OP_Data || node->outer));
    // The last token keeps every communication alive.
    MATCH(node != builder->token->node || node_get_opcode(node) == OP_Const);
    for (uint32_t i = 0; i < node->output_count; i++) MATCH(!node->outputs[i].uses);
    return !node_is_operation(node) || effect_classify_node(effects, node) != EFFECT_UNKNOWN;
}

static void remove_dead_nodes(const RankBuilder *builder, EffectCache *effects, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, builder->arena);
    while (sorted.count) {
        cancellation_check();
        Node *node = POP(sorted);
        if (is_dead_node(builder, effects, node))
            node_remove(node);
        else if (!node_is_fused(node))
            for (Scope *body = node->bodies; body; body = body->next_body)
                remove_dead_nodes(builder, effects, body);
    }
}

static bool build_rank(RankSource *source, size_t index, Arena *arena, Rank *rank, Error *error) {
    const PreparedGraph *prepared = (const PreparedGraph *)source;
    *rank = (Rank){};
    TRY(copy_graph(prepared->graph, source->weights, arena, &rank->graph, error));
    RankBuilder builder = {
        .source = source, .index = index, .rank = rank, .graph = rank->graph, .arena = arena, .error = error};
    builder.token = constant_add(rank->graph->root->output,
                                 rank_create_literal(&builder, DT_FLOAT32, 0, nullptr, &(float){}));
    if (prepared->stages)
        rank_build_stage(&builder, prepared->stages);
    else
        TRY(rank_build_shard(&builder));
    remove_dead_nodes(&builder, &(EffectCache){.scopes = hash_map_new(arena)}, rank->graph->root);
    dce_remove_uncalled_functions(rank->graph, arena);
    return true;
}

static bool prepare_sharded_graph(PreparedGraph *prepared, const Node *device_id, Error *error) {
    int64_t device_count = attrs_get_int(device_id->annotations, ANNOTATION_DEVICES, 0);
    if (device_count < 2 || device_count > MAX_DEVICES)
        return fail(error, ERROR_UNPROCESSABLE,
                    "the mark \"devices\" of input \"%.200s\" is %" PRId64 ", but must be from 2 to %d",
                    node_get_label(device_id), device_count, MAX_DEVICES);
    prepared->source.kind = "shard";
    prepared->source.rank_count = (size_t)device_count;
    Graph *graph = prepared->graph;
    PassRun run = {.graph = graph, .arena = graph->arena};
    Rewriter rewriter = rewriter_new(&run);
    stages_inline_partitions(&rewriter);
    names_resolve_collisions(graph, graph->arena);
    names_make_node_names_unique(graph, (Nodes){}, graph->arena);
    return rank_check_collectives(graph, device_count, error);
}

bool ranks_open_source(Graph *graph, Arena *arena, RankSource **source, Error *error) {
    const Node *device_id = sharding_find_device_id_input(graph);
    size_t stage_count = stages_count(graph);
    if (!device_id && !stage_count)
        return fail(error, ERROR_UNPROCESSABLE,
                    "format \"ranks\" requires a result of the pass \"shard\", or of \"partition\" with "
                    "parameter \"devices\"");
    PreparedGraph *prepared = NEW(arena, PreparedGraph);
    *source = &prepared->source;
    prepared->source = (RankSource){.rank_count = stage_count,
                                    .kind = "stages",
                                    .weights = weight_view_create_weights(arena, &graph->weights),
                                    .build = build_rank};
    TRY(copy_graph(graph, prepared->source.weights, arena, &prepared->graph, error));
    remove_control_edges(prepared->graph);
    return device_id ? prepare_sharded_graph(prepared, device_id, error)
                     : rank_plan_stages(prepared->graph, stage_count, &prepared->stages, error);
}
