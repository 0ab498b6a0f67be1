// Writes the trace format. Simulates Main once in stored order, with the most expensive branch of each If and
// Case and one iteration of each loop. Assumes that the host runs ahead of the device.
#include "base/json_write.h"
#include "formats/plan/plan_export.h"
#include "ir/order.h"
#include "ir/plan/plan.h"

// The assumed cost of a copy.
constexpr int64_t COPY_COST_NS = 1000;
// Users can edit annotations, so their values are clamped to keep sums from overflowing.
constexpr int64_t MAX_ANNOTATION_VALUE = INT64_C(1) << 40;

// The execution interval of one instruction.
typedef struct Slice {
    const Node *instruction;
    int64_t start, end;
    struct Slice *predecessor; // the predecessor that determines `start`
    struct Slice *next;
    bool is_critical;
} Slice;

// The simulated state of one stream.
typedef struct {
    Slice *last, *predecessor; // the stream's last slice, and the latest slice that the stream depends on
    int64_t live_bytes;
    bool is_named;
} Track;

typedef struct {
    Plan plan;
    Arena *arena;
    Buffer *out;
    Track tracks[MAX_STREAMS];
    HashMap sent_events;  // by event id: a copy of the sender's track when it sent the event
    HashMap range_owners; // by offset and size: the latest Alloc, while that range is live
    Slice *slices, **slices_end;
    Slice *latest; // the slice that ends last
} Tracer;

static int64_t get_track_time(const Track *track) {
    return track->predecessor ? track->predecessor->end : 0;
}

static void write_time_field(Buffer *out, const char *key, int64_t nanoseconds) {
    json_write_double_field(out, key, (double)nanoseconds / 1000, false);
}

static void open_event(const Tracer *tracer, const char *phase, const char *name, int stream, int64_t time) {
    json_write_newline(tracer->out, 1);
    json_write_open(tracer->out, '{');
    json_write_string_field(tracer->out, "ph", phase);
    json_write_string_field(tracer->out, "name", name);
    json_write_integer_field(tracer->out, "pid", 1);
    json_write_integer_field(tracer->out, "tid", stream + 1);
    write_time_field(tracer->out, "ts", time);
}

static int64_t get_instruction_cost(const Node *instruction) {
    int64_t cost = attrs_get_int(instruction->annotations, ANNOTATION_COST, COPY_COST_NS);
    return plan_is_queued(node_get_opcode(instruction)) && !plan_is_control_flow(node_get_opcode(instruction))
               ? MIN(MAX(cost, 1), MAX_ANNOTATION_VALUE)
               : 0;
}

static Scope *find_most_expensive_branch(const Tracer *tracer, const ControlFrame *frame) {
    Scope *most_expensive = nullptr;
    int64_t max_cost = -1;
    EACH (branch, frame->branches) {
        int64_t cost = 0;
        Scopes tree = scope_list_subtree(branch->body, tracer->arena);
        EACH (scope, tree)
            EACH (node, (*scope)->members) cost += get_instruction_cost(*node);
        if (cost > max_cost) most_expensive = branch->body;
        max_cost = MAX(max_cost, cost);
    }
    return most_expensive;
}

static void write_flow_event(const Tracer *tracer, const char *phase, int64_t event, int stream,
                             int64_t time) {
    open_event(tracer, phase, "event", stream, time);
    json_write_string_field(tracer->out, "cat", "event");
    json_write_integer_field(tracer->out, "id", event);
    json_write_close(tracer->out, '}');
}

static void simulate_event(Tracer *tracer, const Node *instruction, Track *track) {
    int64_t event = attrs_get_int(instruction->annotations, ANNOTATION_EVENT, -1);
    HashMapEntry *entry = hash_map_get_or_add(&tracer->sent_events, HASH_KEY(event));
    const Track *sender = entry->value;
    if (node_get_opcode(instruction) == PB_SendEvent) entry->value = CLONE(tracer->arena, track, 1);
    if (node_get_opcode(instruction) == PB_SendEvent || !sender) return;
    if (get_track_time(sender) > get_track_time(track)) track->predecessor = sender->predecessor;
    if (!sender->last) return;
    write_flow_event(tracer, "s", event, plan_get_stream(sender->last->instruction), sender->last->start);
    write_flow_event(tracer, "f", event, plan_get_stream(instruction), get_track_time(track));
}

