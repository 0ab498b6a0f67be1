// The operator schema: the consistency of its table, and its lookups.
#include "ir/schema/schema.h"
#include "support.h"

static void check_operands(const OpSchema *schema, const OperandSchema *operands, size_t count) {
    for (size_t i = 0; i < count; i++) {
        assert_in_range(strnlen(operands[i].name, sizeof operands[i].name), 1, sizeof operands[i].name - 1);
        assert_true(operands[i].arity < ARITY_VARIADIC || i == count - 1);
        bool allows_any_type = false;
        for (Container container = CONTAINER_TENSOR; container <= CONTAINER_MAP_SEQUENCE; container <<= 1)
            allows_any_type |=
                schema_allows_type(schema, &operands[i], schema->since, container, DT_UNDEFINED);
        assert_true(allows_any_type);
    }
}

static void check_attrs(const OpSchema *schema) {
    for (const AttrSchema *attr = schema->attrs; attr && attr < schema->attrs + schema->attr_count; attr++) {
        assert_in_range(strnlen(attr->name, sizeof attr->name), 1, sizeof attr->name - 1);
        assert_true(strnlen(attr->default_string, sizeof attr->default_string) < sizeof attr->default_string);
        assert_ptr_equal(schema_find_attr(schema, attr->name), attr);
        assert_false(attr->is_required && attr->has_default);
        // schema_is_default reads a per-item default as integers.
        assert_true(!attr->has_default || !attr->is_list || *attr->default_string || attr->kind == ATTR_INT);
    }
}

static void test_version_consistency(void **) {
    for (OpCode opcode = OP_Data; opcode < OP_COUNT; opcode++) {
        OpVersions versions = schema_get_versions(opcode);
        assert_true(versions.count > 0);
        assert_int_equal(
            opcode_find(schema_get_signature(opcode)->domain, schema_get_signature(opcode)->name), opcode);
        EACH (schema, versions) {
            assert_in_range(schema->since, schema == versions.items ? 1 : schema[-1].since + 1,
                            NEWEST_KNOWN_OPSET);
            assert_true(schema->is_removed || schema->randomness == versions.items->randomness);
            check_operands(schema, schema->inputs, schema->input_count);
            check_operands(schema, schema->outputs, schema->output_count);
            check_attrs(schema);
        }
    }
}

static void test_opset_ranges(void **) {
    assert_null(schema_find(OP_Gelu, 19));
    assert_non_null(schema_find(OP_Gelu, 20));
    assert_non_null(schema_find(OP_Upsample, 9));
    assert_null(schema_find(OP_Upsample, 10));
    assert_null(schema_find(OP_LinearAttention, 26));
    assert_non_null(schema_find(OP_LinearAttention, 27));
    assert_null(schema_find(ML_TreeEnsembleRegressor, 5));
    assert_null(schema_find(OP_Unknown, 21));
    assert_true(schema_find(OP_LayerNormalization, 12)->is_runtime_only);
    assert_false(schema_find(OP_LayerNormalization, 17)->is_runtime_only);
    assert_int_equal(schema_get_first_opset(OP_LayerNormalization), 17);
}

static void test_operand_names_and_limits(void **) {
    const OpSchema *conv = schema_find(OP_Conv, 21), *loop = schema_find(OP_Loop, 21);
    assert_string_equal(schema_get_input(conv, 2)->name, "B");
    assert_null(schema_get_input(conv, 3));
    assert_string_equal(schema_get_input(loop, 7)->name, "v_initial");
    assert_string_equal(schema_get_output(schema_find(OP_TopK, 21), 1)->name, "Indices");
    assert_int_equal(schema_get_limits(schema_find(OP_Slice, 9)).max_inputs, 1);
    assert_int_equal(schema_get_limits(schema_find(OP_Slice, 10)).required_inputs, 3);
    assert_int_equal(schema_get_widest_limits(OP_Slice).required_inputs, 1);
    assert_int_equal(schema_get_widest_limits(OP_Slice).max_inputs, 5);
    assert_int_equal(schema_get_widest_limits(OP_Split).max_outputs, VARIADIC);
}

