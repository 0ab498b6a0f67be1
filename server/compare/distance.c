#include "compare/distance.h"

#include <float.h>
#include <math.h>

constexpr int MIN_EXPONENT = DBL_MIN_EXP - DBL_MANT_DIG;
constexpr int EXPONENT_COUNT = DBL_MAX_EXP - MIN_EXPONENT;
// The base-2 logarithm of the maximum ratio of the scale to the lower quartile.
constexpr int SPREAD_BITS = 6;

// Returns the magnitude that errors are relative to. Rounding errors grow with a tensor's large values, also
// in its small ones, so the scale is the maximum magnitude, with two exceptions. Tiny values that all have
// few significant bits result from cancellation of numbers near 1, as in a saturated sigmoid, and have the
// errors of those numbers. A few huge values, such as those of a mask, must not hide the other errors: above
// 1, the scale is at most 64 times the lower quartile.
static double compute_error_scale(const RuntimeTensor *tensor, int64_t count) {
    double max_magnitude = 0;
    bool is_coarse = true;
    for (int64_t i = 0; i < count; i++) {
        double magnitude = fabs(element_get_double(tensor->type->dtype, tensor->data.data, i));
        if (!isfinite(magnitude)) continue;
        max_magnitude = fmax(max_magnitude, magnitude);
        is_coarse = is_coarse && magnitude * 0x1p26 == floor(magnitude * 0x1p26);
    }
    if (max_magnitude <= 1) return is_coarse ? fmax(max_magnitude, 1e-2) : max_magnitude;
    int64_t histogram[EXPONENT_COUNT] = {}, nonzero_count = 0;
    for (int64_t i = 0; i < count; i++) {
        double value = element_get_double(tensor->type->dtype, tensor->data.data, i);
        if (!value || !isfinite(value)) continue;
        histogram[ilogb(value) - MIN_EXPONENT]++;
        nonzero_count++;
    }
    int bin = 0;
    for (int64_t cumulative_count = *histogram; 4 * cumulative_count < nonzero_count;)
        cumulative_count += histogram[++bin];
    return fmin(max_magnitude, fmax(1, ldexp(1, bin + MIN_EXPONENT + SPREAD_BITS)));
}

static void record_difference(OutputDistance *distance, int64_t index, double expected, double actual,
                              double error, double tolerance) {
    if (isfinite(expected - actual))
        distance->absolute_error = fmax(distance->absolute_error, fabs(expected - actual));
    distance->differing_count += error > tolerance;
    if (error <= distance->error) return;
    distance->error = error;
    distance->index = distance->element_count + index;
    distance->expected = expected;
    distance->actual = actual;
}

static void measure_float_distance(const RuntimeTensor *expected, const RuntimeTensor *actual,
                                   double tolerance, OutputDistance *distance) {
    DType dtype = expected->type->dtype;
    int64_t count = type_count_elements(expected->type);
    double scale = 0;
    if (tolerance < 0) tolerance = dtype == DT_BFLOAT16 ? 5e-2 : dtype == DT_FLOAT16 ? 1e-2 : 1e-4;
    for (int64_t i = 0; i < count; i++) {
        double a = element_get_double(dtype, expected->data.data, i),
               b = element_get_double(dtype, actual->data.data, i);
        if (a == b || (isnan(a) && isnan(b))) {
            distance->non_finite_count += !isfinite(a);
            continue;
        }
        if (!scale) scale = compute_error_scale(expected, count);
        record_difference(distance, i, a, b,
                          isfinite(a) && isfinite(b) ? fabs(a - b) / fmax(fabs(a), scale) : INFINITY,
                          tolerance);
    }
}

static void measure_exact_distance(const RuntimeTensor *expected, const RuntimeTensor *actual,
                                   OutputDistance *distance) {
    DType dtype = expected->type->dtype;
    if (bytes_equal(expected->data, actual->data)) return;
    if (!dtype_is_numeric(dtype)) {
        distance->mismatch = "different values";
        return;
    }
    for (int64_t i = 0, count = type_count_elements(expected->type); i < count; i++)
        if (element_get_integer(dtype, expected->data.data, i) !=
            element_get_integer(dtype, actual->data.data, i))
            record_difference(distance, i, element_get_double(dtype, expected->data.data, i),
                              element_get_double(dtype, actual->data.data, i), INFINITY, 0);
}

static const char *format_type_mismatch(Arena *arena, const Type *expected, const Type *actual) {
    Buffer *message = buffer_new(arena);
    type_print(message, actual);
    buffer_append_string(message, ", not ");
    type_print(message, expected);
    return buffer_get_string(message);
}

void compare_measure_distance(Arena *arena, const RuntimeValue *expected, const RuntimeValue *actual,
                              double tolerance, OutputDistance *distance) {
    *distance = (OutputDistance){};
    if (expected->tensors.count != actual->tensors.count)
        distance->mismatch =
            arena_printf(arena, "%zu tensors, not %zu", actual->tensors.count, expected->tensors.count);
    else if (expected->is_sequence != actual->is_sequence)
        distance->mismatch = actual->is_sequence ? "a sequence, not a tensor" : "a tensor, not a sequence";
    for (size_t i = 0; i < expected->tensors.count && !distance->mismatch; i++) {
        const RuntimeTensor *a = &expected->tensors.items[i], *b = &actual->tensors.items[i];
        if (!type_equal(a->type, b->type))
            distance->mismatch = format_type_mismatch(arena, a->type, b->type);
        else if (dtype_is_float(a->type->dtype))
            measure_float_distance(a, b, tolerance, distance);
        else
            measure_exact_distance(a, b, distance);
        distance->element_count += type_count_elements(a->type);
    }
    if (distance->mismatch) distance->error = INFINITY;
}
