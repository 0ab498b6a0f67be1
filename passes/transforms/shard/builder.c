#include "transforms/shard/builder.h"

NodeBuilder builder_new(Graph *graph, Arena *arena) {
    return (NodeBuilder){.graph = graph,
                         .arena = arena,
                         .anchor = graph->root->output,
                         .node_cache = hash_map_new(arena),
                         .capture_cache = hash_map_new(arena),
                         .key = buffer_new(arena)};
}

static HashMapEntry *get_capture_entry(NodeBuilder *builder, const Scope *scope, const Value *value) {
    const void *key[] = {scope, value};
    return hash_map_get_or_add(&builder->capture_cache, HASH_KEY(key));
}

void builder_register_capture(NodeBuilder *builder, Node *capture) {
    get_capture_entry(builder, capture->scope, value_get_origin(capture->outputs))->value = capture->outputs;
}

Value *builder_ensure_capture(NodeBuilder *builder, Scope *scope, Value *value) {
    if (!value || value->node->scope == scope) return value;
    HashMapEntry *entry = get_capture_entry(builder, scope, value);
    if (!entry->value)
        entry->value = scope_add_capture(scope, builder_ensure_capture(builder, scope->owner->scope, value));
    return entry->value;
}

void builder_set_input(NodeBuilder *builder, Input *input, Value *value) {
    Value *old_value = input->value;
    if (old_value && value_get_origin(old_value) == value) return;
    input_set_value(input, builder_ensure_capture(builder, input->user->scope, value));
    if (old_value && !old_value->uses) PUSH(builder->arena, builder->dead_candidates, old_value->node);
}

void builder_remove_dead_nodes(NodeBuilder *builder) {
    while (builder->dead_candidates.count) {
        cancellation_check();
        Node *node = POP(builder->dead_candidates);
        bool is_removable = node->outer || (node_get_opcode(node) == OP_Const &&
                                            !attrs_find(node->annotations, ANNOTATION_PINNED));
        if (!node->scope || !is_removable || node->outputs->uses || node_has_control_edges(node)) continue;
        if (node->outer) PUSH(builder->arena, builder->dead_candidates, node->outer->value->node);
        node_remove(node);
    }
}

static Node *find_anchor(const NodeBuilder *builder, Value *const *operands, size_t count) {
    Node *anchor = builder->anchor;
    for (; anchor->scope->owner; anchor = anchor->scope->owner)
        for (size_t i = 0; i < count; i++)
            if (operands[i]->node->scope == anchor->scope) return anchor;
    return anchor;
}

static Buffer *begin_cache_key(NodeBuilder *builder, OpCode opcode, size_t count) {
    size_t header[] = {opcode, count};
    builder->key->size = 0;
    buffer_append(builder->key, header, sizeof header);
    return builder->key;
}

Value *builder_emit_node(NodeBuilder *builder, OpCode opcode, const Attrs *attrs, Value *const *operands,
                         size_t count) {
    Buffer *key = begin_cache_key(builder, opcode, count);
    buffer_append(key, operands, count * sizeof *operands);
    for (size_t i = 0; i < attrs_count(attrs); i++) {
        const Attr *attr = &attrs->items[i];
        buffer_append_string(key, attr->name);
        if (attr->kind == ATTR_INT) buffer_append(key, attr->ints, attr->count * sizeof(int64_t));
        if (attr->kind == ATTR_STRING && attr->count) buffer_append_string(key, attr->strings->data);
    }
    HashMapEntry *entry = hash_map_get_or_add(&builder->node_cache, buffer_get_bytes(key));
    if (entry->value) return entry->value;
    Node *node = node_add(find_anchor(builder, operands, count), opcode, attrs, nullptr, count, 1);
    const Node *owner = node->scope->owner;
    for (size_t i = 0; i < count; i++) builder_set_input(builder, &node->inputs[i], operands[i]);
    if (owner && attrs_find(owner->annotations, ANNOTATION_PARTITION))
        node_set_annotations(node,
                             builder_add_int_attr(builder, nullptr, ANNOTATION_SCOPE_ID, node->scope->id));
    return entry->value = node->outputs;
}

const Attrs *builder_add_int_attr(const NodeBuilder *builder, const Attrs *attrs, const char *name,
                                  int64_t value) {
    return attrs_set(builder->graph->arena, attrs, attr_from_int(builder->graph->arena, name, value));
}

const Attrs *builder_add_string_attr(const NodeBuilder *builder, const Attrs *attrs, const char *name,
                                     const char *string) {
    return attrs_set(builder->graph->arena, attrs, attr_from_string(builder->graph->arena, name, string));
}

static Value *build_constant(NodeBuilder *builder, DType dtype, int rank, int64_t count, const void *data) {
    Buffer *key = begin_cache_key(builder, OP_Const, (size_t)rank);
    buffer_append_char(key, (char)dtype);
    buffer_append(key, data, (size_t)dtype_count_bytes(dtype, count));
    HashMapEntry *entry = hash_map_get_or_add(&builder->node_cache, buffer_get_bytes(key));
    if (!entry->value)
        entry->value = constant_add(find_anchor(builder, nullptr, 0),
                                    literal_new(&builder->graph->weights, dtype, rank, &count, data));
    return entry->value;
}

Value *builder_emit_ints(NodeBuilder *builder, const int64_t *values, size_t count) {
    return build_constant(builder, DT_INT64, 1, (int64_t)count, values);
}

Value *builder_emit_int(NodeBuilder *builder, int64_t value) {
    return builder_emit_ints(builder, &value, 1);
}

Value *builder_emit_scalar(NodeBuilder *builder, DType dtype, int64_t value) {
    int64_t data = 0;
    if (dtype_is_float(dtype))
        element_set_double(dtype, &data, 0, (double)value);
    else
        element_set_integer(dtype, &data, 0, value);
    return build_constant(builder, dtype, 0, 1, &data);
}

Value *builder_emit_slice(NodeBuilder *builder, Value *operand, int axis, Value *start, Value *stop) {
    return BUILD(builder, OP_Slice, nullptr, operand, start, stop, builder_emit_int(builder, axis));
}

Value *builder_emit_axis_view(NodeBuilder *builder, OpCode opcode, Value *tensor, int64_t axis) {
    if (scope_get_opset(builder->graph->root, "") >= 13)
        return BUILD(builder, opcode, nullptr, tensor, builder_emit_int(builder, axis));
    Arena *arena = builder->graph->arena;
    return BUILD(builder, opcode, attrs_set(arena, nullptr, attr_from_ints(arena, "axes", &axis, 1)), tensor);
}

Value *builder_emit_zero_padding(NodeBuilder *builder, Value *operand, const Attr *pads) {
    if (!pads) return operand;
    if (scope_get_opset(builder->graph->root, "") < 11)
        return BUILD(builder, OP_Pad, attrs_set(builder->graph->arena, nullptr, *pads), operand);
    return BUILD(builder, OP_Pad, nullptr, operand, builder_emit_ints(builder, pads->ints, pads->count));
}
