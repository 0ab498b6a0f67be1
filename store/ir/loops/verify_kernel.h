// The part of the verifier that checks the loop nest of one kernel. loops_verify calls it.
#pragma once

#include "ir/loops/loops.h"

// Checks the axes and the nodes of a kernel's body, whose Data nodes are known to have their operands.
[[nodiscard]] bool loops_verify_kernel_body(LoopContext *loops, Scope *body, Error *error);
