// Adapters of the elementwise operators, the reductions and the other arithmetic.
#include "transforms/opset/conversion.h"

#include <float.h>

// Returns whether the axes after `axis` all have size 1, so that both definitions of Softmax agree.
static bool is_innermost_axis(const AbstractValue *tensor, int64_t axis) {
    int normalized;
    if (axis == -1) return true;
    MATCH(op_normalize_axis(axis, tensor->rank, &normalized));
    for (int i = normalized + 1; i < tensor->rank; i++) MATCH(sym_equals_constant(tensor->dims[i], 1));
    return true;
}

// Before opset 13, the operator covers all axes from "axis" on.
static bool upgrade_softmax(Conversion *conversion) {
    Value *input = opset_get_operand(conversion, 0);
    int64_t axis = opset_get_int(conversion, "axis");
    if (is_innermost_axis(abstract_value_get(input), axis)) {
        opset_set_int(conversion, "axis", axis);
        return true;
    }
    Value *shape = opset_emit_shape(conversion, input);
    node_set_operand(
        conversion->node, 0,
        opset_emit(conversion, OP_Flatten, opset_make_int_attrs(conversion, "axis", axis), VALUES(input)));
    opset_set_int(conversion, "axis", 1);
    opset_append_operator(conversion, 0, abstract_value_get(input)->dtype, 2, OP_Reshape,
                          opset_make_int_attrs(conversion, "allowzero", 1), shape);
    return true;
}

static bool downgrade_softmax(Conversion *conversion) {
    Value *input = opset_get_operand(conversion, 0);
    int64_t axis = opset_get_int(conversion, "axis"), permutation[MAX_RANK];
    if (is_innermost_axis(abstract_value_get(input), axis)) {
        opset_set_int(conversion, "axis", axis);
        return true;
    }
    int rank, normalized;
    TRY(opset_require_rank(conversion, 0, &rank));
    if (!op_normalize_axis(axis, rank, &normalized))
        return opset_refuse(conversion, "the axis is out of range for rank %d", rank);
    for (int i = 0; i < rank; i++)
        permutation[i] = i == normalized ? rank - 1 : i == rank - 1 ? normalized : i;
    const Attrs *swap = opset_make_ints_attrs(conversion, "perm", permutation, rank);
    node_set_operand(conversion->node, 0, opset_emit(conversion, OP_Transpose, swap, VALUES(input)));
    opset_set_int(conversion, "axis", rank - 1);
    opset_append_operator(conversion, 0, abstract_value_get(input)->dtype, rank, OP_Transpose, swap, nullptr);
    return true;
}

static bool remove_noop_with_empty_axes(Conversion *conversion) {
    if (!opset_get_int(conversion, "noop_with_empty_axes")) return true;
    int64_t count =
        opset_get_operand(conversion, 1) ? abstract_value_count_elements(opset_get_input(conversion, 1)) : 0;
    if (count > 0) opset_remove_attr(conversion, "noop_with_empty_axes");
    if (count) return true;
    // Only the reduction is skipped, and not the elementwise operations around it.
    Value *input = opset_get_operand(conversion, 0);
    switch (node_get_opcode(conversion->node)) {
    case OP_ReduceL1:
    case OP_ReduceL2: return opset_replace_node(conversion, OP_Abs, nullptr, VALUES(input));
    case OP_ReduceLogSum: return opset_replace_node(conversion, OP_Log, nullptr, VALUES(input));
    case OP_ReduceSumSquare: return opset_replace_node(conversion, OP_Mul, nullptr, VALUES(input, input));
    default: return opset_replace_node(conversion, OP_Identity, nullptr, VALUES(input));
    }
}

// The last index of an extremum is the first one in the reversed input.
static bool remove_select_last_index(Conversion *conversion) {
    if (!opset_get_int(conversion, "select_last_index")) return true;
    Value *input = opset_get_operand(conversion, 0);
    int64_t axis = opset_get_int(conversion, "axis");
    Value *minus_one = opset_emit_ints(conversion, INTS(-1)),
          *end = opset_emit_ints(conversion, INTS(INT64_MIN)),
          *axes = opset_emit_ints(conversion, INTS(axis));
    Value *sizes = opset_emit_size(conversion, input, axis);
    Value *last = opset_emit(conversion, OP_Add, nullptr, VALUES(sizes, minus_one));
    last = opset_emit(conversion, OP_Squeeze, nullptr, VALUES(last));
    node_set_operand(
        conversion->node, 0,
        opset_emit(conversion, OP_Slice, nullptr, VALUES(input, minus_one, end, axes, minus_one)));
    opset_remove_attr(conversion, "select_last_index");
    Node *epilogue =
        opset_begin_epilogue(conversion, 0, DT_INT64, abstract_value_get_result(conversion->node)->rank);
    opset_finish_epilogue(conversion, epilogue, OP_Sub, nullptr, VALUES(last, conversion->node->outputs));
    return true;
}

