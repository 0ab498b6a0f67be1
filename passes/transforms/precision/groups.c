// Describes the graph as Tensors and PortGroups. Every floating-point port joins exactly one group, and a
// port that no rule recognises keeps its dtype.
#include "ir/order.h"
#include "ir/schema/schema.h"
#include "ops/op_table.h"
#include "transforms/precision/precision.h"

// The boundaries of a function, which all its calls share.
typedef struct {
    Nodes inputs;
    PortGroup **parameters, **results;
} FunctionPorts;

typedef struct {
    Converter *converter;
    Tensor ***tensors; // by node id and port; also for captures and removable Casts
    HashMap functions; // FunctionPorts by Scope
} Collector;

static void collect_scope(Collector *collector, Scope *scope);

// Returns the dtype of a tensor, or of the tensors in a sequence or optional.
static DType get_element_dtype(const Value *value) {
    const AbstractValue *type = abstract_value_get(value);
    while (type->item && (type->kind == TYPE_SEQUENCE || type->kind == TYPE_OPTIONAL)) type = type->item;
    if (type->kind == TYPE_MAP || type->kind == TYPE_SPARSE)
        return DT_STRING; // neither unknown nor convertible
    return type->dtype;
}

static Container get_container(const Value *value) {
    const AbstractValue *type = abstract_value_get(value);
    if (type->kind != TYPE_OPTIONAL)
        return type->kind == TYPE_SEQUENCE ? CONTAINER_SEQUENCE : CONTAINER_TENSOR;
    return type->item && type->item->kind == TYPE_SEQUENCE ? CONTAINER_OPTIONAL_SEQUENCE
                                                           : CONTAINER_OPTIONAL_TENSOR;
}

static Tensor **get_tensor_slot(Collector *collector, const Value *value) {
    Tensor ***ports = &collector->tensors[value->node->id];
    if (!*ports) *ports = NEW_ARRAY(collector->converter->arena, Tensor *, value->node->output_count);
    return &(*ports)[value->port];
}

static Tensor *create_tensor(Collector *collector, Value *value) {
    Converter *converter = collector->converter;
    Tensor *tensor = NEW(converter->arena, Tensor);
    *tensor = (Tensor){.value = value,
                       .source_dtype = get_element_dtype(value),
                       .is_container = get_container(value) != CONTAINER_TENSOR};
    PUSH(converter->arena, converter->tensors, tensor);
    return *get_tensor_slot(collector, value) = tensor;
}

static PortGroup *create_group(Collector *collector, GroupKind kind, Node *node) {
    Converter *converter = collector->converter;
    PortGroup *group = NEW(converter->arena, PortGroup);
    *group =
        (PortGroup){.kind = kind, .node = node, .demand = kind == GROUP_OPAQUE ? DEMAND_SOURCE : DEMAND_NONE};
    PUSH(converter->arena, converter->groups, group);
    return group;
}

// Records the dtype of a port of `group`, and returns whether it is convertible.
static bool record_port_dtype(PortGroup *group, const Value *value) {
    DType dtype = get_element_dtype(value);
    if (!dtype) precision_raise_demand(group, DEMAND_SOURCE, nullptr);
    MATCH(precision_is_convertible(dtype));
    if (!group->source_dtype) group->source_dtype = dtype;
    group->has_mixed_dtypes |= dtype != group->source_dtype;
    return true;
}

static void add_use(Collector *collector, PortGroup *group, Node *node, size_t index) {
    Arena *arena = collector->converter->arena;
    Value *value = index < node->input_count ? node->inputs[index].value : nullptr;
    if (!value || value->port == CONTROL_PORT || !record_port_dtype(group, value)) return;
    Tensor *tensor = *get_tensor_slot(collector, value);
    Use *use = NEW(arena, Use);
    *use =
        (Use){.node = node, .index = (uint32_t)index, .tensor = tensor, .group = group, .name = value->name};
    PUSH(arena, group->uses, use);
    PUSH(arena, tensor->uses, use);
}

static void add_result(Collector *collector, PortGroup *group, Value *value) {
    if ((!value->name->size && !value->uses) || !record_port_dtype(group, value)) return;
    Tensor *tensor = create_tensor(collector, value);
    tensor->producer = group;
    PUSH(collector->converter->arena, group->results, tensor);
}

