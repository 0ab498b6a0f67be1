#include "transforms/attention/pattern.h"

#include "transforms/attention/mask.h"

#include <math.h>

// A fill must be at most this, so that exp() of a replaced score underflows to 0.
static constexpr double MAX_FILL = -1e4;
// Adding a score to a float32 fill of at most this leaves the fill unchanged.
static constexpr double MAX_ABSORBING_FILL = -1e12;

// Records the first reason for a failure. Returns false.
static bool reject_pattern(AttentionPattern *pattern, const char *reason) {
    if (!pattern->failure_reason) pattern->failure_reason = reason;
    return false;
}

static bool has_supported_rank(const Value *value, int min_rank) {
    return attention_get_rank(value) >= min_rank && attention_get_rank(value) <= MAX_ATTENTION_RANK;
}

static bool has_supported_dtype(const Value *value) {
    return attention_get_dtype(value) == DT_FLOAT32 || attention_get_dtype(value) == DT_FLOAT16;
}

// Reads `operand` of `node` if it is a constant with one element that does not raise the rank of `data`.
static bool read_scalar(Rewriter *rewriter, const Value *operand, const Value *data, double *number) {
    return attention_get_rank(operand) <= attention_get_rank(data) &&
           abstract_value_get_scalar(rewriter->analysis, abstract_value_get(operand), number);
}

// Reads the positive factor by which `node` multiplies its operand `index`.
static bool read_scale(Rewriter *rewriter, const Node *node, size_t index, double *scale) {
    bool is_division = node_get_opcode(node) == OP_Div && index == 0;
    MATCH(is_division || node_get_opcode(node) == OP_Mul);
    MATCH(read_scalar(rewriter, node_get_operand(node, !index), node_get_operand(node, index), scale));
    if (is_division) *scale = 1 / *scale;
    return *scale > 0 && isfinite(*scale);
}

PermutedValue attention_wrap_value(Value *value) {
    return (PermutedValue){value, {0, 1, 2, 3, 4, 5, 6, 7}};
}

void attention_absorb_producers(Rewriter *rewriter, PermutedValue *operand, double *scale) {
    int rank = attention_get_rank(operand->value), perm[MAX_RANK];
    for (int depth = 0; depth < MAX_SCORE_STEPS; depth++) {
        Node *node = rewriter_get_producer(rewriter, operand->value);
        if (!node || !node->operand_count) return;
        OpContext context = op_make_context(rewriter->analysis, node);
        size_t index = node->operand_count == 2 && rewrite_find_constant_operand(node) == 0;
        if (attention_get_rank(node_get_operand(node, index)) != rank) return;
        double factor = 1;
        if (node_get_opcode(node) == OP_Transpose && op_read_transpose_perm(&context, rank, perm))
            for (int i = 0; i < rank; i++) operand->perm[i] = perm[operand->perm[i]];
        else if (scale && read_scale(rewriter, node, index, &factor))
            *scale *= factor;
        else
            return;
        operand->value = node_get_operand(node, index);
    }
}

// The labels of an Einsum with two operands and an explicit output: those of the operands, then the output.
typedef struct {
    char terms[3][MAX_ATTENTION_RANK + 1];
} Equation;

// Reads an equation in which all terms have `rank` distinct labels.
static bool read_equation(const Node *node, int rank, Equation *equation) {
    *equation = (Equation){};
    int term = 0, length = 0;
    for (const char *c = attrs_get_string(node->attrs, "equation", ""); *c; c++) {
        if (*c == ' ' || *c == '-') continue;
        if (*c == ',' || *c == '>') {
            MATCH(length == rank && *c == ",>"[term++]);
            length = 0;
        } else {
            MATCH(*c != '.' && length < rank && !strchr(equation->terms[term], *c));
            equation->terms[term][length++] = *c;
        }
    }
    return node->operand_count == 2 && term == 2 && length == rank;
}

