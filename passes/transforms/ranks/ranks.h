// Splits a sharded or staged graph into one model per process, for the format "ranks". docs/formats.md
// describes the result.
#pragma once

#include "ir/rank.h"

// Returns in `*source` a builder of the ranks of `graph`, which is not modified and must outlive `arena`'s
// use. Fails if the graph is neither sharded nor staged, or has a collective that a rank cannot run.
[[nodiscard]] bool ranks_open_source(Graph *graph, Arena *arena, RankSource **source, Error *error);
