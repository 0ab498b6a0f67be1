// Orders the streams of one block, and frees its buffers.
//
// A stream runs its work in the order in which the host enqueues it, and the host respects only the graph's
// edges. So the events of each stream are chained, and work that relies on an event has a control edge to it.
#include "backend/lower/steps.h"

typedef struct {
    Instructions sends, waits; // in stream order
    Instruction *last_event;   // the latest send or wait
    bool is_used;              // the block has an instruction on this stream
} StreamState;

typedef struct {
    Lowering *lowering;
    Block *block;
    StreamClocks clocks;
    StreamState *streams; // by stream
} Synchroniser;

static void record_event(Synchroniser *sync, Instruction *event) {
    StreamState *stream_state = &sync->streams[event->stream];
    const Instruction *sender = event->sender;
    instruction_add_dependency(sync->lowering, event, stream_state->last_event);
    instruction_add_dependency(sync->lowering, event, event->sender);
    stream_state->last_event = event;
    if (sender)
        stream_clocks_record_wait(&sync->clocks, event->stream, sender->stream, sender->position,
                                  sender->clock);
    event->clock = sync->clocks.current[event->stream];
    PUSH(sync->lowering->arena, *(sender ? &stream_state->waits : &stream_state->sends), event);
}

Instruction *lower_add_event(Lowering *lowering, int from, int to, Instruction *predecessor,
                             EventGroup group) {
    Instruction *endpoints[2];
    for (int i = 0; i < 2; i++) {
        lowering->stream = i ? to : from;
        endpoints[i] = instruction_append(lowering, i ? PB_WaitEvent : PB_SendEvent,
                                          SLOTS(nullptr, lowering->feeds[FEED_EVENTS]), 0);
        lower_link_instruction(lowering, endpoints[i]);
        instruction_add_dependency(lowering, endpoints[i], i ? endpoints[0] : predecessor);
    }
    endpoints[1]->sender = endpoints[0];
    PUSH(lowering->arena, lowering->waits[group], endpoints[1]);
    return endpoints[1];
}

static Instruction *join_streams(Synchroniser *sync, int from, int to, Instruction *predecessor,
                                 EventGroup group) {
    Instruction *wait = lower_add_event(sync->lowering, from, to, predecessor, group);
    record_event(sync, wait->sender);
    record_event(sync, wait);
    return wait;
}

// Returns the first send that follows `work`, or the first wait whose clock shows that `work` has finished.
static Instruction *find_first_event_after(Instructions events, const Instruction *work) {
    size_t low = 0, high = events.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        const Instruction *event = events.items[middle];
        if ((event->sender ? event->clock[work->stream] : event->position) > work->position)
            high = middle;
        else
            low = middle + 1;
    }
    return low < events.count ? events.items[low] : nullptr;
}

static bool needs_event(const Instruction *work, int stream) {
    return work->stream >= 0 && work->stream != stream;
}

static bool is_awaited(const Synchroniser *sync, const Instruction *work, int stream) {
    return !needs_event(work, stream) || sync->clocks.current[stream][work->stream] > work->position;
}

// Adds control edges between both instructions and the events that order them, which must exist.
static void add_event_dependencies(Synchroniser *sync, Instruction *work, Instruction *later) {
    if (!needs_event(work, later->stream)) return;
    instruction_add_dependency(sync->lowering,
                               find_first_event_after(sync->streams[work->stream].sends, work), work);
    instruction_add_dependency(sync->lowering, later,
                               find_first_event_after(sync->streams[later->stream].waits, work));
}

static bool is_stream_work(const Instruction *instruction) {
    return plan_is_queued(instruction->opcode) ||
           (instruction->opcode == OP_NoOp && instruction->stream >= 0);
}

static void order_work(Synchroniser *sync, Instruction *instruction, Instruction *start_barrier) {
    Lowering *lowering = sync->lowering;
    bool follows_work = false;
    lowering->source = instruction->source;
    lowering->task = nullptr;
    for (size_t i = instruction->control_predecessors.count; i--;) {
        Instruction *predecessor = instruction->control_predecessors.items[i];
        if (!is_stream_work(predecessor)) continue;
        if (!is_awaited(sync, predecessor, instruction->stream))
            join_streams(sync, predecessor->stream, instruction->stream, nullptr, EVENTS_ADDED);
        add_event_dependencies(sync, predecessor, instruction);
        predecessor->has_successor |= predecessor->stream == instruction->stream;
        follows_work = true;
    }
    if (!follows_work) instruction_add_dependency(lowering, instruction, start_barrier);
}

