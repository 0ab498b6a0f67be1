// Rewrites each node in topological order: connects its operands, patches its sizes, and reduces its result.
#include "transforms/shard/tensor/emit.h"

// The sharded axis of a tensor that a Shape reads.
typedef struct {
    const Member *member;   // shards the tensor
    const FactorPort *port; // of `member`
} ShardedPort;

typedef struct {
    TensorPlan *plan;        // the chosen regions
    Sharder *sharder;        // that of `plan`
    ShardedPort *leaf_ports; // by node id: how some user shards a weight or input
    Values renamed_shards;   // the tensors whose local values are not comparable to the original ones
} Emitter;

static Value *get_whole(const Emitter *emitter, Value *tensor) {
    Sharder *sharder = emitter->sharder;
    TensorSharding *sharding = sharder_get_sharding(sharder, tensor);
    if (sharding->kind != SHARDING_TILED) return sharding->value;
    if (sharding->replicated) return sharding->replicated;
    const TensorPlan *plan = emitter->plan;
    sharding->replicated = tensor_emit_gather(sharder, tensor_plan_get_node(plan, tensor->node)->member,
                                              tensor_plan_get_output_port(plan, tensor), tensor, false);
    value_set_info(sharding->replicated, sharding->declared);
    return sharding->replicated;
}

// Returns `type` with the local size on the sharded axis.
static const Type *make_local_type(const Sharder *sharder, const Type *type, const Member *member,
                                   const FactorPort *port) {
    if (!type || port->axis >= type->rank) return type;
    Type *local_type = CLONE(sharder->graph->arena, type, 1);
    Dim *dims = CLONE(sharder->graph->arena, type->dims, type->rank);
    dims[port->axis] =
        (Dim){.has_size = port->outer != SYMBOLIC_OUTER,
              .size = port->outer * member_get_local_size(member, port->dimension, sharder->device_count)};
    local_type->dims = dims;
    return local_type;
}

// Shape inference cannot prove that the slices of all devices have one size, so the type states it. An export
// lists it for weights, since ONNX takes an unknown size for 0 in Attention.
static Value *emit_typed_shard(const Emitter *emitter, const Member *member, const FactorPort *port,
                               Value *tensor) {
    Sharder *sharder = emitter->sharder;
    const AbstractValue *shape = abstract_value_get(tensor);
    DType sliced_dtype = tensor_plan_is_4bit(shape->dtype) ? DT_INT8 : shape->dtype;
    Value *whole = sharder_emit_cast(sharder, get_whole(emitter, tensor), shape->dtype, sliced_dtype);
    Value *shard = sharder_emit_cast(sharder, tensor_emit_shard(sharder, member, port, whole, shape->rank),
                                     sliced_dtype, shape->dtype);
    if (shard->info.type || !tensor_plan_is_leaf(tensor->node)) return shard;
    const Type *type = abstract_value_to_type(sharder->analysis, shape, tensor->info.type);
    value_set_info(shard, (ValueInfo){.type = make_local_type(sharder, type, member, port),
                                      .in_value_info = abstract_value_count_elements(shape) >= 0});
    return shard;
}

// The per-element changes of an int64 vector: element i becomes old / divisors[i] * multipliers[i] +
// addends[i].
typedef struct {
    size_t count;                              // the length of the vector
    int64_t *divisors, *multipliers, *addends; // see above
    bool has_addends;                          // any addend is set
} VectorPatch;

static VectorPatch make_vector_patch(Arena *arena, size_t count) {
    int64_t *numbers = NEW_ARRAY(arena, int64_t, 3 * count);
    for (size_t i = 0; i < 2 * count; i++) numbers[i] = 1;
    return (VectorPatch){
        .count = count, .divisors = numbers, .multipliers = numbers + count, .addends = numbers + 2 * count};
}

// `original` is the abstract value that `vector` had, or nullptr. Only a literal is folded, since other
// elements rest on the assumption of equal symbols.
static Value *emit_patched_vector(Sharder *sharder, Value *vector, const AbstractValue *original,
                                  VectorPatch patch) {
    NodeBuilder *builder = sharder->builder;
    const Expr **elements =
        original && original->literal ? abstract_value_get_elements(sharder->analysis, original) : nullptr;
    int64_t *numbers = NEW_ARRAY(sharder->scratch, int64_t, patch.count);
    size_t known_count = 0;
    for (size_t i = 0; elements && i < patch.count && sym_is_constant(elements[i]); i++, known_count++)
        numbers[i] = elements[i]->constant / patch.divisors[i] * patch.multipliers[i] + patch.addends[i];
    if (known_count == patch.count) return builder_emit_ints(builder, numbers, patch.count);
    if (!patch.has_addends)
        vector =
            BUILD(builder, OP_Div, nullptr, vector, builder_emit_ints(builder, patch.divisors, patch.count));
    vector =
        BUILD(builder, OP_Mul, nullptr, vector, builder_emit_ints(builder, patch.multipliers, patch.count));
    if (!patch.has_addends) return vector;
    return BUILD(builder, OP_Add, nullptr, vector, builder_emit_ints(builder, patch.addends, patch.count));
}

