// Shards branches, loops and partitions. Conditions are replicated, so all devices take the same path and
// reach the same collectives. A tensor stays tiled across a body's boundary if both sides have the same spec.
#include "ir/order.h"
#include "rewrite/declared_types.h"
#include "transforms/shard/sharder.h"

static const ShardingSpec replicated_spec = {.axis = AXIS_REPLICATED};

static ShardingSpec get_tiling(const Sharder *sharder, Value *tensor) {
    const TensorSharding *sharding = sharder_get_sharding(sharder, tensor);
    return sharding->kind == SHARDING_TILED && abstract_value_get(tensor)->rank >= 0 ? sharding->spec
                                                                                     : replicated_spec;
}

static void reshard_operand(Sharder *sharder, Input *operand, ShardingSpec spec) {
    if (spec.axis != AXIS_REPLICATED)
        sharder_use_shard(sharder, operand, spec);
    else if (operand->value)
        builder_set_input(sharder->builder, operand, sharder_get_replicated(sharder, operand->value));
}

static void mark_sharding(Sharder *sharder, Value *tensor, ShardingSpec spec) {
    sharder->builder->anchor = tensor->node;
    if (spec.axis == AXIS_REPLICATED)
        sharder_mark_replicated(sharder, tensor, true);
    else
        sharder_mark_tiled(sharder, tensor, spec, tensor);
}

static void reshard_body_result(Sharder *sharder, Scope *body, size_t port, ShardingSpec spec) {
    sharder->builder->anchor = body->output;
    Input *result = &body->output->inputs[port];
    if (spec.axis != AXIS_REPLICATED)
        sharder_use_shard(sharder, result, spec);
    else
        sharder_replicate_output(sharder, result);
}

// Returns the tiling of a body's result, or replicated_spec if its sizes are not computable outside the body.
static ShardingSpec get_result_tiling(Sharder *sharder, Scope *body, size_t port) {
    ShardingSpec spec = get_tiling(sharder, node_get_operand(body->output, port));
    sharder->builder->anchor = body->owner;
    return spec.axis != AXIS_REPLICATED && size_can_compute_spec(sharder->sizes, spec) ? spec
                                                                                       : replicated_spec;
}

// Shards a node whose outputs are the results of exactly one of its bodies.
static void shard_branches(Sharder *sharder, Node *node) {
    Flops initial_flops = sharder->flops, max_flops = initial_flops;
    for (Scope *body = node->bodies; body; body = body->next_body) {
        sharder->flops = initial_flops;
        sharder_shard_scope(sharder, body);
        max_flops = (Flops){.total = MAX(max_flops.total, sharder->flops.total),
                            .per_device = MAX(max_flops.per_device, sharder->flops.per_device)};
    }
    sharder->flops = max_flops;
    for (uint32_t port = 0; port < node->output_count; port++) {
        ShardingSpec spec = replicated_spec;
        for (Scope *body = node->bodies; body; body = body->next_body) {
            ShardingSpec body_spec = get_result_tiling(sharder, body, port);
            spec = body == node->bodies || sharding_spec_equal(spec, body_spec) ? body_spec : replicated_spec;
        }
        if (abstract_value_get(&node->outputs[port])->rank < 0) spec = replicated_spec;
        for (Scope *body = node->bodies; body; body = body->next_body)
            reshard_body_result(sharder, body, port, spec);
        mark_sharding(sharder, &node->outputs[port], spec);
    }
}

static size_t get_operand_index(const Node *input, size_t first_operand) {
    return first_operand + (size_t)attrs_get_int(input->attrs, "index", 0);
}

static bool has_matching_bodies(Sharder *sharder, const Node *node, size_t first_operand) {
    for (Scope *body = node->bodies; body; body = body->next_body) {
        Nodes inputs = scope_list_inputs(body, sharder->scratch);
        EACH (input, inputs) MATCH(node_get_operand(node, get_operand_index(*input, first_operand)));
        MATCH(body->output->operand_count == node->output_count);
    }
    return true;
}

