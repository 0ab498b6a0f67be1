#include "formats/graphengine/ge_read.h"

#include "base/json_read.h"
#include "formats/graphengine/ge_graph.h"
#include "formats/graphengine/ge_om.h"

#include <ctype.h>

#define WHITESPACE " \t\r\n"
constexpr size_t HEAD_SIZE = 512;

// Returns whether `head` starts a binary ModelDef. Text has no control bytes, and ONNX starts with another
// tag.
static bool is_binary_model(Bytes head) {
    MATCH(*head.data == '\x0a' || *head.data == '\x10');
    for (size_t i = 0; i < head.size; i++)
        if ((uint8_t)head.data[i] < ' ' && !isspace(head.data[i])) return true;
    return false;
}

static const char *skip_comments(const char *cursor) {
    while (*(cursor += strspn(cursor, WHITESPACE)) == '#') cursor += strcspn(cursor, "\n");
    return cursor;
}

// Returns whether `cursor` starts with a ModelDef field. A JSON graph may also start with "name", or by
// mistake with "version", so in JSON the next key decides.
static bool has_model_key(const char *cursor) {
    bool is_json = *cursor == '{';
    for (cursor += is_json;;) {
        cursor += strspn(cursor, WHITESPACE ",\"");
        Bytes key = {cursor, strcspn(cursor, WHITESPACE "\":{")};
        const GeField *field = ge_find_field_by_name(GE_MODEL, key);
        cursor += key.size + strspn(cursor + key.size, WHITESPACE "\"");
        MATCH(field != &ge_unknown_field && (*cursor == ':' || *cursor == '{'));
        if (!is_json || !(string_equal(field->name, "name") || string_equal(field->name, "version")))
            return true;
        cursor += strspn(cursor, WHITESPACE ":");
        if (*cursor == '"')
            for (cursor++; *cursor && *cursor != '"'; cursor++) cursor += *cursor == '\\' && cursor[1];
        cursor += strcspn(cursor, ",");
    }
}

bool ge_detect_format(Bytes head) {
    return bytes_start_with(head, OM_MAGIC) || is_binary_model(head) ||
           has_model_key(skip_comments(json_skip_bom(head).data));
}

bool ge_read_graph(Graph *graph, InputStream *stream, GeAttrConverter *attrs, Arena *scratch) {
    Bytes head, contents;
    GeFile file;
    stream = stream_peek(scratch, stream, HEAD_SIZE, &head);
    if (bytes_start_with(head, OM_MAGIC)) return ge_read_om(graph, stream, attrs, scratch);
    TRY(stream_read_all(scratch, stream, GE_MAX_FILE_SIZE, "the file", &contents, attrs->error));
    TRY(is_binary_model(head) ? ge_parse_binary(scratch, contents, 0, &file, attrs->error)
                              : ge_parse_text(scratch, contents, &file, attrs->error));
    return ge_build_graph(graph, &file, attrs, scratch);
}
