// The loop level of the IR, and the functions that read and write its attributes. A Kernel's body is a loop
// nest, and a FusedGraph's body is a graph of Kernels.
//
// A kernel's body has the attributes "axes" and "sizes". Its Data and Output nodes are buffers, with a dtype
// and a shape. Every other tensor has "axes", "extents" and "strides". At the indices i, a Load reads the
// buffer's element at offset + i·strides, and a Store writes its operand's element there. Between them are
// Concat, Broadcast, and elementwise operators, which broadcast an operand along each axis on which its
// extent is 1. An Output with an "index" is that output of the kernel.
//
// A Reduce combines its operand along some axes, on which its own extent is 1. An Iota is the int64 tensor
// offset + i·strides. An IndexedLoad is a Load whose address also adds its second operand times
// "index_stride". Each Store is a loop nest over its own extents, so "sizes" is only nominal.
//
// Symbols are local to one fused graph, or to one kernel outside any. They are bound by the shapes of the
// Data buffers, and by the elements of a buffer that lists them as "sizes".
#pragma once

#include "ir/graph.h"
#include "ir/loops/sizes.h"

// The iteration space of a kernel.
typedef struct {
    const Bytes *names; // one for each axis
    LoopSizes sizes;    // the trip count of each axis
} LoopAxes;

// The access pattern of a tensor, with an item for each axis of the kernel. The stride of an extent of 1 is
// 0.
typedef struct {
    LoopSizes extents, strides;
} LoopTensor;

// The memory layout of a Load or Store that accesses each element of a contiguous range once.
typedef struct {
    LoopSizes sizes;         // its extents other than 1, outermost first
    int64_t order[MAX_RANK]; // for each of `sizes`, its index among those extents in axis order
} LoopLayout;

typedef enum {
    LOOP_REDUCTION_SUM,
    LOOP_REDUCTION_MEAN,
    LOOP_REDUCTION_MAX,
    LOOP_REDUCTION_MIN,
    LOOP_REDUCTION_PROD,
    LOOP_REDUCTION_COUNT,
} LoopReductionKind;

// The attributes of a Reduce.
typedef struct {
    LoopReductionKind kind; // "reduction"
    uint64_t axis_mask;     // "axes", with bit i for axis i
} LoopReduction;

// For each LoopReductionKind, the value of the attribute "reduction" and the equivalent ONNX operator.
extern const struct LoopReductionInfo {
    const char *name;
    OpCode opcode;
} loops_reductions[LOOP_REDUCTION_COUNT];

// Returns whether `node`, a member of a kernel's body, is a buffer.
static inline bool loops_is_buffer(const Node *node) {
    return node_get_opcode(node) == OP_Data || node_get_opcode(node) == PB_Output;
}

// Returns whether `node` is valid only inside a kernel.
static inline bool loops_is_loop_level_node(const Node *node) {
    OpCode opcode = node_get_opcode(node);
    return node_is_memory_access(node) || opcode == PB_Broadcast || opcode == PB_Reduce ||
           opcode == PB_Iota || opcode == PB_IndexedLoad;
}

// Returns whether `node` reads the buffer that is its first operand.
static inline bool loops_is_load(const Node *node) {
    return node_get_opcode(node) == PB_Load || node_get_opcode(node) == PB_IndexedLoad;
}

// Returns whether `scope` is the body of a kernel or of a fused graph.
static inline bool scope_is_fused(const Scope *scope) {
    return scope->owner && node_is_fused(scope->owner);
}

// Returns whether `scope` is the body of a kernel.
static inline bool scope_is_kernel(const Scope *scope) {
    return scope->owner && node_get_opcode(scope->owner) == PB_Kernel;
}

// Returns the outermost kernel or fused graph that encloses `node`, or else `node`.
static inline Node *loops_get_outermost_fused_node(const Node *node) {
    while (scope_is_fused(node->scope)) node = node->scope->owner;
    return (Node *)node;
}

// Returns whether a kernel may contain the compute operator `opcode`.
bool loops_supports_operator(OpCode opcode);

// Returns the ONNX operator that a Broadcast, Reduce, Iota or IndexedLoad represents, else the node's opcode.
OpCode loops_get_equivalent_opcode(const Node *node);

// The loops_read_* functions fail only on malformed attributes, so they cannot fail on a verified graph.

