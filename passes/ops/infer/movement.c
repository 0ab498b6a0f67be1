// Shape rules of operators that select, repeat or rearrange elements.
#include "ops/infer/rules.h"

static AbstractValue *set_output_rank(OpContext *context, size_t port, int rank) {
    return op_set_output(context, port, op_get_input(context, 0)->dtype, rank);
}

void infer_transpose(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    int perm[MAX_RANK];
    bool is_known = op_read_transpose_perm(context, x->rank, perm);
    AbstractValue *output = set_output_rank(context, 0, is_known ? x->rank : -1);
    for (int i = 0; is_known && i < x->rank; i++) output->dims[i] = x->dims[perm[i]];
}

static const Expr *get_split_size(const OpContext *context, const Expr *axis_size, uint32_t port) {
    int64_t part_count = context->node->output_count;
    const Attr *listed = attrs_find_list(context->attrs, "split", ATTR_INT);
    const AbstractValue *sizes = op_get_input(context, 1);
    if (listed)
        return (int64_t)listed->count == part_count ? op_make_constant_dim(context, listed->ints[port])
                                                    : nullptr;
    if (op_has_input(context, 1))
        return abstract_value_count_elements(sizes) == part_count &&
                       abstract_value_get_elements(context->analysis, sizes)
                   ? sizes->elements[port]
                   : nullptr;
    if (!attrs_find(context->attrs, "num_outputs"))
        return sym_divide(context->symbols, axis_size, op_make_constant_dim(context, part_count));
    const Expr *part_size = sym_divide_ceil(context->symbols, axis_size, part_count);
    return port + 1 < part_count ? part_size
                                 : sym_subtract(context->symbols, axis_size,
                                                sym_scale(context->symbols, part_size, part_count - 1, 0));
}

void infer_split(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    int axis;
    bool is_known = op_read_axis(context, x->rank, &axis);
    const Expr *total = op_make_constant_dim(context, 0);
    for (uint32_t port = 0; port < context->node->output_count; port++) {
        AbstractValue *output =
            is_known ? op_set_output_like(context, port, x->dtype, x) : set_output_rank(context, port, -1);
        if (is_known) output->dims[axis] = get_split_size(context, x->dims[axis], port);
        if (is_known) total = sym_add(context->symbols, total, output->dims[axis]);
    }
    if (is_known)
        op_require_equal(context, "the size of the axis and the sum of the parts", x->dims[axis], total);
}

void infer_slice(OpContext *context) {
    SliceAxis axes[MAX_RANK];
    AbstractValue *output = set_output_rank(context, 0, op_get_input(context, 0)->rank);
    if (!op_read_slice_axes(context, axes)) return;
    for (int i = 0; i < output->rank; i++) output->dims[i] = axes[i].size;
}

// Sets the output shape to the first `head_count` sizes of `head`, all sizes of `middle` (or nullptr), and
// the sizes of `tail` from `tail_start` on.
static void splice_dims(OpContext *context, const AbstractValue *head, int head_count,
                        const AbstractValue *middle, const AbstractValue *tail, int tail_start) {
    const Expr *dims[3 * MAX_RANK];
    int rank = 0;
    for (int i = 0; i < head_count; i++) dims[rank++] = head->dims[i];
    for (int i = 0; middle && i < middle->rank; i++) dims[rank++] = middle->dims[i];
    for (int i = tail_start; i < tail->rank; i++) dims[rank++] = tail->dims[i];
    op_set_output_dims(context, 0, op_get_input(context, 0)->dtype, rank, dims);
}

void infer_gather(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0), *indices = op_get_input(context, 1);
    int axis;
    if (indices->rank >= 0 && op_read_axis(context, x->rank, &axis))
        splice_dims(context, x, axis, indices, x, axis + 1);
    else
        set_output_rank(context, 0, -1);
}

