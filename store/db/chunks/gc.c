// Mark and sweep. Marking reads a snapshot and blocks no writer. Sweeping runs in short transactions, each of
// which first marks the versions that have been committed since.
#include "base/json_write.h"
#include "db/chunks/chunk_refs.h"
#include "db/chunks/pins.h"
#include "db/maintenance.h"
#include "db/profiles/lifecycle.h"

#include <unistd.h>

static constexpr int BATCH_BYTES = 32 << 20;
static constexpr int BATCH_CHUNK_COUNT = 4096;
static constexpr int PAUSE_MICROSECONDS = 2000;
// Few enough pages to fit in the cache, which would otherwise spill free pages to the log.
#define VACUUM_BATCH_SQL "PRAGMA incremental_vacuum(400)"

typedef struct {
    Digest digest;
    int64_t size;
} UnusedChunk;

typedef struct {
    Session *session;
    GcStats *stats;
    HashMap referenced;      // the set of referenced chunks, by digest
    HashMap marked_versions; // by graph id: the last version that `referenced` covers
    VEC(UnusedChunk) unused; // the candidates for deletion
    bool is_done;            // the current phase needs no further batch
} Collector;

static bool mark_chunk(void *context, int64_t version, const Digest *chunk) {
    (void)version;
    Collector *self = context;
    hash_map_get_or_add(&self->referenced, HASH_KEY(*chunk))->value = self;
    return true;
}

static void mark_new_versions(Collector *self, Connection *connection) {
    sqlite3_stmt *row = connection_prepare(connection, "SELECT id, head FROM graph_rows", "");
    while (statement_fetch_row(row)) {
        int64_t graph = sqlite3_column_int64(row, 0), head = sqlite3_column_int64(row, 1);
        HashMapEntry *entry = hash_map_get_or_add(&self->marked_versions, HASH_KEY(graph));
        if (!entry->value) entry->value = NEW(self->session->arena, int64_t);
        int64_t *last_marked = entry->value;
        if (*last_marked != head) chunk_refs_visit(connection, graph, *last_marked, mark_chunk, self);
        *last_marked = head;
    }
}

static void find_unused_chunks(Collector *self) {
    Connection *reader = session_get_reader(self->session);
    statement_execute(connection_prepare(reader, "BEGIN", ""));
    mark_new_versions(self, reader);
    sqlite3_stmt *row = connection_prepare(
        reader, "SELECT hash, length(data) FROM chunk_rows WHERE length(hash) = 32 ORDER BY id", "");
    while (statement_fetch_row(row)) {
        Bytes hash = statement_get_bytes(row, 0);
        if (!hash_map_get(&self->referenced, hash))
            PUSH(self->session->arena, self->unused,
                 (UnusedChunk){*(const Digest *)hash.data, sqlite3_column_int64(row, 1)});
    }
    connection_reset(reader);
}

static bool delete_inactive_pins(Connection *connection, void *context, Error *) {
    Collector *self = context;
    Buffer *inactive_ids = buffer_new(self->session->arena);
    json_write_open(inactive_ids, '[');
    sqlite3_stmt *row = connection_prepare(connection, "SELECT DISTINCT holder FROM held_chunk_rows", "");
    while (statement_fetch_row(row))
        if (!pin_is_active(self->session, sqlite3_column_int64(row, 0)))
            json_write_integer(inactive_ids, sqlite3_column_int64(row, 0));
    json_write_close(inactive_ids, ']');
    statement_execute(connection_prepare(
        connection, "DELETE FROM held_chunk_rows WHERE holder IN (SELECT value FROM json_each(?))", "t",
        buffer_get_string(inactive_ids)));
    return self->is_done = true;
}

static bool sweep_batch(Connection *connection, void *context, Error *) {
    Collector *self = context;
    mark_new_versions(self, connection);
    for (int64_t count = 0, bytes = 0; self->unused.count && count < BATCH_CHUNK_COUNT && bytes < BATCH_BYTES;
         count++) {
        UnusedChunk chunk = POP(self->unused);
        Bytes hash = HASH_KEY(chunk.digest);
        if (hash_map_get(&self->referenced, hash)) continue;
        if (statement_fetch_integer(
                connection_prepare(connection, "SELECT 1 FROM held_chunk_rows WHERE hash = ?", "b", hash))) {
            self->stats->pinned_chunk_count++;
        } else if (statement_execute(
                       connection_prepare(connection, "DELETE FROM chunk_rows WHERE hash = ?", "b", hash))) {
            self->stats->chunk_count++;
            self->stats->bytes += chunk.size;
            bytes += chunk.size;
        }
    }
    self->is_done = !self->unused.count;
    return true;
}

// A blob is written in the same transaction as its reference, so it needs neither marking nor a pin.
static bool sweep_profile_batch(Connection *connection, void *context, Error *) {
    Collector *self = context;
    int64_t bytes = profile_delete_unused_blobs(connection, BATCH_BYTES);
    self->stats->bytes += bytes;
    self->is_done = bytes < BATCH_BYTES;
    return true;
}

// Moves pages from the end of the file into the gaps.
static bool vacuum_batch(Connection *connection, void *context, Error *) {
    Collector *self = context;
    int64_t free_page_count =
        statement_fetch_integer(connection_prepare(connection, "PRAGMA freelist_count", ""));
    connection_run_script(connection, VACUUM_BATCH_SQL);
    self->is_done = statement_fetch_integer(connection_prepare(connection, "PRAGMA freelist_count", "")) ==
                    free_page_count;
    return true;
}

// Repeats `batch` until it sets `is_done`. The checkpoints keep the log short, on a disk that may be nearly
// full. A mutex is not fair, so without the pause other writers could starve.
static bool run_batches(Collector *self, Transaction *batch, Error *error) {
    for (;; usleep(PAUSE_MICROSECONDS)) {
        TRY(writer_run_transaction(session_get_writer(self->session), batch, self, error));
        writer_checkpoint_log(session_get_writer(self->session));
        if (self->is_done) return true;
    }
}

bool db_collect_garbage(Session *session, GcStats *stats, Error *error) {
    Collector self = {.session = session,
                      .stats = stats,
                      .referenced = hash_map_new(session->arena),
                      .marked_versions = hash_map_new(session->arena)};
    *stats = (GcStats){.size_before = db_get_stats(session).bytes};
    TRY(run_batches(&self, delete_inactive_pins, error));
    find_unused_chunks(&self);
    TRY(run_batches(&self, sweep_batch, error) && run_batches(&self, sweep_profile_batch, error) &&
        run_batches(&self, vacuum_batch, error));
    stats->size_after = db_get_stats(session).bytes;
    return true;
}
