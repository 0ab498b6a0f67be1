// Proofs of the order of two expressions, and min, max and broadcast, which are simplified with them.
#include "ir/symbolic/sym.h"

#include <math.h>

constexpr int MAX_PROOF_DEPTH = 4;

// The product of 0 and an infinite bound is 0, not NaN.
static double multiply_bounds(double a, double b) {
    return a == 0 || b == 0 ? 0 : a * b;
}

static void get_atom_range(const Atom *atom, double *low, double *high) {
    double a_low = atom->lower_bound, a_high = atom->upper_bound, b_low = 1, b_high = 1;
    if (atom->kind != ATOM_SYMBOL) {
        sym_get_range(atom->left, &a_low, &a_high);
        sym_get_range(atom->right, &b_low, &b_high);
    }
    if (atom->kind <= ATOM_DIVIDE) {
        *low = floor(a_low / (a_low < 0 ? MAX(b_low, 1) : MAX(b_high, 1)));
        *high = floor(a_high / MAX(b_low, 1));
    } else {
        *low = atom->kind == ATOM_MAX ? MAX(a_low, b_low) : MIN(a_low, b_low);
        *high = atom->kind == ATOM_MIN ? MIN(a_high, b_high) : MAX(a_high, b_high);
    }
    if (atom->kind == ATOM_BROADCAST) *low = MAX(*low, 0);
    *low = MAX(*low, atom->lower_bound);
}

void sym_get_range(const Expr *expr, double *low, double *high) {
    *low = *high = (double)expr->constant;
    for (const Term *term = expr->terms; term < expr->terms + expr->term_count; term++) {
        double term_low = (double)term->coefficient, term_high = term_low, factor_low, factor_high;
        for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++) {
            get_atom_range(term->factors[i], &factor_low, &factor_high);
            double corners[] = {multiply_bounds(term_low, factor_low), multiply_bounds(term_low, factor_high),
                                multiply_bounds(term_high, factor_low),
                                multiply_bounds(term_high, factor_high)};
            term_low = fmin(fmin(corners[0], corners[1]), fmin(corners[2], corners[3]));
            term_high = fmax(fmax(corners[0], corners[1]), fmax(corners[2], corners[3]));
        }
        *low += term_low;
        *high += term_high;
    }
}

static bool is_nonnegative(Symbols *symbols, const Expr *expr, int depth);

// Replaces the atom of `term` by a bound that can only decrease `expr`, and tries to prove the result
// non-negative.
static bool is_nonnegative_with_bound(Symbols *symbols, const Expr *expr, const Term *term, int depth) {
    const Atom *atom = term->factors[0];
    int64_t k = term->coefficient;
    MATCH(!term->factors[1] && atom->kind != ATOM_SYMBOL);
    const Expr *rest = sym_subtract(symbols, expr, sym_scale(symbols, atom->expr, k, 0));
    if (atom->kind == ATOM_DIVIDE) {
        MATCH(sym_is_constant(atom->right));
        // Use x - (c-1) <= c*(x//c) <= x, and that an integer above -1 is non-negative.
        int64_t c = atom->right->constant;
        const Expr *bound =
            sym_scale(symbols, sym_scale(symbols, atom->left, 1, k > 0 ? 1 - c : 0), k, c - 1);
        return is_nonnegative(symbols, sym_add(symbols, sym_scale(symbols, rest, c, 0), bound), depth);
    }
    bool is_proved_with_left =
        is_nonnegative(symbols, sym_add(symbols, rest, sym_scale(symbols, atom->left, k, 0)), depth);
    bool needs_one_operand = atom->kind == (k > 0 ? ATOM_MAX : ATOM_MIN);
    if (is_proved_with_left == needs_one_operand) return is_proved_with_left;
    return is_nonnegative(symbols, sym_add(symbols, rest, sym_scale(symbols, atom->right, k, 0)), depth);
}

static bool is_nonnegative(Symbols *symbols, const Expr *expr, int depth) {
    double low, high;
    MATCH(expr);
    sym_get_range(expr, &low, &high);
    if (low >= 0 || high < 0) return low >= 0;
    for (int i = 0; i < expr->term_count && depth; i++)
        if (is_nonnegative_with_bound(symbols, expr, &expr->terms[i], depth - 1)) return true;
    return false;
}

bool sym_is_at_least(Symbols *symbols, const Expr *a, const Expr *b) {
    if (sym_is_constant(a) && sym_is_constant(b)) return a->constant >= b->constant;
    return is_nonnegative(symbols, sym_subtract(symbols, a, b), MAX_PROOF_DEPTH);
}

bool sym_is_at_least_constant(Symbols *symbols, const Expr *a, int64_t bound) {
    return sym_is_at_least(symbols, a, sym_make_constant(symbols, bound));
}

bool sym_provably_differ(Symbols *symbols, const Expr *a, const Expr *b) {
    MATCH(a != b);
    const Expr *difference = sym_subtract(symbols, a, b);
    return sym_is_at_least_constant(symbols, difference, 1) ||
           sym_is_at_least(symbols, sym_make_constant(symbols, -1), difference);
}

const Expr *sym_make_min(Symbols *symbols, const Expr *a, const Expr *b) {
    if (!a || !b) return nullptr;
    if (sym_is_at_least(symbols, b, a)) return a;
    return sym_is_at_least(symbols, a, b) ? b : sym_from_atom(symbols, ATOM_MIN, a, b);
}

const Expr *sym_make_max(Symbols *symbols, const Expr *a, const Expr *b) {
    if (!a || !b) return nullptr;
    if (sym_is_at_least(symbols, a, b)) return a;
    return sym_is_at_least(symbols, b, a) ? b : sym_from_atom(symbols, ATOM_MAX, a, b);
}

// Returns whether `narrow` is 1 or equal to `wide` in every execution in which the two are compatible.
static bool is_absorbed(const Expr *wide, const Expr *narrow) {
    if (wide == narrow || sym_equals_constant(narrow, 1) || (sym_is_constant(wide) && wide->constant != 1))
        return true;
    const Atom *outer = sym_get_atom(wide), *inner = sym_get_atom(narrow);
    if (inner && inner->kind == ATOM_MIN && inner->left == wide && sym_is_constant(inner->right) &&
        inner->right->constant > 0)
        return true;
    if (inner && inner->kind == ATOM_BROADCAST)
        return is_absorbed(wide, inner->left) && is_absorbed(wide, inner->right);
    return outer && outer->kind == ATOM_BROADCAST &&
           (is_absorbed(outer->left, narrow) || is_absorbed(outer->right, narrow));
}

const Expr *sym_broadcast(Symbols *symbols, const Expr *a, const Expr *b) {
    if (!a || !b) {
        const Expr *known = a ? a : b;
        return sym_is_constant(known) && known->constant != 1 ? known : nullptr;
    }
    if (is_absorbed(a, b)) return a;
    return is_absorbed(b, a) ? b : sym_from_atom(symbols, ATOM_BROADCAST, a, b);
}
