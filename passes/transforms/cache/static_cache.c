// static-cache: gives a decoder's growing KV caches a fixed capacity, and adds an input with the number of
// tokens in them, so that one graph of static shapes serves every step. padder.h describes the method.
// Linear.
#include "analysis/analysis.h"
#include "ir/order.h"
#include "ir/verify.h"
#include "rewrite/declared_types.h"
#include "rewrite/inline.h"
#include "transforms/cache/padder.h"
#include "transforms/simplify/rules.h"

#include <fnmatch.h>
#include <inttypes.h>

constexpr int64_t FIRST_SUPPORTED_OPSET = 13;

// An input with one axis that grows from step to step.
typedef struct {
    Node *input;
    int axis;
    const Node *concat; // appends the new tokens to a cache; nullptr for a mask
} GrowingInput;
typedef VEC(GrowingInput) GrowingInputs;

// Returns the Concat that appends to `input` along `axis` and whose result is an output of the graph, or
// nullptr.
static const Node *find_appending_concat(const Node *input, int axis) {
    int rank = input->outputs->info.type->rank, concat_axis;
    EACH_USE (use, input->outputs) {
        const Node *user = use->user;
        if (node_get_opcode(user) == OP_Concat && user->operand_count == 2 && !input_get_index(use) &&
            op_normalize_axis(attrs_get_int(user->attrs, "axis", 0), rank, &concat_axis) &&
            concat_axis == axis && value_is_output(user->outputs))
            return user;
    }
    return nullptr;
}

static bool is_mask(const PassRun *run, const char *name) {
    const json_t *patterns = json_get_field(run->params, "masks");
    for (size_t i = 0; i < json_array_size(patterns); i++) {
        const char *pattern = json_get_string(json_array_get(patterns, i));
        if (pattern && (string_equal(pattern, name) || !fnmatch(pattern, name, 0))) return true;
    }
    return false;
}

static bool classify_input(PassRun *run, Node *input, GrowingInputs *growing) {
    const Type *type = input->outputs->info.type;
    const char *name = input->outputs->name->string;
    if (!type || type->kind != TYPE_TENSOR || type->rank < 0)
        return fail(run->error, ERROR_UNPROCESSABLE, "input \"%.200s\" is not a tensor of known rank", name);
    bool has_growing_axis = false;
    for (int axis = 0; axis < type->rank; axis++) {
        if (type->dims[axis].has_size && type->dims[axis].size >= 0) continue;
        const Node *concat = find_appending_concat(input, axis);
        if (has_growing_axis || (!concat && !(axis == type->rank - 1 && is_mask(run, name))))
            return fail(
                run->error, ERROR_UNPROCESSABLE,
                "axis %d of input \"%.200s\" is dynamic, but is neither the last axis of one of \"masks\" "
                "nor "
                "extended by a Concat into an output; pin it with set-shape, or, if an attention operator "
                "appends to it, decompose that with legalize",
                axis, name);
        has_growing_axis = true;
        PUSH(run->arena, *growing, (GrowingInput){.input = input, .axis = axis, .concat = concat});
    }
    return true;
}

// Analyses the graph with `position` tokens in each cache, and `step_size` more in each mask.
static void analyse_at_position(Padder *padder, GrowingInputs growing, int64_t step_size) {
    PassRun *run = padder->run;
    Analysis *analysis = padder->analysis = pass_begin_analysis(run, run->arena);
    Atom *symbol = sym_get_atom(sym_make_symbol(analysis->symbols, nullptr, 1));
    symbol->upper_bound = (double)padder->max_position;
    padder->symbol = symbol;
    Nodes sorted = scope_get_sorted_nodes(run->graph->root, run->arena);
    EACH (node, sorted)
        if (node_get_opcode(*node) == OP_Data) analysis_infer_node(analysis, *node);
    EACH (entry, growing)
        abstract_value_get(entry->input->outputs)->dims[entry->axis] =
            sym_scale(analysis->symbols, symbol->expr, 1, entry->concat ? 0 : step_size);
    EACH (node, sorted)
        if (node_get_opcode(*node) != OP_Data) analysis_infer_node(analysis, *node);
}

// Finds the number of tokens that a step appends, which must be the same for every cache.
static bool find_step_size(PassRun *run, GrowingInputs growing, int64_t *step_size) {
    // A mask's length does not decide the step size, but a wrong one could obscure it.
    GrowingInputs caches = {};
    EACH (entry, growing)
        if (entry->concat) PUSH(run->arena, caches, *entry);
    if (!caches.count)
        return fail(run->error, ERROR_UNPROCESSABLE,
                    "the graph has no growing cache: no input with a dynamic axis is extended by a Concat "
                    "into an output");
    analyse_at_position(&(Padder){.run = run, .max_position = INT32_MAX}, caches, 0);
    *step_size = 0;
    EACH (cache, caches) {
        const Expr *size =
            abstract_value_get_dim(abstract_value_get(node_get_operand(cache->concat, 1)), cache->axis);
        if (sym_is_constant(size) && size->constant > 0 && (!*step_size || size->constant == *step_size)) {
            *step_size = size->constant;
            continue;
        }
        error_set(run->error, ERROR_UNPROCESSABLE,
                  "the number of tokens that are appended to \"%.200s\" is not static, or differs from the "
                  "other caches'",
                  cache->input->outputs->name->string);
        return fail_at_node(cache->concat, run->error);
    }
    return true;
}

