// The conversion of one node, shared by the files of this directory. A node moves one opset at a time. At
// each step, an adapter handles a change of meaning, and the schema gives the change of signature.
#pragma once

#include "ir/schema/schema.h"
#include "rewrite/match.h"

// Adapters write new nodes in this opset, whatever the target. The nodes are converted afterwards.
constexpr int EMITTED_OPSET = 18;

typedef struct {
    Rewriter *rewriter;
    Arena *arena;         // the graph's, for attributes
    Node *node;           // the node that is converted
    int64_t opset;        // the opset in which `node` is currently written
    int64_t target_opset; // the opset of its scope
    bool is_emitted;      // an adapter created `node`, so the edit log keeps that adapter's rule
    bool is_replaced;     // the running adapter has called opset_replace_node()
    bool was_upsample;    // `node` was an Upsample, whose scales are at least 1
    Nodes emitted_nodes;  // in EMITTED_OPSET and in topological order
    const char *reason;   // set by opset_refuse()
} Conversion;

// Converts the node across one opset boundary. Returns false, through opset_refuse(), before any change that
// is invalid in the current opset.
typedef bool AdapterFunction(Conversion *conversion);

// A change of meaning between two consecutive opsets. A table of adapters ends with an entry without `ops`.
typedef struct {
    const OpCode *ops;          // terminated by OP_Unknown
    int opset;                  // the newer of the two opsets
    const char *rule;           // for the edit log
    AdapterFunction *upgrade;   // nullptr if the newer version includes the older one
    AdapterFunction *downgrade; // nullptr if the schema gives the conversion
} Adapter;

extern const Adapter opset_shape_adapters[], opset_math_adapters[], opset_image_adapters[],
    opset_layer_adapters[], opset_kernel_adapters[];

// Converts `node` from `*opset` to the opset of its scope. Returns nullptr, or the reason for a failure,
// after which `*opset` is the opset in which the node is written.
[[nodiscard]] const char *opset_convert_node_from(Rewriter *rewriter, Node *node, int64_t *opset);
// Returns whether a conversion of `node` between the two opsets depends on its attributes.
bool opset_has_changed_definition(const Node *node, int64_t source_opset, int64_t target_opset);
// Returns whether the two opsets allow different types for the operator of `node`.
bool opset_has_changed_types(const Node *node, int64_t source_opset, int64_t target_opset);

// Moves attributes to inputs or back, and drops the attributes and unused outputs that the version `to`
// lacks.
[[nodiscard]] bool opset_convert_signature(Conversion *conversion, const OpSchema *from, const OpSchema *to);
// Computes the node in a wider dtype if the target opset lacks its dtype, and checks the result's types.
[[nodiscard]] bool opset_convert_dtypes(Conversion *conversion);
// Sets the lowest IR version that has `opset` and the other features of `graph`.
void opset_set_ir_version(Graph *graph, int64_t opset);

// Sets the reason for a failure, and returns false.
bool opset_refuse(Conversion *conversion, const char *format, ...) PRINTF_LIKE(2);
// Sets `rank` to that of operand `index`, or refuses if it is unknown.
[[nodiscard]] bool opset_require_rank(Conversion *conversion, size_t index, int *rank);
// Credits the following edits to `rule`, unless an adapter created the node.
void opset_set_rule(const Conversion *conversion, const char *rule);

// Return operand `index` of the node, and its abstract value.
Value *opset_get_operand(const Conversion *conversion, size_t index);
const AbstractValue *opset_get_input(const Conversion *conversion, size_t index);
// Returns the node's context, in its current opset.
OpContext opset_make_context(const Conversion *conversion);
// Return the attribute `name`, or its default in the current opset.
int64_t opset_get_int(const Conversion *conversion, const char *name);
const char *opset_get_string(const Conversion *conversion, const char *name);
// Returns whether the string attribute `name`, or its default, is `expected`.
bool opset_has_string(const Conversion *conversion, const char *name, const char *expected);

// Each of these edits the attributes of the node.
void opset_set_int(Conversion *conversion, const char *name, int64_t value);
void opset_set_ints(Conversion *conversion, const char *name, const int64_t *values, int count);
void opset_set_string(Conversion *conversion, const char *name, const char *value);
void opset_remove_attr(Conversion *conversion, const char *name);
// Omits operand `index`, and removes trailing omitted operands.
void opset_remove_operand(Conversion *conversion, size_t index);

// Expands to the two arguments `values, count`.
#define INTS(...) \
    (const int64_t[]){__VA_ARGS__}, (int)(sizeof((const int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

// Returns an attribute set with one integer, or with one list of integers.
const Attrs *opset_make_int_attrs(const Conversion *conversion, const char *name, int64_t value);
const Attrs *opset_make_ints_attrs(const Conversion *conversion, const char *name, const int64_t *values,
                                   int count);

// Each of these adds nodes before the node, and returns their result, which is a Const if it is small and
// known. Nodes that end up unused are erased.
Value *opset_emit(Conversion *conversion, OpCode code, const Attrs *attrs, Value *const *operands,
                  size_t count);
Value *opset_emit_constant(Conversion *conversion, DType dtype, int rank, const int64_t *sizes,
                           const void *data);
Value *opset_emit_ints(Conversion *conversion, const int64_t *values, int count);
// `dtype` must be numeric.
Value *opset_emit_scalar(Conversion *conversion, DType dtype, double value);
Value *opset_emit_cast(Conversion *conversion, Value *value, DType dtype);
Value *opset_emit_shape(Conversion *conversion, Value *value);
// The size of `axis` of `value`, as a vector with one element.
Value *opset_emit_size(Conversion *conversion, Value *value, int64_t axis);
// The elements [start, end) of `axis` of `value`.
Value *opset_emit_slice(Conversion *conversion, Value *value, int64_t axis, int64_t start, int64_t end);
// The elements at `indices` of the concatenation of the vectors `first` and `second`.
Value *opset_emit_selection(Conversion *conversion, Value *first, Value *second, const int64_t *indices,
                            int count);

// Turns the node, which has one output, into another operator, written in EMITTED_OPSET. Returns true.
bool opset_replace_node(Conversion *conversion, OpCode code, const Attrs *attrs, Value *const *operands,
                        size_t count);
// Moves the uses, name and type of output `port` to a new node, and returns that node, which
// opset_finish_epilogue() must complete. The output becomes a tensor of `dtype` and `rank`.
Node *opset_begin_epilogue(Conversion *conversion, uint32_t port, DType dtype, int rank);
void opset_finish_epilogue(Conversion *conversion, Node *epilogue, OpCode code, const Attrs *attrs,
                           Value *const *operands, size_t count);
// Applies `code` to output `port`, which becomes a tensor of `dtype` and `rank`. `operand` is the second
// operand of `code`, or nullptr.
void opset_append_operator(Conversion *conversion, uint32_t port, DType dtype, int rank, OpCode code,
                           const Attrs *attrs, Value *operand);
// Casts output `port`, which the node now computes in `dtype`, back to its original dtype.
void opset_append_cast(Conversion *conversion, uint32_t port, DType dtype);
