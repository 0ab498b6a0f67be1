// Runs the stages: counts signals, chooses among the ready instructions, and binds the inputs and outputs.
#include "executor/executor.h"

#include "base/clock.h"
#include "executor/step.h"

#include <inttypes.h>

constexpr char POISON_BYTE = 0x7f;

static const char *const stage_names[STAGE_COUNT] = {"Init", "Main", "DeInit"};

// Takes the reference to `value`.
static void set_slot(Executor *executor, int64_t slot, SlotValue *value) {
    if (slot != NO_SLOT) {
        SlotValue *previous = executor->slots[slot];
        executor->slots[slot] = value;
        value = previous;
    }
    slot_value_release(value);
}

static bool has_precedence(const Executor *executor, int64_t a, int64_t b) {
    const ProgramInstruction *instructions = executor->program->instructions.items;
    return instructions[a].priority != instructions[b].priority
               ? instructions[a].priority < instructions[b].priority
               : a < b;
}

static void push_ready(Executor *executor, int64_t instruction) {
    PUSH(executor->arena, executor->ready, instruction);
    int64_t *heap = executor->ready.items;
    size_t index = executor->ready.count - 1;
    for (; !executor->options.is_random && index &&
           has_precedence(executor, instruction, heap[(index - 1) / 2]);
         index = (index - 1) / 2)
        heap[index] = heap[(index - 1) / 2];
    heap[index] = instruction;
}

static int64_t pop_by_priority(Executor *executor) {
    int64_t *heap = executor->ready.items, first = heap[0], last = POP(executor->ready);
    size_t index = 0, count = executor->ready.count;
    for (size_t child; (child = 2 * index + 1) < count; index = child) {
        child += child + 1 < count && has_precedence(executor, heap[child + 1], heap[child]);
        if (!has_precedence(executor, heap[child], last)) break;
        heap[index] = heap[child];
    }
    heap[index] = last;
    return first;
}

// Moves a random instruction, of those from index `start`, to the end of the ready list.
static void move_random_to_end(Executor *executor, size_t start, size_t end) {
    int64_t *ready = executor->ready.items, last = ready[end - 1];
    size_t index = start + random_generator_choose_index(&executor->random, end - start);
    ready[end - 1] = ready[index];
    ready[index] = last;
}

// A depth-first order, which takes the newest instruction, lets one chain run far ahead of the others.
static int64_t pop_randomly(Executor *executor, size_t new_count, bool is_depth_first) {
    size_t count = executor->ready.count;
    for (size_t end = count; is_depth_first && end > count - new_count; end--)
        move_random_to_end(executor, count - new_count, end);
    if (!is_depth_first) move_random_to_end(executor, 0, count);
    return POP(executor->ready);
}

static bool signal_watchers(const Step *step) {
    Executor *executor = step->executor;
    const ProgramInstruction *instruction = step->instruction;
    bool is_switch = instruction->opcode == PB_SwitchNotify || instruction->opcode == PB_CondSwitchNotify;
    int64_t branch = 0, last_branch = (int64_t)instruction->watchers.count - 1;
    TRY(!is_switch || step_read_integer(step, 0, &branch));
    branch = !instruction->is_indexed ? !branch : branch < 0 ? last_branch : MIN(branch, last_branch);
    EACH (index, instruction->watchers) {
        const ProgramInstruction *watcher = &executor->program->instructions.items[*index];
        if (is_switch && watcher->branch != branch) continue;
        executor->waiting_count += !executor->signal_counts[*index]++;
        if (executor->signal_counts[*index] != watcher->indegree) continue;
        executor->signal_counts[*index] = 0;
        executor->waiting_count--;
        push_ready(executor, *index);
    }
    return true;
}

static bool execute_instruction(Executor *executor, const ProgramInstruction *instruction, Error *error) {
    size_t operand_count = instruction->operands.count, result_count = instruction->results.count;
    SlotValue **values = NEW_ARRAY(executor->scratch, SlotValue *, operand_count + result_count);
    Step step = {.executor = executor,
                 .instruction = instruction,
                 .operands = values,
                 .results = values + operand_count,
                 .scratch = executor->scratch,
                 .error = error};
    for (size_t i = 0; i < operand_count; i++) {
        int64_t slot = instruction->operands.items[i];
        values[i] = slot == NO_SLOT ? nullptr : executor->slots[slot];
        if (slot != NO_SLOT && !values[i])
            return fail(error, ERROR_UNPROCESSABLE, "the kernel runs before its operand %zu is available", i);
    }
    executor->sequence++;
    bool has_succeeded = step_execute(&step) && signal_watchers(&step);
    for (size_t i = 0; i < result_count; i++)
        set_slot(executor, instruction->results.items[i], step.results[i]);
    return has_succeeded;
}

