// Measures the element-wise difference between two tensors of equal shape, for diffs.
#pragma once

#include "ir/literal.h"

typedef struct {
    int64_t count;           // of elements; 0 if the tensors cannot be compared
    int64_t differing_count; // elements that differ
    double max_difference;   // absolute; infinite if only one of two elements is NaN
    int64_t max_index;       // the flat index of the largest difference
} WeightDistance;

// Compares `a` and `b`, whose dtypes may differ, block by block. If `weights` is nullptr, only payloads in
// memory are compared.
WeightDistance diff_measure_weight_distance(Weights *weights, const Literal *a, const Literal *b);
