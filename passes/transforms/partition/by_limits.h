// Splits a group of nodes into parts that each satisfy the partition limits. partition.c calls it for each
// group from grouping_group_eligible_nodes().
#pragma once

#include "rewrite/grouping.h"
#include "transforms/partition/limits.h"

// Splits `group` into the minimum number of consecutive ranges that satisfy `limits`, and appends them to
// `parts`.
void partition_split_by_limits(Nodes group, const Analysis *analysis, const Limits *limits, NodeGroups *parts,
                               Arena *arena);
