// OpContext is the argument of every operator rule: one node, with the abstract values of its inputs. The
// functions here read its operands and attributes, set its outputs, and record constraints on sizes.
//
// The graph may be invalid in any way, so a rule checks whatever it relies on, and otherwise leaves its
// result unknown. The op_read_ functions return false, without an error, for an unknown or invalid operand.
#pragma once

#include "ops/analysis_state.h"

typedef struct OpContext {
    Analysis *analysis; // the analysis that has inferred the inputs
    Symbols *symbols;   // that of `analysis`
    Node *node;         // the node to which the rule is applied
    OpCode code;        // the opcode of `node`
    const Attrs *attrs; // those of `node`, with references to the caller's attributes resolved
    int64_t opset;      // the imported version of the default domain
    // During inference: the result for each output, followed by spare entries. A size that the rule leaves
    // nullptr becomes a new anonymous symbol.
    AbstractValue *outputs;
    const Expr *trip_count; // set by the rules of Loop and Scan; nullptr if unknown
} OpContext;

// Returns the context of `node`, without `outputs`.
OpContext op_make_context(Analysis *analysis, Node *node);

// Returns the abstract value of operand `index`. That of an omitted operand is unknown.
static inline const AbstractValue *op_get_input(const OpContext *context, size_t index) {
    return abstract_value_get(node_get_operand(context->node, index));
}

// Returns whether the node has operand `index`.
static inline bool op_has_input(const OpContext *context, size_t index) {
    return node_get_operand(context->node, index);
}

// Each of these makes output `port` a tensor of `dtype`, and returns it. A negative `rank` is unknown.
AbstractValue *op_set_output(OpContext *context, size_t port, DType dtype, int rank);
AbstractValue *op_set_output_like(OpContext *context, size_t port, DType dtype, const AbstractValue *shape);
AbstractValue *op_set_output_dims(OpContext *context, size_t port, DType dtype, int rank,
                                  const Expr *const *dims);
#define OP_SET_OUTPUT_DIMS(context, port, dtype, ...)                                                \
    op_set_output_dims(context, port, dtype, sizeof((const Expr *[]){__VA_ARGS__}) / sizeof(Expr *), \
                       (const Expr *[]){__VA_ARGS__})

// Each of these returns the attribute `name`, else its default in the schema, else 0, "" or DT_UNDEFINED. If
// the imported opset lacks the operator or the attribute, the default is that of the nearest version that has
// the attribute, later versions first.
int64_t op_get_int_attr(const OpContext *context, const char *name);
double op_get_float_attr(const OpContext *context, const char *name);
const char *op_get_string_attr(const OpContext *context, const char *name);
DType op_get_dtype_attr(const OpContext *context, const char *name);
// Returns the length of the list attribute `name`, or 0 if it is absent.
int64_t op_get_list_length(const OpContext *context, const char *name);

// Returns the size of `axis`, or nullptr if the rank is unknown or has no such axis. A negative `axis` counts
// from the end.
const Expr *abstract_value_get_dim(const AbstractValue *tensor, int64_t axis);
// Returns the constant expression `value`.
const Expr *op_make_constant_dim(const OpContext *context, int64_t value);
// Returns the more precise of two sizes that must be equal. Either may be nullptr.
const Expr *op_merge_dims(const Expr *a, const Expr *b);
// Converts `axis` to the range [0, rank). Returns false if it is outside [-rank, rank).
[[nodiscard]] bool op_normalize_axis(int64_t axis, int rank, int *normalized);
// Reads and normalizes the attribute "axis", with the default of op_get_int_attr().
[[nodiscard]] bool op_read_axis(const OpContext *context, int rank, int *axis);
// As op_read_axis(), with an explicit `default_value`. INT64_MAX makes the attribute required.
[[nodiscard]] bool op_read_axis_or_default(const OpContext *context, int64_t default_value, int rank,
                                           int *axis);
// Returns the first known dtype among the first `count` operands, which must all have the same one.
DType op_get_common_dtype(const OpContext *context, uint32_t count);

// A list of at most two integers per axis.
typedef struct {
    int count;                   // of `items`
    int64_t items[2 * MAX_RANK]; // only the first `count` are set
} IntList;

// A list of at most two symbolic integers per axis.
typedef struct {
    int count;                       // of `items`
    const Expr *items[2 * MAX_RANK]; // an unknown item is nullptr
} ExprList;

// The result of reading a list. Only LIST_UNKNOWN is false.
typedef enum { LIST_UNKNOWN, LIST_ABSENT, LIST_KNOWN } ListState;
// An operand index that no node has.
constexpr int NO_INPUT = 1 << 20;

// Each of these reads a list that older opsets pass as the attribute `attr_name` (or nullptr) and newer ones
// as operand `input_index` (or NO_INPUT). op_read_expr_list() needs only the length to be known.
ListState op_read_expr_list(const OpContext *context, const char *attr_name, size_t input_index,
                            ExprList *list);
