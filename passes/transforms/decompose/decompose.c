// Chooses among the decompositions of a node. Each one is emitted into the graph, and all but the cheapest
// are removed again, which leaves no trace in the edit log.
#include "ir/schema/schema.h"
#include "transforms/decompose/emitter.h"

#include <inttypes.h>

// Bounds the chain of nested decompositions, and so the work for one node.
static constexpr int MAX_NESTING_DEPTH = 6;
// How much larger than its operands the folded result of a rejected node may be.
static constexpr double MAX_FOLDING_GROWTH_BYTES = 16 << 20;
// The cost of launching an operator, in bytes of output.
static constexpr double LAUNCH_COST_BYTES = 64;

static const Decomposition *const libraries[] = {
    decompose_activations, decompose_arithmetic,     decompose_attention,  decompose_linear,
    decompose_movement,    decompose_normalizations, decompose_reductions, decompose_rotary,
    decompose_quantized,   decompose_losses};

// Returns decomposition `index` of the operator `code`, or nullptr.
static const Decomposition *find_decomposition(OpCode code, size_t index) {
    for (size_t i = 0; i < COUNT_OF(libraries); i++)
        for (const Decomposition *entry = libraries[i]; entry->emit; entry++)
            if (entry->code == code && index-- == 0) return entry;
    return nullptr;
}

bool decompose_has_operator(OpCode code) {
    return find_decomposition(code, 0);
}

static Emitter make_emitter(Emission *emission, const Emitter *parent, Arena *arena, Node *node,
                            int64_t opset) {
    Value *input = node_get_operand(node, 0);
    Emitter emitter = {.emission = emission,
                       .parent = parent,
                       .arena = arena,
                       .node = node,
                       .context = op_make_context(emission->rewriter->analysis, node),
                       .input = input,
                       .dtype = abstract_value_get(input)->dtype,
                       .rank = abstract_value_get(input)->rank};
    if (opset) emitter.context.opset = opset;
    return emitter;
}

// Removes the emitted nodes in the range [start, end).
static void remove_nodes(Emission *emission, size_t start, size_t end) {
    for (size_t i = end; i > start; i--)
        if (emission->nodes.items[i - 1]->scope) node_remove(emission->nodes.items[i - 1]);
}

// Returns the cost of the nodes emitted from index `start` on: their launches and the bytes that they write.
static double estimate_cost(const Emission *emission, size_t start) {
    double cost = 0;
    for (size_t i = start; i < emission->nodes.count; i++) {
        const Node *node = emission->nodes.items[i];
        if (!node->scope || !node_is_operation(node)) continue;
        double bytes = abstract_value_estimate_bytes(abstract_value_get_result(node));
        cost += LAUNCH_COST_BYTES + (op_get_info(node)->traits & TRAIT_VIEW ? 0 : MAX(bytes, 0));
    }
    return cost;
}

// Returns constants for the outputs if the analysis has computed all of them, or nullptr.
static Value **emit_inferred_constants(Emitter *emitter) {
    const Node *node = emitter->node;
    for (uint32_t i = 0; i < node->output_count; i++)
        if (!abstract_value_get(&node->outputs[i])->literal) return nullptr;
    Value **results = NEW_ARRAY(emitter->arena, Value *, node->output_count);
    for (uint32_t i = 0; i < node->output_count; i++)
        results[i] = emitter_add_literal(emitter, abstract_value_get(&node->outputs[i])->literal);
    return results;
}

// Returns constants for the outputs if the operands are constants and the node can be evaluated, or nullptr.
static Value **emit_evaluated_constants(Emitter *emitter) {
    const Node *node = emitter->node;
    if (!op_get_info(node)->evaluate || emitter->context.opset != scope_get_opset(node->scope, ""))
        return nullptr;
    double growth_bytes = 0;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        if (!op_has_input(&emitter->context, i)) continue;
        if (!op_get_input(&emitter->context, i)->literal) return nullptr;
        growth_bytes -= abstract_value_estimate_bytes(op_get_input(&emitter->context, i));
    }
    OpContext context = emitter->context;
    context.outputs = NEW_ARRAY(emitter->arena, AbstractValue, node->output_count);
    for (uint32_t i = 0; i < node->output_count; i++) {
        context.outputs[i] = *abstract_value_get(&node->outputs[i]);
        if (abstract_value_count_elements(&context.outputs[i]) < 0) return nullptr;
        growth_bytes += abstract_value_estimate_bytes(&context.outputs[i]);
    }
    const Literal **literals = NEW_ARRAY(emitter->arena, const Literal *, node->output_count);
    if (growth_bytes > MAX_FOLDING_GROWTH_BYTES ||
        !evaluate_node(&context, &emitter->emission->rewriter->graph->weights, emitter->arena, literals))
        return nullptr;
    Value **results = NEW_ARRAY(emitter->arena, Value *, node->output_count);
    for (uint32_t i = 0; i < node->output_count; i++) results[i] = emitter_add_literal(emitter, literals[i]);
    return results;
}

