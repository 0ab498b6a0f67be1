#include "runtime/collectives/reduction.h"

#include "runtime/collectives/transport.h"

// MPI counts are ints.
constexpr int64_t MAX_ELEMENT_COUNT = 1 << 26;

// MPI gives a user-defined operator no context. Operations run one at a time.
static struct {
    Reduction reduction;
    DType dtype;
} current;

static void combine_elements(void *input, void *accumulator, int *count, MPI_Datatype *) {
    DType dtype = current.dtype;
    for (int i = 0; i < *count; i++) {
        if (dtype_is_float(dtype))
            element_set_double(dtype, accumulator, i,
                               reduction_combine_floats(current.reduction,
                                                        element_get_double(dtype, input, i),
                                                        element_get_double(dtype, accumulator, i)));
        else
            element_set_integer(dtype, accumulator, i,
                                reduction_combine_integers(current.reduction, dtype,
                                                           element_get_integer(dtype, input, i),
                                                           element_get_integer(dtype, accumulator, i)));
    }
}

// The other cases use combine_elements(): MPI's maximum of NaN depends on the order of the operands, and Open
// MPI's vectorised sums of narrow integers saturate.
static MPI_Datatype find_native_type(Reduction reduction, DType dtype) {
    if (reduction > REDUCTION_PROD) return MPI_DATATYPE_NULL;
    switch (dtype) {
    case DT_FLOAT32: return MPI_FLOAT;
    case DT_FLOAT64: return MPI_DOUBLE;
    case DT_INT32: return MPI_INT32_T;
    case DT_COMPLEX64: return MPI_C_FLOAT_COMPLEX;
    case DT_COMPLEX128: return MPI_C_DOUBLE_COMPLEX;
    default: return MPI_DATATYPE_NULL;
    }
}

static void reduce_elements(Reduction reduction, DType dtype, const char *input, char *output,
                            int64_t count) {
    static MPI_Op generic_operator;
    static bool has_generic_operator;
    int width = dtype_get_bit_width(dtype) / 8;
    MPI_Datatype type = find_native_type(reduction, dtype);
    MPI_Op operator = reduction == REDUCTION_SUM ? MPI_SUM : MPI_PROD;
    if (type == MPI_DATATYPE_NULL) {
        if (!has_generic_operator) MPI_Op_create(combine_elements, true, &generic_operator);
        has_generic_operator = true;
        operator = generic_operator;
        type = width == 1   ? MPI_UINT8_T
               : width == 2 ? MPI_UINT16_T
               : width == 4 ? MPI_UINT32_T
                            : MPI_UINT64_T;
        current.reduction = reduction;
        current.dtype = dtype;
    }
    for (int64_t start = 0; start < count; start += MAX_ELEMENT_COUNT)
        MPI_Allreduce(input == output ? MPI_IN_PLACE : input + start * width, output + start * width,
                      (int)MIN(count - start, MAX_ELEMENT_COUNT), type, operator,
                      transport_get_communicator());
}

void reduction_run(Arena *arena, Reduction reduction, HostTensor input, HostTensor output) {
    DType dtype = input.type->dtype;
    int64_t count = type_count_elements(input.type);
    if (dtype != DT_FLOAT16 && dtype != DT_BFLOAT16) {
        reduce_elements(reduction, dtype, input.data, output.data, count);
        return;
    }
    // Accumulating in float32 rounds once instead of once for each rank.
    float *widened = arena_alloc_raw(arena, (size_t)count * sizeof *widened);
    for (int64_t i = 0; i < count; i++) widened[i] = (float)element_get_double(dtype, input.data, i);
    reduce_elements(reduction, DT_FLOAT32, (char *)widened, (char *)widened, count);
    for (int64_t i = 0; i < count; i++) element_set_double(dtype, output.data, i, widened[i]);
}
