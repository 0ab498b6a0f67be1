// Background runs, and runs that are recorded when they start so that clients can poll and cancel them.
#include "api/preconditions.h"
#include "base/clock.h"
#include "service/internal.h"

#include <inttypes.h>
#include <math.h>

void request_set_run_id(RequestState *state, int64_t id) {
    pthread_mutex_lock(&state->service->lock);
    state->run_id = id;
    pthread_cond_broadcast(&state->service->changed);
    pthread_mutex_unlock(&state->service->lock);
}

// If a request has several runs, only the first is recorded as running.
static void record_run_start(Progress *progress, Session *session, Run *run) {
    RequestState *state = (RequestState *)progress;
    if (state->recorded_run_id) return;
    state->recorded_run_id = run->id = db_record_run(session, run, &(GraphHead){}, "running", nullptr);
    run_pin(session, run->id);
    if (state->idempotency_record) {
        state->idempotency_record->run = run->id;
        idempotency_update_record(session, state->idempotency_record);
    }
    // This comes last, since it releases the 202 response, and a retry must then find the run.
    request_set_run_id(state, run->id);
}

Response request_run(RequestState *state, const Request *request, bool *was_rejected) {
    Database *database = state->service->database;
    if (state->is_async || state->idempotency_record) state->progress.on_start = record_run_start;
    Response response = api_handle_request(database, request, state->arena);
    *was_rejected = response.detail &&
                    (!state->recorded_run_id || run_mark_failed(session_open(database, state->arena),
                                                                state->recorded_run_id, response.detail));
    return response;
}

Response service_make_accepted_response(int64_t run, int64_t wait_seconds, Arena *arena) {
    Buffer *body = buffer_new(arena);
    json_write_open(body, '{');
    json_write_integer_field(body, "run", run);
    json_write_string_field(body, "status", "running");
    json_write_close(body, '}');
    buffer_append_char(body, '\n');
    Response response = {.status = 202,
                         .media_type = "application/json",
                         .body = stream_from_bytes(arena, buffer_get_bytes(body))};
    PUSH(arena, response.headers,
         (KeyValue){.key = "Location", .value = arena_printf(arena, "/v1/runs/%" PRId64, run)});
    const char *applied =
        wait_seconds ? arena_printf(arena, "respond-async, wait=%" PRId64, wait_seconds) : "respond-async";
    PUSH(arena, response.headers, (KeyValue){.key = "Preference-Applied", .value = applied});
    PUSH(arena, response.headers, (KeyValue){.key = "Vary", .value = "Prefer"});
    return response;
}

static const char *copy_optional_string(Arena *arena, const char *string) {
    return string ? arena_strdup(arena, string) : nullptr;
}

// The transport frees its request once the response has been sent.
static bool copy_request(RequestState *state, Error *error) {
    const Request *original = state->request;
    Arena *arena = state->arena;
    Bytes body;
    TRY(request_body_read(original, arena, &body, error));
    state->copy = (Request){.method = state->route->method,
                            .path = copy_optional_string(arena, original->path),
                            .body = stream_from_bytes(arena, body),
                            .actor = copy_optional_string(arena, original->actor),
                            .if_match = copy_optional_string(arena, original->if_match),
                            .if_none_match = copy_optional_string(arena, original->if_none_match),
                            .progress = original->progress,
                            .state = state,
                            .service = original->service,
                            .idempotency_key = copy_optional_string(arena, original->idempotency_key)};
    EACH (argument, original->query)
        PUSH(arena, state->copy.query,
             (KeyValue){copy_optional_string(arena, argument->key),
                        copy_optional_string(arena, argument->value)});
    return true;
}

static bool run_copied_request(void *context, Error *) {
    RequestState *state = context;
    state->response = request_run_idempotently(state, &state->copy);
    return true;
}

static void *run_background_thread(void *context) {
    RequestState *state = context;
    (void)error_try(run_copied_request, state, &state->failure);
    request_end_job(state);
    pthread_mutex_lock(&state->service->lock);
    state->has_response = true;
    pthread_cond_broadcast(&state->service->changed);
    pthread_mutex_unlock(&state->service->lock);
    request_release(state);
    return nullptr;
}

// Requires the service's lock.
static bool start_thread(RequestState *state, Error *error) {
    pthread_t thread;
    if (state->progress.is_cancelled) return fail(error, ERROR_BUSY, "the server is stopping");
    state->is_async = true;
    if (pthread_create(&thread, nullptr, run_background_thread, state))
        return fail(error, ERROR_BUSY, "the server cannot start another thread");
    pthread_detach(thread);
    state->reference_count++;
    return true;
}

Response request_run_in_background(RequestState *state, int64_t wait_seconds) {
    Service *service = state->service;
    Arena *response_arena = arena_new_child(state->arena);
    Error error;
    if (!copy_request(state, &error)) return api_make_problem_response(&error, response_arena);
    double deadline = clock_get_ms() + 1e3 * (double)wait_seconds;
    pthread_mutex_lock(&service->lock);
    bool is_started = start_thread(state, &error);
    while (is_started && !state->has_response &&
           service_wait_for_change(service, state->run_id ? deadline : INFINITY))
        continue;
    int64_t run = state->has_response && wait_seconds ? 0 : state->run_id;
    pthread_mutex_unlock(&service->lock);
    if (run) return service_make_accepted_response(run, wait_seconds, response_arena);
    if (is_started && state->response.body) return state->response;
    return api_make_problem_response(is_started ? &state->failure : &error, response_arena);
}

bool service_find_run(const RequestState *state, int64_t id, bool should_cancel, RunProgress *snapshot) {
    Service *service = state->service;
    pthread_mutex_lock(&service->lock);
    RequestState *owner = service->requests;
    while (owner && !(owner->run_id == id && owner->is_job && owner->progress.on_start)) owner = owner->next;
    if (owner) {
        Progress *progress = &owner->progress;
        if (should_cancel) progress->is_cancelled = true;
        *snapshot = (RunProgress){.pass = progress->pass,
                                  .step = progress->step,
                                  .step_count = progress->step_count,
                                  .is_cancelled = progress->is_cancelled};
    }
    pthread_mutex_unlock(&service->lock);
    return owner;
}
