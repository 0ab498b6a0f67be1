#include "transforms/fuse/cpu/convert.h"

#include "rewrite/match.h"

#include <stdio.h>

constexpr int MAX_PORT_COUNT = 64;
// An expression of more operators is stored instead of being computed twice.
constexpr int MAX_RECOMPUTED_COST = 2;

static void record_size(KernelConverter *converter, const Expr *size, const Expr *kernel_size) {
    if (!sym_is_constant(size))
        hash_map_get_or_add(&converter->sizes.known, HASH_KEY(size))->value = (void *)kernel_size;
}

// Returns the constant or the symbol by which an input declares `size`.
static const Expr *bind_size(KernelConverter *converter, const Expr *size) {
    LoopContext *loops = converter->draft.loops;
    if (sym_is_constant(size)) return sym_make_constant(loops->symbols, size->constant);
    HashMapEntry *entry = hash_map_get_or_add(&converter->symbols, HASH_KEY(size));
    if (entry->value) return entry->value;
    char name[32];
    snprintf(name, sizeof name, "s%zu", converter->symbols.count - 1);
    const char *interned = graph_intern_string(converter->analysis->graph, bytes_from_string(name));
    entry->value = (void *)sym_make_symbol(loops->symbols, interned, ESTIMATED_UNBOUND_SIZE);
    record_size(converter, size, entry->value);
    return entry->value;
}

static DraftBuffer *get_input(KernelConverter *converter, Value *value) {
    KernelDraft *draft = &converter->draft;
    HashMapEntry *entry = hash_map_get_or_add(&converter->buffers, HASH_KEY(value));
    if (entry->value) return entry->value;
    const AbstractValue *tensor = abstract_value_get(value);
    DraftBuffer *buffer = entry->value = NEW(draft->arena, DraftBuffer);
    *buffer = (DraftBuffer){.dtype = tensor->dtype, .shape.rank = tensor->rank, .source = value};
    for (int i = 0; i < tensor->rank; i++) buffer->shape.items[i] = bind_size(converter, tensor->dims[i]);
    PUSH(draft->arena, draft->inputs, buffer);
    return buffer;
}

// Symbols are sizes, so an element that may be negative cannot bind one.
static void bind_elements(KernelConverter *converter, Value *value) {
    const AbstractValue *tensor = abstract_value_get(value);
    const Expr **elements = abstract_value_get_elements(converter->analysis, tensor);
    LoopSizes sizes = {.rank = (int)abstract_value_count_elements(tensor)};
    bool is_valid = tensor->dtype == DT_INT64 && tensor->rank == 1;
    for (int i = 0; i < sizes.rank; i++) {
        is_valid &= sym_is_constant(elements[i]) ||
                    sym_is_at_least_constant(converter->analysis->symbols, elements[i], 0);
        sizes.items[i] = bind_size(converter, elements[i]);
    }
    if (!is_valid)
        draft_fail(&converter->draft, "an operand that gives sizes is not a vector of non-negative int64");
    get_input(converter, value)->elements = CLONE(converter->draft.arena, &sizes, 1);
}

bool converter_can_derive_size(const KernelConverter *converter, const Expr *size) {
    return candidates_can_derive_size(size, &converter->sizes.known, &converter->candidates->size_origins);
}

// Returns false if `size` is neither known nor a dimension of an input of the scope.
static bool add_size_origin(KernelConverter *converter, const Expr *size) {
    if (hash_map_get(&converter->sizes.known, HASH_KEY(size))) return true;
    const SizeOrigin *origin = hash_map_get(&converter->candidates->size_origins, HASH_KEY(size));
    return origin && get_input(converter, origin->value);
}

static void add_size_origins(KernelConverter *converter, const Expr *size) {
    if (sym_is_constant(size) || add_size_origin(converter, size)) return;
    for (const Term *term = size->terms; term < size->terms + size->term_count; term++) {
        for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++) {
            if (add_size_origin(converter, term->factors[i]->expr)) continue;
            add_size_origins(converter, term->factors[i]->left);
            add_size_origins(converter, term->factors[i]->right);
        }
    }
}

const Expr *converter_derive_size(KernelConverter *converter, const Expr *size) {
    if (!converter_can_derive_size(converter, size)) {
        draft_fail(&converter->draft, "a size does not follow from the shapes of the kernel's inputs");
        return converter->draft.loops->one;
    }
    add_size_origins(converter, size);
    return draft_check_size(&converter->draft, loop_size_substitute(&converter->sizes, size));
}

