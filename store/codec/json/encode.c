#include "codec/json/encode.h"

#include "codec/protobuf/wire_read.h"

#include <math.h>

const char *const json_attr_type_names[] = {"undefined", "undefineds", "float",  "floats",  "int",   "ints",
                                            "string",    "strings",    "tensor", "tensors", "graph", "graphs",
                                            "sparse",    "sparses",    "type",   "types",   nullptr};

static void encode_dim(const JsonEncoder *encoder, const Dim *dim) {
    Buffer *out = encoder->out;
    if (dim->passthrough_fields.size) {
        json_write_open(out, '{');
        json_write_key(out, "size");
    }
    if (dim->has_size)
        json_write_integer(out, dim->size);
    else
        json_write_string(out, dim->symbol);
    passthrough_write_json(out, dim->passthrough_fields, DIM_PASSTHROUGH, encoder->scratch);
    if (dim->passthrough_fields.size) json_write_close(out, '}');
}

void json_encode_shape(const JsonEncoder *encoder, const Type *type) {
    json_write_open(encoder->out, '[');
    for (int i = 0; i < type->rank; i++) encode_dim(encoder, &type->dims[i]);
    json_write_close(encoder->out, ']');
}

bool json_is_plain_type(const Type *type) {
    for (int i = 0; i < type->rank; i++) MATCH(!type->dims[i].passthrough_fields.size);
    return type->kind == TYPE_TENSOR && type->dtype && !type->passthrough_fields.size;
}

static void encode_dtype_and_shape(const JsonEncoder *encoder, const Type *type) {
    json_write_optional_field(encoder->out, "dtype", dtype_get_name(type->dtype));
    if (type->rank < 0) return;
    json_write_key(encoder->out, "shape");
    json_encode_shape(encoder, type);
}

static void encode_type(const JsonEncoder *encoder, const Type *type) {
    json_write_open(encoder->out, '{');
    json_write_string_field(encoder->out, "kind", type_kind_names[type->kind]);
    encode_dtype_and_shape(encoder, type);
    if (type->element) {
        json_write_key(encoder->out, "element");
        encode_type(encoder, type->element);
    }
    passthrough_write_json(encoder->out, type->passthrough_fields, TYPE_PASSTHROUGH, encoder->scratch);
    json_write_close(encoder->out, '}');
}

void json_encode_element(Buffer *out, DType dtype, const void *data, int64_t index) {
    if (dtype_is_float(dtype))
        json_write_double(out, element_get_double(dtype, data, index), dtype != DT_FLOAT64);
    else
        json_write_integer(out, element_get_integer(dtype, data, index));
}

// Returns whether JSON numbers represent every element exactly. NaN bit patterns, integers from 2^63 and bool
// bytes above 1 need base64.
static bool can_encode_as_numbers(const Literal *literal, const void *data) {
    for (int64_t i = 0; i < literal->count; i++) {
        if (dtype_is_float(literal->dtype)) MATCH(!isnan(element_get_double(literal->dtype, data, i)));
        if (literal->dtype == DT_UINT64) MATCH(element_get_integer(DT_UINT64, data, i) >= 0);
        if (literal->dtype == DT_BOOL) MATCH(((const uint8_t *)data)[i] <= 1);
    }
    return true;
}

static void encode_bytes(Buffer *out, Bytes bytes) {
    if (bytes_are_valid_utf8(bytes)) {
        json_write_bytes(out, bytes);
        return;
    }
    json_write_open(out, '{');
    json_write_key(out, "base64");
    json_write_base64(out, bytes);
    json_write_close(out, '}');
}

static void encode_values(const JsonEncoder *encoder, const Literal *literal, const void *data) {
    json_write_open_field(encoder->out, "values", '[');
    if (literal->dtype == DT_STRING) {
        Error ignored;
        WireReader wire = wire_open_bytes((Bytes){data, literal->blob->size}, &ignored);
        for (WireField field; wire_read_field(&wire, WIRE_TO_END, &field);)
            encode_bytes(encoder->out, wire_read_bytes(&wire, &field));
    } else {
        for (int64_t i = 0; i < literal->count; i++)
            json_encode_element(encoder->out, literal->dtype, data, i);
    }
    json_write_close(encoder->out, ']');
}

