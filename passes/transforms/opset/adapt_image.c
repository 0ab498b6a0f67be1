// Adapters of the operators that resample or pool images.
#include "transforms/opset/conversion.h"

#include <math.h>

#define COORDINATE_MODE "coordinate_transformation_mode"

// The operands of Resize from opset 11 on.
enum { RESIZE_ROI = 1, RESIZE_SCALES, RESIZE_SIZES };

// What is known about the scales of a Resize.
typedef struct {
    bool may_enlarge, may_shrink, may_be_fractional;
} ScaleRange;

static ScaleRange get_scale_range(const Conversion *conversion, const Value *value) {
    const AbstractValue *scales = abstract_value_get(value);
    if (!scales->literal || scales->dtype != DT_FLOAT32)
        return (ScaleRange){
            .may_enlarge = true, .may_shrink = !conversion->was_upsample, .may_be_fractional = true};
    const void *data =
        abstract_value_load_data(conversion->rewriter->analysis, scales, conversion->rewriter->scratch);
    ScaleRange range = {};
    for (int64_t i = 0; i < scales->literal->count; i++) {
        double scale = element_get_double(DT_FLOAT32, data, i);
        range.may_enlarge |= scale > 1;
        range.may_shrink |= scale < 1;
        range.may_be_fractional |= scale != floor(scale);
    }
    return range;
}

// An empty tensor stands for an omitted operand.
static bool has_elements(const Conversion *conversion, size_t index) {
    return opset_get_operand(conversion, index) &&
           abstract_value_count_elements(opset_get_input(conversion, index));
}

static Value *emit_empty_floats(Conversion *conversion) {
    return opset_emit_constant(conversion, DT_FLOAT32, 1, &(int64_t){}, &(float){});
}

static bool rename_upsample(Conversion *conversion) {
    node_set_op(conversion->node, graph_get_known_op(conversion->rewriter->graph, OP_Resize));
    conversion->was_upsample = true;
    return true;
}

static bool rename_resize(Conversion *conversion) {
    if (get_scale_range(conversion, opset_get_operand(conversion, 1)).may_shrink)
        return opset_refuse(conversion, "scales that may be less than 1 need opset 10");
    node_set_op(conversion->node, graph_get_known_op(conversion->rewriter->graph, OP_Upsample));
    return true;
}

// In opset 10, "nearest" rounds up on the axes that shrink, and down on the others.
static bool add_coordinate_modes(Conversion *conversion) {
    Node *node = conversion->node;
    Value *input = node_get_operand(node, 0), *scales = node_get_operand(node, 1);
    ScaleRange range = get_scale_range(conversion, scales);
    bool is_nearest = opset_has_string(conversion, "mode", "nearest");
    opset_set_string(conversion, COORDINATE_MODE, "asymmetric");
    if (is_nearest) opset_set_string(conversion, "nearest_mode", range.may_shrink ? "ceil" : "floor");
    if (is_nearest && range.may_shrink && range.may_enlarge) {
        Value *one = opset_emit_scalar(conversion, DT_FLOAT32, 1);
        Value *shrinking = opset_emit(conversion, OP_Min, nullptr, VALUES(scales, one));
        input = opset_emit(conversion, OP_Resize, node->attrs, VALUES(input, nullptr, shrinking));
        scales = opset_emit(conversion, OP_Max, nullptr, VALUES(scales, one));
        opset_set_string(conversion, "nearest_mode", "floor");
    }
    Value *roi = emit_empty_floats(conversion);
    node_set_operands(node, VALUES(input, roi, scales));
    return true;
}

// Returns the scales that equal the sizes of a Resize, or nullptr unless all are constant integers.
static Value *convert_sizes_to_scales(Conversion *conversion) {
    Symbols *symbols = conversion->rewriter->analysis->symbols;
    const AbstractValue *input = opset_get_input(conversion, 0),
                        *result = abstract_value_get_result(conversion->node);
    float scales[MAX_RANK];
    if (input->rank < 0 || input->rank != result->rank) return nullptr;
    for (int i = 0; i < input->rank; i++) {
        const Expr *ratio = input->dims[i] == result->dims[i]
                                ? sym_make_constant(symbols, 1)
                                : sym_divide(symbols, result->dims[i], input->dims[i]);
        if (!sym_is_constant(ratio) || ratio->constant < 1 ||
            sym_multiply(symbols, ratio, input->dims[i]) != result->dims[i])
            return nullptr;
        scales[i] = (float)ratio->constant;
    }
    return opset_emit_constant(conversion, DT_FLOAT32, 1, &(int64_t){input->rank}, scales);
}

