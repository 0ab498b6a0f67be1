#include "runtime/onnxruntime/runtime.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <unistd.h>

const char *runtime_get_executable_path(Arena *arena) {
    char executable[PATH_MAX] = "";
    if (readlink("/proc/self/exe", executable, sizeof executable - 1) < 0)
        error_throw(ERROR_INTERNAL, "cannot read the link /proc/self/exe: %s", strerror(errno));
    return arena_strdup(arena, executable);
}

static const char *get_sibling_path(Arena *arena, const char *name) {
    return arena_printf(arena, "%s/%s", dirname(arena_strdup(arena, runtime_get_executable_path(arena))),
                        name);
}

const char *runtime_get_collectives_path(Arena *arena) {
    return get_sibling_path(arena, COLLECTIVES_LIBRARY);
}

#ifdef ONNXRUNTIME_LIBRARY

#include "runtime/onnxruntime/element_types.h"

#include <dlfcn.h>
#include <stdlib.h>

constexpr uint32_t MIN_API_VERSION = 18;
constexpr long MAX_THREADS = 4;

struct Runtime {
    const OrtApi *api;
    OrtEnv *environment;
    OrtAllocator *allocator;
    OrtMemoryInfo *memory_info; // of memory that the caller owns
    bool has_pool;
};

struct RuntimeModel {
    const Runtime *runtime;
    OrtSession *session;
};

// The state that ORT() and OWN() use, through a variable named `self`.
typedef struct {
    const OrtApi *api;
    OrtAllocator *allocator;
    const OrtMemoryInfo *memory_info;
    Arena *arena; // owns the library's objects
    Error *error;
} CallContext;

static bool check_status(const CallContext *self, OrtStatus *status) {
    if (!status) return true;
    error_set(self->error, ERROR_UNPROCESSABLE, "%s", self->api->GetErrorMessage(status));
    self->api->ReleaseStatus(status);
    return false;
}

#define ORT(call) TRY(check_status(self, self->api->call))
#define OWN(Kind, object) arena_defer(self->arena, (ReleaseFunction *)self->api->Release##Kind, object)

// Returns $PASSBOOK_ONNXRUNTIME, or else the library that is built and installed beside the executable.
static const char *get_library_path(Arena *arena) {
    const char *override = getenv("PASSBOOK_ONNXRUNTIME");
    if (override && *override) return override;
    return get_sibling_path(arena, ONNXRUNTIME_LIBRARY);
}

// The worker runs untrusted models, so it gets none of the server's other variables. A conda build in
// $PASSBOOK_ONNXRUNTIME needs the C++ library beside it, and this program would load the system's first.
char *const *runtime_make_environment(Arena *arena) {
    const char *path = get_library_path(arena), *library_directories = getenv("LD_LIBRARY_PATH");
    Buffer *search_path = buffer_new(arena);
    if (*path == '/') buffer_append_string(search_path, dirname(arena_strdup(arena, path)));
    if (library_directories && *library_directories)
        buffer_printf(search_path, "%s%s", search_path->size ? ":" : "", library_directories);
    char *variables[] = {
        "ORT_DISABLE_TELEMETRY=1", arena_printf(arena, "PASSBOOK_ONNXRUNTIME=%s", path),
        arena_printf(arena, "LD_LIBRARY_PATH=%s", buffer_get_string(search_path)),
#ifdef __SANITIZE_THREAD__
        arena_printf(arena, "TSAN_OPTIONS=%s", getenv("TSAN_OPTIONS") ? getenv("TSAN_OPTIONS") : ""),
#endif
        nullptr};
    return CLONE(arena, variables, COUNT_OF(variables));
}

static bool create_environment(const CallContext *self, Runtime *runtime) {
    OrtThreadingOptions *options;
    if (!runtime->has_pool) {
        ORT(CreateEnv(ORT_LOGGING_LEVEL_FATAL, "passbook", &runtime->environment));
        return true;
    }
    ORT(CreateThreadingOptions(&options));
    OWN(ThreadingOptions, options);
    ORT(SetGlobalInterOpNumThreads(options, 1));
    // Spinning threads would take the cores from the host thread and the streams.
    ORT(SetGlobalSpinControl(options, false));
    ORT(CreateEnvWithGlobalThreadPools(ORT_LOGGING_LEVEL_FATAL, "passbook", options, &runtime->environment));
    return true;
}

