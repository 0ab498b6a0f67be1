// Finds the axis of a Reshape's output that holds each changed size of its input, and makes that entry of the
// target dynamic.
//
// In row-major order, an axis covers the positions from the product of the sizes before it to that product
// times its own size. A changed size belongs to the output axis that covers its positions.
#include "transforms/shapes/size_change.h"

#include <inttypes.h>

constexpr int NO_AXIS = -1;

typedef struct {
    SizeChange *change;                          // the state of the pass
    Node *node;                                  // a Reshape or Flatten
    Symbols *symbols;                            // of the analysis
    const AbstractValue *old_input, *old_output; // at the old sizes
    const AbstractValue *input;                  // at the symbolic sizes
    ShapeOperand target;                         // every entry of a Flatten is unknown
    const Expr *positions[MAX_RANK + 1];         // the product of the old output's sizes before each axis
    int output_axes[MAX_RANK];         // for each input axis: the one that holds its changed size, or NO_AXIS
    const Expr *outer_sizes[MAX_RANK]; // for each output axis: the product of its factors before that size
    bool needs_rewrite[MAX_RANK];      // for each output axis
    bool is_assumed;                   // another output axis would give the same result at the old sizes
} ReshapeAdapter;

// A changed size within an axis of the input.
typedef struct {
    int axis;             // of the input
    const Expr *position; // the product of the old sizes before the factor
    const Expr *old_size; // of the factor
} Factor;

static bool is_divisor(Symbols *symbols, const Expr *divisor, const Expr *size) {
    return divisor && size && !sym_equals_constant(divisor, 0) &&
           sym_multiply(symbols, sym_divide(symbols, size, divisor), divisor) == size;
}

static bool has_axis_changed(const ReshapeAdapter *adapter, int axis) {
    const Expr *size = adapter->input->dims[axis];
    return size_change_affects_size(adapter->change, size) ||
           (sym_is_constant(adapter->old_input->dims[axis]) && !sym_is_constant(size));
}

static bool is_fixed_entry(const ReshapeAdapter *adapter, int axis) {
    const Expr *entry = adapter->target.entries.items[axis];
    return sym_is_constant(entry) && entry->constant > 0;
}

static Factor locate_factor(const ReshapeAdapter *adapter, int axis) {
    Symbols *symbols = adapter->symbols;
    const Expr *size = adapter->input->dims[axis];
    const Expr *position = sym_multiply_all(symbols, adapter->old_input->dims, axis);
    const ChangedSize *changed = size_change_find_factor(adapter->change, size);
    const Expr *outer = hash_map_get(&adapter->change->outer_sizes, HASH_KEY(size));
    if (!changed || !outer || sym_equals_constant(outer, 0))
        return (Factor){.axis = axis, .position = position, .old_size = adapter->old_input->dims[axis]};
    return (Factor){.axis = axis,
                    .position = sym_multiply(symbols, position, outer),
                    .old_size = sym_make_constant(symbols, changed->old_size)};
}

static int count_unit_axes(const AbstractValue *abstract_value, int start, int end) {
    int count = 0;
    for (int axis = start; axis < end; axis++) count += sym_equals_constant(abstract_value->dims[axis], 1);
    return count;
}

// For a factor that was 1: finds the output axis of size 1 at its position. Sets `*count` to their number.
static int find_unit_axis(ReshapeAdapter *adapter, Factor factor, int *count) {
    const AbstractValue *input = adapter->old_input, *output = adapter->old_output;
    int first = 0, start = factor.axis, end = factor.axis + 1;
    while (first < output->rank && adapter->positions[first] != factor.position) first++;
    for (*count = 0; first + *count < output->rank && sym_equals_constant(output->dims[first + *count], 1);)
        ++*count;
    if (*count <= 1) return *count ? first : NO_AXIS;
    while (start > 0 && sym_equals_constant(input->dims[factor.axis], 1) &&
           sym_equals_constant(input->dims[start - 1], 1))
        start--;
    while (end < input->rank && sym_equals_constant(input->dims[factor.axis], 1) &&
           sym_equals_constant(input->dims[end], 1))
        end++;
    if (end - start == *count) return first + factor.axis - start;
    // By convention the first axis stays the first.
    if (factor.axis == 0 && first == 0) {
        adapter->is_assumed |= is_fixed_entry(adapter, 0);
        return 0;
    }
    for (int axis = first; axis < first + *count; axis++)
        if (!is_fixed_entry(adapter, axis)) return axis;
    return NO_AXIS;
}

