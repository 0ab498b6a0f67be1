// Starts from the better of the given order and a depth-first one. Each round then reorders a window of tasks
// around each peak by beam search over the sets of finished tasks, until a round does not lower the peak.
#include "backend/lower/peak_order.h"

#include <stdlib.h>

// A set of tasks of a window is a uint64_t.
constexpr size_t MAX_WINDOW_TASKS = 64;
constexpr size_t SMALL_WINDOW_TASKS = 24;
constexpr size_t MAX_ROUNDS = 24;
constexpr size_t BEAM_WIDTH = 16;
constexpr size_t WIDE_BEAM_WIDTH = 512;
// The budget, for each state of the beam, is a base plus an amount per task.
constexpr int64_t BASE_STEPS = 1 << 17;
constexpr int64_t STEPS_PER_TASK = 32;

// A prefix of an order of the window.
typedef struct BeamState {
    uint64_t finished;              // the set of its tasks
    int64_t live_bytes, peak_bytes; // after it, and the maximum within it
    const struct BeamState *parent; // the prefix without the last task
    uint32_t task_index;            // of the last task, in the window
} BeamState;

typedef struct {
    Arena *arena;
    Tasks tasks;               // in the current order
    int64_t *live_bytes;       // by position: before that task
    int64_t *peak_bytes;       // by position: during that task
    bool is_static_only;       // dynamic buffers count as empty
    size_t beam_width;         // the number of states that are kept for each prefix length
    BeamState *states;         // `beam_width` for each prefix length
    VEC(BeamState) successors; // of the states of one prefix length
    int64_t step_budget;
    size_t begin, end; // the positions of the window, half-open
} Orderer;

static int64_t get_bytes(const Orderer *orderer, const TaskBuffer *buffer) {
    return buffer->is_static || !orderer->is_static_only ? buffer->bytes : 0;
}

// Returns the state after `task`. A buffer dies if it has no reader outside `finished`, up to position `end`.
static BeamState run_task(const Orderer *orderer, const Task *task, BeamState state, size_t end) {
    int64_t freed_bytes = 0, overwritten_bytes = 0;
    EACH (output, task->outputs) {
        state.live_bytes += get_bytes(orderer, *output);
        if (!(*output)->last_position) freed_bytes += get_bytes(orderer, *output);
    }
    EACH (read, task->reads) {
        if (read->buffer->last_position > end || read->buffer->window_readers & ~state.finished) continue;
        freed_bytes += get_bytes(orderer, read->buffer);
        if (read->can_overwrite) overwritten_bytes = get_bytes(orderer, read->buffer);
    }
    state.peak_bytes = MAX(state.peak_bytes, state.live_bytes - overwritten_bytes);
    state.live_bytes -= freed_bytes;
    return state;
}

// Recomputes the positions and the bytes from `begin` to `end`, and returns the peak there.
static int64_t simulate_range(Orderer *orderer, size_t begin, size_t end) {
    int64_t peak_bytes = 0;
    for (size_t i = begin; i < end; i++) {
        orderer->tasks.items[i]->position = (uint32_t)i;
        EACH (read, orderer->tasks.items[i]->reads)
            if (read->buffer->last_position <= end) read->buffer->last_position = (uint32_t)i + 1;
    }
    for (size_t i = begin; i < end; i++) {
        BeamState before = {.finished = UINT64_MAX, .live_bytes = orderer->live_bytes[i]},
                  after = run_task(orderer, orderer->tasks.items[i], before, i + 1);
        orderer->live_bytes[i + 1] = after.live_bytes;
        orderer->peak_bytes[i] = after.peak_bytes;
        peak_bytes = MAX(peak_bytes, after.peak_bytes);
    }
    return peak_bytes;
}

// Makes `order` the current order, and returns its peak.
static int64_t load_order(Orderer *orderer, Task *const *order) {
    memmove(orderer->tasks.items, order, orderer->tasks.count * sizeof(Task *));
    return simulate_range(orderer, 0, orderer->tasks.count);
}

static int compare_states(const void *left, const void *right) {
    const BeamState *a = left, *b = right;
    if (a->live_bytes != b->live_bytes) return COMPARE(a->live_bytes, b->live_bytes);
    if (a->finished != b->finished) return COMPARE(a->finished, b->finished);
    if (a->peak_bytes != b->peak_bytes) return COMPARE(a->peak_bytes, b->peak_bytes);
    return COMPARE(b->task_index, a->task_index);
}

