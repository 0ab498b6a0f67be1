#include "backend/codegen/program.h"

Program program_create(Arena *arena) {
    Symbols *symbols = symbols_new(arena);
    return (Program){.arena = arena,
                     .symbols = symbols,
                     .zero = sym_make_constant(symbols, 0),
                     .one = sym_make_constant(symbols, 1),
                     .symbol_sources = hash_map_new(arena),
                     .size_variables = hash_map_new(arena)};
}

KernelBuffer *program_add_buffer(Program *program, BufferKind kind, DType dtype, Sizes shape, int rank) {
    KernelBuffer *buffer = NEW(program->arena, KernelBuffer);
    *buffer = (KernelBuffer){
        .kind = kind, .index = program->buffers.count, .dtype = dtype, .rank = rank, .shape = shape};
    PUSH(program->arena, program->buffers, buffer);
    return buffer;
}

const Expr *program_require_size(Program *program, const Expr *size) {
    if (!size) program->failure_reason = "a size or stride is too complex";
    return size ? size : program->zero;
}

double program_estimate_count(const Program *program, Sizes extents, int first_axis) {
    double count = 1;
    for (int axis = first_axis; axis < program->rank; axis++) count *= sym_estimate(extents[axis]);
    return count;
}

int program_find_inner_axis(const Program *program, Sizes extents) {
    int axis = program->rank - 1;
    while (axis >= 0 && extents[axis] == program->one) axis--;
    return axis;
}

static bool can_fill_block(const Expr *extent) {
    constexpr int block_size = 4;
    return !sym_is_constant(extent) || extent->constant >= block_size;
}

int program_find_transposed_axis(const Program *program, const View *view, Sizes extents, int inner_axis) {
    if (!view->buffer || view->buffer->dtype != DT_FLOAT32 || inner_axis < 0 ||
        !can_fill_block(extents[inner_axis]) || view->strides[inner_axis] == program->one ||
        view->strides[inner_axis] == program->zero)
        return -1;
    for (int axis = 0; axis < program->rank; axis++)
        if (view->strides[axis] == program->one && can_fill_block(extents[axis])) return axis;
    return -1;
}
