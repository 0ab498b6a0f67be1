// Turns each stage of a staged graph into a rank. A tensor goes directly from its producer's rank to each
// rank that reads it. All transfers have one global order, so blocking sends cannot deadlock.
#include "ir/names.h"
#include "ir/order.h"
#include "transforms/partition/stages.h"
#include "transforms/ranks/rank_builder.h"

#include <stdlib.h>

// The stage of a node that each rank computes for itself, and of an input without consumers.
constexpr size_t NO_STAGE = SIZE_MAX;

typedef struct {
    bool is_shape_query;        // the tensor depends only on an input, and may go to an earlier stage
    size_t source, destination; // stages
    uint32_t node_id, port;     // the tensor
    const Type *type;
} Transfer;

struct StagePlan {
    size_t stage_count;
    size_t *stages;          // by node id; for an input, the first stage that uses its values
    Nodes sorted;            // the root's nodes in the planned graph
    Nodes inputs;            // likewise
    VEC(Transfer) transfers; // in the order in which they run
};

// Returns the stage of each node that was in a stage's body, by node id, and NO_STAGE for the others.
static size_t *inline_stages(Graph *graph) {
    Arena *arena = graph->arena;
    PassRun run = {.graph = graph, .arena = arena};
    Rewriter rewriter = rewriter_new(&run);
    size_t original_count = graph->nodes.count, *original_stages = NEW_ARRAY(arena, size_t, original_count);
    for (size_t id = 0; id < original_count; id++) {
        const Node *node = graph->nodes.items[id];
        while (node && node->scope->owner) node = node->scope->owner;
        original_stages[id] = node && stages_is_stage(node) ? stages_get_index(node) : NO_STAGE;
    }
    stages_inline_partitions(&rewriter);
    names_resolve_collisions(graph, arena);
    names_make_node_names_unique(graph, (Nodes){}, arena);
    size_t *stages = NEW_ARRAY(arena, size_t, graph->nodes.count);
    for (size_t id = 0; id < graph->nodes.count; id++)
        stages[id] = id < original_count ? original_stages[id] : NO_STAGE;
    return stages;
}

// A node outside the stages joins the latest stage among its producers. No node precedes a producer.
static void assign_operations(StagePlan *plan, const bool *is_constant) {
    EACH (entry, plan->sorted) {
        const Node *node = *entry;
        size_t *stage = &plan->stages[node->id];
        if (is_constant[node->id] || !node_is_operation(node) || stages_is_shape_query(node)) {
            *stage = NO_STAGE;
            continue;
        }
        *stage = *stage == NO_STAGE ? 0 : *stage;
        for (uint32_t i = 0; i < node->input_count; i++) {
            const Value *value = node->inputs[i].value;
            if (value && plan->stages[value->node->id] != NO_STAGE)
                *stage = MAX(*stage, plan->stages[value->node->id]);
        }
    }
}

// The shape of an input is read by the first stage that needs the input anyway.
static void assign_inputs(StagePlan *plan) {
    EACH (entry, plan->inputs) {
        const Node *input = *entry;
        size_t stage = NO_STAGE;
        EACH_USE (use, input->outputs) stage = MIN(stage, plan->stages[use->user->id]);
        plan->stages[input->id] = stage == NO_STAGE ? 0 : stage;
        EACH_USE (use, input->outputs)
            if (stages_is_shape_query(use->user)) plan->stages[use->user->id] = plan->stages[input->id];
    }
}

static int compare_transfers(const void *left, const void *right) {
    const Transfer *a = left, *b = right;
    const size_t keys[][2] = {{b->is_shape_query, a->is_shape_query},
                              {a->source, b->source},
                              {a->destination, b->destination},
                              {a->node_id, b->node_id},
                              {a->port, b->port}};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (keys[i][0] != keys[i][1]) return COMPARE(keys[i][0], keys[i][1]);
    return 0;
}

// `last_sent` has, for each stage, the last tensor that was sent to it.
static bool add_transfers(StagePlan *plan, Analysis *analysis, const Value *value, const Value **last_sent,
                          Error *error) {
    size_t source = plan->stages[value->node->id];
    EACH_USE (use, value) {
        size_t destination = plan->stages[use->user->id];
        if (destination == NO_STAGE || destination == source || last_sent[destination] == value) continue;
        last_sent[destination] = value;
        const Type *type = rank_infer_tensor_type(analysis, value);
        if (!type || !stages_can_send_dtype(type->dtype))
            return fail(error, ERROR_UNPROCESSABLE,
                        "\"%.200s\" passes from stage %zu to stage %zu, but is not known to be a tensor of "
                        "fixed-size elements; run \"partition\" again",
                        value->name->string, source, destination);
        PUSH(analysis->graph->arena, plan->transfers,
             (Transfer){.is_shape_query = stages_is_shape_query(value->node),
                        .source = source,
                        .destination = destination,
                        .node_id = value->node->id,
                        .port = (uint32_t)value->port,
                        .type = type});
    }
    return true;
}

