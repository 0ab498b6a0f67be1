#include "formats/archive/npz.h"

#include "base/json_write.h"
#include "formats/archive/bundle.h"

#include <ctype.h>
#include <stdckdint.h>
#include <stdlib.h>
#include <unistr.h>

constexpr size_t MAGIC_SIZE = 8;

typedef struct {
    Arena *arena;
    Buffer *json;      // the tensors so far
    size_t max_size;   // for the size of `json`
    NpzArrays *arrays; // if not nullptr, receives the arrays instead of `json`
} NpzReader;

// Returns the text after `key` in `header`, which is a Python dictionary.
static const char *find_header_value(const char *header, const char *key) {
    const char *found = strstr(header, key);
    return found ? found + strlen(key) + strspn(found + strlen(key), "': ") : "";
}

// `code` is as in '<f4': the byte order, the kind, and the number of bytes.
static bool parse_dtype(Arena *arena, const char *code, DType *dtype, Error *error) {
    static const char kinds[] = "fiubc", *const names[] = {"float", "int", "uint", "bool", "complex"};
    const char *kind = (*code == '<' || *code == '|') && code[1] ? strchr(kinds, code[1]) : nullptr;
    if (!kind)
        return fail(error, ERROR_INVALID, "the array's type \"%.*s\" is not a little-endian numeric type",
                    (int)MIN(strcspn(code, "'"), 20), code);
    int bit_count = 8 * (uint8_t)strtol(code + 2, nullptr, 10);
    return dtype_parse(*kind == 'b' ? "bool" : arena_printf(arena, "%s%d", names[kind - kinds], bit_count),
                       dtype, error);
}

static bool parse_shape(Arena *arena, const char *header, DType dtype, const Type **type, Error *error) {
    int64_t sizes[MAX_RANK];
    int rank = 0;
    for (char *cursor = (char *)find_header_value(header, "shape");
         *(cursor += strspn(cursor, "(, ")) && isdigit((unsigned char)*cursor);) {
        if (rank == MAX_RANK)
            return fail(error, ERROR_INVALID, "the array's rank is over the limit of %d", MAX_RANK);
        sizes[rank++] = strtoll(cursor, &cursor, 10);
    }
    *type = type_from_sizes(arena, dtype, rank, sizes);
    return true;
}

// Splits a .npy file into its header and data. Returns false if it is malformed.
static bool split_npy_file(Arena *arena, Bytes file, const char **header, Bytes *data) {
    MATCH(file.size >= MAGIC_SIZE + 4 && bytes_start_with(file, "\x93NUMPY"));
    DType width = file.data[MAGIC_SIZE - 2] == 1 ? DT_UINT16 : DT_UINT32;
    size_t start = MAGIC_SIZE + (size_t)dtype_count_bytes(width, 1),
           size = (size_t)element_get_integer(width, file.data + MAGIC_SIZE, 0);
    MATCH(size <= file.size - start);
    *header = arena_copy(arena, file.data + start, size);
    *data = (Bytes){file.data + start + size, file.size - start - size};
    return true;
}

// NumPy saves a transposed array in column-major order. `data` must have the size of `type`.
static Bytes convert_to_row_major(Arena *arena, const Type *type, size_t element_size, Bytes data) {
    char *result = arena_alloc_raw(arena, data.size);
    for (size_t source = 0; source < data.size / element_size; source++) {
        size_t target = 0, remainder = source;
        for (int axis = 0; axis < type->rank; axis++) {
            size_t size = (size_t)type->dims[axis].size;
            target = target * size + remainder % size;
            remainder /= size;
        }
        memcpy(result + target * element_size, data.data + source * element_size, element_size);
    }
    return (Bytes){result, data.size};
}

static void write_tensor(Buffer *json, const char *name, const Type *type, Bytes data) {
    json_write_open_field(json, name, '{');
    json_write_string_field(json, "dtype", dtype_get_name(type->dtype));
    json_write_open_field(json, "shape", '[');
    for (int axis = 0; axis < type->rank; axis++) json_write_integer(json, type->dims[axis].size);
    json_write_close(json, ']');
    json_write_key(json, "data");
    json_write_base64(json, data);
    json_write_close(json, '}');
}

