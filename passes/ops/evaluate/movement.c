// Evaluators of operators that only copy elements. The elements may have any size, so they may also be
// expressions.
#include "ops/evaluate/array.h"

// Sets output[index] = x[base_offset + index · strides] for each index. Returns true.
static bool copy_strided_elements(const Array *output, const Array *x, int64_t base_offset,
                                  const int64_t *strides) {
    Array rows = *output;
    int64_t length = output->rank ? output->dims[--rows.rank] : 1,
            step = output->rank ? strides[rows.rank] : 0, index[MAX_RANK] = {};
    for (int64_t offset = 0; offset < output->count; offset += length, array_advance_index(index, &rows)) {
        cancellation_check();
        int64_t source_offset = base_offset;
        for (int i = 0; i < rows.rank; i++) source_offset += index[i] * strides[i];
        if (step == 1)
            array_copy_elements(output, offset, x, source_offset, length);
        else if (output->element_size == sizeof(uint32_t))
            for (int64_t i = 0; i < length; i++)
                ((uint32_t *)output->data)[offset + i] =
                    ((const uint32_t *)x->data)[source_offset + i * step];
        else
            for (int64_t i = 0; i < length; i++)
                array_copy_elements(output, offset + i, x, source_offset + i * step, 1);
    }
    return true;
}

static int64_t get_stride(const Array *x, int axis) {
    return array_multiply_sizes(x, axis + 1, x->rank);
}

bool evaluate_view(const Evaluation *evaluation) {
    MATCH(evaluation->inputs->count == evaluation->outputs->count);
    array_copy_elements(evaluation->outputs, 0, evaluation->inputs, 0, evaluation->outputs->count);
    return true;
}

bool evaluate_transpose(const Evaluation *evaluation) {
    int perm[MAX_RANK];
    int64_t strides[MAX_RANK] = {};
    MATCH(op_read_transpose_perm(evaluation->context, evaluation->inputs->rank, perm));
    for (int i = 0; i < evaluation->inputs->rank; i++) strides[i] = get_stride(evaluation->inputs, perm[i]);
    return copy_strided_elements(evaluation->outputs, evaluation->inputs, 0, strides);
}

bool evaluate_slice(const Evaluation *evaluation) {
    SliceAxis axes[MAX_RANK];
    int64_t strides[MAX_RANK] = {}, offset = 0;
    MATCH(op_read_slice_axes(evaluation->context, axes));
    for (int i = 0; i < evaluation->inputs->rank; i++) {
        MATCH(sym_is_constant(axes[i].start));
        offset += axes[i].start->constant * get_stride(evaluation->inputs, i);
        strides[i] = evaluation->outputs->dims[i] > 1 ? axes[i].step * get_stride(evaluation->inputs, i) : 0;
    }
    return copy_strided_elements(evaluation->outputs, evaluation->inputs, offset, strides);
}

bool evaluate_expand(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs;
    int64_t strides[MAX_RANK] = {};
    MATCH(array_can_broadcast_to(x, evaluation->outputs));
    for (int i = 0; i < x->rank; i++)
        strides[evaluation->outputs->rank - x->rank + i] = x->dims[i] == 1 ? 0 : get_stride(x, i);
    return copy_strided_elements(evaluation->outputs, x, 0, strides);
}

// Copies `parts` into `whole` along the node's axis if `is_concat` is set, and otherwise in the other
// direction.
static bool copy_parts(const Evaluation *evaluation, const Array *whole, const Array *parts, size_t count,
                       bool is_concat) {
    int axis;
    MATCH(op_read_axis(evaluation->context, whole->rank, &axis));
    int64_t row_count = array_multiply_sizes(whole, 0, axis),
            row_size = array_multiply_sizes(whole, axis, whole->rank), copied_size = 0;
    for (const Array *part = parts; part < parts + count; part++) {
        cancellation_check();
        MATCH(part->data && part->rank == whole->rank);
        for (int i = 0; i < whole->rank && part->count; i++)
            MATCH(i == axis || part->dims[i] == whole->dims[i]);
        int64_t length = part->count ? array_multiply_sizes(part, axis, part->rank) : 0;
        MATCH(copied_size + length <= row_size);
        for (int64_t i = 0; i < row_count && length; i++) {
            if (is_concat)
                array_copy_elements(whole, i * row_size + copied_size, part, i * length, length);
            else
                array_copy_elements(part, i * length, whole, i * row_size + copied_size, length);
        }
        copied_size += length;
    }
    return copied_size == row_size || !whole->count;
}

