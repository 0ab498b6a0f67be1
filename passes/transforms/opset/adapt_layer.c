// Adapters of the normalizations, Dropout, the recurrent operators, Scan, quantization and Attention.
#include "transforms/opset/conversion.h"

// With "spatial" 0, every element of an example has its own statistics, as a channel has.
static bool remove_spatial(Conversion *conversion) {
    Node *node = conversion->node;
    if (opset_get_int(conversion, "spatial")) return true;
    if (node->output_count > 1)
        return opset_refuse(conversion, "training with \"spatial\" 0 needs opset 8 or less");
    Value *input = node_get_operand(node, 0), *shape = opset_emit_shape(conversion, input),
          *flat_shape = opset_emit_ints(conversion, INTS(-1));
    node_set_operand(node, 0, opset_emit(conversion, OP_Flatten, nullptr, VALUES(input)));
    for (uint32_t i = 1; i < node->operand_count; i++)
        node_set_operand(
            node, i,
            opset_emit(conversion, OP_Reshape, nullptr, VALUES(node_get_operand(node, i), flat_shape)));
    opset_remove_attr(conversion, "spatial");
    opset_append_operator(conversion, 0, abstract_value_get(input)->dtype, 2, OP_Reshape, nullptr, shape);
    return true;
}

// Before opset 14, the presence of the statistics among the outputs selects training.
static bool add_training_mode(Conversion *conversion) {
    Node *node = conversion->node;
    uint32_t count = node->output_count;
    while (count > 1 && !node->outputs[count - 1].name->size) count--;
    if (count == 1) {
        if (node->output_count > 1) node_set_output_count(node, 1);
        return true;
    }
    if (count < 3) return opset_refuse(conversion, "training needs 3 outputs from opset 14 on, and it has 2");
    for (uint32_t i = 3; i < count; i++)
        if (node->outputs[i].uses)
            return opset_refuse(conversion, "opset 14 has no equivalent of output %u", i);
    opset_set_int(conversion, "training_mode", 1);
    return true;
}

static bool convert_mean_variance_axes(Conversion *conversion) {
    if (opset_get_int(conversion, "across_channels")) opset_set_ints(conversion, "axes", INTS(0, 1, 2, 3));
    opset_remove_attr(conversion, "across_channels");
    return true;
}

// The scale and the bias have an element per group in opset 18, and per channel from opset 21 on.
static bool expand_group_parameters(Conversion *conversion) {
    int64_t group_count = opset_get_int(conversion, "num_groups");
    if (group_count < 1) return opset_refuse(conversion, "\"num_groups\" is not positive");
    Value *channels = opset_emit_size(conversion, opset_get_operand(conversion, 0), 1);
    Value *groups = opset_emit_ints(conversion, INTS(group_count)),
          *column_shape = opset_emit_ints(conversion, INTS(-1, 1)),
          *flat_shape = opset_emit_ints(conversion, INTS(-1));
    Value *group_size = opset_emit(conversion, OP_Div, nullptr, VALUES(channels, groups));
    for (size_t i = 1; i <= 2; i++) {
        Value *values = opset_emit(conversion, OP_Reshape, nullptr,
                                   VALUES(opset_get_operand(conversion, i), column_shape));
        values = opset_emit(conversion, OP_Expand, nullptr, VALUES(values, group_size));
        node_set_operand(conversion->node, i,
                         opset_emit(conversion, OP_Reshape, nullptr, VALUES(values, flat_shape)));
    }
    if (opset_get_input(conversion, 0)->dtype == DT_FLOAT64)
        opset_set_int(conversion, "stash_type", DT_FLOAT64);
    return true;
}

// ONNX has deprecated the version of opset 18, so the operator is decomposed instead.
static bool refuse_group_normalization(Conversion *conversion) {
    return opset_refuse(conversion, "a scale per channel needs opset 21");
}

// Before opset 12, the mask outside training is unspecified.
static bool remove_unspecified_mask(Conversion *conversion) {
    if (!rewrite_has_only_first_output_used(conversion->node))
        return opset_refuse(conversion, "the mask is used, and its value is unspecified before opset 12");
    if (conversion->node->output_count > 1) node_set_output_count(conversion->node, 1);
    return true;
}

static bool remove_dropout_training(Conversion *conversion) {
    Node *node = conversion->node;
    Rewriter *rewriter = conversion->rewriter;
    if (node_get_operand(node, 2) && !rewriter_is_splat_constant(rewriter, node_get_operand(node, 2), 0) &&
        !rewriter_is_splat_constant(rewriter, node_get_operand(node, 1), 0))
        return opset_refuse(conversion, "a \"training_mode\" that may be true needs opset 12");
    if (!rewrite_has_only_first_output_used(node)) {
        Value *shape = opset_emit_shape(conversion, node_get_operand(node, 0));
        Value *is_kept = opset_emit_scalar(conversion, DT_BOOL, 1);
        opset_finish_epilogue(conversion, opset_begin_epilogue(conversion, 1, DT_BOOL, -1), OP_Expand,
                              nullptr, VALUES(is_kept, shape));
    }
    if (node->output_count > 1) node_set_output_count(node, 1);
    opset_remove_operand(conversion, 2);
    if (!opset_get_input(conversion, 1)->literal || opset_get_input(conversion, 1)->dtype != DT_FLOAT32)
        opset_remove_operand(conversion, 1);
    opset_remove_attr(conversion, "seed");
    return true;
}

