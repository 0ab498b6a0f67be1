// Tracks the open requests, admits them as jobs, and drains them at shutdown.
#include "base/clock.h"
#include "db/access/tokens.h"
#include "service/internal.h"
#include "service/prefer.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

static constexpr int SMALL_RESPONSE_BYTES = 256 << 10;
static constexpr int MAX_WAIT_SECONDS = 60;
static constexpr int CANCEL_TIMEOUT_MS = 5000;

bool service_open(Arena *arena, Database *database, ServiceOptions options, Service **result, Error *error) {
    Arena *scratch = arena_new_child(arena);
    Session *session = session_open(database, scratch);
    if (options.is_exposed && !token_any_exists(session))
        return fail(error, ERROR_INVALID,
                    "listening beyond loopback needs a token; create one with `passbook token add NAME`");
    if (!options.is_read_only) run_recover_interrupted(session);
    arena_clear(scratch);
    *result = NEW(arena, Service);
    **result = (Service){.database = database,
                         .options = options,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .changed = PTHREAD_COND_INITIALIZER,
                         .metrics = metrics_new(arena)};
    return true;
}

bool service_wait_for_change(Service *service, double deadline_ms) {
    if (isinf(deadline_ms)) return pthread_cond_wait(&service->changed, &service->lock) == 0;
    struct timespec deadline = clock_to_timespec(deadline_ms);
    return pthread_cond_clockwait(&service->changed, &service->lock, CLOCK_MONOTONIC, &deadline) != ETIMEDOUT;
}

static bool has_background_work(const Service *service) {
    for (const RequestState *state = service->requests; state; state = state->next)
        if (state->is_async) return true;
    return false;
}

void service_drain(Service *service, int timeout_seconds) {
    pthread_mutex_lock(&service->lock);
    service->is_draining = true;
    double deadline = clock_get_ms() + 1e3 * timeout_seconds;
    while (service->requests && service_wait_for_change(service, deadline)) continue;
    for (RequestState *state = service->requests; state; state = state->next)
        state->progress.is_cancelled = true;
    deadline = clock_get_ms() + CANCEL_TIMEOUT_MS;
    while (service->job_counts[true] && service_wait_for_change(service, deadline)) continue;
    // The transport joins its own threads, but not the background threads.
    while (has_background_work(service)) service_wait_for_change(service, INFINITY);
    pthread_mutex_unlock(&service->lock);
}

void request_end_job(RequestState *state) {
    Service *service = state->service;
    pthread_mutex_lock(&service->lock);
    service->job_counts[route_is_write(state->route)] -= state->is_job;
    state->is_job = false;
    pthread_mutex_unlock(&service->lock);
}

void request_release(RequestState *state) {
    Service *service = state->service;
    pthread_mutex_lock(&service->lock);
    bool is_last = !--state->reference_count;
    pthread_mutex_unlock(&service->lock);
    if (!is_last) return;
    // The request uses the database until its arena is freed, so it stays in the list until then.
    arena_free(state->arena);
    request_end_job(state);
    pthread_mutex_lock(&service->lock);
    RequestState **link = &service->requests;
    while (*link != state) link = &(*link)->next;
    *link = state->next;
    pthread_cond_broadcast(&service->changed);
    pthread_mutex_unlock(&service->lock);
    free(state);
}

static void close_request(void *context) {
    RequestState *state = context;
    Service *service = state->service;
    double milliseconds = clock_get_ms() - state->started_ms;
    access_log_end(state, milliseconds);
    pthread_mutex_lock(&service->lock);
    metrics_record_request(service->metrics, state->route, state->status, milliseconds / 1e3);
    pthread_mutex_unlock(&service->lock);
    request_release(state);
}

static ServiceStatus get_status(const RequestState *state) {
    return (ServiceStatus){.is_draining = state->service->is_draining,
                           .can_write = state->can_write,
                           .has_token = state->has_token};
}

static const ServiceInterface service_interface = {
    .get_status = get_status, .find_run = service_find_run, .write_metrics = metrics_write};

RequestState *request_open(Service *service, Request *request, const char *peer, Arena *arena) {
    Buffer *line = buffer_new(arena);
    RequestState *state = arena_check_allocation(malloc(sizeof *state));
    *state = (RequestState){.service = service,
                            .request = request,
                            .route = api_find_route(request),
                            .started_ms = clock_get_ms(),
                            .log_line = line,
                            .status = STATUS_CLIENT_CLOSED,
                            .reference_count = 1};
    pthread_mutex_lock(&service->lock);
    state->next = service->requests;
    service->requests = state;
    pthread_mutex_unlock(&service->lock);
    arena_defer(arena, close_request, state);
    state->arena = arena_new();
    request->progress = &state->progress;
    request->state = state;
    request->service = &service_interface;
    access_log_begin(state, peer);
    return state;
}

static bool start_job(RequestState *state, Error *error) {
    Service *service = state->service;
    int *job_count = &service->job_counts[route_is_write(state->route)];
    pthread_mutex_lock(&service->lock);
    bool is_draining = service->is_draining,
         is_admitted = !is_draining && *job_count < service->options.max_jobs;
    *job_count += state->is_job = is_admitted;
    pthread_mutex_unlock(&service->lock);
    if (is_draining) return fail(error, ERROR_BUSY, "the server is stopping");
    return is_admitted ||
           fail(error, ERROR_BUSY, "the server is busy with the limit of %d jobs", service->options.max_jobs);
}

bool request_admit(RequestState *state, int64_t size, Error *error) {
    TRY(request_check_access(state, error) && api_admit_request(state->request, size, error));
    return !state->route || state->route->flags & ROUTE_LIGHTWEIGHT || start_job(state, error);
}

bool request_is_unauthenticated(const RequestState *state) {
    return state->is_unauthenticated;
}

Response request_handle(RequestState *state) {
    Preferences preferences = prefer_parse_header(state->request->prefer);
    if (preferences.respond_async && state->route && state->route->flags & ROUTE_ASYNC)
        return request_run_in_background(state, MIN(preferences.wait_seconds, MAX_WAIT_SECONDS));
    Response response = request_run_idempotently(state, state->request);
    // A large response is generated while it is sent, so it remains a job. After a small one, the client's
    // next request must find a free job slot.
    if (response.body->size >= 0 && response.body->size <= SMALL_RESPONSE_BYTES) request_end_job(state);
    return response;
}
