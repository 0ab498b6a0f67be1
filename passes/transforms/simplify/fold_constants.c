// fold-constants: replaces a node whose outputs are known by constants.
//
// A result that is larger than what it frees is not stored at once, but propagated as an abstract value,
// since a later node may shrink it again. Where it reaches a node that cannot be folded, it is materialized
// only if the pass has saved that much elsewhere. So the file grows by at most "max_constant_bytes". Random
// and quantising operators have no evaluator, and an input's default is not a constant.
#include "ir/order.h"
#include "transforms/simplify/rules.h"

#include <stdckdint.h>

// Limits on results that are only propagated: the size of one, and of all together.
static constexpr int MAX_PROPAGATED_BYTES = 16 << 20;
static constexpr int MAX_TOTAL_PROPAGATED_BYTES = 128 << 20;

bool simplify_is_within_folding_budget(const Rewriter *rewriter, int64_t bytes, int64_t freed_bytes) {
    if (rewriter_is_within_size_budget(rewriter, bytes, freed_bytes)) return true;
    return bytes <=
           freed_bytes + rewriter->saved_bytes + pass_get_integer(rewriter->run, "max_constant_bytes");
}

static bool can_propagate(const Rewriter *rewriter, int64_t bytes) {
    int64_t allowed_growth = pass_get_integer(rewriter->run, "max_constant_bytes");
    // A stored constant may be the last of several intermediate results of its size.
    return bytes <= MAX(MAX_PROPAGATED_BYTES, allowed_growth) &&
           (int64_t)rewriter->analysis->computed_weights.resident_bytes <=
               MAX_TOTAL_PROPAGATED_BYTES + 4 * allowed_growth;
}

static int64_t count_result_bytes(const Node *node) {
    int64_t total = 0;
    for (uint32_t i = 0; i < node->output_count; i++) {
        const AbstractValue *result = abstract_value_get(&node->outputs[i]);
        int64_t bytes = dtype_count_bytes(result->dtype, abstract_value_count_elements(result));
        if (bytes < 0 || ckd_add(&total, total, bytes)) return -1;
    }
    return total;
}

static bool has_known_outputs(const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++) MATCH(abstract_value_get(&node->outputs[i])->literal);
    return node->output_count;
}

static bool has_known_operands(const Node *node) {
    for (uint32_t i = 0; i < node->operand_count; i++)
        MATCH(!node_get_operand(node, i) || abstract_value_get(node_get_operand(node, i))->literal);
    return true;
}

// A Cast of narrow integers to floats is a hand-written dequantisation.
static bool is_dequantising_cast(const Node *node) {
    const AbstractValue *from = abstract_value_get(node_get_operand(node, 0));
    bool is_cast = node_get_opcode(node) == OP_Cast || node_get_opcode(node) == OP_CastLike;
    return is_cast && dtype_is_integer(from->dtype) && dtype_get_bit_width(from->dtype) <= 16 &&
           abstract_value_count_elements(from) > 1 && dtype_is_float(abstract_value_get_result(node)->dtype);
}

static void evaluate_outputs(Rewriter *rewriter, Node *node, int64_t bytes, bool is_materialized) {
    Analysis *analysis = rewriter->analysis;
    const Literal **results = NEW_ARRAY(rewriter->scratch, const Literal *, node->output_count);
    const Literal *operand = abstract_value_get(node_get_operand(node, 0))->literal;
    int64_t sizes[MAX_RANK];
    if (op_has_trait(node, TRAIT_VIEW) &&
        abstract_value_get_static_sizes(abstract_value_get_result(node), sizes) &&
        operand->count == abstract_value_count_elements(abstract_value_get_result(node))) {
        results[0] = literal_reshape(analysis->arena, operand, abstract_value_get_result(node)->rank, sizes);
    } else {
        if (!is_materialized && !can_propagate(rewriter, bytes)) return;
        OpContext context = op_make_context(analysis, node);
        if (!evaluate_node(&context,
                           is_materialized ? &rewriter->graph->weights : &analysis->computed_weights,
                           rewriter->scratch, results))
            return;
    }
    for (uint32_t i = 0; i < node->output_count; i++)
        ((AbstractValue *)node->outputs[i].pass_data)->literal = results[i];
}

