// Shape rules of convolutions, pools and other operators on images.
#include "ops/infer/rules.h"

#include <math.h>

static bool is_convolution(const OpContext *context) {
    return op_has_trait(context->node, TRAIT_COMPUTE_BOUND);
}

// Returns how many windows fit into `size`, with `offset` being the padding minus the extent of a window.
static const Expr *count_fitting_windows(Symbols *symbols, const Expr *size, int64_t offset, int64_t stride) {
    const Expr *max_start = sym_scale(symbols, size, 1, offset);
    return sym_scale(symbols, sym_divide(symbols, max_start, sym_make_constant(symbols, stride)), 1, 1);
}

// If a pool's window exceeds its input by less than a stride, the specification counts 0 windows and ONNX
// Runtime counts 1.
static const Expr *count_windows_rounding_down(const OpContext *context, const Expr *size, int64_t offset,
                                               int64_t stride) {
    Symbols *symbols = context->symbols;
    const Atom *atom = sym_get_atom(size);
    // The count is monotonic, so it distributes over the max() of an earlier pool, which keeps the
    // expressions of chained pools flat.
    bool has_minimum = atom && atom->kind == ATOM_MAX && sym_is_constant(atom->right);
    const Expr *count = count_fitting_windows(symbols, has_minimum ? atom->left : size, offset, stride),
               *minimum = has_minimum ? count_fitting_windows(symbols, atom->right, offset, stride) : nullptr;
    // With an offset of -1 or more, only an empty input is smaller than the window.
    if (!is_convolution(context) && stride > 1 && offset < -1)
        minimum = minimum ? sym_make_max(symbols, minimum, op_make_constant_dim(context, 1))
                          : op_make_constant_dim(context, 1);
    return minimum ? sym_make_max(symbols, count, minimum) : count;
}

static const Expr *count_windows(const OpContext *context, const Window *window, int axis, const Expr *size) {
    Symbols *symbols = context->symbols;
    int64_t stride = window->stride[axis], extent = op_get_window_extent(window, axis);
    // ONNX Runtime's pools ignore the dilation when they compute SAME padding.
    if (window->is_same_padding)
        return window->dilation[axis] == 1 || is_convolution(context) ? sym_divide_ceil(symbols, size, stride)
                                                                      : nullptr;
    int64_t offset = window->pads_begin[axis] + window->pads_end[axis] - extent;
    const Expr *max_start = sym_scale(symbols, size, 1, offset);
    if (sym_is_constant(max_start) && max_start->constant < 0) {
        // ONNX Runtime rounds towards zero, and lets a pool have an empty result.
        if (max_start->constant <= -stride * (is_convolution(context) ? 1 : 2))
            op_report_mismatch(context, "the sizes of the padded input and the window",
                               sym_scale(symbols, max_start, 1, extent),
                               op_make_constant_dim(context, extent));
        return nullptr;
    }
    // A convolution fails if its result would have no rows.
    if (is_convolution(context) && offset <= -stride) op_require_positive(context, size);
    if (!window->ceil_mode) return count_windows_rounding_down(context, size, offset, stride);
    const Expr *last_index = sym_divide_ceil(symbols, max_start, stride);
    bool starts_inside = extent - window->pads_end[axis] >= stride ||
                         sym_is_at_least(symbols, sym_scale(symbols, size, 1, window->pads_begin[axis] - 1),
                                         sym_scale(symbols, last_index, stride, 0));
    if (starts_inside) return sym_scale(symbols, last_index, 1, 1);
    // A last window that starts in the padding is dropped. Before opset 22, runtimes dropped it and the
    // specification did not.
    return context->opset >= 22 && sym_is_constant(last_index) ? last_index : nullptr;
}

// Sets the output to [batch, channels, spatial...] with unknown spatial sizes. Returns whether `window` is
// known.
static bool init_window_output(OpContext *context, DType dtype, const Expr *channels, Window *window) {
    const AbstractValue *x = op_get_input(context, 0);
    bool is_known = op_read_window(context, window) && (x->rank < 0 || x->rank == window->rank + 2);
    AbstractValue *output = op_set_output(context, 0, dtype, is_known ? window->rank + 2 : x->rank);
    if (output->rank < 2) return false;
    output->dims[0] = abstract_value_get_dim(x, 0);
    output->dims[1] = channels;
    return is_known;
}

static void infer_sliding_window(OpContext *context, DType dtype, const Expr *channels) {
    Window window;
    if (!init_window_output(context, dtype, channels, &window)) return;
    for (int i = 0; i < window.rank; i++)
        context->outputs->dims[2 + i] =
            count_windows(context, &window, i, abstract_value_get_dim(op_get_input(context, 0), 2 + i));
}

