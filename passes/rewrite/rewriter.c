#include "rewrite/rewriter.h"

#include "ir/delta.h"
#include "ir/order.h"
#include "ops/op_table.h"
#include "rewrite/failing_nodes.h"
#include "rewrite/scan_ranks.h"
#include "rewrite/skip_remarks.h"

// Typical graphs converge in three or four iterations. The limits only stop rules that undo each other.
static constexpr int MAX_ITERATIONS = 64;
static constexpr int MAX_VISITS_PER_NODE = 64;

typedef struct {
    const Rule *rule;
    int64_t applied_count;
} ActiveRule;

// How the driver maintains the shape analysis.
typedef enum {
    ANALYSIS_MODE_NONE,
    ANALYSIS_MODE_REPEATED,  // repeated in each iteration, since the rules make it more precise
    ANALYSIS_MODE_PRESERVED, // run once, since the rules preserve it; later iterations visit only candidates
} AnalysisMode;

typedef struct {
    Rewriter rewriter;
    VEC(ActiveRule) active_rules;            // the rules that are not skipped
    VEC(ActiveRule *) rules_by_op[OP_COUNT]; // the active rules for each root operator
    AnalysisMode analysis_mode;
    Nodes candidates;      // with ANALYSIS_MODE_PRESERVED: the nodes outside functions that have a rule
    bool is_repeating;     // the candidates are being visited again
    int64_t initial_bytes; // the estimated export size before the first iteration
    int64_t remaining_visit_count; // visits left in this iteration
} Driver;

static bool is_op_listed(const Attr *names, OpCode code) {
    for (size_t i = 0; names && i < names->count; i++)
        if (string_equal(names->strings[i].data, schema_get_signature(code)->name)) return true;
    return false;
}

static const bool *read_restricted_ops(const PassRun *run) {
    const Attrs *marks = run->graph->root->output->annotations;
    const Attr *supported = attrs_find_list(marks, ANNOTATION_TARGET_SUPPORTED, ATTR_STRING),
               *unsupported = attrs_find_list(marks, ANNOTATION_TARGET_UNSUPPORTED, ATTR_STRING);
    if (!supported && !unsupported) return nullptr;
    bool *is_restricted = NEW_ARRAY(run->arena, bool, OP_COUNT);
    for (OpCode code = OP_PartitionedCall + 1; code < OP_COUNT; code++)
        is_restricted[code] =
            is_op_listed(unsupported, code) || (supported && !is_op_listed(supported, code));
    return is_restricted;
}

bool rewriter_can_create_op(const Rewriter *rewriter, OpCode code) {
    return !rewriter->is_restricted_op || !rewriter->is_restricted_op[code];
}

static bool is_rule_allowed(const Rewriter *rewriter, const Rule *rule) {
    for (const OpCode *op = rule->created_ops; op && *op; op++) MATCH(rewriter_can_create_op(rewriter, *op));
    return !skip_remarks_is_rule_skipped(rewriter->run, rule->name);
}

static void activate_rules(Driver *driver, const Rule *const *rules) {
    PassRun *run = driver->rewriter.run;
    for (; *rules; rules++)
        if (is_rule_allowed(&driver->rewriter, *rules))
            PUSH(run->arena, driver->active_rules, (ActiveRule){.rule = *rules});
    EACH (active, driver->active_rules) {
        for (const OpCode *op = active->rule->ops; op && *op; op++)
            PUSH(run->arena, driver->rules_by_op[*op], active);
        for (OpCode op = 0; !active->rule->ops && op < OP_COUNT; op++)
            PUSH(run->arena, driver->rules_by_op[op], active);
    }
}

// Infers the outputs of `node`. Nothing may be folded through an opaque node, so its constant values are
// dropped.
static void infer_node_outputs(Analysis *analysis, Node *node, bool is_opaque) {
    if (node_get_opcode(node) != OP_Const || !node->outputs->pass_data) analysis_infer_node(analysis, node);
    for (uint32_t i = 0; i < node->output_count && is_opaque; i++) {
        AbstractValue shape =
            abstract_value_widen(analysis, abstract_value_get(&node->outputs[i]), UINT32_MAX);
        node->outputs[i].pass_data = CLONE(analysis->arena, &shape, 1);
    }
}

