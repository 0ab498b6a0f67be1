#include "ops/graphengine/equivalent.h"

#include "base/json_read.h"

void ge_equivalent_set_ints(GeEquivalent *equivalent, const char *name, const int64_t *values, size_t count) {
    equivalent->attrs = attrs_set(equivalent->arena, equivalent->attrs,
                                  attr_from_ints(equivalent->arena, name, values, count));
}

static void set_int(GeEquivalent *equivalent, const char *name, int64_t value) {
    equivalent->attrs =
        attrs_set(equivalent->arena, equivalent->attrs, attr_from_int(equivalent->arena, name, value));
}

bool ge_equivalent_read_images(GeEquivalent *equivalent) {
    const Node *node = equivalent->node;
    const char *format = attrs_get_string(node->attrs, "data_format", "");
    GeDescriptor input = ge_descriptor_read_input(node, equivalent->data_operand),
                 output = ge_descriptor_read_output(node);
    return ge_tensor_read_image(&input, format, equivalent->inputs) &&
           ge_tensor_read_image(&output, format, &equivalent->output) &&
           equivalent->inputs->rank == equivalent->output.rank;
}

// Reads the first `count` operands and the output with their axes in the original order.
static bool read_original_tensors(GeEquivalent *equivalent, uint32_t count) {
    MATCH(count <= equivalent->node->operand_count);
    equivalent->input_count = count;
    for (uint32_t i = 0; i < count; i++) {
        GeDescriptor input = ge_descriptor_read_input(equivalent->node, i);
        MATCH(ge_tensor_read_original(&input, &equivalent->inputs[i]));
    }
    GeDescriptor output = ge_descriptor_read_output(equivalent->node);
    return ge_tensor_read_original(&output, &equivalent->output);
}

// Reads every port as it is stored, and sets `is_shardable` to whether their axes correspond.
static bool read_stored_tensors(GeEquivalent *equivalent) {
    GeDescriptor output = ge_descriptor_read_output(equivalent->node);
    equivalent->input_count = equivalent->node->operand_count;
    for (uint32_t i = 0; i < equivalent->input_count; i++) {
        GeDescriptor input = ge_descriptor_read_input(equivalent->node, i);
        MATCH(ge_tensor_read_stored(&input, &equivalent->inputs[i]));
        bool has_same_layout = string_equal(input.layout, output.layout) && input.rank == output.rank;
        equivalent->is_shardable &= has_same_layout || ge_descriptor_count_elements(&input) == 1 ||
                                    (input.kind == GE_LAYOUT_PLAIN && output.kind == GE_LAYOUT_PLAIN);
    }
    return ge_tensor_read_stored(&output, &equivalent->output);
}

// A tile is never split.
static void replicate_tile_axes(GeEquivalent *equivalent) {
    GeDescriptor output = ge_descriptor_read_output(equivalent->node);
    GeTensor *tensor = &equivalent->output;
    if (output.kind == GE_LAYOUT_NC1HWC0) ge_tensor_replicate_axes(tensor, 4);
    if (output.kind == GE_LAYOUT_FRACTAL_NZ) ge_tensor_replicate_axes(tensor, tensor->rank - 2);
    if (output.kind == GE_LAYOUT_OTHER) ge_tensor_replicate_axes(tensor, 0);
}

// Returns whether the output has the broadcast shape of the operands, apart from `ignored_axis`.
static bool has_broadcast_shape(const GeEquivalent *equivalent, int ignored_axis) {
    const GeTensor *output = &equivalent->output;
    bool is_attained[GE_MAX_RANK] = {};
    int max_rank = 0;
    for (uint32_t i = 0; i < equivalent->input_count; i++) {
        const GeTensor *input = &equivalent->inputs[i];
        MATCH(input->rank <= output->rank && (ignored_axis < 0 || input->rank == output->rank));
        max_rank = MAX(max_rank, input->rank);
        for (int axis = output->rank - input->rank, j = 0; j < input->rank; axis++, j++) {
            bool is_equal = input->sizes[j] == output->sizes[axis] || axis == ignored_axis;
            MATCH(is_equal || (input->sizes[j] == 1 && ignored_axis < 0));
            is_attained[axis] |= is_equal;
        }
    }
    for (int axis = 0; axis < output->rank; axis++) MATCH(is_attained[axis]);
    return max_rank == output->rank;
}

