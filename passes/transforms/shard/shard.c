// shard: turns a graph into one SPMD program that each device runs on its shard of the batch or height. The
// cut "tensor", which shards the weights, is in tensor/.
//
// One traversal in topological order gives each tensor a sharding: replicated, tiled or partial. A node
// propagates the tiling of an operand if its sharding rule allows that, and otherwise gets replicated inputs,
// which is always correct. Each collective is built once, when a user first needs it. The cost is linear.
#include "ir/order.h"
#include "transforms/shard/graphengine.h"
#include "transforms/shard/sharder.h"

#include <math.h>

// A rule query is linear in the operand count, so the number of queries per node is bounded.
constexpr int MAX_SOURCE_OPERAND_ATTEMPTS = 4;

bool sharder_is_shardable_size(Sharder *sharder, const Expr *size) {
    return size_from_expr(sharder->sizes, size) &&
           (!sym_is_constant(size) || size->constant >= sharder->device_count);
}

static bool is_batch_size(const Sharder *sharder, const Expr *size) {
    const Atom *atom = sym_get_atom(size);
    return hash_map_get(&sharder->batch_sizes, HASH_KEY(size)) ||
           (atom && atom->kind == ATOM_BROADCAST &&
            (is_batch_size(sharder, atom->left) || is_batch_size(sharder, atom->right)));
}

int sharder_find_batch_axis(const Sharder *sharder, const AbstractValue *abstract_value) {
    for (int axis = 0; axis < abstract_value->rank; axis++)
        if (is_batch_size(sharder, abstract_value->dims[axis])) return axis;
    return AXIS_REPLICATED;
}

void sharder_count_flops(Sharder *sharder, const OpContext *context, double work_fraction) {
    double flops = estimates_get_node_cost(sharder->estimates, context->node).flops;
    sharder->flops.total += flops;
    sharder->flops.per_device += flops * work_fraction;
}

// Tries tiled operands as the source operand before replicated ones, which would have to be sliced.
static bool propagate_from_operands(Sharder *sharder, const OpContext *context) {
    const ShardingKind kinds[] = {SHARDING_TILED, SHARDING_REPLICATED};
    for (size_t kind_index = 0; kind_index < COUNT_OF(kinds); kind_index++) {
        int attempt_count = 0;
        for (uint32_t i = 0; i < context->node->operand_count && attempt_count < MAX_SOURCE_OPERAND_ATTEMPTS;
             i++) {
            const TensorSharding *operand =
                op_has_input(context, i) ? sharder_get_sharding(sharder, node_get_operand(context->node, i))
                                         : nullptr;
            if (!operand || operand->kind != kinds[kind_index] || operand->spec.axis == AXIS_REPLICATED)
                continue;
            if (sharder_propagate_sharding(sharder, context, i, operand->spec)) return true;
            attempt_count++;
        }
    }
    return false;
}

static int choose_retiling_axis(const Sharder *sharder, const Node *node, const AbstractValue *input) {
    if (shard_is_image_operator(node))
        return sharder->is_height_sharded ? shard_get_height_axis(input->rank) : 0;
    if (!sharder->is_height_sharded) return MAX(sharder_find_batch_axis(sharder, input), 0);
    // Pixel rows may have become tokens, which outnumber heads and images, so the largest axis is chosen.
    int max_axis = 0;
    for (int axis = 1; axis < input->rank - 1; axis++)
        if (sym_estimate(input->dims[axis]) > sym_estimate(input->dims[max_axis])) max_axis = axis;
    return max_axis;
}

