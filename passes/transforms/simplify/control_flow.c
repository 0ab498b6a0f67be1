// constant-if: replaces an If whose condition is constant by the taken branch.
// merge-ifs: merges two independent Ifs on the same condition.
// view-into-if: sinks a view of an If's result into the branches, where that adds no node.
// inline-functions: inlines a function call, so that the callee's nodes can be simplified for that call.
#include "ir/order.h"
#include "rewrite/inline.h"
#include "rewrite/load_checks.h"
#include "transforms/simplify/rules.h"

#include <stdckdint.h>

// Nested calls multiply, so a graph that would grow past this keeps its functions.
static constexpr int MAX_NODES_AFTER_INLINING = MAX_NODES / 4;
// These keep merging linear.
static constexpr int MAX_SEARCH_NODES = 64;
static constexpr int MAX_MERGED_OUTPUTS = 16;

static bool inline_taken_branch(Rewriter *rewriter, Node *node) {
    double condition;
    MATCH(abstract_value_get_scalar(rewriter->analysis, abstract_value_get(node_get_operand(node, 0)),
                                    &condition));
    Scope *branch = node_find_body(node, condition != 0 ? "then_branch" : "else_branch");
    MATCH(branch && !scope_list_inputs(branch, rewriter->scratch).count);
    inline_body(rewriter, branch);
    return true;
}

const Rule constant_if_rule = {
    .name = "constant-if", .ops = OPS(OP_If), .apply = inline_taken_branch, .inlines_constant_ifs = true};

// Returns whether a bounded search proves that `node` does not depend on `other`.
static bool is_independent_of(Rewriter *rewriter, Node *node, const Node *other) {
    uint32_t visit_id = graph_allocate_visit_id(rewriter->graph);
    Nodes pending = {};
    // The producers of `other` cannot depend on it.
    for (uint32_t i = 0; i < other->input_count; i++)
        if (other->inputs[i].value) other->inputs[i].value->node->visit_id = visit_id;
    PUSH(rewriter->scratch, pending, node);
    for (size_t next = 0; next < pending.count; next++) {
        MATCH(pending.items[next] != other && pending.count <= MAX_SEARCH_NODES);
        for (uint32_t i = 0; i < pending.items[next]->input_count; i++) {
            const Value *value = pending.items[next]->inputs[i].value;
            if (value && value->node->visit_id != visit_id) PUSH(rewriter->scratch, pending, value->node);
            if (value) value->node->visit_id = visit_id;
        }
    }
    return true;
}

static bool has_plain_branches(Rewriter *rewriter, const Node *node) {
    for (Scope *body = node->bodies; body; body = body->next_body)
        MATCH(!scope_list_inputs(body, rewriter->scratch).count);
    return !node->attrs && node->bodies && node->bodies->next_body && !node->bodies->next_body->next_body;
}

// Merges the earlier If into the later one, since the driver has visited the producers of both.
static bool merge_ifs(Rewriter *rewriter, Node *node) {
    const void *key[] = {node_get_operand(node, 0), &merge_ifs_rule};
    HashMapEntry *entry = hash_map_get_or_add(&rewriter->expressions, HASH_KEY(key));
    Node *earlier = entry->value;
    MATCH(has_plain_branches(rewriter, node));
    entry->value = node;
    MATCH(earlier && earlier != node && earlier->scope &&
          node_get_operand(earlier, 0) == node_get_operand(node, 0));
    MATCH(earlier->output_count <= MAX_MERGED_OUTPUTS && is_independent_of(rewriter, node, earlier));
    for (Scope *body = node->bodies; body; body = body->next_body)
        splice_append_body(body, node_find_body(earlier, body->info->attribute_name), rewriter->scratch);
    uint32_t first = node->output_count;
    node_set_output_count(node, first + earlier->output_count);

    for (uint32_t i = 0; i < earlier->output_count; i++) {
        Name *name = earlier->outputs[i].name;
        Value *result = &node->outputs[first + i];
        value_set_name(&earlier->outputs[i], rewriter->graph->empty_name);
        value_set_name(result, name);
        value_set_info(result, earlier->outputs[i].info);
        value_replace_uses(&earlier->outputs[i], result);
    }
    edit_log_add_origin(node, earlier);
    node_remove(earlier);
    return true;
}

const Rule merge_ifs_rule = {.name = "merge-ifs", .ops = OPS(OP_If), .apply = merge_ifs};

static void clone_view_into_branch(Rewriter *rewriter, const Node *view, Input *port) {
    Node *last = port->value->node;
    const Literal *argument = abstract_value_get(node_get_operand(view, 1))->literal;
    Value *operands[] = {port->value, argument ? rewriter_emit_literal(rewriter, last, argument) : nullptr};
    input_set_value(port, rewriter_emit_node(rewriter, last, node_get_opcode(view), view->attrs, operands,
                                             view->operand_count));
    input_set_info(port, nullptr);
}