// Returns the local size of the axis that the node itself computes. A view that repeats KV heads makes all
// copies of its local ones, which may be more than the device needs.
static int64_t get_computed_size(const Sharder *sharder, const Member *member, int dimension) {
    const FactorLink *link = member->factor->links.items;
    if (op_has_trait(member->node, TRAIT_VIEW) && link && link->is_repeat && link->major == dimension)
        return member_get_local_size(member, link->minor, sharder->device_count) * link->inner;
    return member_get_local_size(member, dimension, sharder->device_count);
}

// Returns operand `index` of `member`, whose unsharded value is `whole`, with the factor's patches applied.
static Value *patch_operand(Sharder *sharder, const Member *member, uint32_t index, Value *whole) {
    const AbstractValue *original = abstract_value_get(node_get_operand(member->node, index));
    VectorPatch vector = {};
    EACH (patch, member->factor->patches) {
        if (patch->attribute || patch->operand != index) continue;
        if (!vector.count)
            vector = make_vector_patch(sharder->scratch, (size_t)abstract_value_count_elements(original));
        vector.has_addends = !patch->is_scaled;
        if (patch->is_scaled) {
            vector.divisors[patch->index] = member->dimensions[patch->dimension].size;
            vector.multipliers[patch->index] = get_computed_size(sharder, member, patch->dimension);
        } else {
            vector.multipliers[patch->index] = 0;
            vector.addends[patch->index] =
                member_count_local_indices(member, patch->dimension, patch->position, sharder->device_count);
        }
    }
    return vector.count ? emit_patched_vector(sharder, whole, original, vector) : whole;
}

static void patch_attributes(const Sharder *sharder, const Member *member) {
    EACH (patch, member->factor->patches) {
        if (!patch->attribute) continue;
        Attr attribute = *attrs_find(member->node->attrs, patch->attribute);
        int64_t *numbers = CLONE(sharder->graph->arena, attribute.ints, attribute.count);
        numbers[patch->index] =
            member_count_local_indices(member, patch->dimension, patch->position, sharder->device_count);
        attribute.ints = numbers;
        node_set_attr(member->node, attribute);
    }
}

// A bias is added to a partial sum on the first device only.
static Value *emit_first_device_operand(Sharder *sharder, Value *whole, DType dtype) {
    Value *is_first = BUILD(sharder->builder, OP_Less, nullptr, sharder->sizes->device_id,
                            builder_emit_scalar(sharder->builder, DT_INT64, 1));
    return tensor_emit_masked(sharder, is_first, whole, dtype);
}

static Value *get_local_operand(const Emitter *emitter, const Member *member, Input *input) {
    Sharder *sharder = emitter->sharder;
    Value *tensor = input->value;
    uint32_t index = input_get_index(input);
    const FactorPort *port = &member->factor->inputs[index];
    if (tensor_plan_is_metadata_use(input)) return sharder_get_sharding(sharder, tensor)->value;
    if (port->axis == AXIS_REPLICATED)
        return patch_operand(sharder, member, index, get_whole(emitter, tensor));
    if (port->axis == AXIS_SINGLE_DEVICE)
        return emit_first_device_operand(sharder, get_whole(emitter, tensor),
                                         abstract_value_get(tensor)->dtype);
    if (input->info) {
        ValueInfo *info = CLONE(sharder->graph->arena, input->info, 1);
        info->type = make_local_type(sharder, info->type, member, port);
        input_set_info(input, info);
    }
    return tensor_plan_is_local_edge(emitter->plan, input) ? sharder_get_sharding(sharder, tensor)->value
                                                           : emit_typed_shard(emitter, member, port, tensor);
}

