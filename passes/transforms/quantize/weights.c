// Rewrites the layers whose inputs and outputs stay floating-point.
#include "transforms/quantize/quantizer.h"

// MatMulNBits quantises its input to int8 in blocks, and multiplies integers.
constexpr int ACCURACY_LEVEL_INT8 = 4;

// Moves the computation of `result`, a new and unused value, into `node`, which keeps its id and its names.
static bool replace_in_place(Quantizer *quantizer, Node *node, Value *result) {
    Node *last = result->node;
    Value **operands = NEW_ARRAY(quantizer->rewriter.scratch, Value *, last->operand_count);
    for (uint32_t i = 0; i < last->operand_count; i++) operands[i] = node_get_operand(last, i);
    rewriter_replace_op_in_place(&quantizer->rewriter, node, node_get_opcode(last), last->attrs, operands,
                                 last->operand_count);
    node_remove(last);
    return true;
}

// Returns `value` times the attribute `name` of the layer's Gemm.
static Value *apply_factor(const Layer *layer, Value *value, const char *name) {
    double factor = attrs_get_float(layer->node->attrs, name, 1);
    if (factor == 1) return value;
    DType dtype = layer->request.literal->dtype;
    float element;
    element_set_double(dtype, &element, 0, factor);
    return quantizer_add_node(layer->node, OP_Mul, nullptr,
                              VALUES(value, quantizer_add_constant(layer->node, dtype, 0, &element)));
}

static Value *add_block_product(Quantizer *quantizer, const Layer *layer, Value *input,
                                const QuantizedWeight *weight) {
    const MatrixRequest *request = &layer->request;
    Graph *graph = quantizer->run->graph;
    const struct {
        const char *name;
        int64_t value;
    } items[] = {{"K", request->literal->dims[request->is_channel_major]},
                 {"N", (int64_t)weight->matrix.channel_count},
                 {"accuracy_level", ACCURACY_LEVEL_INT8},
                 {"bits", request->bits},
                 {"block_size", (int64_t)request->block_size}};
    const Attrs *attrs = nullptr;
    for (size_t i = 0; i < COUNT_OF(items); i++)
        attrs = attrs_set(graph->arena, attrs, attr_from_int(graph->arena, items[i].name, items[i].value));
    const char *domain = graph_get_known_op(graph, MS_MatMulNBits)->domain;
    scope_import_domain(layer->node->scope, domain, 1);
    scope_import_domain(graph->root, domain, 1);
    return quantizer_add_node(layer->node, MS_MatMulNBits, attrs,
                              VALUES(input, weight->codes, weight->scales));
}

// Emits the pattern that ONNX Runtime fuses into DynamicQuantizeMatMul.
static Value *add_dynamic_product(Quantizer *quantizer, Node *node, Value *input,
                                  const QuantizedWeight *weight) {
    uint64_t key = quantizer_get_tensor_key(input);
    HashMapEntry *entry = hash_map_get_or_add(&quantizer->activations, HASH_KEY(key));
    if (!entry->value) entry->value = node_add(node, OP_DynamicQuantizeLinear, nullptr, VALUES(input), 3);
    Node *shared = entry->value;
    Value *codes = &shared->outputs[0], *scale = &shared->outputs[1], *zero_point = &shared->outputs[2];
    Value *weight_zero_point = quantizer_add_constant(node, DT_UINT8, 0, &(uint8_t){UINT8_ZERO_POINT});
    Value *product = quantizer_add_node(node, OP_MatMulInteger, nullptr,
                                        VALUES(codes, weight->codes, zero_point, weight_zero_point));
    product = quantizer_add_node(
        node, OP_Cast, rewriter_make_int_attrs(&quantizer->rewriter, "to", DT_FLOAT32), VALUES(product));
    Value *scales = quantizer_add_node(node, OP_Mul, nullptr, VALUES(scale, weight->scales));
    return quantizer_add_node(node, OP_Mul, nullptr, VALUES(product, scales));
}

