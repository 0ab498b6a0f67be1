// The evaluators that op_table.c assigns to operators, by the file that defines them. Each is named after its
// operator or family, and is called through evaluate_node() or evaluate_symbolic_movement().
#pragma once

#include "ops/op_table.h"

// elementwise.c
Evaluator evaluate_unary, evaluate_variadic, evaluate_where, evaluate_cast, evaluate_clip;
// movement.c
Evaluator evaluate_view, evaluate_transpose, evaluate_concat, evaluate_split, evaluate_slice, evaluate_expand,
    evaluate_tile, evaluate_pad, evaluate_trilu;
// index.c
Evaluator evaluate_gather, evaluate_gather_elements, evaluate_gather_nd, evaluate_scatter_elements,
    evaluate_scatter_nd;
// math.c
Evaluator evaluate_reduce, evaluate_arg_extremum, evaluate_softmax, evaluate_cumulative, evaluate_matmul,
    evaluate_gemm;
// generate.c
Evaluator evaluate_constant_of_shape, evaluate_range, evaluate_eye_like, evaluate_non_zero;
