#include "transforms/shard/graphengine.h"

#include "ops/graphengine/equivalent.h"
#include "rewrite/graphengine.h"

bool shard_prepare_graphengine(PassRun *run) {
    TRY(graphengine_canonicalize(run));
    for (size_t id = 0, count = run->graph->nodes.count; id < count; id++) {
        Node *node = run->graph->nodes.items[id];
        if (!node || !ge_schema_has_domain(node) || !op_get_info(node)->propagate_sharding) continue;
        cancellation_check();
        graphengine_convert_reshape(node);
        graphengine_insert_reshapes(node);
    }
    return true;
}

bool sharder_retile_by_descriptor(Sharder *sharder, const OpContext *context) {
    GeEquivalent equivalent;
    MATCH(op_has_trait(context->node, TRAIT_COMPUTE_BOUND) &&
          ge_equivalent_find(context->node, sharder->scratch, &equivalent));
    const TensorSharding *operand =
        sharder_get_sharding(sharder, node_get_operand(context->node, equivalent.data_operand));
    int axis = equivalent.inputs->stored_axes[sharder->is_height_sharded ? equivalent.inputs->rank - 2 : 0];
    MATCH(operand->depends_on_sharded_input && axis >= 0);
    const Expr *size = abstract_value_get_dim(op_get_input(context, equivalent.data_operand), axis);
    return size && sharder_is_shardable_size(sharder, size) &&
           sharder_propagate_sharding(sharder, context, equivalent.data_operand,
                                      sharding_make_spec(context->symbols, axis, size));
}

// Returns the axis of "origin_shape", which has `origin_rank` sizes, that is stored as `axis`, or -1.
static int find_origin_axis(const ValueInfo *info, int axis, int origin_rank) {
    const char *layout = attrs_get_string(info->attrs, "layout", "ND"),
               *origin_format = attrs_get_string(info->attrs, "origin_format", "ND");
    int rank = info->type->rank;
    if (string_equal(layout, "FRACTAL_NZ"))
        return origin_rank != rank - 2 ? -1 : axis < rank - 4 ? axis : axis == rank - 4 ? axis + 1 : axis - 1;
    for (const char *letter = "NHW"; *letter && origin_rank == 4 && strlen(origin_format) == 4; letter++) {
        int stored_axis;
        if (shard_find_layout_axis(info, rank, *letter, &stored_axis) && stored_axis == axis &&
            strchr(origin_format, *letter))
            return (int)(strchr(origin_format, *letter) - origin_format);
    }
    return origin_rank == rank ? axis : axis ? -1 : 0;
}

// Returns `info`, whose type is that of a shard on `axis`, with the attributes that agree with that type.
static ValueInfo update_size_attrs(Arena *arena, ValueInfo info, int axis) {
    const Attr *shape = attrs_find_list(info.attrs, "origin_shape", ATTR_INT);
    int origin_axis = shape && shape->count && shape->count <= MAX_RANK
                          ? find_origin_axis(&info, axis, (int)shape->count)
                          : -1;
    info.attrs = attrs_remove(arena, attrs_remove(arena, info.attrs, "size"), "origin_shape");
    if (origin_axis < 0) return info;
    // The last tile of FRACTAL_NZ may be partial, so the devices' row counts may differ.
    bool is_known = info.type->dims[axis].has_size &&
                    !string_equal(attrs_get_string(info.attrs, "layout", "ND"), "FRACTAL_NZ");
    int64_t sizes[MAX_RANK];
    memcpy(sizes, shape->ints, shape->count * sizeof *sizes);
    sizes[origin_axis] = is_known ? info.type->dims[axis].size : -1;
    info.attrs = attrs_set(arena, info.attrs, attr_from_ints(arena, "origin_shape", sizes, shape->count));
    return info;
}

// Returns the axis on which `value` is a shard, if `info` has it; else -1.
static int get_split_axis(const Value *value, const ValueInfo *info) {
    int64_t axis = value ? attrs_get_int(value->info.attrs, ATTR_SPLIT_AXIS, -1) : -1;
    return info && info->type && axis >= 0 && axis < info->type->rank ? (int)axis : -1;
}

static bool is_window_operator(const Node *node) {
    GeFamily family = ge_schema_get_family(node);
    return family == GE_FAMILY_CONV || family == GE_FAMILY_DEPTHWISE_CONV || family == GE_FAMILY_POOLING;
}

static void update_input(Input *input) {
    Arena *arena = input->user->scope->graph->arena;
    int axis = get_split_axis(input->value, input->info);
    if (axis < 0) return;
    ValueInfo info = *input->info;
    if (axis > 0 && is_window_operator(input->user)) {
        // The rows include a halo, and "pads" no longer follows from a padding mode.
        const Type *source = input->value->info.type;
        Type *type = CLONE(arena, info.type, 1);
        Dim *dims = CLONE(arena, type->dims, type->rank);
        dims[axis] = source && source->rank == type->rank ? source->dims[axis] : (Dim){};
        type->dims = dims;
        info.type = type;
        node_set_attrs(input->user,
                       attrs_remove(arena, attrs_remove(arena, input->user->attrs, "padding"), "auto_pad"));
    }
    info = update_size_attrs(arena, info, axis);
    input_set_info(input, CLONE(arena, &info, 1));
}

static void update_output(Value *output) {
    Node *node = output->node;
    Arena *arena = node->scope->graph->arena;
    int axis = get_split_axis(output, &output->info);
    if (axis < 0 || !attrs_find(output->info.attrs, "origin_shape")) return;
    value_set_info(output, update_size_attrs(arena, output->info, axis));
    const Attr *input_size = attrs_find_list(node->attrs, "input_size", ATTR_INT);
    if (ge_schema_get_family(node) != GE_FAMILY_CONV_BACKPROP || !input_size || !input_size->count) return;
    int64_t *sizes = CLONE(arena, input_size->ints, input_size->count);
    sizes[0] = output->info.type->dims[0].has_size ? output->info.type->dims[0].size : -1;
    node_set_attr(node, attr_from_ints(arena, "input_size", sizes, input_size->count));
}

void shard_update_descriptors(Graph *graph) {
    if (!scope_get_opset(graph->root, GRAPHENGINE_DOMAIN)) return;
    EACH (entry, graph->nodes) {
        Node *node = *entry;
        if (!node) continue;
        cancellation_check();
        for (uint32_t i = 0; i < node->operand_count && ge_schema_has_domain(node); i++)
            update_input(&node->inputs[i]);
        for (uint32_t i = 0; i < node->output_count; i++) update_output(&node->outputs[i]);
    }
}
