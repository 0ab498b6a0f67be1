// Chooses between batch and height sharding, and the tiled axis of each input. Every choice is correct, since
// a replicated tensor is sliced where a node needs a shard; the choice affects only how the work divides.
#include "base/suggest.h"
#include "ir/order.h"
#include "transforms/shard/sharder.h"

#include <inttypes.h>
#include <strings.h>

// A graph input that may be tiled.
typedef struct {
    Value *tensor;                       // the output of the Data node
    const AbstractValue *abstract_value; // of `tensor`
    AxisRoles roles;                     // its batch and height axes
    bool is_batch_assumed;               // the batch axis is 0 only by default
    bool is_explicit;                    // parameter "axes" names the input
    int axis;                            // the tiled axis, or AXIS_REPLICATED
} Candidate;
typedef VEC(Candidate) Candidates;

static const char *get_declared_name(const Expr *size) {
    const Atom *atom = sym_get_atom(size);
    return !atom ? nullptr : atom->declared_name ? atom->declared_name : atom->name;
}

// Sizes with the same name need not be equal, but they have the same role.
static bool has_same_name(const Expr *a, const Expr *b) {
    return a == b || (get_declared_name(a) && string_equal(get_declared_name(a), get_declared_name(b)));
}

static bool matches_size_name(const Expr *size, const char *substring, const char *letter) {
    const char *name = get_declared_name(size);
    return name && (strcasestr(name, substring) || !strcasecmp(name, letter));
}

static bool has_batch_name(const Expr *size) {
    return matches_size_name(size, "batch", "N") || matches_size_name(size, "batch", "B");
}

// Returns whether the graph input `tensor` is a weight, as in a training step.
static bool is_weight_input(const Value *tensor) {
    bool is_weight_operand = false;
    EACH_USE (use, tensor) {
        bool is_compute_bound = op_has_trait(use->user, TRAIT_COMPUTE_BOUND);
        MATCH(!is_compute_bound || input_get_index(use) > 0);
        is_weight_operand |=
            shard_is_optimiser(use->user) ||
            (is_compute_bound && sym_is_constant(abstract_value_get_dim(abstract_value_get(tensor), 0)));
    }
    return is_weight_operand;
}

static Candidate make_candidate(Value *tensor, const HashMap *inferred_roles) {
    const AbstractValue *abstract_value = abstract_value_get(tensor);
    const AxisRoles *inferred = hash_map_get(inferred_roles, HASH_KEY(tensor));
    Candidate input = {.tensor = tensor,
                       .abstract_value = abstract_value,
                       .roles = {AXIS_REPLICATED, AXIS_REPLICATED},
                       .axis = AXIS_REPLICATED};
    AxisRoles *roles = &input.roles;
    if (abstract_value->rank < 1 || attrs_find(tensor->node->attrs, "default") || is_weight_input(tensor))
        return input;
    if (shard_find_layout_axis(&tensor->info, abstract_value->rank, 'N', &roles->batch) &&
        shard_find_layout_axis(&tensor->info, abstract_value->rank, 'H', &roles->height))
        return input;
    if (inferred && inferred->batch < abstract_value->rank && inferred->height < abstract_value->rank)
        *roles = *inferred;
    for (int axis = abstract_value->rank; axis--;) {
        if (has_batch_name(abstract_value->dims[axis])) roles->batch = axis;
        if (roles->height == AXIS_REPLICATED && matches_size_name(abstract_value->dims[axis], "height", "H"))
            roles->height = axis;
    }
    input.is_batch_assumed = roles->batch == AXIS_REPLICATED;
    if (input.is_batch_assumed) roles->batch = 0;
    return input;
}

static const Expr *get_axis_size(const Candidate *input, int axis) {
    return axis == AXIS_REPLICATED ? nullptr : input->abstract_value->dims[axis];
}

// If the batch is symbolic, an input has it under the same symbol, under an anonymous one, or not at all.
static void refine_batch_axes(Candidates inputs) {
    const Expr *batch = nullptr;
    for (int is_assumed = 0; is_assumed < 2; is_assumed++) {
        EACH (input, inputs) {
            const Expr *size = get_axis_size(input, input->roles.batch);
            if (!batch && input->is_batch_assumed == is_assumed && size && !sym_is_constant(size))
                batch = size;
        }
    }
    EACH (input, inputs) {
        if (!batch || !input->is_batch_assumed) continue;
        const Expr *first_size = input->abstract_value->dims[0];
        if (sym_is_constant(first_size) || (has_batch_name(batch) && !first_size->has_anonymous_symbol))
            input->roles.batch = AXIS_REPLICATED;
        for (int axis = input->abstract_value->rank; axis--;)
            if (has_same_name(input->abstract_value->dims[axis], batch)) input->roles.batch = axis;
    }
}

bool shard_read_axis(const json_t *axis_json, int rank, int *axis, Error *error) {
    int64_t number;
    *axis = AXIS_REPLICATED;
    if (json_is_null(axis_json)) return true;
    if (!json_to_integer(axis_json, &number))
        return fail(error, ERROR_INVALID, "the axis must be an integer or null");
    if (rank < 0)
        return fail(error, ERROR_UNPROCESSABLE,
                    "axis %" PRId64 " cannot be sharded, since the rank is unknown", number);
    return op_normalize_axis(number, rank, axis) ||
           fail(error, ERROR_INVALID, "axis %" PRId64 " is out of range for rank %d", number, rank);
}

