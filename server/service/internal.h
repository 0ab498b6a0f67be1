// The state and functions that the files of the service share. Other layers include service.h instead.
#pragma once

#include "api/handler.h"
#include "db/access/idempotency.h"
#include "service/service.h"

#include <pthread.h>

// The status that is logged if the client disconnects before it gets a response.
constexpr int STATUS_CLIENT_CLOSED = 499;

typedef struct Metrics Metrics;

struct Service {
    Database *database;      // outlives the service
    ServiceOptions options;  // as given to service_open
    pthread_mutex_t lock;    // guards the fields below, and the last fields of each RequestState
    pthread_cond_t changed;  // signalled when a request gets a run id or a response, or ends
    Metrics *metrics;        // counters by route
    RequestState *requests;  // the open requests, linked by `next`
    int job_counts[2];       // indexed by route_is_write
    atomic_bool is_draining; // service_drain has been called
};

struct RequestState {
    Progress progress;  // first, so that its callback can cast it to the RequestState
    Service *service;   // the owner
    Request *request;   // belongs to the transport
    const Route *route; // nullptr if there is none
    bool is_unauthenticated, has_token, can_write; // set by request_check_access
    Arena *arena;                                  // belongs to the thread that handles the request
    IdempotencyRecord *idempotency_record;         // if the request has acquired an Idempotency-Key
    int64_t recorded_run_id; // the run recorded as running, which the request must finish

    // For a request that runs in the background.
    Request copy;      // outlives the transport's request
    Response response; // valid once `has_response` is set
    Error failure;     // if there is no response
    // For the log.
    double started_ms;    // by clock_get_ms
    Buffer *log_line;     // an open JSON object
    size_t log_line_size; // up to the last complete field
    int status;           // of the response
    // Under the service's lock.
    int64_t run_id;      // 0 until the run is visible to clients
    bool is_job;         // counts in `job_counts`
    bool is_async;       // runs on a background thread
    bool has_response;   // that thread has finished
    int reference_count; // one for the connection, and one for a background thread
    RequestState *next;  // in Service.requests
};

// Returns whether `route`, which may be nullptr, changes data.
static inline bool route_is_write(const Route *route) {
    return route && !string_equal(route->method, "GET") && !(route->flags & ROUTE_READ_ONLY);
}

// Waits for `service->changed`, with the lock held. Returns false once `deadline_ms` (by clock_get_ms) has
// passed.
bool service_wait_for_change(Service *service, double deadline_ms);
// Stops counting the request as a job. May be called more than once.
void request_end_job(RequestState *state);
// Drops one reference to `state`. The last one frees it.
void request_release(RequestState *state);

// Authenticates and authorises the request, and sets its actor.
[[nodiscard]] bool request_check_access(RequestState *state, Error *error);

// Executes the request, and finishes its recorded run even on failure. Sets `*was_rejected` if the request
// failed without its handler recording a run.
Response request_run(RequestState *state, const Request *request, bool *was_rejected);
// Publishes the id of the request's run to other threads.
void request_set_run_id(RequestState *state, int64_t id);
// Returns the 202 response that refers a client to `run`, after the server has waited `wait_seconds` for it.
Response service_make_accepted_response(int64_t run, int64_t wait_seconds, Arena *arena);
// Executes the request, or replays the response of an earlier one with the same Idempotency-Key.
Response request_run_idempotently(RequestState *state, const Request *request);
// Executes the request on a new thread. Returns 202 once its run has started and `wait_seconds` have passed,
// or its response if that comes first.
Response request_run_in_background(RequestState *state, int64_t wait_seconds);

// Creates zeroed counters for every route.
Metrics *metrics_new(Arena *arena);
// Counts a finished request. Requires the service's lock.
void metrics_record_request(Metrics *metrics, const Route *route, int status, double seconds);

// Starts the request's log line.
void access_log_begin(RequestState *state, const char *peer);
// Writes the request's log line. Never blocks or throws.
void access_log_end(const RequestState *state, double milliseconds);

// Implements ServiceInterface.find_run.
bool service_find_run(const RequestState *state, int64_t id, bool should_cancel, RunProgress *snapshot);
// Implements ServiceInterface.write_metrics.
void metrics_write(const RequestState *state, Buffer *out, Arena *arena);
