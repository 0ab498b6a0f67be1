#include "analysis/analysis.h"

#include "ir/order.h"
#include "ops/input_sizes.h"
#include "ops/op_table.h"

// Rules set their optional outputs without checking the output count.
constexpr uint32_t MIN_OUTPUT_CAPACITY = 5;
// The contribution of each node of the graph to Analysis.step_budget.
constexpr int STEPS_PER_NODE = 64;

static void clear_node_outputs(Node *node) {
    for (uint32_t i = 0; node && i < node->output_count; i++) node->outputs[i].pass_data = nullptr;
}

void analysis_clear_scope(Analysis *analysis, Scope *scope) {
    Scopes subtree = scope_list_subtree(scope, analysis->arena);
    EACH (inner, subtree)
        EACH (node, (*inner)->members) clear_node_outputs(*node);
}

static Analysis *create_analysis(Graph *graph, Arena *arena, InputSizes *input_sizes) {
    EACH (node, graph->nodes) clear_node_outputs(*node);
    Analysis *analysis = NEW(arena, Analysis);
    *analysis = (Analysis){.graph = graph,
                           .arena = arena,
                           .symbols = symbols_new(arena),
                           .computed_weights = {.arena = arena},
                           .scratch = arena_new_child(arena),
                           .text_buffer = buffer_new(arena),
                           .step_budget = STEPS_PER_NODE * (int64_t)graph->node_count + MAX_NODES,
                           .input_sizes = input_sizes,
                           .infer_node = analysis_infer_node,
                           .infer_scope = analysis_infer_scope};
    return analysis;
}

// The node that proves two sizes equal may follow their first uses, so a preliminary analysis finds the
// proofs.
Analysis *analysis_begin(Graph *graph, Arena *arena) {
    InputSizes *input_sizes = input_sizes_new(graph, arena);
    if (input_sizes_has_shared_name(input_sizes)) {
        Arena *temporary = arena_new_child(arena);
        Analysis *preliminary = create_analysis(graph, temporary, input_sizes);
        preliminary->is_proving = true;
        analysis_infer_scope(preliminary, graph->root);
        input_sizes_record_bounds(input_sizes);
        arena_clear(temporary);
    }
    return create_analysis(graph, arena, input_sizes);
}

Analysis *analysis_begin_without_proofs(Graph *graph, Arena *arena) {
    return create_analysis(graph, arena, input_sizes_new(graph, arena));
}

static void set_abstract_value(Analysis *analysis, Value *value, AbstractValue abstract_value) {
    value->pass_data = CLONE(analysis->arena, &abstract_value, 1);
}

static void infer_source_node(Analysis *analysis, Node *node) {
    Value *value = node->outputs;
    const Literal *literal = attrs_get_tensor(node->attrs, "value");
    if (node->outer)
        value->pass_data = node->outer->value->pass_data;
    else if (node_get_opcode(node) == OP_Data && node->scope == analysis->graph->root)
        set_abstract_value(analysis, value, input_sizes_get_abstract_value(analysis, node));
    else if (node_get_opcode(node) == OP_Data)
        return;
    else if (!literal)
        set_abstract_value(analysis, value, abstract_value_from_type(analysis, value->info.type, false));
    else
        set_abstract_value(analysis, value, abstract_value_from_literal(analysis, literal));
    // Training may overwrite a pinned constant.
    if (literal && attrs_find(node->annotations, ANNOTATION_PINNED))
        ((AbstractValue *)value->pass_data)->literal = nullptr;
}

static void infer_from_declarations(OpContext *context) {
    for (uint32_t i = 0; i < context->node->output_count; i++)
        context->outputs[i] =
            abstract_value_from_type(context->analysis, context->node->outputs[i].info.type, false);
    for (Scope *body = context->node->bodies; body; body = body->next_body) {
        analysis_clear_inputs(context->analysis, body);
        analysis_infer_scope(context->analysis, body);
    }
}

static bool has_references(const Attrs *attrs) {
    for (size_t i = 0; i < attrs_count(attrs); i++)
        if (attrs->items[i].reference) return true;
    return false;
}

