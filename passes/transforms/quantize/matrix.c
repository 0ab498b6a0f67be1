#include "transforms/quantize/matrix.h"

#include "transforms/quantize/tile.h"

#include <math.h>

// A panel of columns takes one read for each row, so it is larger than a panel of rows.
constexpr size_t ROW_PANEL_BYTES = 1 << 20;
constexpr size_t COLUMN_PANEL_BYTES = 64 << 20;
// A measured variance is shrunk towards the mean square of all inputs, as if by this many more samples, and
// is at least this fraction of it. Both limit overfitting to the profile.
constexpr double PRIOR_SAMPLE_COUNT = 8;
constexpr double VARIANCE_FLOOR = 0.05;

// Produces the encoded channels in order, one tile at a time.
typedef struct {
    InputStream stream;
    Weights *weights;
    const MatrixRequest *request;
    QuantizedMatrix *result;
    size_t depth, block_size;                        // the elements of a channel and of a block
    size_t channel_bytes;                            // the size of an encoded channel
    size_t next_channel;                             // the first channel of the next tile
    char *panel;                                     // channels of the weight, in its layout and dtype
    size_t panel_start, panel_count, panel_capacity; // in channels
    float (*tile)[TILE_LANES];                       // `depth` rows
    int8_t (*codes)[TILE_LANES];                     // whole blocks of rows; the padding is 0
    TileInput *inputs;                               // `depth` items, for the current group
    uint8_t *encoded;                                // the channels of the last tile
    size_t encoded_size, encoded_offset;             // the bytes of `encoded`, and those that were read
} Encoder;

// Returns the James-Stein factor for the means of the `count` inputs from `start`: the fraction of their
// energy that is not sampling noise.
static double compute_mean_shrinkage(const MatrixRequest *request, size_t start, size_t count) {
    double squared_means = 0, mean_squares = 0;
    for (size_t i = start; i < start + count; i++) {
        squared_means += (double)request->moments.means[i] * request->moments.means[i];
        mean_squares += request->moments.mean_squares[i];
    }
    double noise = fmax(mean_squares - squared_means, 0) / (request->sample_count - 1);
    return request->sample_count > 1 && squared_means > noise ? 1 - noise / squared_means : 0;
}

static void compute_inputs(Encoder *encoder, size_t group) {
    const MatrixRequest *request = encoder->request;
    size_t count = (size_t)request->moments.count / request->group_count, start = group * count;
    double mean_square = 0;
    for (size_t i = 0; i < count; i++)
        mean_square += request->moments.mean_squares[start + i] / (double)count;
    if (!(mean_square > 1e-30 && mean_square < 1e30) || encoder->depth % count) {
        for (size_t row = 0; row < encoder->depth; row++) encoder->inputs[row] = (TileInput){.variance = 1};
        return;
    }
    double prior = PRIOR_SAMPLE_COUNT / (PRIOR_SAMPLE_COUNT + request->sample_count), remaining = 1;
    double shrinkage = compute_mean_shrinkage(request, start, count);
    for (size_t row = encoder->depth; row--;) {
        size_t index = start + row / (encoder->depth / count);
        double mean = shrinkage * request->moments.means[index];
        double variance = fmax(request->moments.mean_squares[index] - mean * mean, 0);
        variance = (1 - prior) * variance + (prior + VARIANCE_FLOOR) * mean_square;
        // The least-squares share of this row, when it and the later rows cancel a bias together.
        remaining += mean * mean / variance;
        encoder->inputs[row] = (TileInput){.variance = (float)(variance / mean_square),
                                           .mean = (float)mean,
                                           .gain = (float)(mean / variance / remaining)};
    }
}

static void read_panel(Encoder *encoder) {
    const Literal *literal = encoder->request->literal;
    size_t total = encoder->result->channel_count, start = encoder->next_channel;
    size_t count = MIN(encoder->panel_capacity, total - start);
    size_t size = (size_t)dtype_count_bytes(literal->dtype, 1);
    encoder->panel_start = start;
    encoder->panel_count = count;
    if (encoder->request->is_channel_major || count == total) {
        size *= encoder->depth;
        blob_read(encoder->weights, literal->blob, start * size, encoder->panel, count * size);
        return;
    }
    for (size_t row = 0; row < encoder->depth; row++) {
        cancellation_check();
        blob_read(encoder->weights, literal->blob, (row * total + start) * size,
                  encoder->panel + row * count * size, count * size);
    }
}

