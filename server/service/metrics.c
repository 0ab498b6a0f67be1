// Counts requests by route, and writes them in Prometheus's text format.
#include "api/prometheus.h"
#include "service/internal.h"

#include <inttypes.h>

static constexpr double BUCKET_BOUNDS[] = {0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60};

static constexpr int FIRST_STATUS = 200;
static constexpr int STATUS_COUNT = 400;

typedef struct {
    const Route *route;                              // nullptr for requests that matched no route
    uint64_t status_counts[STATUS_COUNT];            // indexed from FIRST_STATUS
    uint64_t bucket_counts[COUNT_OF(BUCKET_BOUNDS)]; // cumulative
    uint64_t count;                                  // of requests
    double seconds;                                  // their total duration
} RouteMetrics;

struct Metrics {
    VEC(RouteMetrics) routes;
};

Metrics *metrics_new(Arena *arena) {
    Metrics *metrics = NEW(arena, Metrics);
    EACH_ROUTE (route) PUSH(arena, metrics->routes, (RouteMetrics){.route = route});
    PUSH(arena, metrics->routes, (RouteMetrics){.route = nullptr});
    return metrics;
}

void metrics_record_request(Metrics *metrics, const Route *route, int status, double seconds) {
    RouteMetrics *counters = metrics->routes.items;
    while (counters->route != route) counters++;
    counters->status_counts[status - FIRST_STATUS]++;
    counters->count++;
    counters->seconds += seconds;
    for (size_t i = 0; i < COUNT_OF(BUCKET_BOUNDS); i++)
        counters->bucket_counts[i] += seconds <= BUCKET_BOUNDS[i];
}

// Starts a sample, and leaves its label set open. Labels come from the route table, so they need no escaping.
static void open_sample(Buffer *out, const char *name, const Route *route) {
    buffer_printf(out, "passbook_%s{method=\"%s\",route=\"%s\"", name, route ? route->method : "",
                  route ? route->pattern : "");
}

static void write_status_counts(Buffer *out, const RouteMetrics *counters) {
    for (int i = 0; i < STATUS_COUNT; i++) {
        if (!counters->status_counts[i]) continue;
        open_sample(out, "requests_total", counters->route);
        buffer_printf(out, ",status=\"%d\"} %" PRIu64 "\n", FIRST_STATUS + i, counters->status_counts[i]);
    }
}

static void write_duration_histogram(Buffer *out, const RouteMetrics *counters) {
    for (size_t i = 0; i < COUNT_OF(BUCKET_BOUNDS); i++) {
        open_sample(out, "request_duration_seconds_bucket", counters->route);
        buffer_printf(out, ",le=\"%g\"} %" PRIu64 "\n", BUCKET_BOUNDS[i], counters->bucket_counts[i]);
    }
    open_sample(out, "request_duration_seconds_bucket", counters->route);
    buffer_printf(out, ",le=\"+Inf\"} %" PRIu64 "\n", counters->count);
    open_sample(out, "request_duration_seconds_sum", counters->route);
    buffer_printf(out, "} %.6f\n", counters->seconds);
    open_sample(out, "request_duration_seconds_count", counters->route);
    buffer_printf(out, "} %" PRIu64 "\n", counters->count);
}

void metrics_write(const RequestState *state, Buffer *out, Arena *arena) {
    Service *service = state->service;
    Metrics snapshot = *service->metrics;
    snapshot.routes.items = NEW_ARRAY(arena, RouteMetrics, snapshot.routes.count);
    pthread_mutex_lock(&service->lock);
    memcpy(snapshot.routes.items, service->metrics->routes.items,
           snapshot.routes.count * sizeof(RouteMetrics));
    int reading_job_count = service->job_counts[false], writing_job_count = service->job_counts[true];
    pthread_mutex_unlock(&service->lock);
    prometheus_write_gauge(out, "reading_jobs", "Jobs in progress that only read.", reading_job_count);
    prometheus_write_gauge(out, "writing_jobs", "Jobs in progress that write.", writing_job_count);
    prometheus_write_gauge(out, "max_jobs", "The limit on each kind of job.", service->options.max_jobs);
    prometheus_write_heading(out, "requests_total", "counter", "Requests that have ended.");
    EACH (counters, snapshot.routes) write_status_counts(out, counters);
    prometheus_write_heading(out, "request_duration_seconds", "histogram",
                             "From a request's headers to its response's end.");
    EACH (counters, snapshot.routes)
        if (counters->count) write_duration_histogram(out, counters);
}