static void add_opaque_use(Collector *collector, Node *node, size_t index) {
    const Value *value = node->inputs[index].value;
    if (value && value->port != CONTROL_PORT && precision_is_convertible(get_element_dtype(value)))
        add_use(collector, create_group(collector, GROUP_OPAQUE, node), node, index);
}

static void add_opaque_result(Collector *collector, Value *value) {
    if (precision_is_convertible(get_element_dtype(value)))
        add_result(collector, create_group(collector, GROUP_OPAQUE, value->node), value);
}

// Keeps the dtypes of all ports and captures of `node`. A `reason` becomes a remark if that matters.
static void collect_opaque_node(Collector *collector, Node *node, const char *reason) {
    Converter *converter = collector->converter;
    size_t first = converter->groups.count;
    for (uint32_t i = 0; i < node->input_count; i++) add_opaque_use(collector, node, i);
    for (uint32_t i = 0; i < node->output_count; i++) add_opaque_result(collector, &node->outputs[i]);
    for (size_t i = first; i < converter->groups.count; i++) {
        if (converter->groups.items[i]->source_dtype == converter->target) continue;
        converter->groups.items[i]->reason = reason;
        break;
    }
}

static bool is_kept(const Converter *converter, const Node *node) {
    return hash_map_get(&converter->kept_nodes, HASH_KEY(node));
}

static void apply_keep(const Converter *converter, PortGroup *group, const Node *node) {
    if (!is_kept(converter, node)) return;
    precision_raise_demand(group, converter->target == DT_FLOAT32 ? DEMAND_SOURCE : DEMAND_FLOAT32, nullptr);
    EACH (use, group->uses) (*use)->tensor->properties |= NEEDS_EXACT_WEIGHTS;
}

static void collect_constant(Collector *collector, Node *node) {
    Converter *converter = collector->converter;
    const Literal *literal = attrs_get_tensor(node->attrs, "value");
    if (!literal || attrs_find(node->annotations, ANNOTATION_PINNED) || is_kept(converter, node))
        add_opaque_result(collector, node->outputs);
    else if (precision_is_convertible(literal->dtype) && get_element_dtype(node->outputs) == literal->dtype)
        create_tensor(collector, node->outputs)->literal = literal;
}

// A Cast to the target dtype that is directly cast again exists for its rounding.
static bool is_explicit_rounding(const Converter *converter, const Node *node) {
    DType dtype = get_element_dtype(node->outputs);
    MATCH(dtype == converter->target && dtype != DT_FLOAT32 && node->outputs->uses);
    EACH_USE (use, node->outputs)
        MATCH(node_get_opcode(use->user) == OP_Cast && get_element_dtype(use->user->outputs) != dtype);
    return true;
}

static void collect_cast(Collector *collector, Node *node) {
    Converter *converter = collector->converter;
    Value *operand = node_get_operand(node, 0);
    Tensor *source = *get_tensor_slot(collector, operand);
    bool is_convertible = precision_is_convertible(get_element_dtype(node->outputs));
    if (source && is_convertible && !node_has_control_edges(node) && !is_kept(converter, node) &&
        !is_explicit_rounding(converter, node)) {
        *get_tensor_slot(collector, node->outputs) = source;
        Value **variant = &source->variants[precision_get_variant_index(get_element_dtype(node->outputs))];
        if (!*variant && operand == source->value && node_get_opcode(node) == OP_Cast)
            *variant = node->outputs;
        PUSH(converter->arena, converter->maybe_dead_nodes, node);
        return;
    }
    if (source) add_use(collector, create_group(collector, GROUP_ANY_DTYPE, node), node, 0);
    if (!is_convertible) return;
    PortGroup *group = create_group(collector, source ? GROUP_OPAQUE : GROUP_MOVEMENT, node);
    add_result(collector, group, node->outputs);
    apply_keep(converter, group, node);
}

// Returns whether `operand` of the schema is a parameter whose dtype is independent of the node's data.
static bool is_independent_operand(const Node *node, const OperandSchema *operand) {
    if (!operand || operand->type < FIRST_TYPE_VARIABLE) return true;
    const char *name = operand->name;
    switch (node_get_opcode(node)) {
    case OP_Resize: return string_equal(name, "roi");
    case OP_Dropout: return string_equal(name, "ratio");
    case OP_OneHot: return string_equal(name, "indices") || string_equal(name, "depth");
    default: return false;
    }
}

