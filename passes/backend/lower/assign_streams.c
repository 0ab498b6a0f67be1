// assign-streams: assigns nodes to streams, and synchronises the streams with events.
//
// A stream runs its nodes in the scope's order. The critical path stays on the scope's main stream, which for
// a body is its owner's stream, and each other node takes the stream on which it finishes first. A
// cross-stream dependency gets an event unless the receiver's vector clock shows that other events imply it.
// The time complexity is O(edges × streams).
#include "backend/lower/placement.h"
#include "backend/vector_clock.h"
#include "ir/order.h"
#include "manager/measurements.h"
#include "manager/pass.h"
#include "rewrite/graphengine.h"

#include <stdlib.h>

// The estimated latency of a wait for another stream.
constexpr int EVENT_NS = 500;

typedef struct Task {
    Node *node;
    uint32_t position;               // in the scope's topological order, from 1
    int stream;                      // -1 until it is chosen
    bool is_critical;                // it is on the critical path
    int64_t cost_ns, finish_ns;      // the estimated duration and finish time, in nanoseconds
    int64_t tail_ns;                 // the length of the longest path that starts after it
    struct Task *next;               // its successor on that path
    VectorClock clock;               // of its stream, after its waits
    VEC(struct Task *) predecessors; // the tasks that it depends on
    VEC(int64_t) sends, waits;       // event numbers
} Task;
typedef VEC(Task *) Tasks;

typedef struct {
    PassRun *run;
    PlacementAnalysis placement;
    Task **tasks; // by node id; nullptr for a node that no stream runs
    int compute_stream_count, collective_stream, stream_count; // stream_count includes preassigned streams
    bool uses_stream[MAX_STREAMS];                             // by stream
    int64_t event_count, dependency_count;                     // dependency_count counts cross-stream edges
} Assigner;

// A node that the profile does not cover, such as one in a loop body, keeps its estimate.
static int64_t get_cost_ns(const Assigner *assigner, const Node *node) {
    double duration_us = pass_get_duration_us(assigner->run, node);
    return duration_us >= 0 ? (int64_t)(1e3 * duration_us)
                            : placement_estimate_duration_ns(&assigner->placement, node);
}

static bool needs_stream(const Assigner *assigner, const Node *node, int assigned_stream) {
    MemorySpace memory_space = assigner->placement.memory_spaces[node->id];
    return node_is_operation(node) && (assigned_stream >= 0 || node_has_control_edges(node) ||
                                       (!memory_space.on_host && !memory_space.is_constant));
}

static bool collect_tasks(Assigner *assigner, Scope *scope, Tasks *tasks) {
    Arena *arena = assigner->run->arena;
    Nodes sorted = scope_get_sorted_nodes(scope, arena);
    EACH (entry, sorted) {
        cancellation_check();
        Node *node = *entry;
        int assigned_stream = -1;
        TRY(pass_get_bool(assigner->run, "reset") ||
            placement_read_stream(node, &assigned_stream, assigner->run->error));
        if (!needs_stream(assigner, node, assigned_stream)) continue;
        Task *task = assigner->tasks[node->id] = NEW(arena, Task);
        *task = (Task){.node = node,
                       .position = (uint32_t)tasks->count + 1,
                       .stream = assigned_stream,
                       .cost_ns = get_cost_ns(assigner, node)};
        for (uint32_t i = 0; i < node->input_count; i++) {
            Task *predecessor =
                node->inputs[i].value ? assigner->tasks[node->inputs[i].value->node->id] : nullptr;
            if (predecessor) PUSH(arena, task->predecessors, predecessor);
        }
        assigner->stream_count = MAX(assigner->stream_count, assigned_stream + 1);
        PUSH(arena, *tasks, task);
    }
    return true;
}

// Sets `is_critical` on the tasks of the longest path, and returns the length of that path.
static int64_t mark_critical_path(Tasks tasks) {
    Task *first = nullptr;
    for (size_t i = tasks.count; i--;) {
        Task *task = tasks.items[i];
        int64_t length = task->cost_ns + task->tail_ns;
        EACH (predecessor, task->predecessors) {
            if (length < (*predecessor)->tail_ns) continue;
            (*predecessor)->tail_ns = length;
            (*predecessor)->next = task;
        }
        if (!first || length >= first->cost_ns + first->tail_ns) first = task;
    }
    for (Task *task = first; task; task = task->next) task->is_critical = true;
    return first ? first->cost_ns + first->tail_ns : 0;
}

