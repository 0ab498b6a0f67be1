// Expresses in the IR what a GraphEngine dump only implies. Passes call these functions before they analyse
// the graph, so that the imported version keeps the dump's nodes. Other graphs are not changed.
#pragma once

#include "ir/schema/graphengine.h"
#include "manager/pass.h"

// Turns the root's PlaceHolder and End nodes into inputs and outputs, gives the nodes of stream 0 their
// stream, moves the control edges of constants to their users, and adds a control edge from each Send to its
// Recv. Fails if those edges form a cycle.
[[nodiscard]] bool graphengine_canonicalize(PassRun *run);

// How the tensor of an operand relates to the descriptor on its edge.
typedef enum { GE_OPERAND_EQUAL, GE_OPERAND_RESHAPED, GE_OPERAND_INCOMPATIBLE } GeOperandRelation;

// Compares the dtype and the shape of the tensor of `input`, a connected operand, with those of its
// descriptor.
GeOperandRelation graphengine_compare_operand(const Input *input);
// Inserts a Reshape before each operand of `node` whose descriptor has another shape than its tensor.
// GraphEngine removes Reshape operators, and leaves only that difference. An edge without a descriptor gets
// that of its tensor, so that it survives changes to the producer.
void graphengine_insert_reshapes(Node *node);
// Replaces the operator of `node` by `opcode`, and its attributes by `attrs`. The node keeps its stream.
void graphengine_replace_operator(Node *node, OpCode opcode, const Attrs *attrs);
// Converts a node of GE_FAMILY_RESHAPE with static shapes to a Reshape. Any other node is unchanged.
void graphengine_convert_reshape(Node *node);
// Returns the stream of a GraphEngine node after graphengine_canonicalize(), or -1 if it has none.
int64_t graphengine_get_stream(const Node *node);
