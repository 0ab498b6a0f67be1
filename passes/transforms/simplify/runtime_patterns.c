#include "transforms/simplify/runtime_patterns.h"

#include "ir/order.h"
#include "transforms/simplify/rules.h"

// Returns the producer of an operand of `node` that has the operator `code`, or nullptr. `node` may be
// nullptr.
static const Node *find_operand_producer(const Node *node, OpCode code) {
    for (uint32_t i = 0; node && i < node->operand_count; i++)
        if (node_get_operand(node, i) && node_get_opcode(node_get_operand(node, i)->node) == code)
            return node_get_operand(node, i)->node;
    return nullptr;
}

// Returns whether an operand of `product` is 1 + erf(…) or 1 + tanh(…).
static bool has_gelu_gate(Rewriter *rewriter, const Node *product) {
    for (uint32_t i = 0; product && i < product->operand_count; i++) {
        const Node *sum = rewriter_match_producer(rewriter, node_get_operand(product, i), OP_Add);
        int side = sum ? rewrite_find_constant_operand(sum) : -1;
        if (side >= 0 && (find_operand_producer(sum, OP_Erf) || find_operand_producer(sum, OP_Tanh)) &&
            rewriter_is_approximate_scalar(rewriter, node_get_operand(sum, (size_t)side), 1))
            return true;
    }
    return false;
}

static bool is_gelu_factor(Rewriter *rewriter, const Node *node) {
    int side = node_get_opcode(node) == OP_Mul ? rewrite_find_constant_operand(node) : -1;
    return side >= 0 && has_gelu_gate(rewriter, find_operand_producer(node, OP_Mul)) &&
           rewriter_is_approximate_scalar(rewriter, node_get_operand(node, (size_t)side), 0.5);
}

// Returns the Div of x / sqrt(mean(x²) + ε) if `scaling` multiplies it, possibly after a Cast, or nullptr.
static const Node *find_normalising_division(const Node *scaling) {
    const Node *cast = find_operand_producer(scaling, OP_Cast),
               *division = find_operand_producer(cast ? cast : scaling, OP_Div),
               *sum = find_operand_producer(find_operand_producer(division, OP_Sqrt), OP_Add);
    return find_operand_producer(find_operand_producer(sum, OP_ReduceMean), OP_Pow) ? division : nullptr;
}

bool runtime_patterns_contains_node(Rewriter *rewriter, const Node *node) {
    if (node_get_opcode(node) == OP_Mul)
        return is_gelu_factor(rewriter, node) || find_normalising_division(node);
    return node_get_opcode(node) == OP_Add &&
           find_operand_producer(find_normalising_division(find_operand_producer(node, OP_Mul)), OP_Sub);
}

// Returns whether the shape of the result of `node` depends on the values of an operand that is not constant.
static bool has_computed_sizes(const Node *node) {
    OpCode code = node_get_opcode(node);
    bool has_data = code == OP_Reshape || code == OP_Expand || code == OP_Slice || code == OP_Tile;
    MATCH(has_data || code == OP_Range || code == OP_ConstantOfShape);
    for (uint32_t i = has_data; i < node->operand_count; i++)
        if (node_get_operand(node, i) && !value_get_literal(node_get_operand(node, i))) return true;
    return false;
}

HiddenShapes runtime_patterns_find_hidden_shapes(PassRun *run) {
    size_t count = run->graph->nodes.count;
    bool *is_hidden = NEW_ARRAY(run->arena, bool, count);
    Nodes sorted = scope_get_sorted_nodes(run->graph->root, run->arena);
    EACH (entry, sorted) {
        const Node *node = *entry;
        if (!node->output_count || node->outputs->info.in_value_info) continue;
        is_hidden[node->id] = has_computed_sizes(node);
        for (uint32_t i = 0; i < node->operand_count && !is_hidden[node->id]; i++)
            is_hidden[node->id] = node_get_operand(node, i) && is_hidden[node_get_operand(node, i)->node->id];
    }
    return (HiddenShapes){.is_hidden = is_hidden, .count = count};
}

// Returns whether only a LayerNormalization, or the centring of its pattern, uses `value`.
static bool is_only_normalised(const Value *value) {
    if (value->use_count == 1) return node_get_opcode(value->uses->user) == OP_LayerNormalization;
    MATCH(value->use_count == 2);
    EACH_USE (use, value)
        if (node_get_opcode(use->user) == OP_Sub && find_operand_producer(use->user, OP_ReduceMean))
            return true;
    return false;
}

// The runtime folds the computation of static sizes itself, so those were never hidden.
static bool is_symbolic_residual(const Node *node) {
    MATCH(node_get_opcode(node) == OP_Add && is_only_normalised(node->outputs));
    const AbstractValue *x = abstract_value_get(node_get_operand(node, 0));
    return x->dtype == DT_FLOAT32 && x->rank == 3 && abstract_value_count_elements(x) < 0 &&
           abstract_value_has_same_shape(x, abstract_value_get(node_get_operand(node, 1)));
}

void runtime_patterns_protect_residuals(PassRun *run, HiddenShapes original) {
    Rewriter rewriter = rewriter_new(run);
    HiddenShapes current = {};
    int64_t applied_count = 0;
    if (!rewriter_can_create_op(&rewriter, OP_Sum)) return;
    edit_log_set_rule(run->graph, RESIDUAL_SUM_RULE, false);
    for (size_t id = 1; id < original.count; id++) {
        Node *node = original.is_hidden[id] ? run->graph->nodes.items[id] : nullptr;
        if (!node || !is_symbolic_residual(node) || rewriter_is_opaque(&rewriter, node)) continue;
        if (!current.is_hidden) current = runtime_patterns_find_hidden_shapes(run);
        if (current.is_hidden[id]) continue;
        node_set_op(node, graph_get_known_op(run->graph, OP_Sum));
        applied_count++;
    }
    simplify_count_rule(run, RESIDUAL_SUM_RULE, applied_count);
}
