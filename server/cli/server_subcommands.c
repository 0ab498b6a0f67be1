// The subcommands that run a server, query its state and manage its access tokens.
#include "api/handler.h"
#include "base/suggest.h"
#include "cli/requests.h"
#include "cli/terminal.h"
#include "db/access/tokens.h"
#include "http/heap.h"
#include "http/server.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

constexpr int DEFAULT_MAX_JOBS = 32;
constexpr int MAX_JOBS_LIMIT = 100;
constexpr int DEFAULT_DRAIN_SECONDS = 60;
constexpr int MAX_DRAIN_SECONDS = 86400;
constexpr int DEFAULT_IDLE_TIMEOUT_SECONDS = 120;
constexpr int MAX_IDLE_TIMEOUT_SECONDS = 86400;

static bool read_integer_option(Client *client, Option option, int min, int max, int *value) {
    int64_t number = *value;
    if (client_get_option(client, option) &&
        !(string_parse_integer(client_get_option(client, option), &number) && number >= min && number <= max))
        return fail(client->error, ERROR_INVALID, "--%s must be from %d to %d, not \"%.200s\"",
                    option_table[option].name, min, max, client_get_option(client, option));
    *value = (int)number;
    return true;
}

static bool read_listener(Client *client, const char *listen, Listener *listener) {
    const char *certificate = client_get_option(client, OPT_TLS_CERT),
               *key = client_get_option(client, OPT_TLS_KEY);
    if (!certificate != !key)
        return fail(client->error, ERROR_INVALID, "--tls-cert and --tls-key must be given together");
    TRY(!key || (options_read_file(client->arena, certificate, &listener->certificate, client->error) &&
                 options_read_file(client->arena, key, &listener->key, client->error)));
    listener->idle_timeout_seconds = DEFAULT_IDLE_TIMEOUT_SECONDS;
    TRY(read_integer_option(client, OPT_IDLE_TIMEOUT, 1, MAX_IDLE_TIMEOUT_SECONDS,
                            &listener->idle_timeout_seconds));
    return address_parse(client->arena, listen, &listener->address, client->error);
}

