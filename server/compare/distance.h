// Measures the numerical distance between the expected and the actual value of a model's output.
#pragma once

#include "runtime/onnxruntime/runtime.h"

typedef struct {
    // The largest difference, relative to the element or to the tensor's scale. It is infinite where no
    // tolerance applies: for integers, for a NaN against a number, and for another shape.
    double error;
    double absolute_error;                  // the largest difference of two finite numbers
    int64_t element_count, differing_count; // differing_count is of those beyond the tolerance
    int64_t non_finite_count;               // the elements that are the same NaN or infinity on both sides
    int64_t index;                          // of the element with the largest error
    double expected, actual;                // the values of that element
    const char *mismatch;                   // describes differing types or shapes; otherwise nullptr
    // The remaining fields are set by compare_measure_similarity().
    bool is_incomparable; // the values differ in shape, in more than a floating-point dtype, or in a string
    // Both omit identical NaNs and infinities. The first is infinite if another element is not finite. Each
    // is NaN where it is undefined.
    double relative_l2_error, cosine_similarity;
    // The rows along the last axis with a size above 1, and those whose largest elements have the same index.
    int64_t row_count, agreeing_row_count;
} OutputDistance;

// Fills in `*distance`. A negative `tolerance` selects the default of each tensor's dtype.
void compare_measure_distance(Arena *arena, const RuntimeValue *expected, const RuntimeValue *actual,
                              double tolerance, OutputDistance *distance);
// Adds the measures of whole tensors to a result of compare_measure_distance(). Floating-point dtypes may
// differ.
void compare_measure_similarity(const RuntimeValue *expected, const RuntimeValue *actual,
                                OutputDistance *distance);
