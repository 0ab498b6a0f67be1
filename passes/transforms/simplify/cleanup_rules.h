// The clean-up rules, which need no shapes. Each is a pass of its own, and also a rule of simplify.
#pragma once

#include "rewrite/dead_code.h"
#include "rewrite/rewriter.h"

extern const Rule eliminate_identity_rule, cse_rule;
