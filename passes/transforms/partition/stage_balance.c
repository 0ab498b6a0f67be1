// Bisects the largest cost, with a greedy division as the test of feasibility. A constant that several stages
// need counts in each, so a range's cost is accumulated with visit marks instead of prefix sums.
#include "transforms/partition/stage_balance.h"

#include "transforms/partition/stages.h"

#include <math.h>

constexpr double BISECTION_PRECISION = 1e-4;
constexpr double COST_MARGIN = 1.0008;
// The assumed size of a tensor whose size is unknown.
constexpr double UNKNOWN_TENSOR_BYTES = 1 << 20;

// What changes where a position starts.
typedef struct {
    double bytes;             // of the live tensors
    int64_t unsendable_count; // of the live values that cannot be sent
} LiveDelta;

static bool can_send_value(const Value *value) {
    const AbstractValue *tensor = abstract_value_get(value);
    return tensor->kind == TYPE_TENSOR && stages_can_send_dtype(tensor->dtype);
}

// An input counts while it is live too, so that a cut avoids giving it to two stages.
static void add_live_range(const StageOrder *order, const Estimates *estimates, const Value *value,
                           LiveDelta *deltas) {
    uint32_t first = order->positions[value->node->id], last = first;
    EACH_USE (use, value) {
        if (use->user == use->user->scope->output) continue;
        first = MIN(first, order->positions[use->user->id]);
        last = MAX(last, order->positions[use->user->id]);
    }
    double bytes = estimates_get_bytes(estimates, value);
    bytes = bytes < 0 || !isfinite(bytes) ? UNKNOWN_TENSOR_BYTES : bytes;
    bool is_unsendable = node_is_operation(value->node) && !can_send_value(value);
    deltas[first + 1].bytes += bytes;
    deltas[last + 1].bytes -= bytes;
    deltas[first + 1].unsendable_count += is_unsendable;
    deltas[last + 1].unsendable_count -= is_unsendable;
}

StageBlocks stage_balance_create_blocks(const StageOrder *order, const Estimates *estimates, Arena *arena) {
    StageBlocks blocks = {
        .order = order, .block_indices = NEW_ARRAY(arena, uint32_t, order->position_count), .arena = arena};
    if (!order->position_count) return blocks;
    LiveDelta *deltas = NEW_ARRAY(arena, LiveDelta, order->position_count + 1), live = {};
    EACH (node, order->sorted) {
        cancellation_check();
        for (uint32_t i = 0; i < (*node)->output_count && !order->is_constant[(*node)->id]; i++)
            add_live_range(order, estimates, &(*node)->outputs[i], deltas);
    }
    for (uint32_t position = 0; position < order->position_count; position++) {
        live.bytes += deltas[position].bytes;
        live.unsendable_count += deltas[position].unsendable_count;
        if (!live.unsendable_count) PUSH(arena, blocks.blocks, (StageBlock){.cut_bytes = live.bytes});
        blocks.block_indices[position] = (uint32_t)blocks.blocks.count - 1;
    }
    EACH (node, order->sorted)
        if (node_is_operation(*node) && !order->is_constant[(*node)->id])
            PUSH(arena, blocks.blocks.items[blocks.block_indices[order->positions[(*node)->id]]].nodes,
                 *node);
    return blocks;
}

// The cost of a range of blocks that grows in either direction. Only one may be in use at a time.
typedef struct {
    StageBlocks *blocks;
    const double *costs; // by node id
    uint32_t visit_id;   // of the inputs and constants that `total` includes
    double total;
} RangeCost;

static RangeCost begin_range(StageBlocks *blocks, const double *costs) {
    Graph *graph = blocks->order->sorted.items[0]->scope->graph;
    return (RangeCost){.blocks = blocks, .costs = costs, .visit_id = graph_allocate_visit_id(graph)};
}

// Returns the cost of `range` after adding block `index` to it.
static double extend_range(RangeCost *range, size_t index) {
    StageBlocks *blocks = range->blocks;
    cancellation_check();
    EACH (node, blocks->blocks.items[index].nodes) PUSH(blocks->arena, blocks->pending, *node);
    while (blocks->pending.count) {
        const Node *node = POP(blocks->pending);
        range->total += range->costs[node->id];
        for (uint32_t i = 0; i < node->input_count; i++) {
            Node *producer = node->inputs[i].value ? node->inputs[i].value->node : nullptr;
            if (!producer || producer->visit_id == range->visit_id ||
                (node_is_operation(producer) && !blocks->order->is_constant[producer->id]))
                continue;
            producer->visit_id = range->visit_id;
            PUSH(blocks->arena, blocks->pending, producer);
        }
    }
    return range->total;
}

