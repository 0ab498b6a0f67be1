#include "cli/subcommands.h"

#include "api/handler.h"
#include "cli/compare_options.h"
#include "cli/requests.h"
#include "cli/transfer.h"

#include <ctype.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr int MAX_VERIFY_QUERY_BYTES = 4096;

static const char *choose_graph_name(const Client *client, const char *path) {
    if (client_get_option(client, OPT_NAME)) return client_get_option(client, OPT_NAME);
    char *name = basename(arena_strdup(client->arena, string_equal(path, "-") ? "stdin" : path));
    // A compressed file continues the history of the uncompressed one.
    if (!fnmatch("?*.!(tar|*.*).gz", name, FNM_EXTMATCH | FNM_CASEFOLD)) *strrchr(name, '.') = 0;
    char *dot = strrchr(name, '.');
    if (dot && dot != name) *dot = 0;
    Digest digest = digest_compute(name, strlen(name));
    bool is_lossy = strlen(name) > MAX_GRAPH_NAME_LENGTH;
    for (char *cursor = name; *cursor; cursor++) {
        is_lossy |= !isascii(*cursor);
        if (!isalnum((unsigned char)*cursor) && !strchr("_.-", *cursor)) *cursor = '_';
    }
    // Unrelated files must not end up in one history.
    return is_lossy ? arena_printf(client->arena, "%.100s-%.8s", name, digest_to_hex(&digest).string) : name;
}

// Returns a hash of the absolute `path`, which therefore stays out of the audit log. A stream has no
// identity, so it gets a random value.
static const char *make_source_id(Arena *arena, const char *path) {
    char absolute_path[PATH_MAX];
    struct stat status;
    bool is_stream = string_equal(path, "-") || !realpath(path, absolute_path) ||
                     stat(absolute_path, &status) || !(S_ISREG(status.st_mode) || S_ISDIR(status.st_mode));
    Digest digest =
        is_stream ? digest_generate_random() : digest_compute(absolute_path, strlen(absolute_path));
    return arena_printf(arena, "%.16s", digest_to_hex(&digest).string);
}

// Submits the file that is the first argument. Sets `*response_body` to the API's JSON text, and `*response`
// to its parsed form. `verify` may be nullptr.
static bool submit_file(Client *client, const json_t *verify, InputFiles *input, Bytes *response_body,
                        json_t **response) {
    const char *file = client_get_argument(client, 0), *graph = choose_graph_name(client, file), *path;
    InputStream *body;
    TRY(client_make_graph_path(client, graph, "", &path));
    Request request =
        client_make_request(client, "PUT", path, WITH(BASE) | WITH(EXPECT_VERSION) | WITH(MESSAGE));
    if (verify)
        PUSH(client->arena, request.query,
             (KeyValue){"verify", json_serialize_compact(client->arena, verify)});
    request.source_id = make_source_id(client->arena, file);
    TRY(transfer_attach_model(client, file, &request, input) && client_send_request(client, &request, &body));
    TRY(stream_read_all(client->arena, body, ARENA_LIMIT, "the response", response_body, client->error) &&
        json_parse(client->arena, *response_body, response, client->error));
    bool is_explicit = client_get_option(client, OPT_NAME) || client_get_option(client, OPT_BASE) ||
                       client_get_option(client, OPT_EXPECT_VERSION);
    if (!is_explicit && json_is_true(json_get_field(*response, "other_source")))
        client_warn(client,
                    arena_printf(client->arena,
                                 "the graph \"%s\" came from another file, and %s now continues its history; "
                                 "give --name to keep the histories separate",
                                 graph, file));
    return true;
}

static bool run_submit_command(Client *client) {
    InputFiles input = {};
    Bytes response_body;
    json_t *settings = json_own(client->arena, json_object());
    TRY(client_add_verify_settings(client, settings));
    if (client_get_url(client) && json_dumpb(settings, nullptr, 0, JSON_COMPACT) > MAX_VERIFY_QUERY_BYTES)
        return fail(
            client->error, ERROR_TOO_LARGE,
            "submit sends --inputs to a server in the URL, so they may have at most %d bytes as JSON; "
            "run profile with them, and give --inputs @profile",
            MAX_VERIFY_QUERY_BYTES);
    return submit_file(client, json_get_field(settings, "verify"), &input, &response_body,
                       &(json_t *){nullptr}) &&
           client_print_response(client, stream_from_bytes(client->arena, response_body), format_commit,
                                 STDOUT_FILENO);
}

