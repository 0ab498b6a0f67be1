// The sharding rules that op_table.c assigns to operators, by the file that defines them. Each is named after
// its operator or family, and behaves as ShardingRule describes.
#pragma once

#include "ops/op_table.h"

// elementwise.c
ShardingRule sharding_propagate_elementwise, sharding_propagate_cast_like, sharding_propagate_dropout,
    sharding_propagate_quantize, sharding_propagate_softmax, sharding_propagate_other_axes,
    sharding_propagate_cumulative, sharding_propagate_matrix_batch, sharding_propagate_layer_norm,
    sharding_propagate_channel_norm;
// view.c
ShardingRule sharding_propagate_view, sharding_propagate_reshape, sharding_propagate_transpose,
    sharding_propagate_concat, sharding_propagate_expand, sharding_propagate_tile, sharding_propagate_gather,
    sharding_propagate_indexed_elements, sharding_propagate_gather_nd, sharding_propagate_one_hot;
// math.c
ShardingRule sharding_propagate_reduce, sharding_propagate_global_pool, sharding_propagate_matmul,
    sharding_propagate_gemm, sharding_propagate_quantized_gemm, sharding_propagate_first_operand_rows,
    sharding_propagate_contracted_channels, sharding_propagate_einsum, sharding_propagate_loss;
// layer.c
ShardingRule sharding_propagate_recurrent, sharding_propagate_batch, sharding_propagate_skip_norm;
// window.c
ShardingRule sharding_propagate_conv, sharding_propagate_pool, sharding_propagate_conv_transpose,
    sharding_propagate_depth_to_space, sharding_propagate_resize, sharding_propagate_pad,
    sharding_propagate_slice;
