// The subcommands for stored pipelines.
#include "api/handler.h"
#include "cli/requests.h"
#include "cli/terminal.h"

#include <unistd.h>

static bool make_pipeline_path(Client *client, const char *suffix, const char **path) {
    *path = arena_printf(client->arena, "/v1/pipelines/%s%s", client_get_argument(client, 0), suffix);
    return api_check_graph_name(client_get_argument(client, 0), client->error);
}

static void format_saved_pipeline(Buffer *out, const json_t *response, Arena *arena) {
    bool changed = json_is_true(json_get_field(response, "changed"));
    terminal_write_template(
        out, changed ? "{name}: version {version}\n" : "{name}: no change from version {version}\n", response,
        arena);
}

static void format_pipelines(Buffer *out, const json_t *response, Arena *arena) {
    terminal_write_list(out, response, "pipelines",
                        STRINGS("name", "version", "actor", "created_at", "message"), arena);
}

static void format_pipeline_versions(Buffer *out, const json_t *response, Arena *arena) {
    terminal_write_list(out, response, "versions",
                        STRINGS("version", "actor", "created_at", "hash", "message"), arena);
}

// The file holds a list of passes, or an object with "passes", as `pipeline --json` prints it.
static bool run_save_pipeline_command(Client *client) {
    json_t *passes = client->options.passes;
    const char *path;
    if ((client->options.arguments.count > 1) == (json_array_size(passes) > 0))
        return fail(client->error, ERROR_INVALID, "give either a file or passes with -p");
    TRY(json_array_size(passes) ||
        options_read_json_file(client->arena, client_get_argument(client, 1), &passes, client->error));
    if (json_get_field(passes, "passes")) passes = json_get_field(passes, "passes");
    return make_pipeline_path(client, "", &path) &&
           client_send_json(client, "PUT", path, json_own(client->arena, json_pack("{sO}", "passes", passes)),
                            format_saved_pipeline, STDOUT_FILENO);
}

static bool run_pipeline_command(Client *client) {
    const char *path;
    return make_pipeline_path(client, "", &path) &&
           client_send_get(client, path, WITH(VERSION), format_fields);
}

static bool run_pipelines_command(Client *client) {
    const char *path = "/v1/pipelines";
    bool is_history = client->options.arguments.count;
    return (!is_history || make_pipeline_path(client, "/history", &path)) &&
           client_send_get(client, path, WITH(AFTER) | WITH(LIMIT),
                           is_history ? format_pipeline_versions : format_pipelines);
}

static bool run_retire_pipeline_command(Client *client) {
    const char *path;
    TRY(make_pipeline_path(client, "", &path));
    Request request = client_make_request(client, "DELETE", path, WITH(EXPECT_VERSION) | WITH(MESSAGE));
    return client_call_and_print(client, &request, format_saved_pipeline, STDOUT_FILENO);
}

const Subcommand pipeline_subcommands[] = {
    {"save-pipeline", "NAME [FILE]", "store passes, from -p or a file, as a pipeline's next version", 1, 2,
     WRITE_OPTIONS | WITH(PASS) | WITH(PARAM) | WITH(EXPECT_VERSION), run_save_pipeline_command},
    {"pipeline", "NAME", "show a pipeline's passes", 1, 1, READ_OPTIONS | WITH(VERSION),
     run_pipeline_command},
    {"pipelines", "[NAME]", "list the pipelines, or the versions of one pipeline", 0, 1, PAGING_OPTIONS,
     run_pipelines_command},
    {"retire-pipeline", "NAME", "retire a pipeline's name, and keep its versions", 1, 1,
     WRITE_OPTIONS | WITH(EXPECT_VERSION), run_retire_pipeline_command},
    {},
};
