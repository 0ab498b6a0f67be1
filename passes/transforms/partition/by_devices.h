// The pass `partition` with parameter "devices": makes one pipeline stage for each device.
#pragma once

#include "analysis/estimates.h"
#include "manager/pass.h"

// Checks that "devices" and "balance" are not combined with parameters for an accelerator.
[[nodiscard]] bool partition_check_device_params(const json_t *params, Arena *arena, Error *error);
// Replaces the root's operators by the calls of the stages, and reports each stage's cost. Returns the
// estimates that it used. Fails if the graph is sharded, or cannot be cut often enough.
[[nodiscard]] bool partition_split_by_devices(PassRun *run, const Estimates **result);
