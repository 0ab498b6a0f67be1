// The FLOP counts that op_table.c assigns to operators. Each behaves as FlopsRule describes.
#pragma once

#include "ops/op_table.h"

// One FLOP per element of the first output, or of the first input.
FlopsRule cost_count_output_elements, cost_count_input_elements;
// The rules of the operator family in each name.
FlopsRule cost_count_normalization_flops, cost_count_matmul_flops, cost_count_conv_flops,
    cost_count_causal_conv_flops, cost_count_pool_flops, cost_count_recurrent_flops,
    cost_count_attention_flops, cost_count_linear_attention_flops, cost_count_einsum_flops;
// The operators of ai.onnx.ml. The FLOPs of trees and support vector machines are unknown.
FlopsRule cost_count_ml_operator_flops;