// Computes the permutation that turns the axes `from` into the axes `to`. Both have distinct labels.
static bool compute_perm(const char *from, const char *to, int *perm) {
    for (int i = 0; to[i]; i++) {
        const char *label = strchr(from, to[i]);
        MATCH(label);
        perm[i] = (int)(label - from);
    }
    return true;
}

// Returns the first label of `term` that `other` lacks, or 0.
static char find_missing_label(const char *term, const char *other) {
    return term[strspn(term, other)];
}

// Reads the operands of Q·Kᵀ.
static bool read_score_product(Node *node, AttentionPattern *pattern) {
    pattern->query = attention_wrap_value(node_get_operand(node, 0));
    pattern->key = attention_wrap_value(node_get_operand(node, 1));
    MATCH(has_supported_rank(pattern->query.value, 2) && has_supported_rank(pattern->key.value, 2));
    int rank = attention_get_rank(pattern->key.value);
    if (node_get_opcode(node) == OP_MatMul) {
        pattern->key.perm[rank - 2] = rank - 1;
        pattern->key.perm[rank - 1] = rank - 2;
        return true;
    }
    Equation equation;
    MATCH(attention_get_rank(pattern->query.value) == rank && read_equation(node, rank, &equation));
    char *labels = equation.terms[2], key_label = labels[rank - 1];
    labels[rank - 1] = find_missing_label(equation.terms[0], labels);
    MATCH(labels[rank - 1] && compute_perm(equation.terms[0], labels, pattern->query.perm));
    labels[rank - 2] = key_label;
    return compute_perm(equation.terms[1], labels, pattern->key.perm);
}

// Reads V and the layout of the result from the product of the probabilities and V.
static bool read_value_product(Node *node, AttentionPattern *pattern) {
    pattern->value = attention_wrap_value(node_get_operand(node, 1));
    memcpy(pattern->output_perm, pattern->value.perm, sizeof pattern->output_perm);
    MATCH(has_supported_rank(pattern->value.value, 2));
    if (node_get_opcode(node) == OP_MatMul) return true;
    int rank = attention_get_rank(pattern->value.value);
    Equation equation;
    MATCH(attention_get_rank(node_get_operand(node, 0)) == rank && read_equation(node, rank, &equation));
    char *labels = equation.terms[0], key_label = labels[rank - 1];
    labels[rank - 1] = find_missing_label(equation.terms[1], labels);
    MATCH(labels[rank - 1] && compute_perm(labels, equation.terms[2], pattern->output_perm));
    labels[rank - 2] = key_label;
    return compute_perm(equation.terms[1], labels, pattern->value.perm);
}

// Classifies `step->node`, assuming that its operand `step->score_index` carries the scores.
static bool classify_step(Rewriter *rewriter, ScoreStep *step) {
    const Node *node = step->node;
    size_t index = step->score_index;
    const Value *scores = node_get_operand(node, index);
    step->operand = node_get_operand(node, !index);
    switch (node_get_opcode(node)) {
    case OP_Mul:
    case OP_Div:
        step->kind = read_scale(rewriter, node, index, &step->number) ? STEP_SCALE : STEP_FACTOR;
        return (node_get_opcode(node) == OP_Mul || index == 0) &&
               sym_equals_constant(attention_get_size(rewriter, step->operand, -1), 1);
    case OP_Add:
    case OP_Sub: step->kind = STEP_BIAS; return node_get_opcode(node) == OP_Add || index == 0;
    case OP_Where:
        step->kind = STEP_FILL;
        step->operand = node_get_operand(node, 0);
        return index && read_scalar(rewriter, node_get_operand(node, 3 - index), scores, &step->number);
    case OP_Max:
    case OP_Clip:
        step->kind = STEP_CLAMP;
        return node->operand_count == 2 && (node_get_opcode(node) == OP_Max || index == 0) &&
               read_scalar(rewriter, step->operand, scores, &step->number) &&
               step->number == attention_get_lowest(attention_get_dtype(scores));
    case OP_Tanh: step->kind = STEP_TANH; return true;
    case OP_Identity:
    case OP_Cast:
        step->kind = STEP_CAST;
        return dtype_can_represent(attention_get_dtype(node->outputs), attention_get_dtype(scores));
    default: step->kind = STEP_VIEW; return index == 0 && attention_match_view(rewriter, node->outputs);
    }
}

