// Reads and writes NumPy .npz archives, which hold a model's inputs and outputs.
#pragma once

#include "base/json_read.h"
#include "base/stream.h"
#include "base/vec.h"
#include "ir/type.h"

typedef struct {
    const char *name; // the key, without ".npy"
    const Type *type; // every size is a number
    Bytes data;       // row-major; the elements of a string array are Bytes, in UTF-8
} NpzArray;
typedef VEC(NpzArray) NpzArrays;

// Sets `*tensors` to an object with a JSON tensor for each array. Fails if its text exceeds `max_size` bytes.
[[nodiscard]] bool npz_read(Arena *arena, Bytes archive, size_t max_size, json_t **tensors, Error *error);
// Appends the numeric and string arrays of `archive` to `arrays`.
[[nodiscard]] bool npz_read_arrays(Arena *arena, InputStream *archive, NpzArrays *arrays, Error *error);
// Returns whether NumPy has `dtype`.
bool npz_supports_dtype(DType dtype);
// Returns a stream of an uncompressed archive. It refers to `arrays`, whose dtypes must be supported.
InputStream *npz_write_arrays(Arena *arena, NpzArrays arrays);
