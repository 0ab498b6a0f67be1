#include "executor/layout.h"

#include <stdckdint.h>

static int64_t count_tensor_bytes(const Type *type) {
    int64_t element_count = type_count_elements(type), size;
    if (element_count <= 0) return element_count;
    if (type->dtype != DT_STRING) return type_count_bytes(type);
    return ckd_mul(&size, element_count, sizeof(Bytes)) ? -1 : size;
}

int64_t layout_count_bytes(const Layout *layout) {
    int64_t total = 0;
    for (size_t i = 0; i < layout->count; i++) {
        int64_t size = count_tensor_bytes(&layout->types[i]);
        if (size < 0 || ckd_add(&total, total, size)) return -1;
    }
    return total;
}

bool layout_equal(const Layout *a, const Layout *b) {
    MATCH(a->is_sequence == b->is_sequence && a->count == b->count);
    for (size_t i = 0; i < a->count; i++) MATCH(type_equal(&a->types[i], &b->types[i]));
    return true;
}

Layout layout_copy(Arena *arena, const Layout *layout) {
    Layout copy = *layout;
    Type *types = CLONE(arena, layout->types, layout->count);
    for (size_t i = 0; i < layout->count; i++) types[i].dims = CLONE(arena, types[i].dims, types[i].rank);
    copy.types = types;
    return copy;
}

const char *layout_format(Arena *arena, const Layout *layout) {
    if (layout_is_tensor(layout)) return host_tensor_format_type(arena, layout->types);
    Buffer *out = buffer_new(arena);
    buffer_append_string(out, layout->is_sequence ? "sequence(" : "optional(");
    for (size_t i = 0; i < layout->count; i++) {
        if (i) buffer_append_char(out, ',');
        type_print(out, &layout->types[i]);
    }
    buffer_append_char(out, ')');
    return buffer_get_string(out);
}

Layout layout_from_runtime_value(Arena *arena, const RuntimeValue *value, DType default_dtype) {
    Type *types = NEW_ARRAY(arena, Type, value->tensors.count);
    for (size_t i = 0; i < value->tensors.count; i++) types[i] = *value->tensors.items[i].type;
    return (Layout){.is_sequence = value->is_sequence,
                    .dtype = value->tensors.count ? types->dtype : default_dtype,
                    .count = value->tensors.count,
                    .types = types};
}

static Bytes join_strings(Arena *arena, const Bytes *strings, size_t count) {
    Buffer *out = buffer_new(arena);
    for (size_t i = 0; i < count; i++) {
        buffer_append(out, strings[i].data, strings[i].size);
        buffer_append_char(out, 0);
    }
    return buffer_get_bytes(out);
}

RuntimeValue layout_to_runtime_value(Arena *arena, const Layout *layout, const char *data) {
    RuntimeValue value = {.is_sequence = layout->is_sequence};
    for (size_t i = 0, offset = 0; i < layout->count; i++) {
        const Type *type = &layout->types[i];
        size_t size = (size_t)count_tensor_bytes(type);
        Bytes bytes = {size ? data + offset : "", size};
        if (size && type->dtype == DT_STRING)
            bytes = join_strings(arena, (const Bytes *)bytes.data, size / sizeof(Bytes));
        PUSH(arena, value.tensors, (RuntimeTensor){type, bytes});
        offset += size;
    }
    return value;
}

void layout_write_runtime_value(const RuntimeValue *value, char *data) {
    EACH (tensor, value->tensors) {
        size_t size = (size_t)count_tensor_bytes(tensor->type);
        if (!size) continue;
        if (tensor->type->dtype == DT_STRING) {
            Bytes *strings = (Bytes *)data;
            for (size_t i = 0, offset = 0; i < size / sizeof *strings; offset += strings[i++].size + 1)
                strings[i] = bytes_from_string(tensor->data.data + offset);
        } else {
            memcpy(data, tensor->data.data, size);
        }
        data += size;
    }
}
