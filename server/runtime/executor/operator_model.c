// The model is written as a JSON graph, the syntax in which the plan has the attributes and the bodies.
#include "executor/operator_model.h"

#include "analysis/analysis.h"
#include "base/json_write.h"
#include "codec/json/encode.h"
#include "formats/json/json_graph.h"
#include "formats/onnx/onnx.h"
#include "ops/abstract_value.h"
#include "ops/op_table.h"

typedef struct {
    OperatorSource source;
    const BackendCall *call;
    bool is_for_analysis; // inputs have their sizes, and those with data are constants
    size_t operand_count; // the inputs that the bodies do not capture
    const char **input_names, **output_names;
    json_t *bodies; // by attribute name; nullptr if there are none
    Buffer *out;
} ModelWriter;

static bool has_bodies(OperatorSource source) {
    return json_get_field(source.description, "graphs");
}

void operator_model_append_key(OperatorSource source, const BackendCall *call, bool has_all_outputs,
                               Buffer *key) {
    for (size_t i = 0; i < call->input_count; i++) {
        const Layout *layout = call->inputs[i].layout;
        int rank = layout && layout_is_tensor(layout) && has_bodies(source) ? layout->types->rank : 0;
        const int fields[] = {layout != nullptr, layout && layout->is_sequence, layout && layout->count,
                              layout ? (int)layout->dtype : 0, rank};
        buffer_append(key, fields, sizeof fields);
    }
    for (size_t i = 0; i < call->output_count; i++)
        buffer_append_char(key, (char)(has_all_outputs || call->outputs[i].layout));
}

static bool is_wrapper(const json_t *description) {
    const char *op = json_get_string(json_get_field(description, "op"));
    return string_equal(op, "PartitionedCall") || string_equal(op, "Kernel") ||
           string_equal(op, "FusedGraph");
}

// A plan has each capture as a Data node without a name. Removes those, and gives the model's inputs the
// names of their tensors, so that the body captures them again.
static void restore_captures(ModelWriter *writer, json_t *body) {
    json_t *nodes = json_own(writer->call->scratch, json_array()), *node;
    size_t i;
    json_array_foreach(json_get_field(body, "nodes"), i, node) {
        const json_t *output = json_array_get(json_get_field(node, "outputs"), 0);
        const char *name = json_get_string(json_is_object(output) ? json_get_field(output, "name") : output);
        size_t index = (size_t)json_integer_value(json_get_field(json_get_field(node, "attrs"), "index"));
        if (string_equal(json_get_string(json_get_field(node, "op")), "Data") &&
            !json_get_field(node, "name") && name && index < writer->call->input_count) {
            writer->input_names[index] = arena_strdup(writer->call->scratch, name);
            writer->operand_count = MIN(writer->operand_count, index);
        } else {
            json_append_item(nodes, json_incref(node));
        }
    }
    json_set_field(body, "nodes", json_incref(nodes));
}

// The row is copied, not shared, because the ranks read it concurrently.
static void collect_bodies(ModelWriter *writer) {
    Arena *scratch = writer->call->scratch;
    json_t *graphs = json_own(scratch, json_deep_copy(json_get_field(writer->source.description, "graphs"))),
           *body;
    size_t i;
    writer->bodies = json_own(scratch, json_object());
    json_array_foreach(graphs, i, body) {
        const char *slot = json_get_string(json_get_field(body, "slot"));
        json_set_field(writer->bodies, slot ? slot : "body", json_incref(body));
        json_object_del(body, "slot");
        if (!is_wrapper(writer->source.description)) restore_captures(writer, body);
    }
}

// ONNX Runtime's API cannot create an empty sequence, so the model does.
static bool is_empty_sequence(const Layout *layout) {
    return layout->is_sequence && !layout->count;
}

static bool is_constant(const ModelWriter *writer, const BackendValue *input) {
    return writer->is_for_analysis && input->data && layout_is_tensor(input->layout) &&
           input->layout->dtype != DT_STRING;
}

// A model for ONNX Runtime serves all sizes. It has the ranks only if a body may need them.
static void write_tensor_type(const ModelWriter *writer, const Layout *layout) {
    Buffer *out = writer->out;
    json_write_string_field(out, "dtype", dtype_get_name(layout->dtype));
    if (layout->is_sequence || (!writer->is_for_analysis && !writer->bodies)) return;
    json_write_open_field(out, "shape", '[');
    for (int axis = 0; axis < layout->types->rank; axis++) {
        if (writer->is_for_analysis)
            json_write_integer(out, layout->types->dims[axis].size);
        else
            json_write_string(out, nullptr);
    }
    json_write_close(out, ']');
}

static void write_input(const ModelWriter *writer, const char *name, const Layout *layout) {
    Buffer *out = writer->out;
    json_write_open(out, '{');
    json_write_string_field(out, "name", name);
    if (layout->is_sequence) {
        json_write_open_field(out, "type", '{');
        json_write_string_field(out, "kind", "sequence");
        json_write_open_field(out, "element", '{');
    }
    write_tensor_type(writer, layout);
    for (int i = 0; i < (layout->is_sequence ? 3 : 1); i++) json_write_close(out, '}');
}

static void write_source_node(const ModelWriter *writer, const char *name, const BackendValue *input) {
    Buffer *out = writer->out;
    json_write_open(out, '{');
    json_write_string_field(out, "name", name);
    json_write_string_field(out, "op", input->layout->is_sequence ? "SequenceEmpty" : "Const");
    json_write_open_field(out, "attrs", '{');
    if (input->layout->is_sequence) {
        json_write_integer_field(out, "dtype", input->layout->dtype);
    } else {
        json_write_open_field(out, "value", '{');
        write_tensor_type(writer, input->layout);
        json_write_key(out, "data");
        json_write_base64(out, (Bytes){input->data, (size_t)layout_count_bytes(input->layout)});
        json_write_close(out, '}');
    }
    json_write_close(out, '}');
    json_write_close(out, '}');
}

