// Detects the nodes that would still run at another batch size, but would drop or mix rows.
#include "transforms/shapes/size_change.h"

// Returns the number of axes that are multiples of a changed batch, and sets `*axis` to the first.
static int find_batch_axes(const SizeChange *change, const AbstractValue *abstract_value, int *axis) {
    int count = 0;
    for (int i = abstract_value->rank; i-- > 0;) {
        const ChangedSize *changed = size_change_find_factor(change, abstract_value->dims[i]);
        if (!changed || !changed->is_batch) continue;
        *axis = i;
        count++;
    }
    return count;
}

static bool has_unknown_size(const AbstractValue *abstract_value) {
    for (int i = 0; i < abstract_value->rank; i++)
        if (abstract_value->dims[i]->has_anonymous_symbol) return true;
    return abstract_value->rank < 0;
}

// Returns whether a node that only moves elements kept every row of the old batch, and now keeps a fixed
// number.
static bool drops_rows(const SizeChange *change, const OpContext *context, int batch_axis) {
    const AbstractValue *old_input =
                            size_change_get_old_abstract_value(change, node_get_operand(context->node, 0)),
                        *old_output = size_change_get_old_abstract_value(change, context->node->outputs),
                        *output = abstract_value_get(context->node->outputs);
    if (context->code == OP_Squeeze && output->rank < 0) return old_output->rank >= 0;
    bool kept_all_rows =
        size_change_find_factor(change, op_get_input(context, 0)->dims[batch_axis])->old_size == 1 ||
        (old_input->rank == old_output->rank &&
         abstract_value_get_dim(old_input, batch_axis) == abstract_value_get_dim(old_output, batch_axis));
    return kept_all_rows && !has_unknown_size(output) && !find_batch_axes(change, output, &(int){});
}

static bool scatters_fixed_rows(const SizeChange *change, const OpContext *context) {
    const Value *indices = node_get_operand(context->node, 1);
    bool is_scatter =
        context->code == OP_ScatterND || context->code == OP_ScatterElements || context->code == OP_Scatter;
    return is_scatter && !hash_map_get(&change->data_dependent_values, HASH_KEY(indices)) &&
           abstract_value_count_elements(op_get_input(context, 1)) > 0;
}

// Returns whether a row of the result may depend on other rows of the operand.
static bool mixes_rows(SizeChange *change, const OpContext *context, size_t operand, int batch_axis) {
    const OpInfo *info = op_get_info(context->node);
    const AbstractValue *output = abstract_value_get(context->node->outputs);
    if (context->code == OP_Shape || context->code == OP_Size) return false;
    if (!has_unknown_size(output) && find_batch_axes(change, output, &(int){}) != 1) return true;
    if (info->traits & (TRAIT_ELEMENTWISE | TRAIT_VIEW)) return false;
    if (!info->propagate_sharding) return true;
    ShardingSpec spec =
        sharding_make_spec(context->symbols, batch_axis, op_get_input(context, operand)->dims[batch_axis]);
    ShardingQuery query = sharding_make_query(context, 2, operand, spec, change->run->arena);
    return !info->propagate_sharding(&query) || query.halo.kind != HALO_NONE ||
           query.reduction != REDUCTION_NONE;
}

// An operand whose batch axis is certain confirms that of the others, given that the result has only one.
static bool confirms_assumption(const SizeChange *change, const OpContext *context) {
    for (uint32_t i = 0; i < context->node->operand_count && op_has_trait(context->node, TRAIT_ELEMENTWISE);
         i++) {
        int axis;
        if (!hash_map_get(&change->assumptions, HASH_KEY(context->node->inputs[i].value)) &&
            find_batch_axes(change, op_get_input(context, i), &axis) &&
            sym_get_atom(op_get_input(context, i)->dims[axis]))
            return true;
    }
    return false;
}

static bool check_assumptions(SizeChange *change, const OpContext *context) {
    Node *node = context->node;
    bool is_confirmed = confirms_assumption(change, context);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        Node *reshape = hash_map_get(&change->assumptions, HASH_KEY(node->inputs[i].value));
        int axis;
        if (!reshape || !find_batch_axes(change, op_get_input(context, i), &axis)) continue;
        if (mixes_rows(change, context, i, axis))
            return size_change_fail_at_node(change, reshape,
                                            "the target shape has no axis for the batch alone, and node "
                                            "\"%.200s\" would mix the rows of the batch",
                                            node_get_label(node));
        for (uint32_t port = 0; port < node->output_count && !is_confirmed; port++) {
            const Value *output = &node->outputs[port];
            hash_map_get_or_add(&change->assumptions, HASH_KEY(output))->value = reshape;
        }
    }
    return true;
}

bool size_change_check_rows(SizeChange *change, Node *node) {
    OpContext context = op_make_context(change->analysis, node);
    int axis;
    if (!node->output_count) return true;
    bool is_selection = (op_get_info(node)->traits & (TRAIT_COPIES_FIRST_INPUT | TRAIT_COPIES_INPUTS)) ==
                        TRAIT_COPIES_FIRST_INPUT;
    if (find_batch_axes(change, op_get_input(&context, 0), &axis) &&
        ((is_selection && drops_rows(change, &context, axis)) || scatters_fixed_rows(change, &context)))
        return size_change_fail_at_node(
            change, node, "the node covers only the rows of the old batch size on axis %d of \"%.200s\"",
            axis, node_get_operand(node, 0)->name->string);
    return check_assumptions(change, &context);
}

bool size_change_check_outputs(SizeChange *change) {
    const Node *output = change->run->graph->root->output;
    for (uint32_t i = 0; i < output->operand_count; i++) {
        const Value *value = node_get_operand(output, i);
        const Node *reshape = hash_map_get(&change->assumptions, HASH_KEY(value));
        int axis;
        if (!reshape || !find_batch_axes(change, abstract_value_get(value), &axis)) continue;
        const Expr *size = abstract_value_get(value)->dims[axis];
        if (sym_get_atom(size) ||
            (axis == 0 && sym_equals_constant(hash_map_get(&change->outer_sizes, HASH_KEY(size)), 1)))
            continue;
        return size_change_fail_at_node(change, reshape,
                                        "the target shape has no axis for the batch alone, so the output "
                                        "\"%.200s\" would have the batch merged into axis %d",
                                        value->name->string, axis);
    }
    return true;
}
