// Partial results. They are reduced only on demand, so that linear operators can run first and an existing
// AllReduce can be reused.
#include "transforms/shard/sharder.h"

#include <math.h>

const char *const shard_reduction_names[] = {"", "sum", "mean", "max", "min", "prod"};

static Value *emit_size_scalar(Sharder *sharder, SizeExpr *size, DType dtype) {
    NodeBuilder *builder = sharder->builder;
    Value *vector = size_emit_local(sharder->sizes, size);
    Value *scalar = BUILD(builder, OP_Reshape, nullptr, vector, builder_emit_ints(builder, &(int64_t){}, 0));
    return sharder_emit_cast(sharder, scalar, DT_INT64, dtype);
}

static Value *emit_where_or_constant(Sharder *sharder, Value *condition, Value *tensor, DType dtype,
                                     int64_t default_value) {
    return BUILD(sharder->builder, OP_Where, nullptr, condition, tensor,
                 builder_emit_scalar(sharder->builder, dtype, default_value));
}

// Multiplies `partial->value` by `numerator` / `denominator`, or by `numerator` if `denominator` is nullptr.
static void scale_partial(Sharder *sharder, TensorSharding *partial, SizeExpr *numerator,
                          SizeExpr *denominator) {
    DType dtype = shard_get_accumulator_dtype(partial->dtype);
    Value *weight = emit_size_scalar(sharder, numerator, dtype);
    if (denominator)
        weight =
            BUILD(sharder->builder, OP_Div, nullptr, weight, emit_size_scalar(sharder, denominator, dtype));
    partial->value = BUILD(sharder->builder, OP_Mul, nullptr, partial->value, weight);
}

// Scales a local mean so that the sum over the devices, divided by `divisor`, is the mean of all the rows.
static void weight_partial_mean(Sharder *sharder, TensorSharding *partial, SizeExpr *unit_count,
                                bool is_gradient) {
    DType dtype = shard_get_accumulator_dtype(partial->dtype);
    SizeExpr *owned_count = size_count_owned_units(sharder->sizes, unit_count);
    if (size_is_uniform(owned_count)) {
        partial->divisor = builder_emit_scalar(sharder->builder, dtype, sharder->device_count);
    } else if (!dtype_is_float(dtype)) {
        partial->divisor = emit_size_scalar(sharder, unit_count, dtype);
        scale_partial(sharder, partial, owned_count, nullptr);
    } else if (is_gradient) {
        partial->divisor = builder_emit_scalar(sharder->builder, dtype, sharder->device_count);
        scale_partial(sharder, partial,
                      size_apply_constant(sharder->sizes, OP_Mul, owned_count, sharder->device_count),
                      unit_count);
    } else {
        // Without a divisor the mean of one row is exact, so that normalising that row gives 0.
        partial->reduction = REDUCTION_SUM;
        scale_partial(sharder, partial, owned_count, unit_count);
    }
}

// Replaces the result of a device that has only a padding row by the identity element of
// `partial->reduction`.
static void mask_padding_rows(Sharder *sharder, TensorSharding *partial, SizeExpr *unit_count, DType dtype) {
    bool is_idempotent = partial->reduction == REDUCTION_MAX || partial->reduction == REDUCTION_MIN;
    if (is_idempotent || (size_is_static(unit_count) && unit_count->estimates[0] >= sharder->device_count))
        return;
    NodeBuilder *builder = sharder->builder;
    Value *owned_count =
        emit_size_scalar(sharder, size_count_owned_units(sharder->sizes, unit_count), DT_INT64);
    Value *has_rows =
        BUILD(builder, OP_Greater, nullptr, owned_count, builder_emit_scalar(builder, DT_INT64, 0));
    partial->value = emit_where_or_constant(sharder, has_rows, partial->value, dtype,
                                            partial->reduction == REDUCTION_PROD);
}

