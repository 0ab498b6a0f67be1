// cast-chain: a Cast bypasses a preceding lossless Cast, and a CastLike to a known dtype becomes a Cast.
#include "transforms/simplify/rules.h"

static bool simplify_cast(Rewriter *rewriter, Node *node) {
    Value *x = node_get_operand(node, 0);
    DType to = abstract_value_get_result(node)->dtype;
    MATCH(dtype_is_numeric(to));
    if (node_get_opcode(node) == OP_CastLike)
        return rewriter_replace_op_in_place(rewriter, node, OP_Cast,
                                            rewriter_make_int_attrs(rewriter, "to", to), &x, 1);
    const Node *first = rewriter_match_producer(rewriter, x, OP_Cast);
    MATCH(first);
    DType from = abstract_value_get(node_get_operand(first, 0))->dtype, middle = abstract_value_get(x)->dtype;
    // A cast from an integer to a narrower integer wraps around, but a cast from a float does not.
    bool changes_overflow = !dtype_is_float(from) && dtype_is_float(middle) && dtype_is_integer(to) &&
                            !dtype_can_represent(to, from);
    return dtype_can_represent(middle, from) && !changes_overflow &&
           rewriter_replace_operand(rewriter, node, 0, node_get_operand(first, 0));
}

const Rule cast_chain_rule = {.name = "cast-chain",
                              .created_ops = OPS(OP_Cast),
                              .ops = OPS(OP_Cast, OP_CastLike),
                              .apply = simplify_cast};
