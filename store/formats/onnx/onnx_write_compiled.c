// The additions to a model whose kernels are compiled. A compiled kernel is a call of a function that has the
// name of its custom operator, which overrides the function once the library is registered.
#include "formats/onnx/onnx_writer.h"
#include "ir/loops/loops.h"

// Returns whether the graph was imported from a compiled model, and still has a function that this export may
// add.
static bool has_compiled_functions(const OnnxWriter *writer) {
    Scopes functions = graph_list_functions(writer->graph, writer->scratch);
    EACH (function, functions) {
        const ScopeInfo *info = (*function)->info;
        if (string_equal(info->domain, PASSBOOK_DOMAIN) &&
            (string_equal(info->name, LIBRARY_CHECK_OPERATOR) ||
             bytes_start_with(bytes_from_string(info->name), COMPILED_OPERATOR_PREFIX)))
            return true;
    }
    return false;
}

bool onnx_prepare_compiled_kernels(OnnxWriter *writer, Error *error) {
    if (!writer->output->compiled) return true;
    EACH (item, *writer->output->compiled) {
        if (!item->operator_name) continue;
        if (onnx_is_inlined(writer, item->kernel))
            *item =
                (CompiledKernel){.kernel = item->kernel,
                                 .failure_reason = "ONNX Runtime cannot load its operators as a function"};
        else
            writer->has_compiled_kernels = true;
    }
    return !has_compiled_functions(writer) ||
           fail(error, ERROR_UNPROCESSABLE,
                "the graph has the functions of a compiled model; run \"inline\" on it first");
}

const char *onnx_get_compiled_name(const OnnxWriter *writer, const Node *node) {
    if (!writer->has_compiled_kernels || node_get_opcode(node) != PB_Kernel) return nullptr;
    return writer->output->compiled->items[node->bodies->id].operator_name;
}

// A symbol is local to the kernel, and the runtime would take equal names for equal sizes.
const ValueInfo *onnx_describe_compiled_output(OnnxWriter *writer, const Value *value) {
    const Type *declared = node_get_operand(value->node->bodies->output, (size_t)value->port)->info.type;
    Dim *dims = NEW_ARRAY(writer->scratch, Dim, declared->rank);
    for (int i = 0; i < declared->rank; i++)
        dims[i] = (Dim){.has_size = declared->dims[i].has_size, .size = declared->dims[i].size};
    Type type = {.dtype = declared->dtype, .rank = declared->rank, .dims = dims};
    return CLONE(writer->scratch, &(ValueInfo){.type = CLONE(writer->scratch, &type, 1)}, 1);
}

void onnx_write_library_check(OnnxWriter *writer) {
    Attr id = attr_from_string(writer->scratch, "library_id", writer->output->compiled->library_id);
    const char *name = onnx_make_unique_name(writer, PASSBOOK_DOMAIN, "library_check")->string;
    WireMessage message = wire_begin_message(writer->out, GRAPH_NODE);
    wire_write_string(writer->buffer, NODE_OUTPUT, name);
    wire_write_string(writer->buffer, NODE_NAME, name);
    wire_write_string(writer->buffer, NODE_OP, LIBRARY_CHECK_OPERATOR);
    onnx_write_attributes(writer, NODE_ATTRIBUTE, attrs_set(writer->scratch, nullptr, id));
    wire_write_string(writer->buffer, NODE_DOMAIN, PASSBOOK_DOMAIN);
    wire_end_message(writer->out, message);
}

void onnx_write_library_check_function(OnnxWriter *writer) {
    const Literal *empty =
        literal_new(&(Weights){.arena = writer->scratch}, DT_FLOAT32, 1, &(int64_t){0}, "");
    WireMessage message = wire_begin_message(writer->out, MODEL_FUNCTION);
    wire_write_string(writer->buffer, FUNCTION_NAME, LIBRARY_CHECK_OPERATOR);
    wire_write_string(writer->buffer, FUNCTION_OUTPUT, "unused");
    wire_write_string(writer->buffer, FUNCTION_PARAMETER, "library_id");
    onnx_write_node_with_attribute(writer, FUNCTION_NODE, OP_Constant, nullptr, "unused",
                                   attr_from_tensor(writer->scratch, "value", empty));
    onnx_write_opset(writer, FUNCTION_OPSET,
                     (Opset){.domain = "", .version = scope_get_opset(writer->graph->root, "")});
    wire_write_string(writer->buffer, FUNCTION_DOMAIN, PASSBOOK_DOMAIN);
    wire_end_message(writer->out, message);
}
