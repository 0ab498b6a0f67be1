#include "transforms/attention/lanes.h"

static constexpr int MAX_TRACE_DEPTH = 24;

int64_t lane_count_all(const Value *value, int outer_rank) {
    const AbstractValue *tensor = abstract_value_get(value);
    if (outer_rank < 0 || tensor->rank < outer_rank || tensor->rank >= MAX_ATTENTION_RANK) return 0;
    int64_t count = 1;
    for (int i = outer_rank; i < tensor->rank; i++) {
        if (!sym_is_constant(tensor->dims[i]) || tensor->dims[i]->constant < 1 ||
            tensor->dims[i]->constant > MAX_LANES / count)
            return 0;
        count *= tensor->dims[i]->constant;
    }
    return count;
}

// Converts the index of `lane` to a coordinate for each inner axis.
static void compute_coordinates(Lane lane, int64_t *coordinates) {
    const AbstractValue *tensor = abstract_value_get(lane.value);
    for (int i = tensor->rank - 1; i >= lane.outer_rank; i--) {
        coordinates[i] = lane.index % tensor->dims[i]->constant;
        lane.index /= tensor->dims[i]->constant;
    }
}

// Moves `lane` to `source`. The coordinates wrap around, which implements broadcasting and tiling.
static bool move_lane(Lane *lane, Value *source, const int64_t *coordinates) {
    MATCH(source && lane_count_all(source, lane->outer_rank));
    const AbstractValue *tensor = abstract_value_get(source);
    lane->value = source;
    lane->index = 0;
    for (int i = lane->outer_rank; i < tensor->rank; i++)
        lane->index = lane->index * tensor->dims[i]->constant + coordinates[i] % tensor->dims[i]->constant;
    return true;
}

bool lane_get_operand(Lane lane, size_t index, Lane *operand) {
    Value *source = node_get_operand(lane.value->node, index);
    int64_t coordinates[MAX_ATTENTION_RANK] = {};
    compute_coordinates(lane, coordinates);
    int missing_rank = attention_get_rank(lane.value) - attention_get_rank(source);
    MATCH(missing_rank >= 0 && missing_rank <= lane.outer_rank);
    *operand = (Lane){.outer_rank = lane.outer_rank - missing_rank};
    return move_lane(operand, source, coordinates + missing_rank);
}

// Returns the number of outer axes on which `source` is not provably as large as the tensor of `lane`.
static int count_differing_outer_axes(Lane lane, const Value *source) {
    int count = 0;
    for (int i = 0; i < lane.outer_rank; i++)
        count +=
            abstract_value_get_dim(abstract_value_get(source), i) != abstract_value_get(lane.value)->dims[i];
    return count;
}

static bool map_slice(const OpContext *context, Lane lane, int64_t *coordinates) {
    SliceAxis slices[MAX_RANK];
    MATCH(op_read_slice_axes(context, slices));
    for (int i = 0; i < attention_get_rank(lane.value); i++) {
        if (!slices[i].is_sliced) continue;
        MATCH(i >= lane.outer_rank && sym_is_constant(slices[i].start));
        coordinates[i] = slices[i].start->constant + coordinates[i] * slices[i].step;
    }
    return true;
}

static bool map_split(const OpContext *context, Lane lane, int64_t *coordinates) {
    int axis = 0;
    MATCH(lane.value->port < MAX_TRACE_DEPTH &&
          op_read_axis(context, attention_get_rank(lane.value), &axis) && axis >= lane.outer_rank);
    for (int port = 0; port < lane.value->port; port++) {
        const Expr *size = abstract_value_get_dim(abstract_value_get(&context->node->outputs[port]), axis);
        MATCH(sym_is_constant(size));
        coordinates[axis] += size->constant;
    }
    return true;
}

static bool map_concat(const OpContext *context, Lane lane, int64_t *coordinates, Value **source) {
    int axis = 0;
    MATCH(op_read_axis(context, attention_get_rank(lane.value), &axis) && axis >= lane.outer_rank);
    for (size_t i = 0; i < context->node->operand_count && i < MAX_TRACE_DEPTH; i++) {
        const Expr *size = abstract_value_get_dim(op_get_input(context, i), axis);
        MATCH(sym_is_constant(size));
        *source = node_get_operand(context->node, i);
        if (coordinates[axis] < size->constant) return true;
        coordinates[axis] -= size->constant;
    }
    return false;
}

