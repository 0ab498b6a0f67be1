// Exports an execution graph as a plan or as a trace. docs/lower.md describes both formats.
#pragma once

#include "codec/rope.h"
#include "ir/graph.h"

// Appends the JSON tables that an executor runs. Fails unless `graph` is a scheduled execution graph.
[[nodiscard]] bool plan_export_tables(Graph *graph, Rope *out, Error *error);
// Appends the estimated timeline of Main in the Trace Event format, which Perfetto reads.
[[nodiscard]] bool plan_export_trace(Graph *graph, Rope *out, Error *error);