// GraphEngine's integer division and its casts to integers may round differently from ONNX's.
static bool has_float_ports(const GeEquivalent *equivalent) {
    DType dtype = ge_descriptor_read_output(equivalent->node).dtype;
    for (uint32_t i = 0; i < equivalent->input_count; i++) {
        DType input_dtype = ge_descriptor_read_input(equivalent->node, i).dtype;
        MATCH(equivalent->opcode == OP_Cast ? input_dtype == DT_FLOAT16 || input_dtype == DT_FLOAT32
                                            : input_dtype == dtype);
    }
    return dtype == DT_FLOAT16 || dtype == DT_FLOAT32;
}

static bool describe_elementwise(GeEquivalent *equivalent) {
    const Node *node = equivalent->node;
    int max_operands = ge_schema_find(node)->max_operands;
    MATCH(read_stored_tensors(equivalent) &&
          (max_operands == VARIADIC || (int)equivalent->input_count == max_operands));
    replicate_tile_axes(equivalent);
    equivalent->is_shardable &= has_broadcast_shape(equivalent, -1);
    equivalent->is_exact = equivalent->is_shardable && has_float_ports(equivalent);
    if (equivalent->opcode == OP_Cast) set_int(equivalent, "to", ge_descriptor_read_output(node).dtype);
    if (equivalent->opcode == OP_LeakyRelu)
        equivalent->attrs = attrs_set(
            equivalent->arena, nullptr,
            attr_from_float(equivalent->arena, "alpha", attrs_get_float(node->attrs, "negative_slope", 0)));
    if (equivalent->opcode == OP_Exp)
        equivalent->is_exact &= attrs_get_float(node->attrs, "base", -1) == -1 &&
                                attrs_get_float(node->attrs, "scale", 1) == 1 &&
                                attrs_get_float(node->attrs, "shift", 0) == 0;
    return true;
}

static bool describe_eltwise(GeEquivalent *equivalent) {
    int64_t mode = ge_schema_get_int(equivalent->node, "mode", 1);
    MATCH(mode >= 0 && mode <= 2 && describe_elementwise(equivalent));
    equivalent->opcode = (OpCode[]){OP_Mul, OP_Sum, OP_Max}[mode];
    equivalent->is_exact &= equivalent->opcode != OP_Mul || equivalent->input_count == 2;
    const Attr *coefficients = attrs_find(equivalent->node->attrs, "coeff");
    for (size_t i = 0; coefficients && i < coefficients->count; i++)
        equivalent->is_exact &= coefficients->kind == ATTR_FLOAT && coefficients->floats[i] == 1;
    return true;
}

// The joined axis is read from the stored shapes, since "concat_dim" refers to the original layout.
static bool describe_concat(GeEquivalent *equivalent) {
    MATCH(read_stored_tensors(equivalent));
    const GeTensor *output = &equivalent->output;
    int axis = 0;
    while (axis < output->rank && equivalent->inputs->sizes[axis] == output->sizes[axis]) axis++;
    replicate_tile_axes(equivalent);
    set_int(equivalent, "axis", axis);
    equivalent->is_shardable &= axis < output->rank && has_broadcast_shape(equivalent, axis);
    if (!equivalent->is_shardable) return true;
    int64_t total_size = 0;
    for (uint32_t i = 0; i < equivalent->input_count; i++) total_size += equivalent->inputs[i].sizes[axis];
    equivalent->is_exact = total_size == output->sizes[axis] && has_float_ports(equivalent) &&
                           ge_descriptor_read_output(equivalent->node).kind == GE_LAYOUT_PLAIN;
    return true;
}

