// Each narrowed node reads int32 operands, and is followed by Casts back to int64. The next narrowed node
// looks through those Casts, and the ones that end up unused are erased.
#include "transforms/legalize/narrow.h"

#include "ir/order.h"
#include "ir/schema/schema.h"
#include "rewrite/match.h"
#include "transforms/legalize/ranges.h"

typedef struct {
    Rewriter *rewriter;
    const Support *support;
    Ranges ranges;
    HashMap narrowed_values; // from an int64 Value to the int32 Value with its elements
    HashMap index_values;    // the Values whose elements are only ever used as indices
    Nodes maybe_dead_nodes;
    int64_t narrowed_count;
} Narrower;

// A valid index is below a size, so it fits in int32.
static bool is_index_operand(const Node *node, uint32_t index) {
    OpCode code = node_get_opcode(node);
    return index == 1 && (code == OP_Gather || code == OP_GatherElements || code == OP_ScatterElements ||
                          code == OP_Scatter);
}

static bool has_only_index_outputs(const Narrower *narrower, const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++) {
        const Value *output = &node->outputs[i];
        MATCH(hash_map_get(&narrower->index_values, HASH_KEY(output)));
    }
    return true;
}

// Returns whether the elements that `node` reads from operand `index` are only ever used as indices.
static bool is_index_use(const Narrower *narrower, const Node *node, uint32_t index) {
    return is_index_operand(node, index) ||
           (index < node->operand_count && ranges_is_copied_operand(node, index) &&
            has_only_index_outputs(narrower, node));
}

static void find_index_values(Narrower *narrower, Nodes sorted) {
    for (size_t i = sorted.count; i--;) {
        const Node *node = sorted.items[i];
        for (uint32_t port = 0; port < node->output_count; port++) {
            Value *value = &node->outputs[port];
            bool is_index = abstract_value_get(value)->dtype == DT_INT64;
            EACH_USE (use, value)
                is_index = is_index && is_index_use(narrower, use->user, input_get_index(use));
            if (is_index) hash_map_get_or_add(&narrower->index_values, HASH_KEY(value))->value = value;
        }
    }
}

static bool fits_int32(Narrower *narrower, Value *value) {
    Interval interval = ranges_get_interval(&narrower->ranges, value);
    return interval.low >= INT32_MIN && interval.high <= INT32_MAX;
}

// Returns whether `value` is int64, and `operand` of the node's schema lets it be int32 instead.
static bool is_narrowable(const Node *node, const OperandSchema *operand, const Value *value) {
    const AbstractValue *tensor = abstract_value_get(value);
    return operand && tensor->kind == TYPE_TENSOR && tensor->dtype == DT_INT64 &&
           schema_allows_type(schema_find_for_node(node), operand, scope_get_opset(node->scope, ""),
                              CONTAINER_TENSOR, DT_INT32);
}

static bool is_narrowable_operand(const Node *node, uint32_t index) {
    // The bounds of a Slice have one dtype, so they are narrowed together, unless all are constants.
    bool is_parameter = support_is_parameter_operand(node, index);
    for (uint32_t i = 1; node_get_opcode(node) == OP_Slice && i < node->operand_count; i++)
        is_parameter &= !node_get_operand(node, i) || support_is_parameter_operand(node, i);
    return !is_parameter && is_narrowable(node, schema_get_input(schema_find_for_node(node), index),
                                          node_get_operand(node, index));
}

static bool is_narrowable_output(const Node *node, uint32_t index) {
    return is_narrowable(node, schema_get_output(schema_find_for_node(node), index), &node->outputs[index]);
}

// Other operators take the dtype of a result from elsewhere, or runtimes lack their int32 kernels.
static bool is_narrowable_operator(const Node *node) {
    const OpCode *codes =
        OPS(OP_Abs, OP_Add, OP_ArgMax, OP_ArgMin, OP_Cast, OP_Clip, OP_ConstantOfShape, OP_CumSum, OP_Div,
            OP_Equal, OP_Greater, OP_GreaterOrEqual, OP_Less, OP_LessOrEqual, OP_Max, OP_Min, OP_Mod, OP_Mul,
            OP_Neg, OP_Pad, OP_Range, OP_ReduceMax, OP_ReduceMin, OP_ReduceSum, OP_Scatter,
            OP_ScatterElements, OP_Shape, OP_Sub, OP_Trilu, OP_Where);
    while (*codes && *codes != node_get_opcode(node)) codes++;
    return (*codes || ranges_is_copied_operand(node, 0)) && schema_find_for_node(node) &&
           op_get_info(node)->infer;
}

