#include "ops/op_table.h"

#include "ir/schema/graphengine.h"
#include "ops/cost/rules.h"
#include "ops/evaluate/rules.h"
#include "ops/graphengine/rules.h"
#include "ops/infer/rules.h"
#include "ops/sharding/rules.h"

// clang-format off
#define UNARY {infer_unary, evaluate_unary, cost_count_output_elements, TRAIT_ELEMENTWISE, sharding_propagate_elementwise}
#define PREDICATE {infer_predicate, evaluate_unary, cost_count_output_elements, TRAIT_ELEMENTWISE, sharding_propagate_elementwise}
#define BINARY {infer_broadcast, evaluate_variadic, cost_count_output_elements, TRAIT_ELEMENTWISE, sharding_propagate_elementwise}
#define COMMUTATIVE_BINARY {infer_broadcast, evaluate_variadic, cost_count_output_elements, TRAIT_ELEMENTWISE | TRAIT_COMMUTATIVE, sharding_propagate_elementwise}
#define COMPARISON {infer_comparison, evaluate_variadic, cost_count_output_elements, TRAIT_ELEMENTWISE, sharding_propagate_elementwise}
#define REDUCTION {infer_reduce, evaluate_reduce, cost_count_input_elements, .propagate_sharding = sharding_propagate_reduce}
#define NORMALIZATION(shape_rule, sharding_rule) {shape_rule, nullptr, cost_count_normalization_flops, .propagate_sharding = sharding_rule}
#define SAME_SHAPE(sharding_rule) {infer_unary, nullptr, cost_count_output_elements, .propagate_sharding = sharding_rule}
#define RESHAPING(shape_rule, sharding_rule) {shape_rule, evaluate_view, nullptr, TRAIT_VIEW | TRAIT_COPIES_FIRST_INPUT, sharding_rule}
#define MATRIX_PRODUCT(shape_rule, sharding_rule) {shape_rule, nullptr, cost_count_matmul_flops, TRAIT_COMPUTE_BOUND, sharding_rule}
#define CONVOLUTION {infer_conv, nullptr, cost_count_conv_flops, TRAIT_COMPUTE_BOUND, sharding_propagate_conv}
#define POOL {infer_pool, nullptr, cost_count_pool_flops, .propagate_sharding = sharding_propagate_pool}
#define GLOBAL_POOL {infer_global_pool, nullptr, cost_count_input_elements, .propagate_sharding = sharding_propagate_global_pool}
#define RECURRENT {infer_recurrent, nullptr, cost_count_recurrent_flops, TRAIT_COMPUTE_BOUND, sharding_propagate_recurrent}
#define ML_RULES {infer_ml_operator, nullptr, cost_count_ml_operator_flops}

