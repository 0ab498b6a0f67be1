#include "compare/worker.h"

#include "base/child_process.h"
#include "base/json_write.h"
#include "compare/distance.h"
#include "compare/worker_state.h"

#include <math.h>

constexpr size_t MAX_RUNS_WITH_NANS = 4;

// Returns `input` in the floating-point `dtype` that the model declares, if it has another one.
static RuntimeValue convert_input(Arena *arena, RuntimeValue input, DType dtype) {
    const RuntimeTensor *tensor = input.tensors.items;
    if (input.is_sequence || !dtype_is_float(dtype) || !dtype_is_float(tensor->type->dtype) ||
        dtype == tensor->type->dtype)
        return input;
    Type *type = CLONE(arena, tensor->type, 1);
    type->dtype = dtype;
    size_t size = (size_t)type_count_bytes(type);
    char *data = arena_alloc_raw(arena, size);
    for (int64_t i = 0, count = type_count_elements(type); i < count; i++)
        element_set_double(dtype, data, i, element_get_double(tensor->type->dtype, tensor->data.data, i));
    RuntimeTensor converted = {.type = type, .data = {data, size}};
    input.tensors.items = CLONE(arena, &converted, 1);
    return input;
}

bool worker_run_model(const Worker *worker, Arena *arena, RuntimeValues inputs, RuntimeValues *outputs,
                      Error *error) {
    const json_t *feeds = json_get_field(worker->request, "feeds"), *name;
    RuntimeValues fed_inputs = {};
    size_t i;
    EACH (input, inputs) {
        const json_t *dtype = json_get_field(feeds, input->name);
        if (dtype) PUSH(arena, fed_inputs, convert_input(arena, *input, (DType)json_integer_value(dtype)));
    }
    *outputs = (RuntimeValues){};
    json_array_foreach(json_get_field(worker->request, "outputs"), i, name) if (json_get_string(name))
        PUSH(arena, *outputs, (RuntimeValue){.name = arena_strdup(arena, json_get_string(name))});
    return worker->plan ? plan_runner_run(arena, worker->plan, fed_inputs, *outputs, error)
                        : runtime_run_model(arena, worker->model, fed_inputs, *outputs, error);
}

// Runs the model on `candidate`, and returns whether that succeeded. Replaces `*best` if the outputs have
// fewer NaNs and infinities.
static bool try_candidate(Worker *worker, InputCandidate candidate, Sample *best, Error *error) {
    Sample sample = {.arena = arena_new_child(worker->generator.arena), .candidate = candidate};
    bool has_run =
        input_generator_generate(sample.arena, &worker->generator, candidate, &sample.inputs, error) &&
        worker_run_model(worker, sample.arena, sample.inputs, &sample.outputs, error);
    int64_t output_count = (int64_t)sample.outputs.count;
    json_to_integer(json_get_field(worker->request, "output_count"), &output_count);
    for (int64_t i = 0; has_run && i < output_count; i++) {
        OutputDistance distance;
        compare_measure_distance(sample.arena, &sample.outputs.items[i], &sample.outputs.items[i], 0,
                                 &distance);
        sample.non_finite_count += distance.non_finite_count;
    }
    Arena *discarded_arena = sample.arena;
    if (has_run && (!best->arena || sample.non_finite_count < best->non_finite_count)) {
        discarded_arena = best->arena;
        *best = sample;
    }
    if (discarded_arena) arena_clear(discarded_arena);
    return has_run;
}

static bool choose_first_sample(Worker *worker, Sample *best, Error *error) {
    size_t max_attempts = input_generator_has_random_inputs(&worker->generator)
                              ? 2 * input_generator_count_candidates(&worker->generator)
                              : 1;
    Error later_error;
    for (size_t i = 0, run_count = 0;
         i < max_attempts && run_count < MAX_RUNS_WITH_NANS && (!best->arena || best->non_finite_count); i++)
        run_count += try_candidate(worker, (InputCandidate){.priority = i / 2, .use_safe_range = i % 2}, best,
                                   i ? &later_error : error);
    return best->arena || max_attempts == 1 ||
           fail_with_context(error,
                             "the model accepts none of the seeded inputs, so give \"inputs\" or \"sizes\"");
}

static void write_sample_sizes(const Worker *worker, InputCandidate candidate) {
    json_write_open(worker->out, '{');
    EACH (size, worker->generator.free_sizes)
        json_write_integer_field(worker->out, size->name,
                                 input_generator_choose_size(&worker->generator, candidate, size));
    json_write_close(worker->out, '}');
}

