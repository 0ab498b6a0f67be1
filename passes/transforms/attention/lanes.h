// Follows single elements backwards through the operators that rearrange the last axes of a tensor, so that a
// rotation is recognised however it is sliced, stacked and reshaped.
//
// The axes of a tensor are divided into outer axes, which may have any size and are never rearranged, and
// static inner axes. A lane is one row-major position in the inner axes.
#pragma once

#include "transforms/attention/emitter.h"

constexpr int MAX_LANES = 4096;

// One lane of a tensor, possibly negated.
typedef struct {
    Value *value;    // the tensor
    int outer_rank;  // the number of its outer axes
    int64_t index;   // the position in the inner axes
    bool is_negated; // whether the sign is flipped
} Lane;

// Returns the number of lanes, or 0 unless the inner axes are static and have at most MAX_LANES positions.
int64_t lane_count_all(const Value *value, int outer_rank);
// Returns the earliest lane of which `lane` is a copy.
Lane lane_trace_source(Rewriter *rewriter, Lane lane);
// Finds the lane of operand `index` from which the elementwise producer of `lane` computes it. The result is
// not negated.
[[nodiscard]] bool lane_get_operand(Lane lane, size_t index, Lane *operand);
// Returns whether `a` and `b` provably hold the same values, disregarding `is_negated`.
bool lane_has_same_values(Rewriter *rewriter, Lane a, Lane b);
// Returns a tensor whose last axis holds `count` lanes, from `first` in steps of `step`, without negation.
Value *lane_emit_slice(const Emitter *emitter, Lane first, int64_t step, int64_t count);