static const OpInfo op_table[OP_COUNT] = {
    [OP_Abs] = UNARY, [OP_Acos] = UNARY, [OP_Acosh] = UNARY, [OP_Asin] = UNARY, [OP_Asinh] = UNARY,
    [OP_Atan] = UNARY, [OP_Atanh] = UNARY, [OP_BitwiseNot] = UNARY, [OP_Ceil] = UNARY, [OP_Celu] = UNARY,
    [OP_Cos] = UNARY, [OP_Cosh] = UNARY, [OP_Elu] = UNARY, [OP_Erf] = UNARY, [OP_Exp] = UNARY,
    [OP_Floor] = UNARY, [OP_Gelu] = UNARY, [OP_HardSigmoid] = UNARY, [OP_HardSwish] = UNARY,
    [OP_LeakyRelu] = UNARY, [OP_Log] = UNARY, [OP_Mish] = UNARY, [OP_Neg] = UNARY, [OP_Not] = UNARY,
    [OP_Reciprocal] = UNARY, [OP_Relu] = UNARY, [OP_Round] = UNARY, [OP_Selu] = UNARY, [OP_Shrink] = UNARY,
    [OP_Sigmoid] = UNARY, [OP_Sign] = UNARY, [OP_Sin] = UNARY, [OP_Sinh] = UNARY, [OP_Softplus] = UNARY,
    [OP_Softsign] = UNARY, [OP_Sqrt] = UNARY, [OP_Swish] = UNARY, [OP_Tan] = UNARY, [OP_Tanh] = UNARY,
    [OP_ThresholdedRelu] = UNARY, [MS_Gelu] = UNARY, [MS_QuickGelu] = UNARY,
    [OP_IsInf] = PREDICATE, [OP_IsNaN] = PREDICATE, [OP_RegexFullMatch] = PREDICATE,
    [OP_Add] = COMMUTATIVE_BINARY, [OP_And] = COMMUTATIVE_BINARY, [OP_BitwiseAnd] = COMMUTATIVE_BINARY, [OP_BitwiseOr] = COMMUTATIVE_BINARY,
    [OP_BitwiseXor] = COMMUTATIVE_BINARY, [OP_Mul] = COMMUTATIVE_BINARY, [OP_Or] = COMMUTATIVE_BINARY, [OP_Xor] = COMMUTATIVE_BINARY,
    [OP_BitShift] = BINARY, [OP_Div] = BINARY, [OP_Max] = BINARY, [OP_Mean] = BINARY, [OP_Min] = BINARY,
    [OP_Mod] = BINARY, [OP_Pow] = BINARY, [OP_PRelu] = BINARY, [OP_StringConcat] = BINARY, [OP_Sub] = BINARY,
    [OP_Sum] = BINARY, [MS_BiasGelu] = BINARY,
    [MS_FastGelu] = {infer_broadcast, nullptr, cost_count_output_elements, TRAIT_ELEMENTWISE, sharding_propagate_elementwise},
    [OP_Greater] = COMPARISON, [OP_GreaterOrEqual] = COMPARISON, [OP_Less] = COMPARISON,
    [OP_LessOrEqual] = COMPARISON,
    [OP_Equal] = {infer_comparison, evaluate_variadic, cost_count_output_elements, TRAIT_ELEMENTWISE | TRAIT_COMMUTATIVE, sharding_propagate_elementwise},
    [OP_Where] = {infer_where, evaluate_where, cost_count_output_elements, TRAIT_ELEMENTWISE, sharding_propagate_elementwise},
    [OP_Clip] = {infer_unary, evaluate_clip, cost_count_output_elements, TRAIT_ELEMENTWISE, sharding_propagate_elementwise},
    [OP_Cast] = {infer_cast, evaluate_cast, nullptr, TRAIT_ELEMENTWISE, sharding_propagate_elementwise},
    [OP_CastLike] = {infer_cast, evaluate_cast, .propagate_sharding = sharding_propagate_cast_like},
    [OP_BitCast] = {infer_cast, .propagate_sharding = sharding_propagate_elementwise},
    [OP_Dropout] = {infer_dropout, .propagate_sharding = sharding_propagate_dropout},

    // These have no evaluator, since folding them would undo the quantization.
    [OP_QuantizeLinear] = {infer_quantize, nullptr, cost_count_output_elements, .propagate_sharding = sharding_propagate_quantize},
    [MS_QuantizeLinear] = {infer_quantize, nullptr, cost_count_output_elements, .propagate_sharding = sharding_propagate_quantize},
    [OP_DequantizeLinear] = {infer_dequantize, nullptr, cost_count_output_elements, .propagate_sharding = sharding_propagate_quantize},
    [MS_DequantizeLinear] = {infer_dequantize, nullptr, cost_count_output_elements, .propagate_sharding = sharding_propagate_quantize},
    [OP_DynamicQuantizeLinear] = {infer_dynamic_quantize, nullptr, cost_count_output_elements},
    [MS_QLinearAdd] = {infer_quantized_binary, nullptr, cost_count_output_elements, .propagate_sharding = sharding_propagate_elementwise},
    [MS_QLinearMul] = {infer_quantized_binary, nullptr, cost_count_output_elements, .propagate_sharding = sharding_propagate_elementwise},
    [MS_QLinearLeakyRelu] = SAME_SHAPE(sharding_propagate_elementwise), [MS_QLinearSigmoid] = SAME_SHAPE(sharding_propagate_elementwise),
    [MS_QLinearConcat] = {infer_concat, .propagate_sharding = sharding_propagate_concat}, [MS_QLinearSoftmax] = SAME_SHAPE(sharding_propagate_layer_norm),
    [MS_QLinearAveragePool] = {infer_quantized_pool, nullptr, cost_count_pool_flops, .propagate_sharding = sharding_propagate_pool},
    [MS_QLinearGlobalAveragePool] = {infer_quantized_pool, nullptr, cost_count_input_elements, .propagate_sharding = sharding_propagate_global_pool},
    [MS_QGemm] = MATRIX_PRODUCT(infer_quantized_gemm, sharding_propagate_quantized_gemm),

    [OP_Identity] = RESHAPING(infer_identity, sharding_propagate_elementwise),
    [OP_Reshape] = RESHAPING(infer_reshape, sharding_propagate_reshape),
    [OP_Flatten] = RESHAPING(infer_flatten, sharding_propagate_view), [OP_Squeeze] = RESHAPING(infer_squeeze, sharding_propagate_view),
    [OP_Unsqueeze] = RESHAPING(infer_unsqueeze, sharding_propagate_view),
    [OP_Shape] = {infer_shape}, [OP_Size] = {infer_size},
    [OP_Transpose] = {infer_transpose, evaluate_transpose, nullptr, TRAIT_COPIES_FIRST_INPUT, sharding_propagate_transpose},
    [OP_Concat] = {infer_concat, evaluate_concat, nullptr, TRAIT_COPIES_FIRST_INPUT | TRAIT_COPIES_INPUTS, sharding_propagate_concat},
    [OP_Split] = {infer_split, evaluate_split, nullptr, TRAIT_COPIES_FIRST_INPUT, sharding_propagate_other_axes},
    [OP_Slice] = {infer_slice, evaluate_slice, nullptr, TRAIT_COPIES_FIRST_INPUT, sharding_propagate_slice},
    [OP_Expand] = {infer_expand, evaluate_expand, nullptr, TRAIT_COPIES_FIRST_INPUT, sharding_propagate_expand},
    [OP_Tile] = {infer_tile, evaluate_tile, nullptr, TRAIT_COPIES_FIRST_INPUT, sharding_propagate_tile},
    [OP_Gather] = {infer_gather, evaluate_gather, nullptr, TRAIT_COPIES_FIRST_INPUT, sharding_propagate_gather},
    [OP_GatherElements] = {infer_gather_elements, evaluate_gather_elements, nullptr, TRAIT_COPIES_FIRST_INPUT, sharding_propagate_indexed_elements},
    [OP_GatherND] = {infer_gather_nd, evaluate_gather_nd, nullptr, TRAIT_COPIES_FIRST_INPUT, sharding_propagate_gather_nd},
    [OP_Scatter] = {infer_unary, evaluate_scatter_elements, .propagate_sharding = sharding_propagate_indexed_elements},
    [OP_ScatterElements] = {infer_unary, evaluate_scatter_elements, .propagate_sharding = sharding_propagate_indexed_elements},
    [OP_ScatterND] = {infer_unary, evaluate_scatter_nd},
    [OP_Pad] = {infer_pad, evaluate_pad, .propagate_sharding = sharding_propagate_pad},
    [OP_Trilu] = {infer_unary, evaluate_trilu, .propagate_sharding = sharding_propagate_matrix_batch},
    [OP_TensorScatter] = {infer_unary}, [OP_ReverseSequence] = {infer_unary, .propagate_sharding = sharding_propagate_batch},
    [OP_DepthToSpace] = {infer_depth_to_space, .propagate_sharding = sharding_propagate_depth_to_space},
    [OP_SpaceToDepth] = {infer_depth_to_space, .propagate_sharding = sharding_propagate_depth_to_space},
    [OP_CenterCropPad] = {infer_center_crop}, [OP_Compress] = {infer_compress},

    [OP_Constant] = {infer_constant},
    [OP_ConstantOfShape] = {infer_constant_of_shape, evaluate_constant_of_shape},
    [OP_Range] = {infer_range, evaluate_range}, [OP_EyeLike] = {infer_tensor_like, evaluate_eye_like},
    [OP_NonZero] = {infer_non_zero, evaluate_non_zero}, [OP_OneHot] = {infer_one_hot, .propagate_sharding = sharding_propagate_one_hot},
    [OP_Unique] = {infer_unique}, [OP_MelWeightMatrix] = {infer_mel_weight_matrix},
    [OP_RandomNormal] = {infer_random}, [OP_RandomUniform] = {infer_random}, [OP_Bernoulli] = {infer_tensor_like},
    [OP_RandomNormalLike] = {infer_tensor_like}, [OP_RandomUniformLike] = {infer_tensor_like},
    [OP_Multinomial] = {infer_multinomial},
    [OP_BlackmanWindow] = {infer_window_function}, [OP_HammingWindow] = {infer_window_function},
    [OP_HannWindow] = {infer_window_function},
    [OP_StringNormalizer] = {infer_string_operator}, [OP_StringSplit] = {infer_string_operator},
    [OP_TfIdfVectorizer] = {infer_string_operator},

    [OP_ReduceL1] = REDUCTION, [OP_ReduceL2] = REDUCTION, [OP_ReduceLogSum] = REDUCTION,
    [OP_ReduceLogSumExp] = REDUCTION, [OP_ReduceMax] = REDUCTION, [OP_ReduceMean] = REDUCTION,
    [OP_ReduceMin] = REDUCTION, [OP_ReduceProd] = REDUCTION, [OP_ReduceSum] = REDUCTION,
    [OP_ReduceSumSquare] = REDUCTION,
    [OP_ArgMax] = {infer_reduce, evaluate_arg_extremum, cost_count_input_elements, .propagate_sharding = sharding_propagate_reduce},
    [OP_ArgMin] = {infer_reduce, evaluate_arg_extremum, cost_count_input_elements, .propagate_sharding = sharding_propagate_reduce},
    [OP_TopK] = {infer_top_k, nullptr, cost_count_input_elements, .propagate_sharding = sharding_propagate_other_axes},
    [OP_CumSum] = {infer_unary, evaluate_cumulative, cost_count_output_elements, .propagate_sharding = sharding_propagate_cumulative},
    [OP_CumProd] = {infer_unary, evaluate_cumulative, cost_count_output_elements, .propagate_sharding = sharding_propagate_cumulative},
    [OP_Softmax] = {infer_unary, evaluate_softmax, cost_count_normalization_flops, .propagate_sharding = sharding_propagate_softmax},
    [OP_LogSoftmax] = {infer_unary, evaluate_softmax, cost_count_normalization_flops, .propagate_sharding = sharding_propagate_softmax},
    [OP_Hardmax] = SAME_SHAPE(sharding_propagate_softmax),
    [OP_MatMul] = {infer_matmul, evaluate_matmul, cost_count_matmul_flops, TRAIT_COMPUTE_BOUND, sharding_propagate_matmul},
    [OP_Gemm] = {infer_gemm, evaluate_gemm, cost_count_matmul_flops, TRAIT_COMPUTE_BOUND, sharding_propagate_gemm},
    [OP_MatMulInteger] = MATRIX_PRODUCT(infer_matmul, sharding_propagate_matmul),
    [OP_QLinearMatMul] = MATRIX_PRODUCT(infer_matmul, sharding_propagate_matmul),
    [MS_FusedMatMul] = MATRIX_PRODUCT(infer_matmul, sharding_propagate_matmul),
    [MS_DynamicQuantizeMatMul] = MATRIX_PRODUCT(infer_matmul, nullptr),
    [MS_MatMulIntegerToFloat] = MATRIX_PRODUCT(infer_matmul, sharding_propagate_matmul),
    [MS_MatMulNBits] = MATRIX_PRODUCT(infer_matmul_nbits, sharding_propagate_first_operand_rows),
    [MS_FusedGemm] = MATRIX_PRODUCT(infer_gemm, sharding_propagate_gemm),
    [OP_Einsum] = {infer_einsum, nullptr, cost_count_einsum_flops, TRAIT_COMPUTE_BOUND, sharding_propagate_einsum},
    [OP_Det] = {infer_det, nullptr, cost_count_input_elements, .propagate_sharding = sharding_propagate_matrix_batch},
    [OP_NegativeLogLikelihoodLoss] = {infer_loss, nullptr, cost_count_input_elements, .propagate_sharding = sharding_propagate_loss},
    [OP_SoftmaxCrossEntropyLoss] = NORMALIZATION(infer_loss, sharding_propagate_loss),
    [OP_DFT] = {infer_dft, nullptr, cost_count_output_elements},
    [OP_STFT] = {infer_stft, nullptr, cost_count_output_elements, .propagate_sharding = sharding_propagate_batch},

    [OP_Conv] = CONVOLUTION, [OP_ConvInteger] = CONVOLUTION, [OP_QLinearConv] = CONVOLUTION,
    [OP_DeformConv] = CONVOLUTION, [MS_FusedConv] = CONVOLUTION,
    [OP_ConvTranspose] = {infer_conv_transpose, nullptr, cost_count_conv_flops, TRAIT_COMPUTE_BOUND, sharding_propagate_conv_transpose},
    [OP_AveragePool] = POOL, [OP_LpPool] = POOL, [OP_MaxPool] = POOL, [OP_MaxUnpool] = {infer_unpool},
    [OP_GlobalAveragePool] = GLOBAL_POOL, [OP_GlobalLpPool] = GLOBAL_POOL, [OP_GlobalMaxPool] = GLOBAL_POOL,
    [OP_MaxRoiPool] = {infer_roi_pool, nullptr, cost_count_output_elements},
    [OP_RoiAlign] = {infer_roi_pool, nullptr, cost_count_output_elements},
    [OP_Resize] = {infer_resize, nullptr, cost_count_output_elements, .propagate_sharding = sharding_propagate_resize},
    [OP_Upsample] = {infer_resize, nullptr, cost_count_output_elements},
    [OP_GridSample] = {infer_grid_sample, nullptr, cost_count_output_elements, .propagate_sharding = sharding_propagate_batch},
    [OP_AffineGrid] = {infer_affine_grid, nullptr, cost_count_output_elements},
    [OP_Col2Im] = {infer_col2im, nullptr, cost_count_input_elements, .propagate_sharding = sharding_propagate_batch},
    [OP_NonMaxSuppression] = {infer_non_max_suppression, nullptr, cost_count_input_elements},
    [OP_ImageDecoder] = {infer_image_decoder},

    [OP_BatchNormalization] = NORMALIZATION(infer_batch_norm, sharding_propagate_channel_norm),
    [OP_LayerNormalization] = NORMALIZATION(infer_layer_norm, sharding_propagate_layer_norm),
    [OP_SimplifiedLayerNormalization] = NORMALIZATION(infer_layer_norm, sharding_propagate_layer_norm),
    [OP_RMSNormalization] = NORMALIZATION(infer_layer_norm, sharding_propagate_layer_norm),
    [OP_GroupNormalization] = NORMALIZATION(infer_unary, sharding_propagate_batch),
    [OP_InstanceNormalization] = NORMALIZATION(infer_unary, sharding_propagate_batch),
    [OP_LpNormalization] = NORMALIZATION(infer_unary, sharding_propagate_other_axes),
    [OP_LRN] = NORMALIZATION(infer_unary, sharding_propagate_channel_norm),
    [OP_MeanVarianceNormalization] = NORMALIZATION(infer_unary, nullptr),
    [MS_GroupNorm] = NORMALIZATION(infer_unary, sharding_propagate_batch),
    [MS_SkipLayerNormalization] = NORMALIZATION(infer_skip_norm, sharding_propagate_skip_norm),
    [MS_SkipSimplifiedLayerNormalization] = NORMALIZATION(infer_skip_norm, sharding_propagate_skip_norm),
    [MS_EmbedLayerNormalization] = NORMALIZATION(infer_embed_norm, sharding_propagate_batch),
    [OP_RotaryEmbedding] = SAME_SHAPE(sharding_propagate_batch), [MS_RotaryEmbedding] = SAME_SHAPE(sharding_propagate_batch),
    [OP_GRU] = RECURRENT, [OP_LSTM] = RECURRENT, [OP_RNN] = RECURRENT,
    [OP_Attention] = {infer_attention, nullptr, cost_count_attention_flops, TRAIT_COMPUTE_BOUND, sharding_propagate_batch},
    [OP_LinearAttention] = {infer_linear_attention, nullptr, cost_count_linear_attention_flops, TRAIT_COMPUTE_BOUND},
    [OP_CausalConvWithState] = {infer_causal_conv, nullptr, cost_count_causal_conv_flops, TRAIT_COMPUTE_BOUND},
    [MS_Attention] = {infer_contrib_attention, nullptr, cost_count_attention_flops, TRAIT_COMPUTE_BOUND, sharding_propagate_batch},
    [MS_MultiHeadAttention] = {infer_contrib_attention, nullptr, cost_count_attention_flops, TRAIT_COMPUTE_BOUND, sharding_propagate_batch},
    [MS_GroupQueryAttention] = {infer_contrib_attention, nullptr, cost_count_attention_flops, TRAIT_COMPUTE_BOUND, sharding_propagate_batch},

    [OP_SequenceEmpty] = {infer_sequence_construct}, [OP_SequenceConstruct] = {infer_sequence_construct},
    [OP_SequenceInsert] = {infer_sequence_construct}, [OP_SequenceErase] = {infer_identity},
    [OP_SequenceAt] = {infer_sequence_at}, [OP_SequenceLength] = {infer_sequence_length},
    [OP_SplitToSequence] = {infer_split_to_sequence}, [OP_ConcatFromSequence] = {infer_concat_from_sequence},
    [OP_Optional] = {infer_optional}, [OP_OptionalGetElement] = {infer_optional_get_element},
    [OP_OptionalHasElement] = {infer_optional_has_element},

    [ML_ArrayFeatureExtractor] = ML_RULES, [ML_Binarizer] = ML_RULES, [ML_CastMap] = ML_RULES,
    [ML_CategoryMapper] = ML_RULES, [ML_DictVectorizer] = ML_RULES, [ML_FeatureVectorizer] = ML_RULES,
    [ML_Imputer] = ML_RULES, [ML_LabelEncoder] = ML_RULES, [ML_LinearClassifier] = ML_RULES,
    [ML_LinearRegressor] = ML_RULES, [ML_Normalizer] = ML_RULES, [ML_OneHotEncoder] = ML_RULES,
    [ML_SVMClassifier] = ML_RULES, [ML_SVMRegressor] = ML_RULES, [ML_Scaler] = ML_RULES,
    [ML_TreeEnsemble] = ML_RULES, [ML_TreeEnsembleClassifier] = ML_RULES,
    [ML_TreeEnsembleRegressor] = ML_RULES, [ML_ZipMap] = ML_RULES,

    [PB_AllGather] = {infer_all_gather, .traits = TRAIT_COLLECTIVE},
    [PB_HaloExchange] = {infer_halo_exchange, .traits = TRAIT_COLLECTIVE},
    [PB_AllReduce] = {infer_replicated_collective, .traits = TRAIT_COLLECTIVE},
    [PB_RankBroadcast] = {infer_replicated_collective, .traits = TRAIT_COLLECTIVE},

    [OP_If] = {infer_if}, [OP_Loop] = {infer_loop}, [OP_Scan] = {infer_scan},
    [OP_SequenceMap] = {infer_sequence_map}, [OP_Call] = {infer_call},
    [OP_PartitionedCall] = {infer_partition},
    // A kernel's rule covers its Loads and Stores.
    [PB_FusedGraph] = {infer_partition}, [PB_Kernel] = {infer_kernel},
};
// clang-format on

const OpInfo *op_get_opcode_info(OpCode opcode) {
    return &op_table[opcode];
}

const OpInfo *op_get_info(const Node *node) {
    static const OpInfo case_info = {.infer = infer_case}, while_info = {.infer = infer_while};
    ControlFlowKind control_flow = node->bodies ? control_flow_get_inferable_kind(node) : CONTROL_FLOW_NONE;
    if (control_flow == CONTROL_FLOW_CASE) return &case_info;
    if (control_flow == CONTROL_FLOW_WHILE) return &while_info;
    OpCode code = node_get_opcode(node);
    if (code == OP_Unknown && ge_schema_has_domain(node)) return ge_rules_get_info(node);
    if (code == OP_Call || code == OP_PartitionedCall || *schema_get_signature(code)->domain)
        return &op_table[code];
    int64_t opset = scope_get_opset(node->scope, "");
    return &op_table[opset >= OLDEST_KNOWN_OPSET && opset <= NEWEST_KNOWN_OPSET ? code : OP_Unknown];
}
