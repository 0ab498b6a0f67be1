// Data movement as index arithmetic. A movement is applied to each node of an expression, down to the strides
// of its Loads. If a node does not allow that, the expression is stored, and the movement applies to its
// Load.
#include "transforms/fuse/cpu/draft.h"

// Bounds the nodes that one movement copies.
constexpr int MAX_MOVED_COST = 256;

// Consecutive axes of the operand and of the result that have the same number of elements. Neither list has
// an axis of extent 1. A transposition has one group for each axis.
typedef struct {
    const int *from, *to;
    int from_count, to_count;
} AxisGroup;

// A transposition or a reshape if it has groups, else a slice.
typedef struct {
    KernelDraft *draft;
    const Expr **from, **to; // the extents of the operand and of the result
    VEC(AxisGroup) groups;
    bool is_slice;
    int axis;                 // of a slice
    const Expr *start, *step; // of a slice
    HashMap moved;            // from a tensor to its counterpart
} Movement;

static bool is_single_axis(const AxisGroup *group) {
    return group->from_count == 1 && group->to_count == 1;
}

// Maps the axes in `mask`, each of which must be a group of its own.
static bool map_axis_mask(const Movement *movement, uint64_t mask, uint64_t *mapped) {
    *mapped = 0;
    EACH (group, movement->groups) {
        if (!is_single_axis(group) || !(mask >> *group->from & 1)) continue;
        mask &= ~(UINT64_C(1) << *group->from);
        *mapped |= UINT64_C(1) << *group->to;
    }
    return !mask;
}

// Sets the axes of `group` in `result`. Unless the group is one axis, `tensor` must either be invariant along
// all of it, or span it, with strides that one index can address.
static bool map_axis_group(const Movement *movement, const AxisGroup *group, const DraftTensor *tensor,
                           DraftTensor *result) {
    LoopContext *loops = movement->draft->loops;
    if (is_single_axis(group)) {
        result->extents[*group->to] = tensor->extents[*group->from];
        result->strides[*group->to] = tensor->strides[*group->from];
        return true;
    }
    bool is_invariant = true, spans_group = true;
    const Expr *stride =
        group->from_count ? tensor->strides[group->from[group->from_count - 1]] : loops->zero;
    const Expr *next_stride = stride;
    for (int i = group->from_count; i--;) {
        int axis = group->from[i];
        is_invariant &= tensor->extents[axis] == loops->one;
        spans_group &= tensor->extents[axis] == movement->from[axis] &&
                       (!tensor->offset || tensor->strides[axis] == next_stride);
        next_stride = sym_multiply(loops->symbols, next_stride, movement->from[axis]);
    }
    if (is_invariant) return group->from_count;
    MATCH(spans_group);
    for (int i = group->to_count; i--;) {
        MATCH(stride || !tensor->offset);
        result->extents[group->to[i]] = movement->to[group->to[i]];
        result->strides[group->to[i]] = stride;
        stride = sym_multiply(loops->symbols, stride, movement->to[group->to[i]]);
    }
    return true;
}

static bool map_axes(const Movement *movement, const DraftTensor *tensor, DraftTensor *result) {
    const KernelDraft *draft = movement->draft;
    uint64_t grouped_axes = 0;
    for (int i = 0; i < draft->rank; i++) result->extents[i] = draft->loops->one;
    EACH (group, movement->groups) {
        MATCH(map_axis_group(movement, group, tensor, result));
        for (int i = 0; i < group->from_count; i++) grouped_axes |= UINT64_C(1) << group->from[i];
    }
    for (int i = 0; i < draft->rank; i++)
        MATCH(grouped_axes >> i & 1 || tensor->extents[i] == draft->loops->one);
    MATCH(map_axis_mask(movement, tensor->axis_mask, &result->axis_mask));
    return tensor->opcode != PB_Reduce || result->axis_mask == tensor->axis_mask;
}

