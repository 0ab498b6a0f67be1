// Sharding rules of operators that need a halo: an output row depends on input rows with other indices.
#include "ops/sharding/rules.h"

static bool set_halo(ShardingQuery *query, HaloKind kind, int64_t stride, int64_t before, int64_t after) {
    const OpContext *context = query->context;
    query->halo = (Halo){.kind = kind,
                         .stride = stride,
                         .upsampling = 1,
                         .before = op_make_constant_dim(context, before),
                         .after = op_make_constant_dim(context, after)};
    return sharding_keep_axis(query);
}

static bool set_upsampling_halo(ShardingQuery *query, int64_t upsampling, int64_t before, int64_t after) {
    set_halo(query, HALO_CROPPED, 1, before, after);
    query->halo.upsampling = upsampling;
    return true;
}

// Replaces "auto_pad" by explicit pads. Returns false unless they are the same in every run.
static bool resolve_auto_pad(const OpContext *context, Window *window) {
    for (int i = 0; i < window->rank && window->is_same_padding; i++) {
        const Expr *size = abstract_value_get_dim(op_get_input(context, 0), 2 + i);
        int64_t stride = window->stride[i];
        MATCH(stride == 1 || sym_is_constant(size));
        int64_t last_step = stride == 1 ? 1 : (size->constant + stride - 1) % stride + 1;
        int64_t total = MAX(op_get_window_extent(window, i) - last_step, 0);
        window->pads_begin[i] = (total + window->is_same_lower) / 2;
        window->pads_end[i] = total - window->pads_begin[i];
    }
    return true;
}

// Moves the padding of the sharded axis from the node to the halo exchange, so that no device computes extra
// rows.
static bool set_zero_padded_halo(ShardingQuery *query, const Window *window, int axis) {
    Halo *halo = &query->halo;
    set_halo(query, HALO_EXACT, window->stride[axis], 0, op_get_window_extent(window, axis) - 1);
    halo->zero_padding[0] = window->pads_begin[axis];
    halo->zero_padding[1] = window->pads_end[axis];
    if (!window->is_same_padding && !halo->zero_padding[0] && !halo->zero_padding[1]) return true;
    halo->pads.count = 2 * window->rank;
    for (int i = 0; i < window->rank; i++) {
        halo->pads.items[i] = i == axis ? 0 : window->pads_begin[i];
        halo->pads.items[window->rank + i] = i == axis ? 0 : window->pads_end[i];
    }
    return true;
}

static bool read_sharded_window(const ShardingQuery *query, Window *window) {
    return query->source_operand == 0 && query->spec.axis >= 2 && op_read_window(query->context, window) &&
           window->rank + 2 == sharding_get_source_rank(query);
}

static bool propagate_window(ShardingQuery *query, bool pads_with_zeros) {
    Window window;
    MATCH(read_sharded_window(query, &window));
    int axis = query->spec.axis - 2;
    int64_t stride = window.stride[axis], extent = op_get_window_extent(&window, axis),
            before = window.pads_begin[axis];
    bool is_unpadded = !window.is_same_padding && !window.ceil_mode && !before && !window.pads_end[axis];
    if (is_unpadded || (pads_with_zeros && resolve_auto_pad(query->context, &window)))
        return set_zero_padded_halo(query, &window, axis);
    if (!window.is_same_padding) // The last window of ceil_mode may be partial, so the halo includes its
                                 // predecessor.
        return set_halo(query, HALO_CROPPED, stride, before + (window.ceil_mode ? stride : 0),
                        extent - 1 - before);
    set_halo(query, HALO_CROPPED, stride, extent / 2, MAX(extent, stride) - 1);
    query->halo.keeps_phase = true;
    return true;
}

// Shards the filters instead of the image. In runtimes, the summation order of a convolution depends on the
// size of its image, but not on its number of filters, as long as neither is 1.
static bool shard_filters(ShardingQuery *query) {
    const Expr *filter_count = abstract_value_get_dim(op_get_input(query->context, 1), 0);
    MATCH(sym_is_constant(filter_count) && filter_count->constant >= 2 * query->device_count &&
          !op_has_input(query->context, 3) &&
          !sym_equals_constant(abstract_value_get_dim(sharding_get_first_result(query), 2), 1));
    for (uint32_t i = 0; i < query->context->node->operand_count; i++)
        query->input_axes[i] = i ? 0 : AXIS_REPLICATED;
    query->source_operand = 1;
    query->spec = sharding_make_spec(query->context->symbols, 0, filter_count);
    return sharding_set_output_axis(query, 1);
}

bool sharding_propagate_conv(ShardingQuery *query) {
    const OpContext *context = query->context;
    if (query->spec.axis == 0) return sharding_propagate_batch(query);
    bool is_float = context->code == OP_Conv || context->code == MS_FusedConv;
    if (is_float && op_get_int_attr(context, "group") == 1 && sharding_requires_summation_order(query))
        return shard_filters(query);
    if (query->spec.axis == 1) return sharding_propagate_contracted_channels(query);
    return context->code != OP_DeformConv && !(is_float && op_has_input(context, 3)) &&
           propagate_window(query, is_float);
}

// The indices output of MaxPool refers to the unsharded tensor, so it must be unused.
bool sharding_propagate_pool(ShardingQuery *query) {
    const Node *node = query->context->node;
    MATCH(sharding_is_channels_first(query) && (node->output_count == 1 || !node->outputs[1].name->size));
    return query->spec.axis < 2 ? sharding_keep_axis(query) : propagate_window(query, false);
}

