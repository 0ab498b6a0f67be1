// Relates the whole inputs and outputs of a version to those of its ranks. `summary` is the API's description
// of the version, and `entry` is an item of "ranks" in the manifest of its export.
#pragma once

#include "executor/job.h"

// Fails if an array is not an input of the version, or has the wrong dtype or shape.
[[nodiscard]] bool manifest_check_inputs(Arena *arena, const json_t *summary, NpzArrays inputs, Error *error);
// Returns a manifest with one rank, `file`, that has all inputs and outputs of the version.
json_t *manifest_from_summary(Arena *arena, const json_t *summary, const char *file);
// Fills in `rank` with its slices of `inputs`. Fails if an input that it requires is missing.
[[nodiscard]] bool manifest_prepare_rank(Arena *arena, const json_t *summary, const json_t *entry,
                                         NpzArrays inputs, JobRank *rank, Error *error);
// Sets `outputs` to the whole outputs, in the version's order. `ranks` has an item for each of `entries`.
[[nodiscard]] bool manifest_assemble_outputs(Arena *arena, const json_t *summary, const json_t *entries,
                                             const JobRank *ranks, NpzArrays *outputs, Error *error);
