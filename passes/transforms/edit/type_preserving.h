// Cheap proofs that a change preserves every type, so that a small edit need not analyse a large graph. Each
// is conservative: it returns false when in doubt, and always once the graph has been analysed.
#pragma once

#include "transforms/edit/type_updater.h"

// Returns whether types are preserved if `node` gets the operator `code`, which may be its own, and any
// attributes.
bool type_preserving_can_set_operator(TypeUpdater *updater, Node *node, OpCode code);
// Returns whether types are preserved if `a` and `b` are substituted for each other.
bool type_preserving_can_substitute_value(TypeUpdater *updater, Value *a, Value *b);
// Returns whether types are preserved if the constant `weight` gets other values of the same type.
bool type_preserving_can_set_weight(TypeUpdater *updater, Value *weight);
