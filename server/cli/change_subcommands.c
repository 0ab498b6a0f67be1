// The subcommands that show changes: diff, node and blame.
#include "cli/requests.h"
#include "cli/terminal.h"

#include <unistd.h>

static bool run_diff_command(Client *client) {
    if (!client_get_option(client, OPT_FORMAT) && !client_get_option(client, OPT_JSON))
        client->options.values[OPT_FORMAT] = "text";
    return client_send_graph_get(client, "/diff", WITH(FROM) | WITH(TO) | WITH(OTHER) | WITH(FORMAT),
                                 nullptr);
}

static bool run_node_command(Client *client) {
    const char *suffix;
    return client_make_id_path(client, "/nodes", client_get_argument(client, 1), &suffix) &&
           client_send_graph_get(client, suffix, WITH(VERSION), format_fields);
}

static void write_change(Buffer *out, const json_t *change, const json_t *graph, Arena *arena) {
    const json_t *rule = json_get_field(change, "rule");
    json_t *field;
    size_t i;
    if (json_get_field(change, "deleted_at"))
        terminal_write_template(out, "{graph} (deleted) ", change, arena);
    else if (!json_equal(json_get_field(change, "graph"), graph))
        terminal_write_template(out, "{graph} ", change, arena);
    terminal_write_template(out, "version {version}: {change} by {pass}", change, arena);
    if (rule && !json_equal(rule, json_get_field(change, "pass")))
        terminal_write_template(out, " [{rule}]", change, arena);
    terminal_write_template(out, ", {actor}, {created_at}\n", change, arena);
    if (json_get_field(change, "message")) terminal_write_template(out, "    \"{message}\"\n", change, arena);
    json_array_foreach(json_get_field(change, "fields"), i, field) {
        terminal_write_template(
            out, json_get_field(field, "from") ? "    {field}: {from}" : "    {field}: none", field, arena);
        terminal_write_template(out, json_get_field(field, "to") ? " -> {to}" : " -> none", field, arena);
        terminal_write_template(
            out, json_get_field(field, "at") ? "; largest difference {largest_difference}\n" : "\n", field,
            arena);
    }
}

static void write_node_table(Buffer *out, const char *heading, const json_t *response, const char *key,
                             const char *const *columns, Arena *arena) {
    if (!json_array_size(json_get_field(response, key))) return;
    buffer_printf(out, "\n%s:\n", heading);
    terminal_write_list(out, response, key, columns, arena);
}

static void format_blame(Buffer *out, const json_t *response, Arena *arena) {
    json_t *change;
    size_t i;
    terminal_write_template(out,
                            json_is_true(json_get_field(response, "live"))
                                ? "{label} ({op}), node {id} of {graph} at version {version}\n\n"
                                : "{label} ({op}), node {id} of {graph}, removed after version {version}\n\n",
                            response, arena);
    json_array_foreach(json_get_field(response, "changes"), i, change)
        write_change(out, change, json_get_field(response, "graph"), arena);
    write_node_table(out, "submitted as", response, "sources",
                     STRINGS("id", "name", "op", "graph", "version"), arena);
    write_node_table(out, "went into", response, "heirs", STRINGS("id", "name", "op", "version"), arena);
}

static bool run_blame_command(Client *client) {
    const char *path;
    TRY(client_make_graph_path(client, client_get_argument(client, 0), "/blame", &path));
    Request request = client_make_request(client, "GET", path, WITH(VERSION));
    PUSH(client->arena, request.query, (KeyValue){"node", client_get_argument(client, 1)});
    return client_call_and_print(client, &request, format_blame, STDOUT_FILENO);
}

const Subcommand change_subcommands[] = {
    {"diff", "GRAPH", "show what changed between two versions, as text, json or dot", 1, 1,
     READ_OPTIONS | WITH(FROM) | WITH(TO) | WITH(OTHER) | WITH(FORMAT), run_diff_command},
    {"node", "GRAPH ID", "show a node with its neighbours, changes and origins", 2, 2,
     READ_OPTIONS | WITH(VERSION), run_node_command},
    {"blame", "GRAPH NODE", "show who changed a node, and the submitted nodes that it came from", 2, 2,
     READ_OPTIONS | WITH(VERSION), run_blame_command},
    {},
};
