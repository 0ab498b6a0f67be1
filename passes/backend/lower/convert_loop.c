// While, Loop and Scan: Enter → WaitAnyone → SubgraphCall(condition) → CondSwitchNotify → the body, or Exit.
//
// The loop variables are its operands, its body's inputs and results, and its outputs. In order, they are a
// shape and a buffer for each carried tensor, a list of slices for each stacked output, and for Loop and Scan
// the iteration number and the condition. The body owns the buffers, and frees those that it does not return.
#include "backend/lower/convert.h"
#include "ir/order.h"

#include <inttypes.h>

typedef struct {
    Lowering *lowering;
    Node *node;
    ControlFlowKind flow;
    Scope *body, *condition; // only a While has `condition`
    size_t first_carried;    // the index of the first carried operand, and body input
    size_t carried_count;    // the loop-carried tensors
    size_t first_result;     // the index of the first carried result of the body
    size_t stacked_count;    // the outputs that concatenate one slice per iteration
    size_t scanned_count;    // the inputs that supply one slice per iteration
    Slot *max_iterations;    // may be nullptr
    Instruction *control;    // the While instruction
} Loop;

static size_t get_iteration_variable_index(const Loop *loop) {
    return 2 * loop->carried_count + loop->stacked_count;
}

static bool check_loop_body(const Loop *loop, Scope *body, const char *attribute_name, size_t input_count,
                            size_t result_count) {
    TRY(lower_check_body(loop->lowering, body, attribute_name, input_count, result_count));
    size_t declared_count = scope_list_inputs(body, loop->lowering->arena).count;
    return declared_count == input_count ||
           fail(loop->lowering->run->error, ERROR_UNPROCESSABLE, "graph \"%s\" has %zu inputs, but needs %zu",
                attribute_name, declared_count, input_count);
}

static bool read_loop(Loop *loop) {
    const Node *node = loop->node;
    Error *error = loop->lowering->run->error;
    int64_t scanned_count =
        loop->flow == CONTROL_FLOW_SCAN ? attrs_get_int(node->attrs, "num_scan_inputs", 0) : 0;
    if (loop->flow == CONTROL_FLOW_SCAN && (scanned_count < 1 || scanned_count > node->operand_count))
        return fail(error, ERROR_UNPROCESSABLE,
                    "attribute \"num_scan_inputs\" must be from 1 to %u, not %" PRId64, node->operand_count,
                    scanned_count);
    loop->scanned_count = (size_t)scanned_count;
    loop->first_carried = loop->flow == CONTROL_FLOW_LOOP ? 2 : 0;
    loop->first_result = loop->flow == CONTROL_FLOW_LOOP;
    size_t input_count = MAX(node->operand_count, loop->first_carried);
    loop->carried_count = input_count - loop->first_carried - loop->scanned_count;
    if (node->output_count < loop->carried_count ||
        (loop->flow == CONTROL_FLOW_WHILE && node->output_count > loop->carried_count))
        return fail(error, ERROR_UNPROCESSABLE, "the loop carries %zu tensors, but has %u outputs",
                    loop->carried_count, node->output_count);
    loop->stacked_count = node->output_count - loop->carried_count;
    loop->body = node_find_body(node, "body");
    loop->condition = loop->flow == CONTROL_FLOW_WHILE ? node_find_body(node, "cond") : nullptr;
    TRY(loop->flow != CONTROL_FLOW_WHILE || check_loop_body(loop, loop->condition, "cond", input_count, 1));
    return check_loop_body(loop, loop->body, "body", input_count, loop->first_result + node->output_count) &&
           lower_check_operands(loop->lowering, node, (uint32_t)loop->first_carried);
}

// Annotates `instruction` with the axis and direction that a Scan lists for input or output `index`.
static Instruction *annotate_scan_axis(const Loop *loop, Instruction *instruction, bool is_input,
                                       size_t index) {
    const char *const *attribute_names = is_input ? STRINGS("scan_input_axes", "scan_input_directions")
                                                  : STRINGS("scan_output_axes", "scan_output_directions");
    const char *const annotation_names[] = {"axis", "reverse"};
    for (int i = 0; i < (plan_is_queued(instruction->opcode) ? 2 : 1); i++) {
        const Attr *list = attrs_find_list(loop->node->attrs, attribute_names[i], ATTR_INT);
        instruction_annotate_int(loop->lowering, instruction, annotation_names[i],
                                 list && index < list->count ? list->ints[index] : 0);
    }
    return instruction;
}

