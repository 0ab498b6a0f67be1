// The shape rules that op_table.c assigns to operators, by the file that defines them. Each is named after
// its operator or family, and behaves as ShapeRule describes.
#pragma once

#include "ops/op_table.h"

// elementwise.c
ShapeRule infer_unary, infer_predicate, infer_broadcast, infer_comparison, infer_where, infer_cast,
    infer_identity, infer_dropout, infer_quantize, infer_dequantize, infer_dynamic_quantize,
    infer_quantized_binary;
// view.c
ShapeRule infer_reshape, infer_flatten, infer_squeeze, infer_unsqueeze, infer_shape, infer_size;
// concat.c
ShapeRule infer_concat;
// movement.c
ShapeRule infer_transpose, infer_split, infer_slice, infer_gather, infer_gather_elements, infer_gather_nd,
    infer_expand, infer_tile, infer_pad, infer_depth_to_space, infer_center_crop, infer_compress;
// generate.c
ShapeRule infer_constant, infer_constant_of_shape, infer_range, infer_random, infer_tensor_like,
    infer_multinomial, infer_window_function, infer_mel_weight_matrix, infer_one_hot, infer_non_zero,
    infer_unique, infer_string_operator;
// math.c
ShapeRule infer_reduce, infer_top_k, infer_matmul, infer_gemm, infer_quantized_gemm, infer_einsum, infer_det,
    infer_loss, infer_dft, infer_stft;
// image.c
ShapeRule infer_conv, infer_conv_transpose, infer_pool, infer_global_pool, infer_quantized_pool, infer_unpool,
    infer_roi_pool, infer_resize, infer_grid_sample, infer_affine_grid, infer_col2im,
    infer_non_max_suppression, infer_image_decoder;
// layer.c
ShapeRule infer_batch_norm, infer_layer_norm, infer_skip_norm, infer_embed_norm, infer_recurrent,
    infer_attention, infer_contrib_attention, infer_matmul_nbits;
// stateful.c
ShapeRule infer_linear_attention, infer_causal_conv;
// ml.c
ShapeRule infer_ml_operator;
// sequence.c
ShapeRule infer_sequence_construct, infer_sequence_at, infer_sequence_length, infer_split_to_sequence,
    infer_concat_from_sequence, infer_optional, infer_optional_get_element, infer_optional_has_element;
// collective.c
ShapeRule infer_all_gather, infer_halo_exchange, infer_replicated_collective;
// control.c
ShapeRule infer_if, infer_case, infer_loop, infer_while, infer_scan, infer_sequence_map, infer_call,
    infer_partition;
// kernel.c
ShapeRule infer_kernel;

// Returns the abstract value of one tensor that is extracted from `sequence`.
AbstractValue infer_sequence_element(Analysis *analysis, const AbstractValue *sequence);

// Returns the number of rows that a HaloExchange returns on `device`, or nullptr if it is unknown.
const Expr *infer_halo_row_count(const OpContext *context, int64_t device);
