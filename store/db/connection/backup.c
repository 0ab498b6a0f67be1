// Copies a database with SQLite's backup API to a temporary file, which is then synced and renamed.
#include "base/stream.h"
#include "db/internal.h"
#include "db/maintenance.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// A single step copies one snapshot. With several steps, each commit by another connection would restart the
// copy.
static bool copy_pages(Connection *source, const char *temp_path, Arena *arena, Error *error) {
    Connection *copy;
    TRY(connection_open(arena, temp_path, SQLITE_OPEN_READWRITE, &copy, error));
    connection_run_script(copy, "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF");
    sqlite3_backup *backup = sqlite3_backup_init(copy->sqlite, "main", source->sqlite, "main");
    int status = backup ? sqlite3_backup_step(backup, -1) : sqlite3_errcode(copy->sqlite);
    sqlite3_backup_finish(backup);
    if (status != SQLITE_DONE)
        return fail(error, ERROR_INTERNAL, "the backup failed while writing %s: %s", temp_path,
                    sqlite3_errstr(status));
    // The copied header selects WAL mode. With a rollback journal, the file can be read in a read-only
    // directory.
    connection_run_script(copy, "PRAGMA schema_version; PRAGMA journal_mode = DELETE");
    return true;
}

bool db_backup_file(Arena *arena, const char *database_path, const char *path, int64_t *size, Error *error) {
    Connection *source;
    TRY(connection_open(arena, database_resolve_path(arena, database_path), SQLITE_OPEN_READONLY, &source,
                        error) &&
        migration_read_format(source, database_path, &(int64_t){}, error));
    Arena *scratch = arena_new_child(arena);
    // SQLite would apply a log that another database left under that name to the copy.
    const char *wal_path = arena_printf(arena, "%s-wal", path),
               *existing_path = access(path, F_OK) ? wal_path : path;
    if (!access(existing_path, F_OK)) return fail(error, ERROR_CONFLICT, "%s exists already", existing_path);
    char *temp_path = arena_printf(arena, "%s%s.partial-XXXXXX", *path == '/' ? "" : "./", path);
    int descriptor = arena_own_file(arena, mkostemp(temp_path, O_CLOEXEC));
    if (descriptor < 0) return fail(error, ERROR_INVALID, "cannot write %s: %s", path, strerror(errno));
    arena_own_temp_file(arena, temp_path);
    TRY(copy_pages(source, temp_path, scratch, error));
    arena_clear(scratch);
    *size = lseek(descriptor, 0, SEEK_END);
    int directory_descriptor =
        arena_own_file(arena, open(dirname(arena_strdup(arena, temp_path)), O_RDONLY | O_CLOEXEC));
    return (!fsync(descriptor) && !rename(temp_path, path) && !fsync(directory_descriptor)) ||
           fail(error, ERROR_INTERNAL, "cannot write %s: %s", path, strerror(errno));
}