// A sorted result is valid where an unsorted one is requested. The smallest floats are the largest negations.
static bool downgrade_top_k(Conversion *conversion) {
    const AbstractValue *input = opset_get_input(conversion, 0);
    if (!opset_get_int(conversion, "largest") && dtype_is_float(input->dtype)) {
        node_set_operand(conversion->node, 0,
                         opset_emit(conversion, OP_Neg, nullptr, VALUES(opset_get_operand(conversion, 0))));
        opset_append_operator(conversion, 0, input->dtype, input->rank, OP_Neg, nullptr, nullptr);
        opset_remove_attr(conversion, "largest");
    }
    opset_remove_attr(conversion, "sorted");
    return true;
}

// An omitted bound of a float is its largest finite value.
static bool replace_clip(Conversion *conversion) {
    DType dtype = opset_get_input(conversion, 0)->dtype;
    double limit = dtype == DT_FLOAT64   ? DBL_MAX
                   : dtype == DT_FLOAT32 ? FLT_MAX
                   : dtype == DT_FLOAT16 ? 65504
                                         : 0;
    Value *result = opset_get_operand(conversion, 0), *low = opset_get_operand(conversion, 1),
          *high = opset_get_operand(conversion, 2);
    if (!low && limit) low = opset_emit_scalar(conversion, dtype, -limit);
    if (!high && limit) high = opset_emit_scalar(conversion, dtype, limit);
    if (low && !high) return opset_replace_node(conversion, OP_Max, nullptr, VALUES(result, low));
    if (low) result = opset_emit(conversion, OP_Max, nullptr, VALUES(result, low));
    return high ? opset_replace_node(conversion, OP_Min, nullptr, VALUES(result, high))
                : opset_replace_node(conversion, OP_Identity, nullptr, VALUES(result));
}

// Before opset 12, ONNX Runtime has Clip only for the dtypes that float32 can represent.
static bool downgrade_clip_dtype(Conversion *conversion) {
    DType dtype = opset_get_input(conversion, 0)->dtype;
    return !dtype || dtype_can_represent(DT_FLOAT32, dtype) || replace_clip(conversion);
}

// The attributes of the older version are constants, and ONNX Runtime requires them to be ordered.
static bool downgrade_clip_bounds(Conversion *conversion) {
    double bounds[] = {-FLT_MAX, FLT_MAX};
    for (size_t i = 0; i < COUNT_OF(bounds); i++)
        if (opset_get_operand(conversion, i + 1) &&
            !abstract_value_get_scalar(conversion->rewriter->analysis, opset_get_input(conversion, i + 1),
                                       &bounds[i]))
            return replace_clip(conversion);
    return bounds[0] <= bounds[1] || replace_clip(conversion);
}

// The default bounds are those of float32 before opset 11, and those of the input's dtype from then on.
static bool upgrade_clip(Conversion *conversion) {
    if (opset_get_input(conversion, 0)->dtype != DT_FLOAT64) return true;
    Node *node = conversion->node;
    node_set_attr(node,
                  attr_from_float(conversion->arena, "min", attrs_get_float(node->attrs, "min", -FLT_MAX)));
    node_set_attr(node,
                  attr_from_float(conversion->arena, "max", attrs_get_float(node->attrs, "max", FLT_MAX)));
    return true;
}

