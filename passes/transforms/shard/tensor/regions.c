// Grows the regions, and computes their costs. A factor joins at most one region in each mode, so the time is
// linear in the graph.
#include "transforms/shard/tensor/plan.h"

#include <stdlib.h>

const FactorPort *tensor_plan_get_input_port(const TensorPlan *plan, const Input *use) {
    const Member *member = tensor_plan_get_node(plan, use->user)->member;
    uint32_t operand = input_get_index(use);
    if (!member || operand >= use->user->operand_count || member->factor->inputs[operand].axis < 0)
        return nullptr;
    return &member->factor->inputs[operand];
}

const FactorPort *tensor_plan_get_output_port(const TensorPlan *plan, const Value *tensor) {
    const Member *member = tensor_plan_get_node(plan, tensor->node)->member;
    return member && member->factor->outputs[tensor->port].axis >= 0 ? &member->factor->outputs[tensor->port]
                                                                     : nullptr;
}

bool tensor_plan_is_local_edge(const TensorPlan *plan, const Input *use) {
    const FactorPort *input = tensor_plan_get_input_port(plan, use),
                     *output = tensor_plan_get_output_port(plan, use->value);
    return input && output && input->axis == output->axis && input->outer == output->outer &&
           member_get_dimension(tensor_plan_get_node(plan, use->user)->member, input->dimension) ==
               member_get_dimension(tensor_plan_get_node(plan, use->value->node)->member, output->dimension);
}

bool tensor_plan_is_local_output(const TensorPlan *plan, const Value *tensor) {
    const Member *member = tensor_plan_get_node(plan, tensor->node)->member;
    const FactorPort *port = tensor_plan_get_output_port(plan, tensor);
    const Dimension *dimension = member_get_dimension(member, port->dimension);
    return member->region->has_attention && port->outer == 1 && dimension->segments.count == 1 &&
           (member->region->subunit_count == 1 || dimension->segments.items[0].is_shared);
}

static Member *add_member(TensorPlan *plan, Region *region, Node *node, size_t factor_index) {
    NodePlan *node_plan = tensor_plan_get_node(plan, node);
    const Factor *factor = node_plan->factors.items[factor_index];
    if (node_plan->used_modes[factor_index] & 1U << region->mode) return nullptr;
    if (factor->kind == FACTOR_CONTRACTION && region->mode != GROWTH_FULL) return nullptr;
    node_plan->used_modes[factor_index] |= 1U << region->mode;
    Member *member = node_plan->member = NEW(plan->arena, Member);
    *member = (Member){.node = node,
                       .factor = factor,
                       .dimensions = NEW_ARRAY(plan->arena, Dimension, factor->sizes.count),
                       .region = region};
    for (size_t i = 0; i < factor->sizes.count; i++) member->dimensions[i].size = factor->sizes.items[i];
    PUSH(plan->arena, region->members, member);
    return member;
}

// Rates a factor of a view that splits or merges the axis. A part that is gathered soon, such as the 3 of
// [3, heads, size], is worse than one that is not; a part from a weight is better than a static batch.
static uint64_t rate_factor(const TensorPlan *plan, const Node *node, const Factor *factor,
                            bool is_backward) {
    uint64_t source = tensor_plan_derive_axis_info(plan, node, factor, 0).source;
    return source << 32 | (is_backward ? 0 : tensor_plan_compute_reach(plan, node, factor));
}

static bool has_port(const Factor *factor, bool is_output, size_t index, const FactorPort *expected,
                     int64_t size) {
    const FactorPort *port = is_output ? &factor->outputs[index] : &factor->inputs[index];
    return port->axis == expected->axis && port->outer == expected->outer &&
           factor->sizes.items[port->dimension] == size;
}

