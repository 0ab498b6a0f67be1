// Verifies that a loop nest is well defined. With symbolic sizes, only provable violations are rejected,
// except that an operator's extents must equal those inferred from its operands.
#include "ir/loops/verify_kernel.h"

#include "ir/order.h"
#include "ir/schema/schema.h"
#include "ir/verify.h"

typedef struct {
    LoopContext *loops;
    LoopAxes axes;
    SizePairs equal_sizes;
    Error *error;
} Checker;

static bool check_tensor(Checker *checker, const Value *value) {
    LoopContext *loops = checker->loops;
    LoopTensor tensor;
    TRY(loops_read_tensor(loops, &checker->axes, value, &tensor, checker->error));
    for (int i = 0; i < tensor.extents.rank; i++) {
        const Expr *extent = tensor.extents.items[i], *size = checker->axes.sizes.items[i];
        if (loop_size_provably_exceeds(loops->symbols, loops->zero, extent) ||
            (loop_size_provably_exceeds(loops->symbols, extent, size) &&
             loop_size_provably_exceeds(loops->symbols, extent, loops->one)))
            return fail(checker->error, ERROR_INVALID,
                        "the extent %.100s is outside the axis \"%.60s\", of size %.100s",
                        loop_size_format(loops, extent), checker->axes.names[i].data,
                        loop_size_format(loops, size));
    }
    return true;
}

static bool check_buffer(Checker *checker, const Value *buffer) {
    LoopSizes shape, elements;
    const Attr *sizes = attrs_find(buffer->info.attrs, "sizes");
    TRY(loops_read_shape(checker->loops, buffer, &shape, checker->error));
    TRY(!attrs_find(buffer->info.attrs, "extents") || check_tensor(checker, buffer));
    TRY(!sizes || loop_sizes_read_attr(checker->loops, sizes, &elements, checker->error));
    return !sizes ||
           (buffer->info.type->dtype == DT_INT64 && shape.rank == 1 &&
            sym_equals_constant(shape.items[0], elements.rank)) ||
           fail(checker->error, ERROR_INVALID,
                "only a vector of int64 can have \"sizes\", one for each element");
}

// Checks the properties of `node` that do not depend on other nodes.
static bool check_node_locally(Checker *checker, const Node *node) {
    OpCode opcode = node_get_opcode(node);
    const Literal *value = attrs_get_tensor(node->attrs, "value");
    if (opcode == OP_NetOutput || opcode == OP_NoOp) return true;
    if (opcode == OP_Const)
        return (value && !value->rank) ||
               fail(checker->error, ERROR_INVALID, "a kernel's constant must be a scalar");
    if (!loops_supports_operator(opcode) && !loops_is_loop_level_node(node) && opcode != OP_Data)
        return fail(
            checker->error, ERROR_INVALID,
            "a kernel holds only Load, Store, Output, Broadcast, Concat and elementwise operators, and "
            "Reduce, Iota and IndexedLoad");
    if (node->bodies || node->output_count != 1 ||
        node->operand_count > schema_get_widest_limits(opcode).max_inputs)
        return fail(
            checker->error, ERROR_INVALID,
            "a kernel's node must have one output, no graph, and no more inputs than its operator takes");
    for (size_t i = 0; i < attrs_count(node->attrs); i++)
        if (node->attrs->items[i].reference)
            return fail(
                checker->error, ERROR_INVALID,
                "the attribute \"%.100s\" refers to a function's caller, which a kernel does not support",
                node->attrs->items[i].name);
    return (loops_is_buffer(node) ? check_buffer : check_tensor)(checker, node->outputs);
}

static bool check_edges(Checker *checker, const Node *node) {
    OpCode opcode = node_get_opcode(node);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const Node *source = node_get_operand(node, i) ? node_get_operand(node, i)->node : nullptr;
        if (source ? loops_is_buffer(source) != (loops_is_load(node) && !i) : opcode != OP_Clip)
            return fail(checker->error, ERROR_INVALID,
                        "input %u: a Load must read a buffer, and no other operator may", i);
        if (source && (node_get_opcode(source) == PB_Store) != (opcode == PB_Output))
            return fail(checker->error, ERROR_INVALID,
                        "input %u: an Output must read a Store, and no other operator may", i);
    }
    return opcode != PB_Store || node->outputs->use_count == 1 ||
           fail(checker->error, ERROR_INVALID, "a Store must write exactly one Output, and has %u uses",
                node->outputs->use_count);
}

