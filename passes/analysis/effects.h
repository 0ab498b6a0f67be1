// Side-effect analysis. A pass calls effect_classify_node() before it merges, folds or removes a node.
#pragma once

#include "ir/graph.h"

// In order of increasing restriction.
typedef enum {
    EFFECT_NONE,    // the node may be merged, folded and removed
    EFFECT_RANDOM,  // the node may only be removed
    EFFECT_UNKNOWN, // the node must be kept
} Effect;

// Caches the effect of each body and function. Entries stay conservative, since passes only remove effects.
typedef struct {
    HashMap scopes; // Effect by Scope; the caller initializes it with hash_map_new()
    int depth;      // the current nesting depth of bodies and calls
} EffectCache;

// Returns the most restrictive effect of `node`, its bodies and its callee.
Effect effect_classify_node(EffectCache *effects, const Node *node);
