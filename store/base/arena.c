#include "base/arena.h"

#include <stdarg.h>
#include <stdckdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// Under AddressSanitizer a poisoned red zone follows each allocation, to detect overruns inside a block.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
constexpr size_t RED_ZONE_SIZE = 16;
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
constexpr size_t RED_ZONE_SIZE = 0;
#endif

constexpr size_t ALIGNMENT = 8;
constexpr size_t FIRST_BLOCK_SIZE = 16 << 10;
constexpr size_t HUGE_PAGE_SIZE = 2 << 20;

typedef struct Block {
    struct Block *previous;
    size_t size;
} Block;

typedef struct DeferredRelease {
    struct DeferredRelease *previous;
    ReleaseFunction *release;
    void *resource;
} DeferredRelease;

struct Arena {
    Block *block;              // the current block, and the head of the list of blocks
    char *next, *end;          // the free range of the current block
    size_t size;               // of all blocks
    DeferredRelease *deferred; // newest first
    // Allocated in advance, so that arena_defer cannot fail while it holds a resource. nullptr if that threw.
    DeferredRelease *spare;
};

void arena_throw_out_of_memory() {
    error_throw(ERROR_INTERNAL, "out of memory");
}

void *arena_check_allocation(void *allocated) {
    if (!allocated) arena_throw_out_of_memory();
    return allocated;
}

// Page faults dominate the cost of new memory, so large blocks request huge pages.
static Block *allocate_block(size_t size) {
    if (size >= HUGE_PAGE_SIZE) size = (size + HUGE_PAGE_SIZE - 1) / HUGE_PAGE_SIZE * HUGE_PAGE_SIZE;
    Block *block =
        arena_check_allocation(size >= HUGE_PAGE_SIZE ? aligned_alloc(HUGE_PAGE_SIZE, size) : malloc(size));
    if (size >= HUGE_PAGE_SIZE) madvise(block, size, MADV_HUGEPAGE);
    block->size = size;
    return block;
}

static void set_current_block(Arena *arena, Block *block) {
    arena->block = block;
    arena->next = (char *)(block + 1);
    arena->end = (char *)block + block->size;
    ASAN_POISON_MEMORY_REGION(arena->next, (size_t)(arena->end - arena->next));
}

static void grow_arena(Arena *arena, size_t requested_size) {
    // Smaller arenas share the heap's huge pages, since the kernel clears the whole of each page.
    size_t default_size =
        arena->size < HUGE_PAGE_SIZE ? MAX(arena->size / 2, FIRST_BLOCK_SIZE) : HUGE_PAGE_SIZE;
    Block *block = allocate_block(MAX(default_size, requested_size + sizeof(Block)));
    block->previous = arena->block;
    arena->size += block->size;
    set_current_block(arena, block);
}

[[noreturn]] static void throw_limit_exceeded() {
    error_throw(ERROR_TOO_LARGE, "the operation needs more than the limit of %zu GiB of memory",
                ARENA_LIMIT >> 30);
}

void *arena_alloc_raw(Arena *arena, size_t size) {
    if (size > ARENA_LIMIT) throw_limit_exceeded();
    size_t padded_size = (size + RED_ZONE_SIZE + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    if (padded_size >= (uintptr_t)arena->end - (uintptr_t)arena->next) {
        if (arena->size + padded_size > ARENA_LIMIT) throw_limit_exceeded();
        grow_arena(arena, padded_size);
    }
    void *memory = arena->next;
    arena->next += padded_size;
    ASAN_UNPOISON_MEMORY_REGION(memory, size);
    return memory;
}

void *arena_alloc(Arena *arena, size_t count, size_t size) {
    size_t total;
    if (ckd_mul(&total, count, size)) throw_limit_exceeded();
    return memset(arena_alloc_raw(arena, total), 0, total);
}

void *arena_copy(Arena *arena, const void *data, size_t size) {
    char *copy = arena_alloc_raw(arena, size + 1);
    if (size) memcpy(copy, data, size);
    copy[size] = 0;
    return copy;
}

char *arena_strdup(Arena *arena, const char *string) {
    return arena_copy(arena, string, strlen(string));
}

char *arena_printf(Arena *arena, const char *format, ...) {
    char *string = nullptr;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&string, format, arguments);
    va_end(arguments);
    return arena_defer(arena, free, length < 0 ? nullptr : string);
}

static bool allocate_spare(void *context, Error *) {
    Arena *arena = context;
    arena->spare = NEW(arena, DeferredRelease);
    return true;
}

// For an arena whose last arena_defer threw. If this allocation throws too, `resource` is released first.
static DeferredRelease *allocate_entry_or_release(Arena *arena, ReleaseFunction *release, void *resource) {
    Error error;
    if (error_try(allocate_spare, arena, &error)) return arena->spare;
    release(resource);
    error_throw(error.kind, "%s", error.message);
}

void *arena_defer(Arena *arena, ReleaseFunction *release, void *resource) {
    arena_check_allocation(resource);
    DeferredRelease *entry =
        arena->spare ? arena->spare : allocate_entry_or_release(arena, release, resource);
    *entry = (DeferredRelease){.previous = arena->deferred, .release = release, .resource = resource};
    arena->deferred = entry;
    // If the allocation throws, `spare` must not refer to an entry that is in the list.
    arena->spare = nullptr;
    arena->spare = NEW(arena, DeferredRelease);
    return resource;
}

// The first spare entry follows the Arena struct, so that arena_clear does not release it.
static DeferredRelease *get_first_spare(Arena *arena) {
    return (DeferredRelease *)(arena + 1);
}

Arena *arena_new() {
    Arena *arena = arena_check_allocation(calloc(1, sizeof(Arena) + sizeof(DeferredRelease)));
    arena->spare = get_first_spare(arena);
    return arena;
}

static void free_child(void *arena) {
    arena_free(arena);
}

Arena *arena_new_child(Arena *parent) {
    return arena_defer(parent, free_child, arena_new());
}

void arena_clear(Arena *arena) {
    for (; arena->deferred; arena->deferred = arena->deferred->previous)
        arena->deferred->release(arena->deferred->resource);
    arena->spare = get_first_spare(arena);
    Block *retained = arena->block;
    if (!retained) return;
    while (retained->previous) {
        Block *block = retained->previous;
        retained->previous = block->previous;
        free(block);
    }
    arena->size = retained->size;
    set_current_block(arena, retained);
}

void arena_free(Arena *arena) {
    if (!arena) return;
    arena_clear(arena);
    free(arena->block);
    free(arena);
}

size_t arena_get_size(const Arena *arena) {
    return arena->size;
}
