// The instructions of Loop and Scan: the iteration counter, and slicing and stacking along an axis.
#include "executor/step.h"

#include <inttypes.h>

static bool set_scalar(const Step *step, DType dtype, int64_t value) {
    step->results[0] = slot_value_new_host(dtype, (size_t)dtype_count_bytes(dtype, 1));
    element_set_integer(dtype, step->results[0]->data, 0, value);
    return true;
}

static bool test_iteration(const Step *step) {
    int64_t iteration, limit = INT64_MAX, condition;
    return step_read_integer(step, 0, &iteration) &&
           (!step->operands[1] || step_read_integer(step, 1, &limit)) &&
           step_read_integer(step, 2, &condition) &&
           set_scalar(step, DT_BOOL, condition && iteration < limit);
}

static bool count_iteration(const Step *step) {
    int64_t iteration;
    return step_read_integer(step, 0, &iteration) &&
           set_scalar(step, DT_INT64, (int64_t)((uint64_t)iteration + 1));
}

// Normalises the instruction's axis for the tensor `shape` with `added_rank` more axes.
static bool resolve_axis(const Step *step, const SlotValue *shape, int added_rank, int *axis) {
    int64_t requested = step->instruction->axis;
    int rank = layout_is_tensor(&shape->layout) ? shape->layout.types->rank + added_rank : 0;
    if (requested < -rank || requested >= rank || rank > MAX_RANK)
        return fail(step->error, ERROR_UNPROCESSABLE, "axis %" PRId64 " is out of range for %s", requested,
                    layout_format(step->scratch, &shape->layout));
    *axis = (int)(requested < 0 ? requested + rank : requested);
    return true;
}

static bool get_axis_size(const Step *step) {
    int axis;
    return resolve_axis(step, step->operands[0], 0, &axis) &&
           set_scalar(step, DT_INT64, step->operands[0]->layout.types->dims[axis].size);
}

static bool compute_slice_shape(const Step *step) {
    int axis;
    int64_t sizes[MAX_RANK];
    TRY(resolve_axis(step, step->operands[0], 0, &axis));
    const Type *type = step->operands[0]->layout.types;
    for (int i = 0; i < type->rank - 1; i++) sizes[i] = type->dims[i + (i >= axis)].size;
    Layout layout = layout_from_type(type_from_sizes(step->scratch, type->dtype, type->rank - 1, sizes));
    return step_set_shape(step, 0, &layout);
}

// A tensor as blocks, one for each index of the axes before the sliced one.
typedef struct {
    size_t block_count; // the product of the sizes before the axis
    size_t slice_count; // the size of the axis
    size_t slice_size;  // the bytes of one slice in all blocks
} Slicing;

// Copies between slice `index` of `whole` and `slice`, in the direction that the instruction has.
static bool copy_slice(const Step *step, Slicing slicing, size_t index, SlotValue *whole, SlotValue *slice) {
    Backend *backend = step->executor->backend;
    char *whole_data, *slice_data;
    if (!slicing.slice_size) return true;
    TRY(step_get_memory(step, whole, slicing.slice_size * slicing.slice_count, &whole_data) &&
        step_get_memory(step, slice, slicing.slice_size, &slice_data));
    size_t size = slicing.slice_size / slicing.block_count;
    bool is_stacking = step->instruction->opcode == PB_StackSlices;
    if (step->instruction->is_reversed) index = slicing.slice_count - 1 - index;
    for (size_t block = 0; block < slicing.block_count; block++) {
        char *in_whole = whole_data + (block * slicing.slice_count + index) * size,
             *in_slice = slice_data + block * size;
        backend->copy_memory(backend, COPY_ON_DEVICE, is_stacking ? in_whole : in_slice,
                             is_stacking ? in_slice : in_whole, size);
    }
    return true;
}

