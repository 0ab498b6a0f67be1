// fuse-affine: folds a BatchNormalization, or a constant per-channel scale or shift, into the weights of the
// preceding layer.
// fuse-input-scale: folds a scale before a Conv into its weights.
// A shared weight is copied only if the file has shrunk by as much. weight_range.h has the limits on the
// constants.
#include "transforms/simplify/rules.h"
#include "transforms/simplify/runtime_patterns.h"
#include "transforms/simplify/weight_range.h"

#include <math.h>

// The weights viewed as [rows][width][inner]. An element's channel is row / rows_per_group * width + column.
typedef struct {
    int64_t inner, width, rows_per_group;
} WeightLayout;

// An operator with constant weights per output channel.
typedef struct {
    Node *node;
    Node *bias_node;    // `node`, or the Add after a MatMul; nullptr if the layer can have no bias
    size_t bias_port;   // the index of the bias among the operands of `bias_node`
    double bias_factor; // a Gemm's "beta", else 1
    int axis;           // the channel axis of the output
    int64_t channel_count;
    WeightLayout layout;
} Layer;

// The per-channel function x * scale + shift.
typedef struct {
    int64_t channel_count;
    double *scale, *shift;
    bool has_scale, has_shift;
} Affine;

static const Literal *get_float_literal(const Value *value) {
    const Literal *literal = abstract_value_get(value)->literal;
    return literal && dtype_is_float(literal->dtype) && literal->count ? literal : nullptr;
}

static const double *load_doubles(Rewriter *rewriter, const Value *value) {
    const AbstractValue *tensor = abstract_value_get(value);
    const void *data = abstract_value_load_data(rewriter->analysis, tensor, rewriter->scratch);
    double *values = NEW_ARRAY(rewriter->scratch, double, tensor->literal->count);
    for (int64_t i = 0; i < tensor->literal->count; i++)
        values[i] = element_get_double(tensor->dtype, data, i);
    return values;
}

static bool is_inference_norm(const Node *node) {
    for (uint32_t i = 1; i < node->output_count; i++) MATCH(!node->outputs[i].name->size);
    return !attrs_get_int(node->attrs, "training_mode", 0) && attrs_get_int(node->attrs, "spatial", 1);
}

// Computes the layout of weights of the shape [rows][channels per group][kernel...].
static bool compute_grouped_layout(const Node *node, const Literal *weights, WeightLayout *layout,
                                   int64_t *channel_count) {
    int64_t group_count = rewriter_get_int_attr(node, "group");
    MATCH(weights->rank >= 3 && group_count >= 1 && weights->dims[0] % group_count == 0);
    *layout = (WeightLayout){.inner = weights->count / weights->dims[0] / weights->dims[1],
                             .width = weights->dims[1],
                             .rows_per_group = weights->dims[0] / group_count};
    *channel_count = group_count * weights->dims[1];
    return true;
}

static bool match_weighted_node(Node *node, Layer *layer) {
    const Literal *weights = node ? get_float_literal(node_get_operand(node, 1)) : nullptr;
    MATCH(weights && weights->rank >= 1);
    int last = abstract_value_get_result(node)->rank - 1;
    int64_t first_size = weights->dims[0], last_size = weights->dims[weights->rank - 1];
    Layer by_row = {
        .node = node,
        .bias_node = node,
        .bias_port = 2,
        .bias_factor = 1,
        .axis = 1,
        .channel_count = first_size,
        .layout = {.inner = weights->count / first_size, .width = first_size, .rows_per_group = INT64_MAX}};
    Layer by_column = {.node = node,
                       .bias_node = node,
                       .bias_port = 2,
                       .bias_factor = 1,
                       .axis = last,
                       .channel_count = last_size,
                       .layout = {.inner = 1, .width = last_size, .rows_per_group = INT64_MAX}};
    bool is_transposed = rewriter_get_int_attr(node, "transB");
    *layer = is_transposed || node_get_opcode(node) == OP_Conv || node_get_opcode(node) == OP_ConvTranspose ||
                     node_get_opcode(node) == OP_BatchNormalization
                 ? by_row
                 : by_column;
    switch (node_get_opcode(node)) {
    case OP_Conv: return true;
    case OP_ConvTranspose:
        return compute_grouped_layout(node, weights, &layer->layout, &layer->channel_count);
    case OP_BatchNormalization: return weights->rank == 1 && is_inference_norm(node);
    case OP_Gemm: layer->bias_factor = rewriter_get_float_attr(node, "beta"); return weights->rank == 2;
    case OP_LayerNormalization:
        return weights->rank == 1 && last >= 0 &&
               (rewriter_get_int_attr(node, "axis") == -1 || rewriter_get_int_attr(node, "axis") == last);
    case OP_RMSNormalization: layer->bias_node = nullptr; return weights->rank == 1 && last >= 0;
    case OP_MatMul: layer->bias_node = nullptr; return weights->rank == 2 && last >= 0;
    default: return false;
    }
}

