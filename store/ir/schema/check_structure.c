// Checks the opset, the operand counts and the attributes of a node.
#include "base/suggest.h"
#include "ir/schema/check.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

void schema_add_violation(Violations *violations, const Node *node, const char *key, const char *format,
                          ...) {
    char message[600];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    PUSH(violations->arena, *violations,
         (Violation){.node = node, .key = key, .message = arena_strdup(violations->arena, message)});
}

typedef struct {
    const Node *node;
    const OpSchema *schema;
    int64_t opset;
    Violations *violations;
} Checker;

// The key of the violation is `requirement` followed by `subject`.
#define REPORT(checker, requirement, subject, ...)                                               \
    schema_add_violation((checker)->violations, (checker)->node,                                 \
                         arena_printf((checker)->violations->arena, requirement " %s", subject), \
                         __VA_ARGS__)

static void report_missing_operator(const Checker *checker) {
    const char *name = checker->node->op->name;
    OpVersions versions = schema_get_versions(node_get_opcode(checker->node));
    if (checker->opset < versions.items->since)
        REPORT(checker, "operator", name, "%s needs opset %d, and the graph has %" PRId64, name,
               versions.items->since, checker->opset);
    else
        REPORT(checker, "operator", name, "%s was removed in opset %d, and the graph has %" PRId64, name,
               LAST(versions).since, checker->opset);
}

static void check_operands(const Checker *checker) {
    const Node *node = checker->node;
    const OpSchema *schema = checker->schema;
    for (uint32_t i = 0; i < schema->input_count; i++) {
        const OperandSchema *input = &schema->inputs[i];
        if (input->arity == ARITY_ONE ? !node_get_operand(node, i)
                                      : input->arity == ARITY_VARIADIC && i >= node->operand_count)
            REPORT(checker, "input", input->name, "input %u (\"%s\") is required at opset %" PRId64, i,
                   input->name, checker->opset);
    }
    for (uint32_t i = 0; i < schema->output_count; i++) {
        const OperandSchema *output = &schema->outputs[i];
        if (output->arity == ARITY_ONE && (i >= node->output_count || !node->outputs[i].name->size))
            REPORT(checker, "output", output->name, "output %u (\"%s\") is required at opset %" PRId64, i,
                   output->name, checker->opset);
    }
    if (schema->is_open) return;
    OperandLimits limits = schema_get_limits(schema);
    if (node->operand_count > limits.max_inputs)
        REPORT(checker, "count of", "inputs",
               "the node has %u inputs, and takes at most %u at opset %" PRId64, node->operand_count,
               limits.max_inputs, checker->opset);
    if (node->output_count > limits.max_outputs)
        REPORT(checker, "count of", "outputs",
               "the node has %u outputs, and may have at most %u at opset %" PRId64, node->output_count,
               limits.max_outputs, checker->opset);
}

// ONNX reserves names that start with "__" for annotations. `lower` documents the others for any operator.
static bool is_annotation(const char *name) {
    static const char *const lowering_attrs[] = {"lowering", "engine", "host_inputs", "stream", "stream_id"};
    for (size_t i = 0; i < COUNT_OF(lowering_attrs); i++)
        if (string_equal(name, lowering_attrs[i])) return true;
    return bytes_start_with(bytes_from_string(name), "__");
}

static const char *explain_unknown_attr(const Checker *checker, const char *name) {
    const OpSchema *schema = checker->schema;
    Arena *arena = checker->violations->arena;
    int index = schema_find_replacing_input(schema, name);
    if (index >= 0)
        return arena_printf(arena, "pass the value as input %d (\"%s\")", index, schema->inputs[index].name);
    if (schema_get_attr_kind(node_get_opcode(checker->node), name))
        return "the attribute exists only in other opsets";
    for (size_t i = 0; i < schema->attr_count; i++)
        if (suggestion_is_typo(name, schema->attrs[i].name))
            return arena_printf(arena, "did you mean \"%s\"?", schema->attrs[i].name);
    return "use a mark to annotate a node";
}

