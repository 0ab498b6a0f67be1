// Encodes types, tensors, attributes and scopes as JSON, for database rows and the JSON graph format. The
// encoding is lossless; decode.h reads it. Fill a JsonEncoder and pass it to the functions below.
#pragma once

#include "base/json_write.h"
#include "codec/json/passthrough.h"
#include "codec/rope.h"
#include "ir/graph.h"

typedef struct {
    Buffer *out;      // receives the JSON text
    Weights *weights; // the store from which payloads are read
    Arena *scratch;   // for temporary allocations
    Rope *payloads;   // the rope that owns `out`; if nullptr, large payloads are written as digests
} JsonEncoder;

// Writes the dimensions of `type` as an array.
void json_encode_shape(const JsonEncoder *encoder, const Type *type);
// Returns whether "dtype" and "shape" describe `type` completely.
bool json_is_plain_type(const Type *type);
// Writes element `index` of the numeric array `data`.
void json_encode_element(Buffer *out, DType dtype, const void *data, int64_t index);
// Writes the value of `attr`, with an explicit "type" only if the decoder could not infer it.
void json_encode_attr_value(const JsonEncoder *encoder, const Attr *attr);
// Writes `attrs` as an object.
void json_encode_attrs(const JsonEncoder *encoder, const Attrs *attrs);

// Writes `attrs` as member `key` of the open object, unless `attrs` is nullptr.
void json_encode_attrs_field(const JsonEncoder *encoder, const char *key, const Attrs *attrs);
// Writes the non-empty fields of `info` as members of the open object.
void json_encode_value_info_fields(const JsonEncoder *encoder, const ValueInfo *info);
// Writes the name and the non-empty fields of `info` as members of the open object.
void json_encode_scope_fields(const JsonEncoder *encoder, const ScopeInfo *info, bool is_function);

// The names of attribute types, indexed by 2 * kind + is_list. Ends with nullptr.
extern const char *const json_attr_type_names[];