static void apply_rules(Driver *driver, Node *node) {
    cancellation_check();
    Rewriter *rewriter = &driver->rewriter;
    if (!node->scope || rewriter->is_aborted) return;
    rewriter->is_aborted = --driver->remaining_visit_count <= 0;
    bool is_opaque = rewriter_is_opaque(rewriter, node);
    if (rewriter->analysis && !driver->is_repeating) infer_node_outputs(rewriter->analysis, node, is_opaque);
    if (driver->analysis_mode == ANALYSIS_MODE_PRESERVED &&
        driver->rules_by_op[node_get_opcode(node)].count &&
        scope_get_top_level(node->scope) == rewriter->graph->root)
        PUSH(rewriter->arena, driver->candidates, node);
    EACH (entry, driver->rules_by_op[node_get_opcode(node)]) {
        const Rule *rule = rewriter->rule = (*entry)->rule;
        bool is_restricted = is_opaque || (rule->ops && rewriter->analysis && !op_get_info(node)->infer);
        if (is_restricted && !rule->accepts_all_nodes) continue;
        edit_log_set_rule(rewriter->graph, rule->name, false);
        if (!rule->apply(rewriter, node)) continue;
        (*entry)->applied_count++;
        driver->rewriter.needs_iteration = true;
        if (node->scope) rewriter_enqueue_node(rewriter, node);
        break;
    }
    arena_clear(rewriter->scratch);
}

// Visits `node`, and then the worklist until it is empty. The nodes that a visit adds are taken in insertion
// order, and before older entries. So a node reaches its fixed point before any dependent node is first
// visited, which the rules that cache earlier nodes rely on.
static void process_worklist(Driver *driver, Node *node) {
    Nodes *worklist = &driver->rewriter.worklist;
    rewriter_enqueue_node(&driver->rewriter, node);
    while (worklist->count) {
        Node *next = POP(*worklist);
        size_t low = worklist->count;
        apply_rules(driver, next);
        for (size_t high = worklist->count; low + 1 < high; low++) {
            Node *swapped = worklist->items[--high];
            worklist->items[high] = worklist->items[low];
            worklist->items[low] = swapped;
        }
    }
}

static void rewrite_scope(Driver *driver, Scope *scope) {
    Rewriter *rewriter = &driver->rewriter;
    Nodes sorted = scope_get_sorted_nodes(scope, rewriter->arena);
    // Constants are inferred first, for the rules that inspect the later siblings of a node.
    if (driver->analysis_mode == ANALYSIS_MODE_REPEATED)
        EACH (entry, sorted)
            if (node_get_opcode(*entry) == OP_Const)
                infer_node_outputs(rewriter->analysis, *entry, rewriter_is_opaque(rewriter, *entry));
    // The body was inferred with its owner. Clearing its abstract values lets a pattern tell which nodes this
    // iteration has visited.
    if (driver->analysis_mode == ANALYSIS_MODE_PRESERVED && scope->owner)
        EACH (entry, sorted)
            if (node_is_operation(*entry) && (*entry)->output_count) (*entry)->outputs->pass_data = nullptr;
    EACH (entry, sorted) {
        Node *node = *entry;
        process_worklist(driver, node);
        if (!node->scope || !node->bodies || attrs_find(node->annotations, ANNOTATION_PINNED) ||
            node_is_fused(node))
            continue;
        for (Scope *body = node->bodies; body; body = body->next_body) rewrite_scope(driver, body);
    }
}

static int64_t estimate_graph_bytes(const Graph *graph) {
    int64_t total = 0;
    EACH (node, graph->nodes) total += *node ? rewrite_estimate_node_bytes(*node) : 0;
    return total;
}

static void begin_iteration(Driver *driver) {
    Rewriter *rewriter = &driver->rewriter;
    arena_clear(rewriter->arena);
    rewriter->worklist = rewriter->erase_worklist = (Nodes){};
    rewriter->expressions = rewriter->shape_values = rewriter->shape_sources = rewriter->function_sizes =
        hash_map_new(rewriter->arena);
    rewriter->effects = (EffectCache){.scopes = hash_map_new(rewriter->arena)};
    if (driver->analysis_mode == ANALYSIS_MODE_NONE) return;
    int64_t bytes =
        driver->analysis_mode == ANALYSIS_MODE_REPEATED ? estimate_graph_bytes(rewriter->graph) : 0;
    if (!rewriter->analysis) driver->initial_bytes = bytes;
    rewriter->saved_bytes = driver->initial_bytes - bytes;
    rewriter->analysis = pass_begin_analysis(rewriter->run, rewriter->arena);
}

static void revisit_candidates(Driver *driver) {
    Nodes candidates = driver->candidates;
    driver->candidates = (Nodes){};
    driver->is_repeating = true;
    EACH (node, candidates) process_worklist(driver, *node);
    driver->is_repeating = false;
}

static void apply_graph_rules(Driver *driver) {
    Rewriter *rewriter = &driver->rewriter;
    EACH (active, driver->active_rules) {
        if (!active->rule->apply_to_graph) continue;
        edit_log_set_rule(rewriter->graph, active->rule->name, false);
        rewriter->needs_iteration |= active->rule->apply_to_graph(rewriter);
    }
}

