#include "backend/lower/instructions.h"

Instruction *instruction_new(Lowering *lowering, Block *block, OpCode opcode, Slots operands,
                             size_t output_count) {
    Arena *arena = lowering->arena;
    Instruction *instruction = NEW(arena, Instruction);
    *instruction = (Instruction){.opcode = opcode,
                                 .stream = -1,
                                 .block = block,
                                 .source = lowering->source,
                                 .task = lowering->task,
                                 .priority = -1,
                                 .offset = -1};
    instruction->operands =
        (Slots){CLONE(arena, operands.items, operands.count), operands.count, operands.count};
    instruction->output_count = (uint32_t)output_count;
    instruction->outputs = NEW_ARRAY(arena, Slot, output_count);
    for (uint32_t port = 0; port < output_count; port++)
        instruction->outputs[port] = (Slot){.instruction = instruction, .port = port, .bytes = -1};
    if (plan_is_queued(opcode) || plan_is_event(opcode) || opcode == PB_Alloc)
        instruction->stream = block == lowering->stages[STAGE_INIT] ? 0 : lowering->stream;
    return instruction;
}

Instruction *instruction_append_to_block(Lowering *lowering, Block *block, OpCode opcode, Slots operands,
                                         size_t output_count) {
    Instruction *instruction = instruction_new(lowering, block, opcode, operands, output_count);
    PUSH(lowering->arena, block->instructions, instruction);
    instruction->position = (uint32_t)block->instructions.count;
    return instruction;
}

Instruction *instruction_append(Lowering *lowering, OpCode opcode, Slots operands, size_t output_count) {
    return instruction_append_to_block(lowering, lowering->block, opcode, operands, output_count);
}

void instruction_add_dependency(Lowering *lowering, Instruction *instruction, Instruction *predecessor) {
    if (!predecessor || predecessor == instruction || predecessor->block != instruction->block) return;
    if (!instruction->control_predecessors.count || LAST(instruction->control_predecessors) != predecessor)
        PUSH(lowering->arena, instruction->control_predecessors, predecessor);
}

void instruction_annotate_int(Lowering *lowering, Instruction *instruction, const char *name, int64_t value) {
    PUSH(lowering->arena, instruction->annotations, attr_from_int(lowering->graph->arena, name, value));
}

void instruction_annotate_string(Lowering *lowering, Instruction *instruction, const char *name,
                                 const char *string) {
    Bytes bytes = bytes_from_string(string);
    PUSH(lowering->arena, instruction->annotations,
         (Attr){.name = name,
                .kind = ATTR_STRING,
                .count = 1,
                .strings = CLONE(lowering->graph->arena, &bytes, 1)});
}

HashMapEntry *lower_get_shared_entry(Lowering *lowering, OpCode kind, int64_t variant, Bytes details) {
    int64_t key_prefix[] = {kind, variant};
    lowering->key->size = 0;
    buffer_append(lowering->key, key_prefix, sizeof key_prefix);
    buffer_append(lowering->key, details.data, details.size);
    return hash_map_get_or_add(&lowering->shared, buffer_get_bytes(lowering->key));
}

HashMapEntry *instruction_get_duplicate_entry(Lowering *lowering, OpCode opcode, Slots operands) {
    return lower_get_shared_entry(lowering, opcode, -1,
                                  (Bytes){(const char *)operands.items, operands.count * sizeof(Slot *)});
}

void instruction_add_merged_source(Lowering *lowering, Instruction *duplicate) {
    if (lowering->source != duplicate->source) PUSH(lowering->arena, duplicate->merged, lowering->source);
}

bool instruction_is_visible(const Lowering *lowering, const Instruction *instruction) {
    return instruction && (instruction->block->is_open || instruction->block == lowering->stages[STAGE_INIT]);
}

Block *block_choose_for_operands(const Lowering *lowering, Slots operands, bool can_move) {
    Block *init = lowering->stages[STAGE_INIT];
    EACH (operand, operands) can_move &= !*operand || (*operand)->instruction->block == init;
    return can_move ? init : lowering->block;
}

Instruction *instruction_get_or_append(Lowering *lowering, OpCode opcode, Slots operands, size_t output_count,
                                       bool can_move) {
    HashMapEntry *entry = instruction_get_duplicate_entry(lowering, opcode, operands);
    if (instruction_is_visible(lowering, entry->value))
        lowering->merged_count++;
    else
        entry->value =
            instruction_append_to_block(lowering, block_choose_for_operands(lowering, operands, can_move),
                                        opcode, operands, output_count);
    return entry->value;
}

Block *block_open(Lowering *lowering, Instruction *owner, const char *attribute_name, int64_t position) {
    Block *block = lowering->block = NEW(lowering->arena, Block);
    *block = (Block){.owner = owner,
                     .attribute_name = attribute_name,
                     .position = position,
                     .main_stream = MAX(owner->stream, 0),
                     .is_open = true};
    PUSH(lowering->arena, owner->bodies, block);
    return block;
}

void block_close(Lowering *lowering) {
    lowering->block->is_open = false;
    lowering->block->last_priority = ++lowering->priority;
    lowering->block = lowering->block->owner->block;
}

Instruction *block_add_input(Lowering *lowering, size_t index) {
    Arena *arena = lowering->graph->arena;
    Instruction *input = instruction_new(lowering, lowering->block, OP_Data, (Slots){}, 1);
    input->attrs = attrs_set(arena, nullptr, attr_from_int(arena, "index", (int64_t)index));
    PUSH(lowering->arena, lowering->block->sources, input);
    return input;
}

DeviceBuffer *device_buffer_new(Lowering *lowering, Slot *address, int stream, bool is_owned) {
    DeviceBuffer *buffer = address->buffer = NEW(lowering->arena, DeviceBuffer);
    *buffer = (DeviceBuffer){.address = address, .stream = stream, .bytes = -1, .is_owned = is_owned};
    if (is_owned) PUSH(lowering->arena, address->instruction->block->buffers, buffer);
    return buffer;
}

void block_visit_postorder(Lowering *lowering, Block *block, BlockVisitor *visitor) {
    cancellation_check();
    EACH (instruction, block->instructions)
        EACH (body, (*instruction)->bodies) block_visit_postorder(lowering, *body, visitor);
    visitor(lowering, block);
}

void block_number_instructions(Block *block) {
    for (size_t i = 0; i < block->instructions.count; i++)
        block->instructions.items[i]->position = (uint32_t)i + 1;
}

void lower_begin_task(Lowering *lowering, Block *block, const char *task) {
    lowering->block = block;
    lowering->stream = block->main_stream;
    lowering->source = nullptr;
    lowering->task = task;
}
