// Converts a whole graph. A function is converted in place, with what all of its calls have in common. If
// that does not suffice for one of its nodes, its calls are inlined and each copy of the node is converted.
#include "ir/order.h"
#include "ir/verify.h"
#include "rewrite/dead_code.h"
#include "rewrite/inline.h"
#include "transforms/opset/conversion.h"
#include "transforms/opset/opset.h"

#include <inttypes.h>

// On a node of a function, until its calls are inlined: the opset in which the node is still written.
#define ANNOTATION_DEFERRED_OPSET "deferred_opset"

typedef struct {
    Rewriter rewriter;
    int64_t target_opset;
    OpsetFailures failures;
    AbstractValue **arguments; // by the id of a function: the join of the inputs of its calls, or nullptr
    size_t *parameter_counts;  // likewise: the length of `arguments`
    bool *must_inline;         // likewise: it has a deferred node, or calls a function that has
    bool has_deferred_nodes;
} Converter;

static void join_call_arguments(const OpContext *context) {
    Converter *converter = context->analysis->observer_context;
    Scope *callee = node_get_callee(context->node);
    if (!callee) return;
    AbstractValue **arguments = &converter->arguments[callee->id];
    bool is_first_call = !*arguments;
    if (is_first_call) {
        converter->parameter_counts[callee->id] = scope_list_inputs(callee, context->analysis->arena).count;
        *arguments =
            NEW_ARRAY(context->analysis->arena, AbstractValue, converter->parameter_counts[callee->id] + 1);
    }
    for (size_t i = 0; i < converter->parameter_counts[callee->id]; i++)
        (*arguments)[i] = is_first_call ? *op_get_input(context, i)
                                        : abstract_value_join(context->analysis, &(*arguments)[i],
                                                              op_get_input(context, i));
}

static void analyse_function(Converter *converter, Scope *function, bool has_seen_all_calls) {
    Analysis *analysis = converter->rewriter.analysis;
    AbstractValue *arguments = has_seen_all_calls ? converter->arguments[function->id] : nullptr;
    analysis_clear_scope(analysis, function);
    Nodes inputs = scope_list_inputs(function, analysis->arena);
    for (size_t i = 0; arguments && i < inputs.count; i++)
        inputs.items[i]->outputs->pass_data = &arguments[i];
    analysis_infer_scope(analysis, function);
}

static void add_failure(Converter *converter, uint32_t id, const char *label, const char *op_name,
                        const char *reason) {
    PUSH(converter->rewriter.run->arena, converter->failures,
         (OpsetFailure){.node_id = id, .label = label, .op_name = op_name, .reason = reason});
}

static bool is_onnx_operation(const Node *node) {
    return node_get_opcode(node) > OP_PartitionedCall && !*domain_normalize(node->op->domain);
}

// Returns whether the conversion of `node`, in a function, depends on what differs between the calls.
static bool depends_on_call(const Node *node, int64_t source_opset, int64_t target_opset) {
    MATCH(is_onnx_operation(node));
    bool has_changed_definition = opset_has_changed_definition(node, source_opset, target_opset);
    for (size_t i = 0; has_changed_definition && i < attrs_count(node->attrs); i++)
        if (node->attrs->items[i].reference) return true;
    MATCH(has_changed_definition || opset_has_changed_types(node, source_opset, target_opset));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const AbstractValue *input = abstract_value_get(node_get_operand(node, i));
        if (node_get_operand(node, i) &&
            (input->kind == TYPE_OTHER || (input->kind == TYPE_TENSOR && !input->dtype)))
            return true;
    }
    return false;
}