static bool open_runtime(Arena *arena, bool has_pool, Runtime **result, Error *error) {
    // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the operator selects the library on purpose.
    void *library = dlopen(get_library_path(arena), RTLD_NOW);
    const OrtApiBase *(*get_base)() = library ? dlsym(library, "OrtGetApiBase") : nullptr;
    const OrtApi *api = get_base ? get_base()->GetApi(MIN_API_VERSION) : nullptr;
    if (!api)
        return fail(error, ERROR_UNPROCESSABLE,
                    "cannot load ONNX Runtime (%s); reinstall Passbook, or set $PASSBOOK_ONNXRUNTIME to the "
                    "path of libonnxruntime.so",
                    get_base ? "the library is older than version 1.18" : dlerror());
    Runtime *runtime = NEW(arena, Runtime);
    *runtime = (Runtime){.api = api, .has_pool = has_pool};
    const CallContext *self = &(CallContext){.api = api, .arena = arena, .error = error};
    TRY(create_environment(self, runtime));
    ORT(CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &runtime->memory_info));
    OWN(MemoryInfo, runtime->memory_info);
    ORT(GetAllocatorWithDefaultOptions(&runtime->allocator));
    *result = runtime;
    return true;
}

static bool create_options(const CallContext *self, int thread_count, OrtSessionOptions **result) {
    ORT(CreateSessionOptions(result));
    OrtSessionOptions *options = OWN(SessionOptions, *result);
    // The graph must run as it is: the runtime's own optimisations change the results of some graphs.
    ORT(SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
    ORT(SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL));
    ORT(SetIntraOpNumThreads(options, thread_count));
    // Packing copies the weights, for a speedup that a few runs do not amortise.
    ORT(AddSessionConfigEntry(options, "session.disable_prepacking", "1"));
    return true;
}

bool runtime_load_traced_model(Arena *arena, const Runtime *runtime, Bytes onnx, Bytes external,
                               const char *trace_prefix, RuntimeModel **result, Error *error) {
    const CallContext *self = &(CallContext){.api = runtime->api, .arena = arena, .error = error};
    RuntimeModel *model = *result = CLONE(arena, &(RuntimeModel){.runtime = runtime}, 1);
    OrtSessionOptions *options;
    TRY(create_options(self, (int)MIN(sysconf(_SC_NPROCESSORS_ONLN), MAX_THREADS), &options));
    ORT(AddSessionConfigEntry(options, "session.intra_op.allow_spinning", "0"));
    // In the other mode the runtime plans which tensors share memory, in time that is quadratic in the nodes.
    ORT(SetSessionExecutionMode(options, ORT_PARALLEL));
    ORT(SetInterOpNumThreads(options, 2));
    ORT(AddSessionConfigEntry(options, "session.inter_op.allow_spinning", "0"));
    // Like packing, these two would use more memory than a few runs justify.
    ORT(DisableCpuMemArena(options));
    ORT(DisableMemPattern(options));
    if (trace_prefix) ORT(EnableProfiling(options, trace_prefix));
    if (external.size)
        ORT(AddExternalInitializersFromFilesInMemory(options, (const char *[]){RUNTIME_EXTERNAL_FILE},
                                                     (char *[]){(char *)external.data}, &external.size, 1));
    ORT(CreateSessionFromArray(runtime->environment, onnx.data, onnx.size, options, &model->session));
    OWN(Session, model->session);
    return true;
}

bool runtime_end_trace(Arena *arena, const RuntimeModel *model, const char **path, Error *error) {
    const CallContext *self = &(CallContext){.api = model->runtime->api, .arena = arena, .error = error};
    char *allocated_path;
    ORT(SessionEndProfiling(model->session, model->runtime->allocator, &allocated_path));
    *path = arena_strdup(arena, allocated_path);
    ORT(AllocatorFree(model->runtime->allocator, allocated_path));
    return true;
}

bool runtime_load_file(Arena *arena, const Runtime *runtime, RuntimeFile file, RuntimeModel **result,
                       Error *error) {
    const CallContext *self = &(CallContext){.api = runtime->api, .arena = arena, .error = error};
    RuntimeModel *model = *result = CLONE(arena, &(RuntimeModel){.runtime = runtime}, 1);
    OrtSessionOptions *options;
    TRY(create_options(self, file.thread_count, &options));
    if (file.has_collectives) ORT(RegisterCustomOpsLibrary_V2(options, runtime_get_collectives_path(arena)));
    ORT(CreateSession(runtime->environment, file.path, options, &model->session));
    OWN(Session, model->session);
    return true;
}