// No float can represent int64, so Max and Min become comparisons. ONNX Runtime has no Where for uint64, so
// that selects among the same bits as int64.
static bool replace_integer_extremum(Conversion *conversion) {
    Node *node = conversion->node;
    DType dtype = opset_get_input(conversion, 0)->dtype;
    if (dtype != DT_INT64 && dtype != DT_UINT64) return true;
    OpCode comparison = node_get_opcode(node) == OP_Max ? OP_Greater : OP_Less;
    Value *result = node_get_operand(node, 0);
    for (uint32_t i = 1; i < node->operand_count; i++) {
        Value *next = node_get_operand(node, i);
        Value *is_better = opset_emit(conversion, comparison, nullptr, VALUES(next, result));
        next = opset_emit_cast(conversion, next, DT_INT64);
        result = opset_emit_cast(conversion, result, DT_INT64);
        if (i + 1 == node->operand_count && dtype == DT_INT64)
            return opset_replace_node(conversion, OP_Where, nullptr, VALUES(is_better, next, result));
        result = opset_emit_cast(
            conversion, opset_emit(conversion, OP_Where, nullptr, VALUES(is_better, next, result)), dtype);
    }
    return opset_replace_node(conversion, OP_Identity, nullptr, VALUES(result));
}

static bool replace_integer_relu(Conversion *conversion) {
    if (opset_get_input(conversion, 0)->dtype != DT_INT64) return true;
    Value *zero = opset_emit_scalar(conversion, DT_INT64, 0);
    return opset_replace_node(conversion, OP_Max, nullptr, VALUES(opset_get_operand(conversion, 0), zero));
}

// Before opset 8, the inputs must have one shape. Subtracting +0 broadcasts a value and keeps its bits.
static bool broadcast_inputs(Conversion *conversion) {
    Node *node = conversion->node;
    const AbstractValue *result = abstract_value_get_result(node);
    int64_t sizes[MAX_RANK];
    Value *zeros = nullptr;
    for (uint32_t i = 0; i < node->operand_count && node->operand_count > 1; i++) {
        if (abstract_value_has_same_shape(opset_get_input(conversion, i), result)) continue;
        if (!dtype_is_numeric(result->dtype) || !abstract_value_get_static_sizes(result, sizes))
            return opset_refuse(conversion, "broadcasting to a shape that is not static needs opset 8");
        if (!zeros) {
            int64_t ones[MAX_RANK];
            for (int axis = 0; axis < result->rank; axis++) ones[axis] = 1;
            Value *zero = opset_emit_constant(conversion, result->dtype, result->rank, ones, &(int64_t){});
            Value *repeats = opset_emit_ints(conversion, sizes, result->rank);
            zeros = opset_emit(conversion, OP_Tile, nullptr, VALUES(zero, repeats));
        }
        node_set_operand(node, i,
                         opset_emit(conversion, OP_Sub, nullptr, VALUES(node_get_operand(node, i), zeros)));
    }
    return true;
}

// Before opset 12, the base and the exponent are floats of one dtype.
static bool unify_pow_dtypes(Conversion *conversion) {
    const AbstractValue *exponent = opset_get_input(conversion, 1);
    DType dtype = opset_get_input(conversion, 0)->dtype;
    if (!dtype || !exponent->dtype || (dtype == exponent->dtype && dtype_is_float(dtype))) return true;
    if (dtype == DT_INT64) return opset_refuse(conversion, "a base of dtype int64 needs opset 12");
    double value;
    bool is_small_integer = abstract_value_get_scalar(conversion->rewriter->analysis, exponent, &value) &&
                            value >= -256 && value <= 256 && value == (int)value;
    if (!dtype_is_float(dtype) || !(is_small_integer || dtype_can_represent(dtype, exponent->dtype))) {
        if (dtype != DT_FLOAT64) opset_append_cast(conversion, 0, DT_FLOAT64);
        dtype = DT_FLOAT64;
    }
    for (size_t i = 0; i < 2; i++)
        node_set_operand(conversion->node, i,
                         opset_emit_cast(conversion, opset_get_operand(conversion, i), dtype));
    return true;
}

// Two floats are equal if neither is less than the other, and neither is NaN.
static bool replace_float_equality(Conversion *conversion) {
    if (!dtype_is_float(opset_get_input(conversion, 0)->dtype)) return true;
    Value *differs[2];
    for (size_t i = 0; i < 2; i++) {
        Value *left = opset_get_operand(conversion, i), *right = opset_get_operand(conversion, 1 - i);
        Value *is_less = opset_emit(conversion, OP_Less, nullptr, VALUES(left, right));
        Value *is_nan = opset_emit(conversion, OP_IsNaN, nullptr, VALUES(left));
        differs[i] = opset_emit(conversion, OP_Or, nullptr, VALUES(is_less, is_nan));
    }
    Value *is_unequal = opset_emit(conversion, OP_Or, nullptr, differs, 2);
    return opset_replace_node(conversion, OP_Not, nullptr, VALUES(is_unequal));
}

