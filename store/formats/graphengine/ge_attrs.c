// Attributes do not nest, so nested fields are flattened to dotted paths, such as "value.layout" and
// "op_read_shape_range.0".
#include "formats/graphengine/ge_attrs.h"

#include <stdio.h>

constexpr int MAX_PATH_LENGTH = 2048;
constexpr int UNKNOWN_RANK = -2;

GeAttrConverter ge_attr_converter_new(Graph *owner_graph, Arena *arena, Error *error) {
    return (GeAttrConverter){
        .owner_graph = owner_graph, .cache = hash_map_new(arena), .path = buffer_new(arena), .error = error};
}

const char *ge_intern_name(Graph *graph, Bytes name) {
    if (bytes_are_valid_utf8(name)) return graph_intern_string(graph, name);
    char *escaped = arena_alloc_raw(graph->arena, 4 * name.size + 1), *out = escaped;
    for (const char *cursor = name.data; cursor < name.data + name.size; cursor++)
        out += sprintf(out, *cursor && (uint8_t)*cursor < 128 ? "%c" : "\\%03o", (uint8_t)*cursor);
    return graph_intern_string(graph, bytes_from_string(escaped));
}

static bool fail_at_value(const GeAttrConverter *converter, const GeValue *value) {
    return fail_in_file(converter->file, value->offset, converter->error);
}

// Appends `component` to the path, and returns the previous size of the path.
static size_t extend_path(GeAttrConverter *converter, Bytes component) {
    size_t size = converter->path->size;
    if (size && component.size) buffer_append_char(converter->path, '.');
    buffer_append(converter->path, component.data, component.size);
    return size;
}

static void emit_attr(GeAttrConverter *converter, AttrKind kind, bool is_list, size_t count,
                      const void *items) {
    const char *name = ge_intern_name(converter->owner_graph, buffer_get_bytes(converter->path));
    PUSH(converter->cache.arena, converter->items,
         (Attr){.name = name, .kind = kind, .is_list = is_list, .count = count, .items = items});
}

// Outside a oneof, a zero value is equivalent to an absent field, and is skipped.
static void emit_scalars(GeAttrConverter *converter, const GeValue *first) {
    const GeField *field = first->field;
    if (!(field->traits & (GE_REPEATED | GE_INLINE)) && !first->integer && !first->bytes.size) return;
    AttrKind kind = field->type == GE_FLOAT ? ATTR_FLOAT : ATTR_INT;
    if (field->type == GE_BYTES || first->bytes.size) kind = ATTR_STRING;
    size_t count = 0, size = attr_get_item_size(kind);
    for (const GeValue *value = first; value; value = ge_get_next_value(value)) count++;
    char *items = arena_alloc(converter->owner_graph->arena, count, size), *item = items;
    for (const GeValue *value = first; value; value = ge_get_next_value(value), item += size) {
        Bytes copy =
            kind == ATTR_STRING ? bytes_copy(converter->owner_graph->arena, value->bytes) : (Bytes){};
        memcpy(item, kind == ATTR_STRING ? (const void *)&copy : &value->integer, size);
    }
    emit_attr(converter, kind, field->traits & GE_REPEATED, count, items);
}

static bool read_type(GeAttrConverter *converter, const GeValue *descriptor, const Type **result) {
    Dim dims[MAX_RANK];
    Type type = {.kind = TYPE_TENSOR, .dtype = ge_convert_dtype(ge_get_integer(descriptor, "dtype"))};
    bool has_rank = true;
    EACH_GE(dim, ge_get_first_value(descriptor, "shape"), "dim") {
        if (type.rank == MAX_RANK) {
            error_set(converter->error, ERROR_TOO_LARGE, "the shape has more than the limit of %d axes",
                      MAX_RANK);
            return fail_at_value(converter, dim);
        }
        dims[type.rank++] = (Dim){.has_size = dim->integer >= 0, .size = MAX(dim->integer, 0)};
        has_rank &= dim->integer != UNKNOWN_RANK;
    }
    type.dims = CLONE(converter->owner_graph->arena, dims, type.rank);
    if (!has_rank) type.rank = -1;
    *result = CLONE(converter->owner_graph->arena, &type, 1);
    return true;
}

