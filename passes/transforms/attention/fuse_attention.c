// fuse-attention: replaces decomposed attention and rotary embeddings by the operators of opset 23. The
// graph's inputs, outputs and opset are unchanged. Linear.
#include "transforms/attention/emitter.h"
#include "transforms/attention/rules.h"

// Returns the first Softmax or Sin, for a remark about the whole graph; nullptr if there is none.
static const Node *find_first_candidate(const Graph *graph) {
    EACH (node, graph->nodes)
        if (*node && (node_get_opcode(*node) == OP_Softmax || node_get_opcode(*node) == OP_Sin)) return *node;
    return nullptr;
}

// Emits a remark if the driver will skip `rule` because of the target that legalize recorded.
static void report_target_conflict(const Rewriter *rewriter, const Rule *rule, const Node *candidate) {
    const OpCode *opcode = rule->created_ops;
    while (*opcode && rewriter_can_create_op(rewriter, *opcode)) opcode++;
    if (*opcode)
        pass_emit_remark(rewriter->run, candidate,
                         "rule \"%s\" is skipped because it may create %s, which the target restricts: run "
                         "the pass before \"legalize\"",
                         rule->name, graph_get_known_op(rewriter->graph, *opcode)->name);
}

static bool run_fuse_attention(PassRun *run) {
    int64_t opset = scope_get_opset(run->graph->root, "");
    const Node *candidate = find_first_candidate(run->graph);
    if (opset < ATTENTION_OPSET) {
        if (candidate)
            pass_emit_remark(run, candidate,
                             "Attention and RotaryEmbedding need opset %d, but the graph has opset %lld: run "
                             "\"convert-opset\" first",
                             ATTENTION_OPSET, (long long)opset);
        return true;
    }
    if (candidate) {
        Rewriter rewriter = rewriter_new(run);
        report_target_conflict(&rewriter, &attention_rule, candidate);
        report_target_conflict(&rewriter, &rotary_embedding_rule, candidate);
    }
    const Rule *rules[] = {
        &rotary_embedding_rule, &partial_rotation_rule, &attention_rule, &grouped_heads_rule,
        &kv_cache_rule,         &packed_heads_rule,     nullptr};
    return rewriter_run_to_fixed_point(run, rules) ||
           fail(run->error, ERROR_UNPROCESSABLE,
                "the rules of \"fuse-attention\" did not reach a fixed point");
}

const Pass fuse_attention_pass = {
    .name = "fuse-attention",
    .summary =
        "Replaces decomposed attention and rotary embeddings by Attention and RotaryEmbedding of opset 23.",
    .params = (const Param[]){KEEP_PARAM, {}},
    .run = run_fuse_attention,
    .is_exact = true,
    .analyses = ANALYSIS_SHAPES};