static void simulate_allocation(Tracer *tracer, const Node *alloc, int sign) {
    if (node_get_opcode(alloc) != PB_Alloc || !attrs_find(alloc->annotations, ANNOTATION_OFFSET)) return;
    int stream = plan_get_stream(alloc);
    int64_t bytes = attrs_get_int(alloc->annotations, ANNOTATION_BYTES, 0);
    // The output of an in-place launch takes over the range of its input.
    int64_t range[] = {attrs_get_int(alloc->annotations, ANNOTATION_OFFSET, 0), bytes};
    HashMapEntry *owner = hash_map_get_or_add(&tracer->range_owners, HASH_KEY(range));
    bool changes_total = sign > 0 ? !owner->value : owner->value == alloc;
    if (sign > 0 || changes_total) owner->value = sign > 0 ? (void *)alloc : nullptr;
    if (!changes_total) return;
    Track *track = &tracer->tracks[stream];
    track->live_bytes += sign * MIN(MAX(bytes, 0), MAX_ANNOTATION_VALUE);
    open_event(tracer, "C", arena_printf(tracer->arena, "arena of stream %d", stream), stream,
               get_track_time(track));
    json_write_open_field(tracer->out, "args", '{');
    json_write_integer_field(tracer->out, "bytes", track->live_bytes);
    json_write_close(tracer->out, '}');
    json_write_close(tracer->out, '}');
}

static void simulate_scope(Tracer *tracer, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, tracer->arena);
    EACH (entry, sorted) {
        cancellation_check();
        const Node *instruction = *entry;
        OpCode opcode = node_get_opcode(instruction);
        Track *track = &tracer->tracks[MAX(plan_get_stream(instruction), 0)];
        if (plan_is_control_flow(opcode)) {
            simulate_scope(tracer, tracer->plan.frames[instruction->id]->scope);
            simulate_scope(tracer, find_most_expensive_branch(tracer, tracer->plan.frames[instruction->id]));
        } else if (plan_is_queued(opcode)) {
            Slice slice = {.instruction = instruction,
                           .start = get_track_time(track),
                           .end = get_track_time(track) + get_instruction_cost(instruction),
                           .predecessor = track->predecessor};
            track->last = track->predecessor = CLONE(tracer->arena, &slice, 1);
            *tracer->slices_end = track->last;
            tracer->slices_end = &track->last->next;
            if (!tracer->latest || slice.end > tracer->latest->end) tracer->latest = track->last;
        }
        if (plan_is_event(opcode)) simulate_event(tracer, instruction, track);
        if (opcode == PB_Alloc) simulate_allocation(tracer, instruction, 1);
        if (opcode == PB_Free) simulate_allocation(tracer, node_get_operand(instruction, 0)->node, -1);
    }
}

static void write_slice(Tracer *tracer, const Slice *slice) {
    Buffer *out = tracer->out;
    const Node *instruction = slice->instruction;
    int stream = plan_get_stream(instruction);
    if (!tracer->tracks[stream].is_named) {
        tracer->tracks[stream].is_named = true;
        open_event(tracer, "M", "thread_name", stream, 0);
        json_write_open_field(out, "args", '{');
        json_write_string_field(out, "name", arena_printf(tracer->arena, "stream %d", stream));
        json_write_close(out, '}');
        json_write_close(out, '}');
    }
    open_event(tracer, "X",
               attrs_get_string(instruction->annotations, ANNOTATION_NODE, instruction->name->string), stream,
               slice->start);
    write_time_field(out, "dur", slice->end - slice->start);
    json_write_string_field(out, "cat", slice->is_critical ? "critical" : "slack");
    json_write_open_field(out, "args", '{');
    json_write_string_field(out, "op",
                            attrs_get_string(instruction->annotations, ANNOTATION_OP, instruction->op->name));
    json_write_string_field(out, "kernel", instruction->name->string);
    json_write_close(out, '}');
    json_write_close(out, '}');
}

bool plan_export_trace(Graph *graph, Rope *out, Error *error) {
    Tracer *tracer = CLONE(
        out->arena,
        (&(Tracer){.arena = out->arena, .out = out->buffer, .sent_events = hash_map_new(out->arena)}), 1);
    tracer->range_owners = hash_map_new(out->arena);
    tracer->slices_end = &tracer->slices;
    TRY(plan_open(graph, out->arena, &tracer->plan, error));
    json_write_open(out->buffer, '{');
    json_write_string_field(out->buffer, "displayTimeUnit", "ns");
    json_write_open_field(out->buffer, "traceEvents", '[');
    simulate_scope(tracer, tracer->plan.stages[STAGE_MAIN]->bodies);
    for (Slice *slice = tracer->latest; slice; slice = slice->predecessor) slice->is_critical = true;
    for (const Slice *slice = tracer->slices; slice; slice = slice->next) write_slice(tracer, slice);
    json_write_close(out->buffer, ']');
    json_write_close(out->buffer, '}');
    buffer_append_char(out->buffer, '\n');
    return true;
}
