// no-op: removes a node whose output is provably one of its inputs, in dtype, shape and every value.
#include "transforms/simplify/rules.h"
#include "transforms/simplify/runtime_patterns.h"

static bool is_listed_opcode(OpCode code, const OpCode *codes) {
    while (*codes && *codes != code) codes++;
    return *codes;
}

// Adding 0.0 turns -0.0 into 0.0, which a later division would expose. Sums of products do not give -0.0.
static bool is_zero_sign_observable(const Node *node, const Value *x) {
    MATCH(dtype_is_float(abstract_value_get(x)->dtype) &&
          !is_listed_opcode(node_get_opcode(x->node),
                            OPS(OP_MatMul, OP_Gemm, OP_Conv, OP_ConvTranspose, OP_Abs, OP_Exp)));
    EACH_USE (use, node->outputs) {
        bool is_result =
            node_get_opcode(use->user) == OP_NetOutput && node->scope == node->scope->graph->root;
        if (!is_result && !is_listed_opcode(node_get_opcode(use->user),
                                            OPS(OP_MatMul, OP_Gemm, OP_Conv, OP_Softmax, OP_LogSoftmax,
                                                OP_Sigmoid, OP_Exp, OP_LayerNormalization)))
            return true;
    }
    return false;
}

// Returns the other operand of `node` if one operand is a splat of `identity_element`, or nullptr.
static Value *match_identity_operation(Rewriter *rewriter, const Node *node, double identity_element) {
    Value *left = node_get_operand(node, 0), *right = node_get_operand(node, 1);
    if (rewriter_is_splat_constant(rewriter, right, identity_element)) return left;
    return op_has_trait(node, TRAIT_COMMUTATIVE) &&
                   rewriter_is_splat_constant(rewriter, left, identity_element)
               ? right
               : nullptr;
}

static bool is_full_slice(const OpContext *context) {
    SliceAxis axes[MAX_RANK];
    MATCH(op_read_slice_axes(context, axes));
    for (int i = 0; i < op_get_input(context, 0)->rank; i++)
        MATCH(axes[i].step > 0 || sym_equals_constant(axes[i].size, 1));
    return true;
}

static bool is_empty_padding(const OpContext *context) {
    ExprList pads;
    MATCH(op_read_pads(context, op_get_input(context, 0)->rank, &pads));
    for (int i = 0; i < pads.count; i++) MATCH(sym_equals_constant(pads.items[i], 0));
    return true;
}

static bool is_unit_pool(const OpContext *context) {
    Window window;
    MATCH(op_read_window(context, &window));
    for (int i = 0; i < window.rank; i++)
        MATCH(window.kernel[i] == 1 && window.stride[i] == 1 && !window.pads_begin[i] && !window.pads_end[i]);
    return true;
}

static bool is_identity_gather(const OpContext *context) {
    const AbstractValue *indices = op_get_input(context, 1);
    MATCH(indices->literal && indices->rank == 1 && dtype_is_integer(indices->dtype));
    const void *data = abstract_value_load_data(context->analysis, indices, context->analysis->arena);
    for (int64_t i = 0; i < indices->literal->count; i++)
        MATCH(element_get_integer(indices->dtype, data, i) == i);
    return true;
}

static Value *get_selected_operand(Rewriter *rewriter, const Node *node) {
    if (node_get_operand(node, 1) == node_get_operand(node, 2) ||
        rewriter_is_splat_constant(rewriter, node_get_operand(node, 0), 1))
        return node_get_operand(node, 1);
    return rewriter_is_splat_constant(rewriter, node_get_operand(node, 0), 0) ? node_get_operand(node, 2)
                                                                              : nullptr;
}

