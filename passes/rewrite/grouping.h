// Groups the eligible nodes of one scope so that outlining each group creates no cycle. The caller sets
// `pass_data` of every node to a GroupMember, calls grouping_group_eligible_nodes(), and passes the groups to
// outline_nodes().
#pragma once

#include "ir/graph.h"

// The `pass_data` of each node of the scope.
typedef struct {
    bool is_eligible;        // may join a group; constants are not eligible, but move with their users
    uint32_t level;          // the 1-based index of its group; if ineligible, the highest level before it
    uint32_t group;          // for a caller that subdivides a level
    uint32_t position;       // for the caller: the index in a topological order
    uint32_t consumer_count; // for the caller: the number of consumers
    double affinity;         // the bytes that would start to cross groups if the node moved to a later level
} GroupMember;

typedef VEC(Nodes) NodeGroups;

// Returns the GroupMember of `node`.
static inline GroupMember *grouping_get_member(const Node *node) {
    return node->pass_data;
}

// Returns the minimum number of groups without a cycle between them, in execution order. `sorted` and each
// group are in topological order.
NodeGroups grouping_group_eligible_nodes(Nodes sorted, Arena *arena);
// Returns the size of `value` in bytes, with symbolic sizes at their estimated values, or 0 if it is unknown.
double grouping_estimate_tensor_bytes(const Value *value);
