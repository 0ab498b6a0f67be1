// Stores a temporary in the output that is computed from it element by element, which halves the memory that
// the last loop of a normalisation and its activation touches.
#include "backend/codegen/program.h"

typedef struct {
    size_t read_count, write_count; // by stages
    KernelBuffer *replacement;      // the output that holds it instead, or nullptr
} BufferUses;

static const Expr *count_elements(const Program *program, const KernelBuffer *buffer) {
    return sym_multiply_all(program->symbols, buffer->shape, buffer->rank);
}

// Returns whether `stage` of `nest` reads each element of a complete temporary only where it writes its
// target.
static bool can_overwrite_input(const Program *program, const Nest *nest, const Stage *stage,
                                const StageInput *input, const BufferUses *uses) {
    const View *source = &input->view, *target = &stage->target;
    MATCH(source->buffer && source->buffer->kind == BUFFER_TEMPORARY &&
          input->source->kind == OPERATION_LOAD);
    MATCH(uses[source->buffer->index].read_count == 1 && source->buffer->last_nest &&
          source->buffer->last_nest->index < nest->index);
    const Expr *count = count_elements(program, source->buffer);
    MATCH(source->buffer->dtype == target->buffer->dtype && count &&
          count == count_elements(program, target->buffer));
    MATCH(source->offset == target->offset);
    for (int axis = 0; axis < program->rank; axis++) MATCH(source->strides[axis] == target->strides[axis]);
    return true;
}

static void choose_replacement(const Program *program, const Nest *nest, const Stage *stage,
                               BufferUses *uses) {
    KernelBuffer *output = stage->target.buffer;
    if (stage->kind != STAGE_EVALUATE || output->kind != BUFFER_OUTPUT ||
        uses[output->index].write_count != 1)
        return;
    EACH (input, stage->inputs) {
        if (!can_overwrite_input(program, nest, stage, input, uses)) continue;
        uses[input->view.buffer->index].replacement = output;
        input->view.buffer->kind = BUFFER_UNUSED;
        return;
    }
}

static void replace_buffer(View *view, const BufferUses *uses) {
    if (view->buffer && uses[view->buffer->index].replacement)
        view->buffer = uses[view->buffer->index].replacement;
}

void program_reuse_outputs(Program *program) {
    BufferUses *uses = NEW_ARRAY(program->arena, BufferUses, program->buffers.count);
    EACH (stage, program->stages) {
        uses[(*stage)->target.buffer->index].write_count++;
        EACH (input, (*stage)->inputs)
            if (input->view.buffer) uses[input->view.buffer->index].read_count++;
    }
    EACH (nest, program->nests)
        EACH (stage, (*nest)->stages) choose_replacement(program, *nest, *stage, uses);
    EACH (stage, program->stages) {
        replace_buffer(&(*stage)->target, uses);
        EACH (input, (*stage)->inputs) replace_buffer(&input->view, uses);
    }
    EACH (load, program->checked_loads) replace_buffer(&(*load)->access, uses);
}
