#include "transforms/quantize/range.h"

#include <float.h>
#include <math.h>

// Clipping errors have one sign, so they add up in the next layer.
constexpr double CLIPPING_PENALTY = 8;
// Keeps the scale of a bias, which is a product of two scales, a normal float32.
constexpr double MIN_SCALE = 1e-12;

// Returns the magnitude of the best bound on the side of 0 that has `sign`. `extreme` is the largest
// magnitude on that side, and `opposite` is that of the other bound.
static double choose_bound(const TensorStatistics *statistics, int sign, double extreme, double opposite) {
    double nonzero_count = (double)(statistics->element_count - statistics->zero_count);
    double best_bound = extreme, least_error = INFINITY;
    double count = 0, sum = 0, square_sum = 0; // of the clipped elements
    for (int i = 0; i < HISTOGRAM_BIN_COUNT; i++) {
        int bin = sign > 0 ? HISTOGRAM_BIN_COUNT - 1 - i : i;
        double center = sign * (statistics->histogram_start + (bin + 0.5) * statistics->bin_width);
        if (center <= 0) break;
        double bound = fmin(center + statistics->bin_width / 2, extreme),
               step = (bound + opposite) / UINT8_MAX;
        double error = nonzero_count * step * step / 12 +
                       CLIPPING_PENALTY * (square_sum - 2 * bound * sum + bound * bound * count);
        if (error < least_error) {
            least_error = error;
            best_bound = bound;
        }
        count += statistics->histogram[bin];
        sum += statistics->histogram[bin] * center;
        square_sum += statistics->histogram[bin] * center * center;
    }
    return best_bound;
}

// Returns a magnitude that `value` cannot exceed on the side of 0 that has `sign`, or infinity.
static double get_operator_limit(Value *value, int sign) {
    const Node *node = value_get_origin(value)->node;
    OpCode code = node_get_opcode(node);
    if (code == OP_Sigmoid || code == OP_HardSigmoid || code == OP_Softmax || code == OP_Tanh) return 1;
    const Literal *bound =
        code == OP_Clip ? value_get_literal(node_get_operand(node, sign > 0 ? 2 : 1)) : nullptr;
    if (!bound || bound->dtype != DT_FLOAT32 || bound->count != 1) return INFINITY;
    float element;
    blob_read(&node->scope->graph->weights, bound->blob, 0, &element, sizeof element);
    return sign * (double)element;
}

// Returns `bound` with `headroom`, but no more than `limit` unless `bound` itself is.
static double widen_bound(double bound, double headroom, double limit) {
    return fmax(bound, fmin(bound * headroom, fmin(limit, FLT_MAX)));
}

ActivationGrid range_choose_grid(Value *value, const TensorStatistics *statistics, double headroom) {
    double below = fmax(-statistics->min, 0), above = fmax(statistics->max, 0);
    if (below + above == 0) return (ActivationGrid){.scale = 1.0F / UINT8_MAX};
    above = choose_bound(statistics, 1, above, below);
    below = choose_bound(statistics, -1, below, above);
    above = widen_bound(above, headroom, get_operator_limit(value, 1));
    below = widen_bound(below, headroom, get_operator_limit(value, -1));
    double scale = fmax((below + above) / UINT8_MAX, MIN_SCALE);
    return (ActivationGrid){.scale = (float)scale, .zero_point = (uint8_t)lround(below / scale)};
}