// After a gather, the next compute-bound operator tiles its input again.
static bool retile_input(Sharder *sharder, const OpContext *context) {
    if (sharder_retile_by_descriptor(sharder, context)) return true;
    const AbstractValue *input = op_get_input(context, 0);
    MATCH(op_has_trait(context->node, TRAIT_COMPUTE_BOUND) && input->rank > 1 + sharder->is_height_sharded);
    const TensorSharding *operand = sharder_get_sharding(sharder, node_get_operand(context->node, 0));
    MATCH(operand->depends_on_sharded_input && operand->kind == SHARDING_REPLICATED);
    int axis = choose_retiling_axis(sharder, context->node, input);
    return sharder_is_shardable_size(sharder, input->dims[axis]) &&
           sharder_propagate_sharding(sharder, context, 0,
                                      sharding_make_spec(context->symbols, axis, input->dims[axis]));
}

// The node's cost includes a loop's trip count, so the work counted in its bodies gives only the ratio.
static bool shard_and_count_bodies(Sharder *sharder, const OpContext *context) {
    Flops outer_flops = sharder->flops;
    sharder->flops = (Flops){};
    bool is_sharded = sharder_shard_bodies(sharder, context);
    Flops body_flops = sharder->flops;
    sharder->flops = outer_flops;
    if (is_sharded)
        sharder_count_flops(sharder, context,
                            body_flops.total > 0 ? body_flops.per_device / body_flops.total : 1);
    return is_sharded;
}

void sharder_broadcast_random_outputs(Sharder *sharder, Node *node) {
    if (effect_classify_node(&sharder->effects, node) != EFFECT_RANDOM) return;
    for (uint32_t i = 0; i < node->output_count; i++) {
        Value *output = &node->outputs[i];
        if (!output->uses) continue;
        double bytes = abstract_value_estimate_bytes(abstract_value_get(output));
        sharder_get_sharding(sharder, output)->value =
            sharder_emit_collective(sharder, PB_RankBroadcast, nullptr, (Values){&output, 1},
                                    bytes * (double)(sharder->device_count - 1));
    }
}

static void replicate_node(Sharder *sharder, const OpContext *context, bool depends_on_sharded_input) {
    Node *node = context->node;
    sharder_count_flops(sharder, context, 1);
    for (uint32_t i = 0; i < node->input_count; i++) {
        Input *input = &node->inputs[i];
        if (input->value && !input_is_control(input)) sharder_use_replicated(sharder, input);
    }
    for (uint32_t i = 0; i < node->output_count; i++)
        sharder_mark_replicated(sharder, &node->outputs[i], depends_on_sharded_input);
    sharder_broadcast_random_outputs(sharder, node);
}

static bool has_sharded_dependency(const Sharder *sharder, const Node *node) {
    for (uint32_t i = 0; i < node->input_count; i++) {
        const Input *input = &node->inputs[i];
        if (input->value && !input_is_control(input) &&
            sharder_get_sharding(sharder, input->value)->depends_on_sharded_input)
            return true;
    }
    return false;
}

static void shard_node(Sharder *sharder, Node *node) {
    OpContext context = op_make_context(sharder->analysis, node);
    bool depends_on_sharded_input = has_sharded_dependency(sharder, node);
    // The model file refers to a pinned node's outputs by name, so they must stay unsharded.
    bool is_handled =
        !attrs_find(node->annotations, ANNOTATION_PINNED) &&
        (sharder_handle_global_query(sharder, &context) || sharder_propagate_partials(sharder, &context) ||
         (depends_on_sharded_input &&
          (shard_and_count_bodies(sharder, &context) || propagate_from_operands(sharder, &context) ||
           sharder_reshape_by_exchange(sharder, &context) || retile_input(sharder, &context))));
    if (!is_handled) replicate_node(sharder, &context, depends_on_sharded_input);
}