// The operands before `first_operand` select the body, and the others are its inputs.
static bool shard_call(Sharder *sharder, Node *node, size_t first_operand) {
    MATCH(has_matching_bodies(sharder, node, first_operand));
    for (Scope *body = node->bodies; body; body = body->next_body) {
        Nodes inputs = scope_list_inputs(body, sharder->scratch);
        EACH (input, inputs) {
            Value *operand = node_get_operand(node, get_operand_index(*input, first_operand));
            mark_sharding(sharder, (*input)->outputs, get_tiling(sharder, operand));
            TensorSharding *inner = sharder_get_sharding(sharder, (*input)->outputs),
                           *outer = sharder_get_sharding(sharder, operand);
            inner->depends_on_sharded_input = outer->depends_on_sharded_input;
            if (outer->kind == SHARDING_REPLICATED) inner->spec = outer->spec;
        }
    }
    sharder->builder->anchor = node;
    for (uint32_t i = 0; i < node->operand_count; i++)
        reshard_operand(sharder, &node->inputs[i],
                        i < first_operand || !node_get_operand(node, i)
                            ? replicated_spec
                            : get_tiling(sharder, node_get_operand(node, i)));
    shard_branches(sharder, node);
    return true;
}

// The ports of a Loop, Scan or While.
typedef struct {
    const OpContext *context; // of the loop node
    Scope *body;              // runs once per iteration
    Nodes inputs;             // of `body`
    size_t first_operand;     // the index of the first loop-carried operand, and of its body input
    size_t carried_count;     // the number of loop-carried values
    size_t first_result;      // the index of the first loop-carried result of `body`
    Scope *condition;         // of a While; else nullptr
    Nodes condition_inputs;   // of `condition`
} Loop;

// A loop-carried value that starts replicated, as zeros usually do, is tiled if it has a batch axis whose
// size is loop-invariant.
static ShardingSpec choose_carried_spec(Sharder *sharder, const Loop *loop, size_t index) {
    Value *initial_value = node_get_operand(loop->context->node, loop->first_operand + index);
    const AbstractValue *initial = abstract_value_get(initial_value);
    if (initial->rank < 0) return replicated_spec;
    ShardingSpec spec = sharder_get_sharding(sharder, initial_value)->spec;
    int batch_axis = initial->rank > 1 && dtype_is_float(initial->dtype)
                         ? sharder_find_batch_axis(sharder, initial)
                         : AXIS_REPLICATED;
    if (spec.axis == AXIS_REPLICATED && batch_axis != AXIS_REPLICATED)
        spec = sharding_make_spec(loop->context->symbols, batch_axis, initial->dims[batch_axis]);
    const AbstractValue *iteration_values[] = {
        abstract_value_get(loop->inputs.items[loop->first_operand + index]->outputs),
        abstract_value_get(node_get_operand(loop->body->output, loop->first_result + index))};
    for (size_t i = 0; i < COUNT_OF(iteration_values) && spec.axis != AXIS_REPLICATED; i++)
        if (iteration_values[i]->rank != initial->rank ||
            iteration_values[i]->dims[spec.axis] != initial->dims[spec.axis])
            return replicated_spec;
    return spec.axis != AXIS_REPLICATED && size_can_compute_spec(sharder->sizes, spec) ? spec
                                                                                       : replicated_spec;
}

static void shard_scan_input(Sharder *sharder, const Loop *loop, size_t index) {
    Input *operand = &loop->context->node->inputs[index];
    ShardingSpec spec =
        operand->value ? sharder_get_sharding(sharder, operand->value)->spec : replicated_spec;
    int scan_axis;
    if (!op_normalize_axis(op_read_scan_axis(loop->context, "scan_input_axes", index - loop->carried_count),
                           abstract_value_get(operand->value)->rank, &scan_axis) ||
        scan_axis == spec.axis)
        spec = replicated_spec;
    sharder->builder->anchor = loop->context->node;
    reshard_operand(sharder, operand, spec);
    mark_sharding(sharder, loop->inputs.items[index]->outputs,
                  spec.axis == AXIS_REPLICATED
                      ? spec
                      : sharding_spec_set_axis(spec, spec.axis - (spec.axis > scan_axis)));
}

static void declare_result_type(Sharder *sharder, Input *result, const AbstractValue *abstract_value) {
    if (!result->info) input_set_info(result, CLONE(sharder->graph->arena, &result->value->info, 1));
    declared_types_set_port(sharder->graph, result,
                            abstract_value_to_type(sharder->analysis, abstract_value, result->info->type));
}

