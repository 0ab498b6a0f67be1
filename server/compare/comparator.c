// Starts the worker process, and exchanges requests and responses with it.
#include "compare/comparator.h"

#include "base/json_write.h"
#include "compare/worker.h"
#include "formats/archive/npz.h"
#include "ir/order.h"
#include "runtime/onnxruntime/runtime.h"

#include <inttypes.h>
#include <unistd.h>

constexpr int DEFAULT_SAMPLE_COUNT = 3;
constexpr int MAX_SAMPLE_COUNT = 100;
constexpr int DEFAULT_TIMEOUT_MS = 120000;
constexpr int MIN_MEMORY_MB = 64;
constexpr int MAX_COMPARATORS = 2;
constexpr int SLOT_POLL_MICROSECONDS = 10000;

static bool read_bounded_integer(const json_t *object, const char *key, int64_t min, int64_t max,
                                 int64_t *value, Error *error) {
    return json_read_integer_field(object, key, value, error) &&
           ((*value >= min && *value <= max) ||
            fail(error, ERROR_INVALID, "\"%s\" must be from %" PRId64 " to %" PRId64 ", not %" PRId64, key,
                 min, max, *value));
}

bool compare_parse_settings(const json_t *object, CompareSettings *settings, Error *error) {
    const json_t *tolerance = json_get_field(object, "tolerance"),
                 *max_error = json_get_field(object, "max_error");
    int64_t half_of_memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) >> 21;
    *settings = (CompareSettings){.request = object,
                                  .sample_count = DEFAULT_SAMPLE_COUNT,
                                  .timeout_ms = DEFAULT_TIMEOUT_MS,
                                  .memory_mb = half_of_memory,
                                  .tolerance = tolerance ? json_number_value(tolerance) : -1,
                                  .max_error = json_number_value(max_error)};
    if (tolerance && (!json_is_number(tolerance) || settings->tolerance < 0))
        return fail(error, ERROR_INVALID, "\"tolerance\" must be a number, and not negative");
    if (max_error && !(settings->max_error > 0))
        return fail(error, ERROR_INVALID, "\"max_error\" must be a number greater than 0");
    if (max_error && tolerance)
        return fail(error, ERROR_INVALID, "give either \"tolerance\" or \"max_error\", not both");
    TRY(json_read_bool_field(object, "layers", &settings->reports_layers, error));
    for (const char *const *key = STRINGS("inputs", "sizes"); *key; key++)
        if (json_get_field(object, *key) && !json_is_object(json_get_field(object, *key)))
            return fail(error, ERROR_INVALID, "\"%s\" must be an object", *key);
    return json_read_integer_field(object, "seed", &(int64_t){}, error) &&
           read_bounded_integer(object, "samples", 1, MAX_SAMPLE_COUNT, &settings->sample_count, error) &&
           read_bounded_integer(object, "timeout_ms", 1, MAX_COMPARE_TIMEOUT_MS, &settings->timeout_ms,
                                error) &&
           read_bounded_integer(object, "memory_mb", MIN_MEMORY_MB, half_of_memory, &settings->memory_mb,
                                error);
}

bool compare_parse_stored_inputs(Arena *arena, Bytes inputs, json_t **settings, Error *error) {
    json_t *tensors;
    if (bytes_start_with(inputs, "{")) return json_parse(arena, inputs, settings, error);
    if (!bytes_start_with(inputs, "PK")) return fail(error, ERROR_INVALID, "the file is not an .npz archive");
    TRY(npz_read(arena, inputs, MAX_STORED_INPUT_BYTES, &tensors, error));
    *settings = json_own(arena, json_pack("{sO}", "inputs", tensors));
    return true;
}

// Always succeeds. The round trip through JSON text replaces invalid UTF-8 in `reason`.
static bool make_unrunnable_response(const Comparator *comparator, const char *reason, json_t **response) {
    Buffer *json = buffer_new(comparator->arena);
    json_write_string(json, reason);
    *response =
        json_own(comparator->arena, json_pack("{so}", "unrunnable",
                                              json_loads(buffer_get_string(json), JSON_DECODE_ANY, nullptr)));
    return true;
}

