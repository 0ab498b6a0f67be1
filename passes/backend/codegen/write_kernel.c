// Writes the function that a call of a kernel runs. It computes the sizes, checks them, allocates the buffers
// and runs the nests, with the functions of library/call.h and library/tiles.h.
#include "backend/codegen/formulas.h"
#include "backend/codegen/writer.h"

// Estimated times for one element, in units of 0.1 ns.
constexpr int ELEMENT_COST = 1;
constexpr int TRANSPOSITION_COST = 3;
constexpr int LIBRARY_CALL_COST = 8;
constexpr int OPERATIONS_PER_COST_UNIT = 3;

static void append_sizes(Program *program, Buffer *out, const Expr *const *sizes, int count) {
    buffer_append_string(out, "SIZES(");
    for (int i = 0; i < count; i++)
        buffer_printf(out, "%s%s", i ? ", " : "", program_format_size(program, sizes[i]));
    buffer_append_string(out, "));\n");
}

static void write_size_check(Program *program, const SizeCheck *check, Buffer *out) {
    static const char *const functions[] = {[CHECK_EXTENT] = "check_extent",
                                            [CHECK_EQUAL] = "check_equal",
                                            [CHECK_BROADCAST] = "check_broadcast"};
    buffer_append_string(out, "    ");
    if (check->guard) buffer_printf(out, "if (%s) ", program_format_size(program, check->guard));
    buffer_printf(out, "%s(call, %s", functions[check->kind], program_format_size(program, check->left));
    if (check->right) buffer_printf(out, ", %s", program_format_size(program, check->right));
    buffer_append_string(out, ");\n");
}

static void write_load_check(Program *program, const Operation *load, Buffer *out) {
    const Expr *axes[2 * MAX_RANK + 2];
    int count = 0;
    for (int axis = 0; axis < program->rank; axis++) {
        if (load->extents[axis] == program->one) continue;
        axes[count++] = load->extents[axis];
        axes[count++] = load->access.strides[axis];
    }
    if (load->kind == OPERATION_INDEXED_LOAD) {
        // An invalid index is replaced by 0, so that must be in bounds too.
        const Expr *index_size = load->operands.items[0].source->size;
        axes[count++] =
            program_require_size(program, sym_make_max(program->symbols, index_size, program->one));
        axes[count++] = load->size;
    }
    buffer_printf(out, "    check_load(call, %zu, %s, ", load->access.buffer->index,
                  program_format_size(program, load->access.offset));
    append_sizes(program, out, axes, count);
}

static void write_buffers(Program *program, BufferKind kind, Buffer *out) {
    EACH (entry, program->buffers) {
        const KernelBuffer *buffer = *entry;
        if (buffer->kind != kind) continue;
        if (kind == BUFFER_TEMPORARY)
            buffer_printf(out, "    allocate_temporary(call, %zu, sizeof(%s), ", buffer->index,
                          formula_get_storage_type(buffer->dtype));
        else
            buffer_printf(out, "    %s(call, %zu, ", kind == BUFFER_INPUT ? "check_shape" : "allocate_output",
                          buffer->index);
        append_sizes(program, out, buffer->shape, buffer->rank);
    }
}

// Returns a C expression for `cost` times the number of elements that `stage` processes in one row of a tile.
static const char *format_row_work(Program *program, const Nest *nest, const Stage *stage, int64_t cost) {
    return program_format_product(program, cost, stage->extents + nest->tiled_rank,
                                  program->rank - nest->tiled_rank);
}

static int64_t estimate_element_cost(const Stage *stage) {
    int64_t cost = ELEMENT_COST;
    if (stage->kind == STAGE_REDUCE_ROWS)
        return cost + (int64_t)MIN(MAX(sym_estimate(stage->length), 0), 1e9);
    if (stage->kind != STAGE_EVALUATE) return stage->is_transposition ? TRANSPOSITION_COST : cost;
    EACH (operation, stage->root->inlined)
        cost += (*operation)->formula.is_library_call ? LIBRARY_CALL_COST : 0;
    return cost + (int64_t)stage->root->inlined.count / OPERATIONS_PER_COST_UNIT;
}