// Replaces each unknown or negative size by a new anonymous symbol.
static void complete_dims(Analysis *analysis, AbstractValue *tensor) {
    for (int i = 0; i < tensor->rank; i++)
        if (!tensor->dims[i] || (sym_is_constant(tensor->dims[i]) && tensor->dims[i]->constant < 0))
            tensor->dims[i] = sym_make_symbol(analysis->symbols, nullptr, 1);
}

// Replaces the elements by a literal if all of them are constants.
static void convert_elements_to_literal(Analysis *analysis, AbstractValue *tensor) {
    int64_t sizes[MAX_RANK], data[MAX_TRACKED_ELEMENTS], count = abstract_value_count_elements(tensor);
    if (tensor->literal || !tensor->elements || !abstract_value_get_static_sizes(tensor, sizes)) return;
    for (int64_t i = 0; i < count; i++) {
        if (!sym_is_constant(tensor->elements[i])) return;
        element_set_integer(tensor->dtype, data, i, tensor->elements[i]->constant);
    }
    tensor->literal = literal_new(&analysis->computed_weights, tensor->dtype, tensor->rank, sizes, data);
    tensor->elements = nullptr; // the dtype may have wrapped them
}

static bool can_evaluate_cheaply(const OpContext *context) {
    for (uint32_t i = 0; i < context->node->operand_count; i++)
        MATCH(!op_has_input(context, i) ||
              (op_get_input(context, i)->literal &&
               op_get_input(context, i)->literal->count <= 16 * MAX_TRACKED_ELEMENTS));
    for (uint32_t i = 0; i < context->node->output_count; i++) {
        int64_t count = abstract_value_count_elements(&context->outputs[i]);
        MATCH(count >= 0 && count <= MAX_TRACKED_ELEMENTS && !context->outputs[i].literal);
    }
    return true;
}

static void propagate_constants(OpContext *context, const OpInfo *info) {
    Analysis *analysis = context->analysis;
    uint32_t count = context->node->output_count;
    if (info->evaluate && can_evaluate_cheaply(context)) {
        const Literal **results = NEW_ARRAY(analysis->arena, const Literal *, count);
        bool is_evaluated = evaluate_node(context, &analysis->computed_weights, analysis->scratch, results);
        for (uint32_t i = 0; i < count && is_evaluated; i++)
            context->outputs[i] = abstract_value_from_literal(analysis, results[i]);
    } else if (info->traits & TRAIT_COPIES_FIRST_INPUT) {
        evaluate_symbolic_movement(context);
    }
    arena_clear(analysis->scratch);
    for (uint32_t i = 0; i < count; i++) convert_elements_to_literal(analysis, &context->outputs[i]);
}

void analysis_infer_node(Analysis *analysis, Node *node) {
    cancellation_check();
    analysis->step_budget--;
    if (node_get_opcode(node) == OP_NetOutput) return;
    if (!node_is_operation(node)) {
        infer_source_node(analysis, node);
        return;
    }
    OpContext context = op_make_context(analysis, node);
    const OpInfo *info = op_get_info(node);
    AbstractValue local_outputs[MIN_OUTPUT_CAPACITY];
    context.outputs = node->output_count <= MIN_OUTPUT_CAPACITY
                          ? local_outputs
                          : NEW_ARRAY(analysis->arena, AbstractValue, node->output_count);
    for (uint32_t i = 0; i < MAX(node->output_count, MIN_OUTPUT_CAPACITY); i++)
        context.outputs[i] = *abstract_value_get(nullptr);
    bool has_rule = info->infer && !has_references(context.attrs);
    (has_rule ? info->infer : infer_from_declarations)(&context);
    for (uint32_t i = 0; i < node->output_count; i++) {
        complete_dims(analysis, &context.outputs[i]);
        node->outputs[i].pass_data = &context.outputs[i];
    }
    if (has_rule) propagate_constants(&context, info);
    for (uint32_t i = 0; i < node->output_count; i++)
        set_abstract_value(analysis, &node->outputs[i], context.outputs[i]);
    if (analysis->observe_node) analysis->observe_node(&context);
}

void analysis_infer_scope(Analysis *analysis, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, analysis->arena);
    analysis->depth++;
    EACH (node, sorted) analysis_infer_node(analysis, *node);
    analysis->depth--;
}
