// The state and the steps of `quantize`, which visits each scope in topological order. weights.c rewrites the
// nodes whose activations stay floating-point, and static_qdq.c those of the mode "static".
#pragma once

#include "rewrite/match.h"
#include "transforms/quantize/matrix.h"

typedef enum { QUANTIZE_WEIGHTS, QUANTIZE_DYNAMIC, QUANTIZE_STATIC } QuantizeMode;

typedef struct {
    PassRun *run;        // the run of the pass
    Rewriter rewriter;   // has no analysis; its scratch arena is cleared after each node
    QuantizeMode mode;   // the parameter "mode"
    int bits;            // the parameter "bits"
    size_t block_size;   // the parameter "block_size"
    double headroom;     // the parameter "headroom"
    HashMap weights;     // from a constant and its encoding to a QuantizedWeight
    HashMap float_users; // from a constant to a user that is not a layer, or else to itself
    HashMap activations; // from a tensor to its quantised form
} Quantizer;

// A node with a constant weight.
typedef struct {
    Node *node;            // a MatMul, Gemm, Conv, ConvTranspose or Gather
    Value *weight;         // its constant operand
    MatrixRequest request; // how that is quantised
} Layer;

// The constants that replace a weight, in the scope of its layer.
typedef struct {
    Value *codes, *scales;  // the integers and their scales
    QuantizedMatrix matrix; // its arrays are valid for the current node, if the request has `min_scales`
} QuantizedWeight;

// Returns the key of `value` in Quantizer.activations.
static inline uint64_t quantizer_get_tensor_key(const Value *value) {
    return (uint64_t)value->node->id << 32 | (uint32_t)value->port;
}

// Adds a node with one output before `anchor`, and returns that output.
Value *quantizer_add_node(Node *anchor, OpCode code, const Attrs *attrs, Value *const *operands,
                          size_t count);
// Adds a Const with a copy of `data` before `anchor`: a vector of `count` elements, or for 0 a scalar.
Value *quantizer_add_constant(Node *anchor, DType dtype, size_t count, const void *data);
// Returns whether the recorded target accepts all `codes`, and otherwise emits a remark on `node`.
bool quantizer_check_target(Quantizer *quantizer, const Node *node, const OpCode *codes);
// Sets the input moments in the request of `layer` from `statistics`, which may be nullptr.
void quantizer_set_moments(Layer *layer, const TensorStatistics *statistics);
// Quantises the weight of `layer`, or reuses the result for a shared weight. Returns false, and changes
// nothing, if the search for "max_error" keeps the node or the weight is not finite.
[[nodiscard]] bool quantizer_convert_weight(Quantizer *quantizer, const Layer *layer,
                                            QuantizedWeight *result);
// Replaces the weight of `layer` by a DequantizeLinear of `weight`.
void quantizer_attach_weight(Quantizer *quantizer, const Layer *layer, const QuantizedWeight *weight);

// Each rewrites `layer`, and returns whether it did.
bool quantizer_rewrite_product(Quantizer *quantizer, Layer *layer);     // MatMulNBits or MatMulInteger
bool quantizer_rewrite_embedding(Quantizer *quantizer, Layer *layer);   // a Gather of int8 rows
bool quantizer_rewrite_dequantized(Quantizer *quantizer, Layer *layer); // DequantizeLinear of int8 weights
bool quantizer_rewrite_static(Quantizer *quantizer, Layer *layer);      // QDQ

// Returns the statistics of the tensor that `value` is, or that it dequantises; else nullptr.
const TensorStatistics *quantizer_get_statistics(Quantizer *quantizer, Value *value);
// Quantises the outputs of `node`, which has no weight, if its inputs are quantised and it has an integer
// kernel.
void quantizer_propagate_static(Quantizer *quantizer, Node *node);