// Returns why `node` computes in float32 although its schema allows 16 bits, or nullptr.
static const char *get_operator_restriction(const Node *node) {
    switch (node_get_opcode(node)) {
    case OP_QuantizeLinear:
    case OP_DequantizeLinear:
    case OP_QLinearMatMul:
    case MS_QuantizeLinear:
    case MS_DequantizeLinear: return "it has quantisation scales";
    case OP_ScatterElements:
    case OP_ScatterND:
        return string_equal(attrs_get_string(node->attrs, "reduction", "none"), "none")
                   ? nullptr
                   : "ONNX Runtime has no 16-bit kernel for its reduction";
    case OP_SequenceEmpty: return nullptr;
    default:
        return precision_get_dtype_attribute(node) ? "ONNX Runtime generates its result only in float32"
                                                   : nullptr;
    }
}

static bool is_data_movement(const Node *node) {
    for (const OpCode *code =
             OPS(OP_Where, OP_Pad, OP_Trilu, OP_Compress, OP_ConstantOfShape, OP_DepthToSpace,
                 OP_SpaceToDepth, OP_ReverseSequence, OP_Scatter, OP_ScatterElements, OP_ScatterND,
                 OP_Dropout, OP_SequenceAt, OP_SequenceConstruct, OP_SequenceEmpty, OP_SequenceErase,
                 OP_SequenceInsert, OP_SequenceLength, OP_SplitToSequence, OP_ConcatFromSequence, OP_Optional,
                 OP_OptionalGetElement, OP_OptionalHasElement);
         *code; code++)
        if (*code == node_get_opcode(node)) return true;
    return op_has_trait(node, TRAIT_COPIES_FIRST_INPUT);
}

// The operands and then the results of a node.
typedef struct {
    Value *value;                 // nullptr if it is omitted
    const OperandSchema *operand; // may be nullptr
} Port;

static Port get_port(Node *node, const OpSchema *schema, uint32_t index) {
    if (index < node->operand_count)
        return (Port){node_get_operand(node, index), schema_get_input(schema, index)};
    Value *output = &node->outputs[index - node->operand_count];
    return (Port){output->name->size || output->uses ? output : nullptr,
                  schema_get_output(schema, index - node->operand_count)};
}

static bool allows_dtype(const Node *node, const OpSchema *schema, Port port, DType dtype) {
    return schema_allows_type(schema, port.operand, schema_get_opset(node->scope, node_get_opcode(node)),
                              get_container(port.value), dtype);
}

// Returns whether `port` belongs to the group of `node`. The statistics of a normalisation, for example, have
// the dtype of an attribute.
static bool is_data_port(const Node *node, const OpSchema *schema, Port port, uint32_t index) {
    bool is_statistic = index > node->operand_count && schema_find_attr(schema, "stash_type");
    return port.value && !is_statistic && !is_independent_operand(node, port.operand) &&
           allows_dtype(node, schema, port, DT_FLOAT32);
}

static bool has_unknown_dtype(Node *node, const OpSchema *schema) {
    for (uint32_t i = 0; i < node->operand_count + node->output_count; i++) {
        Port port = get_port(node, schema, i);
        if (is_data_port(node, schema, port, i) && !get_element_dtype(port.value)) return true;
    }
    return false;
}

// All data ports of an operator get one dtype, also where the schema has several type variables, since
// runtimes implement few of the combinations.
static void collect_operator(Collector *collector, Node *node, const OpSchema *schema) {
    Converter *converter = collector->converter;
    PortGroup *group = nullptr;
    for (uint32_t i = 0; i < node->operand_count + node->output_count; i++) {
        Port port = get_port(node, schema, i);
        if (!port.value || !precision_is_convertible(get_element_dtype(port.value))) continue;
        bool is_data = is_data_port(node, schema, port, i);
        if (is_data && !group)
            group = create_group(collector, is_data_movement(node) ? GROUP_MOVEMENT : GROUP_ARITHMETIC, node);
        PortGroup *owner = is_data ? group : create_group(collector, GROUP_OPAQUE, node);
        if (i < node->operand_count)
            add_use(collector, owner, node, i);
        else
            add_result(collector, owner, port.value);
        if (is_data && !allows_dtype(node, schema, port, converter->target))
            precision_raise_demand(group, DEMAND_FLOAT32,
                                   "the operator does not accept the dtype in this opset");
    }
    if (!group) return;
    const char *restriction = get_operator_restriction(node);
    if (restriction && group->source_dtype != converter->target) {
        precision_raise_demand(group, DEMAND_FLOAT32, restriction);
        EACH (use, group->uses) (*use)->tensor->properties |= NEEDS_EXACT_WEIGHTS;
    }
    apply_keep(converter, group, node);
}

