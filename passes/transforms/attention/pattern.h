// Recognises softmax(f(Q·Kᵀ))·V, where f is any sequence of scales, biases and masks. Matching changes
// nothing in the graph.
#pragma once

#include "transforms/attention/emitter.h"

constexpr int MAX_SCORE_STEPS = 16;

// A tensor with a Transpose that has not been emitted.
typedef struct {
    Value *value;                 // of rank 2 to MAX_ATTENTION_RANK
    int perm[MAX_ATTENTION_RANK]; // as the attribute of Transpose
} PermutedValue;

typedef enum {
    STEP_SCALE,  // multiplies by the positive `number`
    STEP_FACTOR, // multiplies or divides by `operand`, which is constant along the keys
    STEP_BIAS,   // adds or subtracts `operand`
    STEP_FILL,   // a Where with the condition `operand` replaces scores by `number`
    STEP_CLAMP,  // raises -inf to `number`, the lowest finite value
    STEP_TANH,   // soft capping
    STEP_CAST,   // an Identity, or a Cast that loses nothing
    STEP_VIEW,   // changes the shape
} ScoreStepKind;

// One node between Q·Kᵀ and the Softmax.
typedef struct {
    ScoreStepKind kind; // its meaning
    Node *node;         // the node
    size_t score_index; // the index of the operand that carries the scores
    Value *operand;     // see ScoreStepKind
    double number;      // see ScoreStepKind
} ScoreStep;

// A matched attention.
typedef struct {
    PermutedValue query, key, value;     // each as [..., sequence, head size]
    int output_perm[MAX_ATTENTION_RANK]; // turns [..., query, head size] into the result of the last product
    Node *softmax;                       // nullptr if the product is no attention at all
    Value *scores;                       // Q·Kᵀ
    ScoreStep steps[MAX_SCORE_STEPS];    // in execution order
    int step_count;                      // of `steps`
    double scale;                        // the product of all constant scales
    double softcap;                      // 0 if there is none
    DType dtype;                         // in which Attention computes
    bool has_mask;                       // some step is a bias or a fill
    bool has_view;                       // the scores or the probabilities are reshaped
    bool zeroes_nan;                     // the probabilities pass through Where(IsNaN(p), 0, p)
    // The highest fill that is too small in magnitude to absorb a score that is added to it; 0 if none.
    double weak_fill;
    const char *failure_reason; // why the match failed; nullptr if it needs no remark
} AttentionPattern;

// Matches the attention whose last product is `node`, a MatMul or Einsum. `pattern` must be zeroed.
[[nodiscard]] bool attention_match_pattern(Rewriter *rewriter, Node *node, AttentionPattern *pattern);
// Returns `value` with the identity permutation.
PermutedValue attention_wrap_value(Value *value);
// Moves the Transposes that produce `operand` into its permutation. Unless `scale` is nullptr, also moves the
// multiplications by positive constants into it.
void attention_absorb_producers(Rewriter *rewriter, PermutedValue *operand, double *scale);