static void convert_member(Converter *converter, Node *node, int64_t opset) {
    Rewriter *rewriter = &converter->rewriter;
    Scope *top_level = scope_get_top_level(node->scope);
    bool is_in_function = scope_is_function(top_level);
    const char *label = node_get_label(node), *op_name = node->op->name;
    const char *reason = is_in_function && depends_on_call(node, opset, converter->target_opset)
                             ? "its conversion depends on the call"
                             : opset_convert_node_from(rewriter, node, &opset);
    rewriter->worklist.count = 0;
    arena_clear(rewriter->scratch);
    if (!reason) return;
    // A node that has reached the target opset failed on its types or on the nodes that it needs, as a copy
    // would.
    if (!is_in_function || !node->scope || opset == converter->target_opset) {
        add_failure(converter, node->id, label, op_name, reason);
        return;
    }
    node_set_annotation(node, attr_from_int(rewriter->graph->arena, ANNOTATION_DEFERRED_OPSET, opset));
    converter->must_inline[top_level->id] = converter->has_deferred_nodes = true;
}

// The operators of a kernel do not depend on the opset, but an export needs them to exist in it.
static void check_kernel_member(Converter *converter, const Node *node) {
    if (is_onnx_operation(node) && schema_get_first_opset(node_get_opcode(node)) > converter->target_opset)
        add_failure(converter, node->id, node_get_label(node), node->op->name,
                    "it is in a kernel, and the opset lacks it; run \"unfold\" first");
}

// Returns the nodes of `top_level` and of its bodies, each scope's in topological order.
static Nodes list_nodes(Scope *top_level, Arena *arena) {
    Nodes nodes = {};
    Scopes scopes = scope_list_subtree(top_level, arena);
    EACH (scope, scopes) {
        Nodes sorted = scope_get_sorted_nodes(*scope, arena);
        EACH (node, sorted) PUSH(arena, nodes, *node);
    }
    return nodes;
}

static void convert_top_level(Converter *converter, Scope *top_level) {
    int64_t opset = scope_get_opset(top_level, "");
    if (opset == converter->target_opset || (!opset && scope_is_function(top_level))) return;
    Nodes nodes = list_nodes(top_level, converter->rewriter.arena);
    scope_set_opset(top_level, "", converter->target_opset);
    EACH (node, nodes) {
        cancellation_check();
        if (!opset || !(*node)->scope) continue;
        const Node *owner = (*node)->scope->owner;
        if (owner && node_get_opcode(owner) == PB_Kernel)
            check_kernel_member(converter, *node);
        else
            convert_member(converter, *node, opset);
    }
}

// Marks the callers of the functions that must be inlined, since only calls in the root can be.
static void mark_callers(Converter *converter) {
    Graph *graph = converter->rewriter.graph;
    bool is_changed = true;
    for (int depth = 0; is_changed && depth <= MAX_SCOPE_NESTING; depth++) {
        is_changed = false;
        EACH (node, graph->nodes) {
            const Scope *callee = *node ? node_get_callee(*node) : nullptr;
            if (!callee || !converter->must_inline[callee->id]) continue;
            bool *must_inline = &converter->must_inline[scope_get_top_level((*node)->scope)->id];
            is_changed |= !*must_inline;
            *must_inline = true;
        }
    }
}

static bool must_inline_call(const Node *call, void *context) {
    return ((const Converter *)context)->must_inline[node_get_callee(call)->id];
}

static void begin_analysis(Converter *converter) {
    Rewriter *rewriter = &converter->rewriter;
    rewriter->analysis = pass_begin_analysis(rewriter->run, rewriter->arena);
}