static bool matches_resize_10(const Conversion *conversion, ScaleRange range) {
    bool is_asymmetric = opset_has_string(conversion, COORDINATE_MODE, "asymmetric");
    if (opset_has_string(conversion, "mode", "linear")) return is_asymmetric;
    MATCH(opset_has_string(conversion, "mode", "nearest"));
    if (opset_has_string(conversion, "nearest_mode", "floor")) return is_asymmetric && !range.may_shrink;
    if (opset_has_string(conversion, "nearest_mode", "ceil")) return is_asymmetric && !range.may_enlarge;
    // With integer scales, rounding half-pixel coordinates repeats each element.
    return !range.may_be_fractional && (opset_has_string(conversion, COORDINATE_MODE, "half_pixel") ||
                                        opset_has_string(conversion, COORDINATE_MODE, "pytorch_half_pixel"));
}

static bool remove_coordinate_modes(Conversion *conversion) {
    Value *scales = has_elements(conversion, RESIZE_SIZES) ? convert_sizes_to_scales(conversion)
                                                           : opset_get_operand(conversion, RESIZE_SCALES);
    if (!scales)
        return opset_refuse(conversion, "sizes that are not known multiples of the input's need opset 11");
    if (!matches_resize_10(conversion, get_scale_range(conversion, scales)))
        return opset_refuse(
            conversion, "the mode \"%.40s\" with \"%.40s\" coordinates and this rounding needs opset 11",
            opset_get_string(conversion, "mode"), opset_get_string(conversion, COORDINATE_MODE));
    static const char *const names[] = {COORDINATE_MODE, "cubic_coeff_a", "exclude_outside",
                                        "extrapolation_value", "nearest_mode"};
    for (size_t i = 0; i < COUNT_OF(names); i++) opset_remove_attr(conversion, names[i]);
    node_set_operands(conversion->node, VALUES(opset_get_operand(conversion, 0), scales));
    return true;
}

// Opset 13 makes "roi" and "scales" optional, and removes "tf_half_pixel_for_nn", which is "half_pixel" +
// 0.5.
static bool omit_empty_operands(Conversion *conversion) {
    if (opset_has_string(conversion, COORDINATE_MODE, "tf_half_pixel_for_nn")) {
        if (!opset_has_string(conversion, "mode", "nearest") ||
            !opset_has_string(conversion, "nearest_mode", "floor"))
            return opset_refuse(conversion,
                                "opset 13 has an equivalent of \"tf_half_pixel_for_nn\" only with the "
                                "mode \"nearest\" and the nearest_mode \"floor\"");
        opset_set_string(conversion, COORDINATE_MODE, "half_pixel");
        opset_set_string(conversion, "nearest_mode", "round_prefer_ceil");
    }
    for (size_t i = RESIZE_ROI; i <= RESIZE_SIZES; i++)
        if (!has_elements(conversion, i)) opset_remove_operand(conversion, i);
    return true;
}

static bool add_empty_operands(Conversion *conversion) {
    for (size_t i = RESIZE_ROI; i <= RESIZE_SCALES; i++)
        if (!opset_get_operand(conversion, i))
            node_set_operand(conversion->node, i, emit_empty_floats(conversion));
    return true;
}

// Extends operand `index` of a Resize from `axis_count` listed axes to `rank` axes. `positions` has each
// axis's index in the list, or -1.
static void extend_to_all_axes(Conversion *conversion, size_t index, const int *positions, int axis_count,
                               int rank) {
    int64_t indices[2 * MAX_RANK];
    Value *defaults;
    if (index == RESIZE_SIZES) {
        defaults = opset_emit_shape(conversion, opset_get_operand(conversion, 0));
    } else {
        defaults = opset_emit_constant(conversion, DT_FLOAT32, 1, &(int64_t){2}, (const float[]){0, 1});
        DType dtype = opset_get_input(conversion, index)->dtype;
        if (dtype) defaults = opset_emit_cast(conversion, defaults, dtype);
    }
    for (int i = 0; i < rank; i++) {
        int default_index =
            index == RESIZE_ROI ? 2 * axis_count : axis_count + (index == RESIZE_SIZES ? i : 1);
        indices[i] = positions[i] < 0 ? default_index : positions[i];
        indices[rank + i] = positions[i] < 0 ? default_index + 1 : axis_count + positions[i];
    }
    node_set_operand(conversion->node, index,
                     opset_emit_selection(conversion, opset_get_operand(conversion, index), defaults, indices,
                                          index == RESIZE_ROI ? 2 * rank : rank));
}

