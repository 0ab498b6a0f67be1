// A version that is prepared for ONNX Runtime. Create it with test_model_from_graph(), and pass it to a
// Comparator.
#pragma once

#include "base/json_read.h"
#include "codec/rope.h"
#include "ir/graph.h"

typedef struct {
    const char *label;          // as in "version 3"
    Graph *stored;              // the version as it was loaded
    Graph *graph;               // `stored`, or a copy that has been made runnable
    const char *failure_reason; // why it cannot be run; else nullptr
    int64_t random_node_count;  // the nodes that draw random numbers
    Digest random_identity;     // the same for graphs that draw the same random numbers
    // By node id in `graph`: the node of `stored` that it was inlined or merged from. nullptr if none was.
    const uint32_t *source_ids;
    HashMap call_results; // of a flattened model: the tensors that replace the outputs of inlined calls
} TestModel;

// Merges the ranks of a sharded graph, and seeds random operators. `inline_calls` also moves the tensors
// inside calls to the root. `stored` is not changed. A failure is recorded in `failure_reason`.
TestModel test_model_from_graph(Arena *arena, Graph *stored, const char *label, bool inline_calls);
// Returns a model whose graph is a copy of `stored`, with its calls, partitions and kernels inlined, for a
// profile.
TestModel test_model_flatten(Arena *arena, Graph *stored, const char *label);
// Returns the layer that `node` of the model's root belongs to, or nullptr. A layer is a node of the stored
// graph that is in the root or in a partition.
const Node *test_model_find_layer(const TestModel *test_model, const Node *node);
// Returns the tensor in the root of a flattened model that equals `value` of the stored graph, or nullptr.
const Value *test_model_find_tensor(const TestModel *test_model, const Value *value);
// Sets `*result` to a copy of `stored` with the same ids, whose new weights stay in memory. It shares
// immutable data with `stored`, which must outlive it.
[[nodiscard]] bool test_model_copy_graph(Arena *arena, const Graph *stored, Graph **result, Error *error);
// Returns the names of the outputs, without duplicates.
json_t *test_model_list_outputs(Arena *arena, const TestModel *test_model);
// Serialises the model as ONNX, with the tensors named in `probes` as additional outputs. `*external` stays
// empty unless the model is too large for one protobuf. An execution graph is serialised as its plan, without
// probes.
[[nodiscard]] bool test_model_write_onnx(Arena *arena, const TestModel *test_model, const json_t *probes,
                                         Rope **model, Rope **external, Error *error);

// Returns the input specs for input_generator_init(): the types and value constraints of the inputs that
// either graph requires, and of those with a default that `supplied` names.
json_t *compare_describe_inputs(Arena *arena, Graph *from, Graph *to, const json_t *supplied);
// Returns an array with one sentence for each difference between the graphs' inputs and outputs. With
// `allows_conversion`, a change between floating-point dtypes is none.
json_t *compare_list_interface_changes(Arena *arena, Graph *from, Graph *to, bool allows_conversion);
