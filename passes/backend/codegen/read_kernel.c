// Converts the body of a kernel to Operations, and collects the conditions that its sizes must satisfy.
#include "backend/codegen/formulas.h"
#include "backend/codegen/idioms.h"
#include "ir/order.h"

// The C compiler's time grows faster than the length of a function.
constexpr size_t MAX_EDGE_COUNT = 4096;

typedef struct {
    Program *program;
    Arena *arena;
    LoopContext *loops;
    LoopAxes axes;
    SizeBinding binding;  // from the kernel's symbols to those of the program
    HashMap operands;     // from a node to the Operand for its result
    HashMap buffers;      // from a Data or Output node to its KernelBuffer
    HashMap known_checks; // the set of `program->size_checks`
    Error ignored_error;  // the graph is verified, so reading its attributes cannot fail
} KernelReader;

static const Expr *convert_size(KernelReader *reader, const Expr *declared) {
    const Expr *size = loop_size_substitute(&reader->binding, declared);
    if (size && size->has_anonymous_symbol)
        reader->program->failure_reason = "a size does not follow from the shapes of the inputs";
    return program_require_size(reader->program, size);
}

static Sizes convert_sizes(KernelReader *reader, const LoopSizes *declared) {
    Sizes sizes = NEW_ARRAY(reader->arena, const Expr *, declared->rank);
    for (int i = 0; i < declared->rank; i++) sizes[i] = convert_size(reader, declared->items[i]);
    return sizes;
}

static void add_check(KernelReader *reader, SizeCheck check) {
    Program *program = reader->program;
    if (check.left == check.right || (check.kind == CHECK_BROADCAST && check.left == program->one) ||
        (check.kind == CHECK_EXTENT && sym_is_at_least_constant(program->symbols, check.left, 0)))
        return;
    HashMapEntry *entry = hash_map_get_or_add(&reader->known_checks, HASH_KEY(check));
    if (!entry->value) PUSH(reader->arena, program->size_checks, check);
    entry->value = entry;
}

static void require_dtype(KernelReader *reader, DType dtype) {
    if (!formula_get_storage_type(dtype))
        reader->program->failure_reason = arena_printf(reader->arena, "the dtype %s is not supported",
                                                       dtype ? dtype_get_name(dtype) : "undefined");
}

// Pairs each of `declared` with a new symbol, whose source is `source` with the item's index.
static void add_symbols(KernelReader *reader, SizePairs *pairs, const LoopSizes *declared,
                        SymbolSource source) {
    Program *program = reader->program;
    for (; source.index < declared->rank; source.index++) {
        const Expr *size = declared->items[source.index];
        if (!source.is_element && sym_is_constant(size)) continue;
        const char *name = arena_printf(reader->arena, "in%zu_%s%d", source.input,
                                        source.is_element ? "element" : "dim", source.index);
        const Expr *symbol = sym_make_symbol(program->symbols, name, ESTIMATED_UNBOUND_SIZE);
        hash_map_get_or_add(&program->symbol_sources, HASH_KEY(symbol))->value =
            CLONE(reader->arena, &source, 1);
        PUSH(reader->arena, *pairs, (SizePair){.declared = size, .actual = symbol});
    }
}

static void bind_symbols(KernelReader *reader, Scope *body, Nodes inputs) {
    SizePairs pairs = {}, equal_sizes = {};
    for (size_t i = 0; i < inputs.count; i++) {
        const Value *input = inputs.items[i]->outputs;
        const Attr *elements = attrs_find(input->info.attrs, "sizes");
        LoopSizes declared;
        ASSERT_SUCCEEDS(loops_read_shape(reader->loops, input, &declared, &reader->ignored_error));
        add_symbols(reader, &pairs, &declared, (SymbolSource){.input = i});
        if (elements && loop_sizes_read_attr(reader->loops, elements, &declared, &reader->ignored_error))
            add_symbols(reader, &pairs, &declared, (SymbolSource){.input = i, .is_element = true});
    }
    reader->binding = loop_sizes_bind(reader->program->symbols, pairs, reader->arena);
    EACH (pair, pairs) {
        const SymbolSource *source = hash_map_get(&reader->program->symbol_sources, HASH_KEY(pair->actual));
        if (source->is_element)
            add_check(reader,
                      (SizeCheck){pair->actual, convert_size(reader, pair->declared), .kind = CHECK_EQUAL});
    }
    ASSERT_SUCCEEDS(
        loops_read_equal_sizes(reader->loops, body, reader->arena, &equal_sizes, &reader->ignored_error));
    EACH (pair, equal_sizes)
        add_check(reader, (SizeCheck){convert_size(reader, pair->declared),
                                      convert_size(reader, pair->actual), .kind = CHECK_EQUAL});
}

