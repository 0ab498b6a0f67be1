// Converts one node: steps it through the opsets, and decomposes it if that fails.
#include "analysis/validation/validation.h"
#include "ir/schema/check.h"
#include "transforms/decompose/decompose.h"
#include "transforms/opset/conversion.h"
#include "transforms/opset/opset.h"

#include <pthread.h>

constexpr int FIRST_OPSET_WITH_SPARSE_CONSTANTS = 11;
constexpr int FIRST_OPSET_WITH_CONSTANT_FORMS = 12;

// By operator, and by the newer opset of the boundary.
static const Adapter *adapter_index[OP_COUNT][NEWEST_KNOWN_OPSET + 1];
static pthread_once_t adapter_index_flag = PTHREAD_ONCE_INIT;

static void build_adapter_index() {
    const Adapter *const tables[] = {opset_shape_adapters, opset_math_adapters, opset_image_adapters,
                                     opset_layer_adapters, opset_kernel_adapters};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        for (const Adapter *adapter = tables[i]; adapter->ops; adapter++)
            for (const OpCode *op = adapter->ops; *op; op++) {
                assert(!adapter_index[*op][adapter->opset]);
                adapter_index[*op][adapter->opset] = adapter;
            }
}

// Returns the adapter of `code` for the step from `opset` to the adjacent `next_opset`, or nullptr.
static const Adapter *find_adapter(OpCode code, int64_t opset, int64_t next_opset) {
    const Adapter *adapter = adapter_index[code][MAX(opset, next_opset)];
    return adapter && (next_opset > opset ? adapter->upgrade : adapter->downgrade) ? adapter : nullptr;
}

bool opset_has_changed_definition(const Node *node, int64_t source_opset, int64_t target_opset) {
    pthread_once(&adapter_index_flag, build_adapter_index);
    OpCode code = node_get_opcode(node);
    int step = target_opset > source_opset ? 1 : -1;
    for (int64_t opset = source_opset; opset != target_opset; opset += step)
        if (find_adapter(code, opset, opset + step)) return true;
    return schema_find(code, source_opset) != schema_find(code, target_opset);
}

// A version that only ONNX Runtime defines counts if the node already relies on such a version.
static bool is_available(const OpSchema *from, const OpSchema *to) {
    return to && (!to->is_runtime_only || from->is_runtime_only);
}

static bool convert_one_step(Conversion *conversion) {
    Node *node = conversion->node;
    int64_t opset = conversion->opset, next_opset = opset + (conversion->target_opset > opset ? 1 : -1);
    const OpSchema *from = schema_find(node_get_opcode(node), opset);
    const Adapter *adapter = find_adapter(node_get_opcode(node), opset, next_opset);
    if (adapter) {
        opset_set_rule(conversion, adapter->rule);
        conversion->is_replaced = false;
        TRY((next_opset > opset ? adapter->upgrade : adapter->downgrade)(conversion));
        if (conversion->is_replaced) return true;
    }
    const OpSchema *to = schema_find(node_get_opcode(node), next_opset);
    if (!is_available(from, to))
        return opset_refuse(conversion, "the operator needs opset %d, and has no decomposition",
                            schema_get_first_opset(node_get_opcode(node)));
    if (from != to) {
        if (!adapter) opset_set_rule(conversion, "convert-signature");
        TRY(opset_convert_signature(conversion, from, to));
    }
    conversion->opset = next_opset;
    return true;
}

static bool convert_versions(Conversion *conversion) {
    while (conversion->opset != conversion->target_opset) TRY(convert_one_step(conversion));
    Violations violations = {.arena = conversion->rewriter->scratch};
    schema_check_structure(conversion->node, &violations);
    if (violations.count) return opset_refuse(conversion, "%s", violations.items->message);
    return opset_convert_dtypes(conversion);
}

static bool convert_by_decomposition(Conversion *conversion) {
    DecomposeRequest request = {.source_opset = conversion->opset};
    if (decompose_node(conversion->rewriter, conversion->node, &request)) {
        Violations violations = {.arena = conversion->rewriter->scratch};
        EACH (node, request.created_nodes)
            if ((*node)->scope) validation_check_inferred_types(*node, &violations);
        return !violations.count || opset_refuse(conversion, "its decomposition needs %s: %s",
                                                 violations.items->node->op->name, violations.items->message);
    }
    return opset_refuse(conversion, "%s%s%s", conversion->reason ? conversion->reason : "",
                        conversion->reason ? ", and it cannot be decomposed: " : "", request.reason);
}

