#include "db/memory.h"

#include "base/file_range.h"
#include "db/history/deferred.h"
#include "ir/file_store.h"

#include <errno.h>
#include <stdlib.h>

Database *database_open_in_memory(Arena *arena) {
    Database *database = database_new(arena, true);
    database->directory = file_get_temp_directory();
    database->file_store = file_store_new(database->arena);
    database->deferred = NEW(database->arena, DeferredHistory);
    return database;
}

// The files are also removed if a signal terminates the process.
static const char *create_temp_path(Database *database) {
    Arena *arena = database->arena;
    char *directory = arena_printf(arena, "%s/passbook-XXXXXX", database->directory);
    if (!mkdtemp(directory))
        error_throw(ERROR_INTERNAL, "cannot create a temporary database in %s: %s", database->directory,
                    strerror(errno));
    arena_own_temp_file(arena, directory);
    static const char *const suffixes[] = {"", "-wal", "-shm", "-journal"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        arena_own_temp_file(arena, arena_printf(arena, "%s/memory.db%s", directory, suffixes[i]));
    return arena_printf(arena, "%s/memory.db", directory);
}

void session_require_rows(Session *session) {
    Database *database = session->database;
    const DeferredHistory *history = database->deferred;
    if (!history) return;
    Error error;
    if (!database_attach_file(database, create_temp_path(database), false, &error))
        error_throw(error.kind, "%s", error.message);
    database->deferred = nullptr;
    commit_write_deferred(session, history);
}
