// The collectives of a sharded graph, for ranks that are threads of one process and read each other's memory.
// docs/shard.md specifies them.
#pragma once

#include "executor/backend.h"
#include "ir/schema/opcode.h"
#include "runtime/reduction.h"

// A collective operator and its attributes.
typedef struct {
    OpCode opcode;                 // OP_Unknown if the operator is not a collective
    Reduction reduction;           // of AllReduce
    int64_t axis;                  // of AllGather and HaloExchange
    int64_t pad_before, pad_after; // of HaloExchange
    const void *identity;          // equal on all ranks that run the same operator
} Collective;

typedef struct Communicator Communicator;

// Returns a communicator for `rank_count` ranks.
Communicator *communicator_new(Arena *arena, size_t rank_count);
// Reads the LoadOperator row `description`. Fails for a collective over another group than all ranks.
[[nodiscard]] bool communicator_parse_collective(const Communicator *communicator, const json_t *description,
                                                 Collective *collective, Error *error);
// Sets the layouts of the outputs of `call` on `rank`, without communication.
[[nodiscard]] bool communicator_infer_layouts(const Communicator *communicator, size_t rank,
                                              const Collective *collective, BackendCall *call);
// Waits for the other ranks to make the same call, and computes the outputs of `rank`.
[[nodiscard]] bool communicator_run_collective(Communicator *communicator, size_t rank,
                                               const Collective *collective, BackendCall *call);
// Records that `rank` has ended its run, so that the others fail instead of waiting for it.
void communicator_leave(Communicator *communicator, size_t rank);
// Returns whether a collective of `rank` has failed only because another rank had left.
bool communicator_was_abandoned(const Communicator *communicator, size_t rank);
// Prepares for another run. No rank may be running.
void communicator_reset(Communicator *communicator);
