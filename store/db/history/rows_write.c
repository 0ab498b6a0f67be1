// Encodes a delta as rows.
#include "codec/json/encode.h"
#include "db/history/batch.h"
#include "db/internal.h"

typedef struct {
    RowBatch batches[ROW_TABLE_COUNT];
    JsonEncoder json;
} RowWriter;

// Moves the encoder's output into a cell, which is NULL if the output is empty.
static void append_json_cell(Buffer *cells, const JsonEncoder *json) {
    cell_append_text(cells, json->out->size ? buffer_get_bytes(json->out) : (Bytes){});
    json->out->size = 0;
}

static void append_name_cell(Buffer *cells, const Name *name) {
    cell_append_text(cells, (Bytes){name->string, name->size});
}

static void append_info_cell(Buffer *cells, const JsonEncoder *json, const ValueInfo *info) {
    if (info) {
        json_write_open(json->out, '{');
        json_encode_value_info_fields(json, info);
        json_write_close(json->out, '}');
    }
    append_json_cell(cells, json);
}

static void write_tensor(RowWriter *writer, uint32_t node, uint32_t port, const OutputRecord *output) {
    Buffer *cells = writer->batches[ROW_TABLE_TENSORS].cells;
    const ValueInfo *info = &output->info;
    const Type *type = info->type;
    int64_t bytes = type_count_bytes(type);
    cell_append_integer(cells, node);
    cell_append_integer(cells, port);
    append_name_cell(cells, output->name);
    cell_append_string(cells, type && type->kind <= TYPE_SPARSE ? dtype_get_name(type->dtype) : nullptr);
    if (type && type->rank >= 0) json_encode_shape(&writer->json, type);
    append_json_cell(cells, &writer->json);
    cell_append_string(cells, attrs_get_string(info->attrs, "layout", nullptr));
    if (bytes < 0)
        cell_append_null(cells);
    else
        cell_append_integer(cells, bytes);
    cell_append_integer(cells, info->in_value_info);
    append_info_cell(
        cells, &writer->json,
        info->attrs || info->passthrough_fields.size || (type && !json_is_plain_type(type)) ? info : nullptr);
    batch_end_row(&writer->batches[ROW_TABLE_TENSORS]);
}

static void write_edge(RowWriter *writer, uint32_t node, uint32_t port, const InputRecord *input) {
    Buffer *cells = writer->batches[ROW_TABLE_EDGES].cells;
    cell_append_integer(cells, node);
    cell_append_integer(cells, port);
    cell_append_integer(cells, input->source);
    cell_append_integer(cells, input->port);
    cell_append_id(cells, input->capture);
    append_info_cell(cells, &writer->json, input->info);
    batch_end_row(&writer->batches[ROW_TABLE_EDGES]);
}

static void write_node(RowWriter *writer, const NodeRecord *node) {
    Buffer *cells = writer->batches[ROW_TABLE_NODES].cells;
    cell_append_integer(cells, node->id);
    cell_append_integer(cells, node->scope);
    cell_append_integer(cells, node->order);
    append_name_cell(cells, node->name);
    cell_append_string(cells, node->op->name);
    cell_append_string(cells, node->op->domain);
    cell_append_integer(cells, node->operand_count);
    json_encode_attrs(&writer->json, node->attrs);
    append_json_cell(cells, &writer->json);
    if (node->annotations) json_encode_attrs(&writer->json, node->annotations);
    append_json_cell(cells, &writer->json);
    cell_append_blob(cells, node->passthrough_fields);
    batch_end_row(&writer->batches[ROW_TABLE_NODES]);
    for (uint32_t i = 0; i < node->input_count; i++)
        if (node->inputs[i].source) write_edge(writer, node->id, i, &node->inputs[i]);
    for (uint32_t i = 0; i < node->output_count; i++) write_tensor(writer, node->id, i, &node->outputs[i]);
}

static void write_change(RowWriter *writer, const NodeChange *change) {
    uint32_t id = change_get_latest_record(change)->id;
    Buffer *cells = writer->batches[ROW_TABLE_CHANGES].cells;
    cell_append_integer(cells, id);
    cell_append_string(cells, change_get_kind_name(change->before, change->after));
    cell_append_string(cells, change->rule);
    batch_end_row(&writer->batches[ROW_TABLE_CHANGES]);
    EACH (origin, change->origins) {
        cell_append_integer(writer->batches[ROW_TABLE_ORIGINS].cells, id);
        cell_append_integer(writer->batches[ROW_TABLE_ORIGINS].cells, *origin);
        batch_end_row(&writer->batches[ROW_TABLE_ORIGINS]);
    }
}