static bool remove_resize_axes(Conversion *conversion) {
    if (!has_elements(conversion, RESIZE_SIZES)) opset_remove_attr(conversion, "keep_aspect_ratio_policy");
    const Attr *axes = attrs_find_list(conversion->node->attrs, "axes", ATTR_INT);
    if (!axes || !opset_has_string(conversion, "keep_aspect_ratio_policy", "stretch")) return true;
    int rank, positions[MAX_RANK];
    TRY(opset_require_rank(conversion, 0, &rank));
    for (int i = 0; i < rank; i++) positions[i] = -1;
    for (int i = 0, axis; i < (int)axes->count; i++) {
        if (!op_normalize_axis(axes->ints[i], rank, &axis))
            return opset_refuse(conversion, "an axis is out of range for rank %d", rank);
        positions[axis] = i;
    }
    if (!opset_has_string(conversion, COORDINATE_MODE, "tf_crop_and_resize"))
        opset_remove_operand(conversion, RESIZE_ROI);
    for (size_t i = RESIZE_ROI; i <= RESIZE_SIZES && axes->count; i++)
        if (has_elements(conversion, i)) extend_to_all_axes(conversion, i, positions, (int)axes->count, rank);
    opset_remove_attr(conversion, "axes");
    return true;
}

// "half_pixel_symmetric" only compensates for the rounding of the output size.
static bool replace_symmetric_coordinates(Conversion *conversion) {
    if (!opset_has_string(conversion, COORDINATE_MODE, "half_pixel_symmetric")) return true;
    if (has_elements(conversion, RESIZE_SIZES) ||
        get_scale_range(conversion, opset_get_operand(conversion, RESIZE_SCALES)).may_be_fractional)
        return opset_refuse(conversion,
                            "\"half_pixel_symmetric\" needs opset 19, unless the scales are integers");
    opset_set_string(conversion, COORDINATE_MODE, "half_pixel");
    return true;
}

static bool upgrade_roi_align(Conversion *conversion) {
    opset_set_string(conversion, COORDINATE_MODE, "output_half_pixel");
    return true;
}

static bool downgrade_roi_align(Conversion *conversion) {
    if (!opset_has_string(conversion, COORDINATE_MODE, "output_half_pixel"))
        return opset_refuse(conversion, "\"half_pixel\" coordinates need opset 16");
    opset_remove_attr(conversion, COORDINATE_MODE);
    return true;
}

// Opset 20 renames the modes, and allows any rank.
static bool convert_grid_sample(Conversion *conversion) {
    static const char *const modes[][2] = {{"bilinear", "linear"}, {"bicubic", "cubic"}};
    bool is_downgrade = conversion->target_opset < conversion->opset;
    if (is_downgrade && opset_get_input(conversion, 0)->rank != 4 &&
        opset_get_input(conversion, 1)->rank != 4)
        return opset_refuse(conversion, "an input that is not known to have rank 4 needs opset 20");
    for (size_t i = 0; i < COUNT_OF(modes); i++)
        if (string_equal(attrs_get_string(conversion->node->attrs, "mode", ""), modes[i][is_downgrade]))
            opset_set_string(conversion, "mode", modes[i][!is_downgrade]);
    return true;
}

// The mode "CRD" is "DCR" on permuted channels.
static bool permute_channels(Conversion *conversion) {
    constexpr int64_t MAX_CHANNELS = 1 << 20;
    if (!opset_has_string(conversion, "mode", "CRD")) return true;
    const Expr *channels = abstract_value_get_dim(opset_get_input(conversion, 0), 1);
    int64_t block_size = opset_get_int(conversion, "blocksize");
    if (!sym_is_constant(channels) || channels->constant > MAX_CHANNELS || block_size < 1 ||
        block_size > channels->constant || channels->constant % (block_size * block_size))
        return opset_refuse(conversion,
                            "the mode \"CRD\" needs opset 11, unless the channel count is static");
    int64_t area = block_size * block_size, depth = channels->constant / area;
    int64_t *order = NEW_ARRAY(conversion->rewriter->scratch, int64_t, channels->constant);
    for (int64_t i = 0; i < channels->constant; i++) order[i] = i % depth * area + i / depth;
    Value *indices = opset_emit_ints(conversion, order, (int)channels->constant);
    node_set_operand(conversion->node, 0,
                     opset_emit(conversion, OP_Gather, opset_make_int_attrs(conversion, "axis", 1),
                                VALUES(opset_get_operand(conversion, 0), indices)));
    opset_remove_attr(conversion, "mode");
    return true;
}

