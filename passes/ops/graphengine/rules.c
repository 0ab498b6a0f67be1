#include "ops/graphengine/rules.h"

#include "ops/graphengine/equivalent.h"

// The opset in which the equivalents are expressed: "axes" is still an attribute of most reductions.
constexpr int EQUIVALENT_OPSET = 17;

static AbstractValue *make_abstract_value(const OpContext *context, const GeTensor *tensor, Arena *arena) {
    const Expr **dims = NEW_ARRAY(arena, const Expr *, tensor->rank);
    for (int i = 0; i < tensor->rank; i++)
        dims[i] = tensor->sizes[i] < 0 ? sym_make_symbol(context->symbols, nullptr, 1)
                                       : op_make_constant_dim(context, tensor->sizes[i]);
    AbstractValue value = {.kind = TYPE_TENSOR, .dtype = DT_FLOAT32, .rank = tensor->rank, .dims = dims};
    return CLONE(arena, &value, 1);
}

// Returns the context of a node outside the graph that applies the equivalent to the logical tensors.
static OpContext make_equivalent_context(const OpContext *context, const GeEquivalent *equivalent) {
    Arena *arena = equivalent->arena;
    uint32_t count = equivalent->input_count;
    Node *node = NEW(arena, Node);
    Value *values = NEW_ARRAY(arena, Value, count + 1);
    *node = (Node){.scope = context->node->scope,
                   .name = context->node->name,
                   .op = context->node->op,
                   .attrs = equivalent->attrs,
                   .inputs = NEW_ARRAY(arena, Input, count),
                   .operand_count = count,
                   .input_count = count,
                   .output_count = 1,
                   .outputs = &values[count]};
    for (uint32_t i = 0; i <= count; i++) {
        const GeTensor *tensor = i < count ? &equivalent->inputs[i] : &equivalent->output;
        values[i] = (Value){.node = node,
                            .name = context->node->outputs->name,
                            .pass_data = make_abstract_value(context, tensor, arena)};
        if (i < count) node->inputs[i] = (Input){.value = &values[i], .user = node};
    }
    return (OpContext){.analysis = context->analysis,
                       .symbols = context->symbols,
                       .node = node,
                       .code = equivalent->opcode,
                       .attrs = equivalent->attrs,
                       .opset = EQUIVALENT_OPSET};
}

static double count_equivalent_flops(const OpContext *context) {
    GeEquivalent equivalent;
    if (!ge_equivalent_find(context->node, context->analysis->scratch, &equivalent)) return -1;
    FlopsRule *rule = op_get_opcode_info(equivalent.opcode)->count_flops;
    if (!rule) return 0;
    OpContext equivalent_context = make_equivalent_context(context, &equivalent);
    return rule(&equivalent_context);
}

static double count_no_flops(const OpContext *) {
    return 0;
}

// Converts between the indices of the node's operands and of the equivalent's, in either direction.
static size_t swap_operand_index(const GeEquivalent *equivalent, size_t index) {
    return index == equivalent->data_operand ? 0 : index ? index : equivalent->data_operand;
}

// Returns whether the tensor of operand `index` has the shape of the port's descriptor.
static bool matches_descriptor(const OpContext *context, size_t index) {
    GeDescriptor descriptor = ge_descriptor_read_input(context->node, index);
    const AbstractValue *tensor = op_get_input(context, index);
    MATCH(tensor->rank == descriptor.rank);
    for (int i = 0; i < tensor->rank; i++)
        MATCH(descriptor.sizes[i] < 0 || sym_equals_constant(tensor->dims[i], descriptor.sizes[i]));
    return true;
}

// Between a plain and a tiled layout, the unit of sharding is a whole tile.
static bool shard_by_tiles(ShardingQuery *query, int64_t row_count, int64_t input_tile, int64_t output_tile) {
    int64_t tile = MAX(input_tile, output_tile);
    MATCH(row_count % tile == 0 && row_count / tile >= query->device_count && tile % input_tile == 0 &&
          tile % output_tile == 0);
    const OpContext *context = query->context;
    query->spec = sharding_make_spec(context->symbols, query->spec.axis,
                                     op_make_constant_dim(context, row_count / tile));
    query->result_spec = query->spec;
    query->result_spec.axis = query->output_axes[0];
    query->spec.block = op_make_constant_dim(context, tile / input_tile);
    query->result_spec.block = op_make_constant_dim(context, tile / output_tile);
    return true;
}

// A convolution always gets explicit pads, in GraphEngine's order: top, bottom, left, right.
static Halo convert_halo(const GeEquivalent *equivalent, Halo halo) {
    if (ge_schema_get_family(equivalent->node) == GE_FAMILY_POOLING) return halo;
    const int64_t *pads = halo.pads.count ? halo.pads.items : attrs_find(equivalent->attrs, "pads")->ints;
    IntList reordered = {.count = 4, .items = {pads[0], pads[2], pads[1], pads[3]}};
    halo.pads = reordered;
    return halo;
}

