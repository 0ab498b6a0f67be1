// What the workspace planner shares with the report of a workspace that exceeds its capacity.
#pragma once

#include "backend/lower/pack.h"
#include "backend/lower/steps.h"

// Returns the lifetimes of the workspace of `block` by stream, in lowering->scratch. Each `owner` is an Alloc
// or a control-flow instruction. With `use_peak`, all are listed under stream 0, and a body counts only the
// bytes that are live at once.
Lifetimes *workspace_list_lifetimes(const Lowering *lowering, const Block *block, bool use_peak);
// Fails with an error that names the buffers that are live at the peak.
[[nodiscard]] bool workspace_report_overflow(Lowering *lowering);
