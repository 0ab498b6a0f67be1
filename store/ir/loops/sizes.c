#include "ir/loops/sizes.h"

LoopContext *loops_new_context(Arena *arena) {
    Symbols *symbols = symbols_new(arena);
    LoopContext loops = {.arena = arena,
                         .symbols = symbols,
                         .zero = sym_make_constant(symbols, 0),
                         .one = sym_make_constant(symbols, 1),
                         .parsed = hash_map_new(arena),
                         .written = hash_map_new(arena),
                         .scratch_buffer = buffer_new(arena)};
    return CLONE(arena, &loops, 1);
}

const char *loop_size_format(LoopContext *loops, const Expr *size) {
    loops->scratch_buffer->size = 0;
    sym_print(loops->scratch_buffer, size);
    return hash_map_get_or_add(&loops->parsed, buffer_get_bytes(loops->scratch_buffer))->key;
}

bool loop_size_provably_exceeds(Symbols *symbols, const Expr *a, const Expr *b) {
    return a != b && sym_is_at_least(symbols, a, sym_scale(symbols, b, 1, 1));
}

bool loop_size_provably_differs(Symbols *symbols, const Expr *a, const Expr *b) {
    return loop_size_provably_exceeds(symbols, a, b) || loop_size_provably_exceeds(symbols, b, a);
}

bool loop_sizes_can_broadcast(LoopContext *loops, const Expr *a, const Expr *b) {
    return !loop_size_provably_differs(loops->symbols, a, b) ||
           !loop_size_provably_differs(loops->symbols, a, loops->one) ||
           !loop_size_provably_differs(loops->symbols, b, loops->one);
}

bool loop_sizes_equal(const LoopSizes *a, const LoopSizes *b) {
    return a->rank == b->rank && !memcmp(a->items, b->items, (size_t)a->rank * sizeof(Expr *));
}

LoopSizes loop_sizes_remove_ones(const LoopSizes *sizes) {
    LoopSizes kept = {};
    for (int i = 0; i < sizes->rank; i++)
        if (!sym_equals_constant(sizes->items[i], 1)) kept.items[kept.rank++] = sizes->items[i];
    return kept;
}

bool loop_sizes_read_attr(LoopContext *loops, const Attr *attr, LoopSizes *sizes, Error *error) {
    if ((attr->kind != ATTR_INT && attr->kind != ATTR_STRING) || attr->count > MAX_RANK)
        return fail(error, ERROR_INVALID, "\"%s\" must hold at most %d integers or expressions", attr->name,
                    MAX_RANK);
    sizes->rank = (int)attr->count;
    for (int i = 0; i < sizes->rank; i++) {
        if (attr->kind == ATTR_INT)
            sizes->items[i] = sym_make_constant(loops->symbols, attr->ints[i]);
        else
            TRY(loop_size_parse(loops, attr->strings[i].data, &sizes->items[i], error) ||
                fail_with_context(error, "\"%s\"", attr->name));
    }
    return true;
}

Attr loop_sizes_make_attr(LoopContext *loops, Arena *arena, const char *name, const LoopSizes *sizes) {
    int64_t numbers[MAX_RANK];
    int count = 0;
    for (; count < sizes->rank && sym_is_constant(sizes->items[count]); count++)
        numbers[count] = sizes->items[count]->constant;
    if (count == sizes->rank) return attr_from_ints(arena, name, numbers, (size_t)count);
    Bytes *strings = NEW_ARRAY(arena, Bytes, sizes->rank);
    for (int i = 0; i < sizes->rank; i++)
        strings[i] = bytes_copy(arena, bytes_from_string(loop_size_format(loops, sizes->items[i])));
    return (Attr){
        .name = name, .kind = ATTR_STRING, .is_list = true, .count = (size_t)sizes->rank, .strings = strings};
}