static bool add_position_input(Padder *padder, Nodes inputs) {
    PassRun *run = padder->run;
    const char *string = json_get_string(json_get_field(run->params, "position"));
    Name *name = graph_intern_name(run->graph, bytes_from_string(string));
    if (!*string || name->tensor_count || name->node_count)
        return fail(run->error, ERROR_UNPROCESSABLE,
                    "parameter \"position\": the name \"%.200s\" is empty or in use", string);
    int64_t index = attrs_get_int(LAST(inputs)->attrs, "index", 0) + 1;
    padder->position = scope_add_input(run->graph->root, name, (size_t)index)->outputs;
    value_set_type(padder->position, type_from_sizes(run->graph->arena, DT_INT64, 0, nullptr));
    return true;
}

// A cache input has room for a step more than its padded size, so its users get a Slice of it.
static void pin_input(Padder *padder, const GrowingInput *entry, int64_t capacity) {
    Value *input = entry->input->outputs;
    Type *type = declared_types_clone(padder->run->graph, input->info.type, input->info.type->rank);
    ((Dim *)type->dims)[entry->axis] = (Dim){.has_size = true, .size = capacity};
    value_set_type(input, type);
    if (!entry->concat) return;
    padder->node = entry->input;
    Value *starts = padder_emit_ints(padder, (int64_t[]){0}, 1),
          *ends = padder_emit_ints(padder, &padder->max_position, 1);
    Value *padded = PADDER_EMIT(padder, OP_Slice, nullptr, starts, ends,
                                padder_emit_ints(padder, (int64_t[]){entry->axis}, 1));
    value_replace_uses(input, padded);
    node_set_operand(padded->node, 0, input);
    padded->pass_data = input->pass_data;
    hash_map_get_or_add(&padder->full_caches, HASH_KEY(padded))->value = input;
}

static bool record_static_types(PassRun *run) {
    edit_log_set_rule(run->graph, "infer-shapes", true);
    Nodes nodes = scope_get_sorted_nodes(run->graph->root, run->arena);
    EACH (node, nodes) declared_types_clear_node(run->graph, *node);
    Analysis *analysis = pass_begin_analysis(run, run->arena);
    analysis_infer_scope(analysis, run->graph->root);
    TRY(analysis_check_sizes(analysis, run->error));
    analysis_record_types(analysis, false);
    declared_types_record_outputs(analysis, run->graph->root);
    return true;
}

static bool prepare_graph(PassRun *run) {
    int64_t opset = scope_get_opset(run->graph->root, "");
    if (opset < FIRST_SUPPORTED_OPSET || opset > NEWEST_KNOWN_OPSET)
        return fail(run->error, ERROR_UNPROCESSABLE,
                    "the graph has opset %" PRId64 ", and opsets %" PRId64
                    " to %d are supported; run convert-opset first",
                    opset, FIRST_SUPPORTED_OPSET, NEWEST_KNOWN_OPSET);
    Rewriter rewriter = rewriter_new(run);
    edit_log_set_rule(run->graph, "inline", false);
    TRY(inline_functions(&rewriter, nullptr, nullptr, &(int64_t){}));
    // Exporters put copies, such as a Concat of one operand, around the Concat that extends a cache.
    return rewriter_run_rules_with_analysis(
        run, (const Rule *[]){&dce_rule, &eliminate_identity_rule, &no_op_rule, &concat_chain_rule, nullptr});
}

static bool run_static_cache(PassRun *run) {
    TRY(prepare_graph(run));
    Nodes inputs = scope_list_inputs(run->graph->root, run->arena);
    GrowingInputs growing = {};
    EACH (input, inputs) TRY(classify_input(run, *input, &growing));
    int64_t capacity = pass_get_integer(run, "capacity"), step_size;
    TRY(find_step_size(run, growing, &step_size));
    if (capacity <= step_size)
        return fail(run->error, ERROR_UNPROCESSABLE,
                    "parameter \"capacity\" is %" PRId64 ", and must exceed the %" PRId64
                    " tokens of one step",
                    capacity, step_size);
    Padder padder = {
        .run = run, .max_position = capacity - step_size, .full_caches = hash_map_new(run->arena)};
    analyse_at_position(&padder, growing, step_size);
    TRY(analysis_check_sizes(padder.analysis, run->error));
    Nodes sorted = scope_get_sorted_nodes(run->graph->root, run->arena);
    sorted.items = CLONE(run->arena, sorted.items, sorted.count);
    edit_log_set_rule(run->graph, "static-cache", false);
    TRY(add_position_input(&padder, inputs));
    EACH (entry, growing) pin_input(&padder, entry, capacity);
    EACH (node, sorted) {
        cancellation_check();
        TRY(padder_pad_node(&padder, *node));
    }
    pass_set_stat(run, "caches", (int64_t)padder.full_caches.count);
    pass_set_stat(run, "tokens_per_step", step_size);
    return rewriter_run_rules(run,
                              (const Rule *[]){&dce_rule, &eliminate_identity_rule, &cse_rule, nullptr}) &&
           record_static_types(run);
}

const Pass static_cache_pass = {
    .name = "static-cache",
    .summary =
        "Gives a decoder's KV caches a fixed size and adds a position input, so that all shapes are static.",
    .params =
        (const Param[]){
            {.name = "capacity",
             .kind = PARAM_INTEGER,
             .summary = "The number of tokens that a cache holds.",
             .required = true,
             .min = 2,
             .max = 1 << 24},
            {.name = "masks",
             .kind = PARAM_LIST,
             .summary = "Names or globs of the inputs whose last axis covers the cached and the new tokens.",
             .default_value = "[\"*mask*\"]"},
            {.name = "position",
             .kind = PARAM_STRING,
             .summary = "The name of the new input: the number of tokens in the caches before the step.",
             .default_value = "\"position\""},
            {}},
    .run = run_static_cache,
    .analyses = ANALYSIS_SHAPES};
