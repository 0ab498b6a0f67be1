// fuse with the target "cpu": replaces the work between matrix products and convolutions by kernels, and
// leaves the patterns that ONNX Runtime optimises better.
#pragma once

#include "manager/pass.h"

// Fuses the root and its bodies, in which calls must have been inlined, and sets the statistics.
void fuse_cpu_run(PassRun *run);
