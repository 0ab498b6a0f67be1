// Shapes, constants and buffers, and the copies between the host and the device.
#include "backend/lower/convert.h"
#include "rewrite/attrs_key.h"

// Larger buffers are allocated outside the workspace, so that its offsets cannot overflow.
constexpr int64_t MAX_STATIC_BYTES = INT64_C(1) << 40;

LoweredTensor *lower_get_tensor(Lowering *lowering, const Value *value) {
    LoweredTensor **outputs = &lowering->tensors[value->node->id];
    if (!*outputs) *outputs = NEW_ARRAY(lowering->arena, LoweredTensor, value->node->output_count);
    return &(*outputs)[value->port];
}

static Instruction *append_constant(Lowering *lowering, const Attrs *attrs) {
    Instruction *instruction =
        instruction_append_to_block(lowering, lowering->stages[STAGE_INIT], OP_Const, (Slots){}, 1);
    instruction->attrs = attrs;
    return instruction;
}

static const Attrs *make_constant_attrs(Lowering *lowering, DType dtype, int rank, const int64_t *sizes,
                                        const void *data) {
    Graph *graph = lowering->graph;
    const Literal *literal = literal_new(&graph->weights, dtype, rank, sizes, data);
    return attrs_set(graph->arena, nullptr, attr_from_tensor(graph->arena, "value", literal));
}

Slot *lower_emit_static_shape(Lowering *lowering, DType dtype, int rank, const int64_t *sizes) {
    HashMapEntry *entry = lower_get_shared_entry(lowering, OP_Shape, dtype,
                                                 (Bytes){(const char *)sizes, (size_t)rank * sizeof *sizes});
    if (entry->value) return entry->value;
    Instruction *instruction =
        append_constant(lowering, make_constant_attrs(lowering, DT_INT64, 1, &(int64_t){rank}, sizes));
    instruction_annotate_string(lowering, instruction, ANNOTATION_DTYPE, dtype ? dtype_get_name(dtype) : "");
    int64_t bytes = dtype_count_bytes(dtype, literal_count_elements(rank, sizes));
    instruction->outputs->bytes = bytes <= MAX_STATIC_BYTES ? bytes : -1;
    return entry->value = instruction->outputs;
}

LoweredTensor lower_emit_constant(Lowering *lowering, const Attrs *attrs) {
    const Attr *value = attrs_find(attrs, "value");
    Buffer *key = lowering->attrs_key;
    key->size = 0;
    attrs_key_append(key, &lowering->graph->weights, attrs, true);
    HashMapEntry *entry = lower_get_shared_entry(lowering, OP_Const, 0, buffer_get_bytes(key));
    Instruction *constant = entry->value;
    const Attr *other = constant ? attrs_find(constant->attrs, "value") : nullptr;
    if (other && value->kind == ATTR_TENSOR && other->kind == ATTR_TENSOR &&
        literal_equal(*value->tensors, *other->tensors))
        instruction_add_merged_source(lowering, constant);
    else
        constant = entry->value = append_constant(lowering, attrs);
    const SparseLiteral *sparse = value->kind == ATTR_SPARSE ? *value->sparse : nullptr;
    const Literal *literal = sparse ? sparse->values : *value->tensors;
    return (LoweredTensor){.shape = lower_emit_static_shape(lowering, literal->dtype,
                                                            sparse ? sparse->rank : literal->rank,
                                                            sparse ? sparse->dims : literal->dims),
                           .host = constant->outputs};
}

Slot *lower_emit_host_scalar(Lowering *lowering, DType dtype, int64_t value) {
    int64_t data = 0;
    element_set_integer(dtype, &data, 0, value);
    return lower_emit_constant(lowering, make_constant_attrs(lowering, dtype, 0, &data, &data)).host;
}

// Symbolic sizes are interned, so tensors whose sizes are the same pointers have one shape.
static HashMapEntry *get_symbolic_shape_entry(Lowering *lowering, const AbstractValue *abstract_value) {
    if (abstract_value->kind != TYPE_TENSOR || abstract_value->rank < 0 || !abstract_value->dtype)
        return nullptr;
    return lower_get_shared_entry(
        lowering, PB_InferShape, abstract_value->dtype,
        (Bytes){(const char *)abstract_value->dims, (size_t)abstract_value->rank * sizeof(Expr *)});
}

