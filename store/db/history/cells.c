#include "db/history/cells.h"

static constexpr int CELL_HEADER_BYTES = 9;

static void append_header(Buffer *cells, char tag, int64_t number) {
    char *header = buffer_extend(cells, CELL_HEADER_BYTES);
    header[0] = tag;
    memcpy(header + 1, &number, sizeof number);
}

void cell_append_null(Buffer *cells) {
    buffer_append_char(cells, SQLITE_NULL);
}

void cell_append_integer(Buffer *cells, int64_t value) {
    append_header(cells, SQLITE_INTEGER, value);
}

void cell_append_id(Buffer *cells, int64_t id) {
    if (id)
        cell_append_integer(cells, id);
    else
        cell_append_null(cells);
}

static void append_bytes(Buffer *cells, char tag, Bytes bytes) {
    if (!bytes.data) {
        cell_append_null(cells);
        return;
    }
    append_header(cells, tag, (int64_t)bytes.size);
    buffer_append(cells, bytes.data, bytes.size);
}

void cell_append_text(Buffer *cells, Bytes text) {
    append_bytes(cells, SQLITE_TEXT, text);
}

void cell_append_string(Buffer *cells, const char *string) {
    cell_append_text(cells, string ? bytes_from_string(string) : (Bytes){});
}

void cell_append_blob(Buffer *cells, Bytes bytes) {
    append_bytes(cells, SQLITE_BLOB, bytes.size ? bytes : (Bytes){});
}

void cell_hash_value(Hasher *hasher, sqlite3_value *value) {
    int type = sqlite3_value_type(value);
    char header[CELL_HEADER_BYTES] = {(char)type};
    bool has_bytes = type == SQLITE_TEXT || type == SQLITE_BLOB;
    const void *data = has_bytes ? sqlite3_value_blob(value) : nullptr;
    int64_t number = has_bytes ? sqlite3_value_bytes(value) : sqlite3_value_int64(value);
    if (type == SQLITE_FLOAT) memcpy(&number, &(double){sqlite3_value_double(value)}, sizeof number);
    memcpy(header + 1, &number, sizeof number);
    hasher_update(hasher, header, type == SQLITE_NULL ? 1 : sizeof header);
    if (data) hasher_update(hasher, data, (size_t)number);
}

static int64_t read_header_number(const char *cell) {
    int64_t number;
    memcpy(&number, cell + 1, sizeof number);
    return number;
}

const char *cell_get_next(const char *cell) {
    if (*cell == SQLITE_NULL) return cell + 1;
    return cell + CELL_HEADER_BYTES + (*cell == SQLITE_INTEGER ? 0 : read_header_number(cell));
}

void cell_set_result(sqlite3_context *context, const char *cell) {
    if (*cell == SQLITE_INTEGER)
        sqlite3_result_int64(context, read_header_number(cell));
    else if (*cell == SQLITE_TEXT)
        sqlite3_result_text64(context, cell + CELL_HEADER_BYTES, (uint64_t)read_header_number(cell),
                              SQLITE_STATIC, SQLITE_UTF8);
    else if (*cell == SQLITE_BLOB)
        sqlite3_result_blob64(context, cell + CELL_HEADER_BYTES, (uint64_t)read_header_number(cell),
                              SQLITE_STATIC);
}
