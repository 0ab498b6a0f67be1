#include "http/upload.h"

#include <pthread.h>

constexpr size_t RING_BYTES = 1 << 20;

struct Upload {
    InputStream stream;
    char *ring;
    TryFunction *consume;
    void *context;
    pthread_t thread;
    bool is_running, succeeded;
    Error error;
    pthread_mutex_t lock;              // guards what follows; the bytes themselves are copied outside it
    pthread_cond_t state_changed;      // signalled when a counter or a flag changes
    size_t pushed_bytes, pulled_bytes; // totals since the start
    bool is_ended, is_aborted,
        is_consumer_done; // the body is complete; it never will be; the consumer returned
};

// A wakeup costs more than a copy, so the producer is woken only when half of the ring is free.
static void advance_counter(Upload *upload, size_t *counter, size_t size) {
    pthread_mutex_lock(&upload->lock);
    *counter += size;
    bool should_signal =
        counter == &upload->pushed_bytes || upload->pushed_bytes - upload->pulled_bytes <= RING_BYTES / 2;
    pthread_mutex_unlock(&upload->lock);
    if (should_signal) pthread_cond_signal(&upload->state_changed);
}

static void set_flag(Upload *upload, bool *flag) {
    pthread_mutex_lock(&upload->lock);
    *flag = true;
    pthread_cond_broadcast(&upload->state_changed);
    pthread_mutex_unlock(&upload->lock);
}

static size_t read_upload(InputStream *stream, void *into, size_t size) {
    Upload *upload = (Upload *)stream;
    pthread_mutex_lock(&upload->lock);
    while (upload->pushed_bytes == upload->pulled_bytes && !upload->is_ended && !upload->is_aborted)
        pthread_cond_wait(&upload->state_changed, &upload->lock);
    size_t start = upload->pulled_bytes % RING_BYTES,
           available_bytes = upload->is_aborted ? 0 : upload->pushed_bytes - upload->pulled_bytes;
    if (upload->is_aborted) stream->failure_reason = "the connection was closed";
    pthread_mutex_unlock(&upload->lock);
    size = MIN(size, MIN(available_bytes, RING_BYTES - start));
    memcpy(into, upload->ring + start, size);
    advance_counter(upload, &upload->pulled_bytes, size);
    return size;
}

void upload_push(Upload *upload, Bytes bytes) {
    while (bytes.size) {
        pthread_mutex_lock(&upload->lock);
        while (upload->pushed_bytes - upload->pulled_bytes == RING_BYTES && !upload->is_consumer_done)
            pthread_cond_wait(&upload->state_changed, &upload->lock);
        size_t start = upload->pushed_bytes % RING_BYTES,
               free_bytes =
                   upload->is_consumer_done ? 0 : RING_BYTES - (upload->pushed_bytes - upload->pulled_bytes);
        pthread_mutex_unlock(&upload->lock);
        if (!free_bytes) return;
        size_t size = MIN(bytes.size, MIN(free_bytes, RING_BYTES - start));
        memcpy(upload->ring + start, bytes.data, size);
        advance_counter(upload, &upload->pushed_bytes, size);
        bytes = (Bytes){bytes.data + size, bytes.size - size};
    }
}

static void *run_consumer(void *context) {
    Upload *upload = context;
    upload->succeeded = error_try(upload->consume, upload->context, &upload->error);
    set_flag(upload, &upload->is_consumer_done);
    return nullptr;
}

static void stop_consumer(Upload *upload, bool *flag) {
    if (!upload->is_running) return;
    set_flag(upload, flag);
    pthread_join(upload->thread, nullptr);
    upload->is_running = false;
}

static void abort_upload(void *context) {
    Upload *upload = context;
    stop_consumer(upload, &upload->is_aborted);
}

Upload *upload_new(Arena *arena, int64_t size) {
    Upload *upload = NEW(arena, Upload);
    *upload = (Upload){.stream = {.read = read_upload, .size = size},
                       .ring = arena_alloc_raw(arena, RING_BYTES),
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .state_changed = PTHREAD_COND_INITIALIZER};
    return arena_defer(arena, abort_upload, upload);
}

InputStream *upload_get_stream(Upload *upload) {
    return &upload->stream;
}

void upload_start(Upload *upload, TryFunction *consume, void *context) {
    upload->consume = consume;
    upload->context = context;
    if (pthread_create(&upload->thread, nullptr, run_consumer, upload)) arena_throw_out_of_memory();
    upload->is_running = true;
}

bool upload_finish(Upload *upload, Error *error) {
    stop_consumer(upload, &upload->is_ended);
    *error = upload->error;
    return upload->succeeded;
}