// The failure of a stream is reported in preference, since the host's may be its consequence.
static bool fail_at_instruction(Executor *executor, const ProgramInstruction *instruction, Error *error) {
    error_add_prefix(error, "\"%s\"", instruction->name);
    if (instruction->opcode == PB_CopyD2H || instruction->opcode == PB_SyncStream)
        TRY(streams_synchronize(executor->streams, 0, error));
    return false;
}

static bool run_instructions(Executor *executor, PlanStage stage, Error *error) {
    const Program *program = executor->program;
    bool is_random = executor->options.is_random,
         is_depth_first = is_random && random_generator_choose_index(&executor->random, 2);
    EACH (index, program->start[stage]) push_ready(executor, *index);
    for (size_t old_count = 0; executor->ready.count;) {
        int64_t index = is_random ? pop_randomly(executor, executor->ready.count - old_count, is_depth_first)
                                  : pop_by_priority(executor);
        const ProgramInstruction *instruction = &program->instructions.items[index];
        old_count = executor->ready.count;
        TRY(execute_instruction(executor, instruction, error) ||
            fail_at_instruction(executor, instruction, error));
        arena_clear(executor->scratch);
        streams_advance_randomly(executor->streams);
    }
    for (size_t i = 0; executor->waiting_count && i < program->instructions.count; i++)
        if (executor->signal_counts[i])
            return fail(error, ERROR_UNPROCESSABLE,
                        "\"%s\" has %" PRId64 " of its %" PRId64 " signals at the end of %s",
                        program->instructions.items[i].name, executor->signal_counts[i],
                        program->instructions.items[i].indegree, stage_names[stage]);
    return true;
}

static void record_stage(const Executor *executor, PlanStage stage, double start_ms) {
    timeline_add_slice(executor->options.timeline, (TimelineSlice){.name = stage_names[stage],
                                                                   .category = "stage",
                                                                   .rank = executor->options.rank,
                                                                   .track = TIMELINE_HOST_TRACK,
                                                                   .sequence = executor->sequence,
                                                                   .start_ms = start_ms});
}

static bool check_leaks(const Executor *executor, PlanStage stage, int64_t expected_count, Error *error) {
    return executor->acquired_count == expected_count ||
           fail(error, ERROR_UNPROCESSABLE,
                "%" PRId64 " buffers and operators are unreleased after %s; expected %" PRId64,
                executor->acquired_count, stage_names[stage], expected_count);
}

static SlotValue *borrow_host_value(const Layout *layout, char *data) {
    return slot_value_new((SlotValue){
        .kind = SLOT_HOST, .dtype = layout->dtype, .data = data, .size = (size_t)layout_count_bytes(layout)});
}

static bool bind_constants(Executor *executor, Error *error) {
    EACH (feed, executor->program->feeds) {
        const char *const *name =
            STRINGS("session", "weights", "model_description", "streams", "allocator", "events", "notifies");
        while (*name && !string_equal(*name, feed->name)) name++;
        if (!*name)
            return fail(error, ERROR_UNPROCESSABLE, "the plan needs the weight \"%s\", which its graph lacks",
                        feed->name);
        set_slot(executor, feed->slot, slot_value_new((SlotValue){.kind = SLOT_FEED}));
    }
    EACH (constant, executor->program->constants) {
        Layout layout = layout_from_type(constant->value.type);
        if (layout_count_bytes(&layout) < 0)
            return fail(error, ERROR_UNPROCESSABLE, "the shape %s has no valid size in bytes",
                        layout_format(executor->scratch, &layout));
        set_slot(executor, constant->slot,
                 constant->is_shape ? slot_value_new_shape(&layout)
                                    : borrow_host_value(&layout, constant->value.data));
    }
    return true;
}

static void release_executor(void *context) {
    Executor *executor = context;
    for (int64_t slot = 0; slot < executor->program->slot_count; slot++) set_slot(executor, slot, nullptr);
    if (executor->workspace) executor->backend->free_memory(executor->backend, executor->workspace);
}

static void clear_events(Executor *executor) {
    for (int64_t event = 0; event < executor->program->event_count; event++)
        executor->events[event].task_count = NOT_SENT;
}

