// The instructions that pass an operator to the backend.
#include "executor/step.h"

// The operands of a Launch before its addresses: the stream, the operator, the tiling and the notifies.
constexpr size_t FIRST_ADDRESS = 4;

// An operator's value has its input count in `size`, and its output count in `number`.
static bool load_operator(const Step *step) {
    Backend *backend = step->executor->backend;
    const json_t *description = step->instruction->description;
    int64_t input_count = json_integer_value(json_get_field(description, "inputs")),
            output_count = json_integer_value(json_get_field(description, "outputs"));
    if ((uint64_t)input_count > MAX_NODES || (uint64_t)output_count > MAX_NODES)
        return fail(step->error, ERROR_UNPROCESSABLE, "\"inputs\" and \"outputs\" must be from 0 to %d",
                    MAX_NODES);
    step->results[0] = step_acquire_resource(
        step,
        slot_value_new((SlotValue){
            .kind = SLOT_OPERATOR, .backend = backend, .size = (size_t)input_count, .number = output_count}));
    return backend->load_operator(backend, description, &step->results[0]->handle, step->error);
}

// The backend unloads the operator when the streams no longer refer to it.
static bool unload_operator(const Step *step) {
    return step_release_resource(step, step->operands[0]);
}

// Checks the operands: an operator, its input shapes, its input values and, if requested, its output shapes.
static bool check_signature(const Step *step, bool has_output_shapes) {
    const SlotValue *operator = step->operands[0];
    size_t input_count = operator->size, output_count = (size_t)operator->number;
    if (!operator->is_acquired)
        return fail(step->error, ERROR_UNPROCESSABLE, "the operator has been unloaded");
    for (size_t i = 0; i < 2 * input_count + (has_output_shapes ? output_count : 0); i++)
        TRY(step_check_operand(step, 1 + i, i >= input_count && i < 2 * input_count ? 'V' : 'S'));
    return step->instruction->opcode == PB_Tiling || step->instruction->results.count == output_count ||
           fail(step->error, ERROR_UNPROCESSABLE, "the kernel has %zu results; expected %zu",
                step->instruction->results.count, output_count);
}

// Sets the data of `value` to `memory`, an address or a value on the host, unless either is omitted.
static bool bind_memory(const Step *step, const SlotValue *shape, SlotValue *memory, BackendValue *value) {
    if (!shape || !memory) return true;
    value->is_on_host = memory->kind == SLOT_HOST;
    return step_get_memory(step, memory, shape->size, &value->data);
}

// Fills `call` from `signature`, operands that check_signature() has accepted.
static bool prepare_call(const Step *step, SlotValue **signature, bool has_output_shapes, BackendCall *call) {
    size_t input_count = signature[0]->size, output_count = (size_t)signature[0]->number;
    SlotValue **shapes = signature + 1, **values = shapes + input_count,
              **output_shapes = values + input_count;
    BackendValue *ports = NEW_ARRAY(step->scratch, BackendValue, input_count + output_count);
    *call = (BackendCall){.operator = signature[0]->handle,
                          .inputs = ports,
                          .outputs = ports + input_count,
                          .input_count = input_count,
                          .output_count = output_count,
                          .scratch = step->scratch,
                          .error = step->error};
    for (size_t i = 0; i < input_count; i++) {
        if (shapes[i]) call->inputs[i].layout = &shapes[i]->layout;
        TRY(bind_memory(step, shapes[i], values[i], &call->inputs[i]));
    }
    for (size_t i = 0; has_output_shapes && i < output_count; i++)
        if (output_shapes[i]) call->outputs[i].layout = &output_shapes[i]->layout;
    return true;
}

static bool infer_shapes(const Step *step) {
    Backend *backend = step->executor->backend;
    BackendCall call;
    TRY(check_signature(step, false) && prepare_call(step, step->operands, false, &call) &&
        backend->infer_layouts(backend, &call));
    for (size_t i = 0; i < call.output_count; i++) TRY(step_set_shape(step, i, call.outputs[i].layout));
    return true;
}

static bool compute_tiling(const Step *step) {
    Backend *backend = step->executor->backend;
    BackendCall call;
    TRY(check_signature(step, true) && prepare_call(step, step->operands, true, &call) &&
        backend->compute_tiling(backend, &call));
    step->results[0] = slot_value_new((SlotValue){.kind = SLOT_TILING,
                                                  .handle = call.tiling,
                                                  .child_count = step->instruction->operands.count,
                                                  .children = step->operands});
    return true;
}

static bool compute_on_host(const Step *step) {
    Backend *backend = step->executor->backend;
    BackendCall call;
    TRY(check_signature(step, true) && prepare_call(step, step->operands, true, &call));
    for (size_t i = 0; i < call.output_count; i++) {
        const SlotValue *shape = step->operands[1 + 2 * call.input_count + i];
        if (shape) step->results[i] = slot_value_new_host(shape->layout.dtype, shape->size);
        TRY(bind_memory(step, shape, step->results[i], &call.outputs[i]));
    }
    return backend->compute_on_host(backend, &call);
}

static bool check_launch(const Step *step) {
    const SlotValue *operator = step->operands[1];
    SlotValue **signature = step->operands[2]->children;
    size_t input_count = operator->size;
    if (!operator->is_acquired || signature[0] != operator)
        return fail(step->error, ERROR_UNPROCESSABLE,
                    "the operator has been unloaded, or the tiling is that of another operator");
    for (size_t i = 0; i < input_count; i++) {
        bool needs_address = signature[1 + i] && !signature[1 + input_count + i];
        TRY(step_check_operand(step, FIRST_ADDRESS + i, needs_address ? 'a' : 'A'));
    }
    for (size_t i = input_count; i < input_count + (size_t)operator->number; i++)
        TRY(step_check_operand(step, FIRST_ADDRESS + i, signature[1 + input_count + i] ? 'a' : 'A'));
    return true;
}

static bool launch_operator(const Step *step) {
    Backend *backend = step->executor->backend;
    SlotValue **signature = step->operands[2]->children, **addresses = step->operands + FIRST_ADDRESS;
    BackendCall call;
    TRY(prepare_call(step, signature, true, &call));
    call.tiling = step->operands[2]->handle;
    for (size_t i = 0; i < call.input_count; i++)
        TRY(bind_memory(step, signature[1 + i], addresses[i], &call.inputs[i]));
    for (size_t i = 0; i < call.output_count; i++)
        TRY(bind_memory(step, signature[1 + 2 * call.input_count + i], addresses[call.input_count + i],
                        &call.outputs[i]));
    return backend->launch_operator(backend, &call);
}

const StepKind step_operator_kinds[OP_COUNT] = {
    [PB_LoadOperator] = {"f", 1, load_operator},   [PB_UnloadOperator] = {"o", 0, unload_operator},
    [PB_InferShape] = {"o*", 0, infer_shapes},     [PB_Tiling] = {"o*", 1, compute_tiling},
    [PB_HostCompute] = {"o*", 0, compute_on_host}, [PB_Launch] = {"qogF*", 0, check_launch, launch_operator},
};
