// Decides which partitions, fused graphs and kernels an ONNX export writes as functions.
//
// ONNX Runtime derives a function's signature from the schemas of its nodes, infers their types in strict
// mode, and ignores their value_info. Many nodes that load in a graph therefore fail or crash in a function,
// so only the kinds of node that are known to load are allowed.
#include "formats/onnx/onnx_writer.h"
#include "ir/constant.h"
#include "ir/loops/loops.h"
#include "ir/order.h"
#include "ir/schema/schema.h"

static bool allows_tensors(const OpSchema *schema, const OperandSchema *operands, size_t count,
                           int64_t opset) {
    for (size_t i = 0; i < count; i++)
        MATCH(schema_allows_type(schema, &operands[i], opset, CONTAINER_TENSOR, DT_UNDEFINED));
    return true;
}

// Returns whether ONNX defines the operator at `opset`, on tensors, and infers the types of its outputs.
static bool is_standard_tensor_operator(OpCode opcode, int64_t opset) {
    constexpr int64_t first_opset_with_compress_inference = 11;
    const OpSchema *schema = opset < OLDEST_KNOWN_OPSET ? nullptr : schema_find(opcode, opset);
    MATCH(schema && !schema->is_runtime_only);
    // These have no inference function.
    MATCH(opcode != OP_GroupNormalization && opcode != OP_MeanVarianceNormalization);
    MATCH(opcode != OP_Compress || opset >= first_opset_with_compress_inference);
    // These accept a tensor too, but an optional value is no valid input of a function.
    MATCH(opcode != OP_OptionalGetElement && opcode != OP_OptionalHasElement);
    return allows_tensors(schema, schema->inputs, schema->input_count, opset) &&
           allows_tensors(schema, schema->outputs, schema->output_count, opset);
}

static bool has_only_tensor_outputs(const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++) {
        const Type *type = node->outputs[i].info.type;
        MATCH(!type || type->kind == TYPE_TENSOR);
    }
    return true;
}

static bool has_omitted_ports(const Node *node) {
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (!node_get_operand(node, i)) return true;
    for (uint32_t i = 0; i < node->output_count; i++)
        if (!node->outputs[i].name->size) return true;
    return false;
}

static bool has_attribute_reference(const Node *node) {
    for (size_t i = 0; i < attrs_count(node->attrs); i++)
        if (node->attrs->items[i].reference) return true;
    return false;
}

static bool is_valid_in_function(const OnnxWriter *writer, const Node *node, int64_t opset) {
    OpCode opcode = node_get_opcode(node);
    MATCH(has_only_tensor_outputs(node) && !has_attribute_reference(node));
    if (opcode == OP_Const) return attrs_get_tensor(node->attrs, "value") && constant_is_valid_as_node(node);
    if (!node_is_operation(node) || opcode == OP_NoOp || loops_is_loop_level_node(node)) return true;
    if (node_is_wrapper(node)) return !writer->is_inlined[node->bodies->id];
    // Exporters leave stale shapes in subgraphs, which strict inference rejects.
    MATCH(!node->bodies);
    const char *domain = node->op->domain;
    if (opcode != OP_Call) return !*domain && is_standard_tensor_operator(opcode, opset);
    // The runtime's own operator takes precedence over a function of the same name.
    return !domain_equal(domain, "") && !string_equal(domain, CONTRIB_DOMAIN) &&
           scope_get_opset(node->scope, domain) && !has_omitted_ports(node);
}

// Returns the version of the default domain, or 0 if the scope imports it in several versions or not at all.
static int64_t get_unambiguous_opset(const Scope *scope) {
    int64_t version = scope_get_opset(scope, "");
    EACH (opset, scope_get_top_level(scope)->info->opsets)
        if (domain_equal(opset->domain, "") && opset->version != version) return 0;
    return version;
}

// Returns false for a kernel that cannot be decomposed; that error is reported when the kernel is written.
static bool needs_integer_constants(OnnxWriter *writer, const Node *kernel) {
    Scope *decomposed;
    Error ignored;
    MATCH(onnx_decompose_kernel(writer, kernel, &decomposed, &ignored));
    Nodes members = scope_get_nodes(decomposed);
    EACH (member, members)
        if (node_get_opcode(*member) == OP_Const && !constant_is_valid_as_node(*member)) return true;
    return false;
}

// The runtime needs the rank of each output of a Scan's body. If one is not declared, it may follow only from
// the value_info of a tensor upstream.
static bool lacks_scan_output_rank(const Scope *scope) {
    MATCH(scope->owner && node_get_opcode(scope->owner) == OP_Scan);
    for (uint32_t i = 0; i < scope->output->operand_count; i++) {
        const Input *port = &scope->output->inputs[i];
        const Type *type = (port->info ? port->info : &port->value->info)->type;
        if (!type || type->rank < 0) return true;
    }
    return false;
}

static bool has_output_in_value_info(const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++)
        if (node->outputs[i].info.in_value_info) return node_is_operation(node);
    return false;
}

static bool can_be_function(OnnxWriter *writer, Scope *body, bool needs_value_info) {
    int64_t opset = get_unambiguous_opset(body);
    MATCH(opset && body->owner->output_count && !has_omitted_ports(body->owner));
    Nodes members = scope_get_nodes(body);
    EACH (member, members)
        MATCH(is_valid_in_function(writer, *member, opset) &&
              !(needs_value_info && has_output_in_value_info(*member)));
    return opset >= FIRST_OPSET_WITH_INTEGER_CONSTANTS || !scope_is_kernel(body) ||
           !needs_integer_constants(writer, body->owner);
}

void onnx_choose_inlined_bodies(OnnxWriter *writer) {
    Scopes scopes = graph_list_scopes(writer->graph, writer->scratch);
    bool needs_value_info = false;
    EACH (scope, scopes) needs_value_info |= lacks_scan_output_rank(*scope);
    // In reverse, each body comes before the scope that holds its owner.
    for (size_t i = scopes.count; i--;) {
        Scope *scope = scopes.items[i];
        if (!scope->owner || !node_is_wrapper(scope->owner)) continue;
        writer->is_inlined[scope->id] = !can_be_function(writer, scope, needs_value_info);
        writer->has_outlined_bodies |= !writer->is_inlined[scope->id];
        writer->has_inlined_bodies |= writer->is_inlined[scope->id];
    }
}
