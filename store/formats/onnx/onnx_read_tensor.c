// Reads TensorProto and SparseTensorProto. Every payload encoding is converted to the layout of raw_data.
#include "base/file_range.h"
#include "formats/onnx/onnx_reader.h"
#include "ir/file_store.h"

#include <inttypes.h>

typedef struct {
    int rank;
    int64_t sizes[MAX_RANK];
} StaticShape;

typedef struct {
    StaticShape shape;
    int64_t dtype;
    Blob *streamed;         // raw_data, or the first run of packed floats
    uint32_t payload_field; // the field number of the payload, or 0
    int64_t string_count;
    bool is_external;
    const char *location;
    int64_t offset, length; // the length is -1 if it is not given
} TensorParts;

static void append_dim(OnnxReader *reader, StaticShape *shape, uint64_t size) {
    if (shape->rank < MAX_RANK)
        shape->sizes[shape->rank++] = (int64_t)size;
    else
        wire_set_error(&reader->wire, ERROR_TOO_LARGE,
                       "the tensor at byte %" PRId64 " has more than the limit of %d axes",
                       reader->wire.offset, MAX_RANK);
}

static void read_dims(OnnxReader *reader, const WireField *field, StaticShape *shape) {
    if ((field->tag & 7) == PB_WT_VARINT) append_dim(reader, shape, field->value);
    for (uint64_t size; wire_read_packed_varint(&reader->wire, field->end, &size);)
        append_dim(reader, shape, size);
}

// Reads the next `size` bytes. A store that leaves payloads in the input gets them as a range of that file,
// which starts at the reader's window.
static Blob *read_blob(OnnxReader *reader, size_t size) {
    WireReader *wire = &reader->wire;
    Weights *weights = &reader->graph->weights;
    FilePosition window_end;
    if (!file_store_is_instance(weights->store) || size < MIN_FILE_BLOB_BYTES || size < wire->window.size ||
        !wire->stream || !stream_skip_file_range(wire->stream, size - wire->window.size, &window_end))
        return blob_from_stream(weights, wire_get_contents_stream(wire), size);
    InputStream *range = stream_from_file(reader->scratch, window_end.descriptor,
                                          window_end.offset - (int64_t)wire->window.size, (int64_t)size);
    wire->offset += (int64_t)size;
    wire->window.size = 0;
    Blob *blob = blob_from_stream(weights, range, size);
    if (!blob) wire_set_error(wire, ERROR_INVALID, "the file was truncated while it was read");
    return blob;
}

// The first packed run is streamed to a blob. Several runs are concatenated in memory.
static void read_floats(OnnxReader *reader, const WireField *field, TensorParts *parts) {
    Weights *weights = &reader->graph->weights;
    bool is_packed = (field->tag & 7) == PB_WT_STRING;
    if (is_packed && !parts->streamed && !reader->payload->size) {
        parts->streamed = read_blob(reader, field->value);
        return;
    }
    if (parts->streamed)
        blob_read(weights, parts->streamed, 0, buffer_extend(reader->payload, parts->streamed->size),
                  parts->streamed->size);
    parts->streamed = nullptr;
    Bytes run = {(const char *)&field->value, (field->tag & 7) == PB_WT_32BIT ? 4 : 8};
    if (is_packed) run = wire_read_bytes(&reader->wire, field);
    buffer_append(reader->payload, run.data, run.size);
}

static bool is_integer_field(uint32_t number) {
    return number == TENSOR_INT32S || number == TENSOR_INT64S || number == TENSOR_UINT64S;
}

static void read_payload(OnnxReader *reader, const WireField *field, TensorParts *parts) {
    uint32_t number = field->tag >> 3;
    if (reader->external_locations ||
        (field->end == reader->wire.offset && (field->tag & 7) == PB_WT_STRING && number != TENSOR_STRINGS)) {
        wire_skip_field(&reader->wire, field);
        return;
    }
    if (parts->payload_field && parts->payload_field != number)
        wire_set_error(&reader->wire, ERROR_INVALID,
                       "the tensor before byte %" PRId64 " has two payloads, in fields %u and %u", field->end,
                       parts->payload_field, number);
    parts->payload_field = number;
    if (number == TENSOR_STRINGS) {
        wire_copy_field(&reader->wire, field, reader->payload);
        parts->string_count++;
    } else if (is_integer_field(number)) {
        if ((field->tag & 7) == PB_WT_VARINT) buffer_append(reader->payload, &field->value, 8);
        for (uint64_t value; wire_read_packed_varint(&reader->wire, field->end, &value);)
            buffer_append(reader->payload, &value, 8);
    } else {
        read_floats(reader, field, parts);
    }
}

