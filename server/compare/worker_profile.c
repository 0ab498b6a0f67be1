// The worker's tasks for a profile: the times of the nodes, and the statistics of the tensors.
#include "base/clock.h"
#include "base/json_write.h"
#include "compare/measurement_codec.h"
#include "compare/worker.h"
#include "compare/worker_state.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

// After a warm-up run, the model is timed this often, unless that would exceed the budget.
constexpr int MAX_TIMED_RUNS = 3;
constexpr int TIMING_BUDGET_MS = 3000;

bool worker_check_calibration_inputs(const Worker *worker, Error *error) {
    if (!json_get_field(json_get_field(worker->request, "settings"), "inputs")) return true;
    EACH (spec, worker->generator.input_specs) {
        const RuntimeTensor *tensor = spec->supplied;
        if (!tensor && !spec->is_sequence)
            return fail(error, ERROR_INVALID,
                        "the input \"%.200s\" is missing; give an array for each input of the model",
                        spec->name);
        int64_t count = tensor && dtype_is_float(tensor->type->dtype) ? type_count_elements(tensor->type) : 0;
        for (int64_t i = 0; i < count; i++)
            if (isnan(element_get_double(tensor->type->dtype, tensor->data.data, i)))
                return fail(error, ERROR_INVALID,
                            "the input \"%.200s\" has a NaN at index %" PRId64
                            "; correct the sample or leave it out",
                            spec->name, i);
    }
    return true;
}

// The times of the last runs in a trace, as a ring buffer. Each row is indexed by node id, and has the time
// of the nodes that the runtime itself created at index 0. A negative time means that the node did not run.
typedef struct {
    double *rows[MAX_TIMED_RUNS + 1];
    size_t node_count;      // the length of a row
    size_t completed_count; // of the runs
} TraceTimes;

static double *get_trace_row(const TraceTimes *times, size_t run) {
    return times->rows[run % COUNT_OF(times->rows)];
}

static void start_trace_row(const TraceTimes *times) {
    for (size_t id = 0; id < times->node_count; id++) get_trace_row(times, times->completed_count)[id] = -1;
}

static void add_trace_event(TraceTimes *times, const json_t *event) {
    const char *name = json_get_string(json_get_field(event, "name"));
    if (string_equal(name, "model_run")) {
        times->completed_count++;
        start_trace_row(times);
    }
    if (!name || !string_ends_with(name, "_kernel_time")) return;
    size_t id = *name == TIMED_NODE_PREFIX ? strtoul(name + 1, nullptr, 10) : 0;
    double *total = &get_trace_row(times, times->completed_count)[id < times->node_count ? id : 0];
    *total = fmax(*total, 0) + json_number_value(json_get_field(event, "dur"));
}

// The trace has one event on each line. A long loop makes it too large to parse whole.
static bool read_trace(const char *path, TraceTimes *times, Error *error) {
    FILE *file = fopen(path, "re");
    if (!file) return fail(error, ERROR_INTERNAL, "cannot read the trace %s: %s", path, strerror(errno));
    char *line = nullptr;
    start_trace_row(times);
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        json_t *event = json_loads(line, JSON_DISABLE_EOF_CHECK, nullptr);
        add_trace_event(times, event);
        json_decref(event);
    }
    free(line);
    fclose(file);
    return true;
}

// The minimum over the runs is the time that other processes have disturbed least.
static bool write_durations(Worker *worker, size_t run_count, Error *error) {
    const char *path;
    TraceTimes times = {.node_count =
                            (size_t)json_integer_value(json_get_field(worker->request, "node_count"))};
    for (size_t i = 0; i < COUNT_OF(times.rows); i++)
        times.rows[i] = NEW_ARRAY(worker->scratch, double, times.node_count);
    TRY(runtime_end_trace(worker->scratch, worker->model, &path, error) && read_trace(path, &times, error));
    run_count = MIN(run_count, times.completed_count);
    json_write_open_field(worker->out, "durations", '[');
    for (size_t id = 0; run_count && id < times.node_count; id++) {
        double min = INFINITY;
        for (size_t run = times.completed_count - run_count; run < times.completed_count; run++)
            min = fmin(min, get_trace_row(&times, run)[id]);
        json_write_double(worker->out, min, false);
    }
    json_write_close(worker->out, ']');
    return true;
}

static bool time_sample(Worker *worker, const Sample *sample, Error *error) {
    Arena *arena = arena_new_child(worker->scratch);
    size_t run_count = 0;
    for (double end_ms = clock_get_ms() + TIMING_BUDGET_MS;
         !run_count || (run_count < MAX_TIMED_RUNS && clock_get_ms() < end_ms); run_count++) {
        TRY(worker_run_model(worker, arena, sample->inputs, &(RuntimeValues){}, error));
        arena_clear(arena);
    }
    json_write_open_field(worker->out, "shapes", '{');
    EACH (input, sample->inputs) {
        if (input->is_sequence) continue;
        const Type *type = input->tensors.items->type;
        json_write_open_field(worker->out, input->name, '[');
        for (int axis = 0; axis < type->rank; axis++) json_write_integer(worker->out, type->dims[axis].size);
        json_write_close(worker->out, ']');
    }
    json_write_close(worker->out, '}');
    return write_durations(worker, run_count, error);
}

bool worker_time_nodes(Worker *worker, Error *error) {
    return worker_choose_samples(worker, time_sample, error);
}

static bool accumulate_sample(Worker *worker, const Sample *sample, Error *) {
    if (!worker->accumulators)
        worker->accumulators = NEW_ARRAY(worker->arena, TensorAccumulator, sample->outputs.count);
    for (size_t i = 0; i < sample->outputs.count; i++)
        accumulator_add_value(worker->arena, &worker->accumulators[i], &sample->outputs.items[i]);
    arena_clear(sample->arena);
    return true;
}

bool worker_profile_samples(Worker *worker, Error *error) {
    return worker_choose_samples(worker, accumulate_sample, error);
}

bool worker_write_statistics(Worker *worker, Error *) {
    Measurements measurements = {.arena = worker->scratch};
    for (size_t i = 0; i < json_array_size(json_get_field(worker->request, "outputs")); i++) {
        TensorMeasurement tensor = accumulator_get_result(worker->scratch, &worker->accumulators[i]);
        tensor.node = (uint32_t)i;
        tensor.is_used = true;
        PUSH(worker->scratch, measurements.tensors, tensor);
    }
    Buffer *encoded = buffer_new(worker->scratch);
    measurement_codec_encode(&measurements, encoded);
    json_write_key(worker->out, "statistics");
    json_write_base64(worker->out, buffer_get_bytes(encoded));
    return true;
}
