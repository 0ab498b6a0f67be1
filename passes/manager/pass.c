#include "manager/pass.h"

#include "analysis/analysis.h"
#include "manager/runner.h"

#include <stdarg.h>
#include <stdio.h>

constexpr size_t MAX_REMARKS = 100;

bool pass_get_bool(const PassRun *run, const char *name) {
    return json_is_true(json_get_field(run->params, name));
}

int64_t pass_get_integer(const PassRun *run, const char *name) {
    int64_t value = 0;
    json_to_integer(json_get_field(run->params, name), &value);
    return value;
}

double pass_get_number(const PassRun *run, const char *name) {
    return json_number_value(json_get_field(run->params, name));
}

Nodes pass_get_nodes(const PassRun *run, const char *name) {
    Nodes nodes = {};
    const json_t *ids = json_get_field(run->params, name);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        Node *node = graph_find_node(run->graph, json_integer_value(json_array_get(ids, i)));
        if (node) PUSH(run->arena, nodes, node);
    }
    return nodes;
}

Analysis *pass_begin_analysis(const PassRun *run, Arena *arena) {
    assert(run->analyses && "the pass must declare the analyses that it uses");
    Analysis *analysis = analysis_begin(run->graph, arena);
    analysis->assume_equal_symbols = pass_get_bool(run, "assume_equal_symbols");
    return analysis;
}

void pass_set_stat(PassRun *run, const char *name, int64_t value) {
    json_set_field(run->stats, name, json_integer(value));
}

void pass_emit_named_remark(PassRun *run, uint32_t id, const char *name, const char *reason) {
    if (json_array_size(run->remarks) == MAX_REMARKS)
        pass_set_stat(run, "notes_left_out",
                      json_integer_value(json_get_field(run->stats, "notes_left_out")) + 1);
    else
        json_append_item(run->remarks,
                         json_pack("{sIssss}", "node", (json_int_t)id, "name", name, "reason", reason));
}

void pass_emit_remark(PassRun *run, const Node *node, const char *format, ...) {
    if (json_array_size(run->remarks) == MAX_REMARKS) {
        pass_emit_named_remark(run, node->id, "", "");
        return;
    }
    char *reason = nullptr;
    va_list arguments;
    va_start(arguments, format);
    int size = vasprintf(&reason, format, arguments);
    va_end(arguments);
    arena_defer(run->arena, free, size < 0 ? nullptr : reason);
    pass_emit_named_remark(run, node->id, node_get_label(node), reason);
}

void pass_report_failed_node(PassRun *run, uint32_t id, const char *name, const char *op_name,
                             const char *reason) {
    json_append_item(run->failed_nodes, json_pack("{sIssssss}", "node", (json_int_t)id, "name", name, "op",
                                                  op_name, "reason", reason));
}
