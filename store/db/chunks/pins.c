#include "db/chunks/pins.h"

#include "base/stream.h"
#include "db/chunks/chunk_refs.h"

#include <errno.h>
#include <fcntl.h>

// Returns the lock as fcntl leaves it. These locks belong to the open file, so each session opens its own.
static struct flock lock_byte(Session *session, int command, short type, int64_t pin_id) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = pin_id, .l_len = 1};
    // This ends an exclusive transaction, which replaces the log.
    const Connection *reader = session_get_reader(session);
    if (!session->wal_descriptor) {
        const char *path = sqlite3_filename_wal(sqlite3_db_filename(reader->sqlite, "main"));
        int descriptor = arena_own_file(session->arena, open(path, O_RDONLY | O_CLOEXEC));
        // A replica or a backup has no log, and therefore no writer that could delete chunks.
        if (descriptor < 0 && errno == ENOENT) return lock;
        session->wal_descriptor = CLONE(session->arena, &descriptor, 1);
        if (descriptor < 0) error_throw(ERROR_INTERNAL, "cannot open %s: %s", path, strerror(errno));
    }
    if (fcntl(*session->wal_descriptor, command, &lock))
        error_throw(ERROR_INTERNAL, "cannot lock the write-ahead log of %s: %s", session->database->path,
                    strerror(errno));
    return lock;
}

void pin_acquire(Session *session, int64_t pin_id) {
    lock_byte(session, F_OFD_SETLK, F_RDLCK, pin_id);
}

bool pin_is_active(Session *session, int64_t pin_id) {
    return lock_byte(session, F_OFD_GETLK, F_WRLCK, pin_id).l_type != F_UNLCK;
}

// The lock is acquired first, so either this finds the graph deleted, or gc finds it pinned.
bool pin_graph(Session *session, const GraphHead *head, Error *error) {
    if (session->database->file_store) return true;
    session->has_pinned_graph = true;
    pin_acquire(session, head->id);
    chunks_flush(session->chunks);
    return db_get_head(session, head->name).id == head->id ||
           fail(error, ERROR_NOT_FOUND, "the graph \"%s\" has been deleted", head->name);
}

typedef struct {
    Connection *connection;
    int64_t graph;
} PinContext;

static bool insert_pin(void *context, int64_t version, const Digest *chunk) {
    (void)version;
    const PinContext *pin = context;
    statement_execute(connection_prepare(pin->connection,
                                         "INSERT OR IGNORE INTO held_chunk_rows VALUES (?, ?, false)", "bi",
                                         HASH_KEY(*chunk), pin->graph));
    return true;
}

void pin_graph_chunks(Connection *connection, int64_t graph) {
    chunk_refs_visit(connection, graph, 0, insert_pin, &(PinContext){connection, graph});
}