// Returns a literal without a blob. If `size` does not match `type`, as for packed strings, it is a uint8
// vector.
static Literal *create_literal(Arena *arena, const Type *type, int64_t size) {
    bool is_size_valid = type->dtype != DT_STRING && type_count_bytes(type) == size;
    int rank = is_size_valid ? type->rank : 1;
    int64_t *sizes = NEW_ARRAY(arena, int64_t, rank);
    for (int i = 0; i < rank; i++) sizes[i] = is_size_valid ? type->dims[i].size : size;
    return CLONE(arena,
                 (&(Literal){.dtype = is_size_valid ? type->dtype : DT_UINT8,
                             .rank = rank,
                             .dims = sizes,
                             .count = literal_count_elements(rank, sizes)}),
                 1);
}

// A tensor without data in the file becomes a type attribute.
static bool emit_tensor(GeAttrConverter *converter, const GeValue *descriptor, const GeValue *tensor) {
    Arena *arena = converter->owner_graph->arena;
    const Type *type;
    TRY(read_type(converter, descriptor, &type));
    Bytes data = ge_get_bytes(tensor, "data");
    GeWeight weight = {.literal = nullptr,
                       .offset = ge_get_integer(descriptor, "data_offset"),
                       .size = ge_get_integer(descriptor, "weight_size")};
    if (data.size) {
        weight.literal = create_literal(arena, type, (int64_t)data.size);
        weight.literal->blob = blob_from_bytes(&converter->owner_graph->weights, data);
    } else if (tensor && weight.size > 0 && weight.offset >= 0 &&
               weight.size <= converter->weight_bytes - weight.offset) {
        weight.literal = create_literal(arena, type, weight.size);
        PUSH(converter->cache.arena, converter->weights, weight);
    }
    if (weight.literal)
        emit_attr(converter, ATTR_TENSOR, false, 1, CLONE(arena, &weight.literal, 1));
    else
        emit_attr(converter, ATTR_TYPE, false, 1, CLONE(arena, &type, 1));
    return true;
}

// Returns whether `field` becomes an attribute. Structural fields are omitted only in the outermost message,
// so a graph inside an attribute is flattened completely. A dtype is kept if no DType represents it.
static bool is_attr_field(const GeField *field, const GeValue *value, bool is_outermost) {
    if (field->type == GE_DTYPE) return value && !ge_convert_dtype(value->integer);
    return !(field->traits & GE_DROPPED) && field->type != GE_SHAPE &&
           !(is_outermost && field->traits & GE_STRUCTURE);
}

static bool flatten_message(GeAttrConverter *converter, const GeValue *message, bool is_outermost);

static bool flatten_value(GeAttrConverter *converter, const GeValue *value) {
    size_t previous_count = converter->items.count;
    GeType type = value ? value->field->type : GE_UNKNOWN;
    const GeValue *fields = type == GE_TENSOR ? ge_get_first_value(value, "desc") : value;
    if (type == GE_TENSOR || type == GE_DESCRIPTOR)
        TRY(emit_tensor(converter, fields, type == GE_TENSOR ? value : nullptr));
    TRY(!fields || flatten_message(converter, fields, false));
    if (converter->items.count == previous_count) emit_attr(converter, ATTR_INT, true, 0, "");
    return true;
}

// A key that collides with a field name of the message is prefixed with "attr.".
static bool flatten_entry(GeAttrConverter *converter, const GeValue *entry, GeType owner, bool is_outermost) {
    Bytes key = ge_get_bytes(entry, "key");
    const GeField *colliding_field = ge_find_field_by_name(owner, key);
    if (colliding_field != &ge_unknown_field && is_attr_field(colliding_field, nullptr, is_outermost))
        extend_path(converter, bytes_from_string("attr"));
    extend_path(converter, key);
    if (converter->path->size <= MAX_PATH_LENGTH)
        return flatten_value(converter, ge_get_first_value(entry, "value"));
    error_set(converter->error, ERROR_TOO_LARGE, "the attribute name has %zu bytes, over the limit of %d",
              converter->path->size, MAX_PATH_LENGTH);
    return fail_at_value(converter, entry);
}

