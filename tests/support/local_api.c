#include "local_api.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int remove_entry(const char *path, const struct stat *, int, struct FTW *) {
    return remove(path);
}

static void remove_directory(void *path) {
    nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

// Prefers tmpfs, since these tests commit thousands of times.
const char *local_api_create_directory(Arena *arena) {
    char *pattern =
        arena_printf(arena, "%s/passbook-XXXXXX", access("/dev/shm", W_OK) ? P_tmpdir : "/dev/shm");
    return arena_defer(arena, remove_directory, mkdtemp(pattern));
}

Database *local_api_open_database(Arena *arena) {
    Database *database;
    Error error;
    if (!database_open(arena, arena_printf(arena, "%s/test.db", local_api_create_directory(arena)), false,
                       &database, &error))
        error_throw(error.kind, "%s", error.message);
    return database;
}

typedef struct {
    Database *database;
    Arena *arena, *request_arena;
    const char *line;
    Bytes body;
    LocalResponse result;
} LocalCall;

static bool execute_request(void *context, Error *error) {
    LocalCall *call = context;
    Arena *arena = call->request_arena = arena_new();
    char *rest = arena_strdup(arena, call->line), *method = strsep(&rest, " "), *path = strsep(&rest, "?");
    Request request = {
        .method = method, .path = path ? path : "", .body = stream_from_bytes(arena, call->body)};
    while (rest) {
        char *value = strsep(&rest, "&"), *key = strsep(&value, "=");
        PUSH(arena, request.query, (KeyValue){key, value ? value : ""});
    }
    Response response = api_handle_request(call->database, &request, arena);
    call->result.status = response.status;
    return stream_read_all(call->arena, response.body, 64 << 20, "the response", &call->result.body, error);
}

LocalResponse local_api_send_request(Database *database, Arena *arena, const char *line, Bytes body) {
    LocalCall call = {
        .database = database, .arena = arena, .request_arena = nullptr, .line = line, .body = body};
    Error error;
    if (!error_try(execute_request, &call, &error))
        call.result = (LocalResponse){error.kind == ERROR_INTERNAL ? 500 : 413, bytes_from_string("")};
    arena_free(call.request_arena);
    return call.result;
}

bool local_api_check_database(Database *database, Arena *arena, LocalResponse *response) {
    *response = local_api_send_request(database, arena, "POST /v1/check", bytes_from_string("{}"));
    return response->status == 200 && strstr(response->body.data, "\"ok\":true");
}

Bytes json_from_single_quoted(Arena *arena, const char *quoted) {
    char *json = arena_strdup(arena, quoted);
    for (char *quote = json; (quote = strchr(quote, '\''));) *quote = '"';
    return bytes_from_string(json);
}
