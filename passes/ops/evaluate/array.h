// Index arithmetic and element access on Arrays, for the evaluators. An index has an entry for each axis; an
// offset counts elements in row-major order.
#pragma once

#include "ops/evaluate/rules.h"

// Is a cancellation point in every 65,536th `iteration` of a loop. Evaluators allocate only from arenas, so
// they can unwind anywhere.
static inline void array_poll_cancellation(int64_t iteration) {
    constexpr int64_t INTERVAL = 1 << 16;
    if (iteration % INTERVAL == INTERVAL - 1) cancellation_check();
}

// Advances `index`, which starts as all zeros, to the next element of `shape` in row-major order.
static inline void array_advance_index(int64_t *index, const Array *shape) {
    assert(shape->rank >= 0 && shape->rank <= MAX_RANK);
    for (int axis = shape->rank - 1; axis >= 0 && ++index[axis] == shape->dims[axis]; axis--) index[axis] = 0;
}

// Returns the offset in `array` for an `index` of `rank` axes, to which the array is broadcast.
static inline int64_t array_get_broadcast_offset(const Array *array, const int64_t *index, int rank) {
    int64_t offset = 0;
    for (int i = 0; i < array->rank; i++)
        offset = offset * array->dims[i] + (array->dims[i] == 1 ? 0 : index[rank - array->rank + i]);
    return offset;
}

// Returns whether `array` is present and can be broadcast to `shape`. Shape inference assumes so, but an
// evaluator must check.
static inline bool array_can_broadcast_to(const Array *array, const Array *shape) {
    MATCH(array->data && array->rank <= shape->rank);
    for (int i = 1; i <= array->rank; i++)
        MATCH(array->dims[array->rank - i] == 1 ||
              array->dims[array->rank - i] == shape->dims[shape->rank - i]);
    return true;
}

// Returns the product of the sizes of the axes in [start, end).
static inline int64_t array_multiply_sizes(const Array *array, int start, int end) {
    return literal_count_elements(end - start, array->dims + start);
}

// Copies `count` elements, of the element size of `target`.
static inline void array_copy_elements(const Array *target, int64_t target_offset, const Array *source,
                                       int64_t source_offset, int64_t count) {
    memcpy(target->data + target_offset * (int64_t)target->element_size,
           source->data + source_offset * (int64_t)target->element_size,
           (size_t)count * target->element_size);
}

// Returns the element at `offset` as a double.
static inline double array_get_double(const Array *array, int64_t offset) {
    return element_get_double(array->dtype, array->data, offset);
}

// Returns the element at `offset` as an integer.
static inline int64_t array_get_integer(const Array *array, int64_t offset) {
    return element_get_integer(array->dtype, array->data, offset);
}

// Reads the element at `offset` of `indices` as an index into an axis of `size`, where a negative index
// counts from the end. Returns false if it is out of range.
static inline bool array_read_index(const Array *indices, int64_t offset, int64_t size, int64_t *index) {
    MATCH(dtype_is_integer(indices->dtype));
    *index = array_get_integer(indices, offset);
    *index += *index < 0 ? size : 0;
    return *index >= 0 && *index < size;
}

// Stores `value` in any numeric dtype, truncating for integers. Returns false where ONNX leaves the result
// undefined, which cannot happen for a float dtype.
bool array_store_double(const Array *output, int64_t offset, double value);
// Sets output[offset] = op(output[offset], source[source_offset]), for a binary operator and arrays of one
// dtype. Returns false if the result is undefined.
[[nodiscard]] bool array_accumulate_element(OpCode op, const Array *output, int64_t offset,
                                            const Array *source, int64_t source_offset);