// Returns whether narrowing changes `node`, and provably not its results.
static bool can_narrow_node(Narrower *narrower, Node *node) {
    MATCH(is_narrowable_operator(node) && !rewriter_is_opaque(narrower->rewriter, node));
    bool has_change = false, copies_indices = false;
    // A Cast from an input is the one that the interface needs.
    for (uint32_t i = 0; i < node->operand_count && !support_is_interface_cast(node, true); i++) {
        if (!is_narrowable_operand(node, i)) continue;
        // A Slice clamps its bounds, so a constant one may saturate.
        MATCH(is_index_use(narrower, node, i) || support_is_parameter_operand(node, i) ||
              fits_int32(narrower, node_get_operand(node, i)));
        copies_indices |= ranges_is_copied_operand(node, i) && has_only_index_outputs(narrower, node);
        has_change = true;
    }
    for (uint32_t i = 0; i < node->output_count; i++) {
        if (!is_narrowable_output(node, i) || (support_is_interface_cast(node, false) && !has_change))
            continue;
        bool casts_indices = node_get_opcode(node) == OP_Cast && has_only_index_outputs(narrower, node);
        MATCH(copies_indices || casts_indices || fits_int32(narrower, &node->outputs[i]));
        has_change = true;
    }
    return has_change;
}

static const Literal *narrow_literal(Rewriter *rewriter, const Literal *literal) {
    const void *data = blob_load(&rewriter->graph->weights, literal->blob, rewriter->scratch);
    int32_t *narrowed = NEW_ARRAY(rewriter->scratch, int32_t, literal->count + 1);
    for (int64_t i = 0; i < literal->count; i++) {
        int64_t element = element_get_integer(DT_INT64, data, i);
        narrowed[i] = (int32_t)MAX(MIN(element, INT32_MAX), INT32_MIN);
    }
    return literal_new(&rewriter->graph->weights, DT_INT32, literal->rank, literal->dims, narrowed);
}

static Value *emit_cast(Rewriter *rewriter, Node *anchor, Value *value, DType dtype) {
    return rewriter_emit_node(rewriter, anchor, OP_Cast, rewriter_make_int_attrs(rewriter, "to", dtype),
                              &value, 1);
}

static Value *narrow_value(Narrower *narrower, Node *user, Value *value) {
    HashMapEntry *entry = hash_map_get_or_add(&narrower->narrowed_values, HASH_KEY(value));
    if (entry->value) return entry->value;
    Rewriter *rewriter = narrower->rewriter;
    const Literal *literal = abstract_value_get(value)->literal;
    PUSH(rewriter->arena, narrower->maybe_dead_nodes, value->node);
    if (literal) {
        entry->value = rewriter_emit_literal(rewriter, user, narrow_literal(rewriter, literal));
    } else if (value->node->outer) {
        entry->value = scope_add_capture(
            user->scope, narrow_value(narrower, user->scope->owner, value->node->outer->value));
        analysis_infer_node(rewriter->analysis, ((Value *)entry->value)->node);
    } else {
        entry->value = emit_cast(rewriter, user, value, DT_INT32);
    }
    return entry->value;
}

// Redirects the uses of `output`, which becomes int32, to a Cast that takes its name, type and analyses.
static void widen_output(Narrower *narrower, Value *output) {
    Rewriter *rewriter = narrower->rewriter;
    Node *cast =
        node_add(output->node, OP_Cast, rewriter_make_int_attrs(rewriter, "to", DT_INT64), nullptr, 0, 1);
    Value *wide = cast->outputs;
    Name *name = output->name, *new_name = wide->name;
    ranges_set_interval(&narrower->ranges, wide, ranges_get_interval(&narrower->ranges, output));
    value_replace_uses(output, wide);
    node_set_operand(cast, 0, output);
    value_set_name(wide, name);
    value_set_name(output, new_name);
    value_set_info(wide, output->info);
    value_set_info(output, (ValueInfo){});
    wide->pass_data = output->pass_data;
    hash_map_get_or_add(&narrower->narrowed_values, HASH_KEY(wide))->value = output;
    PUSH(rewriter->arena, narrower->maybe_dead_nodes, cast);
}

