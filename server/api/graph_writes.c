// The handlers that replace, create or delete a whole graph: submit, revert, fork and delete.
#include "analysis/analysis.h"
#include "api/compare_versions.h"
#include "api/preconditions.h"
#include "api/routes.h"
#include "api/submit_histories.h"
#include "base/clock.h"

#include "formats/diff/diff.h"

#include "formats/import.h"
#include "formats/import_history.h"
#include "ir/matching/assign_ids.h"

constexpr size_t MAX_SOURCE_ID_LENGTH = 256;

static void write_change_counts(Buffer *out, ChangeCounts counts) {
    json_write_open_field(out, "stats", '{');
    json_write_integer_field(out, "added", (int64_t)counts.added);
    json_write_integer_field(out, "removed", (int64_t)counts.removed);
    json_write_integer_field(out, "changed", (int64_t)counts.changed);
    json_write_close(out, '}');
}

// Commits the lease's graph as the next version. Its ids must already be those of this history.
static bool commit_graph(HandlerContext *handler, const Run *run, GraphHead *head, Lease *lease,
                         const char *pass, const json_t *params) {
    Lease *previous = nullptr;
    TRY(!head->id || lease_acquire_version(handler->session, head, head->version, &previous, handler->error));
    NewVersion version = {
        .pass = pass,
        .params = json_serialize_compact(handler->arena, params),
        .delta = delta_compute(handler->arena, previous ? previous->graph : nullptr, lease->graph),
        .node_count = lease->graph->node_count,
        .duration_ms = clock_get_ms() - handler->started_ms};
    ChangeCounts counts = diff_count_changes(&version.delta);
    bool is_changed = !delta_is_empty(&version.delta);
    if (previous && string_equal(pass, "submit"))
        import_add_declared_origins(handler->arena, &version.delta, previous->graph);
    if (is_changed && string_equal(pass, "submit")) handler_report_other_source(handler, head);
    if (!head->id) handler_set_created(handler, head->name);
    TRY(handler_finish_run(handler, run, head, (NewVersions){&version, is_changed, 1}, lease));
    json_write_bool_field(handler->out, "changed", is_changed);
    json_write_integer_field(handler->out, "nodes", (int64_t)version.node_count);
    write_change_counts(handler->out, counts);
    return true;
}

static bool start_named_run(HandlerContext *handler, const char *graph, const char *action, json_t *params,
                            const char *message, Run *run) {
    json_t *request = json_own(handler->arena, json_pack("{sO}", action, params));
    if (message && bytes_are_valid_utf8(bytes_from_string(message)))
        json_set_field(request, "message", json_string(message));
    const char *source_id = handler->request->source_id;
    if (source_id && string_equal(action, "submit")) {
        if (strlen(source_id) > MAX_SOURCE_ID_LENGTH || !bytes_are_valid_utf8(bytes_from_string(source_id)))
            return fail(handler->error, ERROR_INVALID,
                        "Passbook-Source must be UTF-8 text of at most %zu bytes", MAX_SOURCE_ID_LENGTH);
        json_set_field(request, "source", json_string(source_id));
    }
    return handler_start_run(handler, graph, request, message, run);
}

static bool match_with_version(HandlerContext *handler, const GraphHead *head, int64_t version,
                               Graph *graph) {
    Lease *base;
    TRY(api_check_version(head, version, handler->error) &&
        lease_acquire_version(handler->session, head, version, &base, handler->error));
    matching_assign_ids(graph, base->graph,
                        (FreeIds){.next_node = head->next_node, .next_scope = head->next_scope},
                        handler->arena);
    lease_release(base);
    return true;
}

// Reads the query parameter "verify", which is JSON as in the body of a run.
static bool read_verify_query(HandlerContext *handler, const CompareSettings **settings) {
    json_t *value;
    TRY(json_parse(handler->arena, bytes_from_string(handler_get_query_string(handler, "verify", "false")),
                   &value, handler->error) ||
        fail_with_context(handler->error, "the query parameter \"verify\""));
    return api_read_verify_settings(handler, json_own(handler->arena, json_pack("{sO}", "verify", value)),
                                    settings);
}

typedef struct {
    HandlerContext *handler;
    const CompareSettings *settings;
    GraphHead base; // the version that the file is matched against
    Graph *graph;
    Buffer *report;
} SubmitVerification;

static bool compare_submitted_graph(void *context, Error *) {
    const SubmitVerification *self = context;
    handler_start_step(self->handler, 0, 1, "verify");
    return api_verify_result(self->handler, self->settings, &self->base, self->graph, self->report);
}

// Records `run` as failed unless the outputs match. Otherwise the verdict becomes its report.
static bool verify_submit(SubmitVerification verification, const GraphHead *head, Run *run) {
    HandlerContext *handler = verification.handler;
    verification.report = buffer_new(handler->arena);
    json_write_open(verification.report, '{');
    if (!error_try(compare_submitted_graph, &verification, handler->error))
        return handler_fail_run(handler, run, head);
    json_write_close(verification.report, '}');
    run->report = buffer_get_string(verification.report);
    json_write_members(handler->out, bytes_from_string(run->report));
    return true;
}