static Slot *get_host_operand(const Loop *loop, size_t index) {
    const Value *value = node_get_operand(loop->node, index);
    return value ? lower_ensure_on_host(loop->lowering, lower_get_tensor(loop->lowering, value)) : nullptr;
}

static Slot *own_slice_list(Lowering *lowering, Slot *list, bool is_transferred) {
    device_buffer_new(lowering, list, lowering->stream, true)->is_transferred = is_transferred;
    return list;
}

static Slots emit_initial_values(Loop *loop) {
    Lowering *lowering = loop->lowering;
    Slots values = {};
    for (size_t i = 0; i < loop->carried_count; i++) {
        const LoweredTensor *tensor =
            lower_get_tensor(lowering, node_get_operand(loop->node, loop->first_carried + i));
        PUSH(lowering->arena, values, tensor->shape);
        PUSH(lowering->arena, values, lower_transfer_ownership(lowering, tensor, false));
    }
    for (size_t i = 0; i < loop->stacked_count; i++)
        PUSH(lowering->arena, values,
             own_slice_list(lowering, instruction_append(lowering, PB_NewSlices, (Slots){}, 1)->outputs,
                            true));
    if (loop->flow == CONTROL_FLOW_WHILE) return values;
    Slot *initial_condition = loop->flow == CONTROL_FLOW_LOOP ? get_host_operand(loop, 1) : nullptr;
    PUSH(lowering->arena, values, lower_emit_host_scalar(lowering, DT_INT64, 0));
    PUSH(lowering->arena, values,
         initial_condition ? initial_condition : lower_emit_host_scalar(lowering, DT_BOOL, 1));
    if (loop->flow == CONTROL_FLOW_LOOP) {
        loop->max_iterations = get_host_operand(loop, 0);
    } else {
        Slot *shape = lower_get_tensor(lowering, node_get_operand(loop->node, loop->carried_count))->shape;
        loop->max_iterations =
            annotate_scan_axis(loop, instruction_append(lowering, PB_AxisSize, SLOTS(shape), 1), true, 0)
                ->outputs;
    }
    return values;
}

static Slot **add_variables(const Loop *loop, bool is_owned) {
    Lowering *lowering = loop->lowering;
    Slot **variables = NEW_ARRAY(lowering->arena, Slot *, loop->control->output_count);
    for (size_t i = 0; i < loop->control->output_count; i++) {
        Slot *variable = variables[i] = block_add_input(lowering, i)->outputs;
        bool is_list = i >= 2 * loop->carried_count && i < get_iteration_variable_index(loop);
        if (is_list || (i < 2 * loop->carried_count && i % 2))
            device_buffer_new(lowering, variable, lowering->stream, is_owned)->is_transferred = is_list;
    }
    return variables;
}

static LoweredTensor emit_input_slice(const Loop *loop, const Value *input, size_t index, Slot *iteration) {
    Lowering *lowering = loop->lowering;
    const LoweredTensor *full_tensor =
        lower_get_tensor(lowering, node_get_operand(loop->node, loop->carried_count + index));
    Instruction *shape = annotate_scan_axis(
        loop, instruction_append(lowering, PB_SliceShape, SLOTS(full_tensor->shape), 1), true, index);
    LoweredTensor slice = {.shape = lower_intern_shape(lowering, input, shape->outputs)};
    Slot *source = lower_ensure_on_device(lowering, full_tensor);
    slice.address = lower_allocate_buffer(lowering, lowering->block, slice.shape, input);
    annotate_scan_axis(
        loop,
        lower_enqueue_instruction(lowering, lowering->block, PB_TakeSlice,
                                  SLOTS(nullptr, full_tensor->shape, source, iteration, slice.address), 1),
        true, index);
    return slice;
}

