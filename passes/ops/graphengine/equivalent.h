// Describes a GraphEngine node as an ONNX operator on logical tensors, so that the rules of that operator
// give the node's cost, sharding and kernel form. Attributes are checked against the descriptors' shapes.
#pragma once

#include "ir/schema/graphengine.h"
#include "ops/graphengine/descriptor.h"

typedef struct {
    const Node *node;      // the GraphEngine node
    Arena *arena;          // owns `attrs` and `inputs`
    OpCode opcode;         // the ONNX operator
    const Attrs *attrs;    // its attributes
    GeTensor *inputs;      // its operands; the node's other operands are never sharded
    uint32_t input_count;  // of `inputs`
    uint32_t data_operand; // the node's operand that is `inputs[0]`; it swaps indices with operand 0
    GeTensor output;       // its result
    bool is_shardable;     // if false, only the cost is known
    bool is_exact;         // the operator computes the node's stored result from its stored operands
} GeEquivalent;

// Fills `equivalent`, with its parts in `arena`. Returns false if `node` is not understood.
[[nodiscard]] bool ge_equivalent_find(const Node *node, Arena *arena, GeEquivalent *equivalent);

// For the files of this directory: each completes `equivalent` for a convolution or a Pooling.
[[nodiscard]] bool ge_equivalent_describe_conv(GeEquivalent *equivalent);
[[nodiscard]] bool ge_equivalent_describe_pooling(GeEquivalent *equivalent);
// Sets the ONNX attribute `name` to a list of `count` integers.
void ge_equivalent_set_ints(GeEquivalent *equivalent, const char *name, const int64_t *values, size_t count);
// Reads `inputs[0]` and `output` as images of equal rank.
[[nodiscard]] bool ge_equivalent_read_images(GeEquivalent *equivalent);
