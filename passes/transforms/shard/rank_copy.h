// Copies the nodes of a sharded graph once per rank (device), for merge-ranks. Register the inputs with
// rank_merger_share_node(), then call rank_merger_copy_node() for the other nodes in topological order.
#pragma once

#include "transforms/shard/builder.h"

typedef struct {
    Graph *graph;         // holds both the original nodes and the copies
    Arena *arena;         // holds `copies` and temporary arrays
    NodeBuilder builder;  // builds captures and decomposed collectives
    size_t device_count;  // the number of ranks
    bool *has_collective; // by node id: whether a body of the node contains a collective
    Value ***copies;      // by node id, then by port starting at CONTROL_PORT, then by rank
} RankMerger;

// The ranks [first, first + count), for which one copy of a node computes.
typedef struct {
    size_t first, count;
} RankRange;

// Returns the mutable array of the copies of `value`, indexed by rank.
Value **rank_merger_get_copies(RankMerger *merger, Value *value);
// Registers `copy`, an input or a constant, as the copy of `node` for all of `ranks`.
void rank_merger_share_node(RankMerger *merger, Node *node, Node *copy, RankRange ranks);
// Copies `node`, which is neither an input nor a NetOutput, into `target_scope` for each of `ranks`. Its
// producers must have been copied.
void rank_merger_copy_node(RankMerger *merger, Node *node, Scope *target_scope, RankRange ranks);
