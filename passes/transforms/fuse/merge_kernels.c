// Renaming a kernel's axes and adding axes of extent 1 do not change its result. Kernels can therefore share
// a body under any axis mapping; the mapping determines only how many accesses match.
#include "transforms/fuse/merge_kernels.h"

#include "ir/order.h"
#include "rewrite/inline.h"

typedef struct {
    KernelMerger *merger;        // the state of the pass
    Node *fused;                 // the fused graph that becomes a kernel
    LoopAxes axes;               // of the merged kernel
    uint8_t positions[MAX_RANK]; // of each common axis among `axes`
} NestMerge;

// A nest that was split off may not use every common axis.
static void select_used_axes(NestMerge *merge, const CommonAxes *common, const LoopNest *nest) {
    Bytes *names = NEW_ARRAY(merge->fused->scope->graph->arena, Bytes, common->rank);
    LoopSizes *sizes = &merge->axes.sizes;
    for (int i = 0; i < common->rank; i++) {
        if (!nest->sizes[i]) continue;
        merge->positions[i] = (uint8_t)sizes->rank;
        names[sizes->rank] = common->names[i];
        sizes->items[sizes->rank++] = nest->sizes[i];
    }
    merge->axes.names = names;
}

static bool has_same_axes(const LoopAxes *a, const LoopAxes *b) {
    MATCH(a->sizes.rank == b->sizes.rank);
    for (int i = 0; i < a->sizes.rank; i++) MATCH(bytes_equal(a->names[i], b->names[i]));
    return true;
}

static void move_to_common_axes(const NestMerge *merge, const Node *kernel, const LoopAxes *kernel_axes,
                                Node *node) {
    LoopContext *loops = merge->merger->loops;
    const uint8_t *mapping = common_axes_get_mapping(kernel);
    LoopTensor original, moved = loops_make_invariant_tensor(loops, merge->axes.sizes.rank);
    Error *error = merge->merger->rewriter.run->error;
    int axis;
    ASSERT_SUCCEEDS(loops_read_tensor(loops, kernel_axes, node->outputs, &original, error));
    for (int i = 0; i < kernel_axes->sizes.rank; i++) {
        moved.extents.items[merge->positions[mapping[i]]] = original.extents.items[i];
        moved.strides.items[merge->positions[mapping[i]]] = original.strides.items[i];
    }
    loops_write_tensor(loops, &merge->axes, node->outputs, &moved);
    if (node_get_opcode(node) == OP_Concat &&
        loops_read_concat_axis(node, kernel_axes->sizes.rank, &axis, error))
        node_set_attr(node,
                      attr_from_int(node->scope->graph->arena, "axis", merge->positions[mapping[axis]]));
}

// Several kernels may use the outer input, and each may contribute attributes.
static void merge_outer_input_info(const Value *inner) {
    Value *outer = value_get_outer(inner);
    Arena *arena = outer->node->scope->graph->arena;
    if (node_get_opcode(outer->node) != OP_Data) return;
    value_set_info(outer, (ValueInfo){.type = inner->info.type,
                                      .attrs = attrs_merge(arena, outer->info.attrs, inner->info.attrs),
                                      .passthrough_fields = outer->info.passthrough_fields});
    edit_log_add_origin(outer->node, inner->node);
}

// Hand-written kernels often share node names such as "load".
static void make_name_unique(const Node *kernel, Node *node, Arena *scratch) {
    if (!node->name->size || node->name->node_count < 2) return;
    Name *name = graph_make_unique_name(
        node->scope->graph, arena_printf(scratch, "%s/%s", node_get_label(kernel), node->name->string),
        node->id);
    if (node->output_count && node->outputs->name == node->name) value_set_name(node->outputs, name);
    node_set_name(node, name);
}

static void prepare_kernel(const NestMerge *merge, Node *kernel) {
    KernelMerger *merger = merge->merger;
    Nodes members = scope_get_nodes(kernel->bodies);
    LoopAxes kernel_axes;
    ASSERT_SUCCEEDS(
        loops_read_axes(merger->loops, kernel->bodies, &kernel_axes, merger->rewriter.run->error));
    bool keeps_axes = has_same_axes(&kernel_axes, &merge->axes);
    EACH (entry, members) {
        Node *node = *entry;
        if (!keeps_axes && node->output_count && attrs_find(node->outputs->info.attrs, "extents"))
            move_to_common_axes(merge, kernel, &kernel_axes, node);
        if (node_get_opcode(node) == OP_Data)
            merge_outer_input_info(node->outputs);
        else
            make_name_unique(kernel, node, merger->rewriter.scratch);
        if (node_get_opcode(node) == PB_Output)
            node_set_attrs(node, attrs_remove(node->scope->graph->arena, node->attrs, "index"));
    }
    edit_log_add_origin(merge->fused, kernel);
}

static Value *copy_access(Node *access, Value *operand) {
    Value *copy = node_add(access, node_get_opcode(access), access->attrs, &operand, 1, 1)->outputs;
    value_set_info(copy, access->outputs->info);
    return copy;
}

// Each output needs its own buffer, even if the fused graph lists a tensor twice.
static void assign_output_indices(Scope *body, Value **buffers, uint32_t buffer_count) {
    for (uint32_t i = 0; i < buffer_count; i++) {
        Node *store = node_get_operand(buffers[i]->node, 0)->node;
        if (attrs_find(buffers[i]->node->attrs, "index"))
            buffers[i] = copy_access(buffers[i]->node, copy_access(store, node_get_operand(store, 0)));
        node_set_attr(buffers[i]->node, attr_from_int(body->graph->arena, "index", i));
    }
    node_set_operands(body->output, buffers, buffer_count);
}

// An input that no kernel uses may lack the type that a buffer requires.
static void remove_unused_inputs(Scope *body, Arena *scratch) {
    Nodes inputs = scope_list_inputs(body, scratch);
    EACH (input, inputs)
        if (!(*input)->outputs->uses) inline_remove_node_preserving_dependencies(*input, nullptr, scratch);
}

void kernel_merger_merge_nest(KernelMerger *merger, Node *fused, const CommonAxes *common,
                              const LoopNest *nest) {
    Arena *scratch = merger->rewriter.scratch;
    Scope *body = fused->bodies;
    NestMerge merge = {.merger = merger, .fused = fused};
    select_used_axes(&merge, common, nest);
    edit_log_set_rule(body->graph, "unfold", false);
    remove_unused_inputs(body, scratch);
    Value **buffers = NEW_ARRAY(scratch, Value *, fused->output_count);
    for (uint32_t i = 0; i < fused->output_count; i++) {
        const Value *result = node_get_operand(body->output, i);
        buffers[i] = node_get_operand(result->node->bodies->output, (size_t)result->port);
    }
    node_set_operands(body->output, nullptr, 0);
    EACH (node, nest->members) {
        cancellation_check();
        if (node_get_opcode(*node) != PB_Kernel) continue;
        prepare_kernel(&merge, *node);
        inline_body(&merger->rewriter, (*node)->bodies);
    }
    assign_output_indices(body, buffers, fused->output_count);
    node_set_op(fused, graph_get_known_op(body->graph, PB_Kernel));
    loops_write_axes(merger->loops, body, &merge.axes);
    kernel_merger_remove_accesses(merger, body, &merge.axes);
}
