#include "transforms/shard/deployment.h"

#include "base/json_write.h"
#include "ir/edit.h"
#include "ir/order.h"
#include "ops/op_table.h"

bool shard_supports_bodies(const Node *node) {
    return control_flow_get_inferable_kind(node) ||
           (node->bodies && node_get_opcode(node) == OP_PartitionedCall);
}

static Bytes format_deployment_record(const Node *input, int64_t device, const char *device_type,
                                      Buffer *out) {
    const Graph *graph = input->scope->graph;
    out->size = 0;
    json_write_open(out, '{');
    json_write_integer_field(out, "id", device);
    json_write_string_field(out, "device_type", device_type);
    json_write_string_field(out, "graph", graph->root->info->name ? graph->root->info->name : "");
    json_write_string_field(out, "device_id_input", input->outputs->name->string);
    json_write_bool_field(out, "returns_result", device == 0);
    json_write_close(out, '}');
    return bytes_copy(graph->arena, buffer_get_bytes(out));
}

Value *shard_add_deployment(Graph *graph, int64_t device_count, const char *device_type, Arena *scratch) {
    Arena *arena = graph->arena;
    Nodes inputs = scope_list_inputs(graph->root, scratch);
    int64_t index = inputs.count ? attrs_get_int(LAST(inputs)->attrs, "index", 0) + 1 : 0;
    Node *input = scope_add_input(
        graph->root, graph_make_unique_name(graph, "device_id", (uint32_t)graph->nodes.count), (size_t)index);
    node_set_annotation(input, attr_from_int(arena, ANNOTATION_DEVICES, device_count));
    value_set_type(input->outputs, type_from_sizes(arena, DT_INT64, 0, nullptr));
    Bytes *records = NEW_ARRAY(arena, Bytes, device_count);
    Buffer *buffer = buffer_new(scratch);
    for (int64_t device = 0; device < device_count; device++)
        records[device] = format_deployment_record(input, device, device_type, buffer);
    ScopeInfo *info = CLONE(arena, graph->root->info, 1);
    info->attrs = attrs_set(arena, info->attrs,
                            (Attr){.name = ATTR_DEPLOYMENT,
                                   .kind = ATTR_STRING,
                                   .is_list = true,
                                   .count = (size_t)device_count,
                                   .strings = records});
    scope_set_info(graph->root, info);
    return input->outputs;
}

static bool uses_passbook_domain(const Graph *graph) {
    EACH (node, graph->nodes)
        if (*node && string_equal((*node)->op->domain, PASSBOOK_DOMAIN)) return true;
    return false;
}

void shard_remove_deployment(Graph *graph) {
    node_remove(sharding_find_device_id_input(graph));
    ScopeInfo *info = CLONE(graph->arena, graph->root->info, 1);
    info->attrs = attrs_remove(graph->arena, info->attrs, ATTR_DEPLOYMENT);
    info->opsets.count = info->opsets.capacity = 0;
    EACH (opset, graph->root->info->opsets)
        if (!string_equal(opset->domain, PASSBOOK_DOMAIN) || uses_passbook_domain(graph))
            PUSH(graph->arena, info->opsets, *opset);
    scope_set_info(graph->root, info);
}
