// Adapters of the operator versions for which ONNX Runtime has no CPU kernel, although it has one for the
// preceding version. Its newest release that needs each adapter is 1.31, or 1.24 for LpNormalization.
#include "transforms/opset/conversion.h"

static bool allows_missing_kernels(const Conversion *conversion) {
    return pass_get_bool(conversion->rewriter->run, "allow_missing_kernels");
}

// After the refusal, an operator that has a decomposition is decomposed.
static bool require_kernel(Conversion *conversion) {
    return allows_missing_kernels(conversion) ||
           opset_refuse(conversion,
                        "ONNX Runtime cannot run the operator after opset %d; set "
                        "\"allow_missing_kernels\" to convert it for another runtime",
                        (int)conversion->opset);
}

static bool replace_global_lp_pool(Conversion *conversion) {
    const AbstractValue *input = opset_get_input(conversion, 0);
    if (allows_missing_kernels(conversion) || input->rank < 3 || !dtype_is_float(input->dtype))
        return require_kernel(conversion);
    int64_t order = opset_get_int(conversion, "p"), spatial_axes[MAX_RANK];
    for (int i = 2; i < input->rank; i++) spatial_axes[i - 2] = i;
    Value *axes = opset_emit_ints(conversion, spatial_axes, input->rank - 2),
          *values = opset_get_operand(conversion, 0);
    if (order == 1 || order == 2)
        return opset_replace_node(conversion, order == 1 ? OP_ReduceL1 : OP_ReduceL2, nullptr,
                                  VALUES(values, axes));
    Value *power = opset_emit_scalar(conversion, input->dtype, (double)order),
          *root = opset_emit_scalar(conversion, input->dtype, 1.0 / (double)order);
    values = opset_emit(conversion, OP_Abs, nullptr, VALUES(values));
    values = opset_emit(conversion, OP_Pow, nullptr, VALUES(values, power));
    values = opset_emit(conversion, OP_ReduceSum, nullptr, VALUES(values, axes));
    return opset_replace_node(conversion, OP_Pow, nullptr, VALUES(values, root));
}

const Adapter opset_kernel_adapters[] = {
    {OPS(OP_GlobalLpPool), 22, "convert-pool", .upgrade = replace_global_lp_pool},
    {OPS(OP_Bernoulli, OP_LpNormalization, OP_MaxRoiPool, OP_Multinomial, OP_RandomNormal,
         OP_RandomNormalLike, OP_RandomUniform, OP_RandomUniformLike, OP_RoiAlign),
     22, "convert-opset", .upgrade = require_kernel},
    {},
};
