// Shape rules of collectives. None propagates the elements of its input, which are those of one device.
#include "ops/infer/rules.h"

// Returns entry `index` of the int64 operand `input_index`, or nullptr. Such a table has an entry for each
// device, so it may be longer than MAX_TRACKED_ELEMENTS.
static const Expr *get_table_entry(const OpContext *context, size_t input_index, int64_t index) {
    const AbstractValue *table = op_get_input(context, input_index);
    if (table->dtype != DT_INT64 || index < 0 || index >= abstract_value_count_elements(table))
        return nullptr;
    if (!table->literal) return table->elements ? table->elements[index] : nullptr;
    int64_t entry;
    blob_read(&context->analysis->graph->weights, table->literal->blob, (size_t)index * sizeof entry, &entry,
              sizeof entry);
    return op_make_constant_dim(context, entry);
}

static void set_output_row_count(OpContext *context, const Expr *row_count) {
    const AbstractValue *x = op_get_input(context, 0);
    int axis;
    if (op_read_axis(context, x->rank, &axis))
        op_set_output_like(context, 0, x->dtype, x)->dims[axis] = row_count;
    else
        op_set_output(context, 0, x->dtype, -1);
}

void infer_all_gather(OpContext *context) {
    set_output_row_count(
        context, get_table_entry(context, 1, abstract_value_count_elements(op_get_input(context, 1)) - 1));
}

const Expr *infer_halo_row_count(const OpContext *context, int64_t device) {
    return sym_subtract(context->symbols, get_table_entry(context, 3, device),
                        get_table_entry(context, 2, device));
}

// The size is known only if it is the same on every device.
void infer_halo_exchange(OpContext *context) {
    const Expr *row_count = infer_halo_row_count(context, 0);
    for (int64_t device = 1; row_count && device < abstract_value_count_elements(op_get_input(context, 2));
         device++)
        if (infer_halo_row_count(context, device) != row_count) row_count = nullptr;
    set_output_row_count(context, row_count);
}

void infer_replicated_collective(OpContext *context) {
    for (uint32_t port = 0; port < context->node->output_count; port++)
        context->outputs[port] =
            abstract_value_widen(context->analysis, op_get_input(context, port), UINT32_MAX);
}
