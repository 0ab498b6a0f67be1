// Converts a group of eligible nodes to a KernelDraft, without changing the graph.
//
// Each non-constant dimension of an input is a symbol, and all other sizes are expressions of those. A size
// that no loaded input gives is taken from the shape of an input of the scope, which is then an input too.
//
// As in ONNX Runtime, float16 operators compute in float32. So the tensor for a float16 value may be float32,
// and is rounded only by a Cast of the model, a Concat with float16, or an output.
#pragma once

#include "ops/context.h"
#include "transforms/fuse/cpu/candidates.h"
#include "transforms/fuse/cpu/draft.h"

// A value of the model that an output of the kernel replaces.
typedef struct {
    Value *value;
    const DraftBuffer *output;
    bool is_transposed; // the last two axes of the output must be swapped to give `value`
} KernelResult;

typedef struct {
    KernelDraft draft;            // the result
    const Candidates *candidates; // of the scope
    Analysis *analysis;           // of the graph
    VEC(KernelResult) results;    // in the order of creation
    HashMap buffers;              // from an operand of the kernel to its DraftBuffer
    HashMap tensors;              // from a value of the model to its DraftTensor
    HashMap symbols;              // from a size of the model to the symbol that an input binds
    SizeBinding sizes;            // from a size of the model to any equal size of the kernel
} KernelConverter;

// Converts `nodes`, in topological order, and sets their Candidate.group to the converter that it returns.
// The outputs are the values with a user outside the group that does not only compute sizes. If a node cannot
// be converted, the draft has a `failure_reason`, and that node is its `origin`.
KernelConverter *converter_convert_group(const Candidates *candidates, LoopContext *loops, Nodes nodes,
                                         Arena *arena);
// Makes `value`, a result of one of the converted nodes, an output unless it is one already.
void converter_add_output(KernelConverter *converter, Value *value);

// Returns entry `axis` of the permutation that swaps the last two of `rank` axes.
static inline int converter_swap_last_axes(int axis, int rank) {
    return axis < rank - 2 ? axis : 2 * rank - 3 - axis;
}

// For the conversions of operators.

// The reason of a failure on an invalid node.
#define CONVERTER_INVALID_NODE "its attributes or the ranks of its operands are invalid"

// Returns the kernel's size for `size` of the model. Fails if the kernel cannot derive it.
const Expr *converter_derive_size(KernelConverter *converter, const Expr *size);
// Returns whether converter_derive_size() would succeed.
bool converter_can_derive_size(const KernelConverter *converter, const Expr *size);
// Returns the tensor for the data operand `index` of `node`, or nullptr if it is omitted.
DraftTensor *converter_get_operand(KernelConverter *converter, const Node *node, uint32_t index);
// Returns a Const with the only element of `literal`.
DraftTensor *converter_add_constant(KernelConverter *converter, const Literal *literal);
// Returns an int64 tensor with the one element `size`, of the kernel.
DraftTensor *converter_add_size_value(KernelConverter *converter, const Expr *size);
// Returns `tensor` converted to `dtype`, unless it has that already.
DraftTensor *converter_cast_tensor(KernelConverter *converter, DraftTensor *tensor, DType dtype);
// Return the tensor for the Gather or the GatherND of `context`, or nullptr after a failure. Defined in
// convert_gather.c.
DraftTensor *converter_convert_gather(KernelConverter *converter, const OpContext *context);
DraftTensor *converter_convert_gather_nd(KernelConverter *converter, const OpContext *context);
// Stores the tensor for each output of `node` in `results`.
void converter_convert_operator(KernelConverter *converter, Node *node, DraftTensor **results);
