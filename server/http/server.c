#include "http/server.h"

#include "http/lazy_microhttpd.h"
#include "http/peer.h"
#include "http/upload.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>

constexpr unsigned MAX_CONNECTIONS = 256;
// libmicrohttpd delivers an upload in chunks of half this size.
constexpr size_t CONNECTION_MEMORY_BYTES = 256 << 10;
// A request body up to this size is buffered before the handler runs.
constexpr int64_t MAX_BUFFERED_BODY_BYTES = 256 << 10;
constexpr int64_t RESPONSE_CHUNK_BYTES = 256 << 10;

// One request and its response.
typedef struct {
    Arena *arena;
    struct MHD_Connection *connection;
    Request request;
    Response response;
    Buffer *body;   // a buffered request body, or nullptr
    Upload *upload; // a streamed request body, or nullptr
    int64_t received_bytes;
} Exchange;

// What libmicrohttpd passes to one call of the access handler.
typedef struct {
    Exchange **exchange;
    Service *service;
    struct MHD_Connection *connection;
    const char *path, *method;
    Bytes chunk;
} AccessEvent;

static const char *get_header(const Exchange *exchange, const char *name) {
    return MHD_lookup_connection_value(exchange->connection, MHD_HEADER_KIND, name);
}

static enum MHD_Result add_query_argument(void *context, enum MHD_ValueKind, const char *key,
                                          const char *value) {
    Exchange *exchange = context;
    if (*key) PUSH(exchange->arena, exchange->request.query, (KeyValue){key, value ? value : ""});
    return MHD_YES;
}

// A decoded %00 would silently truncate a name, so it stays encoded, and the name check rejects it.
static size_t unescape_url(void *, struct MHD_Connection *, char *url) {
    return strstr(url, "%00") ? strlen(url) : MHD_http_unescape(url);
}

typedef struct {
    InputStream *stream;
    char *into;
    size_t size;
} ResponseChunk;

static bool fill_response_chunk(void *context, Error *) {
    ResponseChunk *chunk = context;
    chunk->size = stream_read_fully(chunk->stream, chunk->into, chunk->size);
    return !chunk->stream->failure_reason;
}

static ssize_t read_response_chunk(void *stream, uint64_t, char *into, size_t size) {
    ResponseChunk chunk = {.stream = stream, .into = into, .size = size};
    Error error;
    if (!error_try(fill_response_chunk, &chunk, &error)) return MHD_CONTENT_READER_END_WITH_ERROR;
    return chunk.size ? (ssize_t)chunk.size : MHD_CONTENT_READER_END_OF_STREAM;
}

static struct MHD_Response *create_mhd_response(Arena *arena, InputStream *body) {
    if (body->size < 0 || body->size > RESPONSE_CHUNK_BYTES)
        return MHD_create_response_from_callback(body->size < 0 ? MHD_SIZE_UNKNOWN : (uint64_t)body->size,
                                                 RESPONSE_CHUNK_BYTES, read_response_chunk, body, nullptr);
    char *contents = arena_alloc_raw(arena, (size_t)body->size);
    return MHD_create_response_from_buffer(stream_read_fully(body, contents, (size_t)body->size), contents,
                                           MHD_RESPMEM_PERSISTENT);
}

static bool queue_response(Exchange *exchange) {
    const Response *response = &exchange->response;
    struct MHD_Response *mhd_response =
        arena_check_allocation(create_mhd_response(exchange->arena, response->body));
    MHD_add_response_header(mhd_response, "Content-Type", response->media_type);
    MHD_add_response_header(mhd_response, "X-Content-Type-Options", "nosniff");
    EACH (field, response->headers) MHD_add_response_header(mhd_response, field->key, field->value);
    request_record_response(exchange->request.state, response);
    enum MHD_Result queued =
        MHD_queue_response(exchange->connection, (unsigned)response->status, mhd_response);
    MHD_destroy_response(mhd_response);
    return queued == MHD_YES;
}

static bool run_handler(void *context, Error *) {
    Exchange *exchange = context;
    exchange->response = request_handle(exchange->request.state);
    return true;
}