static bool read_axes_param(const Sharder *sharder, Candidates inputs) {
    const json_t *axes = json_get_field(sharder->run->params, "axes");
    Error *error = sharder->run->error;
    HashMap by_name = hash_map_new(sharder->run->arena);
    EACH (input, inputs)
        hash_map_get_or_add(&by_name, bytes_from_string(input->tensor->name->string))->value = input;
    for (const char **name = json_get_sorted_keys(sharder->run->arena, axes); *name; name++) {
        Candidate *named = hash_map_get(&by_name, bytes_from_string(*name));
        if (!named) {
            Suggestion suggestion = {.input = *name};
            EACH (input, inputs) suggestion_add_candidate(&suggestion, input->tensor->name->string);
            return fail_unknown(&suggestion, "input", error);
        }
        named->is_explicit = true;
        TRY(shard_read_axis(json_object_get(axes, *name), named->abstract_value->rank, &named->axis, error) ||
            fail_with_context(error, "input \"%.200s\"", *name));
    }
    return true;
}

// A graph without a height axis is sharded by batch even if the device count does not divide the batch.
static bool prefers_height(const Sharder *sharder, Candidates inputs) {
    bool has_height = false;
    EACH (input, inputs)
        if (input->axis != AXIS_REPLICATED) return input->axis == input->roles.height;
    EACH (input, inputs) {
        const Expr *batch = get_axis_size(input, input->roles.batch);
        if (input->is_explicit) continue;
        MATCH(!batch || (sym_is_constant(batch) && batch->constant % sharder->device_count));
        has_height |= input->roles.height != AXIS_REPLICATED;
    }
    return has_height;
}

static int choose_tiled_axis(const Sharder *sharder, const Candidate *input) {
    return input->is_explicit           ? input->axis
           : sharder->is_height_sharded ? input->roles.height
                                        : input->roles.batch;
}

static bool fail_axis_too_small(const Sharder *sharder, const Candidate *input) {
    return fail(sharder->run->error, ERROR_UNPROCESSABLE,
                "input \"%.200s\" has the size %" PRId64
                " on axis %d, which cannot be sharded across %" PRId64 " devices",
                input->tensor->name->string, get_axis_size(input, input->axis)->constant, input->axis,
                sharder->device_count);
}

// The first input, and those in parameter "axes", must be large enough. A later input that is too small stays
// replicated, as does one of size 1, which is broadcast.
static bool choose_axes(Sharder *sharder, Candidates inputs) {
    const Candidate *broadcast = nullptr;
    bool has_tiled_input = false;
    EACH (input, inputs) has_tiled_input |= input->axis != AXIS_REPLICATED;
    EACH (input, inputs) {
        input->axis = choose_tiled_axis(sharder, input);
        const Expr *size = get_axis_size(input, input->axis);
        if (!size) continue;
        if (sharder_is_shardable_size(sharder, size))
            has_tiled_input = true;
        else if (input->is_explicit || (!has_tiled_input && !sym_equals_constant(size, 1)))
            return fail_axis_too_small(sharder, input);
        else if (!broadcast)
            broadcast = input;
    }
    if (has_tiled_input) return true;
    if (broadcast) return fail_axis_too_small(sharder, broadcast);
    return fail(sharder->run->error, ERROR_UNPROCESSABLE,
                "the graph cannot be sharded: no input has a %s axis; specify one in parameter \"axes\"",
                sharder->is_height_sharded ? "height" : "batch");
}

static void set_preferred_spec(Sharder *sharder, const Candidate *input, json_t *chosen_axes) {
    const Expr *size = get_axis_size(input, input->axis);
    if (!size) return;
    if (!sharder_is_shardable_size(sharder, size)) {
        pass_emit_remark(sharder->run, input->tensor->node,
                         "the input stays replicated: axis %d is too small for %" PRId64
                         " devices, or its size is not computable",
                         input->axis, sharder->device_count);
        return;
    }
    TensorSharding *sharding = sharder_get_sharding(sharder, input->tensor);
    sharding->spec = sharding_make_spec(sharder->analysis->symbols, input->axis, size);
    sharding->depends_on_sharded_input = true;
    hash_map_get_or_add(&sharder->batch_sizes, HASH_KEY(size))->value = sharding;
    json_set_field(chosen_axes, input->tensor->name->string, json_integer(input->axis));
}

// A symbolic batch is estimated as 1, which is too small to shard.
static void raise_size_estimate(const Sharder *sharder, const Candidate *input) {
    Atom *symbol = sym_get_atom(get_axis_size(input, choose_tiled_axis(sharder, input)));
    if (symbol) symbol->estimate = MAX(symbol->estimate, (double)sharder->device_count);
}

bool sharder_choose_input_axes(Sharder *sharder) {
    PassRun *run = sharder->run;
    Nodes nodes = scope_list_inputs(sharder->graph->root, run->arena);
    HashMap inferred_roles = sharder_infer_axis_roles(sharder);
    Candidates inputs = {};
    EACH (node, nodes) PUSH(run->arena, inputs, make_candidate((*node)->outputs, &inferred_roles));
    refine_batch_axes(inputs);
    TRY(read_axes_param(sharder, inputs) || fail_with_context(run->error, "parameter \"axes\""));
    const char *cut_param = json_get_string(json_get_field(run->params, "cut"));
    sharder->is_height_sharded =
        string_equal(cut_param, "auto") ? prefers_height(sharder, inputs) : string_equal(cut_param, "H");
    EACH (input, inputs) raise_size_estimate(sharder, input);
    EACH (input, inputs) {
        sharder_mark_replicated(sharder, input->tensor, false);
        sharder_register_size_sources(sharder, input->tensor);
    }
    TRY(choose_axes(sharder, inputs));
    json_t *chosen_axes = json_own(run->arena, json_object());
    EACH (input, inputs) set_preferred_spec(sharder, input, chosen_axes);
    json_set_field(run->stats, "cut", json_string(sharder->is_height_sharded ? "H" : "N"));
    json_set_field(run->stats, "axes", json_incref(chosen_axes));
    return true;
}
