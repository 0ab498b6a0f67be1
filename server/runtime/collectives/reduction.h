// AllReduce over MPI, for every dtype that has arithmetic.
#pragma once

#include "runtime/host_tensor.h"
#include "runtime/reduction.h"

// Sets `output` to the reduction of all ranks' `input`, with the same bits on every rank. Integers wrap, and
// a maximum or minimum propagates NaN. The headers must have shown that the ranks agree on the type.
void reduction_run(Arena *arena, Reduction reduction, HostTensor input, HostTensor output);
