#include "transforms/partition/parts.h"

#include "ir/names.h"
#include "ir/order.h"
#include "rewrite/grouping.h"
#include "rewrite/inline.h"

// Part indices alternate: 0 is outside, 1 is the first partition, 2 is outside again. A node outside the
// partitions goes into the earliest possible part.
static size_t get_part_index(const Node *node) {
    return *(const size_t *)node->pass_data;
}

static void set_part_index(Node *node, size_t part_index, Arena *arena) {
    node->pass_data = CLONE(arena, &part_index, 1);
}

// Returns the number of parts, including empty ones.
static size_t assign_part_indices(Graph *graph, Arena *arena) {
    PassRun run = {.graph = graph, .arena = arena};
    Rewriter rewriter = rewriter_new(&run);
    Nodes sorted = scope_get_sorted_nodes(graph->root, arena), calls = {};
    EACH (node, sorted) {
        cancellation_check();
        size_t part_index = 0;
        for (uint32_t i = 0; i < (*node)->input_count; i++)
            if ((*node)->inputs[i].value)
                part_index = MAX(part_index, (get_part_index((*node)->inputs[i].value->node) + 1) / 2 * 2);
        if (node_is_partition(*node)) PUSH(arena, calls, *node);
        set_part_index(*node, node_is_partition(*node) ? 2 * calls.count - 1 : part_index, arena);
    }
    EACH (call, calls) {
        size_t part_index = get_part_index(*call), first_new_id = graph->nodes.count;
        Nodes members = inline_call(&rewriter, *call);
        EACH (node, members) set_part_index(*node, part_index, arena);
        for (size_t id = first_new_id; id < graph->nodes.count; id++)
            set_part_index(graph->nodes.items[id], part_index, arena);
    }
    return 2 * calls.count + 1;
}

typedef struct {
    Analysis *analysis; // of the graph before inlining
    Parts parts;        // by part index, including empty parts
    HashMap seen;       // the set of (part, tensor) pairs that were added
    Arena *arena;       // holds the parts
} PartBuilder;

// Records that the part has `value`, and returns whether the pair is new.
static bool add_to_seen_set(PartBuilder *builder, size_t part_index, const Value *value) {
    const void *key[] = {&builder->parts.items[part_index], value};
    HashMapEntry *entry = hash_map_get_or_add(&builder->seen, HASH_KEY(key));
    MATCH(!entry->value);
    entry->value = entry;
    return true;
}

static void add_part_output(PartBuilder *builder, size_t part_index, Value *value) {
    if (add_to_seen_set(builder, part_index, value))
        PUSH(builder->arena, builder->parts.items[part_index].outputs, value);
}

// A runtime enforces the shape of an input, so a size that was only declared, and may be stale, is left
// unknown.
static void keep_only_inferred_sizes(Analysis *analysis, Value *value) {
    const AbstractValue *abstract_value = abstract_value_get(value);
    if (abstract_value->kind == TYPE_TENSOR && abstract_value->dtype && abstract_value->rank >= 0)
        value_set_type(value, abstract_value_to_type(analysis, abstract_value, nullptr));
}

// Constants and graph inputs are duplicated in each part that uses them.
static void add_part_input(PartBuilder *builder, size_t part_index, Value *value) {
    Part *part = &builder->parts.items[part_index];
    if ((node_is_operation(value->node) && get_part_index(value->node) == part_index) ||
        !add_to_seen_set(builder, part_index, value))
        return;
    if (!node_is_operation(value->node)) {
        PUSH(builder->arena, part->nodes, value->node);
        return;
    }
    keep_only_inferred_sizes(builder->analysis, value);
    PUSH(builder->arena, part->inputs, value);
    add_part_output(builder, get_part_index(value->node), value);
}

static void fill_parts(PartBuilder *builder, Scope *root) {
    Nodes sorted = scope_get_sorted_nodes(root, builder->arena);
    EACH (node, sorted) {
        cancellation_check();
        if (!node_is_operation(*node) || node_get_opcode(*node) == OP_NoOp) continue;
        for (uint32_t i = 0; i < (*node)->input_count; i++)
            if ((*node)->inputs[i].value && !input_is_control(&(*node)->inputs[i]))
                add_part_input(builder, get_part_index(*node), (*node)->inputs[i].value);
        PUSH(builder->arena, builder->parts.items[get_part_index(*node)].nodes, *node);
    }
    for (uint32_t i = 0; i < root->output->operand_count; i++) {
        Value *value = node_get_operand(root->output, i);
        if (node_is_operation(value->node)) add_part_output(builder, get_part_index(value->node), value);
        if (node_get_opcode(value->node) != OP_Const) continue;
        add_part_input(builder, builder->parts.count - 1, value);
        PUSH(builder->arena, LAST(builder->parts).outputs, value);
    }
}

static bool finalize_part(Part *part, Arena *arena, Error *error) {
    // The part's results are unused, but a model needs an output.
    if (!part->outputs.count && LAST(part->nodes)->output_count)
        PUSH(arena, part->outputs, LAST(part->nodes)->outputs);
    EACH (output, part->outputs)
        if (!(*output)->info.type)
            return fail(error, ERROR_UNPROCESSABLE,
                        "the type of tensor \"%.200s\", which passes between parts, is not known; declare it "
                        "in the model",
                        (*output)->name->string);
    return true;
}

bool partition_split_into_parts(Graph *graph, Arena *arena, Parts *parts, Error *error) {
    Analysis *analysis = analysis_begin(graph, arena);
    analysis_infer_scope(analysis, graph->root);
    analysis_record_types(analysis, false);
    size_t part_count = assign_part_indices(graph, arena);
    names_resolve_collisions(graph, arena);
    PartBuilder builder = {.analysis = analysis,
                           .parts = {NEW_ARRAY(arena, Part, part_count), part_count, part_count},
                           .seen = hash_map_new(arena),
                           .arena = arena};
    fill_parts(&builder, graph->root);
    EACH (part, builder.parts) {
        if (!part->nodes.count) continue;
        part->is_supported = (part - builder.parts.items) % 2;
        TRY(finalize_part(part, arena, error));
        PUSH(arena, *parts, *part);
    }
    return true;
}
