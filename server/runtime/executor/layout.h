// How a tensor or a sequence lies in one block of memory; the plan format calls this a shape. The tensors of
// a sequence follow each other without padding, and the elements of a string tensor are Bytes.
#pragma once

#include "runtime/host_tensor.h"
#include "runtime/onnxruntime/runtime.h"

typedef struct {
    bool is_sequence;  // if false, `count` is 1, or 0 for an empty optional
    DType dtype;       // of the first tensor; an empty sequence has one too
    size_t count;      // the number of tensors
    const Type *types; // `count` types, whose sizes are all numbers
} Layout;

// Returns the layout of one tensor. It refers to `type`.
static inline Layout layout_from_type(const Type *type) {
    return (Layout){.dtype = type->dtype, .count = 1, .types = type};
}

// Returns whether `layout` is that of one tensor.
static inline bool layout_is_tensor(const Layout *layout) {
    return !layout->is_sequence && layout->count == 1;
}

// Returns the size of the block in bytes, or -1 if it overflows.
int64_t layout_count_bytes(const Layout *layout);
// Returns whether the kinds, dtypes and sizes are equal.
bool layout_equal(const Layout *a, const Layout *b);
// Returns a copy of `layout`, with its types and their sizes, in `arena`.
Layout layout_copy(Arena *arena, const Layout *layout);
// Returns `layout` as text, such as float32[2,3] or sequence(int64[1],int64[2]).
const char *layout_format(Arena *arena, const Layout *layout);
// Returns the layout of `value`, which shares its sizes. An empty sequence gets `default_dtype`.
Layout layout_from_runtime_value(Arena *arena, const RuntimeValue *value, DType default_dtype);
// Returns the block `data` in ONNX Runtime's form. It refers to `data`, except that strings are copied.
RuntimeValue layout_to_runtime_value(Arena *arena, const Layout *layout, const char *data);
// Fills the block `data` from `value`. Strings refer to the memory of `value`.
void layout_write_runtime_value(const RuntimeValue *value, char *data);
