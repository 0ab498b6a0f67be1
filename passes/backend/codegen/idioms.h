// Recognises groups of a kernel's nodes that have a faster formula than their operators have one by one.
#pragma once

#include "ir/loops/loops.h"

// Returns x if `node` is 1 + Tanh(x), as in the approximation of GELU, and nothing else uses the Tanh. Else
// nullptr.
const Value *idiom_match_shifted_tanh(Arena *arena, const Node *node);
// Returns whether `node` is the Exp of a Softmax: Exp(x - the maximum of x).
bool idiom_is_softmax_exponential(const Node *node, int rank);
// Returns whether `node` divides by a Sqrt or by the sum of a Softmax. The reciprocal of those neither
// overflows nor underflows, so a product with it differs from the quotient only by rounding.
bool idiom_is_normalizing_division(const Node *node, int rank);
// Returns x if `value` is x * x, else nullptr.
const Value *idiom_match_square(const Value *value);
// Returns the value of operand `index` of `node` if it is a Const, else NaN.
double idiom_get_constant_operand(Arena *arena, const Node *node, size_t index);
