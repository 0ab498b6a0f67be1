// legalize: converts a graph until a target accepts every node. It converts the opset, inlines the functions
// that contain rejected nodes, decomposes those nodes, narrows int64, and reports what is left. Linear.
#include "ir/order.h"
#include "ops/context.h"
#include "rewrite/dead_code.h"
#include "rewrite/inline.h"
#include "transforms/decompose/decompose.h"
#include "transforms/legalize/narrow.h"
#include "transforms/opset/opset.h"

typedef struct {
    Rewriter rewriter;
    Support *support;
    HashMap rejected_functions; // the functions in which some call has a rejected node
    HashMap reasons;            // from the id of a node to why it has no decomposition
    json_t *rule_counts;        // the statistic "rules"
    OpsetFailures failures;
} Legalizer;

static bool is_rejected(const Legalizer *legalizer, const Node *node) {
    MATCH(support_classify_node(legalizer->support, node) == SUPPORT_REJECTED);
    // Narrowing keeps the interface through these Casts.
    return !support_is_interface_cast(node, true) || !support_accepts_narrowed_node(legalizer->support, node);
}

// Narrowing follows decomposition, so a new node may still compute in int64.
static bool accepts_new_node(void *context, const Node *node) {
    const Legalizer *legalizer = context;
    return !is_rejected(legalizer, node) || support_accepts_narrowed_node(legalizer->support, node);
}

static void observe_function_node(const OpContext *context) {
    Legalizer *legalizer = context->analysis->observer_context;
    if (!context->analysis->calls || !is_rejected(legalizer, context->node)) return;
    for (const ActiveCall *call = context->analysis->calls; call; call = call->caller)
        hash_map_get_or_add(&legalizer->rejected_functions, HASH_KEY(call->function))->value = legalizer;
}

static void analyse_graph(Legalizer *legalizer) {
    Rewriter *rewriter = &legalizer->rewriter;
    arena_clear(rewriter->arena);
    rewriter->worklist = rewriter->erase_worklist = (Nodes){};
    rewriter->effects = (EffectCache){.scopes = hash_map_new(rewriter->arena)};
    legalizer->rejected_functions = hash_map_new(rewriter->arena);
    Analysis *analysis = rewriter->analysis = pass_begin_analysis(rewriter->run, rewriter->arena);
    analysis->observe_node = observe_function_node;
    analysis->observer_context = legalizer;
    analysis_infer_scope(analysis, rewriter->graph->root);
    analysis->observe_node = nullptr;
}

static bool must_inline_call(const Node *call, void *context) {
    const Legalizer *legalizer = context;
    const Scope *function = node_get_callee(call);
    SupportStatus status = support_classify_node(legalizer->support, call);
    return function &&
           (status == SUPPORT_REJECTED ||
            (status == SUPPORT_UNLISTED && hash_map_get(&legalizer->rejected_functions, HASH_KEY(function))));
}

// A decomposition depends on shapes and dtypes, which may differ between the calls of a function.
static bool inline_rejected_calls(Legalizer *legalizer) {
    Rewriter *rewriter = &legalizer->rewriter;
    if (!graph_list_functions(rewriter->graph, rewriter->arena).count) return true;
    int64_t inlined_count = 0;
    edit_log_set_rule(rewriter->graph, "inline", false);
    rewriter->analysis = nullptr;
    TRY(inline_functions(rewriter, must_inline_call, legalizer, &inlined_count));
    if (inlined_count) {
        dce_remove_uncalled_functions(rewriter->graph, rewriter->arena);
        json_set_field(legalizer->rule_counts, "inline", json_integer(inlined_count));
    }
    analyse_graph(legalizer);
    return true;
}

static void decompose_rejected_node(Legalizer *legalizer, Node *node) {
    Rewriter *rewriter = &legalizer->rewriter;
    edit_log_set_rule(rewriter->graph, "dce", false);
    if (rewriter_erase_if_dead(rewriter, node)) return;
    bool is_constant = node->output_count && abstract_value_get(node->outputs)->literal;
    if (!is_constant && accepts_new_node(legalizer, node)) return;
    DecomposeRequest request = {.accepts_node = accepts_new_node, .context = legalizer};
    const char *rule = arena_printf(rewriter->arena, "decompose-%s", node->op->name);
    if (decompose_node(rewriter, node, &request))
        json_set_field(legalizer->rule_counts, rule,
                       json_integer(json_integer_value(json_get_field(legalizer->rule_counts, rule)) + 1));
    else
        hash_map_get_or_add(&legalizer->reasons, HASH_KEY(node->id))->value = (void *)request.reason;
    arena_clear(rewriter->scratch);
}