static void narrow_node(Narrower *narrower, Node *node) {
    Rewriter *rewriter = narrower->rewriter;
    Arena *arena = rewriter->graph->arena;
    bool keeps_operand = support_is_interface_cast(node, true), has_narrowed_output = false;
    for (uint32_t i = 0; i < node->operand_count && !keeps_operand; i++)
        if (is_narrowable_operand(node, i))
            node_set_operand(node, i, narrow_value(narrower, node, node_get_operand(node, i)));
    for (uint32_t i = 0; i < node->output_count; i++) {
        if (!is_narrowable_output(node, i)) continue;
        widen_output(narrower, &node->outputs[i]);
        has_narrowed_output = true;
    }
    if (has_narrowed_output && node_get_opcode(node) == OP_Cast)
        node_set_attr(node, attr_from_int(arena, "to", DT_INT32));
    if (has_narrowed_output && node_get_opcode(node) == OP_ConstantOfShape)
        node_set_attr(node,
                      attr_from_tensor(arena, "value",
                                       narrow_literal(rewriter, attrs_get_tensor(node->attrs, "value"))));
    analysis_infer_node(rewriter->analysis, node);
    narrower->narrowed_count++;
}

// Returns whether `node` is a Cast from int64 to int32, which narrowing its operand would only repeat.
static bool is_narrowing_cast(const Node *node) {
    MATCH(node_get_opcode(node) == OP_Cast && node->output_count);
    return abstract_value_get(node_get_operand(node, 0))->dtype == DT_INT64 &&
           abstract_value_get_result(node)->dtype == DT_INT32;
}

static bool needs_narrowing(Narrower *narrower, const Node *node) {
    const Value *operand = node_get_operand(node, 0);
    if (is_narrowing_cast(node) && !hash_map_get(&narrower->narrowed_values, HASH_KEY(operand))) return false;
    if (!support_accepts_narrowed_node(narrower->support, node)) return false;
    if (support_classify_node(narrower->support, node) == SUPPORT_REJECTED) return true;
    // A target that rejects only int64 operands accepts these, but not the Cast that their users would need.
    OpCode code = node_get_opcode(node);
    if (code != OP_Cast && code != OP_ConstantOfShape) return false;
    EACH_USE (use, node->outputs)
        if (support_classify_node(narrower->support, use->user) == SUPPORT_REJECTED) return true;
    return false;
}

static void narrow_scope(Narrower *narrower, Scope *scope) {
    Rewriter *rewriter = narrower->rewriter;
    Nodes sorted = scope_get_sorted_nodes(scope, rewriter->arena);
    sorted.items = CLONE(rewriter->arena, sorted.items, sorted.count);
    find_index_values(narrower, sorted);
    EACH (entry, sorted) {
        Node *node = *entry;
        cancellation_check();
        if (!node_is_operation(node) || node_is_fused(node)) continue;
        for (Scope *body = node->bodies; body; body = body->next_body) narrow_scope(narrower, body);
        if (!node->output_count) continue;
        ranges_infer_node(&narrower->ranges, node);
        if (needs_narrowing(narrower, node) && can_narrow_node(narrower, node)) narrow_node(narrower, node);
        arena_clear(rewriter->scratch);
    }
}

int64_t narrow_integers(Rewriter *rewriter, const Support *support, const json_t *input_ranges) {
    Narrower narrower = {.rewriter = rewriter,
                         .support = support,
                         .ranges = {.analysis = rewriter->analysis,
                                    .intervals = hash_map_new(rewriter->arena),
                                    .inputs = input_ranges},
                         .narrowed_values = hash_map_new(rewriter->arena),
                         .index_values = hash_map_new(rewriter->arena)};
    edit_log_set_rule(rewriter->graph, "narrow-int64", false);
    narrow_scope(&narrower, rewriter->graph->root);
    EACH (node, narrower.maybe_dead_nodes) rewriter_erase_if_dead(rewriter, *node);
    return narrower.narrowed_count;
}
