// Keeps rewritten models loadable. A valid model may have a node that would fail, in a branch that is not
// taken or a loop that does not iterate. ONNX Runtime infers shapes there too when it loads the model, and
// rejects the model if that exposes the failure. Almost any rewrite can make its inference more precise, so
// such a node and its dependencies must stay unchanged. The rewrite driver calls these functions.
#pragma once

#include "rewrite/rewriter.h"

// Protects each conditionally executed node that provably fails, and its dependencies, and emits a remark for
// the node. `inlines_constant_ifs` says that the pass removes the untaken branch of a constant condition.
void failing_nodes_protect(Rewriter *rewriter, bool inlines_constant_ifs);

// Hides the operand shapes of failing nodes from inference. This is for failures that only the rewritten
// graph reveals, such as those behind a sequence that a rule resolved. Needs the analysis of an iteration
// that changed nothing. Returns whether it changed the graph.
[[nodiscard]] bool failing_nodes_hide_shapes(Rewriter *rewriter);

// Calls analysis_record_types(analysis, in_value_info), but preserves the exported declarations of the
// outputs of kept nodes, since runtimes start their inference from declarations.
void failing_nodes_record_types(const Rewriter *rewriter, Analysis *analysis, bool in_value_info);
