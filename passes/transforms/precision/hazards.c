// Finds the nodes that need float32. Properties flow from producers to consumers, and then the need for
// precision flows back. Both are monotone, so each worklist visits a group a bounded number of times.
#include "manager/measurements.h"
#include "ops/op_table.h"
#include "transforms/precision/precision.h"

#include <math.h>

// Unseen inputs may exceed the measured range by this factor.
constexpr double MEASURED_RANGE_HEADROOM = 4;
constexpr unsigned ORIGIN_PROPERTIES = FROM_ACTIVATION | FROM_INTEGER | FROM_WEIGHT;

typedef VEC(PortGroup *) Worklist;

static bool is_any_op(const Node *node, const OpCode *codes) {
    while (*codes && *codes != node_get_opcode(node)) codes++;
    return *codes;
}

static bool only_copies(const PortGroup *group) {
    return group->kind == GROUP_MOVEMENT || group->kind == GROUP_BOUNDARY;
}

static bool is_elementwise(const PortGroup *group) {
    return only_copies(group) ||
           (group->kind == GROUP_ARITHMETIC && op_has_trait(group->node, TRAIT_ELEMENTWISE));
}

static unsigned get_operand_properties(const PortGroup *group, uint32_t index) {
    EACH (use, group->uses)
        if ((*use)->index == index) return (*use)->tensor->properties;
    return 0;
}

static double get_scalar(const Tensor *tensor) {
    const Literal *literal = tensor->literal;
    return literal && literal->count == 1 ? element_get_double(literal->dtype, literal->blob->data, 0) : NAN;
}

bool precision_is_saturating_use(const Use *use) {
    if (!(use->tensor->properties & (RANGE_EXCEEDED | RANGE_MEASURED))) return false;
    switch (node_get_opcode(use->node)) {
    case OP_Clip: return use->index > 0 && fabs(get_scalar(use->tensor)) > 1;
    case OP_Max: return get_scalar(use->tensor) < -1;
    case OP_Min: return get_scalar(use->tensor) > 1;
    // The additive masks.
    case OP_Attention: return use->index == 3;
    case MS_Attention:
    case MS_MultiHeadAttention: return use->index == 5;
    case MS_GroupQueryAttention: return use->index == 10;
    default: return false;
    }
}

// Returns the union of the properties of the operands of `group`.
static unsigned merge_operand_properties(const PortGroup *group) {
    unsigned properties = 0;
    EACH (use, group->uses)
        properties |=
            (*use)->tensor->properties & (precision_is_saturating_use(*use) ? ORIGIN_PROPERTIES : ~0U);
    return properties;
}

// Returns the properties of a constant whose largest finite magnitude is `magnitude`.
static unsigned classify_magnitude(const Converter *converter, double magnitude, bool is_scalar) {
    if (magnitude > precision_get_max_finite(converter->target)) return RANGE_EXCEEDED;
    if (magnitude == 0 || magnitude >= precision_get_min_normal(converter->target)) return 0;
    return is_scalar ? EPSILON_CONSTANT : RANGE_MEASURED;
}

static unsigned classify_literal(Converter *converter, const Literal *literal) {
    if (!literal || !precision_is_convertible(literal->dtype) || literal->dtype == converter->target)
        return 0;
    Arena *scratch = converter->rewriter.scratch;
    double magnitude = precision_find_max_magnitude(&converter->run->graph->weights, literal, scratch);
    arena_clear(scratch);
    return classify_magnitude(converter, magnitude, literal->count == 1);
}

// A bias below the normal range vanishes beside the term that it is added to.
static bool is_only_bias(const Tensor *tensor) {
    EACH (use, tensor->uses) {
        const Node *node = (*use)->node;
        MATCH(is_any_op(node, OPS(OP_Add, OP_Sub)) ||
              ((*use)->index == 2 &&
               is_any_op(node, OPS(OP_Conv, OP_ConvTranspose, OP_Gemm, OP_LayerNormalization,
                                   OP_InstanceNormalization, OP_BatchNormalization))));
    }
    return true;
}

static void seed_constant(Converter *converter, Tensor *tensor) {
    unsigned range = tensor->uses.count ? classify_literal(converter, tensor->literal) : 0;
    tensor->properties |= range == RANGE_MEASURED && is_only_bias(tensor) ? 0 : range;
    tensor->is_measured = true;
    if (!precision_is_weight(tensor)) return;
    tensor->properties |= FROM_WEIGHT;
    tensor->weight_bytes = (double)tensor->literal->blob->size;
}

