// Writes TypeProto, ValueInfoProto, TensorProto and AttributeProto.
#include "codec/json/passthrough.h"
#include "formats/onnx/onnx_writer.h"
#include "ir/blob_map.h"

// Runtimes need small tensors, such as shapes, inside the model, and map large ones from page boundaries.
constexpr size_t MIN_EXTERNAL_SIZE = 1024;
constexpr size_t SMALL_ALIGNMENT = 64;
constexpr size_t PAGE_ALIGNMENT = 4096;

static void write_passthrough_fields(OnnxWriter *writer, Bytes passthrough_fields) {
    buffer_append(writer->buffer, passthrough_fields.data, passthrough_fields.size);
}

static void write_shape(OnnxWriter *writer, const Type *type) {
    WireMessage shape = wire_begin_message(writer->out, TYPE_SECOND);
    for (const Dim *dim = type->dims; dim && dim < type->dims + type->rank; dim++) {
        WireMessage message = wire_begin_message(writer->out, SHAPE_DIM);
        if (dim->has_size)
            wire_write_integer(writer->buffer, DIM_SIZE, dim->size);
        else if (dim->symbol)
            wire_write_bytes(writer->buffer, DIM_SYMBOL, bytes_from_string(dim->symbol));
        write_passthrough_fields(writer, dim->passthrough_fields);
        wire_end_message(writer->out, message);
    }
    wire_end_message(writer->out, shape);
}

static void write_type(OnnxWriter *writer, uint32_t number, const Type *type) {
    WireMessage message = wire_begin_message(writer->out, number);
    if (type->kind != TYPE_OTHER) {
        WireMessage variant = wire_begin_message(writer->out, onnx_type_fields[type->kind]);
        if (type->dtype) wire_write_integer(writer->buffer, TYPE_FIRST, type->dtype);
        if (type->rank >= 0) write_shape(writer, type);
        if (type->element)
            write_type(writer, type->kind == TYPE_MAP ? TYPE_SECOND : TYPE_FIRST, type->element);
        wire_end_message(writer->out, variant);
    }
    write_passthrough_fields(writer, type->passthrough_fields);
    wire_end_message(writer->out, message);
}

void onnx_write_declaration(OnnxWriter *writer, uint32_t number, const Name *name, const ValueInfo *info) {
    WireMessage message = wire_begin_message(writer->out, number);
    wire_write_string(writer->buffer, VALUE_NAME, name->string);
    if (info->type) write_type(writer, VALUE_TYPE, info->type);
    write_passthrough_fields(writer, info->passthrough_fields);
    wire_end_message(writer->out, message);
}

// Appends `blob` to the external data file, unless an equal payload is there already. Returns its offset.
static size_t append_external_blob(OnnxWriter *writer, Blob *blob) {
    Rope *data = writer->output->data;
    HashMapEntry *entry = blob_map_get_or_add(&writer->external_offsets, data->weights, blob);
    if (!entry->value) {
        size_t alignment = blob->size >= CHUNK_BYTES ? PAGE_ALIGNMENT : SMALL_ALIGNMENT;
        size_t padding = (alignment - rope_get_size(data) % alignment) % alignment;
        memset(buffer_extend(data->buffer, padding), 0, padding);
        entry->value = CLONE(writer->scratch, &(size_t){rope_get_size(data)}, 1);
        rope_add_blob(data, blob, false);
    }
    return *(size_t *)entry->value;
}

static void write_external_reference(OnnxWriter *writer, Blob *blob) {
    const char *offset = arena_printf(writer->scratch, "%zu", append_external_blob(writer, blob));
    passthrough_write_entry(writer->buffer, TENSOR_EXTERNAL, bytes_from_string("location"),
                            bytes_from_string(writer->output->location));
    passthrough_write_entry(writer->buffer, TENSOR_EXTERNAL, bytes_from_string("offset"),
                            bytes_from_string(offset));
    passthrough_write_entry(writer->buffer, TENSOR_EXTERNAL, bytes_from_string("length"),
                            bytes_from_string(arena_printf(writer->scratch, "%zu", blob->size)));
    wire_write_integer(writer->buffer, TENSOR_LOCATION, 1);
}

