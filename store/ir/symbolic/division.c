// Floor division.
#include "ir/symbolic/sym.h"

#include <stdlib.h>

static int64_t compute_floor_quotient(int64_t a, int64_t divisor) {
    return a / divisor - (a % divisor < 0);
}

int64_t sym_compute_gcd(int64_t a, int64_t b) {
    while (b) {
        int64_t remainder = a % b;
        a = b;
        b = remainder;
    }
    return llabs(a);
}

// Returns floor(remainder / divisor), where no coefficient of `remainder` is a multiple of `divisor`.
static const Expr *divide_remainder(Symbols *symbols, const Expr *remainder, int64_t divisor) {
    double low, high;
    if (!remainder) return nullptr;
    sym_get_range(remainder, &low, &high);
    if (low >= 0 && high < (double)divisor) return sym_make_constant(symbols, 0);
    // (x//c + k)//d is (x + k*c)//(c*d), which keeps a chain of strided layers flat.
    const Atom *inner = sym_get_atom(sym_scale(symbols, remainder, 1, -remainder->constant));
    if (inner && inner->kind == ATOM_DIVIDE && sym_is_constant(inner->right)) {
        const Expr *shifted =
            sym_add(symbols, inner->left, sym_scale(symbols, inner->right, remainder->constant, 0));
        return sym_divide(symbols, shifted, sym_scale(symbols, inner->right, divisor, 0));
    }
    return sym_from_atom(symbols, ATOM_DIVIDE, remainder, sym_make_constant(symbols, divisor));
}

static const Expr *divide_by_constant(Symbols *symbols, const Expr *a, int64_t divisor) {
    Term quotient_terms[SYM_MAX_TERMS], remainder_terms[SYM_MAX_TERMS];
    int quotient_count = 0, remainder_count = 0;
    int64_t gcd = divisor, remainder = a->constant % divisor + (a->constant % divisor < 0 ? divisor : 0);
    for (int i = 0; i < a->term_count; i++) {
        if (a->terms[i].coefficient % divisor) {
            remainder_terms[remainder_count++] = a->terms[i];
            gcd = sym_compute_gcd(gcd, a->terms[i].coefficient);
        } else {
            quotient_terms[quotient_count] = a->terms[i];
            quotient_terms[quotient_count++].coefficient /= divisor;
        }
    }
    const Expr *quotient =
        sym_from_terms(symbols, quotient_terms, quotient_count, compute_floor_quotient(a->constant, divisor));
    if (!remainder_count || gcd < 1) return quotient;
    for (int i = 0; i < remainder_count; i++) remainder_terms[i].coefficient /= gcd;
    return sym_add(
        symbols, quotient,
        divide_remainder(symbols, sym_from_terms(symbols, remainder_terms, remainder_count, remainder / gcd),
                         divisor / gcd));
}

// Divides by the factors of `divisor`, not by its coefficient.
static bool cancel_factors(const Term *term, const Term *divisor, Term *quotient) {
    *quotient = (Term){.coefficient = term->coefficient};
    int cancelled_count = 0, count = 0;
    for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++) {
        if (term->factors[i] == divisor->factors[cancelled_count])
            cancelled_count++;
        else
            quotient->factors[count++] = term->factors[i];
    }
    return cancelled_count == SYM_MAX_FACTORS || !divisor->factors[cancelled_count];
}

// Derives a candidate quotient from the last term of `b`, and verifies it by multiplication.
static const Expr *compute_exact_quotient(Symbols *symbols, const Expr *a, const Expr *b) {
    const Term *leading = &b->terms[b->term_count - 1];
    Term terms[SYM_MAX_TERMS];
    int count = 0;
    for (int i = 0; i < a->term_count; i++) count += cancel_factors(&a->terms[i], leading, &terms[count]);
    const Expr *scaled = sym_from_terms(symbols, terms, count, 0);
    if (!scaled || leading->coefficient < 1 ||
        sym_multiply(symbols, scaled, b) != sym_scale(symbols, a, leading->coefficient, 0))
        return nullptr;
    return sym_scale(symbols, a, leading->coefficient, 0)
               ? divide_by_constant(symbols, scaled, leading->coefficient)
               : nullptr;
}

const Expr *sym_divide(Symbols *symbols, const Expr *a, const Expr *b) {
    if (!a || !b) return nullptr;
    if (sym_is_constant(b)) return b->constant > 0 ? divide_by_constant(symbols, a, b->constant) : nullptr;
    const Expr *exact = compute_exact_quotient(symbols, a, b);
    if (exact) return exact;
    return sym_is_at_least_constant(symbols, a, 0) && sym_is_at_least_constant(symbols, b, 0)
               ? sym_from_atom(symbols, ATOM_DIVIDE, a, b)
               : nullptr;
}

const Expr *sym_divide_ceil(Symbols *symbols, const Expr *a, int64_t divisor) {
    return divisor > 0 ? sym_divide(symbols, sym_scale(symbols, a, 1, divisor - 1),
                                    sym_make_constant(symbols, divisor))
                       : nullptr;
}