// Translates the results of `logical`, the query for the equivalent, to the stored axes of `query`.
static bool adopt_results(ShardingQuery *query, const GeEquivalent *equivalent, const ShardingQuery *logical,
                          int source_axis) {
    const GeTensor *source = &equivalent->inputs[logical->source_operand], *output = &equivalent->output;
    int output_axis = logical->output_axes[0];
    MATCH(output_axis >= 0 && output_axis < output->rank && output->stored_axes[output_axis] >= 0);
    query->output_axes[0] = output->stored_axes[output_axis];
    for (uint32_t i = 0; i < equivalent->input_count; i++) {
        const GeTensor *input = &equivalent->inputs[i];
        int axis = logical->input_axes[i];
        MATCH(axis < input->rank);
        if (axis < 0) continue;
        size_t operand = swap_operand_index(equivalent, i);
        MATCH(input->stored_axes[axis] >= 0 && input->tiles[axis] == source->tiles[source_axis] &&
              matches_descriptor(query->context, operand));
        query->input_axes[operand] = input->stored_axes[axis];
    }
    if (logical->halo.kind) {
        query->halo = convert_halo(equivalent, logical->halo);
        return query->output_axes[0] == query->spec.axis;
    }
    MATCH(source->sizes[source_axis] == output->sizes[output_axis]);
    return source->tiles[source_axis] == output->tiles[output_axis] ||
           shard_by_tiles(query, source->sizes[source_axis], source->tiles[source_axis],
                          output->tiles[output_axis]);
}

// No partial results are made, since they need the operator in a wider dtype, which the device may lack.
static bool propagate_through_equivalent(ShardingQuery *query) {
    const OpContext *context = query->context;
    GeEquivalent equivalent;
    MATCH(ge_equivalent_find(context->node, context->analysis->scratch, &equivalent) &&
          equivalent.is_shardable);
    size_t source_index = swap_operand_index(&equivalent, query->source_operand);
    const OpInfo *info = op_get_opcode_info(equivalent.opcode);
    MATCH(source_index < equivalent.input_count && info->propagate_sharding &&
          (!source_index || !(info->traits & TRAIT_COMPUTE_BOUND)));
    const GeTensor *source = &equivalent.inputs[source_index];
    int axis = 0;
    while (axis < source->rank && source->stored_axes[axis] != query->spec.axis) axis++;
    MATCH(axis < source->rank);
    OpContext equivalent_context = make_equivalent_context(context, &equivalent);
    const Expr *size = op_get_input(&equivalent_context, source_index)->dims[axis];
    ShardingQuery logical =
        sharding_make_query(&equivalent_context, query->device_count, source_index,
                            sharding_make_spec(context->symbols, axis, size), equivalent.arena);
    return info->propagate_sharding(&logical) && !logical.reduction &&
           logical.source_operand == source_index && adopt_results(query, &equivalent, &logical, axis);
}

// "_is_n_batch_split" says that the operator treats each image of the batch separately. It does not say which
// operands have a batch, so each must be a constant or a scalar, or else have the output's layout and batch.
static bool propagate_marked_batch(ShardingQuery *query) {
    const Node *node = query->context->node;
    GeDescriptor output = ge_descriptor_read_output(node);
    GeTensor image;
    MATCH(query->spec.axis == 0 && ge_tensor_read_image(&output, "", &image));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const Value *operand = node_get_operand(node, i);
        GeDescriptor input = ge_descriptor_read_input(node, i);
        bool has_batch = input.rank == output.rank && string_equal(input.layout, output.layout) &&
                         input.sizes[0] == output.sizes[0];
        bool is_shared = !operand || ge_descriptor_count_elements(&input) == 1 ||
                         ge_schema_get_family(operand->node) == GE_FAMILY_CONSTANT;
        MATCH(has_batch ? !is_shared && matches_descriptor(query->context, i)
                        : is_shared && i != query->source_operand);
        if (has_batch) query->input_axes[i] = 0;
    }
    return sharding_keep_axis(query);
}

const OpInfo *ge_rules_get_info(const Node *node) {
    static const OpInfo unknown = {}, without_arithmetic = {.count_flops = count_no_flops},
                        marked = {.propagate_sharding = propagate_marked_batch},
                        mapped = {.count_flops = count_equivalent_flops,
                                  .propagate_sharding = propagate_through_equivalent},
                        compute_bound = {.count_flops = count_equivalent_flops,
                                         .traits = TRAIT_COMPUTE_BOUND,
                                         .propagate_sharding = propagate_through_equivalent};
    const GeSchema *schema = ge_schema_find(node);
    if (schema->equivalent)
        return op_get_opcode_info(schema->equivalent)->traits & TRAIT_COMPUTE_BOUND ? &compute_bound
                                                                                    : &mapped;
    if (schema->family != GE_FAMILY_BUFFER_FUSION) return schema->family ? &without_arithmetic : &unknown;
    return node->output_count == 1 && ge_schema_get_int(node, "_is_n_batch_split", 0) ? &marked : &unknown;
}