static int64_t get_body_size(const Exchange *exchange) {
    const char *length = get_header(exchange, "Content-Length");
    int64_t size = 0;
    if (get_header(exchange, "Transfer-Encoding")) return -1;
    return !length || string_parse_integer(length, &size) ? size : INT64_MAX;
}

typedef struct {
    Arena *arena;
    const char *name;
    Buffer *values; // nullptr until a field is found
} ListHeader;

static enum MHD_Result append_field(void *context, enum MHD_ValueKind, const char *name, const char *value) {
    ListHeader *list = context;
    if (strcasecmp(name, list->name) != 0) return MHD_YES;
    if (list->values)
        buffer_append_string(list->values, ", ");
    else
        list->values = buffer_new(list->arena);
    buffer_append_string(list->values, value ? value : "");
    return MHD_YES;
}

// Returns all fields called `name` joined by commas, or nullptr if there is none (RFC 9110, section 5.3).
static const char *get_list_header(const Exchange *exchange, const char *name) {
    ListHeader list = {.arena = exchange->arena, .name = name};
    MHD_get_connection_values(exchange->connection, MHD_HEADER_KIND, append_field, &list);
    return list.values ? buffer_get_string(list.values) : nullptr;
}

static void read_headers(Exchange *exchange) {
    Request *request = &exchange->request;
    request->actor = get_header(exchange, "Passbook-Actor");
    request->accept = get_header(exchange, "Accept");
    request->if_none_match = get_list_header(exchange, "If-None-Match");
    request->if_match = get_list_header(exchange, "If-Match");
    request->source_id = get_header(exchange, "Passbook-Source");
    request->authorization = get_header(exchange, "Authorization");
    request->prefer = get_list_header(exchange, "Prefer");
    request->idempotency_key = get_header(exchange, "Idempotency-Key");
    MHD_get_connection_values(exchange->connection, MHD_GET_ARGUMENT_KIND, add_query_argument, exchange);
}

// A cross-origin page cannot make a browser send a token, so only a request without one needs an origin
// check.
static bool admit_request(void *context, Error *error) {
    const Exchange *exchange = context;
    RequestState *state = exchange->request.state;
    TRY(request_admit(state, get_body_size(exchange), error));
    return !request_is_unauthenticated(state) ||
           http_check_origin(exchange->arena, get_header(exchange, "Host"), get_header(exchange, "Origin"),
                             error);
}

static bool begin_exchange(const AccessEvent *event, Error *error) {
    Arena *arena = arena_new();
    Exchange *exchange = *event->exchange = NEW(arena, Exchange);
    *exchange = (Exchange){.arena = arena,
                           .connection = event->connection,
                           .request = {.method = event->method, .path = event->path}};
    read_headers(exchange);
    exchange->request.peer_uid =
        MHD_get_connection_info(event->connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    const void *peer =
        MHD_get_connection_info(event->connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
    request_open(event->service, &exchange->request, address_format_host(arena, peer), arena);
    if (!error_try(admit_request, exchange, error)) {
        exchange->response = api_make_problem_response(error, arena);
        return queue_response(exchange);
    }
    int64_t size = get_body_size(exchange);
    if (size >= 0 && size <= MAX_BUFFERED_BODY_BYTES) {
        exchange->body = buffer_new(arena);
        return true;
    }
    exchange->upload = upload_new(arena, size);
    exchange->request.body = upload_get_stream(exchange->upload);
    upload_start(exchange->upload, run_handler, exchange);
    return true;
}

// Returning false closes the connection.
static bool advance_exchange(void *context, Error *error) {
    const AccessEvent *event = context;
    Exchange *exchange = *event->exchange;
    if (!exchange) return begin_exchange(event, error);
    if (event->chunk.size) {
        exchange->received_bytes += (int64_t)event->chunk.size;
        if (exchange->upload)
            upload_push(exchange->upload, event->chunk);
        else if (exchange->body)
            buffer_append(exchange->body, event->chunk.data, event->chunk.size);
        // A response cannot be sent during an upload, so a chunked body far over its limit closes the
        // connection.
        return api_admit_request(&exchange->request, exchange->received_bytes / 2, error);
    }
    if (exchange->upload) return upload_finish(exchange->upload, error) && queue_response(exchange);
    if (!exchange->body) return false;
    exchange->request.body = stream_from_bytes(exchange->arena, buffer_get_bytes(exchange->body));
    return run_handler(exchange, error) && queue_response(exchange);
}

// libmicrohttpd counts the time spent in a handler as idle time, so it would drop an upload whose consumer
// waited for the write lock. Enabling a timeout restarts it.
static void restart_idle_timer(struct MHD_Connection *connection) {
    unsigned seconds =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_TIMEOUT)->connection_timeout;
    MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, seconds);
}

