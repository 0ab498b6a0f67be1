#include "compare/test_model.h"

#include "analysis/effects.h"
#include "codec/protobuf/onnx_fields.h"
#include "codec/protobuf/wire_write.h"
#include "formats/onnx/onnx.h"
#include "formats/plan/plan_export.h"
#include "ir/order.h"
#include "ir/overlay_store.h"
#include "ir/plan/plan.h"
#include "ir/schema/schema.h"
#include "manager/runner.h"
#include "ops/sharding/sharded_graph.h"
#include "passes/builtin.h"
#include "runtime/onnxruntime/runtime.h"

bool test_model_copy_graph(Arena *arena, const Graph *stored, Graph **result, Error *error) {
    Graph *copy = *result = graph_new(arena, stored->weights.store);
    Records records = {};
    overlay_store_attach(&copy->weights);
    EACH (scope, stored->scopes)
        if (*scope) PUSH(arena, records.scopes, record_from_scope(arena, *scope));
    EACH (node, stored->nodes) {
        if (!*node) continue;
        NodeRecord *record = record_from_node(arena, *node);
        record->op = graph_intern_op(copy, record->op->domain, record->op->name);
        record->name = graph_intern_name(copy, (Bytes){record->name->string, record->name->size});
        for (OutputRecord *output = record->outputs; output < record->outputs + record->output_count;
             output++)
            output->name = graph_intern_name(copy, (Bytes){output->name->string, output->name->size});
        PUSH(arena, records.nodes, record);
    }
    TRY(graph_restore(copy, &records, error));
    graph_reserve_ids(copy, (uint32_t)stored->nodes.count, (uint32_t)stored->scopes.count);
    return true;
}

// Replaces test_model->graph by a copy, once.
static bool copy_graph(Arena *arena, TestModel *test_model, Error *error) {
    return test_model->graph != test_model->stored ||
           test_model_copy_graph(arena, test_model->stored, &test_model->graph, error);
}

static const Node *find_source_node(const TestModel *test_model, uint32_t id) {
    return graph_find_node(test_model->stored, test_model->source_ids ? test_model->source_ids[id] : id);
}

// An inlined node has two origins: the call, and the node of the function, which every call shares.
static void update_source_ids(Arena *arena, TestModel *test_model, uint32_t old_count, const Delta *delta) {
    uint32_t *source_ids = NEW_ARRAY(arena, uint32_t, test_model->graph->nodes.count);
    for (uint32_t id = 0; id < old_count; id++)
        source_ids[id] = test_model->source_ids ? test_model->source_ids[id] : id;
    EACH (change, delta->nodes) {
        if (change->before) continue;
        EACH (origin, change->origins) {
            const Node *source = find_source_node(test_model, *origin);
            if (source && node_is_operation(source) && !scope_is_function(scope_get_top_level(source->scope)))
                source_ids[change->after->id] = source->id;
        }
    }
    test_model->source_ids = source_ids;
}

// Runs the pass of `request`, which is as for registry_parse_step(), on a copy.
static bool apply_pass(Arena *arena, TestModel *test_model, json_t *request, Error *error) {
    PassStep step;
    PassResult result;
    json_own(arena, request);
    TRY(copy_graph(arena, test_model, error) &&
        registry_parse_step(&builtin_passes, arena, request, &step, error));
    uint32_t old_count = (uint32_t)test_model->graph->nodes.count;
    TRY(runner_run_step(test_model->graph, &step, nullptr, arena, &result, error));
    update_source_ids(arena, test_model, old_count, &result.delta);
    return true;
}

// A node keeps its id from version to version, so with that as its seed it draws the same numbers in each.
static bool seed_random_nodes(Arena *arena, TestModel *test_model, Error *error) {
    EffectCache effects = {.scopes = hash_map_new(arena)};
    Hasher identity = hasher_new();
    EACH (entry, test_model->stored->nodes) {
        const Node *node = *entry;
        if (!node || node->bodies || node_get_callee(node) ||
            effect_classify_node(&effects, node) != EFFECT_RANDOM)
            continue;
        test_model->random_node_count++;
        if (attrs_find(node->attrs, "seed")) continue;
        hasher_update(&identity, &node->id, sizeof node->id);
        TRY(copy_graph(arena, test_model, error));
        node_set_attr(graph_find_node(test_model->graph, node->id),
                      node_get_opcode(node) == OP_Dropout ? attr_from_int(arena, "seed", node->id)
                                                          : attr_from_float(arena, "seed", node->id));
    }
    test_model->random_identity = hasher_finish(&identity);
    return true;
}