bool runtime_load_operator(Arena *arena, const Runtime *runtime, Bytes onnx, RuntimeModel **result,
                           Error *error) {
    const CallContext *self = &(CallContext){.api = runtime->api, .arena = arena, .error = error};
    RuntimeModel *model = *result = CLONE(arena, &(RuntimeModel){.runtime = runtime}, 1);
    OrtSessionOptions *options;
    TRY(create_options(self, 1, &options));
    if (runtime->has_pool) ORT(DisablePerSessionThreads(options));
    // Each session would keep memory of its own.
    ORT(DisableCpuMemArena(options));
    ORT(DisableMemPattern(options));
    ORT(CreateSessionFromArray(runtime->environment, onnx.data, onnx.size, options, &model->session));
    OWN(Session, model->session);
    return true;
}

// A tensor that is not of strings refers to the memory of `tensor`.
static bool make_tensor(const CallContext *self, const RuntimeTensor *tensor, OrtValue **value) {
    const Type *type = tensor->type;
    int64_t sizes[MAX_RANK];
    ONNXTensorElementDataType element_type = runtime_convert_to_element_type(type->dtype);
    for (int i = 0; i < type->rank; i++) sizes[i] = type->dims[i].size;
    if (type->dtype == DT_STRING || !tensor->data.size)
        ORT(CreateTensorAsOrtValue(self->allocator, sizes, (size_t)type->rank, element_type, value));
    else
        ORT(CreateTensorWithDataAsOrtValue(self->memory_info, (char *)tensor->data.data, tensor->data.size,
                                           sizes, (size_t)type->rank, element_type, value));
    OWN(Value, *value);
    const char *string = tensor->data.data;
    for (int64_t i = 0; type->dtype == DT_STRING && i < type_count_elements(type);
         i++, string += strlen(string) + 1)
        ORT(FillStringTensorElement(*value, string, (size_t)i));
    return true;
}

static bool make_value(const CallContext *self, const RuntimeValue *runtime_value, OrtValue **value) {
    if (!runtime_value->is_sequence) return make_tensor(self, runtime_value->tensors.items, value);
    OrtValue **items = NEW_ARRAY(self->arena, OrtValue *, runtime_value->tensors.count);
    for (size_t i = 0; i < runtime_value->tensors.count; i++)
        TRY(make_tensor(self, &runtime_value->tensors.items[i], &items[i]));
    ORT(CreateValue((const OrtValue *const *)items, runtime_value->tensors.count, ONNX_TYPE_SEQUENCE, value));
    OWN(Value, *value);
    return true;
}

static bool read_strings(const CallContext *self, const OrtValue *value, Arena *arena,
                         RuntimeTensor *tensor) {
    Buffer *strings = buffer_new(arena);
    for (size_t i = 0, size; i < (size_t)type_count_elements(tensor->type); i++) {
        ORT(GetStringTensorElementLength(value, i, &size));
        ORT(GetStringTensorElement(value, size, i, buffer_extend(strings, size)));
        buffer_append_char(strings, 0);
    }
    tensor->data = buffer_get_bytes(strings);
    return true;
}

static bool read_tensor(const CallContext *self, OrtValue *value, Arena *arena, RuntimeTensor *tensor) {
    OrtTensorTypeAndShapeInfo *info;
    ONNXTensorElementDataType dtype;
    int64_t sizes[MAX_RANK];
    size_t rank;
    void *data = nullptr;
    ORT(GetTensorTypeAndShape(value, &info));
    OWN(TensorTypeAndShapeInfo, info);
    ORT(GetTensorElementType(info, &dtype));
    ORT(GetDimensionsCount(info, &rank));
    if (rank > MAX_RANK || !runtime_convert_to_dtype(dtype))
        return fail(
            self->error, ERROR_UNPROCESSABLE,
            "an output has rank %zu and element type %d; the rank must be at most %d, and the type known",
            rank, (int)dtype, MAX_RANK);
    ORT(GetDimensions(info, sizes, rank));
    tensor->type = type_from_sizes(arena, runtime_convert_to_dtype(dtype), (int)rank, sizes);
    if (tensor->type->dtype == DT_STRING) return read_strings(self, value, arena, tensor);
    ORT(GetTensorMutableData(value, &data));
    tensor->data = bytes_copy(arena, (Bytes){data, (size_t)type_count_bytes(tensor->type)});
    return true;
}

