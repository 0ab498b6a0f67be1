// Makes API calls for the command line: in this process on a database file, or over HTTP. A subcommand builds
// a Request with client_make_request() and sends it with client_send_request(). Failures are reported in the
// client's `error`.
#pragma once

#include "api/api.h"
#include "cli/options.h"

typedef struct {
    Arena *arena;          // lives as long as the subcommand
    Options options;       // the parsed command line
    Database *database;    // opened by the first call that needs it
    Arena *call_arena;     // holds the last response
    bool is_read_only;     // opens `database` read-only
    bool defers_sync;      // a local commit becomes durable only with that of a later request
    bool found_difference; // makes the exit status 1
    Error *error;          // receives the failure of any call
} Client;

// Returns the value of `option`, else of the environment variable `variable`, else `default_value`.
const char *client_get_setting(const Client *client, Option option, const char *variable,
                               const char *default_value);
// Returns the server's URL, or nullptr if the client uses a database file.
const char *client_get_url(const Client *client);
// Returns --db, else $PASSBOOK_DB, else "passbook.db".
const char *client_get_database_path(const Client *client);
// Fails if the database file does not exist.
[[nodiscard]] bool client_require_database(const Client *client);
// Opens `database` if it is not open. Without `may_create`, a missing file is an error, so that a mistyped
// path creates no empty database.
[[nodiscard]] bool client_open_database(Client *client, bool may_create);
// Returns a request whose query has each of the `forwarded` options that was given.
Request client_make_request(Client *client, const char *method, const char *path, OptionSet forwarded);
// Sets `*path` to the route `suffix` of `graph`. Fails on an invalid name, which could change the route.
[[nodiscard]] bool client_make_graph_path(Client *client, const char *graph, const char *suffix,
                                          const char **path);
// Sends `request`, and fails like client_check_response(). `*body` is valid until the next request.
[[nodiscard]] bool client_send_request(Client *client, Request *request, InputStream **body);
// Prints `message` on standard error, with control characters escaped.
void client_warn(const Client *client, const char *message);
// Warns if the command has added more than 1 GB to a database that the user did not name.
void client_report_default_database(const Client *client);
// Fails with the problem's "detail" unless the status is a success.
[[nodiscard]] bool client_check_response(Client *client, const Response *response);
// Reads `body` to its end and parses it as JSON.
[[nodiscard]] bool client_read_json(Client *client, InputStream *body, json_t **json);

// Sends `request` over HTTP. The response lives in the client's call_arena.
[[nodiscard]] bool remote_send_request(Client *client, Request *request, Response *response);
// Like remote_send_request(), for a run: polls its progress, and cancels it on SIGINT.
[[nodiscard]] bool remote_poll_run(Client *client, Request *request, Response *response);
// Prints on standard error those of a failed run's `nodes` that its error `message` had no room to name.
void client_print_failed_nodes(const Client *client, const json_t *nodes, const char *message);