DraftTensor *converter_add_constant(KernelConverter *converter, const Literal *literal) {
    Graph *graph = converter->analysis->graph;
    Arena *arena = graph->arena;
    // The analysis may own `literal`.
    const void *element = blob_load(&graph->weights, literal->blob, converter->draft.arena);
    Attr value =
        attr_from_tensor(arena, "value", literal_new(&graph->weights, literal->dtype, 0, nullptr, element));
    return draft_add_tensor(&converter->draft,
                            (DraftTensor){.opcode = OP_Const,
                                          .attrs = attrs_set(arena, nullptr, value),
                                          .dtype = literal->dtype,
                                          .extents = draft_pad_shape(&converter->draft, &(LoopSizes){})});
}

DraftTensor *converter_add_size_value(KernelConverter *converter, const Expr *size) {
    KernelDraft *draft = &converter->draft;
    return draft_add_tensor(draft, (DraftTensor){.opcode = PB_Iota,
                                                 .dtype = DT_INT64,
                                                 .extents = draft_pad_shape(draft, &(LoopSizes){}),
                                                 .offset = size});
}

DraftTensor *converter_cast_tensor(KernelConverter *converter, DraftTensor *tensor, DType dtype) {
    if (tensor->dtype == dtype) return tensor;
    const Attrs *attrs = rewriter_make_int_attrs(converter->candidates->rewriter, "to", dtype);
    return draft_add_elementwise(&converter->draft, OP_Cast, attrs, dtype,
                                 CLONE(converter->draft.arena, &tensor, 1), 1);
}

static DraftTensor *convert_outer_value(KernelConverter *converter, Value *value, OperandRole role) {
    KernelDraft *draft = &converter->draft;
    const AbstractValue *tensor = abstract_value_get(value);
    if (role == OPERAND_LOADED) {
        DraftBuffer *buffer = get_input(converter, value);
        return draft_load_buffer(draft, buffer, draft_pad_shape(draft, &buffer->shape));
    }
    if (tensor->literal) return converter_add_constant(converter, tensor->literal);
    return converter_add_size_value(converter, converter_derive_size(converter, tensor->elements[0]));
}

static void record_shape(KernelConverter *converter, const Value *value, const DraftTensor *tensor) {
    const AbstractValue *shape = abstract_value_get(value);
    for (int i = 0; i < shape->rank; i++)
        record_size(converter, shape->dims[i], tensor->extents[converter->draft.rank - shape->rank + i]);
}

DraftTensor *converter_get_operand(KernelConverter *converter, const Node *node, uint32_t index) {
    Value *value = node_get_operand(node, index);
    if (!value) return nullptr;
    HashMapEntry *entry = hash_map_get_or_add(&converter->tensors, HASH_KEY(value));
    if (!entry->value)
        entry->value = convert_outer_value(converter, value, candidates_get(node)->roles[index]);
    DraftTensor *tensor = entry->value;
    // The node's sizes are then expressed by the extents of its operand, so that equal axes are recognised.
    record_shape(converter, value, tensor);
    return tensor;
}

// Returns whether every use of `value` is the second operand of a MatMul.
static bool is_second_factor(const Value *value) {
    EACH_USE (use, value) MATCH(node_get_opcode(use->user) == OP_MatMul && input_get_index(use) == 1);
    return true;
}

void converter_add_output(KernelConverter *converter, Value *value) {
    KernelDraft *draft = &converter->draft;
    EACH (result, converter->results)
        if (result->value == value) return;
    draft->origin = value->node;
    DraftTensor *tensor = hash_map_get(&converter->tensors, HASH_KEY(value));
    tensor = converter_cast_tensor(converter, tensor, abstract_value_get(value)->dtype);
    DraftBuffer *output =
        draft_add_output(draft, tensor, abstract_value_get(value)->rank, is_second_factor(value));
    if (!output->result) output->result = value;
    PUSH(draft->arena, converter->results, (KernelResult){.value = value, .output = output});
}

// Returns whether the first Load that varies along the last axis is contiguous along the second last instead.
static bool is_read_by_columns(const KernelDraft *draft, DraftTensor *tensor) {
    tensor = draft_get_current(tensor);
    MATCH(tensor->extents[draft->rank - 1] != draft->loops->one);
    if (tensor->buffer) return tensor->strides[draft->rank - 2] == draft->loops->one;
    for (uint32_t i = 0; i < tensor->operand_count; i++)
        if (tensor->operands[i] && tensor->operands[i]->extents[draft->rank - 1] != draft->loops->one)
            return is_read_by_columns(draft, tensor->operands[i]);
    return false;
}

