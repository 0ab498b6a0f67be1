#include "rewrite/match.h"

#include "ir/schema/schema.h"

#include <math.h>

static constexpr int MAX_FREED_NODES = 256;

Node *rewriter_get_producer(const Rewriter *rewriter, const Value *value) {
    bool is_plain = value && value->port == 0 && op_get_info(value->node)->infer && !value->info.attrs;
    return is_plain && !rewriter_is_opaque(rewriter, value->node) ? value->node : nullptr;
}

Node *rewriter_match_producer(const Rewriter *rewriter, const Value *value, OpCode code) {
    return value && node_get_opcode(value->node) == code ? rewriter_get_producer(rewriter, value) : nullptr;
}

bool rewrite_has_only_first_output_used(const Node *node) {
    for (uint32_t i = 1; i < node->output_count; i++) MATCH(!node->outputs[i].uses);
    return true;
}

bool rewrite_has_single_use(const Value *value) {
    return value->use_count == 1 && rewrite_has_only_first_output_used(value->node);
}

Node *rewriter_match_single_use_producer(const Rewriter *rewriter, const Value *value, OpCode code) {
    return value && rewrite_has_single_use(value) ? rewriter_match_producer(rewriter, value, code) : nullptr;
}

bool rewriter_is_splat_constant(Rewriter *rewriter, const Value *value, double number) {
    const Literal *literal = abstract_value_get(value)->literal;
    MATCH(literal && literal->count && dtype_is_numeric(literal->dtype));
    // The first element decides nearly every case, without loading a whole weight.
    int64_t first = 0;
    blob_read(&rewriter->graph->weights, literal->blob, 0, &first,
              (size_t)dtype_count_bytes(literal->dtype, 1));
    MATCH(element_get_double(literal->dtype, &first, 0) == number);
    const void *data =
        abstract_value_load_data(rewriter->analysis, abstract_value_get(value), rewriter->scratch);
    for (int64_t i = 1; i < literal->count; i++) MATCH(element_get_double(literal->dtype, data, i) == number);
    return true;
}

bool rewrite_is_approximately_equal(double a, double b) {
    return fabs(a - b) <= 1e-6 * fabs(b);
}

bool rewriter_is_approximate_scalar(Rewriter *rewriter, const Value *value, double number) {
    double actual;
    return abstract_value_get_scalar(rewriter->analysis, abstract_value_get(value), &actual) &&
           rewrite_is_approximately_equal(actual, number);
}

int rewrite_find_constant_operand(const Node *node) {
    bool left = abstract_value_get(node_get_operand(node, 0))->literal,
         right = abstract_value_get(node_get_operand(node, 1))->literal;
    return left == right ? -1 : right;
}

Value *rewriter_emit_node(Rewriter *rewriter, Node *anchor, OpCode code, const Attrs *attrs,
                          Value *const *operands, size_t count) {
    return rewriter_notify_inserted(rewriter, node_add(anchor, code, attrs, operands, count, 1))->outputs;
}

Value *rewriter_emit_constant(Rewriter *rewriter, Node *anchor, DType dtype, int rank, const int64_t *sizes,
                              const void *data) {
    return rewriter_notify_inserted(
               rewriter,
               constant_add(anchor, literal_new(&rewriter->graph->weights, dtype, rank, sizes, data))->node)
        ->outputs;
}

Value *rewriter_emit_literal(Rewriter *rewriter, Node *anchor, const Literal *literal) {
    Arena *arena = rewriter->graph->arena;
    if (literal->blob->arena != arena)
        return rewriter_emit_constant(rewriter, anchor, literal->dtype, literal->rank, literal->dims,
                                      literal->blob->data);
    return rewriter_notify_inserted(
               rewriter,
               constant_add(anchor, literal_reshape(arena, literal, literal->rank, literal->dims))->node)
        ->outputs;
}

Value *rewriter_emit_ints(Rewriter *rewriter, Node *anchor, const int64_t *values, int count) {
    return rewriter_emit_constant(rewriter, anchor, DT_INT64, 1, &(int64_t){count}, values);
}

void rewriter_set_list_operand(Rewriter *rewriter, Node *node, const char *attr, const int64_t *values,
                               int count) {
    if (schema_find_attr(schema_find_for_node(node), attr))
        node_set_attr(node, attr_from_ints(rewriter->graph->arena, attr, values, (size_t)count));
    else
        node_set_operand(node, node->operand_count, rewriter_emit_ints(rewriter, node, values, count));
}

int64_t rewriter_get_int_attr(const Node *node, const char *name) {
    return schema_get_int(node_get_opcode(node), scope_get_opset(node->scope, ""), node->attrs, name);
}

double rewriter_get_float_attr(const Node *node, const char *name) {
    return schema_get_float(node_get_opcode(node), scope_get_opset(node->scope, ""), node->attrs, name);
}

const Attrs *rewriter_make_int_attrs(const Rewriter *rewriter, const char *name, int64_t value) {
    return attrs_set(rewriter->graph->arena, nullptr, attr_from_int(rewriter->graph->arena, name, value));
}

bool rewriter_replace_op_in_place(Rewriter *rewriter, Node *node, OpCode code, const Attrs *attrs,
                                  Value *const *operands, size_t count) {
    size_t old_count = node->operand_count;
    Value **old = NEW_ARRAY(rewriter->scratch, Value *, old_count);
    for (size_t i = 0; i < old_count; i++) old[i] = node_get_operand(node, i);
    if (node_get_opcode(node) != code) node_set_op(node, graph_get_known_op(rewriter->graph, code));
    node_set_attrs(node, attrs);
    node_set_operands(node, operands, count);
    for (size_t i = 0; i < old_count; i++)
        if (old[i]) rewriter_erase_replaced_if_dead(rewriter, old[i]->node, node);
    return true;
}

bool rewriter_replace_operand(Rewriter *rewriter, Node *node, size_t index, Value *value) {
    Value *old = node_get_operand(node, index);
    node_set_operand(node, index, value);
    if (old)
        rewriter_erase_replaced_if_dead(rewriter, old->node,
                                        node_get_opcode(value->node) == OP_Const ? value->node : node);
    return true;
}

bool rewriter_replace_node_keeping_name(Rewriter *rewriter, Node *node, Value *value) {
    Name *name = node->outputs->name;
    rewriter_replace_node(rewriter, node, value);
    value_set_name(value, name);
    return true;
}

static int64_t count_freed_bytes(const Value *value, int *remaining_node_count) {
    if (!value || !rewrite_has_single_use(value) || value->port || !abstract_value_get(value)->literal ||
        value->node->outer || --*remaining_node_count < 0)
        return 0;
    int64_t total = rewrite_estimate_node_bytes(value->node);
    for (uint32_t i = 0; i < value->node->operand_count; i++)
        total += count_freed_bytes(node_get_operand(value->node, i), remaining_node_count);
    return total;
}

int64_t rewrite_count_freed_bytes(const Value *value) {
    return count_freed_bytes(value, &(int){MAX_FREED_NODES});
}

bool rewriter_is_within_size_budget(const Rewriter *rewriter, int64_t bytes, int64_t freed_bytes) {
    return bytes <= NEGLIGIBLE_CONSTANT_BYTES + freed_bytes + MAX(rewriter->saved_bytes, 0);
}
