#include "transforms/fuse/cpu/draft.h"

constexpr int MAX_COST = 1 << 20;

void draft_fail(KernelDraft *draft, const char *reason) {
    if (!draft->failure_reason) draft->failure_reason = reason;
}

const Expr *draft_check_size(KernelDraft *draft, const Expr *size) {
    if (!size) draft_fail(draft, "a size or stride is too complex for a size expression");
    return size ? size : draft->loops->one;
}

const Expr *draft_multiply_sizes(KernelDraft *draft, const Expr *const *sizes, int count) {
    return draft_check_size(draft, sym_multiply_all(draft->loops->symbols, sizes, count));
}

void draft_require_equal(KernelDraft *draft, const Expr *a, const Expr *b) {
    if (a == b) return;
    if (loop_size_provably_differs(draft->loops->symbols, a, b))
        draft_fail(draft, "its sizes are incompatible");
    EACH (pair, draft->equal_sizes)
        if ((pair->declared == a && pair->actual == b) || (pair->declared == b && pair->actual == a)) return;
    PUSH(draft->arena, draft->equal_sizes, (SizePair){.declared = a, .actual = b});
}

const Expr **draft_pad_shape(KernelDraft *draft, const LoopSizes *shape) {
    const Expr **extents = NEW_ARRAY(draft->arena, const Expr *, draft->rank);
    for (int i = 0, padding_count = draft->rank - shape->rank; i < draft->rank; i++)
        extents[i] = i < padding_count ? draft->loops->one : shape->items[i - padding_count];
    return extents;
}

LoopSizes draft_get_shape(const KernelDraft *draft, const DraftTensor *tensor, int rank) {
    LoopSizes shape = {.rank = rank};
    memcpy(shape.items, tensor->extents + draft->rank - rank, (size_t)rank * sizeof(Expr *));
    return shape;
}

// Also checks that the contiguous strides can be expressed, so that storing the tensor later cannot fail.
static void set_strides(KernelDraft *draft, DraftTensor *tensor) {
    const Expr **strides = NEW_ARRAY(draft->arena, const Expr *, draft->rank), *count = draft->loops->one;
    for (int i = draft->rank; i--;) {
        tensor->extents[i] = draft_check_size(draft, tensor->extents[i]);
        strides[i] = tensor->extents[i] == draft->loops->one ? draft->loops->zero
                     : tensor->strides                       ? draft_check_size(draft, tensor->strides[i])
                                                             : count;
        count = draft_check_size(draft, sym_multiply(draft->loops->symbols, count, tensor->extents[i]));
    }
    tensor->strides = strides;
}

DraftTensor *draft_add_tensor(KernelDraft *draft, DraftTensor tensor) {
    set_strides(draft, &tensor);
    if (!tensor.origin) tensor.origin = draft->origin;
    tensor.reduced_axes = tensor.opcode == PB_Reduce ? tensor.axis_mask : 0;
    tensor.cost = tensor.operand_count > 0;
    for (uint32_t i = 0; i < tensor.operand_count; i++) {
        const DraftTensor *operand = tensor.operands[i];
        if (!operand) continue;
        tensor.reduced_axes |= operand->reduced_axes;
        tensor.cost = MIN(tensor.cost + operand->cost, MAX_COST);
    }
    return CLONE(draft->arena, &tensor, 1);
}

DraftTensor *draft_load_buffer(KernelDraft *draft, DraftBuffer *buffer, const Expr **extents) {
    return draft_add_tensor(draft, (DraftTensor){.opcode = PB_Load,
                                                 .dtype = buffer->dtype,
                                                 .extents = extents,
                                                 .buffer = buffer,
                                                 .offset = draft->loops->zero,
                                                 .is_whole_buffer = true});
}

DraftTensor *draft_get_current(DraftTensor *tensor) {
    while (tensor->reload) tensor = tensor->reload;
    return tensor;
}

DraftTensor *draft_store_tensor(KernelDraft *draft, DraftTensor *tensor) {
    DraftBuffer *buffer = NEW(draft->arena, DraftBuffer);
    *buffer = (DraftBuffer){
        .dtype = tensor->dtype, .shape = draft_get_shape(draft, tensor, draft->rank), .stored = tensor};
    return tensor->reload = draft_load_buffer(draft, buffer, tensor->extents);
}

DraftTensor *draft_materialize_tensor(KernelDraft *draft, DraftTensor *tensor) {
    tensor = draft_get_current(tensor);
    return tensor->opcode == PB_Load ? tensor : draft_store_tensor(draft, tensor);
}

