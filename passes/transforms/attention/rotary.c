// The rules that create RotaryEmbedding. A tensor is a rotation of x if, for each pair (a, b) of lanes of x,
// it holds a·cos - b·sin and b·cos + a·sin. The pairs are adjacent, or half the rotated width apart.
#include "transforms/attention/lanes.h"
#include "transforms/attention/rules.h"

// The sum of two products. The sign of each product is that of its first factor.
typedef struct {
    Lane factors[2][2];
} LaneSum;

// Lanes of one tensor at a constant distance.
typedef struct {
    Lane first;
    int64_t step;
} LaneSequence;

typedef struct {
    Value *result;
    int64_t width, rotated_width; // of the last axis of `result`
    Lane input;                   // the first lane of x
    bool is_interleaved;
    LaneSequence cos, sin;   // one lane per pair
    bool has_unequal_tables; // only the equality of the factors of a pair is not proved
} Rotation;

static Lane trace_last_axis(Rewriter *rewriter, Value *value, int64_t index) {
    return lane_trace_source(
        rewriter, (Lane){.value = value, .outer_rank = attention_get_rank(value) - 1, .index = index});
}

static bool is_lane_at(Lane lane, Lane first, int64_t offset) {
    return lane.value == first.value && lane.outer_rank == first.outer_rank &&
           lane.index == first.index + offset;
}

static bool trace_operand(Rewriter *rewriter, Lane lane, size_t index, Lane *operand) {
    MATCH(lane_get_operand(lane, index, operand));
    *operand = lane_trace_source(rewriter, *operand);
    return true;
}

static bool match_lane_sum(Rewriter *rewriter, Value *value, int64_t index, LaneSum *sum) {
    Lane lane = trace_last_axis(rewriter, value, index), product;
    bool is_difference = rewriter_match_producer(rewriter, lane.value, OP_Sub);
    MATCH(is_difference || rewriter_match_producer(rewriter, lane.value, OP_Add));
    for (size_t i = 0; i < 2; i++) {
        Lane *factors = sum->factors[i];
        MATCH(trace_operand(rewriter, lane, i, &product) &&
              rewriter_match_producer(rewriter, product.value, OP_Mul));
        MATCH(trace_operand(rewriter, product, 0, &factors[0]) &&
              trace_operand(rewriter, product, 1, &factors[1]));
        factors[0].is_negated ^=
            factors[1].is_negated ^ product.is_negated ^ lane.is_negated ^ (is_difference && i);
    }
    return true;
}

// Finds the signed factor by which the product `product_index` of `sum` multiplies the lane `offset` of x.
static bool find_coefficient(const LaneSum *sum, Lane input, int64_t offset, int product_index,
                             Lane *coefficient) {
    const Lane *factors = sum->factors[product_index];
    int side = is_lane_at(factors[1], input, offset);
    *coefficient = factors[!side];
    coefficient->is_negated = factors[0].is_negated;
    return is_lane_at(factors[side], input, offset);
}

// Reads `sum` as x[own] · cos + x[partner] · sin.
static bool read_coefficients(const LaneSum *sum, Lane input, int64_t own, int64_t partner, Lane *cos,
                              Lane *sin) {
    for (int i = 0; i < 2; i++)
        if (find_coefficient(sum, input, own, i, cos) && find_coefficient(sum, input, partner, !i, sin))
            return true;
    return false;
}

static bool extend_sequence(LaneSequence *sequence, int64_t position, Lane lane) {
    if (position == 0) sequence->first = lane;
    if (position == 1) sequence->step = lane.index - sequence->first.index;
    return (position == 0 || sequence->step > 0) && lane.is_negated == sequence->first.is_negated &&
           is_lane_at(lane, sequence->first, position * sequence->step);
}

// Checks all pairs for the `input` and the `is_interleaved` of `rotation`, and finds its tables.
static bool match_pairs(Rewriter *rewriter, const LaneSum *sums, Rotation *rotation) {
    int64_t pair_count = rotation->rotated_width / 2;
    bool has_equal_tables = true;
    for (int64_t i = 0; i < pair_count; i++) {
        int64_t a = rotation->is_interleaved ? 2 * i : i, b = a + (rotation->is_interleaved ? 1 : pair_count);
        Lane cos_a, sin_a, cos_b, sin_b;
        MATCH(read_coefficients(&sums[a], rotation->input, a, b, &cos_a, &sin_a) &&
              read_coefficients(&sums[b], rotation->input, b, a, &cos_b, &sin_b));
        sin_a.is_negated ^= true;
        MATCH(extend_sequence(&rotation->cos, i, cos_a) && extend_sequence(&rotation->sin, i, sin_a));
        has_equal_tables = has_equal_tables && cos_a.is_negated == cos_b.is_negated &&
                           sin_a.is_negated == sin_b.is_negated &&
                           lane_has_same_values(rewriter, cos_a, cos_b) &&
                           lane_has_same_values(rewriter, sin_a, sin_b);
    }
    rotation->has_unequal_tables |= !has_equal_tables;
    return has_equal_tables;
}

