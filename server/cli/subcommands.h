// The subcommands of the command line, which the help calls verbs. To add one, add a row to the table of its
// group. Dispatch, help and shell completion all read these tables.
#pragma once

#include "cli/client.h"

typedef struct {
    const char *name;                     // as typed
    const char *argument_usage, *summary; // for the help
    size_t min_arguments, max_arguments;  // bounds on the number of positional arguments
    OptionSet options;                    // the options that it accepts
    bool (*run)(Client *client);          // reports a failure in client->error
} Subcommand;

// The groups of subcommands, followed by nullptr. Each group ends with a row that has no name.
extern const Subcommand *const cli_subcommands[];
#define EACH_SUBCOMMAND(subcommand)                                         \
    for (const Subcommand *const *group = cli_subcommands; *group; group++) \
        for (const Subcommand *subcommand = *group; subcommand->name; subcommand++)

// Runs the command line. Returns the exit status: 0 for success, 1 if a comparison or a check found a
// difference, and 2 for an error.
int cli_main(int argument_count, char **arguments);
