// A kernel under construction, which is not yet part of the graph. Its tensors are expressions that are
// evaluated only by the Stores that use them, so data movement can be pushed down to the strides of the
// Loads. Where that is impossible, an expression is stored in a temporary buffer and loaded again.
//
// Every tensor has the rank of the kernel, with leading extents of 1. A failure is sticky: each function then
// still returns a tensor, and the caller checks `failure_reason` once per node.
#pragma once

#include "ir/loops/loops.h"

typedef struct DraftTensor DraftTensor;

// An input, an output or a temporary.
typedef struct {
    DType dtype;               // of its elements
    LoopSizes shape;           // as the kernel declares it
    Value *source;             // of an input: the operand of the kernel
    const LoopSizes *elements; // of an input that binds symbols by its elements; else nullptr
    DraftTensor *stored;       // of any other buffer: the tensor that is stored in it
    bool is_output;            // it is among KernelDraft.outputs
    Value *result;             // of an output: the tensor of the model that it replaces, or nullptr
    Value *emitted;            // the output of its Data or Output node, once that exists
} DraftBuffer;

struct DraftTensor {
    OpCode opcode;                         // the operator of its node in the kernel
    Node *origin;                          // the node of the model that it derives from
    const Attrs *attrs;                    // of an elementwise operator or a Const
    DType dtype;                           // of its elements
    const Expr **extents, **strides;       // one for each axis
    DraftTensor **operands;                // without the buffer; an omitted operand is nullptr
    uint32_t operand_count;                // the length of `operands`
    DraftBuffer *buffer;                   // of a Load or IndexedLoad
    const Expr *offset;                    // of those and of an Iota; else nullptr
    const Expr *index_stride, *index_size; // of an IndexedLoad
    bool is_whole_buffer;                  // a Load of all elements, in memory order
    uint64_t axis_mask;                    // the axes of a Reduce, or the axis of a Concat
    LoopReductionKind reduction;           // of a Reduce
    uint64_t reduced_axes;                 // the axes of all Reduces in the expression
    int cost;                              // the number of operators in the expression as a tree; saturates
    DraftTensor *reload;                   // once it is stored: the Load that data movement uses instead
    Value *emitted;                        // the output of its node, once that exists
};

typedef VEC(DraftBuffer *) DraftBuffers;

typedef struct {
    LoopContext *loops;           // owns the sizes
    Arena *arena;                 // owns the tensors and buffers
    int rank;                     // the number of axes
    Node *origin;                 // the node of the model that is being converted
    const char *failure_reason;   // nullptr until a failure
    DraftBuffers inputs, outputs; // in the order of the kernel's ports
    SizePairs equal_sizes;        // see loops_read_equal_sizes()
} KernelDraft;

// Records `reason`, unless there has been a failure.
void draft_fail(KernelDraft *draft, const char *reason);
// Returns `size`. If that is nullptr, fails and returns 1.
const Expr *draft_check_size(KernelDraft *draft, const Expr *size);
// Returns the product of the `count` sizes.
const Expr *draft_multiply_sizes(KernelDraft *draft, const Expr *const *sizes, int count);
// Makes the kernel check at run time that `a` equals `b`, unless they are the same expression.
void draft_require_equal(KernelDraft *draft, const Expr *a, const Expr *b);
// Returns `shape` with leading sizes of 1, so that it has the rank of the kernel.
const Expr **draft_pad_shape(KernelDraft *draft, const LoopSizes *shape);
// Returns the last `rank` extents of `tensor`.
LoopSizes draft_get_shape(const KernelDraft *draft, const DraftTensor *tensor, int rank);

// Returns a copy of `tensor` with its derived fields set. Without `strides`, it is contiguous.
DraftTensor *draft_add_tensor(KernelDraft *draft, DraftTensor tensor);
// Returns a Load of all of `buffer`, as a tensor with `extents`.
DraftTensor *draft_load_buffer(KernelDraft *draft, DraftBuffer *buffer, const Expr **extents);
// Returns the Load of `tensor` if it has been stored, else `tensor`.
DraftTensor *draft_get_current(DraftTensor *tensor);
// Stores `tensor` in a new temporary, and returns the Load of that.
DraftTensor *draft_store_tensor(KernelDraft *draft, DraftTensor *tensor);
// Returns a Load with the elements of `tensor`, which is stored unless it is a Load already.
DraftTensor *draft_materialize_tensor(KernelDraft *draft, DraftTensor *tensor);
// Returns an output with the elements of `tensor` and `rank` axes. Cannot fail. If `may_share` is set, it may
// be an existing output.
DraftBuffer *draft_add_output(KernelDraft *draft, DraftTensor *tensor, int rank, bool may_share);

// Returns the elementwise operator `opcode` of `operands`, which is not copied. `attrs` may be nullptr.
DraftTensor *draft_add_elementwise(KernelDraft *draft, OpCode opcode, const Attrs *attrs, DType dtype,
                                   DraftTensor **operands, uint32_t count);
// Returns `tensor` broadcast against `extents`.
DraftTensor *draft_add_broadcast(KernelDraft *draft, DraftTensor *tensor, const Expr **extents);
// Returns the Concat of `operands`, which is not copied. `extents` gives the axes other than `axis`.
DraftTensor *draft_add_concat(KernelDraft *draft, DraftTensor **operands, uint32_t count, int axis,
                              const Expr **extents);
// Returns the Reduce of the last `axis_count` axes of `tensor`.
DraftTensor *draft_add_reduce(KernelDraft *draft, DraftTensor *tensor, LoopReductionKind kind,
                              int axis_count);

// Data movement, defined in draft_movement.c.

// Returns the tensor whose axis i is axis `perm[i]` of `tensor`.
DraftTensor *draft_transpose_tensor(KernelDraft *draft, DraftTensor *tensor, const int *perm);
// Returns the elements of `tensor`, in row-major order, as a tensor with `extents`.
DraftTensor *draft_reshape_tensor(KernelDraft *draft, DraftTensor *tensor, const Expr **extents);
// Returns the `count` indexes start, start + step, ... of `axis`, which must be in range.
DraftTensor *draft_slice_tensor(KernelDraft *draft, DraftTensor *tensor, int axis, const Expr *start,
                                const Expr *count, int64_t step);

// Adds the Kernel node that replaces `nodes`, and returns it. The caller must redirect the uses of the
// results and remove `nodes`. `axis_names` must be in the graph's arena. Defined in draft_emit.c.
Node *draft_emit_kernel(KernelDraft *draft, Nodes nodes, const Bytes *axis_names);
