// Reads the attributes and inputs of individual operators in a form that is independent of the opset.
#include "ops/context.h"

// The limit on kernel sizes, strides, dilations and pads, which keeps window arithmetic from overflowing.
constexpr int MAX_WINDOW_PARAMETER = 1 << 24;

bool op_read_transpose_perm(const OpContext *context, int rank, int *perm) {
    IntList listed;
    bool seen[MAX_RANK];
    ListState state = op_read_int_list(context, "perm", NO_INPUT, &listed);
    MATCH(rank >= 0 && state &&
          (state == LIST_ABSENT || (listed.count == rank && op_make_axis_mask(&listed, rank, seen))));
    for (int i = 0; i < rank; i++) {
        perm[i] = state == LIST_ABSENT ? rank - 1 - i : (int)listed.items[i];
        MATCH(perm[i] >= 0);
    }
    return true;
}

bool op_read_reduced_axes(const OpContext *context, int rank, bool *reduced) {
    IntList axes = {.count = 1, .items = {op_get_int_attr(context, "axis")}};
    MATCH(context->code == OP_ArgMax || context->code == OP_ArgMin ||
          op_read_int_list(context, "axes", 1, &axes));
    MATCH(op_make_axis_mask(&axes, rank, reduced));
    if (!axes.count && !attrs_get_int(context->attrs, "noop_with_empty_axes", 0))
        memset(reduced, true, (size_t)rank);
    return true;
}

bool op_read_pads(const OpContext *context, int rank, ExprList *pads) {
    ExprList listed;
    IntList axes;
    ListState state = op_read_int_list(context, nullptr, 3, &axes);
    MATCH(rank >= 0 && state && op_read_expr_list(context, "pads", 1, &listed) == LIST_KNOWN);
    int count = state == LIST_KNOWN ? axes.count : rank;
    MATCH(listed.count == 2 * count);
    for (pads->count = 0; pads->count < 2 * rank; pads->count++)
        pads->items[pads->count] = op_make_constant_dim(context, 0);
    for (int i = 0, axis; i < count; i++) {
        MATCH(op_normalize_axis(state == LIST_KNOWN ? axes.items[i] : i, rank, &axis));
        pads->items[axis] = listed.items[i];
        pads->items[rank + axis] = listed.items[count + i];
    }
    return true;
}

// Clamps `index` to [low, size + high_offset]. A negative index counts from the end, so the result is nullptr
// if the sign is unknown.
static const Expr *clamp_index(const OpContext *context, const Expr *index, const Expr *size, int64_t low,
                               int64_t high_offset) {
    Symbols *symbols = context->symbols;
    const Expr *high = sym_scale(symbols, size, 1, high_offset);
    if (sym_is_constant(index) && !sym_is_constant(size) &&
        (index->constant >= INT32_MAX || index->constant <= -INT32_MAX))
        return index->constant > 0 ? high : op_make_constant_dim(context, low);
    if (sym_equals_constant(index, 0) && !high_offset) return index;
    if (sym_is_at_least_constant(symbols, index, 0)) return sym_make_min(symbols, index, high);
    if (!sym_is_at_least(symbols, op_make_constant_dim(context, -1), index)) return nullptr;
    return sym_make_max(symbols, sym_add(symbols, index, size), op_make_constant_dim(context, low));
}

static SliceAxis compute_slice_range(const OpContext *context, const Expr *size, const Expr *start,
                                     const Expr *end, int64_t step) {
    Symbols *symbols = context->symbols;
    bool is_forward = step > 0;
    // With a negative step, ONNX Runtime reads an `end` of INT32_MAX or INT64_MAX as "before the first
    // element", while the specification clamps it to the last element.
    if (!is_forward && (sym_equals_constant(end, INT32_MAX) || sym_equals_constant(end, INT64_MAX)))
        end = nullptr;
    if (sym_equals_constant(size, 0))
        return (SliceAxis){.start = size, .size = size, .step = step, .is_sliced = true};
    const Expr *first = clamp_index(context, start, size, 0, is_forward ? 0 : -1);
    const Expr *last = clamp_index(context, end, size, is_forward ? 0 : -1, is_forward ? 0 : -1);
    const Expr *span = is_forward ? sym_subtract(symbols, last, first) : sym_subtract(symbols, first, last);
    if (span != size) span = sym_make_max(symbols, span, op_make_constant_dim(context, 0));
    if (!is_forward) span = sym_make_min(symbols, span, size);
    return (SliceAxis){.start = first,
                       .size = sym_divide_ceil(
                           symbols, span, is_forward ? MIN(step, INT64_MAX / 2) : -MAX(step, -INT64_MAX / 2)),
                       .step = step,
                       .is_sliced = true};
}

bool op_read_slice_axes(const OpContext *context, SliceAxis *slices) {
    const AbstractValue *x = op_get_input(context, 0);
    ExprList starts, ends;
    IntList axes, steps;
    ListState axes_state = op_read_int_list(context, "axes", 3, &axes),
              steps_state = op_read_int_list(context, nullptr, 4, &steps);
    MATCH(x->rank >= 0 && axes_state && steps_state &&
          op_read_expr_list(context, "starts", 1, &starts) == LIST_KNOWN);
    MATCH(op_read_expr_list(context, "ends", 2, &ends) == LIST_KNOWN && ends.count == starts.count);
    MATCH((axes_state == LIST_ABSENT || axes.count == starts.count) &&
          (steps_state == LIST_ABSENT || steps.count == starts.count));
    for (int i = 0; i < x->rank; i++)
        slices[i] = (SliceAxis){
            .start = op_make_constant_dim(context, 0), .size = x->dims[i], .step = 1, .is_sliced = false};
    for (int i = 0, axis; i < starts.count; i++) {
        int64_t step = steps_state == LIST_KNOWN ? steps.items[i] : 1;
        MATCH(step && op_normalize_axis(axes_state == LIST_KNOWN ? axes.items[i] : i, x->rank, &axis) &&
              !slices[axis].is_sliced);
        slices[axis] = compute_slice_range(context, x->dims[axis], starts.items[i], ends.items[i], step);
    }
    return true;
}

