// Matches by name first, then by structure, in linear time. If the two graphs differ only in names, it
// matches by structure alone, since a common name may then be a coincidence.
#include "ir/matching/match_nodes.h"

#include "ir/matching/match_index.h"

static void append_key_string(Buffer *key, const char *string) {
    buffer_append(key, string ? string : "", string ? strlen(string) + 1 : 1);
}

static bool append_op_and_name(GraphMatcher *matcher, const Node *node, const Name *name) {
    append_key_string(matcher->key, node->op->name);
    append_key_string(matcher->key, node->op->domain);
    append_key_string(matcher->key, name->string);
    return name->size;
}

static bool write_op_name_key(GraphMatcher *matcher, const Node *node) {
    return append_op_and_name(matcher, node, node->name);
}

static bool write_output_name_key(GraphMatcher *matcher, const Node *node) {
    return node->output_count && append_op_and_name(matcher, node, node->outputs->name);
}

static bool write_name_key(GraphMatcher *matcher, const Node *node) {
    append_key_string(matcher->key, node->name->string);
    return node->name->size;
}

static HashMapEntry *get_function_entry(GraphMatcher *matcher, HashMap *table, const Scope *function) {
    matcher->key->size = 0;
    append_key_string(matcher->key, function->info->name);
    append_key_string(matcher->key, function->info->domain);
    append_key_string(matcher->key, function->info->overload);
    return hash_map_get_or_add(table, buffer_get_bytes(matcher->key));
}

void matching_clear_matches(Graph *graph) {
    EACH (node, graph->nodes)
        if (*node) (*node)->pass_data = nullptr;
    EACH (scope, graph->scopes)
        if (*scope) (*scope)->pass_data = nullptr;
}

// Clears all matches, then matches the roots, and the functions that have the same names.
static void reset_matches(GraphMatcher *matcher) {
    matching_clear_matches(matcher->target.graph);
    matching_clear_matches(matcher->base.graph);
    matcher_match_scopes(matcher->target.graph->root, matcher->base.graph->root);
    HashMap table = hash_map_new(matcher->arena);
    Scopes target_functions = graph_list_functions(matcher->target.graph, matcher->arena),
           base_functions = graph_list_functions(matcher->base.graph, matcher->arena);
    EACH (function, base_functions) get_function_entry(matcher, &table, *function)->value = *function;
    EACH (function, target_functions) {
        HashMapEntry *entry = get_function_entry(matcher, &table, *function);
        if (entry->value) matcher_match_scopes(*function, entry->value);
        entry->value = nullptr;
    }
}

// Matches each node that has the name of a removed node with a placeholder that has the removed node's id.
static void reuse_former_ids(const GraphMatcher *matcher, const HashMap *former_ids, Arena *arena) {
    HashMap placeholders = hash_map_new(arena);
    EACH (node, matcher->target.nodes) {
        const uint32_t *id =
            (*node)->pass_data ? nullptr : hash_map_get(former_ids, bytes_from_string((*node)->name->string));
        HashMapEntry *entry = id && !graph_find_node(matcher->base.graph, *id)
                                  ? hash_map_get_or_add(&placeholders, HASH_KEY(*id))
                                  : nullptr;
        if (entry && !entry->value) entry->value = (*node)->pass_data = CLONE(arena, (&(Node){.id = *id}), 1);
    }
}

static bool is_fully_matched(Nodes nodes) {
    EACH (node, nodes) MATCH((*node)->pass_data);
    return true;
}

static bool has_matching_operands(Nodes nodes) {
    EACH (node, nodes) {
        for (uint32_t i = 0; i < (*node)->operand_count; i++) {
            const Value *operand = node_get_operand(*node, i),
                        *base_operand = node_get_operand((*node)->pass_data, i);
            MATCH(!operand || !base_operand || operand->node->pass_data == base_operand->node);
        }
    }
    return true;
}

// Returns whether the graphs are equal except for names, but matching by name left a node unmatched or
// mismatched.
static bool has_misleading_names(const GraphMatcher *matcher) {
    uint64_t hash_difference = 0;
    bool has_mismatch = false;
    EACH (node, matcher->base.nodes) hash_difference += matcher_get_fingerprint(matcher, *node)->global;
    EACH (node, matcher->target.nodes) hash_difference -= matcher_get_fingerprint(matcher, *node)->global;
    MATCH(!hash_difference);
    EACH (node, matcher->base.nodes)
        has_mismatch |=
            !(*node)->pass_data || matcher_get_fingerprint(matcher, *node)->upstream !=
                                       matcher_get_fingerprint(matcher, (*node)->pass_data)->upstream;
    return has_mismatch;
}

// Returns whether matching by name suffices, which avoids hashing all weights for the fingerprints.
static bool is_matching_complete(const GraphMatcher *matcher) {
    bool is_target_matched = is_fully_matched(matcher->target.nodes),
         is_base_matched = is_fully_matched(matcher->base.nodes);
    return is_target_matched && is_base_matched ? has_matching_operands(matcher->target.nodes)
                                                : is_target_matched || is_base_matched;
}

void matching_match_nodes(Graph *graph, Graph *base, const HashMap *former_ids, Arena *arena) {
    GraphMatcher matcher = {.arena = arena_new_child(arena),
                            .key = buffer_new(arena),
                            .target = {.graph = graph, .nodes = fingerprint_flatten_graph(graph, arena)},
                            .base = {.graph = base, .nodes = fingerprint_flatten_graph(base, arena)}};
    reset_matches(&matcher);
    matcher_match_unique(&matcher, write_op_name_key, true);
    matcher_match_in_order(&matcher, write_op_name_key);
    if (former_ids) reuse_former_ids(&matcher, former_ids, arena);
    matcher_match_in_order(&matcher, write_output_name_key);
    matcher_match_unique(&matcher, write_output_name_key, true);
    if (is_matching_complete(&matcher)) return;
    matcher.target.fingerprints = fingerprint_compute_all(graph, matcher.target.nodes, arena);
    matcher.base.fingerprints = fingerprint_compute_all(base, matcher.base.nodes, arena);
    if (has_misleading_names(&matcher)) reset_matches(&matcher);
    matcher_match_by_structure(&matcher);
    matcher_match_in_order(&matcher, write_name_key);
}