// Returns whether the number of elements can match a Reshape's constant target, as far as static sizes tell.
static bool is_valid_reshape_target(const OpContext *reshape) {
    const AbstractValue *input = op_get_input(reshape, 0);
    IntList target;
    MATCH(op_read_int_list(reshape, nullptr, 1, &target) == LIST_KNOWN);
    bool allows_zero = attrs_get_int(reshape->attrs, "allowzero", 0), has_free_axis = false;
    int64_t input_count = 1, target_count = 1;
    for (int i = 0; i < MAX(input->rank, target.count); i++) {
        int64_t size = i < target.count ? target.items[i] : 1;
        if (!size && !allows_zero) continue;
        if (i < input->rank && !sym_is_constant(input->dims[i])) return true;
        has_free_axis |= size == -1;
        MATCH(!ckd_mul(&input_count, input_count, i < input->rank ? input->dims[i]->constant : 1) &&
              !ckd_mul(&target_count, target_count, size == -1 ? 1 : size));
    }
    return has_free_axis ? target_count > 0 && input_count % target_count == 0 : input_count == target_count;
}

// Returns whether `view` is valid for `result`, the output of one branch. It need only be valid for the taken
// branch, but runtimes check both when they load the model.
static bool is_valid_in_branch(Rewriter *rewriter, Node *view, const Value *result) {
    MATCH(abstract_value_get(result)->rank >= 0);
    OpContext context = op_make_context(rewriter->analysis, view);
    Value *if_output = node_get_operand(view, 0);
    void *joined_abstract_value = if_output->pass_data;
    if_output->pass_data = result->pass_data;
    bool is_valid = !load_checks_is_node_rejected(&context) &&
                    (context.code != OP_Reshape || is_valid_reshape_target(&context));
    if_output->pass_data = joined_abstract_value;
    return is_valid;
}

// The view replaces the Identity that ends one branch, and merges with the view that ends the other.
static bool sink_view(Rewriter *rewriter, Node *node) {
    Value *if_output = node_get_operand(node, 0);
    Node *if_node = if_output->node;
    MATCH(node_get_opcode(if_node) == OP_If && if_output->use_count == 1 &&
          !rewriter_is_opaque(rewriter, if_node) &&
          (node->operand_count == 1 || abstract_value_get(node_get_operand(node, 1))->literal));
    bool has_identity = false;
    for (const Scope *body = if_node->bodies; body; body = body->next_body) {
        const Value *result = node_get_operand(body->output, (size_t)if_output->port);
        MATCH(rewrite_has_single_use(result) && rewriter_get_producer(rewriter, result) &&
              op_has_trait(result->node, TRAIT_VIEW) && is_valid_in_branch(rewriter, node, result));
        has_identity |= node_get_opcode(result->node) == OP_Identity;
    }
    MATCH(has_identity);
    for (const Scope *body = if_node->bodies; body; body = body->next_body)
        clone_view_into_branch(rewriter, node, &body->output->inputs[if_output->port]);
    value_set_info(if_output, (ValueInfo){});
    if_output->pass_data = node->outputs->pass_data;
    return rewriter_replace_node_keeping_name(rewriter, node, if_output);
}

const Rule view_into_if_rule = {
    .name = "view-into-if", .ops = OPS(OP_Reshape, OP_Flatten, OP_Squeeze, OP_Unsqueeze), .apply = sink_view};

static bool has_protected_node(const Rewriter *rewriter, Scope *function) {
    Nodes members = scope_get_nodes(function);
    for (size_t i = 0; i < members.count && rewriter->is_kept; i++)
        if (rewriter_is_protected(rewriter, members.items[i])) return true;
    return false;
}

// Returns why `call` cannot be inlined, or nullptr.
static const char *get_inlining_failure_reason(Rewriter *rewriter, const Node *call) {
    const char *reason = splice_get_failure_reason(call, rewriter->scratch);
    if (reason) return reason;
    if (splice_count_inlined_nodes(rewriter->graph->root, &rewriter->function_sizes) >
        MAX_NODES_AFTER_INLINING)
        return arena_printf(rewriter->scratch, "a function is recursive, or the graph would exceed %d nodes",
                            MAX_NODES_AFTER_INLINING);
    Scope *callee = node_get_callee(call);
    if (!has_protected_node(rewriter, callee)) return nullptr;
    return arena_printf(rewriter->scratch, "the function \"%.200s\" has a kept node", call->op->name);
}

static bool inline_function(Rewriter *rewriter, Node *node) {
    MATCH(scope_get_top_level(node->scope) == rewriter->graph->root);
    const char *reason = get_inlining_failure_reason(rewriter, node);
    if (reason && !rewriter->iteration_count)
        pass_emit_remark(rewriter->run, node, "the call is not inlined: %s", reason);
    MATCH(!reason);
    inline_call(rewriter, node);
    return true;
}

const Rule inline_functions_rule = {
    .name = "inline-functions", .ops = OPS(OP_Call), .apply = inline_function};
