// Sharding rules of reductions and products, which may leave a partial result.
#include "ops/infer/rules.h"
#include "ops/sharding/rules.h"

#include <ctype.h>

// The number of elementwise or copying operators that the search for a quantizer looks through.
constexpr int MAX_QUANTIZER_DISTANCE = 3;

static bool is_quantized_downstream(const Value *result, int max_distance) {
    EACH_USE (use, result) {
        const Node *consumer = use->user;
        ShapeRule *shape_rule = op_get_info(consumer)->infer;
        if (shape_rule == infer_quantize || shape_rule == infer_dynamic_quantize ||
            (max_distance && op_has_trait(consumer, TRAIT_ELEMENTWISE | TRAIT_COPIES_FIRST_INPUT) &&
             is_quantized_downstream(consumer->outputs, max_distance - 1)))
            return true;
    }
    return false;
}

bool sharding_requires_summation_order(const ShardingQuery *query) {
    return query->is_exact && dtype_is_float(sharding_get_first_result(query)->dtype) &&
           is_quantized_downstream(query->context->node->outputs, MAX_QUANTIZER_DISTANCE);
}

// Makes the first output a partial result. Returns false unless runtimes can reduce its dtype across devices.
// An integer mean is rounded, so it cannot be computed from partial means.
static bool set_partial_result(ShardingQuery *query, ReductionKind reduction) {
    DType dtype = sharding_get_first_result(query)->dtype;
    bool is_extremum = reduction == REDUCTION_MAX || reduction == REDUCTION_MIN;
    bool supports_integers =
        reduction != REDUCTION_MEAN && !query->epilogue_op && (!is_extremum || query->context->opset >= 12);
    // In ONNX Runtime, whether a NaN reaches a maximum or minimum depends on its index in the whole tensor.
    MATCH(is_extremum ? !query->is_exact || !dtype_is_float(dtype)
                      : !sharding_requires_summation_order(query));
    query->reduction = reduction;
    query->output_axes[0] = AXIS_REPLICATED;
    return dtype_is_float(dtype) || (supports_integers && (dtype == DT_INT32 || dtype == DT_INT64));
}

static bool decompose_reduction(ShardingQuery *query) {
    static const struct {
        OpCode code;
        ReductionKind reduction;
        OpCode local_op, epilogue_op;
    } decompositions[] = {
        {OP_ReduceSum, REDUCTION_SUM},       {OP_ReduceL1, REDUCTION_SUM},
        {OP_ReduceSumSquare, REDUCTION_SUM}, {OP_ReduceL2, REDUCTION_SUM, OP_ReduceSumSquare, OP_Sqrt},
        {OP_ReduceMean, REDUCTION_MEAN},     {OP_GlobalAveragePool, REDUCTION_MEAN},
        {OP_ReduceMax, REDUCTION_MAX},       {OP_GlobalMaxPool, REDUCTION_MAX},
        {OP_ReduceMin, REDUCTION_MIN},       {OP_ReduceProd, REDUCTION_PROD}};
    for (size_t i = 0; i < COUNT_OF(decompositions); i++) {
        if (decompositions[i].code != query->context->code) continue;
        query->local_op = decompositions[i].local_op;
        query->epilogue_op = decompositions[i].epilogue_op;
        return set_partial_result(query, decompositions[i].reduction);
    }
    return false;
}

bool sharding_propagate_reduce(ShardingQuery *query) {
    bool reduced[MAX_RANK];
    int axis = query->spec.axis;
    MATCH(query->source_operand == 0 &&
          op_read_reduced_axes(query->context, sharding_get_source_rank(query), reduced));
    if (reduced[axis]) return decompose_reduction(query);
    for (int i = 0; i < query->spec.axis && !op_get_int_attr(query->context, "keepdims"); i++)
        axis -= reduced[i];
    return sharding_set_output_axis(query, axis);
}

bool sharding_propagate_global_pool(ShardingQuery *query) {
    MATCH(sharding_is_channels_first(query));
    return query->spec.axis < 2 ? sharding_keep_axis(query) : decompose_reduction(query);
}

// Returns the contracted axis of an operand of a matrix product. `side` is 0 for the left operand.
static int get_contracted_axis(const OpContext *context, int side, int rank) {
    bool is_transposed = attrs_get_int(context->attrs, side ? "transB" : "transA", 0);
    return rank == 1 ? 0 : rank - 1 - (side != is_transposed);
}

// Scales and zero points stay replicated, so none may vary along the sharded axis.
static bool has_shardable_quantization(const ShardingQuery *query, size_t right_operand) {
    const OpContext *context = query->context;
    for (size_t i = 1; i < context->node->operand_count; i++) {
        bool belongs_to_left = context->code == OP_QLinearMatMul ? i < right_operand || i > right_operand + 2
                                                                 : i % 2 == 0 && i < 6;
        if (i == right_operand || !op_has_input(context, i) ||
            abstract_value_count_elements(op_get_input(context, i)) == 1)
            continue;
        MATCH(query->source_operand == 0 && !belongs_to_left && op_get_input(context, i)->rank == 1);
    }
    return true;
}

