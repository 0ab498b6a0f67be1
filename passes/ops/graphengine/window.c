// The ONNX equivalents of GraphEngine's convolutions and of Pooling.
#include "ops/graphengine/equivalent.h"

// A window over the height and the width. `pads` is in ONNX's order: top, left, bottom, right.
typedef struct {
    int64_t kernel[2], strides[2], dilations[2], pads[4];
    bool rounds_up;
} ImageWindow;

// Reads the list `name` of `count` integers from `min_value` to INT16_MAX. If it is absent, all are
// `min_value`.
static bool read_list(const Node *node, const char *name, size_t count, int64_t min_value, int64_t *values) {
    const Attr *list = attrs_find(node->attrs, name);
    MATCH(!list || (list->kind == ATTR_INT && list->count == count));
    for (size_t i = 0; i < count; i++) {
        values[i] = list ? list->ints[i] : min_value;
        MATCH(values[i] >= min_value && values[i] <= INT16_MAX);
    }
    return true;
}

// GraphEngine's order is top, bottom, left, right.
static bool read_pads(const Node *node, const char *name, ImageWindow *window) {
    int64_t pads[4];
    MATCH(read_list(node, name, 4, 0, pads));
    memcpy(window->pads, (int64_t[]){pads[0], pads[2], pads[1], pads[3]}, sizeof pads);
    return true;
}

// Reads the height and width entries of a list with one entry for each axis of NCHW or NHWC.
static bool read_spatial_entries(const Node *node, const char *name, bool is_channels_last,
                                 int64_t *entries) {
    int64_t values[4];
    MATCH(read_list(node, name, 4, 1, values));
    memcpy(entries, values + (is_channels_last ? 1 : 2), 2 * sizeof *entries);
    return true;
}

static bool yields_output_shape(const GeEquivalent *equivalent, const ImageWindow *window) {
    for (int i = 0; i < 2; i++) {
        int64_t input_size = equivalent->inputs->sizes[2 + i], stride = window->strides[i];
        int64_t span = input_size + window->pads[i] + window->pads[2 + i] -
                       ((window->kernel[i] - 1) * window->dilations[i] + 1);
        MATCH(input_size > 0 && window->kernel[i] > 0 && span >= 0);
        int64_t output_size = (span + (window->rounds_up ? stride - 1 : 0)) / stride + 1;
        // A window must not start in the trailing padding.
        output_size -= window->rounds_up && (output_size - 1) * stride >= input_size + window->pads[i];
        MATCH(output_size == equivalent->output.sizes[2 + i]);
    }
    return true;
}

static void set_window_attrs(GeEquivalent *equivalent, const ImageWindow *window) {
    ge_equivalent_set_ints(equivalent, "kernel_shape", window->kernel, 2);
    ge_equivalent_set_ints(equivalent, "strides", window->strides, 2);
    ge_equivalent_set_ints(equivalent, "dilations", window->dilations, 2);
    ge_equivalent_set_ints(equivalent, "pads", window->pads, 4);
    equivalent->attrs = attrs_set(equivalent->arena, equivalent->attrs,
                                  attr_from_int(equivalent->arena, "ceil_mode", window->rounds_up));
}

// Derives the pads of a node whose "padding" is SAME, for dumps from before GraphEngine has done so.
static bool derive_same_pads(const GeEquivalent *equivalent, ImageWindow *window) {
    MATCH(string_equal(attrs_get_string(equivalent->node->attrs, "padding", ""), "SAME"));
    for (int i = 0; i < 2; i++) {
        int64_t size = equivalent->inputs->sizes[2 + i], last_step = (size - 1) % window->strides[i] + 1;
        int64_t total = MAX((window->kernel[i] - 1) * window->dilations[i] + 1 - last_step, 0);
        window->pads[i] = total / 2;
        window->pads[2 + i] = total - total / 2;
    }
    return yields_output_shape(equivalent, window);
}