static void complete_request(const Comparator *comparator, const TestModel *test_model, json_t *request,
                             Arena *scratch) {
    json_t *feeds = json_own(scratch, json_object());
    Nodes inputs = scope_list_inputs(test_model->graph->root, scratch);
    EACH (input, inputs) {
        const Value *value = (*input)->outputs;
        json_set_field(feeds, value->name->string,
                       json_integer(value->info.type ? value->info.type->dtype : DT_UNDEFINED));
    }
    json_set_field(request, "feeds", json_incref(feeds));
    json_set_field(request, "timeout_ms", json_integer(comparator->settings.timeout_ms));
    json_set_field(request, "memory_mb", json_integer(comparator->settings.memory_mb));
    json_set_field(request, "tolerance", json_real(comparator->settings.tolerance));
    json_set_field(request, "max_error", json_real(comparator->settings.max_error));
}

bool comparator_send_request(Comparator *comparator, const TestModel *test_model, json_t *request,
                             const json_t *probes, Arena *scratch, json_t **response, Error *error) {
    Rope *onnx = rope_new(scratch, &test_model->graph->weights), *external = onnx;
    bool reuses_model = json_is_true(json_get_field(request, "reuses_model"));
    Bytes response_bytes;
    if (test_model->failure_reason)
        return make_unrunnable_response(comparator, test_model->failure_reason, response);
    if (!reuses_model && !test_model_write_onnx(scratch, test_model, probes, &onnx, &external, error))
        return make_unrunnable_response(comparator, error->message, response);
    size_t megabytes = (rope_get_size(onnx) + rope_get_size(external)) >> 20,
           max_megabytes = MIN((size_t)comparator->settings.memory_mb, (ARENA_LIMIT >> 20) - MIN_MEMORY_MB);
    if (megabytes >= max_megabytes)
        return make_unrunnable_response(comparator,
                                        arena_printf(scratch,
                                                     "the model has %zu MiB, and the limit is %zu MiB",
                                                     megabytes, max_megabytes),
                                        response);
    complete_request(comparator, test_model, request, scratch);
    comparator->model_run_count += !reuses_model;
    TRY(comparator->child.pid || child_start(&comparator->child, MODEL_WORKER_COMMAND, nullptr,
                                             runtime_make_environment(scratch), error));
    InputStream *messages[] = {
        stream_from_bytes(scratch, bytes_from_string(json_serialize_compact(scratch, request))),
        rope_open_stream(onnx), rope_open_stream(external)};
    for (size_t i = 0; i < COUNT_OF(messages) && child_send(&comparator->child, messages[i]);) i++;
    if (child_await_response(&comparator->child, scratch, &response_bytes, error))
        return json_parse(comparator->arena, response_bytes, response, error);
    // A worker that is still running has rejected the request, and `error` is set.
    if (comparator->child.pid) return false;
    if (child_has_timed_out(&comparator->child))
        error_set(error, ERROR_UNPROCESSABLE, "the model exceeded the time limit of %" PRId64 " ms",
                  comparator->settings.timeout_ms);
    return make_unrunnable_response(comparator, error->message, response);
}

const char *comparator_get_failure_reason(const Comparator *comparator, const TestModel *test_model,
                                          const json_t *response) {
    const char *reason = json_get_string(json_get_field(response, "unrunnable"));
    return reason ? arena_printf(comparator->arena, "%s cannot be run: %s", test_model->label, reason)
                  : nullptr;
}

