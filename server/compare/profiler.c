// The model is loaded twice. The first session is timed. The second has every tensor as an output, which
// would distort the times.
#include "compare/profiler.h"

#include "analysis/estimates.h"
#include "compare/measurement_codec.h"
#include "compare/profile_matching.h"
#include "compare/worker.h"
#include "ir/edit.h"
#include "ir/order.h"

#include <errno.h>
#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

struct Profiler {
    Comparator *comparator; // owns the worker; its reference is the model
    Arena *scratch;         // cleared after each input
    Values tensors;         // the measured tensors, starting with the graph's outputs
    json_t *names;          // of `tensors`
    json_t *probes;         // the names of those that are not outputs
    json_t *timing;         // the response to "time"; nullptr before the first input
    int64_t sample_count;
};

static void add_tensor(Profiler *profiler, HashMap *seen, Value *value) {
    HashMapEntry *entry = hash_map_get_or_add(seen, HASH_KEY(value));
    if (entry->value || !value->name->size) return;
    entry->value = value;
    PUSH(profiler->comparator->arena, profiler->tensors, value);
    json_append_item(profiler->names, json_string(value->name->string));
    if (!value_is_output(value)) json_append_item(profiler->probes, json_string(value->name->string));
}

// Requesting an unused optional output could change how its node runs.
static void choose_tensors(Profiler *profiler, Scope *root) {
    HashMap seen = hash_map_new(profiler->scratch);
    for (uint32_t i = 0; i < root->output->operand_count; i++)
        add_tensor(profiler, &seen, node_get_operand(root->output, i));
    Nodes nodes = scope_get_nodes(root);
    EACH (node, nodes)
        for (uint32_t port = 0; node_get_opcode(*node) != OP_Const && port < (*node)->output_count; port++)
            if ((*node)->outputs[port].use_count || (!port && node_is_operation(*node)))
                add_tensor(profiler, &seen, &(*node)->outputs[port]);
}

bool profiler_open(Arena *arena, CompareSettings settings, const TestModel *model, Profiler **result,
                   Error *error) {
    if (model->failure_reason)
        return fail(error, ERROR_UNPROCESSABLE, "%s cannot be profiled: %s", model->label,
                    model->failure_reason);
    Profiler *profiler = *result = NEW(arena, Profiler);
    *profiler = (Profiler){.comparator = comparator_new(arena, settings, *model),
                           .scratch = arena_new_child(arena),
                           .names = json_own(arena, json_array()),
                           .probes = json_own(arena, json_array())};
    choose_tensors(profiler, model->graph->root);
    EACH (node, model->graph->nodes) {
        if (!*node || !node_is_operation(*node)) continue;
        const char *name =
            arena_printf(profiler->scratch, "%c%u_%s", TIMED_NODE_PREFIX, (*node)->id, (*node)->name->string);
        node_set_name(*node, graph_intern_name(model->graph, bytes_from_string(name)));
    }
    return true;
}

static bool send_request(Profiler *profiler, json_t *request, const json_t *probes, json_t **response,
                         Error *error) {
    Comparator *comparator = profiler->comparator;
    json_set_field(request, "output_count", json_integer((json_int_t)json_array_size(comparator->outputs)));
    TRY(comparator_send_request(comparator, &comparator->reference, request, probes, profiler->scratch,
                                response, error));
    const char *reason = comparator_get_failure_reason(comparator, &comparator->reference, *response);
    return !reason || fail(error, ERROR_UNPROCESSABLE, "%s", reason);
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *) {
    return remove(path);
}

