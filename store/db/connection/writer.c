// Writing is serialised by a mutex within the process and by flock across processes.
//
// A commit is durable once it is in the write-ahead log. The checkpoint is deferred until the writer has
// been idle for IDLE_SECONDS, so that no request waits for its data to be written twice.
//
// SQLite before 3.51.3 can lose pages if one connection checkpoints while another commits. Litestream
// commits, and cannot be made to take the flock, so it alone checkpoints a database that it replicates.
//
// The log writes each page twice. While this is the only connection, an exclusive transaction avoids that for
// large weights: it switches to a rollback journal, which does not record the pages that extend the file.
#include "db/internal.h"

#include "base/stream.h"
#include "db/connection/flusher.h"
#include "db/connection/full_disk.h"
#include "db/connection/replica.h"
#include "db/history/batch.h"
#include "db/integrity/record_hash.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#define DEFAULT_CACHE_SQL "PRAGMA cache_size = -16000"

static constexpr int IDLE_SECONDS = 1;
static constexpr int MAX_LOG_PAGE_COUNT = 32768;
static constexpr int PREALLOCATED_LOG_BYTES = 24 << 20;

struct Writer {
    Connection *connection;                // nullptr if it is read-only
    bool is_disk_full;                     // the reason why it is read-only
    int64_t format;                        // of the database when it was opened
    const char *litestream_directory;      // exists if Litestream replicates the database
    const char *link_litestream_directory; // the same beside the path as given, which may be a symbolic link
    int lock_descriptor;                   // of the database, for flock and `database_flusher`
    int wal_descriptor;                    // only for the flusher, and for growing the log in advance
    atomic_bool is_exclusive;              // between writer_begin_exclusive and writer_end_exclusive
    Flusher *flusher;                      // syncs `wal_descriptor`
    Flusher *database_flusher;             // syncs `lock_descriptor`; nullptr until an exclusive transaction
    pthread_mutex_t lock;                  // serialises transactions, and guards the fields below
    pthread_cond_t state_changed;          // signalled by the first commit after a checkpoint, and on closing
    pthread_t checkpointer;                // runs run_checkpointer_thread
    int log_page_count;                    // written since the last checkpoint
    int64_t commit_count;                  // lets the checkpointer detect an idle period
    bool is_closing;                       // the checkpointer must exit
};

static void lock_file(const Writer *writer) {
    while (flock(writer->lock_descriptor, LOCK_EX) && errno == EINTR) continue;
}

static void unlock_writer(Writer *writer) {
    flock(writer->lock_descriptor, LOCK_UN);
    pthread_mutex_unlock(&writer->lock);
}

static int record_commit(void *context, sqlite3 *sqlite, const char *name, int page_count) {
    (void)sqlite, (void)name;
    Writer *writer = context;
    if (!writer->log_page_count) pthread_cond_signal(&writer->state_changed);
    writer->log_page_count = page_count;
    writer->commit_count++;
    return SQLITE_OK;
}

static bool is_replicated(const Writer *writer) {
    return !access(writer->litestream_directory, F_OK) || !access(writer->link_litestream_directory, F_OK);
}

// A failure loses nothing: the pages stay in the log, and the checkpoint is retried after the next commit.
static void checkpoint_log(Writer *writer) {
    if (!is_replicated(writer) && !full_disk_blocks_checkpoint(writer->lock_descriptor))
        sqlite3_wal_checkpoint_v2(writer->connection->sqlite, nullptr, SQLITE_CHECKPOINT_PASSIVE, nullptr,
                                  nullptr);
    writer->log_page_count = 0;
}

static void checkpoint_with_file_lock(Writer *writer) {
    lock_file(writer);
    checkpoint_log(writer);
    flock(writer->lock_descriptor, LOCK_UN);
}

