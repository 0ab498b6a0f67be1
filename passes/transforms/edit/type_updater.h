// Keeps declared types valid through an edit, by incremental type inference.
//
// The graph is analysed once, before the first change that may alter a type. type_updater_finish() analyses
// the changed nodes again, and then their users for as long as a result differs. A type that may be stale is
// replaced by the inferred type, which may be less precise.
#pragma once

#include "analysis/analysis.h"
#include "manager/pass.h"

typedef struct {
    PassRun *run;           // the run of the pass
    Analysis *analysis;     // nullptr as long as no type can have changed
    int traversal_count;    // the graph traversals that type_preserving.c has made
    bool in_function;       // whether a function was changed
    HashMap invalidated;    // changed nodes, their enclosing nodes, and functions whose types were cleared
    HashMap substitutes;    // from a tensor to the abstract values of the tensors that it replaces
    HashMap declared;       // tensors whose type the user gave
    HashMap mismatched;     // nodes whose operands were incompatible before the edit
    HashMap required;       // from the ValueInfo of an output that needs a type to the step that added it
    HashMap changes;        // from a tensor to its TypeChange
    HashMap causes;         // from a node to the latest step that changed it or its operands
    VEC(bool) needs_update; // by node id: the node has a cause, or uses a tensor that has changed
    uint32_t first_unanalysed_id; // nodes from this id on are newer than the analysis
} TypeUpdater;

// Returns an updater that has not analysed the graph yet.
TypeUpdater type_updater_new(PassRun *run);
// Records `step` as the latest step that affected `node`, and schedules the node for an update.
void type_updater_set_cause(TypeUpdater *updater, const Node *node, json_t *step);
// Returns the latest step that affected `node`, or nullptr.
json_t *type_updater_get_cause(const TypeUpdater *updater, const Node *node);
// Call it before `step` changes `node`. The first call analyses the graph, which must have no cycle.
void type_updater_invalidate_node(TypeUpdater *updater, Node *node, json_t *step);
// Records that an invalidated node now uses `value` instead of `old`, which may be nullptr.
void type_updater_record_substitution(TypeUpdater *updater, const Value *old, const Value *value);
// Records that the user declared the type of `value`, so that it is not overwritten.
void type_updater_record_declaration(TypeUpdater *updater, const Value *value);
// Requires that a type can be inferred for `output`, which `step` added.
void type_updater_require_type(TypeUpdater *updater, const ValueInfo *output, json_t *step);
// Updates the declared types. Fails, and sets `step` to the responsible step, if operands have become
// incompatible or an output has no type.
[[nodiscard]] bool type_updater_finish(TypeUpdater *updater, json_t **step);

// Internal to the type_updater*.c files.

// Sets the declared type of `value` to `type`, which may be nullptr.
void type_updater_declare_type(Value *value, const Type *type);
// Erases the inferable parts of the declared types in the bodies and callees of `outer`, transitively.
void type_updater_clear_nested_types(TypeUpdater *updater, const Node *outer);
// Updates the declared types in the bodies of `owner` from the analysis.
void type_updater_record_nested_types(TypeUpdater *updater, const Node *owner);
