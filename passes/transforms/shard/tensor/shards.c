// Builds the nodes that take shards of tensors, gather them, and exclude their overlap from sums.
#include "transforms/shard/tensor/emit.h"

typedef enum { BOUND_START, BOUND_STORED_STOP, BOUND_OWNED_COUNT } BoundKind;

// Returns a bound of the indices of `segment` on `device`.
static int64_t get_bound(const Sharder *sharder, const Member *member, const Segment *segment, int64_t device,
                         BoundKind kind) {
    UnitRange units = region_get_units(member->region, segment, device, sharder->device_count);
    int64_t unit_size = (segment->stop - segment->start) / units.total;
    if (kind == BOUND_OWNED_COUNT) return units.owned * unit_size;
    return segment->start + (units.start + (kind == BOUND_STORED_STOP ? units.stored : 0)) * unit_size;
}

static int64_t *list_bounds(const Sharder *sharder, const Member *member, const Segment *segment,
                            BoundKind kind) {
    int64_t *bounds = NEW_ARRAY(sharder->scratch, int64_t, sharder->device_count + 1);
    for (int64_t device = 0; device < sharder->device_count; device++)
        bounds[device] = get_bound(sharder, member, segment, device, kind);
    bounds[sharder->device_count] = segment->stop;
    return bounds;
}

// Returns a vector of one element: the bound of the executing device.
static Value *emit_local_bound(Sharder *sharder, const Member *member, const Segment *segment,
                               BoundKind kind) {
    NodeBuilder *builder = sharder->builder;
    Value *table = builder_emit_ints(builder, list_bounds(sharder, member, segment, kind),
                                     (size_t)sharder->device_count);
    Value *device =
        BUILD(builder, OP_Reshape, nullptr, sharder->sizes->device_id, builder_emit_int(builder, 1));
    return BUILD(builder, OP_Gather, nullptr, table, device);
}

static Value *emit_concat(NodeBuilder *builder, int axis, Values parts) {
    if (parts.count == 1) return parts.items[0];
    return builder_emit_node(builder, OP_Concat, builder_add_int_attr(builder, nullptr, "axis", axis),
                             parts.items, parts.count);
}

// Sets the sizes of `axis` and the next axis, and copies the others.
static Value *emit_pair_reshape(NodeBuilder *builder, Value *tensor, int rank, int axis, int64_t first_size,
                                int64_t second_size) {
    int64_t shape[MAX_RANK + 1] = {};
    shape[axis] = first_size;
    shape[axis + 1] = second_size;
    return BUILD(builder, OP_Reshape, nullptr, tensor, builder_emit_ints(builder, shape, (size_t)rank + 1));
}

// Gives the outer factor of `port` an axis of its own, followed by one of `size` indices. Only a vector has a
// static outer factor.
static Value *split_outer_factor(NodeBuilder *builder, const FactorPort *port, Value *tensor, int rank,
                                 int64_t size) {
    if (port->outer == 1) return tensor;
    if (port->outer != SYMBOLIC_OUTER) return emit_pair_reshape(builder, tensor, 1, 0, port->outer, size);
    return emit_pair_reshape(builder, builder_emit_axis_view(builder, OP_Unsqueeze, tensor, port->axis), rank,
                             port->axis, -1, size);
}

static Value *merge_outer_factor(NodeBuilder *builder, const FactorPort *port, Value *tensor, int rank,
                                 int64_t size) {
    if (port->outer == 1) return tensor;
    if (port->outer != SYMBOLIC_OUTER)
        return BUILD(builder, OP_Reshape, nullptr, tensor, builder_emit_int(builder, port->outer * size));
    return builder_emit_axis_view(builder, OP_Squeeze,
                                  emit_pair_reshape(builder, tensor, rank, port->axis, 1, -1), port->axis);
}

Value *tensor_emit_shard(Sharder *sharder, const Member *member, const FactorPort *port, Value *whole,
                         int rank) {
    NodeBuilder *builder = sharder->builder;
    const Dimension *dimension = member_get_dimension(member, port->dimension);
    int axis = port->axis + (port->outer != 1);
    whole = split_outer_factor(builder, port, whole, rank, dimension->size);
    Values parts = {};
    EACH (segment, dimension->segments) {
        Value *start = emit_local_bound(sharder, member, segment, BOUND_START);
        Value *stop = emit_local_bound(sharder, member, segment, BOUND_STORED_STOP);
        PUSH(sharder->scratch, parts, builder_emit_slice(builder, whole, axis, start, stop));
    }
    return merge_outer_factor(builder, port, emit_concat(builder, axis, parts), rank,
                              member_get_local_size(member, port->dimension, sharder->device_count));
}

