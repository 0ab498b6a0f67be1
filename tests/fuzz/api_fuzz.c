// Fuzzes the API: any request, as "METHOD /path?query" and a body, to a database that contains the graph "g".
// The database must pass `check` afterwards.
#include "../support/local_api.h"
#include "fuzz.h"

static const char model[] =
    "{'inputs':[{'name':'x','dtype':'float32','shape':['batch',4]}],'outputs':['y'],'nodes':["
    "{'name':'w','op':'Const','attrs':{'value':{'dtype':'float32','shape':[4],'values':[1,2,3,4]}}},"
    "{'name':'a','op':'Add','inputs':['x','w']},{'name':'b','op':'Identity','inputs':['a']},"
    "{'name':'y','op':'Relu','inputs':['b']}]}";

bool fuzz_run_input(Arena *arena, const char *line, Bytes body, Error *) {
    // These requests would execute this program again as a child process.
    for (const char *const *keyword = (const char *[]){"sql", "verify", "/compare", "/bisect", nullptr};
         *keyword; keyword++)
        MATCH(!strstr(line, *keyword) && !memmem(body.data, body.size, *keyword, strlen(*keyword)));
    Database *database = local_api_open_database(arena);
    local_api_send_request(database, arena, "PUT /v1/graphs/g", json_from_single_quoted(arena, model));
    local_api_send_request(database, arena, "POST /v1/graphs/g/passes",
                           json_from_single_quoted(arena, "{'passes':['simplify']}"));
    LocalResponse response = local_api_send_request(database, arena, line, body);
    fuzz_abort_if_bug(response.status >= 500, response.body.data);
    if (response.status >= 300) return false;
    for (const char *const *read_request =
             (const char *[]){"GET /v1/graphs/g/diff?from=1", "GET /v1/graphs/g/diff?from=1&format=text",
                              "GET /v1/graphs/g", nullptr};
         *read_request; read_request++) {
        response = local_api_send_request(database, arena, *read_request, bytes_from_string(""));
        fuzz_abort_if_bug(response.status >= 500, response.body.data);
    }
    fuzz_abort_if_bug(!local_api_check_database(database, arena, &response), response.body.data);
    return true;
}
