// Resharding: converts a tensor to the form that a node needs, which is replicated, a shard, or a row range.
#include "transforms/shard/sharder.h"

Value *sharder_emit_collective(Sharder *sharder, OpCode opcode, const Attrs *attrs, Values operands,
                               double bytes) {
    NodeBuilder *builder = sharder->builder;
    size_t first_new_id = sharder->graph->nodes.count;
    attrs = builder_add_int_attr(builder, builder_add_string_attr(builder, attrs, "group", SHARD_GROUP),
                                 "group_size", sharder->device_count);
    Value *result = builder_emit_node(builder, opcode, attrs, operands.items, operands.count);
    if (result->node->id >= first_new_id) sharder->bytes_exchanged += MAX(bytes, 0);
    scope_import_domain(sharder->graph->root, PASSBOOK_DOMAIN, 1);
    return result;
}

static Value *slice_list(Sharder *sharder, Value *list, int64_t start, int64_t stop) {
    NodeBuilder *builder = sharder->builder;
    const Literal *literal = abstract_value_get(list)->literal;
    if (!literal || literal->dtype != DT_INT64) {
        Value *start_vector = builder_emit_int(builder, start);
        return builder_emit_slice(builder, list, 0, start_vector, builder_emit_int(builder, stop));
    }
    const int64_t *elements =
        abstract_value_load_data(sharder->analysis, abstract_value_get(list), sharder->scratch);
    return builder_emit_ints(builder, elements + start, (size_t)(stop - start));
}

Value *sharder_replace_list_element(Sharder *sharder, Value *list, int64_t count, int index,
                                    Value *replacement) {
    Value *parts[3];
    size_t part_count = 0;
    if (index > 0) parts[part_count++] = slice_list(sharder, list, 0, index);
    parts[part_count++] = replacement;
    if (index + 1 < count) parts[part_count++] = slice_list(sharder, list, index + 1, count);
    if (part_count == 1) return replacement;
    return builder_emit_node(sharder->builder, OP_Concat,
                             builder_add_int_attr(sharder->builder, nullptr, "axis", 0), parts, part_count);
}

// Sets the sizes of `axis` and `axis + 1` of `tensor`, which has `rank` axes, to `outer` and `row_count`.
//
// A 0 in a Reshape target copies the input's size at that index. Keeping the rank makes this correct for
// every other axis. It is correct for `row_count` too, since the callers pass 0 only if that axis is empty.
static Value *reshape_axis_pair(Sharder *sharder, Value *tensor, int rank, int axis, SizeExpr *outer,
                                SizeExpr *row_count) {
    static const int64_t zeros[MAX_RANK];
    NodeBuilder *builder = sharder->builder;
    Value *parts[4];
    size_t part_count = 0;
    if (axis > 0) parts[part_count++] = builder_emit_ints(builder, zeros, (size_t)axis);
    parts[part_count++] = size_emit_local(sharder->sizes, outer);
    parts[part_count++] = size_emit_local(sharder->sizes, row_count);
    if (axis + 2 < rank) parts[part_count++] = builder_emit_ints(builder, zeros, (size_t)(rank - axis - 2));
    return BUILD(builder, OP_Reshape, nullptr, tensor,
                 builder_emit_node(builder, OP_Concat, builder_add_int_attr(builder, nullptr, "axis", 0),
                                   parts, part_count));
}

// Gives the outer factor of `spec` its own axis, so that interleaved shards are contiguous on the next axis.
static Value *split_outer_factor(Sharder *sharder, Value *tensor, int rank, ShardingSpec spec,
                                 SizeExpr *row_count) {
    return reshape_axis_pair(sharder,
                             builder_emit_axis_view(sharder->builder, OP_Unsqueeze, tensor, spec.axis),
                             rank + 1, spec.axis, size_from_expr(sharder->sizes, spec.outer), row_count);
}

