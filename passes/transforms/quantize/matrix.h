// Quantises a weight as a matrix of output channels by inputs. It is read in panels of channels, so memory
// use does not grow with the weight.
#pragma once

#include "manager/measurements.h"

typedef enum {
    ENCODING_INT8,   // the shape of the weight, with one scale for each channel
    ENCODING_UINT8,  // likewise, with the zero point UINT8_ZERO_POINT
    ENCODING_BLOCKS, // the operands of MatMulNBits
} Encoding;

constexpr int UINT8_ZERO_POINT = 128;

typedef struct {
    const Literal *literal;  // float32 or float16, and not empty
    bool is_channel_major;   // the channels are axis 0; otherwise they are axis 1 of 2
    bool transposes;         // a channel-major matrix is written with the channels on axis 1
    Encoding encoding;       // of the result
    int bits;                // 8, or with ENCODING_BLOCKS also 4
    size_t block_size;       // for ENCODING_BLOCKS
    size_t group_count;      // of a Conv; otherwise 1
    ChannelMoments moments;  // of the input channels of all groups; the count is 0 if they are unknown
    double sample_count;     // the number of elements behind each of `moments`
    const float *min_scales; // a lower bound for each channel; may be nullptr
} MatrixRequest;

typedef struct {
    const Literal *codes; // the integers, in the graph's arena
    float *scales;        // by channel, then by block
    float *biases;        // by channel: the expected error of the output that the rounding did not cancel
    size_t channel_count; // the size of the channel axis
    size_t block_count;   // in each channel
} QuantizedMatrix;

// Fills `result`, whose arrays are in `scratch`. Returns false if an element is not finite.
[[nodiscard]] bool matrix_quantize(Weights *weights, const MatrixRequest *request, Arena *scratch,
                                   QuantizedMatrix *result);