// Returns whether operand `index` is absent, a scalar, or a vector over the channels of `image`.
static bool is_channel_vector(const Node *node, uint32_t index, const GeTensor *image) {
    GeDescriptor vector = ge_descriptor_read_input(node, index);
    int64_t count = ge_descriptor_count_elements(&vector);
    if (!node_get_operand(node, index) || count == 1) return true;
    if (vector.kind == GE_LAYOUT_NC1HWC0)
        return vector.sizes[0] == 1 && vector.sizes[2] == 1 && vector.sizes[3] == 1;
    return count == image->sizes[1] && ge_schema_get_int(node, "axis", 1) == 1;
}

// Returns whether the input and the output have the same size on each axis but `ignored_axis`.
static bool preserves_sizes(const GeEquivalent *equivalent, int ignored_axis) {
    MATCH(equivalent->inputs->rank == equivalent->output.rank);
    for (int i = 0; i < equivalent->output.rank; i++)
        MATCH(i == ignored_axis || equivalent->inputs->sizes[i] == equivalent->output.sizes[i]);
    return true;
}

static bool describe_per_channel(GeEquivalent *equivalent) {
    const Node *node = equivalent->node;
    if (!ge_equivalent_read_images(equivalent)) {
        equivalent->is_shardable = false;
        return read_original_tensors(equivalent, 1);
    }
    equivalent->is_shardable = preserves_sizes(equivalent, 1);
    for (uint32_t i = 1; i < node->operand_count; i++)
        equivalent->is_shardable &= is_channel_vector(node, i, equivalent->inputs);
    // Two axes may have the vector's length, so the layout must agree with the operator's own format.
    GeDescriptor input = ge_descriptor_read_input(node, 0);
    if (input.kind == GE_LAYOUT_PLAIN && !string_equal(input.layout, "ND") &&
        !string_equal(attrs_get_string(node->attrs, "data_format", input.layout), input.layout))
        ge_tensor_replicate_axes(equivalent->inputs, 1);
    return true;
}

// Only a static configuration that neither moves pixels nor subsamples colours, as YUV does, is known to work
// pixel by pixel.
static bool describe_aipp(GeEquivalent *equivalent) {
    enum { XRGB8888_U8 = 2, RGB888_U8 = 3 };
    const Node *node = equivalent->node;
    MATCH(ge_equivalent_read_images(equivalent));
    int64_t format = ge_schema_get_int(node, "aipp.input_format", RGB888_U8);
    equivalent->is_shardable =
        preserves_sizes(equivalent, 1) && !node_get_operand(node, 1) &&
        (format == XRGB8888_U8 || format == RGB888_U8) && !ge_schema_get_int(node, "aipp.crop", 0) &&
        !ge_schema_get_int(node, "aipp.resize", 0) && !ge_schema_get_int(node, "aipp.padding", 0) &&
        (attrs_find(node->attrs, "aipp.input_format") || !attrs_find(node->attrs, "aipp_config_path"));
    return true;
}

static bool describe_trans_data(GeEquivalent *equivalent) {
    bool is_matrix = ge_descriptor_read_input(equivalent->node, 0).kind == GE_LAYOUT_FRACTAL_NZ ||
                     ge_descriptor_read_output(equivalent->node).kind == GE_LAYOUT_FRACTAL_NZ;
    equivalent->is_shardable = is_matrix
                                   ? read_original_tensors(equivalent, 1) && preserves_sizes(equivalent, -1)
                                   : ge_equivalent_read_images(equivalent) && preserves_sizes(equivalent, 1);
    return true;
}

static bool is_transposed(const Node *node, const char *const *names) {
    while (*names && !ge_schema_get_int(node, *names, 0)) names++;
    return *names;
}

