// Emits the nodes of fuse-attention. Equal nodes are emitted once per scope, so that all layers share the
// preparation of a mask or a rotation table.
#pragma once

#include "rewrite/match.h"

constexpr int ATTENTION_OPSET = 23;   // the first that has Attention and RotaryEmbedding
constexpr int MAX_ATTENTION_RANK = 8; // of any tensor that the rules inspect

// The operators with which any rule may adapt shapes, for Rule.created_ops.
#define ATTENTION_SHAPE_OPS \
    OP_Shape, OP_Add, OP_Concat, OP_Expand, OP_Reshape, OP_Squeeze, OP_Unsqueeze, OP_Transpose

// The insertion point of a rewrite.
typedef struct {
    Rewriter *rewriter; // the running driver
    Node *anchor;       // the node that is being replaced
} Emitter;

// A pending Expand of one tensor. Axes are negative: they count from the end, as broadcasting aligns them.
typedef struct {
    Value *value;                       // the tensor to expand
    Value *sources[MAX_ATTENTION_RANK]; // by -axis - 1: the tensor that supplies the size, or nullptr
    Value *last_size; // a vector with the size of the last axis, instead of a source; or nullptr
} Expansion;

// Returns the rank of `value`, or -1 if it is unknown.
static inline int attention_get_rank(const Value *value) {
    return abstract_value_get(value)->rank;
}

// Returns the dtype of `value`.
static inline DType attention_get_dtype(const Value *value) {
    return abstract_value_get(value)->dtype;
}

// Returns the size of the negative `axis` of `value`, which is 1 beyond its rank.
const Expr *attention_get_size(const Rewriter *rewriter, const Value *value, int axis);
// Returns whether `size` is provably the result of broadcasting it with `other`.
bool attention_size_covers(const Rewriter *rewriter, const Expr *size, const Expr *other);
// Returns the producer of `value` if it only changes the shape of its first operand, else nullptr.
Node *attention_match_view(const Rewriter *rewriter, const Value *value);
// Returns the entry of the driver's cache for the `count` integers of `key`. `kind` separates the key spaces.
HashMapEntry *attention_get_cache_entry(Rewriter *rewriter, const char *kind, const int64_t *key,
                                        size_t count);

// Returns the output of a node with at most MAX_ATTENTION_RANK operands, which may be shared.
Value *attention_emit_node(const Emitter *emitter, OpCode opcode, const Attrs *attrs, Value *const *operands,
                           size_t count);
#define EMIT(emitter, opcode, ...) attention_emit_node(emitter, opcode, nullptr, VALUES(__VA_ARGS__))
// Returns an int64 vector of at most MAX_ATTENTION_RANK `values`.
Value *attention_emit_ints(const Emitter *emitter, const int64_t *values, int count);
#define EMIT_INTS(emitter, ...) \
    attention_emit_ints(emitter, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))
// Returns a constant of rank 0.
Value *attention_emit_scalar(const Emitter *emitter, DType dtype, double number);
// Returns a vector with the size of the negative `axis` of `value`.
Value *attention_emit_size(const Emitter *emitter, Value *value, int axis);
// As attention_emit_size(), but never reads the size from another tensor that has it.
Value *attention_emit_unshared_size(const Emitter *emitter, Value *value, int axis);
// Returns the concatenation of `count` vectors.
Value *attention_emit_concat(const Emitter *emitter, Value *const *vectors, int count);
// Returns `value` reshaped to `shape`, in which 0 is a size.
Value *attention_emit_reshape(const Emitter *emitter, Value *value, Value *shape);

// Each of these returns `value` itself if the operation would not change it.
Value *attention_emit_cast(const Emitter *emitter, Value *value, DType dtype);
Value *attention_emit_transpose(const Emitter *emitter, Value *value, const int *perm);
// Adds leading axes of size 1 up to `rank`.
Value *attention_emit_leading_axes(const Emitter *emitter, Value *value, int rank);
// Removes the non-negative `axis`, whose size is 1.
Value *attention_emit_squeeze(const Emitter *emitter, Value *value, int axis);

// Requires that the result of `expansion` is also broadcast with `source` on the negative `axis`. The fused
// operators do not broadcast, so what the replaced nodes did implicitly needs an Expand unless it is provably
// a no-op.
void attention_require_size(const Emitter *emitter, Expansion *expansion, Value *source, int axis);
// Emits the pending Expand, if any, and returns the tensor.
Value *attention_emit_expansion(const Emitter *emitter, Expansion *expansion);
