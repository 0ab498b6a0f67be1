// slice-chain: merges two Slices with constant bounds.
// slices-to-split: replaces Slices that partition one axis of a tensor by a Split.
#include "transforms/simplify/rules.h"

#include <stdlib.h>

static constexpr int MAX_SIBLINGS = 64;

// The bounds of a Slice, indexed by axis. A step of 0 means that the axis is not listed.
typedef struct {
    int64_t start[MAX_RANK], end[MAX_RANK], step[MAX_RANK];
    SliceAxis effect[MAX_RANK];
} SliceBounds;

static bool read_bounds(Rewriter *rewriter, Node *slice, SliceBounds *bounds) {
    OpContext context = op_make_context(rewriter->analysis, slice);
    IntList starts, ends, axes;
    MATCH(op_read_slice_axes(&context, bounds->effect) && op_read_int_list(&context, "starts", 1, &starts) &&
          op_read_int_list(&context, "ends", 2, &ends));
    MATCH(op_read_int_list(&context, "axes", 3, &axes));
    memset(bounds->step, 0, sizeof bounds->step);
    for (int i = 0, axis; i < starts.count; i++) {
        MATCH(op_normalize_axis(axes.count ? axes.items[i] : i, op_get_input(&context, 0)->rank, &axis));
        bounds->start[axis] = starts.items[i];
        bounds->end[axis] = ends.items[i];
        bounds->step[axis] = bounds->effect[axis].step;
    }
    return true;
}

static bool is_plain_range(const SliceAxis *axis) {
    return axis->step == 1 && sym_is_constant(axis->start) && sym_is_constant(axis->size);
}

// The operands of one Slice.
typedef struct {
    int64_t starts[MAX_RANK], ends[MAX_RANK], axes[MAX_RANK], steps[MAX_RANK];
    int count;
    bool has_steps;
} SliceOperands;

static bool compose_slices(Rewriter *rewriter, Node *first, Node *second, SliceOperands *merged) {
    SliceBounds inner, outer;
    MATCH(read_bounds(rewriter, first, &inner) && read_bounds(rewriter, second, &outer));
    *merged = (SliceOperands){};
    for (int axis = 0; axis < abstract_value_get_result(first)->rank; axis++) {
        const SliceBounds *listed = outer.step[axis] ? &outer : &inner;
        if (!listed->step[axis]) continue;
        int index = merged->count++;
        merged->starts[index] = listed->start[axis];
        merged->ends[index] = listed->end[axis];
        if (outer.step[axis] && inner.step[axis]) {
            MATCH(is_plain_range(&inner.effect[axis]) && is_plain_range(&outer.effect[axis]));
            merged->starts[index] = inner.effect[axis].start->constant + outer.effect[axis].start->constant;
            merged->ends[index] = merged->starts[index] + outer.effect[axis].size->constant;
        }
        merged->has_steps |= listed->step[axis] != 1;
        merged->steps[index] = listed->step[axis];
        merged->axes[index] = axis;
    }
    return merged->count;
}

// Unless every user merges, `first` would stay and no node would be saved.
static bool can_merge_all_users(Rewriter *rewriter, Node *first) {
    SliceOperands merged;
    MATCH(first->outputs->use_count <= MAX_SIBLINGS);
    EACH_USE (use, first->outputs)
        MATCH(!input_get_index(use) && rewriter_match_producer(rewriter, use->user->outputs, OP_Slice) &&
              compose_slices(rewriter, first, use->user, &merged));
    return true;
}

static bool merge_slices(Rewriter *rewriter, Node *node) {
    Node *first = rewriter_match_producer(rewriter, node_get_operand(node, 0), OP_Slice);
    SliceOperands merged;
    MATCH(first && can_merge_all_users(rewriter, first) && compose_slices(rewriter, first, node, &merged));
    rewriter_replace_op_in_place(rewriter, node, OP_Slice, nullptr, VALUES(node_get_operand(first, 0)));
    rewriter_set_list_operand(rewriter, node, "starts", merged.starts, merged.count);
    rewriter_set_list_operand(rewriter, node, "ends", merged.ends, merged.count);
    rewriter_set_list_operand(rewriter, node, "axes", merged.axes, merged.count);
    if (merged.has_steps) rewriter_set_list_operand(rewriter, node, "steps", merged.steps, merged.count);
    return true;
}

const Rule slice_chain_rule = {
    .name = "slice-chain", .created_ops = OPS(OP_Slice), .ops = OPS(OP_Slice), .apply = merge_slices};

typedef struct {
    Node *slice;
    int axis;
    int64_t start, size;
} SliceRange;

// Returns whether `slice` takes a constant proper subrange of one axis and all of the other axes, and sets
// `piece`.
static bool read_slice_range(Rewriter *rewriter, Node *slice, SliceRange *range) {
    const AbstractValue *x = abstract_value_get(node_get_operand(slice, 0));
    SliceBounds bounds;
    MATCH(rewriter_match_producer(rewriter, slice->outputs, OP_Slice) && slice->outputs->uses &&
          read_bounds(rewriter, slice, &bounds));
    *range = (SliceRange){.slice = slice, .axis = -1};
    for (int axis = 0; axis < x->rank; axis++) {
        const SliceAxis *effect = &bounds.effect[axis];
        if (effect->step == 1 && effect->size == x->dims[axis]) continue;
        MATCH(range->axis < 0 && is_plain_range(effect) && effect->size->constant > 0);
        *range = (SliceRange){
            .slice = slice, .axis = axis, .start = effect->start->constant, .size = effect->size->constant};
    }
    return range->axis >= 0;
}

static int compare_range_starts(const void *a, const void *b) {
    return COMPARE(((const SliceRange *)a)->start, ((const SliceRange *)b)->start);
}

static bool convert_slices_to_split(Rewriter *rewriter, Node *node) {
    Value *x = node_get_operand(node, 0);
    SliceRange node_range, ranges[MAX_SIBLINGS];
    int count = 0;
    int64_t sizes[MAX_SIBLINGS], covered = 0;
    // Runtimes fuse a Slice into the quantised operators around it, and have Split for fewer dtypes.
    MATCH(x->use_count > 1 && x->use_count <= MAX_SIBLINGS && abstract_value_get(x)->dtype == DT_FLOAT32 &&
          node_get_opcode(x->node) != OP_DequantizeLinear);
    MATCH(read_slice_range(rewriter, node, &node_range));
    EACH_USE (use, x)
        count += node_get_opcode(use->user) == OP_Slice &&
                 read_slice_range(rewriter, use->user, &ranges[count]) &&
                 ranges[count].axis == node_range.axis;
    qsort(ranges, (size_t)count, sizeof *ranges, compare_range_starts);
    for (int i = 0; i < count; i++) {
        MATCH(ranges[i].start == covered);
        covered += sizes[i] = ranges[i].size;
    }
    MATCH(sym_equals_constant(abstract_value_get(x)->dims[node_range.axis], covered));
    Node *split = node_add(node, OP_Split, rewriter_make_int_attrs(rewriter, "axis", node_range.axis), &x, 1,
                           (size_t)count);
    rewriter_set_list_operand(rewriter, split, "split", sizes, count);
    rewriter_notify_inserted(rewriter, split);
    for (int i = 0; i < count; i++) rewriter_replace_node(rewriter, ranges[i].slice, &split->outputs[i]);
    return true;
}

const Rule slices_to_split_rule = {.name = "slices-to-split",
                                   .created_ops = OPS(OP_Split),
                                   .ops = OPS(OP_Slice),
                                   .apply = convert_slices_to_split};