static void *run_checkpointer_thread(void *context) {
    Writer *writer = context;
    pthread_mutex_lock(&writer->lock);
    while (!writer->is_closing) {
        if (!writer->log_page_count) {
            pthread_cond_wait(&writer->state_changed, &writer->lock);
            continue;
        }
        int64_t previous_commit_count = writer->commit_count;
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec += IDLE_SECONDS;
        if (pthread_cond_timedwait(&writer->state_changed, &writer->lock, &deadline) != ETIMEDOUT ||
            previous_commit_count != writer->commit_count)
            continue;
        checkpoint_with_file_lock(writer);
    }
    pthread_mutex_unlock(&writer->lock);
    return nullptr;
}

// Unless `keeps_log`, the last connection to close checkpoints the log and deletes it.
static void keep_log_on_close(const Writer *writer, bool keeps_log) {
    sqlite3_db_config(writer->connection->sqlite, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, keeps_log, nullptr);
}

static void stop_checkpointer(void *context) {
    Writer *writer = context;
    pthread_mutex_lock(&writer->lock);
    writer->is_closing = true;
    pthread_cond_signal(&writer->state_changed);
    pthread_mutex_unlock(&writer->lock);
    pthread_join(writer->checkpointer, nullptr);
    keep_log_on_close(writer, is_replicated(writer));
    // Closing the file unlocks it, after the connection has closed.
    lock_file(writer);
}

bool writer_open_read_only(Arena *arena, const char *path, Writer **result, Error *error) {
    Arena *scratch = arena_new_child(arena);
    Connection *connection;
    *result = NEW(arena, Writer);
    TRY(connection_open(scratch, path, SQLITE_OPEN_READONLY, &connection, error) &&
        migration_apply_all(connection, path, error));
    arena_clear(scratch);
    return true;
}

bool writer_is_read_only(const Writer *writer) {
    return !writer->connection;
}

static const char *get_wal_path(const Writer *writer) {
    return sqlite3_filename_wal(sqlite3_db_filename(writer->connection->sqlite, "main"));
}

static const char *get_litestream_directory(Arena *arena, const char *path) {
    return arena_printf(arena, "%s/.%s-litestream", dirname(arena_strdup(arena, path)),
                        basename(arena_strdup(arena, path)));
}

static int64_t read_format(Connection *connection) {
    return statement_fetch_integer(connection_prepare(connection, "PRAGMA user_version", ""));
}

static bool migrate_database(void *context, Error *error) {
    Writer *writer = context;
    TRY(migration_apply_all(writer->connection, sqlite3_db_filename(writer->connection->sqlite, "main"),
                            error));
    writer->format = read_format(writer->connection);
    return true;
}

// Replaces `*writer`, which failed to open, by a read-only one.
static bool reopen_on_full_disk(Arena *arena, const char *path, Writer **writer, Error *error) {
    keep_log_on_close(*writer, true);
    arena_clear((*writer)->connection->arena);
    flock((*writer)->lock_descriptor, LOCK_UN);
    TRY(writer_open_read_only(arena, path, writer, error) || fail_with_context(error, "the disk is full"));
    (*writer)->is_disk_full = true;
    return true;
}