static void remove_directory(void *path) {
    nftw(path, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

// The runtime chooses the name of the trace, and the worker may be killed, so this process owns its
// directory.
static bool time_nodes(Profiler *profiler, const json_t *settings, Error *error) {
    Comparator *comparator = profiler->comparator;
    const char *parent = getenv("TMPDIR");
    char *directory =
        arena_printf(profiler->scratch, "%s/passbook-trace-XXXXXX", parent && *parent ? parent : P_tmpdir);
    if (!mkdtemp(directory))
        return fail(error, ERROR_INTERNAL, "cannot create %s: %s", directory, strerror(errno));
    arena_defer(profiler->scratch, remove_directory, directory);
    json_t *request = comparator_make_input_request(comparator, "time", settings, profiler->scratch);
    json_set_field(request, "samples", json_integer(1));
    json_set_field(request, "node_count", json_integer((json_int_t)comparator->reference.graph->nodes.count));
    json_set_field(request, "trace_prefix", json_sprintf("%s/trace", directory));
    return send_request(profiler, request, nullptr, &profiler->timing, error);
}

bool profiler_add_inputs(Profiler *profiler, Bytes inputs, Error *error) {
    json_t *settings, *response;
    bool is_first = !profiler->timing;
    TRY(compare_parse_stored_inputs(profiler->scratch, inputs, &settings, error));
    TRY(!is_first || time_nodes(profiler, settings, error));
    json_t *request =
        comparator_make_input_request(profiler->comparator, "profile", settings, profiler->scratch);
    json_set_field(request, "outputs", json_incref(profiler->names));
    json_set_field(request, "reuses_model", json_boolean(!is_first));
    TRY(send_request(profiler, request, profiler->probes, &response, error));
    profiler->sample_count += (int64_t)json_array_size(json_get_field(response, "samples"));
    arena_clear(profiler->scratch);
    return true;
}

static double count_output_bytes(const Measurements *measurements, const Node *node) {
    const TensorMeasurement *tensor = measurements_find_tensor(measurements, node->id, 0);
    return 1 + (tensor ? (double)tensor->max_bytes : 0);
}

// The runtime expands an operator that it has no kernel for into nodes with other names. Their time is
// divided among the nodes that the trace lacks, by the sizes of their outputs.
static void add_durations(const Profiler *profiler, Measurements *measurements) {
    const json_t *durations = json_get_field(profiler->timing, "durations");
    Nodes nodes =
        json_array_size(durations) ? scope_get_nodes(profiler->comparator->reference.graph->root) : (Nodes){};
    double unattributed_us = fmax(json_number_value(json_array_get(durations, 0)), 0), untimed_bytes = 0;
    EACH (node, nodes)
        if (node_is_operation(*node) && json_number_value(json_array_get(durations, (*node)->id)) < 0)
            untimed_bytes += count_output_bytes(measurements, *node);
    EACH (node, nodes) {
        if (!node_is_operation(*node)) continue;
        double duration_us = json_number_value(json_array_get(durations, (*node)->id));
        if (duration_us < 0)
            duration_us = round(unattributed_us * count_output_bytes(measurements, *node) / untimed_bytes);
        PUSH(measurements->arena, measurements->durations, (NodeMeasurement){(*node)->id, duration_us});
    }
}

static void set_input_shapes(const Profiler *profiler, Graph *graph) {
    Nodes inputs = scope_list_inputs(graph->root, profiler->scratch);
    EACH (input, inputs) {
        Value *value = (*input)->outputs;
        const json_t *shape = json_get_field(json_get_field(profiler->timing, "shapes"), value->name->string);
        int64_t sizes[MAX_RANK];
        if (!shape || !value->info.type || value->info.type->kind != TYPE_TENSOR) continue;
        int rank = (int)MIN(json_array_size(shape), (size_t)MAX_RANK);
        for (int axis = 0; axis < rank; axis++)
            sizes[axis] = json_integer_value(json_array_get(shape, (size_t)axis));
        value_set_type(value, type_from_sizes(graph->arena, value->info.type->dtype, rank, sizes));
    }
}

static const double *count_flops(const Profiler *profiler) {
    const TestModel *model = &profiler->comparator->reference;
    double *flops = NEW_ARRAY(profiler->comparator->arena, double, model->stored->nodes.count);
    set_input_shapes(profiler, model->graph);
    const Estimates *estimates = estimates_analyse_graph(analysis_begin(model->graph, profiler->scratch));
    Nodes nodes = scope_get_nodes(model->graph->root);
    EACH (node, nodes) {
        const Node *layer = test_model_find_layer(model, *node);
        Cost cost = estimates_get_node_cost(estimates, *node);
        if (layer) flops[layer->id] += cost.unknown_flops_nodes ? NAN : cost.flops;
    }
    return flops;
}

bool profiler_finish(Profiler *profiler, ProfilerResult *result, Error *error) {
    Arena *scratch = profiler->scratch;
    json_t *response, *request = json_own(scratch, json_pack("{sssOsb}", "task", "statistics", "outputs",
                                                             profiler->names, "reuses_model", true));
    Bytes encoded;
    Measurements measurements;
    TRY(send_request(profiler, request, nullptr, &response, error));
    child_stop(&profiler->comparator->child);
    TRY(json_decode_base64(scratch, json_get_field(response, "statistics"), &encoded, error) &&
        measurement_codec_decode(scratch, encoded, MEASURE_EVERYTHING, &measurements, error));
    EACH (tensor, measurements.tensors) {
        const Value *value = profiler->tensors.items[tensor->node];
        tensor->node = value->node->id;
        tensor->port = (uint32_t)value->port;
        tensor->is_used = true;
    }
    measurements_sort(&measurements);
    add_durations(profiler, &measurements);
    Buffer *statistics = buffer_new(profiler->comparator->arena);
    profile_encode_statistics(&profiler->comparator->reference, &measurements, statistics);
    *result = (ProfilerResult){.statistics = buffer_get_bytes(statistics),
                               .sample_count = profiler->sample_count,
                               .flops = count_flops(profiler)};
    arena_clear(scratch);
    return true;
}