static bool count_blocks(const Step *step, const Type *type, int axis, size_t *block_count) {
    *block_count = 1;
    for (int i = 0; i < axis; i++) *block_count *= (size_t)type->dims[i].size;
    return dtype_get_bit_width(type->dtype) % 8 == 0 ||
           fail(step->error, ERROR_UNPROCESSABLE,
                "a loop cannot slice or stack %s, whose elements share bytes", dtype_get_name(type->dtype));
}

static bool take_slice(const Step *step) {
    const SlotValue *shape = step->operands[1];
    int axis;
    int64_t iteration;
    Slicing slicing;
    TRY(resolve_axis(step, shape, 0, &axis) && step_read_integer(step, 3, &iteration) &&
        count_blocks(step, shape->layout.types, axis, &slicing.block_count));
    slicing.slice_count = (size_t)shape->layout.types->dims[axis].size;
    if ((uint64_t)iteration >= slicing.slice_count)
        return fail(step->error, ERROR_UNPROCESSABLE,
                    "iteration %" PRId64 " is out of range for axis %d of %s", iteration, axis,
                    layout_format(step->scratch, &shape->layout));
    slicing.slice_size = shape->size / slicing.slice_count;
    return copy_slice(step, slicing, (size_t)iteration, step->operands[2], step->operands[4]);
}

static bool create_slice_list(const Step *step) {
    step->results[0] = slot_value_new((SlotValue){.kind = SLOT_SLICES});
    return true;
}

static bool push_slice(const Step *step) {
    const SlotValue *list = step->operands[0];
    const Layout *layout = &step->operands[1]->layout;
    if (list->number && !layout_equal(&list->children[1]->layout, layout))
        return fail(step->error, ERROR_UNPROCESSABLE, "iteration %" PRId64 " gives %s to stack; expected %s",
                    list->number, layout_format(step->scratch, layout),
                    layout_format(step->scratch, &list->children[1]->layout));
    step->results[0] = slot_value_new((SlotValue){
        .kind = SLOT_SLICES, .number = list->number + 1, .child_count = 3, .children = step->operands});
    return true;
}

static bool compute_stacked_shape(const Step *step) {
    const SlotValue *list = step->operands[0], *shape = list->number ? list->children[1] : step->operands[1];
    int axis;
    int64_t sizes[MAX_RANK];
    TRY(resolve_axis(step, shape, 1, &axis));
    const Type *type = shape->layout.types;
    for (int i = 0; i <= type->rank; i++)
        sizes[i] = i == axis ? list->number : type->dims[i - (i > axis)].size;
    Layout layout = layout_from_type(type_from_sizes(step->scratch, type->dtype, type->rank + 1, sizes));
    return step_set_shape(step, 0, &layout);
}

static bool stack_slices(const Step *step) {
    const SlotValue *list = step->operands[1];
    if (!list->number) return true;
    const SlotValue *shape = list->children[1];
    int axis;
    Slicing slicing = {.slice_count = (size_t)list->number, .slice_size = shape->size};
    TRY(resolve_axis(step, shape, 1, &axis) &&
        count_blocks(step, shape->layout.types, axis, &slicing.block_count));
    for (; list->number; list = list->children[0])
        TRY(copy_slice(step, slicing, (size_t)list->number - 1, step->operands[2], list->children[2]));
    return true;
}

const StepKind step_slice_kinds[OP_COUNT] = {
    [PB_TestTurn] = {"vVv", 1, test_iteration},
    [PB_CountTurn] = {"v", 1, count_iteration},
    [PB_AxisSize] = {"s", 1, get_axis_size},
    [PB_SliceShape] = {"s", 1, compute_slice_shape},
    [PB_TakeSlice] = {"qsava", 0, nullptr, take_slice},
    [PB_NewSlices] = {"", 1, create_slice_list},
    [PB_PushSlice] = {"lsa", 1, push_slice},
    [PB_StackShape] = {"ls", 1, compute_stacked_shape},
    [PB_StackSlices] = {"qla", 0, nullptr, stack_slices},
};