// A temporary that holds exactly the result becomes the output, since Loads do not depend on its shape.
DraftBuffer *draft_add_output(KernelDraft *draft, DraftTensor *tensor, int rank, bool may_share) {
    DraftTensor *load = draft_materialize_tensor(draft, tensor);
    DraftBuffer *buffer = load->buffer;
    LoopSizes shape = draft_get_shape(draft, load, rank);
    if (may_share && load->is_whole_buffer && buffer->is_output && loop_sizes_equal(&shape, &buffer->shape))
        return buffer;
    if (!load->is_whole_buffer || buffer->source || buffer->is_output)
        buffer = draft_store_tensor(draft, load)->buffer;
    buffer->is_output = true;
    buffer->shape = shape;
    draft_require_equal(draft, draft_multiply_sizes(draft, buffer->stored->extents, draft->rank),
                        draft_multiply_sizes(draft, load->extents, draft->rank));
    PUSH(draft->arena, draft->outputs, buffer);
    return buffer;
}

static const Expr **broadcast_extents(KernelDraft *draft, const Expr **left, const Expr **right) {
    LoopContext *loops = draft->loops;
    const Expr **extents = NEW_ARRAY(draft->arena, const Expr *, draft->rank);
    for (int i = 0; i < draft->rank; i++) {
        if (!loop_sizes_can_broadcast(loops, left[i], right[i]))
            draft_fail(draft, "its sizes are incompatible");
        extents[i] = draft_check_size(draft, sym_broadcast(loops->symbols, left[i], right[i]));
    }
    return extents;
}

DraftTensor *draft_add_elementwise(KernelDraft *draft, OpCode opcode, const Attrs *attrs, DType dtype,
                                   DraftTensor **operands, uint32_t count) {
    const Expr **extents = operands[0]->extents;
    for (uint32_t i = 1; i < count; i++)
        if (operands[i]) extents = broadcast_extents(draft, extents, operands[i]->extents);
    return draft_add_tensor(draft, (DraftTensor){.opcode = opcode,
                                                 .attrs = attrs,
                                                 .dtype = dtype,
                                                 .extents = extents,
                                                 .operands = operands,
                                                 .operand_count = count});
}

DraftTensor *draft_add_broadcast(KernelDraft *draft, DraftTensor *tensor, const Expr **extents) {
    size_t list_size = (size_t)draft->rank * sizeof *extents;
    tensor = draft_get_current(tensor);
    extents = broadcast_extents(draft, tensor->extents, extents);
    if (!memcmp(extents, tensor->extents, list_size)) return tensor;
    // The verifier derives the extents from the declared ones again.
    if (memcmp(extents, broadcast_extents(draft, tensor->extents, extents), list_size) != 0)
        draft_fail(draft, "a broadcast size is too complex for a size expression");
    return draft_add_tensor(draft, (DraftTensor){.opcode = PB_Broadcast,
                                                 .dtype = tensor->dtype,
                                                 .extents = extents,
                                                 .operands = CLONE(draft->arena, &tensor, 1),
                                                 .operand_count = 1});
}

DraftTensor *draft_add_concat(KernelDraft *draft, DraftTensor **operands, uint32_t count, int axis,
                              const Expr **extents) {
    Symbols *symbols = draft->loops->symbols;
    extents[axis] = draft->loops->zero;
    for (uint32_t i = 0; i < count; i++) {
        for (int j = 0; j < draft->rank; j++)
            for (uint32_t k = 0; j != axis && k < i; k++)
                if (loop_size_provably_differs(symbols, operands[k]->extents[j], operands[i]->extents[j]))
                    draft_fail(draft, "its sizes are incompatible");
        extents[axis] = sym_add(symbols, extents[axis], operands[i]->extents[axis]);
    }
    return draft_add_tensor(draft, (DraftTensor){.opcode = OP_Concat,
                                                 .dtype = operands[0]->dtype,
                                                 .extents = extents,
                                                 .operands = operands,
                                                 .operand_count = count,
                                                 .axis_mask = UINT64_C(1) << axis});
}

DraftTensor *draft_add_reduce(KernelDraft *draft, DraftTensor *tensor, LoopReductionKind kind,
                              int axis_count) {
    const Expr **extents = CLONE(draft->arena, tensor->extents, draft->rank);
    uint64_t axis_mask = 0;
    for (int axis = draft->rank - axis_count; axis < draft->rank; axis++) {
        axis_mask |= UINT64_C(1) << axis;
        extents[axis] = draft->loops->one;
    }
    return draft_add_tensor(draft, (DraftTensor){.opcode = PB_Reduce,
                                                 .dtype = tensor->dtype,
                                                 .extents = extents,
                                                 .operands = CLONE(draft->arena, &tensor, 1),
                                                 .operand_count = 1,
                                                 .axis_mask = axis_mask,
                                                 .reduction = kind});
}