bool writer_open(Arena *arena, const char *path, const char *given_path, Writer **result, Error *error) {
    if (replica_detect(arena, path)) return writer_open_read_only(arena, path, result, error);
    Writer *writer = *result = NEW(arena, Writer);
    // Closing any descriptor of a file drops SQLite's locks on it, so this one outlives every connection.
    *writer = (Writer){.litestream_directory = get_litestream_directory(arena, path),
                       .link_litestream_directory = get_litestream_directory(arena, given_path),
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .state_changed = PTHREAD_COND_INITIALIZER};
    writer->lock_descriptor = arena_own_file(arena, open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    if (writer->lock_descriptor < 0)
        return fail(error, ERROR_INVALID, "cannot open %s: %s", given_path, strerror(errno));
    lock_file(writer);
    TRY(connection_open(arena_new_child(arena), path, SQLITE_OPEN_READWRITE, &writer->connection, error));
    // If the file is rejected, a log that a crash left beside it must stay unchanged.
    keep_log_on_close(writer, access(get_wal_path(writer), F_OK) == 0);
    if (!error_try(migrate_database, writer, error))
        return full_disk_caused_error(writer->connection) && reopen_on_full_disk(arena, path, result, error);
    flock(writer->lock_descriptor, LOCK_UN);
    record_hash_register_function(writer->connection);
    batch_register_module(writer->connection);
    writer->wal_descriptor = arena_own_file(arena, open(get_wal_path(writer), O_WRONLY | O_CLOEXEC));
    writer->flusher = flusher_new(arena, writer->wal_descriptor);
    sqlite3_wal_hook(writer->connection->sqlite, record_commit, writer);
    if (pthread_create(&writer->checkpointer, nullptr, run_checkpointer_thread, writer))
        arena_throw_out_of_memory();
    arena_defer(arena, stop_checkpointer, writer);
    return true;
}

typedef struct {
    Connection *connection;
    Transaction *work;
    void *context;
    bool is_durable;
    int64_t format; // that `work` writes
} TransactionRequest;

static bool check_format(Connection *connection, int64_t format, Error *error) {
    return read_format(connection) == format ||
           fail(error, ERROR_INTERNAL,
                "a newer Passbook has migrated the database; restart with the newer release");
}

static bool execute_transaction(void *context, Error *error) {
    const TransactionRequest *request = context;
    connection_run_script(request->connection, request->is_durable ? DEFAULT_CACHE_SQL
                                                   "; PRAGMA synchronous = FULL"
                                                                   : "PRAGMA synchronous = NORMAL");
    statement_execute(connection_prepare(request->connection, "BEGIN IMMEDIATE", ""));
    TRY(check_format(request->connection, request->format, error));
    TRY(request->work(request->connection, request->context, error));
    statement_execute(connection_prepare(request->connection, "COMMIT", ""));
    return true;
}

static bool run_locked_transaction(Writer *writer, TransactionRequest request, Error *error) {
    if (writer->is_disk_full)
        return fail(error, ERROR_INTERNAL, "the disk that holds the database is full; nothing was stored");
    if (writer_is_read_only(writer))
        return fail(error, ERROR_FORBIDDEN, "the database is a replica, or was opened read-only");
    pthread_mutex_lock(&writer->lock);
    lock_file(writer);
    bool is_committed = error_try(execute_transaction, &request, error);
    connection_reset(writer->connection);
    if (writer->log_page_count > MAX_LOG_PAGE_COUNT) checkpoint_log(writer);
    unlock_writer(writer);
    return is_committed;
}

bool writer_run_transaction(Writer *writer, Transaction *work, void *context, Error *error) {
    return run_locked_transaction(writer,
                                  (TransactionRequest){.connection = writer->connection,
                                                       .work = work,
                                                       .context = context,
                                                       .is_durable = true,
                                                       .format = writer->format},
                                  error);
}

bool writer_run_unsynced_transaction(Writer *writer, Transaction *work, void *context, Error *error) {
    return run_locked_transaction(writer,
                                  (TransactionRequest){.connection = writer->connection,
                                                       .work = work,
                                                       .context = context,
                                                       .is_durable = false,
                                                       .format = writer->format},
                                  error);
}

static bool set_journal_mode(Connection *connection, const char *mode) {
    char sql[32];
    snprintf(sql, sizeof sql, "PRAGMA journal_mode = %s", mode);
    sqlite3_stmt *statement = nullptr;
    bool is_set = !sqlite3_prepare_v2(connection->sqlite, sql, -1, &statement, nullptr) &&
                  sqlite3_step(statement) == SQLITE_ROW &&
                  string_equal((const char *)sqlite3_column_text(statement, 0), mode);
    return !sqlite3_finalize(statement) && is_set;
}

static bool start_exclusive_transaction(void *context, Error *error) {
    Writer *writer = context;
    if (!writer->database_flusher)
        writer->database_flusher = flusher_new(writer->connection->arena, writer->lock_descriptor);
    // EXTRA also syncs the deletion of the journal, which must not reappear after a power failure.
    connection_run_script(writer->connection, "PRAGMA synchronous = EXTRA; BEGIN EXCLUSIVE");
    writer_begin_streaming(writer);
    return check_format(writer->connection, writer->format, error);
}

Connection *writer_begin_exclusive(Writer *writer) {
    if (writer_is_read_only(writer)) return nullptr;
    pthread_mutex_lock(&writer->lock);
    lock_file(writer);
    Connection *connection = writer->connection;
    // SQLite leaves WAL mode only if no other connection has the file open.
    sqlite3_busy_timeout(connection->sqlite, 0);
    writer->is_exclusive = !is_replicated(writer) && set_journal_mode(connection, "delete");
    sqlite3_busy_timeout(connection->sqlite, BUSY_TIMEOUT_MS);
    if (!writer->is_exclusive) {
        unlock_writer(writer);
        return nullptr;
    }
    writer->log_page_count = 0;
    Error ignored; // a transaction in the log reports it
    if (error_try(start_exclusive_transaction, writer, &ignored)) return connection;
    (void)writer_end_exclusive(writer, false, nullptr, nullptr, &ignored);
    return nullptr;
}

static bool commit_exclusive_transaction(void *connection, Error *) {
    connection_run_script(connection, "COMMIT");
    return true;
}

static bool restore_log(void *context, Error *error) {
    const TransactionRequest *request = context;
    Connection *connection = request->connection;
    if (!set_journal_mode(connection, "wal"))
        return fail(error, ERROR_INTERNAL, "the database failed: %s", sqlite3_errmsg(connection->sqlite));
    // A read creates the log.
    read_format(connection);
    return !request->work || request->work(connection, request->context, error);
}

bool writer_end_exclusive(Writer *writer, bool should_commit, Transaction *before_unlock, void *context,
                          Error *error) {
    Connection *connection = writer->connection;
    bool succeeded = !should_commit || error_try(commit_exclusive_transaction, connection, error);
    connection_reset(connection);
    sqlite3_exec(connection->sqlite, DEFAULT_CACHE_SQL, nullptr, nullptr, nullptr);
    TransactionRequest request = {.connection = connection, .work = before_unlock, .context = context};
    succeeded &= error_try(restore_log, &request, succeeded ? error : &(Error){});
    // The flusher must sync the new log, not the deleted one.
    int descriptor = open(get_wal_path(writer), O_WRONLY | O_CLOEXEC);
    dup3(descriptor, writer->wal_descriptor, O_CLOEXEC);
    close(descriptor);
    writer->is_exclusive = false;
    unlock_writer(writer);
    return succeeded;
}

void writer_checkpoint_log(Writer *writer) {
    pthread_mutex_lock(&writer->lock);
    checkpoint_with_file_lock(writer);
    pthread_mutex_unlock(&writer->lock);
}

void writer_start_flush(const Writer *writer) {
    Flusher *flusher = writer->is_exclusive ? writer->database_flusher : writer->flusher;
    if (flusher) flusher_signal(flusher);
}

void writer_begin_streaming(Writer *writer) {
    connection_run_script(writer->connection, "PRAGMA cache_size = 16");
}

// The pages that are still cached stay there. Some will change again, and writing a page twice in one
// transaction makes SQLite redo the checksums of all frames after it.
void writer_end_streaming(Writer *writer) {
    connection_run_script(writer->connection, DEFAULT_CACHE_SQL);
    writer_start_flush(writer);
}

// Compiles the commit's statements, and preallocates the log. Zeros are not valid frames, so SQLite ignores
// them. A failure to extend the log only costs speed.
static bool prepare_writer(Connection *connection, void *context, Error *) {
    rows_prepare_statements(connection);
    // Large writes get large pages in the kernel's page cache, which are faster to overwrite and flush.
    static char zeros[1 << 20];
    const Writer *writer = context;
    off_t size = is_replicated(writer) ? -1 : lseek(writer->wal_descriptor, 0, SEEK_END);
    while (size >= 0 && size < PREALLOCATED_LOG_BYTES &&
           pwrite(writer->wal_descriptor, zeros, sizeof zeros, size) > 0)
        size += (off_t)sizeof zeros;
    fdatasync(writer->wal_descriptor);
    return true;
}

bool database_prepare_for_serving(Database *database, Error *error) {
    return writer_run_transaction(database->writer, prepare_writer, database->writer, error);
}
