// Factors of the operators whose weights have companions, such as scales, zero points and biases, and of
// table lookups. Quantised weights are divided only between blocks.
#include "ir/schema/schema.h"
#include "ops/sharding/factor_builder.h"

static void add_lookup_factor(FactorBuilder *builder) {
    const OpContext *context = builder->context;
    const AbstractValue *table = op_get_input(context, 0), *indices = op_get_input(context, 1);
    bool is_summable = table->dtype == DT_FLOAT32 || table->dtype == DT_FLOAT64 ||
                       table->dtype == DT_FLOAT16 || table->dtype == DT_BFLOAT16 || table->dtype == DT_INT8 ||
                       table->dtype == DT_UINT8;
    int axis;
    if (table->rank != 2 || indices->rank < 0 || !indices->dtype || !is_summable ||
        !op_read_axis(context, table->rank, &axis) || axis != 0)
        return;
    factor_begin(builder, factor_get_input_size(builder, 0, 0));
    builder->factor->kind = FACTOR_LOOKUP;
    factor_set_input(builder, 0, 0, 0);
    factor_end(builder);
}

static void add_quantization_factor(FactorBuilder *builder, int axis, int scale_axis) {
    const OpContext *context = builder->context;
    int64_t size = factor_get_input_size(builder, 0, axis),
            block_size = attrs_get_int(context->attrs, "block_size", 0);
    bool is_blocked_axis = block_size > 0 && axis == scale_axis;
    if (size < 2 || (!block_size && axis != scale_axis) || (is_blocked_axis && size % block_size)) return;
    factor_begin(builder, is_blocked_axis ? size / block_size : size);
    int elements = is_blocked_axis ? factor_add_multiple(builder, 0, block_size) : 0;
    factor_set_input(builder, 0, axis, elements);
    factor_set_output(builder, 0, axis, elements);
    for (size_t i = 1; i < 3; i++) factor_set_input(builder, i, block_size ? axis : 0, 0);
    factor_end(builder);
}

// The ShardingRule covers the axes along which the scale is constant.
static void add_quantization_factors(FactorBuilder *builder) {
    const OpContext *context = builder->context;
    int rank = op_get_input(context, 0)->rank, scale_axis;
    if (abstract_value_count_elements(op_get_input(context, 1)) < 2 ||
        !op_normalize_axis(schema_get_int(OP_QuantizeLinear, NEWEST_KNOWN_OPSET, context->attrs, "axis"),
                           rank, &scale_axis))
        return;
    for (int axis = 0; axis < rank; axis++) add_quantization_factor(builder, axis, scale_axis);
}

// `roles` has a character for each operand: 'a' for the left matrix, 'w' for the weights, 'c' for a value for
// each column or for all, 'b' for a bias, and '-' for a scalar.
static void add_product_factors(FactorBuilder *builder, const char *roles, bool is_contractible) {
    const OpContext *context = builder->context;
    size_t weights = (size_t)(strchr(roles, 'w') - roles), operand_count = context->node->operand_count;
    if (op_get_input(context, weights)->rank != 2 || operand_count > strlen(roles)) return;
    int column_axis = !attrs_get_int(context->attrs, "transB", 0);
    factor_begin(builder, factor_get_input_size(builder, weights, column_axis));
    factor_set_input(builder, weights, column_axis, 0);
    factor_set_output(builder, 0, -1, 0);
    for (size_t i = 0; i < operand_count; i++)
        if (roles[i] == 'c' || roles[i] == 'b') factor_set_broadcast_input(builder, i, -1, 0);
    factor_end(builder);
    if (!is_contractible) return;
    factor_begin(builder, factor_get_input_size(builder, weights, 0));
    builder->factor->kind = FACTOR_CONTRACTION;
    factor_set_input(builder, 0, -1, 0);
    factor_set_input(builder, weights, 0, 0);
    for (size_t i = 0; i < operand_count; i++)
        if (roles[i] == 'b') builder->factor->inputs[i].axis = AXIS_SINGLE_DEVICE;
    factor_end(builder);
}

// The operands of MatMulNBits.
enum { NBITS_WEIGHTS = 1, NBITS_SCALES, NBITS_ZERO_POINTS, NBITS_GROUP_INDICES, NBITS_BIAS };

