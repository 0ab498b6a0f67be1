// Derives the order of work on different streams from the events. Each event costs one vector clock, and the
// rest is linear.
#include "backend/schedule/checker.h"

#include <inttypes.h>

typedef struct {
    Node *send, *wait;
} Event;

static int64_t get_event_number(const Node *instruction) {
    return attrs_get_int(instruction->annotations, ANNOTATION_EVENT, -1);
}

static Event *get_event(PlanChecker *checker, const Node *instruction) {
    int64_t number = get_event_number(instruction);
    HashMapEntry *entry = hash_map_get_or_add(&checker->events, HASH_KEY(number));
    return entry->value = entry->value ? entry->value : NEW(checker->arena, Event);
}

static uint32_t get_position(const PlanChecker *checker, const Node *node) {
    return checker->precedence.positions[node->id];
}

static int get_main_stream(const PlanChecker *checker) {
    const Node *owner = checker->scope->owner;
    return plan_is_control_flow(node_get_opcode(owner)) ? plan_get_stream(owner) : 0;
}

static bool pair_events(PlanChecker *checker) {
    EACH (instruction, checker->sorted) {
        if (!plan_is_event(node_get_opcode(*instruction))) continue;
        cancellation_check();
        Event *event = get_event(checker, *instruction);
        Node **endpoint = node_get_opcode(*instruction) == PB_SendEvent ? &event->send : &event->wait;
        if (*endpoint)
            return fail_check(checker,
                              "race: " INSTRUCTION_FORMAT " and " INSTRUCTION_FORMAT
                              " both use event %" PRId64 ", which needs one sender and one receiver",
                              node_get_label(*endpoint), node_get_label(*instruction),
                              get_event_number(*instruction));
        *endpoint = *instruction;
    }
    EACH (wait, checker->sorted) {
        if (node_get_opcode(*wait) != PB_WaitEvent) continue;
        const Node *send = get_event(checker, *wait)->send;
        if (!send || send->scope != checker->scope)
            return fail_check(checker,
                              "deadlock: " INSTRUCTION_FORMAT " waits for event %" PRId64
                              ", which nothing in its scope sends",
                              node_get_label(*wait), get_event_number(*wait));
        if (!precedence_is_before(&checker->precedence, send, *wait))
            return fail_check(checker,
                              "deadlock: " INSTRUCTION_FORMAT " can be queued before " INSTRUCTION_FORMAT
                              ", which sends the awaited event",
                              node_get_label(*wait), node_get_label(send));
    }
    return true;
}

// The position of the nearest event on an instruction's stream, or 0. A NoOp without a stream has one
// position for each stream.
typedef struct {
    int stream;
    uint32_t *events;
} NearestEvents;

static NearestEvents *nearest_events_new(PlanChecker *checker, OpCode event) {
    NearestEvents *nearest = NEW_ARRAY(checker->scratch, NearestEvents, checker->sorted.count + 1);
    for (uint32_t position = 1; position <= checker->sorted.count; position++) {
        const Node *node = checker->sorted.items[position - 1];
        nearest[position].stream = plan_get_stream(node);
        if (nearest[position].stream < 0 && node_get_opcode(node) != OP_NoOp) continue;
        nearest[position].events =
            NEW_ARRAY(checker->scratch, uint32_t, nearest[position].stream < 0 ? checker->stream_count : 1);
        if (node_get_opcode(node) == event) *nearest[position].events = position;
    }
    return nearest;
}

// Propagates the nearest event across one edge. Edges between streams are ignored, which can only make the
// check stricter.
static void propagate_nearest_event(const NearestEvents *from, const NearestEvents *to, bool keeps_latest) {
    int stream = MAX(from->stream, to->stream);
    if (!from->events || !to->events || stream < 0 ||
        (from->stream != to->stream && MIN(from->stream, to->stream) >= 0))
        return;
    uint32_t candidate = from->events[from->stream < 0 ? stream : 0],
             *current = &to->events[to->stream < 0 ? stream : 0];
    if (candidate && (!*current || (candidate > *current) == keeps_latest)) *current = candidate;
}

