// Builds nodes on demand, with hash-consing: each node is created once, in the outermost scope that has its
// operands. Operands and results are origin values, never captures; builder_set_input() adds the captures.
//
// Call builder_new(), set `anchor` before emitting the nodes for each original node, and finish with
// builder_remove_dead_nodes().
#pragma once

#include "ir/edit.h"

typedef struct {
    Graph *graph;          // receives the nodes
    Arena *arena;          // holds the caches
    Node *anchor;          // the current node; new nodes are inserted next to it or to one of its owners
    HashMap node_cache;    // from an opcode, operands and attributes to the output Value
    HashMap capture_cache; // from a scope and an origin Value to the captured Value
    Buffer *key;           // reused for cache keys
    Nodes dead_candidates; // producers of values that lost their last use
} NodeBuilder;

// Returns a builder whose anchor is the root's NetOutput.
NodeBuilder builder_new(Graph *graph, Arena *arena);
// Returns the output of a single-output node. `attrs` may hold only integers and strings.
Value *builder_emit_node(NodeBuilder *builder, OpCode opcode, const Attrs *attrs, Value *const *operands,
                         size_t count);
// Calls builder_emit_node() with the remaining arguments as operands.
#define BUILD(builder, opcode, attrs, ...)                              \
    builder_emit_node(builder, opcode, attrs, (Value *[]){__VA_ARGS__}, \
                      sizeof((Value *[]){__VA_ARGS__}) / sizeof(Value *))
// Returns `attrs`, which may be nullptr, with an integer attribute set.
const Attrs *builder_add_int_attr(const NodeBuilder *builder, const Attrs *attrs, const char *name,
                                  int64_t value);
// Returns `attrs`, which may be nullptr, with a string attribute set.
const Attrs *builder_add_string_attr(const NodeBuilder *builder, const Attrs *attrs, const char *name,
                                     const char *string);

// Returns a constant int64 vector.
Value *builder_emit_ints(NodeBuilder *builder, const int64_t *values, size_t count);
// Returns a constant int64 vector of one element.
Value *builder_emit_int(NodeBuilder *builder, int64_t value);
// Returns a constant scalar: `value` converted to `dtype`.
Value *builder_emit_scalar(NodeBuilder *builder, DType dtype, int64_t value);
// Returns the range [start, stop) of `operand` on `axis`. Both bounds are vectors of one element.
Value *builder_emit_slice(NodeBuilder *builder, Value *operand, int axis, Value *start, Value *stop);
// Returns `tensor` without or with a new `axis`, as `opcode` is OP_Squeeze or OP_Unsqueeze.
Value *builder_emit_axis_view(NodeBuilder *builder, OpCode opcode, Value *tensor, int64_t axis);
// Returns `operand` padded with zeros. `pads` is as in ONNX's Pad; nullptr means no padding.
Value *builder_emit_zero_padding(NodeBuilder *builder, Value *operand, const Attr *pads);

// Registers an existing capture, so that builder_ensure_capture() reuses it.
void builder_register_capture(NodeBuilder *builder, Node *capture);
// Returns `value` as visible in `scope`, adding captures where necessary.
Value *builder_ensure_capture(NodeBuilder *builder, Scope *scope, Value *value);
// Connects `input` to `value`, through captures if `value` is in an outer scope.
void builder_set_input(NodeBuilder *builder, Input *input, Value *value);
// Removes the constants and captures that builder_set_input() left without uses.
void builder_remove_dead_nodes(NodeBuilder *builder);
