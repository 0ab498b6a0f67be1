#include "ir/attr.h"

#include <stdlib.h>

size_t attr_get_item_size(AttrKind kind) {
    if (kind == ATTR_FLOAT) return sizeof(float);
    if (kind == ATTR_INT) return sizeof(int64_t);
    return kind == ATTR_STRING ? sizeof(Bytes) : sizeof(void *);
}

static Attr make_scalar_attr(Arena *arena, const char *name, AttrKind kind, const void *item) {
    return (Attr){
        .name = name, .kind = kind, .count = 1, .items = arena_copy(arena, item, attr_get_item_size(kind))};
}

Attr attr_from_int(Arena *arena, const char *name, int64_t value) {
    return make_scalar_attr(arena, name, ATTR_INT, &value);
}

Attr attr_from_ints(Arena *arena, const char *name, const int64_t *values, size_t count) {
    return (Attr){
        .name = name, .kind = ATTR_INT, .is_list = true, .count = count, .ints = CLONE(arena, values, count)};
}

Attr attr_from_float(Arena *arena, const char *name, double value) {
    return make_scalar_attr(arena, name, ATTR_FLOAT, &(float){(float)value});
}

Attr attr_from_string(Arena *arena, const char *name, const char *string) {
    Bytes copy = bytes_copy(arena, bytes_from_string(string));
    return make_scalar_attr(arena, name, ATTR_STRING, &copy);
}

Attr attr_from_tensor(Arena *arena, const char *name, const Literal *literal) {
    return make_scalar_attr(arena, name, ATTR_TENSOR, &literal);
}

static Attrs *allocate_attrs(Arena *arena, size_t capacity) {
    Attrs *attrs = arena_alloc_raw(arena, sizeof(Attrs) + capacity * sizeof(Attr));
    attrs->count = 0;
    return attrs;
}

static int compare_attr_names(const void *a, const void *b) {
    return strcmp(((const Attr *)a)->name, ((const Attr *)b)->name);
}

bool attrs_create(Arena *arena, const Attr *items, size_t count, const Attrs **attrs, Error *error) {
    *attrs = nullptr;
    if (!count) return true;
    Attrs *sorted = allocate_attrs(arena, count);
    sorted->count = count;
    qsort(memcpy(sorted->items, items, count * sizeof(Attr)), count, sizeof(Attr), compare_attr_names);
    for (size_t i = 1; i < count; i++)
        if (compare_attr_names(&sorted->items[i - 1], &sorted->items[i]) == 0)
            return fail(error, ERROR_INVALID, "the attribute \"%s\" is given twice", sorted->items[i].name);
    *attrs = sorted;
    return true;
}

const Attrs *attrs_set(Arena *arena, const Attrs *attrs, Attr attr) {
    size_t count = attrs_count(attrs), i = 0;
    Attrs *result = allocate_attrs(arena, count + 1);
    for (; i < count && compare_attr_names(&attrs->items[i], &attr) < 0; i++)
        result->items[result->count++] = attrs->items[i];
    result->items[result->count++] = attr;
    for (; i < count; i++)
        if (compare_attr_names(&attrs->items[i], &attr) != 0)
            result->items[result->count++] = attrs->items[i];
    return result;
}

const Attrs *attrs_remove(Arena *arena, const Attrs *attrs, const char *name) {
    const Attr *removed = attrs_find(attrs, name);
    if (!removed) return attrs;
    if (attrs->count == 1) return nullptr;
    Attrs *result = allocate_attrs(arena, attrs->count - 1);
    for (size_t i = 0; i < attrs->count; i++)
        if (&attrs->items[i] != removed) result->items[result->count++] = attrs->items[i];
    return result;
}

const Attr *attrs_find(const Attrs *attrs, const char *name) {
    return attrs
               ? bsearch(&(Attr){.name = name}, attrs->items, attrs->count, sizeof(Attr), compare_attr_names)
               : nullptr;
}

const Attr *attrs_find_list(const Attrs *attrs, const char *name, AttrKind kind) {
    const Attr *attr = attrs_find(attrs, name);
    return attr && attr->kind == kind && attr->is_list && !attr->reference ? attr : nullptr;
}

static const Attr *find_scalar_attr(const Attrs *attrs, const char *name, AttrKind kind) {
    const Attr *attr = attrs_find(attrs, name);
    return attr && attr->kind == kind && !attr->is_list && attr->count ? attr : nullptr;
}

int64_t attrs_get_int(const Attrs *attrs, const char *name, int64_t default_value) {
    const Attr *attr = find_scalar_attr(attrs, name, ATTR_INT);
    return attr ? attr->ints[0] : default_value;
}

