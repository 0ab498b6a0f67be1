// The internal interface of kernel decomposition: functions that emit ONNX nodes. After a failure they set
// `failure_reason` and still return a value, so the caller checks once per node.
#pragma once

#include "ir/edit.h"
#include "ir/loops/loops.h"

typedef struct {
    LoopContext *loops;         // parses the kernel's sizes
    Scope *body;                // the scope that is rewritten
    Node *anchor;               // the node that is being decomposed
    Arena *scratch;             // owns the maps and `failure_reason`
    int64_t opset;              // of the default domain
    const char *failure_reason; // nullptr until a failure
    SizeBinding binding; // to symbols for the dimensions and elements of the inputs; created on first use
    HashMap sources;     // from such a symbol to its SizeSource
    HashMap computed;    // from a size over those symbols to its tensor
} KernelDecomposer;

// Adds a node at the anchor, and returns its single output. `attr` may be nullptr.
Value *decomposer_emit_node(KernelDecomposer *decomposer, OpCode opcode, const Attr *attr,
                            Value *const *operands, size_t count);
// As decomposer_emit_node, with the operands as arguments.
#define DECOMPOSER_EMIT(decomposer, opcode, attr, ...)                       \
    decomposer_emit_node(decomposer, opcode, attr, (Value *[]){__VA_ARGS__}, \
                         sizeof((Value *[]){__VA_ARGS__}) / sizeof(Value *))

// Adds a constant int64 vector.
Value *decomposer_emit_vector(KernelDecomposer *decomposer, const int64_t *values, int count);
// Adds a Squeeze or Unsqueeze in the form of the opset. Returns `value` itdecomposer if `count` is 0.
Value *decomposer_emit_with_axes(KernelDecomposer *decomposer, OpCode opcode, Value *value,
                                 const int64_t *axes, int count);
// Return an int64 scalar, or vector, that the model computes from the kernel's inputs.
Value *decomposer_emit_size(KernelDecomposer *decomposer, const Expr *size);
Value *decomposer_emit_sizes(KernelDecomposer *decomposer, const LoopSizes *sizes);
