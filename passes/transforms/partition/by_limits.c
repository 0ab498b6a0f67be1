// Splits a topological order into ranges by dynamic programming. For each prefix it minimises the number of
// ranges, then the bytes that cross the cuts. The earliest feasible start of a range never decreases, so a
// monotonic queue makes this linear.
#include "transforms/partition/by_limits.h"
#include "rewrite/constant_copies.h"

// The optimal split of a prefix of the group.
typedef struct {
    size_t part_count; // the number of ranges
    double bytes;      // that cross the cuts
    size_t start;      // of the last range
} PrefixSolution;

// A sliding window over the group, for computing its cost against each limit independently.
typedef struct {
    const Limits *limits;      // the limits to satisfy
    long double *prefix_costs; // by position, then by limit: the total cost of all earlier nodes
    double constant_bytes;     // of the distinct constants that the nodes in the window use
} Window;

static Window window_new(Nodes group, const Analysis *analysis, const Limits *limits, Arena *arena) {
    // One extra element allows for alignment, since the arena aligns only for double.
    char *memory = arena_alloc(arena, (group.count + 1) * limits->count + 1, sizeof(long double));
    void *aligned = memory + (uintptr_t)memory % alignof(long double);
    long double *prefix_costs = aligned;
    for (size_t i = 0; i < group.count * limits->count; i++) {
        cancellation_check();
        prefix_costs[i + limits->count] =
            prefix_costs[i] + limits_compute_node_cost(analysis, &limits->items[i % limits->count],
                                                       group.items[i / limits->count]);
    }
    return (Window){.limits = limits, .prefix_costs = prefix_costs};
}

static void update_constant_bytes(Window *window, const Node *node, bool is_entering) {
    for (uint32_t i = 0; i < node->input_count; i++) {
        const Node *constant = constant_copies_get_movable(&node->inputs[i]);
        if (constant && is_entering && !grouping_get_member(constant)->consumer_count++)
            window->constant_bytes += limits_count_constant_bytes(constant);
        if (constant && !is_entering && !--grouping_get_member(constant)->consumer_count)
            window->constant_bytes -= limits_count_constant_bytes(constant);
    }
}

static bool is_within_limits(const Window *window, size_t start, size_t end) {
    size_t limit_count = window->limits->count;
    for (size_t i = 0; i < limit_count; i++) {
        const Limit *limit = &window->limits->items[i];
        long double used =
            window->prefix_costs[end * limit_count + i] - window->prefix_costs[start * limit_count + i];
        MATCH(used + (limit->kind == LIMIT_WEIGHT_BYTES ? window->constant_bytes : 0) <= limit->max);
    }
    return true;
}

// Returns, for each position, the bytes of the group's internal tensors that would cross a cut before it.
static double *compute_cut_bytes(Nodes group, Arena *arena) {
    double *cut_bytes = NEW_ARRAY(arena, double, group.count + 1);
    for (size_t i = 0; i < group.count; i++) grouping_get_member(group.items[i])->position = (uint32_t)i;
    for (size_t i = 0; i < group.count; i++) {
        cancellation_check();
        const Node *node = group.items[i];
        for (const Value *value = node->outputs; value && value < node->outputs + node->output_count;
             value++) {
            size_t last_use = i;
            EACH_USE (use, value)
                if (grouping_get_member(use->user)->is_eligible &&
                    grouping_get_member(use->user)->level == grouping_get_member(node)->level)
                    last_use = MAX(last_use, grouping_get_member(use->user)->position);
            cut_bytes[i + 1] += grouping_estimate_tensor_bytes(value);
            cut_bytes[last_use + 1] -= grouping_estimate_tensor_bytes(value);
        }
    }
    for (size_t i = 1; i <= group.count; i++) cut_bytes[i] += cut_bytes[i - 1];
    return cut_bytes;
}

static bool has_lower_cost(const PrefixSolution *a, const PrefixSolution *b) {
    return a->part_count != b->part_count ? a->part_count < b->part_count : a->bytes < b->bytes;
}

static const PrefixSolution *plan_cuts(Nodes group, Window window, Arena *arena) {
    const double *cut_bytes = compute_cut_bytes(group, arena);
    PrefixSolution *solutions = NEW_ARRAY(arena, PrefixSolution, group.count + 1);
    // The candidate starts of the next range, in order of increasing cost.
    size_t *queue = NEW_ARRAY(arena, size_t, group.count + 1), head = 0, tail = 1, start = 0;
    for (size_t end = 1; end <= group.count; end++) {
        cancellation_check();
        update_constant_bytes(&window, group.items[end - 1], true);
        while (start + 1 < end && !is_within_limits(&window, start, end))
            update_constant_bytes(&window, group.items[start++], false);
        while (queue[head] < start) head++;
        solutions[end] = (PrefixSolution){.part_count = solutions[queue[head]].part_count + 1,
                                          .bytes = solutions[queue[head]].bytes + cut_bytes[end],
                                          .start = queue[head]};
        while (tail > head && !has_lower_cost(&solutions[queue[tail - 1]], &solutions[end])) tail--;
        queue[tail++] = end;
    }
    while (start < group.count) update_constant_bytes(&window, group.items[start++], false);
    return solutions;
}

void partition_split_by_limits(Nodes group, const Analysis *analysis, const Limits *limits, NodeGroups *parts,
                               Arena *arena) {
    const PrefixSolution *solutions = plan_cuts(group, window_new(group, analysis, limits, arena), arena);
    for (size_t i = 0; i < solutions[group.count].part_count; i++) PUSH(arena, *parts, (Nodes){});
    for (size_t end = group.count, index = parts->count; end; end = solutions[end].start)
        parts->items[--index] = (Nodes){group.items + solutions[end].start, end - solutions[end].start};
}
