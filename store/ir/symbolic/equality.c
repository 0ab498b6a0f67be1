// Derives the equality of two atoms from the equality of two expressions.
#include "ir/symbolic/sym.h"

// Returns the one factor of `term` that `other` lacks. Returns nullptr if there are none or several, or if a
// factor that they share may be 0.
static const Atom *find_unshared_factor(Symbols *symbols, const Term *term, const Term *other) {
    const Atom *unshared = nullptr;
    bool is_matched[SYM_MAX_FACTORS] = {};
    for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++) {
        int j = 0;
        while (j < SYM_MAX_FACTORS && (is_matched[j] || other->factors[j] != term->factors[i])) j++;
        if (j < SYM_MAX_FACTORS) {
            if (!sym_is_at_least_constant(symbols, term->factors[i]->expr, 1)) return nullptr;
            is_matched[j] = true;
        } else {
            if (unshared) return nullptr;
            unshared = term->factors[i];
        }
    }
    return unshared;
}

bool sym_solve_equality(Symbols *symbols, const Expr *a, const Expr *b, const Atom **left,
                        const Atom **right) {
    const Expr *difference = sym_subtract(symbols, a, b);
    MATCH(difference && difference->term_count == 2 && !difference->constant);
    const Term *terms = difference->terms;
    MATCH(terms[0].coefficient == -terms[1].coefficient);
    *left = find_unshared_factor(symbols, &terms[0], &terms[1]);
    *right = find_unshared_factor(symbols, &terms[1], &terms[0]);
    return *left && *right;
}
