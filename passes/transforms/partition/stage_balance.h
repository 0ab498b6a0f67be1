// Divides a StageOrder into contiguous stages whose largest cost is minimal. Create the sequence of blocks
// with stage_balance_create_blocks(), then call stage_balance_choose_starts().
#pragma once

#include "analysis/estimates.h"
#include "transforms/partition/stage_order.h"

// The nodes between two adjacent positions at which a stage may start.
typedef struct {
    Nodes nodes;      // without inputs and constants
    double cut_bytes; // of the tensors that are live where the block starts
} StageBlock;

typedef struct {
    const StageOrder *order;
    VEC(StageBlock) blocks;  // in order
    uint32_t *block_indices; // by position
    Arena *arena;            // holds the arrays
    Nodes pending;           // reused for searches through constants
} StageBlocks;

// Groups the positions of `order` so that only tensors that can be sent pass between blocks.
StageBlocks stage_balance_create_blocks(const StageOrder *order, const Estimates *estimates, Arena *arena);
// Returns the cost of the blocks [start, end): that of their nodes, and once each that of the inputs and
// constants that they need. `costs` is indexed by node id.
double stage_balance_measure_range(StageBlocks *blocks, const double *costs, size_t start, size_t end);
// Returns the first block of each stage, followed by the number of blocks, which must be at least
// `stage_count`. The largest cost is within 0.1% of the minimum; the margin goes to cuts with less traffic.
const size_t *stage_balance_choose_starts(StageBlocks *blocks, const double *costs, size_t stage_count);
