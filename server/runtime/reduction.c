#include "runtime/reduction.h"

#include "base/bytes.h"

#include <math.h>

static const char *const reduction_names[] = {"sum", "prod", "max", "min"};

bool reduction_parse(const char *name, Reduction *reduction, Error *error) {
    for (*reduction = 0; *reduction < COUNT_OF(reduction_names); ++*reduction)
        if (string_equal(name, reduction_names[*reduction])) return true;
    return fail(error, ERROR_INVALID, "the attribute \"reduction\" is \"%s\"; expected sum, prod, max or min",
                name);
}

bool reduction_check_dtype(Reduction reduction, DType dtype, Error *error) {
    bool is_complex = dtype == DT_COMPLEX64 || dtype == DT_COMPLEX128;
    return dtype_is_numeric(dtype) || (is_complex && reduction <= REDUCTION_PROD) ||
           fail(error, ERROR_INVALID, "the reduction \"%s\" is not defined for %s",
                reduction_names[reduction], dtype_get_name(dtype));
}

double reduction_combine_floats(Reduction reduction, double a, double b) {
    if (reduction == REDUCTION_SUM) return a + b;
    if (reduction == REDUCTION_PROD) return a * b;
    if (isnan(a) || isnan(b)) return NAN;
    bool is_less = a < b || (a == b && signbit(a));
    return is_less == (reduction == REDUCTION_MIN) ? a : b;
}

int64_t reduction_combine_integers(Reduction reduction, DType dtype, int64_t a, int64_t b) {
    if (reduction == REDUCTION_SUM) return (int64_t)((uint64_t)a + (uint64_t)b);
    if (reduction == REDUCTION_PROD) return (int64_t)((uint64_t)a * (uint64_t)b);
    bool is_less = dtype == DT_UINT64 ? (uint64_t)a < (uint64_t)b : a < b;
    return is_less == (reduction == REDUCTION_MIN) ? a : b;
}
