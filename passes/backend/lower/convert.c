// The converter registry, and the traversal that converts each node and preserves the order between nodes.
#include "backend/lower/convert.h"

#include "backend/lower/graphengine.h"
#include "base/suggest.h"
#include "ir/order.h"
#include "ir/verify.h"

static bool convert_source_node(Lowering *lowering, Node *node, Instruction **launch) {
    *launch = nullptr;
    if (node_get_opcode(node) == OP_Const)
        *lower_get_tensor(lowering, node->outputs) = lower_emit_constant(lowering, node->attrs);
    if (node->outer)
        *lower_get_tensor(lowering, node->outputs) = *lower_get_tensor(lowering, node->outer->value);
    return true;
}

static const char *const converter_names[] = {"default", "host", "view", "collective", nullptr};
static Converter *const named_converters[] = {lower_convert_operator, lower_convert_on_host,
                                              lower_convert_view, lower_convert_operator};
static const char *const engine_names[] = {"device", "host", "collective", nullptr};
static Converter *const engine_converters[] = {lower_convert_operator, lower_convert_on_host,
                                               lower_convert_operator};

static bool read_hint_choice(const Node *node, const char *key, const char *const *names, size_t *index,
                             Error *error) {
    const char *name = placement_get_string_hint(node, key);
    if (!name) return fail(error, ERROR_UNPROCESSABLE, "\"%s\" must be a string", key);
    if (suggestion_find_name(name, names, key, index, error)) return true;
    error->kind = ERROR_UNPROCESSABLE;
    return false;
}

bool lower_check_converter_name(const Node *node, Error *error) {
    return !placement_find_hint(node, "lowering") ||
           read_hint_choice(node, "lowering", converter_names, nullptr, error);
}

// Returns nullptr for an operator that has no specific converter.
static Converter *find_operator_converter(const Lowering *lowering, const Node *node) {
    ControlFlowKind flow = placement_get_control_flow(node);
    if (flow) return control_flow_is_branch(flow) ? lower_convert_branches : lower_convert_loop;
    if (!node_is_operation(node) || placement_only_orders(node)) return convert_source_node;
    if (ge_schema_get_family(node) == GE_FAMILY_CONSTANT) return lower_convert_graphengine_constant;
    if (placement_is_view(node)) return lower_convert_view;
    return lowering->placement.memory_spaces[node->id].on_host ? lower_convert_on_host : nullptr;
}

// Device buffers hold tensors. Only the standard operators also have a layout for sequences and maps.
static bool check_default_launch(const Node *node, Error *error) {
    if (plan_is_operator(node_get_opcode(node)))
        return fail(error, ERROR_UNPROCESSABLE, "operator %.60s is valid only in an execution graph",
                    node->op->name);
    bool is_standard = node_get_opcode(node) != OP_Unknown ||
                       bytes_start_with(bytes_from_string(node->op->domain), "ai.onnx.");
    for (uint32_t i = 0; i < node->output_count && !is_standard; i++) {
        const Type *type = node->outputs[i].info.type;
        if (type && type->kind != TYPE_TENSOR)
            return fail(error, ERROR_UNPROCESSABLE,
                        "the operator is unknown and output \"%.200s\" is not a tensor; give the node a "
                        "\"lowering\" attribute, such as \"default\", or an \"engine\"",
                        node->outputs[i].name->string);
    }
    return true;
}

static bool find_converter(const Lowering *lowering, const Node *node, Converter **converter) {
    Error *error = lowering->run->error;
    size_t index;
    if (placement_find_hint(node, "lowering") && node_is_operation(node)) {
        TRY(read_hint_choice(node, "lowering", converter_names, &index, error));
        *converter = named_converters[index];
        return !placement_get_control_flow(node) ||
               fail(error, ERROR_UNPROCESSABLE, "control flow takes no \"lowering\", but has \"%s\"",
                    converter_names[index]);
    }
    *converter = find_operator_converter(lowering, node);
    if (!*converter && placement_find_hint(node, "engine")) {
        TRY(read_hint_choice(node, "engine", engine_names, &index, error));
        *converter = engine_converters[index];
    }
    if (*converter) return true;
    *converter = lower_convert_operator;
    return check_default_launch(node, error);
}

void lower_restore_source_node(Lowering *lowering, const Instruction *control) {
    lowering->source = control->source;
    lowering->stream = control->stream;
}

static Instruction *append_event_instruction(Lowering *lowering, OpCode opcode, int64_t number) {
    Instruction *instruction =
        instruction_append(lowering, opcode, SLOTS(nullptr, lowering->feeds[FEED_EVENTS]), 0);
    instruction_annotate_int(lowering, instruction, ANNOTATION_EVENT, number);
    instruction->has_side_effects = true;
    return instruction;
}

// Returns the instructions that `node` must follow because of control edges: its own, and those of the views
// that it reads.
static Instructions list_control_dependencies(Lowering *lowering, const Node *node) {
    Instructions dependencies = {};
    for (const Input *input = node->inputs; input && input < node->inputs + node->input_count; input++) {
        if (!input->value) continue;
        Instruction *dependency = input_is_control(input)
                                      ? input->value->node->pass_data
                                      : lower_get_tensor(lowering, input->value)->control_dependency;
        // The body's owner has already waited for a dependency in an outer block.
        if (dependency && dependency->block == lowering->block)
            PUSH(lowering->arena, dependencies, dependency);
    }
    return dependencies;
}

