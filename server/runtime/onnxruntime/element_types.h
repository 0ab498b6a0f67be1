// Converts between Passbook's dtypes and the element types of ONNX Runtime's C API.
#pragma once

#include "ir/dtype.h"

#include <onnxruntime_c_api.h>

// Returns DT_UNDEFINED for an `element_type` that Passbook does not know.
static inline DType runtime_convert_to_dtype(ONNXTensorElementDataType element_type) {
    // The runtime numbers element types as ONNX does up to DT_FLOAT4E2M1. These follow, in its order.
    static const DType renumbered_dtypes[] = {DT_UINT2, DT_INT2, DT_FLOAT8E8M0};
    static_assert(DT_FLOAT4E2M1 + 1 + COUNT_OF(renumbered_dtypes) == DT_COUNT,
                  "a dtype lacks a runtime number");
    DType dtype = dtype_from_number(element_type);
    return dtype <= DT_FLOAT4E2M1 ? dtype : renumbered_dtypes[dtype - DT_FLOAT4E2M1 - 1];
}

// The inverse of runtime_convert_to_dtype().
static inline ONNXTensorElementDataType runtime_convert_to_element_type(DType dtype) {
    ONNXTensorElementDataType element_type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    while (runtime_convert_to_dtype(element_type) != dtype) element_type++;
    return element_type;
}