static void decompose_scope(Legalizer *legalizer, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, legalizer->rewriter.arena);
    sorted.items = CLONE(legalizer->rewriter.arena, sorted.items, sorted.count);
    EACH (entry, sorted) {
        Node *node = *entry;
        cancellation_check();
        if (node->scope && node_is_operation(node) && is_rejected(legalizer, node))
            decompose_rejected_node(legalizer, node);
        for (Scope *body = node->scope && !node_is_fused(node) ? node->bodies : nullptr; body;
             body = body->next_body)
            decompose_scope(legalizer, body);
    }
}

// Returns why the target rejects `node` and why that remains so, or nullptr if it accepts the node.
static const char *describe_failure(Legalizer *legalizer, const Node *node) {
    Arena *arena = legalizer->rewriter.run->arena;
    if (node_get_callee(node) && must_inline_call(node, legalizer))
        return "its function is rejected, and cannot be inlined";
    if (!node_is_operation(node) || node_is_memory_access(node) || !is_rejected(legalizer, node))
        return nullptr;
    const char *rejection = support_describe_rejection(legalizer->support, node, arena);
    const char *reason = hash_map_get(&legalizer->reasons, HASH_KEY(node->id));
    if (support_accepts_narrowed_node(legalizer->support, node))
        reason = "it cannot provably be narrowed to int32";
    else if (string_equal(rejection, SUPPORT_DYNAMIC_SHAPE))
        return rejection;
    else if (node->scope->owner && node_is_fused(node->scope->owner))
        reason = "it is in a kernel; run inline first";
    return reason ? arena_printf(arena, "%s, and %s", rejection, reason) : rejection;
}

static void collect_failures(Legalizer *legalizer) {
    Rewriter *rewriter = &legalizer->rewriter;
    Scopes scopes = scope_list_subtree(rewriter->graph->root, rewriter->arena);
    EACH (scope, scopes) {
        Nodes nodes = scope_get_nodes(*scope);
        EACH (entry, nodes) {
            const Node *node = *entry;
            cancellation_check();
            const char *reason = describe_failure(legalizer, node);
            if (reason)
                PUSH(rewriter->run->arena, legalizer->failures,
                     (OpsetFailure){.node_id = node->id,
                                    .label = node_get_label(node),
                                    .op_name = node->op->name,
                                    .reason = reason});
        }
    }
}

// Unlike the remarks, the statistic "unconverted" is complete.
static void report_partial_result(PassRun *run, OpsetFailures failures) {
    json_t *ids = json_array();
    json_set_field(run->stats, "unconverted", ids);
    EACH (failure, failures) {
        pass_emit_remark(run, graph_find_node(run->graph, failure->node_id), "%s: %s", failure->op_name,
                         failure->reason);
        json_append_item(ids, json_integer(failure->node_id));
    }
}

// Returns `marks` with the operator names of the list `param` as the mark `name`. An entry with conditions
// restricts its operator, so it counts only in the list of unsupported ones.
static const Attrs *record_operator_list(PassRun *run, const Attrs *marks, const char *param,
                                         const char *name) {
    Arena *arena = run->graph->arena;
    const json_t *list = json_get_field(run->params, param);
    bool is_allowlist = string_equal(param, "supported");
    Bytes *names = NEW_ARRAY(arena, Bytes, json_array_size(list) + 1);
    size_t count = 0;
    marks = attrs_remove(arena, marks, name);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        const char *op = json_get_string(json_is_object(entry) ? json_get_field(entry, "op") : entry);
        if (!op || string_equal(op, "*")) {
            if (is_allowlist) return marks;
        } else if (!is_allowlist ||
                   (!json_get_field(entry, "attrs") && !json_get_field(entry, "rank") &&
                    !json_get_field(entry, "dtype") && !json_get_field(entry, "operand_dtype"))) {
            names[count++] = bytes_copy(arena, bytes_from_string(op));
        }
    }
    // An empty list has no kind in JSON.
    if (list && is_allowlist && !count) names[count++] = bytes_from_string("");
    return count ? attrs_set(arena, marks,
                             (Attr){.name = name,
                                    .kind = ATTR_STRING,
                                    .is_list = true,
                                    .count = count,
                                    .strings = names})
                 : marks;
}

static void record_target(PassRun *run) {
    Node *output = run->graph->root->output;
    const Attrs *marks =
        record_operator_list(run, output->annotations, "supported", ANNOTATION_TARGET_SUPPORTED);
    edit_log_set_rule(run->graph, "record-target", true);
    node_set_annotations(output,
                         record_operator_list(run, marks, "unsupported", ANNOTATION_TARGET_UNSUPPORTED));
}

