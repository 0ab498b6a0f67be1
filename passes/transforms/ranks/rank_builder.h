// The state and the steps that build one rank's model from a private copy of the graph. Internal to
// passes/transforms/ranks.
#pragma once

#include "analysis/analysis.h"
#include "ir/edit.h"
#include "ir/rank.h"

typedef struct {
    const RankSource *source; // the export
    size_t index;             // of the rank
    Rank *rank;               // the result
    Graph *graph;             // rank->graph
    Arena *arena;             // that of `graph`
    Value *token;             // the result of the latest communication in the current scope
    Error *error;             // set by a step that fails
} RankBuilder;

// Returns a literal with a copy of `data`, which outlives the rank's graph.
const Literal *rank_create_literal(const RankBuilder *builder, DType dtype, int rank, const int64_t *sizes,
                                   const void *data);
// Returns the type of `value` with only the sizes that `analysis` proved, or nullptr unless it is a tensor of
// a known dtype.
const Type *rank_infer_tensor_type(Analysis *analysis, const Value *value);
// Declares `value` as a token, and makes it `builder->token`.
void rank_set_token(RankBuilder *builder, Value *value);

// Puts the dynamic sizes of the graph inputs `inputs` into `builder->token`. The next communication fails if
// they differ between its ranks.
void rank_check_input_sizes(RankBuilder *builder, Nodes inputs);

// An operator of libpassbook_ort.so.
typedef struct {
    const char *op;          // its name in the domain "passbook"
    const Attrs *attrs;      // without those that all such operators have
    Values operands;         // without the token
    const Type *result_type; // nullptr if the token is its only output
    int64_t ordinal;         // equal on all the ranks that take part
} Communication;
// Adds `communication` beside `anchor`. It runs after `builder->token`, and its last output replaces that.
Node *rank_add_communication(RankBuilder *builder, Node *anchor, Communication communication);

// Replaces the collectives of a sharded graph by chained communications. `analysis` has inferred the graph.
[[nodiscard]] bool rank_chain_collectives(RankBuilder *builder, Analysis *analysis);
// Fails unless a rank can run each collective of `graph`, which is sharded for `device_count` devices.
[[nodiscard]] bool rank_check_collectives(Graph *graph, int64_t device_count, Error *error);
// Removes the AllGather of each output that stays sharded, and lists the output in the rank's slices.
void rank_slice_outputs(RankBuilder *builder);
// Narrows each input that is read only through device-dependent Slices, and lists it in the rank's slices.
// `is_device_dependent` is indexed by node id.
void rank_slice_inputs(RankBuilder *builder, Analysis *analysis, const bool *is_device_dependent);
// Specializes the sharded graph for the rank.
[[nodiscard]] bool rank_build_shard(RankBuilder *builder);

// The assignment of a staged graph's nodes to ranks, and the tensors that pass between them.
typedef struct StagePlan StagePlan;
// Inlines the `stage_count` stages of `graph`, and plans their transfers. Fails if a tensor cannot be sent.
[[nodiscard]] bool rank_plan_stages(Graph *graph, size_t stage_count, StagePlan **result, Error *error);
// Reduces a copy of the planned graph to the rank's stage.
void rank_build_stage(RankBuilder *builder, const StagePlan *plan);
