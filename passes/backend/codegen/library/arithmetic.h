// Arithmetic on elements and rows. This is the first part of every kernels.c.
#include <math.h>
#include <stdint.h>
#include <string.h>

// <math.h> declares the vector variants in glibc's libmvec only under -ffast-math.
#if defined(__x86_64__) && !defined(__clang__)
#define DECLARE_VECTOR_FUNCTION(name)                              \
    [[gnu::simd("notinbranch"), gnu::const]] float name##f(float); \
    [[gnu::simd("notinbranch"), gnu::const]] double name(double);
DECLARE_VECTOR_FUNCTION(cos)
DECLARE_VECTOR_FUNCTION(erf)
DECLARE_VECTOR_FUNCTION(exp)
DECLARE_VECTOR_FUNCTION(expm1)
DECLARE_VECTOR_FUNCTION(log)
DECLARE_VECTOR_FUNCTION(log1p)
DECLARE_VECTOR_FUNCTION(sin)
DECLARE_VECTOR_FUNCTION(tanh)
[[gnu::simd("notinbranch"), gnu::const]] float powf(float, float);
#endif

#define INLINE [[gnu::always_inline, maybe_unused]] static inline
// Precedes a loop whose iterations are independent.
#define INDEPENDENT _Pragma("omp simd")

INLINE uint32_t get_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float make_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// The conversions of float16 use integer operations, because those of _Float16 are not vectorised.
INLINE float decode_float16(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu, sign = (half & 0x8000u) << 16;
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000u : 0x38000000u);
    uint32_t subnormal = get_float_bits((float)(int32_t)magnitude * 0x1p-24f);
    return make_float(sign | (magnitude < 0x400 ? subnormal : normal));
}

// Rounds to nearest even.
INLINE uint16_t encode_float16(float value) {
    uint32_t bits = get_float_bits(value);
    int32_t magnitude = (int32_t)(bits & 0x7fffffff);
    uint32_t normal = ((uint32_t)magnitude - 0x38000000u + 0xfff + (bits >> 13 & 1)) >> 13;
    // The last place of 0.5f has the value of the smallest subnormal.
    uint32_t subnormal = get_float_bits(fabsf(value) + 0.5f) - 0x3f000000u;
    uint32_t finite = magnitude < 0x38800000 ? subnormal : normal;
    uint32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (uint16_t)((bits >> 16 & 0x8000) | (magnitude >= 0x47800000 ? special : finite));
}

INLINE float decode_bfloat16(uint16_t half) {
    return make_float((uint32_t)half << 16);
}

