// A view's chunks have synthetic digests, which ViewStore resolves, so readers of blobs need no special case.
#include "transforms/ranks/weight_view.h"

#include "base/hash_map.h"

// A byte range that each row of a view takes from the same row of `source`.
typedef struct {
    Blob *source;
    size_t row_size; // of `source`
    size_t offset, size;
} Segment;

// Each row of a view is the concatenation of its segments.
typedef struct {
    const Segment *segments;
    size_t row_size;
} View;

typedef struct {
    const View *view;
    size_t offset; // of the chunk in the view
} ViewChunk;

typedef struct {
    ChunkStore store;
    Weights weights;        // whose store is this one
    ChunkStore *underlying; // has the chunks that belong to no view
    HashMap chunks;         // ViewChunk by digest
} ViewStore;

static void read_view(ViewStore *self, const View *view, size_t offset, char *destination, size_t size) {
    size_t row = offset / view->row_size, column = offset % view->row_size;
    const Segment *segment = view->segments;
    for (size_t segment_start = 0; size;) {
        if (column == view->row_size) {
            row++;
            column = segment_start = 0;
            segment = view->segments;
        }
        while (column >= segment_start + segment->size) segment_start += segment++->size;
        size_t skipped = column - segment_start, count = MIN(size, segment->size - skipped);
        blob_read(&self->weights, segment->source, row * segment->row_size + segment->offset + skipped,
                  destination, count);
        destination += count;
        column += count;
        size -= count;
    }
}

static void read_chunk(ChunkStore *store, const Digest *digest, size_t offset, void *destination,
                       size_t size) {
    ViewStore *self = (ViewStore *)store;
    const ViewChunk *chunk = hash_map_get(&self->chunks, HASH_KEY(*digest));
    if (chunk)
        read_view(self, chunk->view, chunk->offset + offset, destination, size);
    else
        self->underlying->get(self->underlying, digest, offset, destination, size);
}

Weights *weight_view_create_weights(Arena *arena, const Weights *underlying) {
    ViewStore *self = NEW(arena, ViewStore);
    *self = (ViewStore){.store = {.get = read_chunk},
                        .weights = {.arena = arena, .store = &self->store},
                        .underlying = underlying->store,
                        .chunks = hash_map_new(arena)};
    return &self->weights;
}

static Blob *create_view_blob(Weights *weights, const Segment *segments, size_t count, size_t row_count) {
    Arena *arena = weights->arena;
    View *view = NEW(arena, View);
    view->segments = CLONE(arena, segments, count);
    Hasher hasher = hasher_new();
    hasher_update(&hasher, &row_count, sizeof row_count);
    for (const Segment *segment = segments; segment < segments + count; segment++) {
        size_t layout[] = {segment->row_size, segment->offset, segment->size};
        hasher_update(&hasher, blob_get_digest(segment->source), sizeof(Digest));
        hasher_update(&hasher, layout, sizeof layout);
        view->row_size += segment->size;
    }
    Digest digest = hasher_finish(&hasher);
    Blob *blob = blob_from_digest(weights, &digest, row_count * view->row_size);
    blob->chunks = NEW_ARRAY(arena, Digest, blob->size / CHUNK_BYTES + 1);
    for (size_t offset = 0; offset < blob->size; offset += CHUNK_BYTES) {
        blob->chunks[offset / CHUNK_BYTES] = digest = digest_compute(&digest, sizeof digest);
        hash_map_get_or_add(&((ViewStore *)weights->store)->chunks, HASH_KEY(digest))->value =
            CLONE(arena, (&(ViewChunk){.view = view, .offset = offset}), 1);
    }
    return blob;
}

// Returns a literal like `model`, with `size` entries on `axis`.
static const Literal *create_view(Weights *weights, const Literal *model, int axis, int64_t size,
                                  const Segment *segments, size_t count) {
    int64_t *dims = CLONE(weights->arena, model->dims, model->rank);
    dims[axis] = size;
    size_t row_count = (size_t)literal_count_elements(axis, dims);
    Literal view = {.dtype = model->dtype,
                    .rank = model->rank,
                    .dims = dims,
                    .count = literal_count_elements(model->rank, dims),
                    .blob = create_view_blob(weights, segments, count, row_count)};
    return CLONE(weights->arena, &view, 1);
}

// Computes the size in bytes of `count` entries on `axis`. Returns false unless it is a whole number.
static bool measure_entries(const Literal *literal, int axis, int64_t count, size_t *size) {
    MATCH(literal->count > 0 && dtype_get_bit_width(literal->dtype));
    int64_t bits = count * literal_count_elements(literal->rank - axis - 1, literal->dims + axis + 1) *
                   dtype_get_bit_width(literal->dtype);
    *size = (size_t)bits / 8;
    return bits % 8 == 0;
}

static bool make_segment(const Literal *literal, int axis, int64_t start, int64_t size, Segment *segment) {
    segment->source = literal->blob;
    return measure_entries(literal, axis, literal->dims[axis], &segment->row_size) &&
           measure_entries(literal, axis, start, &segment->offset) &&
           measure_entries(literal, axis, size, &segment->size);
}

const Literal *weight_view_slice(Weights *weights, const Literal *literal, int axis, int64_t start,
                                 int64_t size) {
    Segment segment;
    if (start < 0 || size < 0 || size > literal->dims[axis] - start) return nullptr;
    if (size == literal->dims[axis]) return literal;
    if (!make_segment(literal, axis, start, size, &segment)) return nullptr;
    return create_view(weights, literal, axis, size, &segment, 1);
}

static bool can_concatenate(const Literal *a, const Literal *b, int axis) {
    MATCH(a->dtype == b->dtype && a->rank == b->rank);
    for (int i = 0; i < a->rank; i++) MATCH(i == axis || a->dims[i] == b->dims[i]);
    return true;
}

const Literal *weight_view_concat(Weights *weights, const Literal *const *literals, size_t count, int axis) {
    Segment *segments = NEW_ARRAY(weights->arena, Segment, count);
    int64_t size = 0;
    for (size_t i = 0; i < count; i++) {
        if (!can_concatenate(literals[0], literals[i], axis)) return nullptr;
        int64_t entry_count = literals[i]->dims[axis];
        segments[i].source = literals[i]->blob;
        if (entry_count && !make_segment(literals[i], axis, 0, entry_count, &segments[i])) return nullptr;
        size += entry_count;
    }
    return create_view(weights, literals[0], axis, size, segments, count);
}
