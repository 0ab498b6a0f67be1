// Decides which operations are written to memory, and where. An operation is evaluated in the loop of its
// consumers if they share one loop with its own extents, so nothing is computed twice. Otherwise it is
// written directly to the output or Concat that receives it, if there is one, or else to a new buffer.
#include "backend/codegen/formulas.h"

static bool are_extents_equal(const Program *program, Sizes a, Sizes b) {
    return !memcmp((const void *)a, (const void *)b, (size_t)program->rank * sizeof *a);
}

static bool is_leaf(const Operation *operation) {
    return operation->kind == OPERATION_CONSTANT || operation->kind == OPERATION_LOAD;
}

static const Expr *multiply_sizes(Program *program, const Expr *a, const Expr *b) {
    return program_require_size(program, sym_multiply(program->symbols, a, b));
}

// Returns whether a loop with `extents` can evaluate `source`. Where two symbolic extents differ, they are
// nearly always equal at run time, so a cheap operation is not stored for the rare case in which it is
// repeated.
static bool fits_loop(const Program *program, const Operation *source, Sizes extents) {
    bool is_cheap =
        source->kind == OPERATION_ELEMENTWISE && !source->formula.is_library_call && !source->size;
    for (int axis = 0; axis < program->rank; axis++)
        MATCH(source->extents[axis] == extents[axis] || (is_cheap && source->extents[axis] != program->one));
    return true;
}

// A library call runs fastest in a loop that has nothing else, over contiguous buffers: no registers are
// spilled, and no row ends with scalar calls. A symbolic inner extent is typically that of a large image,
// where a single loop is faster because the arithmetic overlaps the memory accesses.
static bool needs_own_loop(const Program *program, const Operation *operation) {
    int axis = program_find_inner_axis(program, operation->extents);
    MATCH(operation->formula.is_library_call && axis >= 0);
    return sym_is_constant(operation->extents[axis]) || operation->has_short_rows;
}

static View create_scratch_view(Program *program, const Operation *operation) {
    Sizes extents = operation->extents, strides = NEW_ARRAY(program->arena, const Expr *, program->rank);
    const Expr *stride = program->one;
    for (int axis = program->rank; axis--; stride = sym_multiply(program->symbols, stride, extents[axis]))
        strides[axis] = extents[axis] == program->one ? program->zero : program_require_size(program, stride);
    DType dtype = formula_get_compute_dtype(operation->dtype);
    return (View){program_add_buffer(program, BUFFER_SCRATCH, dtype, extents, program->rank), program->zero,
                  strides};
}

// Returns whether `operation` should be written to the view that a Store or Concat has offered.
static bool accepts_placement(const Program *program, const Operation *operation) {
    MATCH(operation->placed_use);
    DType dtype = operation->view.buffer->dtype;
    // Partial results must not be rounded to float16.
    MATCH(operation->kind != OPERATION_REDUCE || formula_get_compute_dtype(dtype) == dtype);
    int axis = program_find_inner_axis(program, operation->extents);
    MATCH(program_find_transposed_axis(program, &operation->view, operation->extents, axis) < 0);
    return operation->use_count == 1 || axis < 0 || operation->view.strides[axis] == program->one;
}

// Returns the part of the view of `consumer`, a Store or Concat, that `operand` fills. `*position` is the
// index on the Concat's axis at which it starts, and advances past it.
static View select_part(Program *program, const Operation *consumer, const Operand *operand,
                        const Expr **position) {
    View part = consumer->view;
    if (consumer->kind != OPERATION_CONCAT) return part;
    const Expr *skipped = multiply_sizes(program, *position, part.strides[consumer->concat_axis]);
    part.offset = program_require_size(program, sym_add(program->symbols, part.offset, skipped));
    *position = sym_add(program->symbols, *position, operand->extents[consumer->concat_axis]);
    return part;
}

// Records the uses of the operands of `consumer`, whose own root and view are decided.
static void visit_uses(Program *program, Operation *consumer) {
    bool is_copy = consumer->kind == OPERATION_STORE || consumer->kind == OPERATION_CONCAT;
    const Expr *position = program->zero;
    EACH (operand, consumer->operands) {
        Operation *source = operand->source;
        View part = is_copy ? select_part(program, consumer, operand, &position) : (View){};
        source->use_count++;
        if (is_leaf(source)) continue;
        source->needs_view |= is_copy || consumer->kind == OPERATION_REDUCE ||
                              needs_own_loop(program, consumer) ||
                              !fits_loop(program, source, consumer->root->extents) ||
                              (source->root && source->root != consumer->root);
        source->root = consumer->root;
        if (!is_copy || source->placed_use || !are_extents_equal(program, source->extents, operand->extents))
            continue;
        source->placed_use = operand;
        source->view = part;
    }
}

static void assign_view(Program *program, Operation *operation) {
    if (operation->kind == OPERATION_STORE) {
        operation->view = operation->access;
    } else if (operation->needs_view || operation->kind == OPERATION_CONCAT ||
               operation->kind == OPERATION_REDUCE || needs_own_loop(program, operation)) {
        if (!accepts_placement(program, operation)) {
            operation->placed_use = nullptr;
            operation->view = create_scratch_view(program, operation);
        }
    }
    if (operation->view.buffer) operation->root = operation;
}

static Stage *add_stage(Program *program, StageKind kind, Operation *root, Sizes extents, View target) {
    Stage *stage = NEW(program->arena, Stage);
    *stage = (Stage){
        .kind = kind, .root = root, .extents = extents, .target = target, .max_tiled_rank = program->rank};
    PUSH(program->arena, program->stages, stage);
    return stage;
}