static bool read_value(const CallContext *self, OrtValue *value, Arena *arena, RuntimeValue *runtime_value) {
    enum ONNXType kind;
    int exists = false;
    size_t count;
    if (value) ORT(HasValue(value, &exists));
    if (!exists) return true;
    ORT(GetValueType(value, &kind));
    if (kind == ONNX_TYPE_TENSOR) {
        PUSH(arena, runtime_value->tensors, (RuntimeTensor){});
        return read_tensor(self, value, arena, &LAST(runtime_value->tensors));
    }
    runtime_value->is_sequence = true;
    ORT(GetValueCount(value, &count));
    for (size_t i = 0; i < count; i++) {
        OrtValue *item;
        ORT(GetValue(value, (int)i, self->allocator, &item));
        TRY(read_value(self, OWN(Value, item), arena, runtime_value));
    }
    return true;
}

static bool run_session(const CallContext *self, const RuntimeModel *model, RuntimeValues inputs,
                        RuntimeValues outputs, Arena *arena) {
    const char **names = NEW_ARRAY(self->arena, const char *, inputs.count + outputs.count);
    OrtValue **values = NEW_ARRAY(self->arena, OrtValue *, inputs.count + outputs.count),
             **results = values + inputs.count;
    for (size_t i = 0; i < inputs.count; i++) {
        names[i] = inputs.items[i].name;
        TRY(make_value(self, &inputs.items[i], &values[i]));
    }
    for (size_t i = 0; i < outputs.count; i++) {
        names[inputs.count + i] = outputs.items[i].name;
        TRY(!outputs.items[i].tensors.count || make_value(self, &outputs.items[i], &results[i]));
    }
    ORT(Run(model->session, nullptr, names, (const OrtValue *const *)values, inputs.count,
            names + inputs.count, outputs.count, results));
    for (size_t i = 0; i < outputs.count; i++)
        if (results[i] && !outputs.items[i].tensors.count) OWN(Value, results[i]);
    for (size_t i = 0; i < outputs.count; i++)
        TRY(outputs.items[i].tensors.count || read_value(self, results[i], arena, &outputs.items[i]));
    return true;
}

bool runtime_run_model(Arena *arena, const RuntimeModel *model, RuntimeValues inputs, RuntimeValues outputs,
                       Error *error) {
    CallContext self = {.api = model->runtime->api,
                        .allocator = model->runtime->allocator,
                        .memory_info = model->runtime->memory_info,
                        .arena = arena_new_child(arena),
                        .error = error};
    bool has_run = run_session(&self, model, inputs, outputs, arena);
    arena_clear(self.arena);
    return has_run;
}

#else

static bool fail_without_runtime(Error *error) {
    return fail(error, ERROR_UNPROCESSABLE,
                "this Passbook was built without ONNX Runtime; install libonnxruntime-dev or micromamba to "
                "provide its header, and run ./dev build");
}

char *const *runtime_make_environment(Arena *) {
    return environ;
}

bool runtime_load_operator(Arena *, const Runtime *, Bytes, RuntimeModel **, Error *error) {
    return fail_without_runtime(error);
}

static bool open_runtime(Arena *, bool, Runtime **, Error *error) {
    return fail_without_runtime(error);
}

bool runtime_end_trace(Arena *, const RuntimeModel *, const char **, Error *error) {
    return fail_without_runtime(error);
}

bool runtime_load_traced_model(Arena *, const Runtime *, Bytes, Bytes, const char *, RuntimeModel **,
                               Error *error) {
    return fail_without_runtime(error);
}

bool runtime_load_file(Arena *, const Runtime *, RuntimeFile, RuntimeModel **, Error *error) {
    return fail_without_runtime(error);
}

bool runtime_run_model(Arena *, const RuntimeModel *, RuntimeValues, RuntimeValues, Error *error) {
    return fail_without_runtime(error);
}

#endif

bool runtime_load_model(Arena *arena, const Runtime *runtime, Bytes onnx, Bytes external,
                        RuntimeModel **result, Error *error) {
    return runtime_load_traced_model(arena, runtime, onnx, external, nullptr, result, error);
}

bool runtime_open(Arena *arena, Runtime **result, Error *error) {
    return open_runtime(arena, false, result, error);
}

bool runtime_open_with_pool(Arena *arena, Runtime **result, Error *error) {
    return open_runtime(arena, true, result, error);
}