static bool convert_operation(Conversion *conversion) {
    OpCode code = node_get_opcode(conversion->node);
    const OpSchema *from = schema_find(code, conversion->opset);
    if (!from)
        return opset_refuse(conversion, "opset %d does not define the operator", (int)conversion->opset);
    bool is_decomposable = decompose_has_operator(code);
    if (is_decomposable && !is_available(from, schema_find(code, conversion->target_opset)))
        return convert_by_decomposition(conversion);
    if (convert_versions(conversion)) return true;
    code = node_get_opcode(conversion->node);
    // An Identity fails only on its type, which its decomposition would pass on to a scope output.
    return code != OP_Identity && decompose_has_operator(code) && convert_by_decomposition(conversion);
}

// An export writes a Const with ANNOTATION_FORM as a Constant node, which depends on the opset.
static bool convert_constant(Conversion *conversion) {
    Node *node = conversion->node;
    const char *form = attrs_get_string(node->annotations, ANNOTATION_FORM, nullptr);
    const Literal *literal = attrs_get_tensor(node->attrs, "value");
    int64_t opset = conversion->target_opset;
    if (!form || opset > conversion->opset) return true;
    if (!literal)
        return opset >= FIRST_OPSET_WITH_SPARSE_CONSTANTS ||
               opset_refuse(conversion, "a sparse Constant needs opset %d",
                            FIRST_OPSET_WITH_SPARSE_CONSTANTS);
    opset_set_rule(conversion, "convert-constant");
    const OpSchema *schema = schema_find(OP_Constant, opset);
    if (schema_allows_type(schema, schema->outputs, opset, CONTAINER_TENSOR, literal->dtype)) {
        if (opset < FIRST_OPSET_WITH_CONSTANT_FORMS && !string_equal(form, "value"))
            node_set_annotation(node, attr_from_string(conversion->arena, ANNOTATION_FORM, "value"));
        return true;
    }
    node_set_annotations(node, attrs_remove(conversion->arena, node->annotations, ANNOTATION_FORM));
    // An initializer cannot be the output of a body.
    if (value_is_output(node->outputs)) {
        Node *epilogue = opset_begin_epilogue(conversion, 0, literal->dtype, literal->rank);
        opset_finish_epilogue(conversion, epilogue, OP_Identity, nullptr, VALUES(node->outputs));
    }
    return true;
}

static bool convert_with_emitted_nodes(Conversion *conversion);

// Erases the emitted nodes that are unused, and converts the others.
static bool convert_emitted_nodes(Conversion *conversion) {
    Nodes emitted = conversion->emitted_nodes;
    for (size_t i = emitted.count; i--;) {
        Node *node = emitted.items[i];
        // An epilogue stays even if its output is unused, since the converted node would be erased with it.
        bool is_epilogue =
            node->scope && node_get_operand(node, 0) && node_get_operand(node, 0)->node == conversion->node;
        if (node->scope && !is_epilogue) rewriter_erase_if_dead(conversion->rewriter, node);
    }
    EACH (node, emitted) {
        if (!(*node)->scope || node_get_opcode(*node) == OP_Const) continue;
        const char *op_name = (*node)->op->name;
        Conversion nested = {.rewriter = conversion->rewriter,
                             .arena = conversion->arena,
                             .node = *node,
                             .opset = EMITTED_OPSET,
                             .target_opset = conversion->target_opset,
                             .is_emitted = true};
        if (!convert_with_emitted_nodes(&nested))
            return opset_refuse(conversion, "its conversion needs %s: %s", op_name, nested.reason);
    }
    return true;
}

static bool convert_with_emitted_nodes(Conversion *conversion) {
    Node *node = conversion->node;
    Nodes producers = {};
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i))
            PUSH(conversion->rewriter->scratch, producers, node_get_operand(node, i)->node);
    bool is_converted =
        node_get_opcode(node) == OP_Const ? convert_constant(conversion) : convert_operation(conversion);
    is_converted = convert_emitted_nodes(conversion) && is_converted;
    EACH (producer, producers)
        if ((*producer)->scope) rewriter_erase_replaced_if_dead(conversion->rewriter, *producer, node);
    return is_converted;
}

const char *opset_convert_node_from(Rewriter *rewriter, Node *node, int64_t *opset) {
    pthread_once(&adapter_index_flag, build_adapter_index);
    OpCode code = node_get_opcode(node);
    Conversion conversion = {.rewriter = rewriter,
                             .arena = rewriter->graph->arena,
                             .node = node,
                             .opset = *opset,
                             .target_opset = scope_get_opset(node->scope, "")};
    bool is_structural = code != OP_Unknown && code != OP_Const && code <= OP_PartitionedCall;
    if (is_structural || *domain_normalize(node->op->domain) || *opset == conversion.target_opset)
        return nullptr;
    bool is_converted = convert_with_emitted_nodes(&conversion);
    *opset = conversion.opset;
    return is_converted ? nullptr : conversion.reason;
}

const char *opset_convert_node(Rewriter *rewriter, Node *node, int64_t source_opset) {
    return opset_convert_node_from(rewriter, node, &source_opset);
}
