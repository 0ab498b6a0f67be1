// Writes the function that runs one tile of a nest: a loop nest for each stage, whose innermost loop the C
// compiler vectorises.
#include "backend/codegen/formulas.h"
#include "backend/codegen/writer.h"

#include <math.h>

// One or more axes that all views of a stage traverse as a single axis.
typedef struct {
    int inner_axis;         // has the strides of the loop
    int first_tiled_axis;   // the smallest of its axes that is tiled, or MAX_RANK
    const Expr *extent;     // the product of its extents, without tiling; nullptr if too complex
    const char *trip_count; // a C expression
} Loop;

typedef struct {
    Program *program;
    Arena *arena;
    const Nest *nest;
    Buffer *body;                    // the loops
    Buffer *declarations;            // of the buffers and sizes that `body` uses
    bool *is_buffer_declared;        // by KernelBuffer.index
    int tile_axis_indices[MAX_RANK]; // for each tiled axis, its index in Tile.starts
    Loop loops[MAX_RANK];            // of the current stage, innermost first
    int loop_count, variable_count;  // of the current stage
} NestWriter;

static const char *format_size(NestWriter *writer, const Expr *size) {
    if (sym_is_constant(size)) return program_format_size(writer->program, size);
    SizeVariable *variable = program_get_size_variable(writer->program, size);
    if (variable->last_user == writer->nest) return variable->name;
    variable->last_user = writer->nest;
    buffer_printf(writer->declarations, "    [[maybe_unused]] const int64_t %s = tile->sizes[%zu];",
                  variable->name, variable->index);
    if (!hash_map_get(&writer->program->symbol_sources, HASH_KEY(size))) {
        buffer_append_string(writer->declarations, " // ");
        sym_print(writer->declarations, size);
    }
    buffer_append_char(writer->declarations, '\n');
    return variable->name;
}

static const char *format_buffer(NestWriter *writer, const KernelBuffer *buffer) {
    static const char *const prefixes[] = {[BUFFER_INPUT] = "in",
                                           [BUFFER_OUTPUT] = "out",
                                           [BUFFER_TEMPORARY] = "temporary",
                                           [BUFFER_SCRATCH] = "scratch"};
    Program *program = writer->program;
    size_t number = buffer->index - (buffer->kind == BUFFER_OUTPUT ? program->input_count : 0);
    const char *name = arena_printf(writer->arena, "%s%zu", prefixes[buffer->kind], number);
    if (writer->is_buffer_declared[buffer->index]) return name;
    writer->is_buffer_declared[buffer->index] = true;
    const char *address = arena_printf(writer->arena, "tile->buffers[%zu]", buffer->index);
    if (buffer->kind == BUFFER_SCRATCH) {
        // Declares the factors of the row size.
        for (int axis = writer->nest->tiled_rank; axis < buffer->rank; axis++)
            format_size(writer, buffer->shape[axis]);
        address = arena_printf(writer->arena, "take_scratch(tile, %s)",
                               nest_format_row_bytes(program, writer->nest, buffer));
    }
    buffer_printf(writer->declarations, "    %s%s *%s = %s;\n", buffer->kind == BUFFER_INPUT ? "const " : "",
                  formula_get_storage_type(buffer->dtype), name, address);
    return name;
}

// Appends `index` times `stride` to the sum in `out`.
static void append_term(NestWriter *writer, Buffer *out, const char *index, const Expr *stride) {
    if (stride == writer->program->zero) return;
    buffer_printf(out, "%s%s", out->size ? " + " : "", index);
    if (stride != writer->program->one) buffer_printf(out, " * %s", format_size(writer, stride));
}

