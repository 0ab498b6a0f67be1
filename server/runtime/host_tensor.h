// Dense tensors in memory, and copying ranges of rows between them. The collectives and `execute` use them to
// slice and to assemble.
#pragma once

#include "ir/type.h"

typedef struct {
    const Type *type; // every size is a number
    char *data;       // row-major; the elements of a string tensor are Bytes
} HostTensor;

// Returns the size of `data` in bytes.
size_t host_tensor_get_size(HostTensor tensor);
// Returns a tensor of `type` whose elements are not initialised.
HostTensor host_tensor_new(Arena *arena, const Type *type);
// Returns `type` with `row_count` as the size of `axis`.
const Type *host_tensor_resize_type(Arena *arena, const Type *type, int axis, int64_t row_count);
// Fails unless `tensor` has `axis`, and each row along it starts at a whole byte.
[[nodiscard]] bool host_tensor_check_axis(HostTensor tensor, int64_t axis, Error *error);
// Copies `row_count` rows along `axis`. The tensors must have the same dtype and the same other sizes.
void host_tensor_copy_rows(HostTensor target, int64_t target_start, HostTensor source, int64_t source_start,
                           int axis, int64_t row_count);
// Returns the rows of `source` from `start` up to `stop`. The result may share its memory.
HostTensor host_tensor_slice(Arena *arena, HostTensor source, int axis, int64_t start, int64_t stop);
// Returns the elements of `tensor` as one block of bytes, for a process of the same architecture.
Bytes host_tensor_serialize(Arena *arena, HostTensor tensor);
// The inverse of host_tensor_serialize(). The result refers to `bytes`.
HostTensor host_tensor_deserialize(Arena *arena, const Type *type, Bytes bytes);
// Returns whether the static `type` has the rank and the constant sizes of `declared`, where that has them.
bool host_tensor_has_declared_shape(const Type *type, const Type *declared);
// Returns `type` as text, such as float32[2,3].
const char *host_tensor_format_type(Arena *arena, const Type *type);
