// partition: wraps the nodes that an accelerator supports in the minimum number of PartitionedCalls, each
// within the limits. With parameter "devices" it makes pipeline stages instead: see by_devices.h.
//
// A control-flow node that does not fit in a partition stays outside, and its bodies are partitioned
// recursively. A function call or an existing partition that does not fit is inlined first. The cost is
// linear.
#include "ir/order.h"
#include "manager/measurements.h"
#include "rewrite/dead_code.h"
#include "rewrite/graphengine.h"
#include "rewrite/inline.h"
#include "rewrite/outline.h"
#include "transforms/partition/by_devices.h"
#include "transforms/partition/by_limits.h"
#include "transforms/partition/stages.h"
#include "transforms/partition/support.h"

typedef struct {
    PassRun *run;          // the parameters, remarks and error
    Rewriter rewriter;     // inlines calls
    Support *support;      // the supported and unsupported operators
    Limits limits;         // parameter "limits"
    Analysis *analysis;    // the latest analysis of the graph
    Arena *analysis_arena; // holds `analysis`; cleared before each analysis
    bool has_inlined;      // a function call was inlined
} Partitioner;

static bool is_label_node(const Node *node) {
    const char *op = node->op->name;
    return node_get_opcode(node) == OP_Unknown &&
           (string_equal(op, "LabelSet") || string_equal(op, "LabelGotoEx") ||
            string_equal(op, "LabelSwitchByIndex"));
}

// GraphEngine marks where a body starts and ends with labels, which must stay visible to its scheduler.
static bool is_boundary_label(const Node *node) {
    MATCH(is_label_node(node));
    bool has_operation_before = false, has_operation_after = false;
    for (uint32_t i = 0; i < node->input_count; i++) {
        const Value *value = node->inputs[i].value;
        has_operation_before |= value && limits_counts_node(value->node) && !is_label_node(value->node);
    }
    for (uint32_t i = 0; i <= node->output_count; i++) {
        const Value *value = i < node->output_count ? &node->outputs[i] : node->control;
        if (value)
            EACH_USE (use, value)
                has_operation_after |= limits_counts_node(use->user) && !is_label_node(use->user);
    }
    return !has_operation_before || !has_operation_after;
}

static bool is_node_supported(const Partitioner *partitioner, const Node *node);

static bool is_scope_supported(const Partitioner *partitioner, Scope *scope) {
    cancellation_check();
    Nodes members = scope_get_nodes(scope);
    EACH (node, members)
        MATCH(!limits_counts_node(*node) || node_is_memory_access(*node) || is_boundary_label(*node) ||
              is_node_supported(partitioner, *node));
    return true;
}

static bool is_node_supported(const Partitioner *partitioner, const Node *node) {
    SupportStatus status = support_classify_node(partitioner->support, node);
    MATCH(status != SUPPORT_REJECTED);
    for (Scope *body = node->bodies; body; body = body->next_body)
        MATCH(is_scope_supported(partitioner, body));
    return status == SUPPORT_ACCEPTED || !node_get_callee(node) ||
           is_scope_supported(partitioner, node_get_callee(node));
}

static bool fits_in_partition(const Partitioner *partitioner, Node *node) {
    return is_node_supported(partitioner, node) &&
           !limits_find_exceeded(partitioner->analysis, &partitioner->limits, node, &(double){});
}

static void analyse_graph(Partitioner *partitioner) {
    arena_clear(partitioner->analysis_arena);
    partitioner->analysis = pass_begin_analysis(partitioner->run, partitioner->analysis_arena);
    limits_analyse_graph(&partitioner->limits, partitioner->analysis);
}

static bool can_inline_call(const Partitioner *partitioner, const Node *node) {
    return node_get_opcode(node) == OP_Call &&
           support_classify_node(partitioner->support, node) == SUPPORT_UNLISTED &&
           !rewriter_is_protected(&partitioner->rewriter, node) &&
           !splice_get_failure_reason(node, partitioner->analysis_arena);
}