// Selects the owned indices from the concatenated shards, in their original order.
static Value *restore_order(Sharder *sharder, const Member *member, int dimension_index, Value *gathered,
                            int axis) {
    const Dimension *dimension = member_get_dimension(member, dimension_index);
    int64_t device_count = sharder->device_count,
            local_size = member_get_local_size(member, dimension_index, device_count);
    VEC(Segment) ranges = {};
    EACH (segment, dimension->segments) {
        int64_t offset = member_count_local_indices(member, dimension_index, segment->start, device_count);
        for (int64_t device = 0; device < device_count; device++) {
            int64_t start = device * local_size + offset,
                    count = get_bound(sharder, member, segment, device, BOUND_OWNED_COUNT);
            if (ranges.count && LAST(ranges).stop == start)
                LAST(ranges).stop += count;
            else if (count)
                PUSH(sharder->scratch, ranges, (Segment){.start = start, .stop = start + count});
        }
    }
    // The Identity keeps a graph output, such as the logits, whole in an export by rank.
    if (ranges.count == 1 && dimension->size == local_size * device_count)
        return value_is_output(member->node->outputs) || member->node->output_count > 1
                   ? BUILD(sharder->builder, OP_Identity, nullptr, gathered)
                   : gathered;
    Values parts = {};
    EACH (range, ranges) {
        Value *start = builder_emit_int(sharder->builder, range->start);
        Value *stop = builder_emit_int(sharder->builder, range->stop);
        PUSH(sharder->scratch, parts, builder_emit_slice(sharder->builder, gathered, axis, start, stop));
    }
    return emit_concat(sharder->builder, axis, parts);
}

Value *tensor_emit_gather(Sharder *sharder, const Member *member, const FactorPort *port, Value *tensor,
                          bool is_local_output) {
    NodeBuilder *builder = sharder->builder;
    const Dimension *dimension = member_get_dimension(member, port->dimension);
    int64_t device_count = sharder->device_count,
            local_size = member_get_local_size(member, port->dimension, device_count);
    int rank = abstract_value_get(tensor)->rank, axis = port->axis + (port->outer != 1);
    int64_t *bounds = list_bounds(sharder, member, dimension->segments.items, BOUND_START);
    for (int64_t device = 0; device <= device_count && !is_local_output; device++)
        bounds[device] = device * local_size;
    Value *operands[2] = {
        split_outer_factor(builder, port, sharder_get_sharding(sharder, tensor)->value, rank, local_size)};
    operands[1] = builder_emit_ints(builder, bounds, (size_t)device_count + 1);
    double bytes = is_local_output ? 0 : abstract_value_estimate_bytes(abstract_value_get(tensor));
    Value *gathered =
        sharder_emit_collective(sharder, PB_AllGather, builder_add_int_attr(builder, nullptr, "axis", axis),
                                (Values){operands, 2}, bytes * (double)(device_count - 1));
    if (!is_local_output)
        return merge_outer_factor(builder, port,
                                  restore_order(sharder, member, port->dimension, gathered, axis), rank,
                                  dimension->size);
    node_set_annotation(gathered->node,
                        attr_from_int(sharder->graph->arena, ANNOTATION_STORED_ROWS, local_size));
    return gathered;
}

Value *tensor_emit_masked(Sharder *sharder, Value *condition, Value *value, DType dtype) {
    // Where accepts bfloat16 only from opset 16, and ONNX Runtime has no kernel for it.
    DType selected_dtype = dtype == DT_BFLOAT16 ? DT_FLOAT32 : dtype;
    Value *selected = sharder_emit_cast(sharder, value, dtype, selected_dtype);
    Value *zero = builder_emit_scalar(sharder->builder, selected_dtype, 0);
    return sharder_emit_cast(sharder, BUILD(sharder->builder, OP_Where, nullptr, condition, selected, zero),
                             selected_dtype, dtype);
}