bool evaluate_concat(const Evaluation *evaluation) {
    return copy_parts(evaluation, evaluation->outputs, evaluation->inputs,
                      evaluation->context->node->operand_count, true);
}

bool evaluate_split(const Evaluation *evaluation) {
    return copy_parts(evaluation, evaluation->inputs, evaluation->outputs,
                      evaluation->context->node->output_count, false);
}

bool evaluate_tile(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs, *output = evaluation->outputs;
    int64_t index[MAX_RANK] = {};
    for (int64_t offset = 0; offset < output->count; offset++, array_advance_index(index, output)) {
        array_poll_cancellation(offset);
        int64_t source_offset = 0;
        for (int i = 0; i < x->rank; i++) source_offset = source_offset * x->dims[i] + index[i] % x->dims[i];
        array_copy_elements(output, offset, x, source_offset, 1);
    }
    return true;
}

// Returns the input index for `position`, which may be outside the axis, or -1 for the constant. `mode` is
// the first letter of the attribute "mode".
static int64_t get_pad_source_index(char mode, int64_t position, int64_t size) {
    if (position >= 0 && position < size) return position;
    if (mode == 'e') return position < 0 ? 0 : size - 1;
    if (mode == 'r') return position < 0 ? -position : 2 * (size - 1) - position;
    return mode == 'w' ? (position + size) % size : -1;
}

bool evaluate_pad(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs, *output = evaluation->outputs, *value = &evaluation->inputs[2];
    char mode = *op_get_string_attr(evaluation->context, "mode");
    ExprList pads;
    MATCH(op_read_pads(evaluation->context, x->rank, &pads) &&
          (!value->data || (value->count == 1 && value->dtype == x->dtype)));
    // In modes other than "constant", runtimes differ on negative pads and on pads as large as the axis.
    for (int i = 0; i < pads.count; i++)
        MATCH(sym_is_constant(pads.items[i]) &&
              (mode == 'c' ||
               (pads.items[i]->constant >= 0 && pads.items[i]->constant < x->dims[i % x->rank])));
    int64_t index[MAX_RANK] = {};
    for (int64_t offset = 0; offset < output->count; offset++, array_advance_index(index, output)) {
        array_poll_cancellation(offset);
        int64_t source_offset = 0;
        for (int i = 0; i < x->rank && source_offset >= 0; i++) {
            int64_t source_index = get_pad_source_index(
                mode, (int64_t)((uint64_t)index[i] - (uint64_t)pads.items[i]->constant), x->dims[i]);
            source_offset = source_index < 0 ? -1 : source_offset * x->dims[i] + source_index;
        }
        if (source_offset >= 0)
            array_copy_elements(output, offset, x, source_offset, 1);
        else if (value->data)
            array_copy_elements(output, offset, value, 0, 1);
        else
            MATCH(
                array_store_double(output, offset, attrs_get_float(evaluation->context->attrs, "value", 0)));
    }
    return true;
}

bool evaluate_trilu(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs, *shift = &evaluation->inputs[1];
    MATCH(x->rank >= 2 && dtype_is_numeric(x->dtype) &&
          (!shift->data || (shift->count == 1 && shift->dtype == DT_INT64)));
    int64_t k = shift->data ? array_get_integer(shift, 0) : 0, column_count = x->dims[x->rank - 1];
    bool is_upper = op_get_int_attr(evaluation->context, "upper");
    for (int64_t offset = 0; offset < x->count; offset++) {
        array_poll_cancellation(offset);
        int64_t diagonal = offset % column_count - offset / column_count % x->dims[x->rank - 2];
        if (is_upper ? diagonal >= k : diagonal <= k)
            array_copy_elements(evaluation->outputs, offset, x, offset, 1);
    }
    return true;
}