static void read_external_entry(OnnxReader *reader, const WireField *field, TensorParts *parts) {
    Bytes key, value;
    if (!passthrough_parse_entry(wire_read_bytes(&reader->wire, field), &key, &value)) return;
    const char *string = bytes_copy(reader->scratch, value).data;
    bool is_offset = bytes_equal(key, bytes_from_string("offset"));
    int64_t *number = is_offset ? &parts->offset : &parts->length;
    if (bytes_equal(key, bytes_from_string("location")))
        parts->location = string;
    else if ((is_offset || bytes_equal(key, bytes_from_string("length"))) &&
             (!string_parse_integer(string, number) || *number < 0))
        wire_set_error(&reader->wire, ERROR_INVALID,
                       "the external data %s \"%.40s\" is not a non-negative integer",
                       is_offset ? "offset" : "length", string);
}

static bool load_external_data(OnnxReader *reader, const char *location, const TensorParts *parts,
                               Literal *literal, Error *error) {
    FileSpan file;
    if (!reader->files)
        return fail(
            error, ERROR_INVALID,
            "the external data \"%.200s\" is missing; send the model and that file together as a tar or zip",
            location);
    TRY(reader->files->find(reader->files, location, &file, error));
    int64_t length = parts->length;
    if (length < 0)
        length = dtype_count_bytes(literal->dtype, literal_count_elements(literal->rank, literal->dims));
    if (length < 0 || parts->offset > file.size || length > file.size - parts->offset)
        return fail(error, ERROR_INVALID,
                    "the external data \"%.200s\" has %" PRId64 " bytes, too few for %" PRId64
                    " at offset %" PRId64,
                    location, file.size, length, parts->offset);
    InputStream *stream =
        stream_from_file(reader->scratch, file.descriptor, file.offset + parts->offset, length);
    literal->blob = blob_from_stream(&reader->graph->weights, stream, (size_t)length);
    return literal->blob ||
           fail(error, ERROR_INVALID, "the external data \"%.200s\" could not be read", location);
}

static bool read_external_data(OnnxReader *reader, const TensorParts *parts, Literal *literal, Error *error) {
    const char *raw_location = parts->location ? parts->location : "",
               *location = path_normalize(reader->scratch, raw_location);
    if (!location)
        return fail(error, ERROR_INVALID,
                    "the external data path \"%.200s\" leaves the model's bundle or directory", raw_location);
    const char *key = reader->external_locations ? location
                                                 : arena_printf(reader->scratch, "%" PRId64 " %" PRId64 " %s",
                                                                parts->offset, parts->length, location);
    HashMapEntry *entry = hash_map_get_or_add(&reader->external_blobs, bytes_from_string(key));
    if (reader->external_locations) {
        if (!entry->value) PUSH(reader->scratch, *reader->external_locations, location);
        entry->value = entry;
        return true;
    }
    literal->blob = entry->value;
    TRY((literal->blob && parts->length >= 0) || load_external_data(reader, location, parts, literal, error));
    entry->value = literal->blob;
    return true;
}

// Returns the number of the repeated TensorProto field that stores `dtype`.
static uint32_t get_payload_field(DType dtype) {
    switch (dtype) {
    case DT_FLOAT32:
    case DT_COMPLEX64: return TENSOR_FLOATS;
    case DT_FLOAT64:
    case DT_COMPLEX128: return TENSOR_DOUBLES;
    case DT_INT64: return TENSOR_INT64S;
    case DT_UINT32:
    case DT_UINT64: return TENSOR_UINT64S;
    case DT_STRING: return TENSOR_STRINGS;
    default: return TENSOR_INT32S;
    }
}

// Packs 8-byte entries in place. The low bytes of each hold one element, or one byte of sub-byte elements.
static void narrow_integers(Buffer *payload, DType dtype) {
    size_t width = (size_t)dtype_count_bytes(dtype, 1), count = payload->size / 8;
    for (size_t i = 0; i < count && width < 8; i++)
        memmove(payload->data + i * width, payload->data + i * 8, width);
    payload->size = count * width;
}

