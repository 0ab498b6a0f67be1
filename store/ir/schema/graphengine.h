// The schema of GraphEngine's operators: for each, its family, its ONNX equivalent and its operand count.
//
// These operators have no OpCode. Their meaning also depends on their ports' descriptors, which rewrites such
// as CSE do not compare, so to those they remain unknown operators. passes/ops/graphengine has their rules.
#pragma once

#include "ir/graph.h"

#define GRAPHENGINE_DOMAIN "ge"

// Operators of one family have the same operands and attributes.
typedef enum {
    GE_FAMILY_UNKNOWN,         // not listed, or not of the domain "ge"
    GE_FAMILY_BUFFER_FUSION,   // made by buffer fusion, so its type names only its first member
    GE_FAMILY_CONSTANT,        // a Const, or a PlaceHolder for a weight
    GE_FAMILY_HOST_CONSTANT,   // computed on the host from constants alone
    GE_FAMILY_INPUT,           // any other PlaceHolder
    GE_FAMILY_OUTPUT,          // End
    GE_FAMILY_SEND,            // records the event `event_id` on its stream
    GE_FAMILY_RECEIVE,         // waits for that event
    GE_FAMILY_CLEAR,           // zeroes the buffers of other operators
    GE_FAMILY_RANDOM,          // generates random numbers
    GE_FAMILY_ELEMENTWISE,     // with broadcasting
    GE_FAMILY_ELTWISE,         // elementwise, with the operation in `mode`
    GE_FAMILY_PER_CHANNEL,     // elementwise, with further operands that have one element per channel
    GE_FAMILY_TRANS_DATA,      // changes only the layout
    GE_FAMILY_AIPP,            // preprocesses an image
    GE_FAMILY_CONV,            // operands: the image, the filter, a bias and an offset
    GE_FAMILY_DEPTHWISE_CONV,  // likewise, with one group per channel
    GE_FAMILY_CONV_BACKPROP,   // operands: the filter and the image
    GE_FAMILY_POOLING,         // with the operation in `mode`
    GE_FAMILY_FULLY_CONNECTED, // flattens its input from `axis`
    GE_FAMILY_MATMUL,          // operands: two matrices, a bias and an offset
    GE_FAMILY_SOFTMAX,         // along `axes`
    GE_FAMILY_REDUCE,          // along `axes`
    GE_FAMILY_CONCAT,          // along `concat_dim`
    GE_FAMILY_TRANSPOSE,       // by the attribute `perm` or by operand 1
    GE_FAMILY_PAD,             // by operand 1
    GE_FAMILY_RESHAPE,         // changes only the shape
    GE_FAMILY_SELECTION,       // selects elements of operand 0; only its cost is known
} GeFamily;

typedef struct {
    char name[36];     // the operator's type
    GeFamily family;   // determines how the attributes are read
    OpCode equivalent; // the ONNX operator whose rules apply, or OP_Unknown
    int max_operands;  // a node with more connected operands is not understood
} GeSchema;

// Returns whether `node` is of the domain "ge".
bool ge_schema_has_domain(const Node *node);
// Returns the schema of `node`, which is of GE_FAMILY_UNKNOWN if none applies. Never returns nullptr.
const GeSchema *ge_schema_find(const Node *node);
// Returns the family of `node`.
GeFamily ge_schema_get_family(const Node *node);
// Returns whether the outputs of `node` are known to depend only on its operands, without side effects.
bool ge_schema_is_pure(const Node *node);
// Returns the integer attribute `name`, or `default_value` if it is absent. An empty value is 0, since
// protobuf omits zeros.
int64_t ge_schema_get_int(const Node *node, const char *name, int64_t default_value);
