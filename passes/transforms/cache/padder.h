// Padding of the axes whose size depends on a decoder's position, which makes every shape static.
//
// Each such size is `a * position + b`. A padded tensor has the sizes of the largest position, and holds the
// original elements at the same indices; the elements beyond them are arbitrary. The abstract values keep
// describing the original tensors. padder_pad_node() rewrites one node so that this invariant holds for its
// outputs.
#pragma once

#include "manager/pass.h"
#include "ops/op_table.h"
#include "rewrite/match.h"

#include <stdlib.h>

typedef struct {
    PassRun *run;         // supplies the graph, the arena and the error
    Analysis *analysis;   // of the original graph, with the position as its only symbol
    const Atom *symbol;   // the position: the number of tokens in the cache before this step
    int64_t max_position; // the capacity, less the tokens of one step
    Value *position;      // the new input, an int64 scalar
    Node *node;           // the node that is being rewritten; new nodes are derived from it
    HashMap full_caches;  // from a cache's padded tensor to its input, which has the whole capacity
} Padder;

// Rewrites `node`, whose producers have been rewritten. Fails, with the reason, if padding would change its
// result.
[[nodiscard]] bool padder_pad_node(Padder *padder, Node *node);

// Returns whether `size`, which may be nullptr, is `a * position + b`. That includes constants.
bool padder_is_linear(const Padder *padder, const Expr *size);
// Returns the linear `size` at the largest position.
int64_t padder_get_padded_size(const Padder *padder, const Expr *size);
// Fills `sizes` with the padded shape of `tensor`.
void padder_get_padded_shape(const Padder *padder, const AbstractValue *tensor, int64_t *sizes);

// Adds a node with one output, and returns that output.
Value *padder_emit_node(Padder *padder, OpCode opcode, const Attrs *attrs, Values operands);
#define PADDER_EMIT(padder, opcode, ...) padder_emit_node(padder, opcode, nullptr, VALUE_LIST(__VA_ARGS__))
// Replaces the operator, attributes and operands of the current node.
void padder_replace_node(Padder *padder, OpCode opcode, const Attrs *attrs, Values operands);
// Returns an attribute set with one integer.
const Attrs *padder_make_int_attrs(const Padder *padder, const char *name, int64_t value);
// Adds an int64 vector constant.
Value *padder_emit_ints(Padder *padder, const int64_t *values, int count);
// Adds a scalar constant. `number` must be representable in `dtype`.
Value *padder_emit_scalar(Padder *padder, DType dtype, double number);
// Adds an int64 tensor of the given shape whose elements are the linear `sizes` at the current position.
Value *padder_emit_sizes(Padder *padder, const Expr *const *sizes, int rank, const int64_t *shape);
// Adds the linear `size` as an int64 scalar.
Value *padder_emit_size(Padder *padder, const Expr *size);
// Adds the int64 indices from 0 up to `count`, followed by `trailing_rank` axes of size 1.
Value *padder_emit_iota(Padder *padder, int64_t count, int trailing_rank);
// Adds a bool tensor that is true at the original indices of `axis` of `tensor`, and that broadcasts to it.
Value *padder_emit_validity(Padder *padder, const AbstractValue *tensor, int axis);
// Returns `value`, which `tensor` describes, with `fill` in the padding of `axis`.
Value *padder_emit_fill(Padder *padder, Value *value, const AbstractValue *tensor, int axis, double fill);

// The rules for operators that move elements. Each returns false, and sets no error, if it cannot pad the
// node.
typedef bool PaddingRule(Padder *padder, const OpContext *context);
PaddingRule padder_pad_view, padder_pad_range, padder_pad_slice, padder_pad_concat, padder_pad_gather;