static bool slice_axis(const Movement *movement, const DraftTensor *tensor, DraftTensor *result) {
    Symbols *symbols = movement->draft->loops->symbols;
    int axis = movement->axis;
    MATCH(tensor->extents[axis] == movement->from[axis] && !(tensor->axis_mask >> axis & 1));
    result->extents[axis] = movement->to[axis];
    if (!tensor->offset) return tensor->operand_count;
    result->offset =
        sym_add(symbols, tensor->offset, sym_multiply(symbols, movement->start, tensor->strides[axis]));
    result->strides[axis] = sym_multiply(symbols, tensor->strides[axis], movement->step);
    return result->offset && result->strides[axis];
}

// Movements may cancel each other.
static bool reads_whole_buffer(KernelDraft *draft, const DraftTensor *tensor) {
    const Expr *count = draft->loops->one;
    MATCH(tensor->opcode == PB_Load && tensor->offset == draft->loops->zero);
    for (int i = draft->rank; i--;) {
        MATCH(tensor->extents[i] == draft->loops->one || tensor->strides[i] == count);
        count = sym_multiply(draft->loops->symbols, count, tensor->extents[i]);
    }
    const LoopSizes *shape = &tensor->buffer->shape;
    return count && count == sym_multiply_all(draft->loops->symbols, shape->items, shape->rank);
}

// Returns nullptr if the movement cannot be applied to the expression.
static DraftTensor *move_expression(Movement *movement, DraftTensor *tensor) {
    KernelDraft *draft = movement->draft;
    const Expr *one = draft->loops->one;
    tensor = draft_get_current(tensor);
    if (movement->is_slice && tensor->extents[movement->axis] == one && movement->from[movement->axis] != one)
        return tensor;
    HashMapEntry *entry = hash_map_get_or_add(&movement->moved, HASH_KEY(tensor));
    if (entry->value) return entry->value;
    DraftTensor result = *tensor;
    result.extents = CLONE(draft->arena, tensor->extents, draft->rank);
    result.strides = CLONE(draft->arena, tensor->strides, draft->rank);
    if (!(movement->is_slice ? slice_axis : map_axes)(movement, tensor, &result)) return nullptr;
    result.is_whole_buffer = reads_whole_buffer(draft, &result);
    if (!tensor->offset) result.strides = nullptr;
    result.operands = NEW_ARRAY(draft->arena, DraftTensor *, tensor->operand_count);
    for (uint32_t i = 0; i < tensor->operand_count; i++) {
        if (!tensor->operands[i]) continue;
        result.operands[i] = move_expression(movement, tensor->operands[i]);
        if (!result.operands[i]) return nullptr;
    }
    return entry->value = draft_add_tensor(draft, result);
}

static DraftTensor *try_movement(Movement *movement, DraftTensor *tensor) {
    movement->moved = hash_map_new(movement->draft->arena);
    return tensor->cost > MAX_MOVED_COST ? nullptr : move_expression(movement, tensor);
}

// For a movement that every Load allows, unless its sizes are too complex.
static DraftTensor *apply_movement(Movement *movement, DraftTensor *tensor) {
    DraftTensor *result = try_movement(movement, tensor);
    if (!result) result = try_movement(movement, draft_materialize_tensor(movement->draft, tensor));
    if (!result) draft_check_size(movement->draft, nullptr);
    return result ? result : tensor;
}

DraftTensor *draft_transpose_tensor(KernelDraft *draft, DraftTensor *tensor, const int *perm) {
    Movement movement = {.draft = draft};
    int axes[MAX_RANK];
    for (int i = 0; i < draft->rank; i++) {
        axes[i] = i;
        PUSH(draft->arena, movement.groups,
             (AxisGroup){.from = &perm[i], .to = &axes[i], .from_count = 1, .to_count = 1});
    }
    return apply_movement(&movement, draft_get_current(tensor));
}