// Requests blocks for `layer`, and returns whether they are smaller than its weight despite their padding.
static bool request_blocks(const Quantizer *quantizer, Layer *layer) {
    MatrixRequest *request = &layer->request;
    request->encoding = ENCODING_BLOCKS;
    request->bits = quantizer->bits;
    request->block_size = quantizer->block_size;
    size_t depth = (size_t)request->literal->dims[request->is_channel_major];
    size_t element_bytes = (size_t)dtype_count_bytes(request->literal->dtype, 1);
    size_t block_count = (depth + request->block_size - 1) / request->block_size;
    if (block_count * (request->block_size * (size_t)request->bits / 8 + element_bytes) <
        depth * element_bytes)
        return true;
    pass_emit_remark(quantizer->run, layer->node,
                     "not quantised: a block of %zu elements is no smaller than its %zu inputs",
                     request->block_size, depth);
    return false;
}

bool quantizer_rewrite_product(Quantizer *quantizer, Layer *layer) {
    Node *node = layer->node;
    Value *input = node_get_operand(node, 0), *addend = node_get_operand(node, 2);
    bool is_dynamic = quantizer->mode == QUANTIZE_DYNAMIC,
         transposes = attrs_get_int(node->attrs, "transA", 0);
    if (is_dynamic) {
        MATCH(quantizer_check_target(quantizer, node,
                                     OPS(OP_DynamicQuantizeLinear, OP_MatMulInteger, OP_Cast, OP_Mul)));
        // Without VNNI, the x86 kernel for int8 weights saturates sums of two products at 16 bits.
        layer->request.encoding = ENCODING_UINT8;
        layer->request.transposes = layer->request.is_channel_major;
    } else {
        MATCH(quantizer_check_target(quantizer, node, OPS(MS_MatMulNBits)) &&
              request_blocks(quantizer, layer));
    }
    if (node_get_opcode(node) == OP_Gemm)
        MATCH(quantizer_check_target(quantizer, node,
                                     OPS(OP_Add, OP_Mul, transposes ? OP_Transpose : OP_Unknown)));
    quantizer_set_moments(layer, pass_get_tensor_statistics(quantizer->run, input));
    QuantizedWeight weight;
    MATCH(quantizer_convert_weight(quantizer, layer, &weight));
    if (transposes) input = quantizer_add_node(node, OP_Transpose, nullptr, VALUES(input));
    Value *result = is_dynamic ? add_dynamic_product(quantizer, node, input, &weight)
                               : add_block_product(quantizer, layer, input, &weight);
    result = apply_factor(layer, result, "alpha");
    if (addend && attrs_get_float(node->attrs, "beta", 1) != 0)
        result =
            quantizer_add_node(node, OP_Add, nullptr, VALUES(result, apply_factor(layer, addend, "beta")));
    return replace_in_place(quantizer, node, result);
}

bool quantizer_rewrite_embedding(Quantizer *quantizer, Layer *layer) {
    Node *node = layer->node;
    QuantizedWeight weight;
    MATCH(quantizer_check_target(quantizer, node, OPS(OP_Gather, OP_Cast, OP_Mul)) &&
          quantizer_convert_weight(quantizer, layer, &weight));
    Value *indices = node_get_operand(node, 1);
    Value *rows = quantizer_add_node(node, OP_Gather, nullptr, VALUES(weight.codes, indices));
    const Attrs *attrs = rewriter_make_int_attrs(&quantizer->rewriter, "to", layer->request.literal->dtype);
    rows = quantizer_add_node(node, OP_Cast, attrs, VALUES(rows));
    Value *scales = quantizer_add_node(node, OP_Gather, nullptr, VALUES(weight.scales, indices));
    return replace_in_place(quantizer, node, quantizer_add_node(node, OP_Mul, nullptr, VALUES(rows, scales)));
}

bool quantizer_rewrite_dequantized(Quantizer *quantizer, Layer *layer) {
    MATCH(quantizer_check_target(quantizer, layer->node, OPS(OP_DequantizeLinear)));
    quantizer_set_moments(layer, quantizer_get_statistics(quantizer, node_get_operand(layer->node, 0)));
    QuantizedWeight weight;
    MATCH(quantizer_convert_weight(quantizer, layer, &weight));
    quantizer_attach_weight(quantizer, layer, &weight);
    return true;
}