bool sharding_propagate_conv_transpose(ShardingQuery *query) {
    const OpContext *context = query->context;
    Window window;
    MATCH(!attrs_find(context->attrs, "output_shape"));
    if (query->spec.axis == 0) return sharding_propagate_batch(query);
    MATCH(read_sharded_window(query, &window) && !sharding_requires_summation_order(query));
    int axis = query->spec.axis - 2;
    int64_t stride = window.stride[axis], extent = op_get_window_extent(&window, axis),
            before = window.pads_begin[axis];
    if (window.is_same_padding) return set_upsampling_halo(query, stride, extent, extent);
    // The halo is large enough that the output still covers the shard after its padding is removed.
    return set_upsampling_halo(query, stride, MAX(extent - stride - before, 0),
                               before + MAX(window.pads_end[axis] + stride - extent, 0));
}

bool sharding_propagate_depth_to_space(ShardingQuery *query) {
    int64_t block = attrs_get_int(query->context->attrs, "blocksize", 0);
    if (query->spec.axis < 2) return sharding_propagate_batch(query);
    MATCH(block > 0 && block <= INT16_MAX);
    return query->context->code == OP_DepthToSpace ? set_upsampling_halo(query, block, 0, 0)
                                                   : set_halo(query, HALO_EXACT, block, 0, block - 1);
}

// Returns how many input rows beyond the nearest one an upsampling may read on each side, or -1 if that
// differs between rows.
static int64_t get_interpolation_margin(const OpContext *context) {
    const char *mode = op_get_string_attr(context, "mode");
    const char *mapping = op_get_string_attr(context, "coordinate_transformation_mode");
    bool rounds_down = string_equal(op_get_string_attr(context, "nearest_mode"), "floor");
    bool is_asymmetric = string_equal(mapping, "asymmetric");
    if (attrs_get_int(context->attrs, "antialias", 0) || !(is_asymmetric || strstr(mapping, "half_pixel")))
        return -1;
    if (!string_equal(mode, "nearest")) return string_equal(mode, "cubic") ? 2 : 1;
    return context->opset >= 11 && !(is_asymmetric && rounds_down);
}

bool sharding_propagate_resize(ShardingQuery *query) {
    const OpContext *context = query->context;
    const Expr *input_size = op_get_input(context, query->source_operand)->dims[query->spec.axis];
    const Expr *output_size = abstract_value_get_dim(sharding_get_first_result(query), query->spec.axis);
    const Expr *factor = sym_divide(context->symbols, output_size, input_size);
    int index = sharding_find_axis_list_index(query->context, NO_INPUT, query->spec.axis);
    MATCH(query->source_operand == 0 && sym_is_constant(factor) && factor->constant > 0 &&
          sym_multiply(context->symbols, input_size, factor) == output_size);
    MATCH(!strstr(op_get_string_attr(context, "coordinate_transformation_mode"), "tf_"));
    if (index < 0) return sharding_keep_axis(query);
    if (abstract_value_count_elements(op_get_input(context, 3)) > 0) {
        query->patches[0] = (OperandPatch){.operand = 3, .index = index, .value = LOCAL_SIZE};
    } else {
        const float *scales = op_get_resize_scales(
            context, abstract_value_count_elements(op_get_input(context, context->opset >= 11 ? 2 : 1)));
        MATCH(scales && scales[index] == (float)factor->constant);
    }
    if (factor->constant == 1) return sharding_keep_axis(query);
    int64_t margin = get_interpolation_margin(context) * factor->constant;
    return margin >= 0 && set_upsampling_halo(query, factor->constant, margin, margin);
}

static const Expr *make_absolute_value(Symbols *symbols, const Expr *value) {
    return sym_make_max(symbols, value, sym_scale(symbols, value, -1, 0));
}

bool sharding_propagate_pad(ShardingQuery *query) {
    const OpContext *context = query->context;
    Symbols *symbols = context->symbols;
    const char *mode = op_get_string_attr(context, "mode");
    ExprList pads;
    MATCH(query->source_operand == 0 && op_read_pads(context, sharding_get_source_rank(query), &pads));
    const Expr *before = pads.items[query->spec.axis], *after = pads.items[pads.count / 2 + query->spec.axis];
    if (sym_equals_constant(before, 0) && sym_equals_constant(after, 0)) return sharding_keep_axis(query);
    const Expr *margin =
        sym_add(symbols, make_absolute_value(symbols, before), make_absolute_value(symbols, after));
    // Even a shard that lies entirely in the padding must receive more rows than are reflected.
    if (string_equal(mode, "reflect")) margin = sym_scale(symbols, margin, 2, 1);
    query->halo =
        (Halo){.kind = HALO_CROPPED, .stride = 1, .upsampling = 1, .before = margin, .after = margin};
    return margin && !string_equal(mode, "wrap") && sharding_keep_axis(query);
}

bool sharding_propagate_slice(ShardingQuery *query) {
    const OpContext *context = query->context;
    SliceAxis axes[MAX_RANK];
    MATCH(query->source_operand == 0 && op_read_slice_axes(context, axes));
    SliceAxis slice = axes[query->spec.axis];
    if (!slice.is_sliced) return sharding_keep_axis(query);
    MATCH(slice.step > 0 && slice.step <= INT16_MAX && slice.start &&
          op_get_input(context, 1)->dtype == DT_INT64);
    int index = sharding_find_axis_list_index(query->context, 3, query->spec.axis);
    query->patches[0] = (OperandPatch){.operand = 1, .index = index, .value = 0};
    query->patches[1] = (OperandPatch){.operand = 2, .index = index, .value = INT64_MAX};
    if (slice.step > 1 || slice.size != op_get_input(context, 0)->dims[query->spec.axis])
        query->halo = (Halo){.kind = HALO_EXACT,
                             .stride = slice.step,
                             .upsampling = 1,
                             .before = sym_scale(context->symbols, slice.start, -1, 0),
                             .after = slice.start};
    return sharding_keep_axis(query);
}
