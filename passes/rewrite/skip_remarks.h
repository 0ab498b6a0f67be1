// Emits remarks about the bodies that the rewrite driver skipped. The pass runner emits those about
// unsupported opsets.
#pragma once

#include "manager/pass.h"

// Emits a remark for each pinned node that has bodies, and one for the first fused node.
void skip_remarks_emit(PassRun *run);
// Returns whether the parameter "skip" lists `rule`.
bool skip_remarks_is_rule_skipped(const PassRun *run, const char *rule);