// Returns whether the lanes of `value` from `start` to `end` are those of x, which begins at `input`.
static bool copies_lanes(Rewriter *rewriter, Value *value, int64_t start, int64_t end, Lane input) {
    for (int64_t i = start; i < end; i++) {
        Lane lane = trace_last_axis(rewriter, value, i);
        MATCH(is_lane_at(lane, input, i) && !lane.is_negated);
    }
    return true;
}

static bool match_rotation(Rewriter *rewriter, Rotation *rotation) {
    int outer_rank = attention_get_rank(rotation->result) - 1;
    rotation->width = lane_count_all(rotation->result, outer_rank);
    VEC(LaneSum) sums = {};
    for (LaneSum sum; (int64_t)sums.count < rotation->width &&
                      match_lane_sum(rewriter, rotation->result, (int64_t)sums.count, &sum);)
        PUSH(rewriter->scratch, sums, sum);
    rotation->rotated_width = (int64_t)sums.count;
    MATCH(sums.count >= 4 && sums.count % 2 == 0 && rotation->width % 2 == 0);
    // Any of the four factors of the first lane may be the first lane of x.
    for (int choice = 0; choice < 8; choice++) {
        rotation->input = sums.items[0].factors[choice & 1][choice >> 1 & 1];
        rotation->is_interleaved = choice >> 2;
        if (rotation->input.outer_rank == outer_rank &&
            copies_lanes(rewriter, rotation->result, rotation->rotated_width, rotation->width,
                         rotation->input) &&
            match_pairs(rewriter, sums.items, rotation))
            return true;
    }
    return false;
}

// Returns whether `table` is the same for all positions on `axis` of a result of rank 4.
static bool is_constant_along(const LaneSequence *table, int axis) {
    int table_axis = axis - (3 - table->first.outer_rank);
    return table_axis < 0 || sym_equals_constant(abstract_value_get(table->first.value)->dims[table_axis], 1);
}

// Returns the axis of a result of rank 4 that can serve as the head axis, or -1.
static int find_head_axis(const Rotation *rotation) {
    for (int i = 1; i <= 3; i++)
        if (is_constant_along(&rotation->cos, i % 3) && is_constant_along(&rotation->sin, i % 3))
            return i % 3;
    return -1;
}

// Returns `table` with the rank of the result.
static Value *emit_table(const Emitter *emitter, const Rotation *rotation, const LaneSequence *table) {
    Value *value = lane_emit_slice(emitter, table->first, table->step, rotation->rotated_width / 2);
    if (table->first.is_negated) value = EMIT(emitter, OP_Neg, value);
    return attention_emit_leading_axes(emitter, value, attention_get_rank(rotation->result));
}

// Emits the RotaryEmbedding. `head_axis` is -1 for a result of rank 3, which has one head.
static Value *emit_rotation(const Emitter *emitter, const Rotation *rotation, int head_axis) {
    int rank = attention_get_rank(rotation->result);
    Expansion input = {.value = lane_emit_slice(emitter, rotation->input, 1, rotation->width)};
    Value *operands[3] = {nullptr, emit_table(emitter, rotation, &rotation->cos)};
    operands[2] = emit_table(emitter, rotation, &rotation->sin);
    for (int axis = -rank; axis < -1; axis++)
        for (int i = 1; i < 3; i++) attention_require_size(emitter, &input, operands[i], axis);
    attention_emit_expansion(emitter, &input);
    for (int i = 1; i < 3; i++) {
        Expansion table = {.value = operands[i]};
        for (int axis = -rank; axis < -1; axis++)
            if (rank + axis != head_axis) attention_require_size(emitter, &table, input.value, axis);
        operands[i] = attention_emit_expansion(emitter, &table);
        if (head_axis >= 0) operands[i] = attention_emit_squeeze(emitter, operands[i], head_axis);
    }
    // Each permutation moves the head axis to index 1, and is its own inverse.
    static constexpr int PERMS[3][4] = {{1, 0, 2, 3}, {0, 1, 2, 3}, {0, 2, 1, 3}};
    const int *perm = PERMS[head_axis < 0 ? 1 : head_axis];
    operands[0] = attention_emit_transpose(emitter, input.value, perm);
    Arena *arena = emitter->rewriter->graph->arena;
    const Attrs *attrs = rewriter_make_int_attrs(emitter->rewriter, "interleaved", rotation->is_interleaved);
    if (head_axis < 0) attrs = attrs_set(arena, attrs, attr_from_int(arena, "num_heads", 1));
    if (rotation->rotated_width < rotation->width)
        attrs =
            attrs_set(arena, attrs, attr_from_int(arena, "rotary_embedding_dim", rotation->rotated_width));
    Value *rotated =
        rewriter_emit_node(emitter->rewriter, emitter->anchor, OP_RotaryEmbedding, attrs, operands, 3);
    return attention_emit_transpose(emitter, rotated, perm);
}

