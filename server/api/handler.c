#include "api/handler.h"

#include "api/preconditions.h"
#include "db/history/head_info.h"

#include <inttypes.h>

static constexpr int MAX_PAGE_SIZE = 10000;
static constexpr int MAX_ACTOR_LENGTH = 256;

void handler_add_header(HandlerContext *handler, const char *key, const char *value) {
    PUSH(handler->arena, handler->response->headers, (KeyValue){.key = key, .value = value});
}

void handler_set_response_body(HandlerContext *handler, const char *media_type, Bytes body) {
    handler->response->media_type = media_type;
    handler->response->body = stream_from_bytes(handler->arena, body);
}

void handler_set_created(HandlerContext *handler, const char *graph) {
    handler->response->status = 201;
    handler_add_header(handler, "Location", arena_printf(handler->arena, "/v1/graphs/%s", graph));
}

bool handler_read_json_body(HandlerContext *handler, const char *const *keys, json_t **body) {
    TRY(request_body_parse(handler->request, handler->arena, body, handler->error));
    return !keys || json_check_keys(*body, keys, handler->error);
}

const char *handler_get_query_string(const HandlerContext *handler, const char *key,
                                     const char *default_value) {
    EACH (argument, handler->request->query)
        if (string_equal(argument->key, key)) return argument->value;
    return default_value;
}

bool handler_read_query_integer(const HandlerContext *handler, const char *key, int64_t *value) {
    const char *string = handler_get_query_string(handler, key, nullptr);
    return !string || (string_parse_integer(string, value) && *value >= 0) ||
           fail(handler->error, ERROR_INVALID, "\"%s\" must be a non-negative integer, not \"%.100s\"", key,
                string);
}

bool handler_read_page(const HandlerContext *handler, int64_t default_limit, Page *page) {
    *page = (Page){.after = handler_get_query_string(handler, "after", nullptr), .limit = default_limit};
    TRY(handler_read_query_integer(handler, "limit", &page->limit));
    return (page->limit >= 1 && page->limit <= MAX_PAGE_SIZE) ||
           fail(handler->error, ERROR_INVALID, "\"limit\" must be from 1 to %d, not %" PRId64, MAX_PAGE_SIZE,
                page->limit);
}

bool handler_read_numbered_page(const HandlerContext *handler, int64_t default_limit, Page *page) {
    int64_t after;
    return handler_read_query_integer(handler, "after", &after) &&
           handler_read_page(handler, default_limit, page);
}

bool handler_read_path_id(const HandlerContext *handler, int64_t *id) {
    return string_parse_integer(handler->id, id) ||
           fail(handler->error, ERROR_INVALID, "the path segment \"%.100s\" is not an id", handler->id);
}

bool api_check_graph_name(const char *name, Error *error) {
    size_t size = strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-");
    // URL normalisation removes the path segments "." and "..".
    if (size && !name[size] && size <= MAX_GRAPH_NAME_LENGTH && !string_equal(name, ".") &&
        !string_equal(name, ".."))
        return true;
    return fail(error, ERROR_INVALID,
                "\"%.200s\" is not a valid name, which is 1 to %d letters, digits, '_', '.' and '-'", name,
                MAX_GRAPH_NAME_LENGTH);
}

bool handler_find_graph(HandlerContext *handler, const char *name, GraphHead *head) {
    *head = db_get_head(handler->session, name);
    return head->id || fail(handler->error, ERROR_NOT_FOUND, "there is no graph \"%.200s\"", name);
}

bool api_check_version(const GraphHead *head, int64_t version, Error *error) {
    if (version >= 1 && version <= head->version) return true;
    return fail(error, ERROR_NOT_FOUND, "the graph \"%s\" has versions 1 to %" PRId64 ", not %" PRId64,
                head->name, head->version, version);
}

bool handler_read_query_version(const HandlerContext *handler, const GraphHead *head, const char *key,
                                int64_t default_value, int64_t *version) {
    *version = default_value;
    return handler_read_query_integer(handler, key, version) &&
           api_check_version(head, *version, handler->error);
}

bool api_check_expected_version(const GraphHead *head, int64_t expected, Error *error) {
    if (expected < 0 || expected == head->version) return true;
    return fail(error, ERROR_CONFLICT,
                "expect_version is %" PRId64 ", but the graph \"%s\" is at version %" PRId64, expected,
                head->name, head->version);
}

