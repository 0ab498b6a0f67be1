// Partial results of float16 and bfloat16 are computed and combined in float32. A partial sum can overflow
// float16 although the total does not, and runtimes accumulate the unsharded sum in float32 too.
#include "transforms/shard/sharder.h"

DType shard_get_accumulator_dtype(DType dtype) {
    return dtype == DT_FLOAT16 || dtype == DT_BFLOAT16 ? DT_FLOAT32 : dtype;
}

Value *sharder_emit_cast(Sharder *sharder, Value *value, DType source_dtype, DType target_dtype) {
    if (source_dtype == target_dtype) return value;
    return BUILD(sharder->builder, OP_Cast,
                 builder_add_int_attr(sharder->builder, nullptr, "to", target_dtype), value);
}

static const Type *widen_type(const Sharder *sharder, const Type *type) {
    if (!type || shard_get_accumulator_dtype(type->dtype) == type->dtype) return type;
    Type *widened = CLONE(sharder->graph->arena, type, 1);
    widened->dtype = shard_get_accumulator_dtype(type->dtype);
    return widened;
}

void sharder_widen_input(Sharder *sharder, Input *input, DType dtype) {
    builder_set_input(sharder->builder, input,
                      sharder_emit_cast(sharder, value_get_origin(input->value), dtype,
                                        shard_get_accumulator_dtype(dtype)));
    if (!input->info) return;
    ValueInfo *info = CLONE(sharder->graph->arena, input->info, 1);
    info->type = widen_type(sharder, info->type);
    input_set_info(input, info);
}

void sharder_widen_output(Sharder *sharder, Value *output) {
    const Type *type = widen_type(sharder, output->info.type);
    if (type != output->info.type) value_set_type(output, type);
}
