// Lists nodes and scopes in a deterministic order, which depends only on stored data. Use scope_get_nodes for
// the order by key, and scope_get_sorted_nodes if producers must precede their users.
#pragma once

#include "ir/graph.h"

// Returns the nodes of `scope`, sorted by order key. The scope owns the array, which is valid until a node is
// added.
Nodes scope_get_nodes(Scope *scope);
// Appends the result of scope_get_nodes to `list`.
void scope_append_nodes(Arena *arena, Nodes *list, Scope *scope);
// Stores the nodes in `sorted`, each after its dependencies and otherwise by order key. Fails on a cycle, and
// then stores the nodes of the cycle.
[[nodiscard]] bool scope_sort_topologically(Scope *scope, Arena *arena, Nodes *sorted, Error *error);
// As scope_sort_topologically, but throws on a cycle.
Nodes scope_get_sorted_nodes(Scope *scope, Arena *arena);
// Returns the Data nodes that are not captures, sorted by index.
Nodes scope_list_inputs(Scope *scope, Arena *arena);
// Returns all scopes in preorder: the tree of the root, then that of each function.
Scopes graph_list_scopes(Graph *graph, Arena *arena);
// Returns `scope` and all nested bodies, in preorder.
Scopes scope_list_subtree(Scope *scope, Arena *arena);

// Sorts `nodes` by id and removes duplicates.
void nodes_sort_by_id(Nodes *nodes);

// Returns whether a file lists `node` as an input or an initializer, instead of among the nodes.
bool node_is_input_or_initializer(const Node *node);
// Returns the order of an export: the inputs, the initializers by order key, the other nodes in topological
// order, and the NetOutput. Omits captures, which files do not list.
Nodes scope_list_in_file_order(Scope *scope, Arena *arena);
