// Stores the instructions as nodes, and removes the compute graph. The root keeps its inputs and its
// NetOutput.
#include "backend/lower/steps.h"
#include "ir/constant.h"
#include "ir/names.h"
#include "ir/order.h"

#include <stdio.h>

constexpr size_t MAX_STEM_LENGTH = 200;

static Value *get_slot_value(const Slot *slot) {
    return slot ? &slot->instruction->node->outputs[slot->port] : nullptr;
}

// The result outlives the source node: a label is interned, or is the name of an operator.
static const char *get_origin_name(const Instruction *instruction) {
    return instruction->source ? node_get_label(instruction->source) : instruction->task;
}

// Names `node` and its outputs after the instruction's origin, as in "conv1/Launch".
static void set_instruction_name(const Instruction *instruction, Node *node) {
    Graph *graph = node->scope->graph;
    const char *stem = instruction->block->owner && strlen(get_origin_name(instruction)) <= MAX_STEM_LENGTH
                           ? get_origin_name(instruction)
                           : "";
    char name[MAX_STEM_LENGTH + 64];
    int size = snprintf(name, sizeof name, "%s%s%s", stem, *stem ? "/" : "", node->op->name);
    node_set_name(node, graph_make_unique_name(graph, name, node->id));
    for (uint32_t port = 0; port < node->output_count; port++) {
        if (port) snprintf(name + size, sizeof name - (size_t)size, ".%u", port);
        value_set_name(&node->outputs[port],
                       port ? graph_make_unique_name(graph, name, node->id) : node->name);
    }
}

static bool needs_release(const Slot *slot) {
    return slot->instruction->opcode == PB_LoadOperator ||
           (slot->buffer && slot->buffer->is_owned && slot->buffer->address == slot);
}

// The opcode of an executable instruction implies what it acquires. Other nodes list it in ANNOTATION_OWNS.
static void annotate_owned_outputs(Lowering *lowering, Instruction *instruction) {
    VEC(int64_t) ports = {};
    if (plan_is_instruction(instruction->opcode)) return;
    for (uint32_t port = 0; port < instruction->output_count; port++)
        if (needs_release(instruction->opcode == PB_Init ? instruction->bodies.items[0]->results.items[port]
                                                         : &instruction->outputs[port]))
            PUSH(lowering->scratch, ports, port);
    if (ports.count)
        PUSH(lowering->arena, instruction->annotations,
             attr_from_ints(lowering->graph->arena, ANNOTATION_OWNS, ports.items, ports.count));
}

static bool store_annotations(Lowering *lowering, Instruction *instruction, int64_t base_offset) {
    const Attrs *annotations;
    annotate_owned_outputs(lowering, instruction);
    if (instruction->block->owner)
        instruction_annotate_string(lowering, instruction, ANNOTATION_NODE, get_origin_name(instruction));
    if (plan_is_instruction(instruction->opcode) || plan_is_control_flow(instruction->opcode))
        instruction_annotate_int(lowering, instruction, ANNOTATION_PRIORITY, instruction->priority);
    if (instruction->stream >= 0)
        instruction_annotate_int(lowering, instruction, ANNOTATION_STREAM, instruction->stream);
    if (instruction->write_count)
        instruction_annotate_int(lowering, instruction, ANNOTATION_WRITES, instruction->write_count);
    if (instruction->opcode == PB_Alloc && instruction->offset >= 0)
        instruction_annotate_int(lowering, instruction, ANNOTATION_OFFSET, base_offset + instruction->offset);
    TRY(attrs_create(lowering->graph->arena, instruction->annotations.items, instruction->annotations.count,
                     &annotations, lowering->run->error));
    node_set_annotations(instruction->node, annotations);
    return true;
}

// Moves the bodies of `source` to `loader`. Their captures become the operator's last inputs.
static void move_bodies(Lowering *lowering, Node *loader, Node *source) {
    int64_t index = source->operand_count;
    for (uint32_t i = source->operand_count; i < source->input_count; i++)
        if (source->inputs[i].capture)
            node_set_attr(source->inputs[i].capture, attr_from_int(lowering->graph->arena, "index", index++));
    while (source->input_count > source->operand_count)
        input_remove(&source->inputs[source->input_count - 1]);
    while (source->bodies) scope_set_owner(source->bodies, loader);
}

static void set_operands(Node *node, Slots operands) {
    node_set_operands(node, nullptr, operands.count);
    for (size_t i = 0; i < operands.count; i++)
        input_set_value(&node->inputs[i], get_slot_value(operands.items[i]));
}

static bool emit_block(Lowering *lowering, Block *block, int64_t base_offset);

