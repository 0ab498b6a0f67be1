// quantise-chain: removes a DequantizeLinear and the QuantizeLinear that inverts it, also around operators
// that only move elements.
// quantise-constant: replaces the QuantizeLinear of a constant by the quantised constant.
#include "transforms/simplify/rules.h"
#include "transforms/simplify/weight_range.h"

#include <math.h>

static constexpr int MAX_INTERMEDIATE_NODES = 8;

static bool is_quantised_integer(DType dtype) {
    return dtype == DT_INT4 || dtype == DT_UINT4 ||
           (dtype_is_integer(dtype) && dtype_get_bit_width(dtype) <= 16);
}

static bool is_same_constant(const Value *a, const Value *b) {
    const Literal *left = abstract_value_get(a)->literal, *right = abstract_value_get(b)->literal;
    MATCH(left && right && left->dtype == right->dtype);
    return left->count == 1 && right->count == 1 ? blob_equal(left->blob, right->blob)
                                                 : literal_equal(left, right);
}

static bool has_same_zero_point(Rewriter *rewriter, const Node *a, const Node *b) {
    const Value *left = node_get_operand(a, 2), *right = node_get_operand(b, 2);
    if (left == right) return true;
    return left && right ? is_same_constant(left, right)
                         : rewriter_is_splat_constant(rewriter, left ? left : right, 0);
}

static bool has_same_granularity(Rewriter *rewriter, Node *a, Node *b) {
    OpContext left = op_make_context(rewriter->analysis, a), right = op_make_context(rewriter->analysis, b);
    int rank = op_get_input(&left, 0)->rank, left_axis, right_axis;
    return op_read_axis(&left, rank, &left_axis) && op_read_axis(&right, rank, &right_axis) &&
           left_axis == right_axis &&
           attrs_get_int(a->attrs, "block_size", 0) == attrs_get_int(b->attrs, "block_size", 0);
}

// Returns whether every integer of `bit_width` bits survives a multiplication and a division by each element
// of `scale` in `dtype`. The two roundings must add up to less than half a step.
static bool is_exact_round_trip(Rewriter *rewriter, const Value *scale, int bit_width, DType dtype) {
    const AbstractValue *tensor = abstract_value_get(scale);
    MATCH(dtype_is_float(dtype) && tensor->dtype == dtype &&
          bit_width + 2 < weight_range_get_precision(dtype));
    const void *data = abstract_value_load_data(rewriter->analysis, tensor, rewriter->scratch);
    double min_scale = dtype == DT_FLOAT16 ? 0x1p-14 : 0x1p-126,
           max_product = dtype == DT_FLOAT16 ? 0x1p15 : 0x1p127;
    for (int64_t i = 0; i < tensor->literal->count; i++) {
        double factor = element_get_double(dtype, data, i);
        MATCH(factor >= min_scale && ldexp(factor, bit_width) <= max_product);
    }
    return true;
}

static bool is_inverse_pair(Rewriter *rewriter, Node *dequantize, Node *quantize) {
    DType dtype = abstract_value_get_result(quantize)->dtype;
    const Value *scale = node_get_operand(quantize, 1);
    MATCH(is_quantised_integer(dtype) &&
          abstract_value_get(node_get_operand(dequantize, 0))->dtype == dtype &&
          !attrs_get_int(quantize->attrs, "precision", 0));
    MATCH(is_same_constant(scale, node_get_operand(dequantize, 1)) &&
          has_same_zero_point(rewriter, dequantize, quantize));
    return (abstract_value_get(scale)->literal->count == 1 ||
            has_same_granularity(rewriter, dequantize, quantize)) &&
           is_exact_round_trip(rewriter, scale, dtype_get_bit_width(dtype),
                               abstract_value_get_result(dequantize)->dtype);
}

static bool is_data_movement(const Rewriter *rewriter, const Node *node) {
    return node && node->output_count == 1 && op_has_trait(node, TRAIT_COPIES_FIRST_INPUT) &&
           !op_has_trait(node, TRAIT_COPIES_INPUTS) &&
           rewriter_can_create_op(rewriter, node_get_opcode(node));
}

static bool remove_inverse_pair(Rewriter *rewriter, Node *node) {
    Node *intermediates[MAX_INTERMEDIATE_NODES], *dequantize;
    int count = 0;
    Value *value = node_get_operand(node, 0);
    while (!(dequantize = rewriter_match_producer(rewriter, value, OP_DequantizeLinear))) {
        Node *producer = rewriter_get_producer(rewriter, value);
        MATCH(count < MAX_INTERMEDIATE_NODES && is_data_movement(rewriter, producer) &&
              rewrite_has_single_use(value));
        intermediates[count++] = producer;
        value = node_get_operand(producer, 0);
    }
    MATCH(is_inverse_pair(rewriter, dequantize, node));
    if (!count) return rewriter_replace_node(rewriter, node, node_get_operand(dequantize, 0));
    // Runtimes have kernels for moving 8-bit integers, but not for every other width.
    MATCH(abstract_value_count_elements(abstract_value_get(node_get_operand(node, 1))) == 1 &&
          dtype_get_bit_width(abstract_value_get_result(node)->dtype) == 8);
    rewriter_replace_operand(rewriter, intermediates[count - 1], 0, node_get_operand(dequantize, 0));
    while (count--) {
        value_set_info(intermediates[count]->outputs, (ValueInfo){});
        analysis_infer_node(rewriter->analysis, intermediates[count]);
    }
    return rewriter_replace_node_keeping_name(rewriter, node, node_get_operand(node, 0));
}

