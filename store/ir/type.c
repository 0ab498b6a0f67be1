#include "ir/type.h"

#include <stdckdint.h>

const char *const type_kind_names[] = {"tensor", "sparse", "sequence", "optional", "map", "other", nullptr};

const Type *type_from_sizes(Arena *arena, DType dtype, int rank, const int64_t *sizes) {
    Dim *dims = NEW_ARRAY(arena, Dim, rank);
    for (int i = 0; i < rank; i++) dims[i] = (Dim){.has_size = true, .size = sizes[i]};
    Type type = {.dtype = dtype, .rank = rank, .dims = dims};
    return CLONE(arena, &type, 1);
}

static bool dim_equal(const Dim *a, const Dim *b) {
    return a->has_size == b->has_size && a->size == b->size && string_equal(a->symbol, b->symbol) &&
           bytes_equal(a->passthrough_fields, b->passthrough_fields);
}

bool type_equal(const Type *a, const Type *b) {
    if (a == b || !a || !b) return a == b;
    if (a->kind != b->kind || a->dtype != b->dtype || a->rank != b->rank) return false;
    for (int i = 0; i < a->rank; i++)
        if (!dim_equal(&a->dims[i], &b->dims[i])) return false;
    return bytes_equal(a->passthrough_fields, b->passthrough_fields) && type_equal(a->element, b->element);
}

int64_t type_count_elements(const Type *type) {
    if (!type || type->kind != TYPE_TENSOR || type->rank < 0) return -1;
    int64_t count = 1;
    for (const Dim *dim = type->dims; dim < type->dims + type->rank; dim++)
        if (!dim->has_size || dim->size < 0 || ckd_mul(&count, count, dim->size)) return -1;
    return count;
}

int64_t type_count_bytes(const Type *type) {
    return type ? dtype_count_bytes(type->dtype, type_count_elements(type)) : -1;
}

static void print_shape(Buffer *out, const Type *type) {
    buffer_append_char(out, '[');
    for (int i = 0; i < type->rank; i++) {
        const Dim *dim = &type->dims[i];
        if (i) buffer_append_char(out, ',');
        if (dim->has_size)
            buffer_append_integer(out, dim->size);
        else
            buffer_append_escaped(out, bytes_from_string(dim->symbol ? dim->symbol : "?"));
    }
    buffer_append_string(out, type->rank < 0 ? "...]" : "]");
}

void type_print(Buffer *out, const Type *type) {
    if (!type) {
        buffer_append_char(out, '?');
        return;
    }
    if (type->kind != TYPE_TENSOR) buffer_printf(out, "%s<", type_kind_names[type->kind]);
    if (type->kind <= TYPE_SPARSE || type->kind == TYPE_MAP)
        buffer_append_string(out, type->dtype ? dtype_get_name(type->dtype) : "?");
    if (type->kind == TYPE_MAP) buffer_append_char(out, ',');
    if (type->kind <= TYPE_SPARSE)
        print_shape(out, type);
    else
        type_print(out, type->element);
    if (type->kind != TYPE_TENSOR) buffer_append_char(out, '>');
}
