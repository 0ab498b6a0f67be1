// The per-process models of a sharded or staged graph. passes/transforms/ranks builds them one at a time, and
// the format "ranks" writes them.
#pragma once

#include "ir/graph.h"

// The range of an input or output that one rank holds.
typedef struct {
    const char *name;    // of the tensor
    int axis;            // not negative
    int64_t start, stop; // the range [start, stop) on `axis`
} RankSlice;

typedef struct {
    Graph *graph;          // the rank's model
    VEC(RankSlice) slices; // an input or output that is not listed is whole
} Rank;

typedef struct RankSource RankSource;
struct RankSource {
    size_t rank_count;     // the number of processes
    const char *kind;      // "shard" or "stages"
    const char *export_id; // set by the caller of `build`; identifies the export at run time
    Weights *weights;      // reads the payloads of every rank, which outlive the rank's graph
    // Builds rank `index` in `arena`.
    bool (*build)(RankSource *source, size_t index, Arena *arena, Rank *rank, Error *error);
};