// Returns the element of `view` at the current indices, or for an Iota its address. `indexed_load` may be
// nullptr.
static const char *format_element(NestWriter *writer, const View *view, const Operation *indexed_load) {
    Program *program = writer->program;
    Buffer *out = buffer_new(writer->arena);
    bool is_scratch = view->buffer && view->buffer->kind == BUFFER_SCRATCH;
    if (view->offset != program->zero) buffer_append_string(out, format_size(writer, view->offset));
    for (int axis = 0; axis < writer->nest->tiled_rank && !is_scratch; axis++)
        if (writer->tile_axis_indices[axis] >= 0)
            append_term(writer, out, arena_printf(writer->arena, "start%d", axis), view->strides[axis]);
    if (indexed_load)
        buffer_printf(out, "%s%s * %s", out->size ? " + " : "",
                      indexed_load->operands.items[0].source->variable,
                      format_size(writer, indexed_load->size));
    for (int i = 0; i < writer->loop_count; i++)
        append_term(writer, out, arena_printf(writer->arena, "i%d", i),
                    view->strides[writer->loops[writer->loop_count - 1 - i].inner_axis]);
    const char *address = out->size ? buffer_get_string(out) : "0";
    return view->buffer ? arena_printf(writer->arena, "%s[%s]", format_buffer(writer, view->buffer), address)
                        : address;
}

static bool continues_loop(Program *program, const View *view, const Loop *loop, int axis) {
    return !view->strides ||
           view->strides[axis] ==
               sym_multiply(program->symbols, view->strides[loop->inner_axis], loop->extent);
}

// Returns whether `axis` can become the outermost axis of `loop`. A tile that has several indices on an axis
// has all indices on the later axes.
static bool can_merge_axis(Program *program, const Stage *stage, const Loop *loop, int axis) {
    MATCH(axis < loop->first_tiled_axis && continues_loop(program, &stage->target, loop, axis));
    EACH (input, stage->inputs) MATCH(continues_loop(program, &input->view, loop, axis));
    return true;
}

// Stores the axes whose extent is not 1 in `axes`, by ascending stride of the target or of a reduced operand.
static int sort_axes(const Program *program, const Stage *stage, int *axes) {
    Sizes strides = stage->target.strides;
    if (stage->kind == STAGE_ACCUMULATE && stage->inputs.items[0].view.strides)
        strides = stage->inputs.items[0].view.strides;
    int count = 0;
    for (int axis = program->rank; axis--;) {
        if (stage->extents[axis] == program->one) continue;
        int position = count++;
        for (;
             position && fabs(sym_estimate(strides[axes[position - 1]])) > fabs(sym_estimate(strides[axis]));
             position--)
            axes[position] = axes[position - 1];
        axes[position] = axis;
    }
    return count;
}

static void choose_loops(NestWriter *writer, const Stage *stage) {
    Program *program = writer->program;
    int axes[MAX_RANK], axis_count = sort_axes(program, stage, axes);
    Loop *loop = nullptr;
    writer->loop_count = 0;
    for (int i = 0; i < axis_count; i++) {
        int axis = axes[i];
        bool is_tiled = axis < writer->nest->tiled_rank;
        const char *count = is_tiled ? arena_printf(writer->arena, "count%d", axis)
                                     : format_size(writer, stage->extents[axis]);
        if (loop && can_merge_axis(program, stage, loop, axis)) {
            loop->extent = sym_multiply(program->symbols, loop->extent, stage->extents[axis]);
            loop->trip_count =
                !is_tiled && loop->first_tiled_axis == MAX_RANK && sym_is_constant(loop->extent)
                    ? format_size(writer, loop->extent)
                    : arena_printf(writer->arena, "%s * %s", count, loop->trip_count);
        } else {
            loop = &writer->loops[writer->loop_count++];
            *loop = (Loop){axis, MAX_RANK, stage->extents[axis], count};
        }
        if (is_tiled) loop->first_tiled_axis = axis;
    }
}

static int get_indentation(int depth) {
    return 4 * (depth + 1);
}

static void declare_value(NestWriter *writer, Operation *operation, const char *expression) {
    operation->variable = arena_printf(writer->arena, "v%d", writer->variable_count++);
    buffer_printf(writer->body, "%*sconst %s %s = %s;\n", get_indentation(MAX(writer->loop_count, 1)), "",
                  formula_get_storage_type(formula_get_compute_dtype(operation->dtype)), operation->variable,
                  expression);
}

