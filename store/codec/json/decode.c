// Decodes types, value infos and scope infos.
#include "codec/json/decode.h"

#include "base/suggest.h"

#include <stdio.h>

JsonExcerpt json_format_excerpt(const json_t *value) {
    JsonExcerpt excerpt;
    const char *description = "null";
    if (json_is_object(value)) description = "an object";
    if (json_is_array(value)) description = "an array";
    if (json_is_boolean(value)) description = json_is_true(value) ? "true" : "false";
    if (json_is_string(value))
        snprintf(excerpt.text, sizeof excerpt.text, "\"%.40s\"", json_string_value(value));
    else if (json_is_number(value))
        snprintf(excerpt.text, sizeof excerpt.text, "%.15g", json_number_value(value));
    else
        snprintf(excerpt.text, sizeof excerpt.text, "%s", description);
    return excerpt;
}

bool json_decode_passthrough(const JsonDecoder *decoder, const json_t *object, PassthroughLayout layout,
                             Bytes *passthrough_fields) {
    TRY(passthrough_read_json(object, layout, decoder->scratch, passthrough_fields, decoder->error));
    *passthrough_fields = bytes_copy(decoder->graph->arena, *passthrough_fields);
    return true;
}

bool json_decode_name(const JsonDecoder *decoder, const json_t *object, const char *key, const char **name) {
    const char *string = "";
    TRY(json_read_string_field(object, key, &string, decoder->error));
    *name = *string ? graph_intern_string(decoder->graph, bytes_from_string(string)) : nullptr;
    return true;
}

static bool decode_dim(const JsonDecoder *decoder, const json_t *value, Dim *dim) {
    if (json_is_object(value)) {
        TRY(json_check_keys(value, STRINGS("size", PASSTHROUGH_KEYS), decoder->error));
        TRY(json_decode_passthrough(decoder, value, DIM_PASSTHROUGH, &dim->passthrough_fields));
        value = json_get_field(value, "size");
    }
    dim->has_size = json_to_integer(value, &dim->size);
    if (json_get_string(value)) dim->symbol = graph_intern_string(decoder->graph, json_get_bytes(value));
    return dim->has_size || dim->symbol || !value || json_is_null(value) ||
           fail(decoder->error, ERROR_INVALID,
                "a size in \"shape\" must be an integer, a symbol or null, not %s",
                json_format_excerpt(value).text);
}

bool json_decode_shape(const JsonDecoder *decoder, const json_t *shape, Type *type) {
    type->rank = -1;
    if (!shape) return true;
    if (!json_is_array(shape))
        return fail(decoder->error, ERROR_INVALID, "\"shape\" must be an array, not %s",
                    json_format_excerpt(shape).text);
    if (json_array_size(shape) > MAX_RANK)
        return fail(decoder->error, ERROR_INVALID, "\"shape\" has rank %zu, over the limit of %d",
                    json_array_size(shape), MAX_RANK);
    type->rank = (int)json_array_size(shape);
    Dim *dims = NEW_ARRAY(decoder->graph->arena, Dim, type->rank);
    type->dims = dims;
    for (int i = 0; i < type->rank; i++) TRY(decode_dim(decoder, json_array_get(shape, (size_t)i), &dims[i]));
    return true;
}

static bool decode_dtype_and_shape(const JsonDecoder *decoder, const json_t *object, Type *type) {
    const char *dtype = nullptr;
    TRY(json_read_string_field(object, "dtype", &dtype, decoder->error));
    TRY(!dtype || dtype_parse(dtype, &type->dtype, decoder->error));
    return json_decode_shape(decoder, json_get_field(object, "shape"), type);
}

bool json_decode_type(const JsonDecoder *decoder, const json_t *object, int depth, const Type **result) {
    Error *error = decoder->error;
    if (depth > MAX_TYPE_NESTING)
        return fail(error, ERROR_TOO_LARGE, "types are nested deeper than the limit of %d", MAX_TYPE_NESTING);
    const char *kind = "tensor";
    size_t index;
    TRY(json_check_keys(object, STRINGS("kind", "dtype", "shape", "element", PASSTHROUGH_KEYS), error));
    TRY(json_read_string_field(object, "kind", &kind, error) &&
        suggestion_find_name(kind, type_kind_names, "kind", &index, error));
    Type *type = NEW(decoder->graph->arena, Type);
    type->kind = (TypeKind)index;
    *result = type;
    const json_t *element = json_get_field(object, "element");
    TRY(!element || json_decode_type(decoder, element, depth + 1, &type->element));
    return decode_dtype_and_shape(decoder, object, type) &&
           json_decode_passthrough(decoder, object, TYPE_PASSTHROUGH, &type->passthrough_fields);
}

