// The normal form and its interning, addition and multiplication.
#include "ir/symbolic/sym.h"

#include <math.h>
#include <stdckdint.h>

Symbols *symbols_new(Arena *arena) {
    Symbols *symbols = NEW(arena, Symbols);
    symbols->arena = arena;
    symbols->expressions = symbols->atoms = symbols->names = hash_map_new(arena);
    return symbols;
}

static void summarize_atoms(Expr *expr) {
    for (const Term *term = expr->terms; term < expr->terms + expr->term_count; term++) {
        for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++) {
            const Atom *atom = term->factors[i];
            bool is_symbol = atom->kind == ATOM_SYMBOL;
            expr->max_symbol_id =
                MAX(expr->max_symbol_id,
                    is_symbol ? atom->id : MAX(atom->left->max_symbol_id, atom->right->max_symbol_id));
            expr->depth = MAX(expr->depth, is_symbol ? 0 : 1 + MAX(atom->left->depth, atom->right->depth));
            expr->has_anonymous_symbol |=
                is_symbol ? !atom->name
                          : atom->left->has_anonymous_symbol || atom->right->has_anonymous_symbol;
        }
    }
}

static const Expr *intern_expression(Symbols *symbols, const Term *terms, int count, int64_t constant) {
    struct {
        int64_t constant;
        Term terms[SYM_MAX_TERMS];
    } key;
    key.constant = constant;
    for (int i = 0; i < count; i++) key.terms[i] = terms[i];
    HashMapEntry *entry = hash_map_get_or_add(
        &symbols->expressions, (Bytes){(const char *)&key, sizeof constant + (size_t)count * sizeof(Term)});
    if (!entry->value) {
        Expr *expr = entry->value = NEW(symbols->arena, Expr);
        *expr = (Expr){.constant = constant,
                       .terms = (const Term *)(entry->key + sizeof constant),
                       .term_count = count,
                       .id = ++symbols->last_id};
        summarize_atoms(expr);
    }
    return entry->value;
}

const Expr *sym_make_constant(Symbols *symbols, int64_t value) {
    if (value < -1 || value >= SYM_SMALL_CONSTANTS - 1) return intern_expression(symbols, nullptr, 0, value);
    if (!symbols->small_constants[value + 1])
        symbols->small_constants[value + 1] = intern_expression(symbols, nullptr, 0, value);
    return symbols->small_constants[value + 1];
}

static int compare_factors(const Term *a, const Term *b) {
    for (int i = 0; i < SYM_MAX_FACTORS; i++)
        if (a->factors[i] != b->factors[i])
            return COMPARE(a->factors[i] ? a->factors[i]->id : 0, b->factors[i] ? b->factors[i]->id : 0);
    return 0;
}

const Expr *sym_from_terms(Symbols *symbols, Term *terms, int count, int64_t constant) {
    int sorted_count = 0, kept_count = 0;
    for (int i = 0; i < count; i++) {
        Term term = terms[i];
        int index = 0;
        while (index < sorted_count && compare_factors(&terms[index], &term) < 0) index++;
        int64_t *sum = !term.factors[0] ? &constant
                       : index < sorted_count && !compare_factors(&terms[index], &term)
                           ? &terms[index].coefficient
                           : nullptr;
        if (sum && ckd_add(sum, *sum, term.coefficient)) return nullptr;
        if (sum) continue;
        memmove(&terms[index + 1], &terms[index], (size_t)(sorted_count++ - index) * sizeof(Term));
        terms[index] = term;
    }
    for (int i = 0; i < sorted_count; i++) {
        if (terms[i].coefficient == INT64_MIN) return nullptr;
        if (terms[i].coefficient) terms[kept_count++] = terms[i];
    }
    if (kept_count > SYM_MAX_TERMS) return nullptr;
    return kept_count ? intern_expression(symbols, terms, kept_count, constant)
                      : sym_make_constant(symbols, constant);
}

static const Expr *create_atom(Symbols *symbols, Atom prototype) {
    Atom *atom = CLONE(symbols->arena, &prototype, 1);
    atom->id = ++symbols->last_id;
    return atom->expr = intern_expression(symbols, &(Term){.coefficient = 1, .factors = {atom}}, 1, 0);
}

const Expr *sym_make_symbol(Symbols *symbols, const char *name, double estimate) {
    HashMapEntry *entry = name ? hash_map_get_or_add(&symbols->names, bytes_from_string(name)) : nullptr;
    if (entry && entry->value) return entry->value;
    const Expr *expr = create_atom(
        symbols, (Atom){.name = name, .upper_bound = INT32_MAX, .estimate = estimate, .declared_name = name});
    if (entry) entry->value = (void *)expr;
    return expr;
}

