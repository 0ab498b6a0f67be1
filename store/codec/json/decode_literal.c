// Decodes dense and sparse literals.
#include "codec/json/decode.h"
#include "codec/protobuf/wire_write.h"

#include <inttypes.h>
#include <math.h>

bool json_decode_double(const json_t *value, double *number, Error *error) {
    const char *string = json_get_string(value);
    if (json_is_number(value))
        *number = json_number_value(value);
    else if (string_equal(string, "inf"))
        *number = INFINITY;
    else if (string_equal(string, "-inf"))
        *number = -INFINITY;
    else if (string_equal(string, "nan"))
        *number = NAN;
    else
        return fail(error, ERROR_INVALID, "expected a number, \"inf\", \"-inf\" or \"nan\", not %s",
                    json_format_excerpt(value).text);
    return true;
}

bool json_decode_string(const JsonDecoder *decoder, const json_t *value, Bytes *bytes) {
    *bytes = json_get_bytes(value);
    if (bytes->data) return true;
    const json_t *encoded = json_get_field(value, "base64");
    if (!encoded)
        return fail(decoder->error, ERROR_INVALID, "expected a string, not %s",
                    json_format_excerpt(value).text);
    return json_decode_base64(decoder->scratch, encoded, bytes, decoder->error);
}

static bool decode_static_shape(const JsonDecoder *decoder, const json_t *object, int *rank,
                                const int64_t **result) {
    Type type;
    TRY(json_require_field(object, "shape", decoder->error) &&
        json_decode_shape(decoder, json_get_field(object, "shape"), &type));
    int64_t *sizes = NEW_ARRAY(decoder->graph->arena, int64_t, type.rank);
    for (int i = 0; i < type.rank; i++) {
        if (!type.dims[i].has_size)
            return fail(decoder->error, ERROR_INVALID,
                        "a constant's sizes must be integers, but shape[%d] is symbolic or unknown", i);
        sizes[i] = type.dims[i].size;
    }
    *rank = type.rank;
    *result = sizes;
    return true;
}

static bool append_element(const JsonDecoder *decoder, DType dtype, const json_t *value, Buffer *payload) {
    Bytes string;
    double number;
    int64_t integer = json_is_true(value);
    if (dtype == DT_STRING) {
        TRY(json_decode_string(decoder, value, &string));
        wire_write_bytes(payload, TENSOR_STRINGS, string);
        return true;
    }
    char *element = buffer_extend(payload, (size_t)dtype_count_bytes(dtype, 1));
    if (dtype_is_float(dtype)) {
        TRY(json_decode_double(value, &number, decoder->error));
        element_set_double(dtype, element, 0, number);
        return true;
    }
    bool is_integer = json_is_boolean(value) || json_to_integer(value, &integer);
    if (!is_integer || dtype_wrap_integer(dtype, integer) != integer ||
        (integer < 0 && !dtype_is_signed(dtype)))
        return fail(decoder->error, ERROR_INVALID, "expected an integer that fits %s, not %s",
                    dtype_get_name(dtype), json_format_excerpt(value).text);
    element_set_integer(dtype, element, 0, integer);
    return true;
}

// Appends the elements of `values`, which may be nested arrays as from NumPy's tolist().
static bool append_elements(const JsonDecoder *decoder, DType dtype, const json_t *values, Buffer *payload,
                            int64_t *count) {
    if (!json_is_array(values)) {
        ++*count;
        return append_element(decoder, dtype, values, payload) ||
               fail_with_context(decoder->error, "value %" PRId64, *count - 1);
    }
    for (size_t i = 0; i < json_array_size(values); i++)
        TRY(append_elements(decoder, dtype, json_array_get(values, i), payload, count));
    return true;
}

static bool decode_values(const JsonDecoder *decoder, const json_t *values, const Literal *literal,
                          Bytes *bytes) {
    if (literal->dtype != DT_STRING && !dtype_is_numeric(literal->dtype))
        return fail(decoder->error, ERROR_INVALID, "dtype %s requires \"data\" in base64, not \"values\"",
                    dtype_get_name(literal->dtype));
    Buffer *payload = buffer_new(decoder->scratch);
    int64_t count = 0, expected_count = literal_count_elements(literal->rank, literal->dims);
    TRY(append_elements(decoder, literal->dtype, values, payload, &count));
    *bytes = buffer_get_bytes(payload);
    return expected_count < 0 || count == expected_count ||
           fail(decoder->error, ERROR_INVALID,
                "the tensor has %" PRId64 " values, but its shape needs %" PRId64, count, expected_count);
}

static bool decode_payload(const JsonDecoder *decoder, const json_t *object, Literal *literal) {
    Weights *weights = &decoder->graph->weights;
    const json_t *values = json_get_field(object, "values"), *data = json_get_field(object, "data");
    const char *hex = json_get_string(json_get_field(object, "sha256"));
    Digest digest;
    Bytes bytes;
    if (decoder->from_store && hex && digest_parse(hex, &digest)) {
        literal->blob =
            blob_from_digest(weights, &digest, (size_t)json_integer_value(json_get_field(object, "bytes")));
        return true;
    }
    if (!values == !data || (data && literal->dtype == DT_STRING))
        return fail(
            decoder->error, ERROR_INVALID,
            "a tensor requires exactly one of \"values\" and \"data\", and dtype string requires \"values\"");
    TRY(values ? decode_values(decoder, values, literal, &bytes)
               : json_decode_base64(decoder->scratch, data, &bytes, decoder->error));
    literal->blob = blob_from_bytes(weights, bytes);
    return true;
}

bool json_decode_literal(const JsonDecoder *decoder, const json_t *object, const Literal **result) {
    Error *error = decoder->error;
    Literal *literal = NEW(decoder->graph->arena, Literal);
    const char *dtype = "";
    TRY(json_check_keys(
        object, STRINGS("dtype", "shape", "values", "data", "name", "bytes", "sha256", PASSTHROUGH_KEYS),
        error));
    TRY(json_require_field(object, "dtype", error) && json_read_string_field(object, "dtype", &dtype, error));
    TRY(dtype_parse(dtype, &literal->dtype, error) &&
        decode_static_shape(decoder, object, &literal->rank, &literal->dims));
    TRY(decode_payload(decoder, object, literal) && literal_finalize(literal, error));
    *result = literal;
    return json_decode_name(decoder, object, "name", &literal->name) &&
           json_decode_passthrough(decoder, object, TENSOR_PASSTHROUGH, &literal->passthrough_fields);
}

bool json_decode_sparse_literal(const JsonDecoder *decoder, const json_t *object,
                                const SparseLiteral **result) {
    SparseLiteral *sparse = NEW(decoder->graph->arena, SparseLiteral);
    *result = sparse;
    TRY(json_check_keys(object, STRINGS("shape", "values", "indices", PASSTHROUGH_KEYS), decoder->error));
    TRY(json_decode_literal(decoder, json_get_field(object, "values"), &sparse->values) ||
        fail_with_context(decoder->error, "\"values\""));
    TRY(json_decode_literal(decoder, json_get_field(object, "indices"), &sparse->indices) ||
        fail_with_context(decoder->error, "\"indices\""));
    return decode_static_shape(decoder, object, &sparse->rank, &sparse->dims) &&
           json_decode_passthrough(decoder, object, PLAIN_PASSTHROUGH, &sparse->passthrough_fields);
}
