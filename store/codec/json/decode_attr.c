// Decodes attributes.
#include "base/suggest.h"
#include "codec/json/decode.h"
#include "codec/json/encode.h"
#include "ir/schema/schema.h"

static bool decode_item(const JsonDecoder *decoder, AttrKind kind, const json_t *value, void *item) {
    double number;
    Bytes string;
    switch (kind) {
    case ATTR_FLOAT:
        TRY(json_decode_double(value, &number, decoder->error));
        *(float *)item = (float)number;
        return true;
    case ATTR_INT:
        *(int64_t *)item = json_is_true(value);
        return json_is_boolean(value) || json_to_integer(value, item) ||
               fail(decoder->error, ERROR_INVALID, "expected an integer, not %s",
                    json_format_excerpt(value).text);
    case ATTR_STRING:
        TRY(json_decode_string(decoder, value, &string));
        *(Bytes *)item = bytes_copy(decoder->graph->arena, string);
        return true;
    case ATTR_TENSOR: return json_decode_literal(decoder, value, item);
    case ATTR_SPARSE: return json_decode_sparse_literal(decoder, value, item);
    case ATTR_TYPE: return json_decode_type(decoder, value, 1, item);
    default:
        return fail(decoder->error, ERROR_INVALID,
                    "attribute type \"%s\" takes no \"value\"; specify bodies in \"graphs\"",
                    json_attr_type_names[2 * kind]);
    }
}

static bool decode_items(const JsonDecoder *decoder, const json_t *value, Attr *attr) {
    if (attr->is_list != json_is_array(value))
        return fail(decoder->error, ERROR_INVALID, "expected %s, not %s",
                    attr->is_list ? "an array" : "one value", json_format_excerpt(value).text);
    attr->count = attr->is_list ? json_array_size(value) : 1;
    size_t size = attr_get_item_size(attr->kind);
    char *items = arena_alloc(decoder->graph->arena, attr->count, size);
    attr->items = items;
    for (size_t i = 0; i < attr->count; i++)
        TRY(decode_item(decoder, attr->kind, attr->is_list ? json_array_get(value, i) : value,
                        items + i * size));
    return true;
}

static bool decode_typed_attr(const JsonDecoder *decoder, const json_t *object, Attr *attr) {
    const char *type = "";
    size_t index;
    TRY(json_check_keys(object, STRINGS("type", "value", "ref", PASSTHROUGH_KEYS), decoder->error));
    TRY(json_read_string_field(object, "type", &type, decoder->error));
    TRY(suggestion_find_name(type, json_attr_type_names, "attribute type", &index, decoder->error));
    attr->kind = (AttrKind)(index / 2);
    attr->is_list = index % 2;
    TRY(!json_get_field(object, "value") || decode_items(decoder, json_get_field(object, "value"), attr));
    return json_decode_name(decoder, object, "ref", &attr->reference) &&
           json_decode_passthrough(decoder, object, ATTRIBUTE_PASSTHROUGH, &attr->passthrough_fields);
}

// `declared_kind` is the kind that the operator's schema gives the attribute, or ATTR_UNDEFINED.
static AttrKind infer_attr_kind(const json_t *value, AttrKind declared_kind) {
    const json_t *first = json_is_array(value) ? json_array_get(value, 0) : value;
    double number;
    Error ignored;
    if (!first && declared_kind == ATTR_STRING) return ATTR_STRING;
    if (declared_kind == ATTR_FLOAT && (!first || json_decode_double(first, &number, &ignored)))
        return ATTR_FLOAT;
    if (json_is_string(first)) return ATTR_STRING;
    if (json_is_object(first)) return json_get_field(first, "indices") ? ATTR_SPARSE : ATTR_TENSOR;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_is_real(json_array_get(value, i))) return ATTR_FLOAT;
    return json_is_real(first) ? ATTR_FLOAT : ATTR_INT;
}

static bool is_integral(const json_t *value) {
    for (size_t i = 0; i < json_array_size(value); i++) MATCH(is_integral(json_array_get(value, i)));
    return json_is_array(value) || json_to_integer(value, &(int64_t){});
}

// A kernel's size list may mix strings and integers, as in ["n", 4]. Converts such a list to strings.
static const json_t *normalize_size_list(const JsonDecoder *decoder, const json_t *value) {
    if (!json_is_array(value) || is_integral(value)) return value;
    json_t *strings = json_own(decoder->scratch, json_array()), *item;
    size_t i;
    int64_t number;
    json_array_foreach(value, i, item)
        json_append_item(strings, json_to_integer(item, &number) ? json_sprintf("%lld", (long long)number)
                                                                 : json_incref(item));
    return strings;
}

static bool decode_attr(const JsonDecoder *decoder, const json_t *value, OpCode opcode, Attr *attr) {
    if (json_get_field(value, "type")) return decode_typed_attr(decoder, value, attr);
    bool is_size_attr = false;
    for (const char *const *name = STRINGS("sizes", "extents", "strides", "offset", "index"); *name; name++)
        is_size_attr |= decoder->in_kernel && string_equal(attr->name, *name);
    if (is_size_attr) value = normalize_size_list(decoder, value);
    attr->is_list = json_is_array(value);
    AttrKind declared_kind = schema_get_attr_kind(opcode, attr->name);
    attr->kind = infer_attr_kind(value, declared_kind);
    // Some JSON serializers write integers with a decimal point.
    if (attr->kind == ATTR_FLOAT && (declared_kind == ATTR_INT || is_size_attr) && is_integral(value))
        attr->kind = ATTR_INT;
    return decode_items(decoder, value, attr);
}

bool json_decode_attrs(const JsonDecoder *decoder, const json_t *object, OpCode opcode, const Attrs **attrs) {
    *attrs = nullptr;
    if (!object) return true;
    if (!json_is_object(object))
        return fail(decoder->error, ERROR_INVALID, "attributes must be a JSON object, not %s",
                    json_format_excerpt(object).text);
    Attr *items = NEW_ARRAY(decoder->scratch, Attr, json_object_size(object));
    size_t count = 0;
    for (const char **key = json_get_sorted_keys(decoder->scratch, object); *key; key++) {
        const json_t *value = json_get_field(object, *key);
        if (!value) continue;
        items[count].name = graph_intern_string(decoder->graph, bytes_from_string(*key));
        TRY(decode_attr(decoder, value, opcode, &items[count++]) ||
            fail_with_context(decoder->error, "attribute \"%.100s\"", *key));
    }
    return attrs_create(decoder->graph->arena, items, count, attrs, decoder->error);
}
