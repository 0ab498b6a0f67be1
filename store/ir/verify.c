#include "ir/verify.h"

#include "ir/loops/verify.h"
#include "ir/names.h"
#include "ir/order.h"
#include "ir/schema/schema.h"

#include <inttypes.h>

static bool check_arity(const Node *node, Error *error) {
    OperandLimits limits = schema_get_widest_limits(node_get_opcode(node));
    for (unsigned i = 0; i < limits.required_inputs; i++)
        if (!node_get_operand(node, i))
            return fail(error, ERROR_INVALID, "the operator needs %u inputs, and input %u is missing",
                        limits.required_inputs, i);
    OpCode opcode = node_get_opcode(node);
    bool allows_no_outputs =
        opcode <= OP_Call || opcode == OP_PartitionedCall || (opcode >= PB_Init && opcode <= PB_StackSlices);
    if (limits.max_outputs && !node->output_count && !allows_no_outputs)
        return fail(error, ERROR_INVALID, "the node has no output");
    if (node->operand_count <= limits.max_inputs && node->output_count <= limits.max_outputs) return true;
    // A newer definition of the operator may allow more operands.
    bool has_newer_definition =
        *schema_get_signature(opcode)->domain || scope_get_opset(node->scope, "") > NEWEST_KNOWN_OPSET;
    if (node_is_operation(node) && has_newer_definition) return true;
    return fail(error, ERROR_INVALID, "the node has %u inputs and %u outputs, more than the operator takes",
                node->operand_count, node->output_count);
}

static bool check_input(const Node *node, uint32_t index, Error *error) {
    const Input *input = &node->inputs[index];
    bool is_operand = index < node->operand_count;
    if (!input->value)
        return (is_operand && node_get_opcode(node) != OP_NetOutput) ||
               fail(error, ERROR_INVALID, "input %u is empty", index);
    const Node *source = input->value->node;
    if (source->scope != node->scope || input->value->port >= (int32_t)source->output_count)
        return fail(error, ERROR_INVALID, "input %u reads \"%.200s\", which is %s", index,
                    node_get_label(source), source->scope ? "in another scope" : "removed");
    if (!input_is_control(input) && !input->value->name->size)
        return fail(error, ERROR_INVALID, "input %u is an output without a name", index);
    const Node *capture = input->capture;
    bool feeds_own_body =
        capture && capture->scope && capture->scope->owner == node && capture->outer == input;
    if (is_operand ? input_is_control(input) || capture : input_is_control(input) == feeds_own_body)
        return fail(error, ERROR_INVALID, "input %u is of the wrong kind: expected %s", index,
                    is_operand ? "a data edge" : "a control edge or a capture");
    return true;
}

static bool check_boundary_node(const Node *node, Error *error) {
    if (node_get_opcode(node) == OP_NetOutput)
        return node->scope->output == node || fail(error, ERROR_INVALID, "the scope already has a NetOutput");
    if (!node->outputs->name->size) return fail(error, ERROR_INVALID, "the node's output has no name");
    if (node_get_opcode(node) == OP_Data && node->scope->owner &&
        node_get_opcode(node->scope->owner) == OP_PartitionedCall)
        return value_get_outer(node->outputs) ||
               fail(error, ERROR_INVALID, "the PartitionedCall has no input with the index %" PRId64,
                    attrs_get_int(node->attrs, "index", 0));
    if (node_get_opcode(node) == OP_Data)
        return node->outer || attrs_get_int(node->attrs, "index", -1) >= 0 ||
               fail(error, ERROR_INVALID, "the Data node has no index; list inputs under \"inputs\"");
    const Attr *value = attrs_find(node->attrs, "value");
    bool is_tensor = value && (value->kind == ATTR_TENSOR || value->kind == ATTR_SPARSE);
    return (is_tensor && value->count == 1 && !value->is_list) ||
           fail(error, ERROR_INVALID, "the attribute \"value\" must be a tensor");
}

