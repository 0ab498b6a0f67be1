#include "formats/text/text.h"

#include "formats/text/text_loops.h"
#include "ir/order.h"

constexpr int DIGEST_DIGIT_COUNT = 12;

void text_print_name(Buffer *out, const char *name) {
    bool is_plain = *name && !name[strcspn(name, " \"(),={}#")] && !string_equal(name, "_");
    if (!is_plain) buffer_append_char(out, '"');
    for (const char *rest = name; *rest;) {
        size_t size = strcspn(rest, "\"\\");
        buffer_append_escaped(out, (Bytes){rest, size});
        rest += size;
        if (*rest) buffer_printf(out, "\\%c", *rest++);
    }
    if (!is_plain) buffer_append_char(out, '"');
}

static void print_literal(const JsonEncoder *encoder, const Literal *literal) {
    Buffer *out = encoder->out;
    type_print(out, type_from_sizes(encoder->scratch, literal->dtype, literal->rank, literal->dims));
    if (!literal_is_inline(literal) || !dtype_is_numeric(literal->dtype)) {
        buffer_printf(out, "<%.*s>", DIGEST_DIGIT_COUNT,
                      digest_to_hex(blob_get_digest(literal->blob)).string);
        return;
    }
    const void *data = blob_load(encoder->weights, literal->blob, encoder->scratch);
    buffer_append_char(out, '{');
    for (int64_t i = 0; i < literal->count; i++) json_encode_element(out, literal->dtype, data, i);
    buffer_append_char(out, '}');
}

void text_print_attr_value(const JsonEncoder *encoder, const Attr *attr) {
    if (attr->reference) {
        buffer_append_char(encoder->out, '@');
        text_print_name(encoder->out, attr->reference);
    } else if (attr->kind == ATTR_TENSOR && !attr->is_list && attr->count) {
        print_literal(encoder, attr->tensors[0]);
    } else {
        // A temporary space keeps the JSON writer from inserting a comma after "=".
        buffer_append_char(encoder->out, ' ');
        size_t start = encoder->out->size;
        json_encode_attr_value(encoder, attr);
        memmove(encoder->out->data + start - 1, encoder->out->data + start, encoder->out->size - start);
        encoder->out->size--;
    }
}

static void print_attrs(const JsonEncoder *encoder, const Attrs *attrs, const char *prefix) {
    if (!attrs) return;
    EACH (attr, *attrs) {
        buffer_append_string(encoder->out, attr == attrs->items ? prefix : ", ");
        text_print_name(encoder->out, attr->name);
        buffer_append_char(encoder->out, '=');
        text_print_attr_value(encoder, attr);
    }
    buffer_append_char(encoder->out, '}');
}

static void print_value_info(const JsonEncoder *encoder, const ValueInfo *info, bool includes_strides) {
    const Attrs *attrs = info->attrs;
    if (text_is_loop_tensor(info))
        attrs = text_print_loop_tensor(encoder->out, encoder->scratch, info, includes_strides);
    else
        type_print(encoder->out, info->type);
    print_attrs(encoder, attrs, "{");
}

static void print_outputs(const JsonEncoder *encoder, const NodeRecord *node) {
    for (uint32_t i = 0; i < node->output_count; i++) {
        const OutputRecord *output = &node->outputs[i];
        if (i) buffer_append_string(encoder->out, ", ");
        if (output->name->size)
            text_print_name(encoder->out, output->name->string);
        else
            buffer_append_char(encoder->out, '_');
        if (!output->info.attrs && (!output->info.type || node->op->opcode == OP_Const)) continue;
        buffer_append_string(encoder->out, ": ");
        print_value_info(encoder, &output->info, !text_is_printable_load(node));
    }
    if (node->output_count) buffer_append_string(encoder->out, " = ");
}

static void print_operands(const JsonEncoder *encoder, const NodeRecord *node) {
    Buffer *out = encoder->out;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const InputRecord *input = &node->inputs[i];
        buffer_append_string(out, i ? ", " : "(");
        if (input->source)
            text_print_name(out, input->label);
        else
            buffer_append_char(out, '_');
        if (input->info) print_attrs(encoder, input->info->attrs, "{");
    }
    if (node->operand_count) buffer_append_char(out, ')');
}

