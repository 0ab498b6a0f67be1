// Chooses the IR version of a converted model.
#include "transforms/opset/conversion.h"

// In IR 3, every initializer is also an input.
constexpr int FIRST_IR_WITH_SEPARATE_INITIALIZERS = 4;

// The IR version of the ONNX release that introduced `opset`.
static int64_t get_opset_ir_version(int64_t opset) {
    // The first opset of each IR version from 4 on.
    static const int first_opsets[] = {9, 10, 11, 12, 15, 19, 21, 23, 24, 25};
    int64_t version = 3;
    for (size_t i = 0; i < COUNT_OF(first_opsets); i++) version += opset >= first_opsets[i];
    return version;
}

static int64_t get_dtype_ir_version(DType dtype) {
    if (dtype >= DT_UINT2) return 13;
    if (dtype >= DT_FLOAT8E8M0) return 12;
    if (dtype >= DT_FLOAT4E2M1) return 11;
    if (dtype >= DT_UINT4) return 10;
    if (dtype >= DT_FLOAT8E4M3FN) return 9;
    return dtype == DT_BFLOAT16 ? 4 : 3;
}

static int64_t get_type_ir_version(const Type *type) {
    int64_t version = 3;
    for (; type; type = type->element)
        version = MAX(version, type->kind == TYPE_OPTIONAL || type->kind == TYPE_SPARSE
                                   ? MAX(8, get_dtype_ir_version(type->dtype))
                                   : get_dtype_ir_version(type->dtype));
    return version;
}

static int64_t get_node_ir_version(const Node *node) {
    const Attr *value = node_get_opcode(node) == OP_Const ? attrs_find(node->attrs, "value") : nullptr;
    int64_t version = value && value->kind == ATTR_SPARSE ? 6 : 3;
    for (uint32_t i = 0; i < node->output_count; i++)
        version = MAX(version, get_type_ir_version(node->outputs[i].info.type));
    if (value && value->kind == ATTR_TENSOR && value->count)
        version = MAX(version, get_dtype_ir_version(value->tensors[0]->dtype));
    return version;
}

static int64_t get_scope_ir_version(const Scope *scope) {
    if (!scope_is_function(scope)) return 3;
    return scope->info->overload && *scope->info->overload ? 10 : scope->info->defaults ? 9 : 8;
}

void opset_set_ir_version(Graph *graph, int64_t opset) {
    static const int ml_ir_versions[] = {3, 3, 6, 8, 9, 10};
    const ScopeInfo *info = graph->root->info;
    int64_t ml_opset =
        MIN(MAX(scope_get_opset(graph->root, ML_DOMAIN), 0), (int64_t)COUNT_OF(ml_ir_versions) - 1);
    int64_t version = MAX(get_opset_ir_version(opset), ml_ir_versions[ml_opset]);
    version = MAX(version, MIN(info->ir_version, FIRST_IR_WITH_SEPARATE_INITIALIZERS));
    EACH (node, graph->nodes)
        if (*node) version = MAX(version, get_node_ir_version(*node));
    EACH (scope, graph->scopes)
        if (*scope) version = MAX(version, get_scope_ir_version(*scope));
    if (version == info->ir_version) return;
    ScopeInfo *updated = CLONE(graph->arena, info, 1);
    updated->ir_version = version;
    scope_set_info(graph->root, updated);
}
