// The handler of `check`, and its replay of the recorded passes.
#include "api/routes.h"
#include "db/integrity/check.h"

#include "compare/measurement_codec.h"
#include "db/integrity/replay.h"
#include "db/profiles/profiles.h"
#include "ir/overlay_store.h"
#include "manager/runner.h"
#include "passes/builtin.h"

#include <stdlib.h>

typedef struct {
    HandlerContext *handler;
    CheckReport report;
    int64_t replayed_count; // versions that were reproduced and compared
    int64_t skipped_count;  // versions that another revision of their pass made
    ReplayReader *reader;
    Arena *scratch;        // cleared after each version
    const GraphHead *head; // of the graph being replayed
    int64_t version;       // being replayed
    ReplayRecord record;   // of `version`
    Lease *lease;          // the previous version, if the last replay produced it
} Replay;

static bool changes_equal(const NodeChange *a, const NodeChange *b) {
    return change_get_latest_record(a)->id == change_get_latest_record(b)->id &&
           (a->after && b->after ? node_records_equal(a->after, b->after) : a->after == b->after);
}

static bool check_deltas_equal(const Delta *stored, const Delta *actual, Error *error) {
    size_t i = 0;
    while (i < MIN(stored->nodes.count, actual->nodes.count) &&
           changes_equal(&stored->nodes.items[i], &actual->nodes.items[i]))
        i++;
    const NodeRecord *node = i < stored->nodes.count ? change_get_latest_record(&stored->nodes.items[i])
                                                     : nullptr,
                     *other = i < actual->nodes.count ? change_get_latest_record(&actual->nodes.items[i])
                                                      : nullptr;
    if (!node || (other && other->id < node->id)) node = other;
    if (node)
        return fail(error, ERROR_UNPROCESSABLE, "the result differs at node \"%.200s\" (%.60s)",
                    record_get_label(node), node->op->name);
    bool is_equal = stored->scopes.count == actual->scopes.count;
    for (i = 0; is_equal && i < actual->scopes.count; i++) {
        const ScopeChange *a = &stored->scopes.items[i], *b = &actual->scopes.items[i];
        is_equal = a->after && b->after
                       ? a->after->id == b->after->id && scope_records_equal(a->after, b->after)
                       : a->after == b->after && a->before->id == b->before->id;
    }
    return is_equal || fail(error, ERROR_UNPROCESSABLE, "the result differs in a scope");
}

static bool check_delta_since(const Replay *self, int64_t from, const Delta *actual, Error *error) {
    Delta stored;
    Graph *owner_graph = graph_new(self->scratch, nullptr);
    return db_read_delta(self->handler->session, self->head, from, self->version, owner_graph, &stored,
                         error) &&
           check_deltas_equal(&stored, actual, error);
}

static bool replay_pass(Replay *self, json_t *params, Error *error) {
    if (!self->lease) {
        TRY(replay_lease_version(self->reader, self->version - 1, &self->lease, error));
        overlay_store_attach(&self->lease->graph->weights);
    }
    Graph *graph = self->lease->graph;
    PassStep step;
    PassResult result;
    // New nodes are named after their ids, so the pass must start from the same ones.
    graph_reserve_ids(graph, self->record.next_node, self->record.next_scope);
    json_t *request =
        json_own(self->scratch, json_pack("{sssO}", "name", self->record.pass, "params", params));
    TRY(registry_parse_step(&builtin_passes, self->scratch, request, &step, error));
    Bytes recorded =
        profile_read_measurements(self->handler->session, self->head, self->version, self->scratch);
    if (recorded.size) {
        step.measurements = NEW(self->scratch, Measurements);
        TRY(measurement_codec_decode(self->scratch, recorded, MEASURE_EVERYTHING, step.measurements, error));
    }
    return runner_run_step(graph, &step, nullptr, self->scratch, &result, error) &&
           check_delta_since(self, self->version - 1, &result.delta, error);
}

static bool is_current_pass(const ReplayRecord *record) {
    return record->next_node && record->revision == registry_get_revision(&builtin_passes, record->pass);
}

// The delta spans all versions since `target`, so it is read only to name a difference.
static bool check_revert(const Replay *self, int64_t target, Error *error) {
    return replay_has_equal_rows(self->reader, target, self->version) ||
           check_delta_since(self, target, &(Delta){}, error);
}

