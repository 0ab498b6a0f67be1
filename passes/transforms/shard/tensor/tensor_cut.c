// The cut "tensor" of the pass shard: chooses the device count and the regions, and writes the report.
#include "transforms/shard/tensor/emit.h"

#include <inttypes.h>
#include <stdlib.h>

// The report lists the largest replicated weights.
constexpr size_t MAX_REPORTED_WEIGHTS = 100;

typedef struct {
    const Node *node; // a constant, or an input with a default
    int64_t bytes;    // its size
} Weight;
typedef VEC(Weight) WeightList;

static const char *explain_replication(const TensorPlan *plan, const Node *weight) {
    const NodePlan *node_plan = tensor_plan_get_node(plan, weight);
    const AbstractValue *shape = abstract_value_get(weight->outputs);
    if (node_plan->is_named && node_plan->named_axis < 0) return "parameter \"axes\" replicates it";
    if (node_get_opcode(weight) == OP_Data)
        return "it is the default of a graph input, which a caller may override";
    if (!tensor_plan_is_sliceable(plan, weight->outputs)) return "Slice does not accept its dtype";
    bool has_sharded_use = false, is_captured = false;
    EACH_USE (use, weight->outputs) {
        has_sharded_use |= tensor_plan_get_input_port(plan, use) != nullptr;
        is_captured |= use->capture != nullptr;
    }
    if (is_captured) return "a branch, loop or partition reads it";
    if (has_sharded_use) return "some of its users need all of it, or shards on another axis";
    if (shape->rank < 2) return "it applies to a replicated tensor";
    return node_plan->reason ? node_plan->reason
                             : "no user multiplies by it or looks it up along a shardable axis";
}

static int compare_weights(const void *a, const void *b) {
    const Weight *left = a, *right = b;
    return left->bytes != right->bytes ? COMPARE(right->bytes, left->bytes)
                                       : COMPARE(left->node->id, right->node->id);
}

// Returns the weights that every device holds in full, the largest first. Inline constants are omitted.
static WeightList list_replicated_weights(const TensorPlan *plan) {
    WeightList weights = {};
    EACH (node, plan->nodes) {
        int64_t bytes = tensor_plan_is_leaf(*node) ? attrs_count_payload_bytes((*node)->attrs) : 0;
        if (!bytes ||
            (node_get_opcode(*node) == OP_Const &&
             (abstract_value_count_elements(abstract_value_get((*node)->outputs)) <= MAX_INLINE_ELEMENTS ||
              tensor_plan_count_local_bytes(plan, *node) < bytes)))
            continue;
        PUSH(plan->arena, weights, (Weight){.node = *node, .bytes = bytes});
    }
    if (weights.count > 1) qsort(weights.items, weights.count, sizeof *weights.items, compare_weights);
    return weights;
}

// Appends the largest replicated weight and the reason to the message of the error, and returns false.
static bool fail_with_largest_weight(const TensorPlan *plan, const char *message) {
    WeightList weights = list_replicated_weights(plan);
    Error *error = plan->sharder->run->error;
    if (weights.count)
        return fail(error, ERROR_UNPROCESSABLE,
                    "%s; the largest replicated weight is \"%.200s\" (%" PRId64 " bytes): %s", message,
                    weights.items->node->outputs->name->string, weights.items->bytes,
                    explain_replication(plan, weights.items->node));
    return fail(error, ERROR_UNPROCESSABLE, "%s; %s", message,
                plan->embedded_bytes ? "the weights inside branches, loops and partitions are not sharded"
                                     : "the graph has no other weight than small constants");
}

static bool fits_memory(TensorPlan *plan, int64_t device_count, int64_t memory_bytes, bool is_exhaustive) {
    plan->sharder->device_count = device_count;
    return tensor_plan_choose_regions(plan, is_exhaustive) &&
           tensor_plan_count_device_bytes(plan) <= memory_bytes;
}

// The bytes on a device do not grow with the device count, except where an integer sum needs shards that
// divide. So a bisection finds an upper bound, and the counts just below it are tried in order.
static bool choose_device_count(TensorPlan *plan, int64_t memory_bytes) {
    constexpr int64_t MAX_LINEAR_SEARCH_COUNT = 64;
    if (!fits_memory(plan, MAX_DEVICES, memory_bytes, true))
        return fail_with_largest_weight(
            plan, arena_printf(plan->arena,
                               "parameter \"memory_bytes\" is %" PRId64
                               ", but each of %d devices would hold %" PRId64 " bytes of weights",
                               memory_bytes, MAX_DEVICES, tensor_plan_count_device_bytes(plan)));
    int64_t min_count = MAX(plan->total_bytes / memory_bytes, 2), low = 2, high = MAX_DEVICES;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (fits_memory(plan, middle, memory_bytes, true))
            high = middle;
        else
            low = middle + 1;
    }
    int64_t count = MIN(MAX(min_count, high - MAX_LINEAR_SEARCH_COUNT), high);
    while (!fits_memory(plan, count, memory_bytes, false) && !fits_memory(plan, count, memory_bytes, true))
        count++;
    return true;
}