static void load_tile(Encoder *encoder, size_t lane_count) {
    bool is_channel_major = encoder->request->is_channel_major;
    size_t lane_stride = is_channel_major ? encoder->depth : 1;
    size_t row_stride = is_channel_major ? 1 : encoder->panel_count;
    size_t start = (encoder->next_channel - encoder->panel_start) * lane_stride;
    DType dtype = encoder->request->literal->dtype;
    const float *elements = (const float *)encoder->panel;
    if (lane_count < TILE_LANES) memset(encoder->tile, 0, encoder->depth * sizeof *encoder->tile);
    for (size_t row = 0; row < encoder->depth; row++, start += row_stride) {
        float *lanes = encoder->tile[row];
        if (dtype != DT_FLOAT32)
            for (size_t lane = 0; lane < lane_count; lane++)
                lanes[lane] =
                    (float)element_get_double(dtype, elements, (int64_t)(start + lane * lane_stride));
        else if (is_channel_major)
            for (size_t lane = 0; lane < lane_count; lane++)
                lanes[lane] = elements[start + lane * lane_stride];
        else
            memcpy(lanes, elements + start, lane_count * sizeof(float));
    }
}

// Returns the scale that is stored for `channel` instead of `scale`.
static float constrain_scale(const MatrixRequest *request, size_t channel, float scale) {
    if (request->min_scales) scale = fmaxf(scale, request->min_scales[channel]);
    if (request->literal->dtype == DT_FLOAT32) return scale;
    uint16_t rounded;
    element_set_double(DT_FLOAT16, &rounded, 0, scale);
    return (float)element_get_double(DT_FLOAT16, &rounded, 0);
}

static bool quantize_tile(Encoder *encoder, size_t lane_count) {
    const MatrixRequest *request = encoder->request;
    QuantizedMatrix *result = encoder->result;
    int max_code = request->bits == 4 ? 7 : INT8_MAX;
    float scales[TILE_LANES], biases[TILE_LANES] = {};
    for (size_t index = 0; index < result->block_count; index++) {
        size_t row = index * encoder->block_size;
        TileBlock block = {.weights = encoder->tile + row,
                           .inputs = encoder->inputs + row,
                           .row_count = MIN(encoder->block_size, encoder->depth - row),
                           .min_code = -max_code - (request->bits == 4),
                           .max_code = max_code};
        if (!tile_choose_scales(&block, scales)) return false;
        for (size_t lane = 0; lane < lane_count; lane++) {
            size_t channel = encoder->next_channel + lane;
            scales[lane] = constrain_scale(request, channel, scales[lane]);
            result->scales[channel * result->block_count + index] = scales[lane];
        }
        tile_round_weights(&block, scales, biases, encoder->codes + row);
    }
    memcpy(result->biases + encoder->next_channel, biases, lane_count * sizeof(float));
    return true;
}

static void pack_tile(Encoder *encoder, size_t lane_count) {
    int offset = encoder->request->encoding == ENCODING_INT8 ? 0 : UINT8_ZERO_POINT;
    size_t size = encoder->channel_bytes;
    int8_t (*restrict codes)[TILE_LANES] = encoder->codes;
    for (size_t lane = 0; lane < lane_count; lane++) {
        uint8_t *restrict bytes = encoder->encoded + lane * size;
        if (encoder->request->bits == 4)
            for (size_t i = 0; i < size; i++)
                bytes[i] = (uint8_t)((codes[2 * i][lane] + 8) | (codes[2 * i + 1][lane] + 8) << 4);
        else
            for (size_t i = 0; i < size; i++) bytes[i] = (uint8_t)(codes[i][lane] + offset);
    }
    encoder->encoded_size = lane_count * size;
    encoder->encoded_offset = 0;
}

// Encodes the next tile, which lies within one panel and one group.
static bool encode_tile(Encoder *encoder) {
    cancellation_check();
    size_t channel = encoder->next_channel;
    size_t group_size = encoder->result->channel_count / encoder->request->group_count;
    if (channel == encoder->panel_start + encoder->panel_count) read_panel(encoder);
    if (channel % group_size == 0) compute_inputs(encoder, channel / group_size);
    size_t lane_count = MIN(TILE_LANES, encoder->panel_start + encoder->panel_count - channel);
    lane_count = MIN(lane_count, group_size - channel % group_size);
    load_tile(encoder, lane_count);
    if (!quantize_tile(encoder, lane_count)) return false;
    pack_tile(encoder, lane_count);
    encoder->next_channel += lane_count;
    return true;
}

