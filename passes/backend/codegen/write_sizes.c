// Writes symbolic sizes as C. Each is computed once for a call, with arithmetic that cannot overflow.
#include "backend/codegen/writer.h"

#include <inttypes.h>
#include <stdckdint.h>

// As in library/call.h.
constexpr int64_t SIZE_LIMIT = INT64_C(1) << 48;

static const char *format_constant(Program *program, int64_t value) {
    if (value <= -SIZE_LIMIT || value >= SIZE_LIMIT)
        program->failure_reason = "a size or stride exceeds 2^48";
    return arena_printf(program->arena, "%" PRId64, value);
}

const char *program_format_size(Program *program, const Expr *size) {
    return sym_is_constant(size) ? format_constant(program, size->constant)
                                 : program_get_size_variable(program, size)->name;
}

const char *program_format_product(Program *program, int64_t coefficient, const Expr *const *sizes,
                                   int count) {
    for (int i = 0; i < count; i++)
        if (sym_is_constant(sizes[i]) && ckd_mul(&coefficient, coefficient, sizes[i]->constant))
            coefficient = SIZE_LIMIT;
    const char *product = coefficient == 1 ? nullptr : format_constant(program, coefficient);
    for (int i = 0; i < count; i++) {
        if (sym_is_constant(sizes[i])) continue;
        const char *factor = program_format_size(program, sizes[i]);
        product = product ? arena_printf(program->arena, "multiply_sizes(%s, %s)", product, factor) : factor;
    }
    return product ? product : "1";
}

const char *nest_format_row_bytes(Program *program, const Nest *nest, const KernelBuffer *buffer) {
    return program_format_product(program, dtype_count_bytes(buffer->dtype, 1),
                                  buffer->shape + nest->tiled_rank, buffer->rank - nest->tiled_rank);
}

static const char *define_atom(Program *program, const Atom *atom) {
    static const char *const functions[] = {[ATOM_DIVIDE] = "divide_sizes",
                                            [ATOM_MIN] = "get_min_size",
                                            [ATOM_MAX] = "get_max_size",
                                            [ATOM_BROADCAST] = "broadcast_sizes"};
    const SymbolSource *source = hash_map_get(&program->symbol_sources, HASH_KEY(atom->expr));
    if (source)
        return arena_printf(program->arena, "%s(call, %zu, %d)",
                            source->is_element ? "read_size_element" : "read_dimension", source->input,
                            source->index);
    const char *left = program_format_size(program, atom->left),
               *right = program_format_size(program, atom->right);
    return arena_printf(program->arena, "%s(%s, %s)", functions[atom->kind], left, right);
}

static const char *define_sum(Program *program, const Expr *size) {
    Buffer *out = buffer_new(program->arena);
    for (const Term *term = size->terms; term < size->terms + size->term_count; term++) {
        const Expr *factors[SYM_MAX_FACTORS];
        int count = 0;
        for (; count < SYM_MAX_FACTORS && term->factors[count]; count++)
            factors[count] = term->factors[count]->expr;
        buffer_printf(out, "%s%s", out->size ? " + " : "",
                      program_format_product(program, term->coefficient, factors, count));
    }
    if (size->constant) buffer_printf(out, " + %s", format_constant(program, size->constant));
    return buffer_get_string(out);
}

SizeVariable *program_get_size_variable(Program *program, const Expr *size) {
    HashMapEntry *entry = hash_map_get_or_add(&program->size_variables, HASH_KEY(size));
    if (entry->value) return entry->value;
    const Atom *atom = sym_get_atom(size);
    SizeVariable *variable = NEW(program->arena, SizeVariable);
    variable->size = size;
    variable->definition = atom ? define_atom(program, atom) : define_sum(program, size);
    variable->index = program->sizes.count;
    variable->name = atom && atom->kind == ATOM_SYMBOL
                         ? atom->name
                         : arena_printf(program->arena, "n%zu", variable->index);
    PUSH(program->arena, program->sizes, variable);
    return entry->value = variable;
}
