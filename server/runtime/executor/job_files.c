#include "executor/job_files.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

bool job_read_arrays(Arena *arena, const char *path, NpzArrays *arrays, Error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return fail(error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    bool has_read = npz_read_arrays(arena, stream_from_file(arena, descriptor, 0, -1), arrays, error);
    close(descriptor);
    return has_read || fail_with_context(error, "%s", path);
}

bool job_write_file(const char *path, InputStream *contents, Error *error) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0) return fail(error, ERROR_INVALID, "cannot write %s: %s", path, strerror(errno));
    bool is_written = stream_copy_to_file(contents, descriptor, &(int64_t){}, error);
    // A network file system may report a failed write only here.
    if (close(descriptor) && is_written) is_written = fail(error, ERROR_INVALID, "%s", strerror(errno));
    return is_written || fail_with_context(error, "cannot write %s", path);
}

bool job_read_text(Arena *arena, const char *path, Bytes *text, Error *error) {
    int descriptor = arena_own_file(arena, open(path, O_RDONLY | O_CLOEXEC));
    if (descriptor < 0) return fail(error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    return stream_read_all(arena, stream_from_file(arena, descriptor, 0, -1), ARENA_LIMIT, path, text, error);
}
