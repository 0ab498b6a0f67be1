// fuse-gemm: fuses a matrix product with the Add after it and the Transposes before it.
#include "transforms/simplify/rules.h"
#include "transforms/simplify/weight_range.h"

// Runtimes fuse a quantised MatMul by its exact pattern, and have no Gemm for integers.
static bool is_matrix_product(const Node *node) {
    for (size_t i = 0; i < 2; i++) {
        const Value *operand = node_get_operand(node, i);
        MATCH(abstract_value_get(operand)->rank == 2 && dtype_is_float(abstract_value_get(operand)->dtype) &&
              node_get_opcode(operand->node) != OP_DequantizeLinear);
    }
    return true;
}

// Returns the largest absolute value of a float constant, or 0 if `value` is none.
static double get_constant_max(Rewriter *rewriter, const Value *value) {
    const AbstractValue *abstract_value = abstract_value_get(value);
    if (!abstract_value->literal || !dtype_is_float(abstract_value->dtype)) return 0;
    return weight_range_get_max(
        abstract_value->dtype,
        abstract_value_load_data(rewriter->analysis, abstract_value, rewriter->scratch),
        abstract_value->literal->count);
}

// A Gemm accumulates partial products onto its addend, so a dominant addend would round each of them.
static bool is_dominant_addend(Rewriter *rewriter, const Node *product, const Value *addend) {
    double max_addend = get_constant_max(rewriter, addend);
    DType dtype = abstract_value_get_result(product)->dtype;
    return weight_range_is_bias_dominant(dtype, max_addend, 1) &&
           weight_range_is_bias_dominant(dtype, max_addend,
                                         get_constant_max(rewriter, node_get_operand(product, 1)));
}

static bool fuse_add(Rewriter *rewriter, Node *node) {
    for (size_t side = 0; side < 2; side++) {
        Value *product = node_get_operand(node, side), *addend = node_get_operand(node, !side);
        const Node *first =
            rewrite_has_single_use(product) ? rewriter_get_producer(rewriter, product) : nullptr;
        bool accepts_addend = first && (node_get_opcode(first) == OP_MatMul ||
                                        (node_get_opcode(first) == OP_Gemm && !node_get_operand(first, 2)));
        if (!accepts_addend || !is_matrix_product(first) || abstract_value_get(addend)->rank < 0 ||
            !abstract_value_has_same_shape(abstract_value_get(product), abstract_value_get_result(node)) ||
            is_dominant_addend(rewriter, first, addend))
            continue;
        return rewriter_replace_op_in_place(
            rewriter, node, OP_Gemm, attrs_remove(rewriter->graph->arena, first->attrs, "beta"),
            VALUES(node_get_operand(first, 0), node_get_operand(first, 1), addend));
    }
    return false;
}

static bool fuse_transpose(Rewriter *rewriter, Node *node) {
    // Before opset 11 a Gemm needs its third input.
    MATCH(is_matrix_product(node) &&
          (node_get_opcode(node) == OP_Gemm || scope_get_opset(node->scope, "") >= 11));
    for (size_t side = 0; side < 2; side++) {
        Node *transpose = rewriter_match_producer(rewriter, node_get_operand(node, side), OP_Transpose);
        int perm[2];
        if (!transpose || node_get_opcode(node_get_operand(transpose, 0)->node) == OP_DequantizeLinear)
            continue;
        OpContext context = op_make_context(rewriter->analysis, transpose);
        if (!op_read_transpose_perm(&context, 2, perm) || perm[0] != 1) continue;
        const char *flag = side ? "transB" : "transA";
        node_set_op(node, graph_get_known_op(rewriter->graph, OP_Gemm));
        node_set_attr(node, attr_from_int(rewriter->graph->arena, flag, !rewriter_get_int_attr(node, flag)));
        return rewriter_replace_operand(rewriter, node, side, node_get_operand(transpose, 0));
    }
    return false;
}

static bool fuse_gemm(Rewriter *rewriter, Node *node) {
    return node_get_opcode(node) == OP_Add ? fuse_add(rewriter, node) : fuse_transpose(rewriter, node);
}

const Rule gemm_rule = {.name = "fuse-gemm",
                        .created_ops = OPS(OP_Gemm),
                        .ops = OPS(OP_Add, OP_MatMul, OP_Gemm),
                        .apply = fuse_gemm};
