#include "cli/format.h"

#include "cli/terminal.h"

void format_fields(Buffer *out, const json_t *response, Arena *arena) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)response, key, value) {
        size_t line_count = json_is_array(value)
                                ? json_array_size(value)
                                : !json_is_null(value) && (!json_is_object(value) || json_object_size(value));
        for (size_t i = 0; i < line_count; i++) {
            json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
            size_t start = out->size;
            buffer_append_escaped(out, bytes_from_string(i ? "" : key));
            buffer_printf(out, "%*s", (int)MAX(14 - (long)(out->size - start), 1), "");
            if (json_is_object(item))
                terminal_write_pairs(out, item, arena);
            else
                terminal_write_value(out, item, arena);
            buffer_append_char(out, '\n');
        }
    }
}

void format_commit(Buffer *out, const json_t *response, Arena *arena) {
    json_t *graph;
    size_t i;
    json_array_foreach(json_get_field(response, "graphs"), i, graph) format_commit(out, graph, arena);
    if (json_get_field(response, "graphs")) return;
    bool changed = json_is_true(json_get_field(response, "changed"));
    terminal_write_template(out,
                            changed ? "{graph}: version {version}, {nodes} nodes\n"
                                    : "{graph}: no change from version {version}\n",
                            response, arena);
}

// Writes one of the graph's `totals`. A FLOP count that omits nodes says how many.
static void write_total(Buffer *out, const json_t *totals, const char *key, Arena *arena) {
    terminal_write_value(out, json_get_field(totals, key), arena);
    if (string_equal(key, "flops") && json_integer_value(json_get_field(totals, "flops_unknown_nodes")))
        terminal_write_template(out, " ({flops_unknown_nodes} nodes unknown)", totals, arena);
}

void format_report(Buffer *out, const json_t *response, Arena *arena) {
    json_t *pass, *remark;
    size_t i, j;
    json_array_foreach(json_get_field(response, "passes"), i, pass) {
        terminal_write_template(out, "{name}: ", pass, arena);
        if (json_is_true(json_get_field(pass, "changed")))
            terminal_write_pairs(out, json_get_field(pass, "stats"), arena);
        else
            buffer_append_string(out, "no change");
        buffer_append_char(out, '\n');
        bool has_corrections = json_get_field(json_get_field(pass, "stats"), "corrected");
        json_array_foreach(json_get_field(pass, "notes"), j, remark) terminal_write_template(
            out, has_corrections ? "  {name}: {reason}\n" : "  left {name}: {reason}\n", remark, arena);
    }
    for (const char *const *total = STRINGS("operator_count", "parameters", "flops");
         *total && json_get_field(response, "before"); total++) {
        buffer_printf(out, "%s ", string_equal(*total, "operator_count") ? "operators" : *total);
        write_total(out, json_get_field(response, "before"), *total, arena);
        buffer_append_string(out, " -> ");
        write_total(out, json_get_field(response, "after"), *total, arena);
        buffer_append_string(out, total[1] ? ", " : "\n");
    }
    terminal_write_template(out, "{graph}: version {version}\n", response, arena);
}

void format_graphs(Buffer *out, const json_t *response, Arena *arena) {
    terminal_write_list(out, response, "graphs",
                        STRINGS("name", "version", "nodes", "pass", "actor", "updated_at"), arena);
}

void format_history(Buffer *out, const json_t *response, Arena *arena) {
    terminal_write_list(out, response, "versions",
                        STRINGS("version", "pass", "nodes", "actor", "created_at", "params", "message"),
                        arena);
}

void format_runs(Buffer *out, const json_t *response, Arena *arena) {
    terminal_write_list(
        out, response, "runs",
        STRINGS("id", "graph", "status", "version", "actor", "created_at", "request", "error"), arena);
}

void format_passes(Buffer *out, const json_t *response, Arena *arena) {
    json_t *pass, *param;
    size_t i, j;
    json_array_foreach(json_get_field(response, "passes"), i, pass) {
        terminal_write_template(out, "{name}\n    {summary}\n", pass, arena);
        json_array_foreach(json_get_field(pass, "params"), j, param) {
            terminal_write_template(out,
                                    json_get_field(param, "default")
                                        ? "    {name} ({type}, default {default}): {summary}\n"
                                        : "    {name} ({type}): {summary}\n",
                                    param, arena);
            if (json_get_field(param, "choices"))
                terminal_write_template(out, "        {choices}\n", param, arena);
        }
    }
}

void format_rows(Buffer *out, const json_t *response, Arena *arena) {
    terminal_write_table(out, json_get_field(response, "columns"), json_get_field(response, "rows"), arena);
}
