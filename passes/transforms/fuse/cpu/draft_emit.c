// Writes a KernelDraft into the graph. Only what the outputs need is emitted.
#include "ir/delta.h"
#include "ir/edit.h"
#include "transforms/fuse/cpu/draft.h"

typedef struct {
    KernelDraft *draft;
    Graph *graph;
    Scope *body;
    LoopAxes axes; // the sizes are the largest extents so far
} KernelEmitter;

static Node *add_node(KernelEmitter *emitter, OpCode opcode, Node *origin, Values operands) {
    Node *node = node_create(emitter->body, 0, graph_get_known_op(emitter->graph, opcode), 1, 0);
    node_set_operands(node, operands.items, operands.count);
    node_derive_names(node, origin);
    edit_log_add_origin(node, origin);
    return node;
}

static void set_size_attr(KernelEmitter *emitter, Node *node, const char *name, const Expr *size) {
    Attr attr = loop_sizes_make_attr(emitter->draft->loops, emitter->graph->arena, name,
                                     &(LoopSizes){.rank = 1, .items = {size}});
    attr.is_list = false;
    node_set_attr(node, attr);
}

static void set_access_pattern(KernelEmitter *emitter, Value *value, DType dtype, const LoopTensor *tensor) {
    LoopContext *loops = emitter->draft->loops;
    Type type = {.kind = TYPE_TENSOR, .dtype = dtype, .rank = -1};
    value_set_type(value, CLONE(emitter->graph->arena, &type, 1));
    loops_write_tensor(loops, &emitter->axes, value, tensor);
    for (int i = 0; i < tensor->extents.rank; i++) {
        const Expr *extent = tensor->extents.items[i], **size = &emitter->axes.sizes.items[i];
        if (loop_size_provably_exceeds(loops->symbols, extent, *size) ||
            (sym_estimate(extent) > sym_estimate(*size) && !sym_is_at_least(loops->symbols, *size, extent)))
            *size = extent;
    }
}

static void set_axis_attrs(KernelEmitter *emitter, Node *node, const DraftTensor *tensor) {
    Arena *arena = emitter->graph->arena;
    int64_t axes[MAX_RANK] = {};
    size_t count = 0;
    for (int i = 0; i < emitter->draft->rank; i++)
        if (tensor->axis_mask >> i & 1) axes[count++] = i;
    if (tensor->opcode == OP_Concat) node_set_attr(node, attr_from_int(arena, "axis", axes[0]));
    if (tensor->opcode != PB_Reduce) return;
    node_set_attr(node, attr_from_ints(arena, "axes", axes, count));
    node_set_attr(node, attr_from_string(arena, "reduction", loops_reductions[tensor->reduction].name));
}

static Value *emit_buffer(KernelEmitter *emitter, DraftBuffer *buffer);

static Value *emit_tensor(KernelEmitter *emitter, DraftTensor *tensor) {
    KernelDraft *draft = emitter->draft;
    if (!tensor || tensor->emitted) return tensor ? tensor->emitted : nullptr;
    Values operands = {};
    if (tensor->buffer) {
        Value *buffer = emit_buffer(emitter, tensor->buffer);
        PUSH(draft->arena, operands, buffer);
    }
    for (uint32_t i = 0; i < tensor->operand_count; i++) {
        Value *operand = emit_tensor(emitter, tensor->operands[i]);
        PUSH(draft->arena, operands, operand);
    }
    Node *node = add_node(emitter, tensor->opcode, tensor->origin, operands);
    node_set_attrs(node, tensor->attrs);
    if (tensor->opcode == OP_Const) {
        Type type = {.kind = TYPE_TENSOR, .dtype = tensor->dtype};
        value_set_type(node->outputs, CLONE(emitter->graph->arena, &type, 1));
        return tensor->emitted = node->outputs;
    }
    set_axis_attrs(emitter, node, tensor);
    if (tensor->offset) set_size_attr(emitter, node, "offset", tensor->offset);
    if (tensor->index_size) set_size_attr(emitter, node, "index_size", tensor->index_size);
    if (tensor->index_stride) set_size_attr(emitter, node, "index_stride", tensor->index_stride);
    LoopTensor pattern = {.extents = draft_get_shape(draft, tensor, draft->rank),
                          .strides.rank = draft->rank};
    memcpy(pattern.strides.items, tensor->strides, (size_t)draft->rank * sizeof(Expr *));
    set_access_pattern(emitter, node->outputs, tensor->dtype, &pattern);
    return tensor->emitted = node->outputs;
}

static void set_buffer_type(KernelEmitter *emitter, DraftBuffer *buffer, Value *value) {
    value_set_type(
        value, loops_make_buffer_type(emitter->draft->loops, emitter->graph, buffer->dtype, &buffer->shape));
    buffer->emitted = value;
}

