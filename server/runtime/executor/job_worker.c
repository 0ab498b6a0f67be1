// The worker process of a job: runs an ONNX file or a plan, and writes its outputs.
#include "base/clock.h"
#include "executor/job.h"
#include "executor/job_files.h"
#include "executor/plan_runner.h"

#include <sched.h>
#include <stdlib.h>

// Converts between float32 and bfloat16, which NumPy lacks.
static RuntimeTensor convert_floats(Arena *arena, RuntimeTensor tensor, DType dtype) {
    Type *type = CLONE(arena, tensor.type, 1);
    type->dtype = dtype;
    size_t size = (size_t)type_count_bytes(type);
    char *data = arena_alloc_raw(arena, size);
    for (int64_t i = 0, count = type_count_elements(type); i < count; i++)
        element_set_double(dtype, data, i, element_get_double(tensor.type->dtype, tensor.data.data, i));
    return (RuntimeTensor){type, {data, size}};
}

static RuntimeValue make_input(Arena *arena, const NpzArray *array, bool is_bfloat16) {
    Layout layout = layout_from_type(array->type);
    RuntimeValue value = layout_to_runtime_value(arena, &layout, array->data.data);
    value.name = array->name;
    if (is_bfloat16) *value.tensors.items = convert_floats(arena, *value.tensors.items, DT_BFLOAT16);
    return value;
}

static bool add_output(Arena *arena, const char *name, RuntimeTensor tensor, NpzArrays *arrays,
                       Error *error) {
    if (tensor.type->dtype == DT_BFLOAT16) tensor = convert_floats(arena, tensor, DT_FLOAT32);
    if (!npz_supports_dtype(tensor.type->dtype))
        return fail(error, ERROR_UNPROCESSABLE,
                    "the output \"%s\" has the dtype %s, which NumPy lacks; add a Cast to the graph", name,
                    dtype_get_name(tensor.type->dtype));
    if (tensor.type->dtype == DT_STRING) {
        HostTensor strings = host_tensor_new(arena, tensor.type);
        layout_write_runtime_value(&(RuntimeValue){.tensors = {&tensor, 1}}, strings.data);
        tensor.data = (Bytes){strings.data, host_tensor_get_size(strings)};
    }
    PUSH(arena, *arrays, (NpzArray){name, tensor.type, tensor.data});
    return true;
}

static bool write_outputs(Arena *arena, RuntimeValues outputs, const char *path, Error *error) {
    NpzArrays arrays = {};
    EACH (output, outputs)
        for (size_t i = 0; i < output->tensors.count; i++)
            TRY(add_output(
                arena, output->is_sequence ? arena_printf(arena, "%s/%zu", output->name, i) : output->name,
                output->tensors.items[i], &arrays, error));
    return job_write_file(path, npz_write_arrays(arena, arrays), error);
}

// Returns the value of the environment variable `name`, or 0 if it is not a natural number.
static size_t get_count(const char *name) {
    const char *text = getenv(name);
    int64_t value;
    return text && string_parse_integer(text, &value) && value > 0 ? (size_t)value : 0;
}

// The ranks on one machine divide its cores. A single process leaves the choice to the runtime.
static int choose_thread_count() {
    size_t local_rank_count = get_count("OMPI_COMM_WORLD_LOCAL_SIZE");
    cpu_set_t cores;
    if (!local_rank_count || sched_getaffinity(0, sizeof cores, &cores)) return 0;
    return MAX(CPU_COUNT(&cores) / (int)local_rank_count, 1);
}

typedef struct {
    const char *directory;
    size_t rank;
    bool has_collectives; // mpirun started the process
    double start_ms;      // when the process started its task
    json_t *task;
    Runtime *runtime;
    const Program *program; // nullptr for an ONNX file
    Error *error;
    // Of the current session.
    Timeline *timeline;
    RuntimeModel *model;
    PlanRunner *runner;
} Worker;

static const char *get_path(Arena *arena, const Worker *worker, const json_t *object, const char *key) {
    const char *name = json_get_string(json_get_field(object, key));
    return arena_printf(arena, "%s/%s", worker->directory, name ? name : "");
}

// An ONNX file is one session, so its timeline has only the stages.
static void record_stage(const Worker *worker, const char *name, double start_ms) {
    timeline_add_slice(worker->timeline, (TimelineSlice){.name = name,
                                                         .category = "stage",
                                                         .rank = (int64_t)worker->rank,
                                                         .track = TIMELINE_HOST_TRACK,
                                                         .start_ms = start_ms});
}

