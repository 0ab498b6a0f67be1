#include "api/submit_histories.h"

#include "api/preconditions.h"
#include "db/history/commit.h"
#include "formats/import_history.h"

static bool read_versions(HandlerContext *handler, const ImportHistory *history, CommitRequest *commit) {
    const GraphHead *head = &commit->head;
    Lease *base = nullptr;
    TRY(!head->id || lease_acquire_version(handler->session, head, head->version, &base, handler->error));
    commit->lease = lease_acquire_empty(handler->session);
    FreeIds free_ids = {.next_node = head->next_node, .next_scope = head->next_scope};
    ImportedVersions versions;
    TRY(import_read_history(handler->arena, history, base ? base->graph : nullptr, free_ids,
                            commit->lease->graph, &versions, handler->error));
    EACH (version, versions) {
        json_t *params = json_own(handler->arena, json_pack("{ss}", "stage_file", version->file_name));
        PUSH(handler->arena, commit->versions,
             (NewVersion){.pass = version->stage_name,
                          .params = json_serialize_compact(handler->arena, params),
                          .delta = version->delta,
                          .node_count = version->node_count,
                          .duration_ms = version->duration_ms});
    }
    return true;
}

static bool prepare_commit(HandlerContext *handler, const Run *run, const ImportHistory *history,
                           int64_t expected, CommitRequest *commit) {
    Run *graph_run = CLONE(handler->arena, run, 1);
    graph_run->graph =
        arena_printf(handler->arena, "%s%s%s", handler->name, *history->label ? "." : "", history->label);
    TRY(api_check_graph_name(graph_run->graph, handler->error));
    *commit = (CommitRequest){.run = graph_run, .head = db_get_head(handler->session, graph_run->graph)};
    // An ETag belongs to one graph, but If-None-Match protects each graph that the archive would extend.
    TRY(api_check_expected_version(&commit->head, expected, handler->error) &&
        (handler->request->if_match || preconditions_check_graph(handler, &commit->head)));
    return read_versions(handler, history, commit);
}

static void write_commit_fields(HandlerContext *handler, const CommitRequest *commit) {
    handler_write_run_fields(handler, &commit->head, commit->run_id);
    json_write_bool_field(handler->out, "changed", true);
    json_write_integer_field(handler->out, "nodes", (int64_t)LAST(commit->versions).node_count);
    json_write_integer_field(handler->out, "stages", (int64_t)commit->versions.count);
}

bool api_submit_histories(HandlerContext *handler, const Run *run, ArchiveMembers files, int64_t expected) {
    ImportHistories histories;
    TRY(import_list_histories(handler->arena, files, &histories, handler->error));
    CommitRequest *commits = NEW_ARRAY(handler->arena, CommitRequest, histories.count);
    session_lock_graph(handler->session, handler->name);
    for (size_t i = 0; i < histories.count; i++)
        TRY(prepare_commit(handler, run, &histories.items[i], expected, &commits[i]));
    GraphHead target = db_get_head(handler->session, handler->name);
    TRY(preconditions_check_graph(handler, &target));
    handler_report_other_source(handler, &commits->head);
    if (!commits->head.id) handler_set_created(handler, commits->head.name);
    if (!db_commit_all(handler->session, commits, histories.count, handler->error)) {
        preconditions_recheck_graph(handler);
        return false;
    }
    write_commit_fields(handler, commits);
    json_write_open_field(handler->out, "graphs", '[');
    for (size_t i = 0; i < histories.count; i++) {
        json_write_open(handler->out, '{');
        write_commit_fields(handler, &commits[i]);
        json_write_close(handler->out, '}');
    }
    json_write_close(handler->out, ']');
    return true;
}