static void print_control_edges(Buffer *out, const NodeRecord *node) {
    bool has_control_edges = false;
    for (uint32_t i = node->operand_count; i < node->input_count; i++) {
        if (node->inputs[i].port != CONTROL_PORT) continue;
        buffer_append_string(out, has_control_edges ? ", " : " after ");
        text_print_name(out, node->inputs[i].label);
        has_control_edges = true;
    }
}

void text_print_node(const JsonEncoder *encoder, const NodeRecord *node) {
    Buffer *out = encoder->out;
    print_outputs(encoder, node);
    if (*node->op->domain) {
        text_print_name(out, node->op->domain);
        buffer_append_char(out, '.');
    }
    text_print_name(out, node->op->name);
    const Attrs *attrs = node->attrs;
    if (text_is_printable_load(node))
        attrs = text_print_load(out, encoder->scratch, node);
    else
        print_operands(encoder, node);
    print_control_edges(out, node);
    const Literal *value = node->op->opcode == OP_Const && attrs_count(node->attrs) == 1
                               ? attrs_get_tensor(node->attrs, "value")
                               : nullptr;
    if (value) {
        buffer_append_char(out, ' ');
        print_literal(encoder, value);
    } else {
        print_attrs(encoder, attrs, " {");
    }
    print_attrs(encoder, attrs_remove(encoder->scratch, node->annotations, ANNOTATION_FORM), " marks{");
    if (!node->name->size || (node->output_count && node->name == node->outputs->name)) return;
    buffer_append_string(out, "  # ");
    text_print_name(out, node->name->string);
}

static void print_scope_header(const JsonEncoder *encoder, const Scope *scope) {
    const ScopeInfo *info = scope->info;
    Buffer *out = encoder->out;
    if (scope->owner)
        text_print_name(out, info->attribute_name);
    else
        buffer_append_string(out, scope_is_function(scope) ? "function " : "graph ");
    if (scope_is_function(scope) && info->domain) {
        text_print_name(out, info->domain);
        buffer_append_char(out, '.');
    }
    if (!scope->owner) text_print_name(out, info->name ? info->name : "");
    EACH (opset, info->opsets) {
        buffer_append_string(out, opset == info->opsets.items ? " (opset " : ", ");
        buffer_append_escaped(out, bytes_from_string(opset->domain));
        buffer_printf(out, "%s%lld%s", *opset->domain ? " " : "", (long long)opset->version,
                      opset == &LAST(info->opsets) ? ")" : "");
    }
    print_attrs(encoder, info->defaults, " defaults{");
    print_attrs(encoder, text_print_loop_axes(out, encoder->scratch, info->attrs), " {");
    buffer_append_string(out, ":\n");
}

static void print_scope(const JsonEncoder *encoder, Scope *scope, Arena *arena, int indent) {
    buffer_printf(encoder->out, "%*s", indent, "");
    print_scope_header(encoder, scope);
    Nodes sorted = scope_list_in_file_order(scope, arena);
    EACH (node, sorted) {
        cancellation_check();
        buffer_printf(encoder->out, "%*s", indent + 2, "");
        text_print_node(encoder, record_from_node(encoder->scratch, *node));
        buffer_append_char(encoder->out, '\n');
        arena_clear(encoder->scratch);
        for (Scope *body = (*node)->bodies; body; body = body->next_body)
            print_scope(encoder, body, arena, indent + 4);
    }
}

void text_write_graph(Graph *graph, Rope *out) {
    JsonEncoder encoder = {.out = out->buffer,
                           .weights = &graph->weights,
                           .scratch = arena_new_child(out->arena),
                           .payloads = nullptr};
    print_scope(&encoder, graph->root, out->arena, 0);
    Scopes functions = graph_list_functions(graph, out->arena);
    EACH (function, functions) print_scope(&encoder, *function, out->arena, 0);
}
