#include "backend/lower/graphengine.h"

#include "analysis/totals.h"
#include "ops/graphengine/descriptor.h"

#include <stdckdint.h>

static Slot *emit_described_shape(Lowering *lowering, const GeDescriptor *descriptor) {
    return descriptor->dtype && ge_descriptor_count_elements(descriptor) >= 0
               ? lower_emit_static_shape(lowering, descriptor->dtype, descriptor->rank, descriptor->sizes)
               : nullptr;
}

bool lower_convert_graphengine_constant(Lowering *lowering, Node *node, Instruction **launch) {
    GeDescriptor descriptor = ge_descriptor_read_output(node);
    Slot *shape = emit_described_shape(lowering, &descriptor);
    if (!shape) {
        lowering->is_pinned = true; // two such constants differ even if their attributes are equal
        return lower_convert_operator(lowering, node, launch);
    }
    *launch = nullptr;
    const Literal *literal = attrs_get_tensor(node->attrs, "value");
    LoweredTensor *tensor = lower_get_tensor(lowering, node->outputs);
    if (literal && (int64_t)literal->blob->size == shape->bytes) {
        Arena *arena = lowering->graph->arena;
        *tensor = lower_emit_constant(lowering,
                                      attrs_set(arena, nullptr, attr_from_tensor(arena, "value", literal)));
    } else {
        Block *init = lowering->stages[STAGE_INIT];
        Instruction *feed = instruction_new(lowering, init, PB_ConstData, (Slots){}, 1);
        PUSH(lowering->arena, init->sources, feed);
        instruction_annotate_string(
            lowering, feed, ANNOTATION_FEED,
            arena_printf(lowering->graph->arena, "weight:%s", node->outputs->name->string));
        instruction_annotate_int(lowering, feed, ANNOTATION_WEIGHT_BYTES, shape->bytes);
        instruction_annotate_int(lowering, feed, ANNOTATION_PARAMETERS,
                                 ge_descriptor_count_elements(&descriptor));
        tensor->host = feed->outputs;
    }
    tensor->shape = shape;
    return true;
}

Slot *lower_find_descriptor_shape(Lowering *lowering, const Node *node, size_t index) {
    if (!ge_schema_has_domain(node)) return nullptr;
    GeDescriptor descriptor = ge_descriptor_read_input(node, index);
    return emit_described_shape(lowering, &descriptor);
}

bool lower_has_data_independent_shapes(const Node *node) {
    const GeSchema *schema = ge_schema_find(node);
    return schema->equivalent && schema->family != GE_FAMILY_RESHAPE && schema->family != GE_FAMILY_PAD &&
           schema->family != GE_FAMILY_TRANSPOSE && schema->family != GE_FAMILY_SELECTION;
}

// Returns the end of the last buffer that GraphEngine gave to an output of `node`, or 0.
static int64_t find_buffer_end(const Node *node) {
    const Attr *offsets = attrs_find_list(node->attrs, "output_i", ATTR_INT);
    if (!offsets || !ge_schema_has_domain(node) || !node->operand_count) return 0;
    int64_t max_end = 0, end;
    for (size_t i = 0; i < MIN(offsets->count, node->output_count); i++)
        if (!ckd_add(&end, offsets->ints[i], attrs_get_int(node->outputs[i].info.attrs, "size", 0)))
            max_end = MAX(max_end, end);
    return max_end;
}

// "memory_size" includes the graph's inputs and outputs, which are not in Passbook's arena.
void lower_report_graphengine_arena(PassRun *run) {
    const Attrs *attrs = run->graph->root->info->attrs;
    if (!scope_get_opset(run->graph->root, GRAPHENGINE_DOMAIN)) return;
    int64_t total_bytes = attrs_get_int(attrs, "model.memory_size", 0), bytes = 0;
    if (total_bytes > 0) {
        bytes = total_bytes - MAX(attrs_get_int(attrs, "model.zero_copy_memory_size", 0), 0);
    } else {
        EACH (node, run->graph->nodes) bytes = MAX(bytes, *node ? find_buffer_end(*node) : 0);
    }
    if (bytes > 0) pass_set_stat(run, "graphengine_arena_bytes", bytes);
}
