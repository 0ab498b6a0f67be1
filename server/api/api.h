// The API, independent of transport: fill a Request, call api_handle_request, and read the Response. The HTTP
// server and the command line both use it.
#pragma once

#include "db/db.h"
#include "formats/onnx/external_files.h"

#include <sys/types.h>

typedef struct {
    const char *key, *value; // of a query parameter or a header
} KeyValue;

// The progress of a request. Other threads read it, and may set `is_cancelled`.
typedef struct Progress Progress;
struct Progress {
    _Atomic(const char *) pass;     // the current pass; nullptr before the first
    atomic_size_t step, step_count; // `step` counts from 1
    atomic_bool is_cancelled;       // cancellation has been requested
    // Called once the request is valid and its audit record is ready. May be nullptr.
    void (*on_start)(Progress *progress, Session *session, Run *run);
};

// The service's state of one request, from its headers until both its response and its work have ended.
typedef struct RequestState RequestState;

// The state of the service, and the access rights of a request.
typedef struct {
    bool is_draining; // the server is stopping
    bool can_write;   // the client may change data
    bool has_token;   // the client presented a valid token
} ServiceStatus;

// A snapshot of a Progress.
typedef struct {
    const char *pass;        // the current pass; nullptr before the first
    size_t step, step_count; // `step` counts from 1
    bool is_cancelled;       // cancellation has been requested
} RunProgress;

// The calls from handlers to the service, which is the layer above the API.
typedef struct {
    // Returns the status that applies to the request.
    ServiceStatus (*get_status)(const RequestState *state);
    // Returns false unless the server is executing run `id`. With `should_cancel`, requests its cancellation.
    bool (*find_run)(const RequestState *state, int64_t id, bool should_cancel, RunProgress *progress);
    // Appends the service's metrics to `out`.
    void (*write_metrics)(const RequestState *state, Buffer *out, Arena *arena);
} ServiceInterface;

typedef struct {
    const char *method, *path; // the path is decoded
    VEC(KeyValue) query;       // decoded, in order
    InputStream *body;         // the request body
    ExternalFiles *files;      // the external data of a submitted model; nullptr unless that is a local file

    // Each of the fields below may be nullptr.
    const char *actor; // the user to whom the history attributes the request
    // The headers of these names.
    const char *accept, *if_none_match, *authorization, *prefer, *idempotency_key;
    const char *if_match;  // like `if_none_match` and `prefer`, all fields of that name joined by commas
    const char *source_id; // Passbook-Source: identifies the file that is submitted
    const uid_t *peer_uid; // the local user who owns the client's socket, if that is known
    Progress *progress;    // receives progress, and allows cancellation
    RequestState *state;   // set by request_open
    const ServiceInterface *service; // set if and only if `state` is
} Request;

typedef struct {
    int status;             // the HTTP status code
    const char *media_type; // the value of Content-Type
    InputStream *body;      // reading it may throw
    VEC(KeyValue) headers;  // other than Content-Type
    const char *detail;     // the error message if the body is a problem document; else nullptr
} Response;

// The media type of a problem document.
constexpr char PROBLEM_MEDIA_TYPE[] = "application/problem+json";

// Executes `request`. The response is allocated in `arena`. An error is returned as a problem document.
Response api_handle_request(Database *database, const Request *request, Arena *arena);
// Fails if a body of `size` bytes (-1 if unknown) is over the route's limit. Call it before the body is
// received.
[[nodiscard]] bool api_admit_request(const Request *request, int64_t size, Error *error);
// Returns `error` as an RFC 9457 problem document.
Response api_make_problem_response(const Error *error, Arena *arena);

// By default a route requires a token and counts as a job, and one that is not a GET requires write access.
typedef enum {
    ROUTE_PUBLIC = 1,         // needs no token
    ROUTE_LIGHTWEIGHT = 2,    // is served even when the server is busy or stopping
    ROUTE_READ_ONLY = 4,      // changes nothing, although it is a POST
    ROUTE_ASYNC = 8,          // can run in the background
    ROUTE_STATIC = 16,        // needs no database
    ROUTE_TAKES_INPUTS = 128, // its body may hold input tensors, so it has a higher size limit
} RouteFlag;

typedef struct HandlerContext HandlerContext;
typedef struct {
    const char *method, *pattern;            // {name}, {id} and {file} each match one path segment
    const char *const *query_keys;           // the accepted query parameters, then nullptr
    bool (*handle)(HandlerContext *handler); // see routes.h
    unsigned flags;                          // a set of RouteFlag
} Route;

// The route table. Ends with a route whose `method` is nullptr.
extern const Route api_routes[];
#define EACH_ROUTE(route) for (const Route *route = api_routes; route->method; route++)

// Returns the route that matches `request`, or nullptr.
const Route *api_find_route(const Request *request);
// Returns the OpenAPI document, merged from the files in openapi/.
json_t *api_build_openapi(Arena *arena);
