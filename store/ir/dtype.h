// Element types, numbered as in ONNX, and access to single elements of a little-endian payload.
#pragma once

#include "base/arena.h"

typedef enum {
    DT_UNDEFINED,
    DT_FLOAT32,
    DT_UINT8,
    DT_INT8,
    DT_UINT16,
    DT_INT16,
    DT_INT32,
    DT_INT64,
    DT_STRING,
    DT_BOOL,
    DT_FLOAT16,
    DT_FLOAT64,
    DT_UINT32,
    DT_UINT64,
    DT_COMPLEX64,
    DT_COMPLEX128,
    DT_BFLOAT16,
    DT_FLOAT8E4M3FN,
    DT_FLOAT8E4M3FNUZ,
    DT_FLOAT8E5M2,
    DT_FLOAT8E5M2FNUZ,
    DT_UINT4,
    DT_INT4,
    DT_FLOAT4E2M1,
    DT_FLOAT8E8M0,
    DT_UINT2,
    DT_INT2,
    DT_COUNT
} DType;

// Returns a name such as "float32", or nullptr for DT_UNDEFINED.
const char *dtype_get_name(DType dtype);
// The inverse of dtype_get_name. Fails with a suggestion for an unknown name.
[[nodiscard]] bool dtype_parse(const char *name, DType *dtype, Error *error);
// Returns the dtype with this ONNX number, or DT_UNDEFINED if there is none.
DType dtype_from_number(int64_t number);
// Returns the size of an element in bits, or 0 for strings and DT_UNDEFINED.
int dtype_get_bit_width(DType dtype);
// Returns the size of a payload of `count` elements, or -1 if it is unknown or overflows.
int64_t dtype_count_bytes(DType dtype, int64_t count);

// These are true only for the dtypes that the element_* functions support: floats of at least 16 bits,
// integers of whole bytes, and bool.
bool dtype_is_float(DType dtype);
bool dtype_is_integer(DType dtype); // excludes bool
bool dtype_is_signed(DType dtype);  // includes floats
bool dtype_is_numeric(DType dtype); // float, integer or bool
// Returns whether `wide` represents every value of `narrow` exactly.
bool dtype_can_represent(DType wide, DType narrow);

// Returns element `index` of `data`, for any numeric dtype.
double element_get_double(DType dtype, const void *data, int64_t index);
// Returns element `index` of an integer or bool dtype. A uint64 keeps its bits.
int64_t element_get_integer(DType dtype, const void *data, int64_t index);
// Sets element `index` of a float dtype, rounding to nearest even.
void element_set_double(DType dtype, void *data, int64_t index, double value);
// Sets element `index` of an integer or bool dtype, with wrap-around.
void element_set_integer(DType dtype, void *data, int64_t index, int64_t value);
// Returns `value` converted to an integer or bool dtype and back.
int64_t dtype_wrap_integer(DType dtype, int64_t value);
