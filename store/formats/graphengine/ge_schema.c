#include "formats/graphengine/ge_schema.h"

#define FIELDS(...) ((const GeField[]){__VA_ARGS__, {}})
#define ATTRS(number) {"attr", number, GE_ENTRY, GE_REPEATED}

constexpr unsigned REPEATED = GE_REPEATED;
constexpr unsigned STRUCTURAL = GE_STRUCTURE;
constexpr unsigned ONE_OF = GE_INLINE;
constexpr unsigned ITEMS = GE_INLINE | GE_REPEATED;

// clang-format off
static const GeField *const messages[] = {
    [GE_UNKNOWN] = FIELDS({}),
    [GE_MODEL] = FIELDS(
        {"name", 1, GE_BYTES}, {"version", 2, GE_INTEGER}, {"custom_version", 3, GE_BYTES},
        {"graph", 7, GE_GRAPH, REPEATED | STRUCTURAL}, ATTRS(11)),
    [GE_GRAPH] = FIELDS(
        {"name", 1, GE_BYTES, STRUCTURAL}, {"input", 4, GE_BYTES, REPEATED}, {"output", 5, GE_BYTES, REPEATED},
        {"op", 6, GE_OP, REPEATED | STRUCTURAL}, ATTRS(11)),
    // An operator's id is its topological index, which changes with every sort.
    [GE_OP] = FIELDS(
        ATTRS(10), {"name", 1, GE_BYTES, STRUCTURAL}, {"type", 2, GE_BYTES, STRUCTURAL},
        {"input", 5, GE_BYTES, REPEATED | STRUCTURAL}, {"has_out_attr", 20, GE_INTEGER, GE_DROPPED},
        {"id", 21, GE_INTEGER, GE_DROPPED}, {"stream_id", 22, GE_INTEGER},
        {"input_name", 23, GE_BYTES, REPEATED | GE_DROPPED}, {"src_name", 24, GE_BYTES, REPEATED | GE_DROPPED},
        {"src_index", 25, GE_INTEGER, REPEATED | GE_DROPPED}, {"dst_name", 26, GE_BYTES, REPEATED | GE_DROPPED},
        {"dst_index", 27, GE_INTEGER, REPEATED | GE_DROPPED}, {"input_i", 28, GE_INTEGER, REPEATED},
        {"output_i", 29, GE_INTEGER, REPEATED}, {"workspace", 30, GE_INTEGER, REPEATED},
        {"workspace_bytes", 31, GE_INTEGER, REPEATED}, {"is_input_const", 32, GE_INTEGER, REPEATED | GE_DROPPED},
        {"input_desc", 33, GE_DESCRIPTOR, REPEATED | STRUCTURAL}, {"output_desc", 34, GE_DESCRIPTOR, REPEATED | STRUCTURAL},
        {"subgraph_name", 35, GE_BYTES, REPEATED}),
    [GE_DESCRIPTOR] = FIELDS(
        ATTRS(5), {"name", 1, GE_BYTES}, {"dtype", 2, GE_DTYPE, STRUCTURAL}, {"shape", 3, GE_SHAPE, STRUCTURAL},
        {"layout", 4, GE_BYTES}, {"size", 10, GE_INTEGER}, {"weight_size", 11, GE_INTEGER},
        {"device_type", 14, GE_BYTES}, {"input_tensor", 15, GE_INTEGER}, {"real_dim_cnt", 16, GE_INTEGER},
        {"data_offset", 18, GE_INTEGER}),
    [GE_SHAPE] = FIELDS({"dim", 1, GE_INTEGER, REPEATED}),
    [GE_TENSOR] = FIELDS({"desc", 1, GE_DESCRIPTOR, STRUCTURAL}, {"data", 2, GE_BYTES, STRUCTURAL}),
    [GE_ENTRY] = FIELDS({"key", 1, GE_BYTES}, {"value", 2, GE_ATTR}),
    [GE_ATTR] = FIELDS(
        {"list", 1, GE_LIST, ONE_OF}, {"s", 2, GE_BYTES, ONE_OF}, {"i", 3, GE_INTEGER, ONE_OF},
        {"f", 4, GE_FLOAT, ONE_OF}, {"b", 5, GE_INTEGER, ONE_OF}, {"bt", 7, GE_BYTES, ONE_OF},
        {"func", 10, GE_NAMED_ATTRS, ONE_OF}, {"td", 11, GE_DESCRIPTOR, ONE_OF}, {"t", 12, GE_TENSOR, ONE_OF},
        {"g", 13, GE_GRAPH, ONE_OF}, {"list_list_int", 14, GE_INT_ROWS, ONE_OF}, {"dt", 15, GE_INTEGER, ONE_OF},
        {"list_list_float", 16, GE_FLOAT_ROWS, ONE_OF}, {"expression", 17, GE_BYTES, ONE_OF}),
    [GE_LIST] = FIELDS(
        {"s", 2, GE_BYTES, ITEMS}, {"i", 3, GE_INTEGER, ITEMS}, {"f", 4, GE_FLOAT, ITEMS},
        {"b", 5, GE_INTEGER, ITEMS}, {"val_type", 20, GE_DTYPE, GE_DROPPED}, {"bt", 7, GE_BYTES, ITEMS},
        {"td", 8, GE_DESCRIPTOR, ITEMS}, {"t", 9, GE_TENSOR, ITEMS}, {"g", 10, GE_GRAPH, ITEMS},
        {"na", 11, GE_NAMED_ATTRS, ITEMS}, {"dt", 12, GE_INTEGER, ITEMS}),
    [GE_NAMED_ATTRS] = FIELDS({"name", 1, GE_BYTES}, ATTRS(2)),
    [GE_INT_ROWS] = FIELDS({"list_list_i", 1, GE_INT_ROW, ITEMS}),
    [GE_INT_ROW] = FIELDS({"list_i", 1, GE_INTEGER, ITEMS}),
    [GE_FLOAT_ROWS] = FIELDS({"list_list_f", 1, GE_FLOAT_ROW, ITEMS}),
    [GE_FLOAT_ROW] = FIELDS({"list_f", 1, GE_FLOAT, ITEMS}),
};

