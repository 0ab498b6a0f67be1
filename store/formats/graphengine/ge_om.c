#include "formats/graphengine/ge_om.h"

#include "formats/graphengine/ge_graph.h"

#include <inttypes.h>
#include <stdlib.h>

constexpr int HEADER_SIZE = 256;
constexpr int MODEL_COUNT_OFFSET = 180;
constexpr int MAX_PARTITION_COUNT = 64;
constexpr int64_t BLOCK_SIZE = 64 << 10;
enum PartitionType { MODEL_PARTITION, WEIGHT_PARTITION };
constexpr uint64_t MAX_SPAN_SIZE = (uint64_t)1 << 48;

typedef struct {
    int64_t offset, size;
} Span;

typedef struct {
    Span model, weights;
    int64_t end;          // of the last partition
    uint64_t model_count; // the partitions of type MODEL_PARTITION
} Layout;

typedef struct {
    InputStream *stream;
    int64_t offset;
    Error *error;
} OmReader;

static uint64_t read_integer(Bytes head, size_t position, size_t width) {
    uint64_t number = 0;
    if (position + width <= head.size) memcpy(&number, head.data + position, width);
    return number;
}

// Parses the partition table with integers of `width` bytes. The file does not record the width, but only the
// correct one yields a partition at offset 0. A 64-bit table pads its count and types.
static bool parse_partition_table(Bytes head, size_t width, Layout *layout) {
    uint64_t count = read_integer(head, HEADER_SIZE, 4), min_offset = UINT64_MAX;
    size_t start = HEADER_SIZE + width + count * 3 * width;
    MATCH(count <= MAX_PARTITION_COUNT && start <= head.size);
    *layout = (Layout){};
    for (size_t position = HEADER_SIZE + width; position < start; position += 3 * width) {
        uint64_t type = read_integer(head, position, 4), offset = read_integer(head, position + width, width),
                 size = read_integer(head, position + 2 * width, width);
        MATCH(offset < MAX_SPAN_SIZE && size < MAX_SPAN_SIZE);
        Span span = {.offset = (int64_t)(start + offset), .size = (int64_t)size};
        if (type == MODEL_PARTITION && !layout->model.size) layout->model = span;
        layout->model_count += type == MODEL_PARTITION && size;
        if (type == WEIGHT_PARTITION) layout->weights = span;
        layout->end = MAX(layout->end, span.offset + span.size);
        min_offset = MIN(min_offset, offset);
    }
    return min_offset == 0 && layout->model.size;
}

static bool report_truncation(const OmReader *reader) {
    return fail(reader->error, ERROR_INVALID, "the .om file is truncated after byte %" PRId64 "%s%s",
                reader->offset, reader->stream->failure_reason ? ": " : "",
                reader->stream->failure_reason ? reader->stream->failure_reason : "");
}

// Reads up to `offset`. Appends the bytes to `out` unless that is nullptr.
static bool advance_to_offset(OmReader *reader, int64_t offset, Buffer *out) {
    char block[BLOCK_SIZE];
    if (offset < reader->offset)
        return fail(reader->error, ERROR_INVALID, "the .om file's partitions overlap at byte %" PRId64,
                    offset);
    while (reader->offset < offset) {
        size_t size =
            stream_read_fully(reader->stream, block, (size_t)MIN(offset - reader->offset, BLOCK_SIZE));
        TRY(size || report_truncation(reader));
        reader->offset += (int64_t)size;
        if (out) buffer_append(out, block, size);
    }
    return true;
}

static bool read_span(OmReader *reader, Span span, Arena *arena, Bytes *bytes) {
    Buffer *out = buffer_new(arena);
    if (span.size > GE_MAX_FILE_SIZE)
        return fail(reader->error, ERROR_TOO_LARGE,
                    "a partition of the .om file has %" PRId64 " bytes, over the limit of 2 GiB", span.size);
    TRY(advance_to_offset(reader, span.offset, nullptr) &&
        advance_to_offset(reader, span.offset + span.size, out));
    *bytes = buffer_get_bytes(out);
    return true;
}

static int compare_weight_offsets(const void *left, const void *right) {
    const GeWeight *a = left, *b = right;
    return a->offset != b->offset ? COMPARE(a->offset, b->offset) : COMPARE(b->size, a->size);
}

// Tensors at one offset share their bytes, or a prefix of them.
static bool read_weights(OmReader *reader, int64_t start, GeAttrConverter *attrs, Arena *scratch) {
    Weights *store = &attrs->owner_graph->weights;
    if (attrs->weights.count)
        qsort(attrs->weights.items, attrs->weights.count, sizeof(GeWeight), compare_weight_offsets);
    const GeWeight *previous = nullptr;
    EACH (weight, attrs->weights) {
        Blob **blob = &weight->literal->blob;
        if (previous && previous->offset == weight->offset) {
            *blob = previous->literal->blob;
            if (weight->size < previous->size)
                *blob =
                    blob_from_bytes(store, (Bytes){blob_load(store, *blob, scratch), (size_t)weight->size});
        } else {
            TRY(advance_to_offset(reader, start + weight->offset, nullptr));
            *blob = blob_from_stream(store, reader->stream, (size_t)weight->size);
            TRY(*blob || report_truncation(reader));
            reader->offset += weight->size;
        }
        previous = weight;
    }
    attrs->weights.count = 0;
    return true;
}

bool ge_read_om(Graph *graph, InputStream *input, GeAttrConverter *attrs, Arena *scratch) {
    Bytes head, model, buffered_weights = {};
    Layout layout;
    GeFile file;
    OmReader reader = {.stream =
                           stream_peek(scratch, input, HEADER_SIZE + 8 + MAX_PARTITION_COUNT * 24, &head),
                       .offset = 0,
                       .error = attrs->error};
    if (!parse_partition_table(head, 8, &layout) && !parse_partition_table(head, 4, &layout))
        return fail(attrs->error, ERROR_INVALID,
                    "byte %d: the .om file has no partition table, so the file is corrupt or encrypted",
                    HEADER_SIZE);
    uint64_t model_count = MAX(read_integer(head, MODEL_COUNT_OFFSET, 4), layout.model_count);
    if (model_count > 1)
        return fail(attrs->error, ERROR_UNPROCESSABLE,
                    "the .om file holds %" PRIu64 " models, and only a file with one can be imported; "
                    "submit the model's dump instead",
                    model_count);
    attrs->weight_bytes = layout.weights.size;
    if (attrs->weight_bytes && layout.weights.offset < layout.model.offset)
        TRY(read_span(&reader, layout.weights, scratch, &buffered_weights));
    TRY(read_span(&reader, layout.model, scratch, &model));
    TRY(ge_parse_binary(scratch, model, layout.model.offset, &file, attrs->error) &&
        ge_build_graph(graph, &file, attrs, scratch));
    OmReader buffered_reader = {.stream = stream_from_bytes(scratch, buffered_weights),
                                .offset = layout.weights.offset,
                                .error = attrs->error};
    return read_weights(buffered_weights.size ? &buffered_reader : &reader, layout.weights.offset, attrs,
                        scratch) &&
           advance_to_offset(&reader, layout.end, nullptr);
}
