// Shape rules of operators that change only the shape of a tensor, or return its shape.
#include "ops/infer/rules.h"

// Returns the size of `solved_axis` that preserves the element count. Equal sizes are cancelled first, which
// keeps the products small enough to represent.
static const Expr *solve_remaining_size(const OpContext *context, const AbstractValue *x,
                                        const AbstractValue *output, int solved_axis) {
    const Expr *input_sizes[MAX_RANK], *output_sizes[MAX_RANK];
    int input_count = x->rank, output_count = 0;
    if (x->rank < 0) return nullptr;
    memcpy(input_sizes, x->dims, (size_t)x->rank * sizeof *input_sizes);
    for (int i = 0; i < output->rank; i++) {
        int match_index = 0;
        while (match_index < input_count && input_sizes[match_index] != output->dims[i]) match_index++;
        if (match_index < input_count)
            input_sizes[match_index] = input_sizes[--input_count];
        else if (i != solved_axis)
            output_sizes[output_count++] = output->dims[i];
    }
    return sym_divide(context->symbols, sym_multiply_all(context->symbols, input_sizes, input_count),
                      sym_multiply_all(context->symbols, output_sizes, output_count));
}

// Returns the size that `entry` of a Reshape's target gives to `axis`, or nullptr if that is unknown. A
// computed 0 copies the input's size. That is disregarded only where the input would be empty anyway.
static const Expr *get_target_size(const OpContext *context, const Expr *entry, int axis, bool allows_zero) {
    const AbstractValue *x = op_get_input(context, 0);
    const Expr *copied = abstract_value_get_dim(x, axis);
    if (sym_equals_constant(entry, 0) && !allows_zero) return copied;
    if (!sym_is_at_least_constant(context->symbols, entry, 0)) return nullptr;
    bool cannot_copy = allows_zero || sym_is_constant(entry) || (x->rank >= 0 && !copied);
    return cannot_copy || sym_is_positive_given(context->symbols, entry, x->dims, x->rank) ? entry : nullptr;
}

// Returns the only axis of `out` whose size is unknown, provided that the others are positive, or else -1.
static int find_solvable_axis(const OpContext *context, const AbstractValue *output) {
    int unknown_axis = -1;
    for (int i = 0; i < output->rank; i++) {
        if (output->dims[i] ? !sym_is_at_least_constant(context->symbols, output->dims[i], 1)
                            : unknown_axis >= 0)
            return -1;
        if (!output->dims[i]) unknown_axis = i;
    }
    return unknown_axis;
}

// A size that was solved by division may be rounded down, so it is checked only if it is a constant.
static void require_equal_counts(const OpContext *context, const AbstractValue *x,
                                 const AbstractValue *output, int solved_axis) {
    if (x->rank < 0 || output->rank < 0 || (solved_axis >= 0 && !sym_is_constant(output->dims[solved_axis])))
        return;
    op_require_equal(context, "the element counts of the input and the target shape",
                     sym_multiply_all(context->symbols, x->dims, x->rank),
                     sym_multiply_all(context->symbols, output->dims, output->rank));
}

void infer_reshape(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    ExprList target;
    AbstractValue *output =
        op_set_output(context, 0, x->dtype,
                      op_read_expr_list(context, nullptr, 1, &target) == LIST_KNOWN ? target.count : -1);
    bool allows_zero = attrs_get_int(context->attrs, "allowzero", 0);
    int solved_axis = -1;
    for (int i = 0; i < output->rank; i++) {
        if (sym_equals_constant(target.items[i], -1)) solved_axis = i;
        output->dims[i] = get_target_size(context, target.items[i], i, allows_zero);
    }
    // A target with both -1 and a size of 0 fails, so in any successful run the other sizes are positive.
    for (int i = 0; i < output->rank && solved_axis >= 0; i++)
        if (output->dims[i] == abstract_value_get_dim(x, i)) op_require_positive(context, output->dims[i]);
    if (solved_axis < 0) solved_axis = find_solvable_axis(context, output);
    if (solved_axis >= 0) output->dims[solved_axis] = solve_remaining_size(context, x, output, solved_axis);
    require_equal_counts(context, x, output, solved_axis);
}

void infer_flatten(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    AbstractValue *output = op_set_output(context, 0, x->dtype, 2);
    int64_t axis = op_get_int_attr(context, "axis");
    if (x->rank < 0 || axis < -x->rank || axis > x->rank) return;
    int split = (int)(axis < 0 ? axis + x->rank : axis);
    output->dims[0] = sym_multiply_all(context->symbols, x->dims, split);
    output->dims[1] = sym_multiply_all(context->symbols, x->dims + split, x->rank - split);
}

void infer_squeeze(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    IntList axes;
    bool dropped[MAX_RANK];
    const Expr *dims[MAX_RANK];
    int rank = 0;
    ListState state = op_read_int_list(context, "axes", 1, &axes);
    op_set_output(context, 0, x->dtype, -1);
    // Runtimes disagree on an empty list.
    if (!state || (state == LIST_KNOWN && !axes.count) || !op_make_axis_mask(&axes, x->rank, dropped)) return;
    for (int i = 0; i < x->rank; i++) {
        bool can_equal_one =
            !sym_is_constant(x->dims[i]) && !sym_is_at_least_constant(context->symbols, x->dims[i], 2);
        if (state == LIST_ABSENT && can_equal_one) return;
        if (dropped[i] && !can_equal_one && !sym_equals_constant(x->dims[i], 1)) {
            op_report_mismatch(context, "the actual and the required size of a squeezed axis", x->dims[i],
                               op_make_constant_dim(context, 1));
            return;
        }
        if (state == LIST_ABSENT ? !sym_equals_constant(x->dims[i], 1) : !dropped[i])
            dims[rank++] = x->dims[i];
    }
    op_set_output_dims(context, 0, x->dtype, rank, dims);
}

void infer_unsqueeze(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    IntList axes;
    bool added[MAX_RANK];
    bool is_known = x->rank >= 0 && op_read_int_list(context, "axes", 1, &axes) == LIST_KNOWN &&
                    op_make_axis_mask(&axes, x->rank + axes.count, added);
    AbstractValue *output = op_set_output(context, 0, x->dtype, is_known ? x->rank + axes.count : -1);
    for (int i = 0, next = 0; is_known && i < output->rank; i++)
        output->dims[i] = added[i] ? op_make_constant_dim(context, 1) : x->dims[next++];
}

void infer_shape(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    AbstractValue *output = op_set_output(context, 0, DT_INT64, 1);
    if (x->rank < 0) return;
    int start, end;
    op_read_shape_range(context, x->rank, &start, &end);
    output->dims[0] = op_make_constant_dim(context, MAX(end - start, 0));
    output->elements = x->dims + start;
    for (int i = start; i < end && op_is_unconditional(context); i++) sym_assume_size(x->dims[i]);
}

void infer_size(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    AbstractValue *output = op_set_output(context, 0, DT_INT64, 0);
    if (x->rank < 0) return;
    output->elements = NEW(context->analysis->arena, const Expr *);
    output->elements[0] = sym_multiply_all(context->symbols, x->dims, x->rank);
}
