// The interface for writing a decomposition. A decomposition reads Emitter.node, emits nodes with the
// functions here, and returns the value of the first output.
//
// The functions hide the differences between opsets, fold small constants, and decompose an operator that the
// target rejects. A failure is sticky: after it, every function emits nothing and returns nullptr, so a
// decomposition need not check each result.
#pragma once

#include "rewrite/match.h"
#include "transforms/decompose/decompose.h"

// The state that the nested decompositions of one decompose_node() call share.
typedef struct {
    Rewriter *rewriter;
    const DecomposeRequest *request;
    Nodes nodes;                // the emitted nodes, including those that were removed again
    const char *failure_reason; // nullptr until the current attempt fails
} Emission;

// The state of one decomposition of one node.
typedef struct Emitter {
    Emission *emission;
    const struct Emitter *parent; // the decomposition that emitted `node`, or nullptr
    Arena *arena;                 // for temporary data
    Node *node;                   // the node to decompose
    OpContext context;            // reads the operands and attributes of `node`
    Value *input;                 // its first operand
    DType dtype;                  // of `input`
    int rank;                     // of `input`; -1 if unknown
    Value **results;              // by output index; a decomposition sets the used ones after the first
} Emitter;

// One way to express an operator. Lists of these end with an empty entry.
typedef struct {
    OpCode code;
    Value *(*emit)(Emitter *emitter);
} Decomposition;

extern const Decomposition decompose_activations[], decompose_arithmetic[], decompose_attention[],
    decompose_linear[], decompose_movement[], decompose_normalizations[], decompose_reductions[],
    decompose_rotary[], decompose_quantized[], decompose_losses[];

// Makes the attempt fail, unless it has failed already. Returns nullptr.
Value *emitter_fail(Emitter *emitter, const char *format, ...) PRINTF_LIKE(2);
// Fails and returns from a decomposition unless `condition` holds.
#define REQUIRE(emitter, condition, ...)                             \
    do {                                                             \
        if (!(condition)) return emitter_fail(emitter, __VA_ARGS__); \
    } while (0)

// Returns operand `index` of the node, or nullptr.
Value *emitter_get_operand(const Emitter *emitter, size_t index);
// Returns whether output `index` of the node exists and is used.
bool emitter_is_output_used(const Emitter *emitter, size_t index);
// Returns the size of `axis` of `value`, or -1 unless it is static. A negative `axis` counts from the end.
int64_t emitter_get_static_size(const Value *value, int axis);
// Reads `value` if it is a constant with one element.
[[nodiscard]] bool emitter_read_scalar(Emitter *emitter, const Value *value, double *number);
// Returns the opset in which a new node of the operator `code` is written.
int64_t emitter_get_opset(const Emitter *emitter, OpCode code);
// Return `attrs`, which may be nullptr, with one more attribute.
const Attrs *emitter_set_int(Emitter *emitter, const Attrs *attrs, const char *name, int64_t value);
const Attrs *emitter_set_float(Emitter *emitter, const Attrs *attrs, const char *name, double value);

// Emits a node with `output_count` outputs, and returns them, or nullptr. Defined in decompose.c.
Value **emitter_add_outputs(Emitter *emitter, OpCode code, const Attrs *attrs, Value *const *operands,
                            size_t operand_count, size_t output_count);
// Emits a node with one output.
Value *emitter_add_node(Emitter *emitter, OpCode code, const Attrs *attrs, Value *const *operands,
                        size_t count);
// As emitter_add_node(), for the operator OP_`op` without attributes.
#define EMIT(emitter, op, ...) emitter_add_node(emitter, OP_##op, nullptr, VALUES(__VA_ARGS__))

// Emits a constant with the value `literal`, which may belong to any arena.
Value *emitter_add_literal(Emitter *emitter, const Literal *literal);
// Emits a constant of the numeric `dtype` with all elements equal to `number`.
Value *emitter_add_splat(Emitter *emitter, DType dtype, int rank, const int64_t *sizes, double number);
// Emits a scalar with the dtype of `like`.
Value *emitter_add_scalar(Emitter *emitter, const Value *like, double number);
// Emits an int64 vector.
Value *emitter_add_ints(Emitter *emitter, const int64_t *values, size_t count);
// Expands to the two arguments `values, count`.
#define INTS(...) (const int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)

// Emits the binary operator `code` on `value` and the scalar `number`, unless that is an identity.
Value *emitter_apply_scalar(Emitter *emitter, OpCode code, Value *value, double number);
// Emits the binary operator `code`, or returns `value` if `operand` is nullptr.
Value *emitter_apply_optional(Emitter *emitter, OpCode code, Value *value, Value *operand);
// Converts `value`, which may be nullptr, to `dtype` unless it has that already.
Value *emitter_cast(Emitter *emitter, Value *value, DType dtype);
// Converts a float16 or bfloat16 `value`, which may be nullptr, to float32. Returns any other unchanged.
Value *emitter_widen(Emitter *emitter, Value *value);
// Converts `value` to the dtype of the node's first output.
Value *emitter_cast_to_result(Emitter *emitter, Value *value);

// Each of these emits the operator of its name. An axis may be negative, and the rank must be known.
Value *emitter_reshape(Emitter *emitter, Value *value, const int64_t *sizes, size_t count);
Value *emitter_transpose(Emitter *emitter, Value *value, const int64_t *perm, size_t count);
Value *emitter_unsqueeze(Emitter *emitter, Value *value, const int64_t *axes, size_t count);
Value *emitter_squeeze(Emitter *emitter, Value *value, const int64_t *axes, size_t count);
Value *emitter_concat(Emitter *emitter, int axis, Value *const *operands, size_t count);
Value *emitter_gather(Emitter *emitter, Value *value, int axis, Value *indices);
Value *emitter_slice(Emitter *emitter, Value *value, int axis, int64_t start, int64_t end);
// As emitter_slice(), with bounds that are int64 vectors of one element.
Value *emitter_slice_dynamic(Emitter *emitter, Value *value, int axis, Value *start, Value *end);
// Emits the reduction `code` over `axes`.
Value *emitter_reduce(Emitter *emitter, OpCode code, Value *value, bool keeps_dims, const int64_t *axes,
                      size_t count);
// Emits a Clip. Either bound may be infinite.
Value *emitter_clip(Emitter *emitter, Value *value, double min, double max);
// Reshapes `value` to the shape of `like`.
Value *emitter_reshape_like(Emitter *emitter, Value *value, Value *like);
// Returns the size of `axis` of `value` as an int64 vector of one element.
Value *emitter_add_size(Emitter *emitter, Value *value, int axis);
// Returns the int64 vector 0, 1, ... with the size of `axis` of `value`.
Value *emitter_add_indices(Emitter *emitter, Value *value, int axis);
// Reshapes [batch, sequence, head_count * size] to [batch, head_count, sequence, size], and back.
Value *emitter_split_heads(Emitter *emitter, Value *value, int64_t head_count);
Value *emitter_merge_heads(Emitter *emitter, Value *value);
