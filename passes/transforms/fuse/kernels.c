// Each non-constant size that enters a group becomes one symbol, and the sizes inside are derived from those
// symbols. A fused graph is therefore self-contained, however the model computes its sizes.
#include "transforms/fuse/kernels.h"

#include "ir/order.h"
#include "rewrite/outline.h"

#include <stdio.h>

typedef struct {
    Fuser *fuser;   // the state of the pass
    HashMap sizes;  // from an Expr of the model to the group's Expr
    HashMap shapes; // from an AbstractValue, which a tensor shares with its body ports, to the group's sizes
    unsigned generated_symbol_count; // numbers the symbols d0, d1 and so on
    int rank;                        // the maximum over the group's operators
} Group;

Fuser fuser_new(Analysis *analysis, Arena *arena) {
    Bytes *names = NEW_ARRAY(analysis->graph->arena, Bytes, MAX_RANK);
    for (int i = 0; i < MAX_RANK; i++)
        names[i] = bytes_from_string(arena_printf(analysis->graph->arena, "z%d", i));
    return (Fuser){.analysis = analysis,
                   .loops = loops_new_context(arena),
                   .scratch = arena_new_child(arena),
                   .axis_names = names};
}

static Group group_new(Fuser *fuser) {
    arena_clear(fuser->scratch);
    return (Group){
        .fuser = fuser, .sizes = hash_map_new(fuser->scratch), .shapes = hash_map_new(fuser->scratch)};
}

static const Expr *make_group_symbol(Group *group, const Expr *size) {
    const Fuser *fuser = group->fuser;
    const Atom *atom = sym_get_atom(size);
    const char *name = atom && atom->name && loop_size_is_symbol(atom->name) ? atom->name : nullptr;
    while (!name) {
        char candidate[16];
        snprintf(candidate, sizeof candidate, "d%u", group->generated_symbol_count++);
        if (!hash_map_get(&fuser->analysis->symbols->names, bytes_from_string(candidate)))
            name = graph_intern_string(fuser->analysis->graph, bytes_from_string(candidate));
    }
    return sym_make_symbol(fuser->loops->symbols, name, ESTIMATED_UNBOUND_SIZE);
}

static LoopSizes map_group_sizes(Group *group, const Expr *const *sizes, int count) {
    LoopSizes mapped = {.rank = count};
    for (int i = 0; i < count; i++) {
        HashMapEntry *entry =
            sym_is_constant(sizes[i]) ? nullptr : hash_map_get_or_add(&group->sizes, HASH_KEY(sizes[i]));
        if (entry && !entry->value) entry->value = (void *)make_group_symbol(group, sizes[i]);
        mapped.items[i] =
            entry ? entry->value : sym_make_constant(group->fuser->loops->symbols, sizes[i]->constant);
    }
    return mapped;
}

static LoopSizes get_group_shape(Group *group, const Value *value) {
    const AbstractValue *abstract_value = abstract_value_get(value);
    const Expr **group_dims = hash_map_get(&group->shapes, HASH_KEY(abstract_value));
    if (!group_dims) return map_group_sizes(group, abstract_value->dims, abstract_value->rank);
    LoopSizes shape = {.rank = abstract_value->rank};
    memcpy(shape.items, group_dims, (size_t)abstract_value->rank * sizeof *group_dims);
    return shape;
}

// Prepends sizes of 1, since broadcasting aligns shapes at their last axes.
static LoopSizes pad_to_rank(const Group *group, LoopSizes sizes, int rank) {
    LoopSizes result = {.rank = rank};
    for (int i = 0, padding_count = rank - sizes.rank; i < rank; i++)
        result.items[i] = i < padding_count ? group->fuser->loops->one : sizes.items[i - padding_count];
    return result;
}

static bool is_expand_target(const Node *node, uint32_t operand) {
    return node_get_opcode(node) == OP_Expand && operand == 1;
}

static LoopSizes get_target_sizes(Group *group, const Value *value) {
    return map_group_sizes(group,
                           abstract_value_get_elements(group->fuser->analysis, abstract_value_get(value)),
                           (int)abstract_value_count_elements(abstract_value_get(value)));
}

static bool check_strides(const Group *group, const LoopSizes *extents, Error *error) {
    LoopTensor tensor;
    return loops_make_contiguous_tensor(group->fuser->loops, extents, &tensor) ||
           fail(error, ERROR_UNPROCESSABLE,
                "the strides of a tensor of rank %d are too complex for a size expression", extents->rank);
}

