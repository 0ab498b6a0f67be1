// Factors of the operators that split, merge, repeat or select along the sharded axis.
#include "ops/sharding/factor_builder.h"

// The maximum number of parts of a packed axis.
constexpr uint32_t MAX_PACKED_PARTS = 16;

// Returns the product of `a` divided by that of `b`, or 0 unless it is a constant integer.
static int64_t compute_size_ratio(Symbols *symbols, const Expr *const *a, int a_count, const Expr *const *b,
                                  int b_count) {
    const Expr *dividend = sym_multiply_all(symbols, a, a_count),
               *divisor = sym_multiply_all(symbols, b, b_count);
    int64_t dividend_part = factor_get_static_part(dividend), divisor_part = factor_get_static_part(divisor);
    if (dividend_part < 1 || divisor_part < 1) return 0;
    int64_t ratio = dividend_part / divisor_part;
    return sym_scale(symbols, divisor, ratio, 0) == dividend ? ratio : 0;
}

// Returns whether `minor_axis` of `minor` is a factor of `major_axis` of `major`, where both shapes hold the
// same elements. Either the following or the preceding axes suffice to locate it.
static bool find_subaxis(Symbols *symbols, const AbstractValue *major, int major_axis,
                         const AbstractValue *minor, int minor_axis, FactorLink *link) {
    int64_t major_size = factor_get_static_part(major->dims[major_axis]),
            minor_size = factor_get_static_part(minor->dims[minor_axis]);
    MATCH(minor_size > 1 && major_size > 1 && major_size % minor_size == 0);
    int64_t quotient = major_size / minor_size;
    link->inner = compute_size_ratio(symbols, minor->dims + minor_axis + 1, minor->rank - minor_axis - 1,
                                     major->dims + major_axis + 1, major->rank - major_axis - 1);
    if (link->inner) {
        link->outer = quotient / link->inner;
        return quotient % link->inner == 0;
    }
    MATCH(sym_is_constant(major->dims[major_axis]) && sym_is_constant(minor->dims[minor_axis]));
    link->outer = compute_size_ratio(symbols, minor->dims, minor_axis, major->dims, major_axis);
    MATCH(link->outer && quotient % link->outer == 0);
    link->inner = quotient / link->outer;
    return true;
}

// Returns whether `tensor` is an Expand that makes `count` copies along `axis`.
static bool is_repeated_along(const Value *tensor, int axis, int64_t count) {
    const AbstractValue *shape = abstract_value_get(tensor);
    MATCH(node_get_opcode(tensor->node) == OP_Expand && axis < shape->rank &&
          sym_equals_constant(shape->dims[axis], count));
    const AbstractValue *source = abstract_value_get(node_get_operand(tensor->node, 0));
    return sym_equals_constant(abstract_value_get_dim(source, axis - shape->rank), 1);
}

// Scales element `index` of the shape operand, which must be the size of `output_axis`.
static void patch_shape_operand(FactorBuilder *builder, const ExprList *shape, int index, int output_axis) {
    const Expr *size = abstract_value_get(builder->context->node->outputs)->dims[output_axis];
    builder->is_valid &= shape->items[index] == size;
    PUSH(builder->arena, builder->factor->patches,
         (FactorPatch){.operand = 1,
                       .index = index,
                       .dimension = builder->factor->outputs[0].dimension,
                       .is_scaled = true});
}

static void patch_reshape_target(FactorBuilder *builder, int input_axis, int output_axis) {
    ExprList target;
    if (op_read_expr_list(builder->context, nullptr, 1, &target) != LIST_KNOWN || output_axis >= target.count)
        builder->is_valid = false;
    else if (input_axis < target.count && sym_equals_constant(target.items[input_axis], 0))
        builder->is_valid &= input_axis == output_axis;
    else if (!sym_equals_constant(target.items[output_axis], -1))
        patch_shape_operand(builder, &target, output_axis, output_axis);
}

static void add_view_factor(FactorBuilder *builder, int input_axis, int output_axis) {
    const OpContext *context = builder->context;
    const AbstractValue *input = op_get_input(context, 0),
                        *output = abstract_value_get(context->node->outputs);
    FactorLink link = {.major = 0, .minor = 1};
    if (!find_subaxis(context->symbols, input, input_axis, output, output_axis, &link)) {
        link = (FactorLink){.major = 1, .minor = 0};
        if (!find_subaxis(context->symbols, output, output_axis, input, input_axis, &link)) return;
        link.is_repeat = link.outer == 1 && sym_is_constant(output->dims[output_axis]) &&
                         is_repeated_along(node_get_operand(context->node, 0), input_axis + 1, link.inner);
    }
    factor_begin(builder, factor_get_static_part(input->dims[input_axis]));
    factor_add_dimension(builder, factor_get_static_part(output->dims[output_axis]));
    factor_add_link(builder, link);
    factor_set_input(builder, 0, input_axis, 0);
    factor_set_output(builder, 0, output_axis, 1);
    if (context->code == OP_Reshape) patch_reshape_target(builder, input_axis, output_axis);
    factor_end(builder);
}

static void add_view_factors(FactorBuilder *builder) {
    const OpContext *context = builder->context;
    // Without "axes", Squeeze would also remove a sharded axis whose local size is 1.
    if (context->code == OP_Squeeze && !op_has_input(context, 1) && !attrs_find(context->attrs, "axes"))
        return;
    for (int input_axis = 0; input_axis < op_get_input(context, 0)->rank; input_axis++)
        for (int output_axis = 0; output_axis < abstract_value_get(context->node->outputs)->rank;
             output_axis++)
            add_view_factor(builder, input_axis, output_axis);
}

