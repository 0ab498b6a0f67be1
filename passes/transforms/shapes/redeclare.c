#include "transforms/shapes/redeclare.h"

#include "ir/loops/loops.h"
#include "ir/order.h"
#include "ops/op_table.h"
#include "rewrite/declared_types.h"
#include "transforms/shapes/size_change.h"

#include <ctype.h>

typedef struct {
    Graph *graph;                 // holds the new types
    HashMap substitutions;        // from a former symbol of the inputs to the Dim that replaces it
    HashMap replaced_identifiers; // the identifiers within the symbols that were replaced
    const bool *is_affected;      // by node id; may be nullptr
    int64_t old_batch_size; // the old size, if the only replaced number is this first size of inputs; else -1
    bool assume_equal_symbols; // a declared symbol is the inputs' size of that name
} Redeclarer;

// Determines which declared sizes of a tensor can be kept.
typedef struct {
    bool is_affected; // the tensor depends on a number that was replaced
    bool is_output;   // of the graph, so neither inference nor a runtime's optimiser depends on its sizes
} TensorRole;

static bool replaces_number(const Type *old_type, const Type *type, int axis) {
    return old_type && old_type->rank == type->rank &&
           size_change_replaces_number(&old_type->dims[axis], &type->dims[axis]);
}

static void mark_node_affected(Node *node, bool *is_affected, Nodes *pending, Arena *arena) {
    if (!is_affected[node->id]) PUSH(arena, *pending, node);
    is_affected[node->id] = true;
}

const bool *redeclare_find_affected_nodes(PassRun *run, Nodes inputs, const Type *const *old_types) {
    bool *is_affected = NEW_ARRAY(run->arena, bool, run->graph->nodes.count);
    Nodes pending = {};
    for (size_t i = 0; i < inputs.count; i++)
        for (int axis = 0; old_types[i] && axis < old_types[i]->rank; axis++)
            if (replaces_number(old_types[i], inputs.items[i]->outputs->info.type, axis))
                mark_node_affected(inputs.items[i], is_affected, &pending, run->arena);
    if (!pending.count) return nullptr;
    while (pending.count) {
        cancellation_check();
        Node *node = POP(pending);
        for (uint32_t port = 0; port < node->output_count; port++)
            EACH_USE (use, &node->outputs[port])
                mark_node_affected(use->user, is_affected, &pending, run->arena);
        for (Scope *body = node->bodies; body; body = body->next_body) {
            Nodes members = scope_get_nodes(body);
            EACH (member, members) mark_node_affected(*member, is_affected, &pending, run->arena);
        }
    }
    EACH (node, run->graph->nodes)
        if (*node && scope_get_top_level((*node)->scope) != run->graph->root) is_affected[(*node)->id] = true;
    return is_affected;
}

// Returns the first identifier at `*cursor`, which is empty if there is none, and advances `*cursor` past it.
static Bytes read_identifier(const char **cursor) {
    const char *start = *cursor;
    while (*start && !isalpha((unsigned char)*start) && *start != '_') start++;
    for (*cursor = start; isalnum((unsigned char)**cursor) || **cursor == '_';) ++*cursor;
    return (Bytes){start, (size_t)(*cursor - start)};
}

// A symbol that different inputs replace differently becomes unknown.
static void add_substitution(Redeclarer *redeclarer, const char *symbol, const Dim *dim) {
    static const Dim unknown = {};
    HashMapEntry *entry = hash_map_get_or_add(&redeclarer->substitutions, bytes_from_string(symbol));
    const Dim *other = entry->value ? entry->value : dim;
    bool is_same = other->has_size ? dim->has_size && dim->size == other->size
                                   : !dim->has_size && string_equal(dim->symbol, other->symbol);
    entry->value = (void *)(is_same ? dim : &unknown);
    if (string_equal(dim->symbol, symbol)) return;
    for (Bytes identifier; (identifier = read_identifier(&symbol)).size;)
        hash_map_get_or_add(&redeclarer->replaced_identifiers, identifier)->value = redeclarer;
}

static void compare_inputs(Redeclarer *redeclarer, Nodes inputs, const Type *const *old_types) {
    bool is_batch_only = true;
    for (size_t i = 0; i < inputs.count; i++) {
        const Type *old_type = old_types[i], *type = inputs.items[i]->outputs->info.type;
        for (int axis = 0; old_type && axis < old_type->rank; axis++) {
            if (!abstract_value_is_placeholder_symbol(old_type->dims[axis].symbol))
                add_substitution(redeclarer, old_type->dims[axis].symbol, &type->dims[axis]);
            if (!replaces_number(old_type, type, axis)) continue;
            int64_t previous_size = redeclarer->old_batch_size;
            is_batch_only &= axis == 0 && (previous_size < 0 || previous_size == old_type->dims[0].size);
            redeclarer->old_batch_size = old_type->dims[axis].size;
        }
    }
    if (!is_batch_only) redeclarer->old_batch_size = -1;
}