// A function's abstract values are those of its latest call, so each call is analysed again before the check.
static bool must_inline_call(Partitioner *partitioner, Node *call) {
    MATCH(can_inline_call(partitioner, call));
    analysis_infer_node(partitioner->analysis, call);
    return !fits_in_partition(partitioner, call);
}

// Inlines the calls under `root` that do not fit in a partition, and returns whether there were any. Nested
// calls are left for the next iteration, when their abstract values are known.
static bool inline_ineligible_calls(Partitioner *partitioner, Scope *root) {
    Scopes tree = scope_list_subtree(root, partitioner->analysis_arena);
    Nodes calls = {};
    EACH (scope, tree) {
        EACH (node, (*scope)->members) {
            cancellation_check();
            if (must_inline_call(partitioner, *node)) PUSH(partitioner->analysis_arena, calls, *node);
        }
    }
    EACH (call, calls) inline_call(&partitioner->rewriter, *call);
    partitioner->has_inlined |= calls.count > 0;
    return calls.count;
}

static void partition_scope(Partitioner *partitioner, Scope *scope);

// The new partitions replace `call` instead of nesting in it.
static void split_call(Partitioner *partitioner, Node *call) {
    if (fits_in_partition(partitioner, call)) return;
    partition_scope(partitioner, call->bodies);
    inline_call(&partitioner->rewriter, call);
}

// Returns whether `node` can go into a partition, and emits a remark for an exclusion that the user did not
// request.
static bool check_eligibility(Partitioner *partitioner, Node *node) {
    double cost;
    if (!limits_counts_node(node) || is_boundary_label(node) || node_is_partition(node)) return false;
    if (attrs_find(node->annotations, ANNOTATION_PINNED)) {
        pass_emit_remark(
            partitioner->run, node,
            "the node is not partitioned: it has the mark \"pinned\", since the file refers to it by name");
        return false;
    }
    // must_inline_call() has already checked this call with its own shapes.
    if (can_inline_call(partitioner, node)) return true;
    bool is_supported = is_node_supported(partitioner, node);
    const Limit *limit = is_supported
                             ? limits_find_exceeded(partitioner->analysis, &partitioner->limits, node, &cost)
                             : nullptr;
    if (limit && (!node->bodies || node_is_fused(node)))
        limits_report_exceeded(partitioner->run, node, limit, cost);
    if (!is_supported && node_get_opcode(node) == OP_Call &&
        support_classify_node(partitioner->support, node) == SUPPORT_UNLISTED)
        pass_emit_remark(partitioner->run, node,
                         "the callee contains unsupported nodes, and cannot be inlined: %s",
                         splice_get_failure_reason(node, partitioner->analysis_arena));
    return is_supported && !limit;
}

static size_t count_operations(const Partitioner *partitioner, Nodes group) {
    double count = 0;
    EACH (node, group)
        count += limits_compute_node_cost(partitioner->analysis, &(Limit){.kind = LIMIT_NODES}, *node);
    return (size_t)count;
}

static NodeGroups choose_groups(Partitioner *partitioner, Nodes sorted, Arena *arena) {
    NodeGroups groups = grouping_group_eligible_nodes(sorted, arena), parts = {}, kept = {};
    EACH (group, groups)
        partition_split_by_limits(*group, partitioner->analysis, &partitioner->limits, &parts, arena);
    size_t min_node_count = (size_t)pass_get_integer(partitioner->run, "min_nodes");
    EACH (part, parts) {
        if (min_node_count > 1 && count_operations(partitioner, *part) < min_node_count) {
            pass_emit_remark(
                partitioner->run, part->items[0],
                "the partition that starts here would have %zu nodes, but parameter \"min_nodes\" is %zu",
                count_operations(partitioner, *part), min_node_count);
            continue;
        }
        PUSH(arena, kept, *part);
    }
    return kept;
}

