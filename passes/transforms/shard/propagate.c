// Applies an operator's sharding rule: tiles the operands, fetches halos, and patches constant operands.
#include "ir/schema/schema.h"
#include "transforms/shard/sharder.h"

#include <math.h>

// The plan for running one node on shards.
typedef struct {
    Sharder *sharder;          // the state of the pass
    ShardingQuery query;       // the query, and the sharding rule's response
    const Expr *source_size;   // of the source operand on the tiled axis
    ShardingSpec *input_specs; // of each tiled operand
    ShardingSpec output_spec;  // of the tiled outputs, except for the axis
    SizeExpr *starts, *stops;  // with a halo: the input rows that the node receives
    bool is_widened;           // the node runs in the accumulator dtype of its result
} Propagation;

static ShardingSpec make_operand_spec(const Propagation *propagation, size_t operand) {
    int axis = propagation->query.input_axes[operand];
    return sharding_make_spec(propagation->query.context->symbols, axis,
                              op_get_input(propagation->query.context, operand)->dims[axis]);
}

// Operands whose sizes are not provably equal are each tiled by their own size. At run time the sizes are
// equal, or one is 1, in which case every device stores that row, as broadcasting requires.
static bool plan_operands(Propagation *propagation) {
    ShardingQuery *query = &propagation->query;
    const OpContext *context = query->context;
    bool has_equal_sizes = true;
    for (uint32_t i = 0; i < context->node->operand_count; i++) {
        if (!op_has_input(context, i)) query->input_axes[i] = AXIS_REPLICATED;
        if (query->input_axes[i] < 0 || i == query->source_operand) continue;
        const Expr *operand_size = abstract_value_get_dim(op_get_input(context, i), query->input_axes[i]);
        MATCH(operand_size);
        // Concat does not broadcast, and ONNX Runtime ignores the sizes of an operand that is empty.
        bool is_broadcast = sym_equals_constant(operand_size, 1) && !shard_is_concat(context);
        if (is_broadcast) query->input_axes[i] = AXIS_REPLICATED;
        has_equal_sizes &= operand_size == propagation->source_size || is_broadcast;
    }
    propagation->output_spec = query->spec;
    for (uint32_t i = 0; i < context->node->operand_count; i++) {
        if (query->input_axes[i] < 0) continue;
        propagation->input_specs[i] = has_equal_sizes
                                          ? sharding_spec_set_axis(query->spec, query->input_axes[i])
                                          : make_operand_spec(propagation, i);
        MATCH(has_equal_sizes ||
              size_can_compute_spec(propagation->sharder->sizes, propagation->input_specs[i]));
    }
    if (has_equal_sizes) return true;
    propagation->output_spec = query->spec = propagation->input_specs[query->source_operand];
    bool has_rule = op_get_info(context->node)->propagate_sharding;
    if (has_rule && query->output_axes[0] < 0) return true;
    const Expr *size =
        has_rule ? abstract_value_get_dim(sharding_get_first_result(query), query->output_axes[0]) : nullptr;
    if (!size_from_expr(propagation->sharder->sizes, size))
        size = shard_compute_result_size(propagation->sharder->sizes, query);
    propagation->output_spec.units = size;
    if (!has_rule) query->spec.units = size; // weights the gradients
    return size;
}

