// Registers `kernels` as custom operators of ONNX Runtime. This is the last part of every kernels.c.
#include <pthread.h>

// The oldest version of the C API that suffices, and the first that returns a shape without allocating.
enum { API_VERSION = 17, SHAPE_REFERENCE_API_VERSION = 24 };
enum { OPERATOR_COUNT = sizeof kernels / sizeof *kernels };

static OrtCustomOp operators[OPERATOR_COUNT];
static OrtCustomOpDomain *domain;
static bool has_shape_references;
static pthread_mutex_t registration_mutex = PTHREAD_MUTEX_INITIALIZER;

static const Kernel *get_kernel(const OrtCustomOp *op) {
    return &kernels[op - operators];
}

// Sets shape->dims to a copy, which the caller frees.
static OrtStatus *copy_shape(const OrtValue *value, Shape *shape) {
    OrtTensorTypeAndShapeInfo *info;
    OrtStatus *status = api->GetTensorTypeAndShape(value, &info);
    if (status) return status;
    if (!(status = api->GetDimensionsCount(info, &shape->rank))) {
        int64_t *dims = calloc(shape->rank + 1, sizeof *dims);
        status =
            dims ? api->GetDimensions(info, dims, shape->rank) : api->CreateStatus(ORT_FAIL, "out of memory");
        shape->dims = dims;
    }
    api->ReleaseTensorTypeAndShapeInfo(info);
    return status;
}

static OrtStatus *read_shape(const OrtValue *value, Shape *shape) {
#if ORT_API_VERSION >= 24
    ONNXTensorElementDataType type;
    if (has_shape_references)
        return api->GetTensorElementTypeAndShapeDataReference(value, &type, &shape->dims, &shape->rank);
#endif
    return copy_shape(value, shape);
}

// The runtime has checked the element type against the operator's signature.
static OrtStatus *read_input(Call *call, size_t index) {
    const OrtValue *value;
    Shape *shape = &call->shapes[index];
    OrtStatus *status = api->KernelContext_GetInput(call->context, index, &value);
    if (status) return status;
    if (!value) return api->CreateStatus(ORT_INVALID_ARGUMENT, "an input of the kernel is omitted");
    if ((status = read_shape(value, shape))) return status;
    shape->element_count = count_elements(shape->dims, shape->rank);
    return api->GetTensorMutableData((OrtValue *)value, &call->buffers[index]);
}

static OrtStatus *run_kernel(void *state, OrtKernelContext *context) {
    const Kernel *kernel = state;
    void *buffers[kernel->buffer_count];
    Shape shapes[kernel->buffer_count];
    // The extra byte keeps the address of an empty temporary distinct from that of any allocation.
    alignas(CACHE_LINE_BYTES) char stack_memory[STACK_SCRATCH_BYTES + 1];
    memset(buffers, 0, sizeof buffers);
    memset(shapes, 0, sizeof shapes);
    Call call = {.context = context,
                 .buffers = buffers,
                 .shapes = shapes,
                 .input_count = kernel->input_count,
                 .stack_memory = stack_memory};
    for (size_t i = 0; i < kernel->input_count && !call.status; i++) call.status = read_input(&call, i);
    if (!call.status) kernel->run(&call);
    for (size_t i = 0; i < kernel->input_count && !has_shape_references; i++) free((void *)shapes[i].dims);
    for (size_t i = kernel->input_count + kernel->output_count; i < kernel->buffer_count; i++)
        free_temporary(&call, buffers[i]);
    if (call.allocator) api->ReleaseAllocator(call.allocator);
    return call.status;
}

static OrtStatus *check_library_id(const OrtKernelInfo *info) {
    char expected_id[128], message[512];
    OrtStatus *status =
        api->KernelInfoGetAttribute_string(info, "library_id", expected_id, &(size_t){sizeof expected_id});
    if (status || !strcmp(expected_id, LIBRARY_ID)) return status;
    snprintf(
        message, sizeof message,
        "the kernel library belongs to another model: its id is %s, and the model expects %s; register the "
        "kernels.so that `passbook compile` wrote with this model",
        LIBRARY_ID, expected_id);
    return api->CreateStatus(ORT_INVALID_ARGUMENT, message);
}

// The first of `kernels` is the operator that checks the library.
static OrtStatus *create_kernel(const OrtCustomOp *op, const OrtApi *, const OrtKernelInfo *info,
                                void **state) {
    *state = (void *)get_kernel(op);
    return op == operators ? check_library_id(info) : nullptr;
}

