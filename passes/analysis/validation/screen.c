// The fast path of validation. It finds a tensor's dtype without the shape analysis, by following the
// schema's type variables back to a tensor whose dtype is stated.
#include "analysis/validation/validation.h"
#include "ir/loops/loops.h"
#include "ir/schema/check.h"

// Represents a type that only the shape analysis can find. DT_UNDEFINED represents a type that the analysis
// cannot find either.
constexpr DType DT_UNRESOLVED = DT_COUNT;

// A cached dtype of one output of a node.
typedef struct {
    uint32_t port : 24, dtype : 7, is_set : 1;
} CachedDtype;

// The graph before or after the change.
typedef struct {
    bool is_before;
    CachedDtype *cache; // by node id; allocated on first use
} GraphState;

// An output of a node in a GraphState.
typedef struct {
    uint32_t id;
    int32_t port;
} ValueId;

typedef struct {
    const Graph *graph;
    const Delta *delta;
    Arena *arena;
    GraphState before, after;
    VEC(ValueId) path; // the values whose dtype is that of the value being resolved
    bool has_unresolved_type;
} Screen;

// The origin of an output's dtype: the input `operand` or the value `source` if there is one, else `dtype`.
typedef struct {
    DType dtype;
    int operand;
    ValueId source;
} DtypeOrigin;

static DtypeOrigin make_dtype_origin(DType dtype) {
    return (DtypeOrigin){.dtype = dtype, .operand = -1};
}

static DType get_declared_dtype(const Type *type, DType default_value) {
    if (type && type->kind != TYPE_TENSOR) return DT_UNRESOLVED;
    return type && type->dtype ? type->dtype : default_value;
}

static DtypeOrigin find_schema_origin(const Scope *scope, OpCode code, const Attrs *attrs, int32_t port,
                                      const Type *declared) {
    if (code == OP_Unknown || (code == OP_Data && scope == scope->graph->root))
        return make_dtype_origin(get_declared_dtype(declared, DT_UNDEFINED));
    if (code == OP_Data) return make_dtype_origin(get_declared_dtype(declared, DT_UNRESOLVED));
    const Literal *value =
        code == OP_Const || code == OP_ConstantOfShape ? attrs_get_tensor(attrs, "value") : nullptr;
    if (value) return make_dtype_origin(value->dtype);
    if (code == OP_Cast && attrs_get_int(attrs, "to", 0))
        return make_dtype_origin(dtype_from_number(attrs_get_int(attrs, "to", 0)));
    const OpSchema *schema = schema_find(code, schema_get_opset(scope, code));
    const OperandSchema *output = schema ? schema_get_output(schema, (size_t)port) : nullptr;
    if (!output || !output->type || output->is_heterogeneous) return make_dtype_origin(DT_UNRESOLVED);
    if (output->type < FIRST_TYPE_VARIABLE) return make_dtype_origin(output->type);
    for (int i = 0; i < schema->input_count; i++)
        if (schema->inputs[i].type == output->type && schema->inputs[i].arity != ARITY_OPTIONAL)
            return (DtypeOrigin){.dtype = DT_UNRESOLVED, .operand = i};
    return make_dtype_origin(DT_UNRESOLVED);
}

static DtypeOrigin make_value_origin(const Value *source) {
    return (DtypeOrigin){.dtype = DT_UNRESOLVED,
                         .operand = -1,
                         .source =
                             source ? (ValueId){.id = source->node->id, .port = source->port} : (ValueId){}};
}

static DtypeOrigin find_current_origin(const Screen *screen, ValueId id) {
    const Node *node = graph_find_node(screen->graph, id.id);
    const Value *value = &node->outputs[id.port];
    if (value_get_outer(value)) return make_value_origin(value_get_outer(value));
    // A pass may have left the declaration of a node that it changed stale.
    DType declared = get_declared_dtype(value->info.type, DT_UNDEFINED);
    if (declared && (node_is_fused(node) || !delta_find_node(screen->delta, id.id)))
        return make_dtype_origin(declared);
    if (node_get_opcode(node) == OP_PartitionedCall)
        return make_value_origin(node_get_operand(node->bodies->output, (size_t)id.port));
    DtypeOrigin origin =
        find_schema_origin(node->scope, node_get_opcode(node), node->attrs, id.port, value->info.type);
    return origin.operand < 0 ? origin : make_value_origin(node_get_operand(node, (size_t)origin.operand));
}

static DtypeOrigin find_previous_origin(const Screen *screen, const NodeRecord *record, int32_t port) {
    const Scope *scope = screen->graph->scopes.items[record->scope];
    if (!scope) return make_dtype_origin(DT_UNRESOLVED);
    DtypeOrigin origin =
        find_schema_origin(scope, record->op->opcode, record->attrs, port, record->outputs[port].info.type);
    if (origin.operand >= 0 && (uint32_t)origin.operand < record->operand_count)
        origin.source = (ValueId){.id = record->inputs[origin.operand].source,
                                  .port = record->inputs[origin.operand].port};
    return origin;
}