bool executor_open(Arena *arena, const Program *program, Backend *backend, ExecutorOptions options,
                   Executor **result, Error *error) {
    double start_ms = clock_get_ms();
    Executor *executor = *result = NEW(arena, Executor);
    *executor = (Executor){
        .program = program,
        .backend = backend,
        .options = options,
        .arena = arena,
        .scratch = arena_new_child(arena),
        .slots = NEW_ARRAY(arena, SlotValue *, program->slot_count),
        .signal_counts = NEW_ARRAY(arena, int64_t, program->instructions.count),
        .events = NEW_ARRAY(arena, StreamPosition, program->event_count),
        .poison = options.is_random ? memset(arena_alloc_raw(arena, POISON_SIZE), POISON_BYTE, POISON_SIZE)
                                    : nullptr,
        .random = random_generator_new(options.seed + ((uint64_t)options.rank << 32))};
    // The streams are created last, so that they stop before the memory that they use is released.
    arena_defer(arena, release_executor, executor);
    executor->streams =
        streams_new(arena, (size_t)program->stream_count, options.is_random ? &executor->random : nullptr);
    executor->workspace = backend->allocate_memory(backend, (size_t)program->workspace_bytes);
    if (!executor->workspace)
        return fail(error, ERROR_TOO_LARGE, "cannot allocate the arena of %" PRId64 " bytes",
                    program->workspace_bytes);
    slot_value_poison_memory(backend, executor->workspace, (size_t)program->workspace_bytes,
                             executor->poison);
    clear_events(executor);
    TRY(bind_constants(executor, error) && run_instructions(executor, STAGE_INIT, error));
    record_stage(executor, STAGE_INIT, start_ms);
    return true;
}

typedef struct {
    Executor *executor;
    Arena *arena;   // receives the outputs
    Arena *scratch; // lives until the streams are idle
    RuntimeValues inputs, outputs;
} Inference;

// The plan's static shapes and offsets rely on the declared sizes.
static bool check_input(Arena *arena, const ProgramPort *port, const Layout *layout, Error *error) {
    const Type *declared = port->type && port->type->kind == TYPE_OPTIONAL ? port->type->element : port->type;
    if (!declared || declared->kind != TYPE_TENSOR) return true;
    if (layout_is_tensor(layout) && (!declared->dtype || declared->dtype == layout->dtype) &&
        host_tensor_has_declared_shape(layout->types, declared))
        return true;
    return fail(error, ERROR_INVALID, "the input \"%s\" is %s; expected %s", port->name,
                layout_format(arena, layout), host_tensor_format_type(arena, declared));
}

static bool find_input(const Inference *inference, const ProgramPort *port, const RuntimeValue *value,
                       Layout *layout, char **data, Error *error) {
    Arena *scratch = inference->scratch;
    const Executor *executor = inference->executor;
    if (string_equal(port->name, executor->program->rank_input)) {
        *layout = layout_from_type(type_from_sizes(scratch, DT_INT64, 0, &(int64_t){}));
        *data = CLONE(scratch, &executor->options.rank, 1);
    } else if (value) {
        const Type *element = port->type;
        while (element && element->element) element = element->element;
        *layout = layout_from_runtime_value(scratch, value, element ? element->dtype : DT_UNDEFINED);
        bool is_contiguous = layout_is_tensor(layout) && layout->dtype != DT_STRING;
        *data = is_contiguous ? (char *)value->tensors.items->data.data
                              : arena_alloc_raw(scratch, (size_t)layout_count_bytes(layout));
        if (!is_contiguous) layout_write_runtime_value(value, *data);
    } else if (port->value.type) {
        *layout = layout_from_type(port->value.type);
        *data = port->value.data;
    } else {
        return fail(error, ERROR_INVALID, "the input \"%s\" (%s) is missing; add it to the file of --inputs",
                    port->name, host_tensor_format_type(scratch, port->type));
    }
    return check_input(scratch, port, layout, error);
}

