// simplify: applies every rule in rules.h from one worklist to a fixed point, and creates one version. The
// graph's inputs, outputs, opset and metadata are unchanged. Linear.
#include "ir/names.h"
#include "rewrite/skip_remarks.h"
#include "transforms/simplify/rules.h"
#include "transforms/simplify/runtime_patterns.h"

#define RULE_POINTER(descriptor, name) &(descriptor),
#define RULE_NAME(descriptor, name) name,

bool simplify_count_rule(PassRun *run, const char *rule, int64_t applied_count) {
    json_t *counts = json_object_get(run->stats, "rules");
    MATCH(applied_count);
    json_set_field(counts, rule,
                   json_integer(applied_count + json_integer_value(json_get_field(counts, rule))));
    return true;
}

bool simplify_is_rewritable_scope(const Scope *scope) {
    for (; scope->owner; scope = scope->owner->scope)
        MATCH(!node_is_fused(scope->owner) && !attrs_find(scope->owner->annotations, ANNOTATION_PINNED));
    return scope == scope->graph->root;
}

static bool run_simplify(PassRun *run) {
    simplify_freeze_defaults(run);
    HiddenShapes hidden_shapes = runtime_patterns_find_hidden_shapes(run);
    TRY(rewriter_run_rules_with_analysis(run, (const Rule *[]){SIMPLIFY_RULES(RULE_POINTER) nullptr}));
    if (!skip_remarks_is_rule_skipped(run, RESIDUAL_SUM_RULE))
        runtime_patterns_protect_residuals(run, hidden_shapes);
    edit_log_set_rule(run->graph, "unique-names", true);
    names_make_node_names_unique(run->graph, pass_get_nodes(run, "keep"), run->arena);
    return true;
}

const Pass simplify_pass = {
    .name = "simplify",
    .summary =
        "Folds, fuses and removes nodes where the results are preserved, and stores the inferred shapes.",
    .params =
        (const Param[]){
            {.name = "skip",
             .kind = PARAM_LIST,
             .summary = "Rules to turn off.",
             .choices = STRINGS(SIMPLIFY_RULES(RULE_NAME) RESIDUAL_SUM_RULE, "infer-shapes")},
            KEEP_PARAM,
            FREEZE_PARAM,
            MAX_CONSTANT_BYTES_PARAM,
            {.name = "unroll",
             .kind = PARAM_INTEGER,
             .summary = "The largest constant trip count of a Loop or Scan to unroll; 0 unrolls none.",
             .default_value = "0",
             .max = MAX_NODES},
            {}},
    .run = run_simplify,
    .is_exact = true,
    .analyses = ANALYSIS_SHAPES};
