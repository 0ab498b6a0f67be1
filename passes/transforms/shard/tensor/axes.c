// Computes what the growth of regions needs to know about each node and each axis.
#include "base/suggest.h"
#include "ir/order.h"
#include "transforms/shard/tensor/plan.h"

constexpr uint32_t UNLIMITED_REACH = UINT32_MAX;

static bool read_named_axis(TensorPlan *plan, const Value *tensor, const json_t *axis_json) {
    NodePlan *node_plan = tensor_plan_get_node(plan, tensor->node);
    node_plan->is_named = true;
    return shard_read_axis(axis_json, abstract_value_get(tensor)->rank, &node_plan->named_axis,
                           plan->sharder->run->error);
}

static bool read_axes_param(TensorPlan *plan) {
    const json_t *axes = json_get_field(plan->sharder->run->params, "axes");
    Error *error = plan->sharder->run->error;
    if (!json_object_size(axes)) return true;
    HashMap leaves = hash_map_new(plan->arena);
    EACH (node, plan->nodes)
        if (tensor_plan_is_leaf(*node))
            hash_map_get_or_add(&leaves, bytes_from_string((*node)->outputs->name->string))->value = *node;
    for (const char **name = json_get_sorted_keys(plan->arena, axes); *name; name++) {
        const Node *leaf = hash_map_get(&leaves, bytes_from_string(*name));
        if (!leaf) {
            Suggestion suggestion = {.input = *name};
            EACH (node, plan->nodes)
                if (tensor_plan_is_leaf(*node))
                    suggestion_add_candidate(&suggestion, (*node)->outputs->name->string);
            return fail_unknown(&suggestion, "weight or input", error);
        }
        TRY(read_named_axis(plan, leaf->outputs, json_object_get(axes, *name)) ||
            fail_with_context(error, "tensor \"%.200s\"", *name));
    }
    return true;
}

AxisInfo tensor_plan_get_axis_info(const TensorPlan *plan, const Value *tensor, int axis) {
    if (axis >= abstract_value_get(tensor)->rank) return (AxisInfo){.reach = UNLIMITED_REACH};
    return tensor_plan_get_node(plan, tensor->node)->axes[tensor->port][axis];
}

bool tensor_plan_is_metadata_use(const Input *use) {
    if (input_get_index(use) >= use->user->operand_count) return false;
    OpCode opcode = node_get_opcode(use->user);
    return (opcode == OP_Shape && abstract_value_get(use->value)->rank >= 0) ||
           (opcode == OP_CastLike && input_get_index(use) == 1);
}

bool tensor_plan_is_sliceable(const TensorPlan *plan, const Value *tensor) {
    DType dtype = abstract_value_get(tensor)->dtype;
    return shard_is_sliceable_dtype(plan->sharder->graph, dtype) ||
           (tensor_plan_is_4bit(dtype) && node_get_opcode(tensor->node) == OP_Const);
}

// Links each axis of a 4-bit weight whose indices do not start at byte boundaries to a dimension of pairs.
// Returns false if its size is odd.
static bool align_to_bytes(const TensorPlan *plan, const Node *node, Factor *factor) {
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const FactorPort *port = &factor->inputs[i];
        const AbstractValue *weight = abstract_value_get(node_get_operand(node, i));
        if (port->axis < 0 || !tensor_plan_is_4bit(weight->dtype)) continue;
        MATCH(weight->literal);
        if (literal_count_elements(weight->rank - port->axis - 1, weight->literal->dims + port->axis + 1) %
                2 ==
            0)
            continue;
        int64_t size = factor->sizes.items[port->dimension];
        MATCH(size % 2 == 0);
        PUSH(plan->arena, factor->links,
             (FactorLink){
                 .major = port->dimension, .minor = (int)factor->sizes.count, .outer = 1, .inner = 2});
        PUSH(plan->arena, factor->sizes, size / 2);
    }
    return true;
}

// A sum or lookup is only worth a collective if it shards a weight, and a sum needs an operand that is none.
static bool is_usable_factor(const TensorPlan *plan, const Node *node, const Factor *factor) {
    bool has_weight = false, has_activation = factor->kind == FACTOR_LOOKUP;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        if (factor->inputs[i].axis < 0) continue;
        const Value *operand = node_get_operand(node, i);
        const NodePlan *producer = tensor_plan_get_node(plan, operand->node);
        MATCH(!producer->is_named || producer->named_axis == factor->inputs[i].axis);
        MATCH(tensor_plan_is_sliceable(plan, operand));
        has_weight |= producer->is_constant;
        has_activation |= !producer->is_constant;
    }
    for (uint32_t i = 0; i < node->output_count; i++)
        MATCH(factor->outputs[i].axis < 0 ||
              shard_is_sliceable_dtype(plan->sharder->graph, abstract_value_get(&node->outputs[i])->dtype));
    return factor->kind == FACTOR_PARALLEL ||
           (has_weight && has_activation && !tensor_plan_get_node(plan, node)->is_constant);
}

static void list_factors(TensorPlan *plan, Node *node) {
    NodePlan *node_plan = tensor_plan_get_node(plan, node);
    if (attrs_find(node->annotations, ANNOTATION_PINNED) ||
        effect_classify_node(&plan->sharder->effects, node) == EFFECT_RANDOM)
        return;
    node_plan->is_constant = node->operand_count && !node->bodies;
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i))
            node_plan->is_constant &=
                tensor_plan_get_node(plan, node_get_operand(node, i)->node)->is_constant;
    OpContext context = op_make_context(plan->sharder->analysis, node);
    Factors factors = factor_list_for_node(&context, plan->arena);
    EACH (factor, factors)
        if (is_usable_factor(plan, node, *factor) && align_to_bytes(plan, node, *factor))
            PUSH(plan->arena, node_plan->factors, *factor);
    node_plan->used_modes = NEW_ARRAY(plan->arena, unsigned, node_plan->factors.count);
}

