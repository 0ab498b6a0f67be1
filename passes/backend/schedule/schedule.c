// schedule: annotates each instruction with its indegree and its successors, and each stage with its start
// instructions. The time complexity is linear.
#include "backend/schedule/precedence.h"
#include "backend/schedule/tables.h"
#include "ir/order.h"
#include "manager/pass.h"

#include <stdlib.h>

typedef struct {
    int64_t priority;
    uint32_t position;
    Node *node;
} ChainEntry;

static int compare_priorities(const void *left, const void *right) {
    const ChainEntry *a = left, *b = right;
    return a->priority != b->priority ? COMPARE(a->priority, b->priority) : COMPARE(a->position, b->position);
}

// A copy has the priority of the launch that needs it, and so is sorted directly before that launch.
static bool chain_launches(PassRun *run, Precedence *precedence, Scope *scope, int64_t *added_edge_count) {
    Nodes sorted = precedence_sort_scope(precedence, scope);
    VEC(ChainEntry) entries = {};
    EACH (node, sorted)
        if (plan_is_queued(node_get_opcode(*node)))
            PUSH(run->arena, entries,
                 (ChainEntry){.priority = attrs_get_int((*node)->annotations, ANNOTATION_PRIORITY, 0),
                              .position = precedence->positions[(*node)->id],
                              .node = *node});
    if (entries.count < 2) return true;
    qsort(entries.items, entries.count, sizeof(ChainEntry), compare_priorities);
    Node *last = nullptr;
    EACH (entry, entries) {
        if (last && !precedence_is_before(precedence, last, entry->node)) {
            node_add_control_edge(last, entry->node);
            ++*added_edge_count;
        }
        if (node_get_opcode(entry->node) == PB_Launch || plan_is_control_flow(node_get_opcode(entry->node)))
            last = entry->node;
    }
    if (scope_sort_topologically(scope, run->arena, &sorted, run->error)) return true;
    run->error->kind = ERROR_UNPROCESSABLE;
    return fail_with_context(run->error,
                             "the launches cannot be chained, because the priorities contradict the edges");
}

static Attr make_id_list(Arena *arena, const char *name, Nodes nodes) {
    int64_t *ids = NEW_ARRAY(arena, int64_t, nodes.count);
    for (size_t i = 0; i < nodes.count; i++) ids[i] = nodes.items[i]->id;
    return (Attr){.name = name, .kind = ATTR_INT, .is_list = true, .count = nodes.count, .ints = ids};
}

static void store_tables(Node *instruction, const ScheduleTables *tables, Arena *scratch) {
    Arena *arena = instruction->scope->graph->arena;
    Attrs *added = arena_alloc(scratch, 1, sizeof(Attrs) + 3 * sizeof(Attr));
    added->items[added->count++] = attr_from_int(arena, ANNOTATION_ID, instruction->id);
    added->items[added->count++] =
        attr_from_int(arena, ANNOTATION_INDEGREE, tables->indegree[instruction->id]);
    added->items[added->count++] =
        make_id_list(arena, ANNOTATION_SUCCESSORS, tables->successors[instruction->id]);
    const Attrs *annotations = attrs_merge(arena, instruction->annotations, added);
    if (!attrs_equal(annotations, instruction->annotations)) node_set_annotations(instruction, annotations);
}

static bool run_schedule(PassRun *run) {
    Plan plan;
    Graph *graph = run->graph;
    int64_t ordering_edge_count = 0, signal_count = 0;
    TRY(plan_open(graph, run->arena, &plan, run->error));
    Precedence precedence = precedence_new(graph, run->arena);
    edit_log_set_rule(graph, "ordered", false);
    EACH (scope, plan.scopes)
        TRY(!pass_get_bool(run, "ordered") || chain_launches(run, &precedence, *scope, &ordering_edge_count));
    edit_log_set_rule(graph, "schedule", true);
    ScheduleTables tables = schedule_compute_tables(&plan, run->arena);
    EACH (instruction, plan.instructions) {
        cancellation_check();
        store_tables(*instruction, &tables, run->arena);
        signal_count += (int64_t)tables.successors[(*instruction)->id].count;
    }
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        node_set_annotation(plan.stages[stage],
                            make_id_list(graph->arena, ANNOTATION_START, tables.start[stage]));
    pass_set_stat(run, "kernels", (int64_t)plan.instructions.count);
    pass_set_stat(run, "signals", signal_count);
    pass_set_stat(run, "ordering_edges", ordering_edge_count);
    return true;
}

const Pass schedule_pass = {
    .name = "schedule",
    .summary = "Adds the tables that a counting executor needs to an execution graph.",
    .params =
        (const Param[]){{.name = "ordered",
                         .kind = PARAM_BOOL,
                         .summary = "Chain the launches by priority, for executors with several threads.",
                         .default_value = "false"},
                        {}},
    .run = run_schedule,
    .accepts_plans = true};
