// Calls the API in this process, on a temporary database, for the tests and fuzz targets that are written in
// C.
#pragma once

#include "api/api.h"

typedef struct {
    int status; // the HTTP status code
    Bytes body; // the whole response body
} LocalResponse;

// Creates a temporary directory that is removed, with its files, when `arena` is cleared.
const char *local_api_create_directory(Arena *arena);
// Opens an empty database in a temporary directory.
Database *local_api_open_database(Arena *arena);
// Executes a request. `line` is "METHOD /path?key=value&…". Only the response is allocated in `arena`;
// everything else is freed before this returns.
LocalResponse local_api_send_request(Database *database, Arena *arena, const char *line, Bytes body);
// Returns whether `check` finds the whole database intact, and sets `*response` to its response.
bool local_api_check_database(Database *database, Arena *arena, LocalResponse *response);
// Returns `quoted` with each ' replaced by ".
Bytes json_from_single_quoted(Arena *arena, const char *quoted);