json_t *comparator_make_input_request(const Comparator *comparator, const char *task, const json_t *settings,
                                      Arena *scratch) {
    Graph *graph = comparator->reference.graph;
    json_t *input_specs =
        comparator->input_specs && settings == comparator->settings.request
            ? comparator->input_specs
            : compare_describe_inputs(scratch, graph, graph, json_get_field(settings, "inputs"));
    int64_t sample_count = DEFAULT_SAMPLE_COUNT;
    json_to_integer(json_get_field(settings, "samples"), &sample_count);
    return json_own(scratch,
                    json_pack("{sssOsOsIsO*}", "task", task, "outputs", comparator->outputs, "input_specs",
                              input_specs, "samples", (json_int_t)sample_count, "settings", settings));
}

// Adds the samples of the stored input `index`, or else those of the request, to the worker.
static bool add_samples(Comparator *comparator, size_t index, Arena *scratch, json_t **response,
                        Error *error) {
    const StoredInputs *stored = comparator->settings.stored_inputs;
    json_t *settings = (json_t *)comparator->settings.request;
    Bytes inputs;
    TRY(!stored || (stored->read(stored, index, scratch, &inputs, error) &&
                    compare_parse_stored_inputs(scratch, inputs, &settings, error)));
    json_t *request = comparator_make_input_request(comparator, "choose", settings, scratch);
    json_set_field(request, "reuses_model", json_boolean(index));
    json_set_field(request, "is_calibration", json_boolean(stored));
    if (comparator_send_request(comparator, &comparator->reference, request, nullptr, scratch, response,
                                error))
        return true;
    if (!stored || error->kind != ERROR_INVALID) return false;
    error->kind = ERROR_UNPROCESSABLE;
    return fail_with_context(
        error, "the profile is stale, so run profile again; its inputs no longer fit the model");
}

bool comparator_start_worker(Comparator *comparator, Error *error) {
    if (comparator->child.pid || comparator->failure_reason) return true;
    Arena *scratch = arena_new_child(comparator->arena);
    const TestModel *reference = &comparator->reference;
    const StoredInputs *stored = comparator->settings.stored_inputs;
    json_t *response;
    comparator->samples = json_own(comparator->arena, json_array());
    for (size_t index = 0; !index || (comparator->samples && stored && index < stored->count); index++) {
        TRY(add_samples(comparator, index, scratch, &response, error));
        if (json_array_extend(comparator->samples, json_get_field(response, "samples")))
            comparator->samples = nullptr;
        arena_clear(scratch);
    }
    // The rejected candidates have consumed random numbers, so the outputs are recomputed in a new session.
    json_t *request =
        json_own(scratch, json_pack("{sssO}", "task", "expect", "outputs", comparator->outputs));
    TRY(!comparator->samples || !reference->random_node_count ||
        comparator_send_request(comparator, reference, request, nullptr, scratch, &response, error));
    comparator->failure_reason = comparator_get_failure_reason(comparator, reference, response);
    arena_clear(scratch);
    return true;
}

// Each comparator may use half of the machine's memory, so their number is limited per process.
static atomic_int comparator_count;

static void close_comparator(void *context) {
    child_stop(&((Comparator *)context)->child);
    comparator_count--;
}

Comparator *comparator_new(Arena *arena, CompareSettings settings, TestModel reference) {
    Comparator *comparator = NEW(arena, Comparator);
    *comparator = (Comparator){.arena = arena,
                               .settings = settings,
                               .reference = reference,
                               .outputs = test_model_list_outputs(arena, &reference)};
    while (++comparator_count > MAX_COMPARATORS) {
        comparator_count--;
        cancellation_check();
        usleep(SLOT_POLL_MICROSECONDS);
    }
    return arena_defer(arena, close_comparator, comparator);
}

bool comparator_open(Arena *arena, CompareSettings settings, TestModel reference, const TestModel *last,
                     Comparator **result, Error *error) {
    Comparator *comparator = *result = comparator_new(arena, settings, reference);
    comparator->input_specs =
        compare_describe_inputs(arena, reference.graph, last->failure_reason ? reference.graph : last->graph,
                                json_get_field(settings.request, "inputs"));
    return comparator_start_worker(comparator, error);
}
