// Groups the eligible nodes of a scope for the target "cpu", so that one kernel per group creates no cycle.
//
// A node's level is the largest number of kernels on a path to it, and a group is a connected set of nodes of
// one level. A size that a kernel derives from shapes is no dependency, so the Shape of a tensor does not
// separate that tensor from the Reshape that uses the result.
#pragma once

#include "rewrite/grouping.h"
#include "transforms/fuse/cpu/candidates.h"

// Returns the groups of `sorted`, whose nodes are classified and in topological order, as each group is. Any
// consecutive part of a group may become a kernel too, and the rest may stay as it is.
NodeGroups groups_find_components(Nodes sorted, Arena *arena);