// Returns whether `literal`, broadcast against a tensor of `rank`, varies only along `axis` and does not
// enlarge that tensor.
static bool is_per_channel(const Literal *literal, int rank, int axis, int64_t channel_count) {
    MATCH(literal && literal->rank <= rank);
    for (int i = 0; i < literal->rank; i++)
        MATCH(literal->dims[i] == 1 ||
              (i + rank - literal->rank == axis && literal->dims[i] == channel_count));
    return true;
}

static bool match_layer(Rewriter *rewriter, Value *output, Layer *layer) {
    Node *node = rewrite_has_single_use(output) ? rewriter_get_producer(rewriter, output) : nullptr;
    int constant_index = node && node_get_opcode(node) == OP_Add ? rewrite_find_constant_operand(node) : -1;
    MATCH(match_weighted_node(constant_index < 0
                                  ? node
                                  : rewriter_match_single_use_producer(
                                        rewriter, node_get_operand(node, !constant_index), OP_MatMul),
                              layer));
    if (constant_index >= 0) {
        layer->bias_node = node;
        layer->bias_port = (size_t)constant_index;
    }
    const Value *bias = layer->bias_node ? node_get_operand(layer->bias_node, layer->bias_port) : nullptr;
    int bias_rank = constant_index >= 0 || node_get_opcode(layer->node) == OP_Gemm
                        ? abstract_value_get_result(layer->node)->rank
                        : 1;
    return sym_equals_constant(abstract_value_get_dim(abstract_value_get(output), layer->axis),
                               layer->channel_count) &&
           (!bias || is_per_channel(get_float_literal(bias), bias_rank, bias_rank - 1, layer->channel_count));
}

// As match_layer(), but also looks through a Transpose. `layer->axis` is then the channel axis after the
// Transpose.
static bool find_layer(Rewriter *rewriter, Value *value, Layer *layer) {
    Node *transpose = rewriter_match_single_use_producer(rewriter, value, OP_Transpose);
    MATCH(match_layer(rewriter, transpose ? node_get_operand(transpose, 0) : value, layer));
    if (!transpose) return true;
    OpContext context = op_make_context(rewriter->analysis, transpose);
    int perm[MAX_RANK], transposed_axis = 0, rank = op_get_input(&context, 0)->rank;
    MATCH(op_read_transpose_perm(&context, rank, perm));
    while (transposed_axis < rank && perm[transposed_axis] != layer->axis) transposed_axis++;
    layer->axis = transposed_axis;
    return true;
}

static Affine affine_new(Rewriter *rewriter, int64_t channel_count) {
    return (Affine){.channel_count = channel_count,
                    .scale = NEW_ARRAY(rewriter->scratch, double, channel_count),
                    .shift = NEW_ARRAY(rewriter->scratch, double, channel_count)};
}

