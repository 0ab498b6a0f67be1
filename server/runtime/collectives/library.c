// The entry point of libpassbook_ort.so, which registers the operators with ONNX Runtime.
#include "runtime/collectives/operators.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

// The oldest version of the C API that has all functions used here.
constexpr uint32_t API_VERSION = 17;

// Sessions may be created and run on any thread.
static pthread_mutex_t transport_mutex = PTHREAD_MUTEX_INITIALIZER;
static OrtCustomOp custom_ops[OPERATOR_COUNT];
static OrtCustomOpDomain *domain;

static const Operator *get_operator(const OrtCustomOp *op) {
    return &operators[op - custom_ops];
}

static bool read_integer(const Kernel *kernel, const OrtKernelInfo *info, const char *name, int64_t *value,
                         Error *error) {
    TRY(call_check_status(kernel->api, kernel->api->KernelInfoGetAttribute_int64(info, name, value), error) ||
        fail(error, ERROR_INVALID,
             "the attribute \"%s\" is missing; the library runs only files exported with format=ranks",
             name));
    return (*value >= 0 && *value <= INT32_MAX) ||
           fail(error, ERROR_INVALID, "the attribute \"%s\" is %" PRId64 "; expected 0 to %d", name, *value,
                INT32_MAX);
}

static bool read_string(const Kernel *kernel, const OrtKernelInfo *info, const char *name, char *value,
                        size_t size, Error *error) {
    return call_check_status(kernel->api,
                             kernel->api->KernelInfoGetAttribute_string(info, name, value, &size), error) ||
           fail_with_context(error, "the attribute \"%s\"", name);
}

static bool check_job(const Kernel *kernel, const OrtKernelInfo *info, Error *error) {
    int64_t rank, rank_count;
    TRY(read_integer(kernel, info, "rank", &rank, error) &&
        read_integer(kernel, info, "rank_count", &rank_count, error) && transport_start(error));
    int process_count = transport_get_rank_count();
    if (rank_count != process_count)
        return fail(error, ERROR_INVALID,
                    "the model was exported for %" PRId64 " ranks, but the number of MPI processes is %d; "
                    "start it with mpirun -np %" PRId64,
                    rank_count, process_count, rank_count);
    return rank == transport_get_rank() ||
           fail(error, ERROR_INVALID, "the process of rank %d loaded the file of rank %" PRId64,
                transport_get_rank(), rank);
}

static bool read_attributes(Kernel *kernel, const OrtKernelInfo *info, Error *error) {
    char reduction[16];
    TRY(read_integer(kernel, info, "ordinal", &kernel->ordinal, error) &&
        read_string(kernel, info, "export_id", kernel->export_id, sizeof kernel->export_id, error));
    switch (kernel->operator - operators) {
    case OPERATOR_ALL_REDUCE:
        return read_string(kernel, info, "reduction", reduction, sizeof reduction, error) &&
               reduction_parse(reduction, &kernel->reduction, error);
    case OPERATOR_HALO_EXCHANGE:
        TRY(read_integer(kernel, info, "pad_before", &kernel->pad_before, error) &&
            read_integer(kernel, info, "pad_after", &kernel->pad_after, error));
        [[fallthrough]];
    case OPERATOR_ALL_GATHER: return read_integer(kernel, info, "axis", &kernel->axis, error);
    case OPERATOR_SEND:
    case OPERATOR_RECV:
        TRY(read_integer(kernel, info, "peer", &kernel->peer, error));
        return (kernel->peer < transport_get_rank_count() && kernel->peer != transport_get_rank()) ||
               fail(error, ERROR_INVALID,
                    "the attribute \"peer\" is %" PRId64 "; expected another of %d ranks", kernel->peer,
                    transport_get_rank_count());
    default: return true;
    }
}

static bool read_label(Kernel *kernel, const OrtKernelInfo *info, Error *error) {
    size_t size = 0;
    TRY(call_check_status(kernel->api, kernel->api->KernelInfo_GetNodeName(info, nullptr, &size), error));
    char *name = malloc(size);
    bool has_name =
        name ? call_check_status(kernel->api, kernel->api->KernelInfo_GetNodeName(info, name, &size), error)
             : fail(error, ERROR_INTERNAL, "out of memory");
    if (has_name) {
        // Python cannot decode a message that ends inside a UTF-8 sequence.
        int length = (int)strnlen(name, 100);
        while (length && (name[length] & 0xC0) == 0x80) length--;
        snprintf(kernel->label, sizeof kernel->label, "%s \"%.*s\"", kernel->operator->name, length, name);
    }
    free(name);
    return has_name;
}