void sharder_shard_scope(Sharder *sharder, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, sharder->run->arena);
    EACH (node, sorted) {
        cancellation_check();
        sharder->builder->anchor = *node;
        if ((*node)->outer)
            builder_register_capture(sharder->builder, *node);
        else if (node_get_opcode(*node) == OP_Data && scope->owner)
            sharder_register_size_sources(sharder, (*node)->outputs);
    }
    EACH (node, sorted) {
        cancellation_check();
        if (node_get_opcode(*node) == OP_Data || *node == scope->output) continue;
        sharder->builder->anchor = *node;
        shard_node(sharder, *node);
        sharder->builder->anchor = *node;
        for (uint32_t i = 0; i < (*node)->output_count; i++)
            sharder_register_size_sources(sharder, &(*node)->outputs[i]);
        arena_clear(sharder->scratch);
    }
}

static bool is_graph_sharded(Graph *graph) {
    EACH (node, graph->nodes)
        if (*node && sharding_is_group_collective(*node)) return true;
    return sharding_find_device_id_input(graph);
}

static void report_stats(const Sharder *sharder) {
    const struct {
        const char *name;
        double value;
    } stats[] = {{"devices", (double)sharder->device_count},
                 {"split_nodes", (double)sharder->sharded_node_count},
                 {"flops_total", sharder->flops.total},
                 {"flops_per_device", sharder->flops.per_device},
                 {"bytes_exchanged", sharder->bytes_exchanged}};
    for (size_t i = 0; i < COUNT_OF(stats); i++)
        pass_set_stat(sharder->run, stats[i].name,
                      stats[i].value < 0x1p63 ? llround(stats[i].value) : INT64_MAX);
    Cost cost = estimates_get_total_cost(sharder->estimates);
    if (cost.unknown_flops_nodes)
        pass_set_stat(sharder->run, "flops_unknown_nodes", cost.unknown_flops_nodes);
    if (cost.unknown_size_tensors)
        pass_set_stat(sharder->run, "unknown_size_tensors", cost.unknown_size_tensors);
}

void sharder_add_deployment(Sharder *sharder) {
    const char *device_type = json_get_string(json_get_field(sharder->run->params, "device_type"));
    sharder->sizes->device_id =
        shard_add_deployment(sharder->graph, sharder->device_count, device_type, sharder->run->arena);
}

static bool shard_activations(Sharder *sharder) {
    PassRun *run = sharder->run;
    Graph *graph = sharder->graph;
    sharder->estimates = estimates_compute_costs(sharder->analysis);
    sharder_add_deployment(sharder);
    sharder_shard_scope(sharder, graph->root);
    if (!sharder->sharded_node_count)
        return fail(
            run->error, ERROR_UNPROCESSABLE,
            "the graph cannot be sharded: no operator that uses the inputs can run on a shard of the %s axis",
            sharder->is_height_sharded ? "height" : "batch");
    Node *output = sharder->builder->anchor = graph->root->output;
    for (uint32_t i = 0; i < output->operand_count; i++)
        sharder_replicate_output(sharder, &output->inputs[i]);
    return true;
}

static bool has_cut(const json_t *params, const char *cut) {
    return string_equal(json_get_string(json_get_field(params, "cut")), cut);
}

static bool names_weight(const Sharder *sharder) {
    const json_t *axes = json_get_field(sharder->run->params, "axes");
    Nodes nodes = scope_get_nodes(sharder->graph->root);
    EACH (node, nodes)
        if (node_get_opcode(*node) == OP_Const && json_object_get(axes, (*node)->outputs->name->string))
            return true;
    return false;
}

static bool choose_and_apply_cut(Sharder *sharder) {
    PassRun *run = sharder->run;
    bool is_auto = has_cut(run->params, "auto");
    if (has_cut(run->params, "tensor") || pass_get_integer(run, "memory_bytes") ||
        (is_auto && names_weight(sharder)))
        return sharder_shard_weights(sharder);
    TRY(cut_info_analyse_graph(sharder));
    if (sharder_choose_input_axes(sharder)) return shard_activations(sharder);
    TRY(is_auto && run->error->kind == ERROR_UNPROCESSABLE &&
        !json_object_size(json_get_field(run->params, "axes")));
    Error input_error = *run->error;
    *run->error = (Error){};
    if (sharder_shard_weights(sharder)) return true;
    Error weight_error = *run->error;
    return fail(run->error, ERROR_UNPROCESSABLE, "%.500s; and %.500s", input_error.message,
                weight_error.message);
}

