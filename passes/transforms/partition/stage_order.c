#include "transforms/partition/stage_order.h"

#include "ir/order.h"
#include "ops/op_table.h"
#include "transforms/partition/stages.h"

#include <stdlib.h>

// An input with at most this many consumers, such as a cache of keys and values, is unpacked in one stage.
constexpr uint32_t MAX_UNPACKING_CONSUMERS = 4;
constexpr uint32_t NO_POSITION = UINT32_MAX;

// A node with a sort key. `index` breaks ties.
typedef struct {
    Node *node;
    uint32_t key, index;
    bool is_expanded; // on the search stack: its producers have been pushed
} KeyedNode;
typedef VEC(KeyedNode) KeyedNodes;

typedef struct {
    StageOrder order;
    Arena *arena;
    uint32_t *depths;     // by node id: the number of ordered nodes on the longest path to the node
    uint32_t visit_id;    // of the nodes that the search has expanded
    KeyedNodes stack;     // of the search
    KeyedNodes postorder; // the ordered nodes that the search has finished
} OrderBuilder;

static int compare_keyed_nodes(const void *left, const void *right) {
    const KeyedNode *a = left, *b = right;
    return a->key != b->key ? COMPARE(a->key, b->key) : COMPARE(a->index, b->index);
}

static bool is_ordered(const StageOrder *order, const Node *node) {
    return !order->is_constant[node->id] && node_get_opcode(node) != OP_Data && node != node->scope->output;
}

// Returns the deepest node, or nullptr if no node is ordered.
static Node *compute_depths(OrderBuilder *builder) {
    Node *deepest = nullptr;
    EACH (entry, builder->order.sorted) {
        Node *node = *entry;
        if (!is_ordered(&builder->order, node)) continue;
        uint32_t depth = 0;
        for (uint32_t i = 0; i < node->input_count; i++)
            if (node->inputs[i].value) depth = MAX(depth, builder->depths[node->inputs[i].value->node->id]);
        builder->depths[node->id] = depth + 1;
        if (!deepest || depth + 1 > builder->depths[deepest->id]) deepest = node;
    }
    return deepest;
}

// Visits the deepest producer first, so that a short side computation comes right before its consumer.
static void search_producers(OrderBuilder *builder, Node *sink) {
    PUSH(builder->arena, builder->stack, (KeyedNode){.node = sink});
    while (builder->stack.count) {
        cancellation_check();
        KeyedNode top = POP(builder->stack);
        uint32_t index = (uint32_t)builder->postorder.count;
        if (top.is_expanded)
            PUSH(builder->arena, builder->postorder,
                 (KeyedNode){.node = top.node, .key = index, .index = index});
        if (top.node->visit_id == builder->visit_id || !is_ordered(&builder->order, top.node)) continue;
        top.node->visit_id = builder->visit_id;
        PUSH(builder->arena, builder->stack, (KeyedNode){.node = top.node, .is_expanded = true});
        size_t first = builder->stack.count;
        for (uint32_t i = 0; i < top.node->input_count; i++) {
            const Value *value = top.node->inputs[i].value;
            if (value)
                PUSH(builder->arena, builder->stack,
                     (KeyedNode){.node = value->node, .key = builder->depths[value->node->id], .index = ~i});
        }
        qsort(builder->stack.items + first, builder->stack.count - first, sizeof(KeyedNode),
              compare_keyed_nodes);
    }
}

// Records `position` for `node`, and for the inputs whose values it is the first to use.
static void set_position(uint32_t *positions, const Node *node, uint32_t position) {
    positions[node->id] = position;
    for (uint32_t i = 0; i < node->input_count && !stages_is_shape_query(node); i++) {
        const Value *value = node->inputs[i].value;
        if (value && node_get_opcode(value->node) == OP_Data)
            positions[value->node->id] = MIN(positions[value->node->id], position);
    }
}

static void clear_positions(StageOrder *order) {
    EACH (node, order->sorted) order->positions[(*node)->id] = NO_POSITION;
}