static const char *format_input(NestWriter *writer, const StageInput *input, const Operation *indexed_load) {
    assert(input);
    if (input->source->kind == OPERATION_CONSTANT) return input->source->formula.text;
    const char *element = format_element(writer, &input->view, indexed_load);
    return input->view.buffer ? formula_decode_element(writer->arena, input->view.buffer->dtype, element)
                              : element;
}

static const char *write_evaluation(NestWriter *writer, const Stage *stage) {
    // The inputs are listed in the order of their first use.
    const StageInput *input = stage->inputs.items, *end = input + stage->inputs.count;
    EACH (entry, stage->root->inlined) {
        Operation *operation = *entry;
        const char *operands[3] = {};
        for (size_t i = 0; i < operation->operands.count; i++) {
            Operation *source = operation->operands.items[i].source;
            if (input < end && input->source == source)
                declare_value(writer, source, format_input(writer, input++, nullptr));
            operands[i] = source->variable;
        }
        declare_value(
            writer, operation,
            operation->kind == OPERATION_INDEXED_LOAD
                ? format_input(writer, input++, operation)
                : formula_substitute(writer->arena, operation->formula.text, operands,
                                     operation->size ? format_size(writer, operation->size) : nullptr));
    }
    return stage->root->variable;
}

static const char *format_row_reduction(NestWriter *writer, const Stage *stage) {
    LoopReductionKind kind = stage->root->reduction.kind;
    const char *length = format_size(writer, stage->length);
    const char *function = kind == LOOP_REDUCTION_MAX  ? "find_row_maximum"
                           : stage->root->sums_squares ? "sum_row_squares"
                                                       : "sum_row";
    const char *call = arena_printf(writer->arena, "%s(&%s, %s)", function,
                                    format_element(writer, &stage->inputs.items[0].view, nullptr), length);
    return kind == LOOP_REDUCTION_MEAN ? arena_printf(writer->arena, "%s / (float)%s", call, length) : call;
}

// Writes the declarations that the stage needs, and returns the value to assign to `target`.
static const char *write_value(NestWriter *writer, const Stage *stage, const char *target) {
    Operation *root = stage->root;
    const StageInput *input = stage->inputs.items;
    switch (stage->kind) {
    case STAGE_EVALUATE: return write_evaluation(writer, stage);
    case STAGE_COPY: return format_input(writer, input, nullptr);
    case STAGE_REDUCE_ROWS: return format_row_reduction(writer, stage);
    case STAGE_INITIALIZE: return formula_get_identity(writer->arena, root->reduction.kind, root->dtype);
    case STAGE_DIVIDE_LENGTH:
        return arena_printf(writer->arena, "%s / %s", target, format_size(writer, stage->length));
    default:
        declare_value(writer, root, target);
        declare_value(writer, input->source, format_input(writer, input, nullptr));
        return formula_substitute(writer->arena, root->formula.text,
                                  (const char *[]){root->variable, input->source->variable}, nullptr);
    }
}

// Removes loop `index`, which a function of the library runs instead, and returns it.
static Loop take_loop(NestWriter *writer, int index) {
    Loop loop = writer->loops[index];
    memmove(&writer->loops[index], &writer->loops[index + 1],
            (size_t)(--writer->loop_count - index) * sizeof loop);
    return loop;
}

static const char *format_transposition(NestWriter *writer, const View *target, const View *source) {
    int index = 1;
    while (index < writer->loop_count &&
           source->strides[writer->loops[index].inner_axis] != writer->program->one)
        index++;
    if (index == writer->loop_count) return nullptr;
    Loop rows = take_loop(writer, index), columns = take_loop(writer, 0);
    const char *to = format_element(writer, target, nullptr), *from = format_element(writer, source, nullptr);
    const char *target_stride = format_size(writer, target->strides[rows.inner_axis]);
    return arena_printf(writer->arena, "transpose_matrix(&%s, %s, &%s, %s, %s, %s)", to, target_stride, from,
                        format_size(writer, source->strides[columns.inner_axis]), rows.trip_count,
                        columns.trip_count);
}

