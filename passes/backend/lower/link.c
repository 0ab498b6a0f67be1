// Converters may use any visible instruction. These steps remove the dead ones and make the rest a valid
// graph: no edge crosses a block, and each consumer of a buffer follows its writer.
#include "backend/lower/steps.h"

static void mark_instruction_live(Lowering *lowering, Instructions *pending, Instruction *instruction) {
    if (!instruction || instruction->is_live) return;
    instruction->is_live = true;
    PUSH(lowering->arena, *pending, instruction);
}

static void mark_slots_live(Lowering *lowering, Instructions *pending, Slots slots) {
    EACH (slot, slots) {
        if (*slot) mark_instruction_live(lowering, pending, (*slot)->instruction);
        if (*slot && (*slot)->buffer) mark_instruction_live(lowering, pending, (*slot)->buffer->writer);
    }
}

static void remove_dead_from_block(Lowering *lowering, Block *block) {
    size_t live_count = 0, live_buffer_count = 0;
    EACH (entry, block->instructions) {
        Instruction *instruction = *entry;
        if (!instruction->is_live) continue;
        // Only a SendEvent can have a dead predecessor.
        if (instruction->opcode == PB_SendEvent && instruction->control_predecessors.count &&
            !instruction->control_predecessors.items[0]->is_live)
            instruction->control_predecessors.count = 0;
        block->instructions.items[live_count++] = instruction;
        EACH (body, instruction->bodies) remove_dead_from_block(lowering, *body);
    }
    lowering->dropped_count += (int64_t)(block->instructions.count - live_count);
    block->instructions.count = live_count;
    EACH (buffer, block->buffers)
        if ((*buffer)->address->instruction->is_live) block->buffers.items[live_buffer_count++] = *buffer;
    block->buffers.count = live_buffer_count;
}

void lower_remove_dead_instructions(Lowering *lowering) {
    Instructions pending = {};
    EACH (stage, lowering->root->instructions) mark_instruction_live(lowering, &pending, *stage);
    while (pending.count) {
        cancellation_check();
        Instruction *instruction = POP(pending);
        mark_slots_live(lowering, &pending, instruction->operands);
        EACH (predecessor, instruction->control_predecessors)
            if (instruction->opcode != PB_SendEvent) mark_instruction_live(lowering, &pending, *predecessor);
        EACH (body, instruction->bodies) {
            mark_slots_live(lowering, &pending, (*body)->results);
            EACH (source, (*body)->sources) mark_instruction_live(lowering, &pending, *source);
            EACH (inner, (*body)->instructions)
                if ((*inner)->has_side_effects) mark_instruction_live(lowering, &pending, *inner);
        }
    }
    remove_dead_from_block(lowering, lowering->root);
}

// Returns a new output of Init that yields `slot`.
static Slot *export_from_init(Lowering *lowering, Slot *slot) {
    Block *init = slot->instruction->block;
    Slot *output = NEW(lowering->arena, Slot);
    *output = (Slot){
        .instruction = init->owner, .port = init->owner->output_count++, .bytes = -1, .buffer = slot->buffer};
    PUSH(lowering->arena, init->results, slot);
    if (slot->buffer) slot->buffer->is_transferred = true;
    return output;
}

// Returns the slot through which `block` uses `slot`, and adds the captures that this needs.
static Slot *capture_slot(Lowering *lowering, Block *block, Slot *slot) {
    if (slot->instruction->block == block) return slot;
    HashMapEntry *entry = lower_get_shared_entry(lowering, OP_Data, (intptr_t)block, HASH_KEY(slot));
    if (entry->value) return entry->value;
    if (block == lowering->root) return entry->value = export_from_init(lowering, slot);
    Instruction *capture = instruction_new(lowering, block, OP_Data,
                                           SLOTS(capture_slot(lowering, block->owner->block, slot)), 1);
    capture->outputs->buffer = slot->buffer;
    PUSH(lowering->arena, block->sources, capture);
    PUSH(lowering->arena, block->owner->captures, capture);
    return entry->value = capture->outputs;
}

