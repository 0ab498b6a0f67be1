#include "transforms/decompose/emitter.h"

#include "ir/schema/schema.h"

#include <math.h>
#include <stdarg.h>
#include <stdckdint.h>
#include <stdio.h>

// Longer index vectors are computed by a Range instead of being stored.
static constexpr int64_t MAX_STORED_INDICES = 1 << 20;

Value *emitter_fail(Emitter *emitter, const char *format, ...) {
    if (emitter->emission->failure_reason) return nullptr;
    char message[300];
    va_list arguments;
    va_start(arguments);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    emitter->emission->failure_reason = arena_strdup(emitter->arena, message);
    return nullptr;
}

Value *emitter_get_operand(const Emitter *emitter, size_t index) {
    return node_get_operand(emitter->node, index);
}

bool emitter_is_output_used(const Emitter *emitter, size_t index) {
    // The users of a nested node are emitted after it.
    return index < emitter->node->output_count && (emitter->parent || emitter->node->outputs[index].uses);
}

int64_t emitter_get_static_size(const Value *value, int axis) {
    const Expr *size = abstract_value_get_dim(abstract_value_get(value), axis);
    return sym_is_constant(size) ? size->constant : -1;
}

bool emitter_read_scalar(Emitter *emitter, const Value *value, double *number) {
    return abstract_value_get_scalar(emitter->context.analysis, abstract_value_get(value), number);
}

int64_t emitter_get_opset(const Emitter *emitter, OpCode code) {
    return MAX(scope_get_opset(emitter->node->scope, ""), schema_get_first_opset(code));
}

static Graph *get_graph(const Emitter *emitter) {
    return emitter->emission->rewriter->graph;
}

const Attrs *emitter_set_int(Emitter *emitter, const Attrs *attrs, const char *name, int64_t value) {
    Arena *arena = get_graph(emitter)->arena;
    return attrs_set(arena, attrs, attr_from_int(arena, name, value));
}

const Attrs *emitter_set_float(Emitter *emitter, const Attrs *attrs, const char *name, double value) {
    Arena *arena = get_graph(emitter)->arena;
    return attrs_set(arena, attrs, attr_from_float(arena, name, value));
}

static const Attrs *set_ints(Emitter *emitter, const Attrs *attrs, const char *name, const int64_t *values,
                             size_t count) {
    Arena *arena = get_graph(emitter)->arena;
    return attrs_set(arena, attrs, attr_from_ints(arena, name, values, count));
}

static bool has_attribute(const Emitter *emitter, OpCode code, const char *name) {
    return schema_find_attr(schema_find(code, emitter_get_opset(emitter, code)), name);
}

Value *emitter_add_node(Emitter *emitter, OpCode code, const Attrs *attrs, Value *const *operands,
                        size_t count) {
    Value **outputs = emitter_add_outputs(emitter, code, attrs, operands, count, 1);
    return outputs ? outputs[0] : nullptr;
}

Value *emitter_add_literal(Emitter *emitter, const Literal *literal) {
    Emission *emission = emitter->emission;
    if (emission->failure_reason) return nullptr;
    Value *value = rewriter_emit_literal(emission->rewriter, emitter->node, literal);
    PUSH(emitter->arena, emission->nodes, value->node);
    return value;
}

Value *emitter_add_splat(Emitter *emitter, DType dtype, int rank, const int64_t *sizes, double number) {
    REQUIRE(emitter, dtype_is_numeric(dtype), "the dtype of an operand is unknown or not numeric");
    REQUIRE(emitter, dtype_is_float(dtype) || (number == trunc(number) && fabs(number) < 0x1p63),
            "it needs the constant %g, which %s lacks", number, dtype_get_name(dtype));
    int64_t count = literal_count_elements(rank, sizes);
    REQUIRE(emitter, count >= 0 && count <= MAX_STORED_INDICES, "it would need too large a constant");
    void *data = arena_alloc(emitter->arena, (size_t)count + 1, sizeof(int64_t));
    for (int64_t i = 0; i < count; i++) {
        if (dtype_is_float(dtype))
            element_set_double(dtype, data, i, number);
        else
            element_set_integer(dtype, data, i, (int64_t)number);
    }
    return emitter_add_literal(emitter, literal_new(&get_graph(emitter)->weights, dtype, rank, sizes, data));
}

Value *emitter_add_scalar(Emitter *emitter, const Value *like, double number) {
    return emitter_add_splat(emitter, abstract_value_get(like)->dtype, 0, &(int64_t){}, number);
}

Value *emitter_add_ints(Emitter *emitter, const int64_t *values, size_t count) {
    return emitter_add_literal(
        emitter, literal_new(&get_graph(emitter)->weights, DT_INT64, 1, &(int64_t){(int64_t)count}, values));
}

