// The instructions that allocate, release and copy memory, and that take tensors apart and build them.
#include "executor/step.h"

#include <inttypes.h>

static bool split_tensor(const Step *step) {
    for (int i = 0; i < 2; i++) step->results[i] = slot_value_retain(step->operands[0]->children[i]);
    return true;
}

static bool build_tensor(const Step *step) {
    step->results[0] =
        slot_value_new((SlotValue){.kind = SLOT_TENSOR, .child_count = 2, .children = step->operands});
    return true;
}

static bool compute_size(const Step *step) {
    step->results[0] = slot_value_new((SlotValue){.kind = SLOT_SIZE, .size = step->operands[0]->size});
    return true;
}

static SlotValue *make_address(const Step *step, MemoryKind kind, char *data, size_t size) {
    return slot_value_new((SlotValue){.kind = SLOT_ADDRESS,
                                      .memory_kind = kind,
                                      .backend = step->executor->backend,
                                      .data = data,
                                      .size = size});
}

static bool load_weight(const Step *step) {
    Backend *backend = step->executor->backend;
    SlotValue *value = step->operands[1];
    // The mapping refers to the value, which is therefore its child.
    SlotValue weight = {.kind = SLOT_ADDRESS,
                        .memory_kind = MEMORY_MAPPED,
                        .backend = backend,
                        .data = backend->map_memory(backend, (Bytes){value->data, value->size}),
                        .size = value->size,
                        .child_count = 1,
                        .children = &value};
    step->results[0] = step_acquire_resource(step, slot_value_new(weight));
    return true;
}

static bool allocate_output(const Step *step) {
    step->results[0] = make_address(step, MEMORY_DYNAMIC, nullptr, step->operands[0]->size);
    return true;
}

static bool allocate_buffer(const Step *step) {
    const Executor *executor = step->executor;
    int64_t offset = step->instruction->offset, bytes = step->instruction->bytes,
            size = (int64_t)step->operands[1]->size;
    if (bytes >= 0 && bytes != size)
        return fail(step->error, ERROR_UNPROCESSABLE, "the size is %" PRId64 ", but \"bytes\" is %" PRId64,
                    size, bytes);
    if (offset >= 0 && size > executor->program->workspace_bytes - offset)
        return fail(step->error, ERROR_UNPROCESSABLE,
                    "%" PRId64 " bytes at offset %" PRId64 " exceed the arena of %" PRId64 " bytes", size,
                    offset, executor->program->workspace_bytes);
    step->results[0] = step_acquire_resource(
        step, offset < 0 ? make_address(step, MEMORY_DYNAMIC, nullptr, (size_t)size)
                         : make_address(step, MEMORY_BORROWED, executor->workspace + offset, (size_t)size));
    return true;
}

static bool free_dynamic_memory(const Step *step) {
    SlotValue *value = step->operands[0];
    if (value->kind == SLOT_ADDRESS) slot_value_free_memory(value);
    for (; value->kind == SLOT_SLICES && value->number; value = value->children[0])
        if (value->children[2]->memory_kind == MEMORY_DYNAMIC) slot_value_free_memory(value->children[2]);
    return true;
}

static bool free_buffer(const Step *step) {
    SlotValue *value = step->operands[0];
    if (!value) return fail(step->error, ERROR_UNPROCESSABLE, "operand 0 is omitted; expected an address");
    bool is_list = value->kind == SLOT_SLICES;
    TRY(is_list || (step_check_operand(step, 0, SLOT_ADDRESS) && step_release_resource(step, value)));
    for (const SlotValue *list = value; is_list && list->number; list = list->children[0])
        TRY(step_release_resource(step, list->children[2]));
    if (is_list || value->memory_kind == MEMORY_DYNAMIC)
        step_enqueue(step, (size_t)MAX(step->instruction->stream, 0), free_dynamic_memory,
                     (StreamPosition){});
    return true;
}

static bool copy_bytes(const Step *step, CopyDirection direction, SlotValue *target, SlotValue *source,
                       size_t size) {
    char *to, *from;
    TRY(step_get_memory(step, source, size, &from) && step_get_memory(step, target, size, &to));
    if (size && to != from)
        step->executor->backend->copy_memory(step->executor->backend, direction, to, from, size);
    return true;
}

static bool copy_to_device(const Step *step) {
    return copy_bytes(step, COPY_TO_DEVICE, step->operands[2], step->operands[1], step->operands[1]->size);
}

static bool copy_on_device(const Step *step) {
    return copy_bytes(step, COPY_ON_DEVICE, step->operands[3], step->operands[2], step->operands[1]->size);
}

static bool copy_to_host(const Step *step) {
    const SlotValue *shape = step->operands[1];
    TRY(streams_synchronize(step->executor->streams, (size_t)step->operands[0]->number, step->error));
    step->results[0] = slot_value_new_host(shape->layout.dtype, shape->size);
    return copy_bytes(step, COPY_TO_HOST, step->results[0], step->operands[2], shape->size);
}

const StepKind step_memory_kinds[OP_COUNT] = {
    [PB_SplitTensor] = {"t", 2, split_tensor},
    [PB_BuildTensor] = {"sa", 1, build_tensor},
    [PB_CalcSize] = {"s", 1, compute_size},
    [PB_LoadWeight] = {"fv", 1, load_weight},
    [PB_OutputBuffer] = {"n", 1, allocate_output},
    [PB_Alloc] = {"fn", 1, allocate_buffer},
    [PB_Free] = {"?", 0, free_buffer},
    [PB_CopyH2D] = {"qva", 0, nullptr, copy_to_device},
    [PB_CopyD2D] = {"qnaa", 0, nullptr, copy_on_device},
    [PB_CopyD2H] = {"qsa", 1, copy_to_host},
};
