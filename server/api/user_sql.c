// Users' SQL, as a request of its own and inside a node selection.
#include "db/query/user_sql.h"
#include "api/routes.h"

bool api_handle_sql(HandlerContext *handler) {
    json_t *body;
    Bytes response;
    TRY(handler_read_json_body(handler, nullptr, &body));
    const char *accept = handler->request->accept;
    if (json_is_object(body) && !json_get_field(body, "format") && accept && strstr(accept, "text/csv"))
        json_set_field(body, "format", json_string("csv"));
    TRY(user_sql_run(handler->session, body, &response, handler->error));
    bool is_csv = string_equal(json_get_string(json_get_field(body, "format")), "csv");
    handler_set_response_body(handler, is_csv ? "text/csv; charset=utf-8" : "application/json", response);
    return true;
}

typedef struct {
    SqlSelector selector;
    HandlerContext *handler;
} GraphSelector;

// Returns `sql` with each view restricted to the graph in the path. Ids recur across graphs, so a query
// without `graph = …` would select the wrong nodes. The name is safe to interpolate, because
// api_check_graph_name has accepted it.
static const char *restrict_sql_to_graph(const HandlerContext *handler, const char *sql) {
    static const char *const views[] = {
        "nodes",   "edges",   "tensors", "scopes", "nodes_at", "edges_at",   "tensors_at",     "scopes_at",
        "changes", "origins", "history", "blame",  "sources",  "sources_at", "tensor_changes", "profiles"};
    Buffer *query = buffer_new(handler->arena);
    for (size_t i = 0; i < COUNT_OF(views); i++)
        buffer_printf(query, "%s %s AS NOT MATERIALIZED (SELECT * FROM main.%s WHERE graph = '%s')",
                      i ? "," : "WITH", views[i], views[i], handler->name);
    size_t size = strlen(sql);
    while (size && strchr("; \t\r\n", sql[size - 1])) size--;
    buffer_printf(query, " SELECT * FROM (%.*s\n)", (int)size, sql);
    return buffer_get_string(query);
}

static bool select_rows(const SqlSelector *selector, const json_t *request, json_t **rows, Error *error) {
    HandlerContext *handler = ((const GraphSelector *)selector)->handler;
    const char *sql = "";
    Bytes response_json;
    json_t *response, *restricted_request = json_own(handler->arena, json_deep_copy(request));
    TRY(json_check_keys(request, STRINGS("sql", "params"), error) &&
        json_require_field(request, "sql", error) && json_read_string_field(request, "sql", &sql, error));
    json_set_field(restricted_request, "sql", json_string(restrict_sql_to_graph(handler, sql)));
    TRY(user_sql_run(handler->session, restricted_request, &response_json, error) &&
        json_parse(handler->arena, response_json, &response, error));
    *rows = json_get_field(response, "rows");
    return true;
}

const SqlSelector *handler_make_sql_selector(HandlerContext *handler) {
    GraphSelector *self = NEW(handler->arena, GraphSelector);
    *self = (GraphSelector){.selector = {select_rows}, .handler = handler};
    return &self->selector;
}