// Searches backwards from `value` for Q·Kᵀ, and appends the steps between them. `budget` bounds the number of
// visited nodes.
static bool match_scores(Rewriter *rewriter, Value *value, int depth, int *budget,
                         AttentionPattern *pattern) {
    Node *node = rewriter_get_producer(rewriter, value);
    MATCH(node && --*budget >= 0);
    if (node_get_opcode(node) == OP_MatMul || node_get_opcode(node) == OP_Einsum) {
        pattern->scores = value;
        return read_score_product(node, pattern);
    }
    for (size_t i = 0; i < node->operand_count && i < 3 && depth < MAX_SCORE_STEPS; i++) {
        ScoreStep step = {.node = node, .score_index = i};
        if (!classify_step(rewriter, &step) ||
            !match_scores(rewriter, node_get_operand(node, i), depth + 1, budget, pattern))
            continue;
        pattern->steps[pattern->step_count++] = step;
        return true;
    }
    return false;
}

// Returns x if `value` is x - max(x) over the last axis, which a Softmax ignores. Else returns `value`.
static Value *skip_stabilisation(Rewriter *rewriter, Value *value) {
    const Node *difference = rewriter_match_single_use_producer(rewriter, value, OP_Sub);
    Node *maximum = difference ? rewriter_match_single_use_producer(rewriter, node_get_operand(difference, 1),
                                                                    OP_ReduceMax)
                               : nullptr;
    if (!maximum || node_get_operand(maximum, 0) != node_get_operand(difference, 0) ||
        !sym_equals_constant(abstract_value_get_dim(abstract_value_get_result(maximum), -1), 1))
        return value;
    return node_get_operand(difference, 0);
}

// Returns p if `node` is Where(IsNaN(p), 0, p), or nullptr.
static Value *match_nan_guard(Rewriter *rewriter, const Node *node) {
    if (node_get_opcode(node) != OP_Where) return nullptr;
    Value *probabilities = node_get_operand(node, 2);
    const Node *test = rewriter_match_single_use_producer(rewriter, node_get_operand(node, 0), OP_IsNaN);
    bool is_guard =
        test && node_get_operand(test, 0) == probabilities &&
        rewriter_is_splat_constant(rewriter, node_get_operand(node, 1), 0) &&
        abstract_value_has_same_shape(abstract_value_get(probabilities), abstract_value_get_result(node));
    return is_guard ? probabilities : nullptr;
}

// Searches backwards from `value` for the Softmax. It also passes nodes that prevent the fusion, to report
// them.
static bool match_probabilities(Rewriter *rewriter, Value *value, AttentionPattern *pattern) {
    uint32_t expected_use_count = 1;
    for (int depth = 0; depth < MAX_SCORE_STEPS; depth++) {
        Node *node = rewriter_get_producer(rewriter, value);
        MATCH(node);
        if (value->use_count != expected_use_count || !rewrite_has_only_first_output_used(node))
            reject_pattern(pattern, "the probabilities have another consumer");
        if (!has_supported_dtype(value)) reject_pattern(pattern, "the dtype is neither float32 nor float16");
        OpCode opcode = node_get_opcode(node);
        if (opcode == OP_Softmax) {
            pattern->softmax = node;
            return !pattern->failure_reason;
        }
        Value *guarded = match_nan_guard(rewriter, node);
        pattern->zeroes_nan |= guarded != nullptr;
        expected_use_count = guarded ? 2 : 1;
        value = guarded ? guarded : node_get_operand(node, opcode == OP_Where ? 2 : 0);
        if (guarded || opcode == OP_Cast || opcode == OP_Identity ||
            (opcode == OP_Dropout && !op_can_use_training_mode(node)))
            continue;
        if (attention_match_view(rewriter, node->outputs)) {
            pattern->has_view = true;
        } else {
            MATCH(opcode == OP_Dropout || op_get_info(node)->traits & TRAIT_ELEMENTWISE);
            reject_pattern(pattern,
                           "the probabilities are modified before they are multiplied by the values");
        }
    }
    return false;
}

