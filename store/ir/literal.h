// Constant tensors: weights and tensor attributes. They are immutable and may be shared. Use literal_new for
// data in memory; a parser fills the fields itself and calls literal_finalize.
#pragma once

#include "ir/blob.h"
#include "ir/type.h"

// A literal of up to this many elements is serialized inline in rows and text; a larger one by its digest.
constexpr int MAX_INLINE_ELEMENTS = 8;

typedef struct {
    DType dtype;         // the element type
    int rank;            // 0 for a scalar
    const int64_t *dims; // `rank` sizes
    int64_t count;       // the number of elements
    // The payload, packed as ONNX's raw_data. Strings are a sequence of TensorProto.string_data fields.
    Blob *blob;
    const char *name;         // of a tensor attribute; usually nullptr
    Bytes passthrough_fields; // see type.h
} Literal;

typedef struct {
    const Literal *values, *indices; // as in ONNX's SparseTensorProto
    int rank;                        // of the dense tensor
    const int64_t *dims;             // of the dense tensor
    Bytes passthrough_fields;        // see type.h
} SparseLiteral;

// Returns the product of `sizes`, or -1 for a negative size or an overflow.
int64_t literal_count_elements(int rank, const int64_t *sizes);
// Returns a literal with copies of `sizes` and `data`. The size of `data` follows from the dtype and the
// shape.
Literal *literal_new(Weights *weights, DType dtype, int rank, const int64_t *sizes, const void *data);
// Returns a literal that shares the payload of `literal`, with another shape of as many elements.
const Literal *literal_reshape(Arena *arena, const Literal *literal, int rank, const int64_t *sizes);
// Sets `count`, and checks that the payload's size fits the dtype and the shape.
[[nodiscard]] bool literal_finalize(Literal *literal, Error *error);
// Compares dtype, shape and bits, so 0.0 and -0.0 differ.
bool literal_equal(const Literal *a, const Literal *b);
// Returns whether `literal` is small enough to be serialized inline.
bool literal_is_inline(const Literal *literal);
