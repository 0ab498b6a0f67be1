// Dispatches instructions, and implements those that only synchronise or move values between slots.
#include "executor/step.h"

#include "base/clock.h"
#include "ir/schema/schema.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    StreamTask task;
    Executor *executor;
    const ProgramInstruction *instruction;
    StepFunction *function;
    int64_t stream, sequence;
    SlotValue *operands[];
} QueuedStep;

static const char *get_kind_name(SlotKind kind) {
    switch (kind) {
    case SLOT_FEED: return "a feed";
    case SLOT_STREAM: return "a stream";
    case SLOT_OPERATOR: return "an operator";
    case SLOT_TILING: return "a tiling";
    case SLOT_SHAPE: return "a shape";
    case SLOT_SIZE: return "a size";
    case SLOT_HOST: return "a value on the host";
    case SLOT_ADDRESS: return "an address";
    case SLOT_TENSOR: return "a tensor";
    default: return "a list of slices";
    }
}

bool step_check_operand(const Step *step, size_t index, char letter) {
    if (index >= step->instruction->operands.count)
        return fail(step->error, ERROR_UNPROCESSABLE, "operand %zu is missing", index);
    const SlotValue *operand = step->operands[index];
    SlotKind kind = (SlotKind)tolower(letter);
    if (letter == '?' || (operand ? operand->kind == kind : isupper(letter))) return true;
    return fail(step->error, ERROR_UNPROCESSABLE, "operand %zu is %s; expected %s", index,
                operand ? get_kind_name(operand->kind) : "omitted", get_kind_name(kind));
}

static void record_slice(const Executor *executor, const ProgramInstruction *instruction, int64_t track,
                         int64_t sequence, double start_ms) {
    timeline_add_slice(executor->options.timeline,
                       (TimelineSlice){.name = instruction->node,
                                       .category = schema_get_signature(instruction->opcode)->name,
                                       .op = instruction->op,
                                       .rank = executor->options.rank,
                                       .track = track,
                                       .sequence = sequence,
                                       .start_ms = start_ms});
}

static bool run_queued_step(StreamTask *task, Arena *scratch, Error *error) {
    QueuedStep *queued = (QueuedStep *)task;
    const ProgramInstruction *instruction = queued->instruction;
    bool is_traced = queued->executor->options.timeline && instruction->opcode != PB_Free;
    double start_ms = is_traced ? clock_get_ms() : 0;
    TRY(queued->function(&(Step){.executor = queued->executor,
                                 .instruction = instruction,
                                 .operands = queued->operands,
                                 .scratch = scratch,
                                 .error = error}) ||
        fail_with_context(error, "\"%s\"", instruction->name));
    if (is_traced) record_slice(queued->executor, instruction, queued->stream, queued->sequence, start_ms);
    return true;
}

static void release_queued_step(StreamTask *task) {
    QueuedStep *queued = (QueuedStep *)task;
    for (size_t i = 0; i < queued->instruction->operands.count; i++) slot_value_release(queued->operands[i]);
    free(queued);
}

void step_enqueue(const Step *step, size_t stream, StepFunction *function, StreamPosition dependency) {
    size_t operand_count = step->instruction->operands.count;
    QueuedStep *queued = arena_check_allocation(malloc(sizeof *queued + operand_count * sizeof(SlotValue *)));
    *queued = (QueuedStep){.task = {.run = function ? run_queued_step : nullptr,
                                    .release = release_queued_step,
                                    .dependency = dependency},
                           .executor = step->executor,
                           .instruction = step->instruction,
                           .function = function,
                           .stream = (int64_t)stream,
                           .sequence = step->executor->sequence};
    for (size_t i = 0; i < operand_count; i++) queued->operands[i] = slot_value_retain(step->operands[i]);
    streams_enqueue_task(step->executor->streams, stream, &queued->task);
}

bool step_get_memory(const Step *step, SlotValue *value, size_t size, char **data) {
    return slot_value_get_memory(value, size, step->executor->poison, data, step->error);
}

bool step_set_shape(const Step *step, size_t index, const Layout *layout) {
    if (layout_count_bytes(layout) < 0)
        return fail(step->error, ERROR_UNPROCESSABLE, "the shape %s has no valid size in bytes",
                    layout_format(step->scratch, layout));
    step->results[index] = slot_value_new_shape(layout);
    return true;
}

