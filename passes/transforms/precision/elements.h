// Reads and converts tensors of float32, float16 and bfloat16 in blocks, so that memory use does not grow
// with their size.
#pragma once

#include "ir/literal.h"

// Returns whether `dtype` is float32, float16 or bfloat16.
static inline bool precision_is_convertible(DType dtype) {
    return dtype == DT_FLOAT32 || dtype == DT_FLOAT16 || dtype == DT_BFLOAT16;
}

// Return the largest finite and the smallest normal number of a convertible dtype.
double precision_get_max_finite(DType dtype);
double precision_get_min_normal(DType dtype);

// Returns the largest magnitude among the finite elements of `literal`, or 0 if there is none.
double precision_find_max_magnitude(Weights *weights, const Literal *literal, Arena *scratch);
// Returns `literal` with the elements rounded to the nearest even `dtype`, in `weights`. A finite element
// beyond the range saturates. Infinities and NaNs are preserved.
const Literal *precision_convert_literal(Weights *weights, const Literal *literal, DType dtype,
                                         Arena *scratch);
