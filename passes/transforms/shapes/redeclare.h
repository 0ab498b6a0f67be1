// Updates the declared sizes after the inputs' sizes have changed. Inference later replaces those that it can
// infer, so this determines only the others. Call redeclare_find_affected_nodes(), then redeclare_sizes().
#pragma once

#include "manager/pass.h"

// Returns, by node id, whether a node depends on an input in which a number was replaced; nullptr if there is
// no such input. `old_types` has the former type of each of `inputs`.
const bool *redeclare_find_affected_nodes(PassRun *run, Nodes inputs, const Type *const *old_types);
// Keeps each declared size that still holds, substitutes the inputs' symbols, and drops the other sizes.
// `is_affected` is the result of redeclare_find_affected_nodes().
void redeclare_sizes(PassRun *run, Nodes inputs, const Type *const *old_types, const bool *is_affected);
