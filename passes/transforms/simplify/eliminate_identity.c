// eliminate-identity: redirects the users of an Identity to its operand. An Identity stays if it gives an
// input, an initializer or another output a separate output name. Linear.
#include "transforms/simplify/cleanup_rules.h"

static bool eliminate_identity(Rewriter *rewriter, Node *node) {
    Value *input = node_get_operand(node, 0);
    bool has_other_users = false;
    EACH_USE (use, node->outputs) has_other_users |= node_get_opcode(use->user) != OP_NetOutput;
    MATCH(!node->outputs->info.attrs &&
          (has_other_users || rewriter_can_replace_uses(rewriter, node->outputs, input)));
    return rewriter_replace_node(rewriter, node, input);
}

// Without an Identity in between, a runtime sees the value of a constant operand.
const Rule eliminate_identity_rule = {.name = "eliminate-identity",
                                      .ops = OPS(OP_Identity),
                                      .apply = eliminate_identity,
                                      .exposes_constants = true};

static bool run_eliminate_identity(PassRun *run) {
    return rewriter_run_rules(run, (const Rule *[]){&eliminate_identity_rule, nullptr});
}

const Pass eliminate_identity_pass = {.name = "eliminate-identity",
                                      .summary = "Removes Identity nodes, except those that an output needs.",
                                      .params = (const Param[]){KEEP_PARAM, {}},
                                      .run = run_eliminate_identity,
                                      .is_exact = true,
                                      .analyses = ANALYSIS_LOAD_CHECKS};
