#include "manager/runner.h"

#include "analysis/validation/validation.h"
#include "base/clock.h"
#include "ir/names.h"
#include "ir/order.h"
#include "ir/plan/plan.h"
#include "ir/verify.h"
#include "manager/measurements.h"

#include <inttypes.h>

static bool resolve_selections(Graph *graph, const PassStep *step, const SqlSelector *selector, Arena *arena,
                               Error *error) {
    for (const Param *param = step->pass->params; param && param->name; param++) {
        json_t *selection = json_get_field(step->params, param->name);
        Nodes nodes;
        if (param->kind != PARAM_NODES || !selection) continue;
        TRY(selection_resolve_nodes(graph, selection, selector, arena, &nodes, error) ||
            fail_with_context(error, "parameter \"%s\"", param->name));
        json_set_field(step->params, param->name, selection_from_nodes(nodes));
    }
    return true;
}

// The operator table has no rules for an unsupported opset, so without a remark a pass would skip its nodes
// silently.
static void report_unsupported_opset(PassRun *run) {
    EACH (scope, run->graph->scopes) {
        int64_t opset = *scope ? scope_get_opset(*scope, "") : OLDEST_KNOWN_OPSET;
        if (opset >= OLDEST_KNOWN_OPSET && opset <= NEWEST_KNOWN_OPSET) continue;
        Nodes members = scope_get_nodes(*scope);
        EACH (node, members) {
            OpCode code = node_get_opcode(*node);
            if ((code != OP_Unknown && code <= OP_PartitionedCall) || *domain_normalize((*node)->op->domain))
                continue;
            const Scope *top_level = scope_get_top_level(*scope);
            const char *subject = scope_is_function(top_level)
                                      ? arena_printf(run->arena, "function \"%s\"", top_level->info->name)
                                      : "the graph";
            pass_emit_remark(
                run, *node,
                "%s has opset %" PRId64 ", and only opsets %d to %d are supported: ONNX operators there have "
                "no inferred shapes, and rules that depend on the operator definitions are skipped",
                subject, opset, OLDEST_KNOWN_OPSET, NEWEST_KNOWN_OPSET);
            return;
        }
    }
}

static bool run_and_verify_pass(PassRun *run, const PassStep *step, Arena *arena, PassResult *result) {
    Graph *graph = run->graph;
    TRY(step->pass->accepts_plans || plan_require_compute_graph(graph, run->error));
    if (step->pass->analyses & ANALYSIS_SHAPES) report_unsupported_opset(run);
    edit_log_open(graph, arena);
    bool succeeded = step->pass->run(run);
    arena_clear(run->arena);
    edit_log_set_rule(graph, "unique-names", true);
    if (succeeded && edit_log_has_edits(graph)) names_resolve_collisions(graph, run->arena);
    result->delta = edit_log_close(graph);
    result->can_undo = delta_is_empty(&result->delta) || (!succeeded && step->pass->can_undo_failure);
    if (run->measurements && run->measurements->stale_read)
        return fail(run->error, ERROR_UNPROCESSABLE,
                    "the profile is stale: the node \"%.200s\", or one that it depends on, has changed "
                    "since; run profile again, after storing any earlier passes of this request",
                    run->measurements->stale_read);
    TRY(succeeded);
    if (graph_verify_changes(graph, &result->delta, run->arena, run->error)) {
        if (validation_check_changes(graph, &result->delta, run->arena, run->error)) return true;
        result->can_undo = true;
    }
    run->error->kind = ERROR_UNPROCESSABLE;
    return fail_with_context(run->error, "the result is not a valid graph");
}

static bool run_step(Graph *graph, const PassStep *step, const SqlSelector *selector, bool is_dry_run,
                     Arena *arena, PassResult *result, Error *error) {
    double start_ms = clock_get_ms();
    *result = (PassResult){.stats = json_own(arena, json_object()),
                           .remarks = json_own(arena, json_array()),
                           .failed_nodes = json_own(arena, json_array()),
                           .can_undo = true};
    PassRun run = {.graph = graph,
                   .arena = arena_new_child(arena),
                   .params = step->params,
                   .stats = result->stats,
                   .remarks = result->remarks,
                   .failed_nodes = result->failed_nodes,
                   .error = error,
                   .selector = selector,
                   .dry_run = is_dry_run,
                   .analyses = step->pass->analyses,
                   .measurements = step->measurements};
    bool succeeded = resolve_selections(graph, step, selector, arena, error) &&
                     run_and_verify_pass(&run, step, arena, result);
    arena_clear(run.arena);
    result->duration_ms = clock_get_ms() - start_ms;
    return succeeded || fail_with_context(error, "pass \"%s\"", step->pass->name);
}

bool runner_run_step(Graph *graph, const PassStep *step, const SqlSelector *selector, Arena *arena,
                     PassResult *result, Error *error) {
    return run_step(graph, step, selector, false, arena, result, error);
}

bool runner_dry_run_step(Graph *graph, const PassStep *step, const SqlSelector *selector, Arena *arena,
                         PassResult *result, Error *error) {
    return run_step(graph, step, selector, true, arena, result, error);
}
