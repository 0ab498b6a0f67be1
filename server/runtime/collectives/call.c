#include "runtime/collectives/call.h"

#include "runtime/onnxruntime/element_types.h"

#define ORT(function_call) \
    TRY(call_check_status(call->kernel->api, call->kernel->api->function_call, call->error))

bool call_check_status(const OrtApi *api, OrtStatus *status, Error *error) {
    if (!status) return true;
    error_set(error, ERROR_INVALID, "%s", api->GetErrorMessage(status));
    api->ReleaseStatus(status);
    return false;
}

static bool read_type(Call *call, const OrtValue *value, const Type **type) {
    OrtTensorTypeAndShapeInfo *info;
    ONNXTensorElementDataType element_type;
    int64_t sizes[MAX_RANK];
    size_t rank;
    ORT(GetTensorTypeAndShape(value, &info));
    arena_defer(call->arena, (ReleaseFunction *)call->kernel->api->ReleaseTensorTypeAndShapeInfo, info);
    ORT(GetTensorElementType(info, &element_type));
    ORT(GetDimensionsCount(info, &rank));
    DType dtype = runtime_convert_to_dtype(element_type);
    if (rank > MAX_RANK || !dtype)
        return fail(
            call->error, ERROR_INVALID,
            "an input has rank %zu and element type %d; the rank must be at most %d, and the type known",
            rank, (int)element_type, MAX_RANK);
    ORT(GetDimensions(info, sizes, rank));
    *type = type_from_sizes(call->arena, dtype, (int)rank, sizes);
    return true;
}

static bool read_input(Call *call, size_t index, HostTensor *tensor) {
    const OrtValue *value;
    ORT(KernelContext_GetInput(call->context, index, &value));
    TRY(read_type(call, value, &tensor->type));
    if (tensor->type->dtype != DT_STRING) {
        ORT(GetTensorMutableData((OrtValue *)value, (void **)&tensor->data));
        return true;
    }
    *tensor = host_tensor_new(call->arena, tensor->type);
    for (size_t i = 0, count = (size_t)type_count_elements(tensor->type), size; i < count; i++) {
        ORT(GetStringTensorElementLength(value, i, &size));
        char *string = arena_alloc_raw(call->arena, size);
        ORT(GetStringTensorElement(value, size, i, string));
        ((Bytes *)tensor->data)[i] = (Bytes){string, size};
    }
    return true;
}

bool call_read_inputs(Call *call) {
    size_t vector_count = call->kernel->operator->vector_count;
    for (size_t i = 0; i < vector_count; i++) TRY(read_input(call, 1 + i, &call->vectors[i]));
    return read_input(call, 0, &call->input) && read_input(call, 1 + vector_count, &call->after);
}

bool call_create_result(Call *call, const Type *type) {
    int64_t sizes[MAX_RANK];
    const Type *declared_type;
    for (int axis = 0; axis < type->rank; axis++) sizes[axis] = type->dims[axis].size;
    ORT(KernelContext_GetOutput(call->context, 0, sizes, (size_t)type->rank, &call->result_value));
    // The file declares the output's dtype independently of the input's.
    TRY(read_type(call, call->result_value, &declared_type));
    if (declared_type->dtype != type->dtype)
        return fail(call->error, ERROR_INVALID, "the output is declared as %s, but the input is %s",
                    dtype_get_name(declared_type->dtype), dtype_get_name(type->dtype));
    call->result.type = type;
    if (type->dtype == DT_STRING)
        call->result = host_tensor_new(call->arena, type);
    else
        ORT(GetTensorMutableData(call->result_value, (void **)&call->result.data));
    return true;
}

bool call_write_outputs(Call *call) {
    const Type *type = call->result.type;
    size_t string_count = type && type->dtype == DT_STRING ? (size_t)type_count_elements(type) : 0;
    for (size_t i = 0; i < string_count; i++) {
        Bytes string = ((const Bytes *)call->result.data)[i];
        char *target;
        ORT(GetResizedStringTensorElementBuffer(call->result_value, i, string.size, &target));
        if (string.size) memcpy(target, string.data, string.size);
    }
    OrtValue *token;
    void *data;
    ORT(KernelContext_GetOutput(call->context, call->kernel->operator->has_result, nullptr, 0, &token));
    ORT(GetTensorMutableData(token, &data));
    *(float *)data = 0;
    return true;
}