static void destroy_kernel(void *) {
}

static const char *get_name(const OrtCustomOp *op) {
    return get_kernel(op)->name;
}

static const char *get_execution_provider(const OrtCustomOp *) {
    return "CPUExecutionProvider";
}

static size_t count_inputs(const OrtCustomOp *op) {
    return get_kernel(op)->input_count;
}

static size_t count_outputs(const OrtCustomOp *op) {
    return get_kernel(op)->output_count;
}

static ONNXTensorElementDataType get_input_type(const OrtCustomOp *op, size_t index) {
    return get_kernel(op)->types[index];
}

static ONNXTensorElementDataType get_output_type(const OrtCustomOp *op, size_t index) {
    return get_kernel(op)->types[count_inputs(op) + index];
}

static OrtCustomOpInputOutputCharacteristic get_characteristic(const OrtCustomOp *, size_t) {
    return INPUT_OUTPUT_REQUIRED;
}

static OrtMemType get_memory_type(const OrtCustomOp *, size_t) {
    return OrtMemTypeDefault;
}

[[gnu::destructor]] static void release_domain() {
    if (domain) api->ReleaseCustomOpDomain(domain);
    domain = nullptr;
}

static OrtStatus *create_domain(const OrtApiBase *api_base) {
    api = api_base->GetApi(API_VERSION);
    // GetApi prints an error for a version that it lacks. The API's version is the runtime's minor version.
    const char *minor_version = strchr(api_base->GetVersionString(), '.');
    has_shape_references = ORT_API_VERSION >= SHAPE_REFERENCE_API_VERSION && minor_version &&
                           strtol(minor_version + 1, nullptr, 10) >= SHAPE_REFERENCE_API_VERSION;
    OrtStatus *status = api->CreateCustomOpDomain("passbook", &domain);
    for (OrtCustomOp *op = operators; op < operators + OPERATOR_COUNT && !status; op++) {
        *op = (OrtCustomOp){.version = API_VERSION,
                            .GetName = get_name,
                            .GetExecutionProviderType = get_execution_provider,
                            .GetInputType = get_input_type,
                            .GetInputTypeCount = count_inputs,
                            .GetOutputType = get_output_type,
                            .GetOutputTypeCount = count_outputs,
                            .GetInputCharacteristic = get_characteristic,
                            .GetOutputCharacteristic = get_characteristic,
                            .GetInputMemoryType = get_memory_type,
                            .CreateKernelV2 = create_kernel,
                            .KernelComputeV2 = run_kernel,
                            .KernelDestroy = destroy_kernel};
        status = api->CustomOpDomain_Add(domain, op);
    }
    if (status) release_domain();
    return status;
}

[[gnu::noinline]] static OrtStatus *register_operators(OrtSessionOptions *options,
                                                       const OrtApiBase *api_base) {
    pthread_mutex_lock(&registration_mutex);
    OrtStatus *status = domain ? nullptr : create_domain(api_base);
    pthread_mutex_unlock(&registration_mutex);
    return status ? status : api->AddCustomOpDomain(options, domain);
}

// The entry point must run on a CPU that lacks the instructions of the other functions.
#if defined(__AVX512F__)
#define REQUIRED_CPU_FEATURE "avx512f"
#elif defined(__AVX2__)
#define REQUIRED_CPU_FEATURE "avx2"
#elif defined(__AVX__)
#define REQUIRED_CPU_FEATURE "avx"
#endif
#ifdef REQUIRED_CPU_FEATURE
[[gnu::target("arch=x86-64")]]
#endif
[[gnu::visibility("default")]] OrtStatus *RegisterCustomOps(OrtSessionOptions *options,
                                                            const OrtApiBase *api_base) {
    const char *failure =
        api_base->GetApi(API_VERSION) ? nullptr : "the kernels require ONNX Runtime 1.17 or newer";
#ifdef REQUIRED_CPU_FEATURE
    if (!__builtin_cpu_supports(REQUIRED_CPU_FEATURE))
        failure =
            "the kernels require a CPU with " REQUIRED_CPU_FEATURE "; compile them with --march for this one";
#endif
    return failure ? api_base->GetApi(1)->CreateStatus(ORT_FAIL, failure)
                   : register_operators(options, api_base);
}