// The layout of the ports of a node with bodies.
typedef struct {
    size_t carried_count; // operand i and output i - first_carried are one loop-carried value
    size_t first_carried; // among the operands
    size_t first_result;  // the body output that becomes output 0
} BodyLayout;

static BodyLayout get_body_layout(const Node *node) {
    size_t count = node->operand_count;
    if (node_get_opcode(node) == OP_Loop)
        return (BodyLayout){.carried_count = MAX(count, 2) - 2, .first_carried = 2, .first_result = 1};
    if (node_get_opcode(node) != OP_Scan) return (BodyLayout){};
    return (BodyLayout){.carried_count =
                            count - MIN(count, (size_t)attrs_get_int(node->attrs, "num_scan_inputs", 0))};
}

static PortGroup *create_boundary(Collector *collector, const Node *node, const Value *value) {
    PortGroup *group = create_group(collector, GROUP_BOUNDARY, nullptr);
    const OpSchema *schema = schema_find_for_node(node);
    Port port = {(Value *)value, schema ? schema_get_output(schema, 0) : nullptr};
    // For the elements of a SequenceMap's sequence, the schema has no operand.
    if (value && port.operand && node_get_opcode(node) == OP_SequenceMap) port.value = node->inputs[0].value;
    if (value && port.operand && !allows_dtype(node, schema, port, collector->converter->target))
        precision_raise_demand(group, DEMAND_FLOAT32, nullptr);
    return group;
}

static void collect_bodies(Collector *collector, Node *node) {
    Arena *arena = collector->converter->arena;
    BodyLayout layout = get_body_layout(node);
    PortGroup **entries = NEW_ARRAY(arena, PortGroup *, node->operand_count + 1);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        entries[i] = create_boundary(collector, node, node_get_operand(node, i));
        add_use(collector, entries[i], node, i);
    }
    for (Scope *body = node->bodies; body; body = body->next_body) {
        Nodes inputs = scope_list_inputs(body, arena);
        for (size_t i = 0; i < inputs.count; i++) {
            Node *input = inputs.items[i];
            size_t index = node_is_wrapper(node) ? (size_t)attrs_get_int(input->attrs, "index", 0) : i;
            if (index < node->operand_count)
                add_result(collector, entries[index], input->outputs);
            else
                add_opaque_result(collector, input->outputs);
        }
        collect_scope(collector, body);
    }
    for (uint32_t i = 0; i < node->output_count; i++) {
        PortGroup *group = i < layout.carried_count ? entries[layout.first_carried + i]
                                                    : create_boundary(collector, node, &node->outputs[i]);
        for (Scope *body = node->bodies; body; body = body->next_body)
            add_use(collector, group, body->output, layout.first_result + i);
        add_result(collector, group, &node->outputs[i]);
    }
}

static const FunctionPorts *collect_function(Collector *collector, Scope *function) {
    Arena *arena = collector->converter->arena;
    HashMapEntry *entry = hash_map_get_or_add(&collector->functions, HASH_KEY(function));
    if (entry->value) return entry->value;
    FunctionPorts *ports = entry->value = NEW(arena, FunctionPorts);
    ports->inputs = scope_list_inputs(function, arena);
    ports->parameters = NEW_ARRAY(arena, PortGroup *, ports->inputs.count + 1);
    ports->results = NEW_ARRAY(arena, PortGroup *, function->output->operand_count + 1);
    for (size_t i = 0; i < ports->inputs.count; i++) {
        ports->parameters[i] = create_group(collector, GROUP_BOUNDARY, nullptr);
        add_result(collector, ports->parameters[i], ports->inputs.items[i]->outputs);
    }
    collect_scope(collector, function);
    for (uint32_t i = 0; i < function->output->operand_count; i++) {
        ports->results[i] = create_group(collector, GROUP_BOUNDARY, nullptr);
        add_use(collector, ports->results[i], function->output, i);
    }
    return ports;
}

static void collect_call(Collector *collector, Node *call, Scope *function) {
    const FunctionPorts *ports = collect_function(collector, function);
    for (uint32_t i = 0; i < call->operand_count; i++)
        if (i < ports->inputs.count) add_use(collector, ports->parameters[i], call, i);
    for (uint32_t i = 0; i < call->output_count; i++)
        if (i < function->output->operand_count) add_result(collector, ports->results[i], &call->outputs[i]);
}

