#include "rewrite/declared_types.h"

#include "ir/edit.h"
#include "ir/loops/loops.h"

#include <inttypes.h>

Type *declared_types_clone(Graph *graph, const Type *old, int rank) {
    Type *type = CLONE(graph->arena, old, 1);
    type->dims =
        old->rank == rank ? CLONE(graph->arena, old->dims, rank) : NEW_ARRAY(graph->arena, Dim, rank);
    type->rank = rank;
    return type;
}

const Type *declared_types_erase_sizes(Graph *graph, const Type *old) {
    if (!old || (old->rank <= 0 && !old->element)) return old;
    Type *type = old->rank > 0 ? declared_types_clone(graph, old, old->rank) : CLONE(graph->arena, old, 1);
    for (int i = 0; i < type->rank; i++)
        ((Dim *)type->dims)[i] = (Dim){.passthrough_fields = type->dims[i].passthrough_fields};
    type->element = declared_types_erase_sizes(graph, old->element);
    return type;
}

void declared_types_set_port(Graph *graph, Input *port, const Type *type) {
    ValueInfo *info = CLONE(graph->arena, port->info, 1);
    info->type = type;
    input_set_info(port, info);
}

bool declared_types_is_node_authoritative(const Node *node) {
    if (node_get_opcode(node) != OP_Data) return node_get_opcode(node) == OP_Const;
    // A loop's counter and condition keep their declared shapes, from which runtimes build them.
    const Node *owner = node->scope->owner;
    return node->scope == node->scope->graph->root ||
           (owner && node_get_opcode(owner) == OP_Loop && attrs_get_int(node->attrs, "index", 2) < 2);
}

void declared_types_clear_node(Graph *graph, Node *node) {
    if (scope_is_kernel(node->scope)) return; // a kernel declares its own buffers
    for (uint32_t i = 0; i < node->output_count && !declared_types_is_node_authoritative(node); i++)
        value_set_type(&node->outputs[i], declared_types_erase_sizes(graph, node->outputs[i].info.type));
    for (uint32_t i = 0; i < node->operand_count && node_get_opcode(node) == OP_NetOutput; i++)
        if (node->inputs[i].info)
            declared_types_set_port(graph, &node->inputs[i],
                                    declared_types_erase_sizes(graph, node->inputs[i].info->type));
}

void declared_types_record_outputs(Analysis *analysis, Scope *scope) {
    for (uint32_t i = 0; i < scope->output->operand_count; i++) {
        Input *port = &scope->output->inputs[i];
        if (port->info && port->info->type)
            declared_types_set_port(
                scope->graph, port,
                abstract_value_to_type(analysis, abstract_value_get(port->value), port->info->type));
    }
}

bool declared_types_check_default(const Node *input, Error *error) {
    const Literal *value = attrs_get_tensor(input->attrs, "default");
    const Type *type = input->outputs->info.type;
    if (value && type && type->dtype && type->dtype != value->dtype)
        return fail(error, ERROR_UNPROCESSABLE,
                    "the input \"%.200s\" has the dtype %s, but a default of the dtype %s",
                    input->outputs->name->string, dtype_get_name(type->dtype), dtype_get_name(value->dtype));
    if (!value || !type || type->rank <= 0) return true;
    if (value->rank != type->rank)
        return fail(error, ERROR_UNPROCESSABLE, "the input \"%.200s\" has rank %d, but a default of rank %d",
                    input->outputs->name->string, type->rank, value->rank);
    for (int i = 0; i < type->rank; i++)
        if (type->dims[i].has_size && type->dims[i].size != value->dims[i])
            return fail(error, ERROR_UNPROCESSABLE,
                        "the input \"%.200s\" has size %" PRId64
                        " on axis %d, but a default of size %" PRId64,
                        input->outputs->name->string, type->dims[i].size, i, value->dims[i]);
    return true;
}