static void test_inputs_that_replace_attributes(void **) {
    assert_int_equal(schema_find_replacing_input(schema_find(OP_ReduceMean, 17), "axes"), -1);
    assert_int_equal(schema_find_replacing_input(schema_find(OP_ReduceMean, 18), "axes"), 1);
    assert_int_equal(schema_find_replacing_input(schema_find(OP_Pad, 11), "value"), 2);
    assert_int_equal(schema_find_replacing_input(schema_find(OP_TopK, 10), "k"), 1);
}

static bool allows_first_input(OpCode opcode, int opset, Container container, DType dtype) {
    const OpSchema *schema = schema_find(opcode, opset);
    return schema_allows_type(schema, schema->inputs, opset, container, dtype);
}

static void test_type_constraints_by_opset(void **) {
    assert_false(allows_first_input(OP_Not, 21, CONTAINER_TENSOR, DT_FLOAT32));
    assert_true(allows_first_input(OP_Not, 21, CONTAINER_TENSOR, DT_BOOL));
    assert_false(allows_first_input(OP_Relu, 13, CONTAINER_TENSOR, DT_INT32));
    assert_true(allows_first_input(OP_Relu, 14, CONTAINER_TENSOR, DT_INT32));
    assert_false(allows_first_input(OP_Identity, 13, CONTAINER_SEQUENCE, DT_FLOAT32));
    assert_true(allows_first_input(OP_Identity, 14, CONTAINER_SEQUENCE, DT_FLOAT32));
    assert_false(allows_first_input(OP_Range, 26, CONTAINER_TENSOR, DT_FLOAT16));
    assert_true(allows_first_input(OP_Range, 27, CONTAINER_TENSOR, DT_FLOAT16));
}

static void test_defaults_by_opset(void **state) {
    assert_int_equal(schema_get_int(OP_Softmax, 12, nullptr, "axis"), 1);
    assert_int_equal(schema_get_int(OP_Softmax, 13, nullptr, "axis"), -1);
    assert_true(schema_get_float(OP_LeakyRelu, 21, nullptr, "alpha") == 0.01f);
    assert_string_equal(schema_get_string(OP_GridSample, 16, nullptr, "mode"), "bilinear");
    assert_string_equal(schema_get_string(OP_GridSample, 20, nullptr, "mode"), "linear");
    const Attrs *attrs = attrs_set(*state, nullptr, attr_from_int(*state, "axis", 2));
    assert_int_equal(schema_get_int(OP_Softmax, 13, attrs, "axis"), 2);
    // Reshape behaved as allowzero=0 before it had that attribute; Resize did not behave as half_pixel.
    assert_non_null(schema_find_default(OP_Reshape, 13, "allowzero"));
    assert_null(schema_find_default(OP_Resize, 10, "coordinate_transformation_mode"));
    assert_null(schema_find_default(OP_Concat, 21, "axis"));
}

static void test_list_defaults(void **state) {
    Graph *graph = graph_from_json(*state, "{'inputs':['x'],'outputs':['c'],'nodes':["
                                           "{'name':'m','op':'MeanVarianceNormalization','inputs':['x']},"
                                           "{'name':'c','op':'Conv','inputs':['m','x']}]}");
    Attr expected = attr_from_ints(*state, "axes", (int64_t[]){0, 2, 3}, 3);
    Attr axes = schema_get_default(*state, find_node_by_name(graph, "m"), "axes");
    assert_true(attr_equal(&axes, &expected));
    const Node *conv = find_node_by_name(graph, "c");
    Attr unit_strides = attr_from_ints(*state, "strides", (int64_t[]){1, 1}, 2),
         strides = attr_from_ints(*state, "strides", (int64_t[]){1, 2}, 2);
    assert_int_equal(schema_get_default(*state, conv, "strides").kind, ATTR_UNDEFINED);
    assert_true(schema_is_default(*state, conv, &unit_strides));
    assert_false(schema_is_default(*state, conv, &strides));
}

int main() {
    const struct CMUnitTest tests[] = {TEST(test_version_consistency),
                                       TEST(test_opset_ranges),
                                       TEST(test_operand_names_and_limits),
                                       TEST(test_inputs_that_replace_attributes),
                                       TEST(test_type_constraints_by_opset),
                                       TEST(test_defaults_by_opset),
                                       TEST(test_list_defaults)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
