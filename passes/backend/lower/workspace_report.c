// Explains why the workspace exceeds the parameter "capacity".
#include "backend/lower/workspace.h"

#include <inttypes.h>
#include <stdlib.h>

// The message names this many buffers. The list of failed nodes has all of them.
constexpr size_t MAX_NAMED_BUFFERS = 6;

typedef struct {
    const Instruction *alloc;
    int64_t bytes;
    size_t index; // in the order of discovery
} PeakBuffer;
typedef VEC(PeakBuffer) PeakBuffers;

// Returns the Alloc of the buffer that holds the memory of `alloc` at `position`, after in-place launches.
static const Instruction *find_current_alloc(const Instruction *alloc, uint32_t position) {
    while (alloc->outputs->buffer->free->position < position)
        alloc = LAST(LAST(alloc->outputs->buffer->users)->operands)->instruction;
    return alloc;
}

// Appends the buffers at the peak of each stream's region, and returns the sum of those peaks.
static int64_t collect_peak_buffers(Lowering *lowering, const Block *block, PeakBuffers *buffers) {
    const Lifetimes *regions = workspace_list_lifetimes(lowering, block, false);
    int64_t alignment = pass_get_integer(lowering->run, "alignment"), total_bytes = 0;
    for (int stream = 0; stream < lowering->stream_count; stream++) {
        uint32_t position = pack_find_peak(regions[stream], alignment, lowering->scratch).position;
        EACH (lifetime, regions[stream]) {
            const Instruction *owner = lifetime->owner;
            if (lifetime->first > position || lifetime->last < position || !lifetime->bytes) continue;
            if (owner->opcode == PB_Alloc) {
                PUSH(lowering->scratch, *buffers,
                     (PeakBuffer){.alloc = find_current_alloc(owner, position),
                                  .bytes = lifetime->bytes,
                                  .index = buffers->count});
                total_bytes += lifetime->bytes;
                continue;
            }
            Block **largest = owner->bodies.items;
            while ((*largest)->workspace_bytes != lifetime->bytes) largest++;
            total_bytes += collect_peak_buffers(lowering, *largest, buffers);
        }
    }
    return total_bytes;
}

static int compare_sizes(const void *left, const void *right) {
    const PeakBuffer *a = left, *b = right;
    return a->bytes != b->bytes ? COMPARE(b->bytes, a->bytes) : COMPARE(a->index, b->index);
}

// The copy of a host value has no tensor name.
static const char *get_buffer_name(const Instruction *alloc) {
    EACH (annotation, alloc->annotations)
        if (string_equal(annotation->name, ANNOTATION_TENSOR)) return annotation->strings->data;
    return node_get_label(alloc->source);
}

bool workspace_report_overflow(Lowering *lowering) {
    const Block *main = lowering->stages[STAGE_MAIN];
    PeakBuffers buffers = {};
    int64_t peak_bytes = collect_peak_buffers(lowering, main, &buffers);
    if (buffers.count) qsort(buffers.items, buffers.count, sizeof(PeakBuffer), compare_sizes);
    Buffer *names = buffer_new(lowering->scratch);
    EACH (buffer, buffers) {
        const Node *source = buffer->alloc->source;
        const char *name = get_buffer_name(buffer->alloc);
        pass_report_failed_node(lowering->run, source->id, node_get_label(source), source->op->name,
                                arena_printf(lowering->scratch,
                                             "buffer \"%s\" of %" PRId64 " bytes is live at the peak", name,
                                             buffer->bytes));
        if (buffer < buffers.items + MAX_NAMED_BUFFERS)
            buffer_printf(names, "%s\"%.80s\" (%" PRId64 ")", names->size ? ", " : "", name, buffer->bytes);
    }
    if (buffers.count > MAX_NAMED_BUFFERS)
        buffer_printf(names, " and %zu more", buffers.count - MAX_NAMED_BUFFERS);
    const char *cause = peak_bytes > lowering->capacity ? ""
                        : lowering->search_steps > 0    ? ", and the search found no aligned offsets that fit"
                                                        : ", and the search used up \"search_steps\"";
    return fail(lowering->run->error, ERROR_UNPROCESSABLE,
                "the arena needs %" PRId64 " bytes, but \"capacity\" is %" PRId64 "%s; %" PRId64
                " bytes are live at the peak%s: %s",
                main->workspace_bytes, lowering->capacity, cause, peak_bytes,
                lowering->stream_count > 1 ? " of the streams, which share no memory" : "",
                buffer_get_string(names));
}
