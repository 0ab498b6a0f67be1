#include "transforms/partition/by_devices.h"

#include "ir/verify.h"
#include "ops/sharding/sharded_graph.h"
#include "rewrite/inline.h"
#include "rewrite/outline.h"
#include "transforms/partition/limits.h"
#include "transforms/partition/stage_balance.h"
#include "transforms/partition/stages.h"

// Keeps sums of costs finite, and within the range of a statistic.
constexpr double MAX_NODE_COST = 0x1p62;

bool partition_check_device_params(const json_t *params, Arena *, Error *error) {
    if (!json_get_field(params, "devices"))
        return !json_get_field(params, "balance") ||
               fail(error, ERROR_INVALID, "parameter \"balance\" requires parameter \"devices\"");
    for (const char *const *name =
             STRINGS("unsupported", "supported", "unsupported_nodes", "limits", "scope");
         *name; name++)
        if (json_get_field(params, *name))
            return fail(error, ERROR_INVALID, "parameter \"devices\" cannot be combined with \"%s\"", *name);
    return json_integer_value(json_get_field(params, "min_nodes")) <= 1 ||
           fail(error, ERROR_INVALID, "parameter \"devices\" cannot be combined with \"min_nodes\"");
}

// Stages can start inside a call only once it is inlined.
static bool flatten_graph(PassRun *run) {
    if (sharding_find_device_id_input(run->graph))
        return fail(run->error, ERROR_UNPROCESSABLE,
                    "parameter \"devices\" requires a graph that is not sharded");
    Rewriter rewriter = rewriter_new(run);
    stages_inline_partitions(&rewriter);
    TRY(inline_functions(&rewriter, nullptr, nullptr, &(int64_t){}));
    EACH (node, run->graph->root->members) {
        if (!(*node)->scope || !limits_counts_node(*node) ||
            !attrs_find((*node)->annotations, ANNOTATION_PINNED))
            continue;
        error_set(
            run->error, ERROR_UNPROCESSABLE,
            "the node cannot move into a stage: it has the mark \"pinned\", since the file refers to it by "
            "name");
        return fail_at_node(*node, run->error);
    }
    return true;
}

typedef struct {
    PassRun *run;
    Analysis *analysis;
    StageBlocks blocks;
    size_t stage_count;
    double *weight_bytes, *flops; // by node id
    double *durations;            // likewise, in microseconds; nullptr unless parameter "balance" is "time"
    const size_t *starts;         // from stage_balance_choose_starts()
} Stager;

static void compute_costs(Stager *stager, const Estimates *estimates) {
    stager->weight_bytes = NEW_ARRAY(stager->run->arena, double, stager->run->graph->nodes.count);
    stager->flops = NEW_ARRAY(stager->run->arena, double, stager->run->graph->nodes.count);
    EACH (entry, stager->blocks.order->sorted) {
        const Node *node = *entry;
        double bytes =
            node_get_opcode(node) == OP_Data
                ? (double)attrs_count_payload_bytes(node->attrs)
                : limits_compute_node_cost(stager->analysis, &(Limit){.kind = LIMIT_WEIGHT_BYTES}, node);
        double flops = estimates_get_node_cost(estimates, node).flops;
        stager->weight_bytes[node->id] = MIN(bytes, MAX_NODE_COST);
        stager->flops[node->id] = MIN(flops, MAX_NODE_COST);
    }
}

static bool read_durations(Stager *stager) {
    PassRun *run = stager->run;
    if (!string_equal(json_get_string(json_get_field(run->params, "balance")), "time")) return true;
    stager->durations = NEW_ARRAY(run->arena, double, run->graph->nodes.count);
    EACH (node, stager->blocks.order->sorted) {
        double duration_us =
            limits_compute_node_cost(stager->analysis, &(Limit){.kind = LIMIT_DURATION, .run = run}, *node);
        stager->durations[(*node)->id] = duration_us;
        if (duration_us <= MAX_NODE_COST) continue;
        error_set(run->error, ERROR_UNPROCESSABLE,
                  "the profile has no time for the node; if it is from a function, run the pass inline "
                  "before this one");
        return fail_at_node(*node, run->error);
    }
    return true;
}

// If the chosen cost is zero everywhere, the stages get equal numbers of nodes.
static const double *select_costs(Stager *stager) {
    const char *balance = json_get_string(json_get_field(stager->run->params, "balance"));
    const double *costs = stager->durations                ? stager->durations
                          : string_equal(balance, "flops") ? stager->flops
                                                           : stager->weight_bytes;
    if (stage_balance_measure_range(&stager->blocks, costs, 0, stager->blocks.blocks.count) > 0) return costs;
    double *node_counts = NEW_ARRAY(stager->run->arena, double, stager->run->graph->nodes.count);
    EACH (node, stager->blocks.order->sorted) node_counts[(*node)->id] = limits_counts_node(*node);
    return node_counts;
}

