// Decompositions of the quantised operators of com.microsoft. Weights stay quantised in the file.
#include "transforms/decompose/emitter.h"

#include <math.h>

// QuantizeLinear and DequantizeLinear. Without "axis" they are per tensor, as the standard ones are for a
// scalar scale.
static Value *emit_standard_quantization(Emitter *emitter) {
    OpCode code = emitter->context.code == MS_QuantizeLinear ? OP_QuantizeLinear : OP_DequantizeLinear;
    Value *scale = emitter_get_operand(emitter, 1);
    int64_t target_opset = emitter->emission->request->target_opset;
    bool has_axis = MIN(emitter_get_opset(emitter, code), target_opset ? target_opset : INT64_MAX) >= 13;
    bool is_per_tensor = abstract_value_count_elements(abstract_value_get(scale)) == 1;
    REQUIRE(emitter, is_per_tensor || (has_axis && attrs_find(emitter->node->attrs, "axis")),
            "a scale for each channel needs \"axis\" and opset 13");
    return emitter_add_node(emitter, code, is_per_tensor ? nullptr : emitter->node->attrs,
                            VALUES(emitter->input, scale, emitter_get_operand(emitter, 2)));
}

// Returns the 4-bit or 8-bit fields of the uint8 `packed` as floats of the shape [row_count, fields].
static Value *emit_unpacked_rows(Emitter *emitter, Value *packed, int64_t row_count) {
    Value *bytes =
        emitter_cast(emitter, emitter_reshape(emitter, packed, INTS(row_count, -1, 1)), DT_FLOAT32);
    if (op_get_int_attr(&emitter->context, "bits") == 4) {
        Value *high = EMIT(emitter, Floor, emitter_apply_scalar(emitter, OP_Mul, bytes, 1.0 / 16));
        Value *low = EMIT(emitter, Sub, bytes, emitter_apply_scalar(emitter, OP_Mul, high, 16));
        bytes = emitter_concat(emitter, 2, VALUES(low, high));
    }
    return emitter_reshape(emitter, bytes, INTS(row_count, -1));
}

// The weights are [N, blocks, bytes], with a scale and a zero point for each block.
static Value *emit_matmul_nbits(Emitter *emitter) {
    const OpContext *context = &emitter->context;
    int64_t bits = op_get_int_attr(context, "bits"), block_size = op_get_int_attr(context, "block_size");
    int64_t inner_size = op_get_int_attr(context, "K"), column_count = op_get_int_attr(context, "N");
    REQUIRE(emitter, (bits == 4 || bits == 8) && !emitter_get_operand(emitter, 4),
            "it has neither 4 nor 8 bits, or has a group index");
    REQUIRE(emitter, block_size > 0 && inner_size > 0 && column_count > 0, "its sizes are not positive");
    int64_t block_count = (inner_size - 1) / block_size + 1;
    Value *weights = emit_unpacked_rows(emitter, emitter_get_operand(emitter, 1), column_count),
          *zero = emitter_get_operand(emitter, 3);
    weights = emitter_reshape(emitter, weights, INTS(column_count, block_count, block_size));
    if (abstract_value_get(zero)->dtype == DT_UINT8)
        zero = emitter_slice(emitter, emit_unpacked_rows(emitter, zero, column_count), 1, 0, block_count);
    zero = zero ? emitter_reshape(emitter, emitter_widen(emitter, zero), INTS(column_count, block_count, 1))
                : emitter_add_scalar(emitter, weights, ldexp(1, (int)bits - 1));
    Value *scales = emitter_reshape(emitter, emitter_widen(emitter, emitter_get_operand(emitter, 2)),
                                    INTS(column_count, block_count, 1));
    weights = emitter_reshape(emitter, EMIT(emitter, Mul, EMIT(emitter, Sub, weights, zero), scales),
                              INTS(column_count, -1));
    weights = emitter_transpose(emitter, emitter_slice(emitter, weights, 1, 0, inner_size), INTS(1, 0));
    Value *product = EMIT(emitter, MatMul, emitter->input, emitter_cast(emitter, weights, emitter->dtype));
    return emitter_apply_optional(emitter, OP_Add, product, emitter_get_operand(emitter, 5));
}

const Decomposition decompose_quantized[] = {
    {MS_QuantizeLinear, emit_standard_quantization},
    {MS_DequantizeLinear, emit_standard_quantization},
    {MS_MatMulNBits, emit_matmul_nbits},
    {},
};
