// The loops work on bit patterns and have no branches, so that the compiler vectorises them for any target.
#include "transforms/precision/elements.h"

#include <float.h>
#include <string.h>

// The buffers of one block fit in the level 2 cache.
constexpr size_t BLOCK_ELEMENTS = 1 << 15;

constexpr int32_t MAGNITUDE_MASK = 0x7fffffff;
constexpr int32_t FLOAT32_INFINITY = 0x7f800000;
constexpr int32_t EXPONENT_BIAS_DIFFERENCE = (127 - 15) << 23;
// These are bit patterns of float32.
constexpr int32_t FLOAT16_MAX = 0x477fe000;
constexpr int32_t FLOAT16_MIN_NORMAL = 0x38800000;
constexpr int32_t BFLOAT16_MAX = 0x7f7f0000;

static inline float float_from_bits(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline int32_t float_to_bits(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline int32_t select_bits(bool condition, int32_t if_true, int32_t if_false) {
    return if_false ^ ((if_true ^ if_false) & -(int32_t)condition);
}

double precision_get_max_finite(DType dtype) {
    return dtype == DT_FLOAT32 ? FLT_MAX : float_from_bits(dtype == DT_FLOAT16 ? FLOAT16_MAX : BFLOAT16_MAX);
}

double precision_get_min_normal(DType dtype) {
    return dtype == DT_FLOAT16 ? float_from_bits(FLOAT16_MIN_NORMAL) : FLT_MIN;
}

static void decode_float16(const uint16_t *restrict source, uint32_t *restrict destination, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int32_t magnitude = source[i] & 0x7fff, normal = (magnitude << 13) + EXPONENT_BIAS_DIFFERENCE;
        int32_t bits = select_bits(magnitude < 0x400, float_to_bits((float)magnitude * 0x1p-24F), normal);
        bits |= select_bits(magnitude >= 0x7c00, FLOAT32_INFINITY, 0);
        destination[i] = (uint32_t)bits | (uint32_t)(source[i] & 0x8000) << 16;
    }
}

static void decode_bfloat16(const uint16_t *restrict source, uint32_t *restrict destination, size_t count) {
    for (size_t i = 0; i < count; i++) destination[i] = (uint32_t)source[i] << 16;
}

static void encode_float16(const uint32_t *restrict source, uint16_t *restrict destination, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int32_t magnitude = (int32_t)(source[i] & MAGNITUDE_MASK), clamped = MIN(magnitude, FLOAT16_MAX);
        int32_t normal = (clamped - EXPONENT_BIAS_DIFFERENCE + 0xfff + (clamped >> 13 & 1)) >> 13;
        // The last bit of 0.5 is the smallest subnormal float16, so the addition does the rounding.
        int32_t subnormal = float_to_bits(float_from_bits(clamped) + 0.5F) - float_to_bits(0.5F);
        int32_t bits = select_bits(clamped < FLOAT16_MIN_NORMAL, subnormal, normal);
        bits = select_bits(magnitude >= FLOAT32_INFINITY, 0x7c00 | (magnitude > FLOAT32_INFINITY) << 9, bits);
        destination[i] = (uint16_t)((uint32_t)bits | (source[i] >> 16 & 0x8000));
    }
}

static void encode_bfloat16(const uint32_t *restrict source, uint16_t *restrict destination, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int32_t magnitude = (int32_t)(source[i] & MAGNITUDE_MASK), clamped = MIN(magnitude, BFLOAT16_MAX);
        int32_t bits = (clamped + 0x7fff + (clamped >> 16 & 1)) >> 16;
        bits = select_bits(magnitude >= FLOAT32_INFINITY, 0x7f80 | (magnitude > FLOAT32_INFINITY) << 6, bits);
        destination[i] = (uint16_t)((uint32_t)bits | (source[i] >> 16 & 0x8000));
    }
}

// Reads a literal as float32, block by block.
typedef struct {
    Weights *weights;
    const Literal *literal;
    size_t position;  // the index of the next element
    uint32_t *block;  // the elements of the last block
    uint16_t *narrow; // a buffer for a block of 16-bit elements
} BlockReader;

static BlockReader create_reader(Weights *weights, const Literal *literal, Arena *scratch) {
    size_t capacity = MIN((size_t)literal->count, BLOCK_ELEMENTS);
    return (BlockReader){.weights = weights,
                         .literal = literal,
                         .block = arena_alloc_raw(scratch, capacity * sizeof(uint32_t)),
                         .narrow = arena_alloc_raw(scratch, capacity * sizeof(uint16_t))};
}

// Reads at most `max_count` elements into `reader->block`, and returns their number.
static size_t read_block(BlockReader *reader, size_t max_count) {
    const Literal *literal = reader->literal;
    size_t count = MIN((size_t)literal->count - reader->position, MIN(max_count, BLOCK_ELEMENTS));
    if (!count) return 0;
    cancellation_check();
    if (literal->dtype == DT_FLOAT32) {
        blob_read(reader->weights, literal->blob, reader->position * 4, reader->block, count * 4);
    } else {
        blob_read(reader->weights, literal->blob, reader->position * 2, reader->narrow, count * 2);
        (literal->dtype == DT_FLOAT16 ? decode_float16 : decode_bfloat16)(reader->narrow, reader->block,
                                                                          count);
    }
    reader->position += count;
    return count;
}

double precision_find_max_magnitude(Weights *weights, const Literal *literal, Arena *scratch) {
    BlockReader reader = create_reader(weights, literal, scratch);
    int32_t largest = 0;
    for (size_t count; (count = read_block(&reader, BLOCK_ELEMENTS));) {
        for (size_t i = 0; i < count; i++) {
            int32_t magnitude = (int32_t)(reader.block[i] & MAGNITUDE_MASK);
            int32_t finite = select_bits(magnitude < FLOAT32_INFINITY, magnitude, 0);
            largest = MAX(largest, finite);
        }
    }
    return float_from_bits(largest);
}

typedef struct {
    InputStream stream;
    BlockReader reader;
    DType dtype; // of the stream's elements
} ConversionStream;

// blob_from_stream() requests whole elements, since it reads a payload or a chunk.
static size_t read_converted_elements(InputStream *stream, void *destination, size_t size) {
    ConversionStream *self = (ConversionStream *)stream;
    size_t element_size = (size_t)dtype_get_bit_width(self->dtype) / 8;
    size_t count = read_block(&self->reader, size / element_size);
    if (self->dtype == DT_FLOAT32)
        memcpy(destination, self->reader.block, count * element_size);
    else
        (self->dtype == DT_FLOAT16 ? encode_float16 : encode_bfloat16)(self->reader.block, destination,
                                                                       count);
    return count * element_size;
}

const Literal *precision_convert_literal(Weights *weights, const Literal *literal, DType dtype,
                                         Arena *scratch) {
    if (literal->dtype == dtype) return literal;
    ConversionStream source = {
        .stream = {.read = read_converted_elements, .size = dtype_count_bytes(dtype, literal->count)},
        .reader = create_reader(weights, literal, scratch),
        .dtype = dtype};
    Literal *converted = CLONE(weights->arena, literal, 1);
    converted->dtype = dtype;
    converted->blob = blob_from_stream(weights, &source.stream, (size_t)source.stream.size);
    return converted;
}
