// Matches the structure of a pattern, with backtracking over the orders of commutative operands.
#include "ops/op_table.h"
#include "rewrite/pattern.h"

#include <stdarg.h>
#include <stdio.h>

// Each commutative operator doubles the operand orders to try, and in the worst case all fail only at the
// last step.
static constexpr int MAX_MATCH_ATTEMPTS = 1 << 16;

bool pattern_report_match_failure(PatternMatch *match, const char *format, ...) {
    if (match->nodes.count < match->near_miss_threshold || match->nodes.count <= match->best_matched_count)
        return false;
    match->best_matched_count = match->nodes.count;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(match->reason, sizeof match->reason, format, arguments);
    va_end(arguments);
    return false;
}

static bool is_same_operator(const Op *a, const Op *b) {
    return a == b || (a->opcode == b->opcode && a->opcode > OP_Call);
}

static bool is_commutative(const Node *node) {
    OpCode code = node_get_opcode(node);
    return node->operand_count == 2 && (op_has_trait(node, TRAIT_COMMUTATIVE) || code == OP_Max ||
                                        code == OP_Min || code == OP_Sum || code == OP_Mean);
}

// The binding of an optional value that is omitted.
static const Value omitted;

static bool bind_node(PatternMatch *match, Node *expected, Node *node) {
    if (expected->pass_data)
        return expected->pass_data == node ||
               pattern_report_match_failure(match, "the pattern node \"%.80s\" would have to be two nodes",
                                            node_get_label(expected));
    if (!is_same_operator(expected->op, node->op))
        return pattern_report_match_failure(
            match, "\"%.80s\" should be produced by %.40s, but \"%.150s\" is %s%.40s",
            node_get_label(expected), expected->op->name, node_get_label(node),
            node->outer ? "outside this body, and is captured by " : "", node->op->name);
    expected->pass_data = node;
    PUSH(match->rewriter->scratch, match->nodes, expected);
    return true;
}

static bool bind_tensor(PatternMatch *match, Value *expected, Value *value) {
    Value *bound = expected->pass_data;
    const char *name = expected->name->string;
    if (!value && !pattern_is_optional_value(expected))
        return pattern_report_match_failure(match, "the operand \"%.80s\" is omitted", name);
    if (bound)
        return (bound == &omitted || !value ? bound == &omitted && !value
                                            : value_get_origin(bound) == value_get_origin(value)) ||
               pattern_report_match_failure(
                   match, "the pattern tensor \"%.80s\" would have to be two different tensors", name);
    if (value && node_get_opcode(expected->node) == OP_Const &&
        !pattern_match_literal(match, abstract_value_get(value)->literal, value_get_literal(expected)))
        return pattern_report_match_failure(match, "\"%.150s\" is not the constant \"%.80s\"",
                                            value->name->string, name);
    if (value && node_is_operation(expected->node)) {
        MATCH(bind_node(match, expected->node, value->node));
        if (expected->port != value->port)
            return pattern_report_match_failure(match,
                                                "\"%.80s\" should be output %d of the producer, not %d", name,
                                                expected->port, value->port);
    }
    expected->pass_data = value ? value : (Value *)&omitted;
    PUSH(match->rewriter->scratch, match->tensors, expected);
    return true;
}

static bool bind_operands(PatternMatch *match, const Node *expected, const Node *node, bool swapped) {
    for (uint32_t i = 0; i < MAX(expected->operand_count, node->operand_count); i++) {
        Value *value = node_get_operand(node, swapped && i < 2 ? 1 - i : i);
        if (node_get_operand(expected, i))
            MATCH(bind_tensor(match, node_get_operand(expected, i), value));
        else if (value)
            return pattern_report_match_failure(
                match, "\"%.150s\" has an operand %u, which the pattern lacks", node_get_label(node), i);
    }
    return true;
}

static void rollback_bindings(PatternMatch *match, size_t tensor_count, size_t node_count,
                              size_t variable_count) {
    while (match->tensors.count > tensor_count) POP(match->tensors)->pass_data = nullptr;
    while (match->nodes.count > node_count) POP(match->nodes)->pass_data = nullptr;
    match->variables.count = variable_count;
}

static bool is_pattern_result(const PatternMatch *match, const Value *value) {
    EACH (result, match->pattern->results)
        if (result->matched->node->pass_data == value->node && result->matched->port == value->port)
            return true;
    return false;
}