DraftTensor *draft_slice_tensor(KernelDraft *draft, DraftTensor *tensor, int axis, const Expr *start,
                                const Expr *count, int64_t step) {
    tensor = draft_get_current(tensor);
    if (start == draft->loops->zero && step == 1 && count == tensor->extents[axis]) return tensor;
    // Each slice of a row would compute the row's reductions again.
    if (tensor->reduced_axes >> axis & 1) tensor = draft_materialize_tensor(draft, tensor);
    Movement movement = {.draft = draft,
                         .from = tensor->extents,
                         .to = CLONE(draft->arena, tensor->extents, draft->rank),
                         .is_slice = true,
                         .axis = axis,
                         .start = start,
                         .step = sym_make_constant(draft->loops->symbols, step)};
    movement.to[axis] = count;
    return apply_movement(&movement, tensor);
}

// Returns the number of axes whose extent is not 1, and stores them in `axes`.
static int list_varying_axes(const KernelDraft *draft, const Expr **extents, int *axes) {
    int count = 0;
    for (int i = 0; i < draft->rank; i++)
        if (extents[i] != draft->loops->one) axes[count++] = i;
    return count;
}

static const Expr *multiply_extents(const Movement *movement, const Expr **extents, const int *axes,
                                    int count) {
    const Expr *product = movement->draft->loops->one;
    for (int i = 0; i < count; i++)
        product = sym_multiply(movement->draft->loops->symbols, product, extents[axes[i]]);
    return product;
}

// Moves the smallest group at one end of `rest` to the movement. Returns false if there is none.
static bool split_off_group(Movement *movement, AxisGroup *rest, bool is_trailing) {
    for (int from_count = 1; from_count <= rest->from_count; from_count++) {
        for (int to_count = 1; to_count <= rest->to_count; to_count++) {
            AxisGroup group = {.from = rest->from + (is_trailing ? rest->from_count - from_count : 0),
                               .to = rest->to + (is_trailing ? rest->to_count - to_count : 0),
                               .from_count = from_count,
                               .to_count = to_count};
            const Expr *count = multiply_extents(movement, movement->from, group.from, from_count);
            if (!count || count == movement->draft->loops->zero ||
                count != multiply_extents(movement, movement->to, group.to, to_count))
                continue;
            PUSH(movement->draft->arena, movement->groups, group);
            *rest = (AxisGroup){.from = rest->from + (is_trailing ? 0 : from_count),
                                .to = rest->to + (is_trailing ? 0 : to_count),
                                .from_count = rest->from_count - from_count,
                                .to_count = rest->to_count - to_count};
            return true;
        }
    }
    return false;
}

// The axes that remain between the provable groups have equal counts because the totals are checked.
DraftTensor *draft_reshape_tensor(KernelDraft *draft, DraftTensor *tensor, const Expr **extents) {
    tensor = draft_get_current(tensor);
    if (!memcmp(tensor->extents, extents, (size_t)draft->rank * sizeof *extents)) return tensor;
    draft_require_equal(draft, draft_multiply_sizes(draft, tensor->extents, draft->rank),
                        draft_multiply_sizes(draft, extents, draft->rank));
    if (tensor->is_whole_buffer) return draft_load_buffer(draft, tensor->buffer, extents);
    Movement movement = {.draft = draft, .from = tensor->extents, .to = extents};
    int from_axes[MAX_RANK], to_axes[MAX_RANK];
    AxisGroup rest = {.from = from_axes,
                      .to = to_axes,
                      .from_count = list_varying_axes(draft, tensor->extents, from_axes),
                      .to_count = list_varying_axes(draft, extents, to_axes)};
    while (split_off_group(&movement, &rest, true) || split_off_group(&movement, &rest, false)) continue;
    if (rest.from_count || rest.to_count) PUSH(draft->arena, movement.groups, rest);
    // A group of one axis keeps its extent, which here may be another expression than the requested one.
    DraftTensor *result = is_single_axis(&rest) ? nullptr : try_movement(&movement, tensor);
    return result ? result : draft_load_buffer(draft, draft_store_tensor(draft, tensor)->buffer, extents);
}