// Unlocks the mutex. If `error` is set, notifies the other ranks and returns it as a status.
static OrtStatus *finish_callback(const Kernel *kernel, Error *error) {
    if (error) {
        error_add_prefix(error, "%s", *kernel->label ? kernel->label : kernel->operator->name);
        transport_report_failure(error);
    }
    pthread_mutex_unlock(&transport_mutex);
    return error ? kernel->api->CreateStatus(ORT_FAIL, error->message) : nullptr;
}

static OrtStatus *create_kernel(const OrtCustomOp *op, const OrtApi *api, const OrtKernelInfo *info,
                                void **result) {
    Kernel kernel = {.api = api, .operator = get_operator(op)};
    Error error;
    pthread_mutex_lock(&transport_mutex);
    bool is_valid = read_label(&kernel, info, &error) && check_job(&kernel, info, &error) &&
                    read_attributes(&kernel, info, &error) &&
                    ((*result = malloc(sizeof kernel)) || fail(&error, ERROR_INTERNAL, "out of memory"));
    if (is_valid) *(Kernel *)*result = kernel;
    return finish_callback(&kernel, is_valid ? nullptr : &error);
}

static bool run_call(void *context, Error *error) {
    Call *call = context;
    call->arena = arena_new();
    return transport_begin_operation(call->kernel->export_id, error) && call_read_inputs(call) &&
           call->kernel->operator->run(call) && call_write_outputs(call);
}

static OrtStatus *run_kernel(void *kernel, OrtKernelContext *context) {
    Error error;
    Call call = {.kernel = kernel, .context = context, .error = &error};
    pthread_mutex_lock(&transport_mutex);
    bool has_run = error_try(run_call, &call, &error);
    arena_free(call.arena);
    return finish_callback(kernel, has_run ? nullptr : &error);
}

static const char *get_name(const OrtCustomOp *op) {
    return get_operator(op)->name;
}

static const char *get_execution_provider(const OrtCustomOp *) {
    return "CPUExecutionProvider";
}

static size_t count_inputs(const OrtCustomOp *op) {
    return get_operator(op)->vector_count + 2;
}

static size_t count_outputs(const OrtCustomOp *op) {
    return get_operator(op)->has_result ? 2 : 1;
}

// UNDEFINED accepts every element type.
static ONNXTensorElementDataType get_input_type(const OrtCustomOp *op, size_t index) {
    return index == 0                      ? ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED
           : index + 1 == count_inputs(op) ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT
                                           : ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
}

static ONNXTensorElementDataType get_output_type(const OrtCustomOp *op, size_t index) {
    return index + 1 == count_outputs(op) ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT
                                          : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}

static OrtCustomOpInputOutputCharacteristic get_characteristic(const OrtCustomOp *, size_t) {
    return INPUT_OUTPUT_REQUIRED;
}

static OrtMemType get_memory_type(const OrtCustomOp *, size_t) {
    return OrtMemTypeDefault;
}

// There is no InferOutputShapeFn, because with one the runtime takes an unknown rank for a scalar.
static bool create_domain(const OrtApi *api, Error *error) {
    OrtCustomOpDomain *new_domain;
    TRY(call_check_status(api, api->CreateCustomOpDomain("passbook", &new_domain), error));
    for (OrtCustomOp *op = custom_ops; op < custom_ops + OPERATOR_COUNT; op++) {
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
                            .KernelDestroy = free};
        TRY(call_check_status(api, api->CustomOpDomain_Add(new_domain, op), error));
    }
    domain = new_domain;
    return true;
}

// MPI starts here rather than with the first node, so that a rank without such a node joins the job too.
[[gnu::visibility("default")]] OrtStatus *RegisterCustomOps(OrtSessionOptions *options,
                                                            const OrtApiBase *api_base) {
    const OrtApi *api = api_base->GetApi(API_VERSION);
    if (!api)
        return api_base->GetApi(1)->CreateStatus(ORT_FAIL,
                                                 "libpassbook_ort.so requires ONNX Runtime 1.17 or newer");
    Error error;
    pthread_mutex_lock(&transport_mutex);
    bool is_ready = transport_start(&error) && (domain || create_domain(api, &error));
    pthread_mutex_unlock(&transport_mutex);
    return is_ready ? api->AddCustomOpDomain(options, domain) : api->CreateStatus(ORT_FAIL, error.message);
}