const Rule quantise_chain_rule = {
    .name = "quantise-chain", .ops = OPS(OP_QuantizeLinear), .apply = remove_inverse_pair};

// Maps the elements of a tensor, viewed as [outer][size][inner], to those of its scale and zero point.
typedef struct {
    int64_t size, inner;
    int64_t block_size; // 0 unless the quantisation is blocked
} Granularity;

static bool read_granularity(const OpContext *context, Granularity *granularity) {
    const Literal *x = op_get_input(context, 0)->literal, *scale = op_get_input(context, 1)->literal;
    int64_t block_size = attrs_get_int(context->attrs, "block_size", 0);
    int axis;
    *granularity = (Granularity){.size = 1, .inner = 1};
    if (scale->count == 1 && scale->rank <= 1 && !block_size) return true;
    MATCH(block_size >= 0 && op_read_axis(context, x->rank, &axis));
    *granularity = (Granularity){.size = x->dims[axis],
                                 .inner = literal_count_elements(x->rank - axis - 1, x->dims + axis + 1),
                                 .block_size = block_size};
    if (!block_size) return scale->rank == 1 && scale->count == x->dims[axis];
    MATCH(scale->rank == x->rank);
    for (int i = 0; i < x->rank; i++)
        MATCH(scale->dims[i] == (i == axis ? (x->dims[i] - 1) / block_size + 1 : x->dims[i]));
    return true;
}

static int64_t get_parameter_index(const Granularity *granularity, int64_t index) {
    int64_t row = index / granularity->inner, position = row % granularity->size;
    if (!granularity->block_size) return position;
    int64_t block_count = (granularity->size - 1) / granularity->block_size + 1;
    return (row / granularity->size * block_count + position / granularity->block_size) * granularity->inner +
           index % granularity->inner;
}

static int64_t get_quantised_element(DType dtype, const uint8_t *data, int64_t index) {
    if (dtype_is_integer(dtype)) return element_get_integer(dtype, data, index);
    int nibble = data[index / 2] >> (index % 2 * 4) & 0xf;
    return dtype == DT_INT4 && nibble >= 8 ? nibble - 16 : nibble;
}

// `data` must have been zeroed.
static void set_quantised_element(DType dtype, uint8_t *data, int64_t index, int64_t value) {
    if (dtype_is_integer(dtype))
        element_set_integer(dtype, data, index, value);
    else
        data[index / 2] |= (uint8_t)((value & 0xf) << (index % 2 * 4));
}

// Divides in float32, as ONNX Runtime does for every dtype. Returns false if a quotient is NaN, or so large
// that runtimes differ.
static bool quantise_elements(Rewriter *rewriter, const OpContext *context, const Granularity *granularity,
                              DType dtype, uint8_t *result) {
    const void *operands[3] = {};
    for (size_t i = 0; i < 3 && op_has_input(context, i); i++)
        operands[i] =
            abstract_value_load_data(rewriter->analysis, op_get_input(context, i), rewriter->scratch);
    const Literal *x = op_get_input(context, 0)->literal, *scale = op_get_input(context, 1)->literal;
    int64_t level_count = INT64_C(1) << dtype_get_bit_width(dtype),
            min_level = dtype == DT_INT4 || dtype == DT_INT8 || dtype == DT_INT16 ? -level_count / 2 : 0;
    for (int64_t i = 0; i < x->count; i++) {
        if (i % (1 << 16) == 0) cancellation_check();
        int64_t parameter = get_parameter_index(granularity, i);
        float quotient = (float)element_get_double(x->dtype, operands[0], i) /
                         (float)element_get_double(scale->dtype, operands[1], parameter);
        MATCH(fabsf(quotient) < 0x1p30f);
        int64_t level =
            llrintf(quotient) + (operands[2] ? get_quantised_element(dtype, operands[2], parameter) : 0);
        set_quantised_element(dtype, result, i, MIN(MAX(level, min_level), min_level + level_count - 1));
    }
    return true;
}

static bool quantise_constant(Rewriter *rewriter, Node *node) {
    OpContext context = op_make_context(rewriter->analysis, node);
    const Literal *x = op_get_input(&context, 0)->literal, *scale = op_get_input(&context, 1)->literal,
                  *zero_point = op_get_input(&context, 2)->literal;
    DType dtype = abstract_value_get_result(node)->dtype;
    MATCH(x && x->count && dtype_is_float(x->dtype) && scale && scale->dtype == x->dtype &&
          is_quantised_integer(dtype) && !attrs_get_int(node->attrs, "precision", 0));
    MATCH(!op_has_input(&context, 2) ||
          (zero_point && zero_point->dtype == dtype && zero_point->count == scale->count));
    int64_t bytes = dtype_count_bytes(dtype, x->count);
    Granularity granularity;
    MATCH(read_granularity(&context, &granularity) &&
          simplify_is_within_folding_budget(rewriter, bytes,
                                            rewrite_count_freed_bytes(node_get_operand(node, 0))));
    uint8_t *result = NEW_ARRAY(rewriter->scratch, uint8_t, bytes);
    return quantise_elements(rewriter, &context, &granularity, dtype, result) &&
           rewriter_replace_node(rewriter, node,
                                 rewriter_emit_constant(rewriter, node, dtype, x->rank, x->dims, result));
}

const Rule quantise_constant_rule = {
    .name = "quantise-constant", .ops = OPS(OP_QuantizeLinear), .apply = quantise_constant};
