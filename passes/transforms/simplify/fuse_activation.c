// fuse-activation: replaces the arithmetic of Gelu, HardSwish and HardSigmoid by that operator, where the
// opset has it, and fuses a Relu into the Clip after it. Exporters order the factors in many ways, so a
// product is first flattened to one constant and a set of tensors.
#include "transforms/simplify/rules.h"

#include <math.h>

static constexpr int MAX_FACTORS = 3;
static constexpr int MAX_PRODUCT_DEPTH = 4;
// Larger or smaller constant factors could overflow or underflow in a product even if they cancel.
static constexpr double MIN_CONSTANT_FACTOR = 0x1p-5;
static constexpr double MAX_CONSTANT_FACTOR = 0x1p5;

typedef struct {
    double constant;
    Value *factors[MAX_FACTORS];
    int factor_count;
} Product;

static bool collect_operand_factors(Rewriter *rewriter, const Node *node, Product *product, int depth);

static bool collect_factors(Rewriter *rewriter, Value *value, bool divides, Product *product, int depth) {
    double constant;
    if (abstract_value_get_scalar(rewriter->analysis, abstract_value_get(value), &constant)) {
        product->constant *= divides ? 1 / constant : constant;
        return fabs(constant) >= MIN_CONSTANT_FACTOR && fabs(constant) <= MAX_CONSTANT_FACTOR;
    }
    MATCH(!divides);
    const Node *node = rewrite_has_single_use(value) ? rewriter_get_producer(rewriter, value) : nullptr;
    if (node && (node_get_opcode(node) == OP_Mul || node_get_opcode(node) == OP_Div) &&
        depth < MAX_PRODUCT_DEPTH)
        return collect_operand_factors(rewriter, node, product, depth + 1);
    MATCH(product->factor_count < MAX_FACTORS);
    product->factors[product->factor_count++] = value;
    return true;
}

static bool collect_operand_factors(Rewriter *rewriter, const Node *node, Product *product, int depth) {
    return collect_factors(rewriter, node_get_operand(node, 0), false, product, depth) &&
           collect_factors(rewriter, node_get_operand(node, 1), node_get_opcode(node) == OP_Div, product,
                           depth);
}

// Returns x if `value` is x * `constant`, or nullptr.
static Value *match_scaled_value(Rewriter *rewriter, Value *value, double constant) {
    Product product = {.constant = 1};
    return collect_factors(rewriter, value, false, &product, 0) && product.factor_count == 1 &&
                   rewrite_is_approximately_equal(product.constant, constant)
               ? product.factors[0]
               : nullptr;
}

// Returns x if `value` is x + `constant`, or nullptr.
static Value *match_offset_value(Rewriter *rewriter, const Value *value, double constant) {
    const Node *add = rewriter_match_single_use_producer(rewriter, value, OP_Add);
    int side = add ? rewrite_find_constant_operand(add) : -1;
    return side >= 0 &&
                   rewriter_is_approximate_scalar(rewriter, node_get_operand(add, (size_t)side), constant)
               ? node_get_operand(add, !side)
               : nullptr;
}

static bool is_cubic_term(Rewriter *rewriter, Value *value, const Value *x) {
    Product product = {.constant = 1};
    MATCH(collect_factors(rewriter, value, false, &product, 0) &&
          rewrite_is_approximately_equal(product.constant, 0.044715));
    const Node *power = product.factor_count == 1
                            ? rewriter_match_single_use_producer(rewriter, product.factors[0], OP_Pow)
                            : nullptr;
    if (power)
        return node_get_operand(power, 0) == x &&
               rewriter_is_approximate_scalar(rewriter, node_get_operand(power, 1), 3);
    return product.factor_count == 3 && product.factors[0] == x && product.factors[1] == x &&
           product.factors[2] == x;
}

// Returns Gelu's attribute "approximate" if `gate` is 1 + erf(x/√2) or its tanh form, or nullptr.
static const char *match_gelu_gate(Rewriter *rewriter, const Value *gate, const Value *x) {
    const Value *curve = match_offset_value(rewriter, gate, 1);
    const Node *erf_node = rewriter_match_single_use_producer(rewriter, curve, OP_Erf),
               *tanh_node = rewriter_match_single_use_producer(rewriter, curve, OP_Tanh);
    if (erf_node)
        return match_scaled_value(rewriter, node_get_operand(erf_node, 0), M_SQRT1_2) == x ? "none" : nullptr;
    const Node *sum =
        tanh_node ? rewriter_match_single_use_producer(
                        rewriter,
                        match_scaled_value(rewriter, node_get_operand(tanh_node, 0), sqrt(2 / M_PI)), OP_Add)
                  : nullptr;
    for (size_t side = 0; sum && side < 2; side++)
        if (node_get_operand(sum, side) == x && is_cubic_term(rewriter, node_get_operand(sum, !side), x))
            return "tanh";
    return nullptr;
}

static bool read_clip_bound(Rewriter *rewriter, const Node *clip, size_t port, double *bound) {
    *bound = attrs_get_float(clip->attrs, port == 1 ? "min" : "max", port == 1 ? -INFINITY : INFINITY);
    return !node_get_operand(clip, port) ||
           abstract_value_get_scalar(rewriter->analysis, abstract_value_get(node_get_operand(clip, port)),
                                     bound);
}