static bool describe_matmul(GeEquivalent *equivalent) {
    const Node *node = equivalent->node;
    set_int(equivalent, "transA", is_transposed(node, STRINGS("transpose_x1", "adj_x1", "transpose_a")));
    set_int(equivalent, "transB", is_transposed(node, STRINGS("transpose_x2", "adj_x2", "transpose_b")));
    GeDescriptor bias = ge_descriptor_read_input(node, 2);
    equivalent->is_shardable = !node_get_operand(node, 2) || bias.rank == 1;
    return read_original_tensors(equivalent, 2) && equivalent->inputs[0].rank >= 2 &&
           equivalent->inputs[1].rank >= 2 &&
           equivalent->output.rank == MAX(equivalent->inputs[0].rank, equivalent->inputs[1].rank);
}

static GeTensor make_matrix(int64_t row_count, int64_t column_count, int row_axis) {
    return (GeTensor){.rank = 2,
                      .sizes = {row_count, column_count},
                      .stored_axes = {row_axis, AXIS_REPLICATED},
                      .tiles = {1, 1}};
}

static bool describe_fully_connected(GeEquivalent *equivalent) {
    const Node *node = equivalent->node;
    int64_t axis = ge_schema_get_int(node, "axis", 1),
            column_count = ge_schema_get_int(node, "num_output", 0);
    MATCH(read_original_tensors(equivalent, 2) && axis >= 1 && axis < equivalent->inputs->rank);
    int64_t weight_count = literal_count_elements(equivalent->inputs[1].rank, equivalent->inputs[1].sizes),
            row_count = literal_count_elements((int)axis, equivalent->inputs->sizes);
    MATCH(column_count > 0 && weight_count > 0);
    equivalent->is_shardable = axis == 1 && ge_equivalent_read_images(equivalent);
    equivalent->inputs[0] = make_matrix(row_count, weight_count / column_count, 0);
    equivalent->inputs[1] = make_matrix(weight_count / column_count, column_count, AXIS_REPLICATED);
    equivalent->output = make_matrix(row_count, column_count, 0);
    return true;
}

// Reads an operator whose "axes" refer to the original layout.
static bool describe_along_axes(GeEquivalent *equivalent) {
    const Node *node = equivalent->node;
    const Attr *axes = attrs_find_list(node->attrs, "axes", ATTR_INT);
    GeDescriptor input = ge_descriptor_read_input(node, 0);
    MATCH(read_original_tensors(equivalent, 1));
    bool is_permuted = !string_equal(input.layout, "ND") && strlen(input.origin_format) == 4 &&
                       !string_equal(input.layout, input.origin_format);
    equivalent->is_shardable = axes && axes->count && input.kind == GE_LAYOUT_PLAIN && !is_permuted;
    if (!axes || !axes->count) return true;
    if (ge_schema_get_family(node) == GE_FAMILY_SOFTMAX) {
        equivalent->is_shardable &= axes->count == 1;
        set_int(equivalent, "axis", axes->ints[0]);
    } else {
        ge_equivalent_set_ints(equivalent, "axes", axes->ints, axes->count);
        set_int(equivalent, "keepdims", equivalent->output.rank == input.rank);
    }
    return true;
}

// Reads operand 1, a constant of `count` integers. Returns false if the file has no weights.
static bool read_constant_list(const GeEquivalent *equivalent, int count, int64_t *values) {
    const Value *operand = node_get_operand(equivalent->node, 1);
    MATCH(operand && ge_schema_get_family(operand->node) == GE_FAMILY_CONSTANT);
    const Literal *literal = attrs_get_tensor(operand->node->attrs, "value");
    MATCH(literal && literal->count == count && (literal->dtype == DT_INT32 || literal->dtype == DT_INT64));
    const void *data = blob_load(&operand->node->scope->graph->weights, literal->blob, equivalent->arena);
    for (int i = 0; i < count; i++) values[i] = element_get_integer(literal->dtype, data, i);
    return true;
}

// The shapes determine the permutation if no two sizes are equal.
static bool deduce_permutation(const GeEquivalent *equivalent, int64_t *permutation) {
    for (int i = 0; i < equivalent->output.rank; i++) {
        int match_count = 0;
        for (int j = 0; j < equivalent->inputs->rank; j++) {
            if (equivalent->inputs->sizes[j] != equivalent->output.sizes[i]) continue;
            permutation[i] = j;
            match_count++;
        }
        MATCH(match_count == 1);
    }
    return true;
}

