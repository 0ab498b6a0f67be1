// Builds factors, and derives them from the sharding rules of operators.
#include "ops/sharding/factor_builder.h"

// A rule query is linear in the operand count, so only the first operands are tried as its source.
constexpr uint32_t MAX_SOURCE_OPERANDS = 4;
// Products of two sizes must not overflow.
constexpr int64_t MAX_DIMENSION_SIZE = INT32_MAX;

int64_t factor_get_static_part(const Expr *size) {
    if (!size) return 0;
    int64_t divisor = size->constant;
    for (int i = 0; i < size->term_count; i++) divisor = sym_compute_gcd(divisor, size->terms[i].coefficient);
    return divisor;
}

int64_t factor_get_input_size(const FactorBuilder *builder, size_t operand, int axis) {
    const Expr *size = abstract_value_get_dim(op_get_input(builder->context, operand), axis);
    return sym_is_constant(size) && size->constant <= MAX_DIMENSION_SIZE ? size->constant : 0;
}

void factor_begin(FactorBuilder *builder, int64_t size) {
    const Node *node = builder->context->node;
    size_t port_count = node->operand_count + node->output_count;
    FactorPort *ports = NEW_ARRAY(builder->arena, FactorPort, port_count);
    for (size_t i = 0; i < port_count; i++) ports[i].axis = AXIS_REPLICATED;
    builder->factor = NEW(builder->arena, Factor);
    *builder->factor = (Factor){.inputs = ports, .outputs = ports + node->operand_count};
    builder->is_valid = true;
    factor_add_dimension(builder, size);
}

void factor_end(FactorBuilder *builder) {
    if (builder->is_valid) PUSH(builder->arena, builder->factors, builder->factor);
}

int factor_add_dimension(FactorBuilder *builder, int64_t size) {
    builder->is_valid &= size > 0 && size <= MAX_DIMENSION_SIZE;
    PUSH(builder->arena, builder->factor->sizes, builder->is_valid ? size : 1);
    return (int)builder->factor->sizes.count - 1;
}

void factor_add_link(FactorBuilder *builder, FactorLink link) {
    const int64_t *sizes = builder->factor->sizes.items;
    builder->is_valid &= link.offset >= 0 && link.outer > 0 && link.inner > 0 &&
                         link.inner <= (sizes[link.major] - link.offset) / sizes[link.minor] / link.outer;
    PUSH(builder->arena, builder->factor->links, link);
}

int factor_add_multiple(FactorBuilder *builder, int minor, int64_t inner) {
    bool is_in_range = inner > 0 && inner <= MAX_DIMENSION_SIZE;
    int major = factor_add_dimension(builder, is_in_range ? builder->factor->sizes.items[minor] * inner : 0);
    factor_add_link(builder, (FactorLink){.major = major, .minor = minor, .outer = 1, .inner = inner});
    return major;
}

static FactorPort make_port(FactorBuilder *builder, const Value *tensor, int axis, int dimension) {
    const AbstractValue *shape = abstract_value_get(tensor);
    FactorPort port = {.axis = axis < 0 ? axis + shape->rank : axis, .dimension = dimension, .outer = 1};
    const Expr *size = abstract_value_get_dim(shape, axis);
    int64_t static_part = factor_get_static_part(size);
    bool is_known = sym_is_constant(size) || static_part > 1;
    builder->is_valid &= port.axis >= 0 && (size || shape->rank < 0) &&
                         (!is_known || static_part == builder->factor->sizes.items[dimension]);
    if (is_known && !sym_is_constant(size)) port.outer = SYMBOLIC_OUTER;
    return port;
}

void factor_set_input(FactorBuilder *builder, size_t operand, int axis, int dimension) {
    const Value *tensor = node_get_operand(builder->context->node, operand);
    if (tensor) builder->factor->inputs[operand] = make_port(builder, tensor, axis, dimension);
}

void factor_set_output(FactorBuilder *builder, size_t port, int axis, int dimension) {
    const Node *node = builder->context->node;
    if (port < node->output_count && node->outputs[port].name->size)
        builder->factor->outputs[port] = make_port(builder, &node->outputs[port], axis, dimension);
}