static bool read_norm_affine(Rewriter *rewriter, const Node *node, int axis, int64_t channel_count,
                             Affine *affine) {
    const double *parameters[4];
    MATCH(axis == 1 && is_inference_norm(node));
    for (size_t i = 0; i < 4; i++) {
        const Literal *literal = get_float_literal(node_get_operand(node, i + 1));
        MATCH(literal && literal->count == channel_count);
        parameters[i] = load_doubles(rewriter, node_get_operand(node, i + 1));
    }
    *affine = affine_new(rewriter, channel_count);
    double epsilon = rewriter_get_float_attr(node, "epsilon");
    for (int64_t c = 0; c < channel_count; c++) {
        affine->scale[c] = parameters[0][c] / sqrt(parameters[3][c] + epsilon);
        affine->shift[c] = parameters[1][c] - parameters[2][c] * affine->scale[c];
    }
    return affine->has_scale = affine->has_shift = true;
}

static bool read_arithmetic_affine(Rewriter *rewriter, const Node *node, int axis, int64_t channel_count,
                                   Affine *affine) {
    OpCode code = node_get_opcode(node);
    int constant_index = rewrite_find_constant_operand(node);
    MATCH(constant_index >= (code == OP_Div));
    const Literal *constant = get_float_literal(node_get_operand(node, (size_t)constant_index));
    MATCH(is_per_channel(constant, abstract_value_get(node_get_operand(node, !constant_index))->rank, axis,
                         channel_count));
    const double *values = load_doubles(rewriter, node_get_operand(node, (size_t)constant_index));
    *affine = affine_new(rewriter, channel_count);
    affine->has_shift = code == OP_Add || code == OP_Sub;
    affine->has_scale = !affine->has_shift || (code == OP_Sub && constant_index == 0);
    for (int64_t c = 0; c < channel_count; c++) {
        double value = values[constant->count == 1 ? 0 : c];
        affine->scale[c] = code == OP_Mul ? value : code == OP_Div ? 1 / value : affine->has_scale ? -1 : 1;
        affine->shift[c] = !affine->has_shift ? 0 : code == OP_Sub && constant_index == 1 ? -value : value;
    }
    return true;
}

// Written so that the compiler can vectorise it.
static inline void scale_elements(float *restrict to, const float *from, const float *factors, int64_t step,
                                  int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = from[i] * factors[i * step];
}

// A layer's weights before and after a fusion.
typedef struct {
    DType dtype;             // also that of the bias
    const void *scaled;      // nullptr if the fusion does not scale them
    double old_max, new_max; // the largest absolute values
} FusedWeights;

static float *scale_float32_weights(Rewriter *rewriter, const float *old, int64_t count, WeightLayout layout,
                                    const Affine *affine) {
    float *scale = NEW_ARRAY(rewriter->scratch, float, affine->channel_count);
    for (int64_t c = 0; c < affine->channel_count; c++) scale[c] = (float)affine->scale[c];
    float *scaled = arena_alloc_raw(rewriter->scratch, (size_t)count * sizeof(float));
    for (int64_t offset = 0, row = 0; offset < count; offset += layout.width * layout.inner, row++) {
        const float *factors = scale + row / layout.rows_per_group * layout.width;
        if (layout.inner == 1) scale_elements(scaled + offset, old + offset, factors, 1, layout.width);
        for (int64_t column = 0, start = offset; layout.inner > 1 && column < layout.width;
             column++, start += layout.inner)
            scale_elements(scaled + start, old + start, factors + column, 0, layout.inner);
    }
    return scaled;
}

// Scales weights of any float dtype, rounding each once. Returns nullptr if all the weights of a float16
// channel become subnormal: that dtype's range is so narrow that one layer's channels can span it.
static void *scale_other_weights(Rewriter *rewriter, DType dtype, const void *old, int64_t count,
                                 WeightLayout layout, const Affine *affine) {
    void *scaled = arena_alloc_raw(rewriter->scratch, (size_t)dtype_count_bytes(dtype, count));
    double *channel_max = NEW_ARRAY(rewriter->scratch, double, affine->channel_count);
    for (int64_t run = 0, i = 0; i < count; run++) {
        int64_t channel = run / layout.width / layout.rows_per_group * layout.width + run % layout.width;
        for (int64_t end = i + layout.inner; i < end; i++) {
            double weight = element_get_double(dtype, old, i) * affine->scale[channel];
            channel_max[channel] = MAX(channel_max[channel], fabs(weight));
            element_set_double(dtype, scaled, i, weight);
        }
    }
    for (int64_t c = 0; c < affine->channel_count && dtype == DT_FLOAT16; c++)
        if (channel_max[c] != 0 && !weight_range_is_moderate(dtype, channel_max[c])) return nullptr;
    return scaled;
}

