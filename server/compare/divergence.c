// Finds the first tensor at which two versions diverge: both are run again with every shared tensor as an
// output. A pass may reuse a name for other values, so only tensors that lead to a differing output count.
//
// The tensors of a sharded version are reassembled, and the search follows the graph before sharding.
#include "compare/comparator.h"
#include "compare/shard_probes.h"
#include "ir/order.h"
#include "ir/plan/plan.h"
#include "ops/sharding/sharded_graph.h"

#include <math.h>

typedef struct {
    json_t *names;             // the outputs to request from the worker
    json_t *probes;            // those that are not outputs already
    VEC(const Value *) values; // by index in `names`
    Arena *arena;              // owns `values`
} ProbeSet;

static void add_probe(ProbeSet *probe_set, const Value *value) {
    PUSH(probe_set->arena, probe_set->values, value);
    json_append_item(probe_set->names, json_string(value->name->string));
    if (!value_is_output(value)) json_append_item(probe_set->probes, json_string(value->name->string));
}

static bool can_probe(const Value *value) {
    return value->name->size && node_is_operation(value->node) &&
           (value->use_count || value_is_output(value));
}

static HashMap index_tensors_by_name(Arena *arena, Graph *graph) {
    HashMap by_name = hash_map_new(arena);
    Nodes nodes = scope_get_nodes(graph->root);
    EACH (node, nodes)
        for (Value *value = (*node)->outputs; value < (*node)->outputs + (*node)->output_count; value++)
            if (can_probe(value))
                hash_map_get_or_add(&by_name, bytes_from_string(value->name->string))->value = value;
    return by_name;
}

// Returns the value of `earlier` that matches `value`: by name or, for a renamed tensor, by node id.
static const Value *find_matching_value(const Value *value, const Graph *earlier, const HashMap *old,
                                        const HashMap *new) {
    const Value *named = hash_map_get(old, bytes_from_string(value->name->string));
    const Node *node = graph_find_node(earlier, value->node->id);
    if (named || !node || (uint32_t)value->port >= node->output_count ||
        node_get_opcode(node) != node_get_opcode(value->node))
        return named;
    const Value *same = &node->outputs[value->port];
    Bytes name = bytes_from_string(same->name->string);
    return hash_map_get(old, name) == same && !hash_map_get(new, name) ? same : nullptr;
}

static void choose_probes(Arena *arena, Graph *earlier, Graph *later, Nodes sorted, ProbeSet probe_sets[2]) {
    HashMap old = index_tensors_by_name(arena, earlier), new = index_tensors_by_name(arena, later);
    EACH (node, sorted) {
        for (const Value *value = (*node)->outputs; value < (*node)->outputs + (*node)->output_count;
             value++) {
            const Value *other = can_probe(value) ? find_matching_value(value, earlier, &old, &new) : nullptr;
            if (!other) continue;
            add_probe(&probe_sets[0], other);
            add_probe(&probe_sets[1], value);
        }
    }
}

static bool is_merged(const TestModel *test_model) {
    return !test_model->failure_reason && sharding_find_device_id_input(test_model->stored);
}

// Probes the tensors of `sorted` that both `test_models` have under the same name, once they are reassembled.
static void choose_whole_probes(Arena *arena, const TestModel *const test_models[2], Nodes sorted,
                                ProbeSet probe_sets[2]) {
    HashMap tensors[2];
    for (int i = 0; i < 2; i++) {
        tensors[i] = index_tensors_by_name(arena, test_models[i]->graph);
        if (is_merged(test_models[i])) shard_probes_add_whole_tensors(arena, test_models[i], &tensors[i]);
    }
    EACH (node, sorted) {
        for (uint32_t port = 0; port < (*node)->output_count; port++) {
            Bytes name = bytes_from_string((*node)->outputs[port].name->string);
            const Value *values[] = {hash_map_get(&tensors[0], name), hash_map_get(&tensors[1], name)};
            for (int i = 0; i < 2 && values[0] && values[1]; i++) add_probe(&probe_sets[i], values[i]);
        }
    }
}

// The graph that the search follows.
typedef struct {
    Graph *graph;
    const Graph *stored; // the version that `graph` was made from
    Nodes sorted;        // the nodes of its root
    bool is_reassembled; // the probes are reassembled from shards
} SearchGraph;

// Searches backwards from the outputs, and stops at tensors that are equal.
static const Value *find_first_divergent_value(Graph *graph, Nodes sorted, const HashMap *results) {
    const Value *first = nullptr;
    uint32_t visit_id = graph->root->output->visit_id = graph_allocate_visit_id(graph);
    HashMap divergent_values = hash_map_new(results->arena);
    for (size_t i = sorted.count; i--;) {
        Node *node = sorted.items[i];
        if (node->visit_id != visit_id) continue;
        const Value *divergent = hash_map_get(&divergent_values, HASH_KEY(node));
        if (divergent) first = divergent;
        for (Input *input = node->inputs; input < node->inputs + node->input_count; input++) {
            if (!input->value || input_is_control(input)) continue;
            const json_t *result = hash_map_get(results, bytes_from_string(input->value->name->string));
            if (json_is_true(json_get_field(result, "equal"))) continue;
            input->value->node->visit_id = visit_id;
            if (result)
                hash_map_get_or_add(&divergent_values, HASH_KEY(input->value->node))->value = input->value;
        }
    }
    return first;
}

