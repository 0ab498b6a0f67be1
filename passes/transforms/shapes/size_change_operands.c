// Operands that keep an old size although another operand of their node has changed: the sizes of Expand and
// Resize, and constants such as a class token, a mask of zeros or an initial state.
#include "ir/schema/schema.h"
#include "transforms/shapes/size_change.h"

constexpr int MAX_PRODUCER_DEPTH = 6;

// An axis of an operand. A negative one counts from the end.
typedef struct {
    size_t operand; // the operand index
    int axis;       // the axis index
} OperandAxis;

static bool has_equal_rows(SizeChange *change, const AbstractValue *abstract_value, int axis) {
    const Literal *literal = abstract_value->literal;
    MATCH(literal->count > 0 && literal->dtype != DT_STRING && dtype_get_bit_width(literal->dtype) % 8 == 0);
    size_t row_count = (size_t)literal->dims[axis];
    size_t row_bytes = (size_t)dtype_count_bytes(
        literal->dtype, literal_count_elements(literal->rank - axis - 1, literal->dims + axis + 1));
    const char *data = abstract_value_load_data(change->analysis, abstract_value, change->rewriter.scratch);
    bool is_equal = true;
    for (size_t block = 0; block < literal->blob->size && is_equal; block += row_count * row_bytes) {
        cancellation_check();
        is_equal = !memcmp(data + block, data + block + row_bytes, (row_count - 1) * row_bytes);
    }
    arena_clear(change->rewriter.scratch);
    return is_equal;
}

// Returns whether all slices of `value` along `axis`, which counts from the end, are provably equal.
static bool is_uniform_on_axis(SizeChange *change, Value *value, int axis, int depth) {
    const AbstractValue *abstract_value = abstract_value_get(value);
    const Node *producer = value_get_origin(value)->node;
    MATCH(abstract_value->rank >= 0 && depth < MAX_PRODUCER_DEPTH);
    if (abstract_value->rank < -axis ||
        sym_equals_constant(abstract_value_get_dim(abstract_value, axis), 1) ||
        node_get_opcode(producer) == OP_ConstantOfShape)
        return true;
    if (abstract_value->literal) return has_equal_rows(change, abstract_value, abstract_value->rank + axis);
    bool copies_input = node_get_opcode(producer) == OP_Expand || node_get_opcode(producer) == OP_Tile ||
                        node_get_opcode(producer) == OP_Identity;
    MATCH(copies_input || op_has_trait(producer, TRAIT_ELEMENTWISE));
    for (uint32_t i = 0; i < (copies_input ? 1 : MIN(producer->operand_count, 4)); i++)
        MATCH(!node_get_operand(producer, i) ||
              is_uniform_on_axis(change, node_get_operand(producer, i), axis, depth + 1));
    return copies_input || producer->operand_count <= 4;
}

// Returns whether the operand still has the size that the `reference` axis had before it changed.
static bool has_stale_size(const SizeChange *change, const Node *node, OperandAxis target,
                           OperandAxis reference) {
    const Value *source = node_get_operand(node, reference.operand);
    const Expr *size =
        abstract_value_get_dim(abstract_value_get(node_get_operand(node, target.operand)), target.axis);
    return sym_is_constant(size) &&
           size_change_affects_size(change,
                                    abstract_value_get_dim(abstract_value_get(source), reference.axis)) &&
           size == abstract_value_get_dim(size_change_get_old_abstract_value(change, source), reference.axis);
}

static Value *expand_to_reference(SizeChange *change, Node *node, Value *row, OperandAxis target,
                                  OperandAxis reference) {
    Arena *arena = change->run->graph->arena;
    Value *source = node_get_operand(node, reference.operand);
    Value *shape =
        size_change_add_size(change, node, source, abstract_value_get(source)->rank + reference.axis);
    int64_t ones[MAX_RANK];
    for (size_t i = 0; i < COUNT_OF(ones); i++) ones[i] = 1;
    if (target.axis < -1) {
        Value *trailing_ones = size_change_add_ints(change, node, ones, -target.axis - 1);
        shape = size_change_add_node(change, node, OP_Concat,
                                     attrs_set(arena, nullptr, attr_from_int(arena, "axis", 0)),
                                     VALUE_LIST(shape, trailing_ones));
    }
    return size_change_add_node(change, node, OP_Expand, nullptr, VALUE_LIST(row, shape));
}

// Gives a stale operand the size 1 if the node broadcasts it, else the size of `reference`. Both axes count
// from the end. An operand that cannot be adapted is left to check_trial_sizes(), unless the size is the
// batch.
static bool adapt_operand(SizeChange *change, Node *node, OperandAxis target, OperandAxis reference,
                          bool broadcasts) {
    Arena *arena = change->run->graph->arena;
    Value *operand = node_get_operand(node, target.operand), *row = operand;
    if (!has_stale_size(change, node, target, reference)) return true;
    bool is_one_row =
        sym_equals_constant(abstract_value_get_dim(abstract_value_get(operand), target.axis), 1);
    if ((is_one_row && broadcasts) || hash_map_get(&change->data_dependent_values, HASH_KEY(operand)))
        return true;
    if (!is_uniform_on_axis(change, operand, target.axis, 0) ||
        (!broadcasts && scope_get_opset(node->scope, "") < schema_get_first_opset(OP_Expand))) {
        const ChangedSize *changed = size_change_find_factor(
            change, abstract_value_get_dim(abstract_value_get(node_get_operand(node, reference.operand)),
                                           reference.axis));
        return !changed || !changed->is_batch ||
               size_change_fail_at_node(
                   change, node,
                   "input \"%.200s\" is a constant of the old batch size that cannot be repeated",
                   operand->name->string);
    }
    if (!is_one_row) {
        const Attrs *attrs = attrs_set(
            arena, nullptr, attr_from_int(arena, "axis", abstract_value_get(operand)->rank + target.axis));
        Value *first_index = size_change_add_ints(change, node, &(int64_t){}, 1);
        row = size_change_add_node(change, node, OP_Gather, attrs, VALUE_LIST(operand, first_index));
    }
    if (!broadcasts) row = expand_to_reference(change, node, row, target, reference);
    return size_change_set_operand(change, node, target.operand, row);
}

