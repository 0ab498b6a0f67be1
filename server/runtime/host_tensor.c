#include "runtime/host_tensor.h"

#include <inttypes.h>

static size_t count_bytes(DType dtype, int64_t element_count) {
    return dtype == DT_STRING ? (size_t)element_count * sizeof(Bytes)
                              : (size_t)dtype_count_bytes(dtype, element_count);
}

static int64_t multiply_sizes(const Type *type, int start_axis, int stop_axis) {
    uint64_t product = 1; // can wrap only in an empty tensor
    for (int axis = start_axis; axis < stop_axis; axis++) product *= (uint64_t)type->dims[axis].size;
    return (int64_t)product;
}

static size_t get_row_size(const Type *type, int axis) {
    return count_bytes(type->dtype, multiply_sizes(type, axis + 1, type->rank));
}

size_t host_tensor_get_size(HostTensor tensor) {
    return count_bytes(tensor.type->dtype, type_count_elements(tensor.type));
}

HostTensor host_tensor_new(Arena *arena, const Type *type) {
    return (HostTensor){type, arena_alloc_raw(arena, host_tensor_get_size((HostTensor){.type = type}))};
}

const Type *host_tensor_resize_type(Arena *arena, const Type *type, int axis, int64_t row_count) {
    int64_t sizes[MAX_RANK];
    for (int i = 0; i < type->rank; i++) sizes[i] = i == axis ? row_count : type->dims[i].size;
    return type_from_sizes(arena, type->dtype, type->rank, sizes);
}

bool host_tensor_check_axis(HostTensor tensor, int64_t axis, Error *error) {
    const Type *type = tensor.type;
    if (axis < 0 || axis >= type->rank)
        return fail(error, ERROR_INVALID, "axis %" PRId64 " is out of range for a tensor of rank %d", axis,
                    type->rank);
    return multiply_sizes(type, (int)axis + 1, type->rank) % 8 * dtype_get_bit_width(type->dtype) % 8 == 0 ||
           fail(error, ERROR_INVALID, "the %s rows along axis %" PRId64 " are not whole bytes",
                dtype_get_name(type->dtype), axis);
}

void host_tensor_copy_rows(HostTensor target, int64_t target_start, HostTensor source, int64_t source_start,
                           int axis, int64_t row_count) {
    if (row_count <= 0 || !type_count_elements(source.type)) return;
    size_t row_size = get_row_size(source.type, axis);
    for (int64_t i = 0, block_count = multiply_sizes(source.type, 0, axis); i < block_count; i++)
        memcpy(target.data + (size_t)(i * target.type->dims[axis].size + target_start) * row_size,
               source.data + (size_t)(i * source.type->dims[axis].size + source_start) * row_size,
               (size_t)row_count * row_size);
}

HostTensor host_tensor_slice(Arena *arena, HostTensor source, int axis, int64_t start, int64_t stop) {
    const Type *type = host_tensor_resize_type(arena, source.type, axis, stop - start);
    if (type_count_elements(type) &&
        (multiply_sizes(type, 0, axis) == 1 || stop - start == source.type->dims[axis].size))
        return (HostTensor){type, source.data + (size_t)start * get_row_size(type, axis)};
    HostTensor slice = host_tensor_new(arena, type);
    host_tensor_copy_rows(slice, 0, source, start, axis, stop - start);
    return slice;
}

// Each string is preceded by its size.
Bytes host_tensor_serialize(Arena *arena, HostTensor tensor) {
    if (tensor.type->dtype != DT_STRING) return (Bytes){tensor.data, host_tensor_get_size(tensor)};
    Buffer *out = buffer_new(arena);
    const Bytes *strings = (const Bytes *)tensor.data;
    for (int64_t i = 0, count = type_count_elements(tensor.type); i < count; i++) {
        buffer_append(out, &strings[i].size, sizeof strings[i].size);
        buffer_append(out, strings[i].data, strings[i].size);
    }
    return buffer_get_bytes(out);
}

HostTensor host_tensor_deserialize(Arena *arena, const Type *type, Bytes bytes) {
    if (type->dtype != DT_STRING) return (HostTensor){type, (char *)bytes.data};
    HostTensor tensor = host_tensor_new(arena, type);
    Bytes *strings = (Bytes *)tensor.data;
    const char *cursor = bytes.data;
    for (int64_t i = 0, count = type_count_elements(type); i < count; i++) {
        memcpy(&strings[i].size, cursor, sizeof strings[i].size);
        strings[i].data = cursor + sizeof strings[i].size;
        cursor = strings[i].data + strings[i].size;
    }
    return tensor;
}

const char *host_tensor_format_type(Arena *arena, const Type *type) {
    Buffer *out = buffer_new(arena);
    type_print(out, type);
    return buffer_get_string(out);
}

bool host_tensor_has_declared_shape(const Type *type, const Type *declared) {
    MATCH(declared->rank < 0 || declared->rank == type->rank);
    for (int axis = 0; axis < declared->rank; axis++) {
        const Dim *dim = &declared->dims[axis];
        MATCH(!dim->has_size || dim->size < 0 || dim->size == type->dims[axis].size);
    }
    return true;
}
