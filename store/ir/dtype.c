#include "ir/dtype.h"

#include "base/suggest.h"

#include <math.h>
#include <stdckdint.h>
#include <string.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "payloads are used in place");

typedef enum { OPAQUE, FLOAT, SIGNED, UNSIGNED, BOOLEAN } DTypeCategory;

static const struct {
    const char *name;
    int bit_width;
    DTypeCategory category;
    int precision; // the number of significant bits, without the sign
} dtypes[DT_COUNT] = {
    [DT_FLOAT32] = {"float32", 32, FLOAT, 24},
    [DT_UINT8] = {"uint8", 8, UNSIGNED, 8},
    [DT_INT8] = {"int8", 8, SIGNED, 7},
    [DT_UINT16] = {"uint16", 16, UNSIGNED, 16},
    [DT_INT16] = {"int16", 16, SIGNED, 15},
    [DT_INT32] = {"int32", 32, SIGNED, 31},
    [DT_INT64] = {"int64", 64, SIGNED, 63},
    [DT_STRING] = {"string", 0, OPAQUE, 0},
    [DT_BOOL] = {"bool", 8, BOOLEAN, 1},
    [DT_FLOAT16] = {"float16", 16, FLOAT, 11},
    [DT_FLOAT64] = {"float64", 64, FLOAT, 53},
    [DT_UINT32] = {"uint32", 32, UNSIGNED, 32},
    [DT_UINT64] = {"uint64", 64, UNSIGNED, 64},
    [DT_COMPLEX64] = {"complex64", 64, OPAQUE, 0},
    [DT_COMPLEX128] = {"complex128", 128, OPAQUE, 0},
    [DT_BFLOAT16] = {"bfloat16", 16, FLOAT, 8},
    [DT_FLOAT8E4M3FN] = {"float8e4m3fn", 8, OPAQUE, 0},
    [DT_FLOAT8E4M3FNUZ] = {"float8e4m3fnuz", 8, OPAQUE, 0},
    [DT_FLOAT8E5M2] = {"float8e5m2", 8, OPAQUE, 0},
    [DT_FLOAT8E5M2FNUZ] = {"float8e5m2fnuz", 8, OPAQUE, 0},
    [DT_UINT4] = {"uint4", 4, OPAQUE, 0},
    [DT_INT4] = {"int4", 4, OPAQUE, 0},
    [DT_FLOAT4E2M1] = {"float4e2m1", 4, OPAQUE, 0},
    [DT_FLOAT8E8M0] = {"float8e8m0", 8, OPAQUE, 0},
    [DT_UINT2] = {"uint2", 2, OPAQUE, 0},
    [DT_INT2] = {"int2", 2, OPAQUE, 0},
};

const char *dtype_get_name(DType dtype) {
    return dtypes[dtype].name;
}

bool dtype_parse(const char *name, DType *dtype, Error *error) {
    for (*dtype = DT_FLOAT32; *dtype < DT_COUNT; ++*dtype)
        if (strcmp(dtypes[*dtype].name, name) == 0) return true;
    Suggestion suggestion = {.input = name};
    for (DType candidate = DT_FLOAT32; candidate < DT_COUNT; candidate++)
        suggestion_add_candidate(&suggestion, dtypes[candidate].name);
    return fail_unknown(&suggestion, "dtype", error);
}

DType dtype_from_number(int64_t number) {
    return number > 0 && number < DT_COUNT ? (DType)number : DT_UNDEFINED;
}

int dtype_get_bit_width(DType dtype) {
    return dtypes[dtype].bit_width;
}

int64_t dtype_count_bytes(DType dtype, int64_t count) {
    int64_t bits;
    if (count < 0 || !dtypes[dtype].bit_width || ckd_mul(&bits, count, dtypes[dtype].bit_width)) return -1;
    return bits / 8 + (bits % 8 != 0);
}

bool dtype_is_float(DType dtype) {
    return dtypes[dtype].category == FLOAT;
}

bool dtype_is_integer(DType dtype) {
    return dtypes[dtype].category == SIGNED || dtypes[dtype].category == UNSIGNED;
}