// A factor that was 1 and lies between two axes fits both. A dynamic entry of the target takes precedence.
// Otherwise a batch joins the later axis, as with attention heads, unless that is the last axis, as with the
// rows of a matrix product; size_change_check_rows() verifies that choice.
static int find_covering_axis(const ReshapeAdapter *adapter, Factor factor) {
    Symbols *symbols = adapter->symbols;
    const Expr *end = sym_multiply(symbols, factor.position, factor.old_size);
    const ChangedSize *changed = size_change_find_factor(adapter->change, adapter->input->dims[factor.axis]);
    int rank = adapter->old_output->rank, found = NO_AXIS, count = 0;
    for (int axis = 0; axis < rank; axis++) {
        if (!is_divisor(symbols, adapter->positions[axis], factor.position) ||
            !is_divisor(symbols, end, adapter->positions[axis + 1]))
            continue;
        if (!is_fixed_entry(adapter, axis)) return axis;
        if (!count++ || axis + 1 < rank) found = axis;
    }
    return count == 1 || (changed && changed->is_batch) ? found : NO_AXIS;
}

static int find_output_axis(ReshapeAdapter *adapter, Factor factor) {
    const AbstractValue *input = adapter->old_input, *output = adapter->old_output;
    if (!factor.position) return NO_AXIS;
    if (!sym_equals_constant(factor.old_size, 1)) return find_covering_axis(adapter, factor);
    int unit_count, axis = find_unit_axis(adapter, factor, &unit_count);
    if (unit_count) return axis;
    bool is_merged = !sym_equals_constant(input->dims[factor.axis], 1);
    Factor full_axis = {.axis = factor.axis,
                        .position = sym_multiply_all(adapter->symbols, input->dims, factor.axis),
                        .old_size = input->dims[factor.axis]};
    axis = find_covering_axis(adapter, factor);
    int full_axis_target = is_merged ? find_covering_axis(adapter, full_axis) : NO_AXIS;
    if (axis == NO_AXIS || axis == full_axis_target) return full_axis_target;
    if (!is_fixed_entry(adapter, axis)) return axis;
    adapter->is_assumed = true;
    // Moving an axis of size 1 is equivalent to a Transpose, which no target can express for another size.
    int other_unit_count = count_unit_axes(input, 0, input->rank) - !is_merged;
    return count_unit_axes(output, 0, output->rank) > other_unit_count ? NO_AXIS : axis;
}

// Returns whether a computed entry of the target, or its -1, absorbs `factor` at any position.
static bool is_factor_absorbed(const ReshapeAdapter *adapter, Factor factor, bool is_located) {
    const ChangedSize *changed = size_change_find_factor(adapter->change, adapter->input->dims[factor.axis]);
    for (int axis = 0; axis < adapter->target.entries.count; axis++) {
        const Expr *entry = adapter->target.entries.items[axis];
        if (changed && size_change_find_factor(adapter->change, entry) == changed) return true;
        if (!is_located && (!sym_is_constant(entry) ||
                            (sym_equals_constant(entry, -1) && !sym_equals_constant(factor.old_size, 1))))
            return true;
    }
    return false;
}

static bool fail_at_target(ReshapeAdapter *adapter, const char *reason) {
    Buffer *buffer = buffer_new(adapter->change->run->arena);
    buffer_append_string(buffer, "the target shape [");
    for (int axis = 0; axis < adapter->target.entries.count; axis++) {
        const Expr *entry = adapter->target.entries.items[axis];
        if (axis) buffer_append_char(buffer, ',');
        if (sym_is_constant(entry))
            buffer_append_integer(buffer, entry->constant);
        else
            buffer_append_char(buffer, '?');
    }
    return size_change_fail_at_node(adapter->change, adapter->node,
                                    "%s] was written for the old input sizes, and %s",
                                    buffer_get_string(buffer), reason);
}