static void write_nest_call(Program *program, const Nest *nest, Buffer *out) {
    const Stage *largest = nest_find_largest_stage(program, nest);
    const char *separator = "\n                           ";
    buffer_printf(
        out, "    run_nest(call, &(Nest){" KERNEL_NAME_PLACEHOLDER "_nest%zu, sizes, .row_elements = %s,",
        nest->index, format_row_work(program, nest, largest, 1));
    bool has_transposition = false;
    EACH (stage, nest->stages) has_transposition |= (*stage)->is_transposition;
    buffer_printf(out, "%s%s.row_cost = ", has_transposition ? " .min_row_count = BAND_SIZE," : "",
                  separator);
    EACH (stage, nest->stages)
        buffer_printf(out, "%s%s", stage == nest->stages.items ? "" : " + ",
                      format_row_work(program, nest, *stage, estimate_element_cost(*stage)));
    size_t scratch_count = 0;
    EACH (buffer, program->buffers) {
        if ((*buffer)->kind != BUFFER_SCRATCH || (*buffer)->last_nest != nest) continue;
        buffer_append_string(
            out, scratch_count++ ? " + " : arena_printf(program->arena, ",%s.row_bytes = ", separator));
        buffer_append_string(out, nest_format_row_bytes(program, nest, *buffer));
    }
    buffer_printf(out, ", .scratch_count = %zu},\n             ", scratch_count);
    const Expr *extents[MAX_RANK] = {program->one};
    int count = 0;
    for (int axis = 0; axis < nest->tiled_rank; axis++)
        if (largest->extents[axis] != program->one) extents[count++] = largest->extents[axis];
    append_sizes(program, out, extents, MAX(count, 1));
}

static void write_description(const Program *program, Buffer *out) {
    buffer_append_string(out,
                         "static const ONNXTensorElementDataType " KERNEL_NAME_PLACEHOLDER "_types[] = {");
    for (size_t i = 0; i < program->input_count + program->output_count; i++) {
        DType dtype = program->buffers.items[i]->dtype;
        buffer_printf(out, "%s%d /* %s */", i ? ", " : "", dtype, dtype_get_name(dtype));
    }
    buffer_append_string(out, "};\n");
}

void program_write_functions(Program *program, Buffer *out) {
    Buffer *body = buffer_new(program->arena);
    write_buffers(program, BUFFER_INPUT, body);
    EACH (check, program->size_checks) write_size_check(program, check, body);
    // The range of an input is checked before any memory is allocated.
    EACH (load, program->checked_loads)
        if ((*load)->access.buffer->kind == BUFFER_INPUT) write_load_check(program, *load, body);
    write_buffers(program, BUFFER_OUTPUT, body);
    write_buffers(program, BUFFER_TEMPORARY, body);
    EACH (load, program->checked_loads)
        if ((*load)->access.buffer->kind != BUFFER_INPUT) write_load_check(program, *load, body);
    EACH (nest, program->nests) {
        nest_write_function(program, *nest, out);
        write_nest_call(program, *nest, body);
    }
    buffer_append_string(out, "static void " KERNEL_NAME_PLACEHOLDER "(Call *call) {\n");
    EACH (variable, program->sizes)
        buffer_printf(out, "    const int64_t %s = %s;\n", (*variable)->name, (*variable)->definition);
    buffer_append_string(out, "    [[maybe_unused]] const int64_t sizes[] = {");
    EACH (variable, program->sizes) buffer_printf(out, "%s, ", (*variable)->name);
    buffer_printf(out, "0};\n%s}\n\n", buffer_get_string(body));
    write_description(program, out);
}