// Runtimes ignore the other sizes of an empty Concat input. A kernel takes each size from a fixed operand, so
// the result must provably have that operand's size.
static bool check_concat_extents(Group *group, const Node *concat, const LoopSizes *extents, Error *error) {
    const AbstractValue *result = abstract_value_get(concat->outputs);
    bool is_proved[MAX_RANK] = {};
    int concat_axis;
    TRY(loops_read_concat_axis(concat, result->rank, &concat_axis, error));
    for (uint32_t i = 0; i < concat->operand_count; i++) {
        const AbstractValue *operand = abstract_value_get(node_get_operand(concat, i));
        LoopSizes shape = get_group_shape(group, node_get_operand(concat, i));
        for (int axis = 0; axis < shape.rank; axis++)
            is_proved[axis] |=
                operand->dims[axis] == result->dims[axis] && shape.items[axis] == extents->items[axis];
    }
    for (int axis = 0; axis < result->rank; axis++)
        if (axis != concat_axis && !is_proved[axis])
            return fail(error, ERROR_UNPROCESSABLE,
                        "the Concat's size on axis %d depends on which inputs are empty at run time", axis);
    return true;
}

static bool compute_node_extents(Group *group, const Node *node, Error *error) {
    const AbstractValue *result = abstract_value_get(node->outputs);
    LoopSizes extents = pad_to_rank(group, get_group_shape(group, node_get_operand(node, 0)), result->rank);
    TRY(check_strides(group, &extents, error));
    for (uint32_t i = 1; i < node->operand_count; i++) {
        const Value *value = node_get_operand(node, i);
        if (!value) continue;
        LoopSizes operand =
            pad_to_rank(group, (is_expand_target(node, i) ? get_target_sizes : get_group_shape)(group, value),
                        result->rank);
        TRY(check_strides(group, &operand, error));
        TRY(loops_combine_extents(group->fuser->loops, node, &operand, &extents, error));
    }
    TRY(node_get_opcode(node) != OP_Concat || check_concat_extents(group, node, &extents, error));
    for (int i = 0; i < result->rank; i++) {
        HashMapEntry *entry = hash_map_get_or_add(&group->sizes, HASH_KEY(result->dims[i]));
        if (!entry->value) entry->value = (void *)extents.items[i];
    }
    hash_map_get_or_add(&group->shapes, HASH_KEY(result))->value =
        CLONE(group->fuser->scratch, extents.items, result->rank);
    group->rank = MAX(group->rank, result->rank);
    return check_strides(group, &extents, error);
}

static bool has_buffer_type(const AbstractValue *abstract_value, int max_rank) {
    return abstract_value->kind == TYPE_TENSOR && dtype_get_bit_width(abstract_value->dtype) &&
           abstract_value->rank >= 0 && abstract_value->rank <= max_rank;
}

static bool has_known_target(Analysis *analysis, const Node *expand) {
    const AbstractValue *target = abstract_value_get(node_get_operand(expand, 1));
    const Expr **elements = abstract_value_get_elements(analysis, target);
    MATCH(elements && target->dtype == DT_INT64 && target->rank == 1);
    for (int64_t i = 0; i < abstract_value_count_elements(target); i++)
        MATCH(elements[i] && !loop_size_provably_exceeds(
                                 analysis->symbols, sym_make_constant(analysis->symbols, 0), elements[i]));
    return true;
}

bool fuser_check_node(Fuser *fuser, Node *node, Error *error) {
    const AbstractValue *result = abstract_value_get(node->outputs);
    if (result->literal || result->elements)
        return fail(error, ERROR_UNPROCESSABLE,
                    "the node computes a shape or a constant, which needs no kernel");
    bool is_typed = has_buffer_type(result, MAX_RANK);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const AbstractValue *operand = abstract_value_get(node_get_operand(node, i));
        bool is_optional = node_get_opcode(node) == OP_Clip && !node_get_operand(node, i);
        is_typed &= is_optional || is_expand_target(node, i) || has_buffer_type(operand, result->rank);
    }
    if (!is_typed)
        return fail(
            error, ERROR_UNPROCESSABLE,
            "the dtype or rank of an input or output of the node is unknown, or not supported in a kernel");
    if (node_get_opcode(node) == OP_Expand && !has_known_target(fuser->analysis, node))
        return fail(error, ERROR_UNPROCESSABLE, "the target shape of the Expand is unknown");
    Group group = group_new(fuser);
    return compute_node_extents(&group, node, error);
}

static void set_buffer_type(Group *group, Value *buffer) {
    Graph *graph = group->fuser->analysis->graph;
    LoopSizes shape = get_group_shape(group, buffer);
    DType dtype = abstract_value_get(buffer)->dtype;
    value_set_info(buffer,
                   (ValueInfo){.type = loops_make_buffer_type(group->fuser->loops, graph, dtype, &shape)});
}

