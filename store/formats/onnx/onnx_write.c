// Writes ModelProto, GraphProto, FunctionProto and NodeProto. Captures become implicit, and control edges
// only affect the node order.
#include "formats/onnx/onnx_writer.h"
#include "ir/constant.h"
#include "ir/loops/loops.h"
#include "ir/order.h"

#include <stdlib.h>

static void write_graph(OnnxWriter *writer, uint32_t number, Scope *scope);

constexpr int64_t FIRST_IR_WITH_SEPARATE_INITIALIZERS = 4;
constexpr int64_t FIRST_IR_WITH_FUNCTIONS = 8;

static bool is_written_as_function(const OnnxWriter *writer, const Scope *scope) {
    if (!scope->owner) return scope_is_function(scope);
    return node_is_wrapper(scope->owner) && !onnx_is_inlined(writer, scope->owner);
}

// A function has no initializers, and before IR 4 a body's would have to be inputs.
static bool is_initializer(const OnnxWriter *writer, const Node *node) {
    if (node_get_opcode(node) != OP_Const || attrs_find(node->annotations, ANNOTATION_FORM)) return false;
    const Node *outermost = node;
    while (onnx_get_inlined_owner(writer, outermost)) outermost = onnx_get_inlined_owner(writer, outermost);
    const Scope *scope = outermost->scope;
    if (is_written_as_function(writer, scope)) return false;
    return !scope->owner || writer->ir_version >= FIRST_IR_WITH_SEPARATE_INITIALIZERS ||
           attrs_find(node->annotations, ANNOTATION_INPUT);
}

// Returns an unused function name for the body of `owner`. A reimported export already has such names.
static const char *make_outlined_function_name(OnnxWriter *writer, const Node *owner) {
    const char *name = onnx_get_compiled_name(writer, owner),
               *kind = node_is_fused(owner) ? owner->op->name : "Partition";
    if (name) return name;
    do name = arena_printf(writer->scratch, "%s_%zu", kind, ++writer->outlined_count);
    while (graph_intern_op(writer->graph, PASSBOOK_DOMAIN, name)->opcode == OP_Call);
    return name;
}

// Equal compiled kernels share one function. Returns whether an earlier call was made for a kernel equal to
// `body`.
static bool is_operator_queued(OnnxWriter *writer, const Scope *body) {
    const char *name = body->owner ? onnx_get_compiled_name(writer, body->owner) : nullptr;
    MATCH(name);
    size_t count = writer->queued_operators.count;
    hash_map_get_or_add(&writer->queued_operators, HASH_KEY(name));
    return writer->queued_operators.count == count;
}

// Queues `function` after its outlined bodies, since some runtimes require a callee to precede its caller.
static void queue_function(OnnxWriter *writer, Scope *function) {
    if (!function || writer->is_queued[function->id]) return;
    Scopes tree = scope_list_subtree(function, writer->scratch);
    EACH (scope, tree)
        if ((*scope)->owner && is_written_as_function(writer, *scope))
            writer->outline_names[(*scope)->id] = make_outlined_function_name(writer, (*scope)->owner);
    while (tree.count) {
        Scope *scope = POP(tree);
        writer->is_queued[scope->id] = true;
        if (is_written_as_function(writer, scope) && !is_operator_queued(writer, scope))
            PUSH(writer->scratch, writer->callees,
                 (Callee){.scope = scope, .name = writer->outline_names[scope->id]});
    }
}

static void write_constant_value(OnnxWriter *writer, const Node *node) {
    Attr attr = *attrs_find(node->attrs, "value");
    const char *form = attrs_get_string(node->annotations, ANNOTATION_FORM, "value");
    const Literal *literal = attrs_get_tensor(node->attrs, "value");
    bool is_list = string_ends_with(form, "s");
    DType dtype = bytes_start_with(bytes_from_string(form), "value_int") ? DT_INT64 : DT_FLOAT32;
    if (!literal)
        attr.name = "sparse_value";
    else if (!string_equal(form, "value") && literal->dtype == dtype && literal->rank == is_list)
        attr = (Attr){.name = form,
                      .kind = dtype == DT_INT64 ? ATTR_INT : ATTR_FLOAT,
                      .is_list = is_list,
                      .count = (size_t)literal->count,
                      .items = blob_load(&writer->graph->weights, literal->blob, writer->scratch)};
    onnx_write_attributes(writer, NODE_ATTRIBUTE, attrs_set(writer->scratch, nullptr, attr));
}

