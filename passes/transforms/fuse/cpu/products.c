#include "transforms/fuse/cpu/products.h"

#include "ir/order.h"
#include "rewrite/match.h"

constexpr size_t MAX_MERGED_PRODUCTS = 16;

static bool is_rewritable_product(const Rewriter *rewriter, const Node *node) {
    return (node_get_opcode(node) == OP_MatMul || node_get_opcode(node) == OP_Gemm) &&
           node->output_count == 1 && node_get_operand(node, 0) && node_get_operand(node, 1) &&
           scope_get_opset(node->scope, "") >= CANDIDATES_MIN_OPSET && !rewriter_is_opaque(rewriter, node) &&
           !candidates_is_in_quantized_pattern(node) &&
           dtype_is_float(abstract_value_get_result(node)->dtype);
}

static const Literal *get_weights(const Node *product) {
    return abstract_value_get(node_get_operand(product, 1))->literal;
}

// Shared weights would be duplicated. A product that an earlier merge has created is not classified.
static bool is_mergeable(const Rewriter *rewriter, const Node *node) {
    MATCH(node_get_opcode(node) == OP_MatMul && candidates_get(node) &&
          is_rewritable_product(rewriter, node));
    const Value *weights = node_get_operand(node, 1);
    MATCH(node_get_opcode(weights->node) == OP_Const && weights->use_count == 1 && get_weights(node) &&
          get_weights(node)->rank == 2 && get_weights(node)->count && node->outputs->uses);
    EACH_USE (use, node->outputs) MATCH(candidates_get(use->user) && candidates_get(use->user)->is_eligible);
    return true;
}

static Nodes list_siblings(Rewriter *rewriter, const Value *value) {
    Nodes products = {}, siblings = {};
    EACH_USE (use, value)
        if (!input_get_index(use) && is_mergeable(rewriter, use->user))
            PUSH(rewriter->scratch, products, use->user);
    nodes_sort_by_id(&products);
    EACH (product, products) {
        const Literal *first = get_weights(products.items[0]), *weights = get_weights(*product);
        if (siblings.count < MAX_MERGED_PRODUCTS && weights->dtype == first->dtype &&
            weights->dims[0] == first->dims[0])
            PUSH(rewriter->scratch, siblings, *product);
    }
    return siblings;
}

// `replacement` takes the uses, name and declared type of `old`.
static void move_result(Rewriter *rewriter, Value *old, Value *replacement) {
    Name *name = old->name;
    value_replace_uses(old, replacement);
    value_set_info(replacement, old->info);
    value_set_name(old, rewriter->graph->empty_name);
    value_set_name(replacement, name);
    replacement->pass_data = old->pass_data;
}

void products_merge_siblings(Rewriter *rewriter, Value *value) {
    Nodes siblings = list_siblings(rewriter, value);
    if (siblings.count < 2) return;
    Node *anchor = siblings.items[0];
    Value *weights[MAX_MERGED_PRODUCTS];
    int64_t sizes[MAX_MERGED_PRODUCTS];
    for (size_t i = 0; i < siblings.count; i++) {
        weights[i] = node_get_operand(siblings.items[i], 1);
        sizes[i] = get_weights(siblings.items[i])->dims[1];
    }
    edit_log_set_rule(rewriter->graph, "merge-products", false);
    const Attrs *last_axis = rewriter_make_int_attrs(rewriter, "axis", -1);
    Value *joined = rewriter_emit_node(rewriter, anchor, OP_Concat, last_axis, weights, siblings.count);
    Value *product = rewriter_emit_node(rewriter, anchor, OP_MatMul, nullptr, VALUES(value, joined));
    Node *split = node_add(anchor, OP_Split, last_axis, &product, 1, siblings.count);
    rewriter_set_list_operand(rewriter, split, "split", sizes, (int)siblings.count);
    for (size_t i = 0; i < siblings.count; i++) {
        edit_log_add_origin(product->node, siblings.items[i]);
        move_result(rewriter, siblings.items[i]->outputs, &split->outputs[i]);
        node_remove(siblings.items[i]);
    }
}

static Value *emit_cast(Rewriter *rewriter, Node *anchor, Value *value, DType dtype) {
    return rewriter_emit_node(rewriter, anchor, OP_Cast, rewriter_make_int_attrs(rewriter, "to", dtype),
                              &value, 1);
}

void products_widen_float16(Rewriter *rewriter, Node *node) {
    Value *operands[3] = {};
    if (!is_rewritable_product(rewriter, node) || abstract_value_get_result(node)->dtype != DT_FLOAT16 ||
        node->operand_count > COUNT_OF(operands))
        return;
    edit_log_set_rule(rewriter->graph, "widen-product", false);
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i))
            operands[i] = emit_cast(rewriter, node, node_get_operand(node, i), DT_FLOAT32);
    Value *product =
        rewriter_emit_node(rewriter, node, node_get_opcode(node), node->attrs, operands, node->operand_count);
    move_result(rewriter, node->outputs, emit_cast(rewriter, node, product, DT_FLOAT16));
    node_remove(node);
}

void products_convert_outer_product(Rewriter *rewriter, Node *node) {
    if (node_get_opcode(node) != OP_MatMul || !is_rewritable_product(rewriter, node)) return;
    const AbstractValue *a = abstract_value_get(node_get_operand(node, 0)),
                        *b = abstract_value_get(node_get_operand(node, 1));
    if (a->rank < 2 || !sym_equals_constant(abstract_value_get_dim(a, -1), 1) ||
        !sym_equals_constant(abstract_value_get_dim(b, -2), 1))
        return;
    edit_log_set_rule(rewriter->graph, "outer-product", false);
    node_set_op(node, graph_get_known_op(rewriter->graph, OP_Mul));
}
