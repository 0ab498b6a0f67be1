// Structural hashes of nodes, for matching two graphs. They depend on operators, attributes and edges, but
// not on names or declared types.
#pragma once

#include "ir/graph.h"

typedef struct {
    uint64_t op;           // of the operator
    uint64_t local;        // of `op`, the attributes and the constant operands
    uint64_t neighborhood; // of `local` of the node, its producers and its users
    uint64_t upstream;     // of the node and its transitive producers
    uint64_t global;       // of `upstream` and the transitive users
    bool has_weights;      // whether a constant operand is too large to be equal by coincidence
} Fingerprint;

// Returns the nodes of all scopes, each after its producers and after the nodes of its bodies.
Nodes fingerprint_flatten_graph(Graph *graph, Arena *arena);
// Returns the fingerprints, indexed by node id. `flattened` is the result of fingerprint_flatten_graph.
const Fingerprint *fingerprint_compute_all(const Graph *graph, Nodes flattened, Arena *arena);