// After zero iterations, the sizes of a scan output come from declared types, which do not describe shards.
static void shard_scan_output(Sharder *sharder, const Loop *loop, size_t port) {
    const OpContext *context = loop->context;
    const AbstractValue *stacked = abstract_value_get(&context->node->outputs[port]);
    ShardingSpec spec = get_result_tiling(sharder, loop->body, loop->first_result + port);
    int scan_axis = 0;
    if (!op_normalize_axis(op_read_scan_axis(context, "scan_output_axes", port - loop->carried_count),
                           stacked->rank, &scan_axis) ||
        (context->code == OP_Loop && !sym_is_at_least_constant(context->symbols, stacked->dims[0], 1)))
        spec = replicated_spec;
    Input *result = &loop->body->output->inputs[loop->first_result + port];
    const AbstractValue *slice = abstract_value_get(result->value);
    reshard_body_result(sharder, loop->body, loop->first_result + port, spec);
    // Runtimes cannot infer sizes across a collective, so the previously inferred sizes must be declared.
    if (spec.axis == AXIS_REPLICATED) declare_result_type(sharder, result, slice);
    mark_sharding(sharder, &context->node->outputs[port],
                  spec.axis == AXIS_REPLICATED
                      ? spec
                      : sharding_spec_set_axis(spec, spec.axis + (spec.axis >= scan_axis)));
}

static bool read_loop(Sharder *sharder, const OpContext *context, size_t first_operand,
                      size_t scan_input_count, Loop *loop) {
    const Node *node = context->node;
    bool is_while = control_flow_get_inferable_kind(node) == CONTROL_FLOW_WHILE;
    Scope *body = node_find_body(node, "body"),
          *condition = is_while ? node_find_body(node, "cond") : nullptr;
    MATCH(body && first_operand + scan_input_count <= node->operand_count);
    for (const Scope *other = node->bodies; other; other = other->next_body)
        MATCH(other == body || other == condition);
    *loop = (Loop){.context = context,
                   .body = body,
                   .inputs = scope_list_inputs(body, sharder->run->arena),
                   .first_operand = first_operand,
                   .carried_count = node->operand_count - first_operand - scan_input_count,
                   .first_result = context->code == OP_Loop,
                   .condition = condition};
    if (condition) loop->condition_inputs = scope_list_inputs(condition, sharder->run->arena);
    MATCH(!is_while || (condition && loop->condition_inputs.count == loop->carried_count &&
                        condition->output->operand_count == 1 && node->output_count == loop->carried_count));
    return loop->inputs.count == node->operand_count && loop->carried_count <= node->output_count &&
           body->output->operand_count == loop->first_result + node->output_count;
}

static bool shard_loop(Sharder *sharder, const OpContext *context, size_t first_operand,
                       size_t scan_input_count) {
    Node *node = context->node;
    Loop loop;
    MATCH(read_loop(sharder, context, first_operand, scan_input_count, &loop));
    ShardingSpec *specs = NEW_ARRAY(sharder->run->arena, ShardingSpec, first_operand + loop.carried_count);
    for (size_t i = 0; i < first_operand + loop.carried_count; i++) {
        sharder->builder->anchor = node;
        specs[i] =
            i < first_operand ? replicated_spec : choose_carried_spec(sharder, &loop, i - first_operand);
        reshard_operand(sharder, &node->inputs[i], specs[i]);
        mark_sharding(sharder, loop.inputs.items[i]->outputs, specs[i]);
        if (i < loop.condition_inputs.count)
            mark_sharding(sharder, loop.condition_inputs.items[i]->outputs, specs[i]);
    }
    for (size_t i = first_operand + loop.carried_count; i < node->operand_count; i++)
        shard_scan_input(sharder, &loop, i);
    for (Scope *body = node->bodies; body; body = body->next_body) sharder_shard_scope(sharder, body);
    if (loop.condition || loop.first_result)
        reshard_body_result(sharder, loop.condition ? loop.condition : loop.body, 0, replicated_spec);
    for (size_t i = 0; i < loop.carried_count; i++) {
        reshard_body_result(sharder, loop.body, loop.first_result + i, specs[first_operand + i]);
        mark_sharding(sharder, &node->outputs[i], specs[first_operand + i]);
    }
    for (size_t port = loop.carried_count; port < node->output_count; port++)
        shard_scan_output(sharder, &loop, port);
    return true;
}

bool sharder_shard_bodies(Sharder *sharder, const OpContext *context) {
    Node *node = context->node;
    int64_t scan_input_count = attrs_get_int(context->attrs, "num_scan_inputs", 0);
    MATCH(shard_supports_bodies(node));
    if (context->code == OP_Scan)
        return scan_input_count > 0 && shard_loop(sharder, context, 0, (size_t)scan_input_count);
    if (context->code == OP_Loop) return shard_loop(sharder, context, 2, 0);
    if (control_flow_get_inferable_kind(node) == CONTROL_FLOW_WHILE)
        return shard_loop(sharder, context, 0, 0);
    return shard_call(sharder, node, context->code != OP_PartitionedCall);
}
