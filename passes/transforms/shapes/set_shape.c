// set-shape: makes sizes of the graph's inputs static or symbolic, rewrites the constants that hold an old
// size, and infers every other type again, including those of the outputs. The cost is linear.
#include "base/json_write.h"
#include "base/suggest.h"
#include "ir/order.h"
#include "manager/pass.h"
#include "rewrite/declared_types.h"
#include "rewrite/failing_nodes.h"
#include "transforms/shapes/redeclare.h"
#include "transforms/shapes/size_change.h"
#include "transforms/simplify/rules.h"

#include <fnmatch.h>

static bool read_size(PassRun *run, const json_t *value, Dim *dim) {
    *dim = (Dim){.passthrough_fields = dim->passthrough_fields};
    dim->has_size = json_to_integer(value, &dim->size);
    if (json_get_string(value) && *json_get_string(value))
        dim->symbol = graph_intern_string(run->graph, json_get_bytes(value));
    if (dim->has_size ? dim->size >= 0 && dim->size <= INT32_MAX : dim->symbol || json_is_null(value))
        return true;
    return fail(run->error, ERROR_INVALID,
                "a size must be a number from 0 to 2147483647, a symbol or null, not %.200s",
                json_serialize_compact(run->arena, value));
}

static bool set_input_shape(PassRun *run, Node *input, const json_t *shape) {
    const Type *old_type = input->outputs->info.type;
    int rank = (int)MIN(json_array_size(shape), MAX_RANK + 1);
    if (!old_type || old_type->kind != TYPE_TENSOR)
        return fail(run->error, ERROR_UNPROCESSABLE, "the declared type is not a tensor type");
    if (!json_is_array(shape) || rank > MAX_RANK)
        return fail(run->error, ERROR_INVALID, "the shape must be an array of at most %d sizes, not %.200s",
                    MAX_RANK, json_serialize_compact(run->arena, shape));
    if (old_type->rank >= 0 && old_type->rank != rank)
        return fail(run->error, ERROR_UNPROCESSABLE, "the tensor has %d axes, but the new shape has %d",
                    old_type->rank, rank);
    Type *type = declared_types_clone(run->graph, old_type, rank);
    for (int i = 0; i < rank; i++)
        TRY(read_size(run, json_array_get(shape, (size_t)i), (Dim *)&type->dims[i]));
    value_set_type(input->outputs, type);
    return true;
}

// Sets the shape of the inputs that `key` selects: with `as_glob` as a pattern, and otherwise as a name.
static bool set_selected_shapes(PassRun *run, Nodes inputs, const char *key, bool as_glob,
                                const json_t *shape) {
    bool is_found = false;
    EACH (input, inputs) {
        const char *name = (*input)->outputs->name->string;
        if (as_glob ? fnmatch(key, name, 0) != 0 : !string_equal(key, name)) continue;
        TRY(set_input_shape(run, *input, shape) || fail_with_context(run->error, "input \"%.200s\"", name));
        is_found = true;
    }
    if (is_found) return true;
    if (as_glob) return fail(run->error, ERROR_INVALID, "no input matches \"%.200s\"", key);
    Suggestion suggestion = {.input = key};
    EACH (input, inputs) suggestion_add_candidate(&suggestion, (*input)->outputs->name->string);
    return fail_unknown(&suggestion, "input", run->error);
}

// Applies either the entries of `shapes` that are globs, or those that are names.
static bool set_input_shapes(PassRun *run, Nodes inputs, const json_t *shapes, bool applies_globs) {
    for (const char **key = json_get_sorted_keys(run->arena, shapes); *key; key++) {
        cancellation_check();
        const Name *name = graph_find_name(run->graph, *key);
        bool is_glob = strpbrk(*key, "*?[") && !(name && name->tensor_count);
        if (is_glob == applies_globs)
            TRY(set_selected_shapes(run, inputs, *key, is_glob, json_object_get(shapes, *key)));
    }
    return true;
}

// `old_types` holds the inputs' original types, so that two symbols can be swapped.
static bool replace_symbol(PassRun *run, Nodes inputs, const Type *const *old_types, const char *symbol,
                           const json_t *size) {
    Suggestion suggestion = {.input = symbol};
    bool is_found = false;
    for (size_t input_index = 0; input_index < inputs.count; input_index++) {
        Value *value = inputs.items[input_index]->outputs;
        for (int i = 0; old_types[input_index] && i < old_types[input_index]->rank; i++) {
            if (old_types[input_index]->dims[i].symbol)
                suggestion_add_candidate(&suggestion, old_types[input_index]->dims[i].symbol);
            if (!string_equal(old_types[input_index]->dims[i].symbol, symbol)) continue;
            Type *type = declared_types_clone(run->graph, value->info.type, old_types[input_index]->rank);
            TRY(read_size(run, size, (Dim *)&type->dims[i]) ||
                fail_with_context(run->error, "symbol \"%.200s\"", symbol));
            value_set_type(value, type);
            is_found = true;
        }
    }
    return is_found || fail_unknown(&suggestion, "symbol", run->error);
}