bool handler_read_expected_version(const HandlerContext *handler, const json_t *body, int64_t *expected) {
    *expected = -1;
    TRY(json_read_integer_field(body, "expect_version", expected, handler->error));
    return *expected >= 0 || !json_get_field(body, "expect_version") ||
           fail(handler->error, ERROR_INVALID, "\"expect_version\" must not be negative, but is %" PRId64,
                *expected);
}

static bool check_audit_string(const char *field_name, const char *string, size_t max_length, Error *error) {
    if (!string || (strlen(string) <= max_length && bytes_are_valid_utf8(bytes_from_string(string))))
        return true;
    return fail(error, ERROR_INVALID, "the %s must be UTF-8 text of at most %zu bytes", field_name,
                max_length);
}

bool api_check_actor(const char *actor, Error *error) {
    return check_audit_string("actor", actor, MAX_ACTOR_LENGTH, error);
}

bool api_check_message(const char *message, Error *error) {
    return check_audit_string("message", message, MAX_MESSAGE_LENGTH, error);
}

const char *handler_get_actor(const HandlerContext *handler) {
    const char *actor = handler->request->actor;
    return actor && *actor ? actor : "anonymous";
}

bool handler_start_run(HandlerContext *handler, const char *graph, const json_t *request, const char *message,
                       Run *run) {
    *run = (Run){.graph = graph,
                 .request = json_serialize_compact(handler->arena, request),
                 .actor = handler_get_actor(handler),
                 .message = message,
                 .report = nullptr,
                 .started_ms = handler->started_ms};
    TRY(api_check_actor(run->actor, handler->error) && api_check_message(message, handler->error));
    Progress *progress = handler->request->progress;
    if (progress && progress->on_start) progress->on_start(progress, handler->session, run);
    return true;
}

void handler_enable_cancellation(HandlerContext *handler) {
    if (handler->request->progress) cancellation_set_flag(&handler->request->progress->is_cancelled);
}

void handler_start_step(HandlerContext *handler, size_t index, size_t count, const char *pass) {
    Progress *progress = handler->request->progress;
    if (!progress) return;
    progress->step_count = count;
    progress->step = index + 1;
    progress->pass = pass;
    handler_enable_cancellation(handler);
    cancellation_check();
}

bool handler_fail_run(HandlerContext *handler, const Run *run, const GraphHead *head) {
    cancellation_set_flag(nullptr);
    const Error *error = handler->error;
    db_record_run(handler->session, run, head, error->kind == ERROR_CANCELLED ? "cancelled" : "failed",
                  error->message);
    return false;
}

void handler_report_other_source(HandlerContext *handler, const GraphHead *head) {
    const char *source_id = handler->request->source_id;
    if (head->id && source_id && !head_info_has_source(handler->session, head, source_id))
        json_write_bool_field(handler->out, "other_source", true);
}

void handler_write_run_fields(HandlerContext *handler, const GraphHead *head, int64_t id) {
    json_write_string_field(handler->out, "graph", head->name);
    json_write_integer_field(handler->out, "version", head->version);
    json_write_integer_field(handler->out, "run", id);
}

bool handler_finish_run(HandlerContext *handler, const Run *run, GraphHead *head, NewVersions versions,
                        Lease *lease) {
    int64_t id;
    // The last cancellation point: a committed run must not be reported as cancelled.
    cancellation_check();
    cancellation_set_flag(nullptr);
    if (!versions.count) {
        id = db_record_run(handler->session, run, head, "unchanged", nullptr);
    } else if (!db_commit_versions(handler->session, run, head, versions, lease, &id, handler->error)) {
        if (handler->error->kind != ERROR_CONFLICT) return false;
        // The conflict of a fork concerns the new graph, not the one in the path.
        if (string_equal(head->name, handler->name)) preconditions_recheck_graph(handler);
        return handler_fail_run(handler, run, head);
    }
    // RFC 9110, section 9.3.4, forbids an ETag after a PUT whose content was transformed.
    if (!string_equal(handler->request->method, "PUT"))
        handler_add_header(handler, "ETag", preconditions_get_graph_etag(handler, head));
    handler_write_run_fields(handler, head, id);
    return true;
}
