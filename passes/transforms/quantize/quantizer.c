// Creates the nodes and constants that all modes share.
#include "transforms/quantize/quantizer.h"

Value *quantizer_add_node(Node *anchor, OpCode code, const Attrs *attrs, Value *const *operands,
                          size_t count) {
    return node_add(anchor, code, attrs, operands, count, 1)->outputs;
}

Value *quantizer_add_constant(Node *anchor, DType dtype, size_t count, const void *data) {
    Weights *weights = &anchor->scope->graph->weights;
    return constant_add(anchor, literal_new(weights, dtype, count > 0, &(int64_t){(int64_t)count}, data));
}

bool quantizer_check_target(Quantizer *quantizer, const Node *node, const OpCode *codes) {
    for (; *codes != OP_Unknown; codes++) {
        if (rewriter_can_create_op(&quantizer->rewriter, *codes)) continue;
        pass_emit_remark(quantizer->run, node, "not quantised: the target of legalize does not accept %s",
                         graph_get_known_op(quantizer->run->graph, *codes)->name);
        return false;
    }
    return true;
}

void quantizer_set_moments(Layer *layer, const TensorStatistics *statistics) {
    // The moments of one user do not describe the other users of a shared weight.
    if (!statistics || statistics->non_finite_count || value_get_origin(layer->weight)->use_count > 1 ||
        layer->weight->use_count > 1)
        return;
    OpCode code = node_get_opcode(layer->node);
    if (code == OP_ConvTranspose || attrs_get_int(layer->node->attrs, "transA", 0)) return;
    ChannelMoments moments = code == OP_Conv ? statistics->second_axis : statistics->last_axis;
    MatrixRequest *request = &layer->request;
    if (moments.count != request->literal->dims[request->is_channel_major] * (int64_t)request->group_count)
        return;
    request->moments = moments;
    request->sample_count = (double)statistics->element_count / (double)moments.count;
}

static Value *add_scales(Quantizer *quantizer, const Layer *layer, Node *anchor,
                         const QuantizedMatrix *matrix) {
    DType dtype = layer->request.literal->dtype;
    int64_t dims[] = {(int64_t)matrix->channel_count, (int64_t)matrix->block_count};
    void *data = matrix->scales;
    if (dtype != DT_FLOAT32) {
        data = NEW_ARRAY(quantizer->rewriter.scratch, uint16_t, dims[0] * dims[1]);
        for (int64_t i = 0; i < dims[0] * dims[1]; i++) element_set_double(dtype, data, i, matrix->scales[i]);
    }
    bool is_matrix = layer->request.encoding == ENCODING_BLOCKS || node_get_opcode(layer->node) == OP_Gather;
    return constant_add(anchor,
                        literal_new(&quantizer->run->graph->weights, dtype, 1 + is_matrix, dims, data));
}

bool quantizer_convert_weight(Quantizer *quantizer, const Layer *layer, QuantizedWeight *result) {
    const MatrixRequest *request = &layer->request;
    double saved_bytes =
        (double)request->literal->blob->size - (double)request->literal->count * request->bits / 8;
    if (pass_should_keep_node(quantizer->run, layer->node, saved_bytes, 0)) return false;
    Node *constant = value_get_origin(layer->weight)->node;
    // Scales that are bounded for the bias of one node are not shared.
    uint32_t key[] = {constant->id,
                      request->encoding,
                      request->transposes,
                      request->is_channel_major,
                      node_get_opcode(layer->node) == OP_Gather,
                      request->min_scales ? layer->node->id : 0};
    QuantizedWeight *weight = hash_map_get(&quantizer->weights, HASH_KEY(key));
    if (!weight) {
        weight = NEW(quantizer->run->arena, QuantizedWeight);
        if (!matrix_quantize(&quantizer->run->graph->weights, request, quantizer->rewriter.scratch,
                             &weight->matrix)) {
            pass_emit_remark(quantizer->run, layer->node,
                             "not quantised: its weight has a NaN or an infinity");
            return false;
        }
        weight->codes = constant_add(constant, weight->matrix.codes);
        weight->scales = add_scales(quantizer, layer, constant, &weight->matrix);
        hash_map_get_or_add(&quantizer->weights, HASH_KEY(key))->value = weight;
    }
    *result = (QuantizedWeight){.codes = scope_ensure_capture(layer->node->scope, weight->codes),
                                .scales = scope_ensure_capture(layer->node->scope, weight->scales),
                                .matrix = weight->matrix};
    return true;
}

void quantizer_attach_weight(Quantizer *quantizer, const Layer *layer, const QuantizedWeight *weight) {
    size_t count = weight->matrix.channel_count;
    uint8_t *zero_points = NEW_ARRAY(quantizer->rewriter.scratch, uint8_t, count);
    if (layer->request.encoding == ENCODING_UINT8) memset(zero_points, UINT8_ZERO_POINT, count);
    Value *zero_point = quantizer_add_constant(layer->node, weight->matrix.codes->dtype, count, zero_points);
    const Attrs *attrs = rewriter_make_int_attrs(
        &quantizer->rewriter, "axis", !layer->request.is_channel_major || layer->request.transposes);
    rewriter_replace_operand(&quantizer->rewriter, layer->node, 1,
                             quantizer_add_node(layer->node, OP_DequantizeLinear, attrs,
                                                VALUES(weight->codes, weight->scales, zero_point)));
}