bool worker_choose_samples(Worker *worker, SampleConsumer *consume, Error *error) {
    Sample first = {};
    VEC(InputCandidate) chosen = {};
    TRY(choose_first_sample(worker, &first, error) && consume(worker, &first, error));
    PUSH(worker->scratch, chosen, first.candidate);
    int64_t sample_count = input_generator_has_random_inputs(&worker->generator)
                               ? json_integer_value(json_get_field(worker->request, "samples"))
                               : 1;
    for (InputCandidate candidate = first.candidate; ++candidate.sample < sample_count;) {
        Sample next = {};
        candidate.is_varied = true;
        try_candidate(worker, candidate, &next, error);
        candidate.is_varied = false;
        if (!next.arena || (next.non_finite_count && !first.non_finite_count))
            try_candidate(worker, candidate, &next, error);
        if (!next.arena) continue;
        TRY(consume(worker, &next, error));
        PUSH(worker->scratch, chosen, next.candidate);
    }
    json_write_open_field(worker->out, "samples", '[');
    EACH (candidate, chosen) write_sample_sizes(worker, *candidate);
    json_write_close(worker->out, ']');
    return true;
}

static bool keep_sample(Worker *worker, const Sample *sample, Error *) {
    PUSH(worker->arena, worker->samples, *sample);
    return true;
}

static bool record_expected_outputs(Worker *worker, Error *error) {
    const json_t *sample_index = json_get_field(worker->request, "sample");
    if (sample_index) {
        *worker->samples.items = worker->samples.items[json_integer_value(sample_index)];
        worker->samples.count = 1;
    }
    EACH (sample, worker->samples)
        TRY(worker_run_model(worker, sample->arena, sample->inputs, &sample->outputs, error));
    return true;
}

typedef struct {
    OutputDistance worst;
    size_t sample;
    int64_t element_count, non_finite_count;     // of all samples
    double relative_l2_error, cosine_similarity; // the worst of any sample; NaN if none has a value
    size_t worst_l2_sample;
    bool is_incomparable;                  // in any sample
    int64_t row_count, agreeing_row_count; // of all samples
} OutputStats;

static void write_similarity(Buffer *out, const OutputStats *stats) {
    if (stats->is_incomparable) return;
    if (!isnan(stats->relative_l2_error))
        json_write_double_field(out, "relative_l2_error", stats->relative_l2_error, true);
    if (stats->worst_l2_sample)
        json_write_integer_field(out, "worst_l2_sample", (int64_t)stats->worst_l2_sample);
    if (!isnan(stats->cosine_similarity))
        json_write_double_field(out, "cosine_similarity", stats->cosine_similarity, true);
    if (stats->row_count)
        json_write_double_field(out, "top1_agreement",
                                (double)stats->agreeing_row_count / (double)stats->row_count, true);
}

static bool is_output_equal(const OutputStats *stats, double max_error) {
    if (max_error <= 0) return !stats->worst.differing_count && !stats->worst.mismatch;
    return !stats->is_incomparable && !(stats->relative_l2_error > max_error);
}

static void write_output_stats(Buffer *out, const char *name, const OutputStats *stats, double max_error) {
    const OutputDistance *worst = &stats->worst;
    json_write_open(out, '{');
    json_write_string_field(out, "name", name);
    json_write_bool_field(out, "equal", is_output_equal(stats, max_error));
    json_write_double_field(out, "error", worst->error, true);
    json_write_double_field(out, "absolute_error", worst->absolute_error, true);
    write_similarity(out, stats);
    json_write_integer_field(out, "elements", stats->element_count);
    if (stats->non_finite_count) json_write_integer_field(out, "not_finite", stats->non_finite_count);
    json_write_optional_field(out, "mismatch", worst->mismatch);
    if (worst->error) json_write_integer_field(out, "sample", (int64_t)stats->sample);
    if (worst->differing_count && !worst->mismatch) {
        json_write_integer_field(out, "index", worst->index);
        json_write_double_field(out, "expected", worst->expected, true);
        json_write_double_field(out, "actual", worst->actual, true);
    }
    json_write_close(out, '}');
}

static void accumulate_distance(OutputStats *stats, const OutputDistance *distance, size_t sample) {
    double absolute = MAX(stats->worst.absolute_error, distance->absolute_error);
    if (distance->error > stats->worst.error) {
        stats->worst = *distance;
        stats->sample = sample;
    }
    if (sample && distance->relative_l2_error > fmax(stats->relative_l2_error, 0))
        stats->worst_l2_sample = sample;
    stats->relative_l2_error =
        sample ? fmax(stats->relative_l2_error, distance->relative_l2_error) : distance->relative_l2_error;
    stats->cosine_similarity =
        sample ? fmin(stats->cosine_similarity, distance->cosine_similarity) : distance->cosine_similarity;
    stats->is_incomparable |= distance->is_incomparable;
    stats->row_count += distance->row_count;
    stats->agreeing_row_count += distance->agreeing_row_count;
    stats->worst.absolute_error = absolute;
    stats->element_count += distance->element_count;
    stats->non_finite_count += distance->non_finite_count;
}

