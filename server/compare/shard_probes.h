// Reassembles the tensors of a sharded graph from the ranks' copies, so that a search for the first
// divergence can compare them with those of the original graph.
#pragma once

#include "compare/test_model.h"

// Adds nodes to the merged graph of the sharded `test_model` that compute each root tensor whole, under its
// original name. `tensors` maps the names of the merged graph's tensors to their Values, and gets the new
// ones.
void shard_probes_add_whole_tensors(Arena *arena, const TestModel *test_model, HashMap *tensors);
