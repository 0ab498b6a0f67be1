#include "ops/input_sizes.h"

#include "ir/order.h"

// The sizes that were declared with one name.
typedef struct {
    const char *name;
    int class_count; // of sizes that are not proved equal
    int last_suffix; // the highest suffix in use
} NameGroup;

// One axis of one input, as an element of a union-find forest.
typedef struct InputSize {
    struct InputSize *parent; // nullptr for the representative of a class, which has its lowest suffix
    NameGroup *group;
    int suffix;         // distinguishes the symbol within its group
    const Atom *symbol; // during the preliminary analysis
    bool is_positive;   // of a representative: proved by the preliminary analysis
} InputSize;

struct InputSizes {
    Arena *arena;
    HashMap groups;    // by declared name
    HashMap by_axis;   // InputSize, by input, axis and group
    HashMap by_symbol; // InputSize, by Atom
    VEC(InputSize *) all_sizes;
    bool has_shared_name;
};

// Returns the tensor type of `input`, also inside an optional, or nullptr for any other type.
static const Type *get_tensor_type(const Node *input) {
    const Type *type = input->outputs->info.type;
    if (type && type->kind == TYPE_OPTIONAL) type = type->element;
    return type && type->kind == TYPE_TENSOR ? type : nullptr;
}

// Returns nullptr if `dim` is a constant or has only a placeholder name.
static NameGroup *get_group(InputSizes *sizes, const Dim *dim) {
    if ((dim->has_size && dim->size >= 0) || abstract_value_is_placeholder_symbol(dim->symbol))
        return nullptr;
    HashMapEntry *entry = hash_map_get_or_add(&sizes->groups, bytes_from_string(dim->symbol));
    if (!entry->value) entry->value = CLONE(sizes->arena, &(NameGroup){.name = dim->symbol}, 1);
    return entry->value;
}

static InputSize *get_input_size(InputSizes *sizes, const Node *input, int axis, NameGroup *group) {
    const uintptr_t key[] = {(uintptr_t)input, (uintptr_t)axis, (uintptr_t)group};
    HashMapEntry *entry = hash_map_get_or_add(&sizes->by_axis, HASH_KEY(key));
    if (entry->value) return entry->value;
    sizes->has_shared_name |= ++group->class_count > 1;
    InputSize size = {.group = group, .suffix = ++group->last_suffix};
    entry->value = CLONE(sizes->arena, &size, 1);
    PUSH(sizes->arena, sizes->all_sizes, entry->value);
    return entry->value;
}

static InputSize *find_representative(InputSize *size) {
    for (; size->parent; size = size->parent)
        if (size->parent->parent) size->parent = size->parent->parent;
    return size;
}

InputSizes *input_sizes_new(Graph *graph, Arena *arena) {
    InputSizes *sizes = NEW(arena, InputSizes);
    *sizes = (InputSizes){.arena = arena,
                          .groups = hash_map_new(arena),
                          .by_axis = hash_map_new(arena),
                          .by_symbol = hash_map_new(arena)};
    Nodes inputs = scope_list_inputs(graph->root, arena);
    EACH (input, inputs) {
        const Type *type = get_tensor_type(*input);
        for (int axis = 0; type && axis < type->rank; axis++) {
            NameGroup *group = get_group(sizes, &type->dims[axis]);
            if (group) get_input_size(sizes, *input, axis, group);
        }
    }
    return sizes;
}

bool input_sizes_has_shared_name(const InputSizes *sizes) {
    return sizes->has_shared_name;
}

bool input_sizes_is_declared_name(const InputSizes *sizes, Bytes name) {
    return hash_map_get(&sizes->groups, name);
}

static const char *get_symbol_name(InputSizes *sizes, const InputSize *size) {
    if (size->group->class_count == 1) return size->group->name;
    const char *name = arena_printf(sizes->arena, "%s.%d", size->group->name, size->suffix);
    while (input_sizes_is_declared_name(sizes, bytes_from_string(name)))
        name = arena_printf(sizes->arena, "%s_", name);
    return name;
}

AbstractValue input_sizes_get_abstract_value(Analysis *analysis, const Node *input) {
    InputSizes *sizes = analysis->input_sizes;
    AbstractValue result =
        abstract_value_from_type(analysis, input->outputs->info.type, analysis->assume_equal_symbols);
    const Type *type = analysis->assume_equal_symbols ? nullptr : get_tensor_type(input);
    const Expr **dims = result.item ? result.item->dims : result.dims;
    for (int axis = 0; type && axis < type->rank; axis++) {
        NameGroup *group = get_group(sizes, &type->dims[axis]);
        if (!group) continue;
        InputSize *size = find_representative(get_input_size(sizes, input, axis, group));
        dims[axis] =
            sym_make_symbol(analysis->symbols, get_symbol_name(sizes, size), sym_estimate(dims[axis]));
        Atom *symbol = sym_get_atom(dims[axis]);
        symbol->declared_name = group->name;
        if (size->is_positive) sym_assume_positive(dims[axis]);
        if (!analysis->is_proving) continue;
        size->symbol = symbol;
        hash_map_get_or_add(&sizes->by_symbol, HASH_KEY(symbol))->value = size;
    }
    return result;
}

void input_sizes_record_bounds(InputSizes *sizes) {
    EACH (size, sizes->all_sizes) {
        if ((*size)->symbol && (*size)->symbol->lower_bound > 0)
            find_representative(*size)->is_positive = true;
        (*size)->symbol = nullptr;
    }
}

void input_sizes_record_equality(Analysis *analysis, const Expr *a, const Expr *b) {
    const Atom *left, *right;
    if (!analysis->is_proving || !sym_solve_equality(analysis->symbols, a, b, &left, &right)) return;
    const HashMap *by_symbol = &analysis->input_sizes->by_symbol;
    InputSize *first = hash_map_get(by_symbol, HASH_KEY(left)),
              *second = hash_map_get(by_symbol, HASH_KEY(right));
    if (!first || !second || first->group != second->group) return;
    first = find_representative(first);
    second = find_representative(second);
    if (first == second) return;
    if (first->suffix < second->suffix)
        second->parent = first;
    else
        first->parent = second;
    first->group->class_count--;
}