// Appends a NoOp that carries the control dependencies of a node that enqueues nothing on a stream.
static Instruction *append_barrier(Lowering *lowering, const Node *node, Instruction *host_instruction,
                                   Instructions dependencies) {
    Instruction *barrier = instruction_append(lowering, OP_NoOp, (Slots){}, 0);
    barrier->stream = lowering->stream;
    instruction_add_dependency(lowering, barrier, host_instruction);
    EACH (predecessor, dependencies) instruction_add_dependency(lowering, barrier, *predecessor);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const Slot *address = node_get_operand(node, i)
                                  ? lower_get_tensor(lowering, node_get_operand(node, i))->address
                                  : nullptr;
        if (address) instruction_add_dependency(lowering, barrier, address->buffer->writer);
    }
    for (uint32_t i = 0; i < node->output_count; i++)
        lower_get_tensor(lowering, &node->outputs[i])->control_dependency = barrier;
    return barrier;
}

// Every device must issue its collectives in the same order, also those within control flow.
static void order_collectives(Lowering *lowering, const Node *node, Instruction *launch) {
    bool has_collective = placement_is_collective(node);
    EACH (body, launch->bodies) has_collective |= (*body)->last_collective != nullptr;
    if (!has_collective) return;
    instruction_add_dependency(lowering, launch, lowering->block->last_collective);
    lowering->block->last_collective = launch;
    launch->has_side_effects = true;
}

static bool begin_node(Lowering *lowering, Node *node) {
    int stream;
    TRY(placement_read_stream(node, &stream, lowering->run->error));
    lowering->source = node;
    lowering->task = nullptr;
    lowering->stream = stream < 0 ? lowering->block->main_stream : stream;
    lowering->stream_count = MAX(lowering->stream_count, stream + 1);
    lowering->priority += node_is_operation(node);
    return true;
}

// Sets the node's `pass_data` to the instruction at which its outgoing control edges start.
static bool convert_node(Lowering *lowering, Node *node) {
    Converter *converter;
    TRY(begin_node(lowering, node));
    TRY((find_converter(lowering, node, &converter) && lower_check_host_inputs(node, lowering->run->error)) ||
        fail_at_node(node, lowering->run->error));
    Instructions dependencies = list_control_dependencies(lowering, node), waits = {};
    EventNumbers wait_numbers = lower_get_node_events(node, ANNOTATION_WAITS),
                 send_numbers = lower_get_node_events(node, ANNOTATION_SENDS);
    EACH (number, wait_numbers) {
        PUSH(lowering->arena, waits, append_event_instruction(lowering, PB_WaitEvent, *number));
        LAST(waits)->sender = lower_get_event(lowering, *number)->send;
    }
    Effect effect = placement_classify_effect(&lowering->placement, node);
    bool is_ordered = node_has_control_edges(node);
    lowering->is_pinned =
        effect != EFFECT_NONE || is_ordered || dependencies.count || placement_is_collective(node);
    Instruction *last_instruction = nullptr;
    TRY(converter(lowering, node, &last_instruction) || fail_at_node(node, lowering->run->error));
    if (last_instruction) {
        EACH (predecessor, dependencies) instruction_add_dependency(lowering, last_instruction, *predecessor);
        EACH (wait, waits) instruction_add_dependency(lowering, last_instruction, *wait);
        order_collectives(lowering, node, last_instruction);
        last_instruction->has_side_effects |= effect == EFFECT_UNKNOWN;
    }
    if ((!last_instruction || !plan_is_queued(last_instruction->opcode)) &&
        (is_ordered || dependencies.count))
        last_instruction = append_barrier(lowering, node, last_instruction, dependencies);
    if (is_ordered) last_instruction->has_side_effects = true;
    node->pass_data = last_instruction;
    EACH (number, send_numbers) {
        Instruction *send = lower_get_event(lowering, *number)->send =
            append_event_instruction(lowering, PB_SendEvent, *number);
        instruction_add_dependency(lowering, send, last_instruction);
    }
    for (uint32_t i = 0; i < node->output_count; i++) lower_copy_to_output(lowering, &node->outputs[i]);
    return true;
}

bool lower_convert_scope(Lowering *lowering, Scope *scope) {
    Nodes sorted;
    TRY(lower_sort_with_events(lowering, scope, &sorted));
    lower_reorder_nodes(lowering, &sorted);
    EACH (node, sorted) {
        cancellation_check();
        TRY(convert_node(lowering, *node));
    }
    return true;
}

static void split_input(Lowering *lowering, Node *input, size_t index) {
    lowering->source = input;
    lowering->task = nullptr;
    Instruction *split =
        instruction_append(lowering, PB_SplitTensor, SLOTS(block_add_input(lowering, index)->outputs), 2);
    LoweredTensor *tensor = lower_get_tensor(lowering, input->outputs);
    tensor->shape = lower_intern_shape(lowering, input->outputs, &split->outputs[0]);
    if (lowering->placement.memory_spaces[input->id].on_host)
        tensor->host = &split->outputs[1];
    else
        tensor->address = device_buffer_new(lowering, &split->outputs[1], 0, false)->address;
}

bool lower_convert_graph(Lowering *lowering) {
    Scope *root = lowering->graph->root;
    Block *main = lowering->block;
    size_t output_count = root->output->operand_count;
    Nodes inputs = scope_list_inputs(root, lowering->arena);
    for (size_t i = 0; i < inputs.count; i++) split_input(lowering, inputs.items[i], i);
    main->results = (Slots){NEW_ARRAY(lowering->arena, Slot *, output_count), output_count, output_count};
    TRY(lower_convert_scope(lowering, root));
    EACH (result, main->results) PUSH(lowering->arena, main->instructions, (*result)->instruction);
    block_close(lowering);
    return true;
}
