// Compares two records of one node or scope, field by field. Values are rendered in the text format.
#pragma once

#include "formats/diff/diff_weights.h"
#include "ir/delta.h"

// In ascending order of significance.
typedef enum {
    DIFFERENCE_POSITION,   // the node's position in file order
    DIFFERENCE_TYPE_ADDED, // a tensor had no type before
    DIFFERENCE_NAME,       // a node or tensor was renamed
    DIFFERENCE_SEMANTIC,   // any other change
} DifferenceKind;

typedef struct {
    const char *field;          // such as "attribute axis" or "input 0"
    const char *before, *after; // nullptr where the field is absent
    DifferenceKind kind;        // the significance
    WeightDistance distance;    // set if both values are tensors
} Difference;

typedef VEC(Difference) Differences;

// Returns the differences between two node records. `weights` is nullptr if their payloads are no longer
// stored; see diff_measure_weight_distance().
Differences diff_compare_nodes(Arena *arena, Weights *weights, const NodeRecord *before,
                               const NodeRecord *after);
// Returns the maximum kind, or DIFFERENCE_POSITION if `differences` is empty.
DifferenceKind diff_get_most_significant_kind(Differences differences);
// As diff_compare_nodes(), for scope records.
Differences diff_compare_scopes(Arena *arena, Weights *weights, const ScopeRecord *before,
                                const ScopeRecord *after);