// Adapts the operands on `axis` to the first one whose size there has changed.
static bool align_axis(SizeChange *change, Node *node, int axis, bool broadcasts) {
    OperandAxis reference = {0, axis};
    while (reference.operand < node->operand_count &&
           !size_change_affects_size(
               change,
               abstract_value_get_dim(abstract_value_get(node_get_operand(node, reference.operand)), axis)))
        reference.operand++;
    for (size_t i = 0; i < node->operand_count && reference.operand < node->operand_count; i++)
        TRY(adapt_operand(change, node, (OperandAxis){i, axis}, reference, broadcasts));
    return true;
}

static bool align_operands(SizeChange *change, const OpContext *context) {
    int rank = 0, concat_axis = 0;
    for (uint32_t i = 0; i < context->node->operand_count; i++)
        rank = MAX(rank, op_get_input(context, i)->rank);
    bool is_concat = context->code == OP_Concat;
    if (is_concat && !op_read_axis_or_default(context, INT64_MAX, rank, &concat_axis)) return true;
    for (int axis = 0; axis < (context->code == OP_MatMul ? rank - 2 : rank); axis++)
        TRY((is_concat && axis == concat_axis) || align_axis(change, context->node, axis - rank, !is_concat));
    return true;
}

// The operands are X, W, R, B, sequence_lens, initial_h and initial_c.
static bool adapt_recurrent_operands(SizeChange *change, const OpContext *context) {
    OperandAxis batch = {0, attrs_get_int(context->attrs, "layout", 0) ? -3 : -2};
    TRY(adapt_operand(change, context->node, (OperandAxis){4, -1}, batch, false));
    for (size_t operand = 5; operand < 7; operand++)
        TRY(adapt_operand(change, context->node, (OperandAxis){operand, batch.axis}, batch, false));
    return true;
}

// Returns whether `entry` is the number that the first operand had on `axis` before that size changed.
static bool equals_old_size(const SizeChange *change, const OpContext *context, const Expr *entry,
                            int64_t axis) {
    return sym_is_constant(entry) &&
           !sym_is_constant(abstract_value_get_dim(op_get_input(context, 0), axis)) &&
           entry == abstract_value_get_dim(
                        size_change_get_old_abstract_value(change, node_get_operand(context->node, 0)), axis);
}

static bool adapt_expand_target(SizeChange *change, const OpContext *context) {
    ShapeOperand shape = {};
    bool is_rewritten = false;
    if (op_read_expr_list(context, nullptr, 1, &shape.entries) != LIST_KNOWN) return true;
    for (int i = 0; i < shape.entries.count; i++) {
        if (sym_equals_constant(shape.entries.items[i], 1) ||
            !equals_old_size(change, context, shape.entries.items[i], i - shape.entries.count))
            continue;
        shape.entries.items[i] = op_make_constant_dim(context, 1);
        is_rewritten = true;
    }
    return !is_rewritten || size_change_set_shape(change, context->node, 1, &shape);
}

// The batch and channel sizes are taken from the input. A constant spatial size may be intentional.
static bool adapt_resize_sizes(SizeChange *change, const OpContext *context) {
    ShapeOperand sizes = {};
    IntList axes;
    bool is_rewritten = false;
    ListState axes_state = op_read_int_list(context, "axes", NO_INPUT, &axes);
    if (!axes_state || op_read_expr_list(context, nullptr, 3, &sizes.entries) != LIST_KNOWN) return true;
    for (int i = 0, axis; i < sizes.entries.count && (axes_state == LIST_ABSENT || i < axes.count); i++) {
        if (!op_normalize_axis(axes_state == LIST_KNOWN ? axes.items[i] : i, op_get_input(context, 0)->rank,
                               &axis) ||
            axis > 1 || !equals_old_size(change, context, sizes.entries.items[i], axis))
            continue;
        sizes.computed[i] =
            size_change_add_size(change, context->node, node_get_operand(context->node, 0), axis);
        is_rewritten = true;
    }
    return !is_rewritten || size_change_set_shape(change, context->node, 3, &sizes);
}

bool size_change_adapt_operands(SizeChange *change, Node *node) {
    OpContext context = op_make_context(change->analysis, node);
    if (context.code == OP_Expand) return adapt_expand_target(change, &context);
    if (context.code == OP_Resize) return adapt_resize_sizes(change, &context);
    if (context.code == OP_LSTM || context.code == OP_GRU || context.code == OP_RNN)
        return adapt_recurrent_operands(change, &context);
    if (context.code == OP_Gemm)
        return adapt_operand(change, node, (OperandAxis){2, -2},
                             (OperandAxis){0, attrs_get_int(context.attrs, "transA", 0) ? -1 : -2}, true);
    bool is_aligned =
        context.code == OP_Concat || context.code == OP_MatMul || op_has_trait(node, TRAIT_ELEMENTWISE);
    return !is_aligned || node->operand_count < 2 || align_operands(change, &context);
}
