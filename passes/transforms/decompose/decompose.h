// The library of decompositions: each expresses one operator by others. convert-opset uses it for operators
// that an opset lacks, and legalize for those that a device lacks.
//
// A decomposition is applied recursively, until the target accepts every new node. Where an operator has
// several decompositions, the cheapest one that succeeds is used.
#pragma once

#include "rewrite/rewriter.h"

// The arguments and results of decompose_node(). The new nodes are always written in the opset that the scope
// imports at the time of the call.
typedef struct {
    int64_t source_opset; // the opset in which the node is written; 0 for that of its scope
    int64_t target_opset; // new nodes use only operators and dtypes that it has; 0 for that of the scope
    // Optional: returns whether the target accepts the new `node`, whose shapes have been inferred.
    bool (*accepts_node)(void *context, const Node *node);
    void *context; // for `accepts_node`

    Nodes created_nodes; // set on success: the new nodes in topological order, in Rewriter.arena
    const char *reason;  // set on failure: why, without the node's name; in PassRun.arena
} DecomposeRequest;

// Returns whether the library has a decomposition of the operator `code`.
bool decompose_has_operator(OpCode code);

// Replaces `node` by other operators, and erases it. Its outputs' names and declared types move to their
// replacements. Returns false, and leaves the graph unchanged, if no decomposition is exact here.
//
// `rewriter` must have an analysis in which `node` has been inferred; the new nodes are inferred too. The
// edit log credits the change to the rule "decompose-<operator>", which stays the current rule.
// Temporary data goes to Rewriter.scratch, which the caller should clear.
[[nodiscard]] bool decompose_node(Rewriter *rewriter, Node *node, DecomposeRequest *request);
