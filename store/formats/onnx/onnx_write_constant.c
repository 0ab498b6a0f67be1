// Before opset 9 a Constant node holds only floats. In a function, which has no initializers, an integer or
// bool constant is therefore written as a Cast of a float64 one.
#include "formats/onnx/onnx_writer.h"
#include "ir/constant.h"

// Returns `literal` as float64, or nullptr if an element would be rounded.
static const Literal *convert_to_float64(OnnxWriter *writer, const Literal *literal) {
    constexpr int64_t max_exact_integer = INT64_C(1) << 53;
    if (!dtype_is_integer(literal->dtype) && literal->dtype != DT_BOOL) return nullptr;
    const void *data = blob_load(&writer->graph->weights, literal->blob, writer->scratch);
    double *elements = NEW_ARRAY(writer->scratch, double, literal->count);
    int64_t min_element = dtype_is_signed(literal->dtype) ? -max_exact_integer : 0;
    for (int64_t i = 0; i < literal->count; i++) {
        int64_t element = element_get_integer(literal->dtype, data, i);
        if (element < min_element || element > max_exact_integer) return nullptr;
        elements[i] = (double)element;
    }
    return literal_new(&(Weights){.arena = writer->scratch}, DT_FLOAT64, literal->rank, literal->dims,
                       elements);
}

void onnx_write_node_with_attribute(OnnxWriter *writer, uint32_t number, OpCode opcode, const char *input,
                                    const char *output, Attr attr) {
    WireMessage message = wire_begin_message(writer->out, number);
    wire_write_string(writer->buffer, NODE_INPUT, input);
    wire_write_string(writer->buffer, NODE_OUTPUT, output);
    wire_write_string(writer->buffer, NODE_OP, schema_get_signature(opcode)->name);
    onnx_write_attributes(writer, NODE_ATTRIBUTE, attrs_set(writer->scratch, nullptr, attr));
    wire_end_message(writer->out, message);
}

bool onnx_write_cast_constant(OnnxWriter *writer, uint32_t number, const Node *constant) {
    const Literal *literal = attrs_get_tensor(constant->attrs, "value");
    // A submitted Constant node is written unchanged.
    MATCH(literal && !attrs_find(constant->annotations, ANNOTATION_FORM) &&
          !constant_is_valid_as_node(constant));
    const Literal *converted = convert_to_float64(writer, literal);
    MATCH(converted);
    const char *name = onnx_get_value_name(writer, constant->outputs)->string;
    const char *converted_name = onnx_make_unique_name(writer, name, "float64")->string;
    onnx_write_node_with_attribute(writer, number, OP_Constant, nullptr, converted_name,
                                   attr_from_tensor(writer->scratch, "value", converted));
    onnx_write_node_with_attribute(writer, number, OP_Cast, converted_name, name,
                                   attr_from_int(writer->scratch, "to", literal->dtype));
    return true;
}
