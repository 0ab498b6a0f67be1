// The elementwise reductions of AllReduce, which the MPI library and the executor share.
#pragma once

#include "ir/dtype.h"

typedef enum { REDUCTION_SUM, REDUCTION_PROD, REDUCTION_MAX, REDUCTION_MIN } Reduction;

// Parses the attribute "reduction".
[[nodiscard]] bool reduction_parse(const char *name, Reduction *reduction, Error *error);
// Fails unless `reduction` is defined for `dtype`.
[[nodiscard]] bool reduction_check_dtype(Reduction reduction, DType dtype, Error *error);
// Is commutative also for NaN and signed zeros, since ranks combine the same operands in either order.
double reduction_combine_floats(Reduction reduction, double a, double b);
// Wraps around. `a` and `b` are from element_get_integer() of `dtype`.
int64_t reduction_combine_integers(Reduction reduction, DType dtype, int64_t a, int64_t b);