static bool check_bodies(const Node *node, Error *error) {
    if (node_get_opcode(node) == OP_If && !node->attrs &&
        (!node_find_body(node, "then_branch") || !node_find_body(node, "else_branch")))
        return fail(error, ERROR_INVALID, "the node needs the graphs \"then_branch\" and \"else_branch\"");
    bool is_call = node_get_opcode(node) == OP_PartitionedCall;
    if (is_call && (!node->bodies || node->bodies->next_body))
        return fail(error, ERROR_INVALID, "the node needs exactly one graph");
    for (const Scope *body = node->bodies; body; body = body->next_body) {
        if (!body->output)
            return fail(error, ERROR_INVALID, "the graph \"%.60s\" has no NetOutput",
                        body->info->attribute_name);
        if ((is_call || node_get_opcode(node) == OP_If) && body->output->operand_count != node->output_count)
            return fail(error, ERROR_INVALID, "the node has %u outputs, but the graph \"%.60s\" has %u",
                        node->output_count, body->info->attribute_name, body->output->operand_count);
    }
    return true;
}

static bool check_node(const Node *node, Error *error) {
    if (!*node->op->name) return fail(error, ERROR_INVALID, "the node has no operator");
    TRY(check_arity(node, error));
    for (uint32_t i = 0; i < node->input_count; i++) TRY(check_input(node, i, error));
    return check_bodies(node, error) && (node_is_operation(node) || check_boundary_node(node, error));
}

bool node_verify(const Node *node, Error *error) {
    return check_node(node, error) || fail_at_node(node, error);
}

bool scope_check_nesting(int depth, Error *error) {
    return depth <= MAX_SCOPE_NESTING ||
           fail(error, ERROR_TOO_LARGE, "graphs are nested deeper than the limit of %d", MAX_SCOPE_NESTING);
}

static bool check_scope(Scope *scope, bool checks_cycles, Arena *scratch, Error *error) {
    int depth = 0;
    for (const Scope *outer = scope; outer->owner; outer = outer->owner->scope) depth++;
    TRY(scope_check_nesting(depth, error));
    if (!scope->output) return fail(error, ERROR_INVALID, "scope %u has no NetOutput", scope->id);
    Nodes sorted;
    return !checks_cycles || scope_sort_topologically(scope, scratch, &sorted, error);
}

bool graph_verify(Graph *graph, Arena *scratch, Error *error) {
    EACH (node, graph->nodes) {
        cancellation_check();
        TRY(!*node || node_verify(*node, error));
    }
    EACH (scope, graph->scopes) TRY(!*scope || check_scope(*scope, true, scratch, error));
    return names_check_unique(graph, scratch, error) && loops_verify(graph, nullptr, scratch, error);
}

// A user of a node that was moved or removed becomes invalid without being in the delta.
static bool check_users(const Node *node, Error *error) {
    for (uint32_t port = 0; port <= node->output_count; port++) {
        const Value *value = port < node->output_count ? &node->outputs[port] : node->control;
        if (value)
            EACH_USE (use, value)
                TRY(check_input(use->user, input_get_index(use), error) || fail_at_node(use->user, error));
    }
    return true;
}

// Only a new edge can close a cycle, and only a node with an output or a control output can be on one.
static bool can_close_cycle(const NodeChange *change) {
    const NodeRecord *before = change->before, *after = change->after;
    MATCH(change->node->output_count || change->node->control);
    for (uint32_t i = 0; i < after->input_count; i++)
        if (!before || i >= before->input_count || before->inputs[i].source != after->inputs[i].source)
            return true;
    return false;
}

bool graph_verify_changes(Graph *graph, const Delta *delta, Arena *scratch, Error *error) {
    constexpr uint8_t MODIFIED = 1;
    constexpr uint8_t EDGES_CHANGED = 2;
    uint8_t *states = NEW_ARRAY(scratch, uint8_t, graph->scopes.count);
    bool has_shared_names = false;
    EACH (change, delta->nodes) {
        cancellation_check();
        const Node *node = change->node;
        bool has_left_scope =
            change->before && (!change->after || change->before->scope != change->after->scope);
        if (has_left_scope) TRY(check_users(node, error));
        if (change->before) states[change->before->scope] |= MODIFIED;
        if (!change->after) continue;
        TRY(node_verify(node, error));
        if (node_get_opcode(node) == OP_NetOutput && node->scope->owner)
            TRY(node_verify(node->scope->owner, error));
        states[node->scope->id] |= has_left_scope || can_close_cycle(change) ? EDGES_CHANGED : MODIFIED;
        has_shared_names |= node_shares_tensor_name(node);
    }
    EACH (scope, graph->scopes) {
        uint8_t state = *scope ? states[(*scope)->id] : 0;
        TRY(!state || check_scope(*scope, state & EDGES_CHANGED, scratch, error));
    }
    return (!has_shared_names || names_check_unique(graph, scratch, error)) &&
           loops_verify(graph, delta, scratch, error);
}