static bool assign_axes(ReshapeAdapter *adapter) {
    for (int axis = 0; axis < adapter->input->rank; axis++) {
        adapter->output_axes[axis] = NO_AXIS;
        if (!has_axis_changed(adapter, axis)) continue;
        Factor factor = locate_factor(adapter, axis);
        int output_axis = find_output_axis(adapter, factor);
        if (output_axis != NO_AXIS)
            adapter->outer_sizes[output_axis] =
                sym_divide(adapter->symbols, factor.position, adapter->positions[output_axis]);
        if (is_factor_absorbed(adapter, factor, output_axis != NO_AXIS)) continue;
        if (output_axis == NO_AXIS)
            return fail_at_target(adapter,
                                  arena_printf(adapter->change->run->arena,
                                               "no single entry corresponds to axis %d of the input", axis));
        adapter->output_axes[axis] = output_axis;
        adapter->needs_rewrite[output_axis] |= is_fixed_entry(adapter, output_axis);
    }
    return true;
}

// Builds the old entry times the new sizes of the input axes that it holds, divided by their old sizes.
// Returns nullptr unless the product of the old sizes is a positive constant.
static Value *compute_entry(ReshapeAdapter *adapter, int output_axis) {
    SizeChange *change = adapter->change;
    Node *node = adapter->node;
    int64_t numerator = adapter->target.entries.items[output_axis]->constant;
    const Expr *denominator = sym_make_constant(adapter->symbols, 1);
    for (int axis = 0; axis < adapter->input->rank; axis++)
        if (adapter->output_axes[axis] == output_axis)
            denominator = sym_multiply(adapter->symbols, denominator, adapter->old_input->dims[axis]);
    if (!sym_is_constant(denominator) || denominator->constant < 1) return nullptr;
    int64_t divisor = sym_compute_gcd(numerator, denominator->constant);
    const int64_t factors[] = {numerator / divisor, denominator->constant / divisor};
    Value *entry = nullptr;
    for (int axis = 0; axis < adapter->input->rank; axis++) {
        if (adapter->output_axes[axis] != output_axis) continue;
        Value *size = size_change_add_size(change, node, node_get_operand(node, 0), axis);
        entry = entry ? size_change_add_node(change, node, OP_Mul, nullptr, VALUE_LIST(entry, size)) : size;
    }
    for (int i = 0; i < 2; i++) {
        if (factors[i] == 1) continue;
        Value *factor = size_change_add_ints(change, node, &factors[i], 1);
        entry = size_change_add_node(change, node, i ? OP_Div : OP_Mul, nullptr, VALUE_LIST(entry, factor));
    }
    return entry;
}

// Returns whether the output axis is the input axis of the same index, so that a 0 copies its size.
static bool can_copy_size(const ReshapeAdapter *adapter, int output_axis) {
    MATCH(!attrs_get_int(adapter->node->attrs, "allowzero", 0) &&
          abstract_value_get_dim(adapter->old_input, output_axis) == adapter->old_output->dims[output_axis]);
    for (int axis = 0; axis < adapter->input->rank; axis++)
        MATCH((adapter->output_axes[axis] == output_axis) == (axis == output_axis));
    return true;
}

static bool rewrite_target(ReshapeAdapter *adapter) {
    ExprList *entries = &adapter->target.entries;
    bool can_infer = true, is_rewritten = false;
    for (int axis = 0; axis < entries->count; axis++)
        can_infer &= sym_is_at_least_constant(adapter->symbols, entries->items[axis], 0);
    for (int axis = 0; axis < entries->count; axis++) {
        if (!adapter->needs_rewrite[axis]) continue;
        is_rewritten = true;
        if (can_copy_size(adapter, axis)) {
            entries->items[axis] = sym_make_constant(adapter->symbols, 0);
        } else if (can_infer) {
            entries->items[axis] = sym_make_constant(adapter->symbols, -1);
            can_infer = false;
        } else {
            adapter->target.computed[axis] = compute_entry(adapter, axis);
            TRY(adapter->target.computed[axis] ||
                fail_at_target(adapter, arena_printf(adapter->change->run->arena,
                                                     "entry %d also holds a symbolic size", axis)));
        }
    }
    if (!is_rewritten) return true;
    TRY(size_change_set_shape(adapter->change, adapter->node, 1, &adapter->target));
    analysis_infer_node(adapter->change->analysis, adapter->node);
    return true;
}

