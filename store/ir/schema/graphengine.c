#include "ir/schema/graphengine.h"

#include <stdlib.h>

// Sorted by name, for bsearch().
static const GeSchema schemas[] = {
    {"Abs", GE_FAMILY_ELEMENTWISE, OP_Abs, 1},
    {"Add", GE_FAMILY_ELEMENTWISE, OP_Add, 2},
    {"AddN", GE_FAMILY_ELEMENTWISE, OP_Sum, VARIADIC},
    {"AddV2", GE_FAMILY_ELEMENTWISE, OP_Add, 2},
    {"Aipp", GE_FAMILY_AIPP, OP_BatchNormalization, 2},
    {"AscendDequant", GE_FAMILY_PER_CHANNEL, OP_Mul, 2},
    {"AscendQuant", GE_FAMILY_PER_CHANNEL, OP_Mul, 1},
    {"AscendRequant", GE_FAMILY_PER_CHANNEL, OP_Mul, 2},
    {"AtomicAddrClean", GE_FAMILY_CLEAR, OP_Unknown, 0},
    {"BNInference", GE_FAMILY_PER_CHANNEL, OP_BatchNormalization, 6},
    {"BNInferenceD", GE_FAMILY_PER_CHANNEL, OP_BatchNormalization, 5},
    {"BatchMatMul", GE_FAMILY_MATMUL, OP_MatMul, 2},
    {"BatchMatMulV2", GE_FAMILY_MATMUL, OP_MatMul, 4},
    {"BatchMultiClassNonMaxSuppression", GE_FAMILY_SELECTION, OP_NonMaxSuppression, 4},
    {"BiasAdd", GE_FAMILY_PER_CHANNEL, OP_Add, 2},
    {"Cast", GE_FAMILY_ELEMENTWISE, OP_Cast, 1},
    {"ConcatD", GE_FAMILY_CONCAT, OP_Concat, VARIADIC},
    {"ConcatV2D", GE_FAMILY_CONCAT, OP_Concat, VARIADIC},
    {"Const", GE_FAMILY_CONSTANT, OP_Unknown, 0},
    {"Constant", GE_FAMILY_CONSTANT, OP_Unknown, 0},
    {"Conv2D", GE_FAMILY_CONV, OP_Conv, 4},
    {"Conv2DBackpropInputD", GE_FAMILY_CONV_BACKPROP, OP_ConvTranspose, 2},
    {"DepthwiseConv2D", GE_FAMILY_DEPTHWISE_CONV, OP_Conv, 4},
    {"Eltwise", GE_FAMILY_ELTWISE, OP_Sum, VARIADIC},
    {"End", GE_FAMILY_OUTPUT, OP_Unknown, 1},
    {"Exp", GE_FAMILY_ELEMENTWISE, OP_Exp, 1},
    {"ExpandDims", GE_FAMILY_RESHAPE, OP_Reshape, 2},
    {"Flatten", GE_FAMILY_RESHAPE, OP_Reshape, 1},
    {"FlattenV2", GE_FAMILY_RESHAPE, OP_Reshape, 1},
    {"FullyConnection", GE_FAMILY_FULLY_CONNECTED, OP_MatMul, 4},
    {"GatherV2", GE_FAMILY_SELECTION, OP_Gather, 3},
    {"Identity", GE_FAMILY_ELEMENTWISE, OP_Identity, 1},
    {"LeakyRelu", GE_FAMILY_ELEMENTWISE, OP_LeakyRelu, 1},
    {"LogSoftmaxV2", GE_FAMILY_SOFTMAX, OP_LogSoftmax, 1},
    {"MatMul", GE_FAMILY_MATMUL, OP_MatMul, 3},
    {"MatMulV2", GE_FAMILY_MATMUL, OP_MatMul, 4},
    {"Maximum", GE_FAMILY_ELEMENTWISE, OP_Max, 2},
    {"Minimum", GE_FAMILY_ELEMENTWISE, OP_Min, 2},
    {"Mul", GE_FAMILY_ELEMENTWISE, OP_Mul, 2},
    {"Neg", GE_FAMILY_ELEMENTWISE, OP_Neg, 1},
    {"PadV3", GE_FAMILY_PAD, OP_Pad, 3},
    {"PlaceHolder", GE_FAMILY_INPUT, OP_Unknown, 0},
    {"Pooling", GE_FAMILY_POOLING, OP_MaxPool, 1},
    {"RandomStandardNormal", GE_FAMILY_RANDOM, OP_Unknown, 1},
    {"RandomUniform", GE_FAMILY_RANDOM, OP_Unknown, 1},
    {"RealDiv", GE_FAMILY_ELEMENTWISE, OP_Div, 2},
    {"Recv", GE_FAMILY_RECEIVE, OP_Unknown, 0},
    {"ReduceMaxD", GE_FAMILY_REDUCE, OP_ReduceMax, 1},
    {"ReduceMeanD", GE_FAMILY_REDUCE, OP_ReduceMean, 1},
    {"ReduceMinD", GE_FAMILY_REDUCE, OP_ReduceMin, 1},
    {"ReduceSumD", GE_FAMILY_REDUCE, OP_ReduceSum, 1},
    {"Relu", GE_FAMILY_ELEMENTWISE, OP_Relu, 1},
    {"Reshape", GE_FAMILY_RESHAPE, OP_Reshape, 2},
    {"Scale", GE_FAMILY_PER_CHANNEL, OP_Mul, 3},
    {"Send", GE_FAMILY_SEND, OP_Unknown, 0},
    {"Sigmoid", GE_FAMILY_ELEMENTWISE, OP_Sigmoid, 1},
    {"SoftmaxV2", GE_FAMILY_SOFTMAX, OP_Softmax, 1},
    {"Sqrt", GE_FAMILY_ELEMENTWISE, OP_Sqrt, 1},
    {"Squeeze", GE_FAMILY_RESHAPE, OP_Reshape, 1},
    {"StridedSliceD", GE_FAMILY_SELECTION, OP_Slice, 1},
    {"Sub", GE_FAMILY_ELEMENTWISE, OP_Sub, 2},
    {"Tanh", GE_FAMILY_ELEMENTWISE, OP_Tanh, 1},
    {"TransData", GE_FAMILY_TRANS_DATA, OP_Identity, 1},
    {"Transpose", GE_FAMILY_TRANSPOSE, OP_Transpose, 2},
    {"TransposeD", GE_FAMILY_TRANSPOSE, OP_Transpose, 1},
    {"Unsqueeze", GE_FAMILY_RESHAPE, OP_Reshape, 1},
};