static void report_stage_costs(Stager *stager, const char *name, const double *costs) {
    json_t *list = json_own(stager->run->arena, json_array());
    for (size_t stage = 0; stage < stager->stage_count; stage++) {
        double cost = stage_balance_measure_range(&stager->blocks, costs, stager->starts[stage],
                                                  stager->starts[stage + 1]);
        json_append_item(list, json_integer((json_int_t)MIN(cost, MAX_NODE_COST)));
    }
    json_set_field(stager->run->stats, name, json_incref(list));
}

static size_t get_node_stage(const Stager *stager, const size_t *block_stages, const Node *node) {
    return block_stages[stager->blocks.block_indices[stager->blocks.order->positions[node->id]]];
}

// A shape query that an earlier stage needs stays outside the calls, where it forms no cycle.
static bool is_needed_earlier(const Stager *stager, const size_t *block_stages, const Node *node) {
    MATCH(stages_is_shape_query(node) && node->output_count);
    for (const Value *value = node->outputs; value; value = value == node->control ? nullptr : node->control)
        EACH_USE (use, value)
            if (get_node_stage(stager, block_stages, use->user) < get_node_stage(stager, block_stages, node))
                return true;
    return false;
}

static bool outline_stages(Stager *stager) {
    Arena *arena = stager->run->arena, *scratch = arena_new_child(arena);
    Graph *graph = stager->run->graph;
    size_t *block_stages = NEW_ARRAY(arena, size_t, stager->blocks.blocks.count);
    for (size_t stage = 0; stage < stager->stage_count; stage++)
        for (size_t block = stager->starts[stage]; block < stager->starts[stage + 1]; block++)
            block_stages[block] = stage;
    Nodes *groups = NEW_ARRAY(arena, Nodes, stager->stage_count);
    EACH (node, stager->blocks.order->sorted)
        if (limits_counts_node(*node) && !is_needed_earlier(stager, block_stages, *node))
            PUSH(arena, groups[get_node_stage(stager, block_stages, *node)], *node);
    for (size_t stage = 0; stage < stager->stage_count; stage++) {
        cancellation_check();
        if (!groups[stage].count)
            return fail(stager->run->error, ERROR_UNPROCESSABLE,
                        "parameter \"devices\" is %zu, but stage %zu would have no operator",
                        stager->stage_count, stage);
        Node *call = outline_nodes(groups[stage], OP_PartitionedCall, stager->analysis, scratch);
        node_set_annotation(call, attr_from_int(graph->arena, ANNOTATION_STAGE, (int64_t)stage));
        node_set_annotation(
            call, attr_from_int(graph->arena, ANNOTATION_STAGE_COUNT, (int64_t)stager->stage_count));
        arena_clear(scratch);
    }
    return true;
}

bool partition_split_by_devices(PassRun *run, const Estimates **result) {
    TRY(flatten_graph(run));
    Analysis *analysis = pass_begin_analysis(run, run->arena);
    const Estimates *estimates = *result = estimates_analyse_graph(analysis);
    StageOrder order = stage_order_compute(run->graph, run->arena);
    Stager stager = {.run = run,
                     .analysis = analysis,
                     .blocks = stage_balance_create_blocks(&order, estimates, run->arena),
                     .stage_count = (size_t)pass_get_integer(run, "devices")};
    if (stager.blocks.blocks.count < stager.stage_count)
        return fail(
            run->error, ERROR_UNPROCESSABLE,
            "parameter \"devices\" is %zu, but the graph divides into at most %zu stage(s): a stage needs "
            "an operator that depends on an input, cannot start inside a branch or loop, and can pass on "
            "only numeric tensors of a known dtype",
            stager.stage_count, stager.blocks.blocks.count);
    compute_costs(&stager, estimates);
    TRY(read_durations(&stager));
    stager.starts = stage_balance_choose_starts(&stager.blocks, select_costs(&stager), stager.stage_count);
    report_stage_costs(&stager, "stage_weight_bytes", stager.weight_bytes);
    report_stage_costs(&stager, "stage_flops", stager.flops);
    if (stager.durations) report_stage_costs(&stager, "stage_duration_us", stager.durations);
    int64_t unknown_count = estimates_get_total_cost(estimates).unknown_flops_nodes;
    if (unknown_count) pass_set_stat(run, "flops_unknown_nodes", unknown_count);
    return outline_stages(&stager);
}
