// Edits the graph: changes the dtypes of the producers, and connects each consumer to the variant of its
// tensor that it needs. A converted tensor keeps its name, and each output of a scope keeps the name that it
// had.
#include "codec/protobuf/onnx_fields.h"
#include "codec/protobuf/wire_read.h"
#include "rewrite/declared_types.h"
#include "transforms/precision/precision.h"

// Returns `type`, which may be nullptr, with `dtype` for its elements.
static const Type *replace_dtype(Arena *arena, const Type *type, DType dtype) {
    if (!type) return nullptr;
    Type replaced = *type;
    if (type->element)
        replaced.element = replace_dtype(arena, type->element, dtype);
    else if (type->dtype)
        replaced.dtype = dtype;
    return replaced.element == type->element && replaced.dtype == type->dtype ? type
                                                                              : CLONE(arena, &replaced, 1);
}

static const Literal *convert_literal(Converter *converter, const Literal *literal, DType dtype) {
    Arena *scratch = converter->rewriter.scratch;
    const Literal *converted =
        precision_convert_literal(&converter->run->graph->weights, literal, dtype, scratch);
    arena_clear(scratch);
    return converted;
}

static void retype_producer(Converter *converter, const Tensor *tensor) {
    Graph *graph = converter->run->graph;
    Node *node = tensor->value->node;
    edit_log_set_rule(graph, tensor->literal ? "convert-constant" : "convert-node", false);
    value_set_type(tensor->value, replace_dtype(graph->arena, tensor->value->info.type, tensor->dtype));
    const char *value_name = node_get_opcode(node) == OP_Data ? "default" : "value";
    const Literal *literal = attrs_get_tensor(node->attrs, value_name);
    if (!literal && node_get_opcode(node) == OP_ConstantOfShape)
        literal = literal_new(&graph->weights, DT_FLOAT32, 1, (int64_t[]){1}, (float[]){0});
    if (literal && precision_is_convertible(literal->dtype))
        node_set_attr(node, attr_from_tensor(graph->arena, value_name,
                                             convert_literal(converter, literal, tensor->dtype)));
    const char *attribute = precision_get_dtype_attribute(node);
    // Without the attribute, the result has the dtype of an operand of the same group, or float32.
    if (attribute && (attrs_find(node->attrs, attribute) || node_get_opcode(node) == OP_SequenceEmpty))
        node_set_attr(node, attr_from_int(graph->arena, attribute, tensor->dtype));
}

// Returns a node beside the producer of `tensor`, with the shape of `tensor`.
static Value *add_node(Converter *converter, const Tensor *tensor, OpCode code, Values operands,
                       DType dtype) {
    Arena *arena = converter->run->graph->arena;
    const Attrs *attrs =
        code == OP_Cast ? attrs_set(arena, nullptr, attr_from_int(arena, "to", dtype)) : nullptr;
    Node *node = node_add(tensor->value->node, code, attrs, operands.items, operands.count, 1);
    value_set_type(node->outputs, replace_dtype(arena, tensor->value->info.type, dtype));
    // A function, or a model of other domains' operators, may not import the default domain yet.
    int64_t opset = scope_get_opset(converter->run->graph->root, "");
    scope_import_domain(node->scope, "", opset ? opset : FIRST_OPSET_WITH_BFLOAT16);
    return node->outputs;
}

static Value *get_variant(Converter *converter, Tensor *tensor, DType dtype) {
    if (dtype == tensor->dtype) return tensor->value;
    Value **variant = &tensor->variants[precision_get_variant_index(dtype)];
    if (*variant && (!tensor->literal || precision_is_weight(tensor) || value_get_literal(*variant)))
        return *variant;
    if (tensor->literal && !precision_is_weight(tensor))
        return *variant =
                   constant_add(tensor->value->node, convert_literal(converter, tensor->literal, dtype));
    return *variant = add_node(converter, tensor, OP_Cast, (Values){&tensor->value, 1}, dtype);
}

// A Cast would turn a mask's minimum into an infinity, and a row that is masked entirely into NaNs.
static Value *get_saturated_variant(Converter *converter, Tensor *tensor) {
    if (tensor->saturated) return tensor->saturated;
    float lowest = (float)-precision_get_max_finite(converter->target);
    Value *operands[] = {get_variant(converter, tensor, DT_FLOAT32),
                         constant_add(tensor->value->node, literal_new(&converter->run->graph->weights,
                                                                       DT_FLOAT32, 0, nullptr, &lowest))};
    Value *clamped = add_node(converter, tensor, OP_Max, (Values){operands, 2}, DT_FLOAT32);
    return tensor->saturated = add_node(converter, tensor, OP_Cast, (Values){&clamped, 1}, converter->target);
}

static Value *get_operand(Converter *converter, const Use *use, DType dtype) {
    Tensor *tensor = use->tensor;
    bool needs_clamp = dtype == converter->target && dtype != tensor->dtype &&
                       precision_is_saturating_use(use) &&
                       !precision_has_target_dtype(converter, use->group) &&
                       (!tensor->literal || precision_is_weight(tensor));
    return needs_clamp ? get_saturated_variant(converter, tensor) : get_variant(converter, tensor, dtype);
}

// Returns whether `value` is a Cast of `tensor` to `dtype`.
static bool is_cast_of(const Value *value, const Tensor *tensor, DType dtype) {
    const Node *node = value->node;
    return dtype != tensor->dtype && node_get_opcode(node) == OP_Cast &&
           attrs_get_int(node->attrs, "to", 0) == dtype &&
           value_get_origin(node_get_operand(node, 0)) == tensor->value;
}