static bool check_range_names(PassRun *run) {
    Nodes inputs = scope_list_inputs(run->graph->root, run->arena);
    HashMap names = hash_map_new(run->arena);
    EACH (input, inputs)
        hash_map_get_or_add(&names, bytes_from_string((*input)->outputs->name->string))->value = *input;
    for (const char **name = json_get_sorted_keys(run->arena, json_get_field(run->params, "ranges")); *name;
         name++)
        if (!hash_map_get(&names, bytes_from_string(*name)))
            return fail(run->error, ERROR_UNPROCESSABLE,
                        "parameter \"ranges\": the graph has no input \"%.200s\"", *name);
    return true;
}

static bool run_legalize(PassRun *run) {
    Legalizer legalizer = {.reasons = hash_map_new(run->arena),
                           .rule_counts = json_own(run->arena, json_object())};
    int64_t opset = pass_get_integer(run, "opset");
    TRY(support_read_params(run, &legalizer.support) && check_range_names(run));
    TRY(!opset || opset_convert_graph(run, opset, nullptr));
    legalizer.rewriter = rewriter_new(run);
    analyse_graph(&legalizer);
    TRY(inline_rejected_calls(&legalizer));
    decompose_scope(&legalizer, run->graph->root);
    analyse_graph(&legalizer);
    int64_t narrowed_count =
        narrow_integers(&legalizer.rewriter, legalizer.support, json_get_field(run->params, "ranges"));
    if (narrowed_count) {
        json_set_field(legalizer.rule_counts, "narrow-int64", json_integer(narrowed_count));
        analyse_graph(&legalizer);
    }
    collect_failures(&legalizer);
    if (legalizer.failures.count && !pass_get_bool(run, "partial"))
        return opset_report_failures(run, "the target", legalizer.failures);
    if (legalizer.failures.count) report_partial_result(run, legalizer.failures);
    json_object_update_missing(legalizer.rule_counts, json_get_field(run->stats, "rules"));
    json_set_field(run->stats, "rules", json_incref(legalizer.rule_counts));
    record_target(run);
    return true;
}

static bool check_legalize_params(const json_t *params, Arena *arena, Error *error) {
    const json_t *ranges = json_get_field(params, "ranges");
    for (const char **name = json_get_sorted_keys(arena, ranges); *name; name++) {
        const json_t *range = json_object_get(ranges, *name);
        int64_t low, high;
        if (json_array_size(range) != 2 || !json_to_integer(json_array_get(range, 0), &low) ||
            !json_to_integer(json_array_get(range, 1), &high) || low > high ||
            !json_is_number(json_array_get(range, 0)) || !json_is_number(json_array_get(range, 1)))
            return fail(
                error, ERROR_INVALID,
                "parameter \"ranges\": the range of \"%.200s\" must be [low, high], two integers in order",
                *name);
    }
    return true;
}

const Pass legalize_pass = {
    .name = "legalize",
    .summary =
        "Converts the graph until a target accepts every node, or lists the nodes that it cannot convert.",
    .params =
        (const Param[]){
            {.name = "opset",
             .kind = PARAM_INTEGER,
             .summary = "The target's opset; by default the graph's.",
             .min = OLDEST_KNOWN_OPSET,
             .max = NEWEST_KNOWN_OPSET},
            {.name = "unsupported",
             .kind = PARAM_LIST,
             .summary = "Operators that the target lacks: names, or objects with op, domain, dtype, "
                        "operand_dtype, rank, attrs, static."},
            {.name = "supported",
             .kind = PARAM_LIST,
             .summary = "The only operators that the target has, in the format of `unsupported`."},
            {.name = "dtypes",
             .kind = PARAM_LIST,
             .summary = "The only dtypes in which the target computes."},
            {.name = "static",
             .kind = PARAM_BOOL,
             .summary = "The target needs static shapes.",
             .default_value = "false"},
            {.name = "ranges",
             .kind = PARAM_OBJECT,
             .summary = "For int64 inputs, by name, the [low, high] that callers guarantee."},
            {.name = "partial",
             .kind = PARAM_BOOL,
             .summary = "Leave the nodes that cannot be converted, for `partition`, instead of failing.",
             .default_value = "false"},
            {}},
    .run = run_legalize,
    .is_exact = true,
    .check_params = check_legalize_params,
    .analyses = ANALYSIS_SHAPES};