// Returns the end padding of spatial `axis` that gives the windows of "ceil_mode" without it, or -1. A last
// window that would start in the padding is dropped.
static int64_t get_floor_mode_padding(const Window *window, int axis, const Expr *size) {
    int64_t stride = window->stride[axis], extent = op_get_window_extent(window, axis),
            end = window->pads_end[axis];
    if (!sym_is_constant(size)) return extent - end >= stride ? end + stride - 1 : -1;
    int64_t covered = size->constant + window->pads_begin[axis];
    if (covered + end < extent) return -1;
    int64_t last_start = (covered + end - extent + stride - 1) / stride * stride;
    if (last_start >= covered) last_start -= stride;
    return MAX(last_start + extent - covered, 0);
}

// Replaces "ceil_mode" by padding, if that gives the same result.
static bool replace_ceil_mode(Conversion *conversion) {
    OpContext context = opset_make_context(conversion);
    Window window;
    int64_t pads[2 * MAX_RANK];
    MATCH(op_read_window(&context, &window) && opset_has_string(conversion, "auto_pad", "NOTSET"));
    for (int i = 0; i < window.rank; i++) {
        int64_t end =
            get_floor_mode_padding(&window, i, abstract_value_get_dim(op_get_input(&context, 0), 2 + i));
        MATCH(end >= 0 && end < window.kernel[i]);
        MATCH(end <= window.pads_end[i] || !opset_get_int(conversion, "count_include_pad"));
        pads[i] = window.pads_begin[i];
        pads[window.rank + i] = end;
    }
    opset_set_ints(conversion, "pads", pads, 2 * window.rank);
    opset_remove_attr(conversion, "ceil_mode");
    return true;
}

static bool remove_ceil_mode(Conversion *conversion) {
    return !opset_get_int(conversion, "ceil_mode") || replace_ceil_mode(conversion) ||
           opset_refuse(conversion, "\"ceil_mode\" needs opset %d, and padding cannot replace it here",
                        (int)conversion->opset);
}

// Runtimes drop a last window that starts in the padding, but shape inference does so only from opset 22 on.
static bool avoid_dropped_window(Conversion *conversion) {
    OpContext context = opset_make_context(conversion);
    Window window;
    if (!op_read_window(&context, &window) || !window.ceil_mode) return true;
    bool may_drop = false;
    for (int i = 0; i < window.rank; i++)
        may_drop |= op_get_window_extent(&window, i) - window.pads_end[i] < window.stride[i];
    if (may_drop) replace_ceil_mode(conversion);
    return true;
}

static bool remove_storage_order(Conversion *conversion) {
    if (rewrite_has_only_first_output_used(conversion->node)) opset_remove_attr(conversion, "storage_order");
    return true;
}

const Adapter opset_image_adapters[] = {
    {OPS(OP_MaxPool), 8, "convert-pool", .downgrade = remove_storage_order},
    {OPS(OP_AveragePool, OP_MaxPool), 10, "convert-pool", .downgrade = remove_ceil_mode},
    {OPS(OP_Upsample), 10, "convert-resize", .upgrade = rename_upsample},
    {OPS(OP_Resize), 10, "convert-resize", .downgrade = rename_resize},
    {OPS(OP_DepthToSpace), 11, "convert-depth-to-space", .downgrade = permute_channels},
    {OPS(OP_Resize), 11, "convert-resize", add_coordinate_modes, remove_coordinate_modes},
    {OPS(OP_Resize), 13, "convert-resize", omit_empty_operands, add_empty_operands},
    {OPS(OP_RoiAlign), 16, "convert-roi-align", upgrade_roi_align, downgrade_roi_align},
    {OPS(OP_LpPool), 18, "convert-pool", .downgrade = remove_ceil_mode},
    {OPS(OP_Resize), 18, "convert-resize", .downgrade = remove_resize_axes},
    {OPS(OP_Resize), 19, "convert-resize", .downgrade = replace_symmetric_coordinates},
    {OPS(OP_GridSample), 20, "convert-grid-sample", convert_grid_sample, convert_grid_sample},
    {OPS(OP_AveragePool, OP_LpPool, OP_MaxPool), 22, "convert-pool", .downgrade = avoid_dropped_window},
    {},
};