static void write_attributes_and_bodies(OnnxWriter *writer, const Node *node) {
    const Attrs *other_attrs = node->attrs;
    for (const Scope *body = node->bodies; body; body = body->next_body)
        other_attrs = attrs_remove(writer->scratch, other_attrs, body->info->attribute_name);
    onnx_write_attributes(writer, NODE_ATTRIBUTE, other_attrs);
    for (Scope *body = node->bodies; body;) {
        const Attr *body_attr = attrs_find(node->attrs, body->info->attribute_name);
        Attr attr = {
            .name = body->info->attribute_name, .kind = ATTR_GRAPH, .is_list = body->info->position > 0};
        if (body_attr) attr.passthrough_fields = body_attr->passthrough_fields;
        WireMessage message = wire_begin_message(writer->out, NODE_ATTRIBUTE);
        onnx_write_attribute_fields(writer, &attr);
        for (; body && string_equal(body->info->attribute_name, attr.name); body = body->next_body)
            write_graph(writer, attr.is_list ? ATTRIBUTE_GRAPHS : ATTRIBUTE_GRAPH, body);
        wire_end_message(writer->out, message);
    }
}

static void write_name(OnnxWriter *writer, uint32_t number, const Value *value) {
    const Name *name = value ? onnx_get_value_name(writer, value) : writer->graph->empty_name;
    wire_write_bytes(writer->buffer, number, (Bytes){name->string, name->size});
}

static void write_value_info(OnnxWriter *writer, uint32_t number, const Value *value, const ValueInfo *info) {
    onnx_write_declaration(writer, number, onnx_get_value_name(writer, value), info);
}

static void write_identity_node(OnnxWriter *writer, uint32_t number, const Value *value, const char *name) {
    WireMessage message = wire_begin_message(writer->out, number);
    write_name(writer, NODE_INPUT, value);
    wire_write_string(writer->buffer, NODE_OUTPUT, name);
    wire_write_string(writer->buffer, NODE_OP, "Identity");
    wire_end_message(writer->out, message);
}

// Returns the inputs of `scope`, then its captures: a function cannot capture, so those become inputs.
static Nodes list_function_inputs(const OnnxWriter *writer, Scope *scope) {
    Nodes inputs = scope_list_inputs(scope, writer->scratch);
    EACH (node, scope->members)
        if ((*node)->outer) PUSH(writer->scratch, inputs, *node);
    return inputs;
}

static void write_outlined_call(OnnxWriter *writer, const Node *node) {
    Nodes inputs = list_function_inputs(writer, node->bodies);
    EACH (input, inputs) write_name(writer, NODE_INPUT, value_get_outer((*input)->outputs));
    queue_function(writer, node->bodies);
    wire_write_string(writer->buffer, NODE_OP, writer->outline_names[node->bodies->id]);
    wire_write_string(writer->buffer, NODE_DOMAIN, PASSBOOK_DOMAIN);
}

static void write_node(OnnxWriter *writer, uint32_t number, const Node *node) {
    WireMessage message = wire_begin_message(writer->out, number);
    bool is_constant = node_get_opcode(node) == OP_Const, is_outlined = node_is_wrapper(node);
    if (is_outlined) write_outlined_call(writer, node);
    for (uint32_t i = 0; i < node->operand_count && !is_outlined; i++)
        write_name(writer, NODE_INPUT, node->inputs[i].value);
    for (uint32_t i = 0; i < node->output_count; i++) write_name(writer, NODE_OUTPUT, &node->outputs[i]);
    wire_write_string(writer->buffer, NODE_NAME, onnx_get_node_name(writer, node));
    if (!is_outlined) {
        wire_write_string(writer->buffer, NODE_OP, is_constant ? "Constant" : node->op->name);
        (is_constant ? write_constant_value : write_attributes_and_bodies)(writer, node);
        wire_write_string(writer->buffer, NODE_DOMAIN, node->op->domain);
        wire_write_string(writer->buffer, NODE_OVERLOAD,
                          attrs_get_string(node->annotations, ANNOTATION_OVERLOAD, nullptr));
    }
    onnx_write_node_metadata(writer, node);
    wire_end_message(writer->out, message);
    queue_function(writer, node_get_callee(node));
}

