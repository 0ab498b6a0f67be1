// Narrows the inputs and outputs of which a rank needs or computes only a range, such as KV caches.
#include "ir/order.h"
#include "ops/context.h"
#include "ops/sharding/sharded_graph.h"
#include "transforms/ranks/rank_builder.h"
#include "transforms/ranks/weight_view.h"

static const Type *narrow_type(Arena *arena, const Type *type, RankSlice slice) {
    if (!type || slice.axis >= type->rank) return type;
    Type *narrowed = CLONE(arena, type, 1);
    Dim *dims = CLONE(arena, type->dims, type->rank);
    dims[slice.axis] = (Dim){.has_size = true, .size = slice.stop - slice.start};
    narrowed->dims = dims;
    return narrowed;
}

static void narrow_value(RankBuilder *builder, Value *value, RankSlice slice) {
    value_set_type(value, narrow_type(builder->arena, value->info.type, slice));
    EACH_USE (use, value) {
        if (use->capture) narrow_value(builder, use->capture->outputs, slice);
        if (!use->info) continue;
        ValueInfo *info = CLONE(builder->arena, use->info, 1);
        info->type = narrow_type(builder->arena, info->type, slice);
        input_set_info(use, info);
    }
}

static void add_slice(RankBuilder *builder, Value *value, RankSlice slice) {
    slice.name = value->name->string;
    narrow_value(builder, value, slice);
    PUSH(builder->arena, builder->rank->slices, slice);
}

static void convert_to_identity(Node *node) {
    node_set_op(node, graph_get_known_op(node->scope->graph, OP_Identity));
    node_set_attrs(node, nullptr);
    while (node->operand_count > 1) node_remove_last_operand(node);
}

// Reads the range that the operand of `gather` holds on this rank, which overlaps others if heads are
// replicated. Returns false, on every rank alike, unless a tensor cut has marked the output as local.
static bool read_gathered_range(const RankBuilder *builder, const Node *gather, RankSlice *slice) {
    size_t rank_count = builder->source->rank_count;
    int64_t row_count = attrs_get_int(gather->annotations, ANNOTATION_STORED_ROWS, 0);
    const Literal *literal = value_get_literal(node_get_operand(gather, 1));
    MATCH(row_count > 0 && literal && literal->dtype == DT_INT64 && (size_t)literal->count == rank_count + 1);
    const int64_t *bounds = blob_load(&builder->graph->weights, literal->blob, builder->arena);
    MATCH(row_count <= bounds[rank_count]);
    for (size_t i = 0; i < rank_count; i++)
        MATCH(bounds[i] >= 0 && bounds[i] <= bounds[rank_count] - row_count);
    *slice = (RankSlice){.axis = (int)attrs_get_int(gather->attrs, "axis", 0),
                         .start = bounds[builder->index],
                         .stop = bounds[builder->index] + row_count};
    return true;
}

void rank_slice_outputs(RankBuilder *builder) {
    const Node *output = builder->graph->root->output;
    for (uint32_t i = 0; i < output->operand_count; i++) {
        Value *value = node_get_operand(output, i);
        RankSlice slice;
        if (node_get_opcode(value->node) != PB_AllGather || value->use_count != 1 ||
            !read_gathered_range(builder, value->node, &slice))
            continue;
        convert_to_identity(value->node);
        add_slice(builder, value, slice);
    }
}

typedef struct {
    Analysis *analysis;
    const bool *is_device_dependent; // by node id
    Nodes slices, shapes;            // the consumers of the input, by operator
    RankSlice range;                 // that all of `slices` select
} InputUses;