static bool adapt_graph(PassRun *run, Nodes inputs, const Type *const *old_types) {
    SizeChange change = {.run = run,
                         .inputs = inputs,
                         .old_types = old_types,
                         .is_affected = redeclare_find_affected_nodes(run, inputs, old_types),
                         .affected_id_count = run->graph->nodes.count};
    if (change.is_affected) size_change_record_old_sizes(&change);
    edit_log_set_rule(run->graph, "infer-shapes", true);
    redeclare_sizes(run, inputs, old_types, change.is_affected);
    edit_log_set_rule(run->graph, "set-shape", false);
    return !change.is_affected || size_change_rewrite_graph(&change);
}

static Analysis *analyse_graph(PassRun *run) {
    Analysis *analysis = pass_begin_analysis(run, run->arena);
    analysis_infer_scope(analysis, run->graph->root);
    return analysis;
}

// ONNX Runtime rejects a model in which its inference finds a failing node, even in a branch that is not
// taken. So the branches with a constant condition are inlined, and the other failing nodes get operands of
// unknown shape. Returns an analysis of the result.
static Analysis *remove_conditional_failures(PassRun *run) {
    rewriter_run_rules_with_analysis(run, (const Rule *const[]){&constant_if_rule, nullptr});
    Rewriter rewriter = rewriter_new(run);
    rewriter.analysis = analyse_graph(run);
    bool is_changed = failing_nodes_hide_shapes(&rewriter);
    edit_log_set_rule(run->graph, "infer-shapes", true);
    return is_changed ? analyse_graph(run) : rewriter.analysis;
}

static bool reinfer_types(PassRun *run) {
    Graph *graph = run->graph;
    Analysis *analysis = analyse_graph(run);
    TRY(analysis_check_kernel_types(analysis->unproven_kernel, run->error) ||
        fail_with_context(run->error, "set shapes before fusing"));
    TRY(analysis_check_sizes(analysis, run->error));
    if (analysis->conditional_mismatch.node) analysis = remove_conditional_failures(run);
    analysis_record_types(analysis, false);
    Scopes scopes = scope_list_subtree(graph->root, run->arena);
    EACH (scope, scopes) declared_types_record_outputs(analysis, *scope);
    return true;
}

static bool run_set_shape(PassRun *run) {
    const json_t *shapes = json_get_field(run->params, "inputs"),
                 *sizes = json_get_field(run->params, "symbols");
    if (!json_object_size(shapes) && !json_object_size(sizes))
        return fail(run->error, ERROR_INVALID, "parameter \"inputs\" or \"symbols\" must have an entry");
    Nodes inputs = scope_list_inputs(run->graph->root, run->arena);
    const Type **old_types = NEW_ARRAY(run->arena, const Type *, inputs.count);
    for (size_t i = 0; i < inputs.count; i++) old_types[i] = inputs.items[i]->outputs->info.type;
    edit_log_set_rule(run->graph, "set-shape", false);
    for (const char **key = json_get_sorted_keys(run->arena, sizes); *key; key++)
        TRY(replace_symbol(run, inputs, old_types, *key, json_object_get(sizes, *key)));
    // A name overrides a glob.
    TRY(set_input_shapes(run, inputs, shapes, true) && set_input_shapes(run, inputs, shapes, false));
    EACH (input, inputs) TRY(declared_types_check_default(*input, run->error));
    if (!edit_log_has_edits(run->graph)) return true;
    TRY(adapt_graph(run, inputs, old_types));
    edit_log_set_rule(run->graph, "infer-shapes", true);
    return reinfer_types(run);
}

const Pass set_shape_pass = {
    .name = "set-shape",
    .summary = "Makes input sizes static or symbolic, and infers every other shape again.",
    .params =
        (const Param[]){
            {.name = "inputs",
             .kind = PARAM_OBJECT,
             .summary = "For each input name or glob, its shape: numbers, symbols, or null for unknown."},
            {.name = "symbols",
             .kind = PARAM_OBJECT,
             .summary = "For each symbol to replace in all inputs, a number, another symbol or null."},
            {}},
    .run = run_set_shape,
    .analyses = ANALYSIS_SHAPES};
