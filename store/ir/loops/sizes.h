// The symbolic sizes of kernels. Attributes store them as strings such as "s1+2*s2"; a LoopContext parses and
// formats those. A SizeBinding maps a kernel's symbols to the actual sizes at one use of the kernel.
#pragma once

#include "base/vec.h"
#include "ir/attr.h"
#include "ir/symbolic/sym.h"

// The estimate for a symbol of a kernel that no operand binds.
constexpr int ESTIMATED_UNBOUND_SIZE = 128;

// Reads and writes the sizes of any number of kernels. Equal sizes are equal pointers.
typedef struct LoopContext {
    Arena *arena;           // owns the context
    Symbols *symbols;       // interns the parsed sizes
    const Expr *zero, *one; // the constants 0 and 1
    HashMap parsed;         // from a string to its size
    HashMap written;        // from a tensor's axes, extents and strides to their attributes
    Buffer *scratch_buffer; // scratch space for formatting and for keys
} LoopContext;

typedef struct {
    int rank;                    // the number of items
    const Expr *items[MAX_RANK]; // one size for each axis
} LoopSizes;

// Returns a context with its own Symbols.
LoopContext *loops_new_context(Arena *arena);

// Returns whether `string` has the syntax of a single symbol.
bool loop_size_is_symbol(const char *string);
// Parses the syntax that sym_print writes. Fails if `string` is malformed or too complex.
[[nodiscard]] bool loop_size_parse(LoopContext *loops, const char *string, const Expr **size, Error *error);
// Returns `size` as a string in the arena of `loops`.
const char *loop_size_format(LoopContext *loops, const Expr *size);
// Return whether a > b, or a != b, can be proved.
bool loop_size_provably_exceeds(Symbols *symbols, const Expr *a, const Expr *b);
bool loop_size_provably_differs(Symbols *symbols, const Expr *a, const Expr *b);
// Returns false if it can be proved that `a` and `b` differ and that neither is 1.
bool loop_sizes_can_broadcast(LoopContext *loops, const Expr *a, const Expr *b);
// Returns whether the ranks and all sizes are equal.
bool loop_sizes_equal(const LoopSizes *a, const LoopSizes *b);
// Returns `sizes` without the items that are the constant 1.
LoopSizes loop_sizes_remove_ones(const LoopSizes *sizes);

// Convert from and to an attribute, which holds integers or, if any size is symbolic, strings.
[[nodiscard]] bool loop_sizes_read_attr(LoopContext *loops, const Attr *attr, LoopSizes *sizes, Error *error);
Attr loop_sizes_make_attr(LoopContext *loops, Arena *arena, const char *name, const LoopSizes *sizes);

// A size as a kernel declares it, and the actual size of the operand.
typedef struct {
    const Expr *declared, *actual;
} SizePair;
typedef VEC(SizePair) SizePairs;

typedef struct {
    Symbols *symbols; // of the actual sizes
    HashMap known;    // from a declared size to its actual size
} SizeBinding;

// Solves the pairs for the declared symbols.
SizeBinding loop_sizes_bind(Symbols *actual, SizePairs pairs, Arena *arena);
// Returns the actual size for `declared`, or nullptr if it is too complex. A symbol that the pairs do not
// determine becomes an anonymous symbol.
const Expr *loop_size_substitute(SizeBinding *binding, const Expr *declared);