static bool convert_deferred_nodes(Converter *converter) {
    Rewriter *rewriter = &converter->rewriter;
    Graph *graph = rewriter->graph;
    int64_t inlined_count;
    mark_callers(converter);
    edit_log_set_rule(graph, "inline", false);
    rewriter->analysis = nullptr;
    TRY(inline_functions(rewriter, must_inline_call, converter, &inlined_count));
    dce_remove_uncalled_functions(graph, rewriter->arena);
    pass_set_stat(rewriter->run, "inlined_calls", inlined_count);
    begin_analysis(converter);
    analysis_infer_scope(rewriter->analysis, graph->root);
    Nodes nodes = list_nodes(graph->root, rewriter->arena);
    EACH (node, nodes) {
        cancellation_check();
        int64_t opset =
            (*node)->scope ? attrs_get_int((*node)->annotations, ANNOTATION_DEFERRED_OPSET, 0) : 0;
        if (opset < OLDEST_KNOWN_OPSET || opset > NEWEST_KNOWN_OPSET) continue;
        node_set_annotations(*node,
                             attrs_remove(graph->arena, (*node)->annotations, ANNOTATION_DEFERRED_OPSET));
        convert_member(converter, *node, opset);
    }
    EACH (node, graph->nodes)
        if (*node && attrs_find((*node)->annotations, ANNOTATION_DEFERRED_OPSET))
            add_failure(converter, (*node)->id, node_get_label(*node), (*node)->op->name,
                        "its conversion depends on the call of its function, which cannot be inlined");
    return true;
}

static bool check_source_opset(const Scope *top_level, Error *error) {
    int64_t opset = scope_get_opset(top_level, "");
    if (!opset || (opset >= OLDEST_KNOWN_OPSET && opset <= NEWEST_KNOWN_OPSET)) return true;
    bool is_function = scope_is_function(top_level);
    return fail(error, ERROR_UNPROCESSABLE,
                "%s%.200s has opset %" PRId64 ", and only opsets %d to %d can be converted",
                is_function ? "the function " : "the graph", is_function ? top_level->info->name : "", opset,
                OLDEST_KNOWN_OPSET, NEWEST_KNOWN_OPSET);
}

static bool needs_conversion(const Scope *top_level, int64_t target_opset) {
    return scope_get_opset(top_level, "") != target_opset;
}

static bool convert_scopes(Converter *converter, Scopes functions) {
    Rewriter *rewriter = &converter->rewriter;
    Graph *graph = rewriter->graph;
    converter->arguments = NEW_ARRAY(rewriter->arena, AbstractValue *, graph->scopes.count);
    converter->parameter_counts = NEW_ARRAY(rewriter->arena, size_t, graph->scopes.count);
    converter->must_inline = NEW_ARRAY(rewriter->arena, bool, graph->scopes.count);
    begin_analysis(converter);
    Analysis *analysis = rewriter->analysis;
    analysis->observe_node = functions.count ? join_call_arguments : nullptr;
    analysis->observer_context = converter;
    analysis_infer_scope(analysis, graph->root);
    analysis->observe_node = nullptr;
    bool has_seen_all_calls = analysis->step_budget > 0;
    convert_top_level(converter, graph->root);
    EACH (function, functions) {
        if (!needs_conversion(*function, converter->target_opset)) continue;
        analyse_function(converter, *function, has_seen_all_calls);
        convert_top_level(converter, *function);
    }
    return !converter->has_deferred_nodes || convert_deferred_nodes(converter);
}

bool opset_convert_graph(PassRun *run, int64_t opset, OpsetFailures *failures) {
    Graph *graph = run->graph;
    Converter converter = {.rewriter = rewriter_new(run), .target_opset = opset};
    if (failures) converter.failures = *failures;
    Scopes functions = graph_list_functions(graph, run->arena);
    TRY(check_source_opset(graph->root, run->error));
    bool is_needed = needs_conversion(graph->root, opset);
    EACH (function, functions) {
        TRY(check_source_opset(*function, run->error));
        is_needed |= needs_conversion(*function, opset);
    }
    edit_log_set_rule(graph, "convert-opset", false);
    TRY(!is_needed || convert_scopes(&converter, functions));
    opset_set_ir_version(graph, opset);
    if (failures) *failures = converter.failures;
    return failures || !converter.failures.count ||
           opset_report_failures(run, arena_printf(run->arena, "opset %" PRId64, opset), converter.failures);
}
