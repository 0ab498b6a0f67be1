#include "executor/slot_value.h"

#include <stdlib.h>

// Its address is the `data` of dynamic memory that has been freed.
static char freed_marker;

static SlotValue *allocate_value(SlotValue fields, size_t extra_size) {
    SlotValue *value = arena_check_allocation(malloc(sizeof *value + extra_size));
    *value = fields;
    atomic_init(&value->reference_count, 1);
    return value;
}

SlotValue *slot_value_new(SlotValue fields) {
    SlotValue *value = allocate_value(fields, fields.child_count * sizeof(SlotValue *));
    value->children = (SlotValue **)(value + 1);
    for (size_t i = 0; i < fields.child_count; i++)
        value->children[i] = slot_value_retain(fields.children[i]);
    return value;
}

SlotValue *slot_value_new_shape(const Layout *layout) {
    size_t dim_count = 0;
    for (size_t i = 0; i < layout->count; i++) dim_count += (size_t)layout->types[i].rank;
    SlotValue *value = allocate_value(
        (SlotValue){.kind = SLOT_SHAPE, .layout = *layout, .size = (size_t)layout_count_bytes(layout)},
        layout->count * sizeof(Type) + dim_count * sizeof(Dim));
    Type *types = (Type *)(value + 1);
    Dim *dims = (Dim *)(types + layout->count);
    for (size_t i = 0; i < layout->count; i++) {
        const Type *type = &layout->types[i];
        types[i] = (Type){.dtype = type->dtype, .rank = type->rank, .dims = dims};
        for (int axis = 0; axis < type->rank; axis++)
            *dims++ = (Dim){.has_size = true, .size = type->dims[axis].size};
    }
    value->layout.types = types;
    return value;
}

SlotValue *slot_value_new_host(DType dtype, size_t size) {
    SlotValue *value = allocate_value((SlotValue){.kind = SLOT_HOST, .dtype = dtype, .size = size}, size);
    atomic_init(&value->data, (char *)(value + 1));
    return value;
}

SlotValue *slot_value_retain(SlotValue *value) {
    if (value) atomic_fetch_add_explicit(&value->reference_count, 1, memory_order_relaxed);
    return value;
}

void slot_value_release(SlotValue *value) {
    // The first child is released by iteration, since a list of slices is a chain of any length.
    while (value && atomic_fetch_sub(&value->reference_count, 1) == 1) {
        SlotValue *first_child = value->child_count ? value->children[0] : nullptr;
        for (size_t i = 1; i < value->child_count; i++) slot_value_release(value->children[i]);
        if (value->kind == SLOT_OPERATOR && value->handle)
            value->backend->unload_operator(value->backend, value->handle);
        if (value->memory_kind == MEMORY_MAPPED) value->backend->unmap_memory(value->backend, value->data);
        if (value->memory_kind == MEMORY_DYNAMIC) slot_value_free_memory(value);
        free(value);
        value = first_child;
    }
}

void slot_value_poison_memory(Backend *backend, char *address, size_t size, const char *poison) {
    for (size_t offset = 0; poison && offset < size; offset += POISON_SIZE)
        backend->copy_memory(backend, COPY_TO_DEVICE, address + offset, poison,
                             MIN(size - offset, POISON_SIZE));
}

static bool allocate_dynamic_memory(SlotValue *address, const char *poison, Error *error) {
    Backend *backend = address->backend;
    char *memory = backend->allocate_memory(backend, address->size), *expected = nullptr;
    if (!memory) return fail(error, ERROR_TOO_LARGE, "cannot allocate %zu bytes", address->size);
    slot_value_poison_memory(backend, memory, address->size, poison);
    // Two streams arrive here at once only in a plan that has a race.
    if (!atomic_compare_exchange_strong(&address->data, &expected, memory))
        backend->free_memory(backend, memory);
    return true;
}

bool slot_value_get_memory(SlotValue *value, size_t size, const char *poison, char **data, Error *error) {
    // A view with a static shape has no instruction, so this is where an input that does not fit it is
    // detected.
    if (size != value->size)
        return fail(error, ERROR_UNPROCESSABLE,
                    "a buffer has %zu bytes, but its shape needs %zu; an input's sizes may not fit the model",
                    value->size, size);
    TRY(value->memory_kind != MEMORY_DYNAMIC || value->data || allocate_dynamic_memory(value, poison, error));
    *data = value->data;
    return *data != &freed_marker || fail(error, ERROR_UNPROCESSABLE, "a buffer is used after its Free");
}

void slot_value_free_memory(SlotValue *address) {
    char *memory = atomic_exchange(&address->data, &freed_marker);
    if (memory && memory != &freed_marker) address->backend->free_memory(address->backend, memory);
}
