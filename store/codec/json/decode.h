// Decodes the JSON that encode.h writes, and the shorthand forms that users may write instead. Fill a
// JsonDecoder and pass it to the functions below. Results are allocated in the graph's arena; on failure the
// decoder's Error is set.
#pragma once

#include "codec/json/passthrough.h"
#include "ir/graph.h"

typedef struct {
    Graph *graph;    // owns the results
    Arena *scratch;  // for temporary allocations
    bool from_store; // the JSON is a database cell, so it may refer to payloads by digest
    Error *error;    // receives the failure
    bool in_kernel;  // in a kernel body, whose size attributes may mix integers and strings
} JsonDecoder;

// The keys that json_decode_value_info() and json_decode_scope_info() read, for json_check_keys().
#define VALUE_INFO_KEYS "dtype", "shape", "type", "layout", "attrs", PASSTHROUGH_KEYS
#define SCOPE_KEYS \
    "name", "domain", "overload", "opsets", "model", "parameters", "defaults", "attrs", PASSTHROUGH_KEYS

// Decodes the PASSTHROUGH_KEYS members of `object`.
[[nodiscard]] bool json_decode_passthrough(const JsonDecoder *decoder, const json_t *object,
                                           PassthroughLayout layout, Bytes *passthrough_fields);
// Interns the string member `key` of `object`. Sets `*name` to nullptr if the member is absent or empty.
[[nodiscard]] bool json_decode_name(const JsonDecoder *decoder, const json_t *object, const char *key,
                                    const char **name);
// Sets the rank and dimensions of `type`. If `shape` is nullptr, the rank is unknown.
[[nodiscard]] bool json_decode_shape(const JsonDecoder *decoder, const json_t *shape, Type *type);
// Decodes an object with "dtype", "shape", and either "values" or "data".
[[nodiscard]] bool json_decode_literal(const JsonDecoder *decoder, const json_t *object,
                                       const Literal **result);
// Decodes an object of attributes, which may be nullptr. The schema of `opcode` determines whether an
// integral number is a float or an integer.
[[nodiscard]] bool json_decode_attrs(const JsonDecoder *decoder, const json_t *object, OpCode opcode,
                                     const Attrs **attrs);
// Decodes the VALUE_INFO_KEYS members of `object`. The caller checks for unknown keys.
[[nodiscard]] bool json_decode_value_info(const JsonDecoder *decoder, const json_t *object, ValueInfo *info);
// Decodes the SCOPE_KEYS members of `object`. The caller checks for unknown keys.
[[nodiscard]] bool json_decode_scope_info(const JsonDecoder *decoder, const json_t *object, bool is_function,
                                          ScopeInfo *info);

// Decodes a type object. `depth` is its nesting depth, starting at 1.
[[nodiscard]] bool json_decode_type(const JsonDecoder *decoder, const json_t *object, int depth,
                                    const Type **result);
// Decodes an object with "shape", "values" and "indices".
[[nodiscard]] bool json_decode_sparse_literal(const JsonDecoder *decoder, const json_t *object,
                                              const SparseLiteral **result);
// Decodes a number, or one of the strings "inf", "-inf" and "nan".
[[nodiscard]] bool json_decode_double(const json_t *value, double *number, Error *error);
// Decodes a string, or an object with "base64". `*bytes` points into `value` or the scratch arena.
[[nodiscard]] bool json_decode_string(const JsonDecoder *decoder, const json_t *value, Bytes *bytes);

typedef struct {
    char text[48]; // NUL-terminated
} JsonExcerpt;

// Returns a short description of `value`, which may be nullptr, for error messages.
JsonExcerpt json_format_excerpt(const json_t *value);