static void run_iteration(Driver *driver) {
    Rewriter *rewriter = &driver->rewriter;
    rewriter->needs_iteration = false;
    driver->remaining_visit_count = MAX_VISITS_PER_NODE * (int64_t)rewriter->graph->node_count + MAX_NODES;
    if (driver->analysis_mode == ANALYSIS_MODE_PRESERVED && rewriter->iteration_count) {
        revisit_candidates(driver);
    } else {
        begin_iteration(driver);
        rewrite_scope(driver, rewriter->graph->root);
    }
    apply_graph_rules(driver);
    Scopes functions = graph_list_functions(rewriter->graph, rewriter->arena);
    EACH (function, functions) {
        // Shapes inferred for one call must not be used to rewrite the body that all calls share.
        if (rewriter->analysis) analysis_clear_scope(rewriter->analysis, *function);
        rewrite_scope(driver, *function);
    }
    if (driver->analysis_mode == ANALYSIS_MODE_REPEATED && rewriter->iteration_count &&
        !rewriter->needs_iteration)
        rewriter->needs_iteration = failing_nodes_hide_shapes(rewriter);
}

void rewriter_keep_node(Rewriter *rewriter, const Node *node) {
    if (!rewriter->is_kept) {
        rewriter->kept_count = rewriter->graph->nodes.count;
        rewriter->is_kept = NEW_ARRAY(rewriter->run->arena, bool, rewriter->kept_count);
    }
    // Erasing an enclosing node would erase the kept node too.
    for (; node && !rewriter->is_kept[node->id]; node = node->scope->owner)
        rewriter->is_kept[node->id] = true;
}

static void protect_kept_nodes(Rewriter *rewriter) {
    Nodes kept = pass_get_nodes(rewriter->run, "keep");
    EACH (node, kept) rewriter_keep_node(rewriter, *node);
}

Rewriter rewriter_new(PassRun *run) {
    Arena *arena = arena_new_child(run->arena);
    Rewriter rewriter = {.run = run,
                         .graph = run->graph,
                         .arena = arena,
                         .scratch = arena_new_child(run->arena),
                         .effects = {.scopes = hash_map_new(arena)},
                         .is_restricted_op = read_restricted_ops(run),
                         .parsed_rules = hash_map_new(run->arena),
                         .key = buffer_new(run->arena)};
    protect_kept_nodes(&rewriter);
    return rewriter;
}

// Protects the failing nodes, if the active rules can make a runtime's shape inference more precise.
static void protect_failing_nodes(Driver *driver) {
    bool refines_shapes = driver->analysis_mode == ANALYSIS_MODE_REPEATED, inlines_constant_ifs = false;
    EACH (active, driver->active_rules) {
        refines_shapes |= active->rule->exposes_constants;
        inlines_constant_ifs |= active->rule->inlines_constant_ifs;
    }
    if (refines_shapes) failing_nodes_protect(&driver->rewriter, inlines_constant_ifs);
}

static const Rewriter *run_driver(PassRun *run, const Rule *const *rules, AnalysisMode analysis_mode) {
    Driver *driver = NEW(run->arena, Driver);
    driver->analysis_mode = analysis_mode;
    driver->rewriter = rewriter_new(run);
    activate_rules(driver, rules);
    protect_failing_nodes(driver);
    // The stat exists from the start, since a rule that applies to the whole graph counts its own changes.
    json_t *rule_counts = json_own(run->arena, json_object());
    json_set_field(run->stats, "rules", json_incref(rule_counts));
    do run_iteration(driver);
    while (driver->rewriter.needs_iteration && !driver->rewriter.is_aborted &&
           ++driver->rewriter.iteration_count < MAX_ITERATIONS);
    if (driver->rewriter.iteration_count) scan_ranks_declare(run, driver->rewriter.analysis);
    skip_remarks_emit(run);
    EACH (active, driver->active_rules)
        if (active->applied_count)
            json_set_field(rule_counts, active->rule->name,
                           json_integer(active->applied_count +
                                        json_integer_value(json_get_field(rule_counts, active->rule->name))));
    if (driver->rewriter.needs_iteration) pass_set_stat(run, "unsettled", 1);
    return &driver->rewriter;
}

bool rewriter_run_rules(PassRun *run, const Rule *const *rules) {
    return run_driver(run, rules, ANALYSIS_MODE_NONE);
}

bool rewriter_run_rules_with_analysis(PassRun *run, const Rule *const *rules) {
    const Rewriter *rewriter = run_driver(run, rules, ANALYSIS_MODE_REPEATED);
    edit_log_set_rule(run->graph, "infer-shapes", true);
    if (!rewriter->needs_iteration && !skip_remarks_is_rule_skipped(run, "infer-shapes"))
        failing_nodes_record_types(rewriter, rewriter->analysis, false);
    return true;
}

bool rewriter_run_to_fixed_point(PassRun *run, const Rule *const *rules) {
    return !run_driver(run, rules, ANALYSIS_MODE_PRESERVED)->needs_iteration;
}

bool rewriter_defer_to_second_iteration(Rewriter *rewriter) {
    rewriter->needs_iteration |= !rewriter->iteration_count;
    return rewriter->iteration_count;
}