static void mark_sharded_output(Emitter *emitter, const Member *member, Value *output) {
    Sharder *sharder = emitter->sharder;
    const FactorPort *port = &member->factor->outputs[output->port];
    TensorSharding *sharding = sharder_get_sharding(sharder, output);
    int64_t local_size = member_get_local_size(member, port->dimension, sharder->device_count);
    ValueInfo info = output->info;
    info.type = make_local_type(sharder, info.type, member, port);
    sharding->kind = SHARDING_TILED;
    if (get_computed_size(sharder, member, port->dimension) != local_size) {
        Value *start = builder_emit_int(sharder->builder, 0);
        sharding->value = builder_emit_slice(sharder->builder, output, port->axis, start,
                                             builder_emit_int(sharder->builder, local_size));
        value_set_info(sharding->value, info);
        info = (ValueInfo){};
    }
    if (sharding->value == output && port->outer == 1 &&
        member_get_dimension(member, port->dimension)->segments.count == 1 &&
        !member_has_overlap(member, port->dimension, sharder->device_count))
        info.attrs = builder_add_int_attr(sharder->builder, info.attrs, ATTR_SPLIT_AXIS, port->axis);
    else
        PUSH(emitter->plan->arena, emitter->renamed_shards, output);
    value_set_info(output, info);
}

// The product itself keeps its dtype, since widening its operands would double the memory of its weights.
static void reduce_output(Emitter *emitter, Value *output, Value *is_owned) {
    Sharder *sharder = emitter->sharder;
    AbstractValue shape = *abstract_value_get(output);
    DType dtype = shape.dtype;
    shape.dtype = dtype == DT_INT8 || dtype == DT_UINT8 ? DT_INT32 : shard_get_accumulator_dtype(dtype);
    Value *partial = sharder_emit_cast(sharder, output, dtype, shape.dtype);
    if (is_owned) partial = tensor_emit_masked(sharder, is_owned, partial, shape.dtype);
    Value *sum =
        sharder_emit_all_reduce(sharder, partial, REDUCTION_SUM, abstract_value_estimate_bytes(&shape));
    TensorSharding *sharding = sharder_get_sharding(sharder, output);
    sharding->value = sharder_emit_cast(sharder, sum, shape.dtype, dtype);
    value_set_info(sharding->value, sharding->declared);
    if (is_owned) {
        PUSH(emitter->plan->arena, emitter->renamed_shards, output);
        return;
    }
    ValueInfo info = output->info;
    info.attrs = builder_add_string_attr(sharder->builder, info.attrs, ATTR_PARTIAL,
                                         shard_reduction_names[REDUCTION_SUM]);
    value_set_info(output, info);
}

static void rewrite_member(Emitter *emitter, const Member *member) {
    Sharder *sharder = emitter->sharder;
    Node *node = member->node;
    const Factor *factor = member->factor;
    uint32_t masked_operand = factor->kind == FACTOR_CONTRACTION
                                  ? tensor_plan_find_activation_operand(emitter->plan, member)
                                  : UINT32_MAX;
    Value *is_owned = nullptr;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        if (!node->inputs[i].value) continue;
        const AbstractValue *shape = abstract_value_get(node->inputs[i].value);
        Value *operand = get_local_operand(emitter, member, &node->inputs[i]);
        if (i == masked_operand &&
            member_has_overlap(member, factor->inputs[i].dimension, sharder->device_count))
            operand = tensor_emit_overlap_mask(sharder, member, &factor->inputs[i], operand, shape);
        if (i == 1 && factor->kind == FACTOR_LOOKUP) {
            operand = tensor_emit_local_indices(sharder, member, operand, shape, &is_owned);
            if (node->inputs[i].info) input_set_info(&node->inputs[i], nullptr);
        }
        builder_set_input(sharder->builder, &node->inputs[i], operand);
    }
    patch_attributes(sharder, member);
    for (uint32_t i = 0; i < node->output_count; i++)
        if (factor->outputs[i].axis >= 0) mark_sharded_output(emitter, member, &node->outputs[i]);
    if (factor->kind != FACTOR_PARALLEL) reduce_output(emitter, node->outputs, is_owned);
    sharder->sharded_node_count++;
}

// Makes a Shape read the shard of its operand, if there is one, and scales the size of the sharded axis.
static bool rewrite_shape(const Emitter *emitter, const OpContext *context) {
    Sharder *sharder = emitter->sharder;
    Node *node = context->node;
    MATCH(context->code == OP_Shape && op_has_input(context, 0) && tensor_plan_is_metadata_use(node->inputs));
    Value *tensor = node_get_operand(node, 0);
    ShardedPort source = emitter->leaf_ports[tensor->node->id];
    if (!source.port)
        source = (ShardedPort){tensor_plan_get_node(emitter->plan, tensor->node)->member,
                               tensor_plan_get_output_port(emitter->plan, tensor)};
    MATCH(source.port);
    int start, end;
    op_read_shape_range(context, abstract_value_get(tensor)->rank, &start, &end);
    builder_set_input(sharder->builder, node->inputs,
                      tensor_plan_is_leaf(tensor->node)
                          ? emit_typed_shard(emitter, source.member, source.port, tensor)
                          : sharder_get_sharding(sharder, tensor)->value);
    if (node->inputs->info) input_set_info(node->inputs, nullptr);
    if (source.port->axis < start || source.port->axis >= end) return true;
    VectorPatch patch = make_vector_patch(sharder->scratch, (size_t)(end - start));
    patch.divisors[source.port->axis - start] =
        member_get_local_size(source.member, source.port->dimension, sharder->device_count);
    patch.multipliers[source.port->axis - start] = source.member->dimensions[source.port->dimension].size;
    sharder_get_sharding(sharder, node->outputs)->value =
        emit_patched_vector(sharder, node->outputs, nullptr, patch);
    return true;
}