// Returns a call of library/copies.h that replaces the inner loops of `stage`, or nullptr.
static const char *format_copy_call(NestWriter *writer, const Stage *stage) {
    const View *target = &stage->target,
               *source = stage->kind == STAGE_COPY ? &stage->inputs.items[0].view : nullptr;
    const Expr *one = writer->program->one;
    if (!source || !source->buffer || !writer->loop_count ||
        target->strides[writer->loops[0].inner_axis] != one)
        return nullptr;
    if (stage->is_transposition) return format_transposition(writer, target, source);
    DType from = source->buffer->dtype, to = target->buffer->dtype;
    bool is_decoding = from == DT_FLOAT16 && to == DT_FLOAT32,
         is_encoding = from == DT_FLOAT32 && to == DT_FLOAT16;
    if (!(is_decoding || is_encoding) || source->strides[writer->loops[0].inner_axis] != one) return nullptr;
    Loop row = take_loop(writer, 0);
    const char *first_target = format_element(writer, target, nullptr);
    return arena_printf(writer->arena, "%s_float16_row(&%s, &%s, %s)", is_decoding ? "decode" : "encode",
                        first_target, format_element(writer, source, nullptr), row.trip_count);
}

// Writes the declarations that one iteration of `stage` needs, and returns its assignment.
static const char *write_assignment(NestWriter *writer, const Stage *stage) {
    DType dtype = stage->target.buffer->dtype;
    const View *source = stage->kind == STAGE_COPY ? &stage->inputs.items[0].view : nullptr;
    const char *target = format_element(writer, &stage->target, nullptr);
    const char *value =
        source && source->buffer && source->buffer->dtype == dtype
            ? format_element(writer, source, nullptr)
            : formula_encode_element(writer->arena, dtype, write_value(writer, stage, target));
    return arena_printf(writer->arena, "%s = %s", target, value);
}

static void write_stage(NestWriter *writer, const Stage *stage) {
    Buffer *out = writer->body;
    choose_loops(writer, stage);
    writer->variable_count = 0;
    const char *call = format_copy_call(writer, stage);
    int depth = MAX(writer->loop_count, 1);
    bool is_independent = !call && stage->kind != STAGE_REDUCE_ROWS && writer->loop_count &&
                          stage->target.strides[writer->loops[0].inner_axis] != writer->program->zero;
    if (!writer->loop_count) buffer_append_string(out, "    {\n");
    for (int i = 0; i < writer->loop_count; i++)
        buffer_printf(out, "%*s%sfor (int64_t i%d = 0; i%d < %s; i%d++)%s\n", get_indentation(i), "",
                      is_independent && i == depth - 1 ? "INDEPENDENT " : "", i, i,
                      writer->loops[depth - 1 - i].trip_count, i, i == depth - 1 ? " {" : "");
    const char *statement = call ? call : write_assignment(writer, stage);
    buffer_printf(out, "%*s%s;\n%*s}\n", get_indentation(depth), "", statement, get_indentation(depth - 1),
                  "");
}

void nest_write_function(Program *program, const Nest *nest, Buffer *out) {
    Arena *arena = program->arena;
    NestWriter writer = {.program = program,
                         .arena = arena,
                         .nest = nest,
                         .body = buffer_new(arena),
                         .declarations = out,
                         .is_buffer_declared = NEW_ARRAY(arena, bool, program->buffers.count)};
    buffer_printf(out, "static void " KERNEL_NAME_PLACEHOLDER "_nest%zu(Tile *tile) {\n", nest->index);
    for (int axis = 0, count = 0; axis < nest->tiled_rank; axis++) {
        int index = writer.tile_axis_indices[axis] =
            nest->stages.items[0]->extents[axis] == program->one ? -1 : count++;
        if (index >= 0)
            buffer_printf(out,
                          "    [[maybe_unused]] const int64_t start%d = tile->starts[%d], count%d = "
                          "tile->counts[%d];\n",
                          axis, index, axis, index);
    }
    EACH (stage, nest->stages) write_stage(&writer, *stage);
    buffer_printf(out, "%s}\n\n", buffer_get_string(writer.body));
}