static bool plan_halo(Propagation *propagation) {
    SizeBuilder *sizes = propagation->sharder->sizes;
    const ShardingQuery *query = &propagation->query;
    const Halo *halo = &query->halo;
    int axis = query->spec.axis;
    propagation->output_spec = sharding_make_spec(
        sizes->symbols, axis, abstract_value_get_dim(sharding_get_first_result(query), axis));
    SizeExpr *before = size_from_expr(sizes, halo->before),
             *row_count = size_from_expr(sizes, propagation->source_size);
    SizeExpr *after =
        size_from_expr(sizes, sym_scale(sizes->symbols, halo->after, 1, halo->upsampling - halo->stride));
    MATCH(before && after && row_count &&
          sharder_is_shardable_size(propagation->sharder, propagation->output_spec.units));
    const ShardRanges *output_ranges = size_get_shard_ranges(sizes, propagation->output_spec);
    SizeExpr *first = size_apply_operator(
        sizes, OP_Sub, size_apply_constant(sizes, OP_Mul, output_ranges->starts, halo->stride), before);
    SizeExpr *end = size_apply_operator(
        sizes, OP_Add, size_apply_constant(sizes, OP_Mul, output_ranges->stops, halo->stride), after);
    if (halo->kind == HALO_CROPPED) {
        first = size_apply_constant(sizes, OP_Div, size_apply_constant(sizes, OP_Max, first, 0),
                                    halo->upsampling);
        first = size_apply_operator(
            sizes, OP_Min, first,
            size_apply_constant(sizes, OP_Sub, size_apply_constant(sizes, OP_Max, row_count, 1), 1));
        first = size_apply_constant(sizes, OP_Mul, size_apply_constant(sizes, OP_Div, first, halo->stride),
                                    halo->stride);
        end =
            size_apply_constant(sizes, OP_Div, size_apply_constant(sizes, OP_Max, end, 0), halo->upsampling);
        end = size_apply_operator(
            sizes, OP_Min,
            size_apply_operator(sizes, OP_Max, end, size_apply_constant(sizes, OP_Add, first, 1)), row_count);
    } else if (halo->stride > 1) {
        // ONNX Runtime's strided pools produce one row even from an input that is shorter than the window.
        end = size_apply_operator(
            sizes, OP_Min, end,
            size_apply_constant(sizes, OP_Add, row_count, halo->zero_padding[0] + halo->zero_padding[1]));
        end = size_apply_operator(sizes, OP_Max, end, first); // for a result without rows
    }
    if (halo->keeps_phase) {
        SizeExpr *remaining_strides = size_apply_constant(
            sizes, OP_Div, size_apply_operator(sizes, OP_Sub, row_count, end), halo->stride);
        end = size_apply_operator(sizes, OP_Sub, row_count,
                                  size_apply_constant(sizes, OP_Mul, remaining_strides, halo->stride));
    }
    propagation->starts = first;
    propagation->stops = end;
    return true;
}

bool shard_is_sliceable_dtype(const Graph *graph, DType dtype) {
    int64_t opset = scope_get_opset(graph->root, "");
    const OpSchema *slice_schema = schema_find(OP_Slice, opset);
    return schema_allows_type(slice_schema, slice_schema->inputs, opset, CONTAINER_TENSOR, dtype);
}

// Slice and Concat accept no float8 and no packed dtype, so such a tensor can be neither split nor gathered.
static bool has_sliceable_dtypes(const ShardingQuery *query) {
    const Node *node = query->context->node;
    for (uint32_t i = 0; i < node->operand_count; i++)
        MATCH(query->input_axes[i] < 0 || shard_is_sliceable_dtype(query->context->analysis->graph,
                                                                   op_get_input(query->context, i)->dtype));
    for (uint32_t i = 0; i < node->output_count; i++)
        MATCH(query->output_axes[i] < 0 ||
              shard_is_sliceable_dtype(query->context->analysis->graph,
                                       abstract_value_get(&node->outputs[i])->dtype));
    return true;
}

// A standard operator that leaves a partial result runs in the accumulator dtype. An unknown operator may not
// support that dtype, so only its result is cast.
static bool plan_accumulator(Propagation *propagation) {
    const ShardingQuery *query = &propagation->query;
    const Node *node = query->context->node;
    DType dtype = sharding_get_first_result(query)->dtype;
    propagation->is_widened = op_get_info(node)->propagate_sharding &&
                              query->output_axes[0] == AXIS_REPLICATED &&
                              shard_get_accumulator_dtype(dtype) != dtype;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        bool needs_dtype = propagation->is_widened || query->input_axes[i] == AXIS_SINGLE_DEVICE;
        MATCH(!needs_dtype || !op_has_input(query->context, i) || op_get_input(query->context, i)->dtype);
    }
    return true;
}

