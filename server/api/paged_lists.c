// The handlers that list graphs, versions and runs, one page at a time.
#include "api/routes.h"

static constexpr int DEFAULT_HISTORY_PAGE_SIZE = 1000;

bool api_handle_graph_list(HandlerContext *handler) {
    Page page;
    TRY(handler_read_page(handler, DEFAULT_PAGE_SIZE, &page));
    listing_write_graphs(handler->session, page, handler->out);
    return true;
}

bool api_handle_history(HandlerContext *handler) {
    Page page;
    GraphHead head;
    TRY(handler_read_numbered_page(handler, DEFAULT_HISTORY_PAGE_SIZE, &page) &&
        handler_find_graph(handler, handler->name, &head));
    json_write_string_field(handler->out, "graph", handler->name);
    listing_write_versions(handler->session, &head, page, handler->out);
    return true;
}

bool api_handle_run_list(HandlerContext *handler) {
    Page page;
    TRY(handler_read_numbered_page(handler, DEFAULT_PAGE_SIZE, &page));
    listing_write_runs(handler->session, handler_get_query_string(handler, "graph", nullptr), page,
                       handler->out);
    return true;
}
