// Decomposes collectives into standard operators, in a graph that holds the tensors of every rank. Validate a
// node with collective_check_attrs(), then call collective_decompose_node() for each output port.
#pragma once

#include "transforms/shard/builder.h"

// Fails, naming `node`, unless its attributes and ports satisfy the preconditions of
// collective_decompose_node().
[[nodiscard]] bool collective_check_attrs(const Node *node, int64_t device_count, Error *error);
// Stores each rank's value of output `port` in `results`. `operands` has `device_count` consecutive tensors
// for each operand of `node`.
void collective_decompose_node(NodeBuilder *builder, const Node *node, size_t device_count,
                               Value *const *operands, size_t port, Value **results);