void infer_conv(OpContext *context) {
    bool is_quantized = context->code == OP_QLinearConv;
    DType dtype = is_quantized ? op_get_input(context, 7)->dtype : op_get_common_dtype(context, 2);
    const AbstractValue *weights = op_get_input(context, is_quantized ? 3 : 1);
    op_require_equal(context, "the channel counts of the input and the weights",
                     abstract_value_get_dim(op_get_input(context, 0), 1),
                     sym_scale(context->symbols, abstract_value_get_dim(weights, 1),
                               op_get_int_attr(context, "group"), 0));
    infer_sliding_window(context, context->code == OP_ConvInteger ? DT_INT32 : dtype,
                         abstract_value_get_dim(weights, 0));
}

void infer_pool(OpContext *context) {
    infer_sliding_window(context, op_get_input(context, 0)->dtype,
                         abstract_value_get_dim(op_get_input(context, 0), 1));
    op_set_output_like(context, 1, DT_INT64, context->outputs);
}

static const Expr *compute_transposed_size(const OpContext *context, const Window *window, int axis,
                                           int64_t output_padding) {
    const Expr *size = abstract_value_get_dim(op_get_input(context, 0), 2 + axis);
    int64_t stride = window->stride[axis], extent = op_get_window_extent(window, axis);
    if (window->is_same_padding)
        return extent >= stride && !output_padding ? sym_scale(context->symbols, size, stride, 0) : nullptr;
    const Expr *unpadded_size = sym_scale(
        context->symbols, size, stride, extent - stride - window->pads_begin[axis] - window->pads_end[axis]);
    return sym_scale(context->symbols, unpadded_size, 1, output_padding);
}

void infer_conv_transpose(OpContext *context) {
    Window window;
    IntList shape, output_padding;
    const Expr *channels = sym_scale(context->symbols, abstract_value_get_dim(op_get_input(context, 1), 1),
                                     op_get_int_attr(context, "group"), 0);
    op_require_equal(context, "the channel counts of the input and the weights",
                     abstract_value_get_dim(op_get_input(context, 0), 1),
                     abstract_value_get_dim(op_get_input(context, 1), 0));
    if (!init_window_output(context, op_get_common_dtype(context, 2), channels, &window)) return;
    if (!op_read_int_list(context, "output_shape", NO_INPUT, &shape) ||
        !op_read_int_list(context, "output_padding", NO_INPUT, &output_padding))
        return;
    if ((shape.count && shape.count < window.rank) ||
        (output_padding.count && output_padding.count != window.rank))
        return;
    for (int i = 0; i < window.rank; i++)
        context->outputs->dims[2 + i] =
            shape.count ? op_make_constant_dim(context, shape.items[shape.count - window.rank + i])
                        : compute_transposed_size(context, &window, i,
                                                  output_padding.count ? output_padding.items[i] : 0);
}

void infer_unpool(OpContext *context) {
    Window window;
    ExprList shape;
    ListState shape_state = op_read_expr_list(context, nullptr, 2, &shape);
    if (!init_window_output(context, op_get_input(context, 0)->dtype,
                            abstract_value_get_dim(op_get_input(context, 0), 1), &window))
        return;
    if (shape_state == LIST_KNOWN)
        op_set_output_dims(context, 0, op_get_input(context, 0)->dtype, shape.count, shape.items);
    for (int i = 0; i < window.rank && shape_state == LIST_ABSENT; i++)
        context->outputs->dims[2 + i] = compute_transposed_size(context, &window, i, 0);
}

void infer_global_pool(OpContext *context) {
    AbstractValue *output =
        op_set_output_like(context, 0, op_get_input(context, 0)->dtype, op_get_input(context, 0));
    for (int i = 2; i < output->rank; i++) output->dims[i] = op_make_constant_dim(context, 1);
}

void infer_quantized_pool(OpContext *context) {
    if (attrs_get_int(context->attrs, "channels_last", 0))
        op_set_output(context, 0, op_get_input(context, 0)->dtype, op_get_input(context, 0)->rank);
    else
        (context->code == MS_QLinearAveragePool ? infer_pool : infer_global_pool)(context);
}

