// Combines the biases and masks of an attention into one additive mask, and preserves the result of a fully
// masked row.
//
// A row whose mask is the lowest finite value everywhere has a uniform Softmax, and one with -inf has NaN.
// The Attention of ONNX Runtime 1.24 agrees, but that of 1.31 returns zeros for both.
#pragma once

#include "transforms/attention/pattern.h"

// Inclusive bounds of the elements of a tensor.
typedef struct {
    double low, high; // infinite if unknown
} ValueRange;

// Returns the lowest finite value of float32 or float16.
double attention_get_lowest(DType dtype);
// Returns bounds of the elements of `value`.
ValueRange attention_compute_range(Rewriter *rewriter, Value *value);

// Returns the sum of the masks and biases of `pattern`, which must have one. If the pattern has views,
// `score_shape` is the shape of Q·Kᵀ and of the result.
Value *attention_emit_mask(const Emitter *emitter, const AttentionPattern *pattern, Value *score_shape);
// Returns whether each row of `mask` is below `threshold` everywhere. The last axis has size 1.
Value *attention_emit_masked_rows(const Emitter *emitter, Value *mask, double threshold);
// Returns whether a row of `mask` may be below `threshold` everywhere.
bool attention_may_mask_row(Rewriter *rewriter, Value *mask, double threshold);
// Returns a mask with the same Softmax as `mask`, for which no runtime returns zeros. If `keeps_nan` is
// false, the result of a row of -inf is unspecified.
Value *attention_emit_portable_mask(const Emitter *emitter, Value *mask, bool keeps_nan);
