// dce: dead-code elimination. Removes unused nodes, captures and functions. Inputs, sources of control edges
// and unknown operators, which may have side effects, are kept. Linear.
#include "transforms/simplify/cleanup_rules.h"

static bool run_dce(PassRun *run) {
    return rewriter_run_rules(run, (const Rule *[]){&dce_rule, nullptr});
}

const Pass dce_pass = {.name = "dce",
                       .summary = "Removes nodes, captures and functions that no output needs.",
                       .params = (const Param[]){KEEP_PARAM, {}},
                       .run = run_dce,
                       .is_exact = true,
                       .analyses = ANALYSIS_LOAD_CHECKS};
