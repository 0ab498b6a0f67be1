// Symbolic sizes: polynomials with integer coefficients over symbols and over floor division, min, max and
// broadcast. Create a Symbols table, make constants and symbols in it, and combine them with the sym_*
// functions.
//
// Expressions are kept in a normal form and interned, so two are provably equal exactly when their pointers
// are. nullptr means "unknown": every operation propagates it, and returns it if a result overflows or is too
// complex. A size is assumed to be between 0 and 2^31 - 1, and a product of different sizes to be below 2^40.
#pragma once

#include "base/hash_map.h"

constexpr int SYM_MAX_TERMS = 8;         // in one expression, without the constant
constexpr int SYM_MAX_FACTORS = 5;       // in one term
constexpr int SYM_MAX_DEPTH = 6;         // of nested atoms
constexpr int SYM_SMALL_CONSTANTS = 130; // the number of cached constants, from -1 upwards

typedef struct Expr Expr;
typedef enum { ATOM_SYMBOL, ATOM_DIVIDE, ATOM_MIN, ATOM_MAX, ATOM_BROADCAST } AtomKind;

// A variable of the polynomial: a symbol, or an operation that could not be simplified.
typedef struct {
    uint32_t id;                     // increases with the time of creation, and orders the factors of a term
    AtomKind kind;                   // a symbol or the operation
    const char *name;                // of a symbol; nullptr if it is anonymous
    const Expr *left, *right;        // the operands of an operation
    const Expr *expr;                // the expression that consists of this atom
    double lower_bound, upper_bound; // inclusive; sym_assume_positive raises the lower bound
    double estimate;                 // of a symbol: its value in sym_estimate
    const char *declared_name;       // of a dimension of a graph input: batch, where `name` may be batch.2
} Atom;

// A monomial.
typedef struct {
    int64_t coefficient;            // never 0 or INT64_MIN in an Expr
    Atom *factors[SYM_MAX_FACTORS]; // sorted by id, and padded with nullptr
} Term;

// The sum of a constant and terms.
struct Expr {
    int64_t constant;
    const Term *terms;         // sorted by their factors, which are distinct
    int term_count;            // 0 for a constant
    uint32_t id;               // increases with the time of creation
    uint32_t max_symbol_id;    // the highest id among its symbols
    int depth;                 // the nesting depth of its atoms
    bool has_anonymous_symbol; // whether any of its symbols has no name
    bool is_size;              // see sym_assume_size
};

// The interning tables. Expressions from different tables must not be combined.
typedef struct {
    Arena *arena;                      // owns all expressions and atoms
    HashMap expressions, atoms, names; // keyed by normal form, by kind and operands, and by symbol name
    const Expr *small_constants[SYM_SMALL_CONSTANTS]; // the cached constants, indexed by value + 1
    uint32_t last_id;                                 // the last id given to an atom or expression
} Symbols;

// Returns empty tables in `arena`.
Symbols *symbols_new(Arena *arena);
// Returns the expression for `value`.
const Expr *sym_make_constant(Symbols *symbols, int64_t value);
// Returns the symbol `name`, which must outlive `symbols`. For nullptr, returns a new anonymous symbol.
// `estimate` applies only to a new symbol.
const Expr *sym_make_symbol(Symbols *symbols, const char *name, double estimate);

// Returns whether `expr` is known and has no terms.
static inline bool sym_is_constant(const Expr *expr) {
    return expr && !expr->term_count;
}

// Returns whether `expr` is the constant `value`.
static inline bool sym_equals_constant(const Expr *expr, int64_t value) {
    return sym_is_constant(expr) && expr->constant == value;
}

// Returns the atom if `expr` consists of exactly one, else nullptr.
Atom *sym_get_atom(const Expr *expr);

// Return a + b, a - b and a * b.
const Expr *sym_add(Symbols *symbols, const Expr *a, const Expr *b);
const Expr *sym_subtract(Symbols *symbols, const Expr *a, const Expr *b);
const Expr *sym_multiply(Symbols *symbols, const Expr *a, const Expr *b);
// Returns a * factor + offset.
const Expr *sym_scale(Symbols *symbols, const Expr *a, int64_t factor, int64_t offset);
// Returns the product of `count` factors, which is 1 for none.
const Expr *sym_multiply_all(Symbols *symbols, const Expr *const *factors, int count);
// Returns floor(a / b), or nullptr if `b` is a constant below 1. For a symbolic `b`, the division must be
// exact or both operands provably non-negative.
const Expr *sym_divide(Symbols *symbols, const Expr *a, const Expr *b);
// Returns ceil(a / divisor), or nullptr if `divisor` is below 1.
const Expr *sym_divide_ceil(Symbols *symbols, const Expr *a, int64_t divisor);
// Return the minimum and the maximum, which are one of the operands if their order can be proved.
const Expr *sym_make_min(Symbols *symbols, const Expr *a, const Expr *b);
const Expr *sym_make_max(Symbols *symbols, const Expr *a, const Expr *b);
// Returns the size to which `a` and `b` broadcast, assuming that they are compatible.
const Expr *sym_broadcast(Symbols *symbols, const Expr *a, const Expr *b);

// Return whether it can be proved that a >= b, or that a >= bound.
bool sym_is_at_least(Symbols *symbols, const Expr *a, const Expr *b);
bool sym_is_at_least_constant(Symbols *symbols, const Expr *a, int64_t bound);
// Returns whether it can be proved that `a` and `b` are never equal.
bool sym_provably_differ(Symbols *symbols, const Expr *a, const Expr *b);
// Returns whether a == b implies that two atoms are equal, and stores those in `left` and `right`.
bool sym_solve_equality(Symbols *symbols, const Expr *a, const Expr *b, const Atom **left,
                        const Atom **right);
// Records that `expr` is not 0. This raises the lower bounds of its factors if it is a single term.
void sym_assume_positive(const Expr *expr);
// Returns whether it can be proved that `expr` is positive whenever all `count` of `sizes` are.
bool sym_is_positive_given(Symbols *symbols, const Expr *expr, const Expr *const *sizes, int count);
// Records that `expr` is the size of an axis of a tensor, and so below 2^31 like a symbol.
void sym_assume_size(const Expr *expr);
// Return whether every value of `expr` is in the range of the type.
bool sym_fits_int32(const Expr *expr);
bool sym_fits_int64(const Expr *expr);

// Returns the non-negative greatest common divisor.
int64_t sym_compute_gcd(int64_t a, int64_t b);

// Evaluates `expr` with each symbol replaced by its estimate.
double sym_estimate(const Expr *expr);
// Appends a form such as 2*batch+(past+seq)//4. An anonymous symbol is printed as ?.
void sym_print(Buffer *out, const Expr *expr);

// Returns the sum of `terms` and `constant`. Sorts and merges `terms` in place; one without factors is a
// constant.
const Expr *sym_from_terms(Symbols *symbols, Term *terms, int count, int64_t constant);
// Returns the atom for an operation without simplifying it, or nullptr beyond SYM_MAX_DEPTH.
const Expr *sym_from_atom(Symbols *symbols, AtomKind kind, const Expr *left, const Expr *right);
// Stores inclusive bounds of `expr`, from interval arithmetic.
void sym_get_range(const Expr *expr, double *low, double *high);
