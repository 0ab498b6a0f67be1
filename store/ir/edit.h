// The only interface for modifying a graph. It maintains the use lists and the name counts, and records every
// call while an edit log is open (see delta.h). Attributes, types and infos that are passed in must be
// allocated in the graph's arena.
#pragma once

#include "ir/graph.h"

// Creates a node without inputs, whose outputs are unnamed. If `id` is 0, it gets the next free id.
Node *node_create(Scope *scope, uint32_t id, const Op *op, size_t output_count, int64_t order);
// Creates a node with the scope and order key of `anchor`, which becomes its origin. See node_derive_names.
Node *node_add(Node *anchor, OpCode opcode, const Attrs *attrs, Value *const *operands, size_t operand_count,
               size_t output_count);
// Gives `node` and its outputs unique names, derived from the name of `anchor`.
void node_derive_names(Node *node, const Node *anchor);
// Creates the Data node for input `index` of `scope`.
Node *scope_add_input(Scope *scope, Name *name, size_t index);
// Creates a Const as node_add does, and returns its output.
Value *constant_add(Node *anchor, const Literal *literal);
// Removes `node` and its bodies. Its outputs must have no uses by the end of the pass.
void node_remove(Node *node);
// Moves `node` and its bodies to `scope`. The caller must update the edges.
void node_move(Node *node, Scope *scope, int64_t order);

// Each sets one field of `node`. node_set_attr and node_set_annotation add or replace one item of a set.
void node_set_name(Node *node, Name *name);
void node_set_op(Node *node, const Op *op);
void node_set_attrs(Node *node, const Attrs *attrs);
void node_set_attr(Node *node, Attr attr);
void node_set_annotations(Node *node, const Attrs *annotations);
void node_set_annotation(Node *node, Attr annotation);
void node_set_passthrough_fields(Node *node, Bytes passthrough_fields);
// Adds unnamed outputs or removes the last ones. Adding invalidates pointers to the outputs.
void node_set_output_count(Node *node, size_t count);

// Replaces the operands, and keeps the captures and control edges. If `operands` is nullptr, all `count` are
// omitted operands.
void node_set_operands(Node *node, Value *const *operands, size_t count);
// Sets one operand, adding omitted ones before it if needed.
void node_set_operand(Node *node, size_t index, Value *value);
// Removes the last operand of `node`, which must have one.
void node_remove_last_operand(Node *node);
// Connects `input` to `value`, or with nullptr disconnects it.
void input_set_value(Input *input, Value *value);
// Sets the declared information of `input`; `info` may be nullptr.
void input_set_info(Input *input, const ValueInfo *info);
// Adds a control edge or, with `capture`, the edge that feeds a capture.
Input *node_append_input(Node *node, Value *value, Node *capture);
// Removes a control edge or the edge of a capture. The node's last input moves to its index.
void input_remove(Input *input);
// Returns the source of the node's control edges, which is created on the first call.
Value *node_ensure_control_output(Node *node);
// Makes `after` depend on `before`, unless that control edge exists.
void node_add_control_edge(Node *before, Node *after);

// Renames `value` and its captures.
void value_set_name(Value *value, Name *name);
// Set the ValueInfo of `value`, or only its type.
void value_set_info(Value *value, ValueInfo info);
void value_set_type(Value *value, const Type *type);
// Redirects every use of `old` to `replacement`, including those by a NetOutput.
void value_replace_uses(Value *old, Value *replacement);

// Creates an empty scope: a body of `owner`, else the root if there is none yet, else a function. If `id` is
// 0, it gets the next free id.
Scope *scope_create(Graph *graph, uint32_t id, Node *owner, const ScopeInfo *info);
// Replaces the ScopeInfo.
void scope_set_info(Scope *scope, const ScopeInfo *info);
// Makes `scope` a body of `owner`. The caller must update the captures.
void scope_set_owner(Scope *scope, Node *owner);
// Removes a body or function with all its nodes.
void scope_remove(Scope *scope);
// Creates a capture in `body` of `outer`, a value in the scope of the body's owner.
Value *scope_add_capture(Scope *body, Value *outer);
// Returns the value that represents `value` in `scope`, creating captures as needed. `value` must be defined
// in `scope` or in an enclosing scope.
Value *scope_ensure_capture(Scope *scope, Value *value);
// Imports `domain` into the enclosing root or function, unless it is imported already.
void scope_import_domain(Scope *scope, const char *domain, int64_t version);
// As scope_import_domain, but also changes the version of an existing import.
void scope_set_opset(Scope *scope, const char *domain, int64_t version);

// Returns `requested`, with `id` appended as often as needed until no tensor or node has the name.
Name *graph_make_unique_name(Graph *graph, const char *requested, uint32_t id);
