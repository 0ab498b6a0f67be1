#include "cli/terminal.h"

#include "base/json_write.h"

#include <uniwidth.h>

void terminal_write_value(Buffer *out, const json_t *value, Arena *arena) {
    if (json_is_string(value))
        buffer_append_escaped(out, json_get_bytes(value));
    else if (json_is_real(value))
        buffer_append_double(out, json_real_value(value), false);
    else if (json_is_integer(value))
        buffer_append_integer(out, json_integer_value(value));
    else if (value && !json_is_null(value) && !(json_is_object(value) && !json_object_size(value))) {
        Buffer *json = buffer_new(arena);
        json_write_tree(json, value);
        buffer_append_escaped(out, buffer_get_bytes(json));
    }
}

// A row is an array, or an object whose keys are the columns.
static const json_t *get_cell(const json_t *columns, const json_t *rows, size_t line, size_t column) {
    const json_t *heading = json_array_get(columns, column), *row = json_array_get(rows, line - 1);
    if (!line) return heading;
    return json_is_array(row) ? json_array_get(row, column)
                              : json_object_get(row, json_string_value(heading));
}

static int render_cell(Buffer *cell, const json_t *value, Arena *scratch) {
    cell->size = 0;
    terminal_write_value(cell, value, scratch);
    arena_clear(scratch);
    return u8_width((const uint8_t *)cell->data, cell->size, "UTF-8");
}

void terminal_write_table(Buffer *out, const json_t *columns, const json_t *rows, Arena *arena) {
    size_t column_count = json_array_size(columns);
    int *widths = NEW_ARRAY(arena, int, column_count);
    Buffer *cell = buffer_new(arena);
    Arena *scratch = arena_new_child(arena);
    for (size_t line = 0; line <= json_array_size(rows); line++) {
        for (size_t i = 0; i < column_count; i++) {
            int width = render_cell(cell, get_cell(columns, rows, line, i), scratch);
            widths[i] = MAX(widths[i], MIN(width, 80));
        }
    }
    for (size_t line = 0; line <= json_array_size(rows); line++) {
        for (size_t i = 0; i < column_count; i++) {
            int width = render_cell(cell, get_cell(columns, rows, line, i), scratch),
                padding = MAX(widths[i] - width, 0);
            bool is_number = json_is_number(get_cell(columns, rows, 1, i));
            buffer_printf(out, "%*s%s%*s  ", is_number ? padding : 0, "", buffer_get_string(cell),
                          is_number ? 0 : padding, "");
        }
        while (out->size && out->data[out->size - 1] == ' ') out->size--;
        buffer_append_char(out, '\n');
    }
}

void terminal_write_list(Buffer *out, const json_t *response, const char *key, const char *const *names,
                         Arena *arena) {
    json_t *columns = json_own(arena, json_array());
    for (; *names; names++) json_append_item(columns, json_string(*names));
    terminal_write_table(out, columns, json_get_field(response, key), arena);
    if (!json_get_field(response, "next")) return;
    buffer_append_string(out, "(more with --after ");
    terminal_write_value(out, json_get_field(response, "next"), arena);
    buffer_append_string(out, ")\n");
}

void terminal_write_template(Buffer *out, const char *template, const json_t *object, Arena *arena) {
    for (char *rest = arena_strdup(arena, template); rest;) {
        buffer_append_string(out, strsep(&rest, "{"));
        if (rest) terminal_write_value(out, json_get_field(object, strsep(&rest, "}")), arena);
    }
}

void terminal_write_pairs(Buffer *out, json_t *object, Arena *arena) {
    const char *key, *separator = "";
    json_t *value;
    json_object_foreach(object, key, value) {
        if (json_is_object(value) && !json_object_size(value)) continue;
        buffer_append_string(out, separator);
        buffer_append_escaped(out, bytes_from_string(key));
        buffer_append_string(out, json_is_object(value) ? " (" : " ");
        if (json_is_object(value))
            terminal_write_pairs(out, value, arena);
        else
            terminal_write_value(out, value, arena);
        if (json_is_object(value)) buffer_append_char(out, ')');
        separator = ", ";
    }
}
