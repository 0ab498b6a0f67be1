// Builds the nodes that compute a size at run time.
#include "transforms/shapes/size_change.h"

Value *size_change_add_node(SizeChange *change, Node *anchor, OpCode opcode, const Attrs *attrs,
                            Values operands) {
    Node *node = node_add(anchor, opcode, attrs, operands.items, operands.count, 1);
    analysis_infer_node(change->analysis, node);
    return node->outputs;
}

Value *size_change_add_ints(SizeChange *change, Node *anchor, const int64_t *values, int64_t count) {
    Value *constant =
        constant_add(anchor, literal_new(&change->run->graph->weights, DT_INT64, 1, &count, values));
    analysis_infer_node(change->analysis, constant->node);
    return constant;
}

static Value *add_element_gather(SizeChange *change, Node *anchor, Value *vector, int64_t index) {
    Value *indices = size_change_add_ints(change, anchor, &index, 1);
    return size_change_add_node(change, anchor, OP_Gather, nullptr, VALUE_LIST(vector, indices));
}

Value *size_change_add_size(SizeChange *change, Node *anchor, Value *tensor, int64_t axis) {
    return add_element_gather(
        change, anchor, size_change_add_node(change, anchor, OP_Shape, nullptr, VALUE_LIST(tensor)), axis);
}

bool size_change_set_operand(SizeChange *change, Node *node, size_t index, Value *value) {
    if (change->call)
        return size_change_fail_at_node(
            change, node,
            "input %zu holds an old input size, but the node is in the function that \"%.200s\" calls, which "
            "other calls may share; run \"inline\" first",
            index, node_get_label(change->call));
    Node *old_producer = node_get_operand(node, index)->node;
    node_set_operand(node, index, value);
    rewriter_erase_if_dead(&change->rewriter, old_producer);
    change->rewritten_count++;
    return true;
}

bool size_change_set_shape(SizeChange *change, Node *node, size_t index, const ShapeOperand *shape) {
    Arena *arena = change->run->arena, *graph_arena = change->run->graph->arena;
    Values parts = {};
    for (int start = 0, end; start < shape->entries.count; start = end) {
        int64_t constants[COUNT_OF(shape->entries.items)];
        for (end = start; end < shape->entries.count && !shape->computed[end] &&
                          sym_is_constant(shape->entries.items[end]);
             end++)
            constants[end - start] = shape->entries.items[end]->constant;
        Value *part = end > start ? size_change_add_ints(change, node, constants, end - start)
                      : shape->computed[start]
                          ? shape->computed[start]
                          : add_element_gather(change, node, node_get_operand(node, index), start);
        PUSH(arena, parts, part);
        end = MAX(end, start + 1);
    }
    const Attrs *attrs = attrs_set(graph_arena, nullptr, attr_from_int(graph_arena, "axis", 0));
    Value *operand =
        parts.count == 1 ? parts.items[0] : size_change_add_node(change, node, OP_Concat, attrs, parts);
    return size_change_set_operand(change, node, index, operand);
}