static bool try_decomposition(Emitter *emitter, const Decomposition *decomposition) {
    emitter->results = NEW_ARRAY(emitter->arena, Value *, emitter->node->output_count);
    Value *first_result = decomposition->emit(emitter);
    emitter->results[0] = first_result;
    for (uint32_t i = 0; i < emitter->node->output_count; i++)
        if (!emitter->results[i] && emitter_is_output_used(emitter, i))
            emitter_fail(emitter, "its output %" PRIu32 " has no decomposition", i);
    return !emitter->emission->failure_reason;
}

// Returns the results of the cheapest decomposition. On failure, the reason is that of the first one.
static Value **emit_cheapest(Emitter *emitter) {
    Emission *emission = emitter->emission;
    Value **best_results = emit_inferred_constants(emitter);
    if (!best_results) best_results = emit_evaluated_constants(emitter);
    if (best_results) return best_results;
    const char *first_reason = nullptr;
    size_t best_start = 0, best_end = 0;
    double best_cost = 0;
    const Decomposition *decomposition;
    for (size_t i = 0; (decomposition = find_decomposition(emitter->context.code, i)); i++) {
        size_t start = emission->nodes.count;
        bool is_emitted = try_decomposition(emitter, decomposition);
        double cost = estimate_cost(emission, start);
        if (!first_reason) first_reason = emission->failure_reason;
        emission->failure_reason = nullptr;
        if (!is_emitted || (best_results && cost >= best_cost)) {
            remove_nodes(emission, start, emission->nodes.count);
            continue;
        }
        remove_nodes(emission, best_start, best_end);
        best_results = emitter->results;
        best_cost = cost;
        best_start = start;
        best_end = emission->nodes.count;
    }
    if (!best_results) emission->failure_reason = first_reason ? first_reason : "it has no decomposition";
    return best_results;
}

static bool is_valid_in_opset(const Node *node, int64_t opset) {
    const OpSchema *schema = schema_find(node_get_opcode(node), opset);
    MATCH(schema && !schema->is_runtime_only && opset >= schema_get_first_opset(node_get_opcode(node)));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const OperandSchema *input = schema_get_input(schema, i);
        MATCH(!input || schema_allows_type(schema, input, opset, CONTAINER_TENSOR,
                                           abstract_value_get(node_get_operand(node, i))->dtype));
    }
    return schema_allows_type(schema, schema_get_output(schema, 0), opset, CONTAINER_TENSOR,
                              abstract_value_get_result(node)->dtype);
}

static bool is_accepted(const DecomposeRequest *request, const Node *node) {
    return is_valid_in_opset(node, scope_get_opset(node->scope, "")) &&
           (!request->target_opset || is_valid_in_opset(node, request->target_opset)) &&
           (!request->accepts_node || request->accepts_node(request->context, node));
}

// Returns whether a node of the operator `code` may be decomposed inside `emitter`, without a cycle.
static bool can_nest(const Emitter *emitter, OpCode code) {
    for (int depth = 0; emitter; emitter = emitter->parent)
        MATCH(emitter->context.code != code && ++depth < MAX_NESTING_DEPTH);
    return true;
}

Value **emitter_add_outputs(Emitter *emitter, OpCode code, const Attrs *attrs, Value *const *operands,
                            size_t operand_count, size_t output_count) {
    Emission *emission = emitter->emission;
    if (emission->failure_reason) return nullptr;
    while (operand_count && !operands[operand_count - 1]) operand_count--;
    const Emitter *root = emitter;
    while (root->parent) root = root->parent;
    Node *node = node_add(root->node, code, attrs, operands, operand_count, output_count);
    rewriter_notify_inserted(emission->rewriter, node);
    PUSH(emitter->arena, emission->nodes, node);
    Emitter nested = make_emitter(emission, emitter, emitter->arena, node, emitter_get_opset(emitter, code));
    Value **results = emit_inferred_constants(&nested);
    if (!results && is_accepted(emission->request, node)) {
        results = NEW_ARRAY(emitter->arena, Value *, output_count);
        for (size_t i = 0; i < output_count; i++) results[i] = &node->outputs[i];
        return results;
    }
    if (!results && can_nest(emitter, code)) results = emit_cheapest(&nested);
    if (!results) {
        const char *dtype = dtype_get_name(nested.dtype);
        emission->failure_reason = nullptr;
        emitter_fail(emitter, "its decomposition needs %s%s%s, which the target does not accept",
                     node->op->name, dtype ? " of " : "", dtype ? dtype : "");
    }
    node_remove(node);
    return results;
}

