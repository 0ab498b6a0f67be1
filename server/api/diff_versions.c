// The handler of `diff`: two versions of one graph, or of two graphs, as JSON, text or DOT.
#include "api/routes.h"
#include "formats/diff/diff.h"

#include "base/suggest.h"
#include "formats/text/dot.h"
#include "ir/matching/assign_ids.h"

// Ids are unrelated between two graphs, so the second graph is renumbered to match the first, and is not
// cached afterwards.
static bool compute_delta_between_graphs(HandlerContext *handler, const GraphHead *head, int64_t from,
                                         const GraphHead *other, int64_t to, Graph **owner_graph,
                                         Delta *delta) {
    Lease *before, *after;
    TRY(lease_acquire_version(handler->session, head, from, &before, handler->error) &&
        lease_acquire_version(handler->session, other, to, &after, handler->error));
    after->version = 0;
    matching_assign_ids(after->graph, before->graph,
                        (FreeIds){.next_node = head->next_node, .next_scope = head->next_scope},
                        handler->arena);
    *owner_graph = after->graph;
    *delta = delta_compute(handler->arena, before->graph, after->graph);
    return true;
}

bool api_handle_diff(HandlerContext *handler) {
    enum { FORMAT_JSON, FORMAT_TEXT, FORMAT_DOT };
    GraphHead head, other;
    int64_t from, to;
    size_t format;
    Delta delta;
    const char *other_name = handler_get_query_string(handler, "other", nullptr);
    TRY(suggestion_find_name(handler_get_query_string(handler, "format", "json"),
                             STRINGS("json", "text", "dot"), "format", &format, handler->error));
    TRY(handler_find_graph(handler, handler->name, &head) &&
        handler_find_graph(handler, other_name ? other_name : handler->name, &other));
    TRY(handler_read_query_version(handler, &other, "to", other.version, &to) &&
        handler_read_query_version(handler, &head, "from", other_name ? head.version : MAX(to - 1, 1),
                                   &from));
    Graph *owner_graph = lease_acquire_empty(handler->session)->graph;
    if (other.id == head.id)
        TRY(db_read_delta(handler->session, &head, from, to, owner_graph, &delta, handler->error));
    else
        TRY(compute_delta_between_graphs(handler, &head, from, &other, to, &owner_graph, &delta));
    if (format == FORMAT_JSON) {
        json_write_string_field(handler->out, "graph", handler->name);
        json_write_optional_field(handler->out, "other", other_name);
        json_write_integer_field(handler->out, "from", from);
        json_write_integer_field(handler->out, "to", to);
        diff_write_json(handler->out, &delta, &owner_graph->weights, handler->arena);
        return true;
    }
    Buffer *body = buffer_new(handler->arena);
    if (format == FORMAT_TEXT)
        diff_write_text(body, &delta, &owner_graph->weights, handler->arena);
    else
        dot_write_diff(body, &delta, handler->arena);
    handler_set_response_body(
        handler, format == FORMAT_TEXT ? "text/plain; charset=utf-8" : "text/vnd.graphviz; charset=utf-8",
        buffer_get_bytes(body));
    return true;
}