ListState op_read_int_list(const OpContext *context, const char *attr_name, size_t input_index,
                           IntList *list);
// Sets the `rank` entries of `mask` to whether `axes` lists the axis. Returns false if an axis is out of
// range or repeated.
[[nodiscard]] bool op_make_axis_mask(const IntList *axes, int rank, bool *mask);
// Returns the value of an operand that has one integer element, or nullptr if it is unknown.
const Expr *op_get_scalar_input(const OpContext *context, size_t input_index);
// Reads the value of a numeric constant with one element. Returns false for any other `tensor`.
[[nodiscard]] bool abstract_value_get_scalar(Analysis *analysis, const AbstractValue *tensor, double *value);
// Broadcasts `shape` into the `rank` sizes of `dims`, aligning the last axes.
void op_broadcast_dims(const OpContext *context, const Expr **dims, int rank, const Expr *const *shape,
                       int shape_rank);

// Returns whether every run of the graph executes the node: it is in no branch, loop body or kernel.
bool op_is_unconditional(const OpContext *context);
// Records that the node fails because `a` and `b` do not match. `subject` is a plural, such as "the ranks".
void op_report_mismatch(const OpContext *context, const char *subject, const Expr *a, const Expr *b);
// Each op_require_ function records a constraint without which the node fails. An unknown size (nullptr)
// satisfies any constraint. This one requires that `a` equals `b`.
void op_require_equal(const OpContext *context, const char *subject, const Expr *a, const Expr *b);
// Requires that `a` and `b` are equal, or that either is 1.
void op_require_broadcast(const OpContext *context, const Expr *a, const Expr *b);
// Requires that `size` is `target` or 1.
void op_require_broadcast_to(const OpContext *context, const char *subject, const Expr *size,
                             const Expr *target);
// Requires that `size` is not 0.
void op_require_positive(const OpContext *context, const Expr *size);

// Reads the permutation of a Transpose whose input has `rank` axes.
[[nodiscard]] bool op_read_transpose_perm(const OpContext *context, int rank, int *perm);
// Reads the range [start, end) of the axes whose sizes a Shape returns.
void op_read_shape_range(const OpContext *context, int rank, int *start, int *end);
// Returns entry `index` of a Scan's attribute `name`: "scan_input_axes" or "scan_output_axes".
int64_t op_read_scan_axis(const OpContext *context, const char *name, size_t index);
// Sets each entry of `reduced` to whether a reduction covers the axis. `rank` is that of the input.
[[nodiscard]] bool op_read_reduced_axes(const OpContext *context, int rank, bool *reduced);
// Reads the amounts of a Pad: the padding before each of `rank` axes, then the padding after each.
[[nodiscard]] bool op_read_pads(const OpContext *context, int rank, ExprList *pads);
// Returns the scales of a Resize or Upsample, or nullptr unless it has `count` constant scales.
const float *op_get_resize_scales(const OpContext *context, int64_t count);
// Returns the number of examples in the first input of an ai.onnx.ml operator, or nullptr if it is unknown.
const Expr *op_get_example_count(const OpContext *context);

// The range that a Slice selects on one axis.
typedef struct {
    const Expr *start; // the first index, clamped; nullptr if unknown
    const Expr *size;  // the number of selected indices; nullptr if unknown
    int64_t step;      // never 0
    bool is_sliced;    // whether the node lists this axis
} SliceAxis;
// Fills an entry of `slices` for each axis of the input of a Slice.
[[nodiscard]] bool op_read_slice_axes(const OpContext *context, SliceAxis *slices);

// The sliding window of a convolution or pool. The arrays have an entry for each spatial axis.
typedef struct {
    int rank;                     // the number of spatial axes
    int64_t kernel[MAX_RANK];     // "kernel_shape", or else the sizes of the weights
    int64_t stride[MAX_RANK];     // "strides"
    int64_t dilation[MAX_RANK];   // "dilations"
    int64_t pads_begin[MAX_RANK]; // the first half of "pads"
    int64_t pads_end[MAX_RANK];   // the second half of "pads"
    bool is_same_padding;         // "auto_pad" is SAME_UPPER or SAME_LOWER, so the pads are implicit
    bool is_same_lower;           // "auto_pad" is SAME_LOWER
    bool ceil_mode;               // the output size is rounded up
} Window;
// Reads the window of a convolution or pool.
[[nodiscard]] bool op_read_window(const OpContext *context, Window *window);

// Returns the size of the dilated kernel on the spatial axis `axis`.
static inline int64_t op_get_window_extent(const Window *window, int axis) {
    return (window->kernel[axis] - 1) * window->dilation[axis] + 1;
}

// Returns whether the Dropout `node` may be in training mode.
bool op_can_use_training_mode(const Node *node);
