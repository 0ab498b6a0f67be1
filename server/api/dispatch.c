// Matches a request to its route, calls the handler, and converts errors to RFC 9457 problem documents.
#include "api/routes.h"

#include "base/clock.h"
#include "base/suggest.h"
#include "formats/archive/bundle.h"

typedef struct {
    const Route *route;
    Bytes name, id;
} RouteMatch;

static bool match_path(const char *pattern, const char *path, RouteMatch *match) {
    while (*pattern) {
        if (*pattern != '{') {
            MATCH(*pattern++ == *path++);
            continue;
        }
        Bytes segment = {path, strcspn(path, "/")};
        MATCH(segment.size);
        *(pattern[1] == 'n' ? &match->name : &match->id) = segment;
        path += segment.size;
        pattern = strchr(pattern, '}') + 1;
    }
    return !*path;
}

static bool find_route(const Request *request, RouteMatch *match, Error *error) {
    const char *method = string_equal(request->method, "HEAD") ? "GET" : request->method;
    bool path_exists = false;
    EACH_ROUTE (route) {
        *match = (RouteMatch){.route = route};
        if (!match_path(route->pattern, request->path, match)) continue;
        if (string_equal(route->method, method)) return true;
        path_exists = true;
    }
    if (path_exists)
        return fail(error, ERROR_METHOD, "%.200s does not accept the method %.20s", request->path,
                    request->method);
    return fail(error, ERROR_NOT_FOUND, "there is no route %.200s; /v1/openapi.json lists the routes",
                request->path);
}

static const char *list_allowed_methods(const char *path, Arena *arena) {
    Buffer *methods = buffer_new(arena);
    RouteMatch ignored;
    EACH_ROUTE (route)
        if (match_path(route->pattern, path, &ignored))
            buffer_printf(methods, "%s%s", methods->size ? ", " : "", route->method);
    return buffer_get_string(methods);
}

const Route *api_find_route(const Request *request) {
    RouteMatch match;
    return find_route(request, &match, &(Error){}) ? match.route : nullptr;
}

// A request that matches no route gets its error from api_handle_request, after its body has been received.
bool api_admit_request(const Request *request, int64_t size, Error *error) {
    const Route *route = api_find_route(request);
    int64_t limit = route && (route->handle == api_handle_submit || route->handle == api_handle_profile)
                        ? BUNDLE_LIMIT
                        : (int64_t)request_body_get_limit(request);
    return size <= limit ||
           fail(error, ERROR_TOO_LARGE, "the body of %.20s %.200s is over the limit of %lld MiB",
                request->method, request->path, (long long)(limit >> 20));
}

static bool dispatch_request(void *context, Error *error) {
    HandlerContext *handler = context;
    RouteMatch match;
    TRY(find_route(handler->request, &match, error));
    EACH (argument, handler->request->query)
        TRY(suggestion_find_name(argument->key, match.route->query_keys, "query parameter", nullptr, error));
    handler->name = bytes_copy(handler->arena, match.name).data;
    handler->id = bytes_copy(handler->arena, match.id).data;
    TRY(!match.name.size || api_check_graph_name(handler->name, error));
    if (!(match.route->flags & ROUTE_STATIC))
        handler->session = session_open(handler->database, handler->arena);
    handler->out = buffer_new(handler->arena);
    json_write_open(handler->out, '{');
    TRY(match.route->handle(handler));
    if (handler->response->body) return true;
    json_write_close(handler->out, '}');
    buffer_append_char(handler->out, '\n');
    handler_set_response_body(handler, "application/json", buffer_get_bytes(handler->out));
    return true;
}

// `members` is the text of a JSON object with further members, or empty.
static Response make_problem_response(const Error *error, Bytes members, Arena *arena) {
    static const struct {
        int status;
        const char *title;
    } kinds[] = {
        [ERROR_NONE] = {500, "Internal Server Error"},
        [ERROR_INVALID] = {400, "Bad Request"},
        [ERROR_UNAUTHENTICATED] = {401, "Unauthorized"},
        [ERROR_FORBIDDEN] = {403, "Forbidden"},
        [ERROR_NOT_FOUND] = {404, "Not Found"},
        [ERROR_METHOD] = {405, "Method Not Allowed"},
        [ERROR_CONFLICT] = {409, "Conflict"},
        [ERROR_PRECONDITION] = {412, "Precondition Failed"},
        [ERROR_TOO_LARGE] = {413, "Content Too Large"},
        [ERROR_UNPROCESSABLE] = {422, "Unprocessable Content"},
        [ERROR_CANCELLED] = {409, "Conflict"},
        [ERROR_BUSY] = {503, "Service Unavailable"},
        [ERROR_INTERNAL] = {500, "Internal Server Error"},
    };
    Buffer *out = buffer_new(arena);
    json_write_open(out, '{');
    json_write_string_field(out, "type", "about:blank");
    json_write_string_field(out, "title", kinds[error->kind].title);
    json_write_integer_field(out, "status", kinds[error->kind].status);
    json_write_string_field(out, "detail", error->message);
    json_write_members(out, members);
    json_write_close(out, '}');
    buffer_append_char(out, '\n');
    Response response = {.status = kinds[error->kind].status,
                         .media_type = PROBLEM_MEDIA_TYPE,
                         .body = stream_from_bytes(arena, buffer_get_bytes(out)),
                         .detail = arena_strdup(arena, error->message)};
    if (error->kind == ERROR_UNAUTHENTICATED)
        PUSH(arena, response.headers, (KeyValue){.key = "WWW-Authenticate", .value = "Bearer"});
    if (error->kind == ERROR_BUSY)
        PUSH(arena, response.headers, (KeyValue){.key = "Retry-After", .value = "1"});
    return response;
}

Response api_make_problem_response(const Error *error, Arena *arena) {
    return make_problem_response(error, (Bytes){}, arena);
}

Response api_handle_request(Database *database, const Request *request, Arena *arena) {
    Response response = {.status = 200};
    Error error = {};
    HandlerContext handler = {.request = request,
                              .response = &response,
                              .arena = arena_new_child(arena),
                              .database = database,
                              .started_ms = clock_get_ms(),
                              .error = &error};
    bool succeeded = error_try(dispatch_request, &handler, &error);
    cancellation_set_flag(nullptr);
    if (succeeded) return response;
    Bytes members =
        handler.problem_members ? bytes_copy(arena, bytes_from_string(handler.problem_members)) : (Bytes){};
    // Releases the request's locks, and rolls back its chunks, before the client receives the error.
    arena_clear(handler.arena);
    response = make_problem_response(&error, members, arena);
    if (error.kind == ERROR_METHOD)
        PUSH(arena, response.headers,
             (KeyValue){.key = "Allow", .value = list_allowed_methods(request->path, arena)});
    return response;
}
