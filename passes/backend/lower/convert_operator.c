// Converts operators without control flow to InferShape → Tiling → CalcSize → Alloc → Launch, or to a subset.
#include "backend/lower/convert.h"
#include "backend/lower/graphengine.h"
#include "ir/order.h"
#include "rewrite/attrs_key.h"

#define INPUT(index) (1U << (index))
// The size of the result depends on the input data, which both the host and the launch then need.
constexpr uint32_t EVERY_INPUT = UINT32_MAX;

// By opcode: the bit mask of the inputs whose values determine a shape or a tiling.
// clang-format off
static const uint32_t value_dependent_inputs[OP_COUNT] = {
    [OP_Reshape] = INPUT(1), [OP_Squeeze] = INPUT(1), [OP_Unsqueeze] = INPUT(1), [OP_Expand] = INPUT(1),
    [OP_Tile] = INPUT(1) | INPUT(2), [OP_Split] = INPUT(1), [OP_Pad] = INPUT(1) | INPUT(3),
    [OP_Slice] = INPUT(1) | INPUT(2) | INPUT(3) | INPUT(4), [OP_Resize] = INPUT(1) | INPUT(2) | INPUT(3),
    [OP_Upsample] = INPUT(1), [OP_TopK] = INPUT(1), [OP_OneHot] = INPUT(1), [OP_ConstantOfShape] = INPUT(0),
    [OP_Range] = INPUT(0) | INPUT(1) | INPUT(2), [OP_CenterCropPad] = INPUT(1), [OP_Compress] = INPUT(1),
    [OP_Col2Im] = INPUT(1) | INPUT(2), [OP_AffineGrid] = INPUT(1), [OP_MaxUnpool] = INPUT(2),
    [OP_CumSum] = INPUT(1), [OP_CumProd] = INPUT(1), [OP_DFT] = INPUT(1) | INPUT(2),
    [OP_STFT] = INPUT(1) | INPUT(3), [OP_BlackmanWindow] = INPUT(0), [OP_HammingWindow] = INPUT(0),
    [OP_HannWindow] = INPUT(0), [OP_MelWeightMatrix] = INPUT(0) | INPUT(1) | INPUT(2) | INPUT(3) | INPUT(4),
    [OP_ReduceL1] = INPUT(1), [OP_ReduceL2] = INPUT(1), [OP_ReduceLogSum] = INPUT(1),
    [OP_ReduceLogSumExp] = INPUT(1), [OP_ReduceMax] = INPUT(1), [OP_ReduceMean] = INPUT(1),
    [OP_ReduceMin] = INPUT(1), [OP_ReduceProd] = INPUT(1), [OP_ReduceSum] = INPUT(1),
    [OP_ReduceSumSquare] = INPUT(1), [OP_SequenceAt] = INPUT(1), [OP_SequenceErase] = INPUT(1),
    [OP_SequenceInsert] = INPUT(2), [OP_SplitToSequence] = INPUT(1), [MS_GroupQueryAttention] = INPUT(6),
    [PB_AllGather] = INPUT(1), [PB_HaloExchange] = INPUT(1) | INPUT(2) | INPUT(3),
    [OP_NonZero] = EVERY_INPUT, [OP_Unique] = EVERY_INPUT, [OP_NonMaxSuppression] = EVERY_INPUT,
    [OP_StringNormalizer] = EVERY_INPUT, [OP_StringSplit] = EVERY_INPUT, [OP_ImageDecoder] = EVERY_INPUT,
};
// clang-format on

// Where the value of an input is required.
typedef enum { INPUT_ON_DEVICE, INPUT_ON_HOST, INPUT_ON_BOTH } InputPlacement;

// A compute node's inputs are its operands, then what its bodies capture.
typedef struct {
    Values inputs;
    InputPlacement *placements; // by input index
    Slot *handle;               // from LoadOperator
    Slots operands; // the handle, the input shapes, the input values on the host, and the output shapes
    bool is_static; // every output has a static shape
} Operation;

