// Helpers for rules written in C: they match producers and constants, emit nodes, and replace nodes in place.
// They need a rewriter with a shape analysis.
#pragma once

#include "ops/op_table.h"
#include "rewrite/rewriter.h"

// Returns the node whose first output is `value`, if rules may look through it, or nullptr. `value` may be
// nullptr.
Node *rewriter_get_producer(const Rewriter *rewriter, const Value *value);
// As rewriter_get_producer(), but the producer must have the operator `code`.
Node *rewriter_match_producer(const Rewriter *rewriter, const Value *value, OpCode code);
// As rewriter_match_producer(), but rewrite_has_single_use(value) must hold too.
Node *rewriter_match_single_use_producer(const Rewriter *rewriter, const Value *value, OpCode code);
// Returns whether `value` has one use, and its node has no used output after the first.
bool rewrite_has_single_use(const Value *value);
// Returns whether every output of `node` after the first is unused.
bool rewrite_has_only_first_output_used(const Node *node);

// Returns the abstract value of the first output of `node`.
static inline const AbstractValue *abstract_value_get_result(const Node *node) {
    return abstract_value_get(node->outputs);
}

// Returns whether `value` is a constant whose elements all equal `number` exactly.
bool rewriter_is_splat_constant(Rewriter *rewriter, const Value *value, double number);
// Returns whether `value` is a single constant that is approximately equal to `number`.
bool rewriter_is_approximate_scalar(Rewriter *rewriter, const Value *value, double number);
// Returns whether the relative difference is at most 1e-6, which allows for a float32 written with few
// digits.
bool rewrite_is_approximately_equal(double a, double b);
// Returns the index of the only constant operand of the binary `node`, or -1.
int rewrite_find_constant_operand(const Node *node);

// Expands to the two arguments `operands, count`.
#define VALUES(...) (Value *[]){__VA_ARGS__}, sizeof((Value *[]){__VA_ARGS__}) / sizeof(Value *)
// Makes a Values of the arguments.
#define VALUE_LIST(...) ((Values){VALUES(__VA_ARGS__)})

// Inserts a node with one output at the position of `anchor`, and returns that output.
Value *rewriter_emit_node(Rewriter *rewriter, Node *anchor, OpCode code, const Attrs *attrs,
                          Value *const *operands, size_t count);
// Inserts a Const with the value `literal`, which may belong to any arena.
Value *rewriter_emit_literal(Rewriter *rewriter, Node *anchor, const Literal *literal);
// Inserts a Const with a copy of `data`.
Value *rewriter_emit_constant(Rewriter *rewriter, Node *anchor, DType dtype, int rank, const int64_t *sizes,
                              const void *data);
// Inserts a Const that is an int64 vector.
Value *rewriter_emit_ints(Rewriter *rewriter, Node *anchor, const int64_t *values, int count);
// Gives `node` a list of integers: as the attribute `attr` if its opset has that attribute, else as its next
// operand.
void rewriter_set_list_operand(Rewriter *rewriter, Node *node, const char *attr, const int64_t *values,
                               int count);

// Return the attribute `name` of an ONNX node, or else its default in the schema.
int64_t rewriter_get_int_attr(const Node *node, const char *name);
double rewriter_get_float_attr(const Node *node, const char *name);

// Returns an attribute set, in the graph's arena, with one integer attribute.
const Attrs *rewriter_make_int_attrs(const Rewriter *rewriter, const char *name, int64_t value);

// Sets the operator, attributes and operands of `node`, and erases producers that become dead. Returns true,
// for a rule to return.
bool rewriter_replace_op_in_place(Rewriter *rewriter, Node *node, OpCode code, const Attrs *attrs,
                                  Value *const *operands, size_t count);
// Sets operand `index` of `node`, and erases producers that become dead. Returns true.
bool rewriter_replace_operand(Rewriter *rewriter, Node *node, size_t index, Value *value);

// As rewriter_replace_node(), for a `value` that a rule has changed to compute the result of `node`. `value`
// also takes the name of that result, so that the name denotes the same data as before.
bool rewriter_replace_node_keeping_name(Rewriter *rewriter, Node *node, Value *value);

// A constant of this size takes about as much space as the node that it replaces.
constexpr int NEGLIGIBLE_CONSTANT_BYTES = 128;
// Returns the bytes by which an export would shrink if one use of `value` were removed.
int64_t rewrite_count_freed_bytes(const Value *value);
// Returns whether adding `bytes` and freeing `freed_bytes` keeps the file no larger than before the pass.
bool rewriter_is_within_size_budget(const Rewriter *rewriter, int64_t bytes, int64_t freed_bytes);