// Moves the nodes that the deepest node does not need, such as those that return a cache, right behind their
// operands. The first `main_count` nodes are those that it needs.
static void hoist_side_nodes(OrderBuilder *builder, size_t main_count) {
    uint32_t *keys = builder->order.positions;
    clear_positions(&builder->order);
    EACH (entry, builder->postorder) {
        bool has_operand = false;
        for (uint32_t i = 0; i < entry->node->input_count && entry->index >= main_count; i++) {
            const Value *value = entry->node->inputs[i].value;
            if (!value || keys[value->node->id] == NO_POSITION) continue;
            entry->key = has_operand ? MAX(entry->key, keys[value->node->id]) : keys[value->node->id];
            has_operand = true;
        }
        set_position(keys, entry->node, entry->key);
    }
    if (builder->postorder.count)
        qsort(builder->postorder.items, builder->postorder.count, sizeof(KeyedNode), compare_keyed_nodes);
}

static bool has_few_consumers(const Value *input) {
    uint32_t count = 0;
    EACH_USE (use, input) MATCH(stages_is_shape_query(use->user) || ++count <= MAX_UNPACKING_CONSUMERS);
    return true;
}

// Returns whether `node` only rearranges a graph input, which an earlier stage may already have.
static bool is_unpacking_input(const StageOrder *order, const Node *node) {
    const Value *input = node_get_operand(node, 0);
    MATCH(input && node_get_opcode(input->node) == OP_Data &&
          op_has_trait(node, TRAIT_VIEW | TRAIT_COPIES_FIRST_INPUT));
    for (uint32_t i = 1; i < node->input_count; i++)
        MATCH(!node->inputs[i].value || order->is_constant[node->inputs[i].value->node->id]);
    return has_few_consumers(input);
}

static void assign_positions(OrderBuilder *builder) {
    StageOrder *order = &builder->order;
    uint32_t *positions = order->positions;
    clear_positions(order);
    EACH (entry, builder->postorder) {
        const Node *node = entry->node;
        uint32_t input_position =
            is_unpacking_input(order, node) ? positions[node_get_operand(node, 0)->node->id] : NO_POSITION;
        if (input_position != NO_POSITION)
            positions[node->id] = input_position;
        else if (!stages_is_shape_query(node))
            set_position(positions, node, order->position_count++);
    }
    // Consumers come first, since a constant takes the position of its first one.
    for (size_t i = order->sorted.count; i--;) {
        const Node *node = order->sorted.items[i];
        if (stages_is_shape_query(node)) {
            uint32_t input_position = positions[node_get_operand(node, 0)->node->id];
            positions[node->id] = input_position == NO_POSITION ? 0 : input_position;
        } else if (positions[node->id] == NO_POSITION) {
            positions[node->id] = order->position_count - 1;
        }
        for (uint32_t j = 0; j < node->input_count; j++) {
            const Value *value = node->inputs[j].value;
            if (value && order->is_constant[value->node->id])
                positions[value->node->id] = MIN(positions[value->node->id], positions[node->id]);
        }
    }
}

StageOrder stage_order_compute(Graph *graph, Arena *arena) {
    OrderBuilder builder = {.order = {.sorted = scope_get_sorted_nodes(graph->root, arena),
                                      .is_constant = stages_find_constant_nodes(graph, arena),
                                      .positions = NEW_ARRAY(arena, uint32_t, graph->nodes.count)},
                            .arena = arena,
                            .depths = NEW_ARRAY(arena, uint32_t, graph->nodes.count),
                            .visit_id = graph_allocate_visit_id(graph)};
    Node *deepest = compute_depths(&builder);
    if (!deepest) return builder.order;
    search_producers(&builder, deepest);
    size_t main_count = builder.postorder.count;
    for (size_t i = builder.order.sorted.count; i--;)
        search_producers(&builder, builder.order.sorted.items[i]);
    hoist_side_nodes(&builder, main_count);
    assign_positions(&builder);
    return builder.order;
}