// Reads the attribute "axes" of a body or a tensor.
[[nodiscard]] bool loops_read_axis_names(const Attrs *attrs, const Attr **names, Error *error);
// Stores the index of `name` among `names` in *axis. Fails if there is no such axis.
[[nodiscard]] bool loops_find_axis(const Bytes *names, int count, Bytes name, int *axis, Error *error);
// Reads the attributes "axes" and "sizes" of `kernel_body`.
[[nodiscard]] bool loops_read_axes(LoopContext *loops, const Scope *kernel_body, LoopAxes *axes,
                                   Error *error);
// Reads the access pattern of `value`. A tensor is invariant along the axes that it does not list, and a
// Const along all.
[[nodiscard]] bool loops_read_tensor(LoopContext *loops, const LoopAxes *axes, const Value *value,
                                     LoopTensor *tensor, Error *error);
// Reads the attribute "offset" of `load`, which is 0 by default.
[[nodiscard]] bool loops_read_offset(LoopContext *loops, const Node *load, const Expr **offset, Error *error);
// Reads the required attribute `name` of `node`, which is one size.
[[nodiscard]] bool loops_read_size_attr(LoopContext *loops, const Node *node, const char *name,
                                        const Expr **size, Error *error);
// Reads the attributes of `reduce`, in a kernel with `rank` axes.
[[nodiscard]] bool loops_read_reduction(const Node *reduce, int rank, LoopReduction *reduction, Error *error);
// Reads the attribute "equal_sizes" of `kernel_body`: the pairs of sizes that must be equal at run time.
[[nodiscard]] bool loops_read_equal_sizes(LoopContext *loops, const Scope *kernel_body, Arena *arena,
                                          SizePairs *pairs, Error *error);
// Reads the shape from the type of `buffer`.
[[nodiscard]] bool loops_read_shape(LoopContext *loops, const Value *buffer, LoopSizes *shape, Error *error);
// Reads the attribute "axis" of `concat` as an index below `rank`.
[[nodiscard]] bool loops_read_concat_axis(const Node *concat, int rank, int *axis, Error *error);
// Returns the dtype of the result of `load`, to which it converts the buffer's elements.
DType loops_get_load_dtype(const Node *load);

// Returns the attribute "axes". `names` is not copied.
Attr loops_make_axes_attr(const Bytes *names, int count);
// Set the attributes of a kernel's body, and of a tensor. `axes->names` must be allocated in the graph's
// arena.
void loops_write_axes(LoopContext *loops, Scope *kernel_body, const LoopAxes *axes);
void loops_write_tensor(LoopContext *loops, const LoopAxes *axes, Value *value, const LoopTensor *tensor);

// Returns the type of a buffer, in the arena of `graph`.
const Type *loops_make_buffer_type(LoopContext *loops, Graph *graph, DType dtype, const LoopSizes *shape);

// Returns `attrs` without "axes", "extents" and "strides".
const Attrs *loops_remove_loop_attrs(Arena *arena, const Attrs *attrs);

// Returns the access pattern of a scalar: all extents are 1.
LoopTensor loops_make_invariant_tensor(const LoopContext *loops, int rank);
// Computes the row-major access pattern for `extents`. Returns false if a stride is too complex.
bool loops_make_contiguous_tensor(LoopContext *loops, const LoopSizes *extents, LoopTensor *tensor);
// Returns whether `tensor` provably accesses each element of a buffer of `shape` once, and if so sets
// `layout`.
bool loops_tensor_covers_buffer(LoopContext *loops, const LoopTensor *tensor, const LoopSizes *shape,
                                LoopLayout *layout);
// As loops_tensor_covers_buffer, but the element counts may also be one of the pairs in `equal_sizes`.
bool loops_tensor_covers_buffer_given(LoopContext *loops, const LoopTensor *tensor, const LoopSizes *shape,
                                      SizePairs equal_sizes, LoopLayout *layout);
// Broadcasts or concatenates `extents` with those of a further operand of `node`. The caller initialises
// `extents` from the first operand.
[[nodiscard]] bool loops_combine_extents(LoopContext *loops, const Node *node, const LoopSizes *operand,
                                         LoopSizes *extents, Error *error);
// Returns a Concat's extent on an axis that it does not join, given that of the preceding operands: it is
// `extent`, of the next operand, unless that operand's `length` on the joined axis is 0. Returns nullptr if
// too complex.
const Expr *loops_select_concat_extent(LoopContext *loops, const Expr *preceding, const Expr *extent,
                                       const Expr *length);
// Returns the tensor outside all kernels, partitions and bodies that a Data buffer receives.
Value *loops_get_buffer_source(Value *buffer);
