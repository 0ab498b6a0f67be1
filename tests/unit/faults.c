// The linker's --wrap intercepts Passbook's own calls, and the libraries have hooks. SQLite's I/O is
// intercepted by defining the C library's functions here.
#include "faults.h"

#include "base/json_read.h"

#include <errno.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic FaultKind armed_kind = FAULT_KIND_COUNT;
static atomic_long call_count;
static long first_failing_index;
static bool is_fault_persistent;

void fault_arm(FaultKind kind, long call_index, bool is_persistent) {
    call_count = 0;
    first_failing_index = call_index;
    is_fault_persistent = is_persistent;
    armed_kind = kind;
}

long fault_disarm() {
    armed_kind = FAULT_KIND_COUNT;
    return call_count;
}

static bool should_fail_call(FaultKind kind, int error_number) {
    if (armed_kind != kind) return false;
    long call_index = call_count++;
    if (call_index < first_failing_index || (call_index > first_failing_index && !is_fault_persistent))
        return false;
    errno = error_number;
    return true;
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
#define WRAP(name, kind, failure, parameters, arguments)                             \
    void *__real_##name parameters;                                                  \
    void *__wrap_##name parameters {                                                 \
        return should_fail_call(kind, ENOMEM) ? (failure) : __real_##name arguments; \
    }

WRAP(malloc, FAULT_HEAP, nullptr, (size_t size), (size))
WRAP(calloc, FAULT_HEAP, nullptr, (size_t count, size_t size), (count, size))
WRAP(realloc, FAULT_HEAP, nullptr, (void *old, size_t size), (old, size))
WRAP(aligned_alloc, FAULT_HEAP, nullptr, (size_t alignment, size_t size), (alignment, size))
// Any of these may be the one that needs a new block.
WRAP(arena_alloc, FAULT_ARENA, arena_check_allocation(nullptr), (Arena * arena, size_t count, size_t size),
     (arena, count, size))
WRAP(arena_alloc_raw, FAULT_ARENA, arena_check_allocation(nullptr), (Arena * arena, size_t size),
     (arena, size))
WRAP(arena_copy, FAULT_ARENA, arena_check_allocation(nullptr), (Arena * arena, const void *data, size_t size),
     (arena, data, size))

// See json_init_library.
const char *__lsan_default_suppressions() {
    return "leak:allocate_or_throw";
}

ssize_t pwrite64(int descriptor, const void *data, size_t size, off64_t offset) {
    return should_fail_call(FAULT_IO, ENOSPC) ? -1 : syscall(SYS_pwrite64, descriptor, data, size, offset);
}

ssize_t pread64(int descriptor, void *destination, size_t size, off64_t offset) {
    return should_fail_call(FAULT_IO, EIO) ? -1 : syscall(SYS_pread64, descriptor, destination, size, offset);
}

int fdatasync(int descriptor) {
    return should_fail_call(FAULT_IO, EIO) ? -1 : (int)syscall(SYS_fdatasync, descriptor);
}

int fsync(int descriptor) {
    return fdatasync(descriptor);
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

static sqlite3_mem_methods sqlite_heap;

static void *allocate_for_sqlite(int size) {
    return should_fail_call(FAULT_SQLITE_HEAP, ENOMEM) ? nullptr : sqlite_heap.xMalloc(size);
}

static void *reallocate_for_sqlite(void *old, int size) {
    return should_fail_call(FAULT_SQLITE_HEAP, ENOMEM) ? nullptr : sqlite_heap.xRealloc(old, size);
}

void faults_install() {
    sqlite3_config(SQLITE_CONFIG_GETMALLOC, &sqlite_heap);
    sqlite3_mem_methods failing = sqlite_heap;
    failing.xMalloc = allocate_for_sqlite;
    failing.xRealloc = reallocate_for_sqlite;
    sqlite3_config(SQLITE_CONFIG_MALLOC, &failing);
    json_init_library();
}
