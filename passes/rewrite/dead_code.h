// Dead-code elimination: a rule for the rewriter, and a function for passes that inline calls.
#pragma once

#include "rewrite/rewriter.h"

// Erases unused nodes, opaque ones included, and uncalled functions.
extern const Rule dce_rule;

// Removes the functions that the root does not call, directly or indirectly. Returns whether there were any.
bool dce_remove_uncalled_functions(Graph *graph, Arena *scratch);