static void rewrite_replicated_node(const Emitter *emitter, Node *node) {
    Sharder *sharder = emitter->sharder;
    for (uint32_t i = 0; i < node->input_count; i++) {
        Input *input = &node->inputs[i];
        if (!input->value || input_is_control(input)) continue;
        builder_set_input(sharder->builder, input,
                          tensor_plan_is_metadata_use(input)
                              ? sharder_get_sharding(sharder, input->value)->value
                              : get_whole(emitter, input->value));
    }
    sharder_broadcast_random_outputs(sharder, node);
}

static void rewrite_node(Emitter *emitter, Node *node) {
    Sharder *sharder = emitter->sharder;
    const Member *member = tensor_plan_get_node(emitter->plan, node)->member;
    OpContext context = op_make_context(sharder->analysis, node);
    double work_fraction = member ? (double)member_get_local_size(member, 0, sharder->device_count) /
                                        (double)member->dimensions->size
                                  : 1;
    sharder_count_flops(sharder, &context, work_fraction);
    if (member) {
        rewrite_member(emitter, member);
    } else if (rewrite_shape(emitter, &context)) {
        if (sharder_get_sharding(sharder, node->outputs)->value != node->outputs)
            PUSH(emitter->plan->arena, emitter->renamed_shards, node->outputs);
    } else {
        rewrite_replicated_node(emitter, node);
    }
}

static void connect_graph_outputs(const Emitter *emitter) {
    Sharder *sharder = emitter->sharder;
    const TensorPlan *plan = emitter->plan;
    Node *output = sharder->builder->anchor = sharder->graph->root->output;
    for (uint32_t i = 0; i < output->operand_count; i++) {
        Value *tensor = node_get_operand(output, i);
        const FactorPort *port = tensor_plan_get_output_port(plan, tensor);
        TensorSharding *sharding = sharder_get_sharding(sharder, tensor);
        if (port && !sharding->replicated)
            sharding->replicated =
                tensor_emit_gather(sharder, tensor_plan_get_node(plan, tensor->node)->member, port, tensor,
                                   tensor_plan_is_local_output(plan, tensor));
        sharder_replicate_output(sharder, &output->inputs[i]);
        arena_clear(sharder->scratch);
    }
}

// Gives the original name of a shard to its unsharded value, if there is one, so that a name always denotes
// values that can be compared with the original's.
static void rename_shard(Sharder *sharder, Value *tensor) {
    const TensorSharding *sharding = sharder_get_sharding(sharder, tensor);
    if (sharding->output_replacement) return;
    sharder_transfer_name(sharder, tensor,
                          sharding->kind == SHARDING_TILED ? sharding->replicated : sharding->value);
}

void tensor_emit_sharded_graph(TensorPlan *plan) {
    Sharder *sharder = plan->sharder;
    Emitter emitter = {.plan = plan,
                       .sharder = sharder,
                       .leaf_ports = NEW_ARRAY(plan->arena, ShardedPort, sharder->graph->nodes.count)};
    EACH (node, plan->nodes) {
        for (uint32_t i = 0; i < (*node)->output_count; i++)
            sharder_mark_replicated(sharder, &(*node)->outputs[i], false);
        for (uint32_t i = 0; i < (*node)->operand_count; i++) {
            const FactorPort *port = tensor_plan_get_input_port(plan, &(*node)->inputs[i]);
            if (port && tensor_plan_is_leaf(node_get_operand(*node, i)->node))
                emitter.leaf_ports[node_get_operand(*node, i)->node->id] =
                    (ShardedPort){tensor_plan_get_node(plan, *node)->member, port};
        }
    }
    EACH (node, plan->nodes) {
        cancellation_check();
        if (!node_is_operation(*node)) continue;
        sharder->builder->anchor = *node;
        rewrite_node(&emitter, *node);
        arena_clear(sharder->scratch);
    }
    connect_graph_outputs(&emitter);
    EACH (tensor, emitter.renamed_shards) rename_shard(sharder, *tensor);
}