static bool compare_outputs(Worker *worker, Error *error) {
    const json_t *names = json_get_field(worker->request, "outputs"), *name;
    double tolerance = json_number_value(json_get_field(worker->request, "tolerance"));
    OutputStats *output_stats = NEW_ARRAY(worker->scratch, OutputStats, json_array_size(names));
    Arena *arena = arena_new_child(worker->scratch);
    size_t i;
    EACH (sample, worker->samples) {
        RuntimeValues actual;
        TRY(worker_run_model(worker, arena, sample->inputs, &actual, error));
        json_array_foreach(names, i, name) {
            if (!json_get_string(name)) continue;
            const RuntimeValue *actual_output = actual.items++;
            OutputDistance distance;
            compare_measure_distance(worker->scratch, &sample->outputs.items[i], actual_output, tolerance,
                                     &distance);
            compare_measure_similarity(&sample->outputs.items[i], actual_output, &distance);
            accumulate_distance(&output_stats[i], &distance, (size_t)(sample - worker->samples.items));
        }
        arena_clear(arena);
    }
    json_write_open_field(worker->out, "outputs", '[');
    json_array_foreach(names, i, name) if (json_get_string(name))
        write_output_stats(worker->out, json_get_string(name), &output_stats[i],
                           json_number_value(json_get_field(worker->request, "max_error")));
    json_write_close(worker->out, ']');
    return true;
}

static bool run_task(void *context, Error *error) {
    Worker *worker = context;
    const char *task = json_get_string(json_get_field(worker->request, "task"));
    child_limit_memory(json_integer_value(json_get_field(worker->request, "memory_mb")) << 20);
    // A plan is JSON, and no protobuf message starts with this byte.
    if (bytes_start_with(worker->onnx, "{"))
        TRY(worker->plan ||
            plan_runner_load(worker->model_arena, worker->runtime, worker->onnx, &worker->plan, error));
    else
        TRY(worker->model ||
            runtime_load_traced_model(worker->model_arena, worker->runtime, worker->onnx, worker->external,
                                      json_get_string(json_get_field(worker->request, "trace_prefix")),
                                      &worker->model, error));
    if (string_equal(task, "choose")) return worker_choose_samples(worker, keep_sample, error);
    return (string_equal(task, "expect")       ? record_expected_outputs
            : string_equal(task, "time")       ? worker_time_nodes
            : string_equal(task, "profile")    ? worker_profile_samples
            : string_equal(task, "statistics") ? worker_write_statistics
                                               : compare_outputs)(worker, error);
}

static bool receive_model(Worker *worker, Error *error) {
    Bytes empty_model, empty_external;
    if (json_is_true(json_get_field(worker->request, "reuses_model")))
        return child_receive(worker->scratch, &empty_model, error) &&
               child_receive(worker->scratch, &empty_external, error);
    arena_clear(worker->model_arena);
    worker->model = nullptr;
    worker->plan = nullptr;
    return child_receive(worker->model_arena, &worker->onnx, error) &&
           child_receive(worker->model_arena, &worker->external, error);
}

// Only "choose" keeps its samples beyond the request.
static bool init_generator(Worker *worker, Error *error) {
    json_t *input_specs = json_get_field(worker->request, "input_specs");
    if (!input_specs) return true;
    bool keeps_samples = string_equal(json_get_string(json_get_field(worker->request, "task")), "choose");
    Arena *arena = keeps_samples ? worker->arena : worker->scratch;
    return input_generator_init(arena, json_own(arena, json_incref(input_specs)),
                                json_get_field(worker->request, "settings"), &worker->generator, error) &&
           ((keeps_samples && !json_is_true(json_get_field(worker->request, "is_calibration"))) ||
            worker_check_calibration_inputs(worker, error));
}

static bool handle_request(void *context, Arena *scratch, Bytes request, Buffer *out, Error *error) {
    Worker *worker = context;
    worker->scratch = scratch;
    worker->out = out;
    TRY(json_parse(scratch, request, &worker->request, error) && receive_model(worker, error));
    TRY(worker->runtime || runtime_open(worker->arena, &worker->runtime, error));
    TRY(init_generator(worker, error));
    child_set_timeout(json_integer_value(json_get_field(worker->request, "timeout_ms")));
    json_write_open(out, '{');
    if (!error_try(run_task, worker, error)) json_write_string_field(out, "unrunnable", error->message);
    json_write_close(out, '}');
    return true;
}

bool model_worker_serve(Arena *arena) {
    child_serve(arena, handle_request, &(Worker){.arena = arena, .model_arena = arena_new_child(arena)});
    return true;
}
