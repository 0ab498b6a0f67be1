// A buffer is written once, before any read. So Loads with the same access pattern give the same tensor, and
// a Load with the access pattern of the Store gives the stored tensor.
#include "ir/order.h"
#include "rewrite/inline.h"
#include "transforms/fuse/merge_kernels.h"

typedef struct {
    KernelMerger *merger;   // the state of the pass
    const LoopAxes *axes;   // of the kernel
    HashMap first_accesses; // from an Access to the Store or the first Load that makes it
} AccessRemover;

// The access pattern of a Load or Store. The bytes before `tensor` are hashed, so they must have no padding.
typedef struct {
    const Value *buffer;
    const Expr *offset;
    int64_t dtype;
    LoopTensor tensor;
} Access;

static Access read_access(const AccessRemover *remover, const Node *node, const Value *buffer) {
    LoopContext *loops = remover->merger->loops;
    Error *error = remover->merger->rewriter.run->error;
    bool is_load = node_get_opcode(node) == PB_Load;
    Access access = {.buffer = buffer,
                     .offset = loops->zero,
                     .dtype = is_load ? loops_get_load_dtype(node) : buffer->info.type->dtype};
    if (is_load) ASSERT_SUCCEEDS(loops_read_offset(loops, node, &access.offset, error));
    ASSERT_SUCCEEDS(loops_read_tensor(loops, remover->axes, node->outputs, &access.tensor, error));
    return access;
}

static HashMapEntry *get_access_entry(AccessRemover *remover, const Node *node, const Value *buffer) {
    Access access = read_access(remover, node, buffer);
    Buffer *key = remover->merger->rewriter.key;
    size_t list_size = (size_t)remover->axes->sizes.rank * sizeof(Expr *);
    key->size = 0;
    buffer_append(key, &access, offsetof(Access, tensor));
    buffer_append(key, access.tensor.extents.items, list_size);
    buffer_append(key, access.tensor.strides.items, list_size);
    return hash_map_get_or_add(&remover->first_accesses, buffer_get_bytes(key));
}

// The control predecessors of `writer` must still precede the users of `load`.
static void copy_control_dependencies(Node *load, const Node *writer) {
    for (uint32_t i = writer->operand_count; i < writer->input_count; i++)
        node_add_control_edge(writer->inputs[i].value->node, load);
}

static void remove_redundant_load(AccessRemover *remover, Node *load) {
    Value *buffer = node_get_operand(load, 0);
    HashMapEntry *entry = get_access_entry(remover, load, buffer);
    Node *earlier = entry->value;
    if (!earlier) {
        entry->value = load;
        return;
    }
    bool is_stored = node_get_opcode(earlier) == PB_Store;
    Value *replacement = is_stored ? node_get_operand(earlier, 0) : earlier->outputs;
    edit_log_set_rule(load->scope->graph, is_stored ? "bypass-store" : "merge-loads", false);
    if (is_stored) {
        copy_control_dependencies(load, earlier);
        copy_control_dependencies(load, buffer->node);
    } else {
        edit_log_add_origin(earlier, load);
    }
    *(is_stored ? &remover->merger->bypassed_load_count : &remover->merger->merged_load_count) += 1;
    inline_remove_node_preserving_dependencies(load, replacement, remover->merger->rewriter.scratch);
}

// As in dce, an operator with control successors is kept.
static bool is_dead_node(const Node *node) {
    MATCH(node_get_opcode(node) != OP_Data && node->output_count && !node->outputs->uses);
    return node_is_memory_access(node) || !node->control || !node->control->uses;
}

void kernel_merger_remove_accesses(KernelMerger *merger, Scope *kernel_body, const LoopAxes *axes) {
    Arena *scratch = merger->rewriter.scratch;
    AccessRemover remover = {.merger = merger, .axes = axes, .first_accesses = hash_map_new(scratch)};
    Nodes sorted = scope_get_sorted_nodes(kernel_body, scratch);
    EACH (node, sorted) {
        cancellation_check();
        if (node_get_opcode(*node) == PB_Store)
            get_access_entry(&remover, *node, (*node)->outputs->uses->user->outputs)->value = *node;
        if (node_get_opcode(*node) == PB_Load) remove_redundant_load(&remover, *node);
    }
    edit_log_set_rule(kernel_body->graph, "drop-unused", false);
    for (size_t i = sorted.count; i--;) {
        cancellation_check();
        Node *node = sorted.items[i];
        if (node->scope && is_dead_node(node))
            inline_remove_node_preserving_dependencies(node, node_get_operand(node, 0), scratch);
    }
}
