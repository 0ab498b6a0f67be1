// The decomposition of Einsum, which linear.c lists.
#pragma once

#include "transforms/decompose/emitter.h"

// Contracts the operands from left to right, each pair by one MatMul. Fails if a term repeats a label.
Value *decompose_einsum(Emitter *emitter);
