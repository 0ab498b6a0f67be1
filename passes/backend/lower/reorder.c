// Describes the nodes of a scope as tasks and buffers, and converts them in the order that peak_order.h
// finds.
#include "backend/in_place.h"
#include "backend/lower/convert.h"
#include "backend/lower/peak_order.h"

#include <math.h>

// Sizes are clamped to this, so that their sum cannot overflow.
constexpr double MAX_BUFFER_BYTES = 0x1p40;

// The buffer of a tensor.
typedef struct {
    TaskBuffer buffer;
    const Task *last_reader; // the latest task that lists it
    size_t read_index;       // in the reads of that task
} TensorBuffer;

// A node's `pass_data` until it is converted.
typedef struct {
    Task task;
    TensorBuffer **outputs; // by port; nullptr for a tensor that the plan does not allocate
} NodeTask;

// A scope with several streams keeps its order, for which the streams and events were chosen.
static bool uses_one_stream(const Lowering *lowering, Nodes nodes) {
    Error error;
    EACH (node, nodes) {
        int stream;
        MATCH(placement_read_stream(*node, &stream, &error) &&
              (stream < 0 || stream == lowering->block->main_stream) &&
              !lower_get_node_events(*node, ANNOTATION_WAITS).count);
    }
    return true;
}

static bool is_scope_result(const Value *value) {
    EACH_USE (use, value)
        if (node_get_opcode(use->user) == OP_NetOutput) return true;
    return false;
}

static bool is_view(const Node *node) {
    const char *converter_name = placement_get_string_hint(node, "lowering");
    return node->output_count == 1 && node_get_operand(node, 0) &&
           (converter_name ? string_equal(converter_name, "view") : placement_is_view(node));
}

static TensorBuffer *get_tensor_buffer(const Value *value) {
    const NodeTask *producer = value->node->pass_data;
    return producer ? producer->outputs[value->port] : nullptr;
}

static void add_inputs(Lowering *lowering, const Node *node, Task *task) {
    uint32_t overwritable_inputs = lower_find_overwritable_inputs(lowering, node);
    bool reads_first_input =
        !placement_reads_only_shape(node) && (!is_view(node) || is_scope_result(node->outputs));
    for (uint32_t i = 0; i < node->input_count; i++) {
        const Value *value = node->inputs[i].value;
        NodeTask *producer = value ? value->node->pass_data : nullptr;
        if (!producer) continue;
        PUSH(lowering->scratch, task->predecessors, &producer->task);
        TensorBuffer *input = input_is_control(&node->inputs[i]) ? nullptr : get_tensor_buffer(value);
        if (!input || (!i && !reads_first_input)) continue;
        if (input->last_reader != task) {
            input->last_reader = task;
            input->read_index = task->reads.count;
            PUSH(lowering->scratch, task->reads,
                 (TaskRead){.buffer = &input->buffer,
                            .can_overwrite = input->buffer.is_static && task->outputs.count &&
                                             task->outputs.items[0]->is_static});
        }
        task->reads.items[input->read_index].can_overwrite &=
            i < MAX_IN_PLACE_INPUTS && overwritable_inputs >> i & 1;
    }
}

static void add_outputs(Lowering *lowering, const Node *node, NodeTask *node_task) {
    node_task->outputs = NEW_ARRAY(lowering->scratch, TensorBuffer *, node->output_count);
    if (is_view(node)) {
        node_task->outputs[0] = get_tensor_buffer(node_get_operand(node, 0));
        return;
    }
    for (uint32_t i = 0; i < node->output_count && !lowering->placement.memory_spaces[node->id].on_host;
         i++) {
        const Value *value = &node->outputs[i];
        bool is_result = is_scope_result(value);
        if (!value->name->size || (is_result && !node->scope->owner)) continue;
        double bytes =
            fmin(fmax(estimates_get_bytes(lowering->placement.estimates, value), 0), MAX_BUFFER_BYTES);
        TensorBuffer *output = node_task->outputs[i] = NEW(lowering->scratch, TensorBuffer);
        output->buffer =
            (TaskBuffer){.bytes = (int64_t)bytes,
                         .is_static = !is_result && !placement_get_control_flow(node) &&
                                      abstract_value_count_elements(abstract_value_get(value)) >= 0};
        PUSH(lowering->scratch, node_task->task.outputs, &output->buffer);
    }
}

// Inputs, constants and what is hoisted to Init have no task, and precede all tasks.
static bool needs_task(const Lowering *lowering, const Node *node) {
    for (uint32_t i = 0; i < node->input_count; i++)
        if (node->inputs[i].value && node->inputs[i].value->node->pass_data) return true;
    return node_is_operation(node) &&
           (node->scope->owner || !lowering->placement.memory_spaces[node->id].is_constant);
}

// Every device must issue its collectives in the same order, also those within bodies.
static bool keeps_relative_order(Lowering *lowering, const Node *node) {
    return placement_is_collective(node) || (node->bodies && node_get_opcode(node) != PB_Kernel) ||
           placement_classify_effect(&lowering->placement, node) != EFFECT_NONE;
}

void lower_reorder_nodes(Lowering *lowering, Nodes *nodes) {
    if (!pass_get_bool(lowering->run, "reorder") || !uses_one_stream(lowering, *nodes)) return;
    Arena *scratch = lowering->scratch;
    Nodes reordered = {};
    Tasks tasks = {};
    Task *last_ordered = nullptr;
    Node *output = nullptr;
    EACH (node, *nodes) (*node)->pass_data = nullptr;
    EACH (entry, *nodes) {
        cancellation_check();
        Node *node = *entry;
        if (node_get_opcode(node) == OP_NetOutput) output = node;
        if (node == output) continue;
        if (!needs_task(lowering, node)) {
            PUSH(scratch, reordered, node);
            continue;
        }
        NodeTask *node_task = node->pass_data = NEW(scratch, NodeTask);
        node_task->task.owner = node;
        add_outputs(lowering, node, node_task);
        add_inputs(lowering, node, &node_task->task);
        PUSH(scratch, tasks, &node_task->task);
        if (!keeps_relative_order(lowering, node)) continue;
        if (last_ordered) PUSH(scratch, node_task->task.predecessors, last_ordered);
        last_ordered = &node_task->task;
    }
    if (peak_order_minimise(tasks, lowering->capacity, scratch)) {
        EACH (task, tasks) PUSH(scratch, reordered, (*task)->owner);
        if (output) PUSH(scratch, reordered, output);
        *nodes = (Nodes){.items = CLONE(lowering->arena, reordered.items, reordered.count),
                         .count = reordered.count};
        lowering->reordered_count++;
    }
    EACH (node, *nodes) (*node)->pass_data = nullptr;
    arena_clear(scratch);
}