// Derives the scale, the softcap and the dtype from the steps, and checks that their order is expressible.
static bool summarise_steps(AttentionPattern *pattern) {
    bool is_reshaped = false;
    for (const ScoreStep *step = pattern->steps; step < pattern->steps + pattern->step_count; step++) {
        if (!has_supported_rank(step->node->outputs, 1))
            return reject_pattern(pattern, "the rank of a mask or bias is unknown or above 8");
        if (step->kind == STEP_SCALE) {
            pattern->scale *= step->number;
            pattern->softcap *= step->number;
        } else if (step->kind == STEP_FACTOR && (pattern->has_mask || pattern->softcap || is_reshaped)) {
            return reject_pattern(pattern,
                                  "a scale that is not a positive constant follows a mask, Tanh or Reshape");
        } else if (step->kind == STEP_TANH) {
            if (pattern->softcap) return reject_pattern(pattern, "the scores pass through Tanh twice");
            pattern->softcap = 1;
        } else if (step->kind == STEP_BIAS || step->kind == STEP_FILL) {
            pattern->has_mask = true;
            if (attention_get_dtype(step->node->outputs) == DT_FLOAT32) pattern->dtype = DT_FLOAT32;
        }
        is_reshaped |= step->kind == STEP_VIEW;
    }
    pattern->has_view |= is_reshaped;
    if (pattern->softcap && pattern->has_mask)
        return reject_pattern(
            pattern, "it has both a softcap and a mask, which ONNX Runtime 1.24 applies in the wrong order");
    return isnormal((float)pattern->scale) ||
           reject_pattern(pattern, "the scale is outside the range of float32");
}

// Attention can only add a fill to a score. That equals replacing the score if the fill absorbs it, or if the
// other biases are too small to bring a visible score near the fill.
static bool check_fills(Rewriter *rewriter, AttentionPattern *pattern) {
    double later_scale = 1, bias_magnitude = 0;
    for (int i = MAX_SCORE_STEPS - 1; i >= 0; i--) {
        if (i >= pattern->step_count) continue;
        const ScoreStep *step = &pattern->steps[i];
        if (step->kind == STEP_SCALE) later_scale *= step->number;
        if (step->kind != STEP_FILL) continue;
        double fill = step->number * later_scale;
        if (!(fill <= MAX_FILL / 16 && step->number <= MAX_FILL))
            return reject_pattern(pattern, "a Where replaces scores by a value above -10000");
        if (fill > MAX_ABSORBING_FILL)
            pattern->weak_fill = pattern->weak_fill ? fmax(pattern->weak_fill, fill) : fill;
    }
    for (int i = 0; i < pattern->step_count && pattern->weak_fill; i++) {
        const ScoreStep *step = &pattern->steps[i];
        if (step->kind == STEP_SCALE) bias_magnitude *= step->number;
        if (step->kind != STEP_BIAS) continue;
        ValueRange range = attention_compute_range(rewriter, step->operand);
        bias_magnitude += fmax(-range.low, range.high);
    }
    return bias_magnitude <= -pattern->weak_fill / 4 ||
           reject_pattern(
               pattern,
               "a Where replaces scores by a value above -1e12, and another mask or bias may be as large");
}

