// Accumulates the TensorStatistics of one tensor over any number of samples, in constant memory. A zeroed
// accumulator is empty.
#pragma once

#include "manager/measurements.h"
#include "runtime/onnxruntime/runtime.h"

typedef struct {
    int64_t channel_count; // 0 before the first sample, and -1 once the axis has proved unusable
    int64_t slice_size;    // the elements of one channel in all samples
    double *sums;          // by channel: the sum, then the sum of the squares
} ChannelSums;

typedef struct {
    TensorStatistics totals; // without the histogram and the moments
    int64_t max_bytes;       // the largest size in any sample
    float *histogram;        // nullptr until a floating-point sample has been added
    ChannelSums second_axis, last_axis;
} TensorAccumulator;

// Adds one sample. `arena` owns the accumulator's arrays.
void accumulator_add_value(Arena *arena, TensorAccumulator *accumulator, const RuntimeValue *value);
// Returns the result, without `node` and `port`. It refers to the accumulator and to `arena`.
TensorMeasurement accumulator_get_result(Arena *arena, const TensorAccumulator *accumulator);
