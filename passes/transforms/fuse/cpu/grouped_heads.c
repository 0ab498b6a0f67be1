// MatMul(a, Reshape(Expand(x))), optionally with a Transpose of the last two axes, where the Expand gives
// [batch, head_count, group_size, length, size] and the Reshape merges its second and third axes.
#include "transforms/fuse/cpu/grouped_heads.h"

#include "rewrite/match.h"

constexpr int FIRST_OPSET_WITH_ALLOWZERO = 14;

typedef struct {
    Node *transpose, *expand;       // `transpose` may be nullptr
    int64_t head_count, group_size; // of the operand that is repeated
} RepeatedHeads;

// Returns the producer of `value` if it is an eligible `opcode` that nothing but one node and Shapes use.
static Node *match_private_producer(const Value *value, OpCode opcode) {
    int use_count = 0;
    EACH_USE (use, value)
        use_count += !candidates_get(use->user) || !candidates_get(use->user)->computes_sizes;
    const Candidate *producer = candidates_get(value->node);
    return use_count == 1 && node_get_opcode(value->node) == opcode && producer && producer->is_eligible
               ? value->node
               : nullptr;
}

// Returns whether `size` is `operand`, or broadcasts it with other sizes.
static bool is_broadcast_of(const Expr *size, const Expr *operand) {
    const Atom *atom = sym_get_atom(size);
    return size == operand ||
           (atom && atom->kind == ATOM_BROADCAST &&
            (is_broadcast_of(atom->left, operand) || is_broadcast_of(atom->right, operand)));
}

// Unless the tensor is empty, a broadcast is at least as large as its operand. So equal element counts prove
// that the batch and the length are unchanged.
static bool merges_only_heads(Symbols *symbols, const AbstractValue *from, const AbstractValue *to) {
    MATCH(from->rank == 5 && to->rank == 4 && from->dims[4] == to->dims[3]);
    for (int axis = 1; axis < 5; axis++)
        MATCH(axis == 3 || (sym_is_constant(from->dims[axis]) && from->dims[axis]->constant > 0));
    MATCH(to->dims[1] == sym_multiply(symbols, from->dims[1], from->dims[2]));
    if (from->dims[0] == to->dims[0] && from->dims[3] == to->dims[2]) return true;
    return is_broadcast_of(from->dims[0], to->dims[0]) && is_broadcast_of(from->dims[3], to->dims[2]) &&
           sym_is_at_least_constant(symbols, to->dims[2], 1);
}

static bool match_repeated_heads(Rewriter *rewriter, const Value *value, RepeatedHeads *heads) {
    heads->transpose = match_private_producer(value, OP_Transpose);
    if (heads->transpose) {
        const Attr *perm = attrs_find_list(heads->transpose->attrs, "perm", ATTR_INT);
        MATCH(perm && perm->count == 4 && !memcmp(perm->ints, (int64_t[]){0, 1, 3, 2}, 4 * sizeof(int64_t)));
        value = node_get_operand(heads->transpose, 0);
    }
    const Node *reshape = match_private_producer(value, OP_Reshape);
    heads->expand = reshape ? match_private_producer(node_get_operand(reshape, 0), OP_Expand) : nullptr;
    MATCH(heads->expand);
    const AbstractValue *expanded = abstract_value_get_result(heads->expand);
    const AbstractValue *operand = abstract_value_get(node_get_operand(heads->expand, 0));
    MATCH(merges_only_heads(rewriter->analysis->symbols, expanded, abstract_value_get(value)) &&
          operand->rank == 5 && sym_equals_constant(operand->dims[2], 1) &&
          abstract_value_count_elements(abstract_value_get(node_get_operand(heads->expand, 1))) == 5);
    heads->head_count = expanded->dims[1]->constant;
    heads->group_size = expanded->dims[2]->constant;
    return heads->group_size > 1;
}

// Emits the binary `opcode` of `value` and a constant vector.
static Value *emit_with_ints(Rewriter *rewriter, Node *anchor, OpCode opcode, Value *value,
                             const int64_t *ints, int count) {
    Value *operand = rewriter_emit_ints(rewriter, anchor, ints, count);
    return rewriter_emit_node(rewriter, anchor, opcode, nullptr, VALUES(value, operand));
}

// Emits the shape of `value`, with one of the axes 1 and 2 multiplied by `factor` and the other divided by
// it.
static Value *emit_scaled_shape(Rewriter *rewriter, Node *anchor, Value *value, int multiplied_axis,
                                int64_t factor) {
    int64_t factors[] = {1, 1, 1, 1}, divisors[] = {1, 1, 1, 1};
    factors[multiplied_axis] = divisors[3 - multiplied_axis] = factor;
    Value *shape = rewriter_emit_node(rewriter, anchor, OP_Shape, nullptr, &value, 1);
    shape = emit_with_ints(rewriter, anchor, OP_Mul, shape, factors, 4);
    return emit_with_ints(rewriter, anchor, OP_Div, shape, divisors, 4);
}

static Value *emit_unrepeated_heads(Rewriter *rewriter, Node *anchor, const RepeatedHeads *heads) {
    Value *target = emit_with_ints(rewriter, anchor, OP_Div, node_get_operand(heads->expand, 1),
                                   (int64_t[]){1, 1, heads->group_size, 1, 1}, 5);
    Value *value = rewriter_emit_node(rewriter, anchor, OP_Expand, nullptr,
                                      VALUES(node_get_operand(heads->expand, 0), target));
    value = emit_with_ints(rewriter, anchor, OP_Squeeze, value, &(int64_t){2}, 1);
    return heads->transpose
               ? rewriter_emit_node(rewriter, anchor, OP_Transpose, heads->transpose->attrs, &value, 1)
               : value;
}

void grouped_heads_rewrite_product(Rewriter *rewriter, Node *node) {
    RepeatedHeads heads;
    if (node_get_opcode(node) != OP_MatMul || node->operand_count != 2 || node->output_count != 1 ||
        !node_get_operand(node, 1) || scope_get_opset(node->scope, "") < FIRST_OPSET_WITH_ALLOWZERO ||
        rewriter_is_opaque(rewriter, node) || candidates_is_in_quantized_pattern(node) ||
        abstract_value_get(node_get_operand(node, 0))->rank != 4 ||
        !match_repeated_heads(rewriter, node_get_operand(node, 1), &heads))
        return;
    edit_log_set_rule(rewriter->graph, "group-heads", false);
    const Attrs *allowzero = rewriter_make_int_attrs(rewriter, "allowzero", 1);
    // The MatMul may have broadcast a single head.
    Value *rows = emit_with_ints(rewriter, node, OP_Expand, node_get_operand(node, 0),
                                 (int64_t[]){heads.head_count * heads.group_size, 1, 1}, 3);
    Value *shape = emit_scaled_shape(rewriter, node, rows, 2, heads.group_size);
    rows = rewriter_emit_node(rewriter, node, OP_Reshape, allowzero, VALUES(rows, shape));
    Value *columns = emit_unrepeated_heads(rewriter, node, &heads);
    Value *product = rewriter_emit_node(rewriter, node, OP_MatMul, nullptr, VALUES(rows, columns));
    shape = emit_scaled_shape(rewriter, node, product, 1, heads.group_size);
    rewriter_replace_op_in_place(rewriter, node, OP_Reshape, allowzero, VALUES(product, shape));
}
