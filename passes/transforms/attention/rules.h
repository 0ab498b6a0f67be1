// The rules of fuse-attention.
#pragma once

#include "rewrite/rewriter.h"

extern const Rule attention_rule;        // softmax(Q·Kᵀ)·V becomes Attention
extern const Rule grouped_heads_rule;    // an Attention absorbs the repetition of its key and value heads
extern const Rule kv_cache_rule;         // an Attention absorbs the Concats of its KV cache
extern const Rule packed_heads_rule;     // an Attention absorbs the Transposes that split and merge its heads
extern const Rule rotary_embedding_rule; // a rotation of pairs of elements becomes RotaryEmbedding
extern const Rule partial_rotation_rule; // a RotaryEmbedding absorbs the Concat with the unrotated elements
