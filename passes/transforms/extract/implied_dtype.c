#include "transforms/extract/implied_dtype.h"

#include "analysis/analysis.h"
#include "ir/schema/schema.h"

// A breadth-first search through the tensors that must have the same dtype.
typedef struct {
    Arena *arena;   // holds `seen` and `pending`
    HashMap seen;   // tensors, and pairs of a node and a type variable
    Values pending; // the worklist
    DType dtype;    // the result
} DTypeSearch;

static bool add_to_seen_set(DTypeSearch *search, Bytes key) {
    HashMapEntry *entry = hash_map_get_or_add(&search->seen, key);
    bool is_new = !entry->value;
    entry->value = search;
    return is_new;
}

static void add_tensor(DTypeSearch *search, Value *value) {
    if (value && add_to_seen_set(search, HASH_KEY(value))) PUSH(search->arena, search->pending, value);
}

static bool binds_variable(const OperandSchema *operand, uint8_t variable) {
    return operand && operand->type == variable && !operand->is_heterogeneous;
}

// Adds the inputs and outputs of `node` that share a type variable with `operand`, which may be nullptr.
static void propagate_constraint(DTypeSearch *search, Node *node, const OpSchema *schema,
                                 const OperandSchema *operand) {
    if (!operand || operand->is_heterogeneous || node->bodies) return;
    if (operand->type && operand->type < FIRST_TYPE_VARIABLE) search->dtype = (DType)operand->type;
    const uintptr_t key[] = {(uintptr_t)node, operand->type};
    if (operand->type < FIRST_TYPE_VARIABLE || !add_to_seen_set(search, HASH_KEY(key))) return;
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (binds_variable(schema_get_input(schema, i), operand->type))
            add_tensor(search, node_get_operand(node, i));
    for (uint32_t i = 0; i < node->output_count; i++)
        if (binds_variable(schema_get_output(schema, i), operand->type))
            add_tensor(search, &node->outputs[i]);
}

static void use_declared_dtype(DTypeSearch *search, const Type *type) {
    if (!search->dtype && type && type->kind == TYPE_TENSOR) search->dtype = type->dtype;
}

static void visit_tensor(DTypeSearch *search, Value *value) {
    cancellation_check();
    if (abstract_value_get(value)->kind == TYPE_TENSOR) search->dtype = abstract_value_get(value)->dtype;
    use_declared_dtype(search, value->info.type);
    if (search->dtype) return;
    add_tensor(search, value_get_outer(value));
    const OpSchema *schema = schema_find_for_node(value->node);
    if (schema)
        propagate_constraint(search, value->node, schema, schema_get_output(schema, (size_t)value->port));
    EACH_USE (use, value) {
        schema = schema_find_for_node(use->user);
        if (use->capture)
            add_tensor(search, use->capture->outputs);
        else if (node_get_opcode(use->user) == OP_NetOutput && use->info)
            use_declared_dtype(search, use->info->type);
        else if (schema)
            propagate_constraint(search, use->user, schema, schema_get_input(schema, input_get_index(use)));
    }
}

DType extract_find_implied_dtype(Value *value, Arena *arena) {
    DTypeSearch search = {.arena = arena, .seen = hash_map_new(arena)};
    add_tensor(&search, value);
    for (size_t next = 0; next < search.pending.count && !search.dtype; next++)
        visit_tensor(&search, search.pending.items[next]);
    return search.dtype;
}