// With "layout" 1, the batch axis of the input, the states and the outputs comes first.
static bool remove_recurrent_layout(Conversion *conversion) {
    enum { INITIAL_H = 5, INITIAL_C };
    Node *node = conversion->node;
    if (!opset_get_int(conversion, "layout")) return true;
    DType dtype = opset_get_input(conversion, 0)->dtype;
    const Attrs *swap = opset_make_ints_attrs(conversion, "perm", INTS(1, 0, 2));
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i) && (!i || i == INITIAL_H || i == INITIAL_C))
            node_set_operand(node, i,
                             opset_emit(conversion, OP_Transpose, swap, VALUES(node_get_operand(node, i))));
    for (uint32_t i = 0; i < node->output_count; i++)
        if (node->outputs[i].name->size)
            opset_append_operator(conversion, i, dtype, i ? 3 : 4, OP_Transpose,
                                  i ? swap : opset_make_ints_attrs(conversion, "perm", INTS(2, 0, 1, 3)),
                                  nullptr);
    opset_remove_attr(conversion, "layout");
    return true;
}

static void rename_attr(Conversion *conversion, const char *old_name, const char *new_name) {
    const Attr *attr = attrs_find(conversion->node->attrs, old_name);
    if (!attr) return;
    Attr renamed = *attr;
    renamed.name = new_name;
    opset_remove_attr(conversion, old_name);
    node_set_attr(conversion->node, renamed);
}

// In opset 8, a Scan has the input "sequence_lens" first, and a batch axis on every other input and output.
static void convert_scan_operands(Conversion *conversion, bool is_upgrade) {
    Node *node = conversion->node;
    Value *axes = opset_emit_ints(conversion, INTS(0));
    Values operands = {};
    if (!is_upgrade) PUSH(conversion->rewriter->scratch, operands, nullptr);
    for (uint32_t i = is_upgrade; i < node->operand_count; i++) {
        Value *operand = opset_emit(conversion, is_upgrade ? OP_Squeeze : OP_Unsqueeze, nullptr,
                                    VALUES(node_get_operand(node, i), axes));
        PUSH(conversion->rewriter->scratch, operands, operand);
    }
    node_set_operands(node, operands.items, operands.count);
    for (uint32_t i = 0; i < node->output_count; i++)
        if (node->outputs[i].name->size)
            opset_append_operator(conversion, i, abstract_value_get(&node->outputs[i])->dtype, -1,
                                  is_upgrade ? OP_Unsqueeze : OP_Squeeze, nullptr, axes);
}

static bool remove_scan_batch(Conversion *conversion) {
    if (opset_get_operand(conversion, 0) ||
        !sym_equals_constant(abstract_value_get_dim(opset_get_input(conversion, 1), 0), 1))
        return opset_refuse(conversion, "\"sequence_lens\", or a batch size other than 1, needs opset 8");
    convert_scan_operands(conversion, true);
    rename_attr(conversion, "directions", "scan_input_directions");
    return true;
}

static bool add_scan_batch(Conversion *conversion) {
    static const char *const names[] = {"scan_input_axes", "scan_output_axes", "scan_output_directions"};
    if (conversion->target_opset < 8) return opset_refuse(conversion, "Scan needs opset 8");
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const Attr *attr = attrs_find_list(conversion->node->attrs, names[i], ATTR_INT);
        for (size_t j = 0; attr && j < attr->count; j++)
            if (attr->ints[j]) return opset_refuse(conversion, "\"%s\" other than 0 need opset 9", names[i]);
    }
    for (size_t i = 0; i < COUNT_OF(names); i++) opset_remove_attr(conversion, names[i]);
    convert_scan_operands(conversion, false);
    rename_attr(conversion, "scan_input_directions", "directions");
    return true;
}