typedef struct {
    int main_stream;
    int64_t length;                  // of the longest path through the tasks that have been assigned
    int64_t idle_at_ns[MAX_STREAMS]; // by stream: when its last task finishes
} Timeline;

static int64_t estimate_finish_time(const Timeline *timeline, const Task *task, int stream) {
    int64_t start = timeline->idle_at_ns[stream];
    EACH (predecessor, task->predecessors)
        start = MAX(start, (*predecessor)->finish_ns + ((*predecessor)->stream == stream ? 0 : EVENT_NS));
    return start + task->cost_ns;
}

static int choose_stream(const Assigner *assigner, const Timeline *timeline, const Task *task) {
    int main_stream = timeline->main_stream, best = main_stream;
    if (placement_is_collective(task->node)) return assigner->collective_stream;
    if (task->is_critical) return main_stream;
    if (!task->cost_ns) return task->predecessors.count ? task->predecessors.items[0]->stream : main_stream;
    int64_t earliest_finish = INT64_MAX;
    for (int stream = 0; stream < assigner->compute_stream_count; stream++) {
        int64_t finish_ns = stream == main_stream ? INT64_MAX : estimate_finish_time(timeline, task, stream);
        if (finish_ns >= earliest_finish) continue;
        earliest_finish = finish_ns;
        best = stream;
    }
    // On the main stream the task delays the critical path, so it goes there only if it is late elsewhere.
    bool is_on_time = best != main_stream && earliest_finish + task->tail_ns <= timeline->length;
    return is_on_time || earliest_finish <= estimate_finish_time(timeline, task, main_stream) + task->cost_ns
               ? best
               : main_stream;
}

static int compare_positions_descending(const void *a, const void *b) {
    return COMPARE((*(Task *const *)b)->position, (*(Task *const *)a)->position);
}

// Visits the latest predecessor first: its event may imply that of an earlier one, but never the reverse.
static void add_events(Assigner *assigner, StreamClocks *clocks, Task *task) {
    Arena *arena = assigner->run->arena;
    if (task->predecessors.count > 1)
        qsort(task->predecessors.items, task->predecessors.count, sizeof(Task *),
              compare_positions_descending);
    EACH (entry, task->predecessors) {
        Task *predecessor = *entry;
        if (predecessor->stream == task->stream) continue;
        assigner->dependency_count++;
        if (clocks->current[task->stream][predecessor->stream] >= predecessor->position) continue;
        stream_clocks_record_wait(clocks, task->stream, predecessor->stream, predecessor->position,
                                  predecessor->clock);
        PUSH(arena, predecessor->sends, assigner->event_count);
        PUSH(arena, task->waits, assigner->event_count++);
    }
    task->clock = clocks->current[task->stream];
}

static void report_times(const Assigner *assigner, Tasks tasks, int64_t critical_path) {
    PassRun *run = assigner->run;
    int64_t work = 0, end = 0, unknown_count = 0;
    EACH (task, tasks) {
        work += (*task)->cost_ns;
        unknown_count += pass_get_duration_us(run, (*task)->node) < 0 &&
                         placement_has_unknown_cost(&assigner->placement, (*task)->node);
        end = MAX(end, (*task)->finish_ns);
    }
    pass_set_stat(run, "work_ns", work);
    pass_set_stat(run, "critical_path_ns", critical_path);
    pass_set_stat(run, "estimated_ns", end);
    if (unknown_count) pass_set_stat(run, "cost_unknown_nodes", unknown_count);
}

static bool assign_scope(Assigner *assigner, Scope *scope) {
    Tasks tasks = {};
    TRY(collect_tasks(assigner, scope, &tasks));
    int64_t critical_path = mark_critical_path(tasks);
    Timeline timeline = {.main_stream = scope->owner ? assigner->tasks[scope->owner->id]->stream : 0,
                         .length = critical_path};
    StreamClocks clocks = stream_clocks_new(assigner->run->arena, assigner->stream_count);
    EACH (entry, tasks) {
        cancellation_check();
        Task *task = *entry;
        if (task->stream < 0) task->stream = choose_stream(assigner, &timeline, task);
        timeline.idle_at_ns[task->stream] = task->finish_ns =
            estimate_finish_time(&timeline, task, task->stream);
        timeline.length = MAX(timeline.length, task->finish_ns + task->tail_ns);
        assigner->uses_stream[task->stream] = true;
        add_events(assigner, &clocks, task);
    }
    if (!scope->owner) report_times(assigner, tasks, critical_path);
    return true;
}

