#include "db/connection/full_disk.h"

#include "base/stream.h"
#include "db/connection/replica.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

// A byte of the database file that SQLite does not lock.
static constexpr off_t CHECKPOINT_LOCK_OFFSET = 0;

// Returns -1 if the file does not exist.
static off_t get_file_size(Arena *arena, const char *path, const char *suffix) {
    struct stat status;
    return stat(arena_printf(arena, "%s%s", path, suffix), &status) ? -1 : status.st_size;
}

static bool has_log_files(Arena *arena, const char *path) {
    return get_file_size(arena, path, "-wal") >= 0 && get_file_size(arena, path, "-shm") >= 0;
}

bool full_disk_caused_error(const Connection *connection) {
    int code = sqlite3_extended_errcode(connection->sqlite);
    if (code != SQLITE_CANTOPEN)
        return code == SQLITE_FULL || code == SQLITE_IOERR_SHMOPEN || code == SQLITE_IOERR_SHMSIZE;
    const char *path = sqlite3_db_filename(connection->sqlite, "main");
    return path && !has_log_files(connection->arena, path);
}

const char *full_disk_prepare_read(Arena *arena, const char *path) {
    if (!has_log_files(arena, path)) {
        // SQLite's locks are in the -shm file, so checkpoints are excluded by a separate file lock.
        int descriptor = arena_own_file(arena, open(path, O_RDONLY | O_CLOEXEC));
        struct flock lock = {.l_type = F_RDLCK, .l_start = CHECKPOINT_LOCK_OFFSET, .l_len = 1};
        if (descriptor < 0 || fcntl(descriptor, F_OFD_SETLK, &lock))
            error_throw(ERROR_INTERNAL, "cannot lock %s: %s", path, strerror(errno));
        // The log is tested after both locks are held: while it is empty, no checkpoint is in progress.
        const char *immutable_uri = replica_lock(arena, path);
        if (get_file_size(arena, path, "-wal") <= 0) return immutable_uri;
    }
    // SQLite indexes the log in memory, and takes the read lock that excludes checkpoints.
    return connection_make_uri(arena, path, "readonly_shm=1");
}

bool full_disk_blocks_checkpoint(int descriptor) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = CHECKPOINT_LOCK_OFFSET, .l_len = 1};
    return fcntl(descriptor, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK;
}