// Returns the buffer of a Data or Output node, which is created with `kind` on the first call.
static KernelBuffer *get_buffer(KernelReader *reader, const Node *node, BufferKind kind) {
    HashMapEntry *entry = hash_map_get_or_add(&reader->buffers, HASH_KEY(node));
    if (entry->value) return entry->value;
    LoopSizes shape;
    ASSERT_SUCCEEDS(loops_read_shape(reader->loops, node->outputs, &shape, &reader->ignored_error));
    DType dtype = node->outputs->info.type->dtype;
    require_dtype(reader, dtype);
    return entry->value =
               program_add_buffer(reader->program, kind, dtype, convert_sizes(reader, &shape), shape.rank);
}

static Operand get_result(const KernelReader *reader, const Value *value) {
    return *(Operand *)hash_map_get(&reader->operands, HASH_KEY(value->node));
}

static Operand get_operand(const KernelReader *reader, const Node *node, size_t index) {
    return get_result(reader, node_get_operand(node, index));
}

static Operation *add_operation(KernelReader *reader, OperationKind kind, DType dtype, Sizes extents) {
    Operation *operation = NEW(reader->arena, Operation);
    *operation = (Operation){.kind = kind, .dtype = dtype, .extents = extents};
    require_dtype(reader, dtype);
    PUSH(reader->arena, reader->program->operations, operation);
    return operation;
}

static void require_broadcast(KernelReader *reader, Sizes extents, Sizes target) {
    for (int axis = 0; axis < reader->program->rank; axis++)
        add_check(reader, (SizeCheck){extents[axis], target[axis], .kind = CHECK_BROADCAST});
}

static Operand add_elementwise(KernelReader *reader, Formula formula, Sizes extents, const Operand *operands,
                               size_t count) {
    Operation *operation =
        add_operation(reader, count ? OPERATION_ELEMENTWISE : OPERATION_CONSTANT, formula.dtype, extents);
    operation->formula = formula;
    for (size_t i = 0; i < count; i++) {
        require_broadcast(reader, operands[i].extents, extents);
        PUSH(reader->arena, operation->operands, operands[i]);
    }
    return (Operand){operation, extents};
}

static void require_formula(KernelReader *reader, const Node *node, Formula formula, DType operand_dtype) {
    if (!formula.text && !reader->program->failure_reason)
        reader->program->failure_reason = arena_printf(reader->arena, "%s is not supported for the dtype %s",
                                                       node->op->name, dtype_get_name(operand_dtype));
}

// Adds a unary operator around a library call as three operations, so that the call can have a loop of its
// own.
static Operand add_wrapped_call(KernelReader *reader, Formula formula, Sizes extents, Operand x) {
    Operand argument =
        add_elementwise(reader, (Formula){formula.argument, .dtype = formula.dtype}, extents, &x, 1);
    Operand call = add_elementwise(reader, formula, extents, &argument, 1);
    // An operand that the formula ignores would be an unused variable.
    bool uses_x = strstr(formula.result, "$0");
    return add_elementwise(reader, (Formula){formula.result, .dtype = formula.dtype}, extents,
                           (Operand[]){uses_x ? x : call, call}, 2);
}

