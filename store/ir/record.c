#include "ir/record.h"

#include "ir/edit.h"

NodeRecord *record_from_node(Arena *arena, const Node *node) {
    NodeRecord *record = arena_alloc_raw(arena, sizeof *record);
    *record = (NodeRecord){
        .id = node->id,
        .scope = node->scope->id,
        .order = node->order,
        .name = node->name,
        .op = node->op,
        .attrs = node->attrs,
        .annotations = node->annotations,
        .passthrough_fields = node->passthrough_fields,
        .operand_count = node->operand_count,
        .input_count = node->input_count,
        .output_count = node->output_count,
        .inputs = NEW_ARRAY(arena, InputRecord, node->input_count),
        .outputs = arena_alloc_raw(arena, node->output_count * sizeof(OutputRecord)),
    };
    for (uint32_t i = 0; i < node->input_count; i++) {
        const Input *input = &node->inputs[i];
        const Value *value = input->value;
        if (!value) continue;
        const char *label = value->port == CONTROL_PORT ? node_get_label(value->node) : value->name->string;
        uint32_t capture = input->capture ? input->capture->id : 0;
        record->inputs[i] = (InputRecord){.source = value->node->id,
                                          .port = value->port,
                                          .capture = capture,
                                          .info = input->info,
                                          .label = label};
    }
    for (uint32_t i = 0; i < node->output_count; i++)
        record->outputs[i] = (OutputRecord){.name = node->outputs[i].name, .info = node->outputs[i].info};
    return record;
}

ScopeRecord *record_from_scope(Arena *arena, const Scope *scope) {
    ScopeRecord record = {.id = scope->id, .owner = scope->owner ? scope->owner->id : 0, .info = scope->info};
    return CLONE(arena, &record, 1);
}

bool value_info_equal(const ValueInfo *a, const ValueInfo *b) {
    static const ValueInfo empty_info;
    if (a == b) return true;
    a = a ? a : &empty_info;
    b = b ? b : &empty_info;
    return a->in_value_info == b->in_value_info && type_equal(a->type, b->type) &&
           bytes_equal(a->passthrough_fields, b->passthrough_fields) && attrs_equal(a->attrs, b->attrs);
}

static bool input_records_equal(const InputRecord *a, const InputRecord *b) {
    return a->source == b->source && a->port == b->port && a->capture == b->capture &&
           value_info_equal(a->info, b->info);
}

bool node_records_equal(const NodeRecord *a, const NodeRecord *b) {
    MATCH(a->scope == b->scope && a->order == b->order && a->operand_count == b->operand_count);
    MATCH(a->input_count == b->input_count && a->output_count == b->output_count);
    for (uint32_t i = 0; i < a->input_count; i++) MATCH(input_records_equal(&a->inputs[i], &b->inputs[i]));
    for (uint32_t i = 0; i < a->output_count; i++) {
        MATCH(string_equal(a->outputs[i].name->string, b->outputs[i].name->string));
        MATCH(value_info_equal(&a->outputs[i].info, &b->outputs[i].info));
    }
    return string_equal(a->name->string, b->name->string) && string_equal(a->op->name, b->op->name) &&
           string_equal(a->op->domain, b->op->domain) &&
           bytes_equal(a->passthrough_fields, b->passthrough_fields) &&
           attrs_equal(a->annotations, b->annotations) && attrs_equal(a->attrs, b->attrs);
}

static bool scope_infos_equal(const ScopeInfo *a, const ScopeInfo *b) {
    MATCH(a->opsets.count == b->opsets.count && a->parameters.count == b->parameters.count);
    for (size_t i = 0; i < a->opsets.count; i++) {
        MATCH(a->opsets.items[i].version == b->opsets.items[i].version);
        MATCH(string_equal(a->opsets.items[i].domain, b->opsets.items[i].domain));
    }
    for (size_t i = 0; i < a->parameters.count; i++)
        MATCH(string_equal(a->parameters.items[i], b->parameters.items[i]));
    return string_equal(a->name, b->name) && string_equal(a->attribute_name, b->attribute_name) &&
           a->position == b->position && attrs_equal(a->attrs, b->attrs) &&
           bytes_equal(a->passthrough_fields, b->passthrough_fields) && string_equal(a->domain, b->domain) &&
           string_equal(a->overload, b->overload) && attrs_equal(a->defaults, b->defaults) &&
           a->ir_version == b->ir_version && a->model_version == b->model_version &&
           string_equal(a->producer_name, b->producer_name) &&
           string_equal(a->producer_version, b->producer_version) &&
           bytes_equal(a->model_passthrough_fields, b->model_passthrough_fields);
}

