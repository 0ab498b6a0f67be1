// Limits on the constants that a rule may move into or out of a layer's weights and bias. Within them,
// reordering the layer's products and sums changes its result only by rounding.
#pragma once

#include "ir/dtype.h"

// Returns the number of significant bits of the float `dtype`.
[[nodiscard]] int weight_range_get_precision(DType dtype);

// Returns the largest absolute value of `count` elements of the float `dtype`, 0 if there is none, or NaN if
// one of them is NaN.
[[nodiscard]] double weight_range_get_max(DType dtype, const void *values, int64_t count);

// Returns whether weights whose largest absolute value is `max_weight` are far from overflow and underflow.
[[nodiscard]] bool weight_range_is_moderate(DType dtype, double max_weight);

// Returns whether adding `bias` rounds away a significant part of a product of the order of `magnitude`.
// Models do this on purpose: (x + 1.5*2^23) - 1.5*2^23 rounds x to an integer.
[[nodiscard]] bool weight_range_is_bias_dominant(DType dtype, double bias, double magnitude);