static bool read_slice_range(Analysis *analysis, Node *node, RankSlice *range) {
    OpContext context = op_make_context(analysis, node);
    const AbstractValue *input = op_get_input(&context, 0);
    SliceAxis slices[MAX_RANK];
    MATCH(input->rank > 0 && op_read_slice_axes(&context, slices));
    int sliced_count = 0;
    for (int axis = 0; axis < input->rank; axis++) {
        const SliceAxis *slice = &slices[axis];
        if (!slice->is_sliced) continue;
        MATCH(slice->step == 1 && sym_is_constant(slice->start) && sym_is_constant(slice->size) &&
              sym_is_constant(input->dims[axis]));
        *range = (RankSlice){.axis = axis,
                             .start = slice->start->constant,
                             .stop = slice->start->constant + slice->size->constant};
        sliced_count++;
    }
    return sliced_count == 1;
}

// Returns whether only Shape nodes and equal device-dependent Slices read `value`, and lists them.
static bool collect_input_uses(InputUses *uses, const Value *value, Arena *arena) {
    EACH_USE (use, value) {
        Node *node = use->user;
        RankSlice range = {};
        if (use->capture) {
            MATCH(collect_input_uses(uses, use->capture->outputs, arena));
        } else if (node_get_opcode(node) == OP_Shape) {
            PUSH(arena, uses->shapes, node);
        } else {
            MATCH(node_get_opcode(node) == OP_Slice && !input_get_index(use) && node_get_operand(node, 1) &&
                  uses->is_device_dependent[value_get_origin(node_get_operand(node, 1))->node->id] &&
                  read_slice_range(uses->analysis, node, &range));
            MATCH(!uses->slices.count ||
                  (range.axis == uses->range.axis && range.start == uses->range.start &&
                   range.stop == uses->range.stop));
            uses->range = range;
            PUSH(arena, uses->slices, node);
        }
    }
    return true;
}

// Makes the Shape `node` return the sizes of the whole input, by adding the entries that the rank lacks.
static void restore_whole_shape(RankBuilder *builder, Analysis *analysis, Node *node, RankSlice range) {
    OpContext context = op_make_context(analysis, node);
    const AbstractValue *input = op_get_input(&context, 0);
    int start, end;
    op_read_shape_range(&context, input->rank, &start, &end);
    if (range.axis < start || range.axis >= end) return;
    int64_t missing[MAX_RANK] = {};
    missing[range.axis - start] = input->dims[range.axis]->constant - (range.stop - range.start);
    Value *operands[] = {
        node_add(node, OP_Shape, node->attrs, &node->inputs[0].value, 1, 1)->outputs,
        constant_add(node, rank_create_literal(builder, DT_INT64, 1, &(int64_t){end - start}, missing))};
    node_set_op(node, graph_get_known_op(builder->graph, OP_Add));
    node_set_attrs(node, nullptr);
    node_set_operands(node, operands, COUNT_OF(operands));
}

// Narrows the default of `input`, if it has one. Returns false, and changes nothing, if that is not possible.
static bool narrow_default(const RankBuilder *builder, Node *input, RankSlice range) {
    if (!attrs_find(input->attrs, "default")) return true;
    const Literal *whole = attrs_get_tensor(input->attrs, "default");
    MATCH(whole && whole->rank == abstract_value_get(input->outputs)->rank);
    const Literal *part =
        weight_view_slice(builder->source->weights, whole, range.axis, range.start, range.stop - range.start);
    if (part) node_set_attr(input, attr_from_tensor(builder->arena, "default", part));
    return part;
}

void rank_slice_inputs(RankBuilder *builder, Analysis *analysis, const bool *is_device_dependent) {
    Nodes inputs = scope_list_inputs(builder->graph->root, builder->arena);
    EACH (input, inputs) {
        cancellation_check();
        InputUses uses = {.analysis = analysis, .is_device_dependent = is_device_dependent};
        if (!collect_input_uses(&uses, (*input)->outputs, builder->arena) || !uses.slices.count ||
            !narrow_default(builder, *input, uses.range))
            continue;
        EACH (node, uses.shapes) restore_whole_shape(builder, analysis, *node, uses.range);
        EACH (node, uses.slices) convert_to_identity(*node);
        add_slice(builder, (*input)->outputs, uses.range);
    }
}