static bool mentions_replaced_symbol(const Redeclarer *redeclarer, const char *expression) {
    for (Bytes identifier; (identifier = read_identifier(&expression)).size;)
        if (hash_map_get(&redeclarer->replaced_identifiers, identifier)) return true;
    return false;
}

static Dim update_dim(const Redeclarer *redeclarer, Dim dim, int axis, TensorRole role) {
    Dim unknown = {.passthrough_fields = dim.passthrough_fields};
    if (dim.has_size) {
        bool is_non_batch_size =
            redeclarer->old_batch_size >= 0 && axis > 0 && dim.size != redeclarer->old_batch_size;
        return !role.is_affected || (role.is_output && is_non_batch_size) ? dim : unknown;
    }
    if (!dim.symbol) return dim;
    const Dim *substitute = hash_map_get(&redeclarer->substitutions, bytes_from_string(dim.symbol));
    if (!substitute) return mentions_replaced_symbol(redeclarer, dim.symbol) ? unknown : dim;
    // Exporters give one symbol to sizes that differ, and a wrong number would be folded into the graph.
    if (substitute->has_size && !role.is_output && !redeclarer->assume_equal_symbols) return unknown;
    return (Dim){.has_size = substitute->has_size,
                 .size = substitute->size,
                 .symbol = substitute->symbol,
                 .passthrough_fields = dim.passthrough_fields};
}

static const Type *update_type(const Redeclarer *redeclarer, const Type *old_type, TensorRole role) {
    if (!old_type || (old_type->rank <= 0 && !old_type->element)) return old_type;
    Dim dims[MAX_RANK];
    Type type = *old_type;
    for (int axis = 0; axis < old_type->rank; axis++)
        dims[axis] = update_dim(redeclarer, old_type->dims[axis], axis, role);
    type.dims = dims;
    type.element = update_type(redeclarer, old_type->element, role);
    if (type_equal(&type, old_type)) return old_type;
    type.dims = CLONE(redeclarer->graph->arena, dims, MAX(old_type->rank, 0));
    return CLONE(redeclarer->graph->arena, &type, 1);
}

static bool is_only_output(const Value *value) {
    return value->use_count == 1 && value->uses->user == value->node->scope->graph->root->output;
}

static void update_node(const Redeclarer *redeclarer, Node *node) {
    cancellation_check();
    const bool *is_affected = redeclarer->is_affected;
    for (uint32_t port = 0; port < node->output_count && !declared_types_is_node_authoritative(node);
         port++) {
        Value *value = &node->outputs[port];
        TensorRole role = {.is_affected = is_affected && is_affected[node->id],
                           .is_output = is_only_output(value)};
        value_set_type(value, update_type(redeclarer, value->info.type, role));
    }
    for (uint32_t i = 0; i < node->operand_count && node_get_opcode(node) == OP_NetOutput; i++) {
        Input *port = &node->inputs[i];
        if (!port->info) continue;
        const Node *producer = port->value->node;
        // Inference depends on the declared sizes of an unknown operator's output.
        TensorRole role = {.is_affected = is_affected && is_affected[producer->id],
                           .is_output = node->scope == redeclarer->graph->root &&
                                        (op_get_info(producer)->infer || is_only_output(port->value))};
        const Type *type = update_type(redeclarer, port->info->type, role);
        if (type != port->info->type) declared_types_set_port(redeclarer->graph, port, type);
    }
}

void redeclare_sizes(PassRun *run, Nodes inputs, const Type *const *old_types, const bool *is_affected) {
    Redeclarer redeclarer = {.graph = run->graph,
                             .substitutions = hash_map_new(run->arena),
                             .replaced_identifiers = hash_map_new(run->arena),
                             .is_affected = is_affected,
                             .old_batch_size = -1,
                             .assume_equal_symbols = pass_get_bool(run, "assume_equal_symbols")};
    compare_inputs(&redeclarer, inputs, old_types);
    EACH (node, run->graph->nodes)
        if (*node && !scope_is_kernel((*node)->scope)) update_node(&redeclarer, *node);
}