// "strides" and "dilations" usually follow the input's "origin_format", whatever "data_format" says. The
// output's shape decides.
static bool read_conv_window(const GeEquivalent *equivalent, ImageWindow *window) {
    const Node *node = equivalent->node;
    GeDescriptor input = ge_descriptor_read_input(node, 0);
    bool is_channels_last = string_equal(*input.origin_format ? input.origin_format : input.layout, "NHWC");
    for (int attempt = 0; attempt < 2; attempt++, is_channels_last = !is_channels_last)
        if (read_spatial_entries(node, "strides", is_channels_last, window->strides) &&
            read_spatial_entries(node, "dilations", is_channels_last, window->dilations) &&
            ((read_pads(node, "pads", window) && yields_output_shape(equivalent, window)) ||
             derive_same_pads(equivalent, window)))
            return true;
    return false;
}

// A bias or an offset has one element per channel. An operand that varies by pixel comes from a fusion.
static bool has_pixel_operand(const GeEquivalent *equivalent) {
    GeDescriptor output = ge_descriptor_read_output(equivalent->node);
    const int64_t *sizes = equivalent->output.sizes;
    for (uint32_t i = 2; i < equivalent->node->operand_count; i++) {
        GeDescriptor operand = ge_descriptor_read_input(equivalent->node, i);
        if (ge_descriptor_has_same_shape(&operand, &output))
            return sizes[0] != 1 || sizes[2] != 1 || sizes[3] != 1;
    }
    return false;
}

bool ge_equivalent_describe_conv(GeEquivalent *equivalent) {
    const Node *node = equivalent->node;
    GeFamily family = ge_schema_get_family(node);
    MATCH(node->operand_count >= 2);
    equivalent->data_operand = family == GE_FAMILY_CONV_BACKPROP;
    equivalent->input_count = 2;
    GeDescriptor filter_descriptor = ge_descriptor_read_input(node, !equivalent->data_operand);
    GeTensor *filter = &equivalent->inputs[1];
    MATCH(ge_equivalent_read_images(equivalent) && equivalent->output.rank == 4 &&
          ge_tensor_read_filter(&filter_descriptor, filter) && !has_pixel_operand(equivalent));
    if (family == GE_FAMILY_DEPTHWISE_CONV) {
        filter->sizes[0] = equivalent->output.sizes[1];
        filter->sizes[1] = 1;
    }
    ImageWindow window = {.kernel = {filter->sizes[2], filter->sizes[3]}};
    if (family == GE_FAMILY_CONV_BACKPROP || !read_conv_window(equivalent, &window)) {
        ge_tensor_replicate_axes(equivalent->inputs, 1);
        return true;
    }
    // A quantised image is padded with "offset_x", which a halo exchange cannot do.
    if (ge_schema_get_int(node, "offset_x", 0) || !dtype_is_float(ge_descriptor_read_input(node, 0).dtype))
        equivalent->opcode = OP_ConvInteger;
    set_window_attrs(equivalent, &window);
    return true;
}

bool ge_equivalent_describe_pooling(GeEquivalent *equivalent) {
    const Node *node = equivalent->node;
    int64_t mode = ge_schema_get_int(node, "mode", 0), dilations[4];
    MATCH((mode == 0 || mode == 1) && ge_equivalent_read_images(equivalent) && equivalent->output.rank == 4);
    if (ge_schema_get_int(node, "global_pooling", 0)) {
        equivalent->opcode = mode ? OP_GlobalAveragePool : OP_GlobalMaxPool;
        return true;
    }
    equivalent->opcode = mode ? OP_AveragePool : OP_MaxPool;
    ImageWindow window = {.dilations = {1, 1}, .rounds_up = !ge_schema_get_int(node, "ceil_mode", 0)};
    MATCH(read_list(node, "window", 2, 1, window.kernel) && read_list(node, "stride", 2, 1, window.strides) &&
          read_pads(node, "pad", &window));
    bool is_undilated =
        read_list(node, "dilation", 4, 1, dilations) && literal_count_elements(4, dilations) == 1;
    if (!is_undilated || !yields_output_shape(equivalent, &window))
        ge_tensor_replicate_axes(equivalent->inputs, 1);
    set_window_attrs(equivalent, &window);
    return true;
}
