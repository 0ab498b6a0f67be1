// The parts of lowering that concern only GraphEngine's operators.
#pragma once

#include "backend/lower/convert.h"
#include "ir/schema/graphengine.h"

// Converts a node of GE_FAMILY_CONSTANT. A weight whose value the file lacks becomes a load-time feed.
Converter lower_convert_graphengine_constant;
// Returns the static shape that the descriptor of operand `index` gives, or nullptr if there is none.
Slot *lower_find_descriptor_shape(Lowering *lowering, const Node *node, size_t index);
// Returns whether `node` is a GraphEngine operator whose output shapes follow from its input shapes alone.
bool lower_has_data_independent_shapes(const Node *node);
// Sets the statistic "graphengine_arena_bytes" if the graph has GraphEngine's own memory plan.
void lower_report_graphengine_arena(PassRun *run);