static void write_tensor(OnnxWriter *writer, uint32_t number, const Literal *literal, const char *name,
                         bool can_be_external) {
    WireMessage message = wire_begin_message(writer->out, number);
    for (int i = 0; i < literal->rank; i++) wire_write_integer(writer->buffer, TENSOR_DIMS, literal->dims[i]);
    wire_write_integer(writer->buffer, TENSOR_DTYPE, literal->dtype);
    wire_write_string(writer->buffer, TENSOR_NAME, name ? name : literal->name);
    if (literal->dtype == DT_STRING)
        rope_add_blob(writer->out, literal->blob, false);
    else if (can_be_external && writer->output->data && literal->blob->size >= MIN_EXTERNAL_SIZE)
        write_external_reference(writer, literal->blob);
    else
        wire_write_blob(writer->out, TENSOR_RAW, literal->blob);
    write_passthrough_fields(writer, literal->passthrough_fields);
    wire_end_message(writer->out, message);
}

static void write_sparse_tensor(OnnxWriter *writer, uint32_t number, const SparseLiteral *sparse,
                                const char *name) {
    WireMessage message = wire_begin_message(writer->out, number);
    write_tensor(writer, SPARSE_VALUES, sparse->values, name, false);
    write_tensor(writer, SPARSE_INDICES, sparse->indices, nullptr, false);
    for (int i = 0; i < sparse->rank; i++) wire_write_integer(writer->buffer, SPARSE_DIMS, sparse->dims[i]);
    write_passthrough_fields(writer, sparse->passthrough_fields);
    wire_end_message(writer->out, message);
}

void onnx_write_initializer(OnnxWriter *writer, const Attr *attr, const char *name) {
    if (attr->kind == ATTR_SPARSE)
        write_sparse_tensor(writer, GRAPH_SPARSE_INITIALIZER, attr->sparse[0], name);
    else
        write_tensor(writer, GRAPH_INITIALIZER, attr->tensors[0], name, true);
}

void onnx_write_attribute_fields(OnnxWriter *writer, const Attr *attr) {
    uint32_t field = onnx_attribute_codes[attr->kind][attr->is_list].field;
    wire_write_string(writer->buffer, ATTRIBUTE_NAME, attr->name);
    for (size_t i = 0; i < attr->count; i++) {
        switch (attr->kind) {
        case ATTR_FLOAT: wire_write_float(writer->buffer, field, &attr->floats[i]); break;
        case ATTR_INT: wire_write_integer(writer->buffer, field, attr->ints[i]); break;
        case ATTR_STRING: wire_write_bytes(writer->buffer, field, attr->strings[i]); break;
        case ATTR_TENSOR: write_tensor(writer, field, attr->tensors[i], nullptr, true); break;
        case ATTR_SPARSE: write_sparse_tensor(writer, field, attr->sparse[i], nullptr); break;
        default: write_type(writer, field, attr->types[i]);
        }
    }
    if (attr->kind)
        wire_write_integer(writer->buffer, ATTRIBUTE_KIND,
                           onnx_attribute_codes[attr->kind][attr->is_list].type);
    wire_write_string(writer->buffer, ATTRIBUTE_REFERENCE, attr->reference);
    write_passthrough_fields(writer, attr->passthrough_fields);
}

void onnx_write_attributes(OnnxWriter *writer, uint32_t number, const Attrs *attrs) {
    for (size_t i = 0; i < attrs_count(attrs); i++) {
        WireMessage message = wire_begin_message(writer->out, number);
        onnx_write_attribute_fields(writer, &attrs->items[i]);
        wire_end_message(writer->out, message);
    }
}
