// Measures how similar two values are as vectors, which suits a change of precision.
#include "compare/distance.h"

#include <math.h>

// Sums of squares of float64 values need the wider range.
typedef struct {
    long double difference, expected, actual; // the squared norms
    long double product;                      // of the two vectors
} VectorSums;

static bool are_comparable(const RuntimeTensor *expected, const RuntimeTensor *actual) {
    Type converted = *actual->type;
    if (dtype_is_float(converted.dtype) && dtype_is_float(expected->type->dtype))
        converted.dtype = expected->type->dtype;
    return type_equal(expected->type, &converted) &&
           (dtype_is_numeric(converted.dtype) || bytes_equal(expected->data, actual->data));
}

static void add_to_sums(const RuntimeTensor *expected, const RuntimeTensor *actual, VectorSums *sums) {
    for (int64_t i = 0, count = type_count_elements(expected->type); i < count; i++) {
        long double a = element_get_double(expected->type->dtype, expected->data.data, i),
                    b = element_get_double(actual->type->dtype, actual->data.data, i);
        if (!isfinite(a) || !isfinite(b)) {
            if (a != b && !(isnan(a) && isnan(b))) sums->difference = INFINITY;
            continue;
        }
        if (isfinite(sums->difference)) sums->difference += (a - b) * (a - b);
        sums->expected += a * a;
        sums->actual += b * b;
        sums->product += a * b;
    }
}

// Returns the index of the first largest of `count` elements from `start`, or -1 if all are NaN.
static int64_t find_largest_element(const RuntimeTensor *tensor, int64_t start, int64_t count) {
    int64_t index = -1;
    double max = NAN;
    for (int64_t i = start; i < start + count; i++) {
        double value = element_get_double(tensor->type->dtype, tensor->data.data, i);
        if (isnan(value) || value <= max) continue;
        max = value;
        index = i;
    }
    return index;
}

static void count_agreeing_rows(const RuntimeTensor *expected, const RuntimeTensor *actual,
                                OutputDistance *distance) {
    int64_t row_size = 1;
    for (int axis = expected->type->rank; axis-- && row_size == 1;)
        row_size = expected->type->dims[axis].size;
    for (int64_t start = 0, count = type_count_elements(expected->type); row_size > 1 && start < count;
         start += row_size) {
        distance->row_count++;
        distance->agreeing_row_count +=
            find_largest_element(expected, start, row_size) == find_largest_element(actual, start, row_size);
    }
}

void compare_measure_similarity(const RuntimeValue *expected, const RuntimeValue *actual,
                                OutputDistance *distance) {
    VectorSums sums = {};
    bool is_numeric = false;
    distance->is_incomparable =
        expected->tensors.count != actual->tensors.count || expected->is_sequence != actual->is_sequence;
    for (size_t i = 0; i < expected->tensors.count && !distance->is_incomparable; i++) {
        const RuntimeTensor *a = &expected->tensors.items[i], *b = &actual->tensors.items[i];
        distance->is_incomparable = !are_comparable(a, b);
        if (distance->is_incomparable || !dtype_is_numeric(a->type->dtype)) continue;
        is_numeric = true;
        add_to_sums(a, b, &sums);
        if (dtype_is_float(a->type->dtype)) count_agreeing_rows(a, b, distance);
    }
    distance->relative_l2_error = distance->cosine_similarity = NAN;
    if (!is_numeric || distance->is_incomparable) return;
    distance->relative_l2_error = sums.difference ? (double)sqrtl(sums.difference / sums.expected) : 0;
    if (isfinite(sums.difference) && sums.expected && sums.actual)
        distance->cosine_similarity = (double)(sums.product / sqrtl(sums.expected) / sqrtl(sums.actual));
}
