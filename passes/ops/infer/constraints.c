// Constraints on the sizes of an operator's operands. A constraint that provably fails is a size mismatch.
// Any other holds in every successful run, provided that the node runs.
#include "ops/context.h"
#include "ops/input_sizes.h"

bool op_is_unconditional(const OpContext *context) {
    const Scope *scope = context->node->scope;
    for (; scope->owner; scope = scope->owner->scope)
        MATCH(node_is_wrapper(scope->owner) &&
              node_get_opcode(scope->owner) != PB_Kernel); // a kernel's loops may have no iterations
    const ActiveCall *call = context->analysis->calls;
    return scope == context->analysis->graph->root ||
           (call && call->function == scope && call->is_unconditional);
}

// A runtime may skip a node whose outputs are unused, so such a node proves nothing.
static bool can_prove_constraints(const OpContext *context) {
    bool is_used = false;
    for (uint32_t i = 0; i < context->node->output_count; i++)
        is_used |= context->node->outputs[i].uses != nullptr;
    return is_used && op_is_unconditional(context);
}

static void print_shape(Buffer *out, const AbstractValue *tensor) {
    buffer_append_char(out, '[');
    for (int i = 0; i < tensor->rank; i++) {
        if (i) buffer_append_char(out, ',');
        sym_print(out, tensor->dims[i]);
    }
    buffer_append_string(out, tensor->rank < 0 ? "...]" : "]");
}

void op_report_mismatch(const OpContext *context, const char *subject, const Expr *a, const Expr *b) {
    static constexpr uint32_t MAX_PRINTED_OPERANDS = 8;
    Analysis *analysis = context->analysis;
    SizeMismatch *mismatch =
        op_is_unconditional(context) ? &analysis->mismatch : &analysis->conditional_mismatch;
    analysis->mismatch_count++;
    if (mismatch->node) return;
    Buffer *message = analysis->text_buffer;
    message->size = 0;
    buffer_printf(message, "%s do not match: ", subject);
    sym_print(message, a);
    buffer_append_string(message, " and ");
    sym_print(message, b);
    for (uint32_t i = 0; i < MIN(context->node->operand_count, MAX_PRINTED_OPERANDS); i++) {
        buffer_append_string(message, i ? ", " : " (input shapes ");
        print_shape(message, op_get_input(context, i));
    }
    buffer_append_char(message, ')');
    *mismatch = (SizeMismatch){.node = context->node,
                               .message = bytes_copy(analysis->arena, buffer_get_bytes(message)).data};
}

void op_require_equal(const OpContext *context, const char *subject, const Expr *a, const Expr *b) {
    if (!a || !b || a == b) return;
    if (sym_provably_differ(context->symbols, a, b)) {
        op_report_mismatch(context, subject, a, b);
        return;
    }
    if (!can_prove_constraints(context)) return;
    if (sym_is_at_least_constant(context->symbols, a, 1)) sym_assume_positive(b);
    if (sym_is_at_least_constant(context->symbols, b, 1)) sym_assume_positive(a);
    input_sizes_record_equality(context->analysis, a, b);
}

static bool can_equal_one(const OpContext *context, const Expr *size) {
    return !size || (sym_is_constant(size) ? size->constant == 1
                                           : !sym_is_at_least_constant(context->symbols, size, 2));
}

void op_require_broadcast(const OpContext *context, const Expr *a, const Expr *b) {
    if (a != b && !can_equal_one(context, a) && !can_equal_one(context, b))
        op_require_equal(context, "the broadcast sizes", a, b);
}

void op_require_broadcast_to(const OpContext *context, const char *subject, const Expr *size,
                             const Expr *target) {
    if (size != target && !can_equal_one(context, size)) op_require_equal(context, subject, size, target);
}

void op_require_positive(const OpContext *context, const Expr *size) {
    if (!sym_is_constant(size) && can_prove_constraints(context)) sym_assume_positive(size);
}
