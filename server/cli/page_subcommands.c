// The subcommands for the routes that the browser page uses: outline and weights.
#include "cli/requests.h"
#include "cli/terminal.h"

static bool run_outline_command(Client *client) {
    return client_send_graph_get(client, "/outline", WITH(VERSION), nullptr);
}

static void format_weight_statistics(Buffer *out, const json_t *response, Arena *arena) {
    terminal_write_list(out, response, "tensors",
                        STRINGS("attribute", "dtype", "count", "min", "max", "mean", "deviation", "zeros",
                                "nans", "infinities"),
                        arena);
}

static bool run_weights_command(Client *client) {
    const char *node_path;
    return client_make_id_path(client, "/nodes", client_get_argument(client, 1), &node_path) &&
           client_send_graph_get(client, arena_printf(client->arena, "%s/statistics", node_path),
                                 WITH(VERSION), format_weight_statistics);
}

const Subcommand page_subcommands[] = {
    {.name = "outline",
     .argument_usage = "GRAPH",
     .summary = "print a version's scopes, nodes and edges as JSON, without weights",
     .min_arguments = 1,
     .max_arguments = 1,
     .options = READ_OPTIONS | WITH(VERSION),
     .run = run_outline_command},
    {.name = "weights",
     .argument_usage = "GRAPH ID",
     .summary = "show the range, mean and deviation of a constant",
     .min_arguments = 2,
     .max_arguments = 2,
     .options = READ_OPTIONS | WITH(VERSION),
     .run = run_weights_command},
    {},
};