static void bind_inputs(const Loop *loop, Scope *scope, Slot **variables) {
    Lowering *lowering = loop->lowering;
    Nodes inputs = scope_list_inputs(scope, lowering->arena);
    EACH (input, inputs) {
        const Value *value = (*input)->outputs;
        size_t index = (size_t)attrs_get_int((*input)->attrs, "index", 0),
               carried_index = index - loop->first_carried;
        LoweredTensor *tensor = lower_get_tensor(lowering, value);
        // The iteration number and the condition have the rank that the body declares.
        if (index < loop->first_carried)
            *tensor = (LoweredTensor){.shape = lower_emit_static_shape(lowering, index ? DT_BOOL : DT_INT64,
                                                                       abstract_value_get(value)->rank == 1,
                                                                       &(int64_t){1}),
                                      .host = variables[get_iteration_variable_index(loop) + index]};
        else if (carried_index < loop->carried_count)
            *tensor =
                (LoweredTensor){.shape = lower_intern_shape(lowering, value, variables[2 * carried_index]),
                                .address = variables[2 * carried_index + 1]};
        else
            *tensor = emit_input_slice(loop, value, carried_index - loop->carried_count,
                                       variables[get_iteration_variable_index(loop)]);
    }
}

// Fills the current block, whose only result is whether to run another iteration.
static bool convert_condition(const Loop *loop, Slot **variables) {
    Lowering *lowering = loop->lowering;
    Slot *should_continue;
    if (loop->condition) {
        bind_inputs(loop, loop->condition, variables);
        TRY(lower_convert_scope(lowering, loop->condition));
        lower_restore_source_node(lowering, loop->control);
        should_continue = lower_ensure_on_host(
            lowering, lower_get_tensor(lowering, node_get_operand(loop->condition->output, 0)));
    } else {
        Slot **counters = &variables[get_iteration_variable_index(loop)];
        should_continue = instruction_append(lowering, PB_TestTurn,
                                             SLOTS(counters[0], loop->max_iterations, counters[1]), 1)
                              ->outputs;
    }
    PUSH(lowering->arena, lowering->block->results, should_continue);
    return true;
}

static bool call_condition(const Loop *loop, Instruction *join, Instruction **call) {
    Lowering *lowering = loop->lowering;
    Slot **variables = add_variables(loop, false);
    *call = lower_begin_control_flow(lowering, PB_SubgraphCall, (Slots){}, 1);
    instruction_add_dependency(lowering, *call, join);
    Block *frame = block_open(lowering, *call, "frame", 0);
    Instruction *pivot = lower_add_frame_instruction(lowering, frame, PB_BranchPivot, 0, nullptr);
    block_close(lowering);
    Block *body = block_open(lowering, *call, "body", 0);
    TRY(convert_condition(loop, variables));
    block_close(lowering);
    lower_add_frame_instruction(lowering, frame, PB_BranchDone, 0, pivot);
    lower_end_control_flow(lowering, *call);
    if (body->last_collective) lowering->block->last_collective = *call;
    return true;
}

static bool convert_body(const Loop *loop) {
    Lowering *lowering = loop->lowering;
    Block *block = block_open(lowering, loop->control, "body", 0);
    Slot **variables = add_variables(loop, true);
    const Node *output = loop->body->output;
    bind_inputs(loop, loop->body, variables);
    TRY(lower_convert_scope(lowering, loop->body));
    lower_restore_source_node(lowering, loop->control);
    for (size_t i = 0; i < loop->carried_count; i++)
        lower_add_block_result(lowering, node_get_operand(output, loop->first_result + i));
    for (size_t i = 0; i < loop->stacked_count; i++) {
        const LoweredTensor *slice = lower_get_tensor(
            lowering, node_get_operand(output, loop->first_result + loop->carried_count + i));
        Slots operands = SLOTS(variables[2 * loop->carried_count + i], slice->shape,
                               lower_transfer_ownership(lowering, slice, true));
        PUSH(
            lowering->arena, block->results,
            own_slice_list(lowering, instruction_append(lowering, PB_PushSlice, operands, 1)->outputs, true));
    }
    if (loop->flow != CONTROL_FLOW_WHILE) {
        Slot **counters = &variables[get_iteration_variable_index(loop)];
        PUSH(lowering->arena, block->results,
             instruction_append(lowering, PB_CountTurn, SLOTS(counters[0]), 1)->outputs);
        PUSH(lowering->arena, block->results,
             loop->first_result
                 ? lower_ensure_on_host(lowering, lower_get_tensor(lowering, node_get_operand(output, 0)))
                 : counters[1]);
    }
    block_close(lowering);
    return true;
}

