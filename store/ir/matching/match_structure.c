// Matches the nodes that names did not: first those with a unique fingerprint, then their neighbours, with
// progressively weaker hashes.
#include "ir/matching/match_index.h"

#include <stddef.h>
#include <stdlib.h>

#define HASH_OFFSET(hash) offsetof(Fingerprint, hash)

static uint64_t get_selected_hash(const GraphMatcher *matcher, const Node *node) {
    return *(const uint64_t *)((const char *)matcher_get_fingerprint(matcher, node) +
                               matcher->fingerprint_offset);
}

// Appends the port of `value` and the id of its producer in the base graph. Returns false if the producer is
// unmatched.
static bool append_producer(GraphMatcher *matcher, const Value *value) {
    const Node *node = value->node, *matched_node = node->pass_data;
    MATCH(matched_node);
    int64_t endpoint[] = {matcher_is_base_node(matcher, node) ? node->id : matched_node->id, value->port};
    buffer_append(matcher->key, endpoint, sizeof endpoint);
    return true;
}

static bool write_hash_key(GraphMatcher *matcher, const Node *node) {
    buffer_append(matcher->key, &(uint64_t){get_selected_hash(matcher, node)}, sizeof(uint64_t));
    return true;
}

static bool write_weights_key(GraphMatcher *matcher, const Node *node) {
    return matcher_get_fingerprint(matcher, node)->has_weights && write_hash_key(matcher, node);
}

// Constants have no inputs that identify them, so they are matched through their users.
static bool is_variable_operand(const Value *operand) {
    return operand && node_get_opcode(operand->node) != OP_Const;
}

static bool write_inputs_key(GraphMatcher *matcher, const Node *node) {
    write_hash_key(matcher, node);
    if (node->outer) return append_producer(matcher, node->outer->value);
    bool is_identified = node_get_opcode(node) == OP_Data;
    if (is_identified) buffer_append_integer(matcher->key, attrs_get_int(node->attrs, "index", 0));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const Value *operand = node->inputs[i].value;
        buffer_append_char(matcher->key, is_variable_operand(operand) ? '+' : '-');
        MATCH(!is_variable_operand(operand) || append_producer(matcher, operand));
        is_identified |= is_variable_operand(operand);
    }
    return is_identified || (matcher->fingerprint_offset == HASH_OFFSET(global) &&
                             (node_get_opcode(node) != OP_Const || !node->outputs->uses));
}

// The state of a node of the base graph, which becomes a candidate once all its producers are matched.
typedef struct {
    uint32_t unmatched_input_count, position;
} PendingNode;

static int compare_positions(const void *a, const void *b) {
    return COMPARE(*(const uint32_t *)a, *(const uint32_t *)b);
}

// Adds the users of `node` that are now ready to `index`, in order, so that duplicates are matched in file
// order.
static void index_ready_users(GraphMatcher *matcher, MatchIndex *index, PendingNode *pending,
                              const Node *node) {
    VEC(uint32_t) ready = {};
    for (uint32_t i = 0; i < node->output_count && is_variable_operand(node->outputs); i++)
        EACH_USE (use, &node->outputs[i])
            if (use->capture || !--pending[use->user->id].unmatched_input_count)
                PUSH(matcher->arena, ready, pending[(use->capture ? use->capture : use->user)->id].position);
    if (ready.count) qsort(ready.items, ready.count, sizeof(uint32_t), compare_positions);
    EACH (position, ready) match_index_add(matcher, index, matcher->base.nodes.items[*position]);
}

static void match_downstream(GraphMatcher *matcher) {
    MatchIndex index = match_index_new(matcher, write_inputs_key, false);
    PendingNode *pending = NEW_ARRAY(matcher->arena, PendingNode, matcher->base.graph->nodes.count);
    for (uint32_t position = 0; position < matcher->base.nodes.count; position++) {
        Node *node = matcher->base.nodes.items[position];
        pending[node->id].position = position;
        for (uint32_t i = 0; i < node->operand_count; i++)
            pending[node->id].unmatched_input_count +=
                is_variable_operand(node_get_operand(node, i)) && !node_get_operand(node, i)->node->pass_data;
        match_index_add(matcher, &index, node);
    }
    EACH (node, matcher->target.nodes)
        if (matcher_match_next_candidate(match_index_find(matcher, &index, *node), *node))
            index_ready_users(matcher, &index, pending, (*node)->pass_data);
}

static void match_producers(const GraphMatcher *matcher, const Value *value, const Value *base_value) {
    if (!value || !base_value || value->node->pass_data || base_value->node->pass_data) return;
    if (get_selected_hash(matcher, value->node) == get_selected_hash(matcher, base_value->node))
        matcher_match_nodes(value->node, base_value->node);
}

// Operands are ordered, so this distinguishes branches that compute the same value.
static void match_upstream(const GraphMatcher *matcher) {
    for (size_t i = matcher->target.nodes.count; i--;) {
        const Node *node = matcher->target.nodes.items[i], *matched_node = node->pass_data;
        if (!matched_node) continue;
        if (node->outer && matched_node->outer)
            match_producers(matcher, node->outer->value, matched_node->outer->value);
        for (uint32_t port = 0; port < node->operand_count; port++)
            match_producers(matcher, node_get_operand(node, port), node_get_operand(matched_node, port));
    }
}

static size_t count_matched_scopes(const GraphMatcher *matcher) {
    size_t count = 0;
    EACH (scope, matcher->target.graph->scopes) count += *scope && (*scope)->pass_data;
    return count;
}

// The downstream traversal visits a body before its owner, so it is repeated while new scopes are matched.
static void propagate_matches(GraphMatcher *matcher, size_t hash_offset) {
    matcher->fingerprint_offset = hash_offset;
    match_upstream(matcher);
    for (size_t previous_count = 0, iteration = 0;
         previous_count < count_matched_scopes(matcher) && iteration <= MAX_SCOPE_NESTING; iteration++) {
        previous_count = count_matched_scopes(matcher);
        match_downstream(matcher);
        match_upstream(matcher);
    }
}

static void match_unique_hashes(GraphMatcher *matcher, MatchKeyWriter *write_key, size_t hash_offset) {
    matcher->fingerprint_offset = hash_offset;
    matcher_match_unique(matcher, write_key, false);
}

void matcher_match_by_structure(GraphMatcher *matcher) {
    propagate_matches(matcher, HASH_OFFSET(global));
    match_unique_hashes(matcher, write_hash_key, HASH_OFFSET(upstream));
    match_unique_hashes(matcher, write_weights_key, HASH_OFFSET(local));
    propagate_matches(matcher, HASH_OFFSET(local));
    match_unique_hashes(matcher, write_hash_key, HASH_OFFSET(neighborhood));
    propagate_matches(matcher, HASH_OFFSET(local));
    propagate_matches(matcher, HASH_OFFSET(op));
}
