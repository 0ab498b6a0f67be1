#include "formats/archive/bundle.h"
#include "formats/archive/npz.h"

#include <inttypes.h>
#include <unistr.h>

// NumPy aligns the data that follows a header to this many bytes.
constexpr size_t DATA_ALIGNMENT = 64;

// A .npy file: its header, then its data.
typedef struct {
    InputStream stream;
    Bytes header, data; // the parts that have not been read
} NpyStream;

static size_t read_npy_stream(InputStream *stream, void *destination, size_t size) {
    NpyStream *self = (NpyStream *)stream;
    Bytes *part = self->header.size ? &self->header : &self->data;
    size = MIN(size, part->size);
    if (!size) return 0;
    memcpy(destination, part->data, size);
    *part = (Bytes){part->data + size, part->size - size};
    return size;
}

// Returns NumPy's letter for the kind of `dtype`, or 0.
static char get_kind(DType dtype) {
    if (dtype == DT_BOOL) return 'b';
    if (dtype == DT_STRING) return 'U';
    if (dtype == DT_COMPLEX64 || dtype == DT_COMPLEX128) return 'c';
    if (dtype_is_integer(dtype)) return dtype_is_signed(dtype) ? 'i' : 'u';
    return dtype_is_float(dtype) && dtype != DT_BFLOAT16 ? 'f' : 0;
}

bool npz_supports_dtype(DType dtype) {
    return get_kind(dtype);
}

// Converts strings to UTF-32, padded with zeros to `*width` characters each.
static Bytes encode_strings(Arena *arena, const NpzArray *array, size_t *width) {
    const Bytes *strings = (const Bytes *)array->data.data;
    size_t count = array->data.size / sizeof *strings;
    *width = 1;
    for (size_t i = 0; i < count; i++)
        *width = MAX(*width, u8_mbsnlen((const uint8_t *)strings[i].data, strings[i].size));
    ucs4_t *characters = NEW_ARRAY(arena, ucs4_t, count * *width);
    for (size_t i = 0; i < count; i++)
        for (size_t offset = 0, index = 0; offset < strings[i].size && index < *width; index++)
            offset += (size_t)u8_mbtouc(&characters[i * *width + index],
                                        (const uint8_t *)strings[i].data + offset, strings[i].size - offset);
    return (Bytes){(const char *)characters, count * *width * sizeof *characters};
}

static InputStream *open_npy_stream(Arena *arena, const NpzArray *array) {
    static constexpr char prefix[10] = "\x93NUMPY\x01"; // the version is 1.0, and the header's size follows
    const Type *type = array->type;
    size_t width = (size_t)dtype_get_bit_width(type->dtype) / 8;
    Bytes data = type->dtype == DT_STRING ? encode_strings(arena, array, &width) : array->data;
    Buffer *header = buffer_new(arena);
    buffer_append(header, prefix, sizeof prefix);
    buffer_printf(header, "{'descr': '<%c%zu', 'fortran_order': False, 'shape': (", get_kind(type->dtype),
                  width);
    for (int axis = 0; axis < type->rank; axis++)
        buffer_printf(header, "%" PRId64 ",", type->dims[axis].size);
    buffer_append_string(header, ")}");
    while ((header->size + 1) % DATA_ALIGNMENT) buffer_append_char(header, ' ');
    buffer_append_char(header, '\n');
    element_set_integer(DT_UINT16, header->data + sizeof prefix - 2, 0,
                        (int64_t)(header->size - sizeof prefix));
    NpyStream stream = {.stream = {.read = read_npy_stream, .size = (int64_t)(header->size + data.size)},
                        .header = buffer_get_bytes(header),
                        .data = data};
    return CLONE(arena, &stream, 1);
}

InputStream *npz_write_arrays(Arena *arena, NpzArrays arrays) {
    ArchiveMembers members = {};
    EACH (array, arrays)
        PUSH(arena, members,
             (ArchiveMember){arena_printf(arena, "%s.npy", array->name), open_npy_stream(arena, array)});
    return bundle_pack_zip(arena, members);
}