// Writes an Identity for each result of an inlined body that could not be renamed to the wrapper's output: an
// input of the body, or a duplicate result.
static void write_inlined_results(OnnxWriter *writer, uint32_t number, const Node *output) {
    const Node *wrapper = onnx_get_inlined_owner(writer, output);
    for (uint32_t i = 0; wrapper && i < wrapper->output_count; i++) {
        const Name *name = onnx_get_value_name(writer, &wrapper->outputs[i]);
        if (name->size && name != onnx_get_value_name(writer, node_get_operand(output, i)))
            write_identity_node(writer, number, node_get_operand(output, i), name->string);
    }
}

static void write_nodes(OnnxWriter *writer, uint32_t number, Nodes sorted) {
    EACH (entry, sorted) {
        cancellation_check();
        const Node *node = *entry;
        if (node_get_opcode(node) == OP_NetOutput) {
            write_inlined_results(writer, number, node);
        } else if (node_get_opcode(node) == OP_Const) {
            if (is_initializer(writer, node)) continue;
            if (!onnx_write_cast_constant(writer, number, node)) write_node(writer, number, node);
        } else if (node_is_operation(node) && node_get_opcode(node) != OP_NoOp &&
                   !onnx_is_inlined(writer, node)) {
            write_node(writer, number, node);
        }
    }
}

static void write_value_infos(OnnxWriter *writer, uint32_t number, Nodes sorted) {
    EACH (node, sorted) {
        for (uint32_t i = 0; i < (*node)->output_count; i++) {
            const Value *value = &(*node)->outputs[i];
            if (!value->info.in_value_info && number == GRAPH_VALUE_INFO &&
                onnx_get_compiled_name(writer, *node) && !value_is_output(value))
                write_value_info(writer, number, value, onnx_describe_compiled_output(writer, value));
            if (!value->info.in_value_info || !value->name->size) continue;
            // The wrapper's output declares a result of an inlined body.
            if (onnx_get_inlined_owner(writer, *node) && value_is_output(value)) continue;
            write_value_info(writer, number, value, &value->info);
        }
    }
}

static void write_initializers(OnnxWriter *writer, Nodes sorted) {
    EACH (entry, sorted) {
        const Node *node = *entry;
        const Attr *value = is_initializer(writer, node) ? attrs_find(node->attrs, "value") : nullptr;
        if (node_get_opcode(node) == OP_Data) value = attrs_find(node->attrs, "default");
        if (value) onnx_write_initializer(writer, value, onnx_get_value_name(writer, node->outputs)->string);
    }
}

static int64_t get_input_index(const Node *node) {
    return node_get_opcode(node) == OP_Data ? attrs_get_int(node->attrs, "index", 0)
                                            : attrs_get_int(node->annotations, ANNOTATION_INPUT, INT64_MAX);
}

static int compare_input_indexes(const void *left, const void *right) {
    const Node *a = *(Node *const *)left, *b = *(Node *const *)right;
    return get_input_index(a) != get_input_index(b) ? COMPARE(get_input_index(a), get_input_index(b))
                                                    : COMPARE(a->id, b->id);
}

// Before IR 4, every initializer is an input too.
static void write_inputs(OnnxWriter *writer, Nodes nodes) {
    Nodes inputs = {};
    EACH (node, nodes)
        if (node_get_opcode(*node) == OP_Data ||
            (writer->ir_version < FIRST_IR_WITH_SEPARATE_INITIALIZERS && is_initializer(writer, *node)))
            PUSH(writer->scratch, inputs, *node);
    if (inputs.count) qsort(inputs.items, inputs.count, sizeof(Node *), compare_input_indexes);
    EACH (input, inputs) write_value_info(writer, GRAPH_INPUT, (*input)->outputs, &(*input)->outputs->info);
}

static void write_part(OnnxWriter *writer, const Part *part) {
    WireMessage message = wire_begin_message(writer->out, MODEL_GRAPH);
    Nodes nodes = onnx_expand_inlined_bodies(writer, part->nodes);
    write_nodes(writer, GRAPH_NODE, nodes);
    wire_write_string(writer->buffer, GRAPH_NAME, "part");
    write_initializers(writer, nodes);
    write_inputs(writer, nodes);
    EACH (input, part->inputs) onnx_write_declaration(writer, GRAPH_INPUT, (*input)->name, &(*input)->info);
    EACH (output, part->outputs)
        onnx_write_declaration(writer, GRAPH_OUTPUT, (*output)->name, &(*output)->info);
    write_value_infos(writer, GRAPH_VALUE_INFO, nodes);
    wire_end_message(writer->out, message);
}