bool dtype_is_signed(DType dtype) {
    return dtypes[dtype].category == SIGNED || dtypes[dtype].category == FLOAT;
}

bool dtype_is_numeric(DType dtype) {
    return dtypes[dtype].category != OPAQUE;
}

bool dtype_can_represent(DType wide, DType narrow) {
    if (!dtype_is_numeric(wide) || !dtype_is_numeric(narrow)) return false;
    if (wide == narrow) return true;
    if (dtype_is_float(narrow))
        return dtype_is_float(wide) && dtype_get_bit_width(wide) > dtype_get_bit_width(narrow);
    return (dtype_is_signed(wide) || !dtype_is_signed(narrow)) &&
           dtypes[wide].precision >= dtypes[narrow].precision;
}

// float16 and bfloat16 differ only in how many of their 15 bits are fraction.
static double decode_half(uint16_t bits, int fraction_bits) {
    int max_exponent = 0x7fff >> fraction_bits, exponent = (bits & 0x7fff) >> fraction_bits;
    int fraction = bits & ((1 << fraction_bits) - 1);
    double magnitude = fraction ? NAN : INFINITY;
    if (exponent < max_exponent)
        magnitude = ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                          MAX(exponent, 1) - max_exponent / 2 - fraction_bits);
    return bits >> 15 ? -magnitude : magnitude;
}

static uint16_t encode_half(double value, int fraction_bits) {
    int max_exponent = 0x7fff >> fraction_bits, infinity = max_exponent << fraction_bits,
        sign = signbit(value) ? 0x8000 : 0;
    if (isnan(value)) return (uint16_t)(sign | infinity | 1 << (fraction_bits - 1));
    if (isinf(value) || value == 0) return (uint16_t)(sign | (value == 0 ? 0 : infinity));
    int exponent = MAX(ilogb(value), 1 - max_exponent / 2);
    // The significand includes the hidden bit, so that rounding up carries into the exponent.
    int significand = (int)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
    int magnitude = ((exponent + max_exponent / 2 - 1) << fraction_bits) + significand;
    return (uint16_t)(sign | MIN(magnitude, infinity));
}

double element_get_double(DType dtype, const void *data, int64_t index) {
    switch (dtype) {
    case DT_FLOAT32: return ((const float *)data)[index];
    case DT_FLOAT64: return ((const double *)data)[index];
    case DT_FLOAT16:
    case DT_BFLOAT16: return decode_half(((const uint16_t *)data)[index], dtypes[dtype].precision - 1);
    case DT_UINT64: return (double)((const uint64_t *)data)[index];
    default: return (double)element_get_integer(dtype, data, index);
    }
}

int64_t dtype_wrap_integer(DType dtype, int64_t value) {
    if (dtype == DT_BOOL) return value != 0;
    int unused_bits = (64 - dtypes[dtype].bit_width) & 63;
    uint64_t shifted = (uint64_t)value << unused_bits;
    return dtypes[dtype].category == SIGNED ? (int64_t)shifted >> unused_bits
                                            : (int64_t)(shifted >> unused_bits);
}

int64_t element_get_integer(DType dtype, const void *data, int64_t index) {
    if (dtype == DT_INT64) return ((const int64_t *)data)[index];
    int64_t value = 0, size = dtypes[dtype].bit_width / 8;
    memcpy(&value, (const char *)data + index * size, (size_t)MIN(size, 8));
    return dtype_wrap_integer(dtype, value);
}

void element_set_double(DType dtype, void *data, int64_t index, double value) {
    if (dtype == DT_FLOAT32)
        ((float *)data)[index] = (float)value;
    else if (dtype == DT_FLOAT64)
        ((double *)data)[index] = value;
    else
        ((uint16_t *)data)[index] = encode_half(value, dtypes[dtype].precision - 1);
}

void element_set_integer(DType dtype, void *data, int64_t index, int64_t value) {
    int64_t wrapped = dtype_wrap_integer(dtype, value), size = dtypes[dtype].bit_width / 8;
    memcpy((char *)data + index * size, &wrapped, (size_t)MIN(size, 8));
}
