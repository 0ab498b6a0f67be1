// Outlining, the inverse of inlining: moves a group of nodes into the body of a new node. Passes that
// partition or fuse choose the groups, for example with grouping.h.
#pragma once

#include "analysis/analysis.h"
#include "ir/edit.h"
#include "ir/order.h"

// Moves `group`, which is in topological order, into a new node and returns that node. `code` is
// PartitionedCall, FusedGraph or Kernel. The ports get their types from `analysis` or, if that is nullptr,
// from the declarations of the corresponding values.
Node *outline_nodes(Nodes group, OpCode code, Analysis *analysis, Arena *scratch);
