// edit: applies a user's steps in order, and then updates the declared types that they invalidated. A step's
// cost is proportional to what it changes. If any step may change a type, the edit also analyses the graph
// once.
#include "base/suggest.h"
#include "transforms/edit/editor.h"

static constexpr int MAX_STEPS = 100000;

// One value of a step's field "do".
typedef struct {
    const char *name;
    EditStep *apply;
    size_t required_count;     // how many of the fields after "do" are required
    const char *const *fields; // the allowed fields, starting with "do"
} StepKind;

static const StepKind step_kinds[] = {
    {"add", edit_add_nodes, 1, STRINGS("do", "nodes", "beside")},
    {"remove", edit_remove_nodes, 1, STRINGS("do", "select")},
    {"bypass", edit_bypass_nodes, 1, STRINGS("do", "select", "input")},
    {"replace", edit_replace_nodes, 2, STRINGS("do", "select", "nodes")},
    {"rewire", edit_rewire_inputs, 1, STRINGS("do", "to", "from", "select", "input")},
    {"set_attr", edit_set_attrs, 1, STRINGS("do", "select", "attrs", "marks")},
    {"delete_attr", edit_delete_attrs, 1, STRINGS("do", "select", "attrs", "marks")},
    {"set_weight", edit_set_weight, 2, STRINGS("do", "select", "value")},
    {"rename", edit_rename_node_or_tensor, 1, STRINGS("do", "to", "select", "tensor")},
    {"add_input", edit_add_input, 1, STRINGS("do", "input")},
    {"drop_input", edit_drop_input, 1, STRINGS("do", "input")},
    {"add_output", edit_add_output, 1, STRINGS("do", "output")},
    {"drop_output", edit_drop_output, 1, STRINGS("do", "output")},
    {"add_control", edit_add_control_edges, 2, STRINGS("do", "select", "after")},
    {"drop_control", edit_drop_control_edges, 2, STRINGS("do", "select", "after")},
    {"import", edit_import_domain, 2, STRINGS("do", "domain", "version")},
};

static bool find_step_kind(const json_t *step, const StepKind **kind, Error *error) {
    const char *names[COUNT_OF(step_kinds) + 1] = {nullptr}, *name = "";
    size_t index;
    if (!json_is_object(step)) return fail(error, ERROR_INVALID, "a step must be an object with \"do\"");
    for (size_t i = 0; i < COUNT_OF(step_kinds); i++) names[i] = step_kinds[i].name;
    TRY(json_require_field(step, "do", error) && json_read_string_field(step, "do", &name, error));
    TRY(suggestion_find_name(name, names, "step", &index, error) || fail_with_context(error, "\"do\""));
    *kind = &step_kinds[index];
    return true;
}

static bool check_step(const json_t *step, Error *error) {
    const StepKind *kind;
    TRY(find_step_kind(step, &kind, error) && json_check_keys(step, kind->fields, error));
    for (size_t i = 1; i <= kind->required_count; i++) TRY(json_require_field(step, kind->fields[i], error));
    return true;
}

static bool fail_in_step(const json_t *steps, const json_t *step, Error *error) {
    const StepKind *kind;
    size_t index = 0;
    while (json_array_get(steps, index) != step) index++;
    return find_step_kind(step, &kind, &(Error){})
               ? fail_with_context(error, "steps[%zu] (%s)", index, kind->name)
               : fail_with_context(error, "steps[%zu]", index);
}

static bool check_edit_params(const json_t *params, [[maybe_unused]] Arena *arena, Error *error) {
    const json_t *steps = json_get_field(params, "steps"), *step;
    size_t i;
    if (!json_array_size(steps) || json_array_size(steps) > MAX_STEPS)
        return fail(error, ERROR_INVALID, "\"steps\" must list from 1 to %d steps, not %zu", MAX_STEPS,
                    json_array_size(steps));
    json_array_foreach(steps, i, step) TRY(check_step(step, error) || fail_in_step(steps, step, error));
    return true;
}

static bool apply_step(Editor *editor) {
    const StepKind *kind;
    TRY(find_step_kind(editor->step, &kind, editor->error));
    edit_log_set_rule(editor->graph, kind->name, false);
    return editor_read_nodes(editor, "select", &editor->selected) && kind->apply(editor);
}

static bool run_edit(PassRun *run) {
    Editor editor = {.run = run,
                     .graph = run->graph,
                     .error = run->error,
                     .rewriter = rewriter_new(run),
                     .type_updater = type_updater_new(run),
                     .first_new_id = (uint32_t)run->graph->nodes.count,
                     .scratch = arena_new_child(run->arena)};
    const json_t *steps = json_get_field(run->params, "steps");
    size_t i;
    json_array_foreach(steps, i, editor.step) {
        cancellation_check();
        TRY(apply_step(&editor) || fail_in_step(steps, editor.step, run->error));
        arena_clear(editor.scratch);
    }
    editor_restore_output_order(&editor);
    editor_renumber_inputs(&editor);
    TRY(editor_verify_structure(&editor, editor.type_updater.analysis) ||
        fail_in_step(steps, editor.step, run->error));
    edit_log_set_rule(run->graph, "infer-shapes", true);
    pass_set_stat(run, "steps", (int64_t)json_array_size(steps));
    return type_updater_finish(&editor.type_updater, &editor.step) ||
           fail_in_step(steps, editor.step, run->error);
}

const Pass edit_pass = {
    .name = "edit",
    .summary =
        "Applies a list of changes to nodes, edges, weights, inputs and outputs, together or not at all.",
    .params = (const Param[]){{.name = "steps",
                               .kind = PARAM_LIST,
                               .summary = "Objects whose field `do` names the change.",
                               .required = true},
                              {}},
    .run = run_edit,
    .accepts_plans = true,
    .check_params = check_edit_params,
    .can_undo_failure = true,
    .is_incremental = true,
    .analyses = ANALYSIS_SHAPES};
