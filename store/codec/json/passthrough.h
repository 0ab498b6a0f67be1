// Converts passthrough fields (protobuf fields that are kept verbatim; see ir/type.h) to and from the JSON
// members "doc", "metadata", "denotation" and, in base64, "unknown_fields".
#pragma once

#include "base/json_read.h"
#include "codec/protobuf/onnx_fields.h"

// The field numbers of one ONNX message type; 0 if the message has no such field.
typedef struct {
    uint32_t doc;        // doc_string
    uint32_t metadata;   // metadata_props
    uint32_t denotation; // of a type or a dimension
} PassthroughLayout;

constexpr PassthroughLayout MODEL_PASSTHROUGH = {.doc = MODEL_DOC, .metadata = MODEL_METADATA};
constexpr PassthroughLayout GRAPH_PASSTHROUGH = {.doc = GRAPH_DOC, .metadata = GRAPH_METADATA};
constexpr PassthroughLayout FUNCTION_PASSTHROUGH = {.doc = FUNCTION_DOC, .metadata = FUNCTION_METADATA};
constexpr PassthroughLayout NODE_PASSTHROUGH = {.doc = NODE_DOC, .metadata = NODE_METADATA};
constexpr PassthroughLayout ATTRIBUTE_PASSTHROUGH = {.doc = ATTRIBUTE_DOC};
constexpr PassthroughLayout VALUE_PASSTHROUGH = {.doc = VALUE_DOC, .metadata = VALUE_METADATA};
constexpr PassthroughLayout TENSOR_PASSTHROUGH = {.doc = TENSOR_DOC, .metadata = TENSOR_METADATA};
constexpr PassthroughLayout TYPE_PASSTHROUGH = {.denotation = TYPE_DENOTATION};
constexpr PassthroughLayout DIM_PASSTHROUGH = {.denotation = DIM_DENOTATION};
constexpr PassthroughLayout PLAIN_PASSTHROUGH = {};

// The JSON keys that this module reads, for json_check_keys().
#define PASSTHROUGH_KEYS "doc", "metadata", "denotation", "unknown_fields"

// Writes `passthrough_fields` as members of the open JSON object.
void passthrough_write_json(Buffer *out, Bytes passthrough_fields, PassthroughLayout layout, Arena *scratch);
// Encodes the PASSTHROUGH_KEYS members of `object` as protobuf fields, allocated in `scratch`.
[[nodiscard]] bool passthrough_read_json(const json_t *object, PassthroughLayout layout, Arena *scratch,
                                         Bytes *passthrough_fields, Error *error);
// Parses a StringStringEntryProto. Returns false if it is malformed or has other fields.
bool passthrough_parse_entry(Bytes entry, Bytes *key, Bytes *value);
// Appends a StringStringEntryProto as field `number`.
void passthrough_write_entry(Buffer *out, uint32_t number, Bytes key, Bytes value);