static void write_scope(RowWriter *writer, const ScopeRecord *scope) {
    Buffer *cells = writer->batches[ROW_TABLE_SCOPES].cells;
    cell_append_integer(cells, scope->id);
    cell_append_id(cells, scope->owner);
    cell_append_string(cells, scope->info->attribute_name);
    cell_append_integer(cells, scope->info->position);
    json_write_open(writer->json.out, '{');
    json_encode_scope_fields(&writer->json, scope->info, record_is_function(scope));
    buffer_append_char(writer->json.out, '}');
    append_json_cell(cells, &writer->json);
    batch_end_row(&writer->batches[ROW_TABLE_SCOPES]);
}

// Sets `died` in the last state of the row of `table` with the id ?3, without reading its earlier states.
#define END_LAST_STATE(table)                                                 \
    "UPDATE OR ROLLBACK " table " SET died = ?2 WHERE graph = ?1 AND id = ?3" \
    " AND born = (SELECT max(born) FROM " table " WHERE graph = ?1 AND id = ?3)"

// Passes tend to change consecutive ids, and one statement for each range of ids is twice as fast as a seek
// for each id. But a range also scans every earlier state, so ranges are used only up to this version.
static constexpr int64_t MAX_RANGE_UPDATE_VERSION = 16;

static void end_node_states(Connection *connection, int64_t graph, int64_t version, const Delta *delta,
                            Hasher *ended_ids) {
    int64_t first_id = 0;
    EACH (change, delta->nodes) {
        if (!change->before) continue;
        int64_t id = change->before->id;
        const NodeRecord *next = change == &LAST(delta->nodes) ? nullptr : change[1].before;
        hasher_update(ended_ids, &id, sizeof id);
        if (version > MAX_RANGE_UPDATE_VERSION) {
            statement_execute(
                connection_prepare(connection, END_LAST_STATE("node_rows"), "iii", graph, version, id));
            continue;
        }
        if (!first_id) first_id = id;
        if (next && next->id == id + 1) continue;
        statement_execute(connection_prepare(
            connection,
            "UPDATE OR ROLLBACK node_rows SET died = ?2 WHERE graph = ?1 AND id BETWEEN ?3 AND ?4 "
            "AND died = " OPEN_VALID_TO,
            "iiii", graph, version, first_id, id));
        first_id = 0;
    }
}

static void end_scope_states(Connection *connection, int64_t graph, int64_t version, const Delta *delta,
                             Hasher *ended_ids) {
    EACH (change, delta->scopes) {
        if (!change->before) continue;
        int64_t id = change->before->id;
        statement_execute(
            connection_prepare(connection, END_LAST_STATE("scope_rows"), "iii", graph, version, id));
        hasher_update(ended_ids, &id, sizeof id);
    }
}

Digest rows_write_version(Connection *connection, Arena *scratch, int64_t graph, int64_t version,
                          const Delta *delta, Weights *weights) {
    RowWriter writer = {.json = {.out = buffer_new(scratch),
                                 .weights = weights,
                                 .scratch = arena_new_child(scratch),
                                 .payloads = nullptr}};
    RowHashers hashers = row_hashers_new();
    for (int i = 0; i < ROW_TABLE_COUNT; i++)
        writer.batches[i] = batch_new(connection, scratch, &row_tables[i], graph, version, &hashers.added[i]);
    EACH (change, delta->nodes) write_change(&writer, change);
    end_node_states(connection, graph, version, delta, &hashers.ended_nodes);
    end_scope_states(connection, graph, version, delta, &hashers.ended_scopes);
    EACH (change, delta->scopes)
        if (change->after) write_scope(&writer, change->after);
    EACH (change, delta->nodes) {
        if (change->after) write_node(&writer, change->after);
        arena_clear(writer.json.scratch);
    }
    for (int i = 0; i < ROW_TABLE_COUNT; i++) batch_finish(&writer.batches[i]);
    return row_hashers_finish(&hashers);
}

void rows_prepare_statements(Connection *connection) {
    for (int i = 0; i < ROW_TABLE_COUNT; i++) {
        RowBatch batch = batch_new(connection, connection->arena, &row_tables[i], 0, 0, nullptr);
        batch_prepare_statement(&batch);
    }
}