// Returns the view through which a loop with `extents` reads `source`. A constant has none.
static View get_broadcast_view(Program *program, const Operation *source, Sizes extents) {
    View view = source->view.buffer ? source->view : source->access;
    if (!view.strides) return view;
    view.strides = CLONE(program->arena, view.strides, program->rank);
    for (int axis = 0; axis < program->rank; axis++) {
        const Expr *extent = source->extents[axis];
        if (extent == extents[axis] || (sym_is_constant(extent) && extent != program->one)) continue;
        // 0 for an extent of 1, and otherwise 1.
        const Expr *step =
            sym_make_min(program->symbols, sym_scale(program->symbols, extent, 1, -1), program->one);
        view.strides[axis] = multiply_sizes(program, view.strides[axis], step);
    }
    return view;
}

static void add_input(Program *program, Stage *stage, Operation *source) {
    if (source->visitor == stage) return;
    source->visitor = stage;
    PUSH(program->arena, stage->inputs,
         (StageInput){source, get_broadcast_view(program, source, stage->extents)});
}

static void add_copy(Program *program, Operation *root, Sizes extents, View target, Operation *source) {
    Stage *stage = add_stage(program, STAGE_COPY, root, extents, target);
    add_input(program, stage, source);
    int target_axis = program->rank - 1;
    while (target_axis >= 0 && target.strides[target_axis] != program->one) target_axis--;
    int source_axis =
        program_find_transposed_axis(program, &stage->inputs.items[0].view, extents, target_axis);
    stage->is_transposition = source_axis >= 0 && target.buffer->dtype == DT_FLOAT32;
    // A tile needs several indices on both axes.
    if (stage->is_transposition) stage->max_tiled_rank = MIN(source_axis, target_axis) + 1;
}

static void add_evaluation(Program *program, Operation *root) {
    if (root->formula.is_conversion && root->view.buffer->dtype == root->dtype) {
        root->formula.text = "$0";
        if (root->inlined.count == 1) {
            add_copy(program, root, root->extents, root->view, root->operands.items[0].source);
            return;
        }
    }
    Stage *stage = add_stage(program, STAGE_EVALUATE, root, root->extents, root->view);
    EACH (operation, root->inlined) {
        EACH (operand, (*operation)->operands)
            if (operand->source->root != root) add_input(program, stage, operand->source);
        if ((*operation)->kind == OPERATION_INDEXED_LOAD)
            PUSH(program->arena, stage->inputs, (StageInput){*operation, (*operation)->access});
    }
}

static void add_copies(Program *program, Operation *consumer) {
    const Expr *position = program->zero;
    EACH (operand, consumer->operands) {
        View part = select_part(program, consumer, operand, &position);
        if (operand->source->placed_use != operand)
            add_copy(program, consumer, operand->extents, part, operand->source);
    }
}

static void add_reduction(Program *program, Operation *reduce) {
    Operand operand = reduce->operands.items[0];
    LoopReductionKind kind = reduce->reduction.kind;
    View source = get_broadcast_view(program, operand.source, operand.extents);
    bool has_rows = source.buffer && source.buffer->dtype == DT_FLOAT32 && kind != LOOP_REDUCTION_MIN &&
                    kind != LOOP_REDUCTION_PROD;
    const Expr *length = program->one;
    int first_axis = program->rank;
    View accumulator = reduce->view;
    accumulator.strides = CLONE(program->arena, accumulator.strides, program->rank);
    for (int axis = program->rank - 1; axis >= 0; axis--) {
        assert(axis < MAX_RANK);
        if (!(reduce->reduction.axis_mask >> axis & 1) || operand.extents[axis] == program->one) continue;
        has_rows = has_rows && source.strides[axis] == length;
        length = multiply_sizes(program, length, operand.extents[axis]);
        accumulator.strides[axis] = program->zero;
        first_axis = axis;
    }
    size_t first_stage = program->stages.count;
    if (has_rows) {
        add_stage(program, STAGE_REDUCE_ROWS, reduce, reduce->extents, reduce->view);
    } else {
        add_stage(program, STAGE_INITIALIZE, reduce, reduce->extents, reduce->view);
        add_stage(program, STAGE_ACCUMULATE, reduce, operand.extents, accumulator);
    }
    PUSH(program->arena, LAST(program->stages)->inputs, (StageInput){operand.source, source});
    if (!has_rows && kind == LOOP_REDUCTION_MEAN)
        add_stage(program, STAGE_DIVIDE_LENGTH, reduce, reduce->extents, reduce->view);
    for (size_t i = first_stage; i < program->stages.count; i++) {
        program->stages.items[i]->length = length;
        program->stages.items[i]->max_tiled_rank = first_axis;
    }
}

void program_create_stages(Program *program) {
    for (size_t i = program->operations.count; i--;) {
        Operation *operation = program->operations.items[i];
        if (is_leaf(operation) || (!operation->use_count && operation->kind != OPERATION_STORE)) continue;
        assign_view(program, operation);
        visit_uses(program, operation);
    }
    EACH (entry, program->operations) {
        Operation *operation = *entry;
        if (!operation->root) continue;
        PUSH(program->arena, operation->root->inlined, operation);
        if (operation->root != operation) continue;
        switch (operation->kind) {
        case OPERATION_STORE:
        case OPERATION_CONCAT: add_copies(program, operation); break;
        case OPERATION_REDUCE: add_reduction(program, operation); break;
        default: add_evaluation(program, operation);
        }
    }
}
