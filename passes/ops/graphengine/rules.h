// The rows of the operator table for GraphEngine's operators. Their cost and sharding rules run those of the
// equivalent ONNX operator. They have no shape rule, since every tensor has a descriptor.
#pragma once

#include "ops/op_table.h"

// Returns the row for `node`, which must be of the domain "ge". It is empty if the operator is unknown.
const OpInfo *ge_rules_get_info(const Node *node);
