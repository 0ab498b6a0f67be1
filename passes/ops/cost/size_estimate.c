#include "ops/cost/size_estimate.h"

#include <math.h>

double cost_estimate_size(const Expr *size) {
    return size && !size->has_anonymous_symbol ? fmax(sym_estimate(size), 0) : -1;
}

double cost_estimate_elements(const AbstractValue *tensor) {
    double count = tensor->rank < 0 ? -1 : 1;
    for (int i = 0; i < tensor->rank; i++) {
        double size = cost_estimate_size(tensor->dims[i]);
        if (size < 0) return -1;
        count = fmin(count * size, 0x1p200);
    }
    return count;
}
