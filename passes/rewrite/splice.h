// The low-level part of inlining: moves the nodes of a body, or copies those of a function, into another
// scope. The caller redirects uses and removes the owner or call, as inline.h does.
#pragma once

#include "ir/edit.h"

// The result of a splice.
typedef struct {
    Nodes nodes;     // the nodes that are now in the target scope, in topological order
    Value **results; // the replacement for each output of the owner or call
} Splice;

// Moves `node` out of its body into `scope`. The caller updates its edges.
void splice_hoist_node(Node *node, Scope *scope, int64_t order);

// Moves the nodes of `body` into the scope of its owner. The inputs of `body` must be captures or those of a
// wrapper. The caller removes the owner.
Splice splice_body(Scope *body, Arena *arena);

// Moves the nodes of `body` into `target`, a body of another node in the same scope, and appends its results
// to the target's. `body` may have no inputs but captures.
void splice_append_body(Scope *target, Scope *body, Arena *arena);

// Returns the node count of `top` with every call inlined, or infinity if a function is recursive. `memo` is
// a cache that is valid while the functions are unchanged.
double splice_count_inlined_nodes(Scope *top, HashMap *memo);
// Returns why `call` cannot be inlined, or nullptr if it can.
const char *splice_get_failure_reason(const Node *call, Arena *arena);
// Copies the nodes of the callee into the scope of `call`, and resolves attribute references. The caller
// removes `call`.
Splice splice_function(Node *call, Arena *arena);
// Copies the nodes of `body` into the scope of its owner, with `arguments` for its inputs. The body must be
// outside functions, and its NetOutput must have no control edges.
Splice splice_copy_body(Scope *body, Value *const *arguments, Arena *arena);