static bool map_gather(Rewriter *rewriter, const OpContext *context, Lane lane, int64_t *coordinates) {
    const AbstractValue *data = op_get_input(context, 0), *indices = op_get_input(context, 1);
    int axis = 0;
    MATCH(lane_count_all(node_get_operand(context->node, 0), lane.outer_rank));
    MATCH(indices->literal && indices->rank <= 1 && op_read_axis(context, data->rank, &axis) &&
          axis >= lane.outer_rank);
    const void *elements = abstract_value_load_data(rewriter->analysis, indices, rewriter->scratch);
    int64_t index = element_get_integer(indices->dtype, elements, indices->rank ? coordinates[axis] : 0),
            size = data->dims[axis]->constant;
    MATCH(index >= -size && index < size);
    for (int i = data->rank - 1; i > axis && !indices->rank; i--) coordinates[i] = coordinates[i - 1];
    coordinates[axis] = index < 0 ? index + size : index;
    return true;
}

static bool map_transpose(const OpContext *context, Lane lane, int64_t *coordinates) {
    int perm[MAX_RANK], rank = attention_get_rank(lane.value);
    int64_t transposed[MAX_ATTENTION_RANK];
    MATCH(op_read_transpose_perm(context, rank, perm));
    memcpy(transposed, coordinates, sizeof transposed);
    for (int i = 0; i < rank; i++) {
        MATCH(i >= lane.outer_rank || perm[i] == i);
        coordinates[perm[i]] = transposed[i];
    }
    return true;
}

// Returns whether a view of `source` with the same number of lanes keeps the outer sizes. It preserves the
// element count, so they are equal if at most one is in doubt, or if none can have grown.
static bool keeps_outer_sizes(const Rewriter *rewriter, Lane lane, const Value *source) {
    if (count_differing_outer_axes(lane, source) <= 1) return true;
    for (int i = 0; i < lane.outer_rank; i++)
        MATCH(attention_size_covers(rewriter, abstract_value_get(source)->dims[i],
                                    abstract_value_get(lane.value)->dims[i]));
    return true;
}

// Moves `lane` to the operand of its producer that it copies. Leaves it unchanged on failure. With
// `ignores_outer_axes`, the operand may have other outer sizes.
static bool step_to_source(Rewriter *rewriter, Lane *lane, bool ignores_outer_axes) {
    Node *node = lane->value->node;
    MATCH(node_get_operand(node, 0) && !lane->value->info.attrs &&
          rewriter_get_producer(rewriter, node->outputs));
    Value *source = node_get_operand(node, 0);
    if (attention_match_view(rewriter, lane->value)) {

        MATCH(lane_count_all(source, lane->outer_rank) == lane_count_all(lane->value, lane->outer_rank) &&
              (ignores_outer_axes || keeps_outer_sizes(rewriter, *lane, source)));
        lane->value = source;
        return true;
    }
    OpContext context = op_make_context(rewriter->analysis, node);
    int64_t coordinates[MAX_ATTENTION_RANK] = {};
    compute_coordinates(*lane, coordinates);
    if (node_get_opcode(node) == OP_Gather)
        return map_gather(rewriter, &context, *lane, coordinates) && move_lane(lane, source, coordinates);
    MATCH(attention_get_rank(source) == attention_get_rank(lane->value));
    switch (node_get_opcode(node)) {
    case OP_Slice: MATCH(map_slice(&context, *lane, coordinates)); break;
    case OP_Split: MATCH(map_split(&context, *lane, coordinates)); break;
    case OP_Concat: MATCH(map_concat(&context, *lane, coordinates, &source)); break;
    case OP_Transpose: MATCH(map_transpose(&context, *lane, coordinates)); break;
    case OP_Expand:
    case OP_Tile: MATCH(ignores_outer_axes || !count_differing_outer_axes(*lane, source)); break;
    case OP_Mul:
        MATCH(abstract_value_count_elements(op_get_input(&context, 1)) == 1 &&
              rewriter_is_splat_constant(rewriter, node_get_operand(node, 1), -1));
        break;
    case OP_Neg: break;
    default: return false;
    }
    MATCH(move_lane(lane, source, coordinates));
    lane->is_negated ^= node_get_opcode(node) == OP_Neg || node_get_opcode(node) == OP_Mul;
    return true;
}

Lane lane_trace_source(Rewriter *rewriter, Lane lane) {
    for (int depth = 0; depth < MAX_TRACE_DEPTH; depth++)
        if (!step_to_source(rewriter, &lane, false)) break;
    return lane;
}

// Returns whether, in each block of 2 * `distance` elements of a constant, the two halves are equal.
static bool has_repeated_blocks(Rewriter *rewriter, const AbstractValue *tensor, int64_t distance) {
    const Literal *literal = tensor->literal;
    HashMapEntry *entry =
        attention_get_cache_entry(rewriter, "blocks", (int64_t[]){(intptr_t)literal, distance}, 2);
    if (!entry->value) {
        const char *data = abstract_value_load_data(rewriter->analysis, tensor, rewriter->scratch);
        int64_t half_size = dtype_count_bytes(literal->dtype, distance),
                size = dtype_count_bytes(literal->dtype, literal->count);
        bool is_repeated = true;
        for (int64_t offset = 0; offset < size && is_repeated; offset += 2 * half_size)
            is_repeated = memcmp(data + offset, data + offset + half_size, (size_t)half_size) == 0;
        entry->value = CLONE(rewriter->arena, &is_repeated, 1);
    }
    return *(const bool *)entry->value;
}