Slot *lower_find_shape(Lowering *lowering, const Value *value) {
    const AbstractValue *abstract_value = abstract_value_get(value);
    int64_t sizes[MAX_RANK];
    if (abstract_value->kind == TYPE_TENSOR && abstract_value->dtype &&
        abstract_value_get_static_sizes(abstract_value, sizes))
        return lower_emit_static_shape(lowering, abstract_value->dtype, abstract_value->rank, sizes);
    HashMapEntry *entry = get_symbolic_shape_entry(lowering, abstract_value);
    Slot *shape = entry ? entry->value : nullptr;
    return shape && instruction_is_visible(lowering, shape->instruction) ? shape : nullptr;
}

Slot *lower_intern_shape(Lowering *lowering, const Value *value, Slot *computed) {
    Slot *known = lower_find_shape(lowering, value);
    HashMapEntry *entry = known ? nullptr : get_symbolic_shape_entry(lowering, abstract_value_get(value));
    if (entry) entry->value = computed;
    return known ? known : computed;
}

static Slot *emit_byte_size(Lowering *lowering, Slot *shape) {
    return instruction_get_or_append(lowering, PB_CalcSize, SLOTS(shape), 1, true)->outputs;
}

static Slot *emit_output_buffer(Lowering *lowering, Slot *shape, const Input *output) {
    Instruction *buffer =
        instruction_append(lowering, PB_OutputBuffer, SLOTS(emit_byte_size(lowering, shape)), 1);
    instruction_annotate_int(lowering, buffer, "index", input_get_index(output));
    device_buffer_new(lowering, buffer->outputs, lowering->stream, false)->bytes = shape->bytes;
    Instruction *tensor =
        instruction_new(lowering, lowering->block, PB_BuildTensor, SLOTS(shape, buffer->outputs), 1);
    instruction_annotate_string(lowering, tensor, ANNOTATION_TENSOR, output->value->name->string);
    lowering->block->results.items[input_get_index(output)] = tensor->outputs;
    return buffer->outputs;
}

// Returns the first graph output that uses `value` and has no buffer yet, or nullptr.
static const Input *find_unbound_output(const Lowering *lowering, const Value *value) {
    const Input *first = nullptr;
    if (!value || value->node->scope != lowering->graph->root) return nullptr;
    EACH_USE (use, value) {
        bool is_unbound = node_get_opcode(use->user) == OP_NetOutput &&
                          !lowering->stages[STAGE_MAIN]->results.items[input_get_index(use)];
        if (is_unbound && (!first || use < first)) first = use;
    }
    return first;
}

Slot *lower_allocate_buffer(Lowering *lowering, Block *block, Slot *shape, const Value *value) {
    const Input *output =
        block == lowering->stages[STAGE_MAIN] ? find_unbound_output(lowering, value) : nullptr;
    if (output) return emit_output_buffer(lowering, shape, output);
    Instruction *alloc = instruction_append_to_block(lowering, block, PB_Alloc,
                                                     SLOTS(nullptr, emit_byte_size(lowering, shape)), 1);
    if (value) instruction_annotate_string(lowering, alloc, ANNOTATION_TENSOR, value->name->string);
    if (shape->bytes >= 0) instruction_annotate_int(lowering, alloc, ANNOTATION_BYTES, shape->bytes);
    device_buffer_new(lowering, alloc->outputs, alloc->stream, true)->bytes = shape->bytes;
    return alloc->outputs;
}

Instruction *lower_enqueue_instruction(Lowering *lowering, Block *block, OpCode opcode, Slots operands,
                                       size_t write_count) {
    Instruction *instruction =
        instruction_append_to_block(lowering, block, opcode, operands, opcode == PB_CopyD2H);
    instruction->write_count = (uint32_t)write_count;
    for (size_t i = operands.count - write_count; i < operands.count; i++)
        if (operands.items[i]) operands.items[i]->buffer->writer = instruction;
    return instruction;
}

