// The registry of all passes, which the server passes to the pass manager. It is a layer above the transforms
// and the backend, so that the manager depends on neither.
#pragma once

#include "manager/registry.h"

// The passes of passes.def, in its order.
extern const PassRegistry builtin_passes;