bool sharding_propagate_matmul(ShardingQuery *query) {
    const OpContext *context = query->context;
    size_t operands[] = {0, context->code == OP_QLinearMatMul ? 3 : 1};
    int side = query->source_operand != 0, axis = query->spec.axis, rank = sharding_get_source_rank(query);
    int output_rank = sharding_get_first_result(query)->rank,
        other_rank = op_get_input(context, operands[!side])->rank;
    MATCH(query->source_operand == operands[side] && output_rank >= 0 &&
          has_shardable_quantization(query, operands[1]));
    if (axis == get_contracted_axis(context, side, rank)) {
        query->input_axes[operands[!side]] = get_contracted_axis(context, !side, other_rank);
        return (context->code == OP_MatMul || context->code == MS_FusedMatMul) &&
               set_partial_result(query, REDUCTION_SUM);
    }
    if (axis >= rank - 2) return sharding_set_output_axis(query, output_rank - 1 - (!side && other_rank > 1));
    int max_rank = MAX(rank, other_rank);
    axis += max_rank - rank;
    return sharding_set_broadcast_operand(query, operands[!side], max_rank, axis) &&
           sharding_set_output_axis(query, axis);
}

bool sharding_propagate_gemm(ShardingQuery *query) {
    const OpContext *context = query->context;
    int side = (int)query->source_operand;
    MATCH(side < 2 && sharding_get_source_rank(query) == 2 && op_get_input(context, !side)->rank == 2);
    if (query->spec.axis != get_contracted_axis(context, side, 2))
        return sharding_set_broadcast_operand(query, 2, 2, side) && sharding_set_output_axis(query, side);
    query->input_axes[!side] = get_contracted_axis(context, !side, 2);
    if (op_has_input(context, 2)) query->input_axes[2] = AXIS_SINGLE_DEVICE;
    return context->code == OP_Gemm && set_partial_result(query, REDUCTION_SUM);
}

bool sharding_propagate_quantized_gemm(ShardingQuery *query) {
    return query->source_operand == 0 && sharding_get_source_rank(query) == 2 &&
           query->spec.axis != get_contracted_axis(query->context, 0, 2) &&
           sharding_set_broadcast_operand(query, 6, 2, 0) && sharding_set_output_axis(query, 0);
}

bool sharding_propagate_first_operand_rows(ShardingQuery *query) {
    return query->source_operand == 0 && query->spec.axis < sharding_get_source_rank(query) - 1 &&
           sharding_keep_axis(query);
}

bool sharding_propagate_contracted_channels(ShardingQuery *query) {
    const OpContext *context = query->context;
    query->input_axes[0] = query->input_axes[1] = 1;
    if (op_has_input(context, 2)) query->input_axes[2] = AXIS_SINGLE_DEVICE;
    return context->code == OP_Conv && op_get_int_attr(context, "group") == 1 &&
           set_partial_result(query, REDUCTION_SUM);
}

// Labels each axis of `term` with its letter or, in the ellipsis, with its negative index from the end of the
// ellipsis. Returns the next term.
static const char *label_axes(const char *term, int rank, int *labels) {
    size_t length = strcspn(term, ",-");
    int ellipsis_rank = rank, axis = 0;
    for (size_t i = 0; i < length; i++) ellipsis_rank -= isalpha((unsigned char)term[i]) != 0;
    for (size_t i = 0; i < length && axis < rank; i++) {
        if (isalpha((unsigned char)term[i])) labels[axis++] = (unsigned char)term[i];
        for (; term[i] == '.' && ellipsis_rank > 0; ellipsis_rank--) labels[axis++] = -ellipsis_rank;
    }
    while (axis < rank) labels[axis++] = 0;
    return term + length + (term[length] != 0);
}

// Sets `*axis` to the axis with `label`, or to AXIS_REPLICATED. Returns false if the label is repeated, as
// for a diagonal.
static bool find_label(const int *labels, int rank, int label, int *axis) {
    *axis = AXIS_REPLICATED;
    for (int i = 0; i < rank; i++) {
        MATCH(labels[i] != label || *axis == AXIS_REPLICATED);
        if (labels[i] == label) *axis = i;
    }
    return true;
}

bool sharding_propagate_einsum(ShardingQuery *query) {
    const OpContext *context = query->context;
    const char *equation = attrs_get_string(context->attrs, "equation", ""), *term = equation;
    const char *arrow = strstr(equation, "->");
    int labels[MAX_RANK], output_rank = sharding_get_first_result(query)->rank;
    MATCH(arrow && output_rank >= 0);
    for (size_t i = 0; i <= query->source_operand; i++)
        term = label_axes(term, op_get_input(context, i)->rank, labels);
    int label = labels[query->spec.axis];
    const Expr *size = op_get_input(context, query->source_operand)->dims[query->spec.axis];
    bool has_equal_sizes = true;
    term = equation;
    for (uint32_t i = 0; i < context->node->operand_count; i++) {
        term = label_axes(term, op_get_input(context, i)->rank, labels);
        MATCH(find_label(labels, op_get_input(context, i)->rank, label, &query->input_axes[i]));
        has_equal_sizes &= query->input_axes[i] == AXIS_REPLICATED ||
                           op_get_input(context, i)->dims[query->input_axes[i]] == size;
    }
    label_axes(arrow + 2, output_rank, labels);
    MATCH(find_label(labels, output_rank, label, query->output_axes));
    return query->output_axes[0] != AXIS_REPLICATED ||
           (has_equal_sizes && set_partial_result(query, REDUCTION_SUM));
}

// With weights or "ignore_index", the divisor of a mean is not the number of rows.
bool sharding_propagate_loss(ShardingQuery *query) {
    const OpContext *context = query->context;
    const char *reduction = op_get_string_attr(context, "reduction");
    MATCH(query->source_operand < 2 && query->spec.axis == 0);
    query->input_axes[0] = query->input_axes[1] = 0;
    sharding_keep_axis(query);
    if (string_equal(reduction, "none")) return true;
    if (string_equal(reduction, "sum")) return set_partial_result(query, REDUCTION_SUM);
    return !op_has_input(context, 2) && !attrs_find(context->attrs, "ignore_index") &&
           set_partial_result(query, REDUCTION_MEAN);
}
