// Chooses the regions for a device count, and counts the weight bytes that a device then holds.
#include "transforms/shard/tensor/plan.h"

#include <stdlib.h>

// A collective has a latency whatever its size. So regions with one product for each collective are omitted,
// smallest first, while each is below this size and all together are below this fraction of the weights.
constexpr double MAX_OMITTED_REGION_BYTES = 1 << 20;
constexpr double MAX_OMITTED_FRACTION = 0.03;

uint32_t tensor_plan_find_activation_operand(const TensorPlan *plan, const Member *member) {
    uint32_t operand = 0;
    while (member->factor->inputs[operand].axis < 0 ||
           tensor_plan_get_node(plan, node_get_operand(member->node, operand)->node)->is_constant)
        operand++;
    return operand;
}

// Where shards overlap, a sum must mask the indices that a device does not own, and a lookup must find them.
static bool can_reduce(const TensorPlan *plan, const Member *member) {
    if (member->factor->kind == FACTOR_LOOKUP) return member_get_dimension(member, 0)->segments.count == 1;
    if (member->factor->kind != FACTOR_CONTRACTION) return true;
    uint32_t operand = tensor_plan_find_activation_operand(plan, member);
    const FactorPort *port = &member->factor->inputs[operand];
    if (!member_has_overlap(member, port->dimension, plan->sharder->device_count)) return true;
    const AbstractValue *activation = abstract_value_get(node_get_operand(member->node, operand));
    return port->outer == 1 && activation->rank > 0 && dtype_is_float(activation->dtype);
}

static bool is_attention_product(const TensorPlan *plan, const Node *node) {
    return op_has_trait(node, TRAIT_COMPUTE_BOUND) && node_get_operand(node, 1) &&
           !tensor_plan_get_node(plan, node_get_operand(node, 1)->node)->is_constant;
}

// A single KV head has no axis for a region to grow along, so its projections are found by their size.
static void mark_kv_head_projections(const TensorPlan *plan, const Region *region) {
    Arena *scratch = plan->sharder->scratch;
    Nodes pending = {};

    EACH (member, region->members) {

        if (is_attention_product(plan, (*member)->node)) PUSH(scratch, pending, (*member)->node);
    }
    // The first product is that of the queries and keys.
    const Expr *head_size =
        pending.count ? abstract_value_get_dim(abstract_value_get(node_get_operand(pending.items[0], 0)), -1)
                      : nullptr;
    while (pending.count) {
        const Node *node = POP(pending);
        for (uint32_t i = 0; i < node->operand_count; i++) {
            const Value *operand = node_get_operand(node, i);
            if (!operand || tensor_plan_is_metadata_use(&node->inputs[i])) continue;
            NodePlan *producer = tensor_plan_get_node(plan, operand->node);
            if (op_has_trait(operand->node, TRAIT_COMPUTE_BOUND))
                producer->projects_kv_head |=
                    abstract_value_get_dim(abstract_value_get(operand), -1) == head_size;
            else if (!producer->feeds_attention)
                PUSH(scratch, pending, operand->node);
            producer->feeds_attention = true;
        }
    }
    arena_clear(scratch);
}

static const char *find_rejection(const TensorPlan *plan, const Region *region) {
    if (region->rejection) return region->rejection;
    EACH (member, region->members) {
        if (tensor_plan_get_node(plan, (*member)->node)->member)
            return "its user is sharded on another axis, which exchanges fewer bytes";
        if (tensor_plan_get_node(plan, (*member)->node)->projects_kv_head && !region->is_requested)
            return "it projects the only key or value head, which every device reads";
        if (!can_reduce(plan, *member))
            return "its axis does not divide by the device count, and the overlap of the shards cannot be "
                   "masked";
    }
    return nullptr;
}

// Records `reason` for the weights of `region`, unless a better region has given one.
static void explain_rejection(const TensorPlan *plan, const Region *region, const char *reason,
                              bool overrides) {
    EACH (member, region->members) {
        for (uint32_t i = 0; i < (*member)->node->operand_count; i++) {
            if ((*member)->factor->inputs[i].axis < 0) continue;
            NodePlan *producer = tensor_plan_get_node(plan, node_get_operand((*member)->node, i)->node);
            if (overrides || !producer->reason) producer->reason = reason;
        }
    }
}

static void set_chosen(const TensorPlan *plan, Region *region, bool is_chosen) {
    region->is_chosen = is_chosen;
    EACH (member, region->members)
        tensor_plan_get_node(plan, (*member)->node)->member = is_chosen ? *member : nullptr;
}