bool scope_records_equal(const ScopeRecord *a, const ScopeRecord *b) {
    return a->owner == b->owner && scope_infos_equal(a->info, b->info);
}

bool record_restore_node(Graph *graph, const NodeRecord *record) {
    MATCH(record->id && record->scope < graph->scopes.count && graph->scopes.items[record->scope]);
    Scope *scope = graph->scopes.items[record->scope];
    Node *node = graph_find_node(graph, record->id);
    if (!node) node = node_create(scope, record->id, record->op, record->output_count, record->order);
    if (node->scope != scope || node->order != record->order) node_move(node, scope, record->order);
    node_set_output_count(node, record->output_count);
    node->op = record->op;
    node_set_name(node, record->name);
    node->attrs = record->attrs;
    node->annotations = record->annotations;
    node->passthrough_fields = record->passthrough_fields;
    for (uint32_t i = 0; i < record->output_count; i++) {
        value_set_name(&node->outputs[i], record->outputs[i].name);
        node->outputs[i].info = record->outputs[i].info;
    }
    return true;
}

bool record_restore_edges(Graph *graph, const NodeRecord *record) {
    Node *node = graph_find_node(graph, record->id);
    node_set_operands(node, nullptr, record->operand_count);
    for (uint32_t i = 0; i < record->input_count; i++) {
        const InputRecord *edge = &record->inputs[i];
        if (!edge->source) continue;
        Node *source = graph_find_node(graph, edge->source), *capture = graph_find_node(graph, edge->capture);
        MATCH(source && edge->port >= CONTROL_PORT && edge->port < (int32_t)source->output_count);
        MATCH(!edge->capture || (capture && capture->output_count == 1));
        Value *value =
            edge->port == CONTROL_PORT ? node_ensure_control_output(source) : &source->outputs[edge->port];
        if (i < record->operand_count)
            input_set_value(&node->inputs[i], value);
        else
            node_append_input(node, value, capture);
        node->inputs[MIN(i, node->input_count - 1)].info = edge->info;
    }
    return true;
}

static bool restore_records(Graph *graph, const Records *records) {
    EACH (scope, records->scopes) scope_create(graph, (*scope)->id, nullptr, (*scope)->info);
    EACH (node, records->nodes) MATCH(record_restore_node(graph, *node));
    EACH (record, records->scopes) {
        Scope *scope = graph->scopes.items[(*record)->id];
        Node *owner = graph_find_node(graph, (*record)->owner);
        MATCH(scope->output && (!(*record)->owner || (owner && scope->info->attribute_name)));
        if (owner)
            scope_set_owner(scope, owner);
        else if (scope_is_function(scope))
            graph_register_function(scope);
    }
    EACH (node, records->nodes) MATCH(record_restore_edges(graph, *node));
    return graph->root;
}

bool graph_restore(Graph *graph, const Records *records, Error *error) {
    return restore_records(graph, records) ||
           fail(error, ERROR_INTERNAL, "the stored rows do not form a graph; the database is damaged");
}

void graph_reserve_ids(Graph *graph, uint32_t next_node, uint32_t next_scope) {
    while (graph->nodes.count < next_node) PUSH(graph->arena, graph->nodes, nullptr);
    while (graph->scopes.count < next_scope) PUSH(graph->arena, graph->scopes, nullptr);
    graph->nodes.count = next_node;
    graph->scopes.count = next_scope;
}

const char *record_get_label(const NodeRecord *node) {
    if (node->name->size) return node->name->string;
    return node->output_count && node->outputs->name->size ? node->outputs->name->string : node->op->name;
}

bool record_has_edge(const NodeRecord *node, const NodeRecord *other, uint32_t index) {
    if (!node) return false;
    const InputRecord *expected = &other->inputs[index];
    bool is_operand = index < other->operand_count;
    if (is_operand && index >= node->operand_count) return false;
    // Only operands have a fixed index, but other inputs rarely move far, so search outwards from `index`.
    uint32_t first = is_operand ? index : node->operand_count,
             count = is_operand ? 1 : node->input_count - first;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t step = i % 2 ? count - (i + 1) / 2 : i / 2; // 0, -1, 1, -2, …
        const InputRecord *input =
            &node->inputs[first + (step + index - MIN(index, other->operand_count)) % count];
        if (input->source == expected->source && input->port == expected->port &&
            input->capture == expected->capture)
            return true;
    }
    return false;
}
