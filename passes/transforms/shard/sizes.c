#include "transforms/shard/sizes.h"

#include <stdckdint.h>

// Larger sizes fit in no memory, and their products with device numbers and strides could overflow.
constexpr int64_t MAX_SIZE = INT64_C(1) << 36;

// A size, and the outermost scope in which it can be computed.
typedef struct {
    SizeExpr *size;
    const Scope *scope;
} SymbolSource;

bool size_is_uniform(const SizeExpr *size) {
    for (size_t i = 1; i < size->count; i++) MATCH(size->estimates[i] == size->estimates[0]);
    return size_is_static(size);
}

static SizeExpr *intern_constants(SizeBuilder *sizes, const int64_t *entries, size_t count) {
    Arena *arena = sizes->builder->arena;
    HashMapEntry *entry =
        hash_map_get_or_add(&sizes->constants, (Bytes){(const char *)entries, count * sizeof *entries});
    if (!entry->value)
        entry->value = CLONE(
            arena,
            (&(SizeExpr){.opcode = OP_Const, .count = count, .estimates = CLONE(arena, entries, count)}), 1);
    return entry->value;
}

SizeExpr *size_make_constant(SizeBuilder *sizes, int64_t value) {
    return intern_constants(sizes, &value, 1);
}

// Estimates of symbolic sizes are unbounded, so overflow wraps around.
static int64_t evaluate_operator(OpCode opcode, int64_t a, int64_t b) {
    int64_t result;
    switch (opcode) {
    case OP_Add: ckd_add(&result, a, b); return result;
    case OP_Sub: ckd_sub(&result, a, b); return result;
    case OP_Mul: ckd_mul(&result, a, b); return result;
    case OP_Div: return a / MAX(b, 1);
    case OP_Min: return MIN(a, b);
    default: return MAX(a, b);
    }
}

static bool is_identity_element(OpCode opcode, const SizeExpr *size) {
    bool is_additive = opcode == OP_Add || opcode == OP_Sub,
         is_multiplicative = opcode == OP_Mul || opcode == OP_Div;
    return size_is_static(size) && size->count == 1 && (is_additive || is_multiplicative) &&
           size->estimates[0] == is_multiplicative;
}

SizeExpr *size_apply_operator(SizeBuilder *sizes, OpCode opcode, SizeExpr *left, SizeExpr *right) {
    if (!left || !right) return nullptr;
    if (is_identity_element(opcode, right)) return left;
    if ((opcode == OP_Add || opcode == OP_Mul) && is_identity_element(opcode, left)) return right;
    uintptr_t key[] = {opcode, (uintptr_t)left, (uintptr_t)right};
    HashMapEntry *entry = hash_map_get_or_add(&sizes->formulas, HASH_KEY(key));
    if (entry->value) return entry->value;
    SizeExpr size = {.opcode = opcode, .left = left, .right = right, .count = MAX(left->count, right->count)};
    size.estimates = NEW_ARRAY(sizes->builder->arena, int64_t, size.count);
    for (size_t i = 0; i < size.count; i++)
        size.estimates[i] =
            evaluate_operator(opcode, size_get_estimate(left, i), size_get_estimate(right, i));
    bool is_foldable = size_is_static(left) && size_is_static(right);
    return entry->value = is_foldable ? intern_constants(sizes, size.estimates, size.count)
                                      : CLONE(sizes->builder->arena, &size, 1);
}

SizeExpr *size_apply_constant(SizeBuilder *sizes, OpCode opcode, SizeExpr *left, int64_t right) {
    return size_apply_operator(sizes, opcode, left, size_make_constant(sizes, right));
}

static SizeExpr *find_source(SizeBuilder *sizes, const Expr *symbol) {
    const SymbolSource *source = hash_map_get(&sizes->sources, HASH_KEY(symbol));
    const Scope *scope = sizes->builder->anchor->scope;
    while (source && scope != source->scope && scope->owner) scope = scope->owner->scope;
    return source && scope == source->scope ? source->size : nullptr;
}