static void encode_payload(const JsonEncoder *encoder, const Literal *literal) {
    Buffer *out = encoder->out;
    bool is_string = literal->dtype == DT_STRING;
    if (literal_is_inline(literal) || (is_string && encoder->payloads)) {
        const void *data = blob_load(encoder->weights, literal->blob, encoder->scratch);
        if (is_string || (dtype_is_numeric(literal->dtype) && can_encode_as_numbers(literal, data))) {
            encode_values(encoder, literal, data);
            return;
        }
        json_write_key(out, "data");
        json_write_base64(out, (Bytes){data, literal->blob->size});
    } else if (encoder->payloads) {
        json_write_open_field(out, "data", '"');
        rope_add_blob(encoder->payloads, literal->blob, true);
        json_write_close(out, '"');
    } else {
        json_write_integer_field(out, "bytes", (int64_t)literal->blob->size);
        json_write_string_field(out, "sha256", digest_to_hex(blob_get_digest(literal->blob)).string);
    }
}

static void encode_static_shape(Buffer *out, int rank, const int64_t *sizes) {
    json_write_open_field(out, "shape", '[');
    for (int i = 0; i < rank; i++) json_write_integer(out, sizes[i]);
    json_write_close(out, ']');
}

static void encode_literal(const JsonEncoder *encoder, const Literal *literal) {
    json_write_open(encoder->out, '{');
    json_write_string_field(encoder->out, "dtype", dtype_get_name(literal->dtype));
    encode_static_shape(encoder->out, literal->rank, literal->dims);
    encode_payload(encoder, literal);
    json_write_optional_field(encoder->out, "name", literal->name);
    passthrough_write_json(encoder->out, literal->passthrough_fields, TENSOR_PASSTHROUGH, encoder->scratch);
    json_write_close(encoder->out, '}');
}

static void encode_sparse_literal(const JsonEncoder *encoder, const SparseLiteral *sparse) {
    json_write_open(encoder->out, '{');
    encode_static_shape(encoder->out, sparse->rank, sparse->dims);
    json_write_key(encoder->out, "values");
    encode_literal(encoder, sparse->values);
    json_write_key(encoder->out, "indices");
    encode_literal(encoder, sparse->indices);
    passthrough_write_json(encoder->out, sparse->passthrough_fields, PLAIN_PASSTHROUGH, encoder->scratch);
    json_write_close(encoder->out, '}');
}

static void encode_attr_items(const JsonEncoder *encoder, const Attr *attr) {
    if (attr->is_list) json_write_open(encoder->out, '[');
    for (size_t i = 0; i < attr->count; i++) {
        switch (attr->kind) {
        case ATTR_FLOAT: json_write_double(encoder->out, attr->floats[i], true); break;
        case ATTR_INT: json_write_integer(encoder->out, attr->ints[i]); break;
        case ATTR_STRING: encode_bytes(encoder->out, attr->strings[i]); break;
        case ATTR_TENSOR: encode_literal(encoder, attr->tensors[i]); break;
        case ATTR_SPARSE: encode_sparse_literal(encoder, attr->sparse[i]); break;
        default: encode_type(encoder, attr->types[i]);
        }
    }
    if (attr->is_list) json_write_close(encoder->out, ']');
}

// Returns whether the decoder can infer the type of `attr` from its JSON value.
static bool has_inferable_type(const Attr *attr) {
    MATCH(!attr->reference && !attr->passthrough_fields.size && attr->kind >= ATTR_FLOAT &&
          attr->kind <= ATTR_TENSOR);
    for (size_t i = 0; i < attr->count; i++) {
        if (attr->kind == ATTR_FLOAT) MATCH(isfinite(attr->floats[i]));
        if (attr->kind == ATTR_STRING) MATCH(bytes_are_valid_utf8(attr->strings[i]));
    }
    return attr->count || (attr->kind == ATTR_INT && attr->is_list);
}

