// The schema of GraphEngine's ModelDef, and the parse tree of its text, JSON and binary encodings. Call
// ge_parse_text() or ge_parse_binary(), then traverse GeFile.model with the ge_get_ functions.
#pragma once

#include "base/bytes.h"
#include "ir/dtype.h"

// Limits on the message nesting depth and on the size of a ModelDef in bytes.
constexpr int GE_MAX_NESTING = 100;
constexpr int GE_MAX_FILE_SIZE = INT32_MAX;

// The type of a field.
typedef enum {
    GE_INTEGER, // also a bool
    GE_FLOAT,
    GE_BYTES,
    GE_DTYPE,
    // The remaining types are messages.
    GE_UNKNOWN,
    GE_MODEL,
    GE_GRAPH,
    GE_OP,
    GE_DESCRIPTOR,
    GE_SHAPE,
    GE_TENSOR,
    GE_ENTRY, // of a map of attributes
    GE_ATTR,
    GE_LIST,
    GE_NAMED_ATTRS,
    GE_INT_ROWS,
    GE_INT_ROW,
    GE_FLOAT_ROWS,
    GE_FLOAT_ROW,
} GeType;

enum GeFieldTrait {
    GE_REPEATED = 1,  // a repeated field
    GE_DROPPED = 2,   // redundant with other fields, so omitted from the tree
    GE_STRUCTURE = 4, // defines the graph structure, so not converted to an attribute
    GE_INLINE = 8,    // the field name is omitted from attribute paths
};

// The schema of one field.
typedef struct {
    const char *name; // in the text and JSON encodings
    uint32_t number;  // in the binary encoding; below 64
    GeType type;      // of each occurrence
    unsigned traits;  // a mask of GeFieldTrait
} GeField;

// Represents every field that is not in the schema. The bytes of its values are the whole field, verbatim.
extern const GeField ge_unknown_field;

// Returns the field `name` of `message`, or &ge_unknown_field.
const GeField *ge_find_field_by_name(GeType message, Bytes name);
// Returns the field `number` of `message`, or &ge_unknown_field.
const GeField *ge_find_field_by_number(GeType message, uint32_t number);

// One occurrence of a field.
typedef struct GeValue GeValue;
struct GeValue {
    const GeField *field; // its schema
    GeValue *next;        // the next value of the parent message
    size_t offset;        // in the file
    Bytes bytes;          // a string, or the name of a dtype that has no known number
    union {
        int64_t integer;   // for GE_INTEGER and GE_DTYPE
        float float_value; // for GE_FLOAT
        GeValue *first;    // for a message: its first value
    };
};

// A parsed file.
typedef struct {
    GeValue *model; // the root of the tree
    Bytes contents; // the input, into which the tree points
    bool is_binary; // error locations are byte offsets instead of lines
} GeFile;

// Prefixes `error` with the line number of `offset`, or in a binary file with the offset.
void ge_add_error_location(const GeFile *file, size_t offset, Error *error);
// Adds the location and evaluates to false.
#define fail_in_file(...) (ge_add_error_location(__VA_ARGS__), false)

// Returns an empty ModelDef message.
GeValue *ge_new_model(Arena *arena);

// Appends fields to a message.
typedef struct {
    GeValue **end; // the link that receives the next value
    uint64_t seen; // bit mask of the non-repeated field numbers so far
} GeMessageBuilder;

// Appends an occurrence of `field`. Returns nullptr and sets `error` for a duplicate of a non-repeated field.
GeValue *ge_append_field(Arena *arena, GeMessageBuilder *builder, const GeField *field, size_t offset,
                         Error *error);
// Fails if `depth` exceeds GE_MAX_NESTING.
[[nodiscard]] bool ge_check_nesting(int depth, Error *error);

// Returns the first occurrence of `field` in `message`, or nullptr. `message` may be nullptr.
const GeValue *ge_get_first_value(const GeValue *message, const char *field);
// Returns the next occurrence of the same field, or nullptr.
const GeValue *ge_get_next_value(const GeValue *value);
// Iterates over the occurrences of `field` in `message`.
#define EACH_GE(value, message, field) \
    for (const GeValue *value = ge_get_first_value(message, field); value; value = ge_get_next_value(value))
// Returns the first value of a string field, or an empty string.
Bytes ge_get_bytes(const GeValue *message, const char *field);
// Returns the first value of an integer field, or 0.
int64_t ge_get_integer(const GeValue *message, const char *field);

// Returns the number of a GraphEngine dtype such as "DT_FLOAT", or -1 if `name` is unknown.
int64_t ge_find_dtype_number(Bytes name);
// Returns the DType of a GraphEngine dtype number, or DT_UNDEFINED if there is none.
DType ge_convert_dtype(int64_t number);

// Parses the text format or ATC's JSON. `contents` must be NUL-terminated and outlive the tree.
[[nodiscard]] bool ge_parse_text(Arena *arena, Bytes contents, GeFile *file, Error *error);
// Parses the wire format. `contents` starts at `offset` in its file, and must outlive the tree.
[[nodiscard]] bool ge_parse_binary(Arena *arena, Bytes contents, int64_t offset, GeFile *file, Error *error);
