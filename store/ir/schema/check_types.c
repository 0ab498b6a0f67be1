// Checks the types of a node's inputs and outputs against its operator's type constraints.
#include "ir/schema/check.h"

#include <inttypes.h>

typedef struct {
    const Node *node;
    const OpSchema *schema;
    int64_t opset;
    ElementTypeGetter *get_type;
    void *context;
    Violations *violations;
} Checker;

static const char *describe_type(Arena *arena, ElementType type) {
    const char *dtype = type.dtype ? dtype_get_name(type.dtype) : "tensor";
    switch (type.container) {
    case CONTAINER_SEQUENCE: return arena_printf(arena, "sequence(%s)", dtype);
    case CONTAINER_OPTIONAL_TENSOR: return arena_printf(arena, "optional(%s)", dtype);
    case CONTAINER_OPTIONAL_SEQUENCE: return arena_printf(arena, "optional(sequence(%s))", dtype);
    case CONTAINER_MAP: return "map";
    case CONTAINER_MAP_SEQUENCE: return "sequence(map)";
    default: return dtype;
    }
}

// Lists the dtypes that `operand` allows in `container`, or if there are none, the other containers.
static const char *describe_allowed_types(const Checker *checker, const OperandSchema *operand,
                                          Container container) {
    Arena *arena = checker->violations->arena;
    Buffer *buffer = buffer_new(arena);
    for (DType dtype = 1; dtype < DT_COUNT; dtype++)
        if (schema_allows_type(checker->schema, operand, checker->opset, container, dtype))
            buffer_printf(buffer, "%s%s", buffer->size ? ", " : "", dtype_get_name(dtype));
    if (buffer->size) return buffer_get_string(buffer);
    for (Container other = CONTAINER_TENSOR; other <= CONTAINER_MAP_SEQUENCE; other <<= 1)
        if (schema_allows_type(checker->schema, operand, checker->opset, other, DT_UNDEFINED))
            buffer_printf(buffer, "%s%s", buffer->size ? ", " : "",
                          describe_type(arena, (ElementType){.container = other}));
    return buffer_get_string(buffer);
}

static bool check_allowed_type(const Checker *checker, const char *role, uint32_t index,
                               const OperandSchema *operand, ElementType type) {
    if (schema_allows_type(checker->schema, operand, checker->opset, type.container, type.dtype)) return true;
    schema_add_violation(checker->violations, checker->node, "allowed types",
                         "%s %u (\"%s\") is %s, and opset %" PRId64 " allows only %s", role, index,
                         operand->name, describe_type(checker->violations->arena, type), checker->opset,
                         describe_allowed_types(checker, operand, type.container));
    return false;
}

static bool has_type_conflict(ElementType a, ElementType b) {
    return (a.container && b.container && a.container != b.container) ||
           (a.dtype && b.dtype && a.dtype != b.dtype);
}

// The input that first gave a type variable a type.
typedef struct {
    ElementType type;
    uint32_t index;
    bool is_bound;
} Binding;

static bool check_binding(const Checker *checker, Binding *binding, uint32_t index, ElementType type) {
    Arena *arena = checker->violations->arena;
    if (has_type_conflict(binding->type, type)) {
        schema_add_violation(checker->violations, checker->node, SCHEMA_KEY_EQUAL_TYPES,
                             "inputs %u and %u must have the same type, and are %s and %s", binding->index,
                             index, describe_type(arena, binding->type), describe_type(arena, type));
        return false;
    }
    if (!binding->type.dtype && (type.container || !binding->is_bound))
        *binding = (Binding){.type = type, .index = index, .is_bound = true};
    return true;
}

static bool check_inputs(const Checker *checker, Binding *bindings) {
    for (uint32_t i = 0; i < checker->node->operand_count; i++) {
        const OperandSchema *input = schema_get_input(checker->schema, i);
        const Value *value = node_get_operand(checker->node, i);
        // Releases of ONNX Runtime have changed the types of optional inputs, such as those of caches.
        if (!value || !input || !input->type || (checker->schema->is_open && input->arity == ARITY_OPTIONAL))
            continue;
        ElementType type = checker->get_type(checker->context, value);
        TRY(check_allowed_type(checker, "input", i, input, type));
        if (input->type >= FIRST_TYPE_VARIABLE && !input->is_heterogeneous)
            TRY(check_binding(checker, &bindings[input->type - FIRST_TYPE_VARIABLE], i, type));
    }
    return true;
}

// Only an output whose type no input determines can violate a constraint, as through `to` of Cast.
static void check_first_output(const Checker *checker, const Binding *bindings) {
    const OperandSchema *output = schema_get_output(checker->schema, 0);
    if (!checker->node->output_count || !output || output->type < FIRST_TYPE_VARIABLE ||
        output->is_heterogeneous || checker->schema->is_open ||
        bindings[output->type - FIRST_TYPE_VARIABLE].is_bound)
        return;
    check_allowed_type(checker, "output", 0, output,
                       checker->get_type(checker->context, checker->node->outputs));
}

static void check_branch_results(const Checker *checker) {
    const Scope *first = checker->node->bodies, *second = first ? first->next_body : nullptr;
    Arena *arena = checker->violations->arena;
    for (uint32_t i = 0; second && i < checker->node->output_count; i++) {
        ElementType a = checker->get_type(checker->context, node_get_operand(first->output, i)),
                    b = checker->get_type(checker->context, node_get_operand(second->output, i));
        if (a.dtype && b.dtype && a.dtype != b.dtype)
            schema_add_violation(checker->violations, checker->node, "branch types",
                                 "output %u is %s in %.60s and %s in %.60s", i, describe_type(arena, a),
                                 first->info->attribute_name, describe_type(arena, b),
                                 second->info->attribute_name);
    }
}

void schema_check_types(const Node *node, ElementTypeGetter *get_type, void *context,
                        Violations *violations) {
    int64_t opset =
        node_get_opcode(node) > OP_PartitionedCall ? schema_get_opset(node->scope, node_get_opcode(node)) : 0;
    Checker checker = {.node = node,
                       .schema = schema_find(node_get_opcode(node), opset),
                       .opset = opset,
                       .get_type = get_type,
                       .context = context,
                       .violations = violations};
    if (!checker.schema) return;
    Binding bindings[MAX_TYPE_VARIABLES] = {};
    if (check_inputs(&checker, bindings)) check_first_output(&checker, bindings);
    if (node_get_opcode(node) == OP_If) check_branch_results(&checker);
}