INLINE uint16_t encode_bfloat16(float value) {
    uint32_t bits = get_float_bits(value);
    return (uint16_t)((value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Returns 0 below `min_x`. The vector expf takes a slow scalar path unless its result is a normal number.
INLINE float compute_bounded_expf(float x, float min_x) {
    uint32_t mask = x < min_x ? 0 : UINT32_MAX;
    return make_float(get_float_bits(expf(make_float(get_float_bits(x) & mask))) & mask);
}

// Below this bound, the result rounds to 0.
INLINE float compute_expf(float x) {
    return compute_bounded_expf(x, -104.0f);
}

// For a Softmax, whose masked elements would otherwise be subnormal, which also slows the product that
// follows.
INLINE float compute_normal_expf(float x) {
    return compute_bounded_expf(x, -87.3f);
}

INLINE double compute_exp(double x) {
    return exp(x);
}

// ONNX leaves the conversion of NaN and of values out of range undefined. It gives the minimum here.
INLINE int32_t truncate_to_int32(double x) {
    return (int32_t)(fabs(x) < 0x1p31 ? x : -0x1p31);
}

INLINE int64_t truncate_to_int64(double x) {
    return (int64_t)(fabs(x) < 0x1p63 ? x : -0x1p63);
}

INLINE uint64_t truncate_to_uint64(double x) {
    return x >= 0x1p63 && x < 0x1p64 ? (uint64_t)x : (uint64_t)truncate_to_int64(x);
}

// Wraps around on overflow. A negative exponent gives the truncated reciprocal.
INLINE uint64_t compute_integer_power(int64_t base, int64_t exponent) {
    uint64_t power = 1, factor = (uint64_t)base;
    if (exponent < 0 && base != 1 && base != -1) return 0;
    for (uint64_t rest = (uint64_t)exponent; rest; rest >>= 1, factor *= factor)
        if (rest & 1) power *= factor;
    return power;
}

enum { LANE_COUNT = 8, MAX_SEQUENTIAL_SUM_LENGTH = 1024 };
typedef float FloatLanes [[gnu::vector_size(32)]];
typedef float UnalignedLanes [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]];
typedef int32_t MaskLanes [[gnu::vector_size(32)]];

#define LOAD_LANES(address) ((FloatLanes)(*(const UnalignedLanes *)(address)))
#define SWAP_LANES(lanes, distance)                                                               \
    __builtin_shufflevector(lanes, lanes, 0 ^ distance, 1 ^ distance, 2 ^ distance, 3 ^ distance, \
                            4 ^ distance, 5 ^ distance, 6 ^ distance, 7 ^ distance)

#define LOAD_TERMS(address) (is_squared ? LOAD_LANES(address) * LOAD_LANES(address) : LOAD_LANES(address))

INLINE float sum_short_row(const float *row, int64_t length, bool is_squared) {
    if (length < LANE_COUNT) {
        float sum = 0;
        for (int64_t i = 0; i < length; i++) sum += is_squared ? row[i] * row[i] : row[i];
        return sum;
    }
    FloatLanes sums = LOAD_TERMS(row), other_sums = {};
    int64_t i = LANE_COUNT;
    for (; i + 2 * LANE_COUNT <= length; i += 2 * LANE_COUNT) {
        other_sums += LOAD_TERMS(row + i);
        sums += LOAD_TERMS(row + i + LANE_COUNT);
    }
    if (i + LANE_COUNT <= length) other_sums += LOAD_TERMS(row + i);
    if (length % LANE_COUNT) {
        MaskLanes is_remainder = (MaskLanes){7, 6, 5, 4, 3, 2, 1, 0} < (int32_t)(length % LANE_COUNT);
        sums += (FloatLanes)((MaskLanes)LOAD_TERMS(row + length - LANE_COUNT) & is_remainder);
    }
    sums += other_sums;
    sums += SWAP_LANES(sums, 4);
    sums += SWAP_LANES(sums, 2);
    return sums[0] + sums[1];
}

// Sums pairwise, so that the rounding error grows with the logarithm of `length`.
[[gnu::noinline, maybe_unused]] static float sum_long_row(const float *row, int64_t length, bool is_squared) {
    if (length <= MAX_SEQUENTIAL_SUM_LENGTH) return sum_short_row(row, length, is_squared);
    int64_t half = length / (2 * LANE_COUNT) * LANE_COUNT;
    return sum_long_row(row, half, is_squared) + sum_long_row(row + half, length - half, is_squared);
}

INLINE float sum_row(const float *row, int64_t length) {
    return length <= MAX_SEQUENTIAL_SUM_LENGTH ? sum_short_row(row, length, false)
                                               : sum_long_row(row, length, false);
}

INLINE float sum_row_squares(const float *row, int64_t length) {
    return length <= MAX_SEQUENTIAL_SUM_LENGTH ? sum_short_row(row, length, true)
                                               : sum_long_row(row, length, true);
}

// A NaN replaces any maximum, and is never replaced by a number.
#define UPDATE_MAXIMA(maxima, lanes)                                                             \
    do {                                                                                         \
        FloatLanes next = lanes;                                                                 \
        MaskLanes is_larger = (next > maxima) | (next != next);                                  \
        maxima = (FloatLanes)(((MaskLanes)next & is_larger) | ((MaskLanes)maxima & ~is_larger)); \
    } while (0)

INLINE float find_row_maximum(const float *row, int64_t length) {
    if (length < LANE_COUNT) {
        float maximum = -INFINITY;
        for (int64_t i = 0; i < length; i++)
            maximum = row[i] > maximum || row[i] != row[i] ? row[i] : maximum;
        return maximum;
    }
    FloatLanes maxima = LOAD_LANES(row + length - LANE_COUNT);
    for (int64_t i = 0; i + LANE_COUNT < length; i += LANE_COUNT) UPDATE_MAXIMA(maxima, LOAD_LANES(row + i));
    UPDATE_MAXIMA(maxima, SWAP_LANES(maxima, 4));
    UPDATE_MAXIMA(maxima, SWAP_LANES(maxima, 2));
    UPDATE_MAXIMA(maxima, SWAP_LANES(maxima, 1));
    return maxima[0];
}
