#include "formats/archive/gzip.h"

#include <limits.h>
#include <zlib.h>

constexpr size_t INPUT_BUFFER_SIZE = 128 << 10;
constexpr int MAX_REMAINDER_SIZE = 1 << 30;
// Adding 16 to the window size makes zlib expect and verify the gzip header and trailer.
constexpr int GZIP_WINDOW_BITS = MAX_WBITS + 16;

typedef struct {
    InputStream output;
    InputStream *compressed;
    z_stream stream;
    Bytef *input_buffer;
    bool is_between_members;
    Error error; // holds the string of `output.failure_reason`
} GzipReader;

bool gzip_has_magic(Bytes head) {
    return bytes_start_with(head, "\x1f\x8b");
}

// Returns false at the end of the compressed input.
static bool fill_input(GzipReader *reader) {
    z_stream *stream = &reader->stream;
    if (stream->avail_in) return true;
    stream->next_in = reader->input_buffer;
    stream->avail_in = (uInt)stream_read_fully(reader->compressed, reader->input_buffer, INPUT_BUFFER_SIZE);
    if (stream->avail_in) return true;
    reader->output.failure_reason = reader->compressed->failure_reason;
    if (!reader->output.failure_reason && !reader->is_between_members)
        reader->output.failure_reason = "the gzip stream is truncated";
    return false;
}

// A stream may have several members, and zero bytes as padding after them.
static void inflate_input(GzipReader *reader) {
    z_stream *stream = &reader->stream;
    for (; reader->is_between_members && stream->avail_in && !*stream->next_in; stream->avail_in--)
        stream->next_in++;
    if (!stream->avail_in) return;
    int status = inflate(stream, Z_NO_FLUSH);
    reader->is_between_members = status == Z_STREAM_END;
    if (status == Z_STREAM_END) status = inflateReset(stream);
    if (status == Z_MEM_ERROR) arena_throw_out_of_memory();
    if (status == Z_OK) return;
    const char *cause = stream->msg ? stream->msg : zError(status);
    error_set(&reader->error, ERROR_INVALID, "the gzip stream is corrupt: %s",
              string_equal(cause, "incorrect data check") ? "its CRC-32 does not match its contents" : cause);
    reader->output.failure_reason = reader->error.message;
}

static size_t read_decompressed(InputStream *output, void *destination, size_t size) {
    GzipReader *reader = (GzipReader *)output;
    uInt capacity = (uInt)MIN(size, (size_t)UINT_MAX);
    reader->stream.next_out = destination;
    reader->stream.avail_out = capacity;
    while (!output->failure_reason && reader->stream.avail_out && fill_input(reader)) inflate_input(reader);
    return capacity - reader->stream.avail_out;
}

static void release_stream(void *stream) {
    inflateEnd(stream);
}

InputStream *gzip_open(Arena *arena, InputStream *compressed) {
    GzipReader *reader = NEW(arena, GzipReader);
    reader->output = (InputStream){.read = read_decompressed, .size = -1};
    reader->compressed = compressed;
    reader->input_buffer = arena_alloc_raw(arena, INPUT_BUFFER_SIZE);
    bool is_initialized = inflateInit2(&reader->stream, GZIP_WINDOW_BITS) == Z_OK;
    arena_defer(arena, release_stream, is_initialized ? &reader->stream : nullptr);
    return &reader->output;
}

bool gzip_verify_remainder(InputStream *decompressed, Error *error) {
    char discarded[16 << 10];
    int64_t total_size = 0;
    for (size_t size; (size = decompressed->read(decompressed, discarded, sizeof discarded));) {
        cancellation_check();
        total_size += (int64_t)size;
        if (total_size > MAX_REMAINDER_SIZE)
            return fail(error, ERROR_TOO_LARGE,
                        "the gzip stream has more than %d bytes after the end of its contents",
                        MAX_REMAINDER_SIZE);
    }
    return !decompressed->failure_reason || fail(error, ERROR_INVALID, "%s", decompressed->failure_reason);
}