static bool add_gemm_bias(Conversion *conversion) {
    DType dtype = abstract_value_get_result(conversion->node)->dtype;
    if (opset_get_operand(conversion, 2)) return true;
    if (!dtype_is_numeric(dtype)) return opset_refuse(conversion, "the dtype for the input \"C\" is unknown");
    node_set_operand(conversion->node, 2, opset_emit_scalar(conversion, dtype, 0));
    opset_remove_attr(conversion, "beta");
    return true;
}

// The default axis is 1 before opset 20, and -2 from then on.
static bool upgrade_dft(Conversion *conversion) {
    opset_set_int(conversion, "axis", opset_get_int(conversion, "axis"));
    return true;
}

static bool downgrade_dft(Conversion *conversion) {
    int rank = opset_get_input(conversion, 0)->rank;
    if (!opset_get_operand(conversion, 2))
        node_set_operand(conversion->node, 2, opset_emit_scalar(conversion, DT_INT64, MAX(rank, 0) - 2));
    return true;
}

// "stash_type" concerns only the 16-bit floats.
static bool remove_range_stash_type(Conversion *conversion) {
    DType dtype = opset_get_input(conversion, 0)->dtype;
    if (dtype && dtype != DT_FLOAT16 && dtype != DT_BFLOAT16) opset_remove_attr(conversion, "stash_type");
    return true;
}

// "saturate" concerns only the 8-bit floats, which the check of the types refuses before opset 19.
static bool remove_saturate(Conversion *conversion) {
    opset_remove_attr(conversion, "saturate");
    return true;
}

// "round_mode" concerns only float8e8m0, which the check of the types refuses before opset 24.
static bool convert_cast_rounding(Conversion *conversion) {
    DType dtype = abstract_value_get_result(conversion->node)->dtype;
    if ((dtype == DT_FLOAT8E4M3FNUZ || dtype == DT_FLOAT8E5M2FNUZ) && opset_get_int(conversion, "saturate"))
        return opset_refuse(conversion, "a saturating cast of infinity to %s gives NaN only before opset 24",
                            dtype_get_name(dtype));
    opset_remove_attr(conversion, "round_mode");
    return true;
}

const Adapter opset_math_adapters[] = {
    {OPS(OP_Max, OP_Mean, OP_Min, OP_Sum), 8, "broadcast-inputs", .downgrade = broadcast_inputs},
    {OPS(OP_Clip), 11, "convert-clip", upgrade_clip, downgrade_clip_bounds},
    {OPS(OP_Equal), 11, "convert-equal", .downgrade = replace_float_equality},
    {OPS(OP_Gemm), 11, "convert-gemm", .downgrade = add_gemm_bias},
    {OPS(OP_TopK), 11, "convert-top-k", .downgrade = downgrade_top_k},
    {OPS(OP_ArgMax, OP_ArgMin), 12, "convert-arg-extremum", .downgrade = remove_select_last_index},
    {OPS(OP_Clip), 12, "convert-clip", .downgrade = downgrade_clip_dtype},
    {OPS(OP_Max, OP_Min), 12, "convert-extremum", .downgrade = replace_integer_extremum},
    {OPS(OP_Pow), 12, "convert-pow", .downgrade = unify_pow_dtypes},
    {OPS(OP_Hardmax, OP_LogSoftmax, OP_Softmax), 13, "convert-softmax", upgrade_softmax, downgrade_softmax},
    {OPS(OP_ReduceSum), 13, "convert-reduction", .downgrade = remove_noop_with_empty_axes},
    {OPS(OP_Relu), 14, "convert-relu", .downgrade = replace_integer_relu},
    {OPS(OP_ReduceL1, OP_ReduceL2, OP_ReduceLogSum, OP_ReduceLogSumExp, OP_ReduceMax, OP_ReduceMean,
         OP_ReduceMin, OP_ReduceProd, OP_ReduceSumSquare),
     18, "convert-reduction", .downgrade = remove_noop_with_empty_axes},
    {OPS(OP_Cast, OP_CastLike, OP_QuantizeLinear), 19, "convert-cast", .downgrade = remove_saturate},
    {OPS(OP_DFT), 20, "convert-dft", upgrade_dft, downgrade_dft},
    {OPS(OP_Cast, OP_CastLike), 24, "convert-cast", convert_cast_rounding, convert_cast_rounding},
    {OPS(OP_Range), 27, "convert-range", .downgrade = remove_range_stash_type},
    {},
};
