// shape-arithmetic: computes each shape tensor once, with the minimum number of nodes.
//
// A tensor whose symbolic elements equal those of an earlier one is replaced by it. Otherwise it is rebuilt
// from earlier tensors, if that adds fewer nodes than become dead. Each step removes nodes, so the rule
// terminates.
#include "transforms/simplify/rules.h"

static constexpr int MAX_DEAD_NODES = 24;
static constexpr int MAX_REUSED_NODES = 32;
static constexpr int MAX_BUILT_NODES = 12;

// An element of an earlier shape vector.
typedef struct {
    Value *vector;
    int64_t index;
} ElementSource;

typedef struct {
    Rewriter *rewriter;
    Node *anchor;
    bool is_trial; // only counts nodes, and returns placeholder values
    int cost;      // the number of nodes that a trial would create
    const Node *reused[MAX_REUSED_NODES];
    int reused_count;
} Builder;

static HashMapEntry *get_value_entry(Rewriter *rewriter, const Scope *scope, DType dtype, int rank,
                                     const Expr *const *elements, int64_t count) {
    Buffer *key = rewriter->key;
    key->size = 0;
    buffer_append(key, (int64_t[]){scope->id, dtype, rank}, 3 * sizeof(int64_t));
    buffer_append(key, elements, (size_t)count * sizeof(Expr *));
    return hash_map_get_or_add(&rewriter->shape_values, buffer_get_bytes(key));
}

static Value *get_live_value(Value *value) {
    return value && value->node->scope ? value : nullptr;
}

static HashMapEntry *get_source_entry(Rewriter *rewriter, const Scope *scope, const Expr *element) {
    const void *key[] = {scope, element};
    return hash_map_get_or_add(&rewriter->shape_sources, HASH_KEY(key));
}

static const ElementSource *find_element_source(const Builder *builder, const Expr *element) {
    const ElementSource *source =
        sym_is_constant(element)
            ? nullptr
            : get_source_entry(builder->rewriter, builder->anchor->scope, element)->value;
    return source && get_live_value(source->vector) ? source : nullptr;
}

static Value *reuse_value(Builder *builder, Value *value) {
    if (!value || builder->reused_count == MAX_REUSED_NODES) return nullptr;
    builder->reused[builder->reused_count++] = value->node;
    return value;
}

static Value *find_existing_value(Builder *builder, int rank, const Expr *const *elements, int count) {
    return reuse_value(builder, get_live_value(get_value_entry(builder->rewriter, builder->anchor->scope,
                                                               DT_INT64, rank, elements, count)
                                                   ->value));
}

static Value *emit_operation(Builder *builder, OpCode code, Value *const *operands, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!operands[i]) return nullptr;
    if (!rewriter_can_create_op(builder->rewriter, code)) return nullptr;
    if (builder->is_trial) return ++builder->cost <= MAX_BUILT_NODES ? builder->anchor->outputs : nullptr;
    Rewriter *rewriter = builder->rewriter;
    Node *node = node_add(builder->anchor, code,
                          code == OP_Concat ? rewriter_make_int_attrs(rewriter, "axis", 0) : nullptr,
                          operands, count, 1);
    if (code == OP_Unsqueeze || code == OP_Squeeze)
        rewriter_set_list_operand(rewriter, node, "axes", (int64_t[]){0}, 1);
    return rewriter_notify_inserted(rewriter, node)->outputs;
}

static Value *emit_constant(Builder *builder, int rank, const int64_t *values, int count) {
    return builder->is_trial ? builder->anchor->outputs
                             : rewriter_emit_constant(builder->rewriter, builder->anchor, DT_INT64, rank,
                                                      &(int64_t){count}, values);
}

static Value *build_shape_tensor(Builder *builder, int rank, const Expr *const *elements, int count);

static Value *build_operation(Builder *builder, OpCode code, int rank, const Expr *left, const Expr *right) {
    if (!left || !right || builder->cost > MAX_BUILT_NODES) return nullptr;
    Value *first = build_shape_tensor(builder, rank, &left, 1);
    return first ? emit_operation(builder, code, VALUES(first, build_shape_tensor(builder, rank, &right, 1)))
                 : nullptr;
}