// Returns the properties that the result of `node` has whatever its floating-point operands are.
static unsigned get_intrinsic_properties(Converter *converter, const Node *node) {
    if (node_get_opcode(node) == OP_Range) return FROM_INTEGER;
    if (node_get_opcode(node) == OP_ConstantOfShape)
        return classify_literal(converter, attrs_get_tensor(node->attrs, "value"));
    if (node_get_opcode(node) == OP_Pad && isfinite(attrs_get_float(node->attrs, "value", 0)))
        return classify_magnitude(converter, fabs(attrs_get_float(node->attrs, "value", 0)), true);
    if (node_get_opcode(node) != OP_Cast) return 0;
    const AbstractValue *operand = abstract_value_get(node_get_operand(node, 0));
    if (operand->dtype == DT_FLOAT64) return FROM_ACTIVATION;
    // A size may be the divisor of a mean over any number of elements.
    bool is_size = operand->elements && converter->target == DT_FLOAT16;
    return dtype_get_bit_width(operand->dtype) > 8 ? FROM_INTEGER | (is_size ? RANGE_SUSPECT : 0)
                                                   : FROM_ACTIVATION;
}

static void seed_result(Converter *converter, Tensor *tensor) {
    const PortGroup *producer = tensor->producer;
    bool is_source = producer->kind == GROUP_INTERFACE || producer->kind == GROUP_OPAQUE;
    tensor->properties |= is_source        ? FROM_ACTIVATION
                          : producer->node ? get_intrinsic_properties(converter, producer->node)
                                           : 0;
    if (tensor->source_dtype == converter->target) return;
    // Inside a function, the analysis has the constants of only the last call.
    if (!scope_is_function(scope_get_top_level(tensor->value->node->scope)) && !only_copies(producer))
        tensor->properties |= classify_literal(converter, abstract_value_get(tensor->value)->literal);
    const TensorStatistics *statistics = pass_get_tensor_statistics(converter->run, tensor->value);
    if (!statistics || !statistics->element_count) return;
    double magnitude = fmax(fabs(statistics->min), fabs(statistics->max));
    tensor->is_measured = true;
    if (magnitude * MEASURED_RANGE_HEADROOM > precision_get_max_finite(converter->target) ||
        classify_magnitude(converter, magnitude, false))
        tensor->properties |= RANGE_MEASURED;
}

// Returns whether the result of `group` is of moderate size even if an operand is not.
static bool has_bounded_result(const PortGroup *group) {
    const Node *node = group->node;
    if (node_get_opcode(node) == OP_Clip && node->operand_count == 1)
        return fabs(attrs_get_float(node->attrs, "min", INFINITY)) < 1e4 &&
               fabs(attrs_get_float(node->attrs, "max", INFINITY)) < 1e4;
    if (node_get_opcode(node) == OP_Clip)
        return node_get_operand(node, 1) && node_get_operand(node, 2) &&
               !((get_operand_properties(group, 1) | get_operand_properties(group, 2)) & RANGE_EXCEEDED);
    // A quotient is small unless only its dividend is large.
    if (node_get_opcode(node) == OP_Div)
        return get_operand_properties(group, 1) & (RANGE_EXCEEDED | RANGE_SUSPECT);
    return is_any_op(node, OPS(OP_Softmax, OP_Hardmax, OP_Sigmoid, OP_HardSigmoid, OP_Tanh, OP_Erf, OP_Sin,
                               OP_Cos, OP_Atan, OP_Sign, OP_Softsign, OP_Log, OP_Exp, OP_LayerNormalization,
                               OP_RMSNormalization, OP_BatchNormalization, OP_InstanceNormalization,
                               OP_GroupNormalization, OP_LpNormalization));
}

static bool is_square(const PortGroup *group) {
    return node_get_opcode(group->node) == OP_Mul && group->uses.count == 2 &&
           group->uses.items[0]->tensor == group->uses.items[1]->tensor;
}

static bool is_known_to_overflow(const PortGroup *group) {
    return is_square(group) ||
           is_any_op(group->node, OPS(OP_Pow, OP_Exp, OP_Sinh, OP_Cosh, OP_Det, OP_CumSum, OP_ReduceSum,
                                      OP_ReduceL1, OP_ReduceSumSquare, OP_ReduceProd));
}

