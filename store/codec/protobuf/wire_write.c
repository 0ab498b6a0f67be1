#include "codec/protobuf/wire_write.h"

#include "codec/protobuf/wire_read.h"

#include <pb_encode.h>

constexpr size_t MAX_VARINT_SIZE = 10;

static size_t encode_varint(char *destination, uint64_t value) {
    pb_ostream_t stream = pb_ostream_from_buffer((pb_byte_t *)destination, MAX_VARINT_SIZE);
    pb_encode_varint(&stream, value);
    return stream.bytes_written;
}

void wire_write_varint(Buffer *out, uint64_t value) {
    size_t unused_size = MAX_VARINT_SIZE - encode_varint(buffer_extend(out, MAX_VARINT_SIZE), value);
    out->size -= unused_size;
}

void wire_write_integer(Buffer *out, uint32_t number, int64_t value) {
    wire_write_varint(out, VARINT_FIELD(number));
    wire_write_varint(out, (uint64_t)value);
}

void wire_write_float(Buffer *out, uint32_t number, const float *value) {
    wire_write_varint(out, FIXED32_FIELD(number));
    buffer_append(out, value, sizeof *value);
}

void wire_write_bytes(Buffer *out, uint32_t number, Bytes bytes) {
    wire_write_varint(out, BYTES_FIELD(number));
    wire_write_varint(out, bytes.size);
    buffer_append(out, bytes.data, bytes.size);
}

void wire_write_string(Buffer *out, uint32_t number, const char *string) {
    if (string && *string) wire_write_bytes(out, number, bytes_from_string(string));
}

void wire_write_blob(Rope *out, uint32_t number, Blob *blob) {
    wire_write_varint(out->buffer, BYTES_FIELD(number));
    wire_write_varint(out->buffer, blob->size);
    rope_add_blob(out, blob, false);
}

WireMessage wire_begin_message(Rope *out, uint32_t number) {
    wire_write_varint(out->buffer, BYTES_FIELD(number));
    return (WireMessage){.buffer_start = out->buffer->size,
                         .rope_start = rope_get_size(out),
                         .first_splice = out->splices.count};
}

void wire_end_message(Rope *out, WireMessage message) {
    char prefix[MAX_VARINT_SIZE];
    size_t size = encode_varint(prefix, rope_get_size(out) - message.rope_start);
    size_t moved_size = out->buffer->size - message.buffer_start;
    char *start = buffer_extend(out->buffer, size) - moved_size;
    memmove(start + size, start, moved_size);
    memcpy(start, prefix, size);
    for (size_t i = message.first_splice; i < out->splices.count; i++) out->splices.items[i].offset += size;
}