bool rank_plan_stages(Graph *graph, size_t stage_count, StagePlan **result, Error *error) {
    Arena *arena = graph->arena, *scratch = arena_new_child(arena);
    StagePlan *plan = *result = NEW(arena, StagePlan);
    plan->stage_count = stage_count;
    plan->stages = inline_stages(graph);
    plan->sorted = scope_get_sorted_nodes(graph->root, arena);
    plan->inputs = scope_list_inputs(graph->root, arena);
    assign_operations(plan, stages_find_constant_nodes(graph, scratch));
    assign_inputs(plan);
    Analysis *analysis = analysis_begin(graph, scratch);
    analysis_infer_scope(analysis, graph->root);
    const Value **last_sent = NEW_ARRAY(scratch, const Value *, stage_count);
    EACH (node, plan->sorted) {
        cancellation_check();
        if (!node_is_operation(*node) || plan->stages[(*node)->id] == NO_STAGE) continue;
        for (uint32_t i = 0; i < (*node)->output_count; i++)
            TRY(add_transfers(plan, analysis, &(*node)->outputs[i], last_sent, error));
    }
    if (plan->transfers.count)
        qsort(plan->transfers.items, plan->transfers.count, sizeof(Transfer), compare_transfers);
    arena_clear(scratch);
    return true;
}

// An output is returned by the stage that computes it, and a constant one by the last stage.
static void keep_own_outputs(RankBuilder *builder, const StagePlan *plan) {
    Node *output = builder->graph->root->output;
    uint32_t kept_count = 0;
    for (uint32_t i = 0; i < output->operand_count; i++) {
        Value *value = node_get_operand(output, i);
        if (MIN(plan->stages[value->node->id], plan->stage_count - 1) != builder->index) continue;
        input_set_info(&output->inputs[kept_count], output->inputs[i].info);
        input_set_value(&output->inputs[kept_count++], value);
    }
    while (output->operand_count > kept_count) node_remove_last_operand(output);
}

static void add_transfer_operator(RankBuilder *builder, const Transfer *transfer, int64_t ordinal) {
    Arena *arena = builder->arena;
    Node *producer = graph_find_node(builder->graph, transfer->node_id);
    Value *value = &producer->outputs[transfer->port], *operand = value;
    bool is_send = transfer->source == builder->index;
    if (!is_send)
        operand =
            constant_add(producer, rank_create_literal(builder, transfer->type->dtype, 1, &(int64_t){}, ""));
    Attr peer = attr_from_int(arena, "peer", (int64_t)(is_send ? transfer->destination : transfer->source));
    Node *node = rank_add_communication(builder, producer,
                                        (Communication){.op = is_send ? "Send" : "Recv",
                                                        .attrs = attrs_set(arena, nullptr, peer),
                                                        .operands = {.items = &operand, .count = 1},
                                                        .result_type = is_send ? nullptr : transfer->type,
                                                        .ordinal = ordinal});
    if (is_send) return;
    value_set_name(node->outputs, value->name);
    value_replace_uses(value, node->outputs);
}

static bool is_used_in_stage(const StagePlan *plan, const Node *input, size_t stage) {
    EACH_USE (use, input->outputs)
        if (plan->stages[use->user->id] == stage) return true;
    return false;
}

// Makes `transfer` compare the sizes of the inputs that both of its stages have.
static void check_shared_inputs(RankBuilder *builder, const StagePlan *plan, const Transfer *transfer) {
    Nodes shared = {};
    EACH (input, plan->inputs)
        if (is_used_in_stage(plan, *input, transfer->source) &&
            is_used_in_stage(plan, *input, transfer->destination))
            PUSH(builder->arena, shared, graph_find_node(builder->graph, (*input)->id));
    rank_check_input_sizes(builder, shared);
}

// Constants are left to dead-code elimination.
static void remove_other_stages(RankBuilder *builder, const StagePlan *plan) {
    for (size_t i = plan->sorted.count; i--;) {
        cancellation_check();
        Node *node = graph_find_node(builder->graph, plan->sorted.items[i]->id);
        size_t stage = plan->stages[node->id];
        if (stage != NO_STAGE && stage != builder->index && (node_is_operation(node) || !node->outputs->uses))
            node_remove(node);
    }
}

void rank_build_stage(RankBuilder *builder, const StagePlan *plan) {
    keep_own_outputs(builder, plan);
    EACH (transfer, plan->transfers) {
        if (transfer->source != builder->index && transfer->destination != builder->index) continue;
        int64_t ordinal = transfer - plan->transfers.items;
        if (!ordinal || transfer[-1].source != transfer->source ||
            transfer[-1].destination != transfer->destination)
            check_shared_inputs(builder, plan, transfer);
        add_transfer_operator(builder, transfer, ordinal);
    }
    remove_other_stages(builder, plan);
    Node *output = builder->graph->root->output;
    if (output->operand_count) return;
    // A runtime cannot run a model without outputs.
    rank_set_token(builder, node_add(output, OP_Identity, nullptr, &builder->token, 1, 1)->outputs);
    value_set_name(builder->token, graph_make_unique_name(builder->graph, "passbook/done", output->id));
    node_set_operand(output, 0, builder->token);
}
