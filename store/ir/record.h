// Records: snapshots of nodes and scopes, with ids instead of pointers. The database stores them, a diff
// compares them, and graph_restore rebuilds a graph from them.
#pragma once

#include "ir/graph.h"

typedef struct {
    uint32_t source;       // the id of the producer; 0 for an omitted operand
    int32_t port;          // the producer's output index, or CONTROL_PORT
    uint32_t capture;      // the id of Input.capture, or 0
    const ValueInfo *info; // as in Input
    const char *label;     // the tensor's name, or a control edge's source; for display only
} InputRecord;

// The fields are those of Value.
typedef struct {
    Name *name;
    ValueInfo info;
} OutputRecord;

// The fields are those of Node; `scope` is the id of its scope.
typedef struct {
    uint32_t id, scope;
    int64_t order;
    Name *name;
    const Op *op;
    const Attrs *attrs, *annotations;
    Bytes passthrough_fields;
    uint32_t operand_count, input_count, output_count;
    InputRecord *inputs;
    OutputRecord *outputs;
} NodeRecord;

// The fields are those of Scope; `owner` is the id of its owner.
typedef struct {
    uint32_t id;
    uint32_t owner; // 0 for the root and functions
    const ScopeInfo *info;
} ScopeRecord;

// The id of the root.
constexpr int ROOT_SCOPE_ID = 1;

// As scope_is_function.
static inline bool record_is_function(const ScopeRecord *scope) {
    return !scope->owner && scope->id != ROOT_SCOPE_ID;
}

// The records of a whole graph.
typedef struct {
    VEC(NodeRecord *) nodes;
    VEC(ScopeRecord *) scopes;
} Records;

// Return a snapshot, which shares names, attributes and types with the graph.
NodeRecord *record_from_node(Arena *arena, const Node *node);
ScopeRecord *record_from_scope(Arena *arena, const Scope *scope);

// Compare everything but the records' own ids. The records may belong to different graphs.
bool node_records_equal(const NodeRecord *a, const NodeRecord *b);
bool scope_records_equal(const ScopeRecord *a, const ScopeRecord *b);
// Compares all fields. nullptr equals an empty ValueInfo.
bool value_info_equal(const ValueInfo *a, const ValueInfo *b);

// Fills an empty graph. The records must be sorted by id, with names and operators that are interned in
// `graph`.
[[nodiscard]] bool graph_restore(Graph *graph, const Records *records, Error *error);
// The two phases of graph_restore for one node. The first creates or updates the node; the second requires
// that it has no inputs. They return false if the record refers to a missing scope, node or port.
[[nodiscard]] bool record_restore_node(Graph *graph, const NodeRecord *record);
[[nodiscard]] bool record_restore_edges(Graph *graph, const NodeRecord *record);
// Sets the ids of the next node and scope, which must exceed all ids in use.
void graph_reserve_ids(Graph *graph, uint32_t next_node, uint32_t next_scope);

// As node_get_label.
const char *record_get_label(const NodeRecord *node);
// Returns whether `node`, which may be nullptr, has the edge that is input `index` of `other`.
bool record_has_edge(const NodeRecord *node, const NodeRecord *other, uint32_t index);
