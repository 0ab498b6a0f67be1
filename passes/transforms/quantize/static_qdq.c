// The mode "static": surrounds nodes with QuantizeLinear and DequantizeLinear, in the patterns that a runtime
// fuses into integer kernels. A tensor is quantised only where such a kernel needs it.
#include "transforms/quantize/quantizer.h"
#include "transforms/quantize/range.h"

#include <math.h>

// Leaves half of the int32 accumulator for the sum of products.
constexpr double MAX_BIAS_CODE = 1 << 30;
// A larger bias stays float32, since the weight scale that it needs could overflow.
constexpr float MAX_BIAS_MAGNITUDE = 1e20F;

// A quantised tensor. Quantizer.activations has it under the original and under `dequantized`.
typedef struct {
    const TensorStatistics *statistics; // of the original
    ActivationGrid grid;
    Value *scale, *zero_point; // the constants of `grid`
    Value *dequantized;
} Activation;

static const Activation *find_activation(const Quantizer *quantizer, const Value *value) {
    uint64_t key = quantizer_get_tensor_key(value);
    return hash_map_get(&quantizer->activations, HASH_KEY(key));
}

const TensorStatistics *quantizer_get_statistics(Quantizer *quantizer, Value *value) {
    const Activation *activation =
        quantizer->mode == QUANTIZE_STATIC ? find_activation(quantizer, value) : nullptr;
    return activation ? activation->statistics : pass_get_tensor_statistics(quantizer->run, value);
}

static bool has_finite_range(const TensorStatistics *statistics) {
    return statistics && statistics->histogram && statistics->element_count && !statistics->non_finite_count;
}

// Adds the pair of nodes for `value`, with the grid of `source`, or if that is nullptr with its own.
static const Activation *add_activation(Quantizer *quantizer, Node *anchor, Value *value,
                                        const Activation *source) {
    Activation *activation = NEW(quantizer->run->arena, Activation);
    if (source) *activation = *source;
    activation->statistics = pass_get_tensor_statistics(quantizer->run, value);
    if (!source) {
        activation->grid = range_choose_grid(value, activation->statistics, quantizer->headroom);
        activation->scale = quantizer_add_constant(anchor, DT_FLOAT32, 0, &activation->grid.scale);
        activation->zero_point = quantizer_add_constant(anchor, DT_UINT8, 0, &activation->grid.zero_point);
    }
    Value *codes = quantizer_add_node(anchor, OP_QuantizeLinear, nullptr,
                                      VALUES(value, activation->scale, activation->zero_point));
    activation->dequantized = quantizer_add_node(anchor, OP_DequantizeLinear, nullptr,
                                                 VALUES(codes, activation->scale, activation->zero_point));
    uint64_t keys[] = {quantizer_get_tensor_key(value), quantizer_get_tensor_key(activation->dequantized)};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        hash_map_get_or_add(&quantizer->activations, HASH_KEY(keys[i]))->value = activation;
    return activation;
}

// Makes the users of `value` read its quantised form, so that its producer can write integers. An output of a
// scope stays floating-point.
static void quantize_result(Quantizer *quantizer, Value *value, const Activation *source) {
    if (!value->use_count || value_is_output(value) || find_activation(quantizer, value) ||
        !has_finite_range(pass_get_tensor_statistics(quantizer->run, value)))
        return;
    VEC(Input *) uses = {};
    EACH_USE (use, value) {
        if (use->capture || rewriter_is_opaque(&quantizer->rewriter, use->user)) continue;
        PUSH(quantizer->rewriter.scratch, uses, use);
    }
    if (!uses.count) return;
    Value *dequantized = add_activation(quantizer, value->node, value, source)->dequantized;
    EACH (use, uses) input_set_value(*use, dequantized);
}

// Returns the output of `node`, or that of a following Relu or Clip, which the saturation then implements.
static Value *get_clamped_result(const Quantizer *quantizer, Node *node) {
    Value *result = node->outputs;
    if (result->use_count != 1 || input_get_index(result->uses)) return result;
    Node *user = result->uses->user;
    bool is_clamp = node_get_opcode(user) == OP_Relu || node_get_opcode(user) == OP_Clip;
    return is_clamp && !rewriter_is_opaque(&quantizer->rewriter, user) ? user->outputs : result;
}

// Returns the bias of `layer` if it is a bounded constant with one element for each channel; else nullptr.
static const float *load_bias(Quantizer *quantizer, const Layer *layer, size_t channel_count) {
    const Literal *bias = value_get_literal(node_get_operand(layer->node, 2));
    const Attrs *attrs = layer->node->attrs;
    if (!bias || bias->dtype != DT_FLOAT32 || bias->rank != 1 || (size_t)bias->count != channel_count ||
        attrs_get_float(attrs, "alpha", 1) != 1 || attrs_get_float(attrs, "beta", 1) != 1)
        return nullptr;
    float *elements = NEW_ARRAY(quantizer->rewriter.scratch, float, channel_count);
    blob_read(&quantizer->run->graph->weights, bias->blob, 0, elements, bias->blob->size);
    for (size_t i = 0; i < channel_count; i++)
        if (!(fabsf(elements[i]) <= MAX_BIAS_MAGNITUDE)) return nullptr;
    return elements;
}

