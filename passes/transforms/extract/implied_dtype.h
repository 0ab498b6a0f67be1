// Finds the dtype of a tensor that forward inference leaves unknown, as after an unknown operator. The pass
// extract uses it to declare new inputs and outputs.
#pragma once

#include "ir/graph.h"

// Returns the dtype that the type constraints of the operators around `value` imply for it, or DT_UNDEFINED.
// The abstract values must be current. The cost is linear in the visited tensors of unknown dtype.
DType extract_find_implied_dtype(Value *value, Arena *arena);
