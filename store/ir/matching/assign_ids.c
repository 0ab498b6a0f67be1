#include "ir/matching/assign_ids.h"

#include "ir/matching/match_nodes.h"
#include "ir/order.h"
#include "ir/record.h"

// The gap between order keys, which lets a later file insert nodes without changing other keys.
constexpr int ORDER_STEP = 16;

static bool is_ordered_before(const Node *a, const Node *b) {
    return a->order != b->order ? a->order < b->order : a->id < b->id;
}

// Returns a flag for each node in the longest subsequence whose matches are in increasing order. Those nodes
// can keep their order keys.
static bool *find_longest_increasing_subsequence(Arena *arena, Nodes nodes) {
    size_t *ends = NEW_ARRAY(arena, size_t, nodes.count), *previous = NEW_ARRAY(arena, size_t, nodes.count),
           length = 0;
    for (size_t i = 0; i < nodes.count; i++) {
        if (!nodes.items[i]->pass_data) continue;
        size_t low = 0, high = length;
        while (low < high) {
            size_t middle = (low + high) / 2;
            if (is_ordered_before(nodes.items[ends[middle]]->pass_data, nodes.items[i]->pass_data))
                low = middle + 1;
            else
                high = middle;
        }
        previous[i] = low ? ends[low - 1] : 0;
        ends[low] = i;
        length = MAX(length, low + 1);
    }
    bool *is_kept = NEW_ARRAY(arena, bool, nodes.count);
    for (size_t index = length ? ends[length - 1] : 0; length--; index = previous[index])
        is_kept[index] = true;
    return is_kept;
}

// Assigns order keys that increase along `nodes`, and reuses as many keys of their matches as possible.
static void assign_increasing_keys(Arena *arena, Nodes nodes) {
    const bool *is_kept = find_longest_increasing_subsequence(arena, nodes);
    for (size_t i = 0; i < nodes.count; i++) {
        Node *node = nodes.items[i];
        const Node *before = i ? nodes.items[i - 1] : nullptr;
        node->order = is_kept[i] ? ((const Node *)node->pass_data)->order : 0;
        if (before && !is_ordered_before(before, node)) node->order = before->order + (node->id < before->id);
    }
}

// After a pass, order keys need not increase along the export. So a resubmitted export is first tried with
// the keys of its matches.
static bool try_matched_order_keys(Arena *arena, Scope *scope, Nodes file_order) {
    for (size_t i = 0; i < file_order.count; i++) {
        const Node *matched_node = file_order.items[i]->pass_data;
        file_order.items[i]->order = matched_node ? matched_node->order
                                     : i          ? file_order.items[i - 1]->order
                                                  : 0;
    }
    scope->sorted_member_count = 0;
    Nodes order = scope_list_in_file_order(scope, arena);
    for (size_t i = 0; i < order.count; i++) {
        MATCH(order.items[i] == file_order.items[i]);
    }
    return true;
}

static void assign_order_keys(Arena *arena, Scope *scope) {
    Nodes file_order = scope_list_in_file_order(scope, arena), initializers = {}, others = {};
    EACH (node, scope->members)
        if ((*node)->outer)
            (*node)->order = (*node)->pass_data ? ((const Node *)(*node)->pass_data)->order : 0;
    if (try_matched_order_keys(arena, scope, file_order)) return;
    EACH (node, file_order) {
        if (!node_is_input_or_initializer(*node))
            PUSH(arena, others, *node);
        else if (node_get_opcode(*node) == OP_Const)
            PUSH(arena, initializers, *node);
    }
    assign_increasing_keys(arena, initializers);
    assign_increasing_keys(arena, others);
}

static void assign_ids(Graph *graph, uint32_t next_node, uint32_t next_scope, Arena *scratch) {
    Scopes scopes = graph_list_scopes(graph, scratch);
    graph->nodes.count = graph->scopes.count = 0;
    graph_reserve_ids(graph, next_node, next_scope);
    int64_t order = 0;
    EACH (entry, scopes) {
        Scope *scope = *entry;
        scope->id = scope->pass_data ? ((const Scope *)scope->pass_data)->id : next_scope++;
        EACH (member, scope->members) {
            Node *node = *member;
            node->id = node->pass_data ? ((const Node *)node->pass_data)->id : next_node++;
            node->order = order += ORDER_STEP;
            graph_reserve_ids(graph, next_node, next_scope);
            graph->nodes.items[node->id] = node;
        }
        graph->scopes.items[scope->id] = scope;
        // The keys of an unmatched scope increase along its members, so they are still sorted.
        if (!scope->pass_data) continue;
        assign_order_keys(scratch, scope);
        scope->sorted_member_count = 0;
    }
}

void matching_assign_ids(Graph *graph, Graph *base, FreeIds ids, Arena *scratch) {
    matching_match_nodes(graph, base, ids.former_ids, scratch);
    assign_ids(graph, ids.next_node, ids.next_scope, scratch);
}

void matching_number_graph(Graph *graph, Arena *scratch) {
    matching_clear_matches(graph);
    assign_ids(graph, 1, ROOT_SCOPE_ID, scratch);
}
