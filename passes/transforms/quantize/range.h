// Chooses the uint8 grid of an activation from its histogram.
#pragma once

#include "manager/measurements.h"

// An element is `(integer - zero_point) * scale`.
typedef struct {
    float scale;        // greater than 0
    uint8_t zero_point; // the integer that represents 0
} ActivationGrid;

// Finds the range of `value` with the least sum of rounding error and clipping error, and returns the grid
// for `headroom` times that range, within the bounds that its operator guarantees. `statistics` needs a
// histogram.
ActivationGrid range_choose_grid(Value *value, const TensorStatistics *statistics, double headroom);
