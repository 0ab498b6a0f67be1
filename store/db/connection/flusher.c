#include "db/connection/flusher.h"

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

struct Flusher {
    int descriptor;
    pthread_t thread;
    sem_t requests;
    atomic_bool is_closing;
};

static void *run_flusher_thread(void *context) {
    Flusher *flusher = context;
    while (!flusher->is_closing) {
        sem_wait(&flusher->requests);
        while (sem_trywait(&flusher->requests) == 0) continue;
        if (!flusher->is_closing) fdatasync(flusher->descriptor);
    }
    return nullptr;
}

static void stop_flusher(void *context) {
    Flusher *flusher = context;
    flusher->is_closing = true;
    flusher_signal(flusher);
    pthread_join(flusher->thread, nullptr);
}

Flusher *flusher_new(Arena *arena, int descriptor) {
    Flusher *flusher = NEW(arena, Flusher);
    flusher->descriptor = descriptor;
    sem_init(&flusher->requests, 0, 0);
    if (pthread_create(&flusher->thread, nullptr, run_flusher_thread, flusher)) arena_throw_out_of_memory();
    return arena_defer(arena, stop_flusher, flusher);
}

void flusher_signal(Flusher *flusher) {
    sem_post(&flusher->requests);
}
