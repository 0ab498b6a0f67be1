#include "formats/import.h"

#include "base/json_read.h"
#include "formats/archive/gzip.h"
#include "formats/graphengine/ge_read.h"
#include "formats/json/json_graph.h"
#include "formats/onnx/onnx.h"

#include <ctype.h>

static constexpr int HEAD_SIZE = 512;
static constexpr int TAR_MAGIC_OFFSET = 257;
static constexpr int TAR_CHECKSUM_OFFSET = 148;
static constexpr int TAR_CHECKSUM_DIGIT_COUNT = 6;
// Enough compressed bytes for HEAD_SIZE decompressed ones, after a gzip header with 64 KiB of extra fields.
static constexpr int GZIP_HEAD_SIZE = 80 << 10;

static const struct {
    const char *prefix, *message;
} common_mistakes[] = {
    {"version https://git-lfs",
     "the file is a Git LFS pointer, not the model; fetch the model with `git lfs pull`"},
    {"<", "the file is an HTML or XML page, not a model; a download may have failed"},
    {"--", "the file is a multipart form; send the file itself as the body, as `curl -T` does"},
    {"[", "a JSON graph is an object with \"inputs\", \"nodes\" and \"outputs\", not an array"},
    {"\xff\xfe", "the file is UTF-16 text; save the file as UTF-8"},
    {"\xfe\xff", "the file is UTF-16 text; save the file as UTF-8"},
};

// An ONNX file starts with its IR version, and could hold any bytes where a tar has its magic.
static bool is_archive(Bytes head) {
    bool is_tar = head.size == HEAD_SIZE && head.data[0] != '\x08' &&
                  memcmp(head.data + TAR_MAGIC_OFFSET, "ustar", 5) == 0 &&
                  memchr(head.data, 0, TAR_MAGIC_OFFSET);
    return is_tar || bytes_start_with(head, "PK\x03\x04") || bytes_start_with(head, "\x1f\x8b");
}

static bool has_control_bytes(Bytes head) {
    for (size_t i = 0; i < head.size; i++)
        if ((uint8_t)head.data[i] < ' ' && !isspace(head.data[i])) return true;
    return false;
}

// A tar in the V7 format has no magic number.
static bool has_tar_checksum(Bytes head) {
    return head.size == HEAD_SIZE && head.data[0] != '\x08' && memchr(head.data, 0, TAR_CHECKSUM_OFFSET) &&
           strspn(head.data + TAR_CHECKSUM_OFFSET, " 01234567") >= TAR_CHECKSUM_DIGIT_COUNT;
}

// Returns whether the gzip stream `*stream` holds an archive. Replaces `*stream` as stream_peek does.
static bool peek_gzip_archive(Arena *arena, InputStream **stream) {
    Bytes compressed, head;
    *stream = stream_peek(arena, *stream, GZIP_HEAD_SIZE, &compressed);
    stream_peek(arena, gzip_open(arena, stream_from_bytes(arena, compressed)), HEAD_SIZE, &head);
    return is_archive(head) || has_tar_checksum(head);
}

// Like import_detect_format. Sets `*decompressed` to the new `*stream` if that is a decompressed model, else
// to nullptr.
static bool detect_format(Arena *arena, InputStream **stream, InputStream **decompressed, FileKind *kind,
                          Error *error) {
    Bytes head;
    *decompressed = nullptr;
    *stream = stream_peek(arena, *stream, HEAD_SIZE, &head);
    // An archive stays compressed, since its expansion limit is relative to its compressed size.
    if (gzip_has_magic(head) && !peek_gzip_archive(arena, stream)) {
        InputStream *contents = gzip_open(arena, *stream);
        *stream = *decompressed = stream_peek(arena, contents, HEAD_SIZE, &head);
        if (contents->failure_reason) return fail(error, ERROR_INVALID, "%s", contents->failure_reason);
    }
    if (!head.size) return fail(error, ERROR_INVALID, "the file is empty");
    const char *content = json_skip_bom(head).data;
    content += strspn(content, " \t\r\n");
    *kind = is_archive(head) ? FILE_BUNDLE : *content == '{' ? FILE_JSON : FILE_ONNX;
    if (*kind != FILE_BUNDLE && ge_detect_format(head)) *kind = FILE_GRAPHENGINE;
    for (size_t i = 0; i < COUNT_OF(common_mistakes) && *kind == FILE_ONNX; i++)
        if (bytes_start_with(bytes_from_string(content), common_mistakes[i].prefix))
            return fail(error, ERROR_INVALID, "%s", common_mistakes[i].message);
    return *kind != FILE_ONNX || has_control_bytes(head) ||
           fail(error, ERROR_INVALID,
                "the file is text, but a JSON graph starts with \"{\" and an ONNX model is binary");
}

bool import_detect_format(Arena *arena, InputStream **stream, FileKind *kind, Error *error) {
    InputStream *decompressed;
    return detect_format(arena, stream, &decompressed, kind, error);
}

static bool read_model(Graph *graph, ImportOptions options, FileKind kind, Arena *scratch, Error *error) {
    if (kind == FILE_GRAPHENGINE) {
        GeAttrConverter attrs = ge_attr_converter_new(graph, scratch, error);
        return ge_read_graph(graph, options.stream, &attrs, scratch);
    }
    if (kind == FILE_JSON) return json_graph_read(graph, options.stream, scratch, error);
    if (options.stream->size > PROTOBUF_LIMIT)
        return fail(error, ERROR_TOO_LARGE,
                    "the file is over protobuf's limit of 2 GB; send a bundle with external data");
    return onnx_read_model(graph, options.stream, options.files, scratch, error);
}

bool import_graph(Graph *graph, ImportOptions options, Arena *scratch, Error *error) {
    FileKind kind;
    InputStream *decompressed;
    TRY(detect_format(scratch, &options.stream, &decompressed, &kind, error));
    if (kind == FILE_BUNDLE) {
        BundleContents bundle;
        TRY(bundle_open(scratch, options.stream, options.spool_directory, &bundle, error));
        if (options.history_files) *options.history_files = bundle.stages;
        if (!bundle.model)
            return options.history_files ||
                   fail(error, ERROR_INVALID, "the archive is a dump of several versions, not one graph");
        options.stream = bundle.model;
        options.files = bundle.files;
        TRY(detect_format(scratch, &options.stream, &decompressed, &kind, error));
    }
    if (read_model(graph, options, kind, scratch, error))
        return !decompressed || gzip_verify_remainder(decompressed, error);
    // A corrupt stream is the cause of the parse error that it leads to.
    Error gzip_error;
    if (decompressed && error->kind == ERROR_INVALID && !gzip_verify_remainder(decompressed, &gzip_error) &&
        gzip_error.kind == ERROR_INVALID)
        *error = gzip_error;
    return false;
}