// Redirects the uses of the outputs of `node` to `results`, which take their names and declared types.
static void replace_outputs(Rewriter *rewriter, Node *node, Value *const *results, uint32_t first_new_id) {
    HashMap named_results = hash_map_new(rewriter->scratch);
    for (uint32_t i = 0; i < node->output_count; i++) {
        Value *old = &node->outputs[i], *result = results[i];
        if (!old->uses) continue;
        HashMapEntry *entry = hash_map_get_or_add(&named_results, HASH_KEY(result));
        if (entry->value || result->node->id < first_new_id || !node_is_operation(result->node)) {
            rewriter_replace_uses(rewriter, old, result);
            continue;
        }
        entry->value = result;
        Name *name = old->name;
        value_replace_uses(old, result);
        value_set_info(result, old->info);
        value_set_name(old, rewriter->graph->empty_name);
        value_set_name(result, name);
        // The users were inferred with the symbols of the old value.
        if (abstract_value_get(old)->rank >= 0) result->pass_data = old->pass_data;
    }
}

// Removes `node` and what has become dead, and returns the remaining nodes with ids from `first_new_id` on.
static Nodes remove_replaced_nodes(Rewriter *rewriter, Arena *arena, Node *node, uint32_t first_new_id) {
    Nodes candidates = {}, created_nodes = {};
    const Graph *graph = rewriter->graph;
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i)) PUSH(arena, candidates, node_get_operand(node, i)->node);
    node_remove(node);
    for (size_t id = first_new_id; id < graph->nodes.count; id++)
        if (graph->nodes.items[id]) PUSH(arena, candidates, graph->nodes.items[id]);
    EACH (candidate, candidates) rewriter_erase_if_dead(rewriter, *candidate);
    for (size_t id = first_new_id; id < graph->nodes.count; id++)
        if (graph->nodes.items[id]) PUSH(rewriter->arena, created_nodes, graph->nodes.items[id]);
    return created_nodes;
}

static const char *find_failure_reason(const Emitter *emitter) {
    const Node *node = emitter->node;
    if (rewriter_is_opaque(emitter->emission->rewriter, node))
        return "it is kept or pinned, has control edges, or takes an attribute from its function's caller";
    const OpSchema *schema =
        schema_find(node_get_opcode(node), *node->op->domain ? 1 : emitter->context.opset);
    if (!schema || node->bodies || !node->output_count) return "it has no decomposition";
    OperandLimits limits = schema_get_limits(schema);
    for (unsigned i = 0; i < limits.required_inputs; i++)
        if (!node_get_operand(node, i) && schema_get_input(schema, i)->arity != ARITY_OPTIONAL)
            return "a required operand is missing";
    for (uint32_t i = limits.max_inputs; i < node->operand_count; i++)
        if (node_get_operand(node, i)) return "it has more operands than its schema";
    for (size_t i = 0; schema->is_open && i < attrs_count(node->attrs); i++)
        if (!schema_find_attr(schema, node->attrs->items[i].name))
            return arena_printf(emitter->arena, "its attribute \"%.60s\" is unknown",
                                node->attrs->items[i].name);
    return nullptr;
}

bool decompose_node(Rewriter *rewriter, Node *node, DecomposeRequest *request) {
    Emission emission = {.rewriter = rewriter, .request = request};
    Emitter emitter = make_emitter(&emission, nullptr, rewriter->scratch, node, request->source_opset);
    uint32_t first_new_id = (uint32_t)rewriter->graph->nodes.count;
    size_t worklist_count = rewriter->worklist.count;
    const char *rule = arena_printf(rewriter->scratch, "decompose-%s", node->op->name);
    edit_log_set_rule(rewriter->graph, graph_intern_string(rewriter->graph, bytes_from_string(rule)), false);
    emission.failure_reason = find_failure_reason(&emitter);
    Value **results = emission.failure_reason ? nullptr : emit_cheapest(&emitter);
    if (results) {
        replace_outputs(rewriter, node, results, first_new_id);
        request->created_nodes = remove_replaced_nodes(rewriter, rewriter->scratch, node, first_new_id);
    } else {
        request->reason = arena_strdup(rewriter->run->arena, emission.failure_reason);
        // Release the ids, so that failed attempts do not exhaust them.
        graph_reserve_ids(rewriter->graph, first_new_id, (uint32_t)rewriter->graph->scopes.count);
    }
    rewriter->worklist.count = worklist_count;
    return results;
}
