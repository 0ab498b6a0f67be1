// The binary form of Measurements, in which a profile stores its statistics and a version what its pass read.
#pragma once

#include "manager/measurements.h"

constexpr unsigned MEASURE_EVERYTHING =
    MEASURE_RANGES | MEASURE_HISTOGRAMS | MEASURE_CHANNELS | MEASURE_DURATIONS;

// Appends the tensors that have `is_used`, the durations and the kept nodes.
void measurement_codec_encode(const Measurements *measurements, Buffer *out);
// Decodes `bytes`, which must be aligned for a float and outlive the result. Omits the parts that the
// MeasurementFlag bits in `needs` do not request.
[[nodiscard]] bool measurement_codec_decode(Arena *arena, Bytes bytes, unsigned needs,
                                            Measurements *measurements, Error *error);
