#include "transforms/fuse/cpu/groups.h"

static bool is_derived_input(const Node *node, uint32_t index) {
    const Candidate *candidate = candidates_get(node);
    return candidate->is_eligible && index < node->operand_count &&
           candidate->roles[index] == OPERAND_DERIVED;
}

// A derived operand still bounds the level, since its edge remains if the node is not fused after all.
static void assign_earliest_level(const Node *node) {
    Candidate *candidate = candidates_get(node);
    uint32_t size_level = 0;
    for (uint32_t i = 0; i < node->input_count; i++) {
        if (!node->inputs[i].value) continue;
        const Candidate *producer = candidates_get(node->inputs[i].value->node);
        uint32_t ready_level = is_derived_input(node, i) ? producer->level
                               : producer->is_eligible   ? producer->level + !candidate->is_eligible
                                                         : producer->ready_level;
        candidate->ready_level = MAX(candidate->ready_level, ready_level);
        size_level = MAX(size_level, producer->level);
    }
    candidate->level = candidate->computes_sizes ? size_level : candidate->ready_level;
}

// Returns whether a kernel loads no more by containing `node` than by loading its result.
static bool is_cheap_to_defer(const Node *node) {
    if (candidates_is_movement(node)) return true;
    MATCH(candidates_find_reduction(node_get_opcode(node)) == LOOP_REDUCTION_COUNT);
    const Value *variable = nullptr;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const Value *operand = node_get_operand(node, i);
        if (is_derived_input(node, i) || candidates_get(operand->node)->chain == CHAIN_CONSTANT) continue;
        MATCH(!variable || variable == operand);
        variable = operand;
    }
    return true;
}

// Moves `node` to the level of its users, if they are eligible and share one.
static void defer_to_users(const Node *node) {
    const Candidate *first_user = nullptr;
    if (!candidates_get(node)->is_eligible || !is_cheap_to_defer(node)) return;
    for (uint32_t i = 0; i < node->output_count; i++) {
        EACH_USE (use, &node->outputs[i]) {
            const Candidate *user = candidates_get(use->user);
            if (!user->is_eligible || (first_user && user->level != first_user->level)) return;
            first_user = user;
        }
    }
    if (first_user) candidates_get(node)->level = first_user->level;
}

// The root of a component is its first node.
static uint32_t find_root(Nodes sorted, uint32_t position) {
    for (Candidate *member; (member = candidates_get(sorted.items[position]))->parent != position;
         position = member->parent)
        member->parent = candidates_get(sorted.items[member->parent])->parent;
    return position;
}

static void join_producers(Nodes sorted, const Node *node) {
    const Candidate *candidate = candidates_get(node);
    for (uint32_t i = 0; candidate->is_eligible && i < node->operand_count; i++) {
        if (is_derived_input(node, i)) continue;
        const Candidate *producer = candidates_get(node_get_operand(node, i)->node);
        if (!producer->is_eligible || producer->level != candidate->level) continue;
        uint32_t a = find_root(sorted, producer->position), b = find_root(sorted, candidate->position);
        candidates_get(sorted.items[MAX(a, b)])->parent = MIN(a, b);
    }
}

NodeGroups groups_find_components(Nodes sorted, Arena *arena) {
    for (uint32_t position = 0; position < sorted.count; position++) {
        Candidate *candidate = candidates_get(sorted.items[position]);
        candidate->position = candidate->parent = position;
        assign_earliest_level(sorted.items[position]);
    }
    for (size_t position = sorted.count; position--;) defer_to_users(sorted.items[position]);
    EACH (node, sorted) {
        cancellation_check();
        join_producers(sorted, *node);
    }
    Nodes *by_root = NEW_ARRAY(arena, Nodes, sorted.count);
    for (uint32_t position = 0; position < sorted.count; position++) {
        Nodes *component = &by_root[find_root(sorted, position)];
        if (candidates_get(sorted.items[position])->is_eligible)
            PUSH(arena, *component, sorted.items[position]);
    }
    NodeGroups components = {};
    for (size_t position = 0; position < sorted.count; position++)
        if (by_root[position].count) PUSH(arena, components, by_root[position]);
    return components;
}
