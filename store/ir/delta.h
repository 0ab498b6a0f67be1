// The difference between two states of a graph, and the edit log that computes it.
//
// Call edit_log_open, edit the graph, and call edit_log_close. The delta has only the nodes that differ, so
// it omits a reverted edit and a node that was both created and removed. The cost is proportional to the
// number of edited nodes.
#pragma once

#include "ir/record.h"

#include <assert.h>

typedef struct {
    const NodeRecord *before, *after; // nullptr for an added or a removed node
    const Node *node;                 // the edited node; only in a delta from an edit log
    const char *rule;                 // the rule that made the change; may be nullptr
    VEC(uint32_t) origins;            // the ids of the nodes of the earlier state from which the node derives
} NodeChange;

typedef struct {
    const ScopeRecord *before, *after; // nullptr for an added or a removed scope
} ScopeChange;

// Both lists are sorted by id.
typedef struct {
    VEC(NodeChange) nodes;
    VEC(ScopeChange) scopes;
} Delta;

// Returns whether the two states are equal.
static inline bool delta_is_empty(const Delta *delta) {
    return !delta->nodes.count && !delta->scopes.count;
}

// Returns `change->after`, or for a removed node `change->before`.
static inline const NodeRecord *change_get_latest_record(const NodeChange *change) {
    assert(change->before || change->after);
    return change->after ? change->after : change->before;
}

// Returns the change of the node `id`, or nullptr if the node is unchanged.
const NodeChange *delta_find_node(const Delta *delta, uint32_t id);

// Returns "added", "removed" or "changed" for a pair of node or scope records.
const char *change_get_kind_name(const void *before, const void *after);

// Append a change unless the records are equal. The first returns the new entry, or nullptr.
NodeChange *delta_add_node(Arena *arena, Delta *delta, const NodeRecord *before, const NodeRecord *after);
void delta_add_scope(Arena *arena, Delta *delta, const ScopeRecord *before, const ScopeRecord *after);
// Compares the nodes and scopes that have the same id. `before` may be nullptr.
Delta delta_compute(Arena *arena, const Graph *before, Graph *after);

// Starts recording the edits of `graph`. The log and its delta are allocated in `arena`.
void edit_log_open(Graph *graph, Arena *arena);
// Stops recording, and returns the net effect of the edits.
Delta edit_log_close(Graph *graph);
// Returns whether the open log has any entry, even one without a net effect.
bool edit_log_has_edits(const Graph *graph);
// Attributes the following edits to `rule`; if `is_minor`, only those of nodes that no other rule edits.
void edit_log_set_rule(Graph *graph, const char *rule, bool is_minor);
// Records that `node` replaces `origin` or is derived from it.
void edit_log_add_origin(Node *node, Node *origin);

// Reverts the delta of the graph's latest log. Returns false if the delta adds, removes or moves a scope, or
// an edge refers to a removed node; the graph must then be discarded.
[[nodiscard]] bool delta_undo(Graph *graph, const Delta *delta);

// Fills the empty graph `before` with the state that `graph` had before `delta`, its latest change. The two
// share attributes, types and weights.
[[nodiscard]] bool delta_restore_before(const Graph *graph, const Delta *delta, Graph *before, Error *error);

// Only for the implementation of edit.h, which calls these before it modifies a node or scope.
void edit_log_record_node(Node *node);
void edit_log_record_new_node(Node *node);
void edit_log_record_removal(Node *node);
void edit_log_record_scope(Scope *scope, bool is_new);
