// The route table. openapi/ describes each route, and tests/unit/openapi_test.c checks that both agree.
#include "api/routes.h"

#define NO_QUERY ((const char *const[]){nullptr})

const Route api_routes[] = {
    // The server, graphs and runs
    {"GET", "/v1/health", NO_QUERY, api_handle_health, ROUTE_PUBLIC | ROUTE_LIGHTWEIGHT},
    {"GET", "/v1/openapi.json", NO_QUERY, api_handle_openapi,
     ROUTE_PUBLIC | ROUTE_LIGHTWEIGHT | ROUTE_STATIC},
    {"GET", "/v1/passes", NO_QUERY, api_handle_pass_list, ROUTE_LIGHTWEIGHT | ROUTE_STATIC},
    {"GET", "/v1/graphs", STRINGS("after", "limit"), api_handle_graph_list, ROUTE_LIGHTWEIGHT},
    {"PUT", "/v1/graphs/{name}", STRINGS("base", "expect_version", "message", "verify"), api_handle_submit},
    {"GET", "/v1/graphs/{name}", STRINGS("version"), api_handle_summary},
    {"DELETE", "/v1/graphs/{name}", STRINGS("expect_version", "message"), api_handle_delete},
    {"POST", "/v1/graphs/{name}/passes", NO_QUERY, api_handle_passes, ROUTE_ASYNC | ROUTE_TAKES_INPUTS},
    {"GET", "/v1/graphs/{name}/export", STRINGS("format", "version", "file"), api_handle_export},
    {"GET", "/v1/graphs/{name}/history", STRINGS("after", "limit"), api_handle_history, ROUTE_LIGHTWEIGHT},
    {"POST", "/v1/graphs/{name}/revert", NO_QUERY, api_handle_revert},
    {"POST", "/v1/graphs/{name}/fork", NO_QUERY, api_handle_fork},
    {"GET", "/v1/runs", STRINGS("graph", "after", "limit"), api_handle_run_list, ROUTE_LIGHTWEIGHT},
    {"GET", "/v1/runs/{id}", NO_QUERY, api_handle_run, ROUTE_LIGHTWEIGHT},
    {"POST", "/v1/runs/{id}/cancel", NO_QUERY, api_handle_cancel, ROUTE_LIGHTWEIGHT},
    {"GET", "/v1/session", NO_QUERY, api_handle_session, ROUTE_LIGHTWEIGHT},
    {"GET", "/metrics", NO_QUERY, api_handle_metrics, ROUTE_LIGHTWEIGHT},
    {"POST", "/v1/sql", NO_QUERY, api_handle_sql, ROUTE_READ_ONLY},
    // Changes
    {"GET", "/v1/graphs/{name}/diff", STRINGS("from", "to", "other", "format"), api_handle_diff},
    {"GET", "/v1/graphs/{name}/nodes/{id}", STRINGS("version"), api_handle_node},
    {"GET", "/v1/graphs/{name}/blame", STRINGS("node", "version"), api_handle_blame},
    // Checks and comparisons
    {"POST", "/v1/check", NO_QUERY, api_handle_check, ROUTE_READ_ONLY},
    {"POST", "/v1/graphs/{name}/compare", NO_QUERY, api_handle_compare, ROUTE_READ_ONLY | ROUTE_TAKES_INPUTS},
    {"POST", "/v1/graphs/{name}/bisect", NO_QUERY, api_handle_bisect, ROUTE_READ_ONLY | ROUTE_TAKES_INPUTS},
    {"POST", "/v1/graphs/{name}/profile", STRINGS("version", "message"), api_handle_profile,
     ROUTE_TAKES_INPUTS},
    // Pipelines
    {"GET", "/v1/pipelines", STRINGS("after", "limit"), api_handle_pipeline_list, ROUTE_LIGHTWEIGHT},
    {"PUT", "/v1/pipelines/{name}", NO_QUERY, api_handle_pipeline_save},
    {"GET", "/v1/pipelines/{name}", STRINGS("version"), api_handle_pipeline_get, ROUTE_LIGHTWEIGHT},
    {"DELETE", "/v1/pipelines/{name}", STRINGS("expect_version", "message"), api_handle_pipeline_retire},
    {"GET", "/v1/pipelines/{name}/history", STRINGS("after", "limit"), api_handle_pipeline_history,
     ROUTE_LIGHTWEIGHT},
    // The browser page
    {"GET", "/", NO_QUERY, api_handle_page_file, ROUTE_PUBLIC | ROUTE_LIGHTWEIGHT | ROUTE_STATIC},
    {"GET", "/page/{file}", NO_QUERY, api_handle_page_file, ROUTE_PUBLIC | ROUTE_LIGHTWEIGHT | ROUTE_STATIC},
    {"GET", "/v1/graphs/{name}/outline", STRINGS("version"), api_handle_outline},
    {"GET", "/v1/graphs/{name}/nodes/{id}/statistics", STRINGS("version"), api_handle_statistics},
    // Maintenance. A backup has no route: it contains the hashes of the tokens, and a client must not
    // choose a path on the server.
    {"POST", "/v1/gc", NO_QUERY, api_handle_gc},
    {},
};
