// The bin width is a power of two, and the histogram starts at a multiple of it. When the range grows, whole
// bins therefore merge, and the result does not depend on the order of the samples.
#include "compare/accumulator.h"

#include <math.h>

constexpr int MAX_CHANNEL_COUNT = 1 << 16;
// The finest bins, relative to the largest magnitude, and absolutely.
constexpr int MAX_RESOLUTION_BITS = 40;
constexpr int MIN_BIN_EXPONENT = -1000;

static inline double get_element(const RuntimeTensor *tensor, int64_t index) {
    DType dtype = tensor->type->dtype;
    return dtype == DT_FLOAT32 ? ((const float *)tensor->data.data)[index]
                               : element_get_double(dtype, tensor->data.data, index);
}

static void add_to_range(TensorStatistics *totals, const RuntimeTensor *tensor, int64_t count) {
    double min = totals->element_count ? totals->min : INFINITY,
           max = totals->element_count ? totals->max : -INFINITY;
    int64_t finite_count = 0, zero_count = 0;
    for (int64_t i = 0; i < count; i++) {
        double value = get_element(tensor, i);
        if (!isfinite(value)) continue;
        min = MIN(min, value);
        max = MAX(max, value);
        finite_count++;
        zero_count += value == 0;
    }
    totals->element_count += finite_count;
    totals->non_finite_count += count - finite_count;
    totals->zero_count += zero_count;
    if (!finite_count) return;
    totals->min = min;
    totals->max = max;
}

// Makes the bins cover the current range.
static void rescale_histogram(TensorAccumulator *accumulator) {
    TensorStatistics *totals = &accumulator->totals;
    double magnitude = fmax(fabs(totals->min), fabs(totals->max));
    int exponent =
        magnitude ? MAX(ilogb(magnitude) - MAX_RESOLUTION_BITS, MIN_BIN_EXPONENT) : MIN_BIN_EXPONENT;
    double width = fmax(totals->bin_width, ldexp(1, exponent));
    while (floor(totals->max / width) - floor(totals->min / width) >= HISTOGRAM_BIN_COUNT) width *= 2;
    double first_bin = floor(totals->min / width);
    float merged[HISTOGRAM_BIN_COUNT] = {};
    for (int bin = 0; bin < HISTOGRAM_BIN_COUNT; bin++) {
        if (!accumulator->histogram[bin]) continue;
        double target =
            floor((totals->histogram_start + (bin + 0.5) * totals->bin_width) / width) - first_bin;
        merged[(int)fmin(fmax(target, 0), HISTOGRAM_BIN_COUNT - 1)] += accumulator->histogram[bin];
    }
    memcpy(accumulator->histogram, merged, sizeof merged);
    totals->histogram_start = first_bin * width;
    totals->bin_width = width;
}

static void add_to_histogram(TensorAccumulator *accumulator, const RuntimeTensor *tensor, int64_t count) {
    rescale_histogram(accumulator);
    // A float would stop counting single elements at 2^24.
    int64_t counts[HISTOGRAM_BIN_COUNT] = {};
    double scale = 1 / accumulator->totals.bin_width, first_bin = floor(accumulator->totals.min * scale);
    for (int64_t i = 0; i < count; i++) {
        double value = get_element(tensor, i);
        if (!isfinite(value)) continue;
        int bin = (int)(value * scale - first_bin);
        counts[MIN(bin, HISTOGRAM_BIN_COUNT - 1)] += value != 0;
    }
    for (int bin = 0; bin < HISTOGRAM_BIN_COUNT; bin++) accumulator->histogram[bin] += (float)counts[bin];
}

static void add_to_channels(Arena *arena, ChannelSums *channels, const RuntimeTensor *tensor, int axis) {
    const Type *type = tensor->type;
    int64_t channel_count = axis >= 0 && axis < type->rank ? type->dims[axis].size : -1, stride = 1;
    if (!channels->channel_count && channel_count > 0 && channel_count <= MAX_CHANNEL_COUNT) {
        channels->channel_count = channel_count;
        channels->sums = NEW_ARRAY(arena, double, 2 * channel_count);
    }
    if (channels->channel_count != channel_count) channels->channel_count = -1;
    if (channels->channel_count < 0 || channel_count <= 0) return;
    for (int i = axis + 1; i < type->rank; i++) stride *= type->dims[i].size;
    int64_t count = type_count_elements(type);
    for (int64_t index = 0; index < count;) {
        for (double *sums = channels->sums; sums < channels->sums + 2 * channel_count; sums += 2) {
            double sum = 0, square_sum = 0;
            for (int64_t end = index + stride; index < end; index++) {
                double value = get_element(tensor, index);
                if (!isfinite(value)) continue;
                sum += value;
                square_sum += value * value;
            }
            sums[0] += sum;
            sums[1] += square_sum;
        }
    }
    channels->slice_size += count / channel_count;
}

void accumulator_add_value(Arena *arena, TensorAccumulator *accumulator, const RuntimeValue *value) {
    int64_t bytes = 0;
    EACH (tensor, value->tensors) {
        int64_t count = type_count_elements(tensor->type);
        bytes += (int64_t)tensor->data.size;
        if (!dtype_is_numeric(tensor->type->dtype)) continue;
        add_to_range(&accumulator->totals, tensor, count);
        if (!dtype_is_float(tensor->type->dtype)) continue;
        if (!accumulator->histogram) accumulator->histogram = NEW_ARRAY(arena, float, HISTOGRAM_BIN_COUNT);
        add_to_histogram(accumulator, tensor, count);
        if (!count) continue;
        add_to_channels(arena, &accumulator->second_axis, tensor, 1);
        add_to_channels(arena, &accumulator->last_axis, tensor, tensor->type->rank - 1);
    }
    accumulator->max_bytes = MAX(accumulator->max_bytes, bytes);
}

static ChannelMoments compute_moments(Arena *arena, const ChannelSums *channels) {
    int64_t count = channels->channel_count;
    if (count <= 0) return (ChannelMoments){};
    float *moments = NEW_ARRAY(arena, float, 2 * count);
    for (int64_t i = 0; i < count; i++) {
        moments[i] = (float)(channels->sums[2 * i] / (double)channels->slice_size);
        moments[count + i] = (float)(channels->sums[2 * i + 1] / (double)channels->slice_size);
    }
    return (ChannelMoments){count, moments, moments + count};
}

TensorMeasurement accumulator_get_result(Arena *arena, const TensorAccumulator *accumulator) {
    TensorMeasurement result = {.statistics = accumulator->totals, .max_bytes = accumulator->max_bytes};
    result.statistics.histogram = accumulator->histogram;
    result.statistics.second_axis = compute_moments(arena, &accumulator->second_axis);
    result.statistics.last_axis = compute_moments(arena, &accumulator->last_axis);
    return result;
}