static void write_graph(OnnxWriter *writer, uint32_t number, Scope *scope) {
    WireMessage message = wire_begin_message(writer->out, number);
    Nodes sorted = onnx_expand_inlined_bodies(writer, scope_list_in_file_order(scope, writer->scratch));
    if (writer->has_compiled_kernels && !scope->owner) onnx_write_library_check(writer);
    write_nodes(writer, GRAPH_NODE, sorted);
    wire_write_string(writer->buffer, GRAPH_NAME, scope->info->name);
    write_initializers(writer, sorted);
    write_inputs(writer, sorted);
    for (uint32_t i = 0; i < scope->output->operand_count; i++) {
        const Input *port = &scope->output->inputs[i];
        write_value_info(writer, GRAPH_OUTPUT, port->value, port->info ? port->info : &port->value->info);
    }
    write_value_infos(writer, GRAPH_VALUE_INFO, sorted);
    buffer_append(writer->buffer, scope->info->passthrough_fields.data, scope->info->passthrough_fields.size);
    wire_end_message(writer->out, message);
}

void onnx_write_opset(OnnxWriter *writer, uint32_t number, Opset opset) {
    WireMessage message = wire_begin_message(writer->out, number);
    wire_write_bytes(writer->buffer, OPSET_DOMAIN, bytes_from_string(opset.domain));
    wire_write_integer(writer->buffer, OPSET_VERSION, opset.version);
    wire_end_message(writer->out, message);
}

static void write_opsets(OnnxWriter *writer, uint32_t number, const Scope *scope) {
    // ONNX Runtime does not recognise the alias "ai.onnx" among a function's imports.
    EACH (opset, scope_get_top_level(scope)->info->opsets)
        onnx_write_opset(writer, number,
                         scope->owner
                             ? (Opset){.domain = domain_normalize(opset->domain), .version = opset->version}
                             : *opset);
    if (writer->has_outlined_bodies && !scope_get_opset(scope, PASSBOOK_DOMAIN))
        onnx_write_opset(writer, number, (Opset){.domain = PASSBOOK_DOMAIN, .version = 1});
}

// Writes the output names of a function. Runtimes require a distinct producer node for each, which a body may
// lack. Returns, for each output, the name of the Identity that it needs, or nullptr.
static const char **write_function_outputs(OnnxWriter *writer, const Node *output, bool is_body) {
    const char **identity_names = NEW_ARRAY(writer->scratch, const char *, output->operand_count);
    HashMap seen = hash_map_new(writer->scratch);
    for (uint32_t i = 0; i < output->operand_count; i++) {
        const Value *value = node_get_operand(output, i);
        HashMapEntry *entry = hash_map_get_or_add(&seen, HASH_KEY(value));
        const char *name = value->name->string;
        if (is_body && (entry->value || node_get_opcode(value->node) == OP_Data)) {
            do identity_names[i] = name = arena_printf(writer->scratch, "%s:%u", name, i);
            while (graph_find_name(writer->graph, name));
        }
        entry->value = entry;
        wire_write_string(writer->buffer, FUNCTION_OUTPUT, name);
    }
    return identity_names;
}

static bool write_function(OnnxWriter *writer, Callee callee, Error *error) {
    Scope *scope = callee.scope;
    TRY(!scope_is_kernel(scope) || onnx_decompose_kernel(writer, scope->owner, &scope, error));
    const ScopeInfo *info =
        callee.name ? &(ScopeInfo){.name = callee.name, .domain = PASSBOOK_DOMAIN} : scope->info;
    WireMessage message = wire_begin_message(writer->out, MODEL_FUNCTION);
    Nodes sorted = onnx_expand_inlined_bodies(writer, scope_list_in_file_order(scope, writer->scratch));
    Nodes inputs = list_function_inputs(writer, scope);
    wire_write_string(writer->buffer, FUNCTION_NAME, info->name);
    EACH (input, inputs) write_name(writer, FUNCTION_INPUT, (*input)->outputs);
    const char **identity_names = write_function_outputs(writer, scope->output, callee.name);
    EACH (parameter, info->parameters)
        wire_write_bytes(writer->buffer, FUNCTION_PARAMETER, bytes_from_string(*parameter));
    write_nodes(writer, FUNCTION_NODE, sorted);
    for (uint32_t i = 0; i < scope->output->operand_count; i++)
        if (identity_names[i])
            write_identity_node(writer, FUNCTION_NODE, node_get_operand(scope->output, i), identity_names[i]);
    write_opsets(writer, FUNCTION_OPSET, callee.scope);
    wire_write_string(writer->buffer, FUNCTION_DOMAIN, info->domain);
    onnx_write_attributes(writer, FUNCTION_DEFAULT, info->defaults);
    if (!callee.name) write_value_infos(writer, FUNCTION_VALUE_INFO, sorted);
    wire_write_string(writer->buffer, FUNCTION_OVERLOAD, info->overload);
    buffer_append(writer->buffer, info->passthrough_fields.data, info->passthrough_fields.size);
    wire_end_message(writer->out, message);
    return true;
}