// Computes a DequantizeLinear with a scale per axis as (x - zero_point) * scale.
static bool replace_dequantization(Conversion *conversion, int rank, int axis) {
    int64_t sizes[MAX_RANK];
    for (int i = axis; i < rank; i++) sizes[i - axis] = i == axis ? -1 : 1;
    Value *shape = opset_emit_ints(conversion, sizes, rank - axis);
    Value *values = opset_emit_cast(conversion, opset_get_operand(conversion, 0), DT_FLOAT32);
    if (opset_get_operand(conversion, 2)) {
        Value *zero_point = opset_emit_cast(conversion, opset_get_operand(conversion, 2), DT_FLOAT32);
        zero_point = opset_emit(conversion, OP_Reshape, nullptr, VALUES(zero_point, shape));
        values = opset_emit(conversion, OP_Sub, nullptr, VALUES(values, zero_point));
    }
    Value *scale =
        opset_emit(conversion, OP_Reshape, nullptr, VALUES(opset_get_operand(conversion, 1), shape));
    return opset_replace_node(conversion, OP_Mul, nullptr, VALUES(values, scale));
}

static bool remove_quantization_axis(Conversion *conversion) {
    const AbstractValue *scale = opset_get_input(conversion, 1);
    if (abstract_value_count_elements(scale) == 1) {
        opset_remove_attr(conversion, "axis");
        return true;
    }
    int rank = opset_get_input(conversion, 0)->rank, axis;
    if (node_get_opcode(conversion->node) == OP_DequantizeLinear && scale->dtype == DT_FLOAT32 &&
        scale->rank == 1 && op_normalize_axis(opset_get_int(conversion, "axis"), rank, &axis))
        return replace_dequantization(conversion, rank, axis);
    return opset_refuse(conversion, "a scale that may have more than one element needs opset 13");
}

// Before opset 21, only the zero point gives the dtype of the output.
static bool replace_output_dtype(Conversion *conversion) {
    DType dtype = dtype_from_number(opset_get_int(conversion, "output_dtype"));
    if (opset_get_int(conversion, "block_size")) return true;
    if (dtype == DT_INT8 && !opset_get_operand(conversion, 2)) {
        Value *shape = opset_emit_shape(conversion, opset_get_operand(conversion, 1));
        Value *zero = opset_emit_scalar(conversion, dtype, 0);
        node_set_operand(conversion->node, 2,
                         opset_emit(conversion, OP_Expand, nullptr, VALUES(zero, shape)));
    }
    if (dtype == DT_UINT8 || opset_get_operand(conversion, 2)) opset_remove_attr(conversion, "output_dtype");
    return true;
}

// Before opset 23, the arithmetic has the dtype of the scale.
static bool remove_arithmetic_dtype(Conversion *conversion) {
    const char *name = node_get_opcode(conversion->node) == OP_QuantizeLinear ? "precision" : "output_dtype";
    if (opset_get_int(conversion, name) == opset_get_input(conversion, 1)->dtype)
        opset_remove_attr(conversion, name);
    return true;
}

// From opset 24 on, a mask that is shorter than the keys is padded.
static bool check_attention_mask(Conversion *conversion) {
    enum { KEY = 1, MASK = 3, PAST_KEY };
    if (!opset_get_operand(conversion, MASK)) return true;
    const Expr *length = abstract_value_get_dim(opset_get_input(conversion, KEY), -2);
    if (opset_get_operand(conversion, PAST_KEY))
        length = sym_add(conversion->rewriter->analysis->symbols, length,
                         abstract_value_get_dim(opset_get_input(conversion, PAST_KEY), -2));
    return (length && length == abstract_value_get_dim(opset_get_input(conversion, MASK), -1)) ||
           opset_refuse(conversion, "a mask that may be shorter than the keys needs opset 24");
}

const Adapter opset_layer_adapters[] = {
    {OPS(OP_BatchNormalization), 9, "convert-batch-normalization", .upgrade = remove_spatial},
    {OPS(OP_MeanVarianceNormalization), 9, "convert-mean-variance", .upgrade = convert_mean_variance_axes},
    {OPS(OP_Scan), 9, "convert-scan", remove_scan_batch, add_scan_batch},
    {OPS(OP_Dropout), 10, "convert-dropout", remove_unspecified_mask, remove_unspecified_mask},
    {OPS(OP_Dropout), 12, "convert-dropout", remove_unspecified_mask, remove_dropout_training},
    {OPS(OP_DequantizeLinear, OP_QuantizeLinear), 13, "convert-quantization",
     .downgrade = remove_quantization_axis},
    {OPS(OP_BatchNormalization), 14, "convert-batch-normalization", .upgrade = add_training_mode},
    {OPS(OP_GRU, OP_LSTM, OP_RNN), 14, "convert-recurrent-layout", .downgrade = remove_recurrent_layout},
    {OPS(OP_GroupNormalization), 21, "convert-group-normalization", expand_group_parameters,
     refuse_group_normalization},
    {OPS(OP_QuantizeLinear), 21, "convert-quantization", .downgrade = replace_output_dtype},
    {OPS(OP_DequantizeLinear, OP_QuantizeLinear), 23, "convert-quantization",
     .downgrade = remove_arithmetic_dtype},
    {OPS(OP_Attention), 24, "convert-attention", .downgrade = check_attention_mask},
    {},
};
