// Emits the ONNX nodes that compute symbolic sizes at run time.
#include "ir/loops/decomposer.h"
#include "ir/order.h"
#include "ir/schema/schema.h"

constexpr int FIRST_OPSET_WITH_AXES_INPUT = 13;

// The run-time source of a symbol: dimension or element `index` of `buffer`.
typedef struct {
    Value *buffer;
    int64_t index;
    bool is_element; // false for a dimension
} SizeSource;

Value *decomposer_emit_node(KernelDecomposer *decomposer, OpCode opcode, const Attr *attr,
                            Value *const *operands, size_t count) {
    int first_opset = schema_get_first_opset(opcode);
    if (first_opset > decomposer->opset)
        decomposer->failure_reason =
            arena_printf(decomposer->scratch, "the decomposition uses %s, which needs opset %d",
                         schema_get_signature(opcode)->name, first_opset);
    const Attrs *attrs = attr ? attrs_set(decomposer->body->graph->arena, nullptr, *attr) : nullptr;
    return node_add(decomposer->anchor, opcode, attrs, operands, count, 1)->outputs;
}

static Value *emit_constant(KernelDecomposer *decomposer, int64_t value) {
    return constant_add(decomposer->anchor,
                        literal_new(&decomposer->body->graph->weights, DT_INT64, 0, nullptr, &value));
}

Value *decomposer_emit_vector(KernelDecomposer *decomposer, const int64_t *values, int count) {
    return constant_add(decomposer->anchor, literal_new(&decomposer->body->graph->weights, DT_INT64, 1,
                                                        &(int64_t){count}, values));
}

Value *decomposer_emit_with_axes(KernelDecomposer *decomposer, OpCode opcode, Value *value,
                                 const int64_t *axes, int count) {
    if (!count) return value;
    if (decomposer->opset >= FIRST_OPSET_WITH_AXES_INPUT)
        return DECOMPOSER_EMIT(decomposer, opcode, nullptr, value,
                               decomposer_emit_vector(decomposer, axes, count));
    Attr attr = attr_from_ints(decomposer->body->graph->arena, "axes", axes, (size_t)count);
    return DECOMPOSER_EMIT(decomposer, opcode, &attr, value);
}

static void add_size_sources(KernelDecomposer *decomposer, SizePairs *pairs, const LoopSizes *declared,
                             SizeSource source) {
    for (; source.index < declared->rank; source.index++) {
        const char *name = arena_printf(decomposer->scratch, "%zu", pairs->count);
        const Expr *symbol = sym_make_symbol(decomposer->binding.symbols, name, ESTIMATED_UNBOUND_SIZE);
        hash_map_get_or_add(&decomposer->sources, HASH_KEY(symbol))->value =
            CLONE(decomposer->scratch, &source, 1);
        PUSH(decomposer->scratch, *pairs,
             (SizePair){.declared = declared->items[source.index], .actual = symbol});
    }
}

static void bind_inputs(KernelDecomposer *decomposer) {
    Nodes inputs = scope_list_inputs(decomposer->body, decomposer->scratch);
    SizePairs pairs = {};
    LoopSizes declared;
    Error ignored_error;
    decomposer->binding.symbols = symbols_new(decomposer->scratch);
    decomposer->sources = decomposer->computed = hash_map_new(decomposer->scratch);
    EACH (input, inputs) {
        Value *buffer = (*input)->outputs;
        const Attr *elements = attrs_find(buffer->info.attrs, "sizes");
        if (loops_read_shape(decomposer->loops, buffer, &declared, &ignored_error))
            add_size_sources(decomposer, &pairs, &declared, (SizeSource){.buffer = buffer});
        if (elements && loop_sizes_read_attr(decomposer->loops, elements, &declared, &ignored_error))
            add_size_sources(decomposer, &pairs, &declared,
                             (SizeSource){.buffer = buffer, .index = 0, .is_element = true});
    }
    decomposer->binding = loop_sizes_bind(decomposer->binding.symbols, pairs, decomposer->scratch);
}

static Value *emit_expression(KernelDecomposer *decomposer, const Expr *size);