AxisInfo tensor_plan_derive_axis_info(const TensorPlan *plan, const Node *node, const Factor *factor,
                                      uint32_t operand) {
    if (factor->inputs[operand].axis < 0) return (AxisInfo){};
    AxisInfo input =
        tensor_plan_get_axis_info(plan, node_get_operand(node, operand), factor->inputs[operand].axis);
    AxisInfo output = {.source = input.source, .outer = MAX(input.outer, 1)};
    const FactorLink *link = factor->links.items;
    if (!op_has_trait(node, TRAIT_VIEW) || !link) return output;
    bool is_merged = link->major != factor->inputs[operand].dimension;
    bool is_batch = is_merged ? input.source == SOURCE_INPUT && factor->inputs[operand].axis == 0
                              : link->outer * factor->sizes.items[link->minor] <= output.outer;
    if (is_batch)
        output.source = SOURCE_NONE;
    else if (is_merged)
        output.outer *= link->outer;
    else
        output.outer = MAX(output.outer / link->outer, 1);
    return output;
}

static void propagate_source(const TensorPlan *plan, const Node *node, const Factor *factor) {
    AxisInfo best = {};
    for (uint32_t i = 0; i < node->operand_count; i++) {
        AxisInfo derived = tensor_plan_derive_axis_info(plan, node, factor, i);
        if (derived.source > best.source) best = derived;
    }
    for (uint32_t i = 0; i < node->output_count; i++) {
        int axis = factor->outputs[i].axis;
        if (axis < 0 || axis >= abstract_value_get(&node->outputs[i])->rank) continue;
        AxisInfo *info = &tensor_plan_get_node(plan, node)->axes[i][axis];
        if (best.source > info->source) *info = best;
    }
}

static void analyse_node(TensorPlan *plan, Node *node) {
    NodePlan *node_plan = tensor_plan_get_node(plan, node);
    node_plan->axes = NEW_ARRAY(plan->arena, AxisInfo *, node->output_count);
    for (uint32_t i = 0; i < node->output_count; i++)
        node_plan->axes[i] =
            NEW_ARRAY(plan->arena, AxisInfo, MAX(abstract_value_get(&node->outputs[i])->rank, 0));
    if (tensor_plan_is_leaf(node)) {
        node_plan->is_constant =
            node_get_opcode(node) == OP_Const || (node_plan->is_named && node_plan->named_axis >= 0);
        for (int axis = 0; axis < abstract_value_get(node->outputs)->rank; axis++)
            node_plan->axes[0][axis].source = node_plan->is_constant ? SOURCE_WEIGHT : SOURCE_INPUT;
    } else if (node_is_operation(node)) {
        list_factors(plan, node);
        EACH (factor, node_plan->factors) propagate_source(plan, node, *factor);
    }
}

uint32_t tensor_plan_compute_reach(const TensorPlan *plan, const Node *node, const Factor *factor) {
    uint32_t reach = UNLIMITED_REACH;
    for (uint32_t i = 0; i < node->output_count; i++)
        if (factor->outputs[i].axis >= 0)
            reach =
                MIN(reach, tensor_plan_get_axis_info(plan, &node->outputs[i], factor->outputs[i].axis).reach);
    return reach == UNLIMITED_REACH ? reach : reach + 1;
}

static uint32_t compute_use_reach(const TensorPlan *plan, const Input *use, int axis) {
    if (!node_is_operation(use->user) || tensor_plan_is_metadata_use(use)) return UNLIMITED_REACH;
    uint32_t reach = 0, operand = input_get_index(use);
    EACH (factor, tensor_plan_get_node(plan, use->user)->factors)
        if (operand < use->user->operand_count && (*factor)->inputs[operand].axis == axis)
            reach = MAX(reach, tensor_plan_compute_reach(plan, use->user, *factor));
    return reach;
}

static void compute_output_reach(const TensorPlan *plan, const Value *tensor) {
    for (int axis = 0; axis < abstract_value_get(tensor)->rank; axis++) {
        uint32_t reach = UNLIMITED_REACH;
        EACH_USE (use, tensor) {
            uint32_t use_reach = compute_use_reach(plan, use, axis);
            reach = MIN(reach, use_reach);
        }
        tensor_plan_get_node(plan, tensor->node)->axes[tensor->port][axis].reach = reach;
    }
}

bool tensor_plan_analyse_nodes(TensorPlan *plan) {
    Graph *graph = plan->sharder->graph;
    plan->nodes = scope_get_sorted_nodes(graph->root, plan->arena);
    plan->node_plans = NEW_ARRAY(plan->arena, NodePlan, graph->nodes.count);
    TRY(read_axes_param(plan) || fail_with_context(plan->sharder->run->error, "parameter \"axes\""));
    EACH (node, graph->nodes) {
        if (!*node || scope_get_top_level((*node)->scope) != graph->root) continue;
        int64_t bytes = attrs_count_payload_bytes((*node)->attrs);
        plan->total_bytes += bytes;
        if ((*node)->scope != graph->root || node_get_opcode(*node) != OP_Const)
            plan->embedded_bytes += bytes;
    }
    EACH (node, plan->nodes) {
        cancellation_check();
        analyse_node(plan, *node);
    }
    for (size_t i = plan->nodes.count; i--;) {
        cancellation_check();
        const Node *node = plan->nodes.items[i];
        for (uint32_t port = 0; port < node->output_count; port++)
            compute_output_reach(plan, &node->outputs[port]);
    }
    return true;
}
