// Decides which nodes the target "cpu" may put in a kernel, and how a kernel would get each of their
// operands. Create a Candidates for a scope, and call candidates_classify_node() on its nodes in topological
// order.
#pragma once

#include "ir/loops/loops.h"
#include "rewrite/rewriter.h"

// The export of a kernel needs Range.
constexpr int CANDIDATES_MIN_OPSET = 11;

// How a kernel gets an operand of a node.
typedef enum {
    OPERAND_LOADED,  // as an input whose elements it loads
    OPERAND_DERIVED, // without an edge: it is a small constant, or sizes that the shapes of other inputs give
    OPERAND_BOUND,   // as an input whose elements bind symbols
} OperandRole;

// The part that a value plays in a pattern that ONNX Runtime optimises itself.
typedef enum { CHAIN_NONE, CHAIN_CONSTANT, CHAIN_CONVOLUTION, CHAIN_INTEGER_PRODUCT } RuntimeChain;

// The `pass_data` of each node of the scope.
typedef struct {
    bool is_eligible;     // a kernel may contain the node
    bool computes_sizes;  // its result is sizes that the analysis knows, and it may be removed when unused
    RuntimeChain chain;   // of its outputs
    OperandRole *roles;   // of an eligible node: one for each operand
    uint32_t level;       // a kernel holds nodes of one level; see groups.h
    uint32_t ready_level; // the lowest level of a kernel that can have its outputs as inputs
    uint32_t position;    // the index in the topological order
    uint32_t parent;      // the link of the union-find over positions
    const void *group;    // identifies the kernel that will replace the node; nullptr if there is none
    bool is_live;         // of a node that computes sizes: a node that remains still uses it
} Candidate;

// A dimension of an input of the scope.
typedef struct {
    Value *value;
    int axis;
} SizeOrigin;

typedef struct {
    Rewriter *rewriter;        // has a current analysis
    HashMap size_origins;      // from a size to its SizeOrigin
    uint32_t first_created_id; // set by the caller: the nodes from this id on were created by this pass
} Candidates;

// Returns the Candidate of `node`.
static inline Candidate *candidates_get(const Node *node) {
    return node->pass_data;
}

// Returns the state for `scope`, in the arena of `rewriter`.
Candidates candidates_new(Rewriter *rewriter, Scope *scope);
// Sets the Candidate of `node`. Its producers must have theirs.
void candidates_classify_node(Candidates *candidates, Node *node);
// Returns whether `node` reads a DequantizeLinear or feeds a QuantizeLinear, which ONNX Runtime fuses with
// it.
bool candidates_is_in_quantized_pattern(const Node *node);
// Returns whether the classified `node` is part of a pattern that ONNX Runtime optimises better.
bool candidates_is_left_to_runtime(const Node *node);
// Returns whether a kernel can express the operator, attributes and types of `node`.
bool candidates_is_supported(Analysis *analysis, const Node *node);
// Emits a remark if `node` has an operator that kernels support and an eligible neighbour, but is not
// eligible.
void candidates_explain_node(const Candidates *candidates, const Node *node);
// Returns whether the classified `node` reads from or is read by an eligible node that is not a view.
bool candidates_has_eligible_neighbour(const Node *node);
// Returns whether the elements of the result of `node` are known to the analysis.
bool candidates_has_known_result(const Node *node);
// Returns whether ONNX Runtime runs `node` without moving data.
bool candidates_is_view(const Node *node);
// Returns whether `node` only selects, repeats or reorders the elements of its first operand.
bool candidates_is_movement(const Node *node);
// Returns whether operand `index` of `node` gives sizes, axes or bounds instead of data.
bool candidates_is_parameter(const Node *node, uint32_t index);
// Returns the number of axes that the reduction `node` covers, or 0 unless those are the trailing axes.
int candidates_count_reduced_axes(Analysis *analysis, const Node *node);
// Returns the reduction that `opcode` computes, or LOOP_REDUCTION_COUNT.
LoopReductionKind candidates_find_reduction(OpCode opcode);
// Returns whether `size` is an expression of the keys of `known` and `origins`, either of which may be
// nullptr.
bool candidates_can_derive_size(const Expr *size, const HashMap *known, const HashMap *origins);