// Stores the result of `node` if it is one of the idioms that have a faster formula.
static bool read_idiom(KernelReader *reader, const Node *node, Sizes extents, Operand *result) {
    const Value *tanh_operand = idiom_match_shifted_tanh(reader->arena, node);
    Operand x = tanh_operand ? get_result(reader, tanh_operand) : get_operand(reader, node, 0);
    DType dtype = x.source->dtype;
    int rank = reader->program->rank, inner_axis = program_find_inner_axis(reader->program, extents);
    MATCH(formula_get_compute_dtype(dtype) == DT_FLOAT32);
    if (tanh_operand) {
        *result = add_wrapped_call(reader, formula_from_shifted_tanh(reader->arena, dtype), extents, x);
    } else if (idiom_is_softmax_exponential(node, rank)) {
        Formula formula = {"compute_normal_expf($0)", .dtype = dtype, .is_library_call = true};
        *result = add_elementwise(reader, formula, extents, &x, 1);
        result->source->has_short_rows = true;
    } else {
        MATCH(inner_axis >= 0 && idiom_is_normalizing_division(node, rank));
        Operand divisor = get_operand(reader, node, 1);
        MATCH(divisor.extents[inner_axis] == reader->program->one);
        Operand reciprocal =
            add_elementwise(reader, (Formula){"1 / $0", .dtype = dtype}, divisor.extents, &divisor, 1);
        *result = add_elementwise(reader, (Formula){"$0 * $1", .dtype = dtype}, extents,
                                  (Operand[]){x, reciprocal}, 2);
    }
    return true;
}

static Operand read_elementwise(KernelReader *reader, const Node *node, Sizes extents) {
    Operand result;
    if (read_idiom(reader, node, extents, &result)) return result;
    OpCode opcode = node_get_opcode(node);
    VEC(Operand) operands = {};
    DType dtypes[3] = {};
    for (uint32_t i = 0; i < node->operand_count; i++) {
        if (!node_get_operand(node, i)) continue;
        Operand operand = get_operand(reader, node, i);
        if (operands.count < COUNT_OF(dtypes)) dtypes[operands.count] = operand.source->dtype;
        PUSH(reader->arena, operands, operand);
    }
    assert(operands.count);
    Formula formula = formula_from_node(reader->arena, node, dtypes);
    require_formula(reader, node, formula, dtypes[0]);
    if (formula.text && formula.result) return add_wrapped_call(reader, formula, extents, operands.items[0]);
    if (opcode != OP_Sum && opcode != OP_Mean && opcode != OP_Min && opcode != OP_Max)
        return add_elementwise(reader, formula, extents, operands.items, operands.count);
    result = operands.items[0];
    for (size_t i = 1; i < operands.count; i++)
        result = add_elementwise(reader, formula, extents, (Operand[]){result, operands.items[i]}, 2);
    formula.text = arena_printf(reader->arena, "$0 / %zu", operands.count);
    return opcode == OP_Mean ? add_elementwise(reader, formula, extents, &result, 1) : result;
}

static const Expr *read_size_attr(KernelReader *reader, const Node *node, const char *name) {
    const Expr *size;
    ASSERT_SUCCEEDS(loops_read_size_attr(reader->loops, node, name, &size, &reader->ignored_error));
    return convert_size(reader, size);
}

// Returns the operation that checks the indices of the IndexedLoad `node`, and makes them non-negative.
static Operand read_indices(KernelReader *reader, const Node *node, Sizes extents) {
    Operand indices = get_operand(reader, node, 1);
    Formula formula = {.text = "resolve_index(tile, $0, $N)", .dtype = DT_INT64};
    Operand resolved = add_elementwise(reader, formula, indices.extents, &indices, 1);
    resolved.source->size = read_size_attr(reader, node, "index_size");
    require_broadcast(reader, indices.extents, extents);
    return resolved;
}

