// Decomposes a kernel to ONNX operators for export. The exported graph is shared, so the decomposition works
// on a copy of the kernel's body in a separate graph.
#include "formats/onnx/onnx_writer.h"
#include "ir/edit.h"
#include "ir/loops/decompose.h"
#include "ir/order.h"

static Name *copy_name(Graph *graph, const Name *name) {
    return graph_intern_name(graph, (Bytes){name->string, name->size});
}

// Control edges are omitted: they only affect the node order, which the copy preserves.
static Scope *copy_body(Graph *graph, Scope *body, Arena *scratch) {
    ScopeInfo *function = NEW(graph->arena, ScopeInfo);
    function->opsets = scope_get_top_level(body)->info->opsets;
    Scope *scope = scope_create(graph, 0, nullptr, function);
    HashMap copies = hash_map_new(scratch);
    Nodes sorted = scope_get_sorted_nodes(body, scratch);
    EACH (entry, sorted) {
        const Node *node = *entry;
        Node *copy = node_create(scope, 0, graph_get_known_op(graph, node_get_opcode(node)),
                                 node->output_count, entry - sorted.items);
        hash_map_get_or_add(&copies, HASH_KEY(node))->value = copy;
        node_set_name(copy, copy_name(graph, node->name));
        node_set_attrs(copy, node->attrs);
        node_set_passthrough_fields(copy, node->passthrough_fields);
        for (uint32_t i = 0; i < node->operand_count; i++) {
            const Value *operand = node_get_operand(node, i);
            Node *producer = operand ? hash_map_get(&copies, HASH_KEY(operand->node)) : nullptr;
            node_set_operand(copy, i, producer ? producer->outputs : nullptr);
        }
        if (!node->output_count) continue;
        value_set_name(copy->outputs, copy_name(graph, node->outputs->name));
        value_set_info(copy->outputs, node->outputs->info);
    }
    return scope;
}

bool onnx_decompose_kernel(OnnxWriter *writer, const Node *kernel, Scope **function, Error *error) {
    static const ScopeInfo root;
    if (!writer->decomposed_kernels) {
        writer->loops = loops_new_context(writer->scratch);
        writer->kernel_scratch = arena_new_child(writer->scratch);
        writer->decomposed_kernels = graph_new(writer->scratch, nullptr);
        scope_create(writer->decomposed_kernels, 0, nullptr, &root);
    }
    arena_clear(writer->kernel_scratch);
    *function = copy_body(writer->decomposed_kernels, kernel->bodies, writer->kernel_scratch);
    return loops_decompose_kernel(writer->loops, kernel, *function, writer->kernel_scratch, error);
}
