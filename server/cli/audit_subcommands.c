// The subcommands that verify a history: check, compare and bisect.
#include "api/handler.h"
#include "cli/compare_options.h"
#include "cli/requests.h"
#include "cli/terminal.h"
#include "compare/comparator.h"

#include <unistd.h>

static void format_check_report(Buffer *out, const json_t *response, Arena *arena) {
    json_t *problem;
    size_t i;
    json_array_foreach(json_get_field(response, "problems"), i, problem) {
        if (json_get_field(problem, "graph"))
            terminal_write_template(
                out,
                json_get_field(problem, "version") ? "{graph}, version {version}: " : "{graph}: ", problem,
                arena);
        terminal_write_template(out, "{problem}\n", problem, arena);
    }
    buffer_append_string(out, json_is_true(json_get_field(response, "ok")) ? "ok" : "FAILED");
    terminal_write_template(out, ": graphs {graphs}, versions {versions}, runs {runs}, chunks {chunks}",
                            response, arena);
    if (json_get_field(response, "replayed"))
        terminal_write_template(out, ", replayed {replayed}", response, arena);
    if (json_integer_value(json_get_field(response, "not_replayed")))
        terminal_write_template(out, ", not replayed {not_replayed} (made by another revision of their pass)",
                                response, arena);
    buffer_append_char(out, '\n');
}

static bool run_check_command(Client *client) {
    json_t *response,
        *body = json_own(client->arena,
                         json_pack("{sb}", "replay", client_get_option(client, OPT_REPLAY) != nullptr));
    TRY(client_get_url(client) || (client_require_database(client) &&
                                   database_open_unchanged(client->arena, client_get_database_path(client),
                                                           &client->database, client->error)));
    TRY(client_add_body_field(client, body, "graph",
                              client->options.arguments.count ? client_get_argument(client, 0) : nullptr,
                              false));
    TRY(client_post_and_parse(client, "/v1/check", body, format_check_report, STDOUT_FILENO, &response));
    client->found_difference = !json_is_true(json_get_field(response, "ok"));
    return true;
}

// Identical outputs need no further columns.
static bool has_similarity_to_show(const json_t *response) {
    const json_t *outputs = json_get_field(response, "outputs");
    for (size_t i = 0; i < json_array_size(outputs); i++)
        if (compare_get_relative_l2_error(json_array_get(outputs, i)) > 0) return true;
    return false;
}

static void format_comparison_details(Buffer *out, const json_t *response, Arena *arena) {
    const json_t *divergence = json_get_field(response, "first_divergence"), *change;
    size_t i;
    if (json_get_field(response, "layers")) {
        terminal_write_list(out, response, "layers",
                            STRINGS("name", "op", "relative_l2_error", "cosine_similarity"), arena);
        buffer_append_char(out, '\n');
    }
    if (has_similarity_to_show(response))
        terminal_write_list(out, response, "outputs",
                            STRINGS("name", "equal", "error", "absolute_error", "relative_l2_error",
                                    "cosine_similarity", "top1_agreement", "mismatch"),
                            arena);
    else if (json_get_field(response, "outputs"))
        terminal_write_list(out, response, "outputs",
                            STRINGS("name", "equal", "error", "absolute_error", "mismatch"), arena);
    json_array_foreach(json_get_field(response, "interface"), i, change) {
        terminal_write_value(out, change, arena);
        buffer_append_char(out, '\n');
    }
    if (divergence)
        terminal_write_template(out,
                                json_get_field(divergence, "node")
                                    ? "the first tensor that diverges is {name}, of node {node} ({op})\n"
                                    : "the first tensor that diverges is {name} ({op})\n",
                                divergence, arena);
}

static void format_comparison(Buffer *out, const json_t *response, Arena *arena) {
    format_comparison_details(out, response, arena);
    terminal_write_template(out,
                            json_get_field(response, "other")
                                ? "version {from} of {graph} and {to} of {other}: {verdict}\n"
                                : "{graph}: versions {from} and {to}: {verdict}\n",
                            response, arena);
}

static void format_bisection(Buffer *out, const json_t *response, Arena *arena) {
    const json_t *first_bad_version = json_get_field(response, "culprit");
    if (!first_bad_version) {
        format_comparison(out, response, arena);
        return;
    }
    format_comparison_details(out, response, arena);
    if (json_get_field(response, "reference"))
        terminal_write_template(
            out, "the reference is version {reference}, since a version changes the precision\n", response,
            arena);
    if (json_array_size(json_get_field(response, "skipped")))
        terminal_write_template(
            out, "the fault may also lie in the versions {skipped}, which could not be compared\n", response,
            arena);
    if (!string_equal(json_get_string(json_get_field(response, "verdict")), "different"))
        terminal_write_template(out, "{reason}\n", response, arena);
    terminal_write_template(out, "{graph}: the first bad version is {first_bad}", response, arena);
    terminal_write_template(out,
                            json_get_field(first_bad_version, "message") ? ", {pass} by {actor}: {message}\n"
                                                                         : ", {pass} by {actor}\n",
                            first_bad_version, arena);
}

static bool request_comparison(Client *client, const char *suffix, ResponseFormatter *formatter,
                               json_t **response) {
    const char *path;
    json_t *body = json_own(client->arena, json_object());
    TRY(client_make_graph_path(client, client_get_argument(client, 0), suffix, &path) &&
        client_add_compare_settings(client, body));
    TRY(client_add_body_field(client, body, "from", client_get_option(client, OPT_FROM), true) &&
        client_add_body_field(client, body, "to", client_get_option(client, OPT_TO), true));
    TRY(client_add_body_field(client, body, "other", client_get_option(client, OPT_OTHER), false) &&
        client_post_and_parse(client, path, body, formatter, STDOUT_FILENO, response));
    client->found_difference = !json_is_true(json_get_field(*response, "equal"));
    return true;
}

// An unrunnable or inconclusive comparison is an error, not a difference.
static bool run_compare_command(Client *client) {
    json_t *response;
    TRY(request_comparison(client, "/compare", format_comparison, &response));
    const char *reason = json_get_string(json_get_field(response, "reason"));
    return !reason || string_equal(json_get_string(json_get_field(response, "verdict")), "different") ||
           fail(client->error, ERROR_UNPROCESSABLE, "%s", reason);
}

static bool run_bisect_command(Client *client) {
    json_t *response;
    return request_comparison(client, "/bisect", format_bisection, &response);
}

constexpr OptionSet VERSION_RANGE_OPTIONS = READ_OPTIONS | COMPARE_OPTIONS | WITH(FROM) | WITH(TO);

const Subcommand audit_subcommands[] = {
    {"check", "[GRAPH]", "verify the hashes of the history and the weights", 0, 1,
     READ_OPTIONS | WITH(REPLAY), run_check_command},
    {"compare", "GRAPH", "run two versions in ONNX Runtime, and compare their outputs", 1, 1,
     VERSION_RANGE_OPTIONS | WITH(OTHER) | WITH(LAYERS), run_compare_command},
    {"bisect", "GRAPH", "find the first version whose outputs differ from those of --from, by default 1", 1,
     1, VERSION_RANGE_OPTIONS, run_bisect_command},
    {},
};
