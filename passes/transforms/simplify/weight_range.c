#include "transforms/simplify/weight_range.h"

#include <math.h>
#include <string.h>

typedef struct {
    int precision;                 // in bits
    double min_weight, max_weight; // the moderate range of the largest weight
    double max_bias_ratio;         // a larger bias leaves the product fewer than half of the significant bits
} Limits;

// The range of float16 starts at its smallest normal number, and ends where the largest bias is still finite.
static const Limits limits[DT_COUNT] = {
    [DT_FLOAT16] = {.precision = 11, .min_weight = 0x1p-14, .max_weight = 0x1p10, .max_bias_ratio = 0x1p5},
    [DT_BFLOAT16] = {.precision = 8, .min_weight = 0x1p-32, .max_weight = 0x1p32, .max_bias_ratio = 0x1p4},
    [DT_FLOAT32] = {.precision = 24, .min_weight = 0x1p-32, .max_weight = 0x1p32, .max_bias_ratio = 0x1p11},
    [DT_FLOAT64] = {.precision = 53, .min_weight = 0x1p-32, .max_weight = 0x1p32, .max_bias_ratio = 0x1p11},
};

int weight_range_get_precision(DType dtype) {
    return limits[dtype].precision;
}

// Without its sign bit, a float is ordered like its bits, NaN last. The compiler can vectorise that
// comparison.
static float get_float32_max(const float *values, int64_t count) {
    int32_t max_bits = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        bits &= INT32_MAX;
        max_bits = bits > max_bits ? bits : max_bits;
    }
    float max_value;
    memcpy(&max_value, &max_bits, sizeof max_value);
    return max_value;
}

static double get_half_max(DType dtype, const uint16_t *values, int64_t count) {
    uint16_t max_bits = 0;
    for (int64_t i = 0; i < count; i++) max_bits = (uint16_t)MAX(max_bits, values[i] & INT16_MAX);
    return element_get_double(dtype, &max_bits, 0);
}

double weight_range_get_max(DType dtype, const void *values, int64_t count) {
    if (dtype == DT_FLOAT32) return get_float32_max(values, count);
    if (dtype != DT_FLOAT64) return get_half_max(dtype, values, count);
    double max_value = 0;
    for (int64_t i = 0; i < count && !isnan(max_value); i++) {
        double magnitude = fabs(((const double *)values)[i]);
        if (!(magnitude <= max_value)) max_value = magnitude;
    }
    return max_value;
}

bool weight_range_is_moderate(DType dtype, double max_weight) {
    return max_weight >= limits[dtype].min_weight && max_weight <= limits[dtype].max_weight;
}

bool weight_range_is_bias_dominant(DType dtype, double bias, double magnitude) {
    return !(fabs(bias) <= limits[dtype].max_bias_ratio * magnitude);
}
