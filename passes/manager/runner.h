// Runs one PassStep on a graph in memory: resolves its selections, logs its edits, and verifies the result.
// The caller then stores the delta or undoes it.
#pragma once

#include "ir/delta.h"
#include "manager/registry.h"
#include "manager/selection.h"

typedef struct {
    Delta delta;          // the net change of the graph
    json_t *stats;        // an object: see pass_set_stat()
    json_t *remarks;      // an array: see pass_emit_remark()
    json_t *failed_nodes; // an array: see pass_report_failed_node()
    double duration_ms;   // includes the selections and the verification
    bool can_undo;        // after a failure: `delta` covers every change, and can be undone
} PassResult;

// Adds a remark as pass_emit_remark() does, for a node that may no longer exist.
void pass_emit_named_remark(PassRun *run, uint32_t id, const char *name, const char *reason);

// Runs `step`, and replaces the selections in its parameters by node ids. `result` is allocated in `arena`,
// and is set also on failure.
[[nodiscard]] bool runner_run_step(Graph *graph, const PassStep *step, const SqlSelector *selector,
                                   Arena *arena, PassResult *result, Error *error);
// As runner_run_step(), with PassRun.dry_run set.
[[nodiscard]] bool runner_dry_run_step(Graph *graph, const PassStep *step, const SqlSelector *selector,
                                       Arena *arena, PassResult *result, Error *error);
