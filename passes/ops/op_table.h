// The operator table: op_get_info() returns a node's traits and its rules for shape inference, evaluation,
// cost and sharding. Operators of one family share their rules, which are in infer/, evaluate/, cost/ and
// sharding/.
#pragma once

#include "ir/control_flow.h"
#include "ops/sharding/sharding.h"

// A tensor with a static shape and its data in memory.
typedef struct {
    DType dtype;            // of the tensor, also where the elements are expressions
    int rank;               // the number of `dims`
    int64_t dims[MAX_RANK]; // the size of each axis
    int64_t count;          // the number of elements
    size_t element_size;    // in bytes
    char *data;             // row-major; nullptr for an omitted input
} Array;

// The argument of an Evaluator.
typedef struct {
    const OpContext *context; // the node that is evaluated
    const Array *inputs;      // as many as the operator can take
    Array *outputs;           // allocated from the inferred shapes, and zeroed
    Arena *scratch;           // for temporary data
} Evaluation;

// Sets `context->outputs` from the abstract values of the inputs.
typedef void ShapeRule(OpContext *context);
// Computes `evaluation->outputs`. Returns false if the result is undefined or not supported.
typedef bool Evaluator(const Evaluation *evaluation);
// Returns the FLOPs with each symbol at its estimate, or a negative number if they are unknown. A
// multiply-add counts as two.
typedef double FlopsRule(const OpContext *context);

// The bits of OpInfo.traits.
typedef enum {
    TRAIT_ELEMENTWISE = 1,        // each output element depends on the same element of each broadcast input
    TRAIT_COMMUTATIVE = 2,        // the two operands may be swapped
    TRAIT_VIEW = 4,               // only changes the shape of its first input
    TRAIT_COPIES_FIRST_INPUT = 8, // only copies elements of its first input
    TRAIT_COPIES_INPUTS = 16,     // only copies elements of its inputs
    TRAIT_COLLECTIVE = 32,    // every device of its group must run it, and all collectives in the same order
    TRAIT_COMPUTE_BOUND = 64, // convolutions, matrix products, recurrent layers and attention
} OpTrait;

// One row of the table.
typedef struct {
    ShapeRule *infer;                 // nullptr if the outputs have their declared types
    Evaluator *evaluate;              // nullptr if the operator is not folded
    FlopsRule *count_flops;           // if nullptr: 0 FLOPs with `infer`, else unknown
    unsigned traits;                  // a set of OpTrait bits
    ShardingRule *propagate_sharding; // nullptr if the operator needs replicated inputs
} OpInfo;

// Returns the row for `node`. The row is empty for an unknown operator or an unsupported opset.
const OpInfo *op_get_info(const Node *node);

// Returns the row for `opcode`, whatever the opset.
const OpInfo *op_get_opcode_info(OpCode opcode);

// Returns whether `node` has any of `traits`.
static inline bool op_has_trait(const Node *node, unsigned traits) {
    return op_get_info(node)->traits & traits;
}

// Computes a literal in `weights` for each output, from the literals of the inputs. The node must have an
// evaluator. Returns false unless the output shapes are static and the evaluator succeeds. A large evaluation
// is a cancellation point.
[[nodiscard]] bool evaluate_node(const OpContext *context, Weights *weights, Arena *scratch,
                                 const Literal **results);
// Propagates symbolic elements to the outputs of an operator that only copies elements.
void evaluate_symbolic_movement(OpContext *context);
