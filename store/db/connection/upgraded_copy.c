// Opens a database of an older format for a command that must not change the file.
#include "base/file_range.h"
#include "db/internal.h"
#include "db/maintenance.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

static int remove_entry(const char *path, const struct stat *, int, struct FTW *) {
    return remove(path);
}

static void remove_directory(void *path) {
    nftw(path, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

static bool read_format(Arena *arena, const char *path, int64_t *format, Error *error) {
    Arena *scratch = arena_new_child(arena);
    Connection *connection;
    TRY(connection_open(scratch, database_resolve_path(scratch, path), SQLITE_OPEN_READONLY, &connection,
                        error) &&
        migration_read_format(connection, path, format, error));
    arena_clear(scratch);
    return true;
}

bool database_open_unchanged(Arena *arena, const char *path, Database **database, Error *error) {
    int64_t format;
    TRY(read_format(arena, path, &format, error));
    if (!format || format == migration_get_current_format())
        return database_open(arena, path, true, database, error);
    char *directory = arena_printf(arena, "%s/passbook-XXXXXX", file_get_temp_directory());
    if (!mkdtemp(directory))
        return fail(error, ERROR_INTERNAL, "cannot create %s for an upgraded copy of %s: %s", directory, path,
                    strerror(errno));
    arena_defer(arena, remove_directory, directory);
    const char *copy_path = arena_printf(arena, "%s/copy.db", directory);
    return db_backup_file(arena, path, copy_path, &(int64_t){}, error) &&
           database_open(arena, copy_path, false, database, error);
}
