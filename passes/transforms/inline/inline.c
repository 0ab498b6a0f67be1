// inline: replaces PartitionedCalls and function calls by the nodes that they execute.
//
// Control edges into a call move to every root of its body, and those out of it to every sink, through a NoOp
// on each side where that saves edges. Kernels are inlined only on request. Linear in the size of the result.
#include "rewrite/inline.h"

#include "ir/loops/loops.h"
#include "ir/order.h"
#include "rewrite/constant_copies.h"
#include "rewrite/dead_code.h"

static Nodes collect_calls(Nodes nodes, Arena *arena) {
    Nodes pending = {}, calls = {};
    EACH (node, nodes) PUSH(arena, pending, *node);
    for (size_t i = 0; i < pending.count; i++) {
        Node *node = pending.items[i];
        if (inline_is_call(node)) PUSH(arena, calls, node);
        // The body of a PartitionedCall is searched after it has been inlined.
        for (Scope *body = inline_is_call(node) ? nullptr : node->bodies; body; body = body->next_body)
            scope_append_nodes(arena, &pending, body);
    }
    return calls;
}

static bool collect_selected_calls(PassRun *run, Nodes *calls) {
    Nodes selected = pass_get_nodes(run, "nodes");
    EACH (node, selected)
        if (inline_is_call(*node) || node_is_fused(*node)) PUSH(run->arena, *calls, *node);
    return calls->count ||
           fail(run->error, ERROR_UNPROCESSABLE, "\"nodes\" selects no call, kernel or fused graph");
}

static bool run_inline(PassRun *run) {
    Rewriter rewriter = rewriter_new(run);
    HashMap sizes = hash_map_new(run->arena);
    LoopContext *loops = loops_new_context(run->arena);
    bool inlines_all = !json_get_field(run->params, "nodes");
    Nodes calls = inlines_all ? collect_calls(scope_get_nodes(run->graph->root), run->arena) : (Nodes){};
    int64_t inlined_count = 0;
    TRY(inlines_all || collect_selected_calls(run, &calls));
    edit_log_set_rule(run->graph, "inline", false);
    for (size_t i = 0; i < calls.count; i++, arena_clear(rewriter.scratch)) {
        Node *call = calls.items[i];
        cancellation_check();
        if (!call->scope) continue;
        TRY(inline_check_expansion(call, &sizes, run->error));
        if (!inline_is_legal(&rewriter, call)) continue;
        inlined_count++;
        if (node_is_fused(call)) {
            TRY(inline_decomposed_kernel(&rewriter, loops, loops_get_outermost_fused_node(call)));
            continue;
        }
        Nodes inner = collect_calls(inline_call(&rewriter, call), rewriter.scratch);
        EACH (node, inner)
            if (inlines_all) PUSH(run->arena, calls, *node);
    }
    constant_copies_merge(&rewriter);
    dce_remove_uncalled_functions(run->graph, run->arena);
    pass_set_stat(run, "inlined", inlined_count);
    return true;
}

const Pass inline_pass = {
    .name = "inline",
    .summary = "Replaces calls of partitions and functions by the nodes of the callees.",
    .params =
        (const Param[]){
            {.name = "nodes",
             .kind = PARAM_NODES,
             .summary = "The calls, kernels or fused graphs to inline; by default all calls, at any depth."},
            {}},
    .run = run_inline,
    .is_exact = true};
