// unfold: turns each fused graph into one kernel, in which most tensors no longer pass through memory.
//
// A fused graph whose kernels cannot share axes is split, and each part is unfolded. The cost is linear.
#include "analysis/estimates.h"
#include "rewrite/inline.h"
#include "rewrite/outline.h"
#include "transforms/fuse/merge_kernels.h"

typedef struct {
    PassRun *run;           // receives remarks and statistics
    KernelMerger merger;    // merges each nest
    Arena *analysis_arena;  // cleared before each analysis
    int64_t unfolded_count; // fused graphs that were unfolded
    int64_t split_count;    // those of them that were split first
} Unfolder;

static void set_traffic_stat(PassRun *run, const char *name, const char *suffix, double amount) {
    pass_set_stat(run, arena_printf(run->arena, "%s_%s", name, suffix), (int64_t)MIN(amount, 0x1p62));
}

// Reports the memory traffic in statistics that end in `suffix`. Each kernel counts once, even in a loop or a
// function.
static bool measure_traffic(Unfolder *unfolder, const char *suffix) {
    PassRun *run = unfolder->run;
    double counts[2] = {}, bytes[2] = {}, unknown_count = 0;
    arena_clear(unfolder->analysis_arena);
    Analysis *analysis = pass_begin_analysis(run, unfolder->analysis_arena);
    const Estimates *estimates = estimates_analyse_graph(analysis);
    TRY(analysis_check_kernel_types(analysis->mismatched_kernel, run->error));
    EACH (entry, run->graph->nodes) {
        cancellation_check();
        const Node *node = *entry;
        if (!node || !scope_is_kernel(node->scope) || loops_is_buffer(node)) continue;
        bool is_store = node_get_opcode(node) == PB_Store;
        if (!is_store && !loops_is_load(node)) continue;
        const Value *buffer = is_store ? node->outputs->uses->user->outputs : node_get_operand(node, 0);
        double element_count = estimates_get_element_count(estimates, node->outputs);
        unknown_count += element_count < 0;
        counts[is_store]++;
        bytes[is_store] += MAX(element_count, 0) * dtype_get_bit_width(buffer->info.type->dtype) / 8;
    }
    set_traffic_stat(run, "loads", suffix, counts[0]);
    set_traffic_stat(run, "stores", suffix, counts[1]);
    set_traffic_stat(run, "bytes_loaded", suffix, bytes[0]);
    set_traffic_stat(run, "bytes_stored", suffix, bytes[1]);
    if (unknown_count) set_traffic_stat(run, "unknown_size_accesses", suffix, unknown_count);
    return true;
}

static void split_fused_graph(Unfolder *unfolder, Node *fused, const CommonAxes *common) {
    Rewriter *rewriter = &unfolder->merger.rewriter;
    pass_emit_remark(unfolder->run, fused, "the fused graph was split into %zu kernels, since %s",
                     common->nests.count, common->split_reason);
    edit_log_set_rule(unfolder->run->graph, "split", false);
    inline_fused_body(rewriter, fused);
    EACH (nest, common->nests) {
        if (nest->kernel_count < 2) continue;
        Node *part = outline_nodes(nest->members, PB_FusedGraph, nullptr, rewriter->scratch);
        edit_log_add_origin(part, fused);
        kernel_merger_merge_nest(&unfolder->merger, part, common, nest);
    }
    unfolder->split_count++;
}

// Merging renumbers the axes and drops the attributes of the kernels' bodies.
static bool check_mergeable(const Node *fused, Error *error) {
    Nodes kernels = scope_get_nodes(fused->bodies);
    EACH (kernel, kernels) {
        if (!(*kernel)->bodies) continue;
        Nodes members = scope_get_nodes((*kernel)->bodies);
        bool is_mergeable = !attrs_find((*kernel)->bodies->info->attrs, "equal_sizes");
        EACH (member, members) is_mergeable &= node_get_opcode(*member) != PB_Reduce;
        if (!is_mergeable)
            return fail(error, ERROR_UNPROCESSABLE,
                        "the kernel \"%.200s\" has a Reduce or \"equal_sizes\", so it cannot be merged",
                        node_get_label(*kernel));
    }
    return true;
}

static void unfold_fused_graph(Unfolder *unfolder, Node *fused) {
    Rewriter *rewriter = &unfolder->merger.rewriter;
    CommonAxes common;
    Error failure;
    arena_clear(rewriter->scratch);
    if (rewriter_is_protected(rewriter, fused)) return;
    if (!check_mergeable(fused, &failure) ||
        !common_axes_choose_nests(unfolder->merger.loops, fused->bodies, rewriter->scratch, &common,
                                  &failure)) {
        pass_emit_remark(unfolder->run, fused, "%s", failure.message);
        return;
    }
    if (common.nests.count == 1)
        kernel_merger_merge_nest(&unfolder->merger, fused, &common, common.nests.items);
    else
        split_fused_graph(unfolder, fused, &common);
    unfolder->unfolded_count++;
}

static bool run_unfold(PassRun *run) {
    Unfolder unfolder = {.run = run,
                         .merger = {.rewriter = rewriter_new(run), .loops = loops_new_context(run->arena)},
                         .analysis_arena = arena_new_child(run->arena)};
    TRY(measure_traffic(&unfolder, "before"));
    for (size_t id = 1, end = run->graph->nodes.count; id < end; id++) {
        cancellation_check();
        Node *node = run->graph->nodes.items[id];
        if (node && node_get_opcode(node) == PB_FusedGraph) unfold_fused_graph(&unfolder, node);
    }
    TRY(measure_traffic(&unfolder, "after"));
    pass_set_stat(run, "unfolded", unfolder.unfolded_count);
    pass_set_stat(run, "split", unfolder.split_count);
    pass_set_stat(run, "loads_merged", unfolder.merger.merged_load_count);
    pass_set_stat(run, "loads_bypassed", unfolder.merger.bypassed_load_count);
    pass_set_stat(run, "assumed_batch", ESTIMATED_BATCH_SIZE);
    pass_set_stat(run, "assumed_size", ESTIMATED_AXIS_SIZE);
    return true;
}

const Pass unfold_pass = {.name = "unfold",
                          .summary = "Turns each fused graph into one kernel, with fewer loads and stores.",
                          .params = (const Param[]){KEEP_PARAM, {}},
                          .run = run_unfold,
                          .is_exact = true,
                          .analyses = ANALYSIS_SHAPES};