bool lower_check_host_inputs(const Node *node, Error *error) {
    const Attr *host_inputs = placement_find_hint(node, "host_inputs");
    for (size_t i = 0; host_inputs && i < host_inputs->count; i++)
        if (host_inputs->kind != ATTR_INT || (uint64_t)host_inputs->ints[i] >= node->operand_count)
            return fail(error, ERROR_UNPROCESSABLE, "\"host_inputs\" must list input indexes below %u",
                        node->operand_count);
    return true;
}

static void compute_input_placements(Lowering *lowering, const Node *node, Operation *operation) {
    size_t input_count = operation->inputs.count;
    uint32_t dependent_mask = value_dependent_inputs[node_get_opcode(node)];
    // Unless hints describe an unknown operator, the value of any input may determine its shapes.
    bool is_opaque = node_get_opcode(node) == OP_Unknown && !lower_has_data_independent_shapes(node) &&
                     !placement_find_hint(node, "lowering") && !placement_find_hint(node, "engine") &&
                     !placement_find_hint(node, "host_inputs");
    if ((is_opaque || (node->bodies && node_get_opcode(node) != PB_Kernel)) && !operation->is_static)
        dependent_mask = EVERY_INPUT;
    InputPlacement *placements = operation->placements =
        NEW_ARRAY(lowering->arena, InputPlacement, input_count);
    for (size_t i = 0; i < input_count; i++)
        placements[i] = dependent_mask == EVERY_INPUT         ? INPUT_ON_BOTH
                        : i < 32 && dependent_mask & INPUT(i) ? INPUT_ON_HOST
                                                              : INPUT_ON_DEVICE;
    const Attr *host_inputs = placement_find_hint(node, "host_inputs");
    for (size_t i = 0; host_inputs && i < host_inputs->count; i++)
        placements[host_inputs->ints[i]] = INPUT_ON_HOST;
    Nodes buffers = node_get_opcode(node) == PB_Kernel && node->bodies
                        ? scope_list_inputs(node->bodies, lowering->arena)
                        : (Nodes){};
    for (size_t i = 0; i < MIN(buffers.count, input_count); i++)
        if (attrs_find(buffers.items[i]->outputs->info.attrs, "sizes")) placements[i] = INPUT_ON_HOST;
}

static Slot *load_operator(Lowering *lowering, Node *node, size_t input_count) {
    const Attrs *attrs = placement_strip_hints(node);
    const uintptr_t key_prefix[] = {(uintptr_t)node->op, (uintptr_t)node->bodies, input_count,
                                    node->output_count};
    Buffer *key = lowering->attrs_key;
    key->size = 0;
    buffer_append(key, key_prefix, sizeof key_prefix);
    attrs_key_append(key, &lowering->graph->weights, attrs, true);
    HashMapEntry *entry = lower_get_shared_entry(lowering, PB_LoadOperator, 0, buffer_get_bytes(key));
    Instruction *instruction = entry->value;
    if (instruction && attrs_equal(instruction->attrs, attrs)) return instruction->outputs;
    instruction = entry->value = instruction_append_to_block(
        lowering, lowering->stages[STAGE_INIT], PB_LoadOperator, SLOTS(lowering->feeds[FEED_MODEL]), 1);
    instruction->attrs = attrs;
    instruction_annotate_string(lowering, instruction, ANNOTATION_OP, node->op->name);
    instruction_annotate_string(lowering, instruction, "domain", domain_normalize(node->op->domain));
    instruction_annotate_int(lowering, instruction, "inputs", (int64_t)input_count);
    instruction_annotate_int(lowering, instruction, "outputs", node->output_count);
    return instruction->outputs;
}

static bool is_omitted(const Value *value) {
    return !value || !value->name->size;
}