static unsigned infer_origin(const PortGroup *group, unsigned operands) {
    const Node *node = group->node;
    bool applies_weight =
        operands & FROM_WEIGHT &&
        (operands & FROM_INTEGER || is_any_op(node, OPS(OP_Gather, OP_GatherElements, OP_GatherND)));
    // A periodic function needs a precise argument, but its result is ordinary data.
    bool is_periodic = is_any_op(node, OPS(OP_Sin, OP_Cos, OP_Tan));
    return (operands & ORIGIN_PROPERTIES) | (applies_weight || is_periodic ? FROM_ACTIVATION : 0);
}

// Returns the properties that `result` inherits from the operands of `group`, which have `operands`.
static unsigned infer_properties(const Converter *converter, const PortGroup *group, const Tensor *result,
                                 unsigned operands) {
    unsigned properties =
        group->kind == GROUP_BOUNDARY ? operands & ORIGIN_PROPERTIES : infer_origin(group, operands);
    if (only_copies(group))
        return properties |
               (operands & (RANGE_EXCEEDED | RANGE_SUSPECT | EPSILON_CONSTANT | EPSILON_GUARDED)) |
               (result->is_measured ? 0 : operands & RANGE_MEASURED);
    const Node *node = group->node;
    if (!has_bounded_result(group)) {
        // A profile may lack the inputs that select a mask's minimum, so it cannot clear an elementwise
        // result.
        if (is_elementwise(group) || !result->is_measured) properties |= operands & RANGE_EXCEEDED;
        if (!result->is_measured && operands & FROM_ACTIVATION) properties |= operands & RANGE_MEASURED;
        if (!op_has_trait(node, TRAIT_COMPUTE_BOUND) && node_get_opcode(node) != OP_Sqrt)
            properties |= operands & RANGE_SUSPECT;
    }
    if (converter->target == DT_FLOAT16 && is_known_to_overflow(group)) properties |= RANGE_SUSPECT;
    if ((operands & EPSILON_CONSTANT && is_any_op(node, OPS(OP_Add, OP_Sum, OP_Max, OP_Clip))) ||
        (operands & EPSILON_GUARDED && is_any_op(node, OPS(OP_Sqrt, OP_Pow))))
        properties |= EPSILON_GUARDED;
    return properties;
}

static void enqueue_group(Converter *converter, Worklist *worklist, PortGroup *group) {
    if (!group || group->is_queued || !(only_copies(group) || group->kind == GROUP_ARITHMETIC)) return;
    group->is_queued = true;
    PUSH(converter->arena, *worklist, group);
}

static void propagate_properties(Converter *converter) {
    Worklist worklist = {};
    EACH (group, converter->groups) enqueue_group(converter, &worklist, *group);
    for (size_t i = 0; i < worklist.count; i++) {
        PortGroup *group = worklist.items[i];
        cancellation_check();
        group->is_queued = false;
        unsigned operands = merge_operand_properties(group);
        EACH (entry, group->results) {
            Tensor *result = *entry;
            unsigned added = infer_properties(converter, group, result, operands) & ~result->properties;
            if (!added) continue;
            result->properties |= added;
            EACH (use, result->uses) enqueue_group(converter, &worklist, (*use)->group);
        }
    }
}

static bool has_operand_from(const PortGroup *group, const OpCode *codes) {
    EACH (use, group->uses)
        if (is_any_op((*use)->tensor->value->node, codes)) return true;
    return false;
}

static bool has_consumer(const PortGroup *group, const OpCode *codes) {
    EACH (result, group->results)
        EACH (use, (*result)->uses)
            if (is_any_op((*use)->node, codes)) return true;
    return false;
}

// The properties of all ports of a group.
typedef struct {
    unsigned operands, results;
    bool has_unmeasured_suspect; // a tensor may overflow, and no profile shows its range
} GroupProperties;

static GroupProperties summarize_group(const PortGroup *group) {
    GroupProperties summary = {.operands = merge_operand_properties(group)};
    EACH (use, group->uses)
        summary.has_unmeasured_suspect |=
            (*use)->tensor->properties & RANGE_SUSPECT && !(*use)->tensor->is_measured;
    EACH (result, group->results) {
        summary.results |= (*result)->properties;
        summary.has_unmeasured_suspect |= (*result)->properties & RANGE_SUSPECT && !(*result)->is_measured;
    }
    return summary;
}

// Returns whether `group` is part of x - mean(x), and no profile covers it.
static bool is_unmeasured_centering(const PortGroup *group) {
    MATCH(group->kind == GROUP_ARITHMETIC && group->results.count && !group->results.items[0]->is_measured);
    OpCode code = node_get_opcode(group->node);
    return (code == OP_Sub && has_operand_from(group, OPS(OP_ReduceMean))) ||
           (code == OP_ReduceMean && has_consumer(group, OPS(OP_Sub)));
}

