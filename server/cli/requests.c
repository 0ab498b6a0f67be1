#include "cli/requests.h"

#include "api/handler.h"

#include <unistd.h>

const char *client_get_argument(const Client *client, size_t index) {
    return client->options.arguments.items[index];
}

const char *client_get_option(const Client *client, Option option) {
    return client->options.values[option];
}

// CSV, and the JSON that SQLite writes, can hold control characters.
static bool escape_control_characters(Client *client, InputStream **body) {
    Bytes contents;
    Buffer *out = buffer_new(client->arena);
    TRY(stream_read_all(client->arena, *body, ARENA_LIMIT, "the response", &contents, client->error));
    for (const char *line = contents.data, *end = line + contents.size; line < end;) {
        const char *newline = memchr(line, '\n', (size_t)(end - line));
        size_t size = (size_t)((newline ? newline : end) - line);
        buffer_append_escaped(out, (Bytes){line, size - (size && line[size - 1] == '\r')});
        buffer_append_char(out, '\n');
        line += size + 1;
    }
    *body = stream_from_bytes(client->arena, buffer_get_bytes(out));
    return true;
}

bool client_print_response(Client *client, InputStream *body, ResponseFormatter *formatter, int descriptor) {
    if (formatter && !client_get_option(client, OPT_JSON)) {
        json_t *response;
        Buffer *out = buffer_new(client->arena);
        TRY(client_read_json(client, body, &response));
        formatter(out, response, client->arena);
        body = stream_from_bytes(client->arena, buffer_get_bytes(out));
    } else if (isatty(descriptor)) {
        TRY(escape_control_characters(client, &body));
    }
    return stream_copy_to_file(body, descriptor, &(int64_t){}, client->error);
}

bool client_call_and_print(Client *client, Request *request, ResponseFormatter *formatter, int descriptor) {
    InputStream *body;
    return client_send_request(client, request, &body) &&
           client_print_response(client, body, formatter, descriptor);
}

bool client_send_get(Client *client, const char *path, OptionSet forwarded, ResponseFormatter *formatter) {
    Request request = client_make_request(client, "GET", path, forwarded);
    return client_call_and_print(client, &request, formatter, STDOUT_FILENO);
}

bool client_send_graph_get(Client *client, const char *suffix, OptionSet forwarded,
                           ResponseFormatter *formatter) {
    const char *path;
    return client_make_graph_path(client, client_get_argument(client, 0), suffix, &path) &&
           client_send_get(client, path, forwarded, formatter);
}

bool client_add_body_field(Client *client, json_t *body, const char *key, const char *value,
                           bool is_integer) {
    int64_t number;
    if (!value) return true;
    if (is_integer ? !string_parse_integer(value, &number) : !bytes_are_valid_utf8(bytes_from_string(value)))
        return fail(client->error, ERROR_INVALID, "the %s must be %s, not \"%s\"", key,
                    is_integer ? "an integer" : "UTF-8 text", value);
    json_set_field(body, key, is_integer ? json_integer(number) : json_string(value));
    return true;
}

static bool make_json_request(Client *client, const char *method, const char *path, json_t *body,
                              Request *request) {
    TRY(client_add_body_field(client, body, "message", client_get_option(client, OPT_MESSAGE), false));
    TRY(client_add_body_field(client, body, "expect_version", client_get_option(client, OPT_EXPECT_VERSION),
                              true));
    *request = client_make_request(client, method, path, 0);
    request->body =
        stream_from_bytes(client->arena, bytes_from_string(json_serialize_compact(client->arena, body)));
    return true;
}

bool client_send_json(Client *client, const char *method, const char *path, json_t *body,
                      ResponseFormatter *formatter, int descriptor) {
    Request request;
    return make_json_request(client, method, path, body, &request) &&
           client_call_and_print(client, &request, formatter, descriptor);
}

bool client_post_and_parse(Client *client, const char *path, json_t *body, ResponseFormatter *formatter,
                           int descriptor, json_t **response) {
    Request request;
    InputStream *stream;
    Bytes contents;
    TRY(make_json_request(client, "POST", path, body, &request) &&
        client_send_request(client, &request, &stream) &&
        stream_read_all(client->arena, stream, ARENA_LIMIT, "the response", &contents, client->error));
    return json_parse(client->arena, contents, response, client->error) &&
           client_print_response(client, stream_from_bytes(client->arena, contents), formatter, descriptor);
}

bool client_send_post(Client *client, const char *path, json_t *body, ResponseFormatter *formatter,
                      int descriptor) {
    return client_send_json(client, "POST", path, body, formatter, descriptor);
}

bool client_make_id_path(Client *client, const char *prefix, const char *id, const char **path) {
    int64_t number;
    *path = arena_printf(client->arena, "%s/%s", prefix, id);
    return string_parse_integer(id, &number) || fail(client->error, ERROR_INVALID, "\"%s\" is not an id", id);
}
