// Selects the launches that run in place. Such a launch is the last user of an input buffer, and its output
// gets the workspace offset of that buffer. Both buffers keep their Alloc and their Free.
#include "backend/in_place.h"
#include "backend/lower/steps.h"

uint32_t lower_find_overwritable_inputs(const Lowering *lowering, const Node *node) {
    if (!pass_get_bool(lowering->run, "in_place") || node->output_count != 1 || !op_get_info(node)->infer ||
        placement_is_collective(node))
        return 0;
    const AbstractValue *output = abstract_value_get(node->outputs);
    int64_t element_count = abstract_value_count_elements(output);
    uint32_t input_mask = 0;
    // An input with as many elements as the output is not broadcast.
    for (uint32_t i = 0; i < MIN(node->operand_count, MAX_IN_PLACE_INPUTS) && element_count > 0; i++) {
        const AbstractValue *input = abstract_value_get(node_get_operand(node, i));
        if (in_place_allows_input(node_get_opcode(node), i) && input->dtype == output->dtype &&
            abstract_value_count_elements(input) == element_count)
            input_mask |= 1U << i;
    }
    return input_mask;
}

static bool is_in_stream_workspace(const DeviceBuffer *buffer, const Instruction *launch) {
    const Instruction *alloc = buffer->address->instruction;
    return alloc->opcode == PB_Alloc && alloc->block == launch->block && alloc->stream == launch->stream &&
           buffer->free && buffer->bytes > 0;
}

static bool can_overwrite(const Instruction *launch, const DeviceBuffer *input, const DeviceBuffer *output) {
    MATCH(is_in_stream_workspace(input, launch) && input->bytes == output->bytes &&
          LAST(input->users) == launch);
    EACH (user, input->users) MATCH((*user)->stream == launch->stream);
    // The buffer may be several inputs, also through views.
    for (size_t i = 0; LAUNCH_FIRST_INPUT + i + 1 < launch->operands.count; i++) {
        const Slot *operand = launch->operands.items[LAUNCH_FIRST_INPUT + i];
        MATCH(!operand || operand->buffer != input ||
              (i < MAX_IN_PLACE_INPUTS && launch->overwritable_inputs >> i & 1));
    }
    return true;
}

static void select_input(Lowering *lowering, Instruction *launch) {
    DeviceBuffer *output = LAST(launch->operands) ? LAST(launch->operands)->buffer : nullptr;
    if (!output || !is_in_stream_workspace(output, launch)) return;
    for (uint32_t i = 0; i < MAX_IN_PLACE_INPUTS; i++) {
        const Slot *operand =
            launch->overwritable_inputs >> i & 1 ? launch->operands.items[LAUNCH_FIRST_INPUT + i] : nullptr;
        if (!operand || !can_overwrite(launch, operand->buffer, output)) continue;
        output->overwritten = operand->buffer;
        EACH (user, operand->buffer->users) instruction_add_dependency(lowering, launch, *user);
        instruction_annotate_int(lowering, launch, ANNOTATION_IN_PLACE, i);
        lowering->in_place_count++;
        return;
    }
}

void lower_select_in_place_launches(Lowering *lowering, Block *block) {
    EACH (instruction, block->instructions)
        if ((*instruction)->overwritable_inputs) select_input(lowering, *instruction);
}