// A node within a call keeps its stream, but its events are stale and are removed.
static void write_annotations(const Assigner *assigner, Node *node) {
    cancellation_check();
    Arena *arena = node->scope->graph->arena;
    const Task *task = assigner->tasks[node->id];
    const Attrs *annotations =
        attrs_remove(arena, attrs_remove(arena, node->annotations, ANNOTATION_SENDS), ANNOTATION_WAITS);
    if (pass_get_bool(assigner->run, "reset"))
        annotations = attrs_remove(arena, annotations, ANNOTATION_STREAM);
    // `lower` inlines a call that contains a collective, and adds the events for it.
    if (!task && placement_is_collective(node) && !attrs_find(annotations, ANNOTATION_STREAM))
        annotations = attrs_set(arena, annotations,
                                attr_from_int(arena, ANNOTATION_STREAM, assigner->collective_stream));
    if (task)
        annotations = attrs_set(arena, annotations, attr_from_int(arena, ANNOTATION_STREAM, task->stream));
    if (task && task->sends.count)
        annotations =
            attrs_set(arena, annotations,
                      attr_from_ints(arena, ANNOTATION_SENDS, task->sends.items, task->sends.count));
    if (task && task->waits.count)
        annotations =
            attrs_set(arena, annotations,
                      attr_from_ints(arena, ANNOTATION_WAITS, task->waits.items, task->waits.count));
    if (!attrs_equal(annotations, node->annotations)) node_set_annotations(node, annotations);
}

static bool find_first_collective(Scopes scopes, const Node **collective) {
    EACH (scope, scopes)
        EACH (node, (*scope)->members)
            if (placement_is_collective(*node)) {
                *collective = *node;
                return true;
            }
    return false;
}

// Reserves the last stream for collectives, if the graph has any.
static void reserve_streams(Assigner *assigner, Scopes scopes) {
    const Node *collective = nullptr;
    bool has_collective = find_first_collective(scopes, &collective);
    int stream_count = assigner->stream_count = (int)pass_get_integer(assigner->run, "streams");
    assigner->collective_stream = stream_count - 1;
    assigner->compute_stream_count = has_collective ? stream_count - 1 : stream_count;
    if (has_collective && stream_count == 1)
        pass_emit_remark(
            assigner->run, collective,
            "collectives share the only stream; set \"streams\" to 2 or more to reserve one for collectives");
}

static bool run_assign_streams(PassRun *run) {
    Graph *graph = run->graph;
    TRY(graphengine_canonicalize(run));
    Assigner assigner = {.run = run,
                         .placement = placement_analyse_graph(run, run->arena),
                         .tasks = NEW_ARRAY(run->arena, Task *, graph->nodes.count)};
    Scopes lowered_scopes = placement_list_scopes(graph, run->arena),
           scopes = graph_list_scopes(graph, run->arena);
    reserve_streams(&assigner, scopes);
    EACH (scope, lowered_scopes) TRY(assign_scope(&assigner, *scope));
    edit_log_set_rule(graph, "assign-streams", false);
    EACH (scope, scopes)
        EACH (node, (*scope)->members) write_annotations(&assigner, *node);
    int used_stream_count = 0;
    for (int stream = 0; stream < MAX_STREAMS; stream++) used_stream_count += assigner.uses_stream[stream];
    pass_set_stat(run, "streams", used_stream_count);
    pass_set_stat(run, "events", assigner.event_count);
    pass_set_stat(run, "implied_events", assigner.dependency_count - assigner.event_count);
    return true;
}

static unsigned get_measurement_needs(const json_t *params) {
    return string_equal(json_get_string(json_get_field(params, "cost")), "time") ? MEASURE_DURATIONS : 0;
}

const Pass assign_streams_pass = {
    .name = "assign-streams",
    .summary = "Assigns nodes to streams that run concurrently, and synchronises the streams with events.",
    .params =
        (const Param[]){
            {.name = "streams",
             .kind = PARAM_INTEGER,
             .summary = "The maximum number of streams.",
             .default_value = "4",
             .min = 1,
             .max = MAX_STREAMS},
            {.name = "reset",
             .kind = PARAM_BOOL,
             .summary = "Ignore existing stream assignments.",
             .default_value = "false"},
            {.name = "cost",
             .kind = PARAM_STRING,
             .summary = "The source of the nodes' durations: by default `estimate`; `time` uses the profile.",
             .choices = STRINGS("estimate", "time")},
            {}},
    .run = run_assign_streams,
    .is_exact = true,
    .get_measurement_needs = get_measurement_needs,
    .analyses = ANALYSIS_SHAPES};
