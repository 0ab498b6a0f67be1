// If and Case: SwitchNotify → one BranchPivot and BranchDone per branch → WaitAnyone.
// Each result of a body is a shape and a buffer, whose ownership passes to the enclosing scope.
#include "backend/lower/convert.h"
#include "ir/order.h"

Instruction *lower_begin_control_flow(Lowering *lowering, OpCode opcode, Slots operands,
                                      size_t output_count) {
    Instruction *control = instruction_new(lowering, lowering->block, opcode, operands, output_count);
    control->priority = lowering->priority;
    return control;
}

void lower_end_control_flow(Lowering *lowering, Instruction *control) {
    lower_restore_source_node(lowering, control);
    PUSH(lowering->arena, control->block->instructions, control);
}

Instruction *lower_add_frame_instruction(Lowering *lowering, Block *frame, OpCode opcode, int64_t branch,
                                         Instruction *predecessor) {
    lower_restore_source_node(lowering, frame->owner);
    Instruction *instruction = instruction_append_to_block(lowering, frame, opcode, (Slots){}, 0);
    instruction->priority = lowering->priority;
    instruction->has_side_effects = true;
    if (branch >= 0) instruction_annotate_int(lowering, instruction, ANNOTATION_BRANCH, branch);
    instruction_add_dependency(lowering, instruction, predecessor);
    return instruction;
}

LoweredTensor lower_make_control_flow_result(Lowering *lowering, const Value *value, Slot *shape,
                                             Slot *address) {
    device_buffer_new(lowering, address, lowering->stream, true)->writer = address->instruction;
    return (LoweredTensor){.shape = lower_intern_shape(lowering, value, shape), .address = address};
}

void lower_add_block_result(Lowering *lowering, const Value *value) {
    const LoweredTensor *tensor = lower_get_tensor(lowering, value);
    PUSH(lowering->arena, lowering->block->results, tensor->shape);
    PUSH(lowering->arena, lowering->block->results, lower_transfer_ownership(lowering, tensor, true));
}

bool lower_check_body(Lowering *lowering, Scope *body, const char *attribute_name, size_t input_count,
                      size_t result_count) {
    Error *error = lowering->run->error;
    if (!body)
        return fail(error, ERROR_UNPROCESSABLE, "the graph attribute \"%s\" is missing", attribute_name);
    if (body->output->operand_count != result_count)
        return fail(error, ERROR_UNPROCESSABLE, "graph \"%.60s\" has %u outputs, but needs %zu",
                    attribute_name, body->output->operand_count, result_count);
    Nodes inputs = scope_list_inputs(body, lowering->arena);
    EACH (input, inputs)
        if ((uint64_t)attrs_get_int((*input)->attrs, "index", 0) >= input_count)
            return fail(error, ERROR_UNPROCESSABLE,
                        "graph \"%.60s\" receives only %zu inputs, and none for \"%.200s\"", attribute_name,
                        input_count, node_get_label(*input));
    return true;
}

static bool find_branches(Lowering *lowering, const Node *node, Scopes *branches) {
    bool is_if = placement_get_control_flow(node) == CONTROL_FLOW_IF;
    const char *const *attribute_names = STRINGS("then_branch", "else_branch");
    if (!node_get_operand(node, 0))
        return fail(lowering->run->error, ERROR_UNPROCESSABLE,
                    "input 0, which selects the branch, is missing");
    for (size_t i = 0; i < 2 && is_if; i++)
        PUSH(lowering->arena, *branches, node_find_body(node, attribute_names[i]));
    for (Scope *body = is_if ? nullptr : node->bodies; body; body = body->next_body)
        PUSH(lowering->arena, *branches, body);
    for (size_t i = 0; i < branches->count; i++)
        TRY(lower_check_body(lowering, branches->items[i],
                             is_if ? attribute_names[i] : branches->items[i]->info->attribute_name,
                             node->operand_count - 1, node->output_count));
    if (!branches->count)
        return fail(lowering->run->error, ERROR_UNPROCESSABLE,
                    "the graph list attribute \"branches\" is missing");
    return lower_check_operands(lowering, node, 1);
}

bool lower_check_operands(Lowering *lowering, const Node *node, uint32_t first_index) {
    for (uint32_t i = first_index; i < node->operand_count; i++)
        if (!node_get_operand(node, i))
            return fail(lowering->run->error, ERROR_UNPROCESSABLE, "input %u is missing", i);
    return true;
}

// The inputs of a branch are its owner's operands after the first.
static bool convert_branch(Lowering *lowering, Instruction *control, Scope *body, size_t index) {
    Nodes inputs = scope_list_inputs(body, lowering->arena);
    block_open(lowering, control, "branches", (int64_t)index + 1);
    EACH (input, inputs)
        *lower_get_tensor(lowering, (*input)->outputs) = *lower_get_tensor(
            lowering, node_get_operand(body->owner, 1 + (size_t)attrs_get_int((*input)->attrs, "index", 0)));
    TRY(lower_convert_scope(lowering, body));
    lower_restore_source_node(lowering, control);
    for (uint32_t i = 0; i < body->output->operand_count; i++)
        lower_add_block_result(lowering, node_get_operand(body->output, i));
    block_close(lowering);
    return true;
}

bool lower_convert_branches(Lowering *lowering, Node *node, Instruction **launch) {
    Scopes branches = {};
    TRY(find_branches(lowering, node, &branches));
    Slot *selector = lower_ensure_on_host(lowering, lower_get_tensor(lowering, node_get_operand(node, 0)));
    Instruction *control = *launch = lower_begin_control_flow(
        lowering, placement_get_control_flow(node) == CONTROL_FLOW_IF ? PB_If : PB_Case, SLOTS(selector),
        2 * (size_t)node->output_count);
    Block *frame = block_open(lowering, control, "frame", 0);
    Instruction *notify = lower_add_frame_instruction(lowering, frame, PB_SwitchNotify, -1, nullptr);
    instruction_annotate_string(lowering, notify, "choice", control->opcode == PB_If ? "condition" : "index");
    block_close(lowering);
    Instructions branch_ends = {};
    for (size_t i = 0; i < branches.count; i++) {
        Instruction *pivot = lower_add_frame_instruction(lowering, frame, PB_BranchPivot, (int64_t)i, notify);
        TRY(convert_branch(lowering, control, branches.items[i], i));
        PUSH(lowering->arena, branch_ends,
             lower_add_frame_instruction(lowering, frame, PB_BranchDone, (int64_t)i, pivot));
    }
    lower_add_frame_instruction(lowering, frame, PB_WaitAnyone, -1, nullptr)->control_predecessors =
        branch_ends;
    lower_end_control_flow(lowering, control);
    for (size_t i = 0; i < node->output_count; i++)
        *lower_get_tensor(lowering, &node->outputs[i]) = lower_make_control_flow_result(
            lowering, &node->outputs[i], &control->outputs[2 * i], &control->outputs[2 * i + 1]);
    return true;
}
