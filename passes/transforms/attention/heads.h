// Removes the repetition of key and value heads, which Attention performs itself for grouped queries.
#pragma once

#include "transforms/attention/pattern.h"

// If `key` and `value` repeat each of their heads equally often, replaces them by the tensors without the
// repetition and returns true.
bool attention_ungroup_heads(const Emitter *emitter, PermutedValue *key, PermutedValue *value);
// Returns whether `mask`, which may be nullptr, is the same for all heads. ONNX Runtime 1.24 rejects any
// other mask if the heads are grouped.
bool attention_is_shared_by_heads(const Rewriter *rewriter, const Value *mask);