static json_t *describe_divergence(const SearchGraph *search, const json_t *outputs, Arena *arena) {
    HashMap results = hash_map_new(arena);
    json_t *result;
    for (size_t i = 0; i < json_array_size(outputs); i++) {
        result = json_array_get(outputs, i);
        // A reassembled tensor has another type if a rank holds a padding row or accumulates in a wider
        // dtype, which is no divergence.
        if (!search->is_reassembled || !json_get_field(result, "mismatch"))
            hash_map_get_or_add(&results, json_get_bytes(json_get_field(result, "name")))->value = result;
    }
    const Value *value = find_first_divergent_value(search->graph, search->sorted, &results);
    if (!value) return nullptr;
    result = hash_map_get(&results, bytes_from_string(value->name->string));
    json_object_del(result, "sample");
    json_set_field(result, "op", json_string(value->node->op->name));
    // A node that inlining or merging made is in no version.
    if (graph_find_node(search->stored, value->node->id))
        json_set_field(result, "node", json_integer(value->node->id));
    return result;
}

static void list_layers(const TestModel *earlier, const SearchGraph *search, const ProbeSet probe_sets[2],
                        const json_t *outputs, ComparisonResult *comparison) {
    Arena *arena = probe_sets->arena;
    double *errors = NEW_ARRAY(arena, double, earlier->stored->nodes.count);
    for (size_t id = 0; id < earlier->stored->nodes.count; id++) errors[id] = NAN;
    comparison->layer_errors = errors;
    comparison->layers = json_own(arena, json_array());
    for (size_t i = 0; i < probe_sets[0].values.count && i < probe_sets[1].values.count; i++) {
        const json_t *output = json_array_get(outputs, i);
        double error = compare_get_relative_l2_error(output);
        if (isnan(error)) continue;
        const Node *old = probe_sets[0].values.items[i]->node,
                   *node = search->graph == earlier->graph ? old : probe_sets[1].values.items[i]->node;
        if (graph_find_node(earlier->stored, old->id)) errors[old->id] = fmax(errors[old->id], error);
        json_t *layer = json_own(
            arena, json_pack("{sOss}", "name", json_get_field(output, "name"), "op", node->op->name));
        if (graph_find_node(search->stored, node->id)) json_set_field(layer, "node", json_integer(node->id));
        for (const char *const *key = STRINGS("relative_l2_error", "cosine_similarity"); *key; key++)
            if (json_get_field(output, *key))
                json_set_field(layer, *key, json_incref(json_get_field(output, *key)));
        json_append_item(comparison->layers, json_incref(layer));
    }
}

bool comparator_locate_divergence(Comparator *comparator, const TestModel *earlier, const TestModel *later,
                                  ComparisonResult *comparison, Error *error) {
    bool is_needed = comparison->sample >= 0 || (comparator->settings.reports_layers && comparison->outputs);
    return !is_needed || comparator_measure_layers(comparator, earlier, later, comparison, error);
}

bool comparator_measure_layers(Comparator *comparator, const TestModel *earlier, const TestModel *later,
                               ComparisonResult *comparison, Error *error) {
    // A plan has no tensors to probe.
    if (plan_find_main(earlier->stored) || plan_find_main(later->stored)) return true;
    Arena *arena = comparator->arena;
    TestModel old = test_model_from_graph(arena, earlier->stored, earlier->label, true),
              new = test_model_from_graph(arena, later->stored, later->label, true);
    SearchGraph search = {.graph = new.graph, .stored = new.stored, .is_reassembled = is_merged(&new)};
    if (search.is_reassembled) {
        search.graph = is_merged(&old) ? new.stored : old.graph;
        search.stored = is_merged(&old) ? new.stored : old.stored;
    }
    search.sorted = scope_get_sorted_nodes(search.graph->root, arena);
    ProbeSet probe_sets[2];
    for (int i = 0; i < 2; i++)
        probe_sets[i] = (ProbeSet){
            .arena = arena, .names = json_own(arena, json_array()), .probes = json_own(arena, json_array())};
    if (search.is_reassembled)
        choose_whole_probes(arena, (const TestModel *[]){&old, &new}, search.sorted, probe_sets);
    else
        choose_probes(arena, old.graph, new.graph, search.sorted, probe_sets);
    json_t *response,
        *expect_request = json_own(
            arena,
            json_pack("{sssOsI}", "task", "expect", "outputs", probe_sets[0].names, "sample",
                      (json_int_t)(comparison->sample < 0 ? comparison->worst_sample : comparison->sample))),
        *compare_request =
            json_own(arena, json_pack("{sssO}", "task", "compare", "outputs", probe_sets[1].names));
    if (!json_array_size(probe_sets[0].names)) return true;
    TRY(comparator_start_worker(comparator, error) &&
        comparator_send_request(comparator, &old, expect_request, probe_sets[0].probes, arena, &response,
                                error));
    TRY(json_get_field(response, "unrunnable") ||
        comparator_send_request(comparator, &new, compare_request, probe_sets[1].probes, arena, &response,
                                error));
    list_layers(&old, &search, probe_sets, json_get_field(response, "outputs"), comparison);
    if (comparison->sample >= 0)
        comparison->divergence = describe_divergence(&search, json_get_field(response, "outputs"), arena);
    // The worker no longer has the reference's outputs.
    child_stop(&comparator->child);
    return true;
}
