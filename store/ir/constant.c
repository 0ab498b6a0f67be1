#include "ir/constant.h"

#include "ir/edit.h"
#include "ir/schema/graphengine.h"

const Type *constant_get_type(Arena *arena, const Node *constant) {
    const Attr *value = attrs_find(constant->attrs, "value");
    if (!value || !value->count) return nullptr;
    if (value->kind == ATTR_SPARSE)
        return type_from_sizes(arena, value->sparse[0]->values->dtype, value->sparse[0]->rank,
                               value->sparse[0]->dims);
    if (value->kind != ATTR_TENSOR) return nullptr;
    return type_from_sizes(arena, value->tensors[0]->dtype, value->tensors[0]->rank, value->tensors[0]->dims);
}

static bool is_constant_form(const Attr *attr) {
    static const char *const forms[][2] = {[ATTR_FLOAT] = {"value_float", "value_floats"},
                                           [ATTR_INT] = {"value_int", "value_ints"},
                                           [ATTR_TENSOR] = {"value"},
                                           [ATTR_SPARSE] = {"sparse_value"},
                                           [ATTR_TYPE] = {nullptr}};
    return !attr->reference && !attr->passthrough_fields.size && (attr->count || attr->is_list) &&
           string_equal(attr->name, forms[attr->kind][attr->is_list]);
}

void constant_canonicalize(Node *node) {
    Graph *graph = node->scope->graph;
    if (node_get_opcode(node) != OP_Constant || *node->op->domain || attrs_count(node->attrs) != 1) return;
    Attr attr = node->attrs->items[0];
    if (!is_constant_form(&attr) || node->output_count != 1 || !node->outputs->name->size) return;
    node_set_annotation(node, attr_from_string(graph->arena, ANNOTATION_FORM, attr.name));
    node_set_op(node, graph_get_known_op(graph, OP_Const));
    if (attr.kind == ATTR_FLOAT || attr.kind == ATTR_INT) {
        DType dtype = attr.kind == ATTR_FLOAT ? DT_FLOAT32 : DT_INT64;
        const Literal *literal =
            literal_new(&graph->weights, dtype, attr.is_list, &(int64_t){(int64_t)attr.count}, attr.items);
        attr = attr_from_tensor(graph->arena, attr.name, literal);
    }
    attr.name = "value";
    if (!attrs_find(node->attrs, "value")) node_set_attrs(node, attrs_set(graph->arena, nullptr, attr));
    if (!node->outputs->info.type) value_set_type(node->outputs, constant_get_type(graph->arena, node));
}

bool constant_is_valid_as_node(const Node *constant) {
    const Literal *literal = attrs_get_tensor(constant->attrs, "value");
    DType dtype = literal ? literal->dtype : DT_UNDEFINED;
    return dtype == DT_FLOAT32 || dtype == DT_FLOAT64 || dtype == DT_FLOAT16 ||
           scope_get_opset(constant->scope, "") >= FIRST_OPSET_WITH_INTEGER_CONSTANTS;
}

bool constant_is_any_dialect(const Node *node) {
    if (node_get_opcode(node) != OP_Unknown) return node_get_opcode(node) == OP_Const;
    return ge_schema_get_family(node) == GE_FAMILY_CONSTANT;
}