// Returns the bool vector that is true at the indices of `segment` that the device owns: a window into a
// constant that is true in its first half.
static Value *emit_ownership_mask(Sharder *sharder, const Member *member, const Segment *segment) {
    NodeBuilder *builder = sharder->builder;
    int64_t length = get_bound(sharder, member, segment, 0, BOUND_STORED_STOP) - segment->start;
    Value *halves[2], *length_vector = builder_emit_int(builder, length);
    for (int i = 0; i < 2; i++)
        halves[i] =
            BUILD(builder, OP_Expand, nullptr, builder_emit_scalar(builder, DT_BOOL, !i), length_vector);
    Value *steps = emit_concat(builder, 0, (Values){halves, 2});
    Value *start = BUILD(builder, OP_Sub, nullptr, length_vector,
                         emit_local_bound(sharder, member, segment, BOUND_OWNED_COUNT));
    return builder_emit_slice(builder, steps, 0, start,
                              BUILD(builder, OP_Add, nullptr, start, length_vector));
}

Value *tensor_emit_overlap_mask(Sharder *sharder, const Member *member, const FactorPort *port, Value *shard,
                                const AbstractValue *shape) {
    NodeBuilder *builder = sharder->builder;
    const Dimension *dimension = member_get_dimension(member, port->dimension);
    Values parts = {};
    EACH (segment, dimension->segments)
        PUSH(sharder->scratch, parts, emit_ownership_mask(sharder, member, segment));
    int64_t mask_shape[MAX_RANK] = {member_get_local_size(member, port->dimension, sharder->device_count)};
    size_t mask_rank = (size_t)(shape->rank - port->axis);
    for (size_t axis = 1; axis < mask_rank; axis++) mask_shape[axis] = 1;
    Value *mask = emit_concat(builder, 0, parts);
    mask = BUILD(builder, OP_Reshape, nullptr, mask, builder_emit_ints(builder, mask_shape, mask_rank));
    return tensor_emit_masked(sharder, mask, shard, shape->dtype);
}

static Value *emit_scalar_bound(Sharder *sharder, const Member *member, const Segment *segment,
                                BoundKind kind) {
    return builder_emit_axis_view(sharder->builder, OP_Squeeze,
                                  emit_local_bound(sharder, member, segment, kind), 0);
}

// Returns whether each element of `indices` is at least 0 and less than `stop`.
static Value *emit_range_test(NodeBuilder *builder, Value *indices, Value *stop) {
    Value *is_not_negative =
        BUILD(builder, OP_Greater, nullptr, indices, builder_emit_scalar(builder, DT_INT64, -1));
    return BUILD(builder, OP_And, nullptr, is_not_negative, BUILD(builder, OP_Less, nullptr, indices, stop));
}

Value *tensor_emit_local_indices(Sharder *sharder, const Member *member, Value *indices,
                                 const AbstractValue *shape, Value **is_owned) {
    NodeBuilder *builder = sharder->builder;
    const Segment *rows = member_get_dimension(member, 0)->segments.items;
    Value *zero = builder_emit_scalar(builder, DT_INT64, 0);
    Value *row_count = builder_emit_scalar(builder, DT_INT64, rows->stop);
    indices = sharder_emit_cast(sharder, indices, shape->dtype, DT_INT64);
    Value *is_negative = BUILD(builder, OP_Less, nullptr, indices, zero);
    indices = BUILD(builder, OP_Where, nullptr, is_negative,
                    BUILD(builder, OP_Add, nullptr, indices, row_count), indices);
    Value *local =
        BUILD(builder, OP_Sub, nullptr, indices, emit_scalar_bound(sharder, member, rows, BOUND_START));
    Value *is_local =
        emit_range_test(builder, local, emit_scalar_bound(sharder, member, rows, BOUND_OWNED_COUNT));
    *is_owned = builder_emit_axis_view(builder, OP_Unsqueeze, is_local, shape->rank);
    // An index that is out of range for the whole table must fail on every device, as it did before.
    Value *placeholder =
        BUILD(builder, OP_Where, nullptr, emit_range_test(builder, indices, row_count), zero, row_count);
    return BUILD(builder, OP_Where, nullptr, is_local, local, placeholder);
}