static Slot *load_weight(Lowering *lowering, const LoweredTensor *tensor) {
    Instruction *constant = tensor->host->instruction;
    Instruction *weight = instruction_get_or_append(
        lowering, PB_LoadWeight, SLOTS(lowering->feeds[FEED_WEIGHTS], tensor->host), 1, true);
    weight->source = constant->source;
    if (!weight->outputs->buffer)
        device_buffer_new(lowering, weight->outputs, 0, true)->bytes =
            constant->opcode == OP_Const ? attrs_count_payload_bytes(constant->attrs) : tensor->shape->bytes;
    return weight->outputs;
}

Slot *lower_ensure_on_device(Lowering *lowering, const LoweredTensor *tensor) {
    if (tensor->address) return tensor->address;
    OpCode source = tensor->host->instruction->opcode;
    if (source == OP_Const || source == PB_ConstData) return load_weight(lowering, tensor);
    HashMapEntry *entry = lower_get_shared_entry(lowering, PB_CopyH2D, 0, HASH_KEY(tensor->host));
    if (!instruction_is_visible(lowering, entry->value)) {
        Block *block = block_choose_for_operands(lowering, SLOTS(tensor->shape, tensor->host), true);
        Slot *address = lower_allocate_buffer(lowering, block, tensor->shape, nullptr);
        entry->value =
            lower_enqueue_instruction(lowering, block, PB_CopyH2D, SLOTS(nullptr, tensor->host, address), 1);
    }
    return LAST(((Instruction *)entry->value)->operands);
}

// A copy follows the writer on its stream, and so needs no event.
static int choose_copy_stream(const Lowering *lowering, const Slot *address) {
    return address->instruction->block == lowering->block ? address->buffer->stream
                                                          : lowering->block->main_stream;
}

Slot *lower_ensure_on_host(Lowering *lowering, const LoweredTensor *tensor) {
    if (tensor->host) return tensor->host;
    HashMapEntry *entry = lower_get_shared_entry(lowering, PB_CopyD2H, 0, HASH_KEY(tensor->address));
    if (!instruction_is_visible(lowering, entry->value)) {
        Slots operands = SLOTS(nullptr, tensor->shape, tensor->address);
        Instruction *copy = entry->value = lower_enqueue_instruction(
            lowering, block_choose_for_operands(lowering, operands, true), PB_CopyD2H, operands, 0);
        if (copy->block == lowering->block) copy->stream = choose_copy_stream(lowering, tensor->address);
    }
    return ((Instruction *)entry->value)->outputs;
}

static void copy_to_buffer(Lowering *lowering, const LoweredTensor *tensor, Slot *target) {
    bool is_computed_on_host = !tensor->address && tensor->host->instruction->opcode != OP_Const;
    Instruction *copy =
        is_computed_on_host
            ? lower_enqueue_instruction(lowering, lowering->block, PB_CopyH2D,
                                        SLOTS(nullptr, tensor->host, target), 1)
            : lower_enqueue_instruction(lowering, lowering->block, PB_CopyD2D,
                                        SLOTS(nullptr, emit_byte_size(lowering, tensor->shape),
                                              lower_ensure_on_device(lowering, tensor), target),
                                        1);
    instruction_add_dependency(lowering, copy, tensor->control_dependency);
}

Slot *lower_transfer_ownership(Lowering *lowering, const LoweredTensor *tensor, bool can_move) {
    Slot *address = tensor->address;
    if (!can_move || !address || address->instruction->block != lowering->block ||
        !address->buffer->is_owned || address->buffer->is_transferred) {
        address = lower_allocate_buffer(lowering, lowering->block, tensor->shape, nullptr);
        copy_to_buffer(lowering, tensor, address);
    }
    address->buffer->is_transferred = true;
    return address;
}

void lower_copy_to_output(Lowering *lowering, const Value *value) {
    const LoweredTensor *tensor = lower_get_tensor(lowering, value);
    for (const Input *output; (output = find_unbound_output(lowering, value));)
        copy_to_buffer(lowering, tensor, emit_output_buffer(lowering, tensor->shape, output));
}