static bool post_passes(Client *client, const char *graph, int descriptor, json_t **response) {
    const char *path;
    json_t *body = json_own(client->arena, json_object());
    if (json_array_size(client->options.passes))
        json_set_field(body, "passes", json_incref(client->options.passes));
    TRY(client_add_body_field(client, body, "pipeline", client_get_option(client, OPT_PIPELINE), false));
    if (client_get_option(client, OPT_DRY_RUN)) json_set_field(body, "dry_run", json_true());
    TRY(client_add_verify_settings(client, body));
    return client_make_graph_path(client, graph, "/passes", &path) &&
           client_post_and_parse(client, path, body, format_report, descriptor, response);
}

static bool require_passes(Client *client) {
    return json_array_size(client->options.passes) || client_get_option(client, OPT_PIPELINE) ||
           fail(client->error, ERROR_INVALID, "name a pass with -p; `passbook passes` lists the passes");
}

static bool run_pass_command(Client *client) {
    return require_passes(client) &&
           post_passes(client, client_get_argument(client, 0), STDOUT_FILENO, &(json_t *){nullptr});
}

static bool run_end_to_end_command(Client *client) {
    const char *graph = choose_graph_name(client, client_get_argument(client, 0)),
               *output = client_get_option(client, OPT_OUTPUT);
    json_t *response;
    InputFiles input = {};
    ExportTarget target = {};
    TRY(require_passes(client) && (!output || transfer_prepare_export(client, &input, &target)));
    // The submit is not acknowledged, so the commit of the passes syncs both.
    client->defers_sync = true;
    TRY(submit_file(client, nullptr, &input, &(Bytes){}, &response));
    client->defers_sync = false;
    // The passes must run on this file, and the export be their result, even if someone else submits under
    // the same name meanwhile.
    client->options.values[OPT_EXPECT_VERSION] =
        json_serialize_compact(client->arena, json_get_field(response, "version"));
    bool succeeded = post_passes(
        client, graph, output && !target.destination.path ? STDERR_FILENO : STDOUT_FILENO, &response);
    client_report_default_database(client);
    TRY(succeeded);
    client->options.values[OPT_VERSION] =
        json_serialize_compact(client->arena, json_get_field(response, "version"));
    return !output || transfer_save_export(client, graph, &target);
}

static bool run_export_command(Client *client) {
    InputFiles no_input = {};
    ExportTarget target;
    return transfer_prepare_export(client, &no_input, &target) &&
           transfer_save_export(client, client_get_argument(client, 0), &target);
}

static bool run_revert_command(Client *client) {
    const char *path;
    json_t *body = json_own(client->arena, json_object());
    TRY(client_make_graph_path(client, client_get_argument(client, 0), "/revert", &path) &&
        client_add_body_field(client, body, "version", client_get_argument(client, 1), true));
    return client_send_post(client, path, body, format_commit, STDOUT_FILENO);
}

static bool run_fork_command(Client *client) {
    const char *path;
    json_t *body = json_own(client->arena, json_object());
    TRY(client_make_graph_path(client, client_get_argument(client, 0), "/fork", &path) &&
        client_add_body_field(client, body, "name", client_get_argument(client, 1), false));
    return client_add_body_field(client, body, "version", client_get_option(client, OPT_VERSION), true) &&
           client_send_post(client, path, body, format_commit, STDOUT_FILENO);
}

static bool run_delete_command(Client *client) {
    const char *path;
    TRY(client_make_graph_path(client, client_get_argument(client, 0), "", &path));
    Request request = client_make_request(client, "DELETE", path, WITH(EXPECT_VERSION) | WITH(MESSAGE));
    return client_call_and_print(client, &request, format_fields, STDOUT_FILENO);
}

static bool run_sql_command(Client *client) {
    json_t *body = json_own(client->arena, json_pack("{s[]}", "params")), *value;
    TRY(client_add_body_field(client, body, "sql", client_get_argument(client, 0), false));
    for (size_t i = 1; i < client->options.arguments.count; i++) {
        TRY(options_parse_value(client->arena, client_get_argument(client, i), &value, client->error));
        json_append_item(json_object_get(body, "params"), json_incref(value));
    }
    if (client_get_option(client, OPT_CSV)) json_set_field(body, "format", json_string("csv"));
    return client_send_post(client, "/v1/sql", body,
                            client_get_option(client, OPT_CSV) ? nullptr : format_rows, STDOUT_FILENO);
}