static bool check_load(Checker *checker, const Node *load, const LoopTensor *tensor) {
    LoopContext *loops = checker->loops;
    Symbols *symbols = loops->symbols;
    LoopSizes shape;
    const Expr *first;
    TRY(loops_read_offset(loops, load, &first, checker->error) &&
        loops_read_shape(loops, node_get_operand(load, 0), &shape, checker->error));
    const Expr *last = first;
    for (int i = 0; i < tensor->extents.rank; i++) {
        const Expr *stride = tensor->strides.items[i], *extent = tensor->extents.items[i];
        const Expr **end = loop_size_provably_exceeds(symbols, loops->zero, stride) ? &first : &last;
        if (extent == loops->zero) return true;
        *end = sym_add(symbols, *end, sym_multiply(symbols, stride, sym_scale(symbols, extent, 1, -1)));
    }
    const Expr *count = sym_multiply_all(symbols, shape.items, shape.rank);
    // An offset that overflows is outside any buffer.
    bool overflows = sym_is_constant(count) && (!first || !last);
    if (!overflows && !loop_size_provably_exceeds(symbols, loops->zero, first) &&
        !sym_is_at_least(symbols, last, count))
        return true;
    return fail(checker->error, ERROR_INVALID, "the offset and strides read outside \"%.200s\"",
                node_get_operand(load, 0)->name->string);
}

static bool check_store(Checker *checker, const Node *store, const LoopTensor *tensor) {
    const Value *buffer = store->outputs->uses->user->outputs;
    const Type *types[] = {node_get_operand(store, 0)->info.type, store->outputs->info.type};
    LoopSizes shape;
    LoopLayout layout;
    TRY(loops_read_shape(checker->loops, buffer, &shape, checker->error));
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i] && types[i]->dtype && types[i]->dtype != buffer->info.type->dtype)
            return fail(checker->error, ERROR_INVALID, "the node stores %s in a buffer of %s",
                        dtype_get_name(types[i]->dtype), dtype_get_name(buffer->info.type->dtype));
    return loops_tensor_covers_buffer_given(checker->loops, tensor, &shape, checker->equal_sizes, &layout) ||
           fail(checker->error, ERROR_INVALID, "the strides do not write each element of \"%.200s\" once",
                buffer->name->string);
}

// On the axes that a Concat does not join, it may declare the extent of any operand, or of the last non-empty
// one.
static bool select_concat_extents(Checker *checker, const Node *concat, const LoopSizes *declared,
                                  LoopSizes *extents) {
    LoopTensor operand;
    LoopSizes selected = {};
    int concat_axis;
    TRY(loops_read_concat_axis(concat, declared->rank, &concat_axis, checker->error));
    for (uint32_t i = 0; i < concat->operand_count; i++) {
        TRY(loops_read_tensor(checker->loops, &checker->axes, node_get_operand(concat, i), &operand,
                              checker->error));
        const Expr *const *items = operand.extents.items;
        for (int axis = 0; axis < declared->rank; axis++) {
            if (axis == concat_axis) continue;
            selected.items[axis] = i ? loops_select_concat_extent(checker->loops, selected.items[axis],
                                                                  items[axis], items[concat_axis])
                                     : items[axis];
            if (items[axis] == declared->items[axis] || selected.items[axis] == declared->items[axis])
                extents->items[axis] = declared->items[axis];
        }
    }
    return true;
}

static bool reduce_extents(Checker *checker, const Node *reduce, LoopSizes *extents) {
    LoopReduction reduction;
    TRY(loops_read_reduction(reduce, extents->rank, &reduction, checker->error));
    for (int axis = 0; axis < extents->rank; axis++)
        if (reduction.axis_mask >> axis & 1) extents->items[axis] = checker->loops->one;
    return true;
}

