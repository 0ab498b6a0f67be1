// The handlers that report on the server: its health, the client's access, runs in progress, and metrics.
#include "api/preconditions.h"
#include "api/prometheus.h"
#include "api/routes.h"
#include "db/access/idempotency.h"

#include <malloc.h>

// A local command has no service, and may write.
static ServiceStatus get_service_status(const Request *request) {
    return request->service ? request->service->get_status(request->state)
                            : (ServiceStatus){.can_write = true};
}

bool api_handle_health(HandlerContext *handler) {
    if (get_service_status(handler->request).is_draining)
        return fail(handler->error, ERROR_BUSY, "the server is stopping");
    json_write_string_field(handler->out, "status", "ok");
    json_write_string_field(handler->out, "build", PASSBOOK_VERSION);
    return true;
}

bool api_handle_session(HandlerContext *handler) {
    ServiceStatus status = get_service_status(handler->request);
    json_write_string_field(handler->out, "actor", handler_get_actor(handler));
    json_write_string_field(handler->out, "access", status.can_write ? "write" : "read");
    json_write_bool_field(handler->out, "signed_in", status.has_token);
    return true;
}

static bool describe_run(HandlerContext *handler, bool should_cancel) {
    int64_t id;
    RunProgress progress;
    TRY(handler_read_path_id(handler, &id));
    if (!listing_write_run(handler->session, id, handler->out))
        return fail(handler->error, ERROR_NOT_FOUND, "there is no run %s", handler->id);
    bool is_unfinished = run_is_unfinished(handler->session, id);
    TRY(!should_cancel || !is_unfinished ||
        preconditions_check(handler, (ResourceState){.description = "the run", .exists = true}));
    if (!is_unfinished || !handler->request->service ||
        !handler->request->service->find_run(handler->request->state, id, should_cancel, &progress))
        return !should_cancel ||
               fail(handler->error, ERROR_CONFLICT, "run %s is not running on this server", handler->id);
    if (should_cancel) handler->response->status = 202;
    json_write_open_field(handler->out, "progress", '{');
    json_write_string_field(handler->out, "pass", progress.pass);
    json_write_integer_field(handler->out, "step", (int64_t)progress.step);
    json_write_integer_field(handler->out, "steps", (int64_t)progress.step_count);
    json_write_bool_field(handler->out, "cancelling", progress.is_cancelled);
    json_write_close(handler->out, '}');
    return true;
}

bool api_handle_run(HandlerContext *handler) {
    return describe_run(handler, false);
}

bool api_handle_cancel(HandlerContext *handler) {
    return describe_run(handler, true);
}

bool api_handle_metrics(HandlerContext *handler) {
    Buffer *out = buffer_new(handler->arena);
    DatabaseStats stats = db_get_stats(handler->session);
    struct mallinfo2 heap = mallinfo2();
    prometheus_write_gauge(out, "graphs", "Graphs stored.", stats.graph_count);
    prometheus_write_gauge(out, "versions", "Versions stored.", stats.version_count);
    prometheus_write_gauge(out, "database_bytes", "The size of the database.", stats.bytes);
    prometheus_write_gauge(out, "heap_bytes", "Memory in use.", (int64_t)(heap.uordblks + heap.hblkhd));
    if (handler->request->service)
        handler->request->service->write_metrics(handler->request->state, out, handler->arena);
    handler_set_response_body(handler, "text/plain; version=0.0.4; charset=utf-8", buffer_get_bytes(out));
    return true;
}
