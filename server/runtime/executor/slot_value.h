// The values that instructions pass through slots. They are reference-counted, because a stream may still use
// one after a later iteration of a loop has overwritten its slot.
#pragma once

#include "executor/backend.h"

// Each kind is the letter that stands for it in an instruction's signature.
typedef enum {
    SLOT_FEED = 'f',     // a handle that the runtime provides
    SLOT_STREAM = 'q',   // `number` is the stream
    SLOT_OPERATOR = 'o', // `handle` is from the backend
    SLOT_TILING = 'g',   // `handle` is from the backend, and the children are the operands of the Tiling
    SLOT_SHAPE = 's',    // `layout`, and its `size`
    SLOT_SIZE = 'n',     // `size`
    SLOT_HOST = 'v',     // `size` bytes of `dtype` at `data`
    SLOT_ADDRESS = 'a',  // `size` bytes of device memory at `data`
    SLOT_TENSOR = 't',   // the children are a shape, and an address or a value on the host
    SLOT_SLICES = 'l',   // `number` slices; the children are the preceding list, a shape and an address
} SlotKind;

// How the memory of an address is obtained and released.
typedef enum {
    MEMORY_BORROWED, // it is part of the workspace
    MEMORY_MAPPED,   // by map_memory and unmap_memory
    MEMORY_DYNAMIC,  // by allocate_memory on its first use, and free_memory
} MemoryKind;

typedef struct SlotValue {
    SlotKind kind;               // selects the fields that are valid
    atomic_int reference_count;  // the slots, tasks and parents that hold it
    bool is_acquired;            // a resource that the plan has yet to release; only for the host thread
    MemoryKind memory_kind;      // of an address
    DType dtype;                 // of a value on the host
    Backend *backend;            // releases an address or an operator
    _Atomic(char *) data;        // see slot_value_get_memory() for an address
    size_t size;                 // in bytes
    int64_t number;              // see SlotKind
    void *handle;                // see SlotKind
    Layout layout;               // its types follow the value in memory
    size_t child_count;          // the length of `children`
    struct SlotValue **children; // each is retained, or nullptr
} SlotValue;

// Each constructor returns a value with one reference.
//
// Copies `fields`, and retains their children.
SlotValue *slot_value_new(SlotValue fields);
// Copies `layout`, whose size must not overflow.
SlotValue *slot_value_new_shape(const Layout *layout);
// Returns `size` uninitialised bytes on the host.
SlotValue *slot_value_new_host(DType dtype, size_t size);
// Adds a reference to `value`, which may be nullptr, and returns it.
SlotValue *slot_value_retain(SlotValue *value);
// Removes a reference from `value`, which may be nullptr. The last one releases its resources.
void slot_value_release(SlotValue *value);

// Sets `*data` to the memory of an address or a value on the host. Fails unless it has `size` bytes, or if it
// was freed. Dynamic memory is allocated here, in stream order, so that a host which runs ahead of the
// streams does not raise the peak. New memory is filled from `poison` unless that is nullptr.
[[nodiscard]] bool slot_value_get_memory(SlotValue *value, size_t size, const char *poison, char **data,
                                         Error *error);
// Releases the memory of a dynamic address.
void slot_value_free_memory(SlotValue *address);

// The size of the block `poison`.
constexpr size_t POISON_SIZE = 4096;
// Fills device memory with copies of `poison`.
void slot_value_poison_memory(Backend *backend, char *address, size_t size, const char *poison);