static Value *build_arithmetic(Builder *builder, int rank, const Expr *element) {
    Symbols *symbols = builder->rewriter->analysis->symbols;
    Term last = element->terms[element->term_count - 1];
    if (element->constant || element->term_count > 1) {
        const Expr *part = element->constant ? sym_make_constant(symbols, element->constant)
                                             : sym_from_terms(symbols, &last, 1, 0);
        bool subtracts = !element->constant && last.coefficient < 0;
        return build_operation(builder, subtracts ? OP_Sub : OP_Add, rank,
                               sym_subtract(symbols, element, part),
                               sym_scale(symbols, part, subtracts ? -1 : 1, 0));
    }
    const Atom *atom = sym_get_atom(element);
    if (!atom) {
        const Expr *factor =
            last.coefficient != 1 ? sym_make_constant(symbols, last.coefficient) : last.factors[0]->expr;
        if (last.coefficient == 1) {
            memmove(last.factors, last.factors + 1, (SYM_MAX_FACTORS - 1) * sizeof(Atom *));
            last.factors[SYM_MAX_FACTORS - 1] = nullptr;
        }
        last.coefficient = 1;
        return build_operation(builder, OP_Mul, rank, sym_from_terms(symbols, &last, 1, 0), factor);
    }
    bool is_plain_division = atom->kind == ATOM_DIVIDE && sym_is_constant(atom->right) &&
                             sym_is_at_least_constant(symbols, atom->left, 0);
    return is_plain_division ? build_operation(builder, OP_Div, rank, atom->left, atom->right) : nullptr;
}

// Returns the length of the longest prefix of `elements` that is all constants, or all from one earlier
// vector.
static int count_run_length(const Builder *builder, const Expr *const *elements, int count) {
    const ElementSource *first = find_element_source(builder, elements[0]), *next;
    int length = 1;
    while (length < count &&
           (first ? (next = find_element_source(builder, elements[length])) && next->vector == first->vector
                  : sym_is_constant(elements[0]) && sym_is_constant(elements[length])))
        length++;
    return length;
}

static Value *build_concat(Builder *builder, const Expr *const *elements, int count) {
    Value *parts[MAX_TRACKED_ELEMENTS];
    size_t part_count = 0;
    for (int offset = 0, length; offset < count; offset += length) {
        length = count_run_length(builder, elements + offset, count - offset);
        parts[part_count] = build_shape_tensor(builder, 1, elements + offset, length);
        if (!parts[part_count++]) return nullptr;
    }
    return emit_operation(builder, OP_Concat, parts, part_count);
}

static Value *build_shape_tensor(Builder *builder, int rank, const Expr *const *elements, int count) {
    Value *found = sym_is_constant(elements[0]) && count == 1
                       ? nullptr
                       : find_existing_value(builder, rank, elements, count);
    if (found) return found;
    if (count_run_length(builder, elements, count) < count) return build_concat(builder, elements, count);
    int64_t numbers[MAX_TRACKED_ELEMENTS];
    const ElementSource *source = find_element_source(builder, elements[0]);
    for (int i = 0; i < count; i++)
        numbers[i] = source ? find_element_source(builder, elements[i])->index : elements[i]->constant;
    if (sym_is_constant(elements[0])) return emit_constant(builder, rank, numbers, count);
    if (source)
        return emit_operation(
            builder, OP_Gather,
            VALUES(reuse_value(builder, source->vector), emit_constant(builder, rank, numbers, count)));
    found = find_existing_value(builder, !rank, elements, 1);
    return found ? emit_operation(builder, rank ? OP_Unsqueeze : OP_Squeeze, &found, 1)
                 : build_arithmetic(builder, rank, elements[0]);
}

static bool is_listed_node(const Node *const *nodes, int count, const Node *node) {
    for (int i = 0; i < count; i++)
        if (nodes[i] == node) return true;
    return false;
}

// Returns the number of nodes that would become dead with the anchor, given that the reused nodes stay.
static int count_dead_nodes(const Builder *builder) {
    const Node *dead[MAX_DEAD_NODES] = {builder->anchor};
    int count = 1;
    for (int i = 0; i < count; i++) {
        for (uint32_t j = 0; j < dead[i]->operand_count && count < MAX_DEAD_NODES; j++) {
            const Value *value = node_get_operand(dead[i], j);
            const Node *node = rewriter_get_producer(builder->rewriter, value);
            bool is_dead = node && abstract_value_get(value)->elements && value->use_count < MAX_DEAD_NODES &&
                           rewrite_has_only_first_output_used(node) && !is_listed_node(dead, count, node) &&
                           !is_listed_node(builder->reused, builder->reused_count, node);
            if (is_dead)
                EACH_USE (use, value) is_dead &= is_listed_node(dead, count, use->user);
            if (is_dead) dead[count++] = node;
        }
    }
    return count;
}

