// Imports and exports the JSON graph format, which users can write by hand and which round-trips losslessly.
// docs/formats.md describes it.
#pragma once

#include "codec/json/encode.h"
#include "codec/rope.h"
#include "ir/graph.h"

// The maximum size of a JSON graph in bytes.
constexpr size_t JSON_GRAPH_MAX_SIZE = 1 << 30;

// Reads `stream` into the empty `graph`, and links it.
[[nodiscard]] bool json_graph_read(Graph *graph, InputStream *stream, Arena *scratch, Error *error);
// Appends `graph`, with its functions and payloads, to `out`.
void json_graph_write(Graph *graph, Rope *out);
// Writes `scope` as a JSON graph, with lines indented by `indent`. The caller closes the object.
void json_graph_write_scope(const JsonEncoder *encoder, Scope *scope, int indent);
