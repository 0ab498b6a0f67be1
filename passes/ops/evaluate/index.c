// Evaluators of gathers and scatters. An index out of range makes the node fail at run time, so such a node
// is not folded.
#include "ops/evaluate/array.h"

bool evaluate_gather(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs, *indices = &evaluation->inputs[1];
    int axis;
    MATCH(op_read_axis(evaluation->context, x->rank, &axis));
    int64_t row_count = array_multiply_sizes(x, 0, axis),
            block_size = array_multiply_sizes(x, axis + 1, x->rank), index;
    for (int64_t i = 0; i < indices->count; i++) {
        cancellation_check();
        MATCH(array_read_index(indices, i, x->dims[axis], &index));
        for (int64_t row = 0; row < row_count && block_size; row++)
            array_copy_elements(evaluation->outputs, (row * indices->count + i) * block_size, x,
                                (row * x->dims[axis] + index) * block_size, block_size);
    }
    return true;
}

// Returns the normalized "axis" of the data, or -1 if it is out of range.
static int get_indexed_axis(const Evaluation *evaluation) {
    int axis;
    return op_read_axis(evaluation->context, evaluation->inputs->rank, &axis) ? axis : -1;
}

// Computes the offset in the data for the element of the indices at `index`, whose offset there is
// `indices_offset`.
static bool compute_element_offset(const Evaluation *evaluation, int axis, const int64_t *index,
                                   int64_t indices_offset, int64_t *offset) {
    const Array *x = evaluation->inputs, *indices = &evaluation->inputs[1];
    MATCH(axis >= 0 && indices->rank == x->rank);
    *offset = 0;
    for (int i = 0; i < x->rank; i++) {
        int64_t position = index[i];
        MATCH(i == axis ? array_read_index(indices, indices_offset, x->dims[i], &position)
                        : position < x->dims[i]);
        *offset = *offset * x->dims[i] + position;
    }
    return true;
}

bool evaluate_gather_elements(const Evaluation *evaluation) {
    int axis = get_indexed_axis(evaluation);
    int64_t index[MAX_RANK] = {}, source_offset;
    for (int64_t offset = 0; offset < evaluation->outputs->count;
         offset++, array_advance_index(index, evaluation->outputs)) {
        array_poll_cancellation(offset);
        MATCH(compute_element_offset(evaluation, axis, index, offset, &source_offset));
        array_copy_elements(evaluation->outputs, offset, evaluation->inputs, source_offset, 1);
    }
    return true;
}

// Computes the offset, in blocks, of the data that index tuple `tuple` selects within batch `batch` of
// `batch_rank` axes.
static bool compute_block_offset(const Evaluation *evaluation, int64_t tuple, int64_t batch, int batch_rank,
                                 int64_t *offset) {
    const Array *x = evaluation->inputs, *indices = &evaluation->inputs[1];
    int64_t depth = indices->dims[indices->rank - 1], position;
    *offset = batch;
    for (int i = 0; i < depth; i++) {
        MATCH(array_read_index(indices, tuple * depth + i, x->dims[batch_rank + i], &position));
        *offset = *offset * x->dims[batch_rank + i] + position;
    }
    return true;
}

bool evaluate_gather_nd(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs, *indices = &evaluation->inputs[1];
    int batch_rank = (int)attrs_get_int(evaluation->context->attrs, "batch_dims", 0);
    for (int i = 0; i < batch_rank; i++) MATCH(x->dims[i] == indices->dims[i]);
    int64_t tuples_per_batch = array_multiply_sizes(indices, batch_rank, indices->rank - 1), source_offset;
    int64_t block_size = array_multiply_sizes(x, batch_rank + (int)indices->dims[indices->rank - 1], x->rank);
    for (int64_t tuple = 0; tuple * block_size < evaluation->outputs->count; tuple++) {
        array_poll_cancellation(tuple);
        MATCH(compute_block_offset(evaluation, tuple, tuple / tuples_per_batch, batch_rank, &source_offset));
        array_copy_elements(evaluation->outputs, tuple * block_size, x, source_offset * block_size,
                            block_size);
    }
    return true;
}

typedef struct {
    const Array *output, *updates;
    OpCode reduction; // OP_Unknown if an update replaces the element
    bool *is_written; // by output offset
} Scatter;

// Copies the data to the output, to which the updates are then applied.
static Scatter begin_scatter(const Evaluation *evaluation) {
    static const struct {
        const char *name;
        OpCode op;
    } reductions[] = {{"add", OP_Add}, {"mul", OP_Mul}, {"max", OP_Max}, {"min", OP_Min}};
    Scatter scatter = {.output = evaluation->outputs,
                       .updates = &evaluation->inputs[2],
                       .is_written = NEW_ARRAY(evaluation->scratch, bool, evaluation->outputs->count)};
    const char *reduction = op_get_string_attr(evaluation->context, "reduction");
    for (size_t i = 0; i < COUNT_OF(reductions); i++)
        if (string_equal(reduction, reductions[i].name)) scatter.reduction = reductions[i].op;
    array_copy_elements(evaluation->outputs, 0, evaluation->inputs, 0, evaluation->outputs->count);
    return scatter;
}

static bool apply_update(const Scatter *scatter, int64_t target_offset, int64_t source_offset,
                         int64_t count) {
    if (scatter->reduction != OP_Unknown) {
        for (int64_t i = 0; i < count; i++) {
            array_poll_cancellation(source_offset + i);
            MATCH(array_accumulate_element(scatter->reduction, scatter->output, target_offset + i,
                                           scatter->updates, source_offset + i));
        }
        return true;
    }
    // Without a reduction, the order of two updates of one element is undefined.
    MATCH(!scatter->is_written[target_offset]);
    scatter->is_written[target_offset] = true;
    array_copy_elements(scatter->output, target_offset, scatter->updates, source_offset, count);
    return true;
}

bool evaluate_scatter_elements(const Evaluation *evaluation) {
    const Array *indices = &evaluation->inputs[1], *updates = &evaluation->inputs[2];
    MATCH(updates->dtype == evaluation->outputs->dtype && updates->count == indices->count &&
          array_can_broadcast_to(updates, indices));
    Scatter scatter = begin_scatter(evaluation);
    int axis = get_indexed_axis(evaluation);
    int64_t index[MAX_RANK] = {}, target_offset;
    for (int64_t offset = 0; offset < indices->count; offset++, array_advance_index(index, indices)) {
        array_poll_cancellation(offset);
        MATCH(compute_element_offset(evaluation, axis, index, offset, &target_offset) &&
              apply_update(&scatter, target_offset, offset, 1));
    }
    return true;
}

bool evaluate_scatter_nd(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs, *indices = &evaluation->inputs[1], *updates = &evaluation->inputs[2];
    MATCH(updates->dtype == x->dtype && indices->rank >= 1 && indices->dims[indices->rank - 1] <= x->rank);
    int64_t block_size = array_multiply_sizes(x, (int)indices->dims[indices->rank - 1], x->rank),
            target_offset;
    MATCH(block_size > 0 && updates->count % block_size == 0 &&
          updates->count / block_size == array_multiply_sizes(indices, 0, indices->rank - 1));
    Scatter scatter = begin_scatter(evaluation);
    for (int64_t tuple = 0; tuple * block_size < updates->count; tuple++) {
        array_poll_cancellation(tuple);
        MATCH(compute_block_offset(evaluation, tuple, 0, 0, &target_offset) &&
              apply_update(&scatter, target_offset * block_size, tuple * block_size, block_size));
    }
    return true;
}
