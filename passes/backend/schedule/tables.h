// The tables of a counting executor, derived from the edges. `schedule` stores them, and `check-plan`
// recomputes them. Inputs, constants, outputs and control-flow nodes never execute, so dependencies are
// routed around them.
#pragma once

#include "ir/plan/plan.h"

typedef struct {
    Nodes *successors;        // by node id: the instructions that it signals
    uint32_t *indegree;       // by node id: the number of signals that it waits for
    Nodes start[STAGE_COUNT]; // by stage: the instructions that wait for no signal
} ScheduleTables;

// Returns the tables of `plan`, allocated in `arena`.
ScheduleTables schedule_compute_tables(const Plan *plan, Arena *arena);
