// The checks that ONNX Runtime's shape inference makes when it loads a model, beyond the size mismatches that
// the shape analysis reports: ranks, axes, list lengths and static sizes.
#pragma once

#include "ops/context.h"

// Returns whether a runtime that inferred the same shapes would reject the node of `context`. Changes no
// abstract value.
[[nodiscard]] bool load_checks_is_node_rejected(const OpContext *context);
