// Opset conversion, for `convert-opset` and for the passes that need a particular opset. docs/opset.md
// describes the conversions.
#pragma once

#include "rewrite/rewriter.h"

// A node that has no exact equivalent in the target opset.
typedef struct {
    uint32_t node_id;    // the node of the original graph
    const char *label;   // its node_get_label()
    const char *op_name; // its operator
    const char *reason;  // does not name the node
} OpsetFailure;

typedef VEC(OpsetFailure) OpsetFailures;

// Converts the root, its bodies and the functions to `opset` of the default domain, decomposes the operators
// that `opset` lacks, and sets the IR version. Runs a shape analysis, so the pass must declare
// ANALYSIS_SHAPES, and earlier analyses become invalid. If a node cannot be converted, it fails with a list
// of such nodes, and the graph must be discarded. With `failures`, it appends them there instead, in
// `run->arena`, and succeeds.
[[nodiscard]] bool opset_convert_graph(PassRun *run, int64_t opset, OpsetFailures *failures);

// Converts `node`, which is written for `source_opset`, to the opset of its scope. Its inputs and outputs
// must have abstract values in `rewriter->analysis`. New nodes go through rewriter_notify_inserted(), and
// `node` may be replaced. Returns nullptr, or the reason for a failure, in `rewriter->run->arena`; the graph
// then computes the same, but has a node that is invalid in its opset.
[[nodiscard]] const char *opset_convert_node(Rewriter *rewriter, Node *node, int64_t source_opset);

// Sets the error of `run` to a list of `failures`, grouped by operator and reason, and returns false.
// `target` completes "cannot be converted to".
bool opset_report_failures(PassRun *run, const char *target, OpsetFailures failures);
