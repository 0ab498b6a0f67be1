// Stores weights as chunks. Chunks that exceed a graph's memory budget are written ahead of the commit, in
// short transactions on a second thread, so that receiving and hashing continue and other writers are not
// starved. Where the database allows it, the batches share exclusive transactions, which bypass the log.
#include "base/clock.h"
#include "db/chunks/pins.h"

static constexpr int BATCH_BYTES = 7 << 20;
static constexpr int FLUSH_BYTES = 1 << 20;
// How long a process that opens the database meanwhile may have to wait; far below BUSY_TIMEOUT_MS.
static constexpr int MAX_EXCLUSIVE_MS = 5000;

typedef struct {
    Digest digest; // of `data`
    Bytes data;    // points into the batch's storage
} Chunk;

typedef struct {
    char *storage;     // BATCH_BYTES, allocated on first use
    size_t used_bytes; // of `storage`
    VEC(Chunk) chunks; // in order of arrival
} ChunkBatch;

struct SessionChunks {
    ChunkStore store;                          // first, so that its callbacks can cast it
    Session *session;                          // the owner
    int64_t pin_id;                            // pins the chunks that were written ahead; 0 if there are none
    ChunkBatch batches[2], *filling, *writing; // double buffering
    pthread_t thread;                          // runs while `writing` is set
    bool has_failed;                           // a write failed with `error`
    Error error;
    Connection *exclusive;        // in the exclusive transaction; else nullptr
    double exclusive_deadline_ms; // when that transaction must end
    sqlite3_blob *open_blob;      // the chunk that was read last
    Digest open_digest;           // of `open_blob`
};

// Returns whether the chunk is new. If another request wrote it ahead, that request's rollback must now keep
// it.
static bool insert_chunk(const SessionChunks *self, Connection *connection, const Digest *digest,
                         Bytes data) {
    if (statement_execute(connection_prepare(connection,
                                             "INSERT OR IGNORE INTO chunk_rows (hash, data) VALUES (?, ?)",
                                             "bb", HASH_KEY(*digest), data))) {
        self->session->database->added_weight_bytes += (int64_t)data.size;
        return true;
    }
    statement_execute(connection_prepare(
        connection, "UPDATE held_chunk_rows SET is_new = false WHERE hash = ? AND holder != ? AND is_new",
        "bi", HASH_KEY(*digest), self->pin_id));
    return false;
}

static bool insert_batch(Connection *connection, void *context, Error *) {
    const SessionChunks *self = context;
    EACH (chunk, self->writing->chunks) {
        int64_t is_new = insert_chunk(self, connection, &chunk->digest, chunk->data);
        statement_execute(connection_prepare(connection,
                                             "INSERT OR IGNORE INTO held_chunk_rows VALUES (?, ?, ?)", "bii",
                                             HASH_KEY(chunk->digest), self->pin_id, is_new));
    }
    return true;
}

static bool insert_exclusive_batch(void *context, Error *error) {
    return insert_batch(((SessionChunks *)context)->exclusive, context, error);
}

static void *write_batch(void *context) {
    SessionChunks *self = context;
    self->has_failed |= self->exclusive ? !error_try(insert_exclusive_batch, self, &self->error)
                                        : !writer_run_unsynced_transaction(self->session->database->writer,
                                                                           insert_batch, self, &self->error);
    writer_start_flush(self->session->database->writer);
    return nullptr;
}

static void join_writer_thread(SessionChunks *self) {
    if (!self->writing) return;
    pthread_join(self->thread, nullptr);
    self->writing->used_bytes = self->writing->chunks.count = 0;
    self->writing = nullptr;
}

static void await_batch_write(SessionChunks *self) {
    join_writer_thread(self);
    if (self->has_failed) error_throw(self->error.kind, "%s", self->error.message);
}

// Returns a random pin id above those of graphs and runs, and below the largest offset that can be locked.
static int64_t generate_pin_id() {
    uint64_t bits;
    memcpy(&bits, digest_generate_random().bytes, sizeof bits);
    return (int64_t)(bits >> 3 | 1ULL << 61);
}

static void close_chunk(SessionChunks *self) {
    sqlite3_blob_close(self->open_blob);
    self->open_blob = nullptr;
}

// The pin was a lock on the log that the exclusive transaction deleted.
static bool renew_pin(Connection *, void *context, Error *) {
    SessionChunks *self = context;
    self->session->wal_descriptor = nullptr;
    pin_acquire(self->session, self->pin_id);
    return true;
}

static void end_exclusive_transaction(SessionChunks *self, bool should_commit) {
    if (!self->exclusive) return;
    join_writer_thread(self);
    self->exclusive = nullptr;
    self->has_failed |= !writer_end_exclusive(
        self->session->database->writer, should_commit && !self->has_failed,
        should_commit ? renew_pin : nullptr, self, self->has_failed ? &(Error){} : &self->error);
}

void chunks_end_exclusive(SessionChunks *self) {
    if (!self->exclusive) return;
    end_exclusive_transaction(self, true);
    await_batch_write(self);
}

// A session that has pinned a graph must keep the log, which holds that pin.
static void try_exclusive_transaction(SessionChunks *self) {
    Session *session = self->session;
    if (!session->database->allows_exclusive_writes || session->has_pinned_graph) return;
    close_chunk(self);
    session_close_readers(session);
    self->exclusive = writer_begin_exclusive(session->database->writer);
    self->exclusive_deadline_ms = clock_get_ms() + MAX_EXCLUSIVE_MS;
}