static bool run_inference(Arena *arena, const Worker *worker, RuntimeValues inputs, RuntimeValues *outputs) {
    json_t *name;
    size_t i;
    *outputs = (RuntimeValues){};
    json_array_foreach(json_get_field(worker->task, "outputs"), i, name)
        PUSH(arena, *outputs, (RuntimeValue){.name = json_get_string(name)});
    if (worker->program)
        return plan_runner_run(arena, worker->runner, inputs, *outputs, worker->error) ||
               fail_with_context(worker->error, "the plan fails");
    double start_ms = clock_get_ms();
    TRY(runtime_run_model(arena, worker->model, inputs, *outputs, worker->error) ||
        fail_with_context(worker->error, "the model fails in ONNX Runtime"));
    record_stage(worker, "Main", start_ms);
    return true;
}

static bool run_inputs(Arena *arena, const Worker *worker, const json_t *run) {
    NpzArrays arrays = {};
    RuntimeValues inputs = {}, outputs = {};
    TRY(job_read_arrays(arena, get_path(arena, worker, run, "inputs"), &arrays, worker->error));
    const json_t *bfloat16_inputs = json_get_field(worker->task, "bfloat16_inputs");
    EACH (array, arrays)
        PUSH(arena, inputs, make_input(arena, array, json_get_field(bfloat16_inputs, array->name)));
    Arena *output_arena = arena_new_child(arena);
    for (int64_t i = 0; i < json_integer_value(json_get_field(run, "count")); i++) {
        arena_clear(output_arena);
        TRY(run_inference(output_arena, worker, inputs, &outputs));
    }
    return write_outputs(arena, outputs, get_path(arena, worker, run, "outputs"), worker->error);
}

static bool load_model(Arena *arena, Worker *worker, const json_t *seed) {
    if (worker->program) {
        ExecutorOptions options = {
            .is_random = seed, .seed = (uint64_t)json_integer_value(seed), .timeline = worker->timeline};
        return plan_runner_open(arena, worker->runtime, worker->program, options, &worker->runner,
                                worker->error) ||
               fail_with_context(worker->error, "the plan fails in Init");
    }
    double start_ms = clock_get_ms();
    RuntimeFile file = {.path = get_path(arena, worker, worker->task, "model"),
                        .has_collectives = worker->has_collectives,
                        .thread_count = choose_thread_count()};
    TRY(runtime_load_file(arena, worker->runtime, file, &worker->model, worker->error) ||
        fail_with_context(worker->error, "ONNX Runtime cannot load the model"));
    record_stage(worker, "Init", start_ms);
    return true;
}

static bool run_session(Arena *arena, Worker *worker, const json_t *session) {
    const json_t *runs = json_get_field(session, "runs");
    worker->timeline = json_get_field(session, "trace") ? timeline_new(arena, worker->start_ms) : nullptr;
    TRY(load_model(arena, worker, json_get_field(session, "seed")));
    for (size_t i = 0; i < json_array_size(runs); i++)
        TRY(run_inputs(arena, worker, json_array_get(runs, i)));
    TRY(!worker->program || plan_runner_close(worker->runner, worker->error) ||
        fail_with_context(worker->error, "the plan fails in DeInit"));
    return !worker->timeline ||
           job_write_file(
               get_path(arena, worker, session, "trace"),
               stream_from_bytes(arena, timeline_format(arena, worker->timeline, (int64_t)worker->rank)),
               worker->error);
}

static bool run_task(Arena *arena, Worker *worker) {
    Error *error = worker->error;
    Bytes text;
    TRY(job_read_text(arena, arena_printf(arena, "%s/" JOB_TASK_FILE, worker->directory, worker->rank), &text,
                      error) ||
        fail_with_context(error, "the directory of -o must be on a file system that all hosts share"));
    TRY(json_parse(arena, text, &worker->task, error));
    bool is_plan = json_is_true(json_get_field(worker->task, "is_plan"));
    TRY((is_plan ? runtime_open_with_pool : runtime_open)(arena, &worker->runtime, error) &&
        (!is_plan ||
         program_read_file(arena, get_path(arena, worker, worker->task, "model"), &worker->program, error) ||
         fail_with_context(error, "cannot load the plan")));
    const json_t *sessions = json_get_field(worker->task, "sessions");
    Arena *session_arena = arena_new_child(arena);
    for (size_t i = 0; i < json_array_size(sessions); i++) {
        TRY(run_session(session_arena, worker, json_array_get(sessions, i)));
        arena_clear(session_arena);
    }
    return true;
}

bool job_run_worker(Arena *arena, const char *directory, Error *error) {
    Worker worker = {.directory = directory,
                     .start_ms = clock_get_ms(),
                     .rank = get_count("OMPI_COMM_WORLD_RANK"),
                     .has_collectives = get_count("OMPI_COMM_WORLD_SIZE"),
                     .error = error};
    return run_task(arena, &worker) ||
           (worker.has_collectives && fail_with_context(error, "rank %zu", worker.rank));
}