static void collect_operation(Collector *collector, Node *node) {
    OpCode code = node_get_opcode(node);
    const OpSchema *schema = schema_find_for_node(node);
    Scope *callee = node_get_callee(node);
    bool is_cast = (code == OP_Cast || code == OP_CastLike) && schema && node_get_operand(node, 0);
    if (attrs_find(node->annotations, ANNOTATION_PINNED))
        collect_opaque_node(collector, node, "it has the mark \"pinned\"");
    else if (callee && hash_map_get(&collector->converter->opaque_scopes, HASH_KEY(callee)))
        collect_opaque_node(collector, node, "another call of its function cannot be converted");
    else if (callee)
        collect_call(collector, node, callee);
    else if (node->bodies && precision_has_convertible_bodies(node))
        collect_bodies(collector, node);
    else if (node_is_fused(node))
        collect_opaque_node(collector, node, "it is fused; convert before `fuse`, or run `inline` on it");
    else if (!schema || node->bodies || code == OP_BitCast || code == OP_Constant || code >= PB_FusedGraph)
        collect_opaque_node(collector, node, "the dtypes that its operator accepts are unknown or fixed");
    else if (code == OP_Shape || code == OP_Size)
        add_use(collector, create_group(collector, GROUP_ANY_DTYPE, node), node, 0);
    else if (has_unknown_dtype(node, schema))
        collect_opaque_node(collector, node, "one of its tensors has an unknown dtype");
    else if (is_cast && (code == OP_Cast || precision_is_convertible(get_element_dtype(node->outputs))))
        collect_cast(collector, node);
    else
        collect_operator(collector, node, schema);
}

// A CastLike would otherwise depend on the new dtype of its second operand.
static void replace_cast_like(Converter *converter, Node *node) {
    Graph *graph = converter->run->graph;
    if (node_get_opcode(node) != OP_CastLike || node->operand_count != 2 ||
        attrs_find(node->annotations, ANNOTATION_PINNED) ||
        !precision_is_convertible(get_element_dtype(node->outputs)))
        return;
    PUSH(converter->arena, converter->maybe_dead_nodes, node_get_operand(node, 1)->node);
    node_remove_last_operand(node);
    node_set_op(node, graph_get_known_op(graph, OP_Cast));
    node_set_attr(node, attr_from_int(graph->arena, "to", get_element_dtype(node->outputs)));
}

static void collect_scope(Collector *collector, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, collector->converter->arena);
    EACH (entry, sorted) {
        Node *node = *entry;
        cancellation_check();
        replace_cast_like(collector->converter, node);
        if (node->outer)
            *get_tensor_slot(collector, node->outputs) = *get_tensor_slot(collector, node->outer->value);
        else if (node_get_opcode(node) == OP_Const)
            collect_constant(collector, node);
        else if (node_is_operation(node))
            collect_operation(collector, node);
    }
}

static PortGroup *create_interface_group(Collector *collector, Node *node) {
    Converter *converter = collector->converter;
    PortGroup *group = create_group(collector, GROUP_INTERFACE, node);
    bool is_fixed =
        converter->keeps_io || is_kept(converter, node) || attrs_find(node->annotations, ANNOTATION_PINNED);
    bool has_sparse_default = attrs_find(node->attrs, "default") && !attrs_get_tensor(node->attrs, "default");
    group->demand = is_fixed || has_sparse_default ? DEMAND_SOURCE : DEMAND_TARGET;
    return group;
}

void precision_collect_groups(Converter *converter) {
    Graph *graph = converter->run->graph;
    Collector collector = {.converter = converter,
                           .tensors = NEW_ARRAY(converter->arena, Tensor **, graph->nodes.count),
                           .functions = hash_map_new(converter->arena)};
    edit_log_set_rule(graph, "convert-node", false);
    Nodes inputs = scope_list_inputs(graph->root, converter->arena);
    EACH (input, inputs)
        add_result(&collector, create_interface_group(&collector, *input), (*input)->outputs);
    collect_scope(&collector, graph->root);
    Node *output = graph->root->output;
    for (uint32_t i = 0; i < output->operand_count; i++)
        add_use(&collector, create_interface_group(&collector, output), output, i);
}
