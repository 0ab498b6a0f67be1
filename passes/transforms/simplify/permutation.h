// How each operator commutes with a Transpose: op(Transpose(x, p)) equals Transpose(op'(x), q), where op' has
// other axes. transpose_region.c decides where to use that.
#pragma once

#include "rewrite/match.h"

// The attribute "perm" of a Transpose.
typedef struct {
    int rank;           // the number of `axes`
    int axes[MAX_RANK]; // for each axis of the result, the axis of the operand
} Permutation;

// Reads the permutation of the Transpose `node`. Returns false if it is unknown or invalid.
[[nodiscard]] bool permutation_read_transpose(Rewriter *rewriter, Node *node, Permutation *permutation);
// Returns whether `a` and `b` have the same axes.
bool permutation_equal(const Permutation *a, const Permutation *b);
// Returns whether `permutation` moves no axis.
bool permutation_is_identity(const Permutation *permutation);
// Returns the attributes of a Transpose by `permutation`, in the graph's arena.
const Attrs *permutation_make_attrs(const Rewriter *rewriter, const Permutation *permutation);

// Returns how many leading operands of `node` must share one layout. It is 0 for an unsupported operator.
uint32_t permutation_count_data_operands(const Node *node);
// Returns whether `node` commutes with a Transpose of its data operands by `input`, and sets `output` to the
// permutation of its results.
[[nodiscard]] bool permutation_propagate(Rewriter *rewriter, Node *node, const Permutation *input,
                                         Permutation *output);
// Adapts the attributes and the other operands of `node` to untransposed data operands, which the caller then
// connects. permutation_propagate() must hold.
void permutation_rewrite_axes(Rewriter *rewriter, Node *node, const Permutation *input);
// Inserts the constant whose Transpose by `permutation` broadcasts like `constant`, which is numeric.
Value *permutation_emit_constant(Rewriter *rewriter, Node *anchor, const Value *constant,
                                 const Permutation *permutation);