static Slot *get_stream_handle(Lowering *lowering, const Instruction *user) {
    bool is_init = user->block == lowering->stages[STAGE_INIT];
    Slot *feed = lowering->feeds[is_init ? FEED_SESSION : FEED_STREAMS];
    HashMapEntry *entry = lower_get_shared_entry(lowering, PB_SelectStream, user->stream, HASH_KEY(feed));
    if (entry->value) return entry->value;
    Instruction *select =
        instruction_new(lowering, feed->instruction->block, PB_SelectStream, SLOTS(feed), 1);
    select->stream = user->stream;
    select->source = nullptr;
    select->task = feed->instruction->task;
    PUSH(lowering->arena, select->block->sources, select);
    return entry->value = select->outputs;
}

// Returns `address` in a form that `stream` may use. The buffers of the caller and of Init belong to no
// stream.
static Slot *get_address_on_stream(Lowering *lowering, Block *block, Slot *address, int stream) {
    DeviceBuffer *buffer = address->buffer;
    const Block *owner = buffer->address->instruction->block;
    if (stream == (owner == block ? buffer->stream : block->main_stream) ||
        owner == lowering->stages[STAGE_INIT] || (!buffer->is_owned && owner == lowering->stages[STAGE_MAIN]))
        return address;
    HashMapEntry *entry =
        lower_get_shared_entry(lowering, PB_AccessMemCrossStream, stream, HASH_KEY(address));
    if (entry->value) return entry->value;
    Instruction *access =
        instruction_append_to_block(lowering, block, PB_AccessMemCrossStream, SLOTS(address), 1);
    access->stream = stream;
    access->outputs->buffer = buffer;
    return entry->value = access->outputs;
}

static void link_operand(Lowering *lowering, Instruction *instruction, Slot **operand) {
    Block *block = instruction->block;
    *operand = capture_slot(lowering, block, *operand);
    DeviceBuffer *buffer = (*operand)->buffer;
    if (!buffer || block == lowering->root || block == lowering->stages[STAGE_DEINIT]) return;
    *operand = get_address_on_stream(lowering, block, *operand,
                                     instruction->stream < 0 ? block->main_stream : instruction->stream);
    instruction_add_dependency(lowering, instruction, buffer->writer);
    if (buffer->address->instruction->block == block) PUSH(lowering->arena, buffer->users, instruction);
}

void lower_link_instruction(Lowering *lowering, Instruction *instruction) {
    bool is_init = instruction->block == lowering->stages[STAGE_INIT];
    if (instruction->opcode == PB_Alloc)
        instruction->operands.items[0] = lowering->feeds[is_init ? FEED_SESSION : FEED_ALLOCATOR];
    else if (plan_takes_stream(instruction->opcode))
        instruction->operands.items[0] = get_stream_handle(lowering, instruction);
    EACH (operand, instruction->operands)
        if (*operand) link_operand(lowering, instruction, operand);
    EACH (capture, instruction->captures) link_operand(lowering, instruction, (*capture)->operands.items);
}

static void link_block(Lowering *lowering, Block *block) {
    Instructions instructions = block->instructions;
    block->instructions = (Instructions){};
    EACH (instruction, instructions) {
        cancellation_check();
        lowering->source = (*instruction)->source;
        lowering->task = (*instruction)->task;
        lower_link_instruction(lowering, *instruction);
        PUSH(lowering->arena, block->instructions, *instruction);
    }
    lowering->source = block->owner->source;
    lowering->task = block->owner->task;
    EACH (result, block->results) {
        *result = capture_slot(lowering, block, *result);
        if ((*result)->buffer) *result = get_address_on_stream(lowering, block, *result, block->main_stream);
    }
}

void lower_link_stages(Lowering *lowering) {
    block_visit_postorder(lowering, lowering->stages[STAGE_MAIN], link_block);
    link_block(lowering, lowering->stages[STAGE_INIT]);
    lower_begin_task(lowering, lowering->stages[STAGE_DEINIT], nullptr);
    EACH (entry, lowering->stages[STAGE_INIT]->instructions) {
        const Instruction *producer = *entry;
        const DeviceBuffer *buffer = producer->output_count ? producer->outputs->buffer : nullptr;
        if (producer->opcode != PB_LoadOperator && !(buffer && buffer->is_transferred)) continue;
        lowering->source = producer->source;
        lower_link_instruction(lowering, instruction_append(lowering, buffer ? PB_Free : PB_UnloadOperator,
                                                            SLOTS(producer->outputs), 0));
    }
}