static bool finish_payload(OnnxReader *reader, const TensorParts *parts, Literal *literal, Error *error) {
    uint32_t field = parts->payload_field;
    if (!literal->dtype) return fail(error, ERROR_INVALID, "data type %" PRId64 " is unknown", parts->dtype);
    bool is_string = literal->dtype == DT_STRING, is_packed = parts->is_external || field == TENSOR_RAW;
    if (is_packed ? is_string : field && field != get_payload_field(literal->dtype))
        return fail(error, ERROR_INVALID,
                    "the payload is in a TensorProto field that is not valid for dtype %s",
                    dtype_get_name(literal->dtype));
    if (is_integer_field(field)) narrow_integers(reader->payload, literal->dtype);
    if (parts->is_external)
        TRY(read_external_data(reader, parts, literal, error));
    else
        literal->blob = parts->streamed
                            ? parts->streamed
                            : blob_from_bytes(&reader->graph->weights, buffer_get_bytes(reader->payload));
    if (reader->external_locations) return true;
    TRY(literal_finalize(literal, error));
    return !is_string || literal->count == parts->string_count ||
           fail(error, ERROR_INVALID, "the payload has %" PRId64 " strings, but the shape requires %" PRId64,
                parts->string_count, literal->count);
}

static void read_tensor_field(OnnxReader *reader, const WireField *field, TensorParts *parts,
                              Literal *literal) {
    switch (field->tag) {
    case VARINT_FIELD(TENSOR_DIMS):
    case BYTES_FIELD(TENSOR_DIMS): read_dims(reader, field, &parts->shape); break;
    case VARINT_FIELD(TENSOR_DTYPE): parts->dtype = (int64_t)field->value; break;
    case BYTES_FIELD(TENSOR_NAME): literal->name = onnx_read_optional_string(reader, field); break;
    case BYTES_FIELD(TENSOR_EXTERNAL): read_external_entry(reader, field, parts); break;
    case VARINT_FIELD(TENSOR_LOCATION): parts->is_external = field->value == 1; break;
    case BYTES_FIELD(TENSOR_RAW):
    case BYTES_FIELD(TENSOR_STRINGS):
    case BYTES_FIELD(TENSOR_FLOATS):
    case FIXED32_FIELD(TENSOR_FLOATS):
    case BYTES_FIELD(TENSOR_DOUBLES):
    case FIXED64_FIELD(TENSOR_DOUBLES):
    case BYTES_FIELD(TENSOR_INT32S):
    case VARINT_FIELD(TENSOR_INT32S):
    case BYTES_FIELD(TENSOR_INT64S):
    case VARINT_FIELD(TENSOR_INT64S):
    case BYTES_FIELD(TENSOR_UINT64S):
    case VARINT_FIELD(TENSOR_UINT64S): read_payload(reader, field, parts); break;
    default: wire_copy_field(&reader->wire, field, reader->passthrough);
    }
}

Literal *onnx_read_tensor(OnnxReader *reader, int64_t end) {
    Literal *literal = NEW(reader->graph->arena, Literal);
    TensorParts parts = {.length = -1};
    size_t passthrough_start = reader->passthrough->size;
    int64_t start = reader->wire.offset;
    reader->payload->size = 0;
    for (WireField field; wire_read_field(&reader->wire, end, &field);)
        read_tensor_field(reader, &field, &parts, literal);
    literal->passthrough_fields = onnx_pop_passthrough(reader, passthrough_start);
    literal->dtype = dtype_from_number(parts.dtype);
    literal->rank = parts.shape.rank;
    literal->dims = CLONE(reader->graph->arena, parts.shape.sizes, parts.shape.rank);
    Error error;
    if (!reader->wire.failed && !finish_payload(reader, &parts, literal, &error))
        wire_set_error(&reader->wire, error.kind, "tensor \"%.200s\" at byte %" PRId64 ": %s",
                       literal->name ? literal->name : "", start, error.message);
    return literal;
}

SparseLiteral *onnx_read_sparse_tensor(OnnxReader *reader, int64_t end) {
    SparseLiteral *sparse = NEW(reader->graph->arena, SparseLiteral);
    StaticShape shape = {};
    size_t passthrough_start = reader->passthrough->size;
    for (WireField field; wire_read_field(&reader->wire, end, &field);) {
        switch (field.tag) {
        case BYTES_FIELD(SPARSE_VALUES): sparse->values = onnx_read_tensor(reader, field.end); break;
        case BYTES_FIELD(SPARSE_INDICES): sparse->indices = onnx_read_tensor(reader, field.end); break;
        case VARINT_FIELD(SPARSE_DIMS):
        case BYTES_FIELD(SPARSE_DIMS): read_dims(reader, &field, &shape); break;
        default: wire_copy_field(&reader->wire, &field, reader->passthrough);
        }
    }
    if (!sparse->values || !sparse->indices)
        wire_set_error(&reader->wire, ERROR_INVALID, "the sparse tensor before byte %" PRId64 " has no %s",
                       end, sparse->values ? "indices" : "values");
    sparse->passthrough_fields = onnx_pop_passthrough(reader, passthrough_start);
    sparse->rank = shape.rank;
    sparse->dims = CLONE(reader->graph->arena, shape.sizes, shape.rank);
    return sparse;
}