static size_t read_encoded_bytes(InputStream *stream, void *destination, size_t size) {
    Encoder *encoder = (Encoder *)stream;
    if (encoder->encoded_offset == encoder->encoded_size &&
        (encoder->next_channel == encoder->result->channel_count || !encode_tile(encoder)))
        return 0;
    size = MIN(size, encoder->encoded_size - encoder->encoded_offset);
    memcpy(destination, encoder->encoded + encoder->encoded_offset, size);
    encoder->encoded_offset += size;
    return size;
}

// Returns the integers with the channels on axis 1, or nullptr. Its first row needs every channel, so this
// layout is assembled in memory.
static Blob *encode_columns(Encoder *encoder, Arena *scratch) {
    size_t total = encoder->result->channel_count, depth = encoder->depth;
    uint8_t *bytes = arena_alloc_raw(scratch, total * depth);
    for (size_t start = 0; start < total; start = encoder->next_channel) {
        if (!encode_tile(encoder)) return nullptr;
        for (size_t row = 0; row < depth; row++)
            for (size_t lane = 0; lane < encoder->next_channel - start; lane++)
                bytes[row * total + start + lane] = encoder->encoded[lane * depth + row];
    }
    return blob_from_bytes(encoder->weights, (Bytes){(const char *)bytes, total * depth});
}

static Encoder create_encoder(Weights *weights, const MatrixRequest *request, Arena *scratch,
                              QuantizedMatrix *result) {
    const Literal *literal = request->literal;
    size_t channel_count = (size_t)literal->dims[!request->is_channel_major];
    size_t depth = (size_t)literal->count / channel_count, source_bytes = literal->blob->size / channel_count;
    size_t block_size = request->encoding == ENCODING_BLOCKS ? request->block_size : depth;
    size_t block_count = (depth + block_size - 1) / block_size;
    size_t channel_bytes = block_count * block_size * (size_t)request->bits / 8;
    size_t capacity = (request->is_channel_major ? ROW_PANEL_BYTES : COLUMN_PANEL_BYTES) / source_bytes;
    capacity = MIN(channel_count, MAX(capacity / TILE_LANES, 1) * TILE_LANES);
    *result = (QuantizedMatrix){.scales = arena_alloc(scratch, channel_count * block_count, sizeof(float)),
                                .biases = NEW_ARRAY(scratch, float, channel_count),
                                .channel_count = channel_count,
                                .block_count = block_count};
    return (Encoder){.stream = {.read = read_encoded_bytes, .size = (int64_t)(channel_count * channel_bytes)},
                     .weights = weights,
                     .request = request,
                     .result = result,
                     .depth = depth,
                     .block_size = block_size,
                     .channel_bytes = channel_bytes,
                     .panel = arena_alloc_raw(scratch, capacity * source_bytes),
                     .panel_capacity = capacity,
                     .tile = arena_alloc_raw(scratch, depth * TILE_LANES * sizeof(float)),
                     .codes = arena_alloc(scratch, block_count * block_size, TILE_LANES),
                     .inputs = NEW_ARRAY(scratch, TileInput, depth),
                     .encoded = arena_alloc_raw(scratch, TILE_LANES * channel_bytes)};
}

bool matrix_quantize(Weights *weights, const MatrixRequest *request, Arena *scratch,
                     QuantizedMatrix *result) {
    Encoder encoder = create_encoder(weights, request, scratch, result);
    Literal codes = {.dtype = request->encoding == ENCODING_INT8 ? DT_INT8 : DT_UINT8,
                     .rank = request->literal->rank,
                     .dims = request->literal->dims,
                     .count = encoder.stream.size};
    int64_t channel_count = (int64_t)result->channel_count;
    int64_t block_dims[] = {channel_count, (int64_t)result->block_count,
                            (int64_t)(encoder.channel_bytes / result->block_count)};
    int64_t column_dims[] = {(int64_t)encoder.depth, channel_count};
    bool has_columns =
        request->encoding != ENCODING_BLOCKS && (!request->is_channel_major || request->transposes);
    if (request->encoding == ENCODING_BLOCKS) {
        codes.rank = 3;
        codes.dims = block_dims;
    }
    if (has_columns) codes.dims = column_dims;
    codes.dims = CLONE(weights->arena, codes.dims, codes.rank);
    codes.blob = has_columns ? encode_columns(&encoder, scratch)
                             : blob_from_stream(weights, &encoder.stream, (size_t)encoder.stream.size);
    result->codes = CLONE(weights->arena, &codes, 1);
    return codes.blob;
}
