// The shape rule of Kernel: binds the kernel's size symbols to the sizes of its operands, and substitutes
// them in the declared sizes of its outputs.
#include "ir/loops/loops.h"
#include "ir/order.h"
#include "ops/infer/rules.h"

// The state of the rule. The graph may be unverified, so inference stops where the kernel is malformed.
typedef struct {
    Analysis *analysis;
    Node *kernel;
    LoopAxes axes;
    SizePairs pairs;     // each declared size of a buffer, with its actual size
    SizeBinding binding; // the values of the kernel's symbols
    Error ignored_error; // the verifier reports malformed kernels
} KernelInference;

static void mark_kernel_unproven(const KernelInference *inference, bool is_mismatch) {
    Analysis *analysis = inference->analysis;
    if (!analysis->unproven_kernel) analysis->unproven_kernel = inference->kernel;
    if (is_mismatch && !analysis->mismatched_kernel) analysis->mismatched_kernel = inference->kernel;
}

static void add_size_pairs(KernelInference *inference, const LoopSizes *declared, const Expr *const *actual,
                           int64_t count) {
    if (!actual || count != declared->rank) mark_kernel_unproven(inference, actual && count >= 0);
    for (int i = 0; actual && count == declared->rank && i < count; i++)
        if (actual[i])
            PUSH(inference->analysis->scratch, inference->pairs,
                 ((SizePair){.declared = declared->items[i], .actual = actual[i]}));
}

static bool bind_input_buffer(KernelInference *inference, Value *buffer) {
    Analysis *analysis = inference->analysis;
    const Attr *elements = attrs_find(buffer->info.attrs, "sizes");
    const AbstractValue *operand = abstract_value_get(value_get_outer(buffer));
    LoopSizes sizes;
    buffer->pass_data = (void *)operand;
    TRY(loops_read_shape(analysis->loops, buffer, &sizes, &inference->ignored_error));
    if (operand->dtype && operand->dtype != buffer->info.type->dtype) mark_kernel_unproven(inference, true);
    if (operand->rank || sizes.rank)
        add_size_pairs(inference, &sizes, operand->rank ? operand->dims : sizes.items, operand->rank);
    if (!elements) return true;
    TRY(loop_sizes_read_attr(analysis->loops, elements, &sizes, &inference->ignored_error));
    add_size_pairs(inference, &sizes, abstract_value_get_elements(analysis, operand),
                   abstract_value_count_elements(operand));
    return true;
}

static bool bind_symbols(KernelInference *inference, Nodes sorted) {
    Symbols *symbols = inference->analysis->symbols;
    EACH (node, sorted)
        MATCH(node_get_opcode(*node) != OP_Data || bind_input_buffer(inference, (*node)->outputs));
    inference->binding = loop_sizes_bind(symbols, inference->pairs, inference->analysis->scratch);
    EACH (pair, inference->pairs) {
        const Expr *bound = loop_size_substitute(&inference->binding, pair->declared);
        if (bound != pair->actual)
            mark_kernel_unproven(inference, loop_size_provably_differs(symbols, bound, pair->actual));
    }
    return true;
}

// Sets the shape of a loop-level node. infer_loop_node_dtype() sets its dtype later, in order with the
// operators.
static bool infer_loop_node_shape(KernelInference *inference, const Node *node) {
    Analysis *analysis = inference->analysis;
    LoopTensor tensor;
    MATCH(node->output_count == 1);
    TRY(loops_is_buffer(node)
            ? loops_read_shape(analysis->loops, node->outputs, &tensor.extents, &inference->ignored_error)
            : loops_read_tensor(analysis->loops, &inference->axes, node->outputs, &tensor,
                                &inference->ignored_error));
    AbstractValue result = {.kind = TYPE_TENSOR,
                            .rank = tensor.extents.rank,
                            .dims = NEW_ARRAY(analysis->arena, const Expr *, tensor.extents.rank)};
    for (int i = 0; i < result.rank; i++) {
        const Expr *size = loop_size_substitute(&inference->binding, tensor.extents.items[i]);
        result.dims[i] =
            size ? size : sym_make_symbol(analysis->symbols, nullptr, sym_estimate(tensor.extents.items[i]));
    }
    node->outputs->pass_data = CLONE(analysis->arena, &result, 1);
    return true;
}

static void infer_loop_node_dtype(const KernelInference *inference, const Node *node) {
    const Value *operand = node_get_operand(node, 0);
    const Type *declared = node->outputs->info.type;
    DType operand_dtype = abstract_value_get(operand)->dtype;
    if (!operand_dtype && operand && operand->info.type) operand_dtype = operand->info.type->dtype;
    bool is_declared = node_get_opcode(node) != PB_Store && declared && declared->dtype;
    ((AbstractValue *)node->outputs->pass_data)->dtype = is_declared ? declared->dtype : operand_dtype;
    if (node_get_opcode(node) == PB_Output && is_declared && operand_dtype &&
        operand_dtype != declared->dtype)
        mark_kernel_unproven(inference, true);
}

void infer_kernel(OpContext *context) {
    Analysis *analysis = context->analysis;
    KernelInference inference = {.analysis = analysis, .kernel = context->node};
    Scope *body = context->node->bodies;
    if (!analysis->loops) analysis->loops = loops_new_context(analysis->arena);
    if (!body || !body->output ||
        !loops_read_axes(analysis->loops, body, &inference.axes, &inference.ignored_error))
        return;
    Nodes sorted = scope_get_sorted_nodes(body, analysis->arena);
    if (!bind_symbols(&inference, sorted)) return;
    // Analysing a node clears the scratch arena, which holds the binding, so all shapes are set first.
    EACH (node, sorted)
        if (loops_is_loop_level_node(*node) && !infer_loop_node_shape(&inference, *node)) return;
    EACH (node, sorted) {
        if (loops_is_loop_level_node(*node))
            infer_loop_node_dtype(&inference, *node);
        else
            analysis->infer_node(analysis, *node);
    }
    for (uint32_t i = 0; i < context->node->output_count; i++)
        context->outputs[i] = *abstract_value_get(node_get_operand(body->output, i));
}