// `is_last` says that no further batch is expected.
static void start_batch_write(SessionChunks *self, bool is_last) {
    await_batch_write(self);
    if (!self->pin_id) pin_acquire(self->session, self->pin_id = generate_pin_id());
    // The batch after an exclusive transaction goes to the log, so that a waiting process can open the file.
    if (self->exclusive && clock_get_ms() > self->exclusive_deadline_ms)
        chunks_end_exclusive(self);
    else if (!self->exclusive && !is_last)
        try_exclusive_transaction(self);
    self->writing = self->filling;
    self->filling = &self->batches[self->filling == self->batches];
    if (pthread_create(&self->thread, nullptr, write_batch, self)) {
        self->writing = nullptr;
        arena_throw_out_of_memory();
    }
}

static char *acquire_chunk_buffer(ChunkStore *store) {
    SessionChunks *self = (SessionChunks *)store;
    if (self->filling->used_bytes + CHUNK_BYTES > BATCH_BYTES) start_batch_write(self, false);
    if (!self->filling->storage) self->filling->storage = arena_alloc_raw(self->session->arena, BATCH_BYTES);
    return self->filling->storage + self->filling->used_bytes;
}

static void put_chunk(ChunkStore *store, const Digest *digest, size_t size) {
    SessionChunks *self = (SessionChunks *)store;
    ChunkBatch *batch = self->filling;
    PUSH(self->session->arena, batch->chunks, (Chunk){*digest, {batch->storage + batch->used_bytes, size}});
    batch->used_bytes += size;
}

void chunks_flush(SessionChunks *self) {
    if (self->filling->chunks.count) start_batch_write(self, true);
    chunks_end_exclusive(self);
    await_batch_write(self);
    close_chunk(self);
}

// The chunk is opened in the snapshot in which it was found, since `gc` frees ids for other chunks.
static bool try_open_chunk(SessionChunks *self, const Digest *digest) {
    Connection *reader = session_get_reader(self->session);
    sqlite3_stmt *row =
        connection_prepare(reader, "SELECT id FROM chunk_rows WHERE hash = ?", "b", HASH_KEY(*digest));
    MATCH(statement_fetch_row(row));
    connection_check_status(reader, sqlite3_blob_open(reader->sqlite, "main", "chunk_rows", "data",
                                                      sqlite3_column_int64(row, 0), 0, &self->open_blob));
    sqlite3_reset(row);
    self->open_digest = *digest;
    return true;
}

static void open_chunk(SessionChunks *self, const Digest *digest) {
    close_chunk(self);
    if (try_open_chunk(self, digest)) return;
    chunks_flush(self);
    if (!try_open_chunk(self, digest))
        error_throw(ERROR_INTERNAL, "the database lacks the weights %s", digest_to_hex(digest).string);
}

static void read_chunk(ChunkStore *store, const Digest *digest, size_t offset, void *destination,
                       size_t size) {
    SessionChunks *self = (SessionChunks *)store;
    if (!self->open_blob || memcmp(digest, &self->open_digest, sizeof *digest) != 0) open_chunk(self, digest);
    connection_check_status(session_get_reader(self->session),
                            sqlite3_blob_read(self->open_blob, destination, (int)size, (int)offset));
    // An open blob keeps the connection on an old snapshot.
    if (offset + size == (size_t)sqlite3_blob_bytes(self->open_blob)) close_chunk(self);
}

static void delete_pins(Connection *connection, int64_t pin_id) {
    statement_execute(
        connection_prepare(connection, "DELETE FROM held_chunk_rows WHERE holder = ?", "i", pin_id));
}

static bool delete_uncommitted_chunks(Connection *connection, void *context, Error *) {
    const SessionChunks *self = context;
    statement_execute(connection_prepare(
        connection,
        "DELETE FROM chunk_rows WHERE hash IN (SELECT hash FROM held_chunk_rows WHERE holder = ? AND is_new)",
        "i", self->pin_id));
    delete_pins(connection, self->pin_id);
    return true;
}

static void rollback_chunks(void *context) {
    SessionChunks *self = context;
    end_exclusive_transaction(self, false);
    join_writer_thread(self);
    close_chunk(self);
    if (self->pin_id)
        (void)writer_run_transaction(self->session->database->writer, delete_uncommitted_chunks, self,
                                     &self->error);
}

SessionChunks *chunks_new(Session *session) {
    SessionChunks *self = NEW(session->arena, SessionChunks);
    *self = (SessionChunks){
        .store = {.acquire_buffer = acquire_chunk_buffer, .put = put_chunk, .get = read_chunk},
        .session = session,
        .filling = self->batches};
    return arena_defer(session->arena, rollback_chunks, self);
}

ChunkStore *chunks_get_store(SessionChunks *self) {
    ChunkStore *file_store = self->session->database->file_store;
    return file_store ? file_store : &self->store;
}

typedef struct {
    Connection *connection;
    const SessionChunks *chunks;
    Writer *writer;
    size_t unflushed_bytes;
} ChunkInserter;

static void insert_visited_chunk(void *context, const Digest *digest, Bytes chunk) {
    ChunkInserter *inserter = context;
    if (insert_chunk(inserter->chunks, inserter->connection, digest, chunk))
        inserter->unflushed_bytes += chunk.size;
    if (inserter->unflushed_bytes < FLUSH_BYTES) return;
    inserter->unflushed_bytes = 0;
    writer_start_flush(inserter->writer);
}

void chunks_commit(SessionChunks *self, Connection *connection, Blob *const *blobs, size_t count) {
    ChunkInserter inserter = {
        .connection = connection, .chunks = self, .writer = self->session->database->writer};
    if (count) {
        writer_begin_streaming(inserter.writer);
        blob_visit_chunks(blobs, count, insert_visited_chunk, &inserter, self->session->arena);
        writer_end_streaming(inserter.writer);
    }
    if (self->pin_id) delete_pins(connection, self->pin_id);
}

void chunks_mark_committed(SessionChunks *self) {
    self->pin_id = 0;
}