// Adds `node` to the region of `from` if it can shard its operand or output `index` as `port` of `from` is.
static void connect_node(TensorPlan *plan, const Member *from, const FactorPort *port, Node *node,
                         bool is_output, size_t index) {
    const NodePlan *node_plan = tensor_plan_get_node(plan, node);
    Dimension *dimension = member_get_dimension(from, port->dimension);
    const Member *member = node_plan->member;
    if (!member) {
        size_t best = SIZE_MAX;
        uint64_t best_rating = 0;
        for (size_t i = 0; i < node_plan->factors.count; i++) {
            if (!has_port(node_plan->factors.items[i], is_output, index, port, dimension->size)) continue;
            uint64_t rating = rate_factor(plan, node, node_plan->factors.items[i], is_output);
            if (best != SIZE_MAX && rating <= best_rating) continue;
            best = i;
            best_rating = rating;
        }
        member = best == SIZE_MAX ? nullptr : add_member(plan, from->region, node, best);
    }
    if (!member || !has_port(member->factor, is_output, index, port, dimension->size)) return;
    const FactorPort *ports = is_output ? member->factor->outputs : member->factor->inputs;
    Dimension *other = member_get_dimension(member, ports[index].dimension);
    if (other != dimension) other->parent = dimension;
}

static int compare_uses(const void *a, const void *b) {
    const Input *left = *(Input *const *)a, *right = *(Input *const *)b;
    return left->user != right->user ? COMPARE(left->user->id, right->user->id) : COMPARE(left, right);
}

static void connect_users(TensorPlan *plan, const Member *from, const FactorPort *port, const Value *tensor) {
    VEC(Input *) uses = {};
    EACH_USE (use, tensor)
        if (input_get_index(use) < use->user->operand_count) PUSH(plan->sharder->scratch, uses, use);
    // The order of a use list depends on the history of the graph in memory.
    if (uses.count > 1) qsort((void *)uses.items, uses.count, sizeof *uses.items, compare_uses);
    EACH (use, uses) connect_node(plan, from, port, (*use)->user, false, input_get_index(*use));
}

// Tied weights must be sharded identically for all their users. Vectors are not followed, since unrelated
// biases may have been merged.
static void visit_leaf(TensorPlan *plan, const Member *member, const FactorPort *port, const Value *leaf) {
    NodePlan *node_plan = tensor_plan_get_node(plan, leaf->node);
    Region *region = member->region;
    if (node_plan->last_user == region) return;
    node_plan->last_user = region;
    region->is_requested |= node_plan->is_named;
    if (node_plan->is_constant)
        region->weight_bytes += MAX(abstract_value_estimate_bytes(abstract_value_get(leaf)), 0);
    // A weight with many users is followed by one region for each axis and mode, which keeps the time linear.
    AxisInfo *info = port->axis < abstract_value_get(leaf)->rank ? &node_plan->axes[0][port->axis] : nullptr;
    if (!info || abstract_value_get(leaf)->rank < 2 || info->followed_modes & 1U << region->mode) return;
    info->followed_modes |= 1U << region->mode;
    connect_users(plan, member, port, leaf);
}

static void visit_member(TensorPlan *plan, const Member *member) {
    Node *node = member->node;
    bool follows_activations = member->region->mode != GROWTH_WEIGHTS_ONLY;
    for (uint32_t i = 0; i < node->output_count; i++)
        if (member->factor->outputs[i].axis >= 0 &&
            (follows_activations || tensor_plan_get_node(plan, node)->is_constant))
            connect_users(plan, member, &member->factor->outputs[i], &node->outputs[i]);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const FactorPort *port = &member->factor->inputs[i];
        const Value *operand = node_get_operand(node, i);
        if (port->axis < 0 ||
            !(follows_activations || tensor_plan_get_node(plan, operand->node)->is_constant))
            continue;
        if (tensor_plan_is_leaf(operand->node))
            visit_leaf(plan, member, port, operand);
        else if (tensor_plan_get_axis_info(plan, operand, port->axis).source)
            connect_node(plan, member, port, operand->node, true, (size_t)operand->port);
    }
}

// Returns whether `factor` shards a weight that the node multiplies by, or the rows of a table.
static bool is_weight_product(const TensorPlan *plan, const Node *node, const Factor *factor) {
    MATCH(factor->kind == FACTOR_LOOKUP || op_has_trait(node, TRAIT_COMPUTE_BOUND));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const Value *operand = node_get_operand(node, i);
        if (factor->inputs[i].axis >= 0 && tensor_plan_get_node(plan, operand->node)->is_constant &&
            abstract_value_get(operand)->rank > 1)
            return true;
    }
    return false;
}