// Reads `count` values from `offset` on of the attribute `name`, which holds `list_count` lists of that
// length. `min_value` is also the default.
static bool read_window_attr(const OpContext *context, const char *name, int count, int offset,
                             int list_count, int64_t min_value, int64_t *values) {
    IntList listed;
    ListState state = op_read_int_list(context, name, NO_INPUT, &listed);
    MATCH(state == LIST_ABSENT || (state == LIST_KNOWN && listed.count == list_count * count));
    for (int i = 0; i < count; i++) {
        values[i] = state == LIST_KNOWN ? listed.items[offset + i] : min_value;
        MATCH(values[i] >= min_value && values[i] <= MAX_WINDOW_PARAMETER);
    }
    return true;
}

bool op_read_window(const OpContext *context, Window *window) {
    const AbstractValue *weights = op_get_input(context, context->code == OP_QLinearConv ? 3 : 1);
    const Attr *kernel = attrs_find_list(context->attrs, "kernel_shape", ATTR_INT);
    const char *auto_pad = op_get_string_attr(context, "auto_pad");
    int rank = window->rank = kernel ? (int)MIN(kernel->count, MAX_RANK) : weights->rank - 2;
    MATCH(rank >= 1 && rank <= MAX_RANK - 2 &&
          read_window_attr(context, "kernel_shape", rank, 0, 1, 1, window->kernel));
    for (int i = 0; i < rank && !kernel; i++) {
        MATCH(sym_is_constant(weights->dims[2 + i]) &&
              weights->dims[2 + i]->constant <= MAX_WINDOW_PARAMETER);
        window->kernel[i] = weights->dims[2 + i]->constant;
    }
    window->is_same_lower = string_equal(auto_pad, "SAME_LOWER");
    window->is_same_padding = window->is_same_lower || string_equal(auto_pad, "SAME_UPPER");
    window->ceil_mode = attrs_get_int(context->attrs, "ceil_mode", 0);
    // Runtimes disagree on the meaning of non-zero "pads" together with "auto_pad".
    MATCH(read_window_attr(context, "pads", rank, 0, 2, 0, window->pads_begin) &&
          read_window_attr(context, "pads", rank, rank, 2, 0, window->pads_end));
    for (int i = 0; i < rank && string_equal(auto_pad, "VALID"); i++)
        MATCH(!window->pads_begin[i] && !window->pads_end[i]);
    return read_window_attr(context, "strides", rank, 0, 1, 1, window->stride) &&
           read_window_attr(context, "dilations", rank, 0, 1, 1, window->dilation);
}

bool op_can_use_training_mode(const Node *node) {
    if (scope_get_opset(node->scope, "") < OLDEST_KNOWN_OPSET)
        return !attrs_get_int(node->attrs, "is_test", 0);
    const Literal *mode = value_get_literal(node_get_operand(node, 2));
    if (!mode || mode->dtype != DT_BOOL || mode->count != 1) return node_get_operand(node, 2);
    return element_get_integer(DT_BOOL, mode->blob->data, 0);
}

const Expr *op_get_example_count(const OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    return x->rank == 1 ? op_make_constant_dim(context, 1) : x->rank == 2 ? x->dims[0] : nullptr;
}

int64_t op_read_scan_axis(const OpContext *context, const char *name, size_t index) {
    const Attr *axes = attrs_find_list(context->attrs, name, ATTR_INT);
    return axes && index < axes->count ? axes->ints[index] : 0;
}

const float *op_get_resize_scales(const OpContext *context, int64_t count) {
    const Attr *listed = attrs_find_list(context->attrs, "scales", ATTR_FLOAT);
    if (listed) return (int64_t)listed->count == count ? listed->floats : nullptr;
    const AbstractValue *scales =
        op_get_input(context, context->code == OP_Resize && context->opset >= 11 ? 2 : 1);
    // With a region of interest, the specification and the runtimes apply the scales to different sizes.
    bool is_cropped =
        string_equal(op_get_string_attr(context, "coordinate_transformation_mode"), "tf_crop_and_resize");
    bool is_usable =
        !is_cropped && scales->literal && scales->dtype == DT_FLOAT32 && scales->literal->count == count;
    return is_usable ? abstract_value_load_data(context->analysis, scales, context->analysis->arena)
                     : nullptr;
}

static int clamp_axis_index(int64_t index, int rank) {
    return (int)(index < 0 ? MAX(index + rank, 0) : MIN(index, rank));
}

void op_read_shape_range(const OpContext *context, int rank, int *start, int *end) {
    *start = clamp_axis_index(attrs_get_int(context->attrs, "start", 0), rank);
    *end = clamp_axis_index(attrs_get_int(context->attrs, "end", rank), rank);
}
