// The search has three phases:
//
// 1. It converts every candidate, and measures how much each node adds to the error of its operands.
// 2. It ranks the candidates by that error for their cost, and bisects for the shortest prefix to keep.
// 3. It tries to convert groups of the kept nodes after all, the most expensive first, and halves a group
// that
//    fails. That corrects the ranking, which ignores how an error propagates.
#include "compare/error_search.h"

#include "base/json_write.h"
#include "ir/order.h"
#include "manager/measurements.h"

#include <math.h>
#include <stdlib.h>

// The search aims this far below the bound, since rounding differs between machines and thread counts.
constexpr double BOUND_MARGIN = 0.98;
// Stands in for an infinite error, so that the ranking can order the nodes around an overflow.
constexpr double MAX_LAYER_ERROR = 1e3;
// The share of a node's error for which its neighbours are suspected.
constexpr double NEIGHBOR_SHARE = 0.25;

typedef struct {
    uint32_t id;
    double cost;        // as the pass stated it
    double layer_error; // see KeptNode
    double priority;    // a higher one is kept first
    bool is_kept;
} Candidate;

// Consecutive candidates.
typedef struct {
    size_t start, end;
} Group;

typedef struct {
    Arena *arena, *trial_arena;
    Graph *graph;
    const PassStep *step;
    const SqlSelector *selector;
    Comparator *comparator;
    double bound;
    VEC(Candidate) candidates;
    double min_cost;             // what keeping a node costs besides its weights
    TestModel trial;             // the result of the latest trial, in `trial_arena`
    ComparisonResult comparison; // of `trial`
    double trial_error;          // of `trial`
    double accepted_error;       // of the latest trial that met the bound
    double min_error;            // of the trials that converted a node
    Error *error;
} Search;

static int compare_ids(const void *left, const void *right) {
    return COMPARE(((const Candidate *)left)->id, ((const Candidate *)right)->id);
}

static int compare_priorities(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    return a->priority != b->priority ? COMPARE(b->priority, a->priority) : COMPARE(a->id, b->id);
}

// Returns whether the pass is left with a candidate to convert.
static bool store_kept_nodes(Search *search) {
    Measurements *measurements = search->step->measurements;
    measurements->kept_nodes.count = measurements->candidates.count = 0;
    EACH (candidate, search->candidates)
        if (candidate->is_kept) PUSH(measurements->arena, measurements->kept_nodes, candidate->id);
    measurements_sort(measurements);
    return !search->candidates.count || measurements->kept_nodes.count < search->candidates.count;
}

// Runs the pass on a copy with the kept candidates, and measures the result.
static bool run_trial(Search *search) {
    Graph *copy;
    arena_clear(search->trial_arena);
    bool converts_node = store_kept_nodes(search);
    TRY(test_model_copy_graph(search->trial_arena, search->graph, &copy, search->error) &&
        runner_run_step(copy, search->step, search->selector, search->trial_arena, &(PassResult){},
                        search->error));
    search->trial = test_model_from_graph(search->trial_arena, copy, "the converted model", false);
    TRY(comparator_compare_model(search->comparator, &search->trial, search->trial_arena, &search->comparison,
                                 search->error));
    ComparisonKind kind = search->comparison.kind;
    if (kind == COMPARISON_UNRUNNABLE || kind == COMPARISON_INCONCLUSIVE)
        return fail(search->error, ERROR_UNPROCESSABLE,
                    "pass \"%s\": the error for parameter \"max_error\" cannot be measured; omit it, or "
                    "remove the cause: %s",
                    search->step->pass->name, search->comparison.reason);
    search->trial_error = search->comparison.relative_l2_error;
    if (converts_node) search->min_error = fmin(search->min_error, search->trial_error);
    return true;
}

// Sets `is_kept` of `group`, and runs a trial. `*meets_bound` receives its result.
static bool try_group(Search *search, Group group, bool is_kept, bool *meets_bound) {
    for (size_t i = group.start; i < group.end; i++) search->candidates.items[i].is_kept = is_kept;
    TRY(run_trial(search));
    *meets_bound = search->trial_error <= BOUND_MARGIN * search->bound;
    if (*meets_bound) search->accepted_error = search->trial_error;
    return true;
}

static void collect_candidates(Search *search) {
    HashMap seen = hash_map_new(search->arena);
    double total_cost = 0;
    EACH (offer, search->step->measurements->candidates) {
        HashMapEntry *entry = hash_map_get_or_add(&seen, HASH_KEY(offer->node));
        if (entry->value) continue;
        entry->value = search;
        PUSH(search->arena, search->candidates,
             (Candidate){.id = offer->node, .cost = offer->cost, .layer_error = offer->estimated_error});
        total_cost += offer->cost;
    }
    search->min_cost = fmax(1, total_cost / 100 / (double)MAX(search->candidates.count, 1));
}

