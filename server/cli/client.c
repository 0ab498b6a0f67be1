#include "cli/client.h"

#include "api/handler.h"
#include "cli/progress_bar.h"
#include "cli/terminal.h"
#include "db/local.h"
#include "db/memory.h"
#include "http/heap.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

constexpr int64_t MAX_UNREPORTED_BYTES = 1000 * 1000 * 1000;

const char *client_get_setting(const Client *client, Option option, const char *variable,
                               const char *default_value) {
    if (client->options.values[option]) return client->options.values[option];
    const char *value = getenv(variable);
    return value && *value ? value : default_value;
}

const char *client_get_url(const Client *client) {
    return client->options.values[OPT_DB] ? nullptr
                                          : client_get_setting(client, OPT_URL, "PASSBOOK_URL", nullptr);
}

const char *client_get_database_path(const Client *client) {
    return client_get_setting(client, OPT_DB, "PASSBOOK_DB", "passbook.db");
}

static bool is_in_memory(const Client *client) {
    return string_equal(client_get_database_path(client), MEMORY_DATABASE_PATH);
}

static bool require_database_file(const Client *client) {
    return !is_in_memory(client) || fail(client->error, ERROR_INVALID,
                                         "this command needs a database file, and " MEMORY_DATABASE_PATH
                                         " stores nothing; give a file with --db");
}

bool client_require_database(const Client *client) {
    const char *path = client_get_database_path(client);
    TRY(require_database_file(client));
    return !access(path, F_OK) || errno != ENOENT ||
           fail(client->error, ERROR_NOT_FOUND,
                "there is no database %s; submit a model to create one, or give --db or --url", path);
}

bool client_open_database(Client *client, bool may_create) {
    const char *path = client_get_database_path(client);
    TRY(may_create ? require_database_file(client) : client_require_database(client));
    return client->database ||
           database_open(client->arena, path, client->is_read_only, &client->database, client->error);
}

Request client_make_request(Client *client, const char *method, const char *path, OptionSet forwarded) {
    Request request = {
        .method = method, .path = path, .actor = client_get_setting(client, OPT_ACTOR, "USER", nullptr)};
    for (Option option = 0; option < OPTION_COUNT; option++) {
        const char *value = client->options.values[option];
        if (value && forwarded >> option & 1)
            PUSH(client->arena, request.query, (KeyValue){options_get_api_key(client->arena, option), value});
    }
    return request;
}

bool client_make_graph_path(Client *client, const char *graph, const char *suffix, const char **path) {
    *path = arena_printf(client->arena, "/v1/graphs/%s%s", graph, suffix);
    return api_check_graph_name(graph, client->error);
}

bool client_read_json(Client *client, InputStream *body, json_t **json) {
    Bytes body_bytes;
    return stream_read_all(client->arena, body, ARENA_LIMIT, "the response", &body_bytes, client->error) &&
           json_parse(client->arena, body_bytes, json, client->error);
}

void client_warn(const Client *client, const char *message) {
    Buffer *line = buffer_new(client->arena);
    buffer_append_escaped(line, bytes_from_string(message));
    fprintf(stderr, "passbook: warning: %s\n", buffer_get_string(line));
}

void client_report_default_database(const Client *client) {
    int64_t bytes = client->database ? database_get_added_weight_bytes(client->database) : 0;
    if (bytes > MAX_UNREPORTED_BYTES && !client_get_setting(client, OPT_DB, "PASSBOOK_DB", nullptr))
        client_warn(client, arena_printf(client->arena,
                                         "stored %.1f GB of weights in %s; give --db " MEMORY_DATABASE_PATH
                                         " to store nothing",
                                         (double)bytes / 1e9, client_get_database_path(client)));
}

void client_print_failed_nodes(const Client *client, const json_t *nodes, const char *message) {
    Buffer *lines = buffer_new(client->arena);
    for (size_t i = 0; i < json_array_size(nodes); i++) {
        const json_t *node = json_array_get(nodes, i);
        const char *name = json_get_string(json_get_field(node, "name"));
        if (name && !strstr(message, arena_printf(client->arena, "\"%s\"", name)))
            terminal_write_template(lines, "{op} \"{name}\": {reason}\n", node, client->arena);
    }
    fputs(buffer_get_string(lines), stderr);
}

bool client_check_response(Client *client, const Response *response) {
    if (response->status < 300) return true;
    json_t *problem = nullptr;
    ErrorKind kind = response->status == 413 ? ERROR_TOO_LARGE : ERROR_INVALID;
    // A body that is not JSON leaves `problem` unset, and the status is reported instead.
    (void)client_read_json(client, response->body, &problem);
    const char *detail = json_get_string(json_get_field(problem, "detail"));
    if (detail) client_print_failed_nodes(client, json_get_field(problem, "nodes"), detail);
    return detail ? fail(client->error, kind, "%s", detail)
                  : fail(client->error, kind, "the server responded with status %d", response->status);
}

static bool dispatch_request(Client *client, const Route *route, Request *request, Response *response) {
    if (!client_get_url(client)) {
        if (!request->body) request->body = stream_from_bytes(client->arena, bytes_from_string(""));
        if (client->database) {
            // Only a regular file has `files`.
            database_allow_exclusive_writes(client->database, request->files != nullptr);
            database_set_synced_commits(client->database, !client->defers_sync);
        }
        *response = api_handle_request(client->database, request, client->call_arena);
        return true;
    }
    bool is_polled = request->progress && route && route->flags & ROUTE_ASYNC;
    return (is_polled ? remote_poll_run : remote_send_request)(client, request, response);
}

bool client_send_request(Client *client, Request *request, InputStream **body) {
    const Route *route = api_find_route(request);
    bool needs_file = !client_get_url(client) && !(route && route->flags & ROUTE_STATIC);
    if (needs_file && !client->database) heap_prepare_for_command();
    if (needs_file && !client->database && is_in_memory(client))
        client->database = database_open_in_memory(client->arena);
    TRY(!needs_file || client->database ||
        client_open_database(client, string_equal(request->method, "PUT")));
    // Made after the database, so that it is freed before it. A database in memory refers to earlier calls.
    if (!client->call_arena || is_in_memory(client)) client->call_arena = arena_new_child(client->arena);
    arena_clear(client->call_arena);
    Response response;
    Request tracked_request = *request;
    ProgressBar *bar =
        isatty(STDERR_FILENO) ? progress_bar_start(client->call_arena, &tracked_request) : nullptr;
    bool has_response = dispatch_request(client, route, &tracked_request, &response);
    if (bar) progress_bar_stop(bar);
    TRY(has_response);
    *body = response.body;
    return client_check_response(client, &response);
}
