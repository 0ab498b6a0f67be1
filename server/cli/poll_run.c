// Starts a run on a server asynchronously and polls it, so that a terminal can show its progress and Ctrl-C
// can cancel it.
#include "api/handler.h"
#include "base/digest.h"
#include "cli/client.h"

#include <signal.h>
#include <unistd.h>

constexpr int POLL_INTERVAL_MS = 150;

static volatile sig_atomic_t is_interrupted;

static void handle_interrupt(int) {
    is_interrupted = true;
}

static void update_progress(Client *client, Progress *progress, const json_t *run_progress) {
    Buffer *pass = buffer_new(client->call_arena);
    if (!json_get_field(run_progress, "pass")) return;
    buffer_append_escaped(pass, json_get_bytes(json_get_field(run_progress, "pass")));
    progress->step = (size_t)json_integer_value(json_get_field(run_progress, "step"));
    progress->step_count = (size_t)json_integer_value(json_get_field(run_progress, "steps"));
    progress->pass = buffer_get_string(pass);
}

static bool await_run(Client *client, const char *path, Progress *progress) {
    Client poller = *client;
    poller.arena = poller.call_arena = arena_new_child(client->call_arena);
    Request poll = client_make_request(client, "GET", path, 0),
            cancel = client_make_request(client, "POST", arena_printf(client->arena, "%s/cancel", path), 0);
    for (;; arena_clear(poller.arena), usleep(1000 * POLL_INTERVAL_MS)) {
        Response response;
        json_t *run;
        TRY(!is_interrupted || remote_send_request(&poller, &cancel, &response));
        is_interrupted = false;
        TRY(remote_send_request(&poller, &poll, &response) && client_check_response(&poller, &response) &&
            client_read_json(&poller, response.body, &run));
        const char *message = json_get_string(json_get_field(run, "error"));
        if (message) {
            client_print_failed_nodes(client, json_get_field(json_get_field(run, "report"), "nodes"),
                                      message);
            return fail(client->error, ERROR_INVALID, "%s", message);
        }
        if (!string_equal(json_get_string(json_get_field(run, "status")), "running")) return true;
        update_progress(client, progress, json_get_field(run, "progress"));
    }
}

bool remote_poll_run(Client *client, Request *request, Response *response) {
    Arena *arena = client->call_arena;
    Bytes body;
    json_t *accepted;
    TRY(request_body_read(request, arena, &body, client->error));
    Digest key = digest_generate_random();
    request->idempotency_key = arena_strdup(arena, digest_to_hex(&key).string);
    request->prefer = "respond-async, wait=1";
    request->body = stream_from_bytes(arena, body);
    // A second SIGINT has the default action, and terminates the program.
    sigaction(SIGINT, &(struct sigaction){.sa_handler = handle_interrupt, .sa_flags = (int)SA_RESETHAND},
              nullptr);
    TRY(remote_send_request(client, request, response));
    if (response->status == 202) {
        TRY(client_read_json(client, response->body, &accepted));
        TRY(await_run(
            client, arena_printf(arena, "/v1/runs/%lld", json_integer_value(json_get_field(accepted, "run"))),
            request->progress));
        // Repeating the request with the same idempotency key returns the response of the finished run.
        request->prefer = nullptr;
        request->body = stream_from_bytes(arena, body);
        TRY(remote_send_request(client, request, response));
    }
    signal(SIGINT, SIG_DFL);
    return true;
}
