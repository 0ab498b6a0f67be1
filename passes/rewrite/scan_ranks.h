// ONNX Runtime needs the rank of each output of a Scan's body before it runs the body. It takes the rank from
// the output's declaration, or else from its own shape inference, which may depend on a node that a rule
// removed. So the rewrite driver declares these ranks after it has changed a graph.
#pragma once

#include "analysis/analysis.h"
#include "manager/pass.h"

// Declares the inferred rank of each output of a Scan's body that is declared without one. `analysis` must be
// current; if it is nullptr, shapes are inferred on demand.
void scan_ranks_declare(PassRun *run, Analysis *analysis);
