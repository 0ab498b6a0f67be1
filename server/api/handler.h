// The context in which a handler (see routes.h) executes one request, and the helpers that handlers share. A
// helper that returns false has set `handler->error`.
//
// A handler that changes a graph calls handler_start_run, and then handler_finish_run or handler_fail_run.
#pragma once

#include "api/request_body.h"
#include "base/json_read.h"
#include "base/json_write.h"
#include "db/query/listing.h"
#include "manager/selection.h"

constexpr int MAX_GRAPH_NAME_LENGTH = 128;
constexpr int MAX_MESSAGE_LENGTH = 4096;
constexpr int DEFAULT_PAGE_SIZE = 100;

struct HandlerContext {
    const Request *request;      // the request being handled
    Response *response;          // has the status 200 unless the handler sets another
    Arena *arena;                // lives until the response has been sent, or the handler fails
    Database *database;          // shared by all requests
    Session *session;            // nullptr on a route with ROUTE_STATIC
    const char *name, *id;       // the path parameters; empty if the route has none
    Buffer *out;                 // an open JSON object: the response body, unless the handler sets one
    double started_ms;           // by clock_get_ms
    Error *error;                // receives the handler's failure
    const char *problem_members; // a JSON object that extends the failure's problem document, or nullptr
};

// Adds a response header. `key` and `value` are not copied.
void handler_add_header(HandlerContext *handler, const char *key, const char *value);
// Sets a response body that replaces `handler->out`. `body` is not copied.
void handler_set_response_body(HandlerContext *handler, const char *media_type, Bytes body);
// Sets the status 201, and a Location header with the URL of `graph`.
void handler_set_created(HandlerContext *handler, const char *graph);
// Parses the request body. Unless `keys` is nullptr, it must be an object with no other keys than those.
[[nodiscard]] bool handler_read_json_body(HandlerContext *handler, const char *const *keys, json_t **body);
// Returns the query parameter `key`, or `default_value` if it is absent.
const char *handler_get_query_string(const HandlerContext *handler, const char *key,
                                     const char *default_value);
// Reads the query parameter `key` as a non-negative integer. Leaves `*value` unchanged if it is absent.
[[nodiscard]] bool handler_read_query_integer(const HandlerContext *handler, const char *key, int64_t *value);
// Reads the query parameters "after" and "limit".
[[nodiscard]] bool handler_read_page(const HandlerContext *handler, int64_t default_limit, Page *page);
// As handler_read_page, for a list whose keys are integers.
[[nodiscard]] bool handler_read_numbered_page(const HandlerContext *handler, int64_t default_limit,
                                              Page *page);
// Parses the path parameter {id}.
[[nodiscard]] bool handler_read_path_id(const HandlerContext *handler, int64_t *id);

// Fails unless `name` is a valid name for a graph or a pipeline.
[[nodiscard]] bool api_check_graph_name(const char *name, Error *error);
// Looks up the head of the graph `name`. Fails with ERROR_NOT_FOUND if there is no such graph.
[[nodiscard]] bool handler_find_graph(HandlerContext *handler, const char *name, GraphHead *head);
// Fails with ERROR_NOT_FOUND unless the graph at `head` has `version`.
[[nodiscard]] bool api_check_version(const GraphHead *head, int64_t version, Error *error);
// Reads the query parameter `key`, or takes `default_value`, and checks that the graph has that version.
[[nodiscard]] bool handler_read_query_version(const HandlerContext *handler, const GraphHead *head,
                                              const char *key, int64_t default_value, int64_t *version);
// Fails with ERROR_CONFLICT unless `head` is at version `expected`. A negative `expected` accepts any
// version.
[[nodiscard]] bool api_check_expected_version(const GraphHead *head, int64_t expected, Error *error);
// Reads "expect_version" from `body`. Sets `*expected` to -1 if it is absent.
[[nodiscard]] bool handler_read_expected_version(const HandlerContext *handler, const json_t *body,
                                                 int64_t *expected);
// Fails if `actor`, which may be nullptr, is too long or not UTF-8.
[[nodiscard]] bool api_check_actor(const char *actor, Error *error);
// Fails if the commit `message`, which may be nullptr, is too long or not UTF-8.
[[nodiscard]] bool api_check_message(const char *message, Error *error);
// Returns the request's actor, or "anonymous".
const char *handler_get_actor(const HandlerContext *handler);
// Initialises the audit record `run`, and notifies the service. `request` is stored as compact JSON.
[[nodiscard]] bool handler_start_run(HandlerContext *handler, const char *graph, const json_t *request,
                                     const char *message, Run *run);
// Makes cancellation points observe the request's flag, until handler_finish_run or handler_fail_run.
void handler_enable_cancellation(HandlerContext *handler);
// Reports that step `index` (from 0) of `count` starts, and enables cancellation. A cancellation point.
void handler_start_step(HandlerContext *handler, size_t index, size_t count, const char *pass);
// Records `run` as failed or cancelled, with `handler->error` as the reason. Returns false.
[[nodiscard]] bool handler_fail_run(HandlerContext *handler, const Run *run, const GraphHead *head);
// Writes "other_source" if the request has a Passbook-Source and the last submit to `head` had another, or
// none.
void handler_report_other_source(HandlerContext *handler, const GraphHead *head);
// Writes "graph", "version" and "run".
void handler_write_run_fields(HandlerContext *handler, const GraphHead *head, int64_t id);
// Commits `versions`, or records an unchanged run if there are none, and calls handler_write_run_fields.
[[nodiscard]] bool handler_finish_run(HandlerContext *handler, const Run *run, GraphHead *head,
                                      NewVersions versions, Lease *lease);

// Returns the evaluator of {"sql": …} selections, whose views are restricted to the graph in the path.
const SqlSelector *handler_make_sql_selector(HandlerContext *handler);