double stage_balance_measure_range(StageBlocks *blocks, const double *costs, size_t start, size_t end) {
    RangeCost range = begin_range(blocks, costs);
    for (size_t index = start; index < end; index++) extend_range(&range, index);
    return range.total;
}

typedef struct {
    StageBlocks *blocks;
    const double *costs; // by node id
    size_t stage_count;
    double max_cost;         // of a stage
    size_t *earliest_starts; // by stage: the first block from which the remaining stages suffice
    double *suffix_costs;    // by block: the cost from it to the end
    double *scores;          // by block: the imbalance if the next stage starts there
} Balancer;

// Fills `earliest_starts` for `max_cost`, and returns whether the stages cover all blocks.
static bool divide_backwards(Balancer *balancer) {
    size_t start = balancer->blocks->blocks.count;
    for (size_t stage = balancer->stage_count; stage--;) {
        RangeCost range = begin_range(balancer->blocks, balancer->costs);
        while (start && extend_range(&range, start - 1) <= balancer->max_cost) start--;
        balancer->earliest_starts[stage] = start;
    }
    return !start;
}

static void minimize_max_cost(Balancer *balancer) {
    double infeasible = 0, feasible = balancer->suffix_costs[0];
    while (feasible - infeasible > feasible * BISECTION_PRECISION) {
        balancer->max_cost = (infeasible + feasible) / 2;
        *(divide_backwards(balancer) ? &feasible : &infeasible) = balancer->max_cost;
    }
    balancer->max_cost = feasible * COST_MARGIN;
    divide_backwards(balancer);
}

// Among the feasible ends of `stage`, takes those that divide the remaining cost most evenly, and among those
// the one with the least traffic.
static size_t choose_end(Balancer *balancer, size_t stage, size_t start) {
    size_t later_count = balancer->stage_count - stage - 1;
    size_t first_end = MAX(start + 1, balancer->earliest_starts[stage + 1]), end = start + 1, best_end = 0;
    double best_score = INFINITY;
    RangeCost range = begin_range(balancer->blocks, balancer->costs);
    for (; end <= balancer->blocks->blocks.count - later_count; end++) {
        double cost = extend_range(&range, end - 1);
        if (end > first_end && cost > MIN(balancer->max_cost, best_score * COST_MARGIN)) break;
        balancer->scores[end] = MAX(cost, balancer->suffix_costs[end] / (double)later_count);
        if (end >= first_end) best_score = MIN(best_score, balancer->scores[end]);
    }
    const StageBlock *blocks = balancer->blocks->blocks.items;
    for (size_t candidate = first_end; candidate < end; candidate++)
        if (balancer->scores[candidate] <= best_score * COST_MARGIN &&
            (!best_end || blocks[candidate].cut_bytes <= blocks[best_end].cut_bytes))
            best_end = candidate;
    return best_end;
}

const size_t *stage_balance_choose_starts(StageBlocks *blocks, const double *costs, size_t stage_count) {
    size_t block_count = blocks->blocks.count, *starts = NEW_ARRAY(blocks->arena, size_t, stage_count + 1);
    Balancer balancer = {.blocks = blocks,
                         .costs = costs,
                         .stage_count = stage_count,
                         .earliest_starts = NEW_ARRAY(blocks->arena, size_t, stage_count),
                         .suffix_costs = NEW_ARRAY(blocks->arena, double, block_count),
                         .scores = NEW_ARRAY(blocks->arena, double, block_count)};
    RangeCost suffix = begin_range(blocks, costs);
    for (size_t index = block_count; index--;) balancer.suffix_costs[index] = extend_range(&suffix, index);
    minimize_max_cost(&balancer);
    for (size_t stage = 0; stage + 1 < stage_count; stage++)
        starts[stage + 1] = choose_end(&balancer, stage, starts[stage]);
    starts[stage_count] = block_count;
    return starts;
}
