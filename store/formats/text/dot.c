#include "formats/text/dot.h"

#include "ir/order.h"

constexpr char PREAMBLE[] = "digraph {\n"
                            "  node [shape=box, style=\"rounded,filled\", fillcolor=white, fontname=sans];\n"
                            "  edge [fontname=sans, fontsize=10];\n";

typedef struct {
    Buffer *out, *printable;
} DotWriter;

// Appends `bytes` to a label, escaping quotes, backslashes and ampersands.
static void append_escaped_label(DotWriter *writer, Bytes bytes) {
    writer->printable->size = 0;
    buffer_append_escaped(writer->printable, bytes);
    for (const char *cursor = buffer_get_string(writer->printable); *cursor; cursor++) {
        if (*cursor == '"' || *cursor == '\\') buffer_append_char(writer->out, '\\');
        if (*cursor == '&')
            buffer_append_string(writer->out, "&amp;");
        else
            buffer_append_char(writer->out, *cursor);
    }
}

static void write_node(DotWriter *writer, uint32_t id, const char *op, const char *name, const char *color) {
    buffer_printf(writer->out, "  n%u [label=\"", id);
    append_escaped_label(writer, bytes_from_string(op));
    if (*op && *name) buffer_append_string(writer->out, "\\n");
    append_escaped_label(writer, bytes_from_string(name));
    buffer_printf(writer->out, "\", fillcolor=\"%s\"];\n", color);
}

static void write_edge(DotWriter *writer, uint32_t from, uint32_t to, bool is_control, Bytes label,
                       const char *color) {
    buffer_printf(writer->out, "  n%u -> n%u [color=\"%s\", style=%s, label=\"", from, to, color,
                  is_control ? "dashed" : "solid");
    append_escaped_label(writer, label);
    buffer_append_string(writer->out, "\"];\n");
}

static void write_scope(DotWriter *writer, Scope *scope, Arena *arena) {
    bool is_root = scope == scope->graph->root;
    if (!is_root) {
        const char *title = scope->owner ? scope->info->attribute_name : scope->info->name;
        buffer_printf(writer->out, "  subgraph cluster_%u {\n  label=\"", scope->id);
        append_escaped_label(writer, bytes_from_string(title ? title : ""));
        buffer_append_string(writer->out, "\";\n");
    }
    Nodes sorted = scope_get_sorted_nodes(scope, arena);
    EACH (entry, sorted) {
        cancellation_check();
        const Node *node = *entry;
        const char *name = *entry == scope->output ? "" : node_get_label(node);
        write_node(writer, node->id, node->op->name, name, node_is_operation(node) ? "white" : "#eeeeee");
        for (Scope *body = node->bodies; body; body = body->next_body) write_scope(writer, body, arena);
    }
    if (!is_root) buffer_append_string(writer->out, "  }\n");
}

static void write_input_edges(DotWriter *writer, const Node *node, Buffer *label) {
    for (uint32_t i = 0; i < node->input_count; i++) {
        const Input *input = &node->inputs[i];
        if (!input->value) continue;
        label->size = 0;
        if (input->value->info.type) type_print(label, input->value->info.type);
        const Node *consumer = input->capture ? input->capture : node;
        write_edge(writer, input->value->node->id, consumer->id, input_is_control(input),
                   buffer_get_bytes(label), "black");
    }
    for (const Scope *body = node->bodies; body; body = body->next_body)
        write_edge(writer, body->output->id, node->id, false, bytes_from_string(""), "gray");
}

void dot_write_graph(Graph *graph, Rope *out) {
    DotWriter writer = {.out = out->buffer, .printable = buffer_new(out->arena)};
    buffer_append_string(out->buffer, PREAMBLE);
    write_scope(&writer, graph->root, out->arena);
    Scopes functions = graph_list_functions(graph, out->arena);
    EACH (function, functions) write_scope(&writer, *function, out->arena);
    Buffer *label = buffer_new(out->arena);
    EACH (node, graph->nodes)
        if (*node) write_input_edges(&writer, *node, label);
    buffer_append_string(out->buffer, "}\n");
}

// Writes the edges of `node` that `other` lacks in `color` and, if `includes_unchanged`, the common edges in
// black.
static void write_changed_edges(DotWriter *writer, HashMap *written_nodes, const NodeRecord *node,
                                const NodeRecord *other, const char *color, bool includes_unchanged) {
    for (uint32_t i = 0; node && i < node->input_count; i++) {
        const InputRecord *input = &node->inputs[i];
        bool is_unchanged = record_has_edge(other, node, i);
        if (!input->source || (is_unchanged && !includes_unchanged)) continue;
        HashMapEntry *producer_entry = hash_map_get_or_add(written_nodes, HASH_KEY(input->source));
        if (!producer_entry->value) write_node(writer, input->source, "", input->label, "white");
        producer_entry->value = producer_entry;
        write_edge(writer, input->source, node->id, input->port == CONTROL_PORT, bytes_from_string(""),
                   is_unchanged ? "black" : color);
    }
}

void dot_write_diff(Buffer *out, const Delta *delta, Arena *scratch) {
    DotWriter writer = {.out = out, .printable = buffer_new(scratch)};
    HashMap written_nodes = hash_map_new(scratch);
    buffer_append_string(out, PREAMBLE);
    EACH (change, delta->nodes) {
        const NodeRecord *node = change_get_latest_record(change);
        const char *color = change->before ? "#ffd7d5" : "#ccffd8";
        write_node(&writer, node->id, node->op->name, record_get_label(node),
                   change->before && change->after ? "#fff5b1" : color);
        hash_map_get_or_add(&written_nodes, HASH_KEY(node->id))->value = &written_nodes;
    }
    EACH (change, delta->nodes) {
        write_changed_edges(&writer, &written_nodes, change->before, change->after, "red", false);
        write_changed_edges(&writer, &written_nodes, change->after, change->before, "forestgreen", true);
    }
    buffer_append_string(out, "}\n");
}
