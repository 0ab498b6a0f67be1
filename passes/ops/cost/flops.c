// The FLOP counts of each operator family.
#include "ops/cost/rules.h"
#include "ops/cost/size_estimate.h"
#include "ops/einsum.h"

// Per element: subtract, square, sum, scale and shift. A softmax has a similar count.
constexpr int NORMALIZATION_FLOPS = 5;

// Returns a * b, or -1 if either count is negative, which means unknown.
static double multiply_counts(double a, double b) {
    return a < 0 || b < 0 ? -1 : a * b;
}

double cost_count_output_elements(const OpContext *context) {
    return cost_estimate_elements(abstract_value_get(context->node->outputs));
}

double cost_count_input_elements(const OpContext *context) {
    return cost_estimate_elements(op_get_input(context, 0));
}

double cost_count_normalization_flops(const OpContext *context) {
    return multiply_counts(NORMALIZATION_FLOPS,
                           MAX(cost_count_input_elements(context), cost_count_output_elements(context)));
}

double cost_count_matmul_flops(const OpContext *context) {
    double inner_size = cost_estimate_size(abstract_value_get_dim(
        op_get_input(context, 0), attrs_get_int(context->attrs, "transA", 0) ? -2 : -1));
    // The second operand has the same inner size.
    if (inner_size < 0 && (context->code == OP_MatMul || context->code == OP_Gemm))
        inner_size = cost_estimate_size(abstract_value_get_dim(
            op_get_input(context, 1), attrs_get_int(context->attrs, "transB", 0) ? -1 : -2));
    if (context->code == MS_MatMulNBits) inner_size = (double)attrs_get_int(context->attrs, "K", -1);
    return multiply_counts(2, multiply_counts(cost_count_output_elements(context), inner_size));
}

double cost_count_conv_flops(const OpContext *context) {
    const AbstractValue *weights = op_get_input(context, context->code == OP_QLinearConv ? 3 : 1);
    double filter_size = weights->rank < 1
                             ? -1
                             : cost_estimate_elements(weights) / MAX(cost_estimate_size(weights->dims[0]), 1);
    return multiply_counts(2, multiply_counts(filter_size, context->code == OP_ConvTranspose
                                                               ? cost_count_input_elements(context)
                                                               : cost_count_output_elements(context)));
}

double cost_count_pool_flops(const OpContext *context) {
    Window window;
    if (!op_read_window(context, &window)) return -1;
    double flops = cost_count_output_elements(context);
    for (int i = 0; i < window.rank; i++) flops = multiply_counts(flops, (double)window.kernel[i]);
    return flops;
}

double cost_count_recurrent_flops(const OpContext *context) {
    double step_count =
        multiply_counts(cost_estimate_size(abstract_value_get_dim(op_get_input(context, 0), 0)),
                        cost_estimate_size(abstract_value_get_dim(op_get_input(context, 0), 1)));
    double input_weight_count = cost_estimate_elements(op_get_input(context, 1)),
           state_weight_count = cost_estimate_elements(op_get_input(context, 2));
    return MIN(input_weight_count, state_weight_count) < 0
               ? -1
               : multiply_counts(2 * (input_weight_count + state_weight_count), step_count);
}

// Returns the number of keys in the cache that an attention operator reads, or -1 if it is unknown.
static double count_cached_keys(const OpContext *context) {
    size_t operand = context->code == MS_GroupQueryAttention  ? 3
                     : context->code == MS_MultiHeadAttention ? 6
                                                              : 4;
    return op_has_input(context, operand)
               ? cost_estimate_size(abstract_value_get_dim(op_get_input(context, operand), -2))
               : 0;
}

// Counts the scores, their product with the values and, for com.microsoft.Attention, the input projection.
double cost_count_attention_flops(const OpContext *context) {
    bool has_projection = context->code == MS_Attention;
    double key_count = cost_estimate_size(abstract_value_get_dim(
        op_get_input(context, has_projection || !op_has_input(context, 1) ? 0 : 1), -2));
    double cached_key_count = count_cached_keys(context);
    double attention_flops = MIN(key_count, cached_key_count) < 0
                                 ? -1
                                 : multiply_counts(4, multiply_counts(cost_count_output_elements(context),
                                                                      key_count + cached_key_count));
    double projection_flops =
        has_projection
            ? multiply_counts(
                  2, multiply_counts(cost_count_input_elements(context),
                                     cost_estimate_size(abstract_value_get_dim(op_get_input(context, 1), 1))))
            : 0;
    return MIN(attention_flops, projection_flops) < 0 ? -1 : attention_flops + projection_flops;
}

double cost_count_einsum_flops(const OpContext *context) {
    Einsum einsum;
    if (!einsum_parse_equation(context, &einsum)) return -1;
    double flops = context->node->operand_count;
    for (size_t label = 0; label < COUNT_OF(einsum.sizes); label++)
        if (einsum.use_counts[label]) flops = multiply_counts(flops, cost_estimate_size(einsum.sizes[label]));
    for (int i = 0; i < MAX_RANK; i++) flops = multiply_counts(flops, cost_estimate_size(einsum.batch[i]));
    return flops;
}

// Each output element is a sum over the key size. So is the state update for each element of the values and,
// with a delta rule, the retrieval before the update.
double cost_count_linear_attention_flops(const OpContext *context) {
    const Expr *kv_head_count =
        op_make_constant_dim(context, attrs_get_int(context->attrs, "kv_num_heads", 0));
    double key_size = cost_estimate_size(
        sym_divide(context->symbols, abstract_value_get_dim(op_get_input(context, 1), 2), kv_head_count));
    double output_count = cost_estimate_elements(abstract_value_get(context->node->outputs)),
           value_count = cost_estimate_elements(op_get_input(context, 2));
    if (key_size < 0 || output_count < 0 || value_count < 0) return -1;
    bool is_delta_rule = strstr(op_get_string_attr(context, "update_rule"), "delta");
    return 2 * key_size * (output_count + (1 + is_delta_rule) * value_count);
}

double cost_count_causal_conv_flops(const OpContext *context) {
    double kernel_size = cost_estimate_size(abstract_value_get_dim(op_get_input(context, 1), 2));
    double output_count = cost_estimate_elements(abstract_value_get(context->node->outputs));
    if (kernel_size < 0 || output_count < 0) return -1;
    return 2 * kernel_size * output_count;
}

double cost_count_ml_operator_flops(const OpContext *context) {
    double example_count = cost_estimate_size(op_get_example_count(context));
    switch (context->code) {
    case ML_Binarizer:
    case ML_Normalizer:
    case ML_Scaler: return cost_estimate_elements(op_get_input(context, 0));
    case ML_LinearClassifier:
    case ML_LinearRegressor:
        return example_count < 0 ? -1
                                 : 2 * example_count * (double)op_get_list_length(context, "coefficients");
    case ML_SVMClassifier:
    case ML_SVMRegressor:
    case ML_TreeEnsemble:
    case ML_TreeEnsembleClassifier:
    case ML_TreeEnsembleRegressor: return -1;
    default: return 0;
    }
}
