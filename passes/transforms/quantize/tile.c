// The inner loops run over independent lanes, so they vectorise, and every target computes the same bits.
#include "transforms/quantize/tile.h"

#include "base/arena.h"

#include <float.h>
#include <math.h>
#include <string.h>

// ThreadSanitizer instruments the resolver of the clones, which runs before its initialisation.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define VECTORIZED [[gnu::target_clones("avx2", "default")]]
#else
#define VECTORIZED
#endif
#define EACH_LANE(lane) for (size_t lane = 0; lane < TILE_LANES; lane++)

// Keeps the reciprocal of a block of zeros finite.
constexpr float MIN_EXTREME = 1e-20F;
constexpr size_t CANDIDATE_COUNT = 8;
// The unrounded integer to which a candidate scale maps the weight with the largest magnitude.
static const float candidates_4_bits[CANDIDATE_COUNT] = {-8, -8.3F, -8.6F, -9.1F, -7.7F, -7.35F, -6.9F, 7.2F};
static const float candidates_8_bits[CANDIDATE_COUNT] = {127, 127.4F, 126.5F, 126, 125.3F, 124.5F, 123, 129};

// Rounds `value` to the nearest even integer within the range. Adding 1.5 * 2^23 moves it to the low bits.
[[gnu::always_inline]] static inline int32_t round_to_code(float value, int32_t min_code, int32_t max_code) {
    constexpr int32_t OFFSET_BITS = 0x4b400000;
    float shifted = value + 0x1.8p23F;
    int32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = MAX(bits, OFFSET_BITS + min_code);
    return MIN(bits, OFFSET_BITS + max_code) - OFFSET_BITS;
}

VECTORIZED static bool find_extremes(const TileBlock *block, float *restrict extremes) {
    float lows[TILE_LANES] = {}, highs[TILE_LANES] = {}, nan_probes[TILE_LANES] = {};
    for (size_t row = 0; row < block->row_count; row++) {
        EACH_LANE(lane) {
            float weight = block->weights[row][lane];
            lows[lane] = MIN(weight, lows[lane]);
            highs[lane] = MAX(weight, highs[lane]);
            nan_probes[lane] += weight * 0;
        }
    }
    bool is_finite = true, is_symmetric = block->min_code == -block->max_code;
    EACH_LANE(lane) {
        float magnitude = MAX(MAX(highs[lane], -lows[lane]), MIN_EXTREME);
        extremes[lane] = is_symmetric ? magnitude : copysignf(magnitude, highs[lane] + lows[lane]);
        is_finite &= nan_probes[lane] == 0;
    }
    return is_finite;
}

// Rounds with the scale `extreme / candidate`, refits the scale by least squares, and keeps it if it is
// better.
VECTORIZED static void try_candidate(const TileBlock *block, const float *restrict extremes, float candidate,
                                     float *restrict least_errors, float *restrict scales) {
    float reciprocals[TILE_LANES], errors[TILE_LANES] = {}, products[TILE_LANES] = {}, norms[TILE_LANES] = {};
    int32_t min_code = block->min_code, max_code = block->max_code;
    EACH_LANE(lane) reciprocals[lane] = candidate / extremes[lane];
    for (size_t row = 0; row < block->row_count; row++) {
        float variance = block->inputs[row].variance;
        EACH_LANE(lane) {
            float exact = block->weights[row][lane] * reciprocals[lane];
            float code = (float)round_to_code(exact, min_code, max_code), residual = exact - code;
            errors[lane] += variance * residual * residual;
            products[lane] += variance * code * residual;
            norms[lane] += variance * code * code;
        }
    }
    float refitted[TILE_LANES];
    EACH_LANE(lane) {
        float correction = products[lane] / (norms[lane] + FLT_MIN);
        errors[lane] = (errors[lane] - correction * products[lane]) / (candidate * candidate);
        refitted[lane] = (1 + correction) / reciprocals[lane];
    }
    EACH_LANE(lane) {
        float previous = scales[lane], scale = refitted[lane];
        scales[lane] = errors[lane] < least_errors[lane] ? scale : previous;
        least_errors[lane] = MIN(errors[lane], least_errors[lane]);
    }
}

bool tile_choose_scales(const TileBlock *block, float *scales) {
    float extremes[TILE_LANES], least_errors[TILE_LANES];
    if (!find_extremes(block, extremes)) return false;
    EACH_LANE(lane) {
        least_errors[lane] = INFINITY;
        scales[lane] = 1;
    }
    const float *candidates = block->max_code == INT8_MAX ? candidates_8_bits : candidates_4_bits;
    for (size_t i = 0; i < CANDIDATE_COUNT; i++)
        try_candidate(block, extremes, candidates[i], least_errors, scales);
    return true;
}

VECTORIZED static void round_weights(const TileBlock *block, const float *restrict scales,
                                     float *restrict biases, int8_t (*restrict codes)[TILE_LANES]) {
    float reciprocals[TILE_LANES];
    int32_t min_code = block->min_code, max_code = block->max_code;
    EACH_LANE(lane) reciprocals[lane] = scales[lane] != 0 ? 1 / scales[lane] : 0;
    for (size_t row = 0; row < block->row_count; row++) {
        TileInput input = block->inputs[row];
        const float *weights = block->weights[row];
        EACH_LANE(lane) {
            float target = weights[lane] - input.gain * biases[lane];
            int32_t code = round_to_code(target * reciprocals[lane], min_code, max_code);
            biases[lane] += input.mean * ((float)code * scales[lane] - weights[lane]);
            codes[row][lane] = (int8_t)code;
        }
    }
}

void tile_round_weights(const TileBlock *block, const float *scales, float *biases,
                        int8_t (*codes)[TILE_LANES]) {
    round_weights(block, scales, biases, codes);
}