void sharder_record_partial_result(Sharder *sharder, Value *tensor, const ShardingQuery *query,
                                   DType local_dtype) {
    // On an empty axis every device computes the original result, such as a Gemm's bias. Counting the axis as
    // one unit selects the last device's.
    SizeExpr *unit_count =
        size_apply_constant(sharder->sizes, OP_Max, size_from_expr(sharder->sizes, query->spec.units), 1);
    DType dtype = abstract_value_get(tensor)->dtype, accumulator_dtype = shard_get_accumulator_dtype(dtype);
    TensorSharding partial = {.kind = SHARDING_PARTIAL,
                              .spec = {.axis = AXIS_REPLICATED},
                              .reduction = query->reduction,
                              .epilogue_op = query->epilogue_op,
                              .dtype = dtype,
                              .has_single_use = tensor->use_count == 1};
    partial.value = sharder_emit_cast(sharder, tensor, local_dtype, accumulator_dtype);
    if (partial.reduction == REDUCTION_MEAN)
        weight_partial_mean(sharder, &partial, unit_count, cut_info_is_present(tensor->node));
    mask_padding_rows(sharder, &partial, unit_count, accumulator_dtype);
    sharder_mark_partial(sharder, tensor, partial);
    if (local_dtype != dtype) sharder_widen_output(sharder, tensor);
}

// The last device always owns a row.
Value *sharder_mask_to_single_device(Sharder *sharder, Value *tensor) {
    DType dtype = abstract_value_get(tensor)->dtype, accumulator_dtype = shard_get_accumulator_dtype(dtype);
    Value *last_device = builder_emit_scalar(sharder->builder, DT_INT64, sharder->device_count - 1);
    Value *is_last = BUILD(sharder->builder, OP_Equal, nullptr, sharder->sizes->device_id, last_device);
    Value *replicated =
        sharder_emit_cast(sharder, sharder_get_replicated(sharder, tensor), dtype, accumulator_dtype);
    return emit_where_or_constant(sharder, is_last, replicated, accumulator_dtype, 0);
}

// In a ring AllReduce, each device receives twice the tensor minus its own chunk.
static double estimate_ring_bytes(const Sharder *sharder, double bytes) {
    return 2 * (double)(sharder->device_count - 1) * MAX(bytes, 0);
}

static double estimate_partial_bytes(const Value *tensor) {
    AbstractValue abstract_value = *abstract_value_get(tensor);
    abstract_value.dtype = shard_get_accumulator_dtype(abstract_value.dtype);
    return abstract_value_estimate_bytes(&abstract_value);
}

Value *sharder_emit_all_reduce(Sharder *sharder, Value *partial, ReductionKind reduction, double bytes) {
    const char *reduction_name =
        shard_reduction_names[reduction == REDUCTION_MEAN ? REDUCTION_SUM : reduction];
    return sharder_emit_collective(
        sharder, PB_AllReduce,
        builder_add_string_attr(sharder->builder, nullptr, "reduction", reduction_name),
        (Values){&partial, 1}, estimate_ring_bytes(sharder, bytes));
}

static Value *finalize_reduction(Sharder *sharder, const TensorSharding *partial, Value *combined) {
    if (partial->divisor) combined = BUILD(sharder->builder, OP_Div, nullptr, combined, partial->divisor);
    if (partial->epilogue_op) combined = BUILD(sharder->builder, partial->epilogue_op, nullptr, combined);
    return sharder_emit_cast(sharder, combined, shard_get_accumulator_dtype(partial->dtype), partial->dtype);
}

Value *sharder_reduce_partial(Sharder *sharder, Value *tensor) {
    const TensorSharding *partial = sharder_get_sharding(sharder, tensor);
    return finalize_reduction(
        sharder, partial,
        sharder_emit_all_reduce(sharder, partial->value, partial->reduction, estimate_partial_bytes(tensor)));
}

// Returns the sharding of operand `index` if it is a partial sum or mean without an epilogue; else nullptr.
static const TensorSharding *get_partial_sum(const Sharder *sharder, const Node *node, size_t index) {
    const TensorSharding *sharding = node_get_operand(node, index)
                                         ? sharder_get_sharding(sharder, node_get_operand(node, index))
                                         : nullptr;
    bool is_additive = sharding && sharding->kind == SHARDING_PARTIAL && !sharding->epilogue_op &&
                       (sharding->reduction == REDUCTION_SUM || sharding->reduction == REDUCTION_MEAN);
    return is_additive ? sharding : nullptr;
}

bool shard_is_all_reduce(const Node *node) {
    return node_get_opcode(node) == PB_AllReduce ||
           (node_get_opcode(node) == OP_Unknown && string_ends_with(node->op->name, "AllReduce"));
}

