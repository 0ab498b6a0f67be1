// Decompositions of matrix products, and of the fused products and convolutions of com.microsoft.
#include "transforms/decompose/einsum.h"

#include <math.h>

// Returns operand `index` of a Gemm or FusedMatMul, transposed as its attributes say.
static Value *emit_factor(Emitter *emitter, size_t index, Value *factor) {
    bool is_transposed = op_get_int_attr(&emitter->context, index ? "transB" : "transA");
    bool is_batch_transposed = op_get_int_attr(&emitter->context, index ? "transBatchB" : "transBatchA");
    int rank = emitter->context.code == MS_FusedMatMul ? abstract_value_get(factor)->rank : 2;
    if ((!is_transposed && !is_batch_transposed) || rank == 1) return factor;
    REQUIRE(emitter, rank >= 2, "the rank of a transposed operand is unknown");
    int64_t perm[MAX_RANK];
    for (int i = 0; i < rank - 2; i++) perm[i] = i + is_batch_transposed;
    perm[rank - 2 + is_transposed] = is_batch_transposed ? 0 : rank - 2;
    perm[rank - 1 - is_transposed] = rank - 1;
    return emitter_transpose(emitter, factor, perm, (size_t)rank);
}

// Gemm and FusedMatMul.
static Value *emit_scaled_product(Emitter *emitter) {
    double alpha = op_get_float_attr(&emitter->context, "alpha"),
           beta = op_get_float_attr(&emitter->context, "beta");
    REQUIRE(emitter, dtype_is_float(emitter->dtype) || (alpha == 1 && beta == 1),
            "it scales operands that may be integers");
    Value *operands[3];
    for (size_t i = 0; i < COUNT_OF(operands); i++) {
        operands[i] = emitter_get_operand(emitter, i);
        // The unscaled product may exceed the range of a 16-bit float.
        if (alpha != 1) operands[i] = emitter_widen(emitter, operands[i]);
    }
    Value *product =
        EMIT(emitter, MatMul, emit_factor(emitter, 0, operands[0]), emit_factor(emitter, 1, operands[1]));
    product = emitter_apply_scalar(emitter, OP_Mul, product, alpha);
    if (operands[2] && beta != 0)
        product = EMIT(emitter, Add, product, emitter_apply_scalar(emitter, OP_Mul, operands[2], beta));
    return alpha == 1 ? product : emitter_cast_to_result(emitter, product);
}

static Value *emit_matmul_by_gemm(Emitter *emitter) {
    Value *rows = emitter->input, *weights = emitter_get_operand(emitter, 1);
    int64_t inner_size = emitter_get_static_size(weights, 0);
    REQUIRE(emitter,
            emitter->rank >= 2 && abstract_value_get(weights)->rank == 2 &&
                (emitter->rank == 2 || inner_size > 0),
            "its second operand is not a matrix with a static number of rows");
    if (emitter->rank > 2) rows = emitter_reshape(emitter, rows, INTS(-1, inner_size));
    Value *bias = emitter_get_opset(emitter, OP_Gemm) < 11 ? emitter_add_scalar(emitter, rows, 0) : nullptr;
    Value *product = EMIT(emitter, Gemm, rows, weights, bias);
    if (emitter->rank == 2) return product;
    Value *batch_shape = emitter_slice(emitter, EMIT(emitter, Shape, emitter->input), 0, 0, -1);
    return EMIT(emitter, Reshape, product,
                emitter_concat(emitter, 0, VALUES(batch_shape, emitter_add_size(emitter, weights, 1))));
}

// Applies the attribute "activation". A parameter is NaN if it is absent.
static Value *emit_activation(Emitter *emitter, Value *x, double alpha, double beta) {
    const char *name = op_get_string_attr(&emitter->context, "activation");
    if (!*name) return x;
    OpCode code = opcode_find("", name);
    bool has_alpha = code == OP_LeakyRelu || code == OP_HardSigmoid || code == OP_Clip || code == OP_Elu;
    bool has_beta = code == OP_HardSigmoid || code == OP_Clip;
    REQUIRE(emitter,
            has_alpha || code == OP_Relu || code == OP_Sigmoid || code == OP_Tanh || code == OP_Softplus ||
                code == OP_Softsign,
            "its activation \"%.60s\" has no decomposition", name);
    REQUIRE(emitter, !(has_alpha && isnan(alpha)) && !(has_beta && isnan(beta)),
            "a parameter of its activation is missing");
    if (code == OP_Clip) return emitter_clip(emitter, x, alpha, beta);
    const Attrs *attrs = has_alpha ? emitter_set_float(emitter, nullptr, "alpha", alpha) : nullptr;
    return emitter_add_node(emitter, code, has_beta ? emitter_set_float(emitter, attrs, "beta", beta) : attrs,
                            &x, 1);
}

// Returns the node's attributes without those of its activation.
static const Attrs *get_unfused_attrs(const Emitter *emitter) {
    const Attrs *attrs = emitter->node->attrs, *result = attrs;
    for (size_t i = 0; i < attrs_count(attrs); i++)
        if (bytes_start_with(bytes_from_string(attrs->items[i].name), "activation"))
            result = attrs_remove(emitter->emission->rewriter->graph->arena, result, attrs->items[i].name);
    return result;
}

static Value *emit_fused_gemm(Emitter *emitter) {
    Value *bias = emitter_get_operand(emitter, 2);
    if (!bias && emitter_get_opset(emitter, OP_Gemm) < 11)
        bias = emitter_add_scalar(emitter, emitter->input, 0);
    Value *product = emitter_add_node(emitter, OP_Gemm, get_unfused_attrs(emitter),
                                      VALUES(emitter->input, emitter_get_operand(emitter, 1), bias));
    return emit_activation(emitter, product, attrs_get_float(emitter->node->attrs, "activation_alpha", NAN),
                           attrs_get_float(emitter->node->attrs, "activation_beta", NAN));
}

static Value *emit_fused_conv(Emitter *emitter) {
    const Attr *parameters = attrs_find_list(emitter->node->attrs, "activation_params", ATTR_FLOAT);
    size_t count = parameters ? parameters->count : 0;
    Value *result = emitter_add_node(
        emitter, OP_Conv, get_unfused_attrs(emitter),
        VALUES(emitter->input, emitter_get_operand(emitter, 1), emitter_get_operand(emitter, 2)));
    result = emitter_apply_optional(emitter, OP_Add, result, emitter_get_operand(emitter, 3));
    return emit_activation(emitter, result, count > 0 ? parameters->floats[0] : NAN,
                           count > 1 ? parameters->floats[1] : NAN);
}

const Decomposition decompose_linear[] = {
    {OP_Gemm, emit_scaled_product},
    {MS_FusedMatMul, emit_scaled_product},
    {OP_MatMul, emit_matmul_by_gemm},
    {OP_Einsum, decompose_einsum},
    {MS_FusedGemm, emit_fused_gemm},
    {MS_FusedConv, emit_fused_conv},
    {},
};
