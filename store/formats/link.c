#include "formats/link.h"

#include "ir/matching/assign_ids.h"
#include "ir/verify.h"

bool graph_link(Graph *graph, Arena *scratch, Error *error) {
    EACH (entry, graph->scopes) {
        Scope *scope = *entry;
        if (!scope || scope->owner) continue;
        if (scope_is_function(scope)) graph_register_function(scope);
        TRY(scope_resolve_inputs(scope, scratch, error));
    }
    TRY(graph_verify(graph, scratch, error));
    matching_number_graph(graph, scratch);
    return true;
}
