// The slow path of validation: lists the violations of the whole graph and, if there are any, of its earlier
// state.
#include "analysis/validation/validation.h"

#include "analysis/analysis.h"
#include "ir/loops/loops.h"
#include "ir/order.h"
#include "ir/plan/plan.h"
#include "ir/verify.h"

typedef struct {
    Analysis *analysis;
    Violations violations;
    bool is_earlier_state;    // also list latent violations, which inlining a body would expose
    uint32_t *check_ordinals; // by scope id: the `root_ordinal` at which a function was last checked, or 0
    uint32_t root_ordinal;    // the ordinal of the node of the root that is being checked
} Collector;

static ElementType get_inferred_type(void *, const Value *value) {
    const AbstractValue *inferred = abstract_value_get(value);
    bool is_optional = inferred->kind == TYPE_OPTIONAL;
    if (is_optional) inferred = inferred->item;
    bool is_sequence = inferred && inferred->kind == TYPE_SEQUENCE;
    if (is_sequence && inferred->item && inferred->item->kind == TYPE_MAP)
        return (ElementType){.container = CONTAINER_MAP_SEQUENCE};
    if (is_sequence)
        return (ElementType){.container = is_optional ? CONTAINER_OPTIONAL_SEQUENCE : CONTAINER_SEQUENCE,
                             .dtype = inferred->item && inferred->item->kind == TYPE_TENSOR
                                          ? inferred->item->dtype
                                          : DT_UNDEFINED};
    if (!inferred || inferred->kind != TYPE_TENSOR || !inferred->dtype) return (ElementType){};
    return (ElementType){.container = is_optional ? CONTAINER_OPTIONAL_TENSOR : CONTAINER_TENSOR,
                         .dtype = inferred->dtype};
}

void validation_check_inferred_types(const Node *node, Violations *violations) {
    schema_check_types(node, get_inferred_type, nullptr, violations);
}

static void collect_scope_violations(Collector *collector, Scope *scope, int depth);

// A function stores the abstract values of its latest call, so it is checked again after each node of the
// root.
static void collect_node_violations(Collector *collector, const Node *node, int depth) {
    cancellation_check();
    schema_check_structure(node, &collector->violations);
    validation_check_inferred_types(node, &collector->violations);
    for (Scope *body = node->bodies; body; body = body->next_body)
        collect_scope_violations(collector, body, depth + 1);
    Scope *callee = node_get_callee(node);
    if (!callee || collector->check_ordinals[callee->id] == collector->root_ordinal ||
        depth > MAX_SCOPE_NESTING)
        return;
    if (collector->check_ordinals[callee->id] && collector->analysis->step_budget < 0) return;
    collector->check_ordinals[callee->id] = collector->root_ordinal;
    collect_scope_violations(collector, callee, depth + 1);
}

static void collect_scope_violations(Collector *collector, Scope *scope, int depth) {
    // The verifier checks kernels, whose operators do not depend on the opset.
    if (scope_is_kernel(scope) && !collector->is_earlier_state) return;
    Nodes members = scope_get_nodes(scope);
    EACH (member, members) collect_node_violations(collector, *member, depth);
}

static void collect_mismatch(Collector *collector, SizeMismatch *mismatch) {
    if (mismatch->node)
        schema_add_violation(&collector->violations, mismatch->node, "sizes", "%s", mismatch->message);
    mismatch->node = nullptr;
}

static Violations collect_violations(Graph *graph, bool is_earlier_state, Arena *arena) {
    Analysis *analysis = analysis_begin(graph, arena);
    Collector collector = {.analysis = analysis,
                           .violations = {.arena = arena},
                           .is_earlier_state = is_earlier_state,
                           .check_ordinals = NEW_ARRAY(arena, uint32_t, graph->scopes.count)};
    Nodes sorted = scope_get_sorted_nodes(graph->root, arena);
    EACH (node, sorted) {
        collector.root_ordinal++;
        analysis_infer_node(analysis, *node);
        collect_node_violations(&collector, *node, 0);
        collect_mismatch(&collector, &analysis->mismatch);
        if (is_earlier_state) collect_mismatch(&collector, &analysis->conditional_mismatch);
    }
    Scopes functions = graph_list_functions(graph, arena);
    collector.root_ordinal++;
    EACH (function, functions)
        if (!collector.check_ordinals[(*function)->id]) collect_scope_violations(&collector, *function, 0);
    return collector.violations;
}

// An `id` of 0 matches any node.
static Bytes make_violation_key(Arena *arena, uint32_t id, const char *requirement) {
    return bytes_from_string(arena_printf(arena, "%u %s", id, requirement));
}

// Returns whether the pass moved `node` or derived it from other nodes, whose violations it may have
// inherited.
static bool is_derived_node(const Delta *delta, const Node *node) {
    const NodeChange *change = delta_find_node(delta, node->id);
    if (!change) return false;
    if (change->before) return change->before->scope != change->after->scope;
    return change->origins.count || (node->scope->owner && is_derived_node(delta, node->scope->owner));
}

bool validation_check_changes(Graph *graph, const Delta *delta, Arena *scratch, Error *error) {
    // An execution graph is validated by the pass check-plan instead.
    if (plan_find_main(graph) || validation_screen_changes(graph, delta, scratch)) return true;
    Violations current = collect_violations(graph, false, scratch);
    if (!current.count) return true;
    Graph *earlier_graph = graph_new(scratch, graph->weights.store);
    TRY(delta_restore_before(graph, delta, earlier_graph, error));
    Violations earlier = collect_violations(earlier_graph, true, scratch);
    HashMap existing = hash_map_new(scratch);
    EACH (violation, earlier) {
        hash_map_get_or_add(&existing, make_violation_key(scratch, violation->node->id, violation->key))
            ->value = violation;
        hash_map_get_or_add(&existing, make_violation_key(scratch, 0, violation->key))->value = violation;
    }
    EACH (violation, current) {
        uint32_t id = is_derived_node(delta, violation->node) ? 0 : violation->node->id;
        if (hash_map_get(&existing, make_violation_key(scratch, id, violation->key))) continue;
        error_set(error, ERROR_UNPROCESSABLE, "%s", violation->message);
        return fail_at_node(violation->node, error);
    }
    return true;
}
