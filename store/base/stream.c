#include "base/stream.h"

#include "base/file_range.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

constexpr size_t MAX_READ_SIZE = 256 << 10;

// Yields `head`, then the contents of `rest`.
typedef struct {
    InputStream stream;
    Bytes head;
    InputStream *rest; // may be nullptr
} PrefixedStream;

static size_t read_prefixed_stream(InputStream *stream, void *destination, size_t size) {
    PrefixedStream *self = (PrefixedStream *)stream;
    if (self->head.size) {
        size = MIN(size, self->head.size);
        memcpy(destination, self->head.data, size);
        self->head = (Bytes){self->head.data + size, self->head.size - size};
        return size;
    }
    if (!self->rest) return 0;
    size = self->rest->read(self->rest, destination, size);
    stream->failure_reason = self->rest->failure_reason;
    return size;
}

static InputStream *create_prefixed_stream(Arena *arena, Bytes head, InputStream *rest) {
    PrefixedStream *self = NEW(arena, PrefixedStream);
    *self = (PrefixedStream){
        .stream = {.read = read_prefixed_stream, .size = rest ? rest->size : (int64_t)head.size},
        .head = head,
        .rest = rest};
    return &self->stream;
}

InputStream *stream_from_bytes(Arena *arena, Bytes bytes) {
    return create_prefixed_stream(arena, bytes, nullptr);
}

InputStream *stream_peek(Arena *arena, InputStream *stream, size_t size, Bytes *head) {
    char *data = arena_alloc(arena, size + 1, 1);
    *head = (Bytes){data, stream_read_fully(stream, data, size)};
    return create_prefixed_stream(arena, *head, stream);
}

typedef struct {
    InputStream stream;
    int descriptor;
    int64_t offset, remaining_bytes;
} FileStream;

static size_t read_file_stream(InputStream *stream, void *destination, size_t size) {
    FileStream *self = (FileStream *)stream;
    ssize_t read_size;
    do {
        read_size = stream->size < 0 ? read(self->descriptor, destination, size)
                                     : pread(self->descriptor, destination,
                                             MIN(size, (size_t)self->remaining_bytes), self->offset);
    } while (read_size < 0 && errno == EINTR);
    if (read_size < 0) {
        stream->failure_reason = strerror(errno);
        return 0;
    }
    self->offset += read_size;
    self->remaining_bytes -= read_size;
    return (size_t)read_size;
}

InputStream *stream_from_file(Arena *arena, int descriptor, int64_t offset, int64_t size) {
    FileStream *self = NEW(arena, FileStream);
    *self = (FileStream){.stream = {.read = read_file_stream, .size = size},
                         .descriptor = descriptor,
                         .offset = offset,
                         .remaining_bytes = size};
    return &self->stream;
}

bool stream_skip_file_range(InputStream *stream, size_t size, FilePosition *start) {
    if (stream->read == read_prefixed_stream) {
        const PrefixedStream *prefixed = (PrefixedStream *)stream;
        return !prefixed->head.size && prefixed->rest && stream_skip_file_range(prefixed->rest, size, start);
    }
    MATCH(stream->read == read_file_stream && stream->size >= 0);
    FileStream *self = (FileStream *)stream;
    MATCH(size <= (size_t)self->remaining_bytes);
    *start = (FilePosition){.descriptor = self->descriptor, .offset = self->offset};
    self->offset += (int64_t)size;
    self->remaining_bytes -= (int64_t)size;
    return true;
}

const char *file_get_temp_directory() {
    const char *directory = getenv("TMPDIR");
    return directory && *directory ? directory : "/var/tmp";
}

size_t stream_read_fully(InputStream *stream, void *destination, size_t size) {
    size_t total_size = 0, read_size = 1;
    while (total_size < size && read_size) {
        read_size = stream->read(stream, (char *)destination + total_size, size - total_size);
        total_size += read_size;
    }
    return total_size;
}

bool stream_read_all(Arena *arena, InputStream *stream, size_t limit, const char *subject, Bytes *contents,
                     Error *error) {
    Buffer *buffer = buffer_new(arena);
    bool is_too_large = stream->size > (int64_t)limit;
    for (size_t chunk_size = 4096, read_size = 1; read_size && !is_too_large;
         chunk_size = MIN(2 * chunk_size, MAX_READ_SIZE)) {
        read_size = stream->read(stream, buffer_extend(buffer, chunk_size), chunk_size);
        buffer->size -= chunk_size - read_size;
        is_too_large = buffer->size > limit;
    }
    if (is_too_large)
        return fail(error, ERROR_TOO_LARGE, "%s is over the limit of %zu MiB", subject, limit >> 20);
    if (stream->failure_reason)
        return fail(error, ERROR_INVALID, "%s could not be read: %s", subject, stream->failure_reason);
    *contents = (Bytes){buffer_get_string(buffer), buffer->size};
    return true;
}

bool stream_copy_to_file(InputStream *stream, int descriptor, int64_t *copied_bytes, Error *error) {
    char chunk[MAX_READ_SIZE];
    // Full, aligned writes get large pages in the kernel's page cache.
    for (size_t size = sizeof chunk; size == sizeof chunk;) {
        size = stream_read_fully(stream, chunk, sizeof chunk);
        for (size_t offset = 0; offset < size;) {
            ssize_t written = write(descriptor, chunk + offset, size - offset);
            if (written < 0 && errno != EINTR)
                return fail(error, ERROR_INTERNAL, "cannot write the file: %s", strerror(errno));
            offset += (size_t)MAX(written, 0);
        }
        *copied_bytes += (int64_t)size;
    }
    return !stream->failure_reason || fail(error, ERROR_INVALID, "%s", stream->failure_reason);
}

static void close_file(void *descriptor) {
    close(*(int *)descriptor);
}

int arena_own_file(Arena *arena, int descriptor) {
    if (descriptor >= 0) arena_defer(arena, close_file, CLONE(arena, &descriptor, 1));
    return descriptor;
}

typedef struct TempFile TempFile;
struct TempFile {
    const char *path;
    _Atomic(TempFile *) next;
};

// The signal handler reads this list. Only the command line's main thread modifies it.
static _Atomic(TempFile *) temp_files;

// Unlike remove(), this is async-signal-safe.
static void remove_path(const char *path) {
    if (unlink(path)) rmdir(path);
}

static void remove_temp_files_and_raise(int signal_number) {
    for (const TempFile *file = temp_files; file; file = file->next) remove_path(file->path);
    raise(signal_number);
}

static void remove_temp_file(void *context) {
    TempFile *file = context;
    remove_path(file->path);
    _Atomic(TempFile *) *link = &temp_files;
    while (*link != file) link = &(*link)->next;
    *link = file->next;
}

void arena_own_temp_file(Arena *arena, char *path) {
    static constexpr int termination_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    TempFile *file = NEW(arena, TempFile);
    *file = (TempFile){.path = path, .next = temp_files};
    temp_files = file;
    arena_defer(arena, remove_temp_file, file);
    for (size_t i = 0; i < COUNT_OF(termination_signals); i++) {
        struct sigaction action;
        if (sigaction(termination_signals[i], nullptr, &action) || action.sa_handler != SIG_DFL) continue;
        action = (struct sigaction){.sa_handler = remove_temp_files_and_raise, .sa_flags = (int)SA_RESETHAND};
        sigaction(termination_signals[i], &action, nullptr);
    }
}
