// Runs a request's passes on a snapshot, and commits their versions atomically.
#include "analysis/totals.h"
#include "api/compare_versions.h"
#include "api/pass_measurements.h"
#include "api/pipelines.h"
#include "api/preconditions.h"
#include "api/routes.h"
#include "formats/diff/diff.h"
#include "manager/runner.h"
#include "passes/builtin.h"

// Totals require an analysis of the whole graph, which above this size costs far more than an incremental
// pass.
static constexpr int MAX_INCREMENTAL_TOTALS_NODE_COUNT = 50000;

typedef struct {
    HandlerContext *handler;
    json_t *body; // of the request
    PassSteps steps;
    int64_t expected; // -1 for any
    bool is_dry_run;
    const CompareSettings *verify; // nullptr unless the outputs are to be compared
    GraphHead head;                // on which the passes run
    Lease *lease;                  // the graph that the passes modify
    NewVersions versions;          // one for each pass that changed the graph
    Buffer *report;                // a JSON object
} PassJob;

static void write_step_report(const PassJob *job, const NewVersion *version, const MeasuredStep *measured,
                              PassResult *result) {
    Buffer *out = job->report;
    ChangeCounts counts = diff_count_changes(&result->delta);
    bool has_changed_graph = !delta_is_empty(&result->delta);
    json_set_field(result->stats, "added", json_integer((json_int_t)counts.added));
    json_set_field(result->stats, "removed", json_integer((json_int_t)counts.removed));
    json_set_field(result->stats, "changed", json_integer((json_int_t)counts.changed));
    json_write_open(out, '{');
    json_write_string_field(out, "name", version->pass);
    json_write_raw_field(out, "params", version->params);
    json_write_bool_field(out, "changed", has_changed_graph);
    json_write_raw_field(out, "duration_ms", arena_printf(job->handler->arena, "%.3f", result->duration_ms));
    if (has_changed_graph && !job->is_dry_run)
        json_write_integer_field(out, "version", job->head.version + (int64_t)job->versions.count);
    pass_measurements_write_report(job->handler, measured, version->measurements, result, out);
    json_write_tree_field(out, "stats", result->stats);
    json_write_tree_field(out, "notes", result->remarks);
    json_write_close(out, '}');
}

static bool should_report_totals(const PassJob *job) {
    const json_t *requested = json_get_field(job->body, "totals");
    bool is_cheap = job->lease->graph->node_count <= MAX_INCREMENTAL_TOTALS_NODE_COUNT;
    EACH (step, job->steps) is_cheap |= !step->pass->is_incremental;
    return requested ? json_is_true(requested) : is_cheap;
}

static const char *serialize_totals(const PassJob *job) {
    Buffer *out = buffer_new(job->handler->arena);
    json_write_open(out, '{');
    totals_write_json(job->lease->graph, out, job->handler->arena);
    json_write_close(out, '}');
    return buffer_get_string(out);
}

// Undoes the job's versions, so that the graph equals the head and can be cached. If that fails, the graph is
// discarded.
static void rollback_versions(PassJob *job) {
    for (size_t i = job->versions.count; i--;)
        if (!delta_undo(job->lease->graph, &job->versions.items[i].delta)) return;
    job->lease->version = job->head.version;
    lease_release(job->lease);
}

static bool run_step(PassJob *job, const PassStep *step, Error *error) {
    HandlerContext *handler = job->handler;
    Graph *graph = job->lease->graph;
    PassResult result;
    uint32_t next_node = (uint32_t)graph->nodes.count, next_scope = (uint32_t)graph->scopes.count;
    handler_start_step(handler, (size_t)(step - job->steps.items), job->steps.count, step->pass->name);
    MeasuredStep measured = {.step = *step};
    if (!pass_measurements_resolve(handler, &job->head, job->versions, graph, &measured)) {
        rollback_versions(job);
        return false;
    }
    if (!(job->is_dry_run ? runner_dry_run_step : runner_run_step)(
            graph, &measured.step, handler_make_sql_selector(handler), handler->arena, &result, error)) {
        if (json_array_size(result.failed_nodes))
            handler->problem_members = json_serialize_compact(
                handler->arena, json_own(handler->arena, json_pack("{sO}", "nodes", result.failed_nodes)));
        if (result.can_undo && delta_undo(graph, &result.delta)) rollback_versions(job);
        return false;
    }
    NewVersion version = {.pass = step->pass->name,
                          .params = json_serialize_compact(handler->arena, step->params),
                          .delta = result.delta,
                          .node_count = graph->node_count,
                          .duration_ms = result.duration_ms,
                          .next_node = next_node,
                          .next_scope = next_scope,
                          .revision = registry_get_revision(&builtin_passes, step->pass->name)};
    if (!delta_is_empty(&result.delta)) {
        if (!job->is_dry_run) version.measurements = pass_measurements_encode(handler, &measured);
        PUSH(handler->arena, job->versions, version);
    }
    write_step_report(job, &version, &measured, &result);
    return true;
}

