// Records the sharding of each tensor, and reflects it in the tensor's type and attributes.
#include "transforms/shard/sharder.h"

TensorSharding *sharder_get_sharding(const Sharder *sharder, Value *tensor) {
    tensor = value_get_origin(tensor);
    return &sharder->shardings[tensor->node->id][tensor->port];
}

TensorSharding *sharder_mark_replicated(Sharder *sharder, Value *tensor, bool depends_on_sharded_input) {
    TensorSharding **ports = &sharder->shardings[tensor->node->id];
    if (!*ports) *ports = NEW_ARRAY(sharder->run->arena, TensorSharding, tensor->node->output_count);
    (*ports)[tensor->port] = (TensorSharding){.kind = SHARDING_REPLICATED,
                                              .value = tensor,
                                              .spec = {.axis = AXIS_REPLICATED},
                                              .depends_on_sharded_input = depends_on_sharded_input,
                                              .declared = tensor->info};
    return &(*ports)[tensor->port];
}

// The tiled axis gets a size only if that is equal on all devices. A symbol would wrongly imply equality.
static const Type *make_shard_type(const Sharder *sharder, const Type *full_type, ShardingSpec spec,
                                   bool is_exact) {
    if (!full_type || full_type->rank < 0) return full_type;
    Arena *arena = sharder->graph->arena;
    Type *type = CLONE(arena, full_type, 1);
    if (spec.axis >= type->rank) {
        type->rank = -1;
        return type;
    }
    const Expr *size = sharding_get_axis_size(sharder->analysis->symbols, spec);
    bool is_even = is_exact && sym_is_constant(size) && spec.units->constant % sharder->device_count == 0;
    Dim *dims = CLONE(arena, type->dims, type->rank);
    dims[spec.axis] = (Dim){.has_size = is_even,
                            .size = is_even ? size->constant / sharder->device_count : 0,
                            .symbol = nullptr,
                            .passthrough_fields = dims[spec.axis].passthrough_fields};
    type->dims = dims;
    return type;
}

static void annotate_tiled_value(const Sharder *sharder, Value *value, ValueInfo info, ShardingSpec spec,
                                 bool is_exact) {
    info.type = make_shard_type(sharder, info.type, spec, is_exact);
    info.attrs = builder_add_int_attr(sharder->builder, info.attrs, ATTR_SPLIT_AXIS, spec.axis);
    if (value->name->size) value_set_info(value, info);
}

void sharder_mark_tiled(Sharder *sharder, Value *tensor, ShardingSpec spec, Value *shard) {
    TensorSharding *sharding = sharder_mark_replicated(sharder, tensor, true);
    const Expr *size = abstract_value_get_dim(abstract_value_get(tensor), spec.axis);
    // The analysis could not infer this size, and later tensors have it under a new symbol.
    if (size && size != spec.units && !size_from_expr(sharder->sizes, size)) {
        size_bind_symbol(
            sharder->sizes, size,
            size_from_expr(sharder->sizes, sharding_get_axis_size(sharder->analysis->symbols, spec)));
        if (sym_equals_constant(spec.outer, 1) && sym_equals_constant(spec.block, 1) &&
            size_from_expr(sharder->sizes, size))
            spec.units = size;
    }
    sharding->kind = SHARDING_TILED;
    sharding->value = shard;
    sharding->spec = spec;
    if (shard != tensor) annotate_tiled_value(sharder, shard, tensor->info, spec, true);
    annotate_tiled_value(sharder, tensor, tensor->info, spec, shard == tensor);
}

void sharder_mark_partial(Sharder *sharder, Value *tensor, TensorSharding partial) {
    TensorSharding *sharding = sharder_mark_replicated(sharder, tensor, false);
    partial.declared = sharding->declared;
    partial.replicated = nullptr;
    *sharding = partial;
    Value *annotated[] = {tensor, partial.value};
    for (size_t i = 0; i < COUNT_OF(annotated); i++) {
        ValueInfo info = annotated[i]->info;
        info.attrs = builder_add_string_attr(sharder->builder, info.attrs, ATTR_PARTIAL,
                                             shard_reduction_names[partial.reduction]);
        value_set_info(annotated[i], info);
    }
}

void sharder_register_size_sources(Sharder *sharder, Value *tensor) {
    const TensorSharding *sharding = sharder_get_sharding(sharder, tensor);
    const AbstractValue *abstract_value = abstract_value_get(tensor);
    for (int axis = 0; axis < abstract_value->rank && tensor->name->size; axis++)
        if (sharding->kind != SHARDING_TILED || axis != sharding->spec.axis)
            size_register_symbol_source(sharder->sizes, abstract_value->dims[axis], sharding->value, axis);
}

void sharder_use_shard(Sharder *sharder, Input *input, ShardingSpec spec) {
    builder_set_input(sharder->builder, input, sharder_get_shard(sharder, input->value, spec));
    if (!input->info) return;
    ValueInfo *info = CLONE(sharder->graph->arena, input->info, 1);
    info->type = make_shard_type(sharder, info->type, spec, true);
    input_set_info(input, info);
}

void sharder_use_replicated(Sharder *sharder, Input *input) {
    const Node *node = input->user;
    const TensorSharding *sharding = sharder_get_sharding(sharder, input->value);
    // CastLike reads only the dtype of its second operand, which a partial result may not have.
    bool reads_elements = node_get_opcode(node) != OP_CastLike || input_get_index(input) == 0 ||
                          shard_get_accumulator_dtype(sharding->dtype) != sharding->dtype;
    if (reads_elements && sharding->kind == SHARDING_TILED && !sharding->replicated)
        pass_emit_remark(sharder->run, node, "the node gathers \"%.200s\", which is tiled on axis %d: %s",
                         input->value->name->string, sharding->spec.axis,
                         op_get_info(node)->propagate_sharding || cut_info_is_present(node)
                             ? "the operator needs rows of other devices, or a shard would have too few rows"
                             : "the operator has no sharding rule");
    builder_set_input(sharder->builder, input,
                      reads_elements ? sharder_get_replicated(sharder, input->value) : sharding->value);
}

void sharder_transfer_name(Sharder *sharder, Value *tensor, Value *result) {
    Name *name = tensor->name;
    const char *local_name = arena_printf(sharder->scratch, "%s/local", name->string);
    value_set_name(tensor, graph_make_unique_name(sharder->graph, local_name, tensor->node->id));
    if (result) value_set_name(result, name);
}

void sharder_replicate_output(Sharder *sharder, Input *port) {
    Value *tensor = port->value, *replicated = sharder_get_replicated(sharder, tensor);
    if (replicated == value_get_origin(tensor)) return;
    TensorSharding *sharding = sharder_get_sharding(sharder, tensor);
    bool is_root = port->user->scope == sharder->graph->root;
    if (is_root && sharding->output_replacement) {
        input_set_value(port, sharding->output_replacement);
        return;
    }
    bool is_already_output = value_is_output(replicated);
    builder_set_input(sharder->builder, port, replicated);
    // Runtimes require each output to be produced by a node of the scope, and to differ from the other
    // outputs.
    if (is_already_output || port->value != replicated)
        input_set_value(port, node_add(port->user, OP_Identity, nullptr, &port->value, 1, 1)->outputs);
    value_set_info(port->value, sharding->declared);
    // The names of the root's outputs are the model's interface.
    if (is_root) sharder_transfer_name(sharder, tensor, sharding->output_replacement = port->value);
}
