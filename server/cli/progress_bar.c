#include "cli/progress_bar.h"

#include "base/clock.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>

#define ERASE_LINE "\r\x1b[K"

constexpr int INITIAL_DELAY_MS = 300;
constexpr int REDRAW_INTERVAL_MS = 100;

struct ProgressBar {
    InputStream stream; // wraps `body`, and counts the bytes that are read
    InputStream *body;
    _Atomic int64_t sent_bytes;
    Progress *progress; // the request's
    pthread_t thread;
    bool is_running;
    sem_t stop; // posted to end the thread
};

static size_t read_and_count_bytes(InputStream *stream, void *into, size_t size) {
    ProgressBar *bar = (ProgressBar *)stream;
    size = bar->body->read(bar->body, into, size);
    stream->failure_reason = bar->body->failure_reason;
    bar->sent_bytes += (int64_t)size;
    return size;
}

static void draw_progress(const ProgressBar *bar, double seconds) {
    const Progress *progress = bar->progress;
    const char *pass = progress->pass;
    if (string_equal(pass, "profile"))
        fprintf(stderr, ERASE_LINE "sample %zu of %zu, %.1f s", progress->step, progress->step_count,
                seconds);
    else if (pass)
        fprintf(stderr, ERASE_LINE "pass %zu of %zu: %s, %.1f s", progress->step, progress->step_count, pass,
                seconds);
    else if (bar->sent_bytes < bar->stream.size)
        fprintf(stderr, ERASE_LINE "reading: %.0f%%, %.1f s",
                100.0 * (double)bar->sent_bytes / (double)bar->stream.size, seconds);
    else
        fprintf(stderr, ERASE_LINE "working, %.1f s", seconds);
}

static void *run_redraw_loop(void *context) {
    ProgressBar *bar = context;
    double start = clock_get_ms(), next = start + INITIAL_DELAY_MS;
    bool has_drawn = false;
    for (;; has_drawn = true, next = clock_get_ms() + REDRAW_INTERVAL_MS) {
        struct timespec deadline = clock_to_timespec(next);
        if (sem_clockwait(&bar->stop, CLOCK_MONOTONIC, &deadline) == 0) break;
        draw_progress(bar, (clock_get_ms() - start) / 1e3);
    }
    if (has_drawn) fputs(ERASE_LINE, stderr);
    return nullptr;
}

void progress_bar_stop(ProgressBar *bar) {
    if (!bar->is_running) return;
    sem_post(&bar->stop);
    pthread_join(bar->thread, nullptr);
    bar->is_running = false;
}

static void release_progress_bar(void *bar) {
    progress_bar_stop(bar);
}

ProgressBar *progress_bar_start(Arena *arena, Request *request) {
    ProgressBar *bar = arena_defer(arena, release_progress_bar, NEW(arena, ProgressBar));
    bar->progress = request->progress = request->progress ? request->progress : NEW(arena, Progress);
    if (request->body) {
        bar->stream = (InputStream){.read = read_and_count_bytes, .size = request->body->size};
        bar->body = request->body;
        request->body = &bar->stream;
    }
    sem_init(&bar->stop, 0, 0);
    bar->is_running = pthread_create(&bar->thread, nullptr, run_redraw_loop, bar) == 0;
    return bar;
}
