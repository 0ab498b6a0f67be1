// Reads the protobuf wire format from memory, or from a stream through a 32 KiB window. Call
// wire_read_field() in a loop, and read, copy or skip the contents of each length-delimited field before the
// next call.
//
// Errors are sticky: the first one sets `failed` and fills the Error, and later calls read nothing. A parser
// therefore checks `failed` once, at the end.
#pragma once

#include "base/stream.h"

#include <pb.h>

// The tag (field number and wire type) of a field, as a constant expression for case labels.
#define VARINT_FIELD(number) ((number) << 3 | PB_WT_VARINT)
#define FIXED32_FIELD(number) ((number) << 3 | PB_WT_32BIT)
#define FIXED64_FIELD(number) ((number) << 3 | PB_WT_64BIT)
#define BYTES_FIELD(number) ((number) << 3 | PB_WT_STRING)

// The `end` of a top-level message, which extends to the end of the input.
constexpr int64_t WIRE_TO_END = -1;

// The header of one field.
typedef struct {
    uint32_t tag;   // the field number and the wire type
    uint64_t value; // the scalar value, or the size of length-delimited contents
    int64_t end;    // the input offset after the field
} WireField;

typedef struct {
    InputStream contents;  // must be first; see wire_get_contents_stream()
    InputStream *stream;   // the input, or nullptr when reading from memory
    Bytes window;          // bytes that are buffered but not yet consumed
    char *storage;         // backs `window` when reading from a stream
    Buffer *overflow;      // holds contents that are larger than the window
    int64_t offset, limit; // input offset of `window`; maximum end offset of a field
    bool failed;           // whether an error has occurred
    Error *error;          // receives the first error
} WireReader;

// Returns a reader of `stream`. A field that ends after offset `limit` is an ERROR_TOO_LARGE.
WireReader wire_open_stream(Arena *arena, InputStream *stream, int64_t limit, Error *error);
// Returns a reader of `bytes`, which are not copied.
WireReader wire_open_bytes(Bytes bytes, Error *error);
// Records an error, unless the reader has failed already.
void wire_set_error(WireReader *wire, ErrorKind kind, const char *format, ...) PRINTF_LIKE(3);

// Reads the next field header of the message that ends at offset `end`. Returns false at the end of the
// message or on error. Groups and field number 0 are errors.
[[nodiscard]] bool wire_read_field(WireReader *wire, int64_t end, WireField *field);
// Reads the next varint of a packed field that ends at offset `end`. Returns false at its end or on error.
[[nodiscard]] bool wire_read_packed_varint(WireReader *wire, int64_t end, uint64_t *value);
// Returns the contents of `field`. When reading from a stream, they are valid only until the next call.
Bytes wire_read_bytes(WireReader *wire, const WireField *field);
// Returns the contents of the current field as a stream. The caller must read exactly their size.
InputStream *wire_get_contents_stream(WireReader *wire);
// Discards the unread contents of `field`.
void wire_skip_field(WireReader *wire, const WireField *field);
// Consumes `field` and appends its tag and value to `out`.
void wire_copy_field(WireReader *wire, const WireField *field, Buffer *out);
