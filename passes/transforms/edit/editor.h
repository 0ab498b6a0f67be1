// The state and helpers that the steps of the pass "edit" share. edit.c sets `step` and `selected`, and calls
// one EditStep for each step.
#pragma once

#include "ir/verify.h"
#include "rewrite/constant_copies.h"
#include "rewrite/rewriter.h"
#include "transforms/edit/type_updater.h"

typedef struct {
    PassRun *run;                 // the run of the pass
    Graph *graph;                 // run->graph
    Error *error;                 // run->error
    Rewriter rewriter;            // for replacing scope outputs
    TypeUpdater type_updater;     // updates the declared types after the last step
    uint32_t first_new_id;        // nodes from this id on were added by this edit
    Scopes scopes_with_new_edges; // scopes that must be checked for cycles
    Nodes *inputs;                // the nodes that have an input index; nullptr until needed
    int64_t next_input_index;     // valid once `inputs` is set
    bool has_input_gaps;          // an input was dropped, and the later ones are not renumbered yet
    // For each output of the root, its position in the order that editor_restore_output_order() restores.
    // Empty while they are in order.
    VEC(uint32_t) output_positions;
    uint32_t next_output_position; // above every entry of `output_positions`
    HashMap copies;                // the result of constant_copies_index(); built on first use

    Arena *scratch; // cleared after each step
    json_t *step;   // the current step
    Nodes selected; // the nodes that its field "select" selects
} Editor;

// Applies `editor->step`, or fails. docs/edit.md describes each step.
typedef bool EditStep(Editor *editor);
// node_edits.c
EditStep edit_add_nodes, edit_replace_nodes;
// edge_edits.c
EditStep edit_remove_nodes, edit_bypass_nodes, edit_rewire_inputs, edit_add_control_edges,
    edit_drop_control_edges;
// field_edits.c
EditStep edit_set_attrs, edit_delete_attrs, edit_set_weight, edit_rename_node_or_tensor, edit_import_domain;
// interface_edits.c
EditStep edit_add_input, edit_drop_input, edit_add_output, edit_drop_output;

// Closes the gaps that edit_drop_input has left among the indices of the inputs.
void editor_renumber_inputs(Editor *editor);
// Undoes the reordering by which edit_drop_output takes constant time.
void editor_restore_output_order(Editor *editor);

// Resolves the selection in the step's field `key`. Errors name the field.
[[nodiscard]] bool editor_read_nodes(Editor *editor, const char *key, Nodes *nodes);
// Resolves the tensor name in the step's field `key`. `from` is as for selection_resolve_tensor().
[[nodiscard]] bool editor_read_tensor(Editor *editor, const char *key, const Scope *from, Value **tensor);
// Prefixes the error with the field `key`. Evaluates to false.
#define fail_in_field(editor, key) fail_with_context((editor)->error, "\"%s\"", key)
// Sets an ERROR_UNPROCESSABLE that names `node`. Evaluates to false.
#define fail_edit(editor, node, ...) \
    (error_set((editor)->error, ERROR_UNPROCESSABLE, __VA_ARGS__), fail_at_node(node, (editor)->error))

// Fails if a tensor (with `is_tensor`) or a node (without) is called `name`.
[[nodiscard]] bool editor_check_name_unused(Editor *editor, const char *name, bool is_tensor);
// Fails if `node` is pinned, which means that the file refers to it by name.
[[nodiscard]] bool editor_check_not_pinned(Editor *editor, const Node *node);
// Fails if `tensor` has a user whose visit id is not `removed_visit_id`. With 0, every user counts.
[[nodiscard]] bool editor_check_no_users(Editor *editor, const Value *tensor, uint32_t removed_visit_id);

// Removes `node` and the control edges that leave it.
void editor_remove_node(Node *node);

// Records that `node` has a new edge, which may have closed a cycle.
void editor_record_new_edge(Editor *editor, Node *node);
// Calls scope_ensure_capture(), and records the new edges of the enclosing nodes.
Value *editor_ensure_capture(Editor *editor, Scope *scope, Value *value);
// Checks the preconditions of an analysis that span nodes: no cycle and, with `verifies_kernels`, well-formed
// kernels.
[[nodiscard]] bool editor_verify_structure(Editor *editor, bool verifies_kernels);
// Call it before a change that may alter the output types of `node`. Fails if editor_verify_structure() does.
[[nodiscard]] bool editor_invalidate_types(Editor *editor, Node *node);
