// The factors of an operator: the ways in which its work can be divided along an axis of static size. Tensor
// parallelism propagates them in both directions. Call factor_list_for_node().
//
// Most factors are derived from the operator's ShardingRule. The others belong to operators that relate axes
// of different sizes, or that hold a size in an attribute. A factor does not depend on the device count.
#pragma once

#include "ops/op_table.h"

// As FactorPort.outer: the axis repeats its dimension a symbolic number of times, as batch * heads does.
constexpr int64_t SYMBOLIC_OUTER = 0;

// The sharded axis of an operand or output. Its size is `outer` times that of its dimension.
typedef struct {
    int axis;      // AXIS_REPLICATED or AXIS_SINGLE_DEVICE if the port is not sharded
    int dimension; // an index into Factor.sizes
    int64_t outer; // the leading factor of the axis, which is not sharded
} FactorPort;

// Index j of `minor`, whose size is n, corresponds to the indices offset + (o * n + j) * inner + k of
// `major`, for every o < outer and k < inner.
typedef struct {
    int major, minor;             // indices into Factor.sizes
    int64_t offset, outer, inner; // see above
    bool is_repeat;               // each index of `minor` is only read, by `inner` indices of `major`
} FactorLink;

// An integer in an attribute or operand that must be adjusted to the local size of a dimension.
typedef struct {
    const char *attribute; // nullptr for an operand
    uint32_t operand;      // the index of an int64 vector
    int index;             // of the element in the attribute or operand
    int dimension;         // an index into Factor.sizes
    int64_t position;      // the element becomes the number of local indices below this index
    bool is_scaled;        // instead, the element is a multiple of the size, and shrinks in proportion
} FactorPatch;

typedef enum {
    FACTOR_PARALLEL,    // the outputs are sharded
    FACTOR_CONTRACTION, // the first output is a partial sum
    FACTOR_LOOKUP,      // the rows of a table are sharded, and each index is found on one device
} FactorKind;

typedef struct {
    FactorKind kind;              // what the outputs are
    FactorPort *inputs, *outputs; // one for each operand and output
    VEC(int64_t) sizes;           // of the dimensions, which `links` connects
    VEC(FactorLink) links;        // the relations between the dimensions
    VEC(FactorPatch) patches;     // ordered by attribute or operand
} Factor;
typedef VEC(Factor *) Factors;

// Returns the factors of a node, allocated in `arena`. Those of a view are ordered from the outermost axis.
Factors factor_list_for_node(const OpContext *context, Arena *arena);
