// The subcommands that maintain a database: backup and gc.
#include "cli/requests.h"
#include "cli/terminal.h"
#include "db/maintenance.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

static bool run_backup_command(Client *client) {
    int64_t size;
    if (client_get_url(client))
        return fail(client->error, ERROR_INVALID,
                    "backup needs the database file, not a URL; give the file with --db");
    TRY(client_require_database(client) &&
        db_backup_file(client->arena, client_get_database_path(client), client_get_argument(client, 0), &size,
                       client->error));
    return printf("wrote %" PRId64 " bytes\n", size) > 0;
}

static void format_gc_report(Buffer *out, const json_t *response, Arena *arena) {
    terminal_write_template(
        out,
        "deleted {chunks} chunks of weights, {bytes} bytes; the database went from {size_before} to "
        "{size_after} bytes\n",
        response, arena);
    if (json_integer_value(json_get_field(response, "held")))
        terminal_write_template(out, "kept {held} chunks for requests that are still running\n", response,
                                arena);
}

static bool run_gc_command(Client *client) {
    Request request = client_make_request(client, "POST", "/v1/gc", 0);
    return client_call_and_print(client, &request, format_gc_report, STDOUT_FILENO);
}

const Subcommand maintenance_subcommands[] = {
    {.name = "backup",
     .argument_usage = "FILE",
     .summary = "copy the database to a new file, also while it is being served",
     .min_arguments = 1,
     .max_arguments = 1,
     .options = WITH(DB),
     .run = run_backup_command},
    {.name = "gc",
     .argument_usage = "",
     .summary = "delete the weights that no version uses, and reclaim the space",
     .min_arguments = 0,
     .max_arguments = 0,
     .options = READ_OPTIONS,
     .run = run_gc_command},
    {},
};
