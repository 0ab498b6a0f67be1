// Converts the fields of GraphEngine messages to attributes and types.
//
// Results are cached by message digest, so the stages of a dump share the objects of equal messages.
#pragma once

#include "formats/graphengine/ge_schema.h"
#include "ir/graph.h"

// A tensor stored in the weight partition of an .om file.
typedef struct {
    Literal *literal;     // its blob is set when the partition is read
    int64_t offset, size; // the byte range in the partition
} GeWeight;

typedef struct {
    Graph *owner_graph;    // owns all results
    HashMap cache;         // by message digest: the ValueInfo
    int64_t weight_bytes;  // the size of the .om file's weights, or 0
    VEC(GeWeight) weights; // tensors whose blobs are not yet read
    const GeFile *file;    // the current file, for error locations
    Buffer *path;          // the name of the current attribute
    VEC(Attr) items;       // the attributes of the current message
    Error *error;          // receives the failure
} GeAttrConverter;

// Returns a converter that allocates results in `owner_graph` and its own state in `arena`.
GeAttrConverter ge_attr_converter_new(Graph *owner_graph, Arena *arena, Error *error);
// Interns `name` in `graph`, with octal escapes if it is not valid UTF-8.
const char *ge_intern_name(Graph *graph, Bytes name);
// Converts the fields of `message`, except the structural ones, to attributes whose names start with
// `prefix`.
[[nodiscard]] bool ge_convert_attrs(GeAttrConverter *converter, const GeValue *message, const char *prefix,
                                    const Attrs **attrs);
// Converts a tensor descriptor. Sets `*info` to nullptr if `descriptor` is nullptr.
[[nodiscard]] bool ge_convert_value_info(GeAttrConverter *converter, const GeValue *descriptor,
                                         const ValueInfo **info);