// A size that was merged in two different orders gets the outer size 0, which means unknown. After an
// assumption that is an error, since tensors of the two orders could be combined undetected.
static bool record_merges(ReshapeAdapter *adapter) {
    SizeChange *change = adapter->change;
    const AbstractValue *abstract_value = abstract_value_get(adapter->node->outputs);
    change->has_assumed |= adapter->is_assumed;
    for (int axis = 0; axis < abstract_value->rank; axis++) {
        const Expr *size = abstract_value->dims[axis], *outer = adapter->outer_sizes[axis];
        if (!outer || !size_change_find_factor(change, size) || sym_get_atom(size)) continue;
        HashMapEntry *entry = hash_map_get_or_add(&change->outer_sizes, HASH_KEY(size));
        bool is_consistent = !entry->value || entry->value == outer;
        if (!is_consistent && change->has_assumed)
            return fail_at_target(adapter, "another Reshape merges the same sizes in a different order");
        entry->value = (void *)(is_consistent ? outer : sym_make_constant(adapter->symbols, 0));
    }
    return true;
}

// Splitting a merged batch into its own axis again discharges the assumption.
static void propagate_assumption(const ReshapeAdapter *adapter) {
    HashMap *assumptions = &adapter->change->assumptions;
    Value *output = adapter->node->outputs, *input = node_get_operand(adapter->node, 0);
    void *assumed_reshape = adapter->is_assumed ? adapter->node : hash_map_get(assumptions, HASH_KEY(input));
    for (int axis = 0; axis < adapter->input->rank && !adapter->is_assumed; axis++)
        if (adapter->output_axes[axis] != NO_AXIS && !sym_get_atom(adapter->input->dims[axis]) &&
            sym_get_atom(abstract_value_get_dim(abstract_value_get(output), adapter->output_axes[axis])))
            assumed_reshape = nullptr;
    hash_map_get_or_add(assumptions, HASH_KEY(output))->value = assumed_reshape;
}

// Without the input's shape, only a target whose first entry is dynamic is certain to adapt.
static bool check_unknown_input(ReshapeAdapter *adapter) {
    Value *input = node_get_operand(adapter->node, 0);
    bool is_data_dependent = hash_map_get(&adapter->change->data_dependent_values, HASH_KEY(input));
    return !is_data_dependent || !adapter->target.entries.count || !is_fixed_entry(adapter, 0) ||
           fail_at_target(adapter, "the shape of the input cannot be inferred");
}

bool size_change_adapt_reshape(SizeChange *change, Node *node) {
    OpContext context = op_make_context(change->analysis, node);
    ReshapeAdapter adapter = {.change = change,
                              .node = node,
                              .symbols = context.symbols,
                              .old_input =
                                  size_change_get_old_abstract_value(change, node_get_operand(node, 0)),
                              .old_output = size_change_get_old_abstract_value(change, node->outputs),
                              .input = op_get_input(&context, 0),
                              .target.entries.count = 2};
    if (context.code == OP_Reshape &&
        op_read_expr_list(&context, nullptr, 1, &adapter.target.entries) != LIST_KNOWN)
        return true;
    if (adapter.input->rank < 0 || adapter.input->rank != adapter.old_input->rank)
        return check_unknown_input(&adapter);
    if (adapter.old_output->rank != adapter.target.entries.count) return true;
    for (int axis = 0; axis <= adapter.old_output->rank; axis++)
        adapter.positions[axis] = sym_multiply_all(context.symbols, adapter.old_output->dims, axis);
    TRY(assign_axes(&adapter) && rewrite_target(&adapter) && record_merges(&adapter));
    propagate_assumption(&adapter);
    return true;
}