// Returns whether `node` is a Transpose that moves the first axis to one of the last two positions.
static bool is_batch_transpose(const Node *node) {
    const Attr *perm = attrs_find_list(node->attrs, "perm", ATTR_INT);
    MATCH(node_get_opcode(node) == OP_Transpose && perm && perm->count >= 3);
    for (size_t i = 0; i + 2 < perm->count; i++) MATCH(perm->ints[i] == (int64_t)i + 1);
    return true;
}

// On a CPU, ONNX Runtime 1.24 to 1.31 crashes while it optimises a float16 batch Transpose whose consumer is
// a MatMul of operands with different ranks.
static bool is_crashing_transpose(const PortGroup *group) {
    MATCH(group->kind != GROUP_BOUNDARY && group->results.count && is_batch_transpose(group->node));
    EACH (use, group->results.items[0]->uses) {
        const Node *node = (*use)->node;
        if (!is_any_op(node, OPS(OP_MatMul, MS_FusedMatMul))) continue;
        int rank = abstract_value_get(node_get_operand(node, 0))->rank;
        if (rank < 0 || rank != abstract_value_get(node_get_operand(node, 1))->rank) return true;
    }
    return false;
}

// A runtime may be unable to fold a 16-bit comparison, and with it an If. Copies of the constants need no
// Cast.
static bool is_constant_comparison(const PortGroup *group) {
    MATCH(group->kind == GROUP_ARITHMETIC && !group->results.count);
    EACH (use, group->uses) MATCH((*use)->tensor->literal && !precision_is_weight((*use)->tensor));
    return true;
}

// Returns why `group` needs float32, or nullptr.
static const char *find_hazard(const PortGroup *group, GroupProperties summary) {
    unsigned all = summary.operands | summary.results;
    if (all & RANGE_EXCEEDED) return "it depends on a constant beyond the range of the dtype";
    if (all & RANGE_MEASURED) return "the values of one of its tensors overflow or underflow in the dtype";
    if (group->kind == GROUP_INTERFACE) return nullptr;
    if (all & (EPSILON_CONSTANT | EPSILON_GUARDED))
        return "it depends on a constant that underflows in the dtype";
    if ((all & (FROM_INTEGER | FROM_ACTIVATION)) == FROM_INTEGER ||
        (summary.operands & (FROM_INTEGER | FROM_ACTIVATION | FROM_WEIGHT)) == FROM_INTEGER)
        return "it computes with sizes or positions, which the dtype would round";
    if (group->kind != GROUP_BOUNDARY &&
        has_operand_from(group, OPS(OP_DequantizeLinear, MS_DequantizeLinear)))
        return "it reads a dequantised tensor";
    if (is_unmeasured_centering(group))
        return "subtracting a mean may cancel; a profile lifts this restriction";
    bool is_compute_bound = group->kind != GROUP_BOUNDARY && op_has_trait(group->node, TRAIT_COMPUTE_BOUND);
    return summary.has_unmeasured_suspect && !is_compute_bound
               ? "it may overflow; a profile shows whether it does"
               : nullptr;
}

// Returns whether `use` amplifies the rounding error of its tensor.
static bool is_sensitive_use(const Use *use) {
    const Node *node = use->node;
    if (node_get_opcode(node) == OP_Cast) return dtype_is_integer(abstract_value_get(node->outputs)->dtype);
    // Such as the scales of a Resize.
    if (use->group->kind == GROUP_OPAQUE) return !(use->tensor->properties & (FROM_ACTIVATION | FROM_WEIGHT));
    return is_any_op(node, OPS(OP_Sin, OP_Cos, OP_Tan, OP_Floor, OP_Ceil, OP_Round, OP_Mod, OP_Range,
                               OP_QuantizeLinear, MS_QuantizeLinear));
}

// Propagates `property` from results to operands, through the groups that `is_transparent` accepts.
static void propagate_backward(Converter *converter, unsigned property,
                               bool (*is_transparent)(const PortGroup *)) {
    VEC(Tensor *) pending = {};
    EACH (tensor, converter->tensors)
        if ((*tensor)->properties & property) PUSH(converter->arena, pending, *tensor);
    while (pending.count) {
        PortGroup *producer = POP(pending)->producer;
        if (!producer || producer->is_queued || !is_transparent(producer)) continue;
        producer->is_queued = true;
        EACH (use, producer->uses) {
            if ((*use)->tensor->properties & property) continue;
            (*use)->tensor->properties |= property;
            PUSH(converter->arena, pending, (*use)->tensor);
        }
    }
    EACH (group, converter->groups) (*group)->is_queued = false;
}

