// The pool of child processes for users' SQL. They are started on demand and reused for later queries.
#include "base/child_process.h"
#include "base/json_write.h"
#include "db/internal.h"
#include "db/query/user_sql.h"

#include <semaphore.h>
#include <unistd.h>

static constexpr int MAX_WORKER_COUNT = 8;

struct SqlWorkers {
    const char *path;
    sem_t free_slots;     // limits the concurrent queries to MAX_WORKER_COUNT
    pthread_mutex_t lock; // guards `idle` and `idle_count`
    ChildProcess idle[MAX_WORKER_COUNT];
    size_t idle_count;
};

static void stop_idle_workers(void *context) {
    SqlWorkers *workers = context;
    while (workers->idle_count) child_stop(&workers->idle[--workers->idle_count]);
}

SqlWorkers *sql_workers_new(Arena *arena, const char *path) {
    SqlWorkers *workers = NEW(arena, SqlWorkers);
    *workers = (SqlWorkers){.path = path, .lock = PTHREAD_MUTEX_INITIALIZER};
    sem_init(&workers->free_slots, 0, MAX_WORKER_COUNT);
    return arena_defer(arena, stop_idle_workers, workers);
}

typedef struct {
    SqlWorkers *workers;
    ChildProcess worker;
    Arena *arena;
    Bytes request, *response;
    bool has_response;
} WorkerQuery;

static bool send_request(const WorkerQuery *self) {
    return self->worker.pid && child_send(&self->worker, stream_from_bytes(self->arena, self->request));
}

static bool execute_query(void *context, Error *error) {
    WorkerQuery *self = context;
    // An idle child may have been killed from outside.
    if (!send_request(self)) {
        child_stop(&self->worker);
        TRY(child_start(&self->worker, SQL_WORKER_COMMAND, self->workers->path, environ, error));
        send_request(self);
    }
    bool succeeded = child_await_response(&self->worker, self->arena, self->response, error);
    self->has_response = true;
    if (succeeded || self->worker.pid) return succeeded;
    if (!child_has_timed_out(&self->worker)) return fail_with_context(error, "the query");
    return fail(error, ERROR_UNPROCESSABLE, "the query ran past the time limit, which is at most %d seconds",
                SQL_MAX_TIMEOUT_MS / 1000);
}

bool user_sql_run(Session *session, const json_t *request, Bytes *response, Error *error) {
    session_require_rows(session);
    SqlWorkers *workers = session->database->sql_workers;
    Buffer *request_json = buffer_new(session->arena);
    json_write_tree(request_json, request);
    WorkerQuery self = {.workers = workers,
                        .arena = session->arena,
                        .request = buffer_get_bytes(request_json),
                        .response = response};
    while (sem_wait(&workers->free_slots)) continue;
    pthread_mutex_lock(&workers->lock);
    if (workers->idle_count) self.worker = workers->idle[--workers->idle_count];
    pthread_mutex_unlock(&workers->lock);
    bool succeeded = error_try(execute_query, &self, error);
    if (!self.has_response || writer_is_read_only(session->database->writer)) child_stop(&self.worker);
    pthread_mutex_lock(&workers->lock);
    if (self.worker.pid) workers->idle[workers->idle_count++] = self.worker;
    pthread_mutex_unlock(&workers->lock);
    sem_post(&workers->free_slots);
    return succeeded;
}