static int compare_region_sizes(const void *a, const void *b) {
    const Region *left = *(Region *const *)a, *right = *(Region *const *)b;
    int order = COMPARE(left->weight_bytes, right->weight_bytes);
    return order ? order : COMPARE(left->index, right->index);
}

// Returns the number of omitted regions.
static size_t omit_small_regions(const TensorPlan *plan) {
    VEC(Region *) candidates = {};
    EACH (region, plan->regions)
        if ((*region)->is_chosen && !(*region)->is_requested && !(*region)->has_attention &&
            (*region)->product_count <= (*region)->collective_count &&
            (*region)->weight_bytes < MAX_OMITTED_REGION_BYTES)
            PUSH(plan->sharder->scratch, candidates, *region);
    if (candidates.count > 1)
        qsort((void *)candidates.items, candidates.count, sizeof *candidates.items, compare_region_sizes);
    double remaining_bytes = MAX_OMITTED_FRACTION * (double)plan->total_bytes;
    size_t omitted_count = 0;
    EACH (region, candidates) {
        remaining_bytes -= (*region)->weight_bytes;
        if (remaining_bytes < 0) break;
        set_chosen(plan, *region, false);
        explain_rejection(plan, *region, "it is too small to justify a collective of its own", true);
        omitted_count++;
    }
    arena_clear(plan->sharder->scratch);
    return omitted_count;
}

size_t tensor_plan_choose_regions(TensorPlan *plan, bool is_exhaustive) {
    size_t chosen_count = 0;
    EACH (region, plan->regions) set_chosen(plan, *region, false);
    EACH (node, plan->nodes) {
        NodePlan *node_plan = tensor_plan_get_node(plan, *node);
        node_plan->reason = nullptr;
        node_plan->feeds_attention = node_plan->projects_kv_head = false;
    }
    EACH (region, plan->regions) {
        cancellation_check();
        const char *rejection = find_rejection(plan, *region);
        if (rejection)
            explain_rejection(plan, *region, rejection, false);
        else
            set_chosen(plan, *region, true);
        if (!rejection && (*region)->has_attention) mark_kv_head_projections(plan, *region);
        chosen_count += !rejection;
    }
    return is_exhaustive ? chosen_count : chosen_count - omit_small_regions(plan);
}

// Returns whether the shard that `use` reads is the first with its axis and index ranges.
static bool is_new_shard(const TensorPlan *plan, HashMap *shards, const Input *use, const FactorPort *port) {
    const Member *member = tensor_plan_get_node(plan, use->user)->member;
    const Dimension *dimension = member_get_dimension(member, port->dimension);
    int64_t device_count = plan->sharder->device_count;
    int64_t key[] = {port->axis, port->outer, (int64_t)dimension->segments.count,
                     member_get_local_size(member, port->dimension, device_count),
                     member_has_overlap(member, port->dimension, device_count) ? member->region->unit_count
                                                                               : 0};
    HashMapEntry *entry = hash_map_get_or_add(shards, HASH_KEY(key));
    MATCH(!entry->value);
    entry->value = use->user;
    return true;
}

int64_t tensor_plan_count_local_bytes(const TensorPlan *plan, const Node *node) {
    int64_t whole_bytes = attrs_count_payload_bytes(node->attrs), shard_bytes = 0;
    bool is_read_whole = !node->outputs->uses;
    HashMap shards = hash_map_new(plan->sharder->scratch);
    EACH_USE (use, node->outputs) {
        const FactorPort *port = tensor_plan_get_input_port(plan, use);
        is_read_whole |= !port && node_get_opcode(use->user) != OP_Shape;
        if (!port || !is_new_shard(plan, &shards, use, port)) continue;
        const Member *member = tensor_plan_get_node(plan, use->user)->member;
        int64_t size = member->dimensions[port->dimension].size,
                local_size = member_get_local_size(member, port->dimension, plan->sharder->device_count);
        shard_bytes += whole_bytes / size * local_size + whole_bytes % size * local_size / size;
    }
    if (!shards.count) return whole_bytes;
    arena_clear(plan->sharder->scratch);
    return shard_bytes + (is_read_whole ? whole_bytes : 0);
}

int64_t tensor_plan_count_device_bytes(const TensorPlan *plan) {
    int64_t bytes = plan->embedded_bytes;
    EACH (node, plan->nodes)
        if (node_get_opcode(*node) == OP_Const) bytes += tensor_plan_count_local_bytes(plan, *node);
    return bytes;
}
