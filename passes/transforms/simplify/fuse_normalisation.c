// fuse-normalisation: x / sqrt(mean(x²) + ε) over the last axis becomes RMSNormalization from opset 23, and
// the same function of x - mean(x) becomes LayerNormalization from opset 17. fuse-affine then adds the scale
// and bias. ONNX Runtime's LayerNormalization computes the variance as E[x²]-E[x]², which cancels on a row
// that is nearly constant. So it is created only from the pattern that ONNX Runtime's own optimiser fuses.
#include "transforms/simplify/rules.h"

static constexpr int MAX_AXIS_SIZE = 1 << 16;

// Returns x if `value` is the mean of x over its last axis, with that axis kept, or nullptr.
static Value *match_mean_input(Rewriter *rewriter, const Value *value) {
    Node *mean = rewriter_match_single_use_producer(rewriter, value, OP_ReduceMean);
    if (!mean || !rewriter_get_int_attr(mean, "keepdims")) return nullptr;
    OpContext context = op_make_context(rewriter->analysis, mean);
    bool reduced[MAX_RANK];
    int rank = op_get_input(&context, 0)->rank;
    if (rank < 1 || !op_read_reduced_axes(&context, rank, reduced)) return nullptr;
    for (int i = 0; i < rank; i++)
        if (reduced[i] != (i == rank - 1)) return nullptr;
    return node_get_operand(mean, 0);
}

// Returns the number of uses of `x` by which `value` squares it, or 0 if `value` is not x².
static uint32_t count_square_uses(Rewriter *rewriter, const Value *value, const Value *x) {
    const Node *power = rewriter_match_single_use_producer(rewriter, value, OP_Pow),
               *product = rewriter_match_single_use_producer(rewriter, value, OP_Mul);
    if (power)
        return node_get_operand(power, 0) == x &&
               rewriter_is_approximate_scalar(rewriter, node_get_operand(power, 1), 2);
    return product && node_get_operand(product, 0) == x && node_get_operand(product, 1) == x ? 2 : 0;
}

// As count_square_uses(), for a `value` of sqrt(mean(x²) + ε). Sets `epsilon`.
static uint32_t count_deviation_uses(Rewriter *rewriter, const Value *value, const Value *x,
                                     double *epsilon) {
    const Node *root = rewriter_match_single_use_producer(rewriter, value, OP_Sqrt),
               *sum = root ? rewriter_match_single_use_producer(rewriter, node_get_operand(root, 0), OP_Add)
                           : nullptr;
    int side = sum ? rewrite_find_constant_operand(sum) : -1;
    if (side < 0 ||
        !abstract_value_get_scalar(rewriter->analysis,
                                   abstract_value_get(node_get_operand(sum, (size_t)side)), epsilon) ||
        !(*epsilon > 0))
        return 0;
    return count_square_uses(rewriter, match_mean_input(rewriter, node_get_operand(sum, !side)), x);
}

static const Value *match_reciprocal_input(Rewriter *rewriter, const Value *value) {
    const Node *reciprocal = rewriter_match_single_use_producer(rewriter, value, OP_Reciprocal),
               *division = rewriter_match_single_use_producer(rewriter, value, OP_Div);
    if (reciprocal) return node_get_operand(reciprocal, 0);
    return division && rewriter_is_approximate_scalar(rewriter, node_get_operand(division, 0), 1)
               ? node_get_operand(division, 1)
               : nullptr;
}

// Returns the only consumer of `value`, if it has the operator `code` and its other operand is a vector.
static const Node *get_vector_consumer(const Value *value, OpCode code) {
    if (value->use_count != 1 || node_get_opcode(value->uses->user) != code) return nullptr;
    const Node *consumer = value->uses->user;
    const Value *other = node_get_operand(consumer, node_get_operand(consumer, 0) == value);
    // The driver may not yet have visited the Identity through which an exporter shares equal weights.
    while (abstract_value_get(other)->rank < 0 && node_get_opcode(other->node) == OP_Identity)
        other = node_get_operand(other->node, 0);
    return abstract_value_get(other)->rank == 1 ? consumer : nullptr;
}

// Returns whether ONNX Runtime fuses the normalisation that ends in `quotient`: it squares with Pow, divides
// with Div, and then applies a scale and a bias. `square_use_count` is the result of count_square_uses().
static bool is_runtime_pattern(const Node *quotient, uint32_t square_use_count) {
    MATCH(node_get_opcode(quotient) == OP_Div && square_use_count == 1);
    const Node *scaling = get_vector_consumer(quotient->outputs, OP_Mul);
    return scaling && get_vector_consumer(scaling->outputs, OP_Add);
}

static bool fuse_quotient(Rewriter *rewriter, Node *node, Value *x, const Value *divisor) {
    double epsilon = 0;
    uint32_t use_count = count_deviation_uses(rewriter, divisor, x, &epsilon);
    const Expr *width = abstract_value_get_dim(abstract_value_get(x), -1);
    MATCH(use_count &&
          abstract_value_has_same_shape(abstract_value_get(x), abstract_value_get_result(node)) &&
          sym_is_constant(width) && width->constant > 1 && width->constant <= MAX_AXIS_SIZE);
    const Node *centring =
        x->use_count == use_count + 1 ? rewriter_match_producer(rewriter, x, OP_Sub) : nullptr;
    bool is_centred =
        centring &&
        match_mean_input(rewriter, node_get_operand(centring, 1)) == node_get_operand(centring, 0) &&
        is_runtime_pattern(node, use_count);
    MATCH(scope_get_opset(node->scope, "") >= (is_centred ? 17 : 23) &&
          rewriter_can_create_op(rewriter, is_centred ? OP_LayerNormalization : OP_RMSNormalization));
    float *ones = NEW_ARRAY(rewriter->scratch, float, width->constant);
    for (int64_t i = 0; i < width->constant; i++) ones[i] = 1;
    Arena *arena = rewriter->graph->arena;
    return rewriter_replace_op_in_place(
        rewriter, node, is_centred ? OP_LayerNormalization : OP_RMSNormalization,
        attrs_set(arena, rewriter_make_int_attrs(rewriter, "axis", -1),
                  attr_from_float(arena, "epsilon", epsilon)),
        VALUES(is_centred ? node_get_operand(centring, 0) : x,
               rewriter_emit_constant(rewriter, node, DT_FLOAT32, 1, &width->constant, ones)));
}

static bool fuse_normalisation(Rewriter *rewriter, Node *node) {
    Value *left = node_get_operand(node, 0), *right = node_get_operand(node, 1);
    MATCH(abstract_value_get_result(node)->dtype == DT_FLOAT32);
    if (node_get_opcode(node) == OP_Div) return fuse_quotient(rewriter, node, left, right);
    return fuse_quotient(rewriter, node, left, match_reciprocal_input(rewriter, right)) ||
           fuse_quotient(rewriter, node, right, match_reciprocal_input(rewriter, left));
}

const Rule normalisation_rule = {
    .name = "fuse-normalisation", .ops = OPS(OP_Div, OP_Mul), .apply = fuse_normalisation};