double attrs_get_float(const Attrs *attrs, const char *name, double default_value) {
    const Attr *attr = find_scalar_attr(attrs, name, ATTR_FLOAT);
    return attr ? attr->floats[0] : default_value;
}

const char *attrs_get_string(const Attrs *attrs, const char *name, const char *default_value) {
    const Attr *attr = find_scalar_attr(attrs, name, ATTR_STRING);
    return attr ? attr->strings[0].data : default_value;
}

const Literal *attrs_get_tensor(const Attrs *attrs, const char *name) {
    const Attr *attr = find_scalar_attr(attrs, name, ATTR_TENSOR);
    return attr ? attr->tensors[0] : nullptr;
}

static bool tensor_attr_equal(const Literal *a, const Literal *b) {
    if (a == b || !a || !b) return a == b;
    return string_equal(a->name, b->name) && bytes_equal(a->passthrough_fields, b->passthrough_fields) &&
           literal_equal(a, b);
}

static bool sparse_literal_equal(const SparseLiteral *a, const SparseLiteral *b) {
    return a->rank == b->rank && memcmp(a->dims, b->dims, (size_t)a->rank * sizeof *a->dims) == 0 &&
           bytes_equal(a->passthrough_fields, b->passthrough_fields) &&
           tensor_attr_equal(a->values, b->values) && tensor_attr_equal(a->indices, b->indices);
}

static bool attr_item_equal(const Attr *a, const Attr *b, size_t i) {
    size_t size = attr_get_item_size(a->kind);
    switch (a->kind) {
    case ATTR_STRING: return bytes_equal(a->strings[i], b->strings[i]);
    case ATTR_TENSOR: return tensor_attr_equal(a->tensors[i], b->tensors[i]);
    case ATTR_SPARSE: return sparse_literal_equal(a->sparse[i], b->sparse[i]);
    case ATTR_TYPE: return type_equal(a->types[i], b->types[i]);
    default: return memcmp((const char *)a->items + i * size, (const char *)b->items + i * size, size) == 0;
    }
}

bool attr_equal(const Attr *a, const Attr *b) {
    MATCH(a->kind == b->kind && a->is_list == b->is_list && a->count == b->count);
    MATCH(string_equal(a->name, b->name) && string_equal(a->reference, b->reference) &&
          bytes_equal(a->passthrough_fields, b->passthrough_fields));
    for (size_t i = 0; i < a->count; i++) MATCH(attr_item_equal(a, b, i));
    return true;
}

bool attrs_equal(const Attrs *a, const Attrs *b) {
    if (a == b || !a || !b) return a == b;
    MATCH(a->count == b->count);
    for (size_t i = 0; i < a->count; i++) MATCH(attr_equal(&a->items[i], &b->items[i]));
    return true;
}

void attrs_visit_literals(const Attrs *attrs, LiteralVisitor *visit, void *context) {
    if (!attrs) return;
    EACH (attr, *attrs) {
        for (size_t i = 0; i < attr->count && attr->kind == ATTR_TENSOR; i++)
            visit(context, attr->tensors[i]);
        for (size_t i = 0; i < attr->count && attr->kind == ATTR_SPARSE; i++) {
            visit(context, attr->sparse[i]->values);
            visit(context, attr->sparse[i]->indices);
        }
    }
}

static void add_payload_size(void *total, const Literal *literal) {
    *(int64_t *)total += (int64_t)literal->blob->size;
}

int64_t attrs_count_payload_bytes(const Attrs *attrs) {
    int64_t total = 0;
    attrs_visit_literals(attrs, add_payload_size, &total);
    return total;
}

const Attrs *attrs_resolve_reference(Arena *arena, const Attrs *attrs, const Attr *reference,
                                     const Attrs *caller_attrs) {
    const Attr *found = attrs_find(caller_attrs, reference->reference);
    if (!found) return attrs_remove(arena, attrs, reference->name);
    Attr renamed = *found;
    renamed.name = reference->name;
    return attrs_set(arena, attrs, renamed);
}

const Attrs *attrs_merge(Arena *arena, const Attrs *defaults, const Attrs *overrides) {
    if (!defaults || !overrides) return defaults ? defaults : overrides;
    Attrs *merged = allocate_attrs(arena, defaults->count + overrides->count);
    EACH (attr, *overrides) merged->items[merged->count++] = *attr;
    EACH (attr, *defaults)
        if (!attrs_find(overrides, attr->name)) merged->items[merged->count++] = *attr;
    qsort(merged->items, merged->count, sizeof(Attr), compare_attr_names);
    return merged;
}