// ONNX Runtime fuses a Transpose of the last two axes into a MatMul, which is faster than a strided copy.
static bool add_transposed_output(KernelConverter *converter, Value *value, DraftTensor *tensor) {
    KernelDraft *draft = &converter->draft;
    int rank = abstract_value_get(value)->rank, perm[MAX_RANK];
    MATCH(rank >= 2 && abstract_value_get(value)->dtype == DT_FLOAT32 && !tensor->reduced_axes &&
          is_read_by_columns(draft, tensor));
    MATCH(is_second_factor(value) && rewriter_can_create_op(converter->candidates->rewriter, OP_Transpose));
    for (int i = 0; i < draft->rank; i++) perm[i] = converter_swap_last_axes(i, draft->rank);
    const DraftBuffer *output =
        draft_add_output(draft, draft_transpose_tensor(draft, tensor, perm), rank, true);
    PUSH(draft->arena, converter->results,
         (KernelResult){.value = value, .output = output, .is_transposed = true});
    return true;
}

static bool is_used_outside(const KernelConverter *converter, const Value *value) {
    EACH_USE (use, value)
        if (candidates_get(use->user)->group != converter && !candidates_get(use->user)->computes_sizes)
            return true;
    return false;
}

// Data movement copies the expression that it applies to, so another user would compute it again.
static bool is_recomputed(const KernelConverter *converter, const Value *value) {
    int user_count = 0;
    bool is_moved = false;
    EACH_USE (use, value) {
        if (candidates_get(use->user)->group != converter) continue;
        user_count++;
        is_moved |= candidates_is_movement(use->user) || node_get_opcode(use->user) == OP_Gather;
    }
    return is_moved && user_count > 1;
}

static void convert_node(KernelConverter *converter, Node *node) {
    KernelDraft *draft = &converter->draft;
    DraftTensor **results = NEW_ARRAY(draft->arena, DraftTensor *, node->output_count);
    draft->origin = node;
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (candidates_get(node)->roles[i] == OPERAND_BOUND)
            bind_elements(converter, node_get_operand(node, i));
    converter_convert_operator(converter, node, results);
    for (uint32_t i = 0; i < node->output_count && !draft->failure_reason; i++) {
        Value *value = &node->outputs[i];
        hash_map_get_or_add(&converter->tensors, HASH_KEY(value))->value = results[i];
        record_shape(converter, value, results[i]);
        if (is_used_outside(converter, value) && !add_transposed_output(converter, value, results[i]))
            converter_add_output(converter, value);
        if (results[i]->cost > MAX_RECOMPUTED_COST && is_recomputed(converter, value))
            draft_materialize_tensor(draft, results[i]);
    }
    if (draft->inputs.count > MAX_PORT_COUNT || draft->outputs.count > MAX_PORT_COUNT)
        draft_fail(draft, "the kernel would have too many inputs or outputs");
}

static int get_max_rank(const Node *node) {
    int rank = 1;
    for (uint32_t i = 0; i < node->output_count; i++)
        rank = MAX(rank, abstract_value_get(&node->outputs[i])->rank);
    for (uint32_t i = 0; i < node->operand_count; i++)
        rank = MAX(rank, abstract_value_get(node_get_operand(node, i))->rank);
    return rank;
}

KernelConverter *converter_convert_group(const Candidates *candidates, LoopContext *loops, Nodes nodes,
                                         Arena *arena) {
    KernelConverter *converter = NEW(arena, KernelConverter);
    *converter = (KernelConverter){.draft = {.loops = loops, .arena = arena},
                                   .candidates = candidates,
                                   .analysis = candidates->rewriter->analysis,
                                   .buffers = hash_map_new(arena),
                                   .tensors = hash_map_new(arena),
                                   .symbols = hash_map_new(arena),
                                   .sizes = {.symbols = loops->symbols, .known = hash_map_new(arena)}};
    EACH (node, nodes) {
        candidates_get(*node)->group = converter;
        converter->draft.rank = MAX(converter->draft.rank, get_max_rank(*node));
    }
    EACH (node, nodes) {
        cancellation_check();
        if (!converter->draft.failure_reason) convert_node(converter, *node);
    }
    return converter;
}