// Connects the scope output `use` to `value`, under the name that the output had.
static void connect_output(Converter *converter, const Use *use, Value *value) {
    Graph *graph = converter->run->graph;
    Value *old = use->node->inputs[use->index].value;
    // The same tensor may be listed as several outputs.
    if (value->name != use->name) {
        if (!rewriter_can_replace_uses(&converter->rewriter, old, value) || !node_is_operation(value->node)) {
            const Type *type = value->info.type;
            value = node_add(use->node, OP_Identity, nullptr, &value, 1, 1)->outputs;
            value_set_type(value, type);
        }
        // An input keeps its name, which an output of another dtype therefore cannot have.
        if (old->name == use->name && node_get_opcode(old->node) != OP_Data) {
            const char *name = arena_printf(converter->arena, "%s_%s", use->name->string,
                                            dtype_get_name(use->tensor->dtype));
            value_set_name(old, graph_make_unique_name(graph, name, old->node->id));
        }
        if (node_get_opcode(old->node) != OP_Data) value_set_name(value, use->name);
    }
    input_set_value(&use->node->inputs[use->index], value);
}

static void connect_use(Converter *converter, const Use *use) {
    Graph *graph = converter->run->graph;
    DType dtype = use->group->dtype ? use->group->dtype : use->tensor->dtype;
    Value *old = use->node->inputs[use->index].value;
    bool is_output = node_get_opcode(use->node) == OP_NetOutput;
    if (is_output && is_cast_of(old, use->tensor, dtype)) return;
    Value *origin = get_operand(converter, use, dtype);
    if (value_get_origin(old) != origin) {
        Value *value = scope_ensure_capture(use->node->scope, origin);
        if (is_output)
            connect_output(converter, use, value);
        else
            input_set_value(&use->node->inputs[use->index], value);
        PUSH(converter->arena, converter->maybe_dead_nodes, old->node);
    }
    Input *input = &use->node->inputs[use->index];
    const Type *type = input->info ? replace_dtype(graph->arena, input->info->type, dtype) : nullptr;
    if (type && type != input->info->type) declared_types_set_port(graph, input, type);
}

// A capture declares the type of the tensor that it captures, if it declares one.
static void retype_captures(Converter *converter) {
    Graph *graph = converter->run->graph;
    EACH (tensor, converter->tensors) {
        if ((*tensor)->dtype == (*tensor)->source_dtype) continue;
        Values pending = {};
        for (Value *value = (*tensor)->value; value; value = pending.count ? POP(pending) : nullptr) {
            value_set_type(value, replace_dtype(graph->arena, value->info.type, (*tensor)->dtype));
            EACH_USE (use, value)
                if (use->capture) PUSH(converter->arena, pending, use->capture->outputs);
        }
    }
}

// An import keeps the value_info entries that it cannot attach to a tensor, such as a body's entries for
// outer tensors, as passthrough fields. Runtimes check their dtypes, so they are dropped.
static void remove_unattached_value_infos(Scope *scope) {
    Arena *arena = scope->graph->arena;
    Bytes fields = scope->info->passthrough_fields;
    if (!fields.size) return;
    uint32_t tag =
        scope_is_function(scope) ? BYTES_FIELD(FUNCTION_VALUE_INFO) : BYTES_FIELD(GRAPH_VALUE_INFO);
    Error error;
    WireReader wire = wire_open_bytes(fields, &error);
    Buffer *remaining = buffer_new(arena);
    for (WireField field; wire_read_field(&wire, WIRE_TO_END, &field);) {
        if (field.tag == tag)
            wire_skip_field(&wire, &field);
        else
            wire_copy_field(&wire, &field, remaining);
    }
    if (wire.failed || remaining->size == fields.size) return;
    ScopeInfo *info = CLONE(arena, scope->info, 1);
    info->passthrough_fields = buffer_get_bytes(remaining);
    scope_set_info(scope, info);
}

// Removes the Casts that existed for their rounding, and whose operand now has their dtype.
static void remove_identity_casts(Converter *converter) {
    EACH (group, converter->groups) {
        Node *node = (*group)->node;
        if ((*group)->kind != GROUP_ANY_DTYPE || !(*group)->uses.count || !node->scope ||
            attrs_get_int(node->attrs, "to", 0) != (*group)->uses.items[0]->tensor->dtype ||
            hash_map_get(&converter->kept_nodes, HASH_KEY(node)) || node_has_control_edges(node))
            continue;
        rewriter_replace_uses(&converter->rewriter, node->outputs, node_get_operand(node, 0));
        rewriter_erase_if_dead(&converter->rewriter, node);
    }
}

// Counts the Casts to convertible dtypes.
static int64_t count_casts(const Graph *graph) {
    int64_t count = 0;
    EACH (node, graph->nodes)
        count += *node && node_get_opcode(*node) == OP_Cast &&
                 precision_is_convertible(dtype_from_number(attrs_get_int((*node)->attrs, "to", 0)));
    return count;
}

void precision_apply_dtypes(Converter *converter) {
    Graph *graph = converter->run->graph;
    EACH (tensor, converter->tensors)
        if ((*tensor)->dtype != (*tensor)->source_dtype) retype_producer(converter, *tensor);
    edit_log_set_rule(graph, "convert-node", true);
    retype_captures(converter);
    edit_log_set_rule(graph, "place-casts", true);
    EACH (tensor, converter->tensors) {
        cancellation_check();
        EACH (use, (*tensor)->uses) connect_use(converter, *use);
    }
    EACH (node, converter->maybe_dead_nodes) rewriter_erase_if_dead(&converter->rewriter, *node);
    remove_identity_casts(converter);
    EACH (scope, graph->scopes)
        if (*scope && edit_log_has_edits(graph)) remove_unattached_value_infos(*scope);
    pass_set_stat(converter->run, "casts", count_casts(graph));
}
