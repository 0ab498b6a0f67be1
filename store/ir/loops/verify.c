// Verifies the interfaces of kernels and fused graphs: their inputs, outputs and members.
#include "ir/loops/verify.h"

#include "ir/loops/verify_kernel.h"
#include "ir/order.h"
#include "ir/verify.h"

typedef struct {
    LoopContext *loops;
    Arena *scratch; // cleared after each kernel or fused graph
    Error *error;
} Verifier;

static bool check_index(Verifier *verifier, const Node *node, const char *role, uint32_t count,
                        bool *is_used) {
    int64_t index = attrs_get_int(node->attrs, "index", INT64_MIN);
    if (index == INT64_MIN)
        return fail(verifier->error, ERROR_INVALID, "the attribute \"index\" must be an integer");
    if (index < 0 || index >= count || (node_get_opcode(node) == OP_Data && !value_get_outer(node->outputs)))
        return fail(verifier->error, ERROR_INVALID, "the enclosing %s has no %s with the index %lld",
                    node->scope->owner->op->name, role, (long long)index);
    if (is_used[index])
        return fail(verifier->error, ERROR_INVALID, "another %s has the index %lld", node->op->name,
                    (long long)index);
    return is_used[index] = true;
}

static bool check_port(Verifier *verifier, const Node *node, bool *has_data, bool *has_output) {
    const Node *owner = node->scope->owner;
    if (node->outer)
        return fail(verifier->error, ERROR_INVALID,
                    "the tensor is captured from an outer scope; pass it as an input of the %s",
                    owner->op->name);
    if (node_get_opcode(node) == OP_Data)
        return check_index(verifier, node, "input", owner->operand_count, has_data);
    return node_get_opcode(node) != PB_Output || !attrs_find(node->attrs, "index") ||
           check_index(verifier, node, "output", owner->output_count, has_output);
}

static bool check_interface(Verifier *verifier, const Node *owner) {
    if (!owner->bodies || owner->bodies->next_body)
        return fail(verifier->error, ERROR_INVALID, "the node needs exactly one graph");
    bool *has_data = NEW_ARRAY(verifier->scratch, bool, owner->operand_count),
         *has_output = NEW_ARRAY(verifier->scratch, bool, owner->output_count);
    Nodes members = scope_get_nodes(owner->bodies);
    EACH (node, members)
        TRY(check_port(verifier, *node, has_data, has_output) || fail_at_node(*node, verifier->error));
    const Node *results = owner->bodies->output;
    if (results->operand_count != owner->output_count)
        return fail(verifier->error, ERROR_INVALID, "the node has %u outputs, but the body has %u",
                    owner->output_count, results->operand_count);
    for (uint32_t i = 0; i < owner->output_count; i++) {
        const Node *source = node_get_operand(results, i)->node;
        if (node_get_opcode(owner) == PB_FusedGraph && node_get_opcode(source) != PB_Kernel)
            return fail(verifier->error, ERROR_INVALID, "output %u must come from a Kernel", i);
        if (node_get_opcode(owner) == PB_Kernel &&
            (node_get_opcode(source) != PB_Output || attrs_get_int(source->attrs, "index", -1) != i))
            return fail(verifier->error, ERROR_INVALID, "output %u must be the Output with the index %u", i,
                        i);
    }
    return true;
}

// Only the types of the graph's inputs and of constants are authoritative.
static bool check_buffer_source(Verifier *verifier, Value *buffer) {
    const Value *source = loops_get_buffer_source(buffer);
    const Type *expected = buffer->info.type, *actual = source->info.type;
    bool is_authoritative =
        node_get_opcode(source->node) == OP_Const ||
        (node_get_opcode(source->node) == OP_Data && source->node->scope == source->node->scope->graph->root);
    if (!is_authoritative || !actual) return true;
    bool is_compatible = (!actual->dtype || actual->dtype == expected->dtype) &&
                         (actual->rank < 0 || actual->rank == expected->rank);
    for (int i = 0; is_compatible && i < actual->rank; i++)
        is_compatible = !actual->dims[i].has_size || !expected->dims[i].has_size ||
                        actual->dims[i].size < 0 || actual->dims[i].size == expected->dims[i].size;
    return is_compatible || fail(verifier->error, ERROR_INVALID,
                                 "the buffer's dtype or shape differs from that of the operand \"%.200s\"",
                                 source->name->string);
}

static bool check_kernel(Verifier *verifier, const Node *kernel) {
    TRY(check_interface(verifier, kernel) &&
        loops_verify_kernel_body(verifier->loops, kernel->bodies, verifier->error));
    EACH (node, kernel->bodies->members)
        TRY(node_get_opcode(*node) != OP_Data || check_buffer_source(verifier, (*node)->outputs) ||
            fail_at_node(*node, verifier->error));
    return true;
}

