#include "transforms/fuse/cpu/prepare.h"

#include "ir/order.h"
#include "rewrite/match.h"
#include "transforms/decompose/decompose.h"
#include "transforms/fuse/cpu/grouped_heads.h"
#include "transforms/fuse/cpu/products.h"

// The node that is decomposed may be invalid in a branch that is never taken. A runtime that does not check
// it when it loads the model would check its decomposition.
static bool has_incompatible_operands(const Node *node) {
    const AbstractValue *result = abstract_value_get_result(node);
    for (uint32_t i = 0; op_has_trait(node, TRAIT_ELEMENTWISE) && i < node->operand_count; i++) {
        const AbstractValue *operand = abstract_value_get(node_get_operand(node, i));
        for (int axis = -operand->rank; axis < 0; axis++) {
            const Expr *size = abstract_value_get_dim(operand, axis);
            if (sym_is_constant(size) && size->constant != 1 && size != abstract_value_get_dim(result, axis))
                return true;
        }
    }
    return false;
}

static bool is_kernel_primitive(void *context, const Node *node) {
    const Rewriter *rewriter = context;
    return rewriter_can_create_op(rewriter, node_get_opcode(node)) &&
           (candidates_has_known_result(node) ||
            (candidates_is_supported(rewriter->analysis, node) && !has_incompatible_operands(node)));
}

static bool should_decompose(const Node *node) {
    switch (node_get_opcode(node)) {
    // Alone, these are as fast in ONNX Runtime as in a kernel.
    case OP_CastLike:
    case OP_ReduceL1:
    case OP_ReduceL2:
    case OP_ReduceSumSquare:
    case OP_ReduceLogSum:
    case OP_ReduceLogSumExp:
    case MS_Gelu:
    case MS_QuickGelu:
    case MS_BiasGelu:
    case MS_FastGelu: return candidates_has_eligible_neighbour(node);
    case OP_Softmax:
    case OP_LogSoftmax:
    case OP_LayerNormalization:
    case OP_RMSNormalization:
    case OP_SimplifiedLayerNormalization:
    case MS_SkipLayerNormalization:
    case MS_SkipSimplifiedLayerNormalization:
    case OP_InstanceNormalization:
    case OP_GroupNormalization:
    case OP_LpNormalization:
    case OP_RotaryEmbedding:
    case MS_RotaryEmbedding: return true;
    default: return false;
    }
}

// ONNX Runtime copies the bias into the result before it multiplies, whereas a kernel adds it for free.
static bool is_biased_gemm_before_kernel(const Node *node) {
    MATCH(node_get_opcode(node) == OP_Gemm && node->output_count && node_get_operand(node, 2) &&
          node->outputs->uses && !attrs_get_int(node->attrs, "transA", 0));
    EACH_USE (use, node->outputs)
        MATCH(candidates_get(use->user)->is_eligible && candidates_is_movement(use->user));
    return true;
}

static Nodes list_composites(Rewriter *rewriter, Nodes sorted) {
    Nodes composites = {};
    EACH (node, sorted)
        if (scope_get_opset((*node)->scope, "") >= CANDIDATES_MIN_OPSET &&
            !rewriter_is_opaque(rewriter, *node) &&
            (should_decompose(*node) ||
             (!rewriter->is_restricted_op && is_biased_gemm_before_kernel(*node))) &&
            !candidates_is_left_to_runtime(*node))
            PUSH(rewriter->arena, composites, *node);
    return composites;
}

static void decompose_composite(Rewriter *rewriter, Node *node) {
    bool is_gemm = node_get_opcode(node) == OP_Gemm;
    DecomposeRequest request = {.accepts_node = is_gemm ? nullptr : is_kernel_primitive, .context = rewriter};
    if (!decompose_node(rewriter, node, &request) && !is_gemm)
        pass_emit_remark(rewriter->run, node,
                         "the node is not fused, since its types or axes do not suit a kernel: %s",
                         request.reason);
}

static void merge_products_of_outputs(Rewriter *rewriter, Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++) products_merge_siblings(rewriter, &node->outputs[i]);
}

// Applies `rewrite` to those of `nodes` that earlier rewrites have not removed.
static void rewrite_nodes(Rewriter *rewriter, Nodes nodes, void (*rewrite)(Rewriter *, Node *)) {
    EACH (node, nodes) {
        cancellation_check();
        if ((*node)->scope) rewrite(rewriter, *node);
        arena_clear(rewriter->scratch);
    }
}

void prepare_rewrite_scope(Rewriter *rewriter, Scope *scope) {
    Nodes sorted = {}, members = {};
    Nodes order = scope_get_sorted_nodes(scope, rewriter->arena);
    EACH (node, order) PUSH(rewriter->arena, sorted, *node);
    // The rewrites of products could bring back operators that legalize has removed.
    Nodes rewritable = rewriter->is_restricted_op ? (Nodes){} : sorted;
    rewrite_nodes(rewriter, rewritable, products_convert_outer_product);
    Candidates candidates = candidates_new(rewriter, scope);
    EACH (node, sorted) candidates_classify_node(&candidates, *node);
    Nodes composites = list_composites(rewriter, sorted);
    rewrite_nodes(rewriter, rewritable, merge_products_of_outputs);
    rewrite_nodes(rewriter, rewritable, grouped_heads_rewrite_product);
    rewrite_nodes(rewriter, composites, decompose_composite);
    if (rewritable.count) scope_append_nodes(rewriter->arena, &members, scope);
    rewrite_nodes(rewriter, members, products_widen_float16);
}