// Applies the scale of `affine` to `weights`. Returns false if they are near overflow or underflow, before or
// after.
static bool fuse_weights(Rewriter *rewriter, const Value *weights, WeightLayout layout, const Affine *affine,
                         FusedWeights *fused) {
    const AbstractValue *tensor = abstract_value_get(weights);
    const void *old = abstract_value_load_data(rewriter->analysis, tensor, rewriter->scratch);
    DType dtype = tensor->dtype;
    int64_t count = tensor->literal->count;
    double old_max = weight_range_get_max(dtype, old, count);
    *fused = (FusedWeights){.dtype = dtype, .old_max = old_max, .new_max = old_max};
    if (!affine->has_scale) return true;
    fused->scaled = dtype == DT_FLOAT32 ? scale_float32_weights(rewriter, old, count, layout, affine)
                                        : scale_other_weights(rewriter, dtype, old, count, layout, affine);
    MATCH(fused->scaled);
    fused->new_max = weight_range_get_max(dtype, fused->scaled, count);
    bool has_zero_factor =
        old_max == 0 || weight_range_get_max(DT_FLOAT64, affine->scale, affine->channel_count) == 0;
    return has_zero_factor
               ? fused->new_max == 0
               : weight_range_is_moderate(dtype, old_max) && weight_range_is_moderate(dtype, fused->new_max);
}

// Returns the fused bias, or nullptr if it overflows, or if the old or the new bias dominates the products,
// so that the order of the additions matters.
static void *compute_fused_bias(Rewriter *rewriter, const Layer *layer, const Value *bias,
                                const Affine *affine, const FusedWeights *weights) {
    const double *old = bias ? load_doubles(rewriter, bias) : nullptr;
    void *shifted = NEW_ARRAY(rewriter->scratch, double, layer->channel_count);
    // A BatchNormalization may have wider parameters than results.
    DType dtype = abstract_value_get_result(layer->node)->dtype;
    if (!dtype_is_float(dtype)) dtype = weights->dtype;
    for (int64_t c = 0; c < layer->channel_count; c++) {
        double before =
            old ? old[abstract_value_get(bias)->literal->count == 1 ? 0 : c] * layer->bias_factor : 0;
        double scaled = before * affine->scale[c], after = scaled + affine->shift[c];
        // Beside tiny weights a bias of ordinary size is harmless, unless the shift cancels it.
        bool cancels = fabs(after) < fabs(scaled);
        element_set_double(weights->dtype, shifted, c, after);
        if (weight_range_is_bias_dominant(dtype, before,
                                          cancels ? weights->old_max : fmax(weights->old_max, 1)) ||
            weight_range_is_bias_dominant(dtype, after, fmax(weights->new_max, 1)) ||
            !isfinite(element_get_double(weights->dtype, shifted, c)))
            return nullptr;
    }
    return shifted;
}

static void replace_weights(Rewriter *rewriter, Node *node, const void *scaled) {
    const Literal *old = abstract_value_get(node_get_operand(node, 1))->literal;
    rewriter_replace_operand(
        rewriter, node, 1, rewriter_emit_constant(rewriter, node, old->dtype, old->rank, old->dims, scaled));
}

static int64_t count_weight_bytes(const Node *node) {
    return (int64_t)abstract_value_get(node_get_operand(node, 1))->literal->blob->size;
}