static void write_names(Buffer *out, const char *key, const char **names, size_t count, bool has_gaps) {
    json_write_open_field(out, key, '[');
    for (size_t i = 0; i < count; i++)
        if (names[i] || has_gaps) json_write_string(out, names[i] ? names[i] : "");
    json_write_close(out, ']');
}

static void copy_field(Buffer *out, const char *key, const json_t *value) {
    if (value) json_write_tree_field(out, key, value);
}

static void write_operator_node(const ModelWriter *writer) {
    Buffer *out = writer->out;
    json_write_open(out, '{');
    for (const char *const *key = STRINGS("op", "domain", "attrs"); *key; key++)
        copy_field(out, *key, json_get_field(writer->source.description, *key));
    copy_field(out, "graphs", writer->bodies);
    write_names(out, "inputs", writer->input_names, writer->operand_count, true);
    write_names(out, "outputs", writer->output_names, writer->call->output_count, true);
    json_write_close(out, '}');
}

static bool is_source_node(const ModelWriter *writer, const BackendValue *input) {
    return input->layout && (is_empty_sequence(input->layout) || is_constant(writer, input));
}

static void write_graph(const ModelWriter *writer) {
    const BackendCall *call = writer->call;
    Buffer *out = writer->out;
    json_write_open(out, '{');
    copy_field(out, "opsets", writer->source.opsets);
    json_write_open_field(out, "inputs", '[');
    for (size_t i = 0; i < call->input_count; i++)
        if (call->inputs[i].layout && !is_source_node(writer, &call->inputs[i]))
            write_input(writer, writer->input_names[i], call->inputs[i].layout);
    json_write_close(out, ']');
    json_write_open_field(out, "nodes", '[');
    for (size_t i = 0; i < call->input_count; i++)
        if (is_source_node(writer, &call->inputs[i]))
            write_source_node(writer, writer->input_names[i], &call->inputs[i]);
    write_operator_node(writer);
    json_write_close(out, ']');
    write_names(out, "outputs", writer->output_names, call->output_count, false);
    json_write_close(out, '}');
}

static bool build_graph(ModelWriter *writer, bool has_all_outputs, Graph **graph) {
    const BackendCall *call = writer->call;
    Arena *scratch = call->scratch;
    writer->out = buffer_new(scratch);
    writer->operand_count = call->input_count;
    writer->input_names = NEW_ARRAY(scratch, const char *, call->input_count);
    writer->output_names = NEW_ARRAY(scratch, const char *, call->output_count);
    for (size_t i = 0; i < call->input_count; i++) {
        const Layout *layout = call->inputs[i].layout;
        if (layout && !layout->is_sequence && !layout->count)
            return fail(call->error, ERROR_UNPROCESSABLE,
                        "input %zu is an empty optional, which a plan cannot pass to an operator", i);
        if (layout) writer->input_names[i] = arena_printf(scratch, "passbook/input%zu", i);
    }
    for (size_t i = 0; i < call->output_count; i++)
        if (has_all_outputs || call->outputs[i].layout)
            writer->output_names[i] = arena_printf(scratch, "passbook/output%zu", i);
    if (has_bodies(writer->source)) collect_bodies(writer);
    write_graph(writer);
    *graph = graph_new(scratch, nullptr);
    return json_graph_read(*graph, stream_from_bytes(scratch, buffer_get_bytes(writer->out)), scratch,
                           call->error);
}

bool operator_model_build(OperatorSource source, const BackendCall *call, bool has_all_outputs,
                          OperatorModel *model) {
    ModelWriter writer = {.source = source, .call = call};
    Graph *graph;
    TRY(build_graph(&writer, has_all_outputs, &graph));
    Rope *rope = rope_new(call->scratch, &graph->weights);
    *model = (OperatorModel){.input_names = writer.input_names, .output_names = writer.output_names};
    for (size_t i = 0; i < call->input_count; i++)
        if (is_source_node(&writer, &call->inputs[i])) model->input_names[i] = nullptr;
    return onnx_write_model(graph, &(OnnxOutput){.model = rope}, call->error) &&
           stream_read_all(call->scratch, rope_open_stream(rope), PROTOBUF_LIMIT, "the operator's model",
                           &model->onnx, call->error);
}

bool operator_model_infer_layouts(OperatorSource source, BackendCall *call) {
    ModelWriter writer = {.source = source, .call = call, .is_for_analysis = true};
    Graph *graph;
    MATCH(build_graph(&writer, true, &graph));
    analysis_infer_scope(analysis_begin_without_proofs(graph, call->scratch), graph->root);
    for (size_t i = 0; i < call->output_count; i++) {
        const Value *value = node_get_operand(graph->root->output, i);
        const AbstractValue *inferred = abstract_value_get(value);
        int64_t sizes[MAX_RANK];
        MATCH(inferred->kind == TYPE_TENSOR && inferred->dtype &&
              abstract_value_get_static_sizes(inferred, sizes));
        Layout layout =
            layout_from_type(type_from_sizes(call->scratch, inferred->dtype, inferred->rank, sizes));
        // A view has no launch that would reject an invalid shape.
        MATCH(!op_has_trait(value->node, TRAIT_VIEW) ||
              (call->inputs->layout &&
               layout_count_bytes(&layout) == layout_count_bytes(call->inputs->layout)));
        call->outputs[i].layout = CLONE(call->scratch, &layout, 1);
    }
    return true;
}