static const char *describe_kind(AttrKind kind, bool is_list) {
    static const char *const names[][2] = {
        [ATTR_UNDEFINED] = {"untyped", "an untyped list"},
        [ATTR_FLOAT] = {"a float", "a list of floats"},
        [ATTR_INT] = {"an integer", "a list of integers"},
        [ATTR_STRING] = {"a string", "a list of strings"},
        [ATTR_TENSOR] = {"a tensor", "a list of tensors"},
        [ATTR_GRAPH] = {"a graph", "a list of graphs"},
        [ATTR_SPARSE] = {"a sparse tensor", "a list of sparse tensors"},
        [ATTR_TYPE] = {"a type", "a list of types"},
    };
    return names[kind][is_list];
}

static void check_attr(const Checker *checker, const Attr *attr) {
    const AttrSchema *declared = schema_find_attr(checker->schema, attr->name);
    if (!declared) {
        if (checker->schema->is_open || checker->schema->accepts_any_attrs || is_annotation(attr->name))
            return;
        REPORT(checker, "unknown attribute", attr->name,
               "%s has no attribute \"%.100s\" at opset %" PRId64 "; %s", checker->node->op->name, attr->name,
               checker->opset, explain_unknown_attr(checker, attr->name));
    } else if ((attr->kind != declared->kind || attr->is_list != declared->is_list) &&
               (attr->kind || !attr->reference)) {
        REPORT(checker, "kind of", attr->name, "the attribute \"%s\" must be %s, and is %s", attr->name,
               describe_kind(declared->kind, declared->is_list), describe_kind(attr->kind, attr->is_list));
    }
}

static void check_attrs(const Checker *checker) {
    const Node *node = checker->node;
    for (size_t i = 0; i < attrs_count(node->attrs); i++) check_attr(checker, &node->attrs->items[i]);
    for (const Scope *body = node->bodies; body; body = body->next_body)
        check_attr(checker, &(Attr){.name = body->info->attribute_name,
                                    .kind = ATTR_GRAPH,
                                    .is_list = body->info->position > 0});
    for (size_t i = 0; i < checker->schema->attr_count; i++) {
        const char *name = checker->schema->attrs[i].name;
        if (checker->schema->attrs[i].is_required && !attrs_find(node->attrs, name) &&
            !node_find_body(node, name))
            REPORT(checker, "missing attribute", name, "the attribute \"%s\" is required", name);
    }
}

// The requirements on attributes that the table cannot express.
static void check_attr_values(const Checker *checker) {
    const Node *node = checker->node;
    if (node_get_opcode(node) == OP_Constant) {
        size_t count = 0;
        for (size_t i = 0; i < attrs_count(node->attrs); i++)
            count += !is_annotation(node->attrs->items[i].name);
        if (count != 1)
            REPORT(checker, "count of", "values", "the node needs exactly one value, and has %zu", count);
    }
    int64_t to = node_get_opcode(node) == OP_Cast || node_get_opcode(node) == OP_BitCast
                     ? attrs_get_int(node->attrs, "to", 1)
                     : 1;
    if (!dtype_from_number(to))
        REPORT(checker, "value of", "to", "the attribute \"to\" is %" PRId64 ", which is not a dtype", to);
}

void schema_check_structure(const Node *node, Violations *violations) {
    OpCode opcode = node_get_opcode(node);
    // The verifier and check-plan check Passbook's structural operators.
    if (opcode <= OP_PartitionedCall || (opcode >= PB_Init && opcode <= PB_StackSlices)) return;
    int64_t opset = schema_get_opset(node->scope, opcode);
    Checker checker = {
        .node = node, .schema = schema_find(opcode, opset), .opset = opset, .violations = violations};
    if (!opset) return;
    if (!checker.schema) {
        report_missing_operator(&checker);
        return;
    }
    check_operands(&checker);
    check_attrs(&checker);
    check_attr_values(&checker);
}