bool json_decode_value_info(const JsonDecoder *decoder, const json_t *object, ValueInfo *info) {
    Arena *arena = decoder->graph->arena;
    const char *layout;
    if (json_get_field(object, "type")) {
        TRY(json_decode_type(decoder, json_get_field(object, "type"), 1, &info->type));
    } else if (json_get_field(object, "dtype") || json_get_field(object, "shape")) {
        Type *type = NEW(arena, Type);
        TRY(decode_dtype_and_shape(decoder, object, type));
        info->type = type;
    }
    TRY(json_decode_attrs(decoder, json_get_field(object, "attrs"), OP_Unknown, &info->attrs));
    TRY(json_decode_name(decoder, object, "layout", &layout));
    if (layout) info->attrs = attrs_set(arena, info->attrs, attr_from_string(arena, "layout", layout));
    return json_decode_passthrough(decoder, object, VALUE_PASSTHROUGH, &info->passthrough_fields);
}

static bool decode_opsets(const JsonDecoder *decoder, const json_t *object, ScopeInfo *info) {
    json_t *opsets = nullptr, *entry;
    size_t i;
    TRY(json_read_array_field(object, "opsets", &opsets, decoder->error));
    json_array_foreach(opsets, i, entry) {
        const char *domain;
        int64_t version = 0;
        TRY(json_check_keys(entry, STRINGS("domain", "version"), decoder->error));
        TRY(json_decode_name(decoder, entry, "domain", &domain) &&
            json_read_integer_field(entry, "version", &version, decoder->error));
        PUSH(decoder->graph->arena, info->opsets, (Opset){domain ? domain : "", version});
    }
    return true;
}

static bool decode_parameters(const JsonDecoder *decoder, const json_t *object, ScopeInfo *info) {
    json_t *parameters = nullptr, *name;
    size_t i;
    TRY(json_read_array_field(object, "parameters", &parameters, decoder->error));
    json_array_foreach(parameters, i, name) {
        if (!json_get_string(name))
            return fail(decoder->error, ERROR_INVALID, "parameters[%zu] must be a string, not %s", i,
                        json_format_excerpt(name).text);
        PUSH(decoder->graph->arena, info->parameters,
             graph_intern_string(decoder->graph, json_get_bytes(name)));
    }
    return true;
}

static bool decode_model_info(const JsonDecoder *decoder, const json_t *model, ScopeInfo *info) {
    Error *error = decoder->error;
    TRY(json_check_keys(
        model, STRINGS("ir_version", "producer_name", "producer_version", "model_version", PASSTHROUGH_KEYS),
        error));
    TRY(json_read_integer_field(model, "ir_version", &info->ir_version, error));
    TRY(json_read_integer_field(model, "model_version", &info->model_version, error));
    TRY(json_decode_name(decoder, model, "producer_name", &info->producer_name));
    TRY(json_decode_name(decoder, model, "producer_version", &info->producer_version));
    return json_decode_passthrough(decoder, model, MODEL_PASSTHROUGH, &info->model_passthrough_fields);
}

bool json_decode_scope_info(const JsonDecoder *decoder, const json_t *object, bool is_function,
                            ScopeInfo *info) {
    const json_t *model = json_get_field(object, "model");
    TRY(json_decode_name(decoder, object, "name", &info->name) &&
        json_decode_name(decoder, object, "domain", &info->domain));
    TRY(json_decode_name(decoder, object, "overload", &info->overload) &&
        decode_parameters(decoder, object, info));
    TRY(decode_opsets(decoder, object, info) || fail_with_context(decoder->error, "\"opsets\""));
    TRY(!model || decode_model_info(decoder, model, info) || fail_with_context(decoder->error, "\"model\""));
    TRY(json_decode_attrs(decoder, json_get_field(object, "defaults"), OP_Unknown, &info->defaults));
    TRY(json_decode_attrs(decoder, json_get_field(object, "attrs"), OP_Unknown, &info->attrs));
    return json_decode_passthrough(decoder, object, is_function ? FUNCTION_PASSTHROUGH : GRAPH_PASSTHROUGH,
                                   &info->passthrough_fields);
}
