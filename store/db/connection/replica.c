#include "db/connection/replica.h"

#include "base/stream.h"
#include "db/connection/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

// The bytes that SQLite locks, which are part of its file format.
static constexpr int PENDING_BYTE = 0x40000000;
static constexpr int SHARED_FIRST = PENDING_BYTE + 2;
static constexpr int SHARED_SIZE = 510;
static constexpr int MAX_WAIT_COUNT = 100;
static constexpr int WAIT_MICROSECONDS = 1000;

bool replica_detect(Arena *arena, const char *path) {
    return access(arena_printf(arena, "%s-txid", path), F_OK) == 0;
}

static bool has_pending_update(int descriptor) {
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = PENDING_BYTE, .l_len = 1};
    return fcntl(descriptor, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

const char *replica_lock(Arena *arena, const char *path) {
    int descriptor = arena_own_file(arena, open(path, O_RDONLY | O_CLOEXEC));
    // A pending update has priority, so that overlapping requests do not starve it. The wait is bounded,
    // since the update may itself be waiting for a long request.
    for (int i = 0; i < MAX_WAIT_COUNT && has_pending_update(descriptor); i++) usleep(WAIT_MICROSECONDS);
    struct flock lock = {
        .l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = SHARED_FIRST, .l_len = SHARED_SIZE};
    if (descriptor < 0 || fcntl(descriptor, F_OFD_SETLKW, &lock))
        error_throw(ERROR_INTERNAL, "cannot open %s: %s", path, strerror(errno));
    return connection_make_uri(arena, path, "immutable=1");
}