void infer_gather_elements(OpContext *context) {
    op_set_output_like(context, 0, op_get_input(context, 0)->dtype, op_get_input(context, 1));
}

void infer_gather_nd(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0), *indices = op_get_input(context, 1);
    const Expr *depth = abstract_value_get_dim(indices, -1);
    int64_t batch_rank = attrs_get_int(context->attrs, "batch_dims", 0);
    if (sym_is_constant(depth) && batch_rank >= 0 && batch_rank < indices->rank &&
        depth->constant <= x->rank - batch_rank)
        splice_dims(context, indices, indices->rank - 1, nullptr, x, (int)(batch_rank + depth->constant));
    else
        set_output_rank(context, 0, -1);
}

void infer_expand(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    ExprList target;
    bool is_known = x->rank >= 0 && op_read_expr_list(context, nullptr, 1, &target) == LIST_KNOWN;
    AbstractValue *output = set_output_rank(context, 0, is_known ? MAX(x->rank, target.count) : -1);
    if (output->rank < 0 || !is_known) return;
    for (int i = 0; i < output->rank; i++) output->dims[i] = op_make_constant_dim(context, 1);
    op_broadcast_dims(context, output->dims, output->rank, x->dims, x->rank);
    op_broadcast_dims(context, output->dims, output->rank, target.items, target.count);
}

void infer_tile(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    ExprList repeats;
    AbstractValue *output = set_output_rank(context, 0, x->rank);
    if (op_read_expr_list(context, nullptr, 1, &repeats) != LIST_KNOWN || repeats.count != x->rank) return;
    for (int i = 0; i < x->rank; i++)
        output->dims[i] = sym_multiply(context->symbols, x->dims[i], repeats.items[i]);
}

void infer_pad(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    ExprList pads;
    AbstractValue *output = set_output_rank(context, 0, x->rank);
    if (!op_read_pads(context, x->rank, &pads)) return;
    for (int i = 0; i < x->rank; i++)
        output->dims[i] = sym_add(context->symbols, x->dims[i],
                                  sym_add(context->symbols, pads.items[i], pads.items[x->rank + i]));
}

void infer_depth_to_space(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    const Expr *block = op_make_constant_dim(context, attrs_get_int(context->attrs, "blocksize", 0));
    bool is_depth_to_space = context->code == OP_DepthToSpace;
    AbstractValue *output = set_output_rank(context, 0, 4);
    output->dims[0] = abstract_value_get_dim(x, 0);
    output->dims[1] = (is_depth_to_space ? sym_divide : sym_multiply)(
        context->symbols, abstract_value_get_dim(x, 1), sym_multiply(context->symbols, block, block));
    for (int i = 2; i < 4; i++)
        output->dims[i] = (is_depth_to_space ? sym_multiply : sym_divide)(
            context->symbols, abstract_value_get_dim(x, i), block);
}

void infer_center_crop(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    ExprList sizes;
    IntList axes;
    ListState axes_state = op_read_int_list(context, "axes", NO_INPUT, &axes);
    set_output_rank(context, 0, x->rank);
    if (!axes_state || op_read_expr_list(context, nullptr, 1, &sizes) != LIST_KNOWN ||
        sizes.count != (axes_state == LIST_KNOWN ? axes.count : x->rank))
        return;
    AbstractValue *output = op_set_output_like(context, 0, x->dtype, x);
    for (int i = 0, axis; i < sizes.count; i++)
        if (op_normalize_axis(axes_state == LIST_KNOWN ? axes.items[i] : i, x->rank, &axis))
            output->dims[axis] = sizes.items[i];
}

void infer_compress(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    int axis;
    if (!attrs_find(context->attrs, "axis"))
        set_output_rank(context, 0, 1);
    else if (op_read_axis(context, x->rank, &axis))
        op_set_output_like(context, 0, x->dtype, x)->dims[axis] = nullptr;
    else
        set_output_rank(context, 0, -1);
}