static void record_shape_tensor(Rewriter *rewriter, HashMapEntry *entry, const Node *node,
                                const AbstractValue *result, int64_t count) {
    Value *value = entry->value = node->outputs;
    for (int64_t i = 0; i < count && result->rank == 1 && result->dtype == DT_INT64; i++) {
        if (sym_is_constant(result->elements[i])) continue;
        HashMapEntry *source = get_source_entry(rewriter, node->scope, result->elements[i]);
        const ElementSource *known = source->value;
        if (!known || !get_live_value(known->vector))
            source->value = CLONE(rewriter->arena, (&(ElementSource){.vector = value, .index = i}), 1);
    }
}

// From opset 15, Shape can itself select a range of axes.
static bool narrow_shape(Rewriter *rewriter, Node *node, const AbstractValue *result, int count) {
    const Node *shape =
        result->rank == 1 && result->dtype == DT_INT64
            ? rewriter_match_single_use_producer(rewriter, node_get_operand(node, 0), OP_Shape)
            : nullptr;
    MATCH(shape && rewriter_can_create_op(rewriter, OP_Shape) && scope_get_opset(node->scope, "") >= 15 &&
          (node_get_opcode(node) == OP_Gather || node_get_opcode(node) == OP_Slice));
    const AbstractValue *x = abstract_value_get(node_get_operand(shape, 0));
    for (int start = 0; start + count <= x->rank; start++) {
        if (memcmp(x->dims + start, result->elements, (size_t)count * sizeof(Expr *)) != 0) continue;
        // Later nodes may still be rewritten to use the whole shape.
        MATCH(rewriter_defer_to_second_iteration(rewriter));
        Arena *arena = rewriter->graph->arena;
        return rewriter_replace_op_in_place(rewriter, node, OP_Shape,
                                            attrs_set(arena,
                                                      rewriter_make_int_attrs(rewriter, "start", start),
                                                      attr_from_int(arena, "end", start + count)),
                                            VALUES(node_get_operand(shape, 0)));
    }
    return false;
}

// Bypasses a node that is computed only for its shape, if its first operand has the same shape.
static bool bypass_shape_operand(Rewriter *rewriter, Node *shape) {
    const Value *operand = node_get_operand(shape, 0);
    const Node *node = rewrite_has_single_use(operand) ? rewriter_get_producer(rewriter, operand) : nullptr;
    Value *earlier = node ? node_get_operand(node, 0) : nullptr;
    return earlier &&
           abstract_value_has_same_shape(abstract_value_get(earlier), abstract_value_get(operand)) &&
           rewriter_replace_operand(rewriter, shape, 0, earlier);
}

static bool simplify_shape_tensor(Rewriter *rewriter, Node *node) {
    MATCH(node->output_count == 1 && node_is_operation(node) && !node->bodies &&
          node_get_opcode(node) != OP_Identity && node_get_opcode(node) != OP_Call);
    if (node_get_opcode(node) == OP_Shape && bypass_shape_operand(rewriter, node)) return true;
    const AbstractValue *result = abstract_value_get_result(node);
    MATCH(result->elements && !result->literal && result->rank <= 1);
    int count = (int)abstract_value_count_elements(result);
    for (int i = 0; i < count; i++) MATCH(result->elements[i]);
    HashMapEntry *entry =
        get_value_entry(rewriter, node->scope, result->dtype, result->rank, result->elements, count);
    Value *earlier = get_live_value(entry->value);
    if (earlier)
        return earlier != node->outputs && rewriter_can_replace_uses(rewriter, node->outputs, earlier) &&
               rewriter_replace_node(rewriter, node, earlier);
    Builder trial = {.rewriter = rewriter, .anchor = node, .is_trial = true};
    if (count > 0 && result->dtype == DT_INT64 && node_get_opcode(node) != OP_Shape &&
        build_shape_tensor(&trial, result->rank, result->elements, count) &&
        trial.cost < count_dead_nodes(&trial))
        return rewriter_replace_node(rewriter, node,
                                     build_shape_tensor(&(Builder){.rewriter = rewriter, .anchor = node},
                                                        result->rank, result->elements, count));
    record_shape_tensor(rewriter, entry, node, result, count);
    return narrow_shape(rewriter, node, result, count);
}

const Rule shape_arithmetic_rule = {
    .name = "shape-arithmetic", .ops = nullptr, .apply = simplify_shape_tensor};