static bool has_calls(const Graph *graph) {
    EACH (node, graph->nodes)
        if (*node && (node_get_opcode(*node) == OP_Call || node_get_opcode(*node) == OP_PartitionedCall))
            return true;
    return false;
}

// Returns whether `node` is, or loads, an operator that can draw random numbers.
static bool may_be_random(EffectCache *effects, const Node *node) {
    if (node_get_opcode(node) != PB_LoadOperator)
        return !node->bodies && effect_classify_node(effects, node) == EFFECT_RANDOM;
    OpCode opcode = opcode_find(attrs_get_string(node->annotations, "domain", ""),
                                attrs_get_string(node->annotations, ANNOTATION_OP, ""));
    if (opcode == OP_Dropout) return attrs_get_int(node->annotations, "inputs", 0) > 2;
    return opcode != OP_Unknown && schema_get_versions(opcode).items->randomness == RANDOM_ALWAYS;
}

// Schedules an execution graph that lacks its tables. Its nodes share operators, so it cannot be seeded by
// node.
static bool prepare_plan(Arena *arena, TestModel *test_model, Error *error) {
    EffectCache effects = {.scopes = hash_map_new(arena)};
    Hasher identity = hasher_new();
    EACH (node, test_model->stored->nodes)
        test_model->random_node_count += *node && may_be_random(&effects, *node);
    if (test_model->random_node_count)
        hasher_update(&identity, (const void *)&test_model->stored, sizeof(Graph *));
    test_model->random_identity = hasher_finish(&identity);
    return plan_open_scheduled(test_model->stored, arena, &(Plan){}, error) ||
           apply_pass(arena, test_model, json_string("schedule"), error);
}

static bool prepare_compute_graph(Arena *arena, TestModel *test_model, bool inline_calls, Error *error) {
    const Graph *stored = test_model->stored;
    return seed_random_nodes(arena, test_model, error) &&
           (!sharding_find_device_id_input(test_model->stored) ||
            apply_pass(arena, test_model, json_string("merge-ranks"), error)) &&
           (!inline_calls || !has_calls(stored) ||
            apply_pass(arena, test_model, json_string("inline"), error));
}

TestModel test_model_from_graph(Arena *arena, Graph *stored, const char *label, bool inline_calls) {
    TestModel test_model = {.label = label, .stored = stored, .graph = stored};
    Error error;
    bool is_runnable = plan_find_main(stored)
                           ? prepare_plan(arena, &test_model, &error)
                           : prepare_compute_graph(arena, &test_model, inline_calls, &error);
    if (is_runnable) return test_model;
    return (TestModel){.label = label,
                       .stored = stored,
                       .graph = stored,
                       .failure_reason = arena_strdup(arena, error.message)};
}

// Returns the root's calls, partitions and kernels that are not in `tried`, and adds them to it.
static Nodes list_untried_calls(Arena *arena, Scope *root, HashMap *tried) {
    Nodes calls = {}, nodes = scope_get_nodes(root);
    EACH (node, nodes) {
        if (!node_get_callee(*node) && !node_is_wrapper(*node)) continue;
        HashMapEntry *entry = hash_map_get_or_add(tried, HASH_KEY((*node)->id));
        if (!entry->value) PUSH(arena, calls, *node);
        entry->value = *node;
    }
    return calls;
}

// An output of a call, which is an operand of the NetOutput while the call is inlined.
typedef struct {
    uint32_t key[2];        // the node id and the port
    uint32_t operand_index; // in the NetOutput
} CallResult;
typedef VEC(CallResult) CallResults;

static void track_results(Arena *arena, Node *call, CallResults *results) {
    Node *output = call->scope->output;
    for (uint32_t port = 0; port < call->output_count; port++) {
        Value *value = &call->outputs[port];
        uint32_t index = output->operand_count;
        if (!value->name->size) continue;
        EACH_USE (use, value)
            if (use->user == output) index = input_get_index(use);
        node_set_operand(output, index, value);
        PUSH(arena, *results, (CallResult){{call->id, port}, index});
    }
}