static Value *merge_outer_factor(Sharder *sharder, Value *tensor, int rank, ShardingSpec spec,
                                 SizeExpr *row_count) {
    SizeExpr *size =
        size_apply_operator(sharder->sizes, OP_Mul, row_count, size_from_expr(sharder->sizes, spec.outer));
    Value *merged =
        reshape_axis_pair(sharder, tensor, rank + 1, spec.axis, size_make_constant(sharder->sizes, 1), size);
    return builder_emit_axis_view(sharder->builder, OP_Squeeze, merged, spec.axis);
}

static Value *gather_shards(Sharder *sharder, Value *tensor, const TensorSharding *sharding) {
    const ShardRanges *ranges = size_get_shard_ranges(sharder->sizes, sharding->spec);
    int rank = abstract_value_get(tensor)->rank;
    bool is_interleaved = !sym_equals_constant(sharding->spec.outer, 1);
    Value *shard = is_interleaved ? split_outer_factor(sharder, sharding->value, rank, sharding->spec,
                                                       ranges->stored_rows)
                                  : sharding->value;
    Value *operands[] = {shard, size_emit_table(sharder->sizes, ranges->bounds)};
    Value *replicated = sharder_emit_collective(
        sharder, PB_AllGather,
        builder_add_int_attr(sharder->builder, nullptr, "axis", sharding->spec.axis + is_interleaved),
        (Values){operands, 2},
        abstract_value_estimate_bytes(abstract_value_get(tensor)) * (double)(sharder->device_count - 1));
    return is_interleaved ? merge_outer_factor(sharder, replicated, rank, sharding->spec, ranges->total)
                          : replicated;
}

Value *sharder_get_replicated(Sharder *sharder, Value *tensor) {
    TensorSharding *sharding = sharder_get_sharding(sharder, tensor);
    if (sharding->kind == SHARDING_REPLICATED) return sharding->value;
    if (sharding->replicated) return sharding->replicated;
    sharding->replicated = sharding->kind == SHARDING_TILED ? gather_shards(sharder, tensor, sharding)
                                                            : sharder_reduce_partial(sharder, tensor);
    value_set_info(sharding->replicated, sharding->declared);
    return sharding->replicated;
}

Value *sharder_slice_local_rows(Sharder *sharder, Value *tensor, int rank, int axis, SizeExpr *starts,
                                SizeExpr *stops) {
    NodeBuilder *builder = sharder->builder;
    Value *start = size_emit_local(sharder->sizes, starts);
    Value *rows = builder_emit_slice(builder, tensor, axis, start, size_emit_local(sharder->sizes, stops));
    SizeExpr *row_count = size_apply_operator(sharder->sizes, OP_Sub, stops, starts);
    const Attrs *split_axis_attrs = builder_add_int_attr(builder, nullptr, ATTR_SPLIT_AXIS, axis);
    if (!rows->info.attrs) value_set_info(rows, (ValueInfo){.attrs = split_axis_attrs});
    if (!size_is_uniform(row_count) || row_count->estimates[0] < 1) return rows;
    // Shape inference cannot prove that all slices have the same length, and memory planning needs a static
    // size.
    int64_t shape[MAX_RANK + 1] = {};
    shape[axis] = row_count->estimates[0];
    rows = BUILD(builder, OP_Reshape, nullptr, rows, builder_emit_ints(builder, shape, (size_t)rank));
    if (!rows->info.attrs) value_set_info(rows, (ValueInfo){.attrs = split_axis_attrs});
    return rows;
}

// Returns the total number of rows that devices need but do not own, at the estimated sizes.
static int64_t estimate_remote_rows(const Sharder *sharder, const ShardRanges *ranges, SizeExpr *starts,
                                    SizeExpr *stops, int64_t shift) {
    int64_t row_count = 0;
    for (size_t device = 0; device < (size_t)sharder->device_count; device++) {
        int64_t start = MAX(size_get_estimate(starts, device) - shift, 0);
        int64_t stop = MIN(size_get_estimate(stops, device) - shift, ranges->total->estimates[0]);
        int64_t owned_count = MIN(stop, size_get_estimate(ranges->bounds, device + 1)) -
                              MAX(start, size_get_estimate(ranges->bounds, device));
        row_count += MAX(stop - start, 0) - MAX(owned_count, 0);
    }
    return row_count;
}

