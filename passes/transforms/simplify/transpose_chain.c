// transpose-chain: merges or cancels two Transposes, also with elementwise operators between them, and
// removes the Reshapes around a Transpose if they merge the leading axes and then restore them.
// transpose_region.c handles larger regions.
#include "transforms/simplify/permutation.h"
#include "transforms/simplify/rules.h"

static constexpr int MAX_INTERMEDIATE_NODES = 8;

bool simplify_is_order_preserving_transpose(const OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    int perm[MAX_RANK], last = -1;
    MATCH(op_read_transpose_perm(context, x->rank, perm));
    for (int i = 0; i < x->rank; i++) {
        if (sym_equals_constant(x->dims[perm[i]], 1)) continue;
        MATCH(perm[i] > last);
        last = perm[i];
    }
    return true;
}

static bool replace_with_transpose(Rewriter *rewriter, Node *node, Value *source,
                                   const Permutation *permutation) {
    if (permutation_is_identity(permutation)) return rewriter_replace_node(rewriter, node, source);
    return rewriter_replace_op_in_place(rewriter, node, OP_Transpose,
                                        permutation_make_attrs(rewriter, permutation), &source, 1);
}

// Returns the only non-scalar input of `node` if `node` is elementwise, or nullptr.
static Input *find_only_tensor_operand(Node *node) {
    Input *found = nullptr;
    for (uint32_t i = 0; node && op_has_trait(node, TRAIT_ELEMENTWISE) && i < node->operand_count; i++) {
        if (!node_get_operand(node, i) || abstract_value_get(node_get_operand(node, i))->rank == 0) continue;
        if (found) return nullptr;
        found = &node->inputs[i];
    }
    return found;
}

static bool merge_transposes(Rewriter *rewriter, Node *node) {
    Input *intermediates[MAX_INTERMEDIATE_NODES], *link = node->inputs;
    int count = 0;
    Permutation outer, inner;
    Node *first;
    while (!(first = rewriter_match_producer(rewriter, link->value, OP_Transpose))) {
        MATCH(count < MAX_INTERMEDIATE_NODES && rewrite_has_single_use(link->value));
        link = intermediates[count++] =
            find_only_tensor_operand(rewriter_get_producer(rewriter, link->value));
        MATCH(link);
    }
    MATCH(permutation_read_transpose(rewriter, node, &outer) &&
          permutation_read_transpose(rewriter, first, &inner) && outer.rank == inner.rank);
    Permutation merged = {.rank = outer.rank};
    for (int i = 0; i < outer.rank; i++) merged.axes[i] = inner.axes[outer.axes[i]];
    if (!count) return replace_with_transpose(rewriter, node, node_get_operand(first, 0), &merged);
    MATCH(rewrite_has_single_use(first->outputs));
    rewriter_replace_operand(rewriter, link->user, input_get_index(link), node_get_operand(first, 0));
    // The intermediate nodes now operate on the untransposed tensor, so their shapes are inferred again.
    while (count--) {
        value_set_info(intermediates[count]->user->outputs, (ValueInfo){});
        analysis_infer_node(rewriter->analysis, intermediates[count]->user);
    }
    return replace_with_transpose(rewriter, node, node_get_operand(node, 0), &merged);
}

static bool drop_reshapes(Rewriter *rewriter, Node *node) {
    Node *transpose = rewriter_match_single_use_producer(rewriter, node_get_operand(node, 0), OP_Transpose);
    Node *merge =
        transpose ? rewriter_match_producer(rewriter, node_get_operand(transpose, 0), OP_Reshape) : nullptr;
    Permutation inner;
    MATCH(merge && permutation_read_transpose(rewriter, transpose, &inner) && inner.rank > 1 &&
          inner.axes[0] == 0);
    const AbstractValue *from = abstract_value_get(node_get_operand(merge, 0)),
                        *merged = abstract_value_get_result(merge), *to = abstract_value_get_result(node);
    int leading = from->rank - (inner.rank - 1);
    MATCH(leading >= 1 && merged->rank == inner.rank && to->rank == from->rank);
    Permutation result = {.rank = from->rank};
    for (int i = 0; i < from->rank; i++) {
        result.axes[i] = i < leading ? i : inner.axes[i - leading + 1] + leading - 1;
        MATCH(to->dims[i] == from->dims[result.axes[i]] &&
              (i < leading || merged->dims[i - leading + 1] == from->dims[i]));
    }
    return replace_with_transpose(rewriter, node, node_get_operand(merge, 0), &result);
}

static bool simplify_transpose_chain(Rewriter *rewriter, Node *node) {
    return node_get_opcode(node) == OP_Transpose ? merge_transposes(rewriter, node)
                                                 : drop_reshapes(rewriter, node);
}

const Rule transpose_chain_rule = {.name = "transpose-chain",
                                   .created_ops = OPS(OP_Transpose),
                                   .ops = OPS(OP_Transpose, OP_Reshape),
                                   .apply = simplify_transpose_chain,
                                   .apply_to_graph = simplify_move_transposes};