// Fails unless every tensor for which "axes" names an axis is sharded. Reports all sharded leaves.
static bool report_axes(const TensorPlan *plan) {
    PassRun *run = plan->sharder->run;
    json_t *axes = json_own(run->arena, json_object());
    EACH (node, plan->nodes) {
        if (!tensor_plan_is_leaf(*node)) continue;
        const NodePlan *node_plan = tensor_plan_get_node(plan, *node);
        const char *name = (*node)->outputs->name->string;
        int axis = AXIS_REPLICATED;
        EACH_USE (use, (*node)->outputs)
            if (tensor_plan_get_input_port(plan, use))
                axis = MAX(axis, tensor_plan_get_input_port(plan, use)->axis);
        if (node_plan->is_named && node_plan->named_axis != axis)
            return fail(run->error, ERROR_UNPROCESSABLE,
                        "parameter \"axes\": \"%.200s\" cannot be sharded on axis %d: %s", name,
                        node_plan->named_axis,
                        node_plan->reason ? node_plan->reason : "no user can run on a shard of that axis");
        if (axis >= 0) json_set_field(axes, name, json_integer(axis));
    }
    json_set_field(run->stats, "axes", json_incref(axes));
    return true;
}

static void report_weights(const TensorPlan *plan) {
    PassRun *run = plan->sharder->run;
    json_t *device_bytes = json_own(run->arena, json_array()),
           *replicated = json_own(run->arena, json_array());
    int64_t bytes = tensor_plan_count_device_bytes(plan), replicated_bytes = 0;
    for (int64_t device = 0; device < plan->sharder->device_count; device++)
        json_append_item(device_bytes, json_integer(bytes));
    WeightList weights = list_replicated_weights(plan);
    EACH (weight, weights) {
        replicated_bytes += weight->bytes;
        if (json_array_size(replicated) < MAX_REPORTED_WEIGHTS)
            json_append_item(replicated, json_pack("{sssIss}", "name", weight->node->outputs->name->string,
                                                   "bytes", (json_int_t)weight->bytes, "reason",
                                                   explain_replication(plan, weight->node)));
    }
    json_set_field(run->stats, "cut", json_string("tensor"));
    pass_set_stat(run, "weight_bytes_total", plan->total_bytes);
    json_set_field(run->stats, "weight_bytes_per_device", json_incref(device_bytes));
    pass_set_stat(run, "replicated_bytes", replicated_bytes);
    json_set_field(run->stats, "replicated", json_incref(replicated));
}

static void report_collectives(const Sharder *sharder) {
    json_t *counts = json_own(sharder->run->arena, json_object());
    EACH (node, sharder->graph->nodes) {
        if (!*node || !sharding_is_group_collective(*node) ||
            attrs_find((*node)->annotations, ANNOTATION_STORED_ROWS))
            continue;
        const char *name = (*node)->op->name;
        json_set_field(counts, name, json_integer(json_integer_value(json_get_field(counts, name)) + 1));
    }
    json_set_field(sharder->run->stats, "collectives", json_incref(counts));
}

// Emits a remark for each node that cannot use a shard that it receives.
static void report_gathers(const TensorPlan *plan) {
    EACH (node, plan->nodes) {
        for (uint32_t i = 0; i < (*node)->input_count && node_is_operation(*node); i++) {
            const Input *input = &(*node)->inputs[i];
            const FactorPort *port = input->value && !input_is_control(input)
                                         ? tensor_plan_get_output_port(plan, input->value)
                                         : nullptr;
            if (port && !tensor_plan_is_metadata_use(input) && !tensor_plan_is_local_edge(plan, input))
                pass_emit_remark(plan->sharder->run, *node,
                                 "the node gathers \"%.200s\", which is tiled on axis %d",
                                 input->value->name->string, port->axis);
        }
    }
}

bool sharder_shard_weights(Sharder *sharder) {
    PassRun *run = sharder->run;
    TensorPlan plan = {.sharder = sharder, .arena = run->arena};
    tensor_plan_separate_lookups(sharder->graph, run->arena);
    bool is_guarded = tensor_guard_is_needed(run);
    sharder->analysis = pass_begin_analysis(run, run->arena);
    sharder->analysis->assume_equal_symbols |= is_guarded;
    sharder->shardings = NEW_ARRAY(run->arena, TensorSharding *, sharder->graph->nodes.count);
    sharder->estimates = estimates_analyse_graph(sharder->analysis);
    TRY(tensor_plan_analyse_nodes(&plan));
    tensor_plan_grow_regions(&plan);
    int64_t memory_bytes = pass_get_integer(run, "memory_bytes");
    if (!tensor_plan_choose_regions(&plan, false) && !tensor_plan_choose_regions(&plan, true))
        return report_axes(&plan) &&
               fail_with_largest_weight(&plan, "the graph has no weight that can be sharded");
    TRY((!memory_bytes || choose_device_count(&plan, memory_bytes)) && report_axes(&plan));
    report_weights(&plan);
    report_gathers(&plan);
    sharder_add_deployment(sharder);
    tensor_emit_sharded_graph(&plan);
    if (is_guarded) tensor_guard_emit(sharder);
    report_collectives(sharder);
    return true;
}
