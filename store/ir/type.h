// The declared or inferred type of a tensor. Types are immutable and may be shared.
//
// A member `passthrough_fields`, here and elsewhere, holds the serialized protobuf fields of the
// corresponding ONNX message that no pass needs: doc strings, metadata, denotations and unknown fields. An
// export writes them back unchanged.
#pragma once

#include "base/bytes.h"
#include "ir/dtype.h"

constexpr int MAX_RANK = 64;
constexpr int MAX_TYPE_NESTING = 16;

// One dimension of a shape: a constant, a symbol, or unknown.
typedef struct {
    bool has_size;      // whether the dimension is a constant
    int64_t size;       // valid if `has_size`
    const char *symbol; // a name or an expression, or nullptr
    Bytes passthrough_fields;
} Dim;

typedef enum { TYPE_TENSOR, TYPE_SPARSE, TYPE_SEQUENCE, TYPE_OPTIONAL, TYPE_MAP, TYPE_OTHER } TypeKind;

typedef struct Type {
    TypeKind kind;              // TYPE_TENSOR in a zeroed struct
    DType dtype;                // the element type; of a map, the key type
    int rank;                   // -1 if unknown
    const Dim *dims;            // `rank` items
    const struct Type *element; // of a sequence, optional or map
    Bytes passthrough_fields;
} Type;

extern const char *const type_kind_names[]; // indexed by TypeKind; nullptr-terminated

// Returns a tensor type with a static shape.
const Type *type_from_sizes(Arena *arena, DType dtype, int rank, const int64_t *sizes);
// Compares all fields. nullptr equals only nullptr.
bool type_equal(const Type *a, const Type *b);
// Return the size of a tensor, or -1 if it is not static or overflows. `type` may be nullptr.
int64_t type_count_elements(const Type *type);
int64_t type_count_bytes(const Type *type);
// Appends a form such as float32[batch,4], or ? for nullptr.
void type_print(Buffer *out, const Type *type);
