// Adapts a graph to input sizes that were numbers and have changed, since exporters write such sizes into
// constants.
//
// The graph is analysed with the old sizes, and again with a symbol for each changed size, which identifies
// the axes that depend on it. Every rewrite preserves the results at the old sizes.
//
// Call size_change_record_old_sizes(), update the declared types, then call size_change_rewrite_graph().
#pragma once

#include "ops/op_table.h"
#include "rewrite/match.h"
#include "rewrite/rewriter.h"

// An input size that was a number and has changed.
typedef struct {
    int64_t old_size; // the number before the change
    bool is_batch;    // it is the first axis of an input
} ChangedSize;

typedef struct {
    PassRun *run;                 // receives statistics and the error
    Nodes inputs;                 // of the root, which have their new types
    const Type *const *old_types; // of `inputs`
    const bool *is_affected;      // by node id: it depends on an input with a changed size
    size_t affected_id_count;     // the length of `is_affected`
    Analysis *analysis;           // at the sizes that are being examined
    Rewriter rewriter;            // erases dead nodes and classifies effects
    HashMap changed_sizes;        // from the Atom that stands for a changed size to its ChangedSize
    HashMap old_abstract_values;  // from a Value to its AbstractValue at the old sizes
    HashMap
        outer_sizes; // from a size that a Reshape merged to the product of the factors before the changed one
    HashMap assumptions;           // from a Value to the preceding Reshape whose batch axis was ambiguous
    HashMap data_dependent_values; // the Values that depend on the elements of an input, or on a side effect
    const Node *call;              // the outermost call whose function is being visited, or nullptr
    bool has_assumed;              // `assumptions` has or had an entry
    int64_t rewritten_count;       // of operands
} SizeChange;

// Records the abstract values at the old sizes, so only the inputs' declared types may have changed yet. The
// first five fields of `change` must be set.
void size_change_record_old_sizes(SizeChange *change);
// Rewrites the constants that hold an old size. Fails, naming the node, where one cannot be rewritten.
[[nodiscard]] bool size_change_rewrite_graph(SizeChange *change);
// Returns whether the size `old_dim` is a number and `new_dim` is not that number.
bool size_change_replaces_number(const Dim *old_dim, const Dim *new_dim);

// The rest is shared by the files that implement the above.

// Returns the abstract value of `value` at the old sizes. Never nullptr.
const AbstractValue *size_change_get_old_abstract_value(const SizeChange *change, const Value *value);
// Returns whether `size` provably depends on a changed size.
bool size_change_affects_size(const SizeChange *change, const Expr *size);
// Returns the ChangedSize if `size` is a product with exactly one changed factor; else nullptr.
const ChangedSize *size_change_find_factor(const SizeChange *change, const Expr *size);
// Sets ERROR_UNPROCESSABLE with the formatted message, prefixed by `node`, and returns false.
[[nodiscard]] bool size_change_fail_at_node(SizeChange *change, const Node *node, const char *format, ...)
    PRINTF_LIKE(3);
// Adds a node with one output before `anchor`, analyses it, and returns the output.
Value *size_change_add_node(SizeChange *change, Node *anchor, OpCode opcode, const Attrs *attrs,
                            Values operands);
// Adds a constant int64 vector before `anchor`.
Value *size_change_add_ints(SizeChange *change, Node *anchor, const int64_t *values, int64_t count);
// Adds the nodes that compute the size of `tensor` on `axis`, as a vector of one element.
Value *size_change_add_size(SizeChange *change, Node *anchor, Value *tensor, int64_t axis);
// Replaces an operand of `node`, and removes what only the old one needed. Fails inside a function.
[[nodiscard]] bool size_change_set_operand(SizeChange *change, Node *node, size_t index, Value *value);

// New entries for an operand that is a shape.
typedef struct {
    ExprList entries;              // the operand's; a constant may be changed in place
    Value *computed[2 * MAX_RANK]; // unless nullptr, a vector of one element that replaces the entry
} ShapeOperand;
// Replaces the operand `index` of `node` by `shape`.
[[nodiscard]] bool size_change_set_shape(SizeChange *change, Node *node, size_t index,
                                         const ShapeOperand *shape);

// Rewrites the target of a Reshape, and analyses it; of a Flatten it only records the merged axes.
[[nodiscard]] bool size_change_adapt_reshape(SizeChange *change, Node *node);
// Rewrites the other operands that hold an old size. `node` is yet to be analysed.
[[nodiscard]] bool size_change_adapt_operands(SizeChange *change, Node *node);
// Fails if `node`, which has been analysed, would drop or mix the rows of a changed batch.
[[nodiscard]] bool size_change_check_rows(SizeChange *change, Node *node);
// Fails if an assumed batch axis leaves the batch merged into a graph output, other than as its outermost
// factor.
[[nodiscard]] bool size_change_check_outputs(SizeChange *change);