// Appends the successors of `state` whose peak is below `limit`.
static void expand_state(Orderer *orderer, const BeamState *state, const uint64_t *predecessors,
                         int64_t limit) {
    size_t first_successor = orderer->successors.count;
    for (uint32_t i = 0; i < orderer->end - orderer->begin; i++) {
        if (state->finished >> i & 1 || predecessors[i] & ~state->finished) continue;
        const Task *task = orderer->tasks.items[orderer->begin + i];
        BeamState next = *state;
        next.finished |= UINT64_C(1) << i;
        next.parent = state;
        next.task_index = i;
        next = run_task(orderer, task, next, orderer->end);
        orderer->step_budget -= (int64_t)(1 + task->reads.count + task->outputs.count);
        if (next.peak_bytes >= limit) continue;
        // Running a task that raises neither figure is never worse than delaying it.
        bool is_dominant = next.live_bytes <= state->live_bytes && next.peak_bytes == state->peak_bytes;
        if (is_dominant) orderer->successors.count = first_successor;
        PUSH(orderer->arena, orderer->successors, next);
        if (is_dominant) return;
    }
}

// Fills `predecessors`, by task of the window, and the readers of its buffers.
static void index_window(Orderer *orderer, uint64_t *predecessors) {
    Task **window = orderer->tasks.items + orderer->begin;
    size_t count = orderer->end - orderer->begin;
    for (size_t i = 0; i < count; i++)
        EACH (read, window[i]->reads) read->buffer->window_readers = 0;
    for (size_t i = 0; i < count; i++) {
        EACH (read, window[i]->reads) read->buffer->window_readers |= UINT64_C(1) << i;
        EACH (predecessor, window[i]->predecessors)
            if ((*predecessor)->position >= orderer->begin)
                predecessors[i] |= UINT64_C(1) << ((*predecessor)->position - orderer->begin);
    }
}

// Returns the last state of an order of the window whose peak is below `limit`, or nullptr.
static const BeamState *search_window(Orderer *orderer, int64_t limit) {
    uint64_t predecessors[MAX_WINDOW_TASKS] = {};
    index_window(orderer, predecessors);
    BeamState *beam = orderer->states;
    *beam = (BeamState){.live_bytes = orderer->live_bytes[orderer->begin]};
    size_t state_count = 1;
    for (size_t position = orderer->begin; position < orderer->end; position++) {
        cancellation_check();
        orderer->successors.count = 0;
        for (size_t i = 0; i < state_count; i++) expand_state(orderer, &beam[i], predecessors, limit);
        if (!orderer->successors.count || orderer->step_budget <= 0) return nullptr;
        qsort(orderer->successors.items, orderer->successors.count, sizeof(BeamState), compare_states);
        beam += orderer->beam_width;
        state_count = 0;
        EACH (successor, orderer->successors)
            if (!state_count ||
                (state_count < orderer->beam_width && successor->finished != beam[state_count - 1].finished))
                beam[state_count++] = *successor;
    }
    return beam;
}

// Reorders `task_count` tasks around `position` so that their peak is lower. Returns false if it finds no
// way.
static bool improve_window(Orderer *orderer, size_t position, size_t task_count) {
    orderer->begin = position - MIN(position, task_count / 2);
    orderer->end = MIN(orderer->begin + task_count, orderer->tasks.count);
    int64_t limit = 0;
    for (size_t i = orderer->begin; i < orderer->end; i++) limit = MAX(limit, orderer->peak_bytes[i]);
    const BeamState *state = search_window(orderer, limit);
    MATCH(state);
    Task *old_order[MAX_WINDOW_TASKS];
    memcpy(old_order, orderer->tasks.items + orderer->begin,
           (orderer->end - orderer->begin) * sizeof(Task *));
    for (size_t i = orderer->end; state->parent; state = state->parent)
        orderer->tasks.items[--i] = old_order[state->task_index];
    simulate_range(orderer, orderer->begin, orderer->end);
    return true;
}

// Lowers each position that is at `peak_bytes`, and where possible those close to it, which saves rounds.
static bool improve_peaks(Orderer *orderer, int64_t peak_bytes) {
    size_t next_optional = 0;
    for (size_t i = 0; i < orderer->tasks.count; i++) {
        if (orderer->peak_bytes[i] == peak_bytes) {
            MATCH(improve_window(orderer, i, MAX_WINDOW_TASKS) ||
                  improve_window(orderer, i, SMALL_WINDOW_TASKS));
            next_optional = i + SMALL_WINDOW_TASKS;
        } else if (orderer->peak_bytes[i] > peak_bytes - peak_bytes / 16 && i >= next_optional) {
            (void)improve_window(orderer, i, MAX_WINDOW_TASKS);
            next_optional = i + SMALL_WINDOW_TASKS;
        }
    }
    return true;
}

// Improves `best_order`, which it leaves as the current order, and returns its peak.
static int64_t refine_order(Orderer *orderer, Task **best_order, size_t beam_width) {
    orderer->beam_width = beam_width;
    orderer->states = arena_alloc_raw(orderer->arena, (MIN(orderer->tasks.count, MAX_WINDOW_TASKS) + 1) *
                                                          beam_width * sizeof(BeamState));
    orderer->step_budget =
        (int64_t)beam_width * (BASE_STEPS + STEPS_PER_TASK * (int64_t)orderer->tasks.count);
    int64_t peak_bytes = load_order(orderer, best_order);
    for (size_t round = 0; round < MAX_ROUNDS && improve_peaks(orderer, peak_bytes); round++) {
        int64_t new_peak_bytes = simulate_range(orderer, 0, orderer->tasks.count);
        if (new_peak_bytes >= peak_bytes) break;
        peak_bytes = new_peak_bytes;
        memcpy(best_order, orderer->tasks.items, orderer->tasks.count * sizeof(Task *));
    }
    return load_order(orderer, best_order);
}