void factor_set_broadcast_input(FactorBuilder *builder, size_t operand, int axis, int dimension) {
    if (!op_has_input(builder->context, operand)) return;
    const AbstractValue *shape = op_get_input(builder->context, operand);
    const Expr *size = abstract_value_get_dim(shape, axis);
    if (shape->rank >= 0 && (!size || sym_equals_constant(size, 1))) return;
    // An unknown size may be 1 at run time.
    builder->is_valid &= factor_get_static_part(size) > 1;
    factor_set_input(builder, operand, axis, dimension);
}

void factor_patch_attribute(FactorBuilder *builder, const char *name, int index, int dimension) {
    const Attr *attribute = attrs_find(builder->context->attrs, name);
    builder->is_valid &= attribute && attribute->kind == ATTR_INT && (size_t)index < attribute->count;
    PUSH(builder->arena, builder->factor->patches,
         (FactorPatch){.attribute = name,
                       .index = index,
                       .dimension = dimension,
                       .position = builder->factor->sizes.items[dimension]});
}

static bool has_input_axis(Factors factors, size_t operand, int axis) {
    EACH (factor, factors)
        if ((*factor)->inputs[operand].axis == axis) return true;
    return false;
}

// Returns whether the rule shards the node without halos, patches or a change of operator.
static bool run_plain_query(ShardingQuery *query) {
    const Node *node = query->context->node;
    size_t source_operand = query->source_operand;
    MATCH(op_get_info(node)->propagate_sharding(query));
    MATCH(query->source_operand == source_operand && !query->halo.kind && !query->patches[0].operand &&
          !query->patches[1].operand && !query->result_spec.units && !query->local_op);
    if (!query->reduction) return query->output_axes[0] >= 0;
    return query->reduction == REDUCTION_SUM && op_has_trait(node, TRAIT_COMPUTE_BOUND) &&
           query->input_axes[0] >= 0 && node->operand_count > 1 && query->input_axes[1] >= 0;
}

static void derive_factor(FactorBuilder *builder, size_t source_operand, int axis) {
    const OpContext *context = builder->context;
    const Expr *size = op_get_input(context, source_operand)->dims[axis];
    if (factor_get_static_part(size) < 2 || has_input_axis(builder->factors, source_operand, axis)) return;
    ShardingQuery query = sharding_make_query(
        context, 2, source_operand, sharding_make_spec(context->symbols, axis, size), builder->arena);
    if (!run_plain_query(&query)) return;
    factor_begin(builder, factor_get_static_part(size));
    if (query.reduction) builder->factor->kind = FACTOR_CONTRACTION;
    // These operators do not broadcast the axis, so an unknown size equals that of the source operand.
    bool is_size_implied = (query.reduction || context->code == OP_Concat) && sym_is_constant(size);
    for (uint32_t i = 0; i < context->node->operand_count; i++) {
        if (query.input_axes[i] < 0)
            builder->factor->inputs[i].axis = query.input_axes[i];
        else if (is_size_implied)
            factor_set_input(builder, i, query.input_axes[i], 0);
        else
            factor_set_broadcast_input(builder, i, query.input_axes[i], 0);
    }
    for (uint32_t i = 0; i < context->node->output_count; i++) {
        if (query.output_axes[i] < 0) continue;
        factor_set_output(builder, i, query.output_axes[i], 0);
        if (!sym_is_constant(size)) builder->factor->outputs[i].outer = SYMBOLIC_OUTER;
    }
    factor_end(builder);
}

Factors factor_list_for_node(const OpContext *context, Arena *arena) {
    FactorBuilder builder = {.context = context, .arena = arena};
    const Node *node = context->node;
    if (!op_get_info(node)->infer || node->bodies || !node->output_count || !op_has_input(context, 0))
        return builder.factors;
    bool is_complete = factor_add_movement_factors(&builder) || factor_add_weight_factors(&builder) ||
                       factor_add_attention_factors(&builder);
    if (is_complete || !op_get_info(node)->propagate_sharding) return builder.factors;
    for (uint32_t i = 0; i < MIN(node->operand_count, MAX_SOURCE_OPERANDS); i++)
        for (int axis = 0; axis < op_get_input(context, i)->rank; axis++) derive_factor(&builder, i, axis);
    return builder.factors;
}
