// Evaluators of operators that generate a tensor from a few numbers, and of NonZero.
#include "ops/evaluate/array.h"

bool evaluate_constant_of_shape(const Evaluation *evaluation) {
    const Literal *value = attrs_get_tensor(evaluation->context->attrs, "value");
    if (!value) return true;
    MATCH(value->count == 1);
    Array element = {.data = (char *)blob_load(&evaluation->context->analysis->graph->weights, value->blob,
                                               evaluation->scratch)};
    for (int64_t i = 0; i < evaluation->outputs->count; i++) {
        array_poll_cancellation(i);
        array_copy_elements(evaluation->outputs, i, &element, 0, 1);
    }
    return true;
}

// Runtimes add the step repeatedly, so the evaluator must accumulate the same rounding errors.
bool evaluate_range(const Evaluation *evaluation) {
    const Array *output = evaluation->outputs;
    // A Range of 16-bit floats accumulates in float32.
    MATCH(evaluation->inputs[2].dtype == output->dtype &&
          (dtype_get_bit_width(output->dtype) != 16 || !dtype_is_float(output->dtype)));
    for (int64_t i = 0; i < output->count; i++) {
        array_poll_cancellation(i);
        array_copy_elements(output, i, i ? output : evaluation->inputs, i ? i - 1 : 0, 1);
        MATCH(!i || array_accumulate_element(OP_Add, output, i, &evaluation->inputs[2], 0));
    }
    return true;
}

bool evaluate_eye_like(const Evaluation *evaluation) {
    const Array *output = evaluation->outputs;
    int64_t k = attrs_get_int(evaluation->context->attrs, "k", 0);
    MATCH(output->rank == 2);
    for (int64_t offset = 0; offset < output->count; offset++) {
        array_poll_cancellation(offset);
        MATCH(array_store_double(output, offset, offset % output->dims[1] - offset / output->dims[1] == k));
    }
    return true;
}

bool evaluate_non_zero(const Evaluation *evaluation) {
    const Array *x = evaluation->inputs;
    int64_t index[MAX_RANK] = {}, found_count = 0;
    for (int64_t offset = 0; offset < x->count; offset++, array_advance_index(index, x)) {
        array_poll_cancellation(offset);
        if (array_get_double(x, offset) == 0) continue;
        for (int i = 0; i < x->rank; i++)
            element_set_integer(DT_INT64, evaluation->outputs->data,
                                i * evaluation->outputs->dims[1] + found_count, index[i]);
        found_count++;
    }
    return true;
}