static void replace_by_constant(Rewriter *rewriter, Value *value) {
    Node *node = value->node;
    Value *constant = rewriter_emit_literal(rewriter, node, abstract_value_get(value)->literal);
    rewriter_replace_uses(rewriter, value, constant);
    rewriter_erase_replaced_if_dead(rewriter, node, constant->node);
}

// Materializes the known inputs of a node that cannot itself be folded.
static bool materialize_inputs(Rewriter *rewriter, Node *node) {
    bool changed = false;
    for (uint32_t i = 0; i < node->input_count; i++) {
        Value *value = node->inputs[i].value;
        const Literal *literal = abstract_value_get(value)->literal;
        if (!literal || !node_is_operation(value->node) || is_dequantising_cast(value->node)) continue;
        int64_t freed_bytes = 0;
        for (uint32_t j = 0; j < value->node->operand_count && value->node->output_count == 1; j++)
            freed_bytes += rewrite_count_freed_bytes(node_get_operand(value->node, j));
        if (!simplify_is_within_folding_budget(rewriter, (int64_t)literal->blob->size, freed_bytes)) continue;
        replace_by_constant(rewriter, value);
        changed = true;
    }
    return changed;
}

static bool fold_constant_node(Rewriter *rewriter, Node *node) {
    MATCH(node->input_count || node_is_operation(node));
    int64_t bytes = count_result_bytes(node), freed_bytes = NEGLIGIBLE_CONSTANT_BYTES;
    bool can_evaluate = op_get_info(node)->evaluate && bytes >= 0 && has_known_operands(node);
    if (is_dequantising_cast(node)) {
        ((AbstractValue *)node->outputs->pass_data)->literal = nullptr;
        can_evaluate = false;
    }
    if (!can_evaluate && !has_known_outputs(node)) return materialize_inputs(rewriter, node);
    for (uint32_t i = 0; i < node->operand_count && bytes > NEGLIGIBLE_CONSTANT_BYTES; i++)
        freed_bytes += rewrite_count_freed_bytes(node_get_operand(node, i));
    if (!has_known_outputs(node)) evaluate_outputs(rewriter, node, bytes, bytes <= freed_bytes);
    if (!has_known_outputs(node)) return materialize_inputs(rewriter, node);
    MATCH(bytes >= 0 && bytes <= freed_bytes);
    bool changed = false;
    for (uint32_t i = 0; i < node->output_count && node->scope; i++) {
        if (!node->outputs[i].uses) continue;
        replace_by_constant(rewriter, &node->outputs[i]);
        changed = true;
    }
    return changed;
}

const Rule fold_constants_rule = {.name = "fold-constants", .ops = nullptr, .apply = fold_constant_node};

void simplify_freeze_defaults(PassRun *run) {
    Graph *graph = run->graph;
    Nodes inputs = scope_list_inputs(graph->root, run->arena);
    edit_log_set_rule(graph, "freeze-defaults", false);
    EACH (input, inputs) {
        const Literal *value = attrs_get_tensor((*input)->attrs, "default");
        if (!value || attrs_find((*input)->annotations, ANNOTATION_PINNED)) continue;
        if (!pass_get_bool(run, "freeze_defaults")) {
            pass_emit_remark(run, *input,
                             "callers can override the input's default; set freeze_defaults to treat the "
                             "input as a constant");
            continue;
        }
        node_set_op(*input, graph_get_known_op(graph, OP_Const));
        node_set_attrs(*input,
                       attrs_set(graph->arena, nullptr, attr_from_tensor(graph->arena, "value", value)));
        value_set_type((*input)->outputs,
                       type_from_sizes(graph->arena, value->dtype, value->rank, value->dims));
    }
}

static bool run_fold_constants(PassRun *run) {
    simplify_freeze_defaults(run);
    return rewriter_run_rules_with_analysis(run, (const Rule *[]){&fold_constants_rule, nullptr});
}

const Pass fold_constants_pass = {
    .name = "fold-constants",
    .summary =
        "Replaces nodes whose results are known by constants, by default without making the file larger.",
    .params = (const Param[]){KEEP_PARAM, FREEZE_PARAM, MAX_CONSTANT_BYTES_PARAM, {}},
    .run = run_fold_constants,
    .is_exact = true,
    .analyses = ANALYSIS_SHAPES};