// Finds for each instruction the last wait on its stream that precedes it, and the first send that follows
// it.
static void find_nearest_events(PlanChecker *checker) {
    Nodes sorted = checker->sorted;
    NearestEvents *waits = nearest_events_new(checker, PB_WaitEvent),
                  *sends = nearest_events_new(checker, PB_SendEvent);
    for (size_t position = 1; position <= sorted.count; position++) {
        const Node *node = sorted.items[position - 1];
        for (uint32_t i = 0; i < node->input_count; i++)
            if (node->inputs[i].value)
                propagate_nearest_event(&waits[get_position(checker, node->inputs[i].value->node)],
                                        &waits[position], true);
        if (waits[position].stream >= 0 && *waits[position].events)
            checker->clocks[node->id] = checker->clocks[sorted.items[*waits[position].events - 1]->id];
    }
    for (size_t position = sorted.count; position; position--) {
        const Node *node = sorted.items[position - 1];
        for (uint32_t i = 0; i < node->input_count; i++)
            if (node->inputs[i].value)
                propagate_nearest_event(&sends[position],
                                        &sends[get_position(checker, node->inputs[i].value->node)], false);
        if (sends[position].stream >= 0) checker->first_send[node->id] = *sends[position].events;
    }
    arena_clear(checker->scratch);
}

bool plan_checker_check_events(PlanChecker *checker) {
    TRY(pair_events(checker));
    StreamClocks clocks = stream_clocks_new(checker->arena, checker->stream_count);
    EACH (entry, checker->sorted) {
        cancellation_check();
        const Node *instruction = *entry;
        if (!plan_is_event(node_get_opcode(instruction))) continue;
        const Node *send = get_event(checker, instruction)->send;
        int stream = plan_get_stream(instruction);
        if (send != instruction)
            stream_clocks_record_wait(&clocks, stream, plan_get_stream(send), get_position(checker, send),
                                      checker->clocks[send->id]);
        checker->clocks[instruction->id] = clocks.current[stream];
    }
    checker->final_clock = clocks.current[get_main_stream(checker)];
    find_nearest_events(checker);
    return true;
}

// Returns whether `clock` proves that `work` has finished.
static bool is_finished_by_clock(const PlanChecker *checker, VectorClock clock, const Node *work) {
    uint32_t send = checker->first_send[work->id];
    return clock && send && clock[plan_get_stream(work)] >= send;
}

bool plan_checker_finishes_before(const PlanChecker *checker, const Node *before, const Node *after) {
    int from = plan_get_stream(before), to = plan_get_stream(after);
    return from < 0 || to < 0 || from == to ||
           is_finished_by_clock(checker, checker->clocks[after->id], before);
}

static bool check_side_stream_work(PlanChecker *checker, const Node *work) {
    int main_stream = get_main_stream(checker), stream = plan_get_stream(work);
    VectorClock clock = checker->clocks[work->id];
    bool is_forked = clock && clock[main_stream];
    return stream == main_stream ||
           (is_forked && is_finished_by_clock(checker, checker->final_clock, work)) ||
           fail_check(checker,
                      "race: " INSTRUCTION_FORMAT " on stream %d can run %s " INSTRUCTION_FORMAT
                      " %s on stream %d",
                      node_get_label(work), stream, is_forked ? "after" : "before",
                      node_get_label(checker->scope->owner), is_forked ? "ends" : "starts", main_stream);
}

bool plan_checker_check_side_streams(PlanChecker *checker) {
    const Node *last_event[MAX_STREAMS] = {nullptr};
    EACH (instruction, checker->sorted)
        TRY(!plan_is_queued(node_get_opcode(*instruction)) || check_side_stream_work(checker, *instruction));
    EACH (entry, checker->sorted) {
        Node *instruction = *entry;
        if (!plan_is_event(node_get_opcode(instruction))) continue;
        const Node **last = &last_event[plan_get_stream(instruction)];
        if (!get_event(checker, instruction)->wait)
            return fail_check(checker,
                              "race: " INSTRUCTION_FORMAT " sends event %" PRId64 ", which nothing waits for",
                              node_get_label(instruction), get_event_number(instruction));
        if (*last && !precedence_is_before(&checker->precedence, *last, instruction))
            return fail_check(checker,
                              "race: " INSTRUCTION_FORMAT " and " INSTRUCTION_FORMAT
                              " can be queued on stream %d in either order",
                              node_get_label(*last), node_get_label(instruction),
                              plan_get_stream(instruction));
        *last = instruction;
    }
    return true;
}