static void process_outside_node(Partitioner *partitioner, Node *node) {
    Arena *arena = partitioner->run->graph->arena;
    if (node_is_partition(node)) {
        split_call(partitioner, node);
        return;
    }
    const Attrs *annotations = attrs_remove(
        arena, attrs_remove(arena, node->annotations, ANNOTATION_SCOPE_ID), ANNOTATION_PARTITION);
    if (annotations != node->annotations) node_set_annotations(node, annotations);
    if (grouping_get_member(node)->is_eligible || node_is_fused(node) ||
        attrs_find(node->annotations, ANNOTATION_PINNED))
        return;
    for (Scope *body = node->bodies; body; body = body->next_body) partition_scope(partitioner, body);
}

static void partition_scope(Partitioner *partitioner, Scope *scope) {
    Arena *arena = partitioner->run->arena, *scratch = partitioner->rewriter.scratch;
    Nodes sorted = scope_get_sorted_nodes(scope, arena);
    GroupMember *members = NEW_ARRAY(arena, GroupMember, sorted.count);
    for (size_t i = 0; i < sorted.count; i++) {
        cancellation_check();
        sorted.items[i]->pass_data = &members[i];
        members[i].is_eligible = check_eligibility(partitioner, sorted.items[i]);
    }
    NodeGroups groups = choose_groups(partitioner, sorted, arena);
    EACH (group, groups) {
        cancellation_check();
        outline_nodes(*group, OP_PartitionedCall, partitioner->analysis, scratch);
        arena_clear(scratch);
    }
    EACH (node, sorted)
        if ((*node)->scope == scope) process_outside_node(partitioner, *node);
}

static bool crosses_partition_boundary(const Value *value) {
    MATCH(limits_counts_node(value->node));
    EACH_USE (use, value)
        if (node_get_opcode(use->user) != OP_NetOutput &&
            (node_is_partition(value->node) || node_is_partition(use->user)))
            return true;
    return false;
}

static void report_stats(PassRun *run, const Estimates *estimates) {
    int64_t partition_count = 0, outside_count = 0, unknown_count = 0;
    double bytes = 0;
    EACH (entry, run->graph->nodes) {
        cancellation_check();
        const Node *node = *entry, *owner = node ? node->scope->owner : nullptr;
        if (!node || !limits_counts_node(node) || scope_get_top_level(node->scope) != run->graph->root)
            continue;
        while (owner && !node_is_partition(owner)) owner = owner->scope->owner;
        if (owner) continue;
        *(node_is_partition(node) ? &partition_count : &outside_count) += 1;
        for (uint32_t i = 0; i < node->output_count; i++) {
            double size = crosses_partition_boundary(&node->outputs[i])
                              ? estimates_get_bytes(estimates, &node->outputs[i])
                              : 0;
            bytes += MAX(size, 0);
            unknown_count += size < 0;
        }
    }
    pass_set_stat(run, "partitions", partition_count);
    pass_set_stat(run, "nodes_outside", outside_count);
    pass_set_stat(run, "cut_bytes", (int64_t)MIN(bytes, 0x1p62));
    if (unknown_count) pass_set_stat(run, "cut_unknown_tensors", unknown_count);
}

static bool check_params(PassRun *run, Nodes calls) {
    HashMap sizes = hash_map_new(run->arena);
    if (json_get_field(run->params, "scope") && !calls.count)
        return fail(run->error, ERROR_UNPROCESSABLE, "parameter \"scope\" selects no call");
    EACH (call, calls)
        if (node_get_opcode(*call) != OP_PartitionedCall ||
            scope_get_top_level((*call)->scope) != run->graph->root)
            return fail(
                run->error, ERROR_UNPROCESSABLE,
                "parameter \"scope\" selects \"%.200s\", which is not a PartitionedCall outside functions",
                node_get_label(*call));
    EACH (node, run->graph->nodes) TRY(!*node || inline_check_expansion(*node, &sizes, run->error));
    return true;
}