Value *emitter_apply_scalar(Emitter *emitter, OpCode code, Value *value, double number) {
    if (((code == OP_Mul || code == OP_Div) && number == 1) || (code == OP_Add && number == 0)) return value;
    Value *scalar = emitter_add_scalar(emitter, value, number);
    return emitter_add_node(emitter, code, nullptr, VALUES(value, scalar));
}

Value *emitter_apply_optional(Emitter *emitter, OpCode code, Value *value, Value *operand) {
    return operand ? emitter_add_node(emitter, code, nullptr, VALUES(value, operand)) : value;
}

Value *emitter_cast(Emitter *emitter, Value *value, DType dtype) {
    REQUIRE(emitter, dtype, "a dtype is unknown");
    if (!value || abstract_value_get(value)->dtype == dtype) return value;
    return emitter_add_node(emitter, OP_Cast, emitter_set_int(emitter, nullptr, "to", dtype), &value, 1);
}

Value *emitter_widen(Emitter *emitter, Value *value) {
    DType dtype = abstract_value_get(value)->dtype;
    REQUIRE(emitter, !value || dtype, "the dtype of an operand is unknown");
    return dtype == DT_FLOAT16 || dtype == DT_BFLOAT16 ? emitter_cast(emitter, value, DT_FLOAT32) : value;
}

Value *emitter_cast_to_result(Emitter *emitter, Value *value) {
    return emitter_cast(emitter, value, abstract_value_get_result(emitter->node)->dtype);
}

Value *emitter_reshape(Emitter *emitter, Value *value, const int64_t *sizes, size_t count) {
    return EMIT(emitter, Reshape, value, emitter_add_ints(emitter, sizes, count));
}

Value *emitter_transpose(Emitter *emitter, Value *value, const int64_t *perm, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (perm[i] != (int64_t)i)
            return emitter_add_node(emitter, OP_Transpose, set_ints(emitter, nullptr, "perm", perm, count),
                                    &value, 1);
    return value;
}

// Opsets before 11 have no negative axes. `added_rank` is the number of axes that the operator inserts.
static int64_t normalize_axis(Emitter *emitter, const Value *value, int64_t axis, size_t added_rank) {
    int rank = abstract_value_get(value)->rank;
    if (axis >= 0) return axis;
    if (rank >= 0) return axis + rank + (int64_t)added_rank;
    int64_t target_opset = emitter->emission->request->target_opset;
    if ((target_opset ? target_opset : scope_get_opset(emitter->node->scope, "")) < 11)
        emitter_fail(emitter, "the rank of an operand is unknown");
    return axis;
}

static Value *emit_with_axes(Emitter *emitter, OpCode code, const Attrs *attrs, Value *value,
                             const int64_t *axes, size_t count) {
    int64_t *normalized = NEW_ARRAY(emitter->arena, int64_t, count);
    for (size_t i = 0; i < count; i++)
        normalized[i] = normalize_axis(emitter, value, axes[i], code == OP_Unsqueeze ? count : 0);
    if (has_attribute(emitter, code, "axes"))
        return emitter_add_node(emitter, code, set_ints(emitter, attrs, "axes", normalized, count), &value,
                                1);
    return emitter_add_node(emitter, code, attrs,
                            VALUES(value, emitter_add_ints(emitter, normalized, count)));
}

Value *emitter_unsqueeze(Emitter *emitter, Value *value, const int64_t *axes, size_t count) {
    return count ? emit_with_axes(emitter, OP_Unsqueeze, nullptr, value, axes, count) : value;
}

Value *emitter_squeeze(Emitter *emitter, Value *value, const int64_t *axes, size_t count) {
    return count ? emit_with_axes(emitter, OP_Squeeze, nullptr, value, axes, count) : value;
}

Value *emitter_reduce(Emitter *emitter, OpCode code, Value *value, bool keeps_dims, const int64_t *axes,
                      size_t count) {
    const Attrs *attrs = keeps_dims ? nullptr : emitter_set_int(emitter, nullptr, "keepdims", 0);
    return count ? emit_with_axes(emitter, code, attrs, value, axes, count) : value;
}

Value *emitter_concat(Emitter *emitter, int axis, Value *const *operands, size_t count) {
    if (count == 1) return operands[0];
    int64_t normalized = normalize_axis(emitter, operands[0], axis, 0);
    return emitter_add_node(emitter, OP_Concat, emitter_set_int(emitter, nullptr, "axis", normalized),
                            operands, count);
}

Value *emitter_gather(Emitter *emitter, Value *value, int axis, Value *indices) {
    int64_t normalized = normalize_axis(emitter, value, axis, 0);
    return emitter_add_node(emitter, OP_Gather, emitter_set_int(emitter, nullptr, "axis", normalized),
                            VALUES(value, indices));
}