// Returns whether `node` leaves each element of its first operand at its position on the last axis.
static bool preserves_last_axis(Rewriter *rewriter, Node *node) {
    OpContext context = op_make_context(rewriter->analysis, node);
    const AbstractValue *source = op_get_input(&context, 0);
    MATCH(source->rank > 0 &&
          source->dims[source->rank - 1] == abstract_value_get_dim(abstract_value_get_result(node), -1));
    int axis = 0, perm[MAX_RANK];
    SliceAxis slices[MAX_RANK];
    switch (node_get_opcode(node)) {
    case OP_Gather: return op_read_axis(&context, source->rank, &axis) && axis < source->rank - 1;
    case OP_Slice: return op_read_slice_axes(&context, slices) && slices[source->rank - 1].step == 1;
    case OP_Transpose:
        return op_read_transpose_perm(&context, source->rank, perm) &&
               perm[source->rank - 1] == source->rank - 1;
    case OP_Expand:
    case OP_Tile: return true;
    default: return attention_match_view(rewriter, node->outputs);
    }
}

// As lane_has_same_values(). `budget` bounds the number of visited nodes.
static bool compare_lanes(Rewriter *rewriter, Lane a, Lane b, int *budget) {
    a.is_negated = b.is_negated = false;
    // Two lanes of one tensor that take the same path are rearranged alike on the outer axes.
    while (a.value == b.value && a.index != b.index && a.outer_rank == b.outer_rank && --*budget >= 0) {
        Lane next_a = a, next_b = b;
        if (!step_to_source(rewriter, &next_a, true) || !step_to_source(rewriter, &next_b, true)) break;
        a = next_a;
        b = next_b;
    }
    a = lane_trace_source(rewriter, a);
    b = lane_trace_source(rewriter, b);
    MATCH(a.value == b.value && a.outer_rank == b.outer_rank && a.is_negated == b.is_negated &&
          --*budget >= 0);
    if (a.index == b.index) return true;
    const AbstractValue *tensor = abstract_value_get(a.value);
    int64_t distance = b.index - a.index;
    if (tensor->literal)
        return dtype_get_bit_width(tensor->dtype) >= 8 && dtype_is_numeric(tensor->dtype) && distance > 0 &&
               lane_count_all(a.value, a.outer_rank) % (2 * distance) == 0 &&
               a.index % (2 * distance) < distance && has_repeated_blocks(rewriter, tensor, distance);
    Node *node = rewriter_get_producer(rewriter, a.value);
    MATCH(node && a.outer_rank == tensor->rank - 1);
    bool is_elementwise =
        op_get_info(node)->traits & TRAIT_ELEMENTWISE && node_get_opcode(node) != OP_Dropout;
    MATCH(is_elementwise || preserves_last_axis(rewriter, node));
    for (size_t i = 0; i < (is_elementwise ? node->operand_count : 1); i++) {
        a.value = b.value = node_get_operand(node, i);
        a.outer_rank = b.outer_rank = attention_get_rank(a.value) - 1;
        int64_t width = a.outer_rank == -1 ? 1 : lane_count_all(a.value, a.outer_rank);
        MATCH(width == 1 || (width && compare_lanes(rewriter, a, b, budget)));
    }
    return true;
}

bool lane_has_same_values(Rewriter *rewriter, Lane a, Lane b) {
    return compare_lanes(rewriter, a, b, &(int){4 * MAX_TRACE_DEPTH});
}

Value *lane_emit_slice(const Emitter *emitter, Lane first, int64_t step, int64_t count) {
    Value *value = first.value;
    int64_t width = lane_count_all(value, first.outer_rank), shape[MAX_ATTENTION_RANK] = {};
    for (int i = 0; i <= first.outer_rank; i++) shape[i] = i == first.outer_rank ? width : 0;
    if (attention_get_rank(value) != first.outer_rank + 1)
        value = EMIT(emitter, OP_Reshape, value, attention_emit_ints(emitter, shape, first.outer_rank + 1));
    if (count == width) return value;
    int64_t bounds[] = {first.index, first.index + step * (count - 1) + 1, -1, step};
    Value *operands[5] = {value};
    for (size_t i = 0; i < COUNT_OF(bounds); i++)
        operands[i + 1] = attention_emit_ints(emitter, &bounds[i], 1);
    return attention_emit_node(emitter, OP_Slice, nullptr, operands, COUNT_OF(operands));
}
