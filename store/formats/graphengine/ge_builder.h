// Internal interface between ge_graph.c, which creates the nodes, and ge_edges.c, which connects them.
#pragma once

#include "formats/graphengine/ge_attrs.h"

// An operator of the current graph. Its node is created after all edges are registered.
typedef struct {
    const GeValue *op;          // the OpDef message
    Node *node;                 // nullptr until created
    size_t output_count;        // from the descriptors, or inferred from the edges
    bool is_used, is_ambiguous; // has a data consumer; has the name of an earlier operator
} GeOperator;

// The producer side of an edge.
typedef struct {
    GeOperator *producer; // nullptr for an unconnected port
    int32_t port;         // the output index, or CONTROL_PORT
} GeEdge;

typedef struct {
    const GeValue *definition; // the GraphDef message
    Scope *scope;              // nullptr until created
} GeSubgraph;

typedef struct {
    Graph *graph;                  // receives the nodes
    const GeFile *file;            // the parsed input
    GeAttrConverter *attrs;        // converts attributes and descriptors
    Arena *arena;                  // for temporary allocations
    Error *error;                  // receives the failure
    Buffer *buffer;                // a reusable string buffer
    HashMap subgraphs;             // by name
    VEC(GeSubgraph *) build_queue; // subgraphs with a scope, in build order
    size_t inferred_output_budget; // outputs that may still be inferred from edges
    HashMap operators;             // of the current graph, by name
    size_t input_count;            // Data nodes created in the current graph
} GeGraphBuilder;

// Parses `reference`, which is "name:port" or empty, and looks up its operator.
[[nodiscard]] bool ge_read_edge(GeGraphBuilder *builder, const GeValue *reference, GeEdge *edge);
// Validates the edge `reference`, and extends the output count of its producer if that has no descriptors.
[[nodiscard]] bool ge_register_use(GeGraphBuilder *builder, const GeValue *reference);
// Connects `node` to `input` and its later occurrences, whose descriptors start at `descriptor`.
[[nodiscard]] bool ge_connect_inputs(GeGraphBuilder *builder, Node *node, const GeValue *input,
                                     const GeValue *descriptor);