// Blocked before any thread starts, so that only sigwait sees them.
static sigset_t block_stop_signals() {
    sigset_t stop_signals;
    sigemptyset(&stop_signals);
    sigaddset(&stop_signals, SIGINT);
    sigaddset(&stop_signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
    signal(SIGPIPE, SIG_IGN);
    return stop_signals;
}

static bool run_serve_command(Client *client) {
    const char *listen =
        client_get_option(client, OPT_LISTEN) ? client_get_option(client, OPT_LISTEN) : "127.0.0.1:7277";
    Listener listener = {};
    Service *service;
    int port, received_signal, drain_timeout_seconds = DEFAULT_DRAIN_SECONDS;
    TRY(read_listener(client, listen, &listener));
    ServiceOptions options = {.is_exposed = !address_is_loopback(&listener.address),
                              .is_read_only = client_get_option(client, OPT_READ_ONLY),
                              .max_jobs = DEFAULT_MAX_JOBS,
                              .log_descriptor = client_get_option(client, OPT_QUIET) ? -1 : STDERR_FILENO};
    TRY(read_integer_option(client, OPT_MAX_JOBS, 1, MAX_JOBS_LIMIT, &options.max_jobs) &&
        read_integer_option(client, OPT_DRAIN, 0, MAX_DRAIN_SECONDS, &drain_timeout_seconds));
    sigset_t stop_signals = block_stop_signals();
    heap_prepare_for_serving();
    client->is_read_only = options.is_read_only;
    TRY(client_open_database(client, !options.is_read_only) &&
        service_open(client->arena, client->database, options, &service, client->error));
    TRY(options.is_read_only || database_prepare_for_serving(client->database, client->error));
    TRY(http_start_server(client->arena, service, &listener, &port, client->error) ||
        fail_with_context(client->error, "cannot listen on %s", listen));
    printf("Passbook is listening on %s://%.*s:%d\n", listener.key.data ? "https" : "http",
           (int)(strrchr(listen, ':') - listen), listen, port);
    fflush(stdout);
    sigwait(&stop_signals, &received_signal);
    // A second signal ends the process at once, which is as safe as a crash.
    pthread_sigmask(SIG_UNBLOCK, &stop_signals, nullptr);
    service_drain(service, drain_timeout_seconds);
    return true;
}

static void format_tokens(Buffer *out, const json_t *response, Arena *arena) {
    terminal_write_list(out, response, "tokens", STRINGS("name", "access", "created_at", "revoked_at"),
                        arena);
}

// There is no route for this, because a token must not be sufficient to create another.
static bool run_token_command(Client *client) {
    enum TokenAction { ADD, REVOKE, LIST };
    size_t action;
    const char *secret;
    TRY(suggestion_find_name(client_get_argument(client, 0), STRINGS("add", "revoke", "list"), "action",
                             &action, client->error));
    if (client->options.arguments.count != (action == LIST ? 1 : 2))
        return fail(client->error, ERROR_INVALID, "usage: passbook token add NAME, revoke NAME or list");
    if (client_get_url(client))
        return fail(client->error, ERROR_INVALID, "tokens are managed on the database file; give --db");
    TRY(client_open_database(client, action == ADD));
    Session *session = session_open(client->database, client->arena);
    if (action == LIST)
        return client_print_response(client, stream_from_bytes(client->arena, token_list_all(session)),
                                     format_tokens, STDOUT_FILENO);
    const char *name = client_get_argument(client, 1);
    if (action == REVOKE) return token_revoke(session, name, client->error);
    if (!*name) return fail(client->error, ERROR_INVALID, "a token needs a name");
    TRY(api_check_actor(name, client->error) &&
        token_add(session, (Token){.name = name, .can_write = !client_get_option(client, OPT_READ_ONLY)},
                  &secret, client->error));
    Bytes line = bytes_from_string(arena_printf(client->arena, "%s\n", secret));
    return client_print_response(client, stream_from_bytes(client->arena, line), nullptr, STDOUT_FILENO) ||
           fail_with_context(client->error, "cannot print the secret, so revoke the token \"%.200s\"", name);
}

static bool run_cancel_command(Client *client) {
    const char *path;
    TRY(client_make_id_path(client, "/v1/runs", client_get_argument(client, 0), &path));
    Request request = client_make_request(client, "POST", arena_printf(client->arena, "%s/cancel", path), 0);
    return client_call_and_print(client, &request, format_fields, STDOUT_FILENO);
}

static bool run_whoami_command(Client *client) {
    return client_send_get(client, "/v1/session", 0, format_fields);
}

static bool run_health_command(Client *client) {
    return client_send_get(client, "/v1/health", 0, format_fields);
}

static bool run_metrics_command(Client *client) {
    return client_send_get(client, "/metrics", 0, nullptr);
}

static bool run_openapi_command(Client *client) {
    return client_send_get(client, "/v1/openapi.json", 0, nullptr);
}

const Subcommand server_subcommands[] = {
    {"serve", "", "serve the HTTP API and the browser page", 0, 0,
     WITH(DB) | WITH(LISTEN) | WITH(TLS_CERT) | WITH(TLS_KEY) | WITH(READ_ONLY) | WITH(MAX_JOBS) |
         WITH(DRAIN) | WITH(IDLE_TIMEOUT) | WITH(QUIET),
     run_serve_command},
    {"token", "ACTION [NAME]", "add, revoke or list access tokens", 1, 2,
     WITH(DB) | WITH(JSON) | WITH(READ_ONLY), run_token_command},
    {"cancel", "ID", "cancel a run that is in progress on a server", 1, 1, READ_OPTIONS, run_cancel_command},
    {"whoami", "", "show the current actor and access level", 0, 0, READ_OPTIONS, run_whoami_command},
    {"health", "", "check that the server or database responds", 0, 0, READ_OPTIONS, run_health_command},
    {"metrics", "", "print the Prometheus metrics", 0, 0, READ_OPTIONS, run_metrics_command},
    {"openapi", "", "print the API's OpenAPI document", 0, 0, READ_OPTIONS, run_openapi_command},
    {},
};
