#include "ops/analysis_state.h"

#include "ir/order.h"
#include "ir/verify.h"

void analysis_clear_inputs(Analysis *analysis, Scope *scope) {
    Nodes inputs = scope_list_inputs(scope, analysis->arena);
    EACH (input, inputs) (*input)->outputs->pass_data = nullptr;
}

bool analysis_check_sizes(const Analysis *analysis, Error *error) {
    if (!analysis->mismatch.node) return true;
    error_set(error, ERROR_UNPROCESSABLE, "%s", analysis->mismatch.message);
    return fail_at_node(analysis->mismatch.node, error);
}

bool analysis_check_kernel_types(const Node *kernel, Error *error) {
    if (!kernel) return true;
    error_set(error, ERROR_UNPROCESSABLE,
              "the declared dtypes or sizes of the kernel's buffers do not match its operands and results");
    return fail_at_node(kernel, error);
}