static bool plan_propagation(Propagation *propagation) {
    ShardingQuery *query = &propagation->query;
    const Node *node = query->context->node;
    ShardingRule *rule = op_get_info(node)->propagate_sharding;
    query->is_exact = propagation->sharder->is_exact;
    MATCH(node->output_count &&
          (rule ? rule(query) : cut_info_propagate_sharding(propagation->sharder, query)));
    propagation->source_size = op_get_input(query->context, query->source_operand)->dims[query->spec.axis];
    MATCH(size_can_compute_spec(propagation->sharder->sizes, query->spec) && plan_operands(propagation));
    MATCH(has_sliceable_dtypes(query) && plan_accumulator(propagation));
    // Interleaved shards are gathered through a Reshape, which needs the rank.
    for (uint32_t i = 0; i < node->output_count && !sym_equals_constant(propagation->output_spec.outer, 1);
         i++)
        MATCH(query->output_axes[i] == AXIS_REPLICATED ||
              query->output_axes[i] < abstract_value_get(&node->outputs[i])->rank);
    if (query->halo.kind) return plan_halo(propagation);
    if (!query->result_spec.units) return true;
    propagation->output_spec = query->result_spec;
    return size_can_compute_spec(propagation->sharder->sizes, query->result_spec);
}

// Returns the size of the node's local output on the tiled axis.
static SizeExpr *compute_local_output_size(const Propagation *propagation) {
    SizeBuilder *sizes = propagation->sharder->sizes;
    if (propagation->query.halo.kind == HALO_CROPPED)
        return size_apply_constant(
            sizes, OP_Mul, size_apply_operator(sizes, OP_Sub, propagation->stops, propagation->starts),
            propagation->query.halo.upsampling);
    return size_apply_operator(sizes, OP_Mul,
                               size_get_shard_ranges(sizes, propagation->output_spec)->stored_rows,
                               size_from_expr(sizes, propagation->output_spec.outer));
}

static Value *emit_patched_operand(const Propagation *propagation, OperandPatch patch) {
    Sharder *sharder = propagation->sharder;
    Value *operand = node_get_operand(propagation->query.context->node, patch.operand);
    const AbstractValue *list = abstract_value_get(operand);
    SizeExpr *size = patch.value == LOCAL_SIZE ? compute_local_output_size(propagation)
                                               : size_make_constant(sharder->sizes, patch.value);
    int64_t count = abstract_value_count_elements(list);
    if (!list->literal || list->dtype != DT_INT64 || !size_is_uniform(size)) {
        Value *replicated = sharder_get_replicated(sharder, operand);
        return sharder_replace_list_element(sharder, replicated, count, patch.index,
                                            size_emit_local(sharder->sizes, size));
    }
    const int64_t *original_elements = abstract_value_load_data(sharder->analysis, list, sharder->scratch);
    int64_t *elements = CLONE(sharder->scratch, original_elements, count);
    elements[patch.index] = size->estimates[0];
    return builder_emit_ints(sharder->builder, elements, (size_t)count);
}

static void reshard_operand(const Propagation *propagation, size_t index) {
    Sharder *sharder = propagation->sharder;
    Input *input = &propagation->query.context->node->inputs[index];
    int axis = propagation->query.input_axes[index];
    DType dtype = abstract_value_get(input->value)->dtype;
    const OperandPatch *patch = &propagation->query.patches[propagation->query.patches[0].operand != index];
    if (index && patch->operand == index)
        builder_set_input(sharder->builder, input, emit_patched_operand(propagation, *patch));
    else if (propagation->starts && index == 0)
        builder_set_input(sharder->builder, input,
                          sharder_fetch_rows(sharder, input->value, axis, propagation->starts,
                                             propagation->stops, propagation->query.halo.zero_padding));
    else if (axis >= 0)
        sharder_use_shard(sharder, input, propagation->input_specs[index]);
    else if (axis == AXIS_SINGLE_DEVICE)
        builder_set_input(sharder->builder, input, sharder_mask_to_single_device(sharder, input->value));
    else
        sharder_use_replicated(sharder, input);
    if (propagation->is_widened)
        sharder_widen_input(sharder, input,
                            axis == AXIS_SINGLE_DEVICE ? shard_get_accumulator_dtype(dtype) : dtype);
}

