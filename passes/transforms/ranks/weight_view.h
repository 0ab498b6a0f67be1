// Slices and concatenations of weights that are never materialized. A view is an ordinary Literal whose blob
// is read, on demand, from the blobs of its operands. Views may be nested, and must not be committed.
#pragma once

#include "ir/literal.h"

// Returns weights in `arena` that can read both views and the payloads of `underlying`. They store nothing.
Weights *weight_view_create_weights(Arena *arena, const Weights *underlying);
// Returns the range [start, start + size) of `literal` on `axis`, or nullptr unless it starts and ends at
// byte boundaries. `weights` is a result of weight_view_create_weights(), and owns the view.
const Literal *weight_view_slice(Weights *weights, const Literal *literal, int axis, int64_t start,
                                 int64_t size);
// Returns the concatenation of `count` literals on `axis`, or nullptr if their types are incompatible or they
// do not meet at byte boundaries.
const Literal *weight_view_concat(Weights *weights, const Literal *const *literals, size_t count, int axis);
