#include "transforms/shard/collective_decompose.h"

#include "analysis/analysis.h"
#include "ir/verify.h"
#include "transforms/shard/deployment.h"

#include <inttypes.h>

static OpCode get_reduction_opcode(const Node *node) {
    static const char *const names[] = {"sum", "max", "min", "prod"};
    static const OpCode opcodes[] = {OP_Sum, OP_Max, OP_Min, OP_Mul};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (string_equal(attrs_get_string(node->attrs, "reduction", "sum"), names[i])) return opcodes[i];
    return OP_Unknown;
}

static bool is_reduction(const Node *node) {
    return node_get_opcode(node) == PB_AllReduce || node_get_opcode(node) == OP_Unknown;
}

static bool check_attributes(const Node *node, int64_t device_count, Error *error) {
    int64_t group_size =
        attrs_get_int(node->attrs, ATTR_GROUP_FACTOR, attrs_get_int(node->attrs, "group_size", 0));
    int64_t axis = attrs_get_int(node->attrs, "axis", 0);
    if (group_size != device_count)
        return fail(error, ERROR_INVALID,
                    "the group has %" PRId64 " devices, but the graph is sharded for %" PRId64, group_size,
                    device_count);
    if (axis < 0 || axis > MAX_RANK)
        return fail(error, ERROR_INVALID, "attribute \"axis\" is %" PRId64 ", but must be from 0 to %d", axis,
                    MAX_RANK);
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (!node_get_operand(node, i)) return fail(error, ERROR_INVALID, "input %u is missing", i);
    if (node->bodies) return fail(error, ERROR_INVALID, "a collective must not have a body");
    uint32_t expected_count = is_reduction(node) ? node->operand_count : 1;
    if (node->output_count != expected_count)
        return fail(error, ERROR_INVALID, "the collective has %u outputs, expected %u", node->output_count,
                    expected_count);
    return get_reduction_opcode(node) ||
           fail(error, ERROR_INVALID,
                "attribute \"reduction\" is \"%.200s\", but must be sum, max, min or prod",
                attrs_get_string(node->attrs, "reduction", "sum"));
}

bool collective_check_attrs(const Node *node, int64_t device_count, Error *error) {
    return check_attributes(node, device_count, error) || fail_at_node(node, error);
}

// Returns the rows of `shard` that `device` owns, which excludes a padding row and any overlap.
static Value *emit_owned_rows(NodeBuilder *builder, const Node *node, Value *shard, int axis, Value *bounds,
                              size_t device) {
    const Literal *literal = value_get_literal(bounds);
    if (literal && literal->dtype == DT_INT64 && (size_t)literal->count > device + 1) {
        int64_t owned_range[2];
        blob_read(&builder->graph->weights, literal->blob, device * sizeof(int64_t), owned_range,
                  sizeof owned_range);
        int64_t owned_count = owned_range[1] - owned_range[0];
        if (owned_count > 0 &&
            owned_count == attrs_get_int(node->annotations, ANNOTATION_STORED_ROWS, owned_count))
            return shard;
    }
    Value *start = BUILD(builder, OP_Gather, nullptr, bounds, builder_emit_int(builder, (int64_t)device));
    Value *stop = BUILD(builder, OP_Gather, nullptr, bounds, builder_emit_int(builder, (int64_t)device + 1));
    Value *row_count = BUILD(builder, OP_Sub, nullptr, stop, start);
    return builder_emit_slice(builder, shard, axis, builder_emit_int(builder, 0), row_count);
}

static Value *concat_shards(NodeBuilder *builder, const Node *node, int axis, size_t device_count,
                            Value *const *operands) {
    Value **shards = NEW_ARRAY(builder->arena, Value *, device_count);
    for (size_t device = 0; device < device_count; device++)
        shards[device] =
            emit_owned_rows(builder, node, operands[device], axis, operands[device_count], device);
    return builder_emit_node(builder, OP_Concat, builder_add_int_attr(builder, nullptr, "axis", axis), shards,
                             device_count);
}

static Value *reduce_partials(NodeBuilder *builder, const Node *node, size_t device_count,
                              Value *const *partials, DType dtype) {
    OpCode opcode = get_reduction_opcode(node);
    // Sum takes only floats, and Mul only two operands.
    if (opcode == OP_Sum && !dtype_is_float(dtype)) opcode = OP_Add;
    if (opcode != OP_Add && opcode != OP_Mul)
        return builder_emit_node(builder, opcode, nullptr, partials, device_count);
    Value *result = partials[0];
    for (size_t device = 1; device < device_count; device++)
        result = BUILD(builder, opcode, nullptr, result, partials[device]);
    return result;
}

// An AllReduce that existed before sharding must still reduce over its original group.
static Value *reduce_over_original_group(NodeBuilder *builder, const Node *node, Value *sum,
                                         size_t device_count) {
    int64_t member_count = attrs_get_int(node->attrs, "group_size", 0) / (int64_t)device_count;
    if (!attrs_find(node->attrs, ATTR_GROUP_FACTOR) || member_count == 1) return sum;
    const Attrs *attrs = attrs_remove(builder->graph->arena, node->attrs, ATTR_GROUP_FACTOR);
    Value *operand = builder_ensure_capture(builder, builder->anchor->scope, sum);
    Node *outer =
        node_add(builder->anchor, PB_AllReduce,
                 member_count ? builder_add_int_attr(builder, attrs, "group_size", member_count) : attrs,
                 &operand, 1, 1);
    node_set_op(outer, node->op);
    return outer->outputs;
}

void collective_decompose_node(NodeBuilder *builder, const Node *node, size_t device_count,
                               Value *const *operands, size_t port, Value **results) {
    int axis = (int)attrs_get_int(node->attrs, "axis", 0);
    Value *replicated = operands[0];
    if (is_reduction(node)) {
        DType dtype = abstract_value_get(node_get_operand(node, port))->dtype;
        replicated = reduce_over_original_group(
            builder, node,
            reduce_partials(builder, node, device_count, operands + port * device_count, dtype),
            device_count);
    } else if (node_get_opcode(node) != PB_RankBroadcast) {
        replicated =
            builder_emit_zero_padding(builder, concat_shards(builder, node, axis, device_count, operands),
                                      attrs_find_list(node->attrs, "pads", ATTR_INT));
    }
    for (size_t device = 0; device < device_count; device++) {
        results[device] = replicated;
        if (node_get_opcode(node) != PB_HaloExchange) continue;
        Value *index = builder_emit_int(builder, (int64_t)device);
        Value *start = BUILD(builder, OP_Gather, nullptr, operands[2 * device_count + device], index);
        Value *stop = BUILD(builder, OP_Gather, nullptr, operands[3 * device_count + device], index);
        results[device] = builder_emit_slice(builder, replicated, axis, start, stop);
    }
}
