// What a server adds to the API: tokens, a limit on concurrent jobs, background runs, idempotent retries, an
// access log and metrics. Like the API, it is independent of transport.
//
// For each request, the transport calls request_open, request_admit, request_handle and
// request_record_response.
#pragma once

#include "api/api.h"

typedef struct Service Service;

typedef struct {
    bool is_exposed;    // listens beyond loopback, so it always requires tokens
    bool is_read_only;  // rejects every write
    int max_jobs;       // the limit on concurrent writing jobs, and separately on reading jobs
    int log_descriptor; // of the access log, or -1
} ServiceOptions;

// Creates the service. Fails if an exposed server has no token. Call service_drain before `arena` is freed.
[[nodiscard]] bool service_open(Arena *arena, Database *database, ServiceOptions options, Service **result,
                                Error *error);
// Rejects new jobs, and waits for the running ones. Those that exceed `timeout_seconds` are cancelled.
void service_drain(Service *service, int timeout_seconds);

// Registers `request`, which must stay valid until `arena` is freed. The request is logged at that time.
RequestState *request_open(Service *service, Request *request, const char *peer, Arena *arena);
// Checks access, the body's `size` in bytes (-1 if unknown) and the job limit, before the body is received.
[[nodiscard]] bool request_admit(RequestState *state, int64_t size, Error *error);
// Returns whether the request was admitted to a protected route only because the server has no tokens.
bool request_is_unauthenticated(const RequestState *state);
// Executes the request. May be called on another thread than the other functions.
Response request_handle(RequestState *state);
// Records the `response` that was sent, for the access log and the metrics.
void request_record_response(RequestState *state, const Response *response);
