// Each list is a 32-bit count and its items. All numbers are little-endian, as on every supported machine.
#include "compare/measurement_codec.h"

constexpr int BITMAP_SIZE = HISTOGRAM_BIN_COUNT / 8;

// It is followed by a bitmap of the non-empty bins and their counts, if it has a histogram, and by the
// moments.
typedef struct {
    uint32_t node, port;
    int64_t element_count, non_finite_count, zero_count, max_bytes;
    double min, max, histogram_start;
    double bin_width; // 0 without a histogram
    uint32_t channel_counts[2];
} TensorHeader;

static void encode_count(Buffer *out, size_t count) {
    buffer_append(out, &(uint32_t){(uint32_t)count}, sizeof(uint32_t));
}

static void encode_histogram(Buffer *out, const float *histogram) {
    uint8_t bitmap[BITMAP_SIZE] = {};
    for (int bin = 0; bin < HISTOGRAM_BIN_COUNT; bin++)
        bitmap[bin / 8] |= (uint8_t)((histogram[bin] > 0) << bin % 8);
    buffer_append(out, bitmap, sizeof bitmap);
    for (int bin = 0; bin < HISTOGRAM_BIN_COUNT; bin++)
        if (histogram[bin] > 0) buffer_append(out, &histogram[bin], sizeof(float));
}

static void encode_moments(Buffer *out, const ChannelMoments *moments) {
    buffer_append(out, moments->means, (size_t)moments->count * sizeof(float));
    buffer_append(out, moments->mean_squares, (size_t)moments->count * sizeof(float));
}

static void encode_tensor(Buffer *out, const TensorMeasurement *tensor) {
    const TensorStatistics *statistics = &tensor->statistics;
    TensorHeader header = {
        .node = tensor->node,
        .port = tensor->port,
        .element_count = statistics->element_count,
        .non_finite_count = statistics->non_finite_count,
        .zero_count = statistics->zero_count,
        .max_bytes = tensor->max_bytes,
        .min = statistics->min,
        .max = statistics->max,
        .histogram_start = statistics->histogram_start,
        .bin_width = statistics->histogram ? statistics->bin_width : 0,
        .channel_counts = {(uint32_t)statistics->second_axis.count, (uint32_t)statistics->last_axis.count}};
    buffer_append(out, &header, sizeof header);
    if (statistics->histogram) encode_histogram(out, statistics->histogram);
    encode_moments(out, &statistics->second_axis);
    encode_moments(out, &statistics->last_axis);
}

void measurement_codec_encode(const Measurements *measurements, Buffer *out) {
    size_t used_count = 0;
    EACH (tensor, measurements->tensors) used_count += tensor->is_used;
    encode_count(out, used_count);
    EACH (tensor, measurements->tensors)
        if (tensor->is_used) encode_tensor(out, tensor);
    encode_count(out, measurements->durations.count);
    EACH (duration, measurements->durations) {
        buffer_append(out, &duration->node, sizeof duration->node);
        buffer_append(out, &duration->duration_us, sizeof duration->duration_us);
    }
    encode_count(out, measurements->kept_nodes.count);
    buffer_append(out, measurements->kept_nodes.items, measurements->kept_nodes.count * sizeof(uint32_t));
}

// Advances `rest` by `size` bytes, which are copied to `destination` unless that is nullptr. Returns false if
// there are fewer.
static bool read_bytes(Bytes *rest, void *destination, size_t size) {
    MATCH(size <= rest->size);
    if (destination) memcpy(destination, rest->data, size);
    *rest = (Bytes){rest->data + size, rest->size - size};
    return true;
}

// `histogram` may be nullptr.
static bool decode_histogram(Bytes *rest, float *histogram) {
    uint8_t bitmap[BITMAP_SIZE];
    MATCH(read_bytes(rest, bitmap, sizeof bitmap));
    for (int bin = 0; bin < HISTOGRAM_BIN_COUNT; bin++)
        if (bitmap[bin / 8] >> bin % 8 & 1)
            MATCH(read_bytes(rest, histogram ? &histogram[bin] : nullptr, sizeof(float)));
    return true;
}

static bool decode_moments(Bytes *rest, uint32_t count, unsigned needs, ChannelMoments *moments) {
    const float *means = (const float *)rest->data;
    MATCH(read_bytes(rest, nullptr, 2 * sizeof(float) * count));
    if (count && needs & MEASURE_CHANNELS) *moments = (ChannelMoments){count, means, means + count};
    return true;
}

static bool decode_tensor(Bytes *rest, unsigned needs, Measurements *measurements) {
    TensorHeader header;
    MATCH(read_bytes(rest, &header, sizeof header));
    TensorStatistics statistics = {.element_count = header.element_count,
                                   .non_finite_count = header.non_finite_count,
                                   .zero_count = header.zero_count,
                                   .min = header.min,
                                   .max = header.max};
    float *histogram = nullptr;
    if (header.bin_width && needs & MEASURE_HISTOGRAMS) {
        statistics.histogram = histogram = NEW_ARRAY(measurements->arena, float, HISTOGRAM_BIN_COUNT);
        statistics.histogram_start = header.histogram_start;
        statistics.bin_width = header.bin_width;
    }
    MATCH(!header.bin_width || decode_histogram(rest, histogram));
    MATCH(decode_moments(rest, header.channel_counts[0], needs, &statistics.second_axis) &&
          decode_moments(rest, header.channel_counts[1], needs, &statistics.last_axis));
    if (needs & (MEASURE_RANGES | MEASURE_HISTOGRAMS | MEASURE_CHANNELS))
        PUSH(measurements->arena, measurements->tensors,
             (TensorMeasurement){.node = header.node,
                                 .port = header.port,
                                 .statistics = statistics,
                                 .max_bytes = header.max_bytes});
    return true;
}

static bool decode_lists(Bytes rest, unsigned needs, Measurements *measurements) {
    uint32_t count;
    MATCH(read_bytes(&rest, &count, sizeof count));
    while (count--) MATCH(decode_tensor(&rest, needs, measurements));
    MATCH(read_bytes(&rest, &count, sizeof count));
    for (NodeMeasurement duration; count--;) {
        MATCH(read_bytes(&rest, &duration.node, sizeof duration.node) &&
              read_bytes(&rest, &duration.duration_us, sizeof duration.duration_us));
        if (needs & MEASURE_DURATIONS) PUSH(measurements->arena, measurements->durations, duration);
    }
    MATCH(read_bytes(&rest, &count, sizeof count));
    for (uint32_t id; count--;) {
        MATCH(read_bytes(&rest, &id, sizeof id));
        PUSH(measurements->arena, measurements->kept_nodes, id);
    }
    return !rest.size;
}

bool measurement_codec_decode(Arena *arena, Bytes bytes, unsigned needs, Measurements *measurements,
                              Error *error) {
    *measurements = (Measurements){.arena = arena};
    if (!decode_lists(bytes, needs, measurements))
        return fail(error, ERROR_UNPROCESSABLE,
                    "the stored measurements (%zu bytes) are malformed; run check", bytes.size);
    measurements_sort(measurements);
    return true;
}