static void set_source(SizeBuilder *sizes, const Expr *expr, SizeExpr *size) {
    hash_map_get_or_add(&sizes->sources, HASH_KEY(expr))->value = CLONE(
        sizes->builder->arena, (&(SymbolSource){.size = size, .scope = sizes->builder->anchor->scope}), 1);
}

static bool needs_source(SizeBuilder *sizes, const Expr *expr) {
    return expr && !sym_is_constant(expr) && !size_from_expr(sizes, expr);
}

void size_bind_symbol(SizeBuilder *sizes, const Expr *symbol, SizeExpr *size) {
    if (!needs_source(sizes, symbol)) return;
    if (sym_get_atom(symbol)) sym_get_atom(symbol)->estimate = (double)size->estimates[0];
    set_source(sizes, symbol, size);
}

void size_register_symbol_source(SizeBuilder *sizes, const Expr *symbol, Value *tensor, int axis) {
    if (!needs_source(sizes, symbol)) return;
    Arena *arena = sizes->builder->arena;
    SizeExpr size = {.opcode = OP_Shape,
                     .source_tensor = tensor,
                     .axis = axis,
                     .count = 1,
                     .estimates = NEW(arena, int64_t)};
    size.estimates[0] = (int64_t)MAX(MIN(sym_estimate(symbol), INT32_MAX), 0);
    size_bind_symbol(sizes, symbol, CLONE(arena, &size, 1));
}

static SizeExpr *size_from_atom(SizeBuilder *sizes, const Atom *atom) {
    static const OpCode opcodes[] = {
        [ATOM_DIVIDE] = OP_Div, [ATOM_MIN] = OP_Min, [ATOM_MAX] = OP_Max, [ATOM_BROADCAST] = OP_Expand};
    SizeExpr *source = find_source(sizes, atom->expr);
    if (source || atom->kind == ATOM_SYMBOL) return source;
    if (atom->kind == ATOM_DIVIDE &&
        !(sym_is_constant(atom->right) && sym_is_at_least_constant(sizes->symbols, atom->left, 0)))
        return nullptr;
    return size_apply_operator(sizes, opcodes[atom->kind], size_from_expr(sizes, atom->left),
                               size_from_expr(sizes, atom->right));
}

SizeExpr *size_from_expr(SizeBuilder *sizes, const Expr *expr) {
    if (!expr || expr->constant > MAX_SIZE || expr->constant < -MAX_SIZE) return nullptr;
    if (sym_is_constant(expr)) return size_make_constant(sizes, expr->constant);
    SizeExpr *source = find_source(sizes, expr);
    if (source) return source;
    SizeExpr *sum = size_make_constant(sizes, expr->constant);
    for (const Term *term = expr->terms; term < expr->terms + expr->term_count; term++) {
        SizeExpr *product = size_make_constant(sizes, term->coefficient);
        for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++)
            product = size_apply_operator(sizes, OP_Mul, size_from_atom(sizes, term->factors[i]), product);
        sum = size_apply_operator(sizes, OP_Add, product, sum);
    }
    if (sum) set_source(sizes, expr, sum); // memoised, since every tensor's sizes are looked up
    return sum;
}

bool size_can_compute_spec(SizeBuilder *sizes, ShardingSpec spec) {
    return size_from_expr(sizes, spec.outer) && size_from_expr(sizes, spec.units) &&
           size_from_expr(sizes, spec.block) &&
           size_from_expr(sizes, sharding_get_axis_size(sizes->symbols, spec));
}

static Value *build_formula(NodeBuilder *builder, OpCode opcode, Value *left, Value *right) {
    if (opcode == OP_Expand)
        return BUILD(builder, OP_Where, nullptr,
                     BUILD(builder, OP_Equal, nullptr, left, builder_emit_int(builder, 1)), right, left);
    // Min and Max take integers only from opset 12.
    if ((opcode != OP_Min && opcode != OP_Max) || scope_get_opset(builder->graph->root, "") >= 12)
        return BUILD(builder, opcode, nullptr, left, right);
    return BUILD(builder, OP_Where, nullptr,
                 BUILD(builder, opcode == OP_Min ? OP_Less : OP_Greater, nullptr, left, right), left, right);
}

