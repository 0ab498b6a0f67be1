// Finds the part of a profile that is valid for a graph, which need not be the one that was profiled.
//
// A profile's statistics have a key for each node: a hash of its operator, its attributes, and the keys of
// its operands. An input's key is a hash of its name and dtype. Nodes with equal keys compute equal values.
#pragma once

#include "compare/test_model.h"
#include "manager/measurements.h"

// Appends the statistics of a profile. `measurements` are by the node ids of `model`, from
// test_model_flatten().
void profile_encode_statistics(const TestModel *model, const Measurements *measurements, Buffer *out);
// Sets `*measurements` to the valid part of `statistics`, by the node ids of `model->stored`, and lists the
// other nodes as stale. `needs` has MeasurementFlag bits. The result refers to `statistics`.
[[nodiscard]] bool profile_match_graph(Arena *arena, Bytes statistics, const TestModel *model, unsigned needs,
                                       Measurements *measurements, Error *error);
