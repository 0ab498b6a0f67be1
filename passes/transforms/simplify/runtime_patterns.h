// Keeps simplify from making a model slower in ONNX Runtime, whose optimiser matches exact patterns.
#pragma once

#include "rewrite/match.h"

// Returns whether `node`, a Mul, Div or Add with a constant operand, is part of a GELU or a normalisation
// that the runtime fuses. Removing or merging it would leave the whole pattern unfused.
bool runtime_patterns_contains_node(Rewriter *rewriter, const Node *node);

// The nodes whose shapes the runtime cannot infer, because they depend on sizes that the graph computes.
typedef struct {
    bool *is_hidden; // by node id
    size_t count;    // the length of `is_hidden`
} HiddenShapes;

// Finds the hidden shapes of the root scope. The result belongs to the arena of `run`.
HiddenShapes runtime_patterns_find_hidden_shapes(PassRun *run);
// The rule residual-sum. The runtime fuses an Add of equal shapes and the normalisation after it into
// SkipLayerNormalization, which is slower on a CPU than the two. Where only the simplification has revealed
// those shapes, the Add becomes a Sum, which is not fused. `original` is from before the rules, whose
// analysis must be current.
void runtime_patterns_protect_residuals(PassRun *run, HiddenShapes original);
