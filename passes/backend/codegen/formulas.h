// The C types of elements, and the C expressions of operators with ONNX's semantics. The expressions call the
// functions of library/arithmetic.h and library/tiles.h.
#pragma once

#include "backend/codegen/program.h"

// Returns the C type of an element in memory, or nullptr if kernels with `dtype` are not compiled.
const char *formula_get_storage_type(DType dtype);
// Returns the dtype in which values of `dtype` are computed.
DType formula_get_compute_dtype(DType dtype);
// Return the expression that converts the element `operand` in memory to its compute dtype, and the reverse.
const char *formula_decode_element(Arena *arena, DType dtype, const char *operand);
const char *formula_encode_element(Arena *arena, DType dtype, const char *operand);

// Returns the formula of the elementwise `node`. `dtypes` has one item for each operand that is not omitted.
// For Sum, Mean, Min and Max it combines two operands, without the division of Mean.
Formula formula_from_node(Arena *arena, const Node *node, const DType *dtypes);
// Returns the formula for 1 + tanh($0).
Formula formula_from_shifted_tanh(Arena *arena, DType dtype);
// Returns the formula that converts $0.
Formula formula_from_cast(Arena *arena, DType from, DType to);
// Returns the formula for the scalar `literal` of `graph`.
Formula formula_from_literal(Arena *arena, Graph *graph, const Literal *literal);
// Returns the formula that combines the partial result $0 of a reduction with the element $1.
Formula formula_from_reduction(Arena *arena, LoopReductionKind kind, DType dtype);
// Returns the result of that reduction for no elements.
const char *formula_get_identity(Arena *arena, LoopReductionKind kind, DType dtype);
// Returns `text` with $0, $1 and so on replaced by `operands`, and $N by `size`.
const char *formula_substitute(Arena *arena, const char *text, const char *const *operands, const char *size);
