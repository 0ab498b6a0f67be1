// Rewrites a graph according to a TensorPlan. Tensors have their original abstract values throughout, and the
// Sharder's TensorSharding of each holds its local value.
#pragma once

#include "transforms/shard/tensor/plan.h"

// rewrite.c
// Makes the chosen members run on shards, and adds the slices and collectives between the regions.
void tensor_emit_sharded_graph(TensorPlan *plan);

// shards.c
// Returns the device's shard of `whole`, which has `rank` axes, as `port` of `member` needs it.
Value *tensor_emit_shard(Sharder *sharder, const Member *member, const FactorPort *port, Value *whole,
                         int rank);
// Returns the unsharded value of `tensor`, which `port` of `member` shards. With `is_local_output`, the
// result is a bare AllGather, which an export by rank omits.
Value *tensor_emit_gather(Sharder *sharder, const Member *member, const FactorPort *port, Value *tensor,
                          bool is_local_output);
// Returns `shard` with zeros at the indices that the device stores but does not own. `shape` is that of the
// unsharded tensor.
Value *tensor_emit_overlap_mask(Sharder *sharder, const Member *member, const FactorPort *port, Value *shard,
                                const AbstractValue *shape);
// Converts the `indices` of a lookup to rows of the device's shard of the table. Sets `*is_owned` to whether
// the device owns each row, with a trailing axis of size 1.
Value *tensor_emit_local_indices(Sharder *sharder, const Member *member, Value *indices,
                                 const AbstractValue *shape, Value **is_owned);
// Returns `value` where `condition` holds, and zeros elsewhere.
Value *tensor_emit_masked(Sharder *sharder, Value *condition, Value *value, DType dtype);