Value *size_emit_table(SizeBuilder *sizes, SizeExpr *size) {
    NodeBuilder *builder = sizes->builder;
    if (size->value) return size->value;
    if (size_is_static(size)) return size->value = builder_emit_ints(builder, size->estimates, size->count);
    Value *left = size->source_tensor ? BUILD(builder, OP_Shape, nullptr, size->source_tensor)
                                      : size_emit_table(sizes, size->left);
    return size->value =
               size->source_tensor
                   ? BUILD(builder, OP_Gather, nullptr, left, builder_emit_int(builder, size->axis))
                   : build_formula(builder, size->opcode, left, size_emit_table(sizes, size->right));
}

Value *size_emit_local(SizeBuilder *sizes, SizeExpr *size) {
    NodeBuilder *builder = sizes->builder;
    if (size_is_uniform(size)) return builder_emit_int(builder, size->estimates[0]);
    Value *table = size_emit_table(sizes, size);
    if (size->count == 1) return table;
    return BUILD(builder, OP_Gather, nullptr, table,
                 BUILD(builder, OP_Reshape, nullptr, sizes->device_id, builder_emit_int(builder, 1)));
}

// Returns the table of d * units / device_count, for `count` values of d starting at `first_device`.
static SizeExpr *compute_shard_bounds(SizeBuilder *sizes, SizeExpr *units, int64_t first_device,
                                      size_t count) {
    int64_t *device_ids = NEW_ARRAY(sizes->builder->arena, int64_t, count);
    for (size_t i = 0; i < count; i++) device_ids[i] = first_device + (int64_t)i;
    return size_apply_constant(
        sizes, OP_Div, size_apply_operator(sizes, OP_Mul, intern_constants(sizes, device_ids, count), units),
        (int64_t)sizes->device_count);
}

SizeExpr *size_count_owned_units(SizeBuilder *sizes, SizeExpr *unit_count) {
    return size_apply_operator(sizes, OP_Sub, compute_shard_bounds(sizes, unit_count, 1, sizes->device_count),
                               compute_shard_bounds(sizes, unit_count, 0, sizes->device_count));
}

const ShardRanges *size_get_shard_ranges(SizeBuilder *sizes, ShardingSpec spec) {
    SizeExpr *units = size_from_expr(sizes, spec.units), *block = size_from_expr(sizes, spec.block);
    // If `spec.outer` is 0, the axis is empty and no device has rows.
    if (!sym_is_at_least_constant(sizes->symbols, spec.outer, 1))
        block = size_apply_operator(sizes, OP_Mul, block,
                                    size_apply_constant(sizes, OP_Min, size_from_expr(sizes, spec.outer), 1));
    SizeExpr *key[] = {units, block};
    HashMapEntry *entry = hash_map_get_or_add(&sizes->shard_ranges, HASH_KEY(key));
    if (entry->value) return entry->value;
    SizeExpr *first_units = compute_shard_bounds(sizes, units, 0, sizes->device_count),
             *end_units = compute_shard_bounds(sizes, units, 1, sizes->device_count);
    SizeExpr *padded_end_units =
        size_apply_operator(sizes, OP_Max, end_units, size_apply_constant(sizes, OP_Add, first_units, 1));
    ShardRanges *ranges = entry->value = NEW(sizes->builder->arena, ShardRanges);
    ranges->bounds = size_apply_operator(
        sizes, OP_Mul, compute_shard_bounds(sizes, units, 0, sizes->device_count + 1), block);
    ranges->starts = size_apply_operator(sizes, OP_Mul, first_units, block);
    ranges->stops = size_apply_operator(sizes, OP_Mul,
                                        size_apply_operator(sizes, OP_Min, padded_end_units, units), block);
    ranges->stored_rows = size_apply_operator(sizes, OP_Sub, ranges->stops, ranges->starts);
    ranges->total = size_apply_operator(sizes, OP_Mul, units, block);
    return ranges;
}