// Returns x if `value` is clip(x + 3, 0, 6), or nullptr.
static Value *match_ramp_input(Rewriter *rewriter, const Value *value) {
    const Node *clip = rewriter_match_single_use_producer(rewriter, value, OP_Clip);
    double low, high;
    bool is_ramp = clip && read_clip_bound(rewriter, clip, 1, &low) &&
                   read_clip_bound(rewriter, clip, 2, &high) && low == 0 && high == 6;
    return is_ramp ? match_offset_value(rewriter, node_get_operand(clip, 0), 3) : nullptr;
}

static const Attrs *make_hard_sigmoid_attrs(const Rewriter *rewriter) {
    Arena *arena = rewriter->graph->arena;
    return attrs_set(arena, attrs_set(arena, nullptr, attr_from_float(arena, "alpha", 1.0 / 6)),
                     attr_from_float(arena, "beta", 0.5));
}

static bool is_hard_sigmoid_of(Rewriter *rewriter, const Value *value, const Value *x) {
    const Node *node = rewriter_match_single_use_producer(rewriter, value, OP_HardSigmoid);
    return node && node_get_operand(node, 0) == x &&
           rewrite_is_approximately_equal(rewriter_get_float_attr(node, "alpha"), 1.0 / 6) &&
           rewriter_get_float_attr(node, "beta") == 0.5;
}

static bool fuse_gated_activation(Rewriter *rewriter, Node *node, double constant, Value *x,
                                  const Value *gate) {
    Arena *arena = rewriter->graph->arena;
    int64_t opset = scope_get_opset(node->scope, "");
    MATCH(abstract_value_has_same_shape(abstract_value_get(x), abstract_value_get_result(node)));
    const char *approximation = opset >= 20 && rewrite_is_approximately_equal(constant, 0.5)
                                    ? match_gelu_gate(rewriter, gate, x)
                                    : nullptr;
    if (approximation && rewriter_can_create_op(rewriter, OP_Gelu))
        return rewriter_replace_op_in_place(
            rewriter, node, OP_Gelu,
            attrs_set(arena, nullptr, attr_from_string(arena, "approximate", approximation)), &x, 1);
    bool is_ramp = rewrite_is_approximately_equal(constant, 1.0 / 6) && match_ramp_input(rewriter, gate) == x;
    if (opset >= 14 && rewriter_can_create_op(rewriter, OP_HardSwish) &&
        (is_ramp || (constant == 1 && is_hard_sigmoid_of(rewriter, gate, x))))
        return rewriter_replace_op_in_place(rewriter, node, OP_HardSwish, nullptr, &x, 1);
    return is_ramp && rewriter_can_create_op(rewriter, OP_HardSigmoid) &&
           rewriter_can_create_op(rewriter, OP_Mul) &&
           rewriter_replace_op_in_place(
               rewriter, node, OP_Mul, nullptr,
               VALUES(x, rewriter_emit_node(rewriter, node, OP_HardSigmoid, make_hard_sigmoid_attrs(rewriter),
                                            &x, 1)));
}

static bool fuse_product(Rewriter *rewriter, Node *node) {
    Product product = {.constant = 1};
    MATCH(abstract_value_get_result(node)->dtype == DT_FLOAT32 &&
          collect_operand_factors(rewriter, node, &product, 0));
    Value **factors = product.factors;
    if (product.factor_count == 2)
        return fuse_gated_activation(rewriter, node, product.constant, factors[0], factors[1]) ||
               fuse_gated_activation(rewriter, node, product.constant, factors[1], factors[0]);
    Value *x = product.factor_count == 1 && rewrite_is_approximately_equal(product.constant, 1.0 / 6)
                   ? match_ramp_input(rewriter, factors[0])
                   : nullptr;
    return x && rewriter_can_create_op(rewriter, OP_HardSigmoid) &&
           abstract_value_has_same_shape(abstract_value_get(x), abstract_value_get_result(node)) &&
           rewriter_replace_op_in_place(rewriter, node, OP_HardSigmoid, make_hard_sigmoid_attrs(rewriter), &x,
                                        1);
}

static bool fuse_relu(Rewriter *rewriter, Node *clip) {
    const Node *relu = rewriter_match_producer(rewriter, node_get_operand(clip, 0), OP_Relu);
    DType dtype = abstract_value_get_result(clip)->dtype;
    double low, high;
    MATCH(relu && rewriter_can_create_op(rewriter, OP_Clip) && dtype_is_float(dtype) &&
          read_clip_bound(rewriter, clip, 1, &low) && !isnan(low));
    bool raises_min = signbit(low);
    // ONNX Runtime refuses to load a Clip whose min is above its max.
    MATCH(!raises_min || (read_clip_bound(rewriter, clip, 2, &high) && high >= 0));
    if (raises_min && scope_get_opset(clip->scope, "") < 11)
        node_set_attr(clip, attr_from_float(rewriter->graph->arena, "min", 0));
    else if (raises_min)
        rewriter_replace_operand(rewriter, clip, 1,
                                 rewriter_emit_constant(rewriter, clip, dtype, 0, nullptr, &(int64_t){}));
    return rewriter_replace_operand(rewriter, clip, 0, node_get_operand(relu, 0));
}

static bool fuse_activation(Rewriter *rewriter, Node *node) {
    return node_get_opcode(node) == OP_Clip ? fuse_relu(rewriter, node) : fuse_product(rewriter, node);
}

const Rule activation_rule = {
    .name = "fuse-activation", .ops = OPS(OP_Mul, OP_Div, OP_Clip), .apply = fuse_activation};
