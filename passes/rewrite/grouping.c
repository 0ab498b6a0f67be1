// A path that leaves the eligible nodes and returns to them needs a further group. So a node's level is the
// maximum number of separate runs of eligible nodes on any path to it, and one group per level is both
// sufficient and minimal. A node whose users are all eligible and in one later level moves to that level,
// unless more bytes would then cross between groups.
#include "rewrite/grouping.h"

#include "ops/abstract_value.h"

#include <math.h>

static uint32_t assign_earliest_levels(Nodes sorted) {
    uint32_t level_count = 0;
    EACH (node, sorted) {
        GroupMember *member = grouping_get_member(*node);
        member->level = member->is_eligible;
        for (uint32_t i = 0; i < (*node)->input_count; i++) {
            const GroupMember *producer =
                (*node)->inputs[i].value ? grouping_get_member((*node)->inputs[i].value->node) : nullptr;
            if (producer)
                member->level =
                    MAX(member->level, producer->level + (member->is_eligible && !producer->is_eligible));
        }
        level_count = MAX(level_count, member->level);
    }
    return level_count;
}

static bool is_crossing_groups(const Value *value) {
    EACH_USE (use, value)
        if (!grouping_get_member(use->user)->is_eligible ||
            grouping_get_member(use->user)->level != grouping_get_member(value->node)->level)
            return true;
    return false;
}

// Returns the bytes that cross between groups. Also sets each node's `affinity` to the minimum bytes that
// would start to cross if the node moved to a later level, together with any producers that only it uses.
static double count_crossing_bytes(Nodes sorted) {
    double total = 0;
    EACH (node, sorted) grouping_get_member(*node)->affinity = 0;
    EACH (node, sorted) {
        for (uint32_t i = 0; i < (*node)->output_count && grouping_get_member(*node)->is_eligible; i++) {
            const Value *value = &(*node)->outputs[i];
            double bytes = grouping_estimate_tensor_bytes(value);
            if (is_crossing_groups(value)) {
                total += bytes;
                continue;
            }
            bool can_follow = value->use_count == 1 && (*node)->output_count == 1;
            EACH_USE (use, value)
                grouping_get_member(use->user)->affinity +=
                    can_follow ? fmin(bytes, grouping_get_member(*node)->affinity) : bytes;
        }
    }
    return total;
}

// Returns the level of the users of `node` if they all have the same one, else 0. Adds the size of its used
// outputs to `bytes`.
static uint32_t get_users_level(const Node *node, double *bytes) {
    uint32_t level = 0;
    for (uint32_t i = 0; i <= node->output_count; i++) {
        const Value *value = i < node->output_count ? &node->outputs[i] : node->control;
        if (!value || !value->uses) continue;
        *bytes += grouping_estimate_tensor_bytes(value);
        EACH_USE (use, value) {
            if (!grouping_get_member(use->user)->is_eligible ||
                (level && grouping_get_member(use->user)->level != level))
                return 0;
            level = grouping_get_member(use->user)->level;
        }
    }
    return level;
}

static void move_nodes_towards_users(Nodes sorted) {
    double old_bytes = count_crossing_bytes(sorted);
    for (size_t i = sorted.count; i--;) {
        GroupMember *member = grouping_get_member(sorted.items[i]);
        double bytes = 0;
        uint32_t level = member->is_eligible ? get_users_level(sorted.items[i], &bytes) : 0;
        if (level > member->level && member->affinity <= bytes) member->level = level;
    }
    if (count_crossing_bytes(sorted) > old_bytes) assign_earliest_levels(sorted);
}

NodeGroups grouping_group_eligible_nodes(Nodes sorted, Arena *arena) {
    uint32_t level_count = assign_earliest_levels(sorted);
    if (level_count > 1) move_nodes_towards_users(sorted);
    NodeGroups groups = {NEW_ARRAY(arena, Nodes, level_count), level_count, level_count};
    EACH (node, sorted)
        if (grouping_get_member(*node)->is_eligible)
            PUSH(arena, groups.items[grouping_get_member(*node)->level - 1], *node);
    return groups;
}

double grouping_estimate_tensor_bytes(const Value *value) {
    return fmax(abstract_value_estimate_bytes(abstract_value_get(value)), 0);
}