// Returns whether the body has a Const that must be an initializer, because no Constant node can hold it.
static bool needs_initializers(Scope *body) {
    Nodes members = scope_get_nodes(body);
    EACH (node, members)
        if (node_get_opcode(*node) == OP_Const && !attrs_find((*node)->annotations, ANNOTATION_FORM) &&
            !attrs_find((*node)->annotations, ANNOTATION_INPUT) && !constant_is_valid_as_node(*node))
            return true;
    return false;
}

static OnnxWriter create_writer(Graph *graph, const OnnxOutput *output, Error *error) {
    Arena *arena = output->model->arena;
    OnnxWriter writer = {.out = output->model,
                         .buffer = output->model->buffer,
                         .output = output,
                         .graph = graph,
                         .scratch = arena,
                         .ir_version = graph->root->info->ir_version,
                         .is_queued = NEW_ARRAY(arena, bool, graph->scopes.count),
                         .outline_names = NEW_ARRAY(arena, const char *, graph->scopes.count),
                         .external_offsets = hash_map_new(arena),
                         .is_inlined = NEW_ARRAY(arena, bool, graph->scopes.count),
                         .value_names = hash_map_new(arena),
                         .introduced_names = hash_map_new(arena),
                         .queued_operators = hash_map_new(arena),
                         .error = error};
    onnx_choose_inlined_bodies(&writer);
    if (writer.has_outlined_bodies || writer.has_inlined_bodies)
        writer.ir_version = MAX(writer.ir_version, FIRST_IR_WITH_FUNCTIONS);
    EACH (scope, graph->scopes)
        if (writer.ir_version < FIRST_IR_WITH_SEPARATE_INITIALIZERS && *scope && (*scope)->owner &&
            needs_initializers(*scope))
            writer.ir_version = FIRST_IR_WITH_SEPARATE_INITIALIZERS;
    return writer;
}

bool onnx_write_model(Graph *graph, const OnnxOutput *output, Error *error) {
    Rope *out = output->model;
    OnnxWriter writer = create_writer(graph, output, error);
    TRY(onnx_prepare_compiled_kernels(&writer, error));
    // A part gets only the functions that it calls.
    Scopes functions = output->part ? (Scopes){} : graph_list_functions(graph, writer.scratch);
    EACH (function, functions) queue_function(&writer, *function);
    const ScopeInfo *info = graph->root->info;
    wire_write_integer(out->buffer, MODEL_IR_VERSION, writer.ir_version);
    wire_write_string(out->buffer, MODEL_PRODUCER_NAME, info->producer_name);
    wire_write_string(out->buffer, MODEL_PRODUCER_VERSION, info->producer_version);
    wire_write_string(out->buffer, MODEL_DOMAIN, info->domain);
    if (info->model_version) wire_write_integer(out->buffer, MODEL_VERSION, info->model_version);
    if (output->part)
        write_part(&writer, output->part);
    else
        write_graph(&writer, MODEL_GRAPH, graph->root);
    write_opsets(&writer, MODEL_OPSET, graph->root);
    buffer_append(out->buffer, info->model_passthrough_fields.data, info->model_passthrough_fields.size);
    for (size_t i = 0; i < writer.callees.count; i++)
        TRY(write_function(&writer, writer.callees.items[i], error));
    if (writer.has_compiled_kernels) onnx_write_library_check_function(&writer);
    TRY(!writer.has_failed);
    if (rope_get_size(out) <= PROTOBUF_LIMIT) return true;
    return fail(error, ERROR_TOO_LARGE,
                "the model has %zu bytes, over the 2 GB that one ONNX file can hold%s", rope_get_size(out),
                output->data ? "" : "; export it with format=bundle");
}
