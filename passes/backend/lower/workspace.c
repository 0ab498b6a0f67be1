// Assigns offsets to buffers of static size. Each stream has its own region of the workspace, so that work
// that is enqueued after a Free may reuse the memory. The bodies of a control-flow instruction count as one
// buffer that it owns, and so do buffers that overwrite each other in place.
#include "backend/lower/workspace.h"

#include "backend/occupancy.h"

// Without a capacity, the search for offsets gets a base number of steps, and more for each buffer.
constexpr int64_t BASE_SEARCH_STEPS = 1 << 22;
constexpr int64_t SEARCH_STEPS_PER_BUFFER = 1024;

// Returns the instruction after which the memory of an Alloc, or of the bodies of control flow, is free.
static Instruction *get_releaser(Instruction *owner) {
    return owner->opcode == PB_Alloc ? owner->outputs->buffer->free : owner;
}

// Returns the Alloc of the buffer that the buffer of `owner` overwrites in place, or nullptr.
static Instruction *get_overwritten_alloc(const Instruction *owner) {
    const DeviceBuffer *input = owner->opcode == PB_Alloc ? owner->outputs->buffer->overwritten : nullptr;
    return input ? input->address->instruction : nullptr;
}

// Returns the workspace bytes of `instruction`, or -1 if it has none. With `use_peak`, a body counts only the
// bytes that are live at once.
static int64_t get_workspace_bytes(const Instruction *instruction, bool use_peak) {
    int64_t bytes = 0;
    if (instruction->opcode == PB_Alloc)
        return instruction->outputs->buffer->free ? instruction->outputs->buffer->bytes : -1;
    EACH (body, instruction->bodies)
        bytes = MAX(bytes, use_peak ? (*body)->peak_bytes : (*body)->workspace_bytes);
    return bytes ? bytes : -1;
}

Lifetimes *workspace_list_lifetimes(const Lowering *lowering, const Block *block, bool use_peak) {
    Arena *scratch = lowering->scratch;
    Lifetimes *regions = NEW_ARRAY(scratch, Lifetimes, lowering->stream_count);
    size_t *indexes = NEW_ARRAY(scratch, size_t, block->instructions.count + 1); // by position
    EACH (entry, block->instructions) {
        Instruction *owner = *entry;
        int64_t bytes = get_workspace_bytes(owner, use_peak);
        if (bytes < 0) continue;
        const Instruction *releaser = get_releaser(owner), *overwritten = get_overwritten_alloc(owner);
        Lifetimes *region = &regions[use_peak ? 0 : owner->stream];
        size_t index = indexes[owner->position] =
            overwritten ? indexes[overwritten->position] : region->count;
        if (!overwritten)
            PUSH(scratch, *region, (Lifetime){.first = owner->position, .bytes = bytes, .owner = owner});
        // Memory that another stream releases is never reused.
        region->items[index].last =
            use_peak || releaser->stream == owner->stream ? releaser->position : UINT32_MAX;
    }
    return regions;
}

// The regions share the bytes that `capacity` leaves above their peaks, in proportion to those peaks. With a
// `capacity` of 0, each region aims at its peak.
static void pack_regions(Lowering *lowering, Block *block, int64_t capacity) {
    Arena *scratch = lowering->scratch;
    Lifetimes *regions = workspace_list_lifetimes(lowering, block, false);
    int64_t alignment = pass_get_integer(lowering->run, "alignment"), remaining_peak_bytes = 0,
            *peaks = NEW_ARRAY(scratch, int64_t, lowering->stream_count);
    for (int stream = 0; stream < lowering->stream_count; stream++)
        remaining_peak_bytes += peaks[stream] = pack_find_peak(regions[stream], alignment, scratch).bytes;
    block->workspace_bytes = 0;
    for (int stream = 0; stream < lowering->stream_count; stream++) {
        if (!regions[stream].count) continue;
        int64_t base = pack_align_up(block->workspace_bytes, alignment), target = peaks[stream];
        if (capacity && peaks[stream] == remaining_peak_bytes)
            target = capacity - base;
        else if (capacity - base > remaining_peak_bytes)
            target = (int64_t)((double)(capacity - base) / (double)remaining_peak_bytes * (double)target);
        remaining_peak_bytes -= peaks[stream];
        // Only the last region of Main may use up the steps.
        bool is_last = capacity && !remaining_peak_bytes && block == lowering->stages[STAGE_MAIN];
        int64_t granted_steps = MAX(lowering->search_steps, 0) / (is_last ? 1 : 4), steps = granted_steps;
        steps += SEARCH_STEPS_PER_BUFFER * (int64_t)regions[stream].count;
        block->workspace_bytes = base + pack_lifetimes(regions[stream], alignment, target, &steps, scratch);
        lowering->search_steps -= MAX(granted_steps - steps, 0);
        EACH (lifetime, regions[stream]) ((Instruction *)lifetime->owner)->offset = base + lifetime->offset;
    }
    arena_clear(scratch);
}

static void pack_block(Lowering *lowering, Block *block) {
    block->peak_bytes =
        pack_find_peak(*workspace_list_lifetimes(lowering, block, true), 1, lowering->scratch).bytes;
    pack_regions(lowering, block, 0);
}

// A body aims at its peak first, which leaves the most space for the buffers that are live around it.
static void fit_block(Lowering *lowering, Block *block) {
    int64_t capacity = lowering->capacity;
    bool is_body = block != lowering->stages[STAGE_MAIN];
    if (is_body) pack_regions(lowering, block, 0);
    if (!is_body || block->workspace_bytes > capacity) pack_regions(lowering, block, capacity);
}

// Makes each Alloc follow the release of the memory that it reuses.
static void order_reuse(Lowering *lowering, Block *block) {
    Occupancy *occupancy = occupancy_new(lowering->scratch);
    EACH (entry, block->instructions) {
        Instruction *owner = *entry, *overwritten = get_overwritten_alloc(owner);
        int64_t bytes = get_workspace_bytes(owner, false);
        if (bytes < 0) continue;
        if (overwritten) owner->offset = overwritten->offset;
        occupancy_assign_range(occupancy, owner->offset, owner->offset + bytes, owner);
        EACH (evicted, occupancy->evicted)
            instruction_add_dependency(lowering, owner, overwritten ? overwritten : get_releaser(*evicted));
    }
    arena_clear(lowering->scratch);
}

bool lower_plan_workspace(Lowering *lowering) {
    Block *main = lowering->stages[STAGE_MAIN];
    int64_t capacity = lowering->capacity;
    lowering->search_steps = BASE_SEARCH_STEPS;
    block_visit_postorder(lowering, main, pack_block);
    if (main->workspace_bytes > capacity && main->peak_bytes <= capacity) {
        lowering->search_steps = pass_get_integer(lowering->run, "search_steps");
        block_visit_postorder(lowering, main, fit_block);
    }
    if (main->workspace_bytes > capacity) return workspace_report_overflow(lowering);
    if (capacity < INT64_MAX) instruction_annotate_int(lowering, main->owner, ANNOTATION_CAPACITY, capacity);
    block_visit_postorder(lowering, main, order_reuse);
    return true;
}
