// Chooses the scales and the integers of a tile: the weights of up to TILE_LANES output channels.
//
// The objective is the expected squared error of a channel's output. For inputs with the means m and the
// variances v, and the weight errors e, that is sum(v * e^2) + sum(m * e)^2. The choice of a scale minimises
// the first term. The second is the output's bias, which the rounding of later weights cancels.
#pragma once

#include <stddef.h>
#include <stdint.h>

constexpr size_t TILE_LANES = 32;

// The input that one row of a tile multiplies.
typedef struct {
    float variance; // relative to the other rows; greater than 0
    float mean;     // 0 if unknown
    float gain;     // the fraction of the accumulated bias that this row's weights cancel
} TileInput;

// Consecutive rows of a tile that share one scale in each lane.
typedef struct {
    const float (*weights)[TILE_LANES]; // `row_count` rows
    const TileInput *inputs;            // one for each row
    size_t row_count;                   // at least 1
    int min_code, max_code;             // the range of the integers; if it is symmetric, scales are positive
} TileBlock;

// Sets the scale of each lane to the candidate with the least error. Returns false if a weight is not finite.
[[nodiscard]] bool tile_choose_scales(const TileBlock *block, float *scales);
// Writes the integers of `block` to `codes`, and adds sum(m * e) of each lane to `biases`.
void tile_round_weights(const TileBlock *block, const float *scales, float *biases,
                        int8_t (*codes)[TILE_LANES]);