// Gives `value` the dtype and sizes of `reference`, with contiguous strides.
static void set_tensor_layout(Group *group, const LoopAxes *axes, Value *value, const Value *reference) {
    LoopContext *loops = group->fuser->loops;
    LoopSizes extents = pad_to_rank(group, get_group_shape(group, reference), axes->sizes.rank);
    LoopTensor tensor;
    Type type = {.kind = TYPE_TENSOR, .dtype = abstract_value_get(reference)->dtype, .rank = -1};
    loops_make_contiguous_tensor(loops, &extents, &tensor);
    value_set_info(value, (ValueInfo){.type = CLONE(value->node->scope->graph->arena, &type, 1),
                                      .attrs = value->info.attrs,
                                      .passthrough_fields = value->info.passthrough_fields});
    loops_write_tensor(loops, axes, value, &tensor);
}

// The target of an Expand is not loaded; it only binds symbols.
static void convert_to_broadcast(Group *group, Node *expand) {
    Graph *graph = expand->scope->graph;
    Value *operand = node_get_operand(expand, 0), *target = node_get_operand(expand, 1);
    LoopSizes sizes = get_target_sizes(group, target);
    Attr elements = loop_sizes_make_attr(group->fuser->loops, graph->arena, "sizes", &sizes);
    value_set_info(
        target, (ValueInfo){.type = target->info.type, .attrs = attrs_set(graph->arena, nullptr, elements)});
    node_set_op(expand, graph_get_known_op(graph, PB_Broadcast));
    node_set_operands(expand, &operand, 1);
}

static void add_load(Group *group, const LoopAxes *axes, Node *node, Value *buffer) {
    Attr offset = attr_from_int(node->scope->graph->arena, "offset", 0);
    Node *load =
        node_add(node, PB_Load, attrs_set(node->scope->graph->arena, nullptr, offset), nullptr, 0, 1);
    value_replace_uses(buffer, load->outputs);
    node_set_operands(load, &buffer, 1);
    set_tensor_layout(group, axes, load->outputs, buffer);
}

static void add_store(Group *group, const LoopAxes *axes, Node *node) {
    Arena *arena = node->scope->graph->arena;
    Value *stored = node_add(node, PB_Store, nullptr, &node->outputs, 1, 1)->outputs;
    Value *buffer =
        node_add(node, PB_Output, attrs_set(arena, nullptr, attr_from_int(arena, "index", 0)), &stored, 1, 1)
            ->outputs;
    set_tensor_layout(group, axes, stored, node->outputs);
    buffer->pass_data = node->outputs->pass_data;
    set_buffer_type(group, buffer);
    node_set_operands(node->scope->output, &buffer, 1);
}

static void convert_to_kernel(Group *group, Node *node) {
    Fuser *fuser = group->fuser;
    Node *kernel = outline_nodes((Nodes){&node, 1}, PB_Kernel, fuser->analysis, fuser->scratch);
    LoopAxes axes = {.sizes = get_group_shape(group, node->outputs)};
    axes.names = fuser->axis_names + group->rank - axes.sizes.rank;
    loops_write_axes(fuser->loops, kernel->bodies, &axes);
    Nodes inputs = scope_list_inputs(kernel->bodies, fuser->scratch);
    EACH (input, inputs) set_buffer_type(group, (*input)->outputs);
    if (node_get_opcode(node) == OP_Expand) convert_to_broadcast(group, node);
    EACH (input, inputs)
        if ((*input)->outputs->uses) add_load(group, &axes, node, (*input)->outputs);
    set_tensor_layout(group, &axes, node->outputs, node->outputs);
    add_store(group, &axes, node);
}

bool fuser_fuse_group(Fuser *fuser, Nodes nodes, Error *error) {
    Group group = group_new(fuser);
    EACH (node, nodes) {
        cancellation_check();
        TRY(compute_node_extents(&group, *node, error));
    }
    Scope *body = outline_nodes(nodes, PB_FusedGraph, fuser->analysis, fuser->scratch)->bodies;
    ScopeInfo *info = CLONE(body->graph->arena, body->info, 1);
    info->attrs = attrs_set(body->graph->arena, nullptr, loops_make_axes_attr(fuser->axis_names, group.rank));
    scope_set_info(body, info);
    Nodes inputs = scope_list_inputs(body, fuser->scratch);
    EACH (input, inputs) {
        // The type lets an export prove that the buffer has its declared shape.
        Value *source = loops_get_buffer_source((*input)->outputs);
        if (node_is_operation(source->node)) value_set_type(source, (*input)->outputs->info.type);
    }
    EACH (node, nodes) {
        cancellation_check();
        convert_to_kernel(&group, *node);
    }
    return true;
}