static bool read_plain_tensors(GeEquivalent *equivalent) {
    return ge_descriptor_read_input(equivalent->node, 0).kind == GE_LAYOUT_PLAIN &&
           ge_descriptor_read_output(equivalent->node).kind == GE_LAYOUT_PLAIN &&
           read_original_tensors(equivalent, 1) && equivalent->inputs->rank == equivalent->output.rank;
}

static bool read_permutation(GeEquivalent *equivalent) {
    MATCH(read_plain_tensors(equivalent));
    int rank = equivalent->output.rank;
    int64_t permutation[GE_MAX_RANK] = {};
    const Attr *listed = attrs_find_list(equivalent->node->attrs, "perm", ATTR_INT);
    if (listed && (int)listed->count == rank)
        memcpy(permutation, listed->ints, listed->count * sizeof *permutation);
    else
        MATCH(read_constant_list(equivalent, rank, permutation) ||
              deduce_permutation(equivalent, permutation));
    ge_equivalent_set_ints(equivalent, "perm", permutation, (size_t)rank);
    return true;
}

// Only the axes without padding can be sharded.
static bool read_padded_axes(GeEquivalent *equivalent) {
    int64_t pads[2 * GE_MAX_RANK] = {};
    MATCH(read_plain_tensors(equivalent) &&
          read_constant_list(equivalent, 2 * equivalent->output.rank, pads));
    size_t rank = (size_t)equivalent->output.rank;
    bool is_paired = ge_schema_get_int(equivalent->node, "paddings_contiguous", 1);
    for (size_t i = 0; i < rank; i++)
        if (is_paired ? pads[2 * i] || pads[2 * i + 1] : pads[i] || pads[rank + i])
            equivalent->inputs->stored_axes[i] = AXIS_REPLICATED;
    equivalent->opcode = OP_Identity;
    return true;
}

bool ge_equivalent_find(const Node *node, Arena *arena, GeEquivalent *equivalent) {
    const GeSchema *schema = ge_schema_find(node);
    MATCH(schema->equivalent);
    *equivalent = (GeEquivalent){.node = node,
                                 .arena = arena,
                                 .opcode = schema->equivalent,
                                 .inputs = NEW_ARRAY(arena, GeTensor, node->operand_count),
                                 .input_count = 1,
                                 .is_shardable = true};
    switch (schema->family) {
    case GE_FAMILY_ELEMENTWISE: return describe_elementwise(equivalent);
    case GE_FAMILY_ELTWISE: return describe_eltwise(equivalent);
    case GE_FAMILY_CONCAT: return describe_concat(equivalent);
    case GE_FAMILY_PER_CHANNEL: return describe_per_channel(equivalent);
    case GE_FAMILY_AIPP: return describe_aipp(equivalent);
    case GE_FAMILY_TRANS_DATA: return describe_trans_data(equivalent);
    case GE_FAMILY_CONV:
    case GE_FAMILY_DEPTHWISE_CONV:
    case GE_FAMILY_CONV_BACKPROP: return ge_equivalent_describe_conv(equivalent);
    case GE_FAMILY_POOLING: return ge_equivalent_describe_pooling(equivalent);
    case GE_FAMILY_MATMUL: return describe_matmul(equivalent);
    case GE_FAMILY_FULLY_CONNECTED: return describe_fully_connected(equivalent);
    case GE_FAMILY_SOFTMAX:
    case GE_FAMILY_REDUCE: return describe_along_axes(equivalent);
    case GE_FAMILY_TRANSPOSE: equivalent->is_shardable = read_permutation(equivalent); return true;
    case GE_FAMILY_PAD: equivalent->is_shardable = read_padded_axes(equivalent); return true;
    case GE_FAMILY_SELECTION: equivalent->is_shardable = false; return read_original_tensors(equivalent, 1);
    default: equivalent->is_shardable = false; return true;
    }
}
