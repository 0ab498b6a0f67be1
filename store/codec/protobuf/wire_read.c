#include "codec/protobuf/wire_read.h"

#include "codec/protobuf/wire_write.h"

#include <inttypes.h>
#include <pb_decode.h>
#include <stdarg.h>
#include <stdio.h>

constexpr size_t WINDOW_SIZE = 32 << 10;
constexpr size_t MAX_HEADER_SIZE = 20;

void wire_set_error(WireReader *wire, ErrorKind kind, const char *format, ...) {
    if (wire->failed) return;
    wire->failed = true;
    wire->error->kind = kind;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(wire->error->message, sizeof wire->error->message, format, arguments);
    va_end(arguments);
}

static void set_truncation_error(WireReader *wire) {
    const char *cause = wire->stream && wire->stream->failure_reason
                            ? wire->stream->failure_reason
                            : "the last protobuf field is incomplete";
    wire_set_error(wire, ERROR_INVALID, "the file is truncated at byte %" PRId64 ": %s",
                   wire->offset + (int64_t)wire->window.size, cause);
}

static void consume_bytes(WireReader *wire, size_t size) {
    wire->window = (Bytes){wire->window.data + size, wire->window.size - size};
    wire->offset += (int64_t)size;
}

// Reads from the stream until the window holds `size` bytes or the stream ends.
static void fill_window(WireReader *wire, size_t size) {
    if (wire->window.size >= size || !wire->stream) return;
    wire->window.data = memmove(wire->storage, wire->window.data, wire->window.size);
    for (size_t read_size = 1; read_size && wire->window.size < size; wire->window.size += read_size)
        read_size = wire->stream->read(wire->stream, wire->storage + wire->window.size,
                                       WINDOW_SIZE - wire->window.size);
}

// Once the window is empty, reads directly from the stream into `destination`.
static size_t read_contents(InputStream *contents, void *destination, size_t size) {
    WireReader *wire = (WireReader *)contents;
    if (wire->window.size) {
        size = MIN(size, wire->window.size);
        memcpy(destination, wire->window.data, size);
        consume_bytes(wire, size);
        return size;
    }
    size = wire->stream ? wire->stream->read(wire->stream, destination, size) : 0;
    wire->offset += (int64_t)size;
    if (!size) set_truncation_error(wire);
    return size;
}

WireReader wire_open_bytes(Bytes bytes, Error *error) {
    return (WireReader){.contents = {.read = read_contents, .size = -1, .failure_reason = nullptr},
                        .window = bytes,
                        .limit = INT64_MAX,
                        .error = error};
}

WireReader wire_open_stream(Arena *arena, InputStream *stream, int64_t limit, Error *error) {
    char *storage = arena_alloc_raw(arena, WINDOW_SIZE);
    WireReader wire = wire_open_bytes((Bytes){storage, 0}, error);
    wire.stream = stream;
    wire.storage = storage;
    wire.overflow = buffer_new(arena);
    wire.limit = limit;
    return wire;
}

InputStream *wire_get_contents_stream(WireReader *wire) {
    return &wire->contents;
}

static pb_istream_t begin_header(WireReader *wire) {
    fill_window(wire, MAX_HEADER_SIZE);
    return pb_istream_from_buffer((const pb_byte_t *)wire->window.data, wire->window.size);
}

static bool end_header(WireReader *wire, const pb_istream_t *stream, bool is_decoded, int64_t end) {
    if (!is_decoded && !stream->bytes_left) set_truncation_error(wire);
    size_t size = wire->window.size - stream->bytes_left;
    if (!is_decoded || (end != WIRE_TO_END && wire->offset + (int64_t)size > end))
        wire_set_error(wire, ERROR_INVALID, "byte %" PRId64 " does not start a protobuf field", wire->offset);
    consume_bytes(wire, size);
    return !wire->failed;
}

static bool decode_header(pb_istream_t *stream, WireField *field) {
    *field = (WireField){};
    MATCH(pb_decode_varint32(stream, &field->tag) && field->tag >> 3);
    switch (field->tag & 7) {
    case PB_WT_VARINT:
    case PB_WT_STRING: return pb_decode_varint(stream, &field->value);
    case PB_WT_32BIT: return pb_decode_fixed32(stream, &field->value);
    case PB_WT_64BIT: return pb_decode_fixed64(stream, &field->value);
    default: return false;
    }
}

bool wire_read_field(WireReader *wire, int64_t end, WireField *field) {
    if (wire->failed || (end != WIRE_TO_END && wire->offset >= end)) return false;
    pb_istream_t stream = begin_header(wire);
    if (end == WIRE_TO_END && !stream.bytes_left && !(wire->stream && wire->stream->failure_reason))
        return false;
    TRY(end_header(wire, &stream, decode_header(&stream, field), end));
    uint64_t size = (field->tag & 7) == PB_WT_STRING ? field->value : 0;
    if (end != WIRE_TO_END && size > (uint64_t)(end - wire->offset))
        wire_set_error(wire, ERROR_INVALID,
                       "the field before byte %" PRId64 " has length %" PRIu64
                       ", but its message ends at byte %" PRId64,
                       wire->offset, size, end);
    if (wire->offset > wire->limit || size > (uint64_t)(wire->limit - wire->offset))
        wire_set_error(wire, ERROR_TOO_LARGE,
                       "the file is over protobuf's limit of 2 GB; send a bundle with external data");
    TRY(!wire->failed);
    field->end = wire->offset + (int64_t)size;
    return true;
}

bool wire_read_packed_varint(WireReader *wire, int64_t end, uint64_t *value) {
    if (wire->failed || wire->offset >= end) return false;
    pb_istream_t stream = begin_header(wire);
    return end_header(wire, &stream, pb_decode_varint(&stream, value), end);
}

// Returns the next block of the contents that end at offset `end`.
static Bytes read_block(WireReader *wire, int64_t end) {
    size_t size = MIN((size_t)(end - wire->offset), wire->stream ? WINDOW_SIZE : SIZE_MAX);
    fill_window(wire, size);
    if (wire->window.size < size) set_truncation_error(wire);
    if (wire->failed) return bytes_from_string("");
    Bytes block = {wire->window.data, size};
    consume_bytes(wire, size);
    return block;
}

Bytes wire_read_bytes(WireReader *wire, const WireField *field) {
    if (field->value <= WINDOW_SIZE || !wire->stream) return read_block(wire, field->end);
    wire->overflow->size = 0;
    while (!wire->failed && wire->offset < field->end) {
        Bytes block = read_block(wire, field->end);
        buffer_append(wire->overflow, block.data, block.size);
    }
    return buffer_get_bytes(wire->overflow);
}

void wire_skip_field(WireReader *wire, const WireField *field) {
    while (!wire->failed && wire->offset < field->end) read_block(wire, field->end);
}

void wire_copy_field(WireReader *wire, const WireField *field, Buffer *out) {
    pb_wire_type_t type = field->tag & 7;
    if (type == PB_WT_STRING) {
        wire_write_bytes(out, field->tag >> 3, wire_read_bytes(wire, field));
        return;
    }
    wire_write_varint(out, field->tag);
    if (type == PB_WT_VARINT)
        wire_write_varint(out, field->value);
    else
        buffer_append(out, &field->value, type == PB_WT_32BIT ? 4 : 8);
}