static bool emit_instruction(Lowering *lowering, Instruction *instruction, Scope *scope, int64_t order,
                             int64_t base_offset) {
    cancellation_check();
    if (instruction->opcode == OP_Data && instruction->operands.count) {
        const Slot *outer = instruction->operands.items[0];
        instruction->node = scope_add_capture(scope, get_slot_value(outer))->node;
        if (outer->instruction->opcode == PB_Init)
            edit_log_add_origin(instruction->node,
                                lowering->stages[STAGE_INIT]->results.items[outer->port]->instruction->node);
        return true;
    }
    if (!instruction->source && !instruction->task)
        return fail(lowering->run->error, ERROR_INTERNAL,
                    "kernel %s has neither a source node nor a runtime task",
                    schema_get_signature(instruction->opcode)->name);
    Node *node = instruction->node = node_create(
        scope, 0, graph_get_known_op(lowering->graph, instruction->opcode), instruction->output_count, order);
    set_instruction_name(instruction, node);
    node_set_attrs(node, instruction->attrs);
    if (instruction->opcode == OP_Const)
        value_set_type(node->outputs, constant_get_type(lowering->graph->arena, node));
    TRY(store_annotations(lowering, instruction, base_offset));
    // Reserves space for the control edges too, so that the inputs are allocated once.
    node_set_operands(node, nullptr, instruction->operands.count + instruction->control_predecessors.count);
    set_operands(node, instruction->operands);
    EACH (predecessor, instruction->control_predecessors) {
        if ((*predecessor)->last_successor == instruction) continue;
        (*predecessor)->last_successor = instruction;
        node_append_input(node, node_ensure_control_output((*predecessor)->node), nullptr);
    }
    if (instruction->source) edit_log_add_origin(node, instruction->source);
    EACH (merged, instruction->merged) edit_log_add_origin(node, *merged);
    if (instruction->opcode == PB_LoadOperator && instruction->source && instruction->source->bodies)
        move_bodies(lowering, node, instruction->source);
    EACH (body, instruction->bodies)
        TRY(emit_block(lowering, *body, base_offset + MAX(instruction->offset, 0)));
    return true;
}

static bool emit_block(Lowering *lowering, Block *block, int64_t base_offset) {
    Graph *graph = lowering->graph;
    Node *owner = block->owner->node;
    ScopeInfo info = {
        .name = block->attribute_name, .attribute_name = block->attribute_name, .position = block->position};
    Scope *scope = scope_create(graph, 0, owner, CLONE(graph->arena, &info, 1));
    int64_t order = 0;
    EACH (instruction, block->instructions)
        TRY(emit_instruction(lowering, *instruction, scope, ++order, base_offset));
    Node *output = node_create(scope, 0, graph_get_known_op(graph, OP_NetOutput), 0, order + 1);
    set_operands(output, block->results);
    edit_log_add_origin(output, block->owner->source ? block->owner->source : graph->root->output);
    return true;
}

// Main's outputs take over the names and types of the graph's, unless an input or an earlier output has the
// name.
static void connect_outputs(Node *main, Node *output, Arena *arena) {
    NameBindings used_names = {};
    for (uint32_t port = 0; port < output->operand_count; port++) {
        const Value *old_output = node_get_operand(output, port);
        input_set_value(&output->inputs[port], &main->outputs[port]);
        value_set_info(&main->outputs[port],
                       (ValueInfo){.type = old_output->info.type, .attrs = old_output->info.attrs});
        if (old_output->node->scope || old_output->name->bound) continue;
        value_set_name(&main->outputs[port], old_output->name);
        names_bind_value(arena, &used_names, &main->outputs[port]);
    }
    names_unbind_all(&used_names);
}

bool lower_emit_graph(Lowering *lowering) {
    Scope *root = lowering->graph->root;
    Nodes members = scope_get_nodes(root), inputs = scope_list_inputs(root, lowering->arena);
    members.items = CLONE(lowering->arena, members.items, members.count);
    EACH (stage, lowering->root->instructions)
        TRY(emit_instruction(lowering, *stage, root, root->output->order, 0));
    Node *main = lowering->stages[STAGE_MAIN]->owner->node;
    node_set_operands(main, nullptr, inputs.count);
    for (size_t i = 0; i < inputs.count; i++) input_set_value(&main->inputs[i], inputs.items[i]->outputs);
    EACH (member, members) {
        Node *node = *member;
        if (node_get_opcode(node) != OP_Data && node != root->output) node_remove(node);
        while (node->scope && node->input_count > node->operand_count)
            input_remove(&node->inputs[node->input_count - 1]);
    }
    connect_outputs(main, root->output, lowering->arena);
    scope_import_domain(root, PASSBOOK_DOMAIN, 1);
    return true;
}