const Expr *sym_from_atom(Symbols *symbols, AtomKind kind, const Expr *left, const Expr *right) {
    if (MAX(left->depth, right->depth) >= SYM_MAX_DEPTH) return nullptr;
    bool is_swapped =
        kind != ATOM_DIVIDE && (sym_is_constant(left) || (!sym_is_constant(right) && left->id > right->id));
    Atom atom = {.kind = kind,
                 .left = is_swapped ? right : left,
                 .right = is_swapped ? left : right,
                 .lower_bound = -INFINITY,
                 .upper_bound = INFINITY};
    uint32_t key[] = {kind, atom.left->id, atom.right->id};
    HashMapEntry *entry = hash_map_get_or_add(&symbols->atoms, HASH_KEY(key));
    if (!entry->value) entry->value = (void *)create_atom(symbols, atom);
    return entry->value;
}

Atom *sym_get_atom(const Expr *expr) {
    bool is_atom = expr && expr->term_count == 1 && !expr->constant && expr->terms->coefficient == 1 &&
                   !expr->terms->factors[1];
    return is_atom ? expr->terms->factors[0] : nullptr;
}

// Returns a + b * factor.
static const Expr *add_scaled_expression(Symbols *symbols, const Expr *a, const Expr *b, int64_t factor) {
    int64_t constant;
    if (!a || !b || ckd_mul(&constant, b->constant, factor) || ckd_add(&constant, a->constant, constant))
        return nullptr;
    Term terms[2 * SYM_MAX_TERMS];
    int count = 0;
    for (int i = 0; i < a->term_count; i++) terms[count++] = a->terms[i];
    for (int i = 0; i < b->term_count; i++, count++) {
        terms[count] = b->terms[i];
        if (ckd_mul(&terms[count].coefficient, b->terms[i].coefficient, factor)) return nullptr;
    }
    return sym_from_terms(symbols, terms, count, constant);
}

const Expr *sym_add(Symbols *symbols, const Expr *a, const Expr *b) {
    return add_scaled_expression(symbols, a, b, 1);
}

const Expr *sym_subtract(Symbols *symbols, const Expr *a, const Expr *b) {
    return add_scaled_expression(symbols, a, b, -1);
}

const Expr *sym_scale(Symbols *symbols, const Expr *a, int64_t factor, int64_t offset) {
    return factor == 1 && !offset
               ? a
               : add_scaled_expression(symbols, sym_make_constant(symbols, offset), a, factor);
}

static bool multiply_terms(const Term *a, const Term *b, Term *product) {
    *product = (Term){};
    for (int i = 0, j = 0, count = 0;; count++) {
        Atom *left = i < SYM_MAX_FACTORS ? a->factors[i] : nullptr,
             *right = j < SYM_MAX_FACTORS ? b->factors[j] : nullptr;
        if (!left && !right) return !ckd_mul(&product->coefficient, a->coefficient, b->coefficient);
        MATCH(count < SYM_MAX_FACTORS);
        product->factors[count] =
            left && (!right || left->id <= right->id) ? a->factors[i++] : b->factors[j++];
    }
}

const Expr *sym_multiply(Symbols *symbols, const Expr *a, const Expr *b) {
    if (!a || !b) return nullptr;
    if (sym_is_constant(a) || sym_is_constant(b))
        return sym_is_constant(a) ? sym_scale(symbols, b, a->constant, 0)
                                  : sym_scale(symbols, a, b->constant, 0);
    Term terms[(SYM_MAX_TERMS + 1) * (SYM_MAX_TERMS + 1)], a_constant = {.coefficient = a->constant},
                                                           b_constant = {.coefficient = b->constant};
    int count = 0;
    for (int i = 0; i <= a->term_count; i++)
        for (int j = 0; j <= b->term_count; j++)
            if (!multiply_terms(i < a->term_count ? &a->terms[i] : &a_constant,
                                j < b->term_count ? &b->terms[j] : &b_constant, &terms[count++]))
                return nullptr;
    return sym_from_terms(symbols, terms, count, 0);
}

const Expr *sym_multiply_all(Symbols *symbols, const Expr *const *factors, int count) {
    const Expr *product = sym_make_constant(symbols, 1);
    for (int i = 0; i < count; i++) product = sym_multiply(symbols, product, factors[i]);
    return product;
}