// Returns whether the output has the values of the first operand, given that it has its shape and dtype.
static bool is_value_preserving(Rewriter *rewriter, const OpContext *context) {
    const Node *node = context->node;
    switch (context->code) {
    case OP_Slice: return is_full_slice(context);
    case OP_Pad: return is_empty_padding(context);
    case OP_Transpose: return simplify_is_order_preserving_transpose(context);
    case OP_Gather:
        return abstract_value_has_same_shape(op_get_input(context, 0), abstract_value_get_result(node)) &&
               is_identity_gather(context);
    case OP_MaxPool:
    case OP_AveragePool: return is_unit_pool(context);
    case OP_Dropout: return !op_can_use_training_mode(node);
    case OP_Concat:
    case OP_Sum:
    case OP_Mean:
    case OP_Max:
    case OP_Min: return node->operand_count == 1;
    case OP_Split: return node->output_count == 1;
    case OP_Abs:
    case OP_Ceil:
    case OP_Floor:
    case OP_Relu:
    case OP_Round:
    case OP_Sign: return rewriter_match_producer(rewriter, node_get_operand(node, 0), context->code);
    default: return true;
    }
}

// Returns whether `node` preserves any shape, so that the shape need not be known.
static bool is_shape_preserving(const Node *node) {
    return is_listed_opcode(node_get_opcode(node), OPS(OP_Cast, OP_CastLike, OP_Dropout)) ||
           (node->operand_count == 1 && op_has_trait(node, TRAIT_ELEMENTWISE | TRAIT_COPIES_INPUTS));
}

// Returns the operand that the output equals if their shapes and dtypes agree, or nullptr.
static Value *find_forwarded_operand(Rewriter *rewriter, const OpContext *context) {
    const Node *node = context->node;
    Value *x;
    switch (context->code) {
    case OP_Add:
    case OP_Sub:
        x = match_identity_operation(rewriter, node, 0);
        return x && !is_zero_sign_observable(node, x) ? x : nullptr;
    case OP_Or:
    case OP_Xor: return match_identity_operation(rewriter, node, 0);
    case OP_And:
    case OP_Mul:
    case OP_Div: return match_identity_operation(rewriter, node, 1);
    case OP_Pow:
        return dtype_is_float(op_get_input(context, 0)->dtype) ? match_identity_operation(rewriter, node, 1)
                                                               : nullptr;
    case OP_Where: return get_selected_operand(rewriter, node);
    default: return is_value_preserving(rewriter, context) ? node_get_operand(node, 0) : nullptr;
    }
}

// Broadcasting against a scalar cannot change a shape, even an unknown one.
static bool has_only_scalar_broadcast(const Node *node, const Value *x) {
    for (uint32_t i = 0; i < node->operand_count; i++)
        MATCH(node_get_operand(node, i) == x || abstract_value_get(node_get_operand(node, i))->rank == 0);
    return op_has_trait(node, TRAIT_ELEMENTWISE);
}

static bool remove_no_op(Rewriter *rewriter, Node *node) {
    MATCH(rewrite_has_only_first_output_used(node) && node->outputs->uses && !node->outputs->info.attrs);
    OpContext context = op_make_context(rewriter->analysis, node);
    Value *x = find_forwarded_operand(rewriter, &context);
    MATCH(x && abstract_value_get(x)->dtype == abstract_value_get_result(node)->dtype &&
          (abstract_value_get(x)->dtype || (context.code != OP_Cast && context.code != OP_CastLike)));
    MATCH(abstract_value_has_same_shape(abstract_value_get(x), abstract_value_get_result(node)) ||
          is_shape_preserving(node) || has_only_scalar_broadcast(node, x));
    return !runtime_patterns_contains_node(rewriter, node) && rewriter_replace_node(rewriter, node, x);
}

const Rule no_op_rule = {.name = "no-op",
                         .ops = OPS(OP_Add, OP_Sub, OP_Mul, OP_Div, OP_Pow, OP_And, OP_Or, OP_Xor, OP_Where,
                                    OP_Cast, OP_CastLike, OP_Reshape, OP_Flatten, OP_Squeeze, OP_Expand,
                                    OP_Tile, OP_Slice, OP_Pad, OP_Transpose, OP_Gather, OP_Concat, OP_Split,
                                    OP_Dropout, OP_Sum, OP_Mean, OP_Max, OP_Min, OP_MaxPool, OP_AveragePool,
                                    OP_ReduceSum, OP_ReduceMean, OP_ReduceMax, OP_ReduceMin, OP_ReduceProd,
                                    OP_Abs, OP_Ceil, OP_Floor, OP_Relu, OP_Round, OP_Sign),
                         .apply = remove_no_op};
