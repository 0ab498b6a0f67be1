// Numeric estimates of symbolic sizes, from which the cost rules and analysis/estimates.h compute costs.
#pragma once

#include "ops/abstract_value.h"

// Returns the estimate of `size`, or -1 if it is nullptr or does not follow from the inputs' named sizes.
double cost_estimate_size(const Expr *size);
// Returns the product of cost_estimate_size() over the axes of `tensor`, or -1 if one is unknown.
double cost_estimate_elements(const AbstractValue *tensor);
