// Checks for nodes that a user's edit or rule has created or changed. They find the most common reasons for
// which runtimes reject a node.
#pragma once

#include "analysis/analysis.h"

// Runs the verifier on `node`, and checks that the opset has its operator and that its float attributes are
// floats.
[[nodiscard]] bool type_check_node(const Node *node, Error *error);
// Returns a message if operands of `node` that must have one type have different inferred types, or nullptr.
const char *type_check_find_mismatch(Arena *arena, const Node *node);
// Fails only if the analysis proves that the types or sizes of the operands of `node` are incompatible.
[[nodiscard]] bool type_check_operands(Analysis *analysis, const Node *node, Error *error);
// Returns the inferred type of `value` as a string, such as "float32[batch,4]".
const char *type_check_format_type(Analysis *analysis, const Value *value, Arena *arena);