static const Attrs *make_pads_attrs(const Sharder *sharder, int rank, int axis, const int64_t *zero_padding) {
    if (!zero_padding || (!zero_padding[0] && !zero_padding[1])) return nullptr;
    int64_t pads[2 * MAX_RANK] = {};
    pads[axis] = zero_padding[0];
    pads[rank + axis] = zero_padding[1];
    Arena *arena = sharder->graph->arena;
    return attrs_set(arena, nullptr, attr_from_ints(arena, "pads", pads, 2 * (size_t)rank));
}

Value *sharder_fetch_rows(Sharder *sharder, Value *tensor, int axis, SizeExpr *starts, SizeExpr *stops,
                          const int64_t *zero_padding) {
    const TensorSharding *sharding = sharder_get_sharding(sharder, tensor);
    const AbstractValue *abstract_value = abstract_value_get(tensor);
    const Attrs *pads = make_pads_attrs(sharder, abstract_value->rank, axis, zero_padding);
    SizeBuilder *sizes = sharder->sizes;
    if (sharding->kind != SHARDING_TILED || sharding->spec.axis != axis ||
        !sym_equals_constant(sharding->spec.outer, 1)) {
        Value *padded = builder_emit_zero_padding(sharder->builder, sharder_get_replicated(sharder, tensor),
                                                  attrs_find(pads, "pads"));
        return sharder_slice_local_rows(sharder, padded, abstract_value->rank, axis, starts, stops);
    }
    const ShardRanges *ranges = size_get_shard_ranges(sizes, sharding->spec);
    if (!pads && starts == ranges->starts && stops == ranges->stops) return sharding->value;
    int64_t remote_row_count =
        estimate_remote_rows(sharder, ranges, starts, stops, pads ? zero_padding[0] : 0);
    if (!pads && !remote_row_count && size_is_static(starts) && size_is_static(stops) &&
        size_is_static(ranges->bounds))
        return sharder_slice_local_rows(sharder, sharding->value, abstract_value->rank, axis,
                                        size_apply_operator(sizes, OP_Sub, starts, ranges->starts),
                                        size_apply_operator(sizes, OP_Sub, stops, ranges->starts));
    Value *operands[4] = {sharding->value, size_emit_table(sizes, ranges->bounds)};
    operands[2] = size_emit_table(sizes, starts);
    operands[3] = size_emit_table(sizes, stops);
    double bytes = abstract_value_estimate_bytes(abstract_value) * (double)remote_row_count /
                   (double)MAX(ranges->total->estimates[0], 1);
    Value *rows = sharder_emit_collective(sharder, PB_HaloExchange,
                                          builder_add_int_attr(sharder->builder, pads, "axis", axis),
                                          (Values){operands, 4}, bytes);
    value_set_info(
        rows, (ValueInfo){.attrs = builder_add_int_attr(sharder->builder, nullptr, ATTR_SPLIT_AXIS, axis)});
    return rows;
}

Value *sharder_get_shard(Sharder *sharder, Value *tensor, ShardingSpec spec) {
    const TensorSharding *sharding = sharder_get_sharding(sharder, tensor);
    if (sharding->kind == SHARDING_TILED && sharding_spec_equal(sharding->spec, spec)) return sharding->value;
    const ShardRanges *ranges = size_get_shard_ranges(sharder->sizes, spec);
    if (sym_equals_constant(spec.outer, 1))
        return sharder_fetch_rows(sharder, tensor, spec.axis, ranges->starts, ranges->stops, nullptr);
    int rank = abstract_value_get(tensor)->rank;
    Value *replicated = sharder_get_replicated(sharder, tensor),
          *expanded = split_outer_factor(sharder, replicated, rank, spec, ranges->total);
    Value *shard =
        sharder_slice_local_rows(sharder, expanded, rank + 1, spec.axis + 1, ranges->starts, ranges->stops);
    return merge_outer_factor(sharder, shard, rank, spec, ranges->stored_rows);
}