static void add_nbits_column_factor(FactorBuilder *builder, int64_t column_count) {
    factor_begin(builder, column_count);
    if (!builder->is_valid) return;
    for (size_t i = NBITS_WEIGHTS; i <= NBITS_ZERO_POINTS; i++) {
        if (!op_has_input(builder->context, i)) continue;
        // A flat operand has several entries for each column.
        int64_t entry_count = factor_get_input_size(builder, i, 0) / column_count;
        factor_set_input(builder, i, 0, factor_add_multiple(builder, 0, entry_count));
    }
    factor_set_input(builder, NBITS_BIAS, 0, 0);
    factor_set_output(builder, 0, -1, 0);
    factor_patch_attribute(builder, "N", 0, 0);
    factor_end(builder);
}

// Shards the entries of each column of `operand`, whose shape is [columns, entries] or flat.
static void set_nbits_block_input(FactorBuilder *builder, size_t operand, int64_t column_count,
                                  int dimension) {
    if (op_get_input(builder->context, operand)->rank != 1) {
        factor_set_input(builder, operand, 1, dimension);
        return;
    }
    builder->is_valid &=
        factor_get_input_size(builder, operand, 0) == column_count * builder->factor->sizes.items[dimension];
    builder->factor->inputs[operand] = (FactorPort){.axis = 0, .dimension = dimension, .outer = column_count};
}

static void add_nbits_block_factor(FactorBuilder *builder, int64_t column_count) {
    const OpContext *context = builder->context;
    int64_t block_size = op_get_int_attr(context, "block_size"), row_count = op_get_int_attr(context, "K"),
            bit_count = op_get_int_attr(context, "bits");
    if (block_size < 1 || row_count % block_size || bit_count < 1 || 8 % bit_count ||
        op_has_input(context, NBITS_GROUP_INDICES) || op_get_input(context, NBITS_WEIGHTS)->rank != 3)
        return;
    // Zero points of dtype uint8 are packed, and their bytes are not divided.
    int64_t blocks_per_unit = op_get_input(context, NBITS_ZERO_POINTS)->dtype == DT_UINT8 ? 8 / bit_count : 1;
    if (row_count / block_size % blocks_per_unit) return;
    factor_begin(builder, row_count / block_size / blocks_per_unit);
    builder->factor->kind = FACTOR_CONTRACTION;
    int blocks = factor_add_multiple(builder, 0, blocks_per_unit),
        rows = factor_add_multiple(builder, blocks, block_size);
    factor_set_input(builder, 0, -1, rows);
    factor_set_input(builder, NBITS_WEIGHTS, 1, blocks);
    set_nbits_block_input(builder, NBITS_SCALES, column_count, blocks);
    set_nbits_block_input(builder, NBITS_ZERO_POINTS, column_count, 0);
    if (op_has_input(context, NBITS_BIAS)) builder->factor->inputs[NBITS_BIAS].axis = AXIS_SINGLE_DEVICE;
    factor_patch_attribute(builder, "K", 0, rows);
    factor_end(builder);
}

static void add_nbits_factors(FactorBuilder *builder) {
    int64_t column_count = factor_get_input_size(builder, NBITS_WEIGHTS, 0);
    if (column_count < 1 || column_count != op_get_int_attr(builder->context, "N")) return;
    add_nbits_column_factor(builder, column_count);
    add_nbits_block_factor(builder, column_count);
}

static void add_filter_factor(FactorBuilder *builder) {
    if (op_get_int_attr(builder->context, "group") != 1) return;
    factor_begin(builder, factor_get_input_size(builder, 1, 0));
    factor_set_input(builder, 1, 0, 0);
    if (builder->context->code == OP_Conv)
        factor_set_input(builder, 2, 0, 0);
    else
        factor_set_broadcast_input(builder, 3, 0, 0);
    factor_set_output(builder, 0, 1, 0);
    factor_end(builder);
}

bool factor_add_weight_factors(FactorBuilder *builder) {
    switch (builder->context->code) {
    case OP_Gather: add_lookup_factor(builder); return false;
    case OP_QuantizeLinear:
    case OP_DequantizeLinear:
    case MS_QuantizeLinear:
    case MS_DequantizeLinear: add_quantization_factors(builder); return false;
    case OP_MatMulInteger: add_product_factors(builder, "aw-c", true); return false;
    case OP_QLinearMatMul: add_product_factors(builder, "a--wcc--", false); return false;
    case MS_MatMulIntegerToFloat: add_product_factors(builder, "aw-c-cb", true); return false;
    case MS_DynamicQuantizeMatMul: add_product_factors(builder, "awccb", false); return false;
    case MS_QGemm: add_product_factors(builder, "a--wccb--", false); return false;
    case MS_MatMulNBits: add_nbits_factors(builder); return false;
    case OP_Conv:
    case OP_ConvInteger: add_filter_factor(builder); return true;
    default: return false;
    }
}