// Returns whether `node` may be hoisted to Init. A body may never run, and so may be invalid for these
// constants, which must not make Init fail.
static bool can_hoist_to_init(const Lowering *lowering, const Node *node, const Operation *operation) {
    bool cannot_fail = op_has_trait(node, TRAIT_ELEMENTWISE | TRAIT_VIEW) ||
                       placement_reads_only_shape(node) || node_get_opcode(node) == OP_Transpose ||
                       node_get_opcode(node) == OP_Concat || node_get_opcode(node) == OP_ConstantOfShape ||
                       node_get_opcode(node) == OP_DequantizeLinear;
    bool is_division = node_get_opcode(node) == OP_Div || node_get_opcode(node) == OP_Mod;
    return lowering->block == lowering->stages[STAGE_MAIN] ||
           (operation->is_static && cannot_fail && !is_division);
}

static void infer_shapes(Lowering *lowering, Node *node, Operation *operation) {
    Instruction *inference = nullptr;
    Slots inference_operands = operation->operands;
    for (Value *value = node->outputs; value && value < node->outputs + node->output_count; value++) {
        Slot *shape = is_omitted(value) ? nullptr : lower_find_shape(lowering, value);
        if (!shape && !is_omitted(value)) {
            if (!inference)
                inference =
                    instruction_get_or_append(lowering, PB_InferShape, inference_operands, node->output_count,
                                              can_hoist_to_init(lowering, node, operation));
            shape = lower_intern_shape(lowering, value, &inference->outputs[value->port]);
        }
        lower_get_tensor(lowering, value)->shape = shape;
        PUSH(lowering->arena, operation->operands, shape);
    }
}

static bool has_static_inputs(const Operation *operation) {
    EACH (input, operation->inputs)
        MATCH(!*input || abstract_value_count_elements(abstract_value_get(*input)) >= 0);
    return true;
}

// Loads the operator of `node` and assigns shapes to its outputs.
static Operation prepare_operation(Lowering *lowering, Node *node) {
    Arena *arena = lowering->arena;
    Operation operation = {.is_static = true};
    for (uint32_t i = 0; i < node->input_count; i++)
        if (!input_is_control(&node->inputs[i])) PUSH(arena, operation.inputs, node->inputs[i].value);
    for (uint32_t i = 0; i < node->output_count; i++)
        operation.is_static &= is_omitted(&node->outputs[i]) ||
                               abstract_value_count_elements(abstract_value_get(&node->outputs[i])) >= 0;
    compute_input_placements(lowering, node, &operation);
    operation.handle = load_operator(lowering, node, operation.inputs.count);
    PUSH(arena, operation.operands, operation.handle);
    for (size_t i = 0; i < operation.inputs.count; i++) {
        const Value *input = operation.inputs.items[i];
        Slot *shape = lower_find_descriptor_shape(lowering, node, i);
        PUSH(arena, operation.operands, shape || !input ? shape : lower_get_tensor(lowering, input)->shape);
    }
    for (size_t i = 0; i < operation.inputs.count; i++) {
        const Value *input = operation.inputs.items[i];
        PUSH(arena, operation.operands,
             input && operation.placements[i]
                 ? lower_ensure_on_host(lowering, lower_get_tensor(lowering, input))
                 : nullptr);
    }
    infer_shapes(lowering, node, &operation);
    if (!operation.is_static && has_static_inputs(&operation))
        pass_emit_remark(
            lowering->run, node,
            "the output shape is known only at run time, so the output is allocated outside the arena");
    return operation;
}

bool lower_convert_view(Lowering *lowering, Node *node, Instruction **launch) {
    *launch = nullptr;
    if (!node_get_operand(node, 0) || node->output_count != 1 || node->bodies)
        return fail(lowering->run->error, ERROR_UNPROCESSABLE,
                    "a view needs input 0, one output and no body; the node has %u inputs and %u outputs",
                    node->operand_count, node->output_count);
    LoweredTensor *output = lower_get_tensor(lowering, node->outputs);
    *output = *lower_get_tensor(lowering, node_get_operand(node, 0));
    instruction_add_merged_source(lowering, (output->address ? output->address : output->host)->instruction);
    if (node_get_opcode(node) != OP_Identity) prepare_operation(lowering, node);
    return true;
}