void infer_roi_pool(OpContext *context) {
    IntList pooled = {
        .count = 2,
        .items = {op_get_int_attr(context, "output_height"), op_get_int_attr(context, "output_width")}};
    bool is_known = context->code == OP_RoiAlign ||
                    (op_read_int_list(context, "pooled_shape", NO_INPUT, &pooled) && pooled.count == 2);
    OP_SET_OUTPUT_DIMS(context, 0, op_get_input(context, 0)->dtype,
                       abstract_value_get_dim(op_get_input(context, 1), 0),
                       abstract_value_get_dim(op_get_input(context, 0), 1),
                       is_known ? op_make_constant_dim(context, pooled.items[0]) : nullptr,
                       is_known ? op_make_constant_dim(context, pooled.items[1]) : nullptr);
}

static const Expr *compute_scaled_size(const OpContext *context, const Expr *size, float scale) {
    if (!(scale > 0 && scale < 1 << 20)) return nullptr;
    if (sym_is_constant(size)) {
        // Runtimes multiply in single or in double precision.
        double exact = floor((double)size->constant * scale);
        return exact == floorf((float)size->constant * scale) && exact < INT32_MAX
                   ? op_make_constant_dim(context, (int64_t)exact)
                   : nullptr;
    }
    float sixteenths = scale * 16;
    return sixteenths == floorf(sixteenths)
               ? sym_divide(context->symbols, sym_scale(context->symbols, size, (int64_t)sixteenths, 0),
                            op_make_constant_dim(context, 16))
               : nullptr;
}

void infer_resize(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    IntList axes;
    ExprList sizes;
    ListState axes_state = op_read_int_list(context, "axes", NO_INPUT, &axes);
    op_set_output(context, 0, x->dtype, x->rank);
    if (x->rank < 0 || !axes_state || !op_read_expr_list(context, nullptr, 3, &sizes)) return;
    int count = axes_state == LIST_KNOWN ? axes.count : x->rank;
    bool is_stretched = string_equal(op_get_string_attr(context, "keep_aspect_ratio_policy"), "stretch");
    const float *scales = sizes.count ? nullptr : op_get_resize_scales(context, count);
    AbstractValue *output = op_set_output_like(context, 0, x->dtype, x);
    for (int i = 0, axis;
         i < count && op_normalize_axis(axes_state == LIST_KNOWN ? axes.items[i] : i, x->rank, &axis); i++)
        output->dims[axis] = scales ? compute_scaled_size(context, x->dims[axis], scales[i])
                             : sizes.count == count && is_stretched ? sizes.items[i]
                                                                    : nullptr;
}

void infer_grid_sample(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0), *grid = op_get_input(context, 1);
    op_require_equal(context, "the batch sizes", abstract_value_get_dim(x, 0),
                     abstract_value_get_dim(grid, 0));
    AbstractValue *output = op_set_output(context, 0, x->dtype, MAX(x->rank, grid->rank));
    for (int i = 0; i < output->rank; i++)
        output->dims[i] = i < 2 ? abstract_value_get_dim(x, i) : abstract_value_get_dim(grid, i - 1);
}

void infer_affine_grid(OpContext *context) {
    ExprList size;
    bool is_known = op_read_expr_list(context, nullptr, 1, &size) == LIST_KNOWN && size.count >= 3;
    AbstractValue *output =
        op_set_output(context, 0, op_get_input(context, 0)->dtype, is_known ? size.count : -1);
    for (int i = 0; is_known && i < output->rank; i++)
        output->dims[i] =
            i + 1 == output->rank ? op_make_constant_dim(context, size.count - 2) : size.items[i ? i + 1 : 0];
}

void infer_col2im(OpContext *context) {
    ExprList image, block;
    bool is_known = op_read_expr_list(context, nullptr, 1, &image) == LIST_KNOWN &&
                    op_read_expr_list(context, nullptr, 2, &block) == LIST_KNOWN;
    AbstractValue *output =
        op_set_output(context, 0, op_get_input(context, 0)->dtype, is_known ? image.count + 2 : -1);
    if (!is_known || output->rank < 0) return;
    output->dims[0] = abstract_value_get_dim(op_get_input(context, 0), 0);
    output->dims[1] = sym_divide(context->symbols, abstract_value_get_dim(op_get_input(context, 0), 1),
                                 sym_multiply_all(context->symbols, block.items, block.count));
    for (int i = 0; i < image.count; i++) output->dims[2 + i] = image.items[i];
}

void infer_non_max_suppression(OpContext *context) {
    OP_SET_OUTPUT_DIMS(context, 0, DT_INT64, nullptr, op_make_constant_dim(context, 3));
}

void infer_image_decoder(OpContext *context) {
    OP_SET_OUTPUT_DIMS(
        context, 0, DT_UINT8, nullptr, nullptr,
        op_make_constant_dim(context,
                             string_equal(op_get_string_attr(context, "pixel_format"), "Grayscale") ? 1 : 3));
}