void json_encode_attr_value(const JsonEncoder *encoder, const Attr *attr) {
    if (has_inferable_type(attr)) {
        encode_attr_items(encoder, attr);
        return;
    }
    json_write_open(encoder->out, '{');
    json_write_string_field(encoder->out, "type", json_attr_type_names[2 * attr->kind + attr->is_list]);
    if (attr->count) {
        json_write_key(encoder->out, "value");
        encode_attr_items(encoder, attr);
    }
    json_write_optional_field(encoder->out, "ref", attr->reference);
    passthrough_write_json(encoder->out, attr->passthrough_fields, ATTRIBUTE_PASSTHROUGH, encoder->scratch);
    json_write_close(encoder->out, '}');
}

void json_encode_attrs(const JsonEncoder *encoder, const Attrs *attrs) {
    json_write_open(encoder->out, '{');
    for (size_t i = 0; i < attrs_count(attrs); i++) {
        json_write_key(encoder->out, attrs->items[i].name);
        json_encode_attr_value(encoder, &attrs->items[i]);
    }
    json_write_close(encoder->out, '}');
}

void json_encode_attrs_field(const JsonEncoder *encoder, const char *key, const Attrs *attrs) {
    if (!attrs) return;
    json_write_key(encoder->out, key);
    json_encode_attrs(encoder, attrs);
}

void json_encode_value_info_fields(const JsonEncoder *encoder, const ValueInfo *info) {
    if (info->type && json_is_plain_type(info->type)) {
        encode_dtype_and_shape(encoder, info->type);
    } else if (info->type) {
        json_write_key(encoder->out, "type");
        encode_type(encoder, info->type);
    }
    json_encode_attrs_field(encoder, "attrs", info->attrs);
    passthrough_write_json(encoder->out, info->passthrough_fields, VALUE_PASSTHROUGH, encoder->scratch);
}

static void encode_opsets(Buffer *out, const ScopeInfo *info) {
    json_write_open_field(out, "opsets", '[');
    EACH (opset, info->opsets) {
        json_write_open(out, '{');
        json_write_string_field(out, "domain", opset->domain);
        json_write_integer_field(out, "version", opset->version);
        json_write_close(out, '}');
    }
    json_write_close(out, ']');
}

static void encode_model(const JsonEncoder *encoder, const ScopeInfo *info) {
    Buffer *out = encoder->out;
    json_write_open_field(out, "model", '{');
    json_write_integer_field(out, "ir_version", info->ir_version);
    json_write_optional_field(out, "producer_name", info->producer_name);
    json_write_optional_field(out, "producer_version", info->producer_version);
    if (info->model_version) json_write_integer_field(out, "model_version", info->model_version);
    passthrough_write_json(out, info->model_passthrough_fields, MODEL_PASSTHROUGH, encoder->scratch);
    json_write_close(out, '}');
}

void json_encode_scope_fields(const JsonEncoder *encoder, const ScopeInfo *info, bool is_function) {
    Buffer *out = encoder->out;
    json_write_string_field(out, "name", info->name ? info->name : "");
    json_write_optional_field(out, "domain", info->domain);
    json_write_optional_field(out, "overload", info->overload);
    if (info->opsets.count || is_function) encode_opsets(out, info);
    if (info->ir_version) encode_model(encoder, info);
    if (info->parameters.count) {
        json_write_open_field(out, "parameters", '[');
        EACH (parameter, info->parameters) json_write_string(out, *parameter);
        json_write_close(out, ']');
    }
    json_encode_attrs_field(encoder, "defaults", info->defaults);
    json_encode_attrs_field(encoder, "attrs", info->attrs);
    passthrough_write_json(out, info->passthrough_fields,
                           is_function ? FUNCTION_PASSTHROUGH : GRAPH_PASSTHROUGH, encoder->scratch);
}
