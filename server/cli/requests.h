// The building blocks of subcommands: read the command line, call the API and print the response. A
// `formatter` of nullptr, or --json, prints the response unformatted. Failures are reported in client->error.
#pragma once

#include "cli/format.h"
#include "cli/subcommands.h"

// The options of each subcommand that reads, that writes, and that lists.
constexpr OptionSet READ_OPTIONS =
    WITH(DB) | WITH(URL) | WITH(TOKEN) | WITH(CACERT) | WITH(JSON) | WITH(ACTOR);
constexpr OptionSet WRITE_OPTIONS = READ_OPTIONS | WITH(MESSAGE);
constexpr OptionSet PAGING_OPTIONS = READ_OPTIONS | WITH(AFTER) | WITH(LIMIT);

// Returns the positional argument `index`, which must exist.
const char *client_get_argument(const Client *client, size_t index);
// Returns the value of `option`: nullptr if it is absent, and "" for a flag that is set.
const char *client_get_option(const Client *client, Option option);
// Sets `*path` to "`prefix`/`id`". Fails unless `id` is an integer.
[[nodiscard]] bool client_make_id_path(Client *client, const char *prefix, const char *id, const char **path);
// Sets `key` of `body` to `value`, as an integer or a string. Does nothing if `value` is nullptr.
[[nodiscard]] bool client_add_body_field(Client *client, json_t *body, const char *key, const char *value,
                                         bool is_integer);

// Prints the response `body` to `descriptor`. Control characters are escaped on a terminal.
[[nodiscard]] bool client_print_response(Client *client, InputStream *body, ResponseFormatter *formatter,
                                         int descriptor);
// Sends `request`, and prints the response to `descriptor`.
[[nodiscard]] bool client_call_and_print(Client *client, Request *request, ResponseFormatter *formatter,
                                         int descriptor);
// Sends a GET with the `forwarded` options as its query, and prints the response to standard output.
[[nodiscard]] bool client_send_get(Client *client, const char *path, OptionSet forwarded,
                                   ResponseFormatter *formatter);
// Like client_send_get(), for the route `suffix` of the graph that the first argument names.
[[nodiscard]] bool client_send_graph_get(Client *client, const char *suffix, OptionSet forwarded,
                                         ResponseFormatter *formatter);
// Adds --message and --expect-version to `body`, sends it, and prints the response to `descriptor`.
[[nodiscard]] bool client_send_json(Client *client, const char *method, const char *path, json_t *body,
                                    ResponseFormatter *formatter, int descriptor);
// Like client_send_json(), with the method POST.
[[nodiscard]] bool client_send_post(Client *client, const char *path, json_t *body,
                                    ResponseFormatter *formatter, int descriptor);
// Like client_send_post(), and also sets `*response` to the parsed response.
[[nodiscard]] bool client_post_and_parse(Client *client, const char *path, json_t *body,
                                         ResponseFormatter *formatter, int descriptor, json_t **response);