// Converts strings from UTF-32, in which each is padded with zeros to `element_size` bytes.
static bool decode_strings(Arena *arena, size_t element_size, NpzArray *array, Error *error) {
    size_t count = (size_t)type_count_elements(array->type);
    Bytes *strings = NEW_ARRAY(arena, Bytes, count);
    for (size_t i = 0; i < count; i++) {
        uint8_t *text = arena_alloc_raw(arena, element_size);
        size_t size = 0;
        bool has_ended = false;
        for (size_t offset = 0; offset < element_size; offset += sizeof(ucs4_t)) {
            ucs4_t character;
            memcpy(&character, array->data.data + i * element_size + offset, sizeof character);
            has_ended |= !character;
            if (!character) continue;
            int length = u8_uctomb(text + size, character, sizeof character);
            if (length < 0 || has_ended)
                return fail(error, ERROR_INVALID, "string %zu contains NUL or is not valid Unicode", i);
            size += (size_t)length;
        }
        strings[i] = (Bytes){(const char *)text, size};
    }
    array->data = (Bytes){(const char *)strings, count * sizeof *strings};
    return true;
}

static bool parse_array(const NpzReader *reader, const char *header, NpzArray *array, Error *error) {
    const char *code = find_header_value(header, "descr");
    DType dtype = DT_STRING;
    bool is_string = reader->arrays && bytes_start_with(bytes_from_string(code), "<U");
    TRY(is_string || parse_dtype(reader->arena, code, &dtype, error));
    TRY(parse_shape(reader->arena, header, dtype, &array->type, error));
    size_t element_size = is_string ? sizeof(ucs4_t) * (uint32_t)strtoul(code + 2, nullptr, 10)
                                    : (size_t)dtype_count_bytes(dtype, 1),
           size;
    int64_t count = type_count_elements(array->type);
    // Without `arrays`, json_decode_literal() rejects a payload of the wrong size later.
    if (count < 0 || !element_size || ckd_mul(&size, element_size, count) || size != array->data.size)
        return !reader->arrays ||
               fail(error, ERROR_INVALID, "the array has %zu bytes, which does not match its shape and type",
                    array->data.size);
    if (*find_header_value(header, "fortran_order") == 'T')
        array->data = convert_to_row_major(reader->arena, array->type, element_size, array->data);
    return !is_string || decode_strings(reader->arena, element_size, array, error);
}

static bool read_array(void *context, const ArchiveMember *member, Error *error) {
    const NpzReader *reader = context;
    Bytes file;
    const char *header;
    NpzArray array;
    TRY(stream_read_all(reader->arena, member->contents, reader->max_size, "the array", &file, error));
    if (!string_ends_with(member->name, ".npy") || !split_npy_file(reader->arena, file, &header, &array.data))
        return fail(error, ERROR_INVALID, "the file is not a NumPy array");
    array.name = arena_copy(reader->arena, member->name, strlen(member->name) - strlen(".npy"));
    TRY(parse_array(reader, header, &array, error));
    if (reader->arrays) {
        PUSH(reader->arena, *reader->arrays, array);
        return true;
    }
    write_tensor(reader->json, array.name, array.type, array.data);
    return reader->json->size <= reader->max_size ||
           fail(error, ERROR_TOO_LARGE, "the arrays are over the limit of %zu MiB as JSON",
                reader->max_size >> 20);
}

bool npz_read(Arena *arena, Bytes archive, size_t max_size, json_t **tensors, Error *error) {
    NpzReader reader = {.arena = arena, .json = buffer_new(arena), .max_size = max_size};
    json_write_open(reader.json, '{');
    TRY(bundle_visit_keyed_members(arena, stream_from_bytes(arena, archive), read_array, &reader, error));
    json_write_close(reader.json, '}');
    return json_parse(arena, buffer_get_bytes(reader.json), tensors, error);
}

bool npz_read_arrays(Arena *arena, InputStream *archive, NpzArrays *arrays, Error *error) {
    NpzReader reader = {.arena = arena, .max_size = ARENA_LIMIT, .arrays = arrays};
    return bundle_visit_keyed_members(arena, archive, read_array, &reader, error);
}
