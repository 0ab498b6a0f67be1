// merge-ranks: rewrites a sharded graph as one standard graph that holds every device's copy.
//
// Inputs and constants are shared. A branch or loop that contains a collective becomes one node whose bodies
// hold the nodes of all ranks. It uses the condition of rank 0, which is replicated. The cost is linear in
// the size of the result. The stages of a pipeline are inlined.
#include "analysis/analysis.h"
#include "ir/order.h"
#include "ir/verify.h"
#include "manager/pass.h"
#include "ops/op_table.h"
#include "transforms/partition/stages.h"
#include "transforms/shard/collective_decompose.h"
#include "transforms/shard/deployment.h"
#include "transforms/shard/rank_copy.h"

#include <inttypes.h>

static bool mark_collective_owners(RankMerger *merger, Error *error) {
    EACH (entry, merger->graph->nodes) {
        cancellation_check();
        Node *node = *entry;
        if (!node || !sharding_is_group_collective(node)) continue;
        TRY(collective_check_attrs(node, (int64_t)merger->device_count, error));
        for (Node *owner = node->scope->owner; owner && shard_supports_bodies(owner);
             owner = node->scope->owner) {
            merger->has_collective[owner->id] = true;
            node = owner;
        }
        if (node->scope == merger->graph->root) continue;
        error_set(
            error, ERROR_UNPROCESSABLE,
            "a collective inside a function, or inside a body of an unknown operator, cannot be merged");
        return fail_at_node(*entry, error);
    }
    return true;
}

// Connects the graph outputs to the results of rank 0, under their original names.
static void connect_first_rank_outputs(RankMerger *merger, Node *output) {
    typedef struct {
        Value *copy;
        Name *name;
    } Renaming;
    VEC(Renaming) renamings = {};
    for (uint32_t i = 0; i < output->operand_count; i++) {
        Value *result = node_get_operand(output, i), *copy = rank_merger_get_copies(merger, result)[0];
        PUSH(merger->arena, renamings, (Renaming){.copy = copy, .name = result->name});
        input_set_value(&output->inputs[i], copy);
    }
    for (uint32_t i = output->operand_count; i < output->input_count; i++) {
        Value *predecessor = rank_merger_get_copies(merger, output->inputs[i].value)[0];
        if (predecessor) input_set_value(&output->inputs[i], predecessor);
    }
    EACH (renaming, renamings) value_set_name(renaming->copy, renaming->name);
}

static void merge_root(RankMerger *merger, Node *device_id) {
    Scope *root = merger->graph->root;
    RankRange all_ranks = {.first = 0, .count = merger->device_count};
    Nodes sorted = scope_get_sorted_nodes(root, merger->arena);
    for (size_t rank = 0; rank < merger->device_count; rank++)
        rank_merger_get_copies(merger, device_id->outputs)[rank] =
            builder_emit_scalar(&merger->builder, DT_INT64, (int64_t)rank);
    EACH (node, sorted) {
        if (node_get_opcode(*node) == OP_Data && *node != device_id)
            rank_merger_share_node(merger, *node, *node, all_ranks);
        if (node_get_opcode(*node) != OP_Data && *node != root->output)
            rank_merger_copy_node(merger, *node, root, all_ranks);
    }
    connect_first_rank_outputs(merger, root->output);
    while (sorted.count) {
        cancellation_check();
        Node *node = POP(sorted);
        if (node_is_operation(node) || (node_get_opcode(node) == OP_Const && node->input_count))
            node_remove(node);
    }
    shard_remove_deployment(merger->graph);
}

static bool merge_stages(PassRun *run) {
    Rewriter rewriter = rewriter_new(run);
    pass_set_stat(run, "devices", (int64_t)stages_count(run->graph));
    edit_log_set_rule(run->graph, "merge-ranks", false);
    stages_inline_partitions(&rewriter);
    return true;
}

static bool run_merge_ranks(PassRun *run) {
    Graph *graph = run->graph;
    Node *device_id = sharding_find_device_id_input(graph);
    if (!device_id && stages_count(graph)) return merge_stages(run);
    int64_t device_count = device_id ? attrs_get_int(device_id->annotations, ANNOTATION_DEVICES, 0) : 0;
    if (device_count < 2 || device_count > MAX_DEVICES)
        return fail(run->error, ERROR_UNPROCESSABLE,
                    "the graph is not sharded: it has no input for a device id");
    if (graph->node_count * (size_t)device_count > MAX_NODES)
        return fail(run->error, ERROR_TOO_LARGE,
                    "%" PRId64 " copies of the graph would have more than %d nodes", device_count, MAX_NODES);
    RankMerger merger = {.graph = graph,
                         .arena = run->arena,
                         .builder = builder_new(graph, run->arena),
                         .device_count = (size_t)device_count,
                         .has_collective = NEW_ARRAY(run->arena, bool, graph->nodes.count),
                         .copies = NEW_ARRAY(run->arena, Value **, graph->nodes.count)};
    TRY(mark_collective_owners(&merger, run->error));
    analysis_infer_scope(pass_begin_analysis(run, run->arena), graph->root);
    edit_log_set_rule(graph, "merge-ranks", false);
    merge_root(&merger, device_id);
    pass_set_stat(run, "devices", device_count);
    return true;
}

const Pass merge_ranks_pass = {
    .name = "merge-ranks",
    .summary = "Rewrites a sharded graph as one standard graph that holds every device's copy.",
    .params = nullptr,
    .run = run_merge_ranks,
    .analyses = ANALYSIS_SHAPES};