bool api_handle_submit(HandlerContext *handler) {
    int64_t expected = -1, base = -1;
    const CompareSettings *verify;
    Run run;
    TRY(handler_read_query_integer(handler, "expect_version", &expected) &&
        handler_read_query_integer(handler, "base", &base) && read_verify_query(handler, &verify));
    json_t *params =
        json_own(handler->arena, base < 0 ? json_object() : json_pack("{sI}", "base", (json_int_t)base));
    TRY(start_named_run(handler, handler->name, "submit", params,
                        handler_get_query_string(handler, "message", nullptr), &run));
    GraphHead head = db_get_head(handler->session, handler->name);
    TRY(api_check_expected_version(&head, expected, handler->error) &&
        preconditions_check_graph(handler, &head));
    if (verify && !head.id)
        return fail(handler->error, ERROR_NOT_FOUND,
                    "there is no graph \"%s\" to verify the file against; submit the original first",
                    head.name);

    Lease *lease = lease_acquire_empty(handler->session);
    Arena *scratch = arena_new_child(handler->arena);
    ArchiveMembers history_files = {};
    ImportOptions options = {.stream = handler->request->body,
                             .files = handler->request->files,
                             .spool_directory = database_get_directory(handler->database),
                             .history_files = &history_files};
    TRY(import_graph(lease->graph, options, scratch, handler->error));
    if (history_files.count && base >= 0)
        return fail(handler->error, ERROR_INVALID,
                    "a dump is appended to the head and takes no \"base\", but \"base\" is %lld",
                    (long long)base);
    if (history_files.count && verify)
        return fail(handler->error, ERROR_INVALID, "a dump cannot be run, so it takes no \"verify\"");
    if (history_files.count) return api_submit_histories(handler, &run, history_files, expected);
    analysis_infer_missing_output_types(lease->graph, scratch);
    arena_clear(scratch);

    // The lock is acquired only now, so that a long upload does not block other writers.
    session_lock_graph(handler->session, handler->name);
    head = db_get_head(handler->session, handler->name);
    TRY(api_check_expected_version(&head, expected, handler->error) &&
        ((base < 0 && !verify) || handler_find_graph(handler, handler->name, &head)));
    TRY(preconditions_check_graph(handler, &head));
    GraphHead base_head = head;
    if (base >= 0) base_head.version = base;
    TRY(!head.id || match_with_version(handler, &head, base_head.version, lease->graph));
    TRY(!verify || verify_submit(
                       (SubmitVerification){
                           .handler = handler, .settings = verify, .base = base_head, .graph = lease->graph},
                       &head, &run));
    return commit_graph(handler, &run, &head, lease, "submit", params);
}

bool api_handle_revert(HandlerContext *handler) {
    json_t *body;
    int64_t version = 0, expected;
    const char *message = nullptr;
    GraphHead head;
    Run run;
    Lease *lease;
    TRY(handler_read_json_body(handler, STRINGS("version", "expect_version", "message"), &body) &&
        json_require_field(body, "version", handler->error));
    TRY(json_read_integer_field(body, "version", &version, handler->error) &&
        handler_read_expected_version(handler, body, &expected));
    json_t *params = json_own(handler->arena, json_pack("{sI}", "version", (json_int_t)version));
    TRY(json_read_string_field(body, "message", &message, handler->error) &&
        start_named_run(handler, handler->name, "revert", params, message, &run));
    session_lock_graph(handler->session, handler->name);
    TRY(handler_find_graph(handler, handler->name, &head) &&
        api_check_expected_version(&head, expected, handler->error) &&
        api_check_version(&head, version, handler->error) && preconditions_check_graph(handler, &head));
    return lease_acquire_version(handler->session, &head, version, &lease, handler->error) &&
           commit_graph(handler, &run, &head, lease, "revert", params);
}

bool api_handle_fork(HandlerContext *handler) {
    json_t *body;
    const char *name = "", *message = nullptr;
    GraphHead source;
    Run run;
    Lease *lease;
    TRY(handler_read_json_body(handler, STRINGS("name", "version", "message"), &body) &&
        json_require_field(body, "name", handler->error));
    TRY(json_read_string_field(body, "name", &name, handler->error) &&
        api_check_graph_name(name, handler->error) && handler_find_graph(handler, handler->name, &source));
    int64_t version = source.version;
    TRY(json_read_integer_field(body, "version", &version, handler->error) &&
        api_check_version(&source, version, handler->error));
    json_t *params =
        json_own(handler->arena, json_pack("{sssI}", "graph", handler->name, "version", (json_int_t)version));
    TRY(json_read_string_field(body, "message", &message, handler->error) &&
        start_named_run(handler, name, "fork", params, message, &run));
    session_lock_graph(handler->session, name);
    GraphHead head = db_get_head(handler->session, name);
    if (head.id) return fail(handler->error, ERROR_CONFLICT, "the graph \"%s\" exists already", name);
    // The source may have changed while this waited for the lock.
    GraphHead current_source = db_get_head(handler->session, handler->name);
    TRY(preconditions_check_graph(handler, &source) && preconditions_check_graph(handler, &current_source));
    return lease_acquire_version(handler->session, &source, version, &lease, handler->error) &&
           commit_graph(handler, &run, &head, lease, "fork", params);
}

bool api_handle_delete(HandlerContext *handler) {
    int64_t expected = -1, id;
    GraphHead head;
    Run run;
    session_lock_graph(handler->session, handler->name);
    TRY(handler_read_query_integer(handler, "expect_version", &expected) &&
        handler_find_graph(handler, handler->name, &head) &&
        api_check_expected_version(&head, expected, handler->error) &&
        preconditions_check_graph(handler, &head));
    json_t *params = json_own(handler->arena, json_pack("{sI}", "versions", (json_int_t)head.version));
    TRY(start_named_run(handler, handler->name, "delete", params,
                        handler_get_query_string(handler, "message", nullptr), &run));
    if (!db_delete_graph(handler->session, &run, &head, &id, handler->error)) {
        preconditions_recheck_graph(handler);
        return false;
    }
    json_write_string_field(handler->out, "graph", handler->name);
    json_write_integer_field(handler->out, "run", id);
    return true;
}