// Extends an existing AllReduce: each original member of its group becomes `device_count` members.
static bool reuse_all_reduce(Sharder *sharder, Node *node) {
    NodeBuilder *builder = sharder->builder;
    int64_t member_count = attrs_get_int(node->attrs, "group_size", 0);
    MATCH(string_equal(attrs_get_string(node->attrs, "reduction", "sum"), "sum") &&
          member_count <= INT32_MAX && node->operand_count == node->output_count);
    for (uint32_t i = 0; i < node->operand_count; i++)
        MATCH(get_partial_sum(sharder, node, i) && node->outputs[i].name->size);
    const Attrs *attrs = builder_add_int_attr(builder, node->attrs, ATTR_GROUP_FACTOR, sharder->device_count);
    node_set_attrs(node, member_count > 0 ? builder_add_int_attr(builder, attrs, "group_size",
                                                                 member_count * sharder->device_count)
                                          : attrs);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const TensorSharding *partial = get_partial_sum(sharder, node, i);
        sharder->bytes_exchanged +=
            estimate_ring_bytes(sharder, estimate_partial_bytes(node_get_operand(node, i)));
        builder_set_input(builder, &node->inputs[i], partial->value);
        sharder_widen_input(sharder, &node->inputs[i], shard_get_accumulator_dtype(partial->dtype));
        sharder_mark_replicated(sharder, &node->outputs[i], false)->value =
            finalize_reduction(sharder, partial, &node->outputs[i]);
        sharder_widen_output(sharder, &node->outputs[i]);
    }
    return true;
}

// Returns the number of leading operands in which `node` is jointly linear.
static uint32_t count_linear_operands(const Node *node) {
    switch (node_get_opcode(node)) {
    case OP_Add:
    case OP_Sub:
    case OP_Sum: return node->operand_count;
    case OP_Neg:
    case OP_Transpose:
    case OP_Mul:
    case OP_Div: return 1;
    default: return op_has_trait(node, TRAIT_VIEW);
    }
}

// Partial sums of opposite signs that are each scaled to an infinity would add up to NaN.
static bool is_safe_factor(const OpContext *context, const Value *value) {
    double factor;
    return abstract_value_get_scalar(context->analysis, abstract_value_get(value), &factor) &&
           isfinite(factor) && factor != 0;
}

// Defers the reduction past a linear node, if no other user reduces the operands and the result is no larger
// than they are.
static bool propagate_through_linear_op(Sharder *sharder, const OpContext *context) {
    Node *node = context->node;
    uint32_t first = node_get_opcode(node) == OP_Mul && !get_partial_sum(sharder, node, 0),
             end = first + count_linear_operands(node);
    const TensorSharding *partial = get_partial_sum(sharder, node, first);
    MATCH(partial && end > first && dtype_is_float(abstract_value_get(node->outputs)->dtype));
    MATCH((node_get_opcode(node) != OP_Mul && node_get_opcode(node) != OP_Div) ||
          is_safe_factor(context, node_get_operand(node, !first)));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        Value *operand = node_get_operand(node, i);
        const TensorSharding *other = get_partial_sum(sharder, node, i);
        if (i < first || i >= end)
            MATCH(!operand || sharder_get_sharding(sharder, operand)->kind == SHARDING_REPLICATED);
        else
            MATCH(other && other->divisor == partial->divisor && other->has_single_use &&
                  !operand->node->outer &&
                  (!op_has_trait(node, TRAIT_ELEMENTWISE) ||
                   abstract_value_has_same_shape(abstract_value_get(operand),
                                                 abstract_value_get(node->outputs))));
    }
    sharder_count_flops(sharder, context, 1);
    TensorSharding result = *partial;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        Value *operand = node_get_operand(node, i);
        if (!operand) continue;
        DType dtype = abstract_value_get(operand)->dtype;
        builder_set_input(sharder->builder, &node->inputs[i], sharder_get_sharding(sharder, operand)->value);
        sharder_widen_input(sharder, &node->inputs[i],
                            i >= first && i < end ? shard_get_accumulator_dtype(dtype) : dtype);
    }
    result.value = node->outputs;
    result.has_single_use = node->outputs->use_count == 1;
    sharder_mark_partial(sharder, node->outputs, result);
    sharder_widen_output(sharder, node->outputs);
    return true;
}

bool sharder_propagate_partials(Sharder *sharder, const OpContext *context) {
    return shard_is_all_reduce(context->node) ? reuse_all_reduce(sharder, context->node)
                                              : propagate_through_linear_op(sharder, context);
}