static Value *emit_atom(KernelDecomposer *decomposer, const Atom *atom) {
    const SizeSource *source = hash_map_get(&decomposer->sources, HASH_KEY(atom->expr));
    if (source) {
        Value *vector = source->is_element ? source->buffer
                                           : DECOMPOSER_EMIT(decomposer, OP_Shape, nullptr, source->buffer);
        return DECOMPOSER_EMIT(decomposer, OP_Gather, nullptr, vector,
                               emit_constant(decomposer, source->index));
    }
    Value *left = emit_expression(decomposer, atom->left), *right = emit_expression(decomposer, atom->right);
    // Div rounds towards zero, but Mod has the sign of the divisor.
    if (atom->kind == ATOM_DIVIDE)
        return DECOMPOSER_EMIT(decomposer, OP_Div, nullptr,
                               DECOMPOSER_EMIT(decomposer, OP_Sub, nullptr, left,
                                               DECOMPOSER_EMIT(decomposer, OP_Mod, nullptr, left, right)),
                               right);
    Value *takes_right =
        atom->kind == ATOM_BROADCAST
            ? DECOMPOSER_EMIT(decomposer, OP_Equal, nullptr, left, emit_constant(decomposer, 1))
            : DECOMPOSER_EMIT(decomposer, atom->kind == ATOM_MIN ? OP_Greater : OP_Less, nullptr, left,
                              right);
    return DECOMPOSER_EMIT(decomposer, OP_Where, nullptr, takes_right, right, left);
}

static Value *emit_sum(KernelDecomposer *decomposer, const Expr *size) {
    Value *sum = size->constant || !size->term_count ? emit_constant(decomposer, size->constant) : nullptr;
    for (const Term *term = size->terms; term < size->terms + size->term_count; term++) {
        Value *product = term->coefficient == 1 ? nullptr : emit_constant(decomposer, term->coefficient);
        for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++) {
            Value *factor = emit_expression(decomposer, term->factors[i]->expr);
            product = product ? DECOMPOSER_EMIT(decomposer, OP_Mul, nullptr, product, factor) : factor;
        }
        sum = sum ? DECOMPOSER_EMIT(decomposer, OP_Add, nullptr, sum, product) : product;
    }
    return sum;
}

static Value *emit_expression(KernelDecomposer *decomposer, const Expr *size) {
    HashMapEntry *entry = hash_map_get_or_add(&decomposer->computed, HASH_KEY(size));
    if (!entry->value)
        entry->value =
            sym_get_atom(size) ? emit_atom(decomposer, sym_get_atom(size)) : emit_sum(decomposer, size);
    return entry->value;
}

Value *decomposer_emit_size(KernelDecomposer *decomposer, const Expr *size) {
    if (sym_is_constant(size)) return emit_constant(decomposer, size->constant);
    if (!decomposer->binding.symbols) bind_inputs(decomposer);
    const Expr *actual = loop_size_substitute(&decomposer->binding, size);
    if (actual && !actual->has_anonymous_symbol) return emit_expression(decomposer, actual);
    decomposer->failure_reason = arena_printf(
        decomposer->scratch, "the size %.100s does not follow from the shapes of the kernel's inputs",
        loop_size_format(decomposer->loops, size));
    return emit_constant(decomposer, 0);
}

Value *decomposer_emit_sizes(KernelDecomposer *decomposer, const LoopSizes *sizes) {
    Attr numbers = loop_sizes_make_attr(decomposer->loops, decomposer->scratch, "", sizes),
         axis = attr_from_int(decomposer->body->graph->arena, "axis", 0);
    if (numbers.kind == ATTR_INT) return decomposer_emit_vector(decomposer, numbers.ints, sizes->rank);
    Value *elements[MAX_RANK];
    for (int i = 0; i < sizes->rank; i++)
        elements[i] = decomposer_emit_with_axes(
            decomposer, OP_Unsqueeze, decomposer_emit_size(decomposer, sizes->items[i]), &(int64_t){}, 1);
    return decomposer_emit_node(decomposer, OP_Concat, &axis, elements, (size_t)sizes->rank);
}