static enum MHD_Result handle_access(void *service, struct MHD_Connection *connection, const char *path,
                                     const char *method, const char *version, const char *chunk,
                                     size_t *chunk_size, void **state) {
    (void)version;
    AccessEvent event = {.exchange = (Exchange **)state,
                         .service = service,
                         .connection = connection,
                         .path = path,
                         .method = method,
                         .chunk = {chunk, *chunk_size}};
    Error error;
    *chunk_size = 0;
    bool keeps_connection = error_try(advance_exchange, &event, &error);
    restart_idle_timer(connection);
    return keeps_connection ? MHD_YES : MHD_NO;
}

// A connection's context is the uid of its peer, or nullptr if that is unknown.
static void handle_connection_event(void *, struct MHD_Connection *connection, void **peer_uid,
                                    enum MHD_ConnectionNotificationCode code) {
    uid_t uid;
    if (code == MHD_CONNECTION_NOTIFY_CLOSED) {
        free(*peer_uid);
        return;
    }
    int descriptor = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    *peer_uid = peer_find_uid(descriptor, &uid) ? malloc(sizeof uid) : nullptr;
    if (*peer_uid) memcpy(*peer_uid, &uid, sizeof uid);
}

static void release_exchange(void *, struct MHD_Connection *, void **state, enum MHD_RequestTerminationCode) {
    const Exchange *exchange = *state;
    if (exchange) arena_free(exchange->arena);
    *state = nullptr;
}

static void stop_daemon(void *daemon) {
    MHD_stop_daemon(daemon);
}

bool http_start_server(Arena *arena, Service *service, const Listener *listener, int *port, Error *error) {
    struct MHD_OptionItem tls[] = {{MHD_OPTION_HTTPS_MEM_CERT, 0, (void *)listener->certificate.data},
                                   {MHD_OPTION_HTTPS_MEM_KEY, 0, (void *)listener->key.data},
                                   {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"},
                                   {MHD_OPTION_END}};
    unsigned flags =
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_INTERNAL_POLLING_THREAD | MHD_USE_POLL | MHD_USE_ITC;
    if (listener->address.any.sa_family == AF_INET6) flags |= MHD_USE_DUAL_STACK;
    if (listener->certificate.data) flags |= MHD_USE_TLS;
    errno = 0;
    // clang-format off
    struct MHD_Daemon *daemon = MHD_start_daemon(flags, 0, nullptr, nullptr, handle_access, service,
        MHD_OPTION_SOCK_ADDR, &listener->address,
        MHD_OPTION_ARRAY, listener->certificate.data ? tls : &tls[COUNT_OF(tls) - 1],
        MHD_OPTION_NOTIFY_COMPLETED, release_exchange, nullptr,
        MHD_OPTION_NOTIFY_CONNECTION, handle_connection_event, nullptr,
        MHD_OPTION_UNESCAPE_CALLBACK, unescape_url, nullptr,
        MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)listener->idle_timeout_seconds,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_MEMORY_BYTES,
        MHD_OPTION_END);
    // clang-format on
    if (!daemon && listener->certificate.data && errno != EADDRINUSE && errno != EADDRNOTAVAIL &&
        errno != EACCES)
        return fail(error, ERROR_INVALID,
                    "the certificate and key must be matching PEM files, and the key must have no password");
    if (!daemon) return fail(error, ERROR_INVALID, "%s", strerror(errno));
    arena_defer(arena, stop_daemon, daemon);
    *port = MHD_get_daemon_info(daemon, MHD_DAEMON_INFO_BIND_PORT)->port;
    return true;
}