Value *emitter_slice(Emitter *emitter, Value *value, int axis, int64_t start, int64_t end) {
    int64_t size = emitter_get_static_size(value, axis), normalized = normalize_axis(emitter, value, axis, 0);
    if (size >= 0) end = MIN(end, size);
    if (start == 0 && (end == INT64_MAX || (size >= 0 && end == size))) return value;
    if (!has_attribute(emitter, OP_Slice, "starts"))
        return EMIT(emitter, Slice, value, emitter_add_ints(emitter, &start, 1),
                    emitter_add_ints(emitter, &end, 1), emitter_add_ints(emitter, &normalized, 1));
    const Attrs *attrs = set_ints(emitter, nullptr, "starts", &start, 1);
    attrs = set_ints(emitter, set_ints(emitter, attrs, "ends", &end, 1), "axes", &normalized, 1);
    return emitter_add_node(emitter, OP_Slice, attrs, &value, 1);
}

Value *emitter_slice_dynamic(Emitter *emitter, Value *value, int axis, Value *start, Value *end) {
    double first, last;
    if (emitter_read_scalar(emitter, start, &first) && emitter_read_scalar(emitter, end, &last) &&
        fabs(first) <= INT32_MAX && fabs(last) <= INT32_MAX)
        return emitter_slice(emitter, value, axis, (int64_t)first, (int64_t)last);
    int64_t target_opset = emitter->emission->request->target_opset;
    REQUIRE(emitter, !has_attribute(emitter, OP_Slice, "starts") && (!target_opset || target_opset >= 10),
            "a Slice with computed bounds needs opset 10");
    int64_t normalized = normalize_axis(emitter, value, axis, 0);
    return EMIT(emitter, Slice, value, start, end, emitter_add_ints(emitter, &normalized, 1));
}

Value *emitter_clip(Emitter *emitter, Value *value, double min, double max) {
    if (has_attribute(emitter, OP_Clip, "min")) {
        const Attrs *attrs = emitter_set_float(emitter, nullptr, "min", min);
        return emitter_add_node(emitter, OP_Clip, emitter_set_float(emitter, attrs, "max", max), &value, 1);
    }
    // An omitted bound is the largest finite number, which would clip an infinity.
    REQUIRE(emitter, dtype_is_float(abstract_value_get(value)->dtype), "its operand is not floating-point");
    return EMIT(emitter, Clip, value, emitter_add_scalar(emitter, value, min),
                emitter_add_scalar(emitter, value, max));
}

Value *emitter_reshape_like(Emitter *emitter, Value *value, Value *like) {
    return EMIT(emitter, Reshape, value, EMIT(emitter, Shape, like));
}

Value *emitter_add_size(Emitter *emitter, Value *value, int axis) {
    int64_t size = emitter_get_static_size(value, axis);
    if (size >= 0) return emitter_add_ints(emitter, &size, 1);
    return emitter_slice(emitter, EMIT(emitter, Shape, value), 0, axis, axis == -1 ? INT64_MAX : axis + 1);
}

Value *emitter_add_indices(Emitter *emitter, Value *value, int axis) {
    int64_t size = emitter_get_static_size(value, axis);
    if (size >= 0 && size <= MAX_STORED_INDICES) {
        int64_t *indices = NEW_ARRAY(emitter->arena, int64_t, size + 1);
        for (int64_t i = 0; i < size; i++) indices[i] = i;
        return emitter_add_ints(emitter, indices, (size_t)size);
    }
    Value *limit = emitter_squeeze(emitter, emitter_add_size(emitter, value, axis), INTS(0));
    return EMIT(emitter, Range, emitter_add_scalar(emitter, limit, 0), limit,
                emitter_add_scalar(emitter, limit, 1));
}

Value *emitter_split_heads(Emitter *emitter, Value *value, int64_t head_count) {
    int64_t hidden_size = emitter_get_static_size(value, 2);
    REQUIRE(emitter, head_count > 0 && (hidden_size < 0 || hidden_size % head_count == 0),
            "the number of heads is unknown or does not divide the hidden size");
    Value *heads = emitter_reshape(emitter, value,
                                   INTS(0, 0, head_count, hidden_size > 0 ? hidden_size / head_count : -1));
    return emitter_transpose(emitter, heads, INTS(0, 2, 1, 3));
}

Value *emitter_merge_heads(Emitter *emitter, Value *value) {
    int64_t head_count = emitter_get_static_size(value, 1), size = emitter_get_static_size(value, 3),
            hidden_size;
    if (head_count <= 0 || size <= 0 || ckd_mul(&hidden_size, head_count, size)) hidden_size = -1;
    return emitter_reshape(emitter, emitter_transpose(emitter, value, INTS(0, 2, 1, 3)),
                           INTS(0, 0, hidden_size));
}