// Returns the slice shape to use after zero iterations. Sizes that are not constant count as 0.
static Slot *emit_empty_slice_shape(const Loop *loop, size_t port) {
    const Input *result = &loop->body->output->inputs[loop->first_result + port];
    const AbstractValue *inferred = abstract_value_get(result->value);
    const Type *type = result->info ? result->info->type : result->value->info.type;
    AbstractValue declared = abstract_value_from_type(loop->lowering->placement.analysis, type, false);
    const AbstractValue *slice = inferred->rank < 0 ? &declared : inferred;
    int64_t sizes[MAX_RANK];
    for (int i = 0; i < slice->rank; i++)
        sizes[i] = sym_is_constant(slice->dims[i]) ? slice->dims[i]->constant : 0;
    return lower_emit_static_shape(loop->lowering, inferred->dtype ? inferred->dtype : declared.dtype,
                                   MAX(slice->rank, 0), sizes);
}

static LoweredTensor stack_slices(const Loop *loop, size_t index) {
    Lowering *lowering = loop->lowering;
    const Value *value = &loop->node->outputs[loop->carried_count + index];
    Slot *list = own_slice_list(lowering, &loop->control->outputs[2 * loop->carried_count + index], false);
    list->buffer->writer = loop->control;
    Instruction *shape = instruction_append(
        lowering, PB_StackShape, SLOTS(list, emit_empty_slice_shape(loop, (size_t)value->port)), 1);
    LoweredTensor full_tensor = {
        .shape = lower_intern_shape(lowering, value, annotate_scan_axis(loop, shape, false, index)->outputs)};
    full_tensor.address = lower_allocate_buffer(lowering, lowering->block, full_tensor.shape, value);
    annotate_scan_axis(loop,
                       lower_enqueue_instruction(lowering, lowering->block, PB_StackSlices,
                                                 SLOTS(nullptr, list, full_tensor.address), 1),
                       false, index);
    return full_tensor;
}

bool lower_convert_loop(Lowering *lowering, Node *node, Instruction **launch) {
    Loop loop = {.lowering = lowering, .node = node, .flow = placement_get_control_flow(node)};
    TRY(read_loop(&loop));
    Slots values = emit_initial_values(&loop);
    Instruction *control = lower_begin_control_flow(lowering, PB_While, values, values.count), *call;
    loop.control = *launch = control;
    Block *frame = block_open(lowering, control, "frame", 0);
    Instruction *join =
        lower_add_frame_instruction(lowering, frame, PB_WaitAnyone, -1,
                                    lower_add_frame_instruction(lowering, frame, PB_Enter, -1, nullptr));
    TRY(call_condition(&loop, join, &call));
    Instruction *notify = lower_add_frame_instruction(lowering, frame, PB_CondSwitchNotify, -1, nullptr);
    PUSH(lowering->arena, notify->operands, call->outputs);
    Instruction *pivot = lower_add_frame_instruction(lowering, frame, PB_BranchPivot, 0, notify);
    block_close(lowering);
    TRY(convert_body(&loop));
    lower_add_frame_instruction(lowering, frame, PB_BranchDone, 0, pivot);
    lower_add_frame_instruction(lowering, frame, PB_Exit, 1, notify);
    lower_end_control_flow(lowering, control);
    for (size_t i = 0; i < loop.carried_count; i++)
        *lower_get_tensor(lowering, &node->outputs[i]) = lower_make_control_flow_result(
            lowering, &node->outputs[i], &control->outputs[2 * i], &control->outputs[2 * i + 1]);
    for (size_t i = 0; i < loop.stacked_count; i++)
        *lower_get_tensor(lowering, &node->outputs[loop.carried_count + i]) = stack_slices(&loop, i);
    return true;
}