// Returns by node id how much each node adds to the error of its operands. An unmeasured node passes it on.
static double *compute_added_errors(const Search *search, Nodes sorted) {
    const double *measured = search->comparison.layer_errors;
    double *totals = NEW_ARRAY(search->arena, double, search->graph->nodes.count),
           *added = NEW_ARRAY(search->arena, double, search->graph->nodes.count);
    for (size_t i = 0; measured && i < sorted.count; i++) {
        const Node *node = sorted.items[i];
        double inherited = 0;
        for (const Input *input = node->inputs; input < node->inputs + node->input_count; input++)
            if (input->value) inherited = fmax(inherited, totals[input->value->node->id]);
        double total = totals[node->id] =
            isnan(measured[node->id]) ? inherited : fmin(measured[node->id], MAX_LAYER_ERROR);
        added[node->id] = sqrt(fmax(total * total - inherited * inherited, 0));
    }
    return added;
}

// A node that cancels amplifies the rounding of its operands, and a value that overflows does so again in its
// users, so keeping the node alone would not help.
static const double *spread_to_neighbors(const Search *search, Nodes sorted, const double *added) {
    double *suspicions = CLONE(search->arena, added, search->graph->nodes.count);
    EACH (node, sorted) {
        for (const Input *input = (*node)->inputs; input < (*node)->inputs + (*node)->input_count; input++) {
            double source = input->value ? suspicions[input->value->node->id] : 0;
            if (source > 1) suspicions[(*node)->id] = fmax(suspicions[(*node)->id], NEIGHBOR_SHARE * source);
        }
    }
    for (size_t i = sorted.count; i--;) {
        const Node *node = sorted.items[i];
        for (const Input *input = node->inputs; input < node->inputs + node->input_count; input++) {
            double *source = input->value ? &suspicions[input->value->node->id] : nullptr;
            if (source) *source = fmax(*source, NEIGHBOR_SHARE * suspicions[node->id]);
        }
    }
    return suspicions;
}

// Independent errors add in squares, so the priority is the squared error for each byte.
static bool rank_candidates(Search *search) {
    TRY(comparator_measure_layers(search->comparator, &search->comparator->reference, &search->trial,
                                  &search->comparison, search->error));
    Nodes sorted = scope_get_sorted_nodes(search->graph->root, search->arena);
    const double *added = compute_added_errors(search, sorted),
                 *suspicions = spread_to_neighbors(search, sorted, added);
    EACH (candidate, search->candidates) {
        const Node *node = graph_find_node(search->graph, candidate->id);
        while (node && node->scope->owner) node = node->scope->owner;
        if (node && node->id == candidate->id)
            candidate->layer_error = fmax(candidate->layer_error, added[node->id]);
        double suspicion = fmax(candidate->layer_error, node ? suspicions[node->id] : 0);
        candidate->priority = suspicion * suspicion / (candidate->cost + search->min_cost);
    }
    if (search->candidates.count)
        qsort(search->candidates.items, search->candidates.count, sizeof(Candidate), compare_priorities);
    return true;
}

// Sets `*length` to that of a shortest prefix that meets the bound, or to 0 if not even all candidates do.
static bool find_shortest_prefix(Search *search, size_t *length) {
    size_t count = search->candidates.count, too_short = 0;
    bool meets_bound = false;
    TRY(!count || try_group(search, (Group){0, count}, true, &meets_bound));
    for (*length = meets_bound ? count : 0; too_short + 1 < *length;) {
        size_t middle = too_short + (*length - too_short) / 2;
        for (size_t i = middle; i < count; i++) search->candidates.items[i].is_kept = false;
        TRY(try_group(search, (Group){0, middle}, true, &meets_bound));
        *(meets_bound ? length : &too_short) = middle;
    }
    for (size_t i = 0; i < count; i++) search->candidates.items[i].is_kept = i < *length;
    return true;
}

static double sum_costs(const Search *search, Group group) {
    double cost = 0;
    for (size_t i = group.start; i < group.end; i++)
        cost += search->candidates.items[i].cost + search->min_cost;
    return cost;
}

// The last candidate of the prefix is needed, since the prefix fails without it.
static bool prune_prefix(Search *search, size_t length) {
    VEC(Group) groups = {};
    if (length > 1) PUSH(search->arena, groups, (Group){0, length - 1});
    for (int budget = 2 * (1 + ilogb((double)search->candidates.count + 1)); budget && groups.count;
         budget--) {
        Group *costliest = groups.items;
        EACH (group, groups)
            if (sum_costs(search, *group) > sum_costs(search, *costliest)) costliest = group;
        Group group = *costliest;
        *costliest = POP(groups);
        bool meets_bound;
        TRY(try_group(search, group, false, &meets_bound));
        if (meets_bound) continue;
        for (size_t i = group.start; i < group.end; i++) search->candidates.items[i].is_kept = true;
        size_t middle = group.start + (group.end - group.start) / 2;
        if (middle == group.start) continue;
        PUSH(search->arena, groups, (Group){middle, group.end});
        PUSH(search->arena, groups, (Group){group.start, middle});
    }
    return true;
}