// Returns whether a user of `result` outside the match leads back into it. That user would depend on the
// whole replacement, which is a cycle. The driver has visited every transitive producer of the root, so the
// search stops at nodes without abstract values.
static bool has_path_into_match(PatternMatch *match, const Value *result, uint32_t match_visit_id) {
    Rewriter *rewriter = match->rewriter;
    uint32_t visit_id = graph_allocate_visit_id(rewriter->graph);
    Nodes pending = {};
    // A free input may have matched a value that the match itself produces.
    EACH (free_input, match->pattern->match.free_inputs)
        if (pattern_get_matched_value((*free_input)->outputs) &&
            pattern_get_matched_value((*free_input)->outputs)->node->visit_id == match_visit_id)
            return true;
    EACH_USE (use, result)
        if (use->user->visit_id != match_visit_id) PUSH(rewriter->scratch, pending, use->user);
    for (size_t next = 0; next < pending.count; next++) {
        Node *node = pending.items[next];
        if (node->visit_id == match_visit_id) return true;
        if (node->visit_id == visit_id || (node->output_count && !node->outputs->pass_data)) continue;
        node->visit_id = visit_id;
        for (uint32_t port = 0; port <= node->output_count; port++) {
            const Value *value = port < node->output_count ? &node->outputs[port] : node->control;
            if (value)
                EACH_USE (use, value) PUSH(rewriter->scratch, pending, use->user);
        }
    }
    return false;
}

static bool can_erase_value(PatternMatch *match, const Value *value, bool allows_other_users,
                            uint32_t match_visit_id) {
    const char *name = value->name->string;
    if (is_pattern_result(match, value))
        return value->node == match->root || !has_path_into_match(match, value, match_visit_id) ||
               pattern_report_match_failure(
                   match, "\"%.150s\" also feeds the match from outside, which would make a cycle", name);
    if (allows_other_users) return true;
    if (value->info.attrs)
        return pattern_report_match_failure(
            match, "\"%.150s\" has a layout or attributes, which would be lost", name);
    const Node *user = nullptr;
    EACH_USE (use, value)
        if (use->user->visit_id != match_visit_id && (!user || use->user->id < user->id)) user = use->user;
    if (user && node_get_opcode(user) == OP_NetOutput)
        return pattern_report_match_failure(match, "\"%.150s\" is also an output", name);
    return !user || pattern_report_match_failure(match, "\"%.150s\" is also read by \"%.150s\"", name,
                                                 node_get_label(user));
}

static bool can_erase_matched_values(PatternMatch *match) {
    uint32_t match_visit_id = graph_allocate_visit_id(match->rewriter->graph);
    EACH (expected, match->nodes) ((Node *)(*expected)->pass_data)->visit_id = match_visit_id;
    EACH (expected, match->nodes) {
        const Node *node = (*expected)->pass_data;
        for (uint32_t i = 0; i < node->output_count; i++)
            MATCH(can_erase_value(match, &node->outputs[i],
                                  match->pattern->allows_other_users[(*expected)->id], match_visit_id));
    }
    return true;
}

// Completes a match whose operators all agree. Attributes are compared only now, so that a mismatch in them
// counts as a near miss.
static bool finish_match(PatternMatch *match) {
    EACH (expected, match->pattern->match_order) {
        Node *node = (*expected)->pass_data;
        if (node->bodies || rewriter_is_opaque(match->rewriter, node))
            return pattern_report_match_failure(
                match, "\"%.150s\" is kept, or has a body, a control edge or an attribute reference",
                node_get_label(node));
        MATCH(pattern_match_attrs(match, *expected, node));
        for (uint32_t i = 0; i < MIN((*expected)->output_count, node->output_count); i++)
            MATCH(!node->outputs[i].name->size ||
                  bind_tensor(match, &(*expected)->outputs[i], &node->outputs[i]));
    }
    return pattern_evaluate_conditions(match) && can_erase_matched_values(match);
}

static bool match_from_step(PatternMatch *match, size_t step) {
    if (step == match->pattern->match_order.count) return finish_match(match);
    const Node *expected = match->pattern->match_order.items[step], *node = expected->pass_data;
    size_t tensor_count = match->tensors.count, node_count = match->nodes.count,
           variable_count = match->variables.count;
    bool has_two_orders = is_commutative(node) && node_get_operand(node, 0) != node_get_operand(node, 1);
    for (int swapped = 0; swapped <= has_two_orders && ++match->attempt_count <= MAX_MATCH_ATTEMPTS;
         swapped++) {
        if (bind_operands(match, expected, node, swapped) && match_from_step(match, step + 1)) return true;
        rollback_bindings(match, tensor_count, node_count, variable_count);
    }
    return false;
}

bool pattern_match(PatternMatch *match) {
    Node *root = match->pattern->match_order.items[0];
    return is_same_operator(root->op, match->root->op) && bind_node(match, root, match->root) &&
           match_from_step(match, 0);
}

Value *pattern_get_matched_value(const Value *expected) {
    return expected->pass_data == &omitted ? nullptr : expected->pass_data;
}

void pattern_end_match(PatternMatch *match) {
    rollback_bindings(match, 0, 0, 0);
}