static Value *emit_buffer(KernelEmitter *emitter, DraftBuffer *buffer) {
    if (buffer->emitted) return buffer->emitted;
    KernelDraft *draft = emitter->draft;
    DraftTensor *tensor = buffer->stored;
    Value *elements = emit_tensor(emitter, tensor);
    Value *stored = add_node(emitter, PB_Store, tensor->origin, (Values){&elements, 1, 1})->outputs;
    LoopSizes extents = draft_get_shape(draft, tensor, draft->rank);
    LoopTensor pattern;
    loops_make_contiguous_tensor(draft->loops, &extents, &pattern);
    set_access_pattern(emitter, stored, tensor->dtype, &pattern);
    Node *origin = buffer->result ? buffer->result->node : tensor->origin;
    set_buffer_type(emitter, buffer, add_node(emitter, PB_Output, origin, (Values){&stored, 1, 1})->outputs);
    return buffer->emitted;
}

static void emit_input(KernelEmitter *emitter, DraftBuffer *buffer) {
    Node *kernel = emitter->body->owner;
    Value *value = scope_add_input(emitter->body, emitter->graph->empty_name, kernel->operand_count)->outputs;
    node_set_operand(kernel, kernel->operand_count, buffer->source);
    value_set_name(value, buffer->source->name);
    edit_log_add_origin(value->node, buffer->source->node);
    if (buffer->elements) {
        Arena *arena = emitter->graph->arena;
        Attr sizes = loop_sizes_make_attr(emitter->draft->loops, arena, "sizes", buffer->elements);
        value_set_info(value, (ValueInfo){.attrs = attrs_set(arena, nullptr, sizes)});
    }
    set_buffer_type(emitter, buffer, value);
}

static void emit_outputs(KernelEmitter *emitter, Node *origin) {
    KernelDraft *draft = emitter->draft;
    Values results = {};
    EACH (output, draft->outputs) {
        Value *value = emit_buffer(emitter, *output);
        node_set_attr(value->node, attr_from_int(emitter->graph->arena, "index", (int64_t)results.count));
        if ((*output)->result) value_set_name(value, (*output)->result->name);
        PUSH(draft->arena, results, value);
    }
    Node *node = node_create(emitter->body, 0, graph_get_known_op(emitter->graph, OP_NetOutput), 0, 0);
    node_set_operands(node, results.items, results.count);
    edit_log_add_origin(node, origin);
}

static void set_equal_sizes(KernelEmitter *emitter) {
    KernelDraft *draft = emitter->draft;
    Arena *arena = emitter->graph->arena;
    size_t count = 2 * draft->equal_sizes.count;
    Bytes *strings = NEW_ARRAY(arena, Bytes, count);
    for (size_t i = 0; i < count; i++) {
        const SizePair *pair = &draft->equal_sizes.items[i / 2];
        const char *string = loop_size_format(draft->loops, i % 2 ? pair->actual : pair->declared);
        strings[i] = bytes_copy(arena, bytes_from_string(string));
    }
    ScopeInfo *info = CLONE(arena, emitter->body->info, 1);
    info->attrs = attrs_set(
        arena, info->attrs,
        (Attr){
            .name = "equal_sizes", .kind = ATTR_STRING, .is_list = true, .count = count, .strings = strings});
    scope_set_info(emitter->body, info);
}

static Node *create_kernel(const Node *first, Arena *scratch) {
    Graph *graph = first->scope->graph;
    Node *kernel = node_create(first->scope, 0, graph_get_known_op(graph, PB_Kernel), 0, first->order);
    const Attr *membership = attrs_find(first->annotations, ANNOTATION_SCOPE_ID);
    node_set_name(kernel,
                  graph_make_unique_name(graph, arena_printf(scratch, "kernel_%u", kernel->id), kernel->id));
    if (membership) node_set_annotation(kernel, *membership);
    ScopeInfo info = {.name = kernel->name->string, .attribute_name = "body"};
    scope_create(graph, 0, kernel, CLONE(graph->arena, &info, 1));
    return kernel;
}

Node *draft_emit_kernel(KernelDraft *draft, Nodes nodes, const Bytes *axis_names) {
    Node *kernel = create_kernel(nodes.items[0], draft->arena);
    KernelEmitter emitter = {
        .draft = draft,
        .graph = kernel->scope->graph,
        .body = kernel->bodies,
        .axes = {.names = axis_names,
                 .sizes = loops_make_invariant_tensor(draft->loops, draft->rank).extents}};
    EACH (node, nodes) edit_log_add_origin(kernel, *node);
    EACH (input, draft->inputs) emit_input(&emitter, *input);
    emit_outputs(&emitter, LAST(nodes));
    node_set_output_count(kernel, draft->outputs.count);
    for (uint32_t i = 0; i < kernel->output_count; i++)
        value_set_name(&kernel->outputs[i], draft->outputs.items[i]->emitted->name);
    loops_write_axes(draft->loops, emitter.body, &emitter.axes);
    if (draft->equal_sizes.count) set_equal_sizes(&emitter);
    return kernel;
}