static bool check_uses(const AttentionPattern *pattern, const Value *logits) {
    uint32_t logit_use_count = logits == node_get_operand(pattern->softmax, 0) ? 1 : 2;
    for (int i = -1; i < pattern->step_count; i++) {
        const Value *value = i < 0 ? pattern->scores : pattern->steps[i].node->outputs;
        MATCH(value->use_count == (value == logits ? logit_use_count : 1));
    }
    return true;
}

static const Expr *count_elements(const Rewriter *rewriter, const Value *value) {
    const AbstractValue *tensor = abstract_value_get(value);
    return tensor->rank < 0 ? nullptr
                            : sym_multiply_all(rewriter->analysis->symbols, tensor->dims, tensor->rank);
}

// Returns whether `probabilities` provably have the shape of Q·Kᵀ, and the Softmax its rows.
static bool restores_score_shape(const Rewriter *rewriter, const AttentionPattern *pattern,
                                 const Value *probabilities) {
    const AbstractValue *scores = abstract_value_get(pattern->scores),
                        *result = abstract_value_get(probabilities);
    MATCH(scores->rank == result->rank && attention_get_size(rewriter, pattern->softmax->outputs, -1) ==
                                              attention_get_size(rewriter, probabilities, -1));
    int differing_count = 0;
    for (int i = 0; i < scores->rank; i++) differing_count += scores->dims[i] != result->dims[i];
    if (differing_count != 1) return !differing_count;
    // One size follows from the others if a view of the scores has as many elements as the probabilities.
    for (const ScoreStep *step = pattern->steps; step < pattern->steps + pattern->step_count; step++) {
        const Expr *count = count_elements(rewriter, step->node->outputs);
        if (step->kind == STEP_VIEW) return count && count == count_elements(rewriter, probabilities);
        MATCH(abstract_value_has_same_shape(abstract_value_get_result(step->node), scores));
    }
    return false;
}

bool attention_match_pattern(Rewriter *rewriter, Node *node, AttentionPattern *pattern) {
    Value *probabilities = node_get_operand(node, 0);
    MATCH(match_probabilities(rewriter, probabilities, pattern));
    Value *logits = skip_stabilisation(rewriter, node_get_operand(pattern->softmax, 0));
    if (!has_supported_rank(logits, 2) || !has_supported_rank(node->outputs, 2))
        return reject_pattern(pattern, "the rank is unknown or outside 2 to 8: run \"simplify\" first");
    int64_t axis = rewriter_get_int_attr(pattern->softmax, "axis");
    if (axis != -1 && axis != attention_get_rank(logits) - 1)
        return reject_pattern(pattern, "the Softmax is not over the last axis");
    if (!read_value_product(node, pattern))
        return reject_pattern(pattern, "the product with the values is not a batched matrix product");
    if (!match_scores(rewriter, logits, 0, &(int){8 * MAX_SCORE_STEPS}, pattern))
        return reject_pattern(pattern,
                              "the scores are not a matrix product followed by scales, biases and masks");
    if (!check_uses(pattern, logits)) return reject_pattern(pattern, "the scores have another consumer");
    if (!has_supported_dtype(pattern->scores))
        return reject_pattern(pattern, "the dtype is neither float32 nor float16");
    pattern->scale = 1;
    pattern->dtype =
        attention_get_dtype(pattern->scores) == DT_FLOAT32 ? DT_FLOAT32 : attention_get_dtype(node->outputs);
    attention_absorb_producers(rewriter, &pattern->query, &pattern->scale);
    attention_absorb_producers(rewriter, &pattern->key, &pattern->scale);
    attention_absorb_producers(rewriter, &pattern->value, nullptr);
    MATCH(summarise_steps(pattern) && check_fills(rewriter, pattern));
    return !pattern->has_view || restores_score_shape(rewriter, pattern, probabilities) ||
           reject_pattern(pattern,
                          "the scores are reshaped, and the probabilities do not provably have their shape");
}
