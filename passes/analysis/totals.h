// The totals in the reports on a graph: the counts of its operators, parameters and FLOPs.
#pragma once

#include "ir/graph.h"

// The annotations of a plan's ConstData that feeds a weight whose value the graph lacks: the weight's size.
#define ANNOTATION_PARAMETERS "parameters"
#define ANNOTATION_WEIGHT_BYTES "weight_bytes"

// Writes the totals as fields of the JSON object that is open. A function's operators count once per call.
void totals_write_json(Graph *graph, Buffer *out, Arena *arena);

struct Estimates;
// Stores the FLOPs of a compute graph on `main`, the Main node of its plan, for totals_write_json().
void totals_annotate_plan(Node *main, const struct Estimates *estimates);