static void find_sensitive_tensors(Converter *converter) {
    EACH (tensor, converter->tensors) {
        EACH (entry, (*tensor)->uses) {
            const Use *use = *entry;
            if (!is_sensitive_use(use)) continue;
            (*tensor)->properties |= NEEDS_PRECISION;
            if (use->group->kind == GROUP_ARITHMETIC && !precision_has_target_dtype(converter, use->group))
                precision_raise_demand(use->group, DEMAND_FLOAT32,
                                       "it amplifies the rounding error of its operand");
        }
    }
    propagate_backward(converter, NEEDS_PRECISION, is_elementwise);
}

static bool is_embedding_lookup(const PortGroup *group) {
    return group->kind == GROUP_MOVEMENT &&
           is_any_op(group->node, OPS(OP_Gather, OP_GatherElements, OP_GatherND)) &&
           (merge_operand_properties(group) & (FROM_WEIGHT | FROM_ACTIVATION)) == FROM_WEIGHT;
}

static bool copies_weights(const PortGroup *group) {
    return only_copies(group) && !is_embedding_lookup(group);
}

// Offers the node of `group` to the search for "max_error". Groups are visited in graph order.
static void offer_to_search(Converter *converter, PortGroup *group) {
    double weight_bytes = 0;
    EACH (use, group->uses) weight_bytes += (*use)->tensor->weight_bytes;
    if (copies_weights(group)) {
        EACH (result, group->results)
            if (!((*result)->properties & FROM_ACTIVATION)) (*result)->weight_bytes = weight_bytes;
        return;
    }
    // A node that needs float32 for its range can still read rounded weights.
    bool is_candidate =
        group->demand < DEMAND_FLOAT32 || (group->demand == DEMAND_FLOAT32 && weight_bytes > 0);
    if (!is_candidate || !pass_should_keep_node(converter->run, group->node, weight_bytes / 2, 0)) return;
    precision_raise_demand(group, DEMAND_FLOAT32, nullptr);
    EACH (use, group->uses) (*use)->tensor->properties |= NEEDS_EXACT_WEIGHTS;
}

static void constrain_group(Converter *converter, PortGroup *group) {
    GroupProperties summary = summarize_group(group);
    if (precision_has_target_dtype(converter, group)) {
        precision_raise_demand(group, DEMAND_TARGET, nullptr);
        return;
    }
    const char *hazard = find_hazard(group, summary);
    if (!hazard && summary.results & NEEDS_PRECISION && is_elementwise(group))
        hazard = "a later node amplifies the rounding error of its result";
    if (hazard || is_constant_comparison(group) ||
        (converter->target == DT_FLOAT16 && is_crashing_transpose(group)))
        precision_raise_demand(group, DEMAND_FLOAT32, hazard);
    if (group->kind == GROUP_INTERFACE) return;
    // Where a profile rules out an overflow, the dtype that needs fewer Casts is used.
    bool is_free = only_copies(group) ? !is_embedding_lookup(group)
                                      : (summary.operands | summary.results) & RANGE_SUSPECT &&
                                            !op_has_trait(group->node, TRAIT_COMPUTE_BOUND);
    if (!is_free) precision_raise_demand(group, DEMAND_TARGET, nullptr);
    offer_to_search(converter, group);
}

void precision_find_hazards(Converter *converter) {
    EACH (tensor, converter->tensors) ((*tensor)->literal ? seed_constant : seed_result)(converter, *tensor);
    propagate_properties(converter);
    find_sensitive_tensors(converter);
    EACH (entry, converter->groups) {
        PortGroup *group = *entry;
        if (group->demand != DEMAND_SOURCE && group->kind != GROUP_ANY_DTYPE && group->source_dtype)
            constrain_group(converter, group);
        if (group->demand == DEMAND_SOURCE &&
            (group->kind != GROUP_INTERFACE || !(merge_operand_properties(group) & FROM_ACTIVATION)))
            EACH (use, group->uses) (*use)->tensor->properties |= NEEDS_EXACT_WEIGHTS;
    }
    propagate_backward(converter, NEEDS_EXACT_WEIGHTS, copies_weights);
}
