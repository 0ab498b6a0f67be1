// Generates the help, the man page and the shell completions from the subcommand and option tables.
#pragma once

#include "cli/subcommands.h"

// Writes the help of `selected`, or the list of subcommands if it is nullptr.
void help_write_usage(Buffer *out, const Subcommand *selected);
