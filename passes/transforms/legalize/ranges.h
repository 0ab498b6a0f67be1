// An interval analysis of integer tensors, which proves where int64 can be narrowed. Create it after a shape
// analysis, and call ranges_infer_node() for each node in topological order.
#pragma once

#include "analysis/analysis.h"
#include "manager/pass.h"

// Inclusive bounds of every element of a tensor. They are infinite if nothing is known.
typedef struct {
    double low, high;
} Interval;

typedef struct {
    Analysis *analysis;
    HashMap intervals;    // from a Value to its Interval
    const json_t *inputs; // from the name of an input of the graph to its [low, high]; may be nullptr
} Ranges;

// Returns the interval of `value`, whose producer must have been inferred.
Interval ranges_get_interval(Ranges *ranges, Value *value);
// Records that `value` lies in `interval`.
void ranges_set_interval(Ranges *ranges, const Value *value, Interval interval);
// Infers the intervals of the outputs of the operation `node`.
void ranges_infer_node(Ranges *ranges, Node *node);
// Returns whether operand `index` of `node` supplies elements that its first output copies unchanged.
bool ranges_is_copied_operand(const Node *node, uint32_t index);
