// Evaluates linear sizes, and emits the nodes that the padding rules share.
#include "transforms/cache/padder.h"

bool padder_is_linear(const Padder *padder, const Expr *size) {
    return sym_is_constant(size) ||
           (size && size->term_count == 1 && size->terms->factors[0] == padder->symbol &&
            !size->terms->factors[1] && llabs(size->terms->coefficient) <= INT32_MAX);
}

static int64_t get_slope(const Expr *size) {
    return size->term_count ? size->terms->coefficient : 0;
}

int64_t padder_get_padded_size(const Padder *padder, const Expr *size) {
    return get_slope(size) * padder->max_position + size->constant;
}

void padder_get_padded_shape(const Padder *padder, const AbstractValue *tensor, int64_t *sizes) {
    for (int axis = 0; axis < tensor->rank; axis++)
        sizes[axis] = padder_get_padded_size(padder, tensor->dims[axis]);
}

Value *padder_emit_node(Padder *padder, OpCode opcode, const Attrs *attrs, Values operands) {
    return node_add(padder->node, opcode, attrs, operands.items, operands.count, 1)->outputs;
}

void padder_replace_node(Padder *padder, OpCode opcode, const Attrs *attrs, Values operands) {
    node_set_op(padder->node, graph_get_known_op(padder->run->graph, opcode));
    node_set_attrs(padder->node, attrs);
    node_set_operands(padder->node, operands.items, operands.count);
}

const Attrs *padder_make_int_attrs(const Padder *padder, const char *name, int64_t value) {
    Arena *arena = padder->run->graph->arena;
    return attrs_set(arena, nullptr, attr_from_int(arena, name, value));
}

static Value *emit_constant(Padder *padder, DType dtype, int rank, const int64_t *shape, const void *data) {
    return constant_add(padder->node, literal_new(&padder->run->graph->weights, dtype, rank, shape, data));
}

Value *padder_emit_ints(Padder *padder, const int64_t *values, int count) {
    return emit_constant(padder, DT_INT64, 1, (int64_t[]){count}, values);
}

Value *padder_emit_scalar(Padder *padder, DType dtype, double number) {
    int64_t element = 0;
    if (dtype_is_float(dtype))
        element_set_double(dtype, &element, 0, number);
    else
        element_set_integer(dtype, &element, 0, (int64_t)number);
    return emit_constant(padder, dtype, 0, nullptr, &element);
}

Value *padder_emit_sizes(Padder *padder, const Expr *const *sizes, int rank, const int64_t *shape) {
    int64_t count = rank ? literal_count_elements(rank, shape) : 1;
    int64_t *slopes = NEW_ARRAY(padder->run->arena, int64_t, 2 * count), *offsets = slopes + count;
    bool is_constant = true;
    for (int64_t i = 0; i < count; i++) {
        slopes[i] = get_slope(sizes[i]);
        offsets[i] = sizes[i]->constant;
        is_constant &= !slopes[i];
    }
    Value *offset = emit_constant(padder, DT_INT64, rank, shape, offsets);
    if (is_constant) return offset;
    Value *term = !rank && *slopes == 1 ? padder->position
                                        : PADDER_EMIT(padder, OP_Mul, padder->position,
                                                      emit_constant(padder, DT_INT64, rank, shape, slopes));
    return !rank && !*offsets ? term : PADDER_EMIT(padder, OP_Add, term, offset);
}

Value *padder_emit_size(Padder *padder, const Expr *size) {
    return padder_emit_sizes(padder, &size, 0, nullptr);
}

Value *padder_emit_iota(Padder *padder, int64_t count, int trailing_rank) {
    Value *start = padder_emit_scalar(padder, DT_INT64, 0),
          *limit = padder_emit_scalar(padder, DT_INT64, (double)count);
    Value *indices = PADDER_EMIT(padder, OP_Range, start, limit, padder_emit_scalar(padder, DT_INT64, 1));
    int64_t shape[MAX_RANK] = {count};
    for (int axis = 1; axis <= trailing_rank; axis++) shape[axis] = 1;
    return trailing_rank
               ? PADDER_EMIT(padder, OP_Reshape, indices, padder_emit_ints(padder, shape, trailing_rank + 1))
               : indices;
}

Value *padder_emit_validity(Padder *padder, const AbstractValue *tensor, int axis) {
    const Expr *size = tensor->dims[axis];
    Value *indices = padder_emit_iota(padder, padder_get_padded_size(padder, size), tensor->rank - axis - 1);
    return PADDER_EMIT(padder, OP_Less, indices, padder_emit_size(padder, size));
}

Value *padder_emit_fill(Padder *padder, Value *value, const AbstractValue *tensor, int axis, double fill) {
    if (sym_is_constant(tensor->dims[axis])) return value;
    Value *is_valid = padder_emit_validity(padder, tensor, axis);
    // ONNX Runtime has no Where for bool, whose only fill is false.
    if (tensor->dtype == DT_BOOL) return PADDER_EMIT(padder, OP_And, is_valid, value);
    return PADDER_EMIT(padder, OP_Where, is_valid, value, padder_emit_scalar(padder, tensor->dtype, fill));
}
