#include "rewrite/failing_nodes.h"

#include "ir/order.h"
#include "ir/schema/schema.h"
#include "rewrite/load_checks.h"
#include "rewrite/match.h"

typedef struct {
    Rewriter *rewriter;
    Analysis *analysis;
    Nodes failing;   // the conditionally executed nodes that provably fail
    Nodes removable; // the failing nodes in branches that constant-if removes
    int call_depth;
    bool is_final; // the rules have converged, so every remaining branch stays
} FailureSearch;

// When the nodes of a scope run.
typedef enum { RUNS_ALWAYS, RUNS_CONDITIONALLY, RUNS_NEVER } Execution;

static bool has_conditional_body(const Graph *graph) {
    EACH (scope, graph->scopes)
        if (*scope && (*scope)->owner && !node_is_wrapper((*scope)->owner)) return true;
    return false;
}

// Returns whether `node` is an If that constant-if can replace, and sets `condition` if so.
static bool has_constant_condition(const FailureSearch *search, const Node *node, double *condition) {
    return !search->is_final && node_get_opcode(node) == OP_If &&
           !rewriter_is_opaque(search->rewriter, node) &&
           abstract_value_get_scalar(search->analysis, abstract_value_get(node_get_operand(node, 0)),
                                     condition);
}

// `outer` is the execution of the body's owner.
static Execution get_body_execution(const FailureSearch *search, const Scope *body, Execution outer) {
    const Node *owner = body->owner;
    if (outer == RUNS_NEVER || node_is_wrapper(owner)) return outer;
    double condition;
    if (!has_constant_condition(search, owner, &condition)) return RUNS_CONDITIONALLY;
    return body == node_find_body(owner, condition != 0 ? "then_branch" : "else_branch") ? outer : RUNS_NEVER;
}

static void search_scope(FailureSearch *search, Scope *scope, Execution execution);

static void record_failure(FailureSearch *search, Node *node, Execution execution) {
    Nodes *list = execution == RUNS_NEVER ? &search->removable : &search->failing;
    PUSH(search->analysis->arena, *list, node);
}

// A function's abstract values are those of its latest call, so `call` is analysed again first.
static void search_call(FailureSearch *search, Node *call, Execution execution) {
    if (search->call_depth >= MAX_SCOPE_NESTING || search->analysis->step_budget <= 0) return;
    size_t failure_count = search->failing.count;
    analysis_infer_node(search->analysis, call);
    search->call_depth++;
    search_scope(search, node_get_callee(call), execution);
    search->call_depth--;
    if (search->failing.count > failure_count) record_failure(search, call, execution);
}

static bool is_provably_failing(Analysis *analysis, Node *node) {
    OpContext context = op_make_context(analysis, node);
    int64_t mismatch_count = analysis->mismatch_count;
    analysis_infer_node(analysis, node);
    return analysis->mismatch_count != mismatch_count || load_checks_is_node_rejected(&context);
}

// An If that runs correctly can still be rejected for its branches' shapes, unless constant-if removes it.
static void check_branch_shapes(FailureSearch *search, Node *node, Execution execution) {
    OpContext context = op_make_context(search->analysis, node);
    if (!load_checks_is_node_rejected(&context)) return;
    bool is_removable = execution == RUNS_NEVER || has_constant_condition(search, node, &(double){});
    record_failure(search, node, is_removable ? RUNS_NEVER : execution);
}

static void search_scope(FailureSearch *search, Scope *scope, Execution execution) {
    Nodes sorted = scope_get_sorted_nodes(scope, search->analysis->arena);
    search->analysis->step_budget -= (int64_t)sorted.count;
    EACH (entry, sorted) {
        Node *node = *entry;
        cancellation_check();
        if (!node_is_operation(node) || node_is_fused(node)) continue;
        for (Scope *body = node->bodies; body; body = body->next_body)
            search_scope(search, body, get_body_execution(search, body, execution));
        if (search->is_final && (node_get_callee(node) || rewriter_is_opaque(search->rewriter, node)))
            continue;
        if (node_get_callee(node))
            search_call(search, node, execution);
        else if (node_get_opcode(node) == OP_If)
            check_branch_shapes(search, node, execution);
        else if (execution != RUNS_ALWAYS && !node->bodies && is_provably_failing(search->analysis, node))
            record_failure(search, node, execution);
    }
}