// Appends a phase between two NoOps, in which each side stream waits for the main stream, or the reverse.
// Returns the second NoOp.
static Instruction *join_side_streams(Synchroniser *sync, EventGroup group, Instructions predecessors) {
    Lowering *lowering = sync->lowering;
    int main_stream = sync->block->main_stream;
    bool is_start = group == EVENTS_START;
    lower_begin_task(lowering, sync->block, is_start ? "@start-streams" : "@join-streams");
    Instruction *first = instruction_append(lowering, OP_NoOp, (Slots){}, 0);
    Instructions waits = {};
    first->control_predecessors = predecessors;
    for (int side_stream = 0; side_stream < lowering->stream_count; side_stream++)
        if (side_stream != main_stream && sync->streams[side_stream].is_used)
            PUSH(lowering->arena, waits,
                 join_streams(sync, is_start ? main_stream : side_stream,
                              is_start ? side_stream : main_stream, first, group));
    Instruction *last = instruction_append(lowering, OP_NoOp, (Slots){}, 0);
    last->control_predecessors = waits;
    return last;
}

static void order_streams(Synchroniser *sync) {
    Block *block = sync->block;
    Instructions instructions = block->instructions, sinks = {};
    block->instructions = (Instructions){};
    Instruction *start_barrier = join_side_streams(sync, EVENTS_START, (Instructions){});
    EACH (entry, instructions) {
        cancellation_check();
        Instruction *instruction = *entry;
        if (is_stream_work(instruction)) order_work(sync, instruction, start_barrier);
        PUSH(sync->lowering->arena, block->instructions, instruction);
        instruction->position = (uint32_t)block->instructions.count;
        if (plan_is_event(instruction->opcode)) record_event(sync, instruction);
    }
    EACH (instruction, instructions)
        if (is_stream_work(*instruction) && (*instruction)->stream != block->main_stream &&
            !(*instruction)->has_successor)
            PUSH(sync->lowering->arena, sinks, *instruction);
    join_side_streams(sync, EVENTS_END, sinks);
}

// A buffer returns to its stream's pool if that stream has waited for every use. Otherwise the main stream
// frees the buffer, after the last join.
static Instruction *make_free(Synchroniser *sync, DeviceBuffer *buffer) {
    Lowering *lowering = sync->lowering;
    lowering->source = buffer->address->instruction->source;
    lowering->task = nullptr;
    Instruction *free = buffer->free =
        instruction_new(lowering, sync->block, PB_Free, SLOTS(buffer->address), 0);
    free->stream = buffer->stream;
    EACH (user, buffer->users)
        if (!is_awaited(sync, *user, buffer->stream)) free->stream = sync->block->main_stream;
    EACH (user, buffer->users) {
        instruction_add_dependency(lowering, free, *user);
        add_event_dependencies(sync, *user, free);
    }
    return free;
}

// Inserts each Free directly after the last instruction that it depends on.
static void free_buffers(Synchroniser *sync) {
    Block *block = sync->block;
    Arena *arena = sync->lowering->arena;
    Instructions instructions = block->instructions,
                 *frees = NEW_ARRAY(arena, Instructions, instructions.count + 1);
    EACH (buffer, block->buffers) {
        cancellation_check();
        if ((*buffer)->is_transferred) continue;
        Instruction *free = make_free(sync, *buffer);
        uint32_t position = (*buffer)->address->instruction->position;
        EACH (predecessor, free->control_predecessors) position = MAX(position, (*predecessor)->position);
        PUSH(arena, frees[position], free);
    }
    block->instructions = frees[0];
    for (size_t i = 0; i < instructions.count; i++) {
        PUSH(arena, block->instructions, instructions.items[i]);
        EACH (free, frees[i + 1]) PUSH(arena, block->instructions, *free);
    }
    block_number_instructions(block);
}

void lower_synchronise_block(Lowering *lowering, Block *block) {
    Synchroniser sync = {.lowering = lowering,
                         .block = block,
                         .clocks = stream_clocks_new(lowering->arena, lowering->stream_count),
                         .streams = NEW_ARRAY(lowering->arena, StreamState, lowering->stream_count)};
    bool needs_events = false;
    EACH (instruction, block->instructions) {
        int stream = (*instruction)->stream;
        if (stream >= 0) lowering->uses_stream[stream] = sync.streams[stream].is_used = true;
        needs_events |=
            needs_event(*instruction, block->main_stream) || plan_is_event((*instruction)->opcode);
    }
    block_number_instructions(block);
    if (needs_events) order_streams(&sync);
    free_buffers(&sync);
}
