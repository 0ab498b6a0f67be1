// Describes and compares the inputs and outputs of two graphs.
#include "compare/test_model.h"
#include "ir/order.h"
#include "ops/op_table.h"
#include "ops/sharding/sharded_graph.h"

// Bounds on the values that analyse_input_uses() follows, and the nodes that get_table_size() looks through.
constexpr size_t MAX_FOLLOWED_VALUES = 256;
constexpr int MAX_UNWRAP_DEPTH = 4;

static bool is_forwarding_use(const Input *use) {
    const Node *user = use->user;
    return op_has_trait(user, TRAIT_COPIES_INPUTS) ||
           (!input_get_index(use) &&
            (node_get_opcode(user) == OP_Cast || op_has_trait(user, TRAIT_VIEW | TRAIT_COPIES_FIRST_INPUT)));
}

// The number of entries in the table that a Gather reads; 0 if that is unknown.
static int64_t get_table_size(const Node *gather) {
    Value *table = node_get_operand(gather, 0);
    for (int i = 0; table && i < MAX_UNWRAP_DEPTH; i++) {
        const Literal *literal = value_get_literal(table);
        const Type *type = table->info.type;
        int rank = literal ? literal->rank : type ? type->rank : 0;
        int64_t axis = attrs_get_int(gather->attrs, "axis", 0);
        if (axis < 0) axis += rank;
        if (axis >= 0 && axis < rank)
            return literal ? literal->dims[axis] : type->dims[axis].has_size ? type->dims[axis].size : 0;
        OpCode opcode = node_get_opcode(table->node);
        table = opcode == OP_Cast || opcode == OP_DequantizeLinear || opcode == OP_Identity
                    ? node_get_operand(table->node, 0)
                    : value_get_outer(table);
    }
    return 0;
}

static void analyse_input_use(const Input *use, json_t *spec) {
    const Node *user = use->user;
    if (node_get_opcode(user) == OP_Gather && input_get_index(use) == 1) {
        int64_t size = get_table_size(user), known = json_integer_value(json_get_field(spec, "index_limit"));
        if (size > 0 && (!known || size < known)) json_set_field(spec, "index_limit", json_integer(size));
    }
    const Literal *other = node_get_opcode(user) == OP_Equal
                               ? value_get_literal(node_get_operand(user, !input_get_index(use)))
                               : nullptr;
    if (other && other->count == 1 && dtype_is_integer(other->dtype) &&
        !json_get_field(spec, "compared_constant"))
        json_set_field(spec, "compared_constant",
                       json_integer(element_get_integer(other->dtype, other->blob->data, 0)));
}

// Follows the input's values into bodies and functions, and through operators that only move them.
static void analyse_input_uses(Arena *arena, Value *input, json_t *spec) {
    Values pending = {};
    PUSH(arena, pending, input);
    for (size_t next = 0; next < MIN(pending.count, MAX_FOLLOWED_VALUES); next++) {
        EACH_USE (use, pending.items[next]) {
            const Node *user = use->user;
            Scope *callee =
                node_get_opcode(user) == OP_PartitionedCall ? user->bodies : node_get_callee(user);
            Nodes parameters = callee ? scope_list_inputs(callee, arena) : (Nodes){};
            analyse_input_use(use, spec);
            if (use->capture)
                PUSH(arena, pending, use->capture->outputs);
            else if (input_get_index(use) < parameters.count)
                PUSH(arena, pending, parameters.items[input_get_index(use)]->outputs);
            else if (user->output_count && is_forwarding_use(use))
                PUSH(arena, pending, user->outputs);
        }
    }
}

// An axis without a name of its own is called "input.axis".
static json_t *describe_dim(Arena *arena, const Dim *dim, const char *input, int axis) {
    if (dim->has_size && dim->size >= 0) return json_integer(dim->size);
    bool is_named = dim->symbol && *dim->symbol && !string_equal(dim->symbol, "?") &&
                    bytes_are_valid_utf8(bytes_from_string(dim->symbol));
    return json_string(is_named ? dim->symbol : arena_printf(arena, "%s.%d", input, axis));
}

// A size in one graph overrides a symbol in the other.
static void merge_shape(Arena *arena, const Type *type, const char *name, json_t *spec) {
    if (!json_get_field(spec, "shape")) json_set_field(spec, "shape", json_array());
    json_t *shape = json_get_field(spec, "shape");
    if (!json_array_size(shape))
        for (int i = 0; i < type->rank; i++)
            json_append_item(shape, describe_dim(arena, &type->dims[i], name, i));
    for (int i = 0; i < type->rank && json_array_size(shape) == (size_t)type->rank; i++) {
        json_t *known = json_array_get(shape, (size_t)i),
               *other = json_own(arena, describe_dim(arena, &type->dims[i], name, i));
        if (json_is_integer(known) == json_is_integer(other)) continue;
        json_t *size = json_is_integer(known) ? known : other, *symbol = size == known ? other : known;
        json_set_field(json_get_field(spec, "pinned"), json_get_string(symbol), json_incref(size));
        if (json_array_set(shape, (size_t)i, size)) arena_throw_out_of_memory();
    }
}

