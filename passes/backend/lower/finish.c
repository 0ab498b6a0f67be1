// Appends the epilogues of the stages, numbers the added events, and assigns priorities.
#include "backend/lower/steps.h"

#include <stdlib.h>

typedef void DependencyVisitor(Instruction *predecessor, Instruction *instruction);

static void visit_dependencies(Instruction *instruction, DependencyVisitor *visitor) {
    EACH (predecessor, instruction->control_predecessors) visitor(*predecessor, instruction);
    EACH (operand, instruction->operands)
        if (*operand && (*operand)->instruction->block == instruction->block)
            visitor((*operand)->instruction, instruction);
    EACH (capture, instruction->captures) visitor((*capture)->operands.items[0]->instruction, instruction);
}

static void record_successor(Instruction *predecessor, Instruction *) {
    predecessor->has_successor = true;
}

// Appends an instruction that depends on every instruction of the current block.
static Instruction *append_final_instruction(Lowering *lowering, OpCode opcode, Slots operands) {
    Instructions instructions = lowering->block->instructions;
    EACH (instruction, instructions) (*instruction)->has_successor = false;
    EACH (instruction, instructions) visit_dependencies(*instruction, record_successor);
    Instruction *last = instruction_append(lowering, opcode, operands, 0);
    EACH (instruction, instructions)
        if (!(*instruction)->has_successor && (*instruction)->opcode != OP_Const)
            instruction_add_dependency(lowering, last, *instruction);
    return last;
}

// Once the main stream has finished, no side stream's memory is in use.
static void clean_side_streams(Lowering *lowering) {
    Instruction *barrier = nullptr;
    Instructions cleans = {};
    for (int side_stream = 1; side_stream < lowering->stream_count; side_stream++) {
        if (!lowering->uses_stream[side_stream]) continue;
        if (!barrier) barrier = append_final_instruction(lowering, OP_NoOp, (Slots){});
        Instruction *wait = lower_add_event(
            lowering, 0, side_stream, cleans.count ? LAST(lowering->waits[EVENTS_CLEAN])->sender : barrier,
            EVENTS_CLEAN);
        Instruction *clean = instruction_append(lowering, PB_CleanStream, SLOTS(nullptr), 0);
        clean->stream = side_stream;
        instruction_add_dependency(lowering, clean, wait);
        lower_link_instruction(lowering, clean);
        PUSH(lowering->arena, cleans, clean);
    }
    if (barrier) instruction_append(lowering, OP_NoOp, (Slots){}, 0)->control_predecessors = cleans;
}

void lower_finish_stages(Lowering *lowering) {
    lower_begin_task(lowering, lowering->stages[STAGE_INIT], "@load");
    Instruction *sync = append_final_instruction(lowering, PB_SyncStream, SLOTS(nullptr));
    sync->stream = 0;
    lower_link_instruction(lowering, sync);
    lower_begin_task(lowering, lowering->stages[STAGE_MAIN], "@clean-streams");
    clean_side_streams(lowering);
    for (int group = 0; group < EVENT_GROUPS; group++) {
        EACH (wait, lowering->waits[group]) {
            instruction_annotate_int(lowering, (*wait)->sender, ANNOTATION_EVENT, lowering->next_event);
            instruction_annotate_int(lowering, *wait, ANNOTATION_EVENT, lowering->next_event++);
        }
    }
}

static bool has_own_priority(const Instruction *instruction) {
    return instruction->opcode == PB_Launch || plan_is_control_flow(instruction->opcode) ||
           plan_is_frame_instruction(instruction->opcode);
}

static void propagate_priority_backward(Instruction *predecessor, Instruction *instruction) {
    if (!has_own_priority(predecessor))
        predecessor->priority = MIN(predecessor->priority, instruction->priority);
}

static void propagate_priority_forward(Instruction *predecessor, Instruction *instruction) {
    instruction->priority = MAX(instruction->priority, predecessor->priority);
}

static int compare_priorities(const void *left, const void *right) {
    const Instruction *a = *(Instruction *const *)left, *b = *(Instruction *const *)right;
    return a->priority != b->priority ? COMPARE(a->priority, b->priority) : COMPARE(a->position, b->position);
}

// No instruction gets a lower priority than one that it depends on, so the sorted list is still topological.
void lower_set_priorities(Lowering *lowering, Block *block) {
    EACH (instruction, block->instructions) PUSH(lowering->arena, block->sources, *instruction);
    Instructions instructions = block->instructions = block->sources;
    block->sources = (Instructions){};
    block_number_instructions(block);
    EACH (instruction, instructions)
        if (!has_own_priority(*instruction)) (*instruction)->priority = block->last_priority;
    for (size_t i = instructions.count; i--;)
        visit_dependencies(instructions.items[i], propagate_priority_backward);
    EACH (instruction, instructions) {
        // Inputs never execute, so they delay no other instruction.
        if ((*instruction)->opcode != PB_Free && (*instruction)->opcode != PB_SendEvent &&
            (*instruction)->opcode != OP_Data)
            continue;
        (*instruction)->priority = 0;
        visit_dependencies(*instruction, propagate_priority_forward);
    }
    if (instructions.count)
        qsort(instructions.items, instructions.count, sizeof(Instruction *), compare_priorities);
}