static Value *crop_output(const Propagation *propagation, Value *output) {
    SizeBuilder *sizes = propagation->sharder->sizes;
    const Halo *halo = &propagation->query.halo;
    const ShardRanges *output_ranges = size_get_shard_ranges(sizes, propagation->output_spec);
    SizeExpr *offset = size_apply_constant(
        sizes, OP_Div, size_apply_constant(sizes, OP_Mul, propagation->starts, halo->upsampling),
        halo->stride);
    bool is_pure_upsampling =
        halo->upsampling > 1 && propagation->output_spec.units ==
                                    sym_scale(sizes->symbols, propagation->source_size, halo->upsampling, 0);
    if (is_pure_upsampling && offset == output_ranges->starts &&
        compute_local_output_size(propagation) == output_ranges->stored_rows)
        return output;
    return sharder_slice_local_rows(propagation->sharder, output, abstract_value_get(output)->rank,
                                    propagation->output_spec.axis,
                                    size_apply_operator(sizes, OP_Sub, output_ranges->starts, offset),
                                    size_apply_operator(sizes, OP_Sub, output_ranges->stops, offset));
}

static void update_local_op(const Propagation *propagation, Node *node) {
    Graph *graph = propagation->sharder->graph;
    const IntList *pads = &propagation->query.halo.pads;
    if (propagation->query.local_op)
        node_set_op(node, graph_get_known_op(graph, propagation->query.local_op));
    if (!pads->count) return;
    node_set_attrs(node, attrs_remove(graph->arena, node->attrs, "auto_pad"));
    node_set_attr(node, attr_from_ints(graph->arena, "pads", pads->items, (size_t)pads->count));
}

// Returns the largest fraction of the node's work on one device. The last shard is always among the largest.
static double estimate_max_work_fraction(const Propagation *propagation) {
    double units = MAX(sym_estimate(propagation->output_spec.units), 1);
    double fraction = ceil(units / (double)propagation->sharder->device_count) / units;
    if (propagation->query.halo.kind != HALO_CROPPED) return fraction;
    const SizeExpr *row_counts =
        size_apply_operator(propagation->sharder->sizes, OP_Sub, propagation->stops, propagation->starts);
    for (size_t device = 0; device < row_counts->count; device++)
        fraction = MAX(fraction, (double)row_counts->estimates[device] /
                                     MAX(sym_estimate(propagation->source_size), 1));
    return fraction;
}

static void mark_output_sharding(const Propagation *propagation, size_t index) {
    Sharder *sharder = propagation->sharder;
    Value *output = &propagation->query.context->node->outputs[index];
    DType dtype = abstract_value_get(output)->dtype;
    DType local_dtype = propagation->is_widened ? shard_get_accumulator_dtype(dtype) : dtype;
    if (!output->name->size) {
        sharder_mark_replicated(sharder, output, false);
    } else if (propagation->query.output_axes[index] == AXIS_REPLICATED) {
        sharder_record_partial_result(sharder, output, &propagation->query, local_dtype);
    } else {
        Value *shard =
            propagation->query.halo.kind == HALO_CROPPED ? crop_output(propagation, output) : output;
        sharder_mark_tiled(
            sharder, output,
            sharding_spec_set_axis(propagation->output_spec, propagation->query.output_axes[index]),
            sharder_emit_cast(sharder, shard, local_dtype, dtype));
        if (propagation->is_widened) sharder_widen_output(sharder, output);
    }
}

bool sharder_propagate_sharding(Sharder *sharder, const OpContext *context, size_t source_operand,
                                ShardingSpec spec) {
    Node *node = context->node;
    MATCH(spec.axis < op_get_input(context, source_operand)->rank);
    Propagation propagation = {
        .sharder = sharder,
        .query = sharding_make_query(context, sharder->device_count, source_operand, spec, sharder->scratch),
        .input_specs = NEW_ARRAY(sharder->scratch, ShardingSpec, node->operand_count)};
    MATCH(plan_propagation(&propagation));
    if (propagation.query.source_operand != source_operand)
        pass_emit_remark(sharder->run, node,
                         "the result is quantised, so the filters are sharded instead of the rows; see "
                         "parameter \"exact\"");
    sharder_count_flops(sharder, context, estimate_max_work_fraction(&propagation));
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (op_has_input(context, i)) reshard_operand(&propagation, i);
    update_local_op(&propagation, node);
    for (uint32_t i = 0; i < node->output_count; i++) mark_output_sharding(&propagation, i);
    sharder->sharded_node_count++;
    return true;
}