// Emits a remark in the first iteration. Returns false.
static bool reject_rotation(Rewriter *rewriter, const Node *node, const char *reason) {
    if (!rewriter->iteration_count)
        pass_emit_remark(rewriter->run, node, "the rotation is not fused: %s", reason);
    return false;
}

static bool fuse_rotation(Rewriter *rewriter, Node *node) {
    Rotation rotation = {.result = node->outputs};
    int rank = attention_get_rank(node->outputs);
    MATCH(scope_get_opset(node->scope, "") >= ATTENTION_OPSET);
    if (!match_rotation(rewriter, &rotation))
        return rotation.has_unequal_tables &&
               reject_rotation(rewriter, node,
                               "the two elements of a pair do not provably have the same cosine and sine");
    DType dtype = attention_get_dtype(node->outputs);
    if (dtype != DT_FLOAT32 && dtype != DT_FLOAT16)
        return reject_rotation(rewriter, node, "the dtype is neither float32 nor float16");
    if (rank != 3 && rank != 4) return reject_rotation(rewriter, node, "the rank is neither 3 nor 4");
    int head_axis = rank == 4 ? find_head_axis(&rotation) : -1;
    if (rank == 4 && head_axis < 0)
        return reject_rotation(rewriter, node, "the cosine or the sine may differ between heads");
    return rewriter_replace_node_keeping_name(
        rewriter, node, emit_rotation(&(Emitter){rewriter, node}, &rotation, head_axis));
}

// Concat(RotaryEmbedding(x[..., :n]), x[..., n:]) becomes one RotaryEmbedding of x.
static bool absorb_unrotated_lanes(Rewriter *rewriter, Node *node) {
    const Node *rotary =
        rewriter_match_single_use_producer(rewriter, node_get_operand(node, 0), OP_RotaryEmbedding);
    MATCH(rotary && attention_get_rank(node->outputs) == 4 &&
          attention_get_rank(node_get_operand(rotary, 0)) == 4);
    MATCH(!rewriter_get_int_attr(rotary, "rotary_embedding_dim"));
    int64_t axis = rewriter_get_int_attr(node, "axis"), width = lane_count_all(node->outputs, 3),
            rotated_width = lane_count_all(node_get_operand(rotary, 0), 3);
    MATCH((axis == 3 || axis == -1) && rotated_width && width > rotated_width && width % 2 == 0);
    Lane input = trace_last_axis(rewriter, node_get_operand(rotary, 0), 0);
    MATCH(copies_lanes(rewriter, node_get_operand(rotary, 0), 0, rotated_width, input) &&
          copies_lanes(rewriter, node->outputs, rotated_width, width, input));
    Value *operands[] = {lane_emit_slice(&(Emitter){rewriter, node}, input, 1, width),
                         node_get_operand(rotary, 1), node_get_operand(rotary, 2),
                         node_get_operand(rotary, 3)};
    Arena *arena = rewriter->graph->arena;
    const Attrs *attrs =
        attrs_set(arena, rotary->attrs, attr_from_int(arena, "rotary_embedding_dim", rotated_width));
    return rewriter_replace_op_in_place(rewriter, node, OP_RotaryEmbedding, attrs, operands,
                                        operands[3] ? 4 : 3);
}

const Rule rotary_embedding_rule = {.name = "rotary-embedding",
                                    .created_ops =
                                        OPS(OP_RotaryEmbedding, ATTENTION_SHAPE_OPS, OP_Slice, OP_Neg),
                                    .ops = OPS(OP_Add, OP_Sub, OP_Concat, OP_Reshape),
                                    .apply = fuse_rotation};
const Rule partial_rotation_rule = {.name = "partial-rotation",
                                    .created_ops = OPS(OP_RotaryEmbedding, OP_Reshape, OP_Slice),
                                    .ops = OPS(OP_Concat),
                                    .apply = absorb_unrotated_lanes};