static bool find_expected_head(PassJob *job) {
    return handler_find_graph(job->handler, job->handler->name, &job->head) &&
           api_check_expected_version(&job->head, job->expected, job->handler->error) &&
           preconditions_check_graph(job->handler, &job->head);
}

static bool lease_head(PassJob *job) {
    HandlerContext *handler = job->handler;
    if (!job->is_dry_run) session_lock_graph(handler->session, handler->name);
    // The head may have moved while this waited for the lock.
    TRY(find_expected_head(job) &&
        lease_acquire_version(handler->session, &job->head, job->head.version, &job->lease, handler->error));
    job->lease->version = 0;
    return true;
}

static bool run_steps(void *context, Error *error) {
    PassJob *job = context;
    Buffer *out = job->report;
    handler_enable_cancellation(job->handler);
    TRY(lease_head(job));
    const char *before = should_report_totals(job) ? serialize_totals(job) : nullptr;
    json_write_open(out, '{');
    const json_t *pipeline = json_get_field(job->body, "pipeline");
    if (pipeline) json_write_tree_field(out, "pipeline", pipeline);
    json_write_open_field(out, "passes", '[');
    EACH (step, job->steps) TRY(run_step(job, step, error));
    json_write_close(out, ']');
    if (before) {
        json_write_raw_field(out, "before", before);
        json_write_raw_field(out, "after", job->versions.count ? serialize_totals(job) : before);
    }
    if (job->verify && job->versions.count &&
        !api_verify_result(job->handler, job->verify, &job->head, job->lease->graph, out)) {
        rollback_versions(job);
        return false;
    }
    json_write_close(out, '}');
    return true;
}

static bool finish_job(PassJob *job, Run *run) {
    HandlerContext *handler = job->handler;
    run->report = buffer_get_string(job->report);
    if (job->is_dry_run) {
        cancellation_set_flag(nullptr);
        rollback_versions(job);
        handler_write_run_fields(handler, &job->head,
                                 db_record_run(handler->session, run, &job->head, "dry-run", nullptr));
    } else {
        if (!job->versions.count) rollback_versions(job);
        TRY(handler_finish_run(handler, run, &job->head, job->versions, job->lease));
    }
    json_write_members(handler->out, buffer_get_bytes(job->report));
    return true;
}

bool api_handle_passes(HandlerContext *handler) {
    PassJob job = {.handler = handler, .report = buffer_new(handler->arena)};
    const char *message = nullptr;
    Run run;
    TRY(handler_read_json_body(
        handler, STRINGS("passes", "pipeline", "expect_version", "dry_run", "totals", "verify", "message"),
        &job.body));
    TRY(handler_expand_pipeline(handler, job.body) && handler_read_steps(handler, job.body, &job.steps));
    TRY(json_read_bool_field(job.body, "dry_run", &job.is_dry_run, handler->error) &&
        json_read_bool_field(job.body, "totals", &(bool){}, handler->error));
    TRY(api_read_verify_settings(handler, job.body, &job.verify));
    TRY(handler_read_expected_version(handler, job.body, &job.expected) &&
        json_read_string_field(job.body, "message", &message, handler->error));
    json_t *record;
    TRY(request_body_make_record(job.body, handler->arena, &record, handler->error));
    TRY(find_expected_head(&job) && handler_start_run(handler, handler->name, record, message, &run));
    if (error_try(run_steps, &job, handler->error)) return finish_job(&job, &run);
    run.report = handler->problem_members;
    return handler_fail_run(handler, &run, &job.head);
}