static bool fuse_output_affine(Rewriter *rewriter, Node *node) {
    bool is_norm = node_get_opcode(node) == OP_BatchNormalization;
    Value *x = node_get_operand(node, !is_norm && rewrite_find_constant_operand(node) == 0);
    Layer layer;
    Affine affine;
    MATCH(find_layer(rewriter, x, &layer) && (is_norm ? read_norm_affine : read_arithmetic_affine)(
                                                 rewriter, node, layer.axis, layer.channel_count, &affine));
    Value *bias = layer.bias_node ? node_get_operand(layer.bias_node, layer.bias_port) : nullptr;
    bool has_bias = bias || affine.has_shift;
    int64_t freed_bytes =
        rewrite_count_freed_bytes(bias) +
        (affine.has_scale ? rewrite_count_freed_bytes(node_get_operand(layer.node, 1)) : 0) +
        rewrite_estimate_node_bytes(node);
    for (uint32_t i = 0; i < node->operand_count; i++)
        freed_bytes += rewrite_count_freed_bytes(node_get_operand(node, i));
    // A bias is much smaller than its weights, so it does not count against the size budget.
    MATCH((layer.bias_node || !has_bias) &&
          (!affine.has_scale ||
           rewriter_is_within_size_budget(rewriter, count_weight_bytes(layer.node), freed_bytes)));
    FusedWeights weights;
    MATCH(fuse_weights(rewriter, node_get_operand(layer.node, 1), layer.layout, &affine, &weights));
    const void *shifted = has_bias ? compute_fused_bias(rewriter, &layer, bias, &affine, &weights) : nullptr;
    MATCH(shifted || !has_bias);
    if (weights.scaled) replace_weights(rewriter, layer.node, weights.scaled);
    if (shifted) {
        rewriter_replace_operand(rewriter, layer.bias_node, layer.bias_port,
                                 rewriter_emit_constant(rewriter, layer.bias_node, weights.dtype, 1,
                                                        &layer.channel_count, shifted));
        if (layer.bias_factor != 1)
            node_set_attrs(layer.node, attrs_remove(rewriter->graph->arena, layer.node->attrs, "beta"));
    }
    return rewriter_replace_node_keeping_name(rewriter, node, x);
}

const Rule affine_rule = {.name = "fuse-affine",
                          .ops = OPS(OP_BatchNormalization, OP_Mul, OP_Div, OP_Add, OP_Sub),
                          .apply = fuse_output_affine};

// Only a scale can be fused: it leaves the zeros of the padding unchanged, and a shift would not.
static bool fuse_input_scale(Rewriter *rewriter, Node *node) {
    Value *scaled = node_get_operand(node, 0);
    const Node *scaling = rewrite_has_single_use(scaled) ? rewriter_get_producer(rewriter, scaled) : nullptr;
    const Literal *weights = get_float_literal(node_get_operand(node, 1));
    WeightLayout layout;
    int64_t channel_count;
    Affine affine;
    MATCH(scaling && !runtime_patterns_contains_node(rewriter, scaling) &&
          (node_get_opcode(scaling) == OP_Mul || node_get_opcode(scaling) == OP_Div) && weights &&
          compute_grouped_layout(node, weights, &layout, &channel_count));
    MATCH(read_arithmetic_affine(rewriter, scaling, 1, channel_count, &affine) &&
          rewriter_is_within_size_budget(rewriter, count_weight_bytes(node),
                                         rewrite_count_freed_bytes(node_get_operand(node, 1))));
    Value *x = node_get_operand(scaling, !rewrite_find_constant_operand(scaling));
    // A factor above 1 can overflow an input that small weights would have brought back into range.
    for (int64_t c = 0; c < channel_count; c++) MATCH(fabs(affine.scale[c]) <= 1);
    FusedWeights fused;
    MATCH(abstract_value_has_same_shape(abstract_value_get(x), abstract_value_get(scaled)) &&
          fuse_weights(rewriter, node_get_operand(node, 1), layout, &affine, &fused));
    replace_weights(rewriter, node, fused.scaled);
    return rewriter_replace_operand(rewriter, node, 0, x);
}

const Rule input_scale_rule = {.name = "fuse-input-scale", .ops = OPS(OP_Conv), .apply = fuse_input_scale};
