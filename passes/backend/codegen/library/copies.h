// The copies that a compiler does not vectorise well: transpositions, and conversions of float16.

#if defined(__F16C__) && !defined(__clang__)
#define HAS_F16C_BUILTINS
typedef short HalfLanes [[gnu::vector_size(16)]];
#endif

// The builtins avoid <immintrin.h>, which takes longer to compile than most libraries of kernels.
INLINE void decode_float16_row(float *target, const uint16_t *source, int64_t length) {
    int64_t i = 0;
#ifdef HAS_F16C_BUILTINS
    for (HalfLanes halves; i + LANE_COUNT <= length; i += LANE_COUNT) {
        memcpy(&halves, source + i, sizeof halves);
        *(UnalignedLanes *)(target + i) = __builtin_ia32_vcvtph2ps256(halves);
    }
#pragma GCC novector
#endif
    for (; i < length; i++) target[i] = decode_float16(source[i]);
}

INLINE void encode_float16_row(uint16_t *target, const float *source, int64_t length) {
    int64_t i = 0;
#ifdef HAS_F16C_BUILTINS
    for (; i + LANE_COUNT <= length; i += LANE_COUNT) {
        HalfLanes halves = __builtin_ia32_vcvtps2ph256(LOAD_LANES(source + i), 0);
        memcpy(target + i, &halves, sizeof halves);
    }
#pragma GCC novector
#endif
    for (; i < length; i++) target[i] = encode_float16(source[i]);
}

enum { BLOCK_SIZE = 4, BAND_SIZE = 16 };
typedef float BlockRow [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]];

INLINE void transpose_block(float *target, int64_t target_stride, const float *source,
                            int64_t source_stride) {
    BlockRow a = *(const BlockRow *)source, b = *(const BlockRow *)(source + source_stride);
    BlockRow c = *(const BlockRow *)(source + 2 * source_stride),
             d = *(const BlockRow *)(source + 3 * source_stride);
    BlockRow low_ab = __builtin_shufflevector(a, b, 0, 4, 1, 5),
             high_ab = __builtin_shufflevector(a, b, 2, 6, 3, 7);
    BlockRow low_cd = __builtin_shufflevector(c, d, 0, 4, 1, 5),
             high_cd = __builtin_shufflevector(c, d, 2, 6, 3, 7);
    *(BlockRow *)target = __builtin_shufflevector(low_ab, low_cd, 0, 1, 4, 5);
    *(BlockRow *)(target + target_stride) = __builtin_shufflevector(low_ab, low_cd, 2, 3, 6, 7);
    *(BlockRow *)(target + 2 * target_stride) = __builtin_shufflevector(high_ab, high_cd, 0, 1, 4, 5);
    *(BlockRow *)(target + 3 * target_stride) = __builtin_shufflevector(high_ab, high_cd, 2, 3, 6, 7);
}

// Sets target[row * target_stride + column] to source[column * source_stride + row]. A band of rows reads
// whole cache lines of the source. The last block of an axis overlaps the one before it.
[[gnu::noinline, maybe_unused]] static void transpose_matrix(float *target, int64_t target_stride,
                                                             const float *source, int64_t source_stride,
                                                             int64_t row_count, int64_t column_count) {
    if (row_count < BLOCK_SIZE || column_count < BLOCK_SIZE) {
        for (int64_t row = 0; row < row_count; row++)
#pragma GCC novector
            for (int64_t column = 0; column < column_count; column++)
                target[row * target_stride + column] = source[column * source_stride + row];
        return;
    }
    for (int64_t band = 0; band < row_count; band += BAND_SIZE) {
        for (int64_t j = 0; j < column_count; j += BLOCK_SIZE) {
            int64_t column = j < column_count - BLOCK_SIZE ? j : column_count - BLOCK_SIZE;
            for (int64_t i = band; i < band + BAND_SIZE && i < row_count; i += BLOCK_SIZE) {
                int64_t row = i < row_count - BLOCK_SIZE ? i : row_count - BLOCK_SIZE;
                transpose_block(target + row * target_stride + column, target_stride,
                                source + column * source_stride + row, source_stride);
            }
        }
    }
}
