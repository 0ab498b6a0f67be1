#include "compare/shard_probes.h"

#include "analysis/analysis.h"
#include "ir/edit.h"
#include "ir/order.h"
#include "ops/sharding/sharded_graph.h"

// Returns the operator that combines the ranks' copies of a tensor with `attrs`, or OP_Unknown.
static OpCode choose_combining_opcode(const Attrs *attrs) {
    const char *partial = attrs_get_string(attrs, ATTR_PARTIAL, nullptr);
    if (!partial) return attrs_find(attrs, ATTR_SPLIT_AXIS) ? OP_Concat : OP_Identity;
    return string_equal(partial, "sum") ? OP_Add : OP_Unknown;
}

static Value *emit_with_attr(Node *anchor, OpCode opcode, const char *name, int64_t value, Values operands) {
    Arena *arena = anchor->scope->graph->arena;
    const Attrs *attrs = attrs_set(arena, nullptr, attr_from_int(arena, name, value));
    return node_add(anchor, opcode, attrs, operands.items, operands.count, 1)->outputs;
}

static Value *emit_cast(Node *anchor, Value *operand, DType dtype) {
    return emit_with_attr(anchor, OP_Cast, "to", dtype, (Values){&operand, 1});
}

static Value *emit_int_vector(Node *anchor, int64_t element) {
    return constant_add(anchor,
                        literal_new(&anchor->scope->graph->weights, DT_INT64, 1, &(int64_t){1}, &element));
}

// If a symbolic size is below the number of ranks, a rank without a row holds a copy of the next rank's. The
// size is not available here, so a shard is emptied if it has the next one's checksum. A wrong guess gives
// another shape than the original's, which the search ignores.
static void drop_padding_rows(Node *anchor, Values shards, int64_t axis) {
    Value *zero = emit_int_vector(anchor, 0), *end = emit_int_vector(anchor, INT64_MAX);
    Value *axes = emit_int_vector(anchor, axis), *next_checksum = nullptr;
    for (size_t rank = shards.count; rank--;) {
        Value *wide = emit_cast(anchor, shards.items[rank], DT_FLOAT64);
        Value *checksum = emit_with_attr(anchor, OP_ReduceSumSquare, "keepdims", 0, (Values){&wide, 1});
        if (next_checksum) {
            Value *difference =
                node_add(anchor, OP_Sub, nullptr, (Value *[]){checksum, next_checksum}, 2, 1)->outputs;
            Value *is_owner = emit_cast(anchor, emit_cast(anchor, difference, DT_BOOL), DT_INT64);
            Value *stop = node_add(anchor, OP_Mul, nullptr, (Value *[]){is_owner, end}, 2, 1)->outputs;
            shards.items[rank] =
                node_add(anchor, OP_Slice, nullptr, (Value *[]){shards.items[rank], zero, stop, axes}, 4, 1)
                    ->outputs;
        }
        next_checksum = checksum;
    }
}

static bool may_have_padding_rows(const Value *shard, int64_t axis) {
    const AbstractValue *tensor = abstract_value_get(shard);
    return tensor->kind == TYPE_TENSOR && dtype_is_numeric(tensor->dtype) && axis >= 0 &&
           axis < tensor->rank && !sym_is_constant(tensor->dims[axis]);
}

static Value *emit_whole_tensor(Graph *merged, const Value *sharded, Values copies) {
    Node *anchor = merged->root->output;
    OpCode opcode = choose_combining_opcode(sharded->info.attrs);
    if (opcode == OP_Concat) {
        int64_t axis = attrs_get_int(sharded->info.attrs, ATTR_SPLIT_AXIS, 0);
        if (may_have_padding_rows(copies.items[0], axis)) drop_padding_rows(anchor, copies, axis);
        return emit_with_attr(anchor, opcode, "axis", axis, copies);
    }
    if (opcode == OP_Identity) return node_add(anchor, opcode, nullptr, copies.items, 1, 1)->outputs;
    Value *sum = copies.items[0];
    for (size_t rank = 1; rank < copies.count; rank++)
        sum = node_add(anchor, opcode, nullptr, (Value *[]){sum, copies.items[rank]}, 2, 1)->outputs;
    return sum;
}

// Returns whether merge-ranks made a copy of `sharded` for each rank.
static bool find_rank_copies(Arena *arena, const HashMap *tensors, const Value *sharded, Values copies) {
    for (size_t rank = 0; rank < copies.count; rank++) {
        const char *name = arena_printf(arena, "rank%zu/%s", rank, sharded->name->string);
        copies.items[rank] = hash_map_get(tensors, bytes_from_string(name));
        MATCH(copies.items[rank]);
    }
    return true;
}

void shard_probes_add_whole_tensors(Arena *arena, const TestModel *test_model, HashMap *tensors) {
    const Node *device_id = sharding_find_device_id_input(test_model->stored);
    size_t rank_count = (size_t)attrs_get_int(device_id->annotations, ANNOTATION_DEVICES, 0);
    Values copies = {.items = NEW_ARRAY(arena, Value *, rank_count), .count = rank_count};
    analysis_infer_scope(analysis_begin_without_proofs(test_model->graph, arena), test_model->graph->root);
    Nodes nodes = scope_get_nodes(test_model->stored->root);
    EACH (node, nodes) {
        cancellation_check();
        for (uint32_t port = 0; port < (*node)->output_count; port++) {
            const Value *sharded = &(*node)->outputs[port];
            Name *name =
                graph_intern_name(test_model->graph, (Bytes){sharded->name->string, sharded->name->size});
            if (name->tensor_count || choose_combining_opcode(sharded->info.attrs) == OP_Unknown ||
                !find_rank_copies(arena, tensors, sharded, copies))
                continue;
            Value *whole = emit_whole_tensor(test_model->graph, sharded, copies);
            value_set_name(whole, name);
            hash_map_get_or_add(tensors, bytes_from_string(name->string))->value = whole;
        }
    }
}
