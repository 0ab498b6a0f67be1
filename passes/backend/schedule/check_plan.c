// check-plan: proves that no order which the plan allows deadlocks, reads before a write, uses what is freed,
// leaks, or races between streams. It changes nothing.
//
// Each scope is checked separately, and a control-flow node counts as one launch. The time is near-linear.
#include "backend/schedule/checker.h"
#include "manager/pass.h"

static bool check_feeds(PlanChecker *checker) {
    bool is_init = checker->scope == checker->plan.stages[STAGE_INIT]->bodies;
    EACH (node, checker->sorted)
        if (node_get_opcode(*node) == PB_ConstData && !is_init)
            return fail_check(checker, "the load-time feed " INSTRUCTION_FORMAT " is outside Init",
                              node_get_label(*node));
    return true;
}

static bool check_scope(PlanChecker *checker, Scope *scope) {
    checker->scope = scope;
    checker->sorted = precedence_sort_scope(&checker->precedence, scope);
    if (!scope->owner) return plan_checker_check_memory(checker);
    return check_feeds(checker) && plan_checker_check_events(checker) && plan_checker_check_memory(checker) &&
           plan_checker_check_side_streams(checker);
}

static bool run_check_plan(PassRun *run) {
    Arena *arena = run->arena;
    size_t id_count = run->graph->nodes.count;
    PlanChecker checker = {.arena = arena,
                           .scratch = arena_new_child(arena),
                           .error = run->error,
                           .precedence = precedence_new(run->graph, arena),
                           .events = hash_map_new(arena),
                           .stream_count = 1,
                           .clocks = NEW_ARRAY(arena, VectorClock, id_count),
                           .first_send = NEW_ARRAY(arena, uint32_t, id_count),
                           .frees = NEW_ARRAY(arena, Node *, id_count),
                           .overwritten = NEW_ARRAY(arena, const Node *, id_count),
                           .extents = NEW_ARRAY(arena, ByteRange, id_count)};
    TRY(plan_open_scheduled(run->graph, arena, &checker.plan, run->error));
    Scopes scopes = checker.plan.scopes;
    EACH (scope, scopes)
        EACH (node, (*scope)->members)
            checker.stream_count = MAX(checker.stream_count, plan_get_stream(*node) + 1);
    // Bodies come first, because the workspace extent of a control-flow node is that of its bodies.
    for (size_t i = scopes.count; i--;) TRY(check_scope(&checker, scopes.items[i]));
    TRY(check_scope(&checker, run->graph->root) && plan_checker_check_tables(&checker));
    pass_set_stat(run, "kernels", (int64_t)checker.plan.instructions.count);
    pass_set_stat(run, "buffers", checker.buffer_count);
    pass_set_stat(run, "steps", checker.precedence.visited_edge_count);
    return true;
}

const Pass check_plan_pass = {.name = "check-plan",
                              .summary =
                                  "Fails if a scheduled plan can deadlock, misuse memory, leak or race.",
                              .params = nullptr,
                              .run = run_check_plan,
                              .accepts_plans = true};