static bool replay_version(void *context, Error *error) {
    Replay *self = context;
    cancellation_check();
    if (self->record.next_node && !is_current_pass(&self->record)) {
        self->skipped_count++;
        return true;
    }
    json_t *params;
    TRY(json_parse(self->scratch, bytes_from_string(self->record.params), &params, error));
    const json_t *target =
        string_equal(self->record.pass, "revert") ? json_get_field(params, "version") : nullptr;
    self->replayed_count += self->record.next_node || target;
    if (self->record.next_node) return replay_pass(self, params, error);
    return !target || check_revert(self, json_integer_value(target), error);
}

static bool replay_graph(Replay *self, const GraphHead *head, Arena *graph_scratch) {
    Error *error = self->handler->error;
    self->head = head;
    arena_clear(graph_scratch);
    self->reader = replay_open_reader(self->handler->session, head, graph_scratch);
    for (self->version = 2; self->version <= head->version; self->version++) {
        self->record = db_get_replay_record(self->handler->session, head, self->version);
        bool is_equal = error_try(replay_version, self, error);
        arena_clear(self->scratch);
        if (self->lease && (!is_equal || !is_current_pass(&self->record) || self->version == head->version)) {
            lease_release(self->lease);
            self->lease = nullptr;
        }
        if (is_equal) continue;
        if (db_get_head(self->handler->session, head->name).id != head->id) return true; // deleted meanwhile
        if (error->kind == ERROR_INTERNAL || error->kind == ERROR_CANCELLED) return false;
        check_report_add_problem(&self->report, head->name, self->version,
                                 "replaying %s, which Passbook %s ran: %s", self->record.pass,
                                 self->record.build, error->message);
    }
    return true;
}

// Orders problems by graph, then by version with 0 last, then in the order in which they were found.
static int compare_problems(const void *left, const void *right) {
    const CheckProblem *a = *(CheckProblem *const *)left, *b = *(CheckProblem *const *)right;
    int order = strcmp(a->graph ? a->graph : "", b->graph ? b->graph : "");
    if (order) return order;
    return a->version != b->version ? COMPARE((uint64_t)a->version - 1, (uint64_t)b->version - 1)
                                    : COMPARE(a, b);
}

static void write_problems(HandlerContext *handler, const CheckReport *report) {
    VEC(CheckProblem *) sorted = {};
    EACH (problem, report->problems) PUSH(handler->arena, sorted, problem);
    if (sorted.count) qsort(sorted.items, sorted.count, sizeof(CheckProblem *), compare_problems);
    json_write_open_field(handler->out, "problems", '[');
    EACH (problem, sorted) {
        json_write_open(handler->out, '{');
        json_write_optional_field(handler->out, "graph", (*problem)->graph);
        if ((*problem)->version) json_write_integer_field(handler->out, "version", (*problem)->version);
        json_write_string_field(handler->out, "problem", (*problem)->message);
        json_write_close(handler->out, '}');
    }
    json_write_close(handler->out, ']');
}

bool api_handle_check(HandlerContext *handler) {
    json_t *body;
    const char *graph = nullptr;
    bool replays = false;
    Replay self = {
        .handler = handler, .report = {.arena = handler->arena}, .scratch = arena_new_child(handler->arena)};
    CheckReport *report = &self.report;
    TRY(handler_read_json_body(handler, STRINGS("graph", "replay"), &body) &&
        json_read_string_field(body, "graph", &graph, handler->error) &&
        json_read_bool_field(body, "replay", &replays, handler->error));
    handler_start_step(handler, 0, 1, "check");
    db_check_integrity(handler->session, graph, report);
    TRY(!graph || report->graphs.count || report->problems.count ||
        handler_find_graph(handler, graph, &(GraphHead){}));
    Arena *graph_scratch = arena_new_child(handler->arena);
    // Altered rows may fail to load, so they are not replayed.
    if (replays && !report->problems.count)
        EACH (head, report->graphs) TRY(replay_graph(&self, head, graph_scratch));
    json_write_bool_field(handler->out, "ok", !report->problems.count);
    json_write_integer_field(handler->out, "graphs", (int64_t)report->graphs.count);
    json_write_integer_field(handler->out, "versions", report->version_count);
    json_write_integer_field(handler->out, "runs", report->run_count);
    json_write_integer_field(handler->out, "chunks", report->chunk_count);
    if (replays) {
        json_write_integer_field(handler->out, "replayed", self.replayed_count);
        json_write_integer_field(handler->out, "not_replayed", self.skipped_count);
    }
    write_problems(handler, report);
    return true;
}