static const Expr *substitute_atom(SizeBinding *binding, const Atom *atom) {
    static const Expr *(*const operations[])(Symbols *, const Expr *,
                                             const Expr *) = {[ATOM_DIVIDE] = sym_divide,
                                                              [ATOM_MIN] = sym_make_min,
                                                              [ATOM_MAX] = sym_make_max,
                                                              [ATOM_BROADCAST] = sym_broadcast};
    HashMapEntry *entry = hash_map_get_or_add(&binding->known, HASH_KEY(atom->expr));
    if (entry->value) return entry->value;
    if (atom->kind == ATOM_SYMBOL)
        return entry->value = (void *)sym_make_symbol(binding->symbols, nullptr, atom->estimate);
    const Expr *left = loop_size_substitute(binding, atom->left),
               *right = loop_size_substitute(binding, atom->right);
    return entry->value =
               left && right ? (void *)operations[atom->kind](binding->symbols, left, right) : nullptr;
}

// Substitutes into `declared` without the term `excluded_term`, which may be nullptr.
static const Expr *substitute_terms(SizeBinding *binding, const Expr *declared, const Term *excluded_term) {
    const Expr *sum = sym_make_constant(binding->symbols, declared->constant);
    for (int term_index = 0; term_index < declared->term_count; term_index++) {
        const Term *term = &declared->terms[term_index];
        if (excluded_term && term == excluded_term) continue;
        const Expr *product = sym_make_constant(binding->symbols, term->coefficient);
        for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++)
            product = sym_multiply(binding->symbols, product, substitute_atom(binding, term->factors[i]));
        sum = sym_add(binding->symbols, sum, product);
    }
    return sum;
}

const Expr *loop_size_substitute(SizeBinding *binding, const Expr *declared) {
    const Expr *known =
        sym_is_constant(declared) ? nullptr : hash_map_get(&binding->known, HASH_KEY(declared));
    return known ? known : substitute_terms(binding, declared, nullptr);
}

static void bind_size(SizeBinding *binding, const Expr *declared, const Expr *actual) {
    HashMapEntry *entry = hash_map_get_or_add(&binding->known, HASH_KEY(declared));
    if (!entry->value) entry->value = (void *)actual;
}

// Solves `pair` for one unbound term, which keeps the sum correct even if the other terms are unknown. Among
// terms with the smallest coefficient it selects the last, which no other can contain.
static void solve_size_pair(SizeBinding *binding, SizePair pair) {
    const Term *unknown = nullptr;
    for (const Term *term = pair.declared->terms; term < pair.declared->terms + pair.declared->term_count;
         term++)
        if (!term->factors[1] && term->coefficient > 0 &&
            !hash_map_get(&binding->known, HASH_KEY(term->factors[0]->expr)) &&
            (!unknown || term->coefficient <= unknown->coefficient))
            unknown = term;
    if (!unknown) return;
    Symbols *symbols = binding->symbols;
    const Expr *rest = sym_subtract(symbols, pair.actual, substitute_terms(binding, pair.declared, unknown));
    bind_size(binding, unknown->factors[0]->expr,
              sym_divide(symbols, rest, sym_make_constant(symbols, unknown->coefficient)));
}

SizeBinding loop_sizes_bind(Symbols *actual, SizePairs pairs, Arena *arena) {
    SizeBinding binding = {.symbols = actual, .known = hash_map_new(arena)};
    EACH (pair, pairs)
        if (sym_get_atom(pair->declared)) bind_size(&binding, pair->declared, pair->actual);
    for (int term_count = 1; term_count <= SYM_MAX_TERMS; term_count++) {
        EACH (pair, pairs) {
            if (pair->declared->term_count != term_count || sym_get_atom(pair->declared)) continue;
            solve_size_pair(&binding, *pair);
            const Expr *derived = substitute_terms(&binding, pair->declared, nullptr);
            if (!derived || derived->has_anonymous_symbol) bind_size(&binding, pair->declared, pair->actual);
        }
    }
    return binding;
}
