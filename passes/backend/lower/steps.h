// The steps of `lower`, in the order in which they run. Failures are reported in lowering->run->error.
#pragma once

#include "backend/lower/instructions.h"

// Inlines what does not lower to one launch: function calls, fused graphs, and partitions with dynamic
// shapes. Then computes lowering->placement.
[[nodiscard]] bool lower_expand_calls(Lowering *lowering);
// Checks that each event has one sender and one receiver.
[[nodiscard]] bool lower_pair_events(Lowering *lowering);
// Sorts the nodes of `scope` topologically, with each sender before its receiver. Fails on a cycle.
[[nodiscard]] bool lower_sort_with_events(Lowering *lowering, Scope *scope, Nodes *sorted);

// Returns the bit mask of the inputs of `node` whose operator, dtype and shape allow overwriting them.
uint32_t lower_find_overwritable_inputs(const Lowering *lowering, const Node *node);
// Replaces `nodes`, the sorted nodes of the scope of the current block, by an order with a lower peak, if it
// finds one.
void lower_reorder_nodes(Lowering *lowering, Nodes *nodes);

// Fills Main, and Init with what depends only on constants.
[[nodiscard]] bool lower_convert_graph(Lowering *lowering);

// Removes the instructions that have no side effects and no live consumer.
void lower_remove_dead_instructions(Lowering *lowering);
// Connects instructions to their feeds, captures values of other blocks, and orders consumers after writers.
void lower_link_stages(Lowering *lowering);
// Links one instruction that was added after lower_link_stages().
void lower_link_instruction(Lowering *lowering, Instruction *instruction);

// Adds the events that are missing, and joins side streams to the main stream at the start and at the end.
// Then frees each buffer.
void lower_synchronise_block(Lowering *lowering, Block *block);
// Appends a SendEvent on stream `from` after `predecessor`, which may be nullptr, and the WaitEvent on stream
// `to`, which it returns.
Instruction *lower_add_event(Lowering *lowering, int from, int to, Instruction *predecessor,
                             EventGroup group);
// Selects the launches of `block` that run in place, and orders them after the other users of that input.
void lower_select_in_place_launches(Lowering *lowering, Block *block);
// Assigns workspace offsets to the static buffers of Main. Fails if they exceed lowering->capacity.
[[nodiscard]] bool lower_plan_workspace(Lowering *lowering);
// Appends the epilogues of the stages, and numbers the added events.
void lower_finish_stages(Lowering *lowering);
// Assigns priorities to the instructions of `block`, and sorts the instructions by priority.
void lower_set_priorities(Lowering *lowering, Block *block);
// Replaces the compute graph by the execution graph.
[[nodiscard]] bool lower_emit_graph(Lowering *lowering);