bool step_read_integer(const Step *step, size_t index, int64_t *integer) {
    const SlotValue *value = step->operands[index];
    if (!dtype_is_numeric(value->dtype) || !value->size)
        return fail(step->error, ERROR_UNPROCESSABLE, "operand %zu is empty or not numeric", index);
    *integer = dtype_is_float(value->dtype) ? element_get_double(value->dtype, value->data, 0) != 0
                                            : element_get_integer(value->dtype, value->data, 0);
    return true;
}

SlotValue *step_acquire_resource(const Step *step, SlotValue *resource) {
    resource->is_acquired = true;
    step->executor->acquired_count++;
    return resource;
}

bool step_release_resource(const Step *step, SlotValue *resource) {
    if (!resource->is_acquired)
        return fail(step->error, ERROR_UNPROCESSABLE, "%s is released twice, or is not the plan's to release",
                    get_kind_name(resource->kind));
    resource->is_acquired = false;
    step->executor->acquired_count--;
    return true;
}

static bool forward_operands(const Step *step) {
    for (size_t i = 0; i < MIN(step->instruction->operands.count, step->instruction->results.count); i++)
        step->results[i] = slot_value_retain(step->operands[i]);
    return true;
}

static bool select_stream(const Step *step) {
    if (step->instruction->stream < 0) return fail(step->error, ERROR_UNPROCESSABLE, "\"stream\" is null");
    step->results[0] = slot_value_new((SlotValue){.kind = SLOT_STREAM, .number = step->instruction->stream});
    return true;
}

static bool synchronize_stream(const Step *step) {
    return streams_synchronize(step->executor->streams, (size_t)step->operands[0]->number, step->error);
}

static bool send_event(const Step *step) {
    step->executor->events[step->instruction->event] =
        streams_get_end(step->executor->streams, (size_t)step->operands[0]->number);
    return true;
}

static bool wait_for_event(const Step *step) {
    StreamPosition *send = &step->executor->events[step->instruction->event];
    if (send->task_count == NOT_SENT)
        return fail(step->error, ERROR_UNPROCESSABLE, "event %" PRId64 " is awaited before it is sent",
                    step->instruction->event);
    step_enqueue(step, (size_t)step->operands[0]->number, nullptr, *send);
    send->task_count = NOT_SENT;
    return true;
}

// executor.c chooses the watchers of a SwitchNotify. Dynamic memory has no pool for CleanStream to release.
static const StepKind control_kinds[OP_COUNT] = {
    [OP_NoOp] = {"*"},
    [PB_BranchPivot] = {"*"},
    [PB_WaitAnyone] = {"*"},
    [PB_Exit] = {"*"},
    [PB_SwitchNotify] = {"v*"},
    [PB_CondSwitchNotify] = {"v*"},
    [PB_Enter] = {"*", 0, forward_operands},
    [PB_BranchDone] = {"*", 0, forward_operands},
    [PB_AccessMemCrossStream] = {"?", 1, forward_operands},
    [PB_SelectStream] = {"f", 1, select_stream},
    [PB_SyncStream] = {"q", 0, synchronize_stream},
    [PB_CleanStream] = {"q"},
    [PB_SendEvent] = {"qf", 0, send_event},
    [PB_WaitEvent] = {"qf", 0, wait_for_event},
};

static const StepKind *find_step_kind(OpCode opcode) {
    static const StepKind *const tables[] = {control_kinds, step_memory_kinds, step_operator_kinds,
                                             step_slice_kinds};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        if (tables[i][opcode].signature) return &tables[i][opcode];
    return nullptr;
}

bool step_execute(const Step *step) {
    const ProgramInstruction *instruction = step->instruction;
    const StepKind *kind = find_step_kind(instruction->opcode);
    if (!kind) return fail(step->error, ERROR_UNPROCESSABLE, "the executor lacks this kernel");
    for (size_t i = 0; kind->signature[i] && kind->signature[i] != '*'; i++)
        TRY(step_check_operand(step, i, kind->signature[i]));
    if (instruction->results.count < (size_t)kind->result_count)
        return fail(step->error, ERROR_UNPROCESSABLE, "the kernel has %zu results; expected %d",
                    instruction->results.count, kind->result_count);
    bool is_traced = step->executor->options.timeline &&
                     (instruction->opcode == PB_InferShape || instruction->opcode == PB_HostCompute ||
                      instruction->opcode == PB_CopyD2H);
    double start_ms = is_traced ? clock_get_ms() : 0;
    TRY(!kind->run || kind->run(step));
    if (is_traced)
        record_slice(step->executor, instruction, TIMELINE_HOST_TRACK, step->executor->sequence, start_ms);
    if (kind->queued) step_enqueue(step, (size_t)step->operands[0]->number, kind->queued, (StreamPosition){});
    return true;
}
