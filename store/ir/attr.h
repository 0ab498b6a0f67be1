// Attributes of nodes, scopes and values. A set of them (Attrs) is immutable, sorted by name, and nullptr
// when empty: attrs_set and attrs_remove return a new set. Names are not copied.
#pragma once

#include "base/vec.h"
#include "ir/literal.h"

typedef enum {
    ATTR_UNDEFINED,
    ATTR_FLOAT,
    ATTR_INT,
    ATTR_STRING,
    ATTR_TENSOR,
    ATTR_GRAPH, // has no items: the graphs are the node's bodies
    ATTR_SPARSE,
    ATTR_TYPE,
} AttrKind;

// One attribute. A scalar is stored like a list of one item.
typedef struct {
    const char *name; // unique within a set
    AttrKind kind;    // selects the member of the union
    bool is_list;     // false for a scalar
    size_t count;     // the number of items; 0 for a reference
    union {
        const void *items;
        const float *floats;
        const int64_t *ints;
        const Bytes *strings; // each followed by a zero byte
        const Literal *const *tensors;
        const SparseLiteral *const *sparse;
        const Type *const *types;
    };
    const char *reference;    // inside a function: the name of the caller's attribute that gives the value
    Bytes passthrough_fields; // see type.h
} Attr;

typedef struct {
    size_t count; // at least 1
    Attr items[]; // sorted by name
} Attrs;

// Returns the size in bytes of one item of an attribute.
size_t attr_get_item_size(AttrKind kind);

// Constructors. Each copies its value into `arena`, except that `literal` is shared.
Attr attr_from_int(Arena *arena, const char *name, int64_t value);
Attr attr_from_ints(Arena *arena, const char *name, const int64_t *values, size_t count);
Attr attr_from_float(Arena *arena, const char *name, double value);
Attr attr_from_string(Arena *arena, const char *name, const char *string);
Attr attr_from_tensor(Arena *arena, const char *name, const Literal *literal);

// Stores a sorted copy of `items` in *attrs. Fails on a duplicate name.
[[nodiscard]] bool attrs_create(Arena *arena, const Attr *items, size_t count, const Attrs **attrs,
                                Error *error);
// Returns a set in which `attr` is added, or replaces the attribute with its name.
const Attrs *attrs_set(Arena *arena, const Attrs *attrs, Attr attr);
// Returns a set without the attribute `name`.
const Attrs *attrs_remove(Arena *arena, const Attrs *attrs, const char *name);

// Returns the number of attributes.
static inline size_t attrs_count(const Attrs *attrs) {
    return attrs ? attrs->count : 0;
}

// Returns the attribute `name`, or nullptr.
const Attr *attrs_find(const Attrs *attrs, const char *name);
// Returns the attribute `name` if it is a list of `kind`, else nullptr.
const Attr *attrs_find_list(const Attrs *attrs, const char *name, AttrKind kind);
// Each returns the scalar attribute `name` if it has the right kind, else `default_value` or nullptr.
int64_t attrs_get_int(const Attrs *attrs, const char *name, int64_t default_value);
double attrs_get_float(const Attrs *attrs, const char *name, double default_value);
const char *attrs_get_string(const Attrs *attrs, const char *name, const char *default_value);
const Literal *attrs_get_tensor(const Attrs *attrs, const char *name);

// Compare all fields, and floats by their bits.
bool attr_equal(const Attr *a, const Attr *b);
bool attrs_equal(const Attrs *a, const Attrs *b);

typedef void LiteralVisitor(void *context, const Literal *literal);
// Calls `visit` for each tensor, and for the values and indices of each sparse tensor.
void attrs_visit_literals(const Attrs *attrs, LiteralVisitor *visit, void *context);
// Returns the total payload size of those tensors.
int64_t attrs_count_payload_bytes(const Attrs *attrs);

// Replaces `reference`, one of `attrs`, by the attribute of `caller_attrs` that it names, or removes it if
// there is none.
const Attrs *attrs_resolve_reference(Arena *arena, const Attrs *attrs, const Attr *reference,
                                     const Attrs *caller_attrs);
// Returns the union of two sets. For a name in both, `overrides` takes precedence.
const Attrs *attrs_merge(Arena *arena, const Attrs *defaults, const Attrs *overrides);