static bool shard_root(Sharder *sharder) {
    TRY(choose_and_apply_cut(sharder));
    builder_remove_dead_nodes(sharder->builder);
    shard_update_descriptors(sharder->graph);
    report_stats(sharder);
    return true;
}

static bool check_shard_params(const json_t *params, Arena *, Error *error) {
    return !json_get_field(params, "memory_bytes") || !(has_cut(params, "N") || has_cut(params, "H")) ||
           fail(error, ERROR_INVALID,
                "parameter \"memory_bytes\" needs the cut \"tensor\", since N and H replicate the weights");
}

static bool run_shard(PassRun *run) {
    Graph *graph = run->graph;
    Arena *arena = run->arena;
    if (is_graph_sharded(graph)) return fail(run->error, ERROR_UNPROCESSABLE, "the graph is sharded already");
    TRY(shard_prepare_graph(run));
    edit_log_set_rule(graph, "shard", false);
    int64_t device_count = pass_get_integer(run, "devices");
    Analysis *analysis = pass_begin_analysis(run, arena);
    NodeBuilder builder = builder_new(graph, arena);
    HashMap empty_map = hash_map_new(arena);
    SizeBuilder sizes = {.builder = &builder,
                         .symbols = analysis->symbols,
                         .device_count = (size_t)device_count,
                         .device_id = nullptr,
                         .constants = empty_map,
                         .formulas = empty_map,
                         .sources = empty_map,
                         .shard_ranges = empty_map};
    return shard_root(&(Sharder){.run = run,
                                 .graph = graph,
                                 .scratch = arena_new_child(arena),
                                 .analysis = analysis,
                                 .builder = &builder,
                                 .sizes = &sizes,
                                 .device_count = device_count,

                                 .is_exact = pass_get_bool(run, "exact"),
                                 .shardings = NEW_ARRAY(arena, TensorSharding *, graph->nodes.count),
                                 .batch_sizes = empty_map,
                                 .gradients = empty_map,
                                 .effects = {.scopes = empty_map}});
}

const Pass shard_pass = {
    .name = "shard",
    .summary = "Makes one program that each of several devices runs on its shard of the batch, the height or "
               "the weights.",
    .params =
        (const Param[]){
            {.name = "devices",
             .kind = PARAM_INTEGER,
             .summary = "The number of devices to shard across.",
             .default_value = "2",
             .min = 2,
             .max = MAX_DEVICES},
            {.name = "cut",
             .kind = PARAM_STRING,
             .summary = "What is sharded: N (batch), H (height) or tensor (weights); auto selects N if the "
                        "batch is divisible or symbolic, and tensor if neither N nor H applies.",
             .default_value = "\"auto\"",
             .choices = STRINGS("auto", "N", "H", "tensor")},
            {.name = "memory_bytes",
             .kind = PARAM_INTEGER,
             .summary = "The maximum bytes of weights on a device. Selects the cut tensor and the fewest "
                        "devices that fit, instead of \"devices\".",
             .min = 1,
             .max = INT64_MAX},
            {.name = "axes",
             .kind = PARAM_OBJECT,
             .summary = "By input or weight name: the axis to shard, or null to replicate the tensor."},
            {.name = "exact",
             .kind = PARAM_BOOL,
             .summary = "Preserves the order of float maxima, minima, and sums whose result is "
                        "quantised, at the cost of more communication.",
             .default_value = "true"},
            {.name = "device_type",
             .kind = PARAM_STRING,
             .summary = "The device type in the deployment records.",
             .default_value = "\"NPU\""},
            {}},
    .run = run_shard,
    .check_params = check_shard_params,
    .analyses = ANALYSIS_SHAPES};
