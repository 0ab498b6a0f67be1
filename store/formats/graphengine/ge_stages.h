// Reads the stages of one GraphEngine graph as a sequence of deltas. Call ge_stages_read() for each stage in
// order.
#pragma once

#include "formats/graphengine/ge_read.h"
#include "ir/matching/assign_ids.h"

typedef struct {
    GeAttrConverter attrs; // shared by all stages
    Graph *previous;       // the last stage read, or the base graph
    FreeIds ids;           // the next unused node and scope ids
    HashMap former_ids;    // by name: the ids of removed nodes
    Arena *graphs[2];      // alternate between the previous stage and the current one
    Arena *scratch;        // cleared after each stage
} GeStages;

// Returns a reader. `last` is an empty graph that receives the last stage. `base`, which may be nullptr,
// precedes the first stage.
GeStages *ge_stages_new(Arena *arena, Graph *last, Graph *base, FreeIds ids, Error *error);
// Reads the next stage and sets `*delta` to its changes. The delta is allocated in `last` and outlives the
// reader, so memory grows with the changes and not with the stage count.
[[nodiscard]] bool ge_stages_read(GeStages *stages, InputStream *file, bool is_last, Delta *delta);