static bool needs_gather(const TensorPlan *plan, const Value *tensor) {
    MATCH(tensor_plan_get_output_port(plan, tensor));
    EACH_USE (use, tensor) {
        if (node_is_operation(use->user)
                ? !tensor_plan_is_metadata_use(use) && !tensor_plan_is_local_edge(plan, use)
                : !tensor_plan_is_local_output(plan, tensor))
            return true;
    }
    return false;
}

static void compute_region_cost(const TensorPlan *plan, Region *region) {
    EACH (member, region->members) {
        const Node *node = (*member)->node;
        bool is_product = is_weight_product(plan, node, (*member)->factor);
        region->product_count += is_product;
        region->has_attention |=
            op_has_trait(node, TRAIT_COMPUTE_BOUND) && (!is_product || node->output_count > 1);
    }
    EACH (member, region->members) {
        for (uint32_t i = 0; i < (*member)->node->output_count; i++) {
            const Value *output = &(*member)->node->outputs[i];
            bool is_reduced = (*member)->factor->kind != FACTOR_PARALLEL;
            if (!is_reduced && !needs_gather(plan, output)) continue;
            region->collective_count++;
            // A ring AllReduce moves twice the bytes of an AllGather.
            region->exchanged_bytes +=
                (1 + is_reduced) * MAX(abstract_value_estimate_bytes(abstract_value_get(output)), 1);
        }
    }
}

static void grow_region(TensorPlan *plan, GrowthMode mode, Node *seed, size_t factor_index) {
    Region *region = NEW(plan->arena, Region);
    *region = (Region){.index = plan->regions.count, .mode = mode};
    if (!add_member(plan, region, seed, factor_index)) return;
    for (size_t i = 0; i < region->members.count; i++) {
        cancellation_check();
        visit_member(plan, region->members.items[i]);
    }
    arena_clear(plan->sharder->scratch);
    region_find_segments(region, plan->arena);
    compute_region_cost(plan, region);
    EACH (member, region->members) tensor_plan_get_node(plan, (*member)->node)->member = nullptr;
    bool is_economical = region->is_requested || region->product_count >= region->collective_count;
    if (region->weight_bytes > 0 && is_economical) PUSH(plan->arena, plan->regions, region);
}

static bool shards_named_tensor(const TensorPlan *plan, const Node *node, const Factor *factor) {
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (factor->inputs[i].axis >= 0 &&
            tensor_plan_get_node(plan, node_get_operand(node, i)->node)->is_named)
            return true;
    return false;
}

// Regions in which products share a collective come first, and among those the complete ones.
static int get_region_tier(const Region *region) {
    return region->product_count > region->collective_count ? (int)region->mode : GROWTH_MODE_COUNT;
}

static int compare_regions(const void *a, const void *b) {
    const Region *left = *(Region *const *)a, *right = *(Region *const *)b;
    if (left->is_requested != right->is_requested) return left->is_requested ? -1 : 1;
    if (get_region_tier(left) != get_region_tier(right))
        return COMPARE(get_region_tier(left), get_region_tier(right));
    int order = COMPARE(right->weight_bytes * MAX(left->exchanged_bytes, 1),
                        left->weight_bytes * MAX(right->exchanged_bytes, 1));
    return order ? order : COMPARE(left->index, right->index);
}

void tensor_plan_grow_regions(TensorPlan *plan) {
    for (GrowthMode mode = GROWTH_FULL; mode < GROWTH_MODE_COUNT; mode++) {
        EACH (node, plan->nodes) {
            cancellation_check();
            const NodePlan *node_plan = tensor_plan_get_node(plan, *node);
            for (size_t i = 0; i < node_plan->factors.count; i++) {
                const Factor *factor = node_plan->factors.items[i];
                if ((!node_plan->is_constant && is_weight_product(plan, *node, factor)) ||
                    shards_named_tensor(plan, *node, factor))
                    grow_region(plan, mode, *node, i);
            }
        }
    }
    if (plan->regions.count > 1)
        qsort((void *)plan->regions.items, plan->regions.count, sizeof *plan->regions.items, compare_regions);
}
