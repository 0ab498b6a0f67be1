// A bump allocator: create an arena, allocate from it, and release everything at once with arena_clear or
// arena_free. Allocation never returns nullptr: it throws (see error_throw). An arena also owns files, locks
// and library objects, through arena_defer. Only one thread may use an arena at a time.
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

typedef struct Arena Arena;
typedef void ReleaseFunction(void *resource);

// The maximum size of one arena in bytes, which bounds the memory of a single graph or request.
constexpr size_t ARENA_LIMIT = (size_t)8 << 30;

// Returns an empty arena, which the caller must free.
Arena *arena_new();
// Returns an arena that is freed with `parent`, and may be cleared any number of times before that.
Arena *arena_new_child(Arena *parent);
// Clears and frees `arena`, which may be nullptr.
void arena_free(Arena *arena);
// Runs the deferred release functions, newest first, and makes the memory available again.
void arena_clear(Arena *arena);
// Returns the number of bytes that the arena has reserved.
size_t arena_get_size(const Arena *arena);

// Returns zeroed memory for `count` items of `size` bytes.
void *arena_alloc(Arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
// Returns uninitialised memory, for payloads that are about to be overwritten.
void *arena_alloc_raw(Arena *arena, size_t size) __attribute__((returns_nonnull));
// Returns a copy of `data`, followed by a zero byte.
void *arena_copy(Arena *arena, const void *data, size_t size) __attribute__((returns_nonnull));
// Returns a copy of `string`.
char *arena_strdup(Arena *arena, const char *string);
// Returns the formatted string.
char *arena_printf(Arena *arena, const char *format, ...) PRINTF_LIKE(2);

// Calls release(resource) when the arena is cleared. Returns `resource`, and throws if it is nullptr, so that
// the call can wrap a library's constructor. The resource is released exactly once, also if this throws.
void *arena_defer(Arena *arena, ReleaseFunction *release, void *resource) __attribute__((returns_nonnull));
// Returns `allocated`, the result of a library's allocator. Throws if it is nullptr.
void *arena_check_allocation(void *allocated) __attribute__((returns_nonnull));
// Throws the error of a failed allocation.
[[noreturn]] void arena_throw_out_of_memory();

// Typed forms of arena_alloc and arena_copy.
#define NEW(arena, Type) ((Type *)arena_alloc(arena, 1, sizeof(Type)))
#define NEW_ARRAY(arena, Type, count) ((Type *)arena_alloc(arena, (size_t)(count), sizeof(Type)))
#define CLONE(arena, items, count) arena_copy(arena, items, (size_t)(count) * sizeof *(items))

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
// The three-way comparison of two numbers, for qsort and bsearch.
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
