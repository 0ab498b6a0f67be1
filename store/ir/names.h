// Checks, repairs and looks up the names of tensors and nodes.
//
// Files refer to tensors by name, so each use of a name must resolve to one tensor: a name is unique in its
// scope, and no operation in a body shadows an outer tensor that is defined before it. Sibling scopes may
// share names.
#pragma once

#include "ir/graph.h"

// Fails if a tensor name violates those rules.
[[nodiscard]] bool names_check_unique(Graph *graph, Arena *scratch, Error *error);
// Renames the later of two tensors whose names collide, or the earlier if the later is an input or output of
// the graph.
void names_resolve_collisions(Graph *graph, Arena *scratch);
// Renames each node whose name an earlier node of its scope has, since runtimes reject that. Of the nodes
// with one name, one in `preferred` keeps it, if there is any.
void names_make_node_names_unique(Graph *graph, Nodes preferred, Arena *scratch);

// Return the nodes, or the tensors other than captures, that have `name`, which may be nullptr. They scan the
// graph only if the name is shared or its cached node is stale.
Nodes names_find_nodes(const Graph *graph, const Name *name, Arena *arena);
Values names_find_tensors(const Graph *graph, const Name *name, Arena *arena);
// Returns whether another tensor of the graph has the name of an output of `node`.
bool node_shares_tensor_name(const Node *node);

// The undo record of one assignment to Name.bound during a traversal of nested scopes.
typedef struct {
    Name *name;      // the name that was bound
    Value *shadowed; // its previous binding, or nullptr
} NameBinding;
typedef VEC(NameBinding) NameBindings;

// Binds the name of `value` to it, and appends the undo record to `bindings`.
void names_bind_value(Arena *arena, NameBindings *bindings, Value *value);
// Binds the named outputs of all nodes of `scope`.
void names_bind_scope(Arena *arena, NameBindings *bindings, Scope *scope);
// Restores the previous bindings, and empties `bindings`.
void names_unbind_all(NameBindings *bindings);
