#include "ir/matching/match_index.h"

// Appends the id that the node's scope has in the base graph. Returns false if the scope is unmatched.
static bool append_scope_id(GraphMatcher *matcher, const Node *node) {
    const Scope *scope = matcher_is_base_node(matcher, node) ? node->scope : node->scope->pass_data;
    if (scope) buffer_append(matcher->key, &scope->id, sizeof scope->id);
    return scope;
}

void matcher_match_scopes(Scope *scope, Scope *base_scope) {
    scope->pass_data = base_scope;
    scope->output->pass_data = base_scope->output;
    base_scope->output->pass_data = scope->output;
}

void matcher_match_nodes(Node *node, Node *base_node) {
    node->pass_data = base_node;
    base_node->pass_data = node;
    for (Scope *body = node->bodies, *base_body = base_node->bodies; body && base_body;
         body = body->next_body, base_body = base_body->next_body)
        matcher_match_scopes(body, base_body);
}

MatchIndex match_index_new(GraphMatcher *matcher, MatchKeyWriter *write_key, bool in_any_scope) {
    arena_clear(matcher->arena);
    return (MatchIndex){
        .write_key = write_key, .in_any_scope = in_any_scope, .table = hash_map_new(matcher->arena)};
}

MatchCandidates *match_index_find(GraphMatcher *matcher, MatchIndex *index, const Node *node) {
    matcher->key->size = 0;
    if (node->pass_data || node_get_opcode(node) == OP_NetOutput) return nullptr;
    if ((!index->in_any_scope && !append_scope_id(matcher, node)) || !index->write_key(matcher, node))
        return nullptr;
    if (!matcher_is_base_node(matcher, node))
        return hash_map_get(&index->table, buffer_get_bytes(matcher->key));
    HashMapEntry *entry = hash_map_get_or_add(&index->table, buffer_get_bytes(matcher->key));
    if (!entry->value) entry->value = NEW(matcher->arena, MatchCandidates);
    return entry->value;
}

void match_index_add(GraphMatcher *matcher, MatchIndex *index, Node *candidate) {
    MatchCandidates *candidates = match_index_find(matcher, index, candidate);
    if (candidates) PUSH(matcher->arena, candidates->nodes, candidate);
}

bool matcher_match_next_candidate(MatchCandidates *candidates, Node *node) {
    MATCH(candidates && candidates->matched_count < candidates->nodes.count);
    matcher_match_nodes(node, candidates->nodes.items[candidates->matched_count++]);
    return true;
}

void matcher_match_unique(GraphMatcher *matcher, MatchKeyWriter *write_key, bool in_any_scope) {
    MatchIndex index = match_index_new(matcher, write_key, in_any_scope);
    EACH (node, matcher->base.nodes) match_index_add(matcher, &index, *node);
    Nodes nodes = matcher->target.nodes;
    MatchCandidates **found = NEW_ARRAY(matcher->arena, MatchCandidates *, nodes.count);
    for (size_t i = 0; i < nodes.count; i++) {
        found[i] = match_index_find(matcher, &index, nodes.items[i]);
        if (found[i]) found[i]->requested_count++;
    }
    for (size_t i = 0; i < nodes.count; i++)
        if (found[i] && found[i]->requested_count == 1 && found[i]->nodes.count == 1)
            matcher_match_next_candidate(found[i], nodes.items[i]);
}

// Iterates backwards, so that owners are matched before the nodes of their bodies.
void matcher_match_in_order(GraphMatcher *matcher, MatchKeyWriter *write_key) {
    MatchIndex index = match_index_new(matcher, write_key, false);
    for (size_t i = matcher->base.nodes.count; i--;)
        match_index_add(matcher, &index, matcher->base.nodes.items[i]);
    for (size_t i = matcher->target.nodes.count; i--;)
        matcher_match_next_candidate(match_index_find(matcher, &index, matcher->target.nodes.items[i]),
                                     matcher->target.nodes.items[i]);
}
