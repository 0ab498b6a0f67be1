#include "ir/literal.h"

#include <inttypes.h>
#include <stdckdint.h>

int64_t literal_count_elements(int rank, const int64_t *sizes) {
    int64_t count = 1;
    for (int i = 0; i < rank; i++)
        if (sizes[i] < 0 || ckd_mul(&count, count, sizes[i])) return -1;
    return count;
}

Literal *literal_new(Weights *weights, DType dtype, int rank, const int64_t *sizes, const void *data) {
    Literal *literal = NEW(weights->arena, Literal);
    *literal = (Literal){.dtype = dtype, .rank = rank, .count = literal_count_elements(rank, sizes)};
    literal->dims = CLONE(weights->arena, sizes, rank);
    literal->blob = blob_from_bytes(weights, (Bytes){data, (size_t)dtype_count_bytes(dtype, literal->count)});
    return literal;
}

const Literal *literal_reshape(Arena *arena, const Literal *literal, int rank, const int64_t *sizes) {
    Literal reshaped = {
        .dtype = literal->dtype, .rank = rank, .count = literal->count, .blob = literal->blob};
    reshaped.dims = CLONE(arena, sizes, rank);
    return CLONE(arena, &reshaped, 1);
}

bool literal_finalize(Literal *literal, Error *error) {
    if (!literal->dtype) return fail(error, ERROR_INVALID, "the tensor has no known dtype");
    literal->count = literal_count_elements(literal->rank, literal->dims);
    int64_t expected_size =
        literal->dtype == DT_STRING ? literal->count : dtype_count_bytes(literal->dtype, literal->count);
    if (expected_size < 0)
        return fail(error, ERROR_INVALID, "the tensor's shape has a negative size or is too large");
    if (literal->dtype == DT_STRING || (size_t)expected_size == literal->blob->size) return true;
    return fail(error, ERROR_INVALID,
                "the tensor's payload has %zu bytes, but the shape (%" PRId64 " %s elements) needs %" PRId64,
                literal->blob->size, literal->count, dtype_get_name(literal->dtype), expected_size);
}

bool literal_equal(const Literal *a, const Literal *b) {
    if (a->dtype != b->dtype || a->rank != b->rank) return false;
    for (int i = 0; i < a->rank; i++)
        if (a->dims[i] != b->dims[i]) return false;
    return blob_equal(a->blob, b->blob);
}

bool literal_is_inline(const Literal *literal) {
    return literal->count <= MAX_INLINE_ELEMENTS && literal->blob->size <= MAX_INLINE_ELEMENTS * 16;
}
