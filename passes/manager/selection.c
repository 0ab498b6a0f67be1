#include "manager/selection.h"

#include "base/json_write.h"
#include "base/suggest.h"
#include "ir/names.h"
#include "ir/order.h"
#include "manager/operator_names.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>

// Each glob is matched against every node, so the number of globs is limited.
constexpr int MAX_GLOBS = 256;

typedef struct {
    Graph *graph;
    Arena *arena;
    Nodes nodes;
    int glob_count;
} Selection;

// Returns whether a node or tensor has `name`. A node takes precedence over another node's tensor of the same
// name.
static bool select_nodes_by_name(Selection *selection, const Name *name) {
    Nodes nodes = names_find_nodes(selection->graph, name, selection->arena);
    Values tensors = names_find_tensors(selection->graph, nodes.count ? nullptr : name, selection->arena);
    EACH (node, nodes) PUSH(selection->arena, selection->nodes, *node);
    EACH (tensor, tensors) PUSH(selection->arena, selection->nodes, (*tensor)->node);
    return nodes.count || tensors.count;
}

static bool select_nodes_by_glob(Selection *selection, const char *pattern, Error *error) {
    if (++selection->glob_count > MAX_GLOBS)
        return fail(error, ERROR_TOO_LARGE,
                    "a selection may have at most %d globs, and \"%.200s\" exceeds the limit", MAX_GLOBS,
                    pattern);
    cancellation_check();
    Suggestion suggestion = {.input = pattern};
    bool is_glob = strpbrk(pattern, "*?[");
    size_t previous_count = selection->nodes.count;
    EACH (node, selection->graph->nodes) {
        if (!*node || (*node)->outer || node_get_opcode(*node) == OP_NetOutput) continue;
        if (!is_glob)
            suggestion_add_candidate(&suggestion, node_get_label(*node));
        else if (fnmatch(pattern, node_get_label(*node), 0) == 0)
            PUSH(selection->arena, selection->nodes, *node);
    }
    if (!is_glob) return fail_unknown(&suggestion, "node", error);
    return selection->nodes.count > previous_count ||
           fail(error, ERROR_INVALID, "no node matches \"%.200s\"", pattern);
}

static bool select_nodes_by_sql(Selection *selection, const json_t *request, const SqlSelector *selector,
                                Error *error) {
    json_t *rows, *row;
    size_t i;
    TRY(selector->select(selector, request, &rows, error));
    TRY(operator_name_check_query(selection->graph, json_get_string(json_get_field(request, "sql")),
                                  json_get_field(request, "params"), error));
    json_array_foreach(rows, i, row) {
        if (!json_is_integer(json_array_get(row, 0)))
            return fail(error, ERROR_INVALID,
                        "the first column of the query must be a node id, but is not an integer in row %zu",
                        i + 1);
        // SQL sees the stored head, so an earlier pass of the same request may have removed the node.
        Node *node = graph_find_node(selection->graph, json_integer_value(json_array_get(row, 0)));
        if (node) PUSH(selection->arena, selection->nodes, node);
    }
    return true;
}

static bool resolve_selection_item(Selection *selection, const json_t *item, const SqlSelector *selector,
                                   Error *error) {
    int64_t id;
    if (json_is_object(item)) return select_nodes_by_sql(selection, item, selector, error);
    if (json_to_integer(item, &id)) {
        if (!graph_find_node(selection->graph, id))
            return fail(error, ERROR_INVALID, "there is no node with id %" PRId64, id);
        PUSH(selection->arena, selection->nodes, graph_find_node(selection->graph, id));
        return true;
    }
    if (!json_get_string(item))
        return fail(error, ERROR_INVALID,
                    "a selection item must be a name, a glob, an id or {\"sql\": …}, not %.200s",
                    json_serialize_compact(selection->arena, item));
    return select_nodes_by_name(selection, graph_find_name(selection->graph, json_get_string(item))) ||
           select_nodes_by_glob(selection, json_get_string(item), error);
}

bool selection_resolve_nodes(Graph *graph, const json_t *items, const SqlSelector *selector, Arena *arena,
                             Nodes *nodes, Error *error) {
    Selection selection = {.graph = graph, .arena = arena};
    for (size_t i = 0; i < json_count_items(items); i++) {
        TRY(resolve_selection_item(&selection, json_get_item(items, i), selector, error));
        if (selection.nodes.count > 2 * graph->node_count) nodes_sort_by_id(&selection.nodes);
    }
    *nodes = selection.nodes;
    nodes_sort_by_id(nodes);
    return true;
}

json_t *selection_from_nodes(Nodes nodes) {
    json_t *ids = arena_check_allocation(json_array());
    EACH (node, nodes) json_append_item(ids, json_integer((*node)->id));
    return ids;
}

static bool fail_unknown_tensor(const Graph *graph, const char *name, Error *error) {
    Suggestion suggestion = {.input = name};
    EACH (node, graph->nodes)
        for (uint32_t i = 0; *node && i < (*node)->output_count; i++)
            if ((*node)->outputs[i].name->size)
                suggestion_add_candidate(&suggestion, (*node)->outputs[i].name->string);
    return fail_unknown(&suggestion, "tensor", error);
}

// Returns the priority of a tensor in `scope` for a lookup from `lookup_scope`: lower is better, and INT_MAX
// is invisible. If `lookup_scope` is nullptr, the root and its bodies precede the functions.
static int get_lookup_priority(const Scope *scope, const Scope *lookup_scope) {
    int depth = 0;
    for (const Scope *outer = scope; outer->owner; outer = outer->owner->scope) depth++;
    if (lookup_scope) return scope_is_within(lookup_scope, scope) ? -depth : INT_MAX;
    return scope_is_function(scope_get_top_level(scope)) ? depth + MAX_SCOPE_NESTING + 1 : depth;
}

bool selection_resolve_tensor(Graph *graph, const char *name, const Scope *scope, Arena *arena,
                              Value **tensor, Error *error) {
    Values candidates = names_find_tensors(graph, graph_find_name(graph, name), arena);
    int best_priority = INT_MAX, tie_count = 0;
    if (!candidates.count) return fail_unknown_tensor(graph, name, error);
    EACH (candidate, candidates) {
        int priority = get_lookup_priority((*candidate)->node->scope, scope);
        if (priority > best_priority) continue;
        tie_count = priority == best_priority ? tie_count + 1 : 1;
        best_priority = priority;
        *tensor = *candidate;
    }
    if (best_priority == INT_MAX)
        return fail(
            error, ERROR_UNPROCESSABLE,
            "the tensor \"%.200s\" is defined in another body or function, and is not visible in this scope",
            name);
    return tie_count == 1 || fail(error, ERROR_UNPROCESSABLE,
                                  "%d bodies or functions define a tensor \"%.200s\"", tie_count, name);
}