static bool run_runs_command(Client *client) {
    const char *path;
    if (!client->options.arguments.count)
        return client_send_get(client, "/v1/runs", WITH(GRAPH) | WITH(AFTER) | WITH(LIMIT), format_runs);
    return client_make_id_path(client, "/v1/runs", client_get_argument(client, 0), &path) &&
           client_send_get(client, path, 0, format_fields);
}

static bool run_list_command(Client *client) {
    return client_send_get(client, "/v1/graphs", WITH(AFTER) | WITH(LIMIT), format_graphs);
}

static bool run_show_command(Client *client) {
    return client_send_graph_get(client, "", WITH(VERSION), format_fields);
}

static bool run_history_command(Client *client) {
    return client_send_graph_get(client, "/history", WITH(AFTER) | WITH(LIMIT), format_history);
}

static bool run_passes_command(Client *client) {
    return client_send_get(client, "/v1/passes", 0, format_passes);
}

constexpr OptionSet PASS_OPTIONS = WITH(PASS) | WITH(PARAM) | WITH(PIPELINE) | WITH(VERIFY) | COMPARE_OPTIONS;
constexpr OptionSet EXPORT_OPTIONS = WITH(OUTPUT) | WITH(FORMAT) | WITH(EXTERNAL_DATA);

static const Subcommand core_subcommands[] = {
    {"run", "FILE -p PASS", "submit a model, run passes and, with -o, export the result", 1, 1,
     WRITE_OPTIONS | WITH(NAME) | PASS_OPTIONS | EXPORT_OPTIONS, run_end_to_end_command},
    {"submit", "FILE", "store a model, a JSON graph or a dump directory", 1, 1,
     WRITE_OPTIONS | WITH(NAME) | WITH(BASE) | WITH(EXPECT_VERSION) | WITH(VERIFY) | COMPARE_OPTIONS,
     run_submit_command},
    {"run-pass", "GRAPH -p PASS", "run passes as one transaction", 1, 1,
     WRITE_OPTIONS | PASS_OPTIONS | WITH(DRY_RUN) | WITH(EXPECT_VERSION), run_pass_command},
    {"export", "GRAPH", "write a version as onnx, bundle, parts, ranks, c, json, dot, text, plan or trace", 1,
     1, (READ_OPTIONS & ~WITH(JSON)) | WITH(VERSION) | EXPORT_OPTIONS, run_export_command},
    {"history", "GRAPH", "list a graph's versions", 1, 1, PAGING_OPTIONS, run_history_command},
    {"sql", "QUERY [PARAM...]", "run a read-only query", 1, SIZE_MAX, READ_OPTIONS | WITH(CSV),
     run_sql_command},
    {"list", "", "list the graphs", 0, 0, PAGING_OPTIONS, run_list_command},
    {"show", "GRAPH", "summarise a version", 1, 1, READ_OPTIONS | WITH(VERSION), run_show_command},
    {"revert", "GRAPH VERSION", "add a version that equals an earlier one", 2, 2,
     WRITE_OPTIONS | WITH(EXPECT_VERSION), run_revert_command},
    {"fork", "GRAPH NEW", "start a new graph from a version", 2, 2, WRITE_OPTIONS | WITH(VERSION),
     run_fork_command},
    {"delete", "GRAPH", "delete a graph and its versions, and keep its runs", 1, 1,
     WRITE_OPTIONS | WITH(EXPECT_VERSION), run_delete_command},
    {"runs", "[ID]", "list the audit records, or show one", 0, 1, PAGING_OPTIONS | WITH(GRAPH),
     run_runs_command},
    {"passes", "", "list the passes and their parameters", 0, 0, READ_OPTIONS, run_passes_command},
    {},
};

extern const Subcommand change_subcommands[], audit_subcommands[], profile_subcommands[],
    compile_subcommands[], execute_subcommands[], pipeline_subcommands[], maintenance_subcommands[],
    page_subcommands[], server_subcommands[], help_subcommands[];
const Subcommand *const cli_subcommands[] = {
    core_subcommands,    change_subcommands,  audit_subcommands,    profile_subcommands,
    compile_subcommands, execute_subcommands, pipeline_subcommands, maintenance_subcommands,
    page_subcommands,    server_subcommands,  help_subcommands,     nullptr};
