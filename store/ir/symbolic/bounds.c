// Bounds that are inferred from the graph, and the ranges of integer types.
#include "ir/symbolic/sym.h"

#include <math.h>

constexpr int MAX_RAISED_ATOMS = 64;

// The atoms whose lower bound was raised to 1, with the bound that each had before.
typedef struct {
    struct {
        Atom *atom;
        double previous_low;
    } entries[MAX_RAISED_ATOMS];
    int count;
} RaisedAtoms;

// Raises the lower bound of each atom that cannot be 0 if `expr` is not.
static void raise_factor_bounds(const Expr *expr, RaisedAtoms *raised) {
    if (!expr || expr->term_count != 1 || expr->constant) return;
    for (int i = 0; i < SYM_MAX_FACTORS && expr->terms->factors[i]; i++) {
        Atom *atom = expr->terms->factors[i];
        double low, high;
        sym_get_range(atom->expr, &low, &high);
        if (low != 0 || raised->count == MAX_RAISED_ATOMS) continue;
        raised->entries[raised->count].atom = atom;
        raised->entries[raised->count++].previous_low = atom->lower_bound;
        atom->lower_bound = 1;
        if (atom->kind != ATOM_SYMBOL && atom->kind != ATOM_MAX) raise_factor_bounds(atom->left, raised);
        if (atom->kind == ATOM_MIN || atom->kind == ATOM_BROADCAST) raise_factor_bounds(atom->right, raised);
    }
}

void sym_assume_positive(const Expr *expr) {
    raise_factor_bounds(expr, &(RaisedAtoms){});
}

// Returns whether `expr` is at least `size`, also where it is a multiple of a sum, as in batch*(past+seq).
static bool is_at_least_size(Symbols *symbols, const Expr *expr, const Expr *size) {
    return sym_is_at_least(symbols, expr, size) ||
           (size->term_count > 1 && sym_is_at_least_constant(symbols, sym_divide(symbols, expr, size), 1));
}

bool sym_is_positive_given(Symbols *symbols, const Expr *expr, const Expr *const *sizes, int count) {
    for (int i = 0; i < count; i++)
        if (expr == sizes[i]) return true;
    RaisedAtoms raised = {};
    for (int i = 0; i < count; i++) raise_factor_bounds(sizes[i], &raised);
    bool is_positive = sym_is_at_least_constant(symbols, expr, 1);
    for (int i = 0; i < count && !is_positive; i++)
        is_positive = !sym_is_constant(sizes[i]) && is_at_least_size(symbols, expr, sizes[i]);
    while (raised.count--)
        raised.entries[raised.count].atom->lower_bound = raised.entries[raised.count].previous_low;
    return is_positive;
}

void sym_assume_size(const Expr *expr) {
    ((Expr *)expr)->is_size = true;
}

bool sym_fits_int32(const Expr *expr) {
    double low, high;
    sym_get_range(expr, &low, &high);
    return expr->is_size || (low >= INT32_MIN && high <= INT32_MAX);
}

// Returns an upper bound of the magnitude of `term`.
static double get_term_bound(const Term *term) {
    // An atom may exceed the bound of a size by a little, as (past+seq+7)//2 does.
    constexpr double MAX_SIZE_FACTOR = 0x1p33;
    constexpr double MAX_SIZE_PRODUCT = 0x1p40;
    double product = 1;
    bool is_product_of_sizes = true;
    for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++) {
        double low, high;
        sym_get_range(term->factors[i]->expr, &low, &high);
        double magnitude = fmax(fabs(low), fabs(high));
        product *= magnitude;
        is_product_of_sizes &=
            magnitude <= MAX_SIZE_FACTOR && (!i || term->factors[i] != term->factors[i - 1]);
    }
    return fabs((double)term->coefficient) *
           (is_product_of_sizes ? fmin(product, MAX_SIZE_PRODUCT) : product);
}

bool sym_fits_int64(const Expr *expr) {
    double bound = fabs((double)expr->constant);
    for (int i = 0; i < expr->term_count; i++) bound += get_term_bound(&expr->terms[i]);
    return expr->is_size || bound < 0x1p63;
}
