// Prints expressions and estimates their values.
#include "ir/symbolic/sym.h"

#include <math.h>
#include <stdlib.h>

static double estimate_atom(const Atom *atom) {
    if (atom->kind == ATOM_SYMBOL) return atom->estimate;
    double left = sym_estimate(atom->left), right = sym_estimate(atom->right);
    if (atom->kind == ATOM_DIVIDE) return floor(left / MAX(right, 1));
    return atom->kind == ATOM_MIN ? MIN(left, right) : MAX(left, right);
}

double sym_estimate(const Expr *expr) {
    double sum = (double)expr->constant;
    for (const Term *term = expr->terms; term < expr->terms + expr->term_count; term++) {
        double product = (double)term->coefficient;
        for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++)
            product *= estimate_atom(term->factors[i]);
        sum += product;
    }
    return sum;
}

static void print_operand(Buffer *out, const Expr *expr) {
    const Atom *atom = sym_get_atom(expr);
    bool is_primary = atom && atom->kind != ATOM_DIVIDE && (!atom->name || !strpbrk(atom->name, "+-*/ "));
    if (!is_primary && !sym_is_constant(expr)) buffer_append_char(out, '(');
    sym_print(out, expr);
    if (!is_primary && !sym_is_constant(expr)) buffer_append_char(out, ')');
}

static void print_atom(Buffer *out, const Atom *atom) {
    static const char *const functions[] = {
        [ATOM_MIN] = "min(", [ATOM_MAX] = "max(", [ATOM_BROADCAST] = "broadcast("};
    if (atom->kind == ATOM_SYMBOL) {
        buffer_append_string(out, atom->name ? atom->name : "?");
    } else if (atom->kind == ATOM_DIVIDE) {
        print_operand(out, atom->left);
        buffer_append_string(out, "//");
        print_operand(out, atom->right);
    } else {
        buffer_append_string(out, functions[atom->kind]);
        sym_print(out, atom->left);
        buffer_append_char(out, ',');
        sym_print(out, atom->right);
        buffer_append_char(out, ')');
    }
}

static void print_term(Buffer *out, const Term *term, bool is_first) {
    if (term->coefficient < 0 || !is_first) buffer_append_char(out, term->coefficient < 0 ? '-' : '+');
    if (llabs(term->coefficient) != 1) buffer_printf(out, "%lld*", llabs(term->coefficient));
    for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++) {
        if (i) buffer_append_char(out, '*');
        if (term->coefficient == 1 && !term->factors[1] && term->factors[0]->kind != ATOM_SYMBOL)
            print_atom(out, term->factors[i]);
        else
            print_operand(out, term->factors[i]->expr);
    }
}

void sym_print(Buffer *out, const Expr *expr) {
    if (sym_get_atom(expr)) {
        print_atom(out, sym_get_atom(expr));
        return;
    }
    for (int i = 0; i < expr->term_count; i++) print_term(out, &expr->terms[i], i == 0);
    if (expr->term_count && expr->constant > 0) buffer_append_char(out, '+');
    if (expr->constant || !expr->term_count) buffer_append_integer(out, expr->constant);
}
