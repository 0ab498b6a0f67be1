// Parses the input terms of an Einsum's equation, for its shape rule and its cost rule.
#pragma once

#include "ops/context.h"

typedef struct {
    const Expr *sizes[128];      // the size of each label, by ASCII code
    int use_counts[128];         // the occurrences of each label in the input terms
    const Expr *batch[MAX_RANK]; // the sizes of the ellipsis, at the end of the array
    int batch_rank;              // the number of axes of the ellipsis
    const char *remainder;       // the equation from its arrow on; empty if the output is implicit
} Einsum;

// Binds the labels to the sizes of the operands. Returns false if the equation is missing or does not match
// their ranks.
[[nodiscard]] bool einsum_parse_equation(const OpContext *context, Einsum *einsum);
