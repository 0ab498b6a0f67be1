// Constants. Initializers and ONNX Constant nodes both become Const nodes on import; ANNOTATION_FORM records
// which were Constant nodes, for the export.
#pragma once

#include "ir/graph.h"

constexpr int FIRST_OPSET_WITH_INTEGER_CONSTANTS = 9;

// Returns the type of the value of a Const, or nullptr if it has no tensor as its value.
const Type *constant_get_type(Arena *arena, const Node *constant);
// Converts an ONNX Constant node to a Const with ANNOTATION_FORM. Any other node is unchanged.
void constant_canonicalize(Node *node);
// Returns whether an ONNX Constant node may hold the value of `constant` at its scope's opset. Before opset 9
// it holds only float16, float32 and float64, so any other Const must not get ANNOTATION_FORM.
[[nodiscard]] bool constant_is_valid_as_node(const Node *constant);
// Returns whether `node` is a Const, or one of GraphEngine's constants or PlaceHolders for a weight.
bool constant_is_any_dialect(const Node *node);
