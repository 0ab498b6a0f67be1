#include "executor/streams.h"

#include "base/vec.h"

#include <pthread.h>
#include <stdlib.h>

// Bounds the memory of the queues when the host runs ahead, as in a loop with a known trip count.
constexpr uint64_t MAX_QUEUED_TASKS = 4096;
constexpr uint64_t NO_WAITER = UINT64_MAX;

typedef struct {
    Streams *owner;
    Arena *scratch;
    StreamTask *first, *last;
    uint64_t enqueued_count, completed_count;
    uint64_t awaited_count; // the lowest completed_count that a thread waits for, or NO_WAITER
    pthread_cond_t has_task, has_progressed;
    pthread_t thread;
    bool has_thread;
} Stream;

struct Streams {
    pthread_mutex_t mutex; // guards the queues, the counts and the fields below
    bool is_stopping, has_failed;
    Error error; // valid if `has_failed`
    RandomGenerator *random;
    size_t advance_percent; // the probability that a stream advances when nothing waits for it
    size_t count;
    Stream *items;
};

RandomGenerator random_generator_new(uint64_t seed) {
    // The multiplication spreads consecutive seeds over the state.
    uint64_t bits = seed * 0x9e3779b97f4a7c15;
    return (RandomGenerator){
        {(unsigned short)(bits >> 16), (unsigned short)(bits >> 32), (unsigned short)(bits >> 48)}};
}

size_t random_generator_choose_index(RandomGenerator *random, size_t limit) {
    return (size_t)(erand48(random->state) * (double)limit);
}

static void run_first_task(Stream *stream);

// The caller holds the mutex. Without threads, this runs only the tasks that `position` depends on.
static void wait_for_position(Streams *streams, StreamPosition position) {
    Stream *stream = &streams->items[position.stream];
    while (stream->completed_count < position.task_count) {
        if (streams->random) {
            run_first_task(stream);
            continue;
        }
        stream->awaited_count = MIN(stream->awaited_count, position.task_count);
        pthread_cond_wait(&stream->has_progressed, &streams->mutex);
    }
}

static bool run_task(void *context, Error *error) {
    Stream *stream = context;
    return stream->first->run(stream->first, stream->scratch, error);
}

// The caller holds the mutex, which is released while the task runs.
static void run_first_task(Stream *stream) {
    Streams *streams = stream->owner;
    StreamTask *task = stream->first;
    Error error;
    wait_for_position(streams, task->dependency);
    bool is_skipped = !task->run || streams->has_failed;
    pthread_mutex_unlock(&streams->mutex);
    bool has_succeeded = is_skipped || error_try(run_task, stream, &error);
    arena_clear(stream->scratch);
    pthread_mutex_lock(&streams->mutex);
    if (!has_succeeded && !streams->has_failed) streams->error = error;
    streams->has_failed |= !has_succeeded;
    stream->first = task->next;
    task->release(task);
    if (++stream->completed_count < stream->awaited_count) return;
    stream->awaited_count = NO_WAITER;
    pthread_cond_broadcast(&stream->has_progressed);
}

static void *run_stream_thread(void *context) {
    Stream *stream = context;
    Streams *streams = stream->owner;
    pthread_mutex_lock(&streams->mutex);
    while (!streams->is_stopping) {
        if (stream->first)
            run_first_task(stream);
        else
            pthread_cond_wait(&stream->has_task, &streams->mutex);
    }
    pthread_mutex_unlock(&streams->mutex);
    return nullptr;
}

static void stop_streams(void *context) {
    Streams *streams = context;
    streams_reset(streams);
    pthread_mutex_lock(&streams->mutex);
    streams->is_stopping = true;
    pthread_mutex_unlock(&streams->mutex);
    EACH (stream, *streams) {
        pthread_cond_signal(&stream->has_task);
        if (stream->has_thread) pthread_join(stream->thread, nullptr);
    }
}

Streams *streams_new(Arena *arena, size_t count, RandomGenerator *random) {
    static const size_t advance_percents[] = {0, 30, 80};
    Streams *streams = NEW(arena, Streams);
    *streams = (Streams){.mutex = PTHREAD_MUTEX_INITIALIZER,
                         .random = random,
                         .count = count,
                         .items = NEW_ARRAY(arena, Stream, count)};
    if (random)
        streams->advance_percent =
            advance_percents[random_generator_choose_index(random, COUNT_OF(advance_percents))];
    EACH (stream, *streams)
        *stream = (Stream){.owner = streams,
                           .scratch = arena_new_child(arena),
                           .awaited_count = NO_WAITER,
                           .has_task = PTHREAD_COND_INITIALIZER,
                           .has_progressed = PTHREAD_COND_INITIALIZER};
    return arena_defer(arena, stop_streams, streams);
}

void streams_enqueue_task(Streams *streams, size_t index, StreamTask *task) {
    Stream *stream = &streams->items[index];
    // A thread starts with its first task, since a plan may leave stream numbers unused.
    if (!streams->random && !stream->has_thread) {
        stream->has_thread = !pthread_create(&stream->thread, nullptr, run_stream_thread, stream);
        if (!stream->has_thread) {
            task->release(task);
            error_throw(ERROR_INTERNAL, "cannot start the thread of stream %zu", index);
        }
    }
    task->next = nullptr;
    pthread_mutex_lock(&streams->mutex);
    bool was_empty = !stream->first;
    *(was_empty ? &stream->first : &stream->last->next) = task;
    stream->last = task;
    if (++stream->enqueued_count - stream->completed_count > MAX_QUEUED_TASKS)
        wait_for_position(streams, (StreamPosition){index, stream->enqueued_count - MAX_QUEUED_TASKS / 2});
    pthread_mutex_unlock(&streams->mutex);
    if (was_empty) pthread_cond_signal(&stream->has_task);
}

StreamPosition streams_get_end(const Streams *streams, size_t stream) {
    return (StreamPosition){stream, streams->items[stream].enqueued_count};
}

bool streams_synchronize(Streams *streams, size_t stream, Error *error) {
    pthread_mutex_lock(&streams->mutex);
    wait_for_position(streams, streams_get_end(streams, stream));
    bool has_failed = streams->has_failed;
    if (has_failed) *error = streams->error;
    pthread_mutex_unlock(&streams->mutex);
    return !has_failed;
}

bool streams_synchronize_all(Streams *streams, Error *error) {
    for (size_t stream = 0; stream < streams->count; stream++)
        TRY(streams_synchronize(streams, stream, error));
    return true;
}

void streams_reset(Streams *streams) {
    pthread_mutex_lock(&streams->mutex);
    streams->has_failed = true;
    for (size_t stream = 0; stream < streams->count; stream++)
        wait_for_position(streams, streams_get_end(streams, stream));
    streams->has_failed = false;
    pthread_mutex_unlock(&streams->mutex);
}

void streams_advance_randomly(Streams *streams) {
    if (!streams->random) return;
    pthread_mutex_lock(&streams->mutex);
    while (random_generator_choose_index(streams->random, 100) < streams->advance_percent) {
        Stream *chosen = nullptr;
        size_t busy_count = 0;
        EACH (stream, *streams)
            if (stream->first && !random_generator_choose_index(streams->random, ++busy_count))
                chosen = stream;
        if (!chosen) break;
        run_first_task(chosen);
    }
    pthread_mutex_unlock(&streams->mutex);
}
