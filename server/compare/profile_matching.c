// The statistics are a 64-bit count, that many keys by node id (0 for none), and the encoded Measurements.
#include "compare/profile_matching.h"

#include "compare/measurement_codec.h"
#include "ir/matching/fingerprint.h"
#include "ir/order.h"

typedef struct {
    const Fingerprint *fingerprints;
    uint64_t functions; // a hash of all functions, for the calls that could not be inlined
    uint64_t *keys;     // by node id
} KeyBuilder;

static void hash_integer(Hasher *hasher, uint64_t value) {
    hasher_update(hasher, &value, sizeof value);
}

static uint64_t compute_key(const KeyBuilder *builder, const Node *node) {
    Hasher hasher = hasher_new();
    if (node_get_opcode(node) == OP_Data) {
        hasher_update(&hasher, node->outputs->name->string, node->outputs->name->size + 1);
        hash_integer(&hasher, node->outputs->info.type ? node->outputs->info.type->dtype : DT_UNDEFINED);
    }
    if (node_get_opcode(node) != OP_Data || attrs_find(node->attrs, "default"))
        hash_integer(&hasher, builder->fingerprints[node->id].local);
    if (node_is_operation(node))
        hash_integer(&hasher, (uint64_t)scope_get_opset(node->scope, node->op->domain));
    hash_integer(&hasher, node->output_count);
    for (const Input *input = node->inputs; input < node->inputs + node->input_count; input++) {
        if (input_is_control(input)) continue;
        hash_integer(&hasher, input->value ? builder->keys[input->value->node->id] : 0);
        hash_integer(&hasher, input->value ? (uint64_t)input->value->port : 0);
    }
    for (const Scope *body = node->bodies; body; body = body->next_body)
        hash_integer(&hasher, builder->fingerprints[body->output->id].upstream);
    if (node->bodies || node_get_callee(node)) hash_integer(&hasher, builder->functions);
    uint64_t key;
    memcpy(&key, hasher_finish(&hasher).bytes, sizeof key);
    return key | 1;
}

// Returns the keys of the root's nodes, by id.
static const uint64_t *compute_keys(Arena *arena, Graph *graph) {
    Nodes nodes = fingerprint_flatten_graph(graph, arena);
    KeyBuilder builder = {.fingerprints = fingerprint_compute_all(graph, nodes, arena),
                          .keys = NEW_ARRAY(arena, uint64_t, graph->nodes.count)};
    Scopes functions = graph_list_functions(graph, arena);
    EACH (function, functions) builder.functions += builder.fingerprints[(*function)->output->id].upstream;
    EACH (node, nodes) {
        cancellation_check();
        if ((*node)->scope == graph->root) builder.keys[(*node)->id] = compute_key(&builder, *node);
    }
    return builder.keys;
}

void profile_encode_statistics(const TestModel *model, const Measurements *measurements, Buffer *out) {
    uint64_t count = model->graph->nodes.count;
    buffer_append(out, &count, sizeof count);
    buffer_append(out, compute_keys(measurements->arena, model->graph), count * sizeof(uint64_t));
    measurement_codec_encode(measurements, out);
}

typedef struct {
    const TestModel *model;
    Measurements profiled;  // by the node ids of the profiled model
    uint32_t *profiled_ids; // by node id in `model->graph`; 0 for a stale node
    Measurements *result;
} Matcher;

// A node that the profile has under the same key and id is preferred to a duplicate with that key.
static void match_nodes(Matcher *matcher, const uint64_t *profiled_keys, size_t count) {
    Arena *arena = matcher->result->arena;
    Graph *graph = matcher->model->graph;
    HashMap by_key = hash_map_new(arena);
    for (size_t id = 1; id < count; id++)
        if (profiled_keys[id])
            hash_map_get_or_add(&by_key, HASH_KEY(profiled_keys[id]))->value = (void *)&profiled_keys[id];
    const uint64_t *keys = compute_keys(arena, graph);
    matcher->profiled_ids = NEW_ARRAY(arena, uint32_t, graph->nodes.count);
    for (size_t id = 1; id < graph->nodes.count; id++) {
        if (!keys[id]) continue;
        const uint64_t *found = id < count && profiled_keys[id] == keys[id]
                                    ? &profiled_keys[id]
                                    : hash_map_get(&by_key, HASH_KEY(keys[id]));
        if (found) matcher->profiled_ids[id] = (uint32_t)(found - profiled_keys);
    }
}

// A call or a partition gets the sum of the times of its nodes, and is stale if one of them is.
static void add_node_measurements(const Matcher *matcher) {
    const TestModel *model = matcher->model;
    Measurements *result = matcher->result;
    NodeMeasurement *sums = NEW_ARRAY(result->arena, NodeMeasurement, model->stored->nodes.count);
    Nodes nodes = scope_get_nodes(model->graph->root);
    EACH (node, nodes) {
        if (!node_is_operation(*node) && node_get_opcode(*node) != OP_Data) continue;
        uint32_t profiled_id = matcher->profiled_ids[(*node)->id];
        double duration_us = measurements_find_duration_us(&matcher->profiled, profiled_id);
        for (const Node *layer = test_model_find_layer(model, *node); layer; layer = layer->scope->owner) {
            if (!profiled_id) PUSH(result->arena, result->stale_nodes, layer->id);
            if (duration_us >= 0)
                sums[layer->id] = (NodeMeasurement){layer->id, sums[layer->id].duration_us + duration_us};
        }
    }
    for (size_t id = 0; id < model->stored->nodes.count; id++)
        if (sums[id].node) PUSH(result->arena, result->durations, sums[id]);
}

static void add_tensor_measurements(const Matcher *matcher) {
    const TestModel *model = matcher->model;
    EACH (node, model->stored->nodes) {
        for (uint32_t port = 0; *node && node_get_opcode(*node) != OP_Const && port < (*node)->output_count;
             port++) {
            const Value *value = test_model_find_tensor(model, &(*node)->outputs[port]);
            const TensorMeasurement *found =
                value ? measurements_find_tensor(&matcher->profiled, matcher->profiled_ids[value->node->id],
                                                 (uint32_t)value->port)
                      : nullptr;
            if (found)
                PUSH(matcher->result->arena, matcher->result->tensors,
                     (TensorMeasurement){.node = (*node)->id,
                                         .port = port,
                                         .statistics = found->statistics,
                                         .max_bytes = found->max_bytes});
        }
    }
}

bool profile_match_graph(Arena *arena, Bytes statistics, const TestModel *model, unsigned needs,
                         Measurements *measurements, Error *error) {
    const uint64_t *words = (const uint64_t *)statistics.data;
    if (statistics.size < sizeof *words || *words >= statistics.size / sizeof *words)
        return fail(error, ERROR_UNPROCESSABLE, "the stored profile (%zu bytes) is malformed; run check",
                    statistics.size);
    size_t offset = (1 + *words) * sizeof *words;
    Matcher matcher = {.model = model, .result = measurements};
    *measurements = (Measurements){.arena = arena};
    TRY(measurement_codec_decode(arena, (Bytes){statistics.data + offset, statistics.size - offset}, needs,
                                 &matcher.profiled, error));
    match_nodes(&matcher, words + 1, *words);
    add_node_measurements(&matcher);
    add_tensor_measurements(&matcher);
    measurements_sort(measurements);
    return true;
}