// An unchanged node is taken to have the same dtypes in both states. If it does not, a changed node before it
// has changed a dtype, and fails the screening.
static DType resolve_dtype(Screen *screen, GraphState *state, ValueId id) {
    if (!state->cache) state->cache = NEW_ARRAY(screen->arena, CachedDtype, screen->graph->nodes.count);
    size_t first = screen->path.count;
    DtypeOrigin origin = {.source = id};
    while ((id = origin.source).id) {
        CachedDtype cached = state->cache[id.id];
        if (cached.is_set && cached.port == id.port) {
            origin = make_dtype_origin(cached.dtype);
            break;
        }
        PUSH(screen->arena, screen->path, id);
        const NodeChange *change = state->is_before ? delta_find_node(screen->delta, id.id) : nullptr;
        origin = change             ? find_previous_origin(screen, change->before, id.port)
                 : state->is_before ? make_dtype_origin(resolve_dtype(screen, &screen->after, id))
                                    : find_current_origin(screen, id);
    }
    while (screen->path.count > first) {
        id = POP(screen->path);
        state->cache[id.id] = (CachedDtype){.port = (uint32_t)id.port, .dtype = origin.dtype, .is_set = true};
    }
    return origin.dtype;
}

static ElementType get_element_type(void *context, const Value *value) {
    Screen *screen = context;
    DType dtype =
        value ? resolve_dtype(screen, &screen->after, (ValueId){.id = value->node->id, .port = value->port})
              : DT_UNDEFINED;
    screen->has_unresolved_type |= dtype == DT_UNRESOLVED;
    return dtype && dtype != DT_UNRESOLVED ? (ElementType){.container = CONTAINER_TENSOR, .dtype = dtype}
                                           : (ElementType){};
}

static bool has_same_dtype(Screen *screen, ValueId before, ValueId after) {
    DType dtype = resolve_dtype(screen, &screen->after, after);
    return dtype != DT_UNRESOLVED && dtype == resolve_dtype(screen, &screen->before, before);
}

// Returns whether the two records have the same operator, attributes and operand counts.
static bool has_same_structure(const NodeRecord *before, const NodeRecord *after) {
    MATCH(before->op == after->op && before->operand_count == after->operand_count &&
          before->output_count == after->output_count && attrs_equal(before->attrs, after->attrs));
    for (uint32_t i = 0; i < after->operand_count; i++)
        MATCH(!before->inputs[i].source == !after->inputs[i].source);
    for (uint32_t i = 0; i < after->output_count; i++)
        MATCH(!before->outputs[i].name->size == !after->outputs[i].name->size);
    return true;
}

// Checks the operands and captures that both records have.
static bool has_same_input_dtypes(Screen *screen, const NodeRecord *before, const NodeRecord *after) {
    for (uint32_t i = 0; i < MIN(before->input_count, after->input_count); i++) {
        const InputRecord *old = &before->inputs[i], *new = &after->inputs[i];
        bool is_rewired = old->source != new->source || old->port != new->port;
        if (!is_rewired || !old->source || !new->source || old->port == CONTROL_PORT ||
            new->port == CONTROL_PORT)
            continue;
        MATCH(old->capture == new->capture &&
              has_same_dtype(screen, (ValueId){.id = old->source, .port = old->port},
                             (ValueId){.id = new->source, .port = new->port}));
    }
    return true;
}

static bool has_same_output_dtypes(Screen *screen, const NodeChange *change) {
    for (uint32_t i = 0; i < MIN(change->before->output_count, change->after->output_count); i++) {
        ValueId id = {.id = change->after->id, .port = (int32_t)i};
        MATCH(!change->node->outputs[i].uses || has_same_dtype(screen, id, id));
    }
    return true;
}

static bool screen_node(Screen *screen, const NodeChange *change) {
    const Node *node = change->node;
    const NodeRecord *before = change->before, *after = change->after;
    if (node == screen->graph->root->output || scope_is_kernel(node->scope)) return true;
    if (before && node_get_opcode(node) == OP_Data && node->scope == screen->graph->root)
        return type_equal(before->outputs->info.type, after->outputs->info.type);
    const Scope *old_scope = before ? screen->graph->scopes.items[before->scope] : nullptr;
    bool has_same_imports = old_scope && scope_get_top_level(old_scope) == scope_get_top_level(node->scope) &&
                            !scope_is_kernel(old_scope);
    if (has_same_imports && has_same_structure(before, after))
        return has_same_input_dtypes(screen, before, after) &&
               (node_get_opcode(node) != OP_Unknown || has_same_output_dtypes(screen, change));
    Violations violations = {.arena = screen->arena};
    schema_check_structure(node, &violations);
    schema_check_types(node, get_element_type, screen, &violations);
    MATCH(!violations.count && !screen->has_unresolved_type);
    // Nodes that the delta lacks may use the operands of a call, of a body's owner or of a NetOutput.
    bool forwards_inputs =
        node->bodies || node_get_opcode(node) == OP_Call || node_get_opcode(node) == OP_NetOutput;
    return !before || (has_same_output_dtypes(screen, change) &&
                       (!forwards_inputs || has_same_input_dtypes(screen, before, after)));
}

static bool has_same_opsets(const ScopeChange *change) {
    if (!change->before || !change->after) return true;
    EACH (old, change->before->info->opsets)
        EACH (new, change->after->info->opsets)
            MATCH(!domain_equal(old->domain, new->domain) || old->version == new->version);
    return true;
}

bool validation_screen_changes(const Graph *graph, const Delta *delta, Arena *scratch) {
    Screen screen = {.graph = graph, .delta = delta, .arena = scratch, .before.is_before = true};
    EACH (change, delta->scopes) MATCH(has_same_opsets(change));
    EACH (change, delta->nodes) {
        cancellation_check();
        MATCH(!change->after || screen_node(&screen, change));
    }
    return true;
}
