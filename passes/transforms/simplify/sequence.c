// sequence: replaces operations on a sequence whose tensors are known by operations on those tensors.
#include "transforms/simplify/rules.h"

static constexpr int MAX_SEQUENCE_LENGTH = 256;

// Collects the tensors of `sequence` by following appends back to its construction.
static bool list_tensors(Rewriter *rewriter, const Value *sequence, Values *tensors, int depth) {
    const Node *node = rewriter_get_producer(rewriter, sequence);
    MATCH(node && depth < MAX_SEQUENCE_LENGTH && node->operand_count <= MAX_SEQUENCE_LENGTH);
    bool appends = node_get_opcode(node) == OP_SequenceInsert && !node_get_operand(node, 2);
    MATCH(appends
              ? list_tensors(rewriter, node_get_operand(node, 0), tensors, depth + 1)
              : node_get_opcode(node) == OP_SequenceEmpty || node_get_opcode(node) == OP_SequenceConstruct);
    for (uint32_t i = appends; i < node->operand_count && node_get_operand(node, i); i++)
        PUSH(rewriter->scratch, *tensors, node_get_operand(node, i));
    return true;
}

static bool compute_split_sizes(const OpContext *context, int axis, IntList *sizes) {
    const Expr *axis_size = op_get_input(context, 0)->dims[axis],
               *chunk_size = op_get_input(context, 1)->rank == 0 ? op_get_scalar_input(context, 1)
                                                                 : op_make_constant_dim(context, 1);
    if (op_get_input(context, 1)->rank == 1)
        return op_read_int_list(context, nullptr, 1, sizes) == LIST_KNOWN && sizes->count;
    // ONNX Runtime also applies keepdims=0 if "split" is a scalar.
    MATCH(attrs_get_int(context->attrs, "keepdims", 1) &&
          (!op_has_input(context, 1) || op_get_input(context, 1)->rank == 0));
    MATCH(sym_is_constant(axis_size) && sym_is_constant(chunk_size) && chunk_size->constant > 0);
    sizes->count = 0;
    for (int64_t remaining = axis_size->constant; remaining > 0; remaining -= chunk_size->constant) {
        MATCH(sizes->count < (int)COUNT_OF(sizes->items));
        sizes->items[sizes->count++] = MIN(remaining, chunk_size->constant);
    }
    return sizes->count;
}

static bool convert_split_to_sequence(Rewriter *rewriter, Node *node, const OpContext *context) {
    int axis;
    IntList sizes;
    MATCH(rewriter_can_create_op(rewriter, OP_Split));
    EACH_USE (use, node->outputs)
        MATCH(node_get_opcode(use->user) == OP_SequenceAt &&
              abstract_value_get(node_get_operand(use->user, 1))->literal);
    MATCH(node->outputs->uses && op_read_axis_or_default(context, 0, op_get_input(context, 0)->rank, &axis) &&
          compute_split_sizes(context, axis, &sizes));
    Node *split = node_add(node, OP_Split, rewriter_make_int_attrs(rewriter, "axis", axis),
                           VALUES(node_get_operand(node, 0)), (size_t)sizes.count);
    Value *chunks[COUNT_OF(sizes.items)];
    rewriter_set_list_operand(rewriter, split, "split", sizes.items, sizes.count);
    rewriter_notify_inserted(rewriter, split);
    for (int i = 0; i < sizes.count; i++) chunks[i] = &split->outputs[i];
    return rewriter_replace_op_in_place(rewriter, node, OP_SequenceConstruct, nullptr, chunks,
                                        (size_t)sizes.count);
}

static bool simplify_sequence_op(Rewriter *rewriter, Node *node) {
    OpContext context = op_make_context(rewriter->analysis, node);
    Values tensors = {};
    if (context.code == OP_SplitToSequence) return convert_split_to_sequence(rewriter, node, &context);
    MATCH(list_tensors(rewriter, node_get_operand(node, 0), &tensors, 0));
    int64_t count = (int64_t)tensors.count;
    if (context.code == OP_SequenceLength)
        return rewriter_replace_node(rewriter, node,
                                     rewriter_emit_constant(rewriter, node, DT_INT64, 0, &count, &count));
    MATCH(count);
    if (context.code == OP_ConcatFromSequence) {
        MATCH(!attrs_get_int(context.attrs, "new_axis", 0) && rewriter_can_create_op(rewriter, OP_Concat));
        return rewriter_replace_op_in_place(
            rewriter, node, OP_Concat,
            rewriter_make_int_attrs(rewriter, "axis", attrs_get_int(context.attrs, "axis", 0)), tensors.items,
            tensors.count);
    }
    const Expr *position = op_get_scalar_input(&context, 1);
    int index;
    return sym_is_constant(position) && op_normalize_axis(position->constant, (int)count, &index) &&
           rewriter_replace_node(rewriter, node, tensors.items[index]);
}

const Rule sequence_rule = {
    .name = "sequence",
    .ops = OPS(OP_SequenceAt, OP_SequenceLength, OP_ConcatFromSequence, OP_SplitToSequence),
    .apply = simplify_sequence_op};
