// Prepares a graph for sharding: inlines its functions and raises its opset.
#include "rewrite/inline.h"
#include "transforms/opset/opset.h"
#include "transforms/shard/graphengine.h"
#include "transforms/shard/sharder.h"

#include <inttypes.h>

constexpr int MIN_DYNAMIC_SLICE_OPSET = 10;

bool shard_prepare_graph(PassRun *run) {
    Rewriter rewriter = rewriter_new(run);
    edit_log_set_rule(run->graph, "inline", false);
    // Calls of one function may have differently sharded operands, so each needs its own copy of the nodes.
    TRY(inline_functions(&rewriter, nullptr, nullptr, &(int64_t){}));
    TRY(shard_prepare_graphengine(run));
    edit_log_set_rule(run->graph, "raise-opset", false);
    scope_import_domain(run->graph->root, "", DEFAULT_OPSET);
    int64_t opset = scope_get_opset(run->graph->root, "");
    if (opset < OLDEST_KNOWN_OPSET || opset > NEWEST_KNOWN_OPSET)
        return fail(run->error, ERROR_UNPROCESSABLE,
                    "the graph has opset %" PRId64 ", and only %d to %d can be sharded", opset,
                    OLDEST_KNOWN_OPSET, NEWEST_KNOWN_OPSET);
    if (opset >= MIN_DYNAMIC_SLICE_OPSET) return true;
    pass_set_stat(run, "opset_raised_to", MIN_DYNAMIC_SLICE_OPSET);
    return opset_convert_graph(run, MIN_DYNAMIC_SLICE_OPSET, nullptr) ||
           fail_with_context(run->error, "sharding needs opset %d", MIN_DYNAMIC_SLICE_OPSET);
}