// Protects `pending` and their transitive producers, across scopes. Constants need no protection, since their
// shapes cannot become more precise.
static void keep_dependencies(Rewriter *rewriter, Nodes pending, Arena *arena) {
    uint32_t visit_id = graph_allocate_visit_id(rewriter->graph);
    while (pending.count) {
        Node *node = POP(pending);
        if (node->visit_id == visit_id) continue;
        node->visit_id = visit_id;
        if (node_is_operation(node)) rewriter_keep_node(rewriter, node);
        for (uint32_t i = 0; i < node->operand_count; i++)
            if (node_get_operand(node, i)) PUSH(arena, pending, node_get_operand(node, i)->node);
        for (const Scope *body = node->bodies; body; body = body->next_body)
            PUSH(arena, pending, body->output);
        if (node->outer)
            PUSH(arena, pending, node->outer->value->node);
        else if (node_get_opcode(node) == OP_Data && node->scope->owner)
            PUSH(arena, pending, node->scope->owner);
    }
}

void failing_nodes_protect(Rewriter *rewriter, bool inlines_constant_ifs) {
    if (!has_conditional_body(rewriter->graph)) return;
    Arena *arena = rewriter->arena;
    FailureSearch search = {.rewriter = rewriter, .analysis = pass_begin_analysis(rewriter->run, arena)};
    analysis_infer_scope(search.analysis, rewriter->graph->root);
    search_scope(&search, rewriter->graph->root, RUNS_ALWAYS);
    // Rules do not see the values of kept nodes, so with any of them a constant condition may stay undecided.
    if (search.failing.count || rewriter->is_kept || !inlines_constant_ifs)
        EACH (node, search.removable) PUSH(arena, search.failing, *node);
    nodes_sort_by_id(&search.failing);
    EACH (node, search.failing)
        pass_emit_remark(rewriter->run, *node,
                         "a runtime would reject the node for the inferred shapes, even where the node is "
                         "not executed, so "
                         "the node and its dependencies are unchanged");
    keep_dependencies(rewriter, search.failing, arena);
}

// Returns the first tensor of a sequence of `value` and a tensor of another rank. It equals `value`, but no
// inference knows its rank. The control edge keeps the rules from removing the two nodes again.
static Value *hide_shape(Rewriter *rewriter, Node *consumer, Value *value) {
    Node *unsqueeze = node_add(consumer, OP_Unsqueeze, nullptr, &value, 1, 1);
    rewriter_set_list_operand(rewriter, unsqueeze, "axes", (int64_t[]){0}, 1);
    Value *sequence =
        rewriter_emit_node(rewriter, consumer, OP_SequenceConstruct, nullptr,
                           VALUES(value, rewriter_notify_inserted(rewriter, unsqueeze)->outputs));
    Value *index = rewriter_emit_constant(rewriter, consumer, DT_INT64, 0, nullptr, &(int64_t){});
    Value *hidden = rewriter_emit_node(rewriter, consumer, OP_SequenceAt, nullptr, VALUES(sequence, index));
    node_add_control_edge(sequence->node, hidden->node);
    return hidden;
}

static bool hide_operand_shapes(Rewriter *rewriter, Node *node) {
    MATCH(!rewriter_is_opaque(rewriter, node) && !node->bodies &&
          schema_find(OP_SequenceAt, scope_get_opset(node->scope, "")));
    bool changed = false;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        Value *operand = node_get_operand(node, i);
        if (abstract_value_get(operand)->kind != TYPE_TENSOR || abstract_value_get(operand)->rank < 0)
            continue;
        node_set_operand(node, i, hide_shape(rewriter, node, operand));
        changed = true;
    }
    return changed;
}

bool failing_nodes_hide_shapes(Rewriter *rewriter) {
    MATCH(has_conditional_body(rewriter->graph));
    FailureSearch search = {.rewriter = rewriter, .analysis = rewriter->analysis, .is_final = true};
    search_scope(&search, rewriter->graph->root, RUNS_ALWAYS);
    edit_log_set_rule(rewriter->graph, "hide-shapes", false);
    bool changed = false;
    EACH (node, search.failing) changed |= hide_operand_shapes(rewriter, *node);
    return changed;
}

typedef struct {
    Value *value;
    ValueInfo info;
} SavedInfo;

void failing_nodes_record_types(const Rewriter *rewriter, Analysis *analysis, bool in_value_info) {
    VEC(SavedInfo) saved = {};
    for (size_t id = 0; id < rewriter->kept_count; id++) {
        Node *node = rewriter->is_kept[id] ? graph_find_node(rewriter->graph, (int64_t)id) : nullptr;
        for (uint32_t i = 0; node && i < node->output_count; i++)
            PUSH(analysis->arena, saved,
                 (SavedInfo){.value = &node->outputs[i], .info = node->outputs[i].info});
    }
    analysis_record_types(analysis, in_value_info);
    EACH (entry, saved) {
        ValueInfo info = entry->info;
        if (!info.in_value_info && !value_is_output(entry->value)) info.type = entry->value->info.type;
        value_set_info(entry->value, info);
    }
}