static void describe_input(Arena *arena, Value *input, json_t *spec) {
    const Type *type = input->info.type;
    bool is_sequence = false;
    for (; type && type->element && type->kind != TYPE_MAP; type = type->element)
        is_sequence |= type->kind == TYPE_SEQUENCE;
    if (!type || type->kind != TYPE_TENSOR) return;
    if (!json_get_field(spec, "dtype")) {
        json_set_field(spec, "dtype", json_integer(type->dtype));
        json_set_field(spec, "sequence", json_boolean(is_sequence));
    }
    if (type->rank >= 0) merge_shape(arena, type, input->name->string, spec);
    if (dtype_is_integer(type->dtype)) analyse_input_uses(arena, input, spec);
}

static bool is_required(const Node *input) {
    // The executor supplies the device id of a sharded plan.
    return !attrs_find(input->attrs, "default") && !attrs_find(input->annotations, ANNOTATION_DEVICES);
}

json_t *compare_describe_inputs(Arena *arena, Graph *from, Graph *to, const json_t *supplied) {
    json_t *input_specs = json_own(arena, json_array());
    HashMap specs_by_name = hash_map_new(arena);
    for (int side = 0; side < 2; side++) {
        Nodes inputs = scope_list_inputs((side ? to : from)->root, arena);
        EACH (input, inputs) {
            const char *name = (*input)->outputs->name->string;
            if (!is_required(*input) && !json_get_field(supplied, name)) continue;
            HashMapEntry *entry = hash_map_get_or_add(&specs_by_name, bytes_from_string(name));
            if (!entry->value)
                json_append_item(input_specs,
                                 entry->value = json_pack("{sssbs{}}", "name", name, "mask",
                                                          strcasestr(name, "mask") != nullptr, "pinned"));
            describe_input(arena, (*input)->outputs, entry->value);
        }
    }
    return input_specs;
}

static Values list_ports(Arena *arena, Graph *graph, bool outputs) {
    Values ports = {};
    Nodes inputs = outputs ? (Nodes){} : scope_list_inputs(graph->root, arena);
    EACH (input, inputs)
        if (is_required(*input)) PUSH(arena, ports, (*input)->outputs);
    for (uint32_t i = 0; outputs && i < graph->root->output->operand_count; i++)
        PUSH(arena, ports, node_get_operand(graph->root->output, i));
    return ports;
}

static HashMap index_ports_by_name(Arena *arena, Values ports) {
    HashMap index = hash_map_new(arena);
    EACH (port, ports) hash_map_get_or_add(&index, bytes_from_string((*port)->name->string))->value = *port;
    return index;
}

static DType get_dtype(const Value *value, bool allows_conversion) {
    DType dtype = value->info.type ? value->info.type->dtype : DT_UNDEFINED;
    return allows_conversion && dtype_is_float(dtype) ? DT_FLOAT32 : dtype;
}

// An output's type is left to the comparison of its values.
static void compare_ports(Arena *arena, Graph *from, Graph *to, bool is_output, bool allows_conversion,
                          json_t *changes) {
    const char *kind = is_output ? "output" : "input";
    Values before = list_ports(arena, from, is_output), after = list_ports(arena, to, is_output);
    HashMap old = index_ports_by_name(arena, before), new = index_ports_by_name(arena, after);
    size_t initial_change_count = json_array_size(changes);
    bool in_order = before.count == after.count;
    EACH (port, before) {
        const char *name = (*port)->name->string;
        const Value *new_port = hash_map_get(&new, bytes_from_string(name));
        if (!new_port)
            json_append_item(changes, json_sprintf("the %s \"%s\" was removed", kind, name));
        else if (!is_output && get_dtype(new_port, allows_conversion) != get_dtype(*port, allows_conversion))
            json_append_item(changes, json_sprintf("the input \"%s\" has a different type", name));
        in_order = in_order && string_equal(name, after.items[port - before.items]->name->string);
    }
    EACH (port, after)
        if (!hash_map_get(&old, bytes_from_string((*port)->name->string)))
            json_append_item(changes, json_sprintf("the %s \"%s\" was added", kind, (*port)->name->string));
    if (!in_order && json_array_size(changes) == initial_change_count)
        json_append_item(changes, json_sprintf("the %ss are in a different order", kind));
}

json_t *compare_list_interface_changes(Arena *arena, Graph *from, Graph *to, bool allows_conversion) {
    json_t *changes = json_own(arena, json_array());
    compare_ports(arena, from, to, false, allows_conversion, changes);
    compare_ports(arena, from, to, true, allows_conversion, changes);
    return changes;
}