// Inlines one level at a time, so that the results of nested calls are tracked too.
static bool inline_all_calls(Arena *arena, TestModel *test_model, Error *error) {
    TRY(plan_require_compute_graph(test_model->stored, error) && copy_graph(arena, test_model, error));
    Node *output = test_model->graph->root->output;
    uint32_t output_count = output->operand_count;
    HashMap tried = hash_map_new(arena);
    CallResults results = {};
    for (Nodes calls; (calls = list_untried_calls(arena, test_model->graph->root, &tried)).count;) {
        EACH (call, calls)
            if (graph_find_node(test_model->stored, (*call)->id)) track_results(arena, *call, &results);
        TRY(apply_pass(
            arena, test_model,
            json_pack("{sss{so}}", "name", "inline", "params", "nodes", selection_from_nodes(calls)), error));
    }
    test_model->call_results = hash_map_new(arena);
    EACH (result, results)
        hash_map_get_or_add(&test_model->call_results, HASH_KEY(result->key))->value =
            node_get_operand(output, result->operand_index);
    while (output->operand_count > output_count) node_remove_last_operand(output);
    return true;
}

TestModel test_model_flatten(Arena *arena, Graph *stored, const char *label) {
    if (sharding_find_device_id_input(stored))
        return (TestModel){.label = label,
                           .stored = stored,
                           .graph = stored,
                           .failure_reason = "it is sharded; use the version before shard"};
    TestModel test_model = test_model_from_graph(arena, stored, label, false);
    Error error;
    if (!test_model.failure_reason && !inline_all_calls(arena, &test_model, &error))
        test_model.failure_reason = arena_strdup(arena, error.message);
    return test_model;
}

const Node *test_model_find_layer(const TestModel *test_model, const Node *node) {
    const Node *layer = find_source_node(test_model, node->id);
    if (!layer || scope_is_function(scope_get_top_level(layer->scope))) return nullptr;
    for (const Node *owner = layer->scope->owner; owner; owner = owner->scope->owner)
        if (node_get_opcode(owner) != OP_PartitionedCall) layer = owner;
    return layer;
}

const Value *test_model_find_tensor(const TestModel *test_model, const Value *value) {
    const Node *node = graph_find_node(test_model->graph, value->node->id);
    uint32_t key[] = {value->node->id, (uint32_t)value->port};
    return node && node->scope == test_model->graph->root && key[1] < node->output_count
               ? &node->outputs[value->port]
               : hash_map_get(&test_model->call_results, HASH_KEY(key));
}

json_t *test_model_list_outputs(Arena *arena, const TestModel *test_model) {
    const Node *output = test_model->graph->root->output;
    json_t *names = json_own(arena, json_array());
    HashMap seen = hash_map_new(arena);
    for (uint32_t i = 0; i < output->operand_count; i++) {
        const char *name = node_get_operand(output, i)->name->string;
        HashMapEntry *entry = hash_map_get_or_add(&seen, bytes_from_string(name));
        if (!entry->value) json_append_item(names, entry->value = json_string(name));
    }
    return names;
}

bool test_model_write_onnx(Arena *arena, const TestModel *test_model, const json_t *probes, Rope **model,
                           Rope **external, Error *error) {
    Weights *weights = &test_model->graph->weights;
    *external = rope_new(arena, weights);
    *model = rope_new(arena, weights);
    if (plan_find_main(test_model->graph)) return plan_export_tables(test_model->graph, *model, error);
    if (!onnx_write_model(test_model->graph, &(OnnxOutput){.model = *model}, error)) {
        if (error->kind != ERROR_TOO_LARGE) return false;
        *model = rope_new(arena, weights);
        OnnxOutput output = {.model = *model, .data = *external, .location = RUNTIME_EXTERNAL_FILE};
        TRY(onnx_write_model(test_model->graph, &output, error));
    }
    // Protobuf merges a message that occurs twice, so this adds to the graph that has been written.
    WireMessage graph = wire_begin_message(*model, MODEL_GRAPH);
    for (size_t i = 0; i < json_array_size(probes); i++) {
        WireMessage output = wire_begin_message(*model, GRAPH_OUTPUT);
        wire_write_string((*model)->buffer, VALUE_NAME, json_get_string(json_array_get(probes, i)));
        wire_end_message(*model, output);
    }
    wire_end_message(*model, graph);
    return true;
}