// Reads a Load, IndexedLoad or Iota.
static Operand read_load(KernelReader *reader, const Node *node, const LoopTensor *tensor, Sizes extents) {
    const Value *buffer = node_get_operand(node, 0);
    const Expr *offset;
    LoopSizes shape;
    ASSERT_SUCCEEDS(loops_read_offset(reader->loops, node, &offset, &reader->ignored_error));
    View access = {.buffer = buffer ? get_buffer(reader, buffer->node, BUFFER_TEMPORARY) : nullptr,
                   .offset = convert_size(reader, offset),
                   .strides = convert_sizes(reader, &tensor->strides)};
    Operand indices =
        node_get_opcode(node) == PB_IndexedLoad ? read_indices(reader, node, extents) : (Operand){};
    Operation *load = add_operation(reader, indices.source ? OPERATION_INDEXED_LOAD : OPERATION_LOAD,
                                    buffer ? access.buffer->dtype : DT_INT64, extents);
    Operand result = {load, extents};
    load->access = access;
    if (!buffer) return result;
    if (indices.source) {
        load->size = read_size_attr(reader, node, "index_stride");
        PUSH(reader->arena, load->operands, indices);
    }
    ASSERT_SUCCEEDS(loops_read_shape(reader->loops, buffer, &shape, &reader->ignored_error));
    if (indices.source || offset != reader->loops->zero ||
        !loops_tensor_covers_buffer(reader->loops, tensor, &shape, &(LoopLayout){}))
        PUSH(reader->arena, reader->program->checked_loads, load);
    int inner_axis = program_find_inner_axis(reader->program, extents);
    if (!indices.source && program_find_transposed_axis(reader->program, &access, extents, inner_axis) >= 0) {
        // The transposition gets a stage of its own, so that every consumer reads contiguous elements.
        result = add_elementwise(reader, formula_from_cast(reader->arena, load->dtype, load->dtype), extents,
                                 &result, 1);
        result.source->needs_view = true;
    }
    DType dtype = loops_get_load_dtype(node);
    if (dtype == load->dtype) return result;
    return add_elementwise(reader, formula_from_cast(reader->arena, load->dtype, dtype), extents, &result, 1);
}

static Operand read_concat(KernelReader *reader, const Node *node, Sizes extents) {
    int rank = reader->program->rank;
    Operation *concat =
        add_operation(reader, OPERATION_CONCAT, get_operand(reader, node, 0).source->dtype, extents);
    ASSERT_SUCCEEDS(loops_read_concat_axis(node, rank, &concat->concat_axis, &reader->ignored_error));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        Operand part = get_operand(reader, node, i);
        const Expr *length = part.extents[concat->concat_axis];
        if (length == reader->program->zero) continue;
        for (int axis = 0; axis < rank; axis++)
            if (axis != concat->concat_axis)
                add_check(reader, (SizeCheck){part.extents[axis], extents[axis],
                                              sym_is_constant(length) ? nullptr : length, CHECK_EQUAL});
        PUSH(reader->arena, concat->operands, part);
    }
    return (Operand){concat, extents};
}

static Operand read_reduce(KernelReader *reader, const Node *node, Sizes extents) {
    Operand operand = get_operand(reader, node, 0);
    Operation *reduce = add_operation(reader, OPERATION_REDUCE, operand.source->dtype, extents);
    ASSERT_SUCCEEDS(
        loops_read_reduction(node, reader->program->rank, &reduce->reduction, &reader->ignored_error));
    reduce->formula = formula_from_reduction(reader->arena, reduce->reduction.kind, reduce->dtype);
    require_formula(reader, node, reduce->formula, reduce->dtype);
    const Value *base = idiom_match_square(node_get_operand(node, 0));
    LoopReductionKind kind = reduce->reduction.kind;
    reduce->sums_squares =
        base && dtype_is_float(reduce->dtype) && (kind == LOOP_REDUCTION_SUM || kind == LOOP_REDUCTION_MEAN);
    if (reduce->sums_squares) reduce->formula.text = "$0 + $1 * $1";
    PUSH(reader->arena, reduce->operands, reduce->sums_squares ? get_result(reader, base) : operand);
    return (Operand){reduce, extents};
}

