// Specializes a sharded graph for one rank: fixes the device id, folds the arithmetic on it, and replaces the
// rank's part of each weight by a view.
#include "ir/order.h"
#include "ops/context.h"
#include "ops/op_table.h"
#include "transforms/ranks/rank_builder.h"
#include "transforms/ranks/weight_view.h"
#include "transforms/shard/deployment.h"

typedef struct {
    RankBuilder *builder;
    Analysis *analysis;
    bool *is_device_dependent; // by node id: whether the device id reaches the node
    const Literal **literals;  // by node id: the value of a node with one output, if it is constant
} Folding;

static const Literal *get_operand_literal(const Folding *folding, const Node *node, size_t index) {
    Value *operand = node_get_operand(node, index);
    return operand ? folding->literals[value_get_origin(operand)->node->id] : nullptr;
}

static const Literal *evaluate_slice(const Folding *folding, const OpContext *context,
                                     const Literal *literal) {
    SliceAxis slices[MAX_RANK];
    if (!op_read_slice_axes(context, slices)) return nullptr;
    for (int axis = 0; literal && axis < literal->rank; axis++) {
        const SliceAxis *slice = &slices[axis];
        if (!slice->is_sliced) continue;
        if (slice->step != 1 || !sym_is_constant(slice->start) || !sym_is_constant(slice->size))
            return nullptr;
        literal = weight_view_slice(folding->builder->source->weights, literal, axis, slice->start->constant,
                                    slice->size->constant);
    }
    return literal;
}

static const Literal *evaluate_concat(const Folding *folding, const OpContext *context, int rank) {
    const Node *node = context->node;
    const Literal **operands = NEW_ARRAY(folding->builder->arena, const Literal *, node->operand_count);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        operands[i] = get_operand_literal(folding, node, i);
        if (!operands[i]) return nullptr;
    }
    int axis;
    if (!op_read_axis(context, rank, &axis)) return nullptr;
    return weight_view_concat(folding->builder->source->weights, operands, node->operand_count, axis);
}

// Returns the value of `node` if it is constant and needs no weight to be loaded, or nullptr.
static const Literal *evaluate_lazily(const Folding *folding, Node *node) {
    if (node->output_count != 1 || node->bodies || node_get_opcode(node) == OP_Data) return nullptr;
    const AbstractValue *result = abstract_value_get(node->outputs);
    const Literal *known = result->literal, *operand = get_operand_literal(folding, node, 0);
    if (known && known->blob->arena != folding->analysis->computed_weights.arena) return known;
    if (known && known->dtype != DT_STRING)
        return rank_create_literal(folding->builder, known->dtype, known->rank, known->dims,
                                   known->blob->data);
    if (!operand) return nullptr;
    OpContext context = op_make_context(folding->analysis, node);
    if (node_get_opcode(node) == OP_Slice) return evaluate_slice(folding, &context, operand);
    if (node_get_opcode(node) == OP_Concat) return evaluate_concat(folding, &context, operand->rank);
    int64_t sizes[MAX_RANK];
    if (op_has_trait(node, TRAIT_VIEW) && abstract_value_get_static_sizes(result, sizes) &&
        abstract_value_count_elements(result) == operand->count)
        return literal_reshape(folding->builder->arena, operand, result->rank, sizes);
    return nullptr;
}

// Slice does not accept sub-byte dtypes, so such a weight is cast to a wider dtype, sliced and cast back. Its
// literal stays narrow in between, and then has another dtype than the tensor.
static const Literal *evaluate_sub_byte_cast(const Folding *folding, const Node *node) {
    const Literal *operand = get_operand_literal(folding, node, 0);
    if (!operand || (operand->dtype != DT_INT4 && operand->dtype != DT_UINT4)) return nullptr;
    DType dtype = abstract_value_get(node->outputs)->dtype;
    bool is_exact =
        dtype == operand->dtype || dtype == DT_INT8 || (dtype == DT_UINT8 && operand->dtype == DT_UINT4);
    return is_exact ? operand : nullptr;
}

static void convert_to_constant(Node *node, const Literal *literal) {
    Graph *graph = node->scope->graph;
    node_set_op(node, graph_get_known_op(graph, OP_Const));
    node_set_operands(node, nullptr, 0);
    node_set_annotations(node, nullptr);
    node_set_attrs(node, attrs_set(graph->arena, nullptr, attr_from_tensor(graph->arena, "value", literal)));
    value_set_info(node->outputs, (ValueInfo){.type = type_from_sizes(graph->arena, literal->dtype,
                                                                      literal->rank, literal->dims)});
}

static void fold_scope(Folding *folding, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, folding->builder->arena);
    EACH (entry, sorted) {
        cancellation_check();
        Node *node = *entry;
        bool *is_dependent = &folding->is_device_dependent[node->id];
        for (uint32_t i = 0; i < node->input_count; i++)
            if (node->inputs[i].value)
                *is_dependent |=
                    folding->is_device_dependent[value_get_origin(node->inputs[i].value)->node->id];
        for (Scope *body = node->bodies; body && !node_is_fused(node); body = body->next_body)
            fold_scope(folding, body);
        const Literal *literal = evaluate_lazily(folding, node);
        if (!literal && node_get_opcode(node) == OP_Cast) literal = evaluate_sub_byte_cast(folding, node);
        folding->literals[node->id] = literal;
        if (literal && *is_dependent && literal->dtype == abstract_value_get(node->outputs)->dtype &&
            !value_is_output(node->outputs))
            convert_to_constant(node, literal);
    }
}

bool rank_build_shard(RankBuilder *builder) {
    Graph *graph = builder->graph;
    rank_slice_outputs(builder);
    Node *device_id = sharding_find_device_id_input(graph);
    convert_to_constant(
        device_id, rank_create_literal(builder, DT_INT64, 0, nullptr, &(int64_t){(int64_t)builder->index}));
    Analysis *analysis = analysis_begin(graph, arena_new_child(builder->arena));
    analysis_infer_scope(analysis, graph->root);
    rank_check_input_sizes(builder, scope_list_inputs(graph->root, builder->arena));
    // Folding would give each rank its own topological order, so the collectives are ordered first.
    TRY(rank_chain_collectives(builder, analysis));
    Folding folding = {.builder = builder,
                       .analysis = analysis,
                       .is_device_dependent = NEW_ARRAY(builder->arena, bool, graph->nodes.count),
                       .literals = NEW_ARRAY(builder->arena, const Literal *, graph->nodes.count)};
    folding.is_device_dependent[device_id->id] = true;
    fold_scope(&folding, graph->root);
    rank_slice_inputs(builder, analysis, folding.is_device_dependent);
    return true;
}