static const struct {
    const char *name;
    DType dtype;
} dtypes[] = {
    {"DT_UNDEFINED"}, {"DT_FLOAT", DT_FLOAT32}, {"DT_FLOAT16", DT_FLOAT16}, {"DT_INT8", DT_INT8},
    {"DT_UINT8", DT_UINT8}, {"DT_INT16", DT_INT16}, {"DT_UINT16", DT_UINT16}, {"DT_INT32", DT_INT32},
    {"DT_INT64", DT_INT64}, {"DT_UINT32", DT_UINT32}, {"DT_UINT64", DT_UINT64}, {"DT_BOOL", DT_BOOL},
    {"DT_DOUBLE", DT_FLOAT64}, {"DT_STRING", DT_STRING}, [16] = {"DT_COMPLEX64", DT_COMPLEX64},
    {"DT_COMPLEX128", DT_COMPLEX128}, [27] = {"DT_BF16", DT_BFLOAT16}, {"DT_INT4", DT_INT4},
};
// clang-format on

const GeField ge_unknown_field = {
    .name = "unknown_fields", .number = 0, .type = GE_BYTES, .traits = GE_REPEATED};

const GeField *ge_find_field_by_name(GeType message, Bytes name) {
    for (const GeField *field = messages[message]; field->name && name.size; field++)
        if (*field->name == *name.data && bytes_equal(bytes_from_string(field->name), name)) return field;
    return &ge_unknown_field;
}

const GeField *ge_find_field_by_number(GeType message, uint32_t number) {
    for (const GeField *field = messages[message]; field->name; field++)
        if (field->number == number) return field;
    return &ge_unknown_field;
}

void ge_add_error_location(const GeFile *file, size_t offset, Error *error) {
    size_t line = 1;
    for (size_t i = 0; i < offset && !file->is_binary; i++) line += file->contents.data[i] == '\n';
    error_add_prefix(error, file->is_binary ? "byte %zu" : "line %zu", file->is_binary ? offset : line);
}

GeValue *ge_append_field(Arena *arena, GeMessageBuilder *builder, const GeField *field, size_t offset,
                         Error *error) {
    uint64_t bit = field->traits & GE_REPEATED ? 0 : (uint64_t)1 << field->number;
    if (builder->seen & bit) {
        error_set(error, ERROR_INVALID, "field \"%s\" is given twice", field->name);
        return nullptr;
    }
    builder->seen |= bit;
    GeValue *value = arena_alloc_raw(arena, sizeof *value);
    *value = (GeValue){.field = field, .offset = offset};
    if (field->traits & GE_DROPPED) return value;
    *builder->end = value;
    builder->end = &value->next;
    return value;
}

bool ge_check_nesting(int depth, Error *error) {
    return depth <= GE_MAX_NESTING ||
           fail(error, ERROR_TOO_LARGE, "messages are nested deeper than the limit of %d", GE_MAX_NESTING);
}

const GeValue *ge_get_first_value(const GeValue *message, const char *field) {
    const GeField *requested =
        message ? ge_find_field_by_name(message->field->type, bytes_from_string(field)) : nullptr;
    const GeValue *value = message ? message->first : nullptr;
    while (value && value->field != requested) value = value->next;
    return value;
}

const GeValue *ge_get_next_value(const GeValue *value) {
    const GeValue *next = value->next;
    while (next && next->field != value->field) next = next->next;
    return next;
}

Bytes ge_get_bytes(const GeValue *message, const char *field) {
    const GeValue *value = ge_get_first_value(message, field);
    return value ? value->bytes : bytes_from_string("");
}

int64_t ge_get_integer(const GeValue *message, const char *field) {
    const GeValue *value = ge_get_first_value(message, field);
    return value ? value->integer : 0;
}

int64_t ge_find_dtype_number(Bytes name) {
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if (dtypes[i].name && bytes_equal(bytes_from_string(dtypes[i].name), name)) return (int64_t)i;
    return -1;
}

DType ge_convert_dtype(int64_t number) {
    return number >= 0 && (size_t)number < COUNT_OF(dtypes) ? dtypes[number].dtype : DT_UNDEFINED;
}

GeValue *ge_new_model(Arena *arena) {
    static const GeField model = {.name = "model", .number = 0, .type = GE_MODEL};
    return CLONE(arena, (&(GeValue){.field = &model}), 1);
}
