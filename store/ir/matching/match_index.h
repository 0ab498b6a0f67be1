// The internal interface of node matching. Each step indexes the unmatched nodes of the base graph by a key,
// and looks up the unmatched nodes of the target graph. Matched nodes point to each other through
// `pass_data`.
#pragma once

#include "ir/matching/fingerprint.h"

typedef struct {
    Graph *graph;                    // the target or the base
    Nodes nodes;                     // from fingerprint_flatten_graph
    const Fingerprint *fingerprints; // by node id; nullptr until needed
} MatchedGraph;

typedef struct {
    Arena *arena;              // owns the current MatchIndex
    Buffer *key;               // the output of a MatchKeyWriter
    MatchedGraph target, base; // the target gets the ids of the base
    size_t fingerprint_offset; // of the hash in a Fingerprint that matching nodes must share
} GraphMatcher;

// Appends the key of `node` to `matcher->key`. Returns false if the node has no key of this kind.
typedef bool MatchKeyWriter(GraphMatcher *matcher, const Node *node);

// Returns whether `node` belongs to the base graph.
static inline bool matcher_is_base_node(const GraphMatcher *matcher, const Node *node) {
    return node->scope->graph == matcher->base.graph;
}

// Returns the fingerprint of a node of either graph.
static inline const Fingerprint *matcher_get_fingerprint(const GraphMatcher *matcher, const Node *node) {
    return &(matcher_is_base_node(matcher, node) ? matcher->base.fingerprints
                                                 : matcher->target.fingerprints)[node->id];
}

// Matches two scopes and their NetOutputs.
void matcher_match_scopes(Scope *scope, Scope *base_scope);
// Matches two nodes and their bodies.
void matcher_match_nodes(Node *node, Node *base_node);

// The nodes of the base graph that have one key.
typedef struct {
    Nodes nodes;            // in the order of insertion
    size_t matched_count;   // the length of the prefix of `nodes` that is matched
    size_t requested_count; // the number of target nodes with the key
} MatchCandidates;

typedef struct {
    MatchKeyWriter *write_key; // computes the keys
    bool in_any_scope;         // if false, nodes match only within matched scopes
    HashMap table;             // from a key to its MatchCandidates
} MatchIndex;

// Returns an empty index, and invalidates the previous one.
MatchIndex match_index_new(GraphMatcher *matcher, MatchKeyWriter *write_key, bool in_any_scope);
// Returns the candidates for the key of `node`, or nullptr if the node is matched already or there are none.
MatchCandidates *match_index_find(GraphMatcher *matcher, MatchIndex *index, const Node *node);
// Adds a node of the base graph, unless it is matched already or has no key.
void match_index_add(GraphMatcher *matcher, MatchIndex *index, Node *candidate);
// Matches `node` with the next of `candidates`. Returns false if there is none.
bool matcher_match_next_candidate(MatchCandidates *candidates, Node *node);

// Matches the nodes whose key is unique in both graphs.
void matcher_match_unique(GraphMatcher *matcher, MatchKeyWriter *write_key, bool in_any_scope);
// Matches nodes with equal keys in their order, within matched scopes.
void matcher_match_in_order(GraphMatcher *matcher, MatchKeyWriter *write_key);
// Matches the remaining nodes by their fingerprints, which must have been computed.
void matcher_match_by_structure(GraphMatcher *matcher);