// Replaces the bias of `node` by int32 on the grid of the accumulator, less the expected error of the
// weights.
static void attach_bias(Quantizer *quantizer, Node *node, const float *bias, float input_scale,
                        const QuantizedMatrix *matrix) {
    size_t count = matrix->channel_count;
    float *scales = NEW_ARRAY(quantizer->rewriter.scratch, float, count);
    int32_t *codes = NEW_ARRAY(quantizer->rewriter.scratch, int32_t, count);
    for (size_t i = 0; i < count; i++) {
        scales[i] = input_scale * matrix->scales[i];
        double code = ((double)bias[i] - matrix->biases[i]) / scales[i];
        codes[i] = (int32_t)lround(fmax(fmin(code, INT32_MAX), INT32_MIN));
    }
    Value *code_constant = quantizer_add_constant(node, DT_INT32, count, codes);
    Value *scale_constant = quantizer_add_constant(node, DT_FLOAT32, count, scales);
    const Attrs *attrs = rewriter_make_int_attrs(&quantizer->rewriter, "axis", 0);
    Value *value =
        quantizer_add_node(node, OP_DequantizeLinear, attrs, VALUES(code_constant, scale_constant));
    rewriter_replace_operand(&quantizer->rewriter, node, 2, value);
}

bool quantizer_rewrite_static(Quantizer *quantizer, Layer *layer) {
    Node *node = layer->node;
    MatrixRequest *request = &layer->request;
    Value *input = node_get_operand(node, 0);
    MATCH(quantizer_check_target(quantizer, node, OPS(OP_QuantizeLinear, OP_DequantizeLinear)));
    const TensorStatistics *statistics = quantizer_get_statistics(quantizer, input);
    if (!has_finite_range(statistics)) {
        MATCH(quantizer_rewrite_dequantized(quantizer, layer));
        pass_emit_remark(quantizer->run, node,
                         "only its weight is quantised: the profile has no finite range for its input");
        return true;
    }
    const Activation *activation = find_activation(quantizer, input);
    ActivationGrid grid =
        activation ? activation->grid : range_choose_grid(input, statistics, quantizer->headroom);
    // Without VNNI, the x86 kernel for int8 weights saturates sums of two products at 16 bits. The integers
    // of a signed input are large enough for that. A depthwise Conv has another kernel.
    bool is_depthwise = request->group_count > 1 && request->literal->dims[1] == 1;
    if (grid.zero_point && !is_depthwise) request->encoding = ENCODING_UINT8;
    size_t channel_count = (size_t)request->literal->dims[!request->is_channel_major];
    const float *bias = load_bias(quantizer, layer, channel_count);
    if (bias) {
        float *min_scales = NEW_ARRAY(quantizer->rewriter.scratch, float, channel_count);
        for (size_t i = 0; i < channel_count; i++)
            min_scales[i] = (float)(fabsf(bias[i]) / MAX_BIAS_CODE / grid.scale);
        request->min_scales = min_scales;
    }
    quantizer_set_moments(layer, statistics);
    QuantizedWeight weight;
    MATCH(quantizer_convert_weight(quantizer, layer, &weight));
    if (!activation) activation = add_activation(quantizer, node, input, nullptr);
    node_set_operand(node, 0, activation->dequantized);
    quantizer_attach_weight(quantizer, layer, &weight);
    if (bias) attach_bias(quantizer, node, bias, grid.scale, &weight.matrix);
    // The integer kernels of MatMul and Gemm can write float32.
    if (node_get_opcode(node) == OP_Conv)
        quantize_result(quantizer, get_clamped_result(quantizer, node), nullptr);
    return true;
}

// Returns the activation that operand `index` of `node` dequantises, or nullptr.
static const Activation *find_quantized_operand(const Quantizer *quantizer, const Node *node, size_t index) {
    const Value *value = node_get_operand(node, index);
    const Activation *activation = value ? find_activation(quantizer, value) : nullptr;
    return activation && activation->dequantized == value ? activation : nullptr;
}

void quantizer_propagate_static(Quantizer *quantizer, Node *node) {
    const Activation *source = find_quantized_operand(quantizer, node, 0);
    if (!source) return;
    switch (node_get_opcode(node)) {
    // These only select elements, so the grid of the input is exact for the output.
    case OP_Flatten:
    case OP_MaxPool:
    case OP_Reshape:
    case OP_Slice:
    case OP_Squeeze:
    case OP_Transpose:
    case OP_Unsqueeze: quantize_result(quantizer, node->outputs, source); break;
    case OP_Split:
        for (uint32_t i = 0; i < node->output_count; i++)
            quantize_result(quantizer, &node->outputs[i], source);
        break;
    case OP_Add:
    case OP_AveragePool:
    case OP_Concat:
    case OP_GlobalAveragePool:
        for (uint32_t i = 1; i < node->operand_count; i++)
            if (!find_quantized_operand(quantizer, node, i)) return;
        if (!pass_should_keep_node(quantizer->run, node, 0, 0))
            quantize_result(quantizer, get_clamped_result(quantizer, node), nullptr);
        break;
    default: break;
    }
}
