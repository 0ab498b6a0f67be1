// Integer arithmetic on sizes and row indices. Static expressions are folded; the others become nodes only
// when size_emit_table() or size_emit_local() is called. Expressions are interned, so equal formulas are
// equal pointers. A nullptr operand stands for a size that is not computable, and gives a nullptr result.
#pragma once

#include "ops/sharding/sharding.h"
#include "transforms/shard/builder.h"

// One number, or a table with an entry for each device.
typedef struct SizeExpr {
    OpCode opcode;                 // OP_Const, OP_Shape, or a binary operator
    struct SizeExpr *left, *right; // the operands of a binary operator
    Value *source_tensor;          // for OP_Shape: the tensor whose size is read
    int axis;                      // for OP_Shape: the axis of `source_tensor`
    size_t count;                  // the number of entries
    int64_t *estimates;            // the entries, with each symbol at its estimated value; exact for OP_Const
    Value *value;                  // caches the result of size_emit_table()
} SizeExpr;

typedef struct {
    NodeBuilder *builder; // builds the nodes, and its anchor determines the current scope
    Symbols *symbols;     // of the analysis
    size_t device_count;  // the length of a per-device table
    Value *device_id;     // the graph input that selects an entry of a table
    HashMap constants;    // from a list of entries to its SizeExpr
    HashMap formulas;     // from an opcode and two operands to their SizeExpr
    HashMap sources; // from an Expr to the SizeExpr that computes it, and the scope in which that is valid
    HashMap shard_ranges; // from a unit count and a block size to their ShardRanges
} SizeBuilder;

// Returns whether all entries of `size` are compile-time constants.
static inline bool size_is_static(const SizeExpr *size) {
    return size->opcode == OP_Const;
}

// Returns the estimated value of `size` on `device`.
static inline int64_t size_get_estimate(const SizeExpr *size, size_t device) {
    return size->estimates[size->count > 1 ? device : 0];
}

// Returns whether `size` is static and equal on all devices.
bool size_is_uniform(const SizeExpr *size);

// Returns the expression that is `value` on all devices.
SizeExpr *size_make_constant(SizeBuilder *sizes, int64_t value);
// Returns `left` `opcode` `right`. `opcode` is Add, Sub, Mul, Min, Max, Div (of a non-negative by a positive
// number), or Expand for broadcasting.
SizeExpr *size_apply_operator(SizeBuilder *sizes, OpCode opcode, SizeExpr *left, SizeExpr *right);
// As size_apply_operator(), with a constant right operand.
SizeExpr *size_apply_constant(SizeBuilder *sizes, OpCode opcode, SizeExpr *left, int64_t right);

// Makes `axis` of `tensor` the source of `symbol`, unless that is already computable. `symbol` may also be an
// expression such as a quotient. The source is valid in the anchor's scope and its nested bodies.
void size_register_symbol_source(SizeBuilder *sizes, const Expr *symbol, Value *tensor, int axis);
// As size_register_symbol_source(), with `size` as the source.
void size_bind_symbol(SizeBuilder *sizes, const Expr *symbol, SizeExpr *size);
// Converts `expr`, or returns nullptr if it is not computable in the anchor's scope.
SizeExpr *size_from_expr(SizeBuilder *sizes, const Expr *expr);
// Returns whether each factor of `spec`, and their product, is computable in the anchor's scope.
bool size_can_compute_spec(SizeBuilder *sizes, ShardingSpec spec);

// Returns an int64 vector of all entries of `size`.
Value *size_emit_table(SizeBuilder *sizes, SizeExpr *size);
// Returns an int64 vector of one element: the entry of `size` for the executing device.
Value *size_emit_local(SizeBuilder *sizes, SizeExpr *size);

// The row ranges of the shards, within one index of a ShardingSpec's outer factor.
//
// Runtimes reject many operators on empty tensors, so a device that owns no row stores a padding row: a copy
// of the first unit of the next owner. Collectives and sums exclude it.
typedef struct {
    SizeExpr *bounds;         // device d owns [bounds[d], bounds[d+1])
    SizeExpr *starts, *stops; // device d stores [starts[d], stops[d]), including any padding row
    SizeExpr *stored_rows;    // stops - starts
    SizeExpr *total;          // the row count of the unsharded tensor
} ShardRanges;

// Returns how many of `unit_count` units each device owns.
[[nodiscard]] SizeExpr *size_count_owned_units(SizeBuilder *sizes, SizeExpr *unit_count);
// Returns the row ranges of `spec`, which must be computable.
const ShardRanges *size_get_shard_ranges(SizeBuilder *sizes, ShardingSpec spec);
