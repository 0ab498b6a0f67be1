#include "http/heap.h"

#include <malloc.h>
#include <stdlib.h>
#include <sys/mman.h>

constexpr int RESERVED_BYTES = 30 << 20;
constexpr size_t PAGE_BYTES = 4096;

// Grows the heap by RESERVED_BYTES of huge pages, and faults in the first `prefault_bytes`.
static void reserve_heap(size_t prefault_bytes) {
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 2 * RESERVED_BYTES);
    char *block = aligned_alloc(PAGE_BYTES, RESERVED_BYTES);
    if (!block) return;
    madvise(block, RESERVED_BYTES, MADV_HUGEPAGE);
    for (size_t offset = 0; offset < prefault_bytes; offset += PAGE_BYTES)
        ((volatile char *)block)[offset] = 0;
    free(block);
}

void heap_prepare_for_command() {
    reserve_heap(0);
}

void heap_prepare_for_serving() {
    // Each connection has a new thread, which would otherwise get its own heap and fault its pages in.
    mallopt(M_ARENA_MAX, 1);
    reserve_heap(RESERVED_BYTES);
}