typedef struct {
    Task *task;
    double output_bytes;   // of the task
    double required_bytes; // to compute it from nothing, if its ancestors were a tree
} Subtree;

// The subtree that needs the most temporary memory comes first, as in Sethi and Ullman's algorithm.
static int compare_subtrees(const void *left, const void *right) {
    const Subtree *a = left, *b = right;
    double a_bytes = a->required_bytes - a->output_bytes, b_bytes = b->required_bytes - b->output_bytes;
    return a_bytes != b_bytes ? COMPARE(b_bytes, a_bytes) : COMPARE(a->task->position, b->task->position);
}

// Sorts the predecessors of each task into the order in which to compute them.
static void sort_predecessors(Tasks tasks, Arena *scratch) {
    Subtree *subtrees = NEW_ARRAY(scratch, Subtree, tasks.count);
    VEC(Subtree) children = {};
    EACH (entry, tasks) {
        Task *task = *entry;
        Subtree subtree = {.task = task};
        children.count = 0;
        EACH (output, task->outputs) subtree.output_bytes += (double)(*output)->bytes;
        EACH (predecessor, task->predecessors) PUSH(scratch, children, subtrees[(*predecessor)->position]);
        if (children.count > 1) qsort(children.items, children.count, sizeof(Subtree), compare_subtrees);
        double held_bytes = 0;
        for (size_t i = 0; i < children.count; i++) {
            task->predecessors.items[i] = children.items[i].task;
            subtree.required_bytes =
                MAX(subtree.required_bytes, held_bytes + children.items[i].required_bytes);
            held_bytes += children.items[i].output_bytes;
        }
        subtree.required_bytes = MAX(subtree.required_bytes, held_bytes + subtree.output_bytes);
        subtrees[task->position] = subtree;
    }
}

// Returns the postorder of a depth-first traversal from the tasks that have no successor.
static Task **list_depth_first(Tasks tasks, Arena *scratch) {
    sort_predecessors(tasks, scratch);
    bool *has_successor = NEW_ARRAY(scratch, bool, tasks.count);
    size_t *visited_counts = NEW_ARRAY(scratch, size_t, tasks.count); // above the edge count once listed
    EACH (task, tasks)
        EACH (predecessor, (*task)->predecessors) has_successor[(*predecessor)->position] = true;
    Tasks order = {}, stack = {};
    EACH (sink, tasks) {
        if (!has_successor[(*sink)->position]) PUSH(scratch, stack, *sink);
        while (stack.count) {
            Task *task = LAST(stack);
            size_t index = visited_counts[task->position]++;
            if (index == task->predecessors.count)
                PUSH(scratch, order, POP(stack));
            else if (!visited_counts[task->predecessors.items[index]->position])
                PUSH(scratch, stack, task->predecessors.items[index]);
        }
    }
    return order.items;
}

static int64_t compute_static_peak(Orderer *orderer, Task *const *order) {
    orderer->is_static_only = true;
    int64_t peak_bytes = load_order(orderer, order);
    orderer->is_static_only = false;
    return peak_bytes;
}

bool peak_order_minimise(Tasks tasks, int64_t capacity, Arena *scratch) {
    MATCH(tasks.count > 2);
    Orderer orderer = {.arena = scratch,
                       .tasks = {.items = NEW_ARRAY(scratch, Task *, tasks.count), .count = tasks.count},
                       .live_bytes = NEW_ARRAY(scratch, int64_t, tasks.count + 1),
                       .peak_bytes = NEW_ARRAY(scratch, int64_t, tasks.count)};
    int64_t old_static_bytes = compute_static_peak(&orderer, tasks.items),
            old_bytes = load_order(&orderer, tasks.items);
    Task **order = list_depth_first(tasks, scratch);
    if (load_order(&orderer, order) >= old_bytes) memcpy(order, tasks.items, tasks.count * sizeof(Task *));
    bool is_better = refine_order(&orderer, order, BEAM_WIDTH) < old_bytes;
    if (!is_better || compute_static_peak(&orderer, order) > old_static_bytes)
        memcpy(order, tasks.items, tasks.count * sizeof(Task *));
    if (compute_static_peak(&orderer, order) > capacity) {
        orderer.is_static_only = true;
        refine_order(&orderer, order, WIDE_BEAM_WIDTH);
    }
    MATCH(memcmp(tasks.items, order, tasks.count * sizeof(Task *)));
    memcpy(tasks.items, order, tasks.count * sizeof(Task *));
    return true;
}
