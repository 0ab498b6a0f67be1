// Idempotency-Key: a repeated write takes effect once, and gets the response of the first attempt.
#include "api/preconditions.h"
#include "service/internal.h"

static constexpr int MAX_KEY_LENGTH = 255;
static constexpr int BODY_PREFIX_BYTES = 64 << 10;

// A request body that is hashed while it is read, since it may be too large to buffer.
typedef struct {
    InputStream stream; // first, so that its callback can cast it
    InputStream *inner;
    Hasher hasher;
} HashedBody;

typedef struct {
    RequestState *state;
    Request request;
    Session *session;
    HashedBody *body;
    IdempotencyRecord record;
    Response response;
} Attempt;

static size_t read_hashed_body(InputStream *stream, void *destination, size_t size) {
    HashedBody *self = (HashedBody *)stream;
    size = self->inner->read(self->inner, destination, size);
    hasher_update(&self->hasher, destination, size);
    stream->failure_reason = self->inner->failure_reason;
    return size;
}

static Bytes finish_body_hash(const Attempt *attempt) {
    char rest[BODY_PREFIX_BYTES];
    while (read_hashed_body(&attempt->body->stream, rest, sizeof rest)) continue;
    Digest digest = hasher_finish(&attempt->body->hasher);
    return bytes_copy(attempt->state->arena, HASH_KEY(digest));
}

static void hash_string(Hasher *hasher, const char *string) {
    hasher_update(hasher, string ? string : "", string ? strlen(string) + 1 : 1);
}

// Computes the digests of the key and of the request. Each actor has a separate key space.
static void compute_request_digests(Attempt *attempt) {
    Arena *arena = attempt->state->arena;
    Request *request = &attempt->request;
    Hasher key = hasher_new(), request_hasher = hasher_new();
    Bytes prefix;
    hash_string(&key, request->actor);
    hash_string(&key, request->idempotency_key);
    hash_string(&request_hasher, request->method);
    hash_string(&request_hasher, request->path);
    EACH (argument, request->query) {
        hash_string(&request_hasher, argument->key);
        hash_string(&request_hasher, argument->value);
    }
    if (preconditions_are_present(request)) {
        hash_string(&request_hasher, request->if_match);
        hash_string(&request_hasher, request->if_none_match);
    }
    InputStream *body = stream_peek(arena, request->body, BODY_PREFIX_BYTES, &prefix);
    hasher_update(&request_hasher, prefix.data, prefix.size);
    attempt->record =
        (IdempotencyRecord){.key = hasher_finish(&key), .request = hasher_finish(&request_hasher)};
    attempt->body = NEW(arena, HashedBody);
    *attempt->body = (HashedBody){
        .stream = {.read = read_hashed_body, .size = body->size}, .inner = body, .hasher = hasher_new()};
    request->body = &attempt->body->stream;
}

static bool replay_response(Attempt *attempt, const IdempotencyRecord *stored, Error *error) {
    RequestState *state = attempt->state;
    if (!bytes_equal(HASH_KEY(stored->request), HASH_KEY(attempt->record.request)) ||
        (stored->body.size && !bytes_equal(stored->body, finish_body_hash(attempt))))
        return fail(error, ERROR_UNPROCESSABLE,
                    "the Idempotency-Key \"%.200s\" was used for a different request",
                    attempt->request.idempotency_key);
    if (stored->status)
        attempt->response =
            (Response){.status = stored->status,
                       .media_type = stored->status < 400 ? "application/json" : PROBLEM_MEDIA_TYPE,
                       .body = stream_from_bytes(state->arena, stored->response)};
    else if (state->is_async && stored->run)
        attempt->response = service_make_accepted_response(stored->run, 0, state->arena);
    else
        return fail(error, ERROR_BUSY, "another process is still working on the Idempotency-Key \"%.200s\"",
                    attempt->request.idempotency_key);
    PUSH(state->arena, attempt->response.headers, (KeyValue){.key = "Idempotent-Replayed", .value = "true"});
    request_set_run_id(state, stored->run);
    return true;
}

// Returns false after a rejection or a system error, which a retry need not repeat, so that the key is
// released. The error is then in `attempt->response`.
static bool run_first_attempt(void *context, Error *error) {
    Attempt *attempt = context;
    RequestState *state = attempt->state;
    Response *response = &attempt->response;
    bool was_rejected;
    state->idempotency_record = &attempt->record;
    *response = request_run(state, &attempt->request, &was_rejected);
    if (was_rejected || response->status >= 500) return false;
    attempt->record.body = finish_body_hash(attempt);
    attempt->record.status = response->status;
    TRY(stream_read_all(state->arena, response->body, ARENA_LIMIT, "the response", &attempt->record.response,
                        error));
    response->body = stream_from_bytes(state->arena, attempt->record.response);
    idempotency_update_record(attempt->session, &attempt->record);
    return true;
}

static bool run_or_replay_request(void *context, Error *error) {
    Attempt *attempt = context;
    RequestState *state = attempt->state;
    size_t size = strlen(attempt->request.idempotency_key);
    if (!size || size > MAX_KEY_LENGTH)
        return fail(error, ERROR_INVALID, "an Idempotency-Key must have from 1 to %d bytes, not %zu",
                    MAX_KEY_LENGTH, size);
    compute_request_digests(attempt);
    IdempotencyRecord stored = {.key = attempt->record.key};
    if (state->is_async && idempotency_find_record(attempt->session, &stored) && stored.run)
        return replay_response(attempt, &stored, error);
    // A retry that arrives during the first attempt waits for it. The space keeps the lock's name distinct
    // from every graph's.
    session_lock_graph(attempt->session,
                       arena_printf(state->arena, "key %s", digest_to_hex(&stored.key).string));
    while (!idempotency_acquire_key(attempt->session, &attempt->record))
        if (idempotency_find_record(attempt->session, &stored))
            return replay_response(attempt, &stored, error);
    if (error_try(run_first_attempt, attempt, error)) return true;
    idempotency_release_key(attempt->session, &attempt->record);
    return attempt->response.detail;
}

Response request_run_idempotently(RequestState *state, const Request *request) {
    if (!request->idempotency_key || !route_is_write(state->route))
        return request_run(state, request, &(bool){false});
    Attempt attempt = {
        .state = state, .request = *request, .session = session_open(state->service->database, state->arena)};
    Error error;
    bool has_response = error_try(run_or_replay_request, &attempt, &error);
    session_unlock_graph(attempt.session);
    return has_response ? attempt.response : api_make_problem_response(&error, state->arena);
}