static bool check_extents(Checker *checker, const Node *node, const LoopSizes *declared) {
    LoopContext *loops = checker->loops;
    OpCode opcode = node_get_opcode(node);
    uint32_t first = opcode == PB_IndexedLoad;
    LoopTensor result, operand;
    TRY(loops_read_tensor(loops, &checker->axes, node_get_operand(node, first), &result, checker->error));
    TRY((opcode != PB_Broadcast && opcode != PB_IndexedLoad) ||
        loops_combine_extents(loops, node, declared, &result.extents, checker->error));
    for (uint32_t i = first + 1; i < node->operand_count; i++)
        TRY(!node_get_operand(node, i) ||
            (loops_read_tensor(loops, &checker->axes, node_get_operand(node, i), &operand, checker->error) &&
             loops_combine_extents(loops, node, &operand.extents, &result.extents, checker->error)));
    TRY(opcode != OP_Concat || select_concat_extents(checker, node, declared, &result.extents));
    TRY(opcode != PB_Reduce || reduce_extents(checker, node, &result.extents));
    for (int i = 0; i < declared->rank; i++)
        if (declared->items[i] != result.extents.items[i])
            return fail(checker->error, ERROR_INVALID,
                        "the extent on \"%.60s\" is %.100s, but the inputs give %.100s",
                        checker->axes.names[i].data, loop_size_format(loops, declared->items[i]),
                        loop_size_format(loops, result.extents.items[i]));
    return true;
}

static DType get_declared_dtype(const Value *value) {
    return value->info.type ? value->info.type->dtype : DT_UNDEFINED;
}

static bool check_iota(Checker *checker, const Node *iota) {
    TRY(loops_read_offset(checker->loops, iota, &(const Expr *){}, checker->error));
    return get_declared_dtype(iota->outputs) == DT_INT64 ||
           fail(checker->error, ERROR_INVALID, "an Iota must declare the dtype int64");
}

// The indexes are checked at run time.
static bool check_indexed_load(Checker *checker, const Node *load) {
    const Expr *size;
    TRY(loops_read_offset(checker->loops, load, &size, checker->error) &&
        loops_read_size_attr(checker->loops, load, "index_stride", &size, checker->error) &&
        loops_read_size_attr(checker->loops, load, "index_size", &size, checker->error));
    DType dtype = get_declared_dtype(node_get_operand(load, 1));
    return dtype == DT_INT32 || dtype == DT_INT64 ||
           fail(checker->error, ERROR_INVALID, "input 1 must declare the dtype int32 or int64");
}

static bool check_access_pattern(Checker *checker, const Node *node) {
    LoopTensor tensor;
    if (node_get_opcode(node) == PB_Iota) return check_iota(checker, node);
    TRY(node_get_opcode(node) != PB_IndexedLoad || check_indexed_load(checker, node));
    if (loops_is_buffer(node) || !node->operand_count) return true;
    TRY(loops_read_tensor(checker->loops, &checker->axes, node->outputs, &tensor, checker->error));
    if (node_get_opcode(node) == PB_Load) return check_load(checker, node, &tensor);
    return check_extents(checker, node, &tensor.extents) &&
           (node_get_opcode(node) != PB_Store || check_store(checker, node, &tensor));
}

bool loops_verify_kernel_body(LoopContext *loops, Scope *body, Error *error) {
    static bool (*const stages[])(Checker *, const Node *) = {check_node_locally, check_edges,
                                                              check_access_pattern};
    Checker checker = {.loops = loops, .error = error};
    Nodes members = scope_get_nodes(body);
    TRY(loops_read_axes(loops, body, &checker.axes, error) &&
        loops_read_equal_sizes(loops, body, loops->arena, &checker.equal_sizes, error));
    for (size_t i = 0; i < COUNT_OF(stages); i++)
        EACH (node, members)
            TRY(*node == body->output || stages[i](&checker, *node) || fail_at_node(*node, error));
    return true;
}