static const GeSchema unknown = {.family = GE_FAMILY_UNKNOWN},
                      buffer_fusion = {.family = GE_FAMILY_BUFFER_FUSION},
                      constant = {.family = GE_FAMILY_CONSTANT},
                      host_constant = {.family = GE_FAMILY_HOST_CONSTANT};

static int compare_name_to_schema(const void *name, const void *schema) {
    return strcmp(name, ((const GeSchema *)schema)->name);
}

static const GeSchema *find_by_type(const char *type) {
    const GeSchema *schema =
        bsearch(type, schemas, COUNT_OF(schemas), sizeof *schemas, compare_name_to_schema);
    if (schema) return schema;
    bool is_host_constant = string_ends_with(type, "Host") || string_ends_with(type, "HostCpuOp") ||
                            string_equal(type, "QuantBiasOptimization") ||
                            string_equal(type, "QuantBiasRollBack") ||
                            string_equal(type, "QuantWeightRollBack");
    return is_host_constant ? &host_constant : &unknown;
}

static bool is_weight_type(const char *type) {
    GeFamily family = find_by_type(type)->family;
    return family == GE_FAMILY_CONSTANT || family == GE_FAMILY_HOST_CONSTANT ||
           string_equal(type, "FileConstant");
}

static bool has_valid_ports(const Node *node, const GeSchema *schema) {
    for (uint32_t i = (uint32_t)schema->max_operands; i < node->operand_count; i++)
        MATCH(!node_get_operand(node, i));
    if (schema->equivalent)
        return node_get_operand(node, 0) &&
               (schema->family == GE_FAMILY_SELECTION ? node->output_count >= 1 : node->output_count == 1);
    return schema->family != GE_FAMILY_CONSTANT || node->output_count == 1;
}

bool ge_schema_has_domain(const Node *node) {
    return node_get_opcode(node) == OP_Unknown && string_equal(node->op->domain, GRAPHENGINE_DOMAIN);
}

const GeSchema *ge_schema_find(const Node *node) {
    if (!ge_schema_has_domain(node) || node->bodies) return &unknown;
    if (ge_schema_get_int(node, "_is_compiled_fusion_op", 0)) return &buffer_fusion;
    if (string_equal(node->op->name, "FrameworkOp")) {
        // It has the attributes of another framework, so only its effect is known.
        const GeSchema *original = find_by_type(attrs_get_string(node->attrs, "original_type", ""));
        return original->family == GE_FAMILY_RANDOM ? original : &unknown;
    }
    const GeSchema *schema = find_by_type(node->op->name);
    if (schema == &host_constant) return schema;
    if (!has_valid_ports(node, schema)) return &unknown;
    if (schema->family != GE_FAMILY_INPUT || node->output_count != 1) return schema;
    return is_weight_type(attrs_get_string(node->attrs, "parentOpType", "")) ? &constant : schema;
}

GeFamily ge_schema_get_family(const Node *node) {
    return ge_schema_find(node)->family;
}

bool ge_schema_is_pure(const Node *node) {
    const GeSchema *schema = ge_schema_find(node);
    return schema->equivalent || schema->family == GE_FAMILY_CONSTANT ||
           schema->family == GE_FAMILY_HOST_CONSTANT;
}

int64_t ge_schema_get_int(const Node *node, const char *name, int64_t default_value) {
    return attrs_get_int(node->attrs, name, attrs_find(node->attrs, name) ? 0 : default_value);
}