static void add_expand_factors(FactorBuilder *builder) {
    const AbstractValue *output = abstract_value_get(builder->context->node->outputs);
    ExprList shape;
    if (op_read_expr_list(builder->context, nullptr, 1, &shape) != LIST_KNOWN) return;
    for (int axis = 0; axis < output->rank; axis++) {
        if (factor_get_static_part(output->dims[axis]) < 2) continue;
        int index = axis - (output->rank - shape.count);
        factor_begin(builder, factor_get_static_part(output->dims[axis]));
        factor_set_broadcast_input(builder, 0, axis - output->rank, 0);
        factor_set_output(builder, 0, axis, 0);
        if (index >= 0 && !sym_equals_constant(shape.items[index], 1))
            patch_shape_operand(builder, &shape, index, axis);
        factor_end(builder);
    }
}

// Returns a new dimension for `axis` of `part`, which lies in dimension 0 from `offset`. A part of size 1 is
// not sharded, which also keeps the axis of size 3 of a packed projection from being chosen.
static int add_part(FactorBuilder *builder, const Value *part, int axis, int64_t offset) {
    const Expr *size = abstract_value_get_dim(abstract_value_get(part), axis);
    int dimension =
        factor_add_dimension(builder, sym_is_constant(size) && size->constant > 1 ? size->constant : 0);
    factor_add_link(builder, (FactorLink){.minor = dimension, .offset = offset, .outer = 1, .inner = 1});
    return dimension;
}

static void add_slice_factor(FactorBuilder *builder, int axis, SliceAxis slice) {
    const OpContext *context = builder->context;
    if (!slice.is_sliced || slice.step != 1 || !sym_is_constant(slice.start) ||
        op_get_input(context, 1)->dtype != DT_INT64 || op_get_input(context, 1)->rank != 1 ||
        abstract_value_count_elements(op_get_input(context, 1)) < 1 ||
        !abstract_value_has_same_shape(op_get_input(context, 1), op_get_input(context, 2)))
        return;
    int index = sharding_find_axis_list_index(context, 3, axis);
    factor_begin(builder, factor_get_input_size(builder, 0, axis));
    factor_set_input(builder, 0, axis, 0);
    factor_set_output(builder, 0, axis,
                      add_part(builder, context->node->outputs, axis, slice.start->constant));
    int64_t bounds[] = {slice.start->constant, slice.start->constant + LAST(builder->factor->sizes)};
    for (uint32_t i = 0; i < 2; i++)
        PUSH(builder->arena, builder->factor->patches,
             (FactorPatch){.operand = 1 + i, .index = index, .position = bounds[i]});
    factor_end(builder);
}

static void add_split_factor(FactorBuilder *builder) {
    const OpContext *context = builder->context;
    const Node *node = context->node;
    int axis;
    if (node->output_count > MAX_PACKED_PARTS ||
        !op_read_axis(context, op_get_input(context, 0)->rank, &axis))
        return;
    factor_begin(builder, factor_get_input_size(builder, 0, axis));
    factor_set_input(builder, 0, axis, 0);
    int64_t offset = 0;
    for (uint32_t i = 0; i < node->output_count; i++) {
        int part = add_part(builder, &node->outputs[i], axis, offset);
        int64_t size = LAST(builder->factor->sizes);
        factor_set_output(builder, i, axis, part);
        offset += size;
        if (op_has_input(context, 1))
            PUSH(builder->arena, builder->factor->patches,
                 (FactorPatch){.operand = 1, .index = (int)i, .dimension = part, .position = size});
        else if (attrs_find(context->attrs, "split"))
            factor_patch_attribute(builder, "split", (int)i, part);
        else
            builder->is_valid &= size * node->output_count == builder->factor->sizes.items[0];
    }
    if (op_has_input(context, 1))
        builder->is_valid &= abstract_value_count_elements(op_get_input(context, 1)) == node->output_count;
    factor_end(builder);
}

static void add_concat_factor(FactorBuilder *builder) {
    const Node *node = builder->context->node;
    const AbstractValue *output = abstract_value_get(node->outputs);
    int axis;
    if (node->operand_count > MAX_PACKED_PARTS ||
        !op_read_axis_or_default(builder->context, INT64_MAX, output->rank, &axis) ||
        !sym_is_constant(output->dims[axis]))
        return;
    factor_begin(builder, output->dims[axis]->constant);
    factor_set_output(builder, 0, axis, 0);
    int64_t offset = 0;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        factor_set_input(builder, i, axis, add_part(builder, node_get_operand(node, i), axis, offset));
        offset += LAST(builder->factor->sizes);
    }
    factor_end(builder);
}

bool factor_add_movement_factors(FactorBuilder *builder) {
    const OpContext *context = builder->context;
    SliceAxis slices[MAX_RANK];
    switch (context->code) {
    case OP_Reshape:
    case OP_Flatten:
    case OP_Squeeze:
    case OP_Unsqueeze: add_view_factors(builder); return true;
    case OP_Expand: add_expand_factors(builder); return true;
    case OP_Split: add_split_factor(builder); return false;
    case OP_Concat: add_concat_factor(builder); return false;
    case OP_Slice:
        if (!op_read_slice_axes(context, slices)) return true;
        for (int axis = 0; axis < op_get_input(context, 0)->rank; axis++)
            add_slice_factor(builder, axis, slices[axis]);
        return false;
    default: return false;
    }
}