static Operand read_store(KernelReader *reader, const Node *node, const LoopTensor *tensor, Sizes extents) {
    KernelBuffer *buffer = get_buffer(reader, node->outputs->uses->user, BUFFER_TEMPORARY);
    Operand operand = get_operand(reader, node, 0);
    if (operand.source->dtype != buffer->dtype)
        reader->program->failure_reason = "a Store's operand does not have the dtype of its buffer";
    Operation *store = add_operation(reader, OPERATION_STORE, buffer->dtype, extents);
    store->access = (View){buffer, reader->program->zero, convert_sizes(reader, &tensor->strides)};
    PUSH(reader->arena, store->operands, operand);
    return (Operand){store, extents};
}

static Operand read_node(KernelReader *reader, const Node *node) {
    LoopTensor tensor;
    ASSERT_SUCCEEDS(
        loops_read_tensor(reader->loops, &reader->axes, node->outputs, &tensor, &reader->ignored_error));
    Sizes extents = convert_sizes(reader, &tensor.extents);
    for (int axis = 0; axis < tensor.extents.rank; axis++)
        add_check(reader, (SizeCheck){extents[axis], .kind = CHECK_EXTENT});
    switch (node_get_opcode(node)) {
    case OP_Const:
        const Literal *literal = attrs_get_tensor(node->attrs, "value");
        return add_elementwise(reader, formula_from_literal(reader->arena, node->scope->graph, literal),
                               extents, nullptr, 0);
    case OP_Identity:
    case PB_Broadcast:
        require_broadcast(reader, get_operand(reader, node, 0).extents, extents);
        return (Operand){get_operand(reader, node, 0).source, extents};
    case PB_Load:
    case PB_IndexedLoad:
    case PB_Iota: return read_load(reader, node, &tensor, extents);
    case OP_Concat: return read_concat(reader, node, extents);
    case PB_Reduce: return read_reduce(reader, node, extents);
    case PB_Store: return read_store(reader, node, &tensor, extents);
    default: return read_elementwise(reader, node, extents);
    }
}

// The inputs and outputs are those of the kernel's function in an ONNX export.
static void read_interface(KernelReader *reader, Scope *body) {
    Program *program = reader->program;
    Nodes inputs = scope_list_inputs(body, reader->arena);
    bind_symbols(reader, body, inputs);
    EACH (input, inputs) get_buffer(reader, *input, BUFFER_INPUT);
    program->input_count = inputs.count;
    program->output_count = body->output->operand_count;
    for (size_t i = 0; i < program->output_count; i++) {
        const Node *output = node_get_operand(body->output, i)->node;
        if (node_get_opcode(output) != PB_Output ||
            get_buffer(reader, output, BUFFER_OUTPUT)->index != program->input_count + i)
            program->failure_reason = "its results are not distinct Outputs";
    }
}

void program_read_kernel(Program *program, LoopContext *loops, const Node *kernel) {
    Arena *arena = program->arena;
    KernelReader reader = {.program = program,
                           .arena = arena,
                           .loops = loops,
                           .operands = hash_map_new(arena),
                           .buffers = hash_map_new(arena),
                           .known_checks = hash_map_new(arena)};
    ASSERT_SUCCEEDS(loops_read_axes(loops, kernel->bodies, &reader.axes, &reader.ignored_error));
    program->rank = reader.axes.sizes.rank;
    read_interface(&reader, kernel->bodies);
    Nodes sorted = scope_get_sorted_nodes(kernel->bodies, arena);
    size_t edge_count = 0;
    EACH (node, sorted) {
        if ((*node)->outer) program->failure_reason = "it captures an outer tensor";
        edge_count += MAX((*node)->operand_count, 1u);
        if (edge_count > MAX_EDGE_COUNT)
            program->failure_reason = arena_printf(arena, "its nodes have over %zu inputs", MAX_EDGE_COUNT);
        if (program->failure_reason) return;
        if (!(*node)->output_count || loops_is_buffer(*node) || node_get_opcode(*node) == OP_NoOp) continue;
        Operand result = read_node(&reader, *node);
        hash_map_get_or_add(&reader.operands, HASH_KEY(*node))->value = CLONE(arena, &result, 1);
    }
}
