// A fragment is a list of nodes that a user wrote in the JSON graph format. fragment_read() parses it once,
// into a graph of its own. It can then be matched against the target graph, or copied into it, any number of
// times.
#pragma once

#include "manager/pass.h"

typedef struct {
    Graph *owner_graph; // shares the target graph's arena, so attributes and types need no copying
    Nodes free_inputs;  // an input for each name that is used, also by a control edge, but not defined
    Nodes nodes;        // the other nodes of the root scope, in topological order
    Node *last;         // the node that was listed last
} Fragment;

// Parses `nodes`, which is one node or a non-empty list of nodes.
[[nodiscard]] bool fragment_read(PassRun *run, const json_t *nodes, Fragment *fragment);

// Returns the value of the target graph that corresponds to `original`. While a fragment is copied, each of
// its values and nodes holds its counterpart in `pass_data`. The caller sets those of the free inputs: a
// value in the target scope, or nullptr for an omitted operand.
static inline Value *fragment_get_copy(const Value *original) {
    return original->pass_data;
}

// Where fragment_copy_node() inserts its copies.
typedef struct {
    Scope *scope;         // the target scope
    int64_t order;        // the Node.order of the copies
    Node *anchor;         // the origin of the copies and the base of their names; nullptr keeps their names
    Nodes *created_nodes; // receives each copy, including those in bodies
    Arena *arena;         // for `created_nodes` and temporary data
} InsertionPoint;

// Copies `original`, with its bodies, into the target graph and returns the copy. Its producers must have
// been copied.
Node *fragment_copy_node(const InsertionPoint *insertion, Node *original);
// Gives the existing node `copy` the operator, attributes, operands and bodies of `original`, and adds its
// annotations and control edges.
void fragment_overwrite_node(const InsertionPoint *insertion, Node *original, Node *copy);
