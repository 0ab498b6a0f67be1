// Resolves the selections in a request: nodes by name, glob, id or SQL query, and tensors by name. The runner
// resolves PARAM_NODES parameters; a pass resolves the selections that are nested in other parameters.
#pragma once

#include "base/json_read.h"
#include "ir/graph.h"

// The interface through which the server executes the query of a selection.
typedef struct SqlSelector SqlSelector;
struct SqlSelector {
    // Executes `request`, which is {"sql": …}, and sets `*rows` to an array of arrays.
    bool (*select)(const SqlSelector *self, const json_t *request, json_t **rows, Error *error);
};

// Sets `nodes` to the nodes that `items`, an array or a single item, selects, sorted by id and without
// duplicates. A name is that of a node or of one of its outputs. Each item except a query must match a node.
[[nodiscard]] bool selection_resolve_nodes(Graph *graph, const json_t *items, const SqlSelector *selector,
                                           Arena *arena, Nodes *nodes, Error *error);
// Returns a new JSON array of the ids of `nodes`.
json_t *selection_from_nodes(Nodes nodes);

// Finds the tensor that `name` denotes in `scope` or, if `scope` is nullptr, the outermost tensor with that
// name.
[[nodiscard]] bool selection_resolve_tensor(Graph *graph, const char *name, const Scope *scope, Arena *arena,
                                            Value **tensor, Error *error);
