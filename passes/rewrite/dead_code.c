#include "rewrite/dead_code.h"

#include "ir/order.h"

static bool remove_dead_functions(Rewriter *rewriter) {
    return dce_remove_uncalled_functions(rewriter->graph, rewriter->arena);
}

const Rule dce_rule = {.name = "dce",
                       .apply = rewriter_erase_if_dead,
                       .apply_to_graph = remove_dead_functions,
                       .accepts_all_nodes = true};

bool dce_remove_uncalled_functions(Graph *graph, Arena *scratch) {
    Scopes functions = graph_list_functions(graph, scratch), pending = {};
    if (!functions.count) return false;
    bool *is_called = NEW_ARRAY(scratch, bool, graph->scopes.count), has_removed = false;
    PUSH(scratch, pending, graph->root);
    while (pending.count) {
        Nodes members = scope_get_nodes(POP(pending));
        EACH (node, members) {
            // A training algorithm, which pins the graph, may call any function.
            if (attrs_find((*node)->annotations, ANNOTATION_PINNED)) return false;
            for (Scope *body = (*node)->bodies; body; body = body->next_body) PUSH(scratch, pending, body);
            Scope *callee = node_get_callee(*node);
            if (callee && !is_called[callee->id]) PUSH(scratch, pending, callee);
            if (callee) is_called[callee->id] = true;
        }
    }
    EACH (function, functions) {
        has_removed |= !is_called[(*function)->id];
        if (!is_called[(*function)->id]) scope_remove(*function);
    }
    return has_removed;
}