// `declared` maps each tensor of the fused graph to the first buffer that declares its type.
static bool check_same_buffer(Verifier *verifier, HashMap *declared, const Value *tensor, Value *buffer) {
    assert(buffer);
    HashMapEntry *entry = hash_map_get_or_add(declared, HASH_KEY(tensor));
    const Value *first = entry->value ? entry->value : (entry->value = buffer);
    LoopSizes a, b;
    TRY(loops_read_shape(verifier->loops, first, &a, verifier->error) &&
        loops_read_shape(verifier->loops, buffer, &b, verifier->error));
    if (loop_sizes_equal(&a, &b) && first->info.type->dtype == buffer->info.type->dtype) return true;
    error_set(verifier->error, ERROR_INVALID,
              "\"%.200s\" has another dtype or shape in the kernel \"%.200s\"", tensor->name->string,
              node_get_label(first->node->scope->owner));
    return fail_at_node(buffer->node, verifier->error);
}

static bool check_member(Verifier *verifier, const Node *node, const Attr *shared_axes, HashMap *declared) {
    OpCode opcode = node_get_opcode(node);
    if (opcode == OP_Data || opcode == OP_NetOutput || opcode == OP_NoOp) return true;
    if (opcode != PB_Kernel) return fail(verifier->error, ERROR_INVALID, "a fused graph holds only kernels");
    TRY(check_kernel(verifier, node));
    const Attr *axes = attrs_find(node->bodies->info->attrs, "axes");
    for (size_t i = 0; shared_axes && i < axes->count; i++)
        TRY(loops_find_axis(shared_axes->strings, (int)shared_axes->count, axes->strings[i], &(int){},
                            verifier->error));
    for (uint32_t i = 0; i < node->output_count; i++)
        TRY(check_same_buffer(verifier, declared, &node->outputs[i],
                              node_get_operand(node->bodies->output, i)));
    EACH (data, node->bodies->members)
        TRY(node_get_opcode(*data) != OP_Data ||
            check_same_buffer(verifier, declared, value_get_outer((*data)->outputs), (*data)->outputs));
    return true;
}

static bool check_fused_graph(Verifier *verifier, const Node *fused) {
    const Attr *shared_axes = nullptr;
    HashMap declared = hash_map_new(verifier->scratch);
    TRY(check_interface(verifier, fused));
    const Attrs *attrs = fused->bodies->info->attrs;
    TRY(!attrs_find(attrs, "axes") || loops_read_axis_names(attrs, &shared_axes, verifier->error));
    EACH (node, fused->bodies->members)
        TRY(check_member(verifier, *node, shared_axes, &declared) || fail_at_node(*node, verifier->error));
    return true;
}

// Checks the outermost kernel or fused graph that is or encloses `node`, unless it is in `visited`.
static bool check_enclosing_kernel(Verifier *verifier, const Node *node, HashMap *visited) {
    if (!node || !node->scope) return true;
    node = loops_get_outermost_fused_node(node);
    // A plan keeps the loop nests of its kernels under other operators.
    if (loops_is_loop_level_node(node) && !attrs_find(node->scope->info->attrs, "sizes")) {
        error_set(verifier->error, ERROR_INVALID, "the operator is valid only in a kernel");
        return fail_at_node(node, verifier->error);
    }
    HashMapEntry *entry = node_is_fused(node) ? hash_map_get_or_add(visited, HASH_KEY(node)) : nullptr;
    if (!entry || entry->value) return true;
    entry->value = entry;
    cancellation_check();
    if (!verifier->loops)
        *verifier = (Verifier){.loops = loops_new_context(visited->arena),
                               .scratch = arena_new_child(visited->arena),
                               .error = verifier->error};
    arena_clear(verifier->scratch);
    return (node_get_opcode(node) == PB_Kernel ? check_kernel : check_fused_graph)(verifier, node) ||
           fail_at_node(node, verifier->error);
}

bool loops_verify(Graph *graph, const Delta *delta, Arena *scratch, Error *error) {
    Verifier verifier = {.error = error};
    HashMap visited = hash_map_new(scratch);
    if (!graph->may_have_passbook_ops) return true;
    if (!delta) {
        EACH (node, graph->nodes) TRY(check_enclosing_kernel(&verifier, *node, &visited));
        return true;
    }
    EACH (change, delta->nodes) {
        const Scope *previous_scope = change->before ? graph->scopes.items[change->before->scope] : nullptr;
        TRY(check_enclosing_kernel(&verifier, change->node, &visited) &&
            (!previous_scope || check_enclosing_kernel(&verifier, previous_scope->owner, &visited)));
    }
    EACH (change, delta->scopes)
        TRY(!change->after ||
            check_enclosing_kernel(&verifier, graph_find_node(graph, change->after->owner), &visited));
    return true;
}
