// Reads the JSON body of a request within its size limits.
//
// A route with ROUTE_TAKES_INPUTS accepts a larger body, since a model's input tensors are sent in it.
#pragma once

#include "api/api.h"

// The maximum size of a body in bytes: by default, and on a route with ROUTE_TAKES_INPUTS.
constexpr int JSON_BODY_LIMIT = 16 << 20;
constexpr int INPUTS_BODY_LIMIT = 256 << 20;

// Returns the largest JSON body, in bytes, that the route of `request` accepts.
size_t request_body_get_limit(const Request *request);
// Reads the whole body of `request` into `arena`.
[[nodiscard]] bool request_body_read(const Request *request, Arena *arena, Bytes *body, Error *error);
// Reads and parses the body of `request`.
[[nodiscard]] bool request_body_parse(const Request *request, Arena *arena, json_t **body, Error *error);
// Sets `record` to what a run stores of `body`: large "verify.inputs" are replaced by their SHA-256.
// Fails if the rest is over JSON_BODY_LIMIT.
[[nodiscard]] bool request_body_make_record(json_t *body, Arena *arena, json_t **record, Error *error);
