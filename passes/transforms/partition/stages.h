// Pipeline stages: the partitions that `partition` makes with parameter "devices", one for each device. The
// pass, merge-ranks and the format "ranks" share these definitions. See docs/partition.md.
#pragma once

#include "rewrite/rewriter.h"

// On the call of a stage: its index, and the number of stages.
constexpr char ANNOTATION_STAGE[] = "stage";
constexpr char ANNOTATION_STAGE_COUNT[] = "stage_count";
constexpr int MAX_STAGES = 4096;

// Returns whether `node` is the call of a stage.
bool stages_is_stage(const Node *node);
// Returns the index of the stage `call`, which is below stages_count().
size_t stages_get_index(const Node *call);
// Returns the number of stages of `graph`, or 0 if it has none.
size_t stages_count(Graph *graph);
// Returns whether `node` reads only the shape of a graph input.
bool stages_is_shape_query(const Node *node);
// Returns whether tensors of `dtype` can pass between stages.
bool stages_can_send_dtype(DType dtype);
// Returns, by node id, whether a node of the root is a constant or is computed from constants alone. Each
// stage that needs such a node computes it.
bool *stages_find_constant_nodes(Graph *graph, Arena *arena);
// Inlines every partition outside functions.
void stages_inline_partitions(Rewriter *rewriter);
