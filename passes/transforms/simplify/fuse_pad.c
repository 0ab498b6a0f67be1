// fuse-pad: folds a zero Pad of the spatial axes into the padding of the Conv after it. Pools are not fused:
// MaxPool ignores its own padding rather than treating it as zeros, and runtimes limit the padding of
// AveragePool.
#include "transforms/simplify/rules.h"

static bool is_zero_padding(Rewriter *rewriter, const Node *pad) {
    MATCH(string_equal(attrs_get_string(pad->attrs, "mode", "constant"), "constant") &&
          attrs_get_float(pad->attrs, "value", 0) == 0);
    return !node_get_operand(pad, 2) || rewriter_is_splat_constant(rewriter, node_get_operand(pad, 2), 0);
}

static bool fuse_pad(Rewriter *rewriter, Node *node) {
    Node *pad = rewriter_match_producer(rewriter, node_get_operand(node, 0), OP_Pad);
    MATCH(pad && is_zero_padding(rewriter, pad));
    OpContext conv = op_make_context(rewriter->analysis, node),
              padding = op_make_context(rewriter->analysis, pad);
    Window window;
    ExprList pads;
    MATCH(op_read_window(&conv, &window) && !window.is_same_padding &&
          op_read_pads(&padding, window.rank + 2, &pads));
    int64_t total[2 * MAX_RANK];
    for (int side = 0; side < 2; side++) {
        const Expr *const *amounts = pads.items + side * (window.rank + 2);
        MATCH(sym_equals_constant(amounts[0], 0) && sym_equals_constant(amounts[1], 0));
        for (int i = 0; i < window.rank; i++) {
            MATCH(sym_is_constant(amounts[2 + i]) && amounts[2 + i]->constant >= 0 &&
                  amounts[2 + i]->constant <= INT16_MAX);
            total[side * window.rank + i] =
                amounts[2 + i]->constant + (side ? window.pads_end : window.pads_begin)[i];
        }
    }
    Arena *arena = rewriter->graph->arena;
    node_set_attrs(node, attrs_set(arena, attrs_remove(arena, node->attrs, "auto_pad"),
                                   attr_from_ints(arena, "pads", total, 2 * (size_t)window.rank)));
    return rewriter_replace_operand(rewriter, node, 0, node_get_operand(pad, 0));
}

const Rule pad_rule = {
    .name = "fuse-pad", .created_ops = OPS(OP_Conv), .ops = OPS(OP_Conv), .apply = fuse_pad};