static bool choose_kept_nodes(Search *search, SearchResult *result) {
    size_t length;
    TRY(run_trial(search));
    collect_candidates(search);
    result->unbounded_error = search->accepted_error = search->trial_error;
    if (search->trial_error <= search->bound) return true;
    TRY(rank_candidates(search) && find_shortest_prefix(search, &length) && prune_prefix(search, length));
    if (length && store_kept_nodes(search)) return true;
    return fail(search->error, ERROR_UNPROCESSABLE,
                "pass \"%s\": parameter \"max_error\" is %g, which cannot be met: the error is %.3g with all "
                "%zu nodes converted, "
                "and the least that the search reached with any node converted is %.3g; raise \"max_error\"",
                search->step->pass->name, search->bound, result->unbounded_error, search->candidates.count,
                search->min_error);
}

static void list_kept_nodes(Arena *arena, Search *search, SearchResult *result) {
    if (search->candidates.count)
        qsort(search->candidates.items, search->candidates.count, sizeof(Candidate), compare_ids);
    EACH (candidate, search->candidates) {
        const Node *node = graph_find_node(search->graph, candidate->id);
        if (candidate->is_kept)
            PUSH(arena, result->kept_nodes,
                 (KeptNode){.id = candidate->id,
                            .name = node ? node_get_label(node) : "",
                            .op = node ? node->op->name : "",
                            .cost = candidate->cost,
                            .layer_error = candidate->layer_error});
    }
}

bool error_search_choose_nodes(Arena *arena, Graph *graph, const PassStep *step, const SqlSelector *selector,
                               const StoredInputs *inputs, SearchResult *result, Error *error) {
    Search search = {.arena = arena_new_child(arena),
                     .graph = graph,
                     .step = step,
                     .selector = selector,
                     .bound = json_number_value(json_get_field(step->params, "max_error")),
                     .min_error = INFINITY,
                     .error = error};
    CompareSettings settings;
    ASSERT_SUCCEEDS(compare_parse_settings(nullptr, &settings, error));
    settings.max_error = search.bound;
    settings.stored_inputs = inputs;
    settings.timeout_ms = MAX_COMPARE_TIMEOUT_MS;
    TestModel reference = test_model_from_graph(search.arena, graph, "the model before the pass", false);
    search.trial_arena = arena_new_child(search.arena);
    *result = (SearchResult){};
    TRY(comparator_open(search.arena, settings, reference, &reference, &search.comparator, error) ||
        fail_with_context(error, "pass \"%s\"", step->pass->name));
    TRY(choose_kept_nodes(&search, result));
    store_kept_nodes(&search);
    list_kept_nodes(arena, &search, result);
    result->error = search.accepted_error;
    result->candidate_count = search.candidates.count;
    result->model_run_count = search.comparator->model_run_count;
    arena_clear(search.arena);
    return true;
}

static const char *describe_reason(Arena *arena, const KeptNode *node) {
    if (node->layer_error >= MAX_LAYER_ERROR / 2)
        return "kept for \"max_error\": converted, its output overflows";
    if (!node->layer_error)
        return "kept for \"max_error\": the outputs exceeded the bound when it was converted with other "
               "nodes";
    return arena_printf(arena,
                        "kept for \"max_error\": converted, it adds a relative error of %.2g to its output",
                        node->layer_error);
}

void error_search_write_report(Arena *arena, const SearchResult *search, PassResult *result, Buffer *out) {
    PassRun run = {.arena = arena, .stats = result->stats, .remarks = result->remarks};
    pass_set_stat(&run, "kept_for_max_error", (int64_t)search->kept_nodes.count);
    pass_set_stat(&run, "model_runs", search->model_run_count);
    json_write_open_field(out, "search", '{');
    json_write_double_field(out, "relative_l2_error", search->error, true);
    json_write_double_field(out, "unbounded_error", search->unbounded_error, true);
    json_write_integer_field(out, "candidates", (int64_t)search->candidate_count);
    json_write_open_field(out, "kept", '[');
    EACH (node, search->kept_nodes) {
        pass_emit_named_remark(&run, node->id, node->name, describe_reason(arena, node));
        json_write_open(out, '{');
        json_write_integer_field(out, "node", node->id);
        json_write_string_field(out, "name", node->name);
        json_write_string_field(out, "op", node->op);
        json_write_double_field(out, "layer_error", node->layer_error, true);
        json_write_integer_field(out, "cost_bytes", (int64_t)node->cost);
        json_write_close(out, '}');
    }
    json_write_close(out, ']');
    json_write_close(out, '}');
}