static bool bind_inputs(const Inference *inference, Error *error) {
    Executor *executor = inference->executor;
    Backend *backend = executor->backend;
    HashMap by_name = hash_map_new(inference->scratch);
    EACH (input, inference->inputs)
        hash_map_get_or_add(&by_name, bytes_from_string(input->name))->value = input;
    EACH (port, executor->program->inputs) {
        Layout layout;
        char *data;
        TRY(find_input(inference, port, hash_map_get(&by_name, bytes_from_string(port->name)), &layout, &data,
                       error));
        size_t size = (size_t)layout_count_bytes(&layout);
        SlotValue *parts[] = {
            slot_value_new_shape(&layout),
            port->is_on_host
                ? borrow_host_value(&layout, data)
                : slot_value_new((SlotValue){.kind = SLOT_ADDRESS,
                                             .memory_kind = MEMORY_MAPPED,
                                             .backend = backend,
                                             .data = backend->map_memory(backend, (Bytes){data, size}),
                                             .size = size})};
        set_slot(executor, port->slot,
                 slot_value_new((SlotValue){.kind = SLOT_TENSOR, .child_count = 2, .children = parts}));
        for (size_t i = 0; i < COUNT_OF(parts); i++) slot_value_release(parts[i]);
    }
    return true;
}

static bool read_output(const Inference *inference, const SlotValue *tensor, RuntimeValue *output,
                        Error *error) {
    Arena *arena = inference->arena;
    Backend *backend = inference->executor->backend;
    if (!tensor || tensor->kind != SLOT_TENSOR)
        return fail(error, ERROR_UNPROCESSABLE, "the plan does not build the output \"%s\"", output->name);
    const SlotValue *shape = tensor->children[0];
    char *source, *data = arena_alloc_raw(arena, shape->size);
    TRY(slot_value_get_memory(tensor->children[1], shape->size, inference->executor->poison, &source, error));
    if (shape->size) backend->copy_memory(backend, COPY_TO_HOST, data, source, shape->size);
    Layout layout = layout_copy(arena, &shape->layout);
    const char *name = output->name;
    *output = layout_to_runtime_value(arena, &layout, data);
    output->name = name;
    return true;
}

static bool read_outputs(const Inference *inference, Error *error) {
    const Executor *executor = inference->executor;
    HashMap by_name = hash_map_new(inference->scratch);
    EACH (port, executor->program->outputs)
        hash_map_get_or_add(&by_name, bytes_from_string(port->name))->value = executor->slots[port->slot];
    EACH (output, inference->outputs)
        TRY(read_output(inference, hash_map_get(&by_name, bytes_from_string(output->name)), output, error));
    return true;
}

// The outputs are read when stream 0 has finished, as the format specifies, whatever the other streams do.
static bool run_inference(void *context, Error *error) {
    Inference *inference = context;
    Executor *executor = inference->executor;
    int64_t acquired_count = executor->acquired_count;
    inference->scratch = arena_new();
    return bind_inputs(inference, error) && run_instructions(executor, STAGE_MAIN, error) &&
           streams_synchronize(executor->streams, 0, error) && read_outputs(inference, error) &&
           streams_synchronize_all(executor->streams, error) &&
           check_leaks(executor, STAGE_MAIN, acquired_count, error);
}

// Restores the state after Init, so that no run can read a value of the previous one.
static void reset_main(Executor *executor, int64_t acquired_count) {
    const Program *program = executor->program;
    streams_reset(executor->streams);
    EACH (instruction, program->instructions)
        EACH (slot, instruction->results)
            if (instruction->stage == STAGE_MAIN) set_slot(executor, *slot, nullptr);
    EACH (port, program->inputs) set_slot(executor, port->slot, nullptr);
    if (executor->waiting_count)
        memset(executor->signal_counts, 0, program->instructions.count * sizeof *executor->signal_counts);
    executor->waiting_count = executor->ready.count = 0;
    executor->acquired_count = acquired_count;
    clear_events(executor);
}

bool executor_run_main(Arena *arena, Executor *executor, RuntimeValues inputs, RuntimeValues outputs,
                       Error *error) {
    double start_ms = clock_get_ms();
    int64_t acquired_count = executor->acquired_count;
    Inference inference = {.executor = executor, .arena = arena, .inputs = inputs, .outputs = outputs};
    bool has_succeeded = error_try(run_inference, &inference, error);
    reset_main(executor, acquired_count);
    arena_free(inference.scratch);
    if (has_succeeded) record_stage(executor, STAGE_MAIN, start_ms);
    return has_succeeded;
}

bool executor_close(Executor *executor, Error *error) {
    double start_ms = clock_get_ms();
    TRY(run_instructions(executor, STAGE_DEINIT, error) && streams_synchronize_all(executor->streams, error));
    record_stage(executor, STAGE_DEINIT, start_ms);
    return check_leaks(executor, STAGE_DEINIT, 0, error);
}
