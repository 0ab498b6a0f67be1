// The text format: a deterministic listing with one line per node, for reading, diffs and golden tests.
#pragma once

#include "codec/json/encode.h"
#include "ir/record.h"

// Appends `graph` and its functions to `out`.
void text_write_graph(Graph *graph, Rope *out);

// Appends `name`, quoted if it is empty or contains a delimiter.
void text_print_name(Buffer *out, const char *name);
// Appends the value of `attr`. A large tensor is abbreviated to its type and digest.
void text_print_attr_value(const JsonEncoder *encoder, const Attr *attr);
// Appends the line of `node`, without indentation, bodies or newline.
void text_print_node(const JsonEncoder *encoder, const NodeRecord *node);
