// Lets the tensor cut rely on input sizes that share a symbol, by making the graph fail when they differ.
//
// Exporters write a head count as -1 in a Reshape whose other sizes come from another input, so it is a
// number only if those sizes are equal. The graph does not prove that, so the sharded graph checks it in each
// run.
#include "analysis/analysis.h"
#include "ir/order.h"
#include "transforms/shard/tensor/plan.h"

typedef VEC(int64_t) Indices;

// Returns the size that the -1 in the target of a Reshape stands for, or nullptr if `node` has no such entry.
static const Expr *find_inferred_size(Analysis *analysis, Node *node) {
    if (node_get_opcode(node) != OP_Reshape) return nullptr;
    OpContext context = op_make_context(analysis, node);
    ExprList target;
    if (op_read_expr_list(&context, nullptr, 1, &target) != LIST_KNOWN) return nullptr;
    for (int axis = 0; axis < target.count; axis++)
        if (sym_equals_constant(target.items[axis], -1))
            return abstract_value_get_dim(abstract_value_get(node->outputs), axis);
    return nullptr;
}

// Returns whether `size` is a number, or a multiple of one, such as heads that are merged with the batch.
static bool has_static_factor(const Expr *size) {
    return sym_is_constant(size) ||
           (size && size->term_count == 1 && !size->constant && size->terms->coefficient > 1);
}

static size_t count_static_inferred_sizes(PassRun *run, bool assume_equal_symbols) {
    Analysis *analysis = pass_begin_analysis(run, run->arena);
    analysis->assume_equal_symbols = assume_equal_symbols;
    analysis_infer_scope(analysis, run->graph->root);
    Nodes nodes = scope_get_nodes(run->graph->root);
    size_t count = 0;
    EACH (node, nodes) count += has_static_factor(find_inferred_size(analysis, *node));
    return count;
}

// Returns the input through which the check is made: the first that every runtime can multiply by 1.
static Value *find_carrier_input(Graph *graph, Arena *arena) {
    Nodes inputs = scope_list_inputs(graph->root, arena);
    EACH (input, inputs) {
        const Type *type = (*input)->outputs->info.type;
        if (!type || type->kind != TYPE_TENSOR || type->rank < 1 || !(*input)->outputs->uses ||
            value_is_output((*input)->outputs))
            continue;
        if (type->dtype == DT_INT64 || type->dtype == DT_INT32 || type->dtype == DT_FLOAT32 ||
            type->dtype == DT_FLOAT16)
            return (*input)->outputs;
    }
    return nullptr;
}

bool tensor_guard_is_needed(PassRun *run) {
    MATCH(!pass_get_bool(run, "assume_equal_symbols") && find_carrier_input(run->graph, run->arena));
    return count_static_inferred_sizes(run, false) < count_static_inferred_sizes(run, true);
}

// Adds the concatenated shapes of the inputs, and lists pairs of its indices that have the same symbol.
static Value *emit_input_sizes(NodeBuilder *builder, Indices *first_indices, Indices *repeated_indices) {
    Arena *arena = builder->arena;
    HashMap index_by_symbol = hash_map_new(arena);
    Nodes inputs = scope_list_inputs(builder->graph->root, arena);
    Values shapes = {};
    int64_t index = 0;
    EACH (input, inputs) {
        const Type *type = (*input)->outputs->info.type;
        if (!type || type->kind != TYPE_TENSOR || type->rank < 1 || type_count_elements(type) >= 0) continue;
        Value *shape = BUILD(builder, OP_Shape, nullptr, (*input)->outputs);
        PUSH(arena, shapes, shape);
        for (const Dim *dim = type->dims; dim < type->dims + type->rank; dim++, index++) {
            if (dim->has_size || abstract_value_is_placeholder_symbol(dim->symbol)) continue;
            HashMapEntry *entry = hash_map_get_or_add(&index_by_symbol, bytes_from_string(dim->symbol));
            if (!entry->value) {
                entry->value = CLONE(arena, &index, 1);
                continue;
            }
            PUSH(arena, *first_indices, *(int64_t *)entry->value);
            PUSH(arena, *repeated_indices, index);
        }
    }
    return shapes.count
               ? builder_emit_node(builder, OP_Concat, builder_add_int_attr(builder, nullptr, "axis", 0),
                                   shapes.items, shapes.count)
               : nullptr;
}

void tensor_guard_emit(Sharder *sharder) {
    NodeBuilder *builder = sharder->builder;
    Value *carrier = find_carrier_input(sharder->graph, builder->arena);
    Indices first_indices = {}, repeated_indices = {};
    builder->anchor = carrier->node;
    VEC(Input *) data_uses = {};
    EACH_USE (use, carrier)
        if (node_get_opcode(use->user) != OP_Shape) PUSH(builder->arena, data_uses, use);
    Value *sizes = emit_input_sizes(builder, &first_indices, &repeated_indices);
    if (!first_indices.count) return;
    Value *first = BUILD(builder, OP_Gather, nullptr, sizes,
                         builder_emit_ints(builder, first_indices.items, first_indices.count));
    Value *repeated = BUILD(builder, OP_Gather, nullptr, sizes,
                            builder_emit_ints(builder, repeated_indices.items, repeated_indices.count));
    Value *distances = BUILD(builder, OP_Abs, nullptr, BUILD(builder, OP_Sub, nullptr, first, repeated));
    Value *total_distance = BUILD(builder, OP_ReduceSum, nullptr, distances);
    // Any index but 0 is out of range, and the runtime's error names the node.
    Value *one = BUILD(builder, OP_Gather, nullptr, builder_emit_int(builder, 1), total_distance);
    node_set_name(one->node, graph_make_unique_name(
                                 sharder->graph, "input_sizes_with_one_symbol_must_be_equal", one->node->id));
    one =
        BUILD(builder, OP_Cast, builder_add_int_attr(builder, nullptr, "to", carrier->info.type->dtype), one);
    Value *checked = BUILD(builder, OP_Mul, nullptr, carrier, one);
    EACH (use, data_uses) input_set_value(*use, checked);
    pass_emit_remark(
        sharder->run, checked->node,
        "a head count depends on input sizes that share a symbol, so a run fails if they differ; "
        "\"assume_equal_symbols\" omits this check");
}