static bool flatten_occurrences(GeAttrConverter *converter, const GeValue *first) {
    size_t size = converter->path->size, index = 0;
    for (const GeValue *value = first; value; value = ge_get_next_value(value)) {
        if (value->field->traits & GE_REPEATED) buffer_printf(converter->path, ".%zu", index++);
        TRY(flatten_value(converter, value));
        converter->path->size = size;
    }
    return true;
}

static bool flatten_message(GeAttrConverter *converter, const GeValue *message, bool is_outermost) {
    uint64_t seen_fields = 0;
    size_t size = converter->path->size;
    for (const GeValue *value = message->first; value; value = value->next, converter->path->size = size) {
        const GeField *field = value->field;
        if (field->type == GE_ENTRY) TRY(flatten_entry(converter, value, message->field->type, is_outermost));
        if (field->type == GE_ENTRY || seen_fields >> field->number & 1 ||
            !is_attr_field(field, value, is_outermost))
            continue;
        seen_fields |= (uint64_t)1 << field->number;
        if (!(field->traits & GE_INLINE)) extend_path(converter, bytes_from_string(field->name));
        if (field->type < GE_UNKNOWN)
            emit_scalars(converter, value);
        else
            TRY(flatten_occurrences(converter, value));
    }
    return true;
}

static void hash_fields(Hasher *hasher, const GeValue *message, unsigned skipped_traits) {
    for (const GeValue *value = message->first; value; value = value->next) {
        if (value->field->traits & skipped_traits) continue;
        bool is_message = value->field->type >= GE_UNKNOWN;
        uint64_t head[] = {value->field->number | value->bytes.size << 8,
                           is_message ? 0 : (uint64_t)value->integer};
        hasher_update(hasher, head,
                      is_message || value->field->type == GE_BYTES ? sizeof *head : sizeof head);
        hasher_update(hasher, value->bytes.data, value->bytes.size);
        if (is_message) hash_fields(hasher, value, 0);
    }
    hasher_update(hasher, "\xff", 1);
}

static bool convert_message(GeAttrConverter *converter, const GeValue *message, const char *prefix,
                            const ValueInfo **result) {
    GeType type = message->field->type;
    Hasher hasher = hasher_new();
    hasher_update(&hasher, &type, sizeof type);
    hash_fields(&hasher, message, type == GE_DESCRIPTOR ? 0 : GE_STRUCTURE);
    Digest digest = hasher_finish(&hasher);
    HashMapEntry *entry = hash_map_get_or_add(&converter->cache, HASH_KEY(digest));
    if (!entry->value) {
        ValueInfo *info = entry->value = NEW(converter->owner_graph->arena, ValueInfo);
        converter->items.count = converter->path->size = 0;
        buffer_append_string(converter->path, prefix);
        TRY(flatten_message(converter, message, true) &&
            (type != GE_DESCRIPTOR || read_type(converter, message, &info->type)));
        TRY(attrs_create(converter->owner_graph->arena, converter->items.items, converter->items.count,
                         &info->attrs, converter->error) ||
            fail_at_value(converter, message));
    }
    *result = entry->value;
    return true;
}

bool ge_convert_attrs(GeAttrConverter *converter, const GeValue *message, const char *prefix,
                      const Attrs **attrs) {
    const ValueInfo *info;
    TRY(convert_message(converter, message, prefix, &info));
    *attrs = info->attrs;
    return true;
}

bool ge_convert_value_info(GeAttrConverter *converter, const GeValue *descriptor, const ValueInfo **info) {
    *info = nullptr;
    return !descriptor || convert_message(converter, descriptor, "", info);
}
