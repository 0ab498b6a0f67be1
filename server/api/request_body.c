#include "api/request_body.h"

#include "base/json_read.h"
#include "base/json_write.h"

// A parsed value takes up to 150 bytes, however short its text is.
static constexpr int MAX_JSON_VALUES = 16'000'000;
static constexpr size_t MAX_RECORDED_INPUT_BYTES = 1 << 20;

size_t request_body_get_limit(const Request *request) {
    const Route *route = api_find_route(request);
    return route && route->flags & ROUTE_TAKES_INPUTS ? INPUTS_BODY_LIMIT : JSON_BODY_LIMIT;
}

bool request_body_read(const Request *request, Arena *arena, Bytes *body, Error *error) {
    return stream_read_all(arena, request->body, request_body_get_limit(request), "the request's body", body,
                           error);
}

// Returns an upper bound: every value but the outermost follows one of these characters.
static size_t count_json_values(Bytes json) {
    size_t count = 1;
    for (size_t i = 0; i < json.size; i++)
        count += json.data[i] == ',' || json.data[i] == '[' || json.data[i] == ':';
    return count;
}

bool request_body_parse(const Request *request, Arena *arena, json_t **body, Error *error) {
    Bytes json;
    TRY(request_body_read(request, arena, &json, error));
    if (json.size > JSON_BODY_LIMIT && count_json_values(json) > MAX_JSON_VALUES)
        return fail(error, ERROR_TOO_LARGE,
                    "the request's body is over the limit of %d JSON values; send tensors as base64 \"data\"",
                    MAX_JSON_VALUES);
    return json_parse(arena, json, body, error);
}

bool request_body_make_record(json_t *body, Arena *arena, json_t **record, Error *error) {
    json_t *verify = json_get_field(body, "verify"), *inputs = json_get_field(verify, "inputs");
    Bytes json = bytes_from_string(inputs ? json_serialize_compact(arena, inputs) : "");
    *record = body;
    if (json.size > MAX_RECORDED_INPUT_BYTES) {
        Digest digest = digest_compute(json.data, json.size);
        verify = json_own(arena, json_copy(verify));
        json_object_del(verify, "inputs");
        json_set_field(verify, "inputs_sha256", json_string(digest_to_hex(&digest).string));
        *record = json_own(arena, json_copy(body));
        json_set_field(*record, "verify", json_incref(verify));
    }
    return json_dumpb(*record, nullptr, 0, JSON_COMPACT) <= JSON_BODY_LIMIT ||
           fail(error, ERROR_TOO_LARGE,
                "the request's body without \"verify.inputs\" is over the limit of %d MiB",
                JSON_BODY_LIMIT >> 20);
}
