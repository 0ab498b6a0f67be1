// A subset of the root's nodes that runs as a separate model. The partitioner computes the parts, and an
// export writes one file for each.
#pragma once

#include "ir/graph.h"

typedef struct {
    Nodes nodes;            // in execution order, with the constants and inputs that they use
    Values inputs, outputs; // the tensors that cross the boundary of the part
    bool is_supported;      // whether the accelerator runs the part
} Part;

typedef VEC(Part) Parts;