static bool make_stages(PassRun *run) {
    const Estimates *estimates;
    TRY(graphengine_canonicalize(run));
    edit_log_set_rule(run->graph, "stage", false);
    TRY(partition_split_by_devices(run, &estimates));
    report_stats(run, estimates);
    return true;
}

static bool run_partition(PassRun *run) {
    if (json_get_field(run->params, "devices")) return make_stages(run);
    Partitioner partitioner = {
        .run = run, .rewriter = rewriter_new(run), .analysis_arena = arena_new_child(run->arena)};
    Nodes calls = pass_get_nodes(run, "scope");
    TRY(check_params(run, calls) && limits_read_params(run, &partitioner.limits) &&
        support_read_params(run, &partitioner.support));
    TRY(graphengine_canonicalize(run));
    edit_log_set_rule(run->graph, "partition", false);
    for (bool has_changed = true; has_changed;) {
        analyse_graph(&partitioner);
        has_changed = !calls.count && inline_ineligible_calls(&partitioner, run->graph->root);
        EACH (call, calls) has_changed |= inline_ineligible_calls(&partitioner, (*call)->bodies);
    }
    if (partitioner.has_inlined) dce_remove_uncalled_functions(run->graph, run->arena);
    int64_t unknown_count = estimates_get_total_cost(partitioner.limits.estimates).unknown_flops_nodes;
    if (unknown_count && limits_include_kind(&partitioner.limits, LIMIT_FLOPS))
        pass_set_stat(run, "flops_unknown_nodes", unknown_count);
    if (!calls.count) partition_scope(&partitioner, run->graph->root);
    EACH (call, calls)
        if ((*call)->scope) split_call(&partitioner, *call);
    report_stats(run, partitioner.limits.estimates);
    return true;
}

static unsigned get_measurement_needs(const json_t *params) {
    bool uses_times = string_equal(json_get_string(json_get_field(params, "balance")), "time") ||
                      json_get_field(json_get_field(params, "limits"), "duration_us");
    return uses_times ? MEASURE_DURATIONS : 0;
}

const Pass partition_pass = {
    .name = "partition",
    .summary = "Wraps the nodes that an accelerator supports in the minimum number of calls, each within the "
               "limits.",
    .params =
        (const Param[]){
            {.name = "unsupported",
             .kind = PARAM_LIST,
             .summary =
                 "Operators to exclude from partitions: names, or objects with op, domain, dtype, rank, "
                 "operand_dtype, attrs, static."},
            {.name = "supported",
             .kind = PARAM_LIST,
             .summary = "The only operators to include in partitions, in the format of `unsupported`."},
            {.name = "unsupported_nodes",
             .kind = PARAM_NODES,
             .summary = "Nodes to exclude from partitions."},
            {.name = "limits",
             .kind = PARAM_OBJECT,
             .summary = "Upper bounds for each partition: nodes, weight_bytes, flops, activation_bytes, "
                        "duration_us, attr:KEY."},
            {.name = "min_nodes",
             .kind = PARAM_INTEGER,
             .summary = "The minimum number of nodes in a partition.",
             .default_value = "1",
             .min = 1,
             .max = MAX_NODES},
            {.name = "scope",
             .kind = PARAM_NODES,
             .summary = "Existing calls to partition further, instead of the root."},
            {.name = "devices",
             .kind = PARAM_INTEGER,
             .summary = "Makes this many balanced pipeline stages, instead of partitions for an accelerator.",
             .min = 2,
             .max = MAX_STAGES},
            {.name = "balance",
             .kind = PARAM_STRING,
             .summary = "With `devices`, the cost whose largest value is minimised; by default weight_bytes.",
             .choices = STRINGS("weight_bytes", "flops", "time")},
            {}},
    .run = run_partition,
    .is_exact = true,
    .get_measurement_needs = get_measurement_needs,
    .check_params = partition_check_device_params,
    .analyses = ANALYSIS_SHAPES};