// Returns a reusable duplicate instruction, or nullptr. Sets `*block` to the block for a new instruction.
static Instruction *find_duplicate(Lowering *lowering, HashMapEntry *entry, Slots operands, bool can_move,
                                   Block **block) {
    *block = block_choose_for_operands(lowering, operands, can_move && !lowering->is_pinned);
    if (lowering->is_pinned || !instruction_is_visible(lowering, entry->value)) return nullptr;
    instruction_add_merged_source(lowering, entry->value);
    lowering->merged_count++;
    return entry->value;
}

bool lower_convert_on_host(Lowering *lowering, Node *node, Instruction **launch) {
    Operation operation = prepare_operation(lowering, node);
    Slots operands = operation.operands;
    size_t input_count = placement_reads_only_shape(node) ? 0 : operation.inputs.count;
    for (size_t i = 0; i < input_count; i++)
        if (operation.inputs.items[i])
            operands.items[1 + input_count + i] =
                lower_ensure_on_host(lowering, lower_get_tensor(lowering, operation.inputs.items[i]));
    Block *block;
    HashMapEntry *entry = instruction_get_duplicate_entry(lowering, PB_HostCompute, operands);
    Instruction *instruction =
        find_duplicate(lowering, entry, operands, can_hoist_to_init(lowering, node, &operation), &block);
    if (!instruction) {
        instruction = entry->value = *launch =
            instruction_append_to_block(lowering, block, PB_HostCompute, operands, node->output_count);
        instruction_annotate_string(lowering, instruction, ANNOTATION_OP, node->op->name);
    }
    for (uint32_t i = 0; i < node->output_count; i++)
        lower_get_tensor(lowering, &node->outputs[i])->host = &instruction->outputs[i];
    return true;
}

bool lower_convert_operator(Lowering *lowering, Node *node, Instruction **launch) {
    Arena *arena = lowering->arena;
    Operation operation = prepare_operation(lowering, node);
    bool can_hoist = operation.is_static || lowering->block == lowering->stages[STAGE_MAIN];
    Slots operands = {};
    PUSH(arena, operands, nullptr);
    PUSH(arena, operands, operation.handle);
    PUSH(arena, operands,
         instruction_get_or_append(lowering, PB_Tiling, operation.operands, 1, can_hoist)->outputs);
    PUSH(arena, operands, placement_is_collective(node) ? lowering->feeds[FEED_NOTIFIES] : nullptr);
    for (size_t i = 0; i < operation.inputs.count; i++) {
        const Value *input = operation.inputs.items[i];
        PUSH(arena, operands,
             input && operation.placements[i] != INPUT_ON_HOST
                 ? lower_ensure_on_device(lowering, lower_get_tensor(lowering, input))
                 : nullptr);
    }
    Block *block;
    HashMapEntry *entry = instruction_get_duplicate_entry(lowering, PB_Launch, operands);
    Instruction *instruction =
        find_duplicate(lowering, entry, operands, can_hoist_to_init(lowering, node, &operation), &block);
    size_t first_output = operands.count;
    if (!instruction) {
        for (Value *value = node->outputs; value && value < node->outputs + node->output_count; value++)
            PUSH(arena, operands,
                 is_omitted(value) ? nullptr
                                   : lower_allocate_buffer(lowering, block,
                                                           lower_get_tensor(lowering, value)->shape, value));
        instruction = entry->value = *launch =
            lower_enqueue_instruction(lowering, block, PB_Launch, operands, node->output_count);
        instruction->priority = lowering->priority;
        instruction->overwritable_inputs = lower_find_overwritable_inputs(lowering, node);
        instruction_annotate_string(lowering, instruction, ANNOTATION_OP, node->op->name);
        instruction_annotate_int(lowering, instruction, ANNOTATION_COST,
                                 placement_estimate_duration_ns(&lowering->placement, node));
    }
    for (uint32_t i = 0; i < node->output_count; i++)
        lower_get_tensor(lowering, &node->outputs[i])->address =
            instruction->operands.items[first_output + i];
    return true;
}
