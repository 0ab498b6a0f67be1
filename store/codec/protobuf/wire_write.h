// Writes the protobuf wire format. Scalar fields are appended to a Buffer. Nested messages and blobs need a
// Rope, whose `buffer` receives the scalar fields. `number` is the field number throughout.
#pragma once

#include "codec/rope.h"

// Appends `value` as a varint without a tag.
void wire_write_varint(Buffer *out, uint64_t value);
// Appends a varint field. A negative value takes 10 bytes.
void wire_write_integer(Buffer *out, uint32_t number, int64_t value);
// Appends a fixed32 field. `value` is a pointer so that the bits of a NaN are preserved.
void wire_write_float(Buffer *out, uint32_t number, const float *value);
// Appends a length-delimited field, even if `bytes` is empty.
void wire_write_bytes(Buffer *out, uint32_t number, Bytes bytes);
// Appends a length-delimited field, unless `string` is nullptr or empty.
void wire_write_string(Buffer *out, uint32_t number, const char *string);
// Appends a length-delimited field whose contents are `blob`.
void wire_write_blob(Rope *out, uint32_t number, Blob *blob);

// The start of a nested message whose length is not yet known.
typedef struct {
    size_t buffer_start; // offset of the contents in Rope.buffer
    size_t rope_start;   // offset of the contents in the rope, including blobs
    size_t first_splice; // index of the first splice inside the message
} WireMessage;

// Appends the tag of a nested message. Write its fields, then call wire_end_message().
WireMessage wire_begin_message(Rope *out, uint32_t number);
// Inserts the length prefix of `message`. Messages must end in the reverse order of their beginning.
void wire_end_message(Rope *out, WireMessage message);
