// Dispatches to the subcommand, prints help, and converts a failure to a message and an exit status.
#include "base/suggest.h"
#include "cli/help.h"
#include "compare/worker.h"
#include "db/query/user_sql.h"
#include "executor/job.h"

#include <signal.h>
#include <stdio.h>

constexpr int EXIT_DIFFERENT = 1;
constexpr int EXIT_ERROR = 2;

typedef struct {
    int argument_count;
    char **arguments;
    Arena *arena;
    bool found_difference;
} Invocation;

static bool print_help(const Subcommand *subcommand, Arena *arena) {
    Buffer *out = buffer_new(arena);
    help_write_usage(out, subcommand);
    fputs(buffer_get_string(out), stdout);
    return true;
}

static bool find_subcommand(const char *name, const Subcommand **found, Error *error) {
    Suggestion suggestion = {.input = name};
    EACH_SUBCOMMAND (subcommand) {
        *found = subcommand;
        if (string_equal(subcommand->name, name)) return true;
        suggestion_add_candidate(&suggestion, subcommand->name);
    }
    return *name == '-' ? fail(error, ERROR_INVALID,
                               "the verb must precede the option \"%.200s\"; see `passbook --help`", name)
                        : fail_unknown(&suggestion, "verb", error);
}

static bool run_subcommand(void *context, Error *error) {
    Invocation *invocation = context;
    Arena *arena = invocation->arena = arena_new();
    const char *name = invocation->argument_count > 1 ? invocation->arguments[1] : "--help";
    if (string_equal(name, "--help") || string_equal(name, "-h") || string_equal(name, "help"))
        return print_help(nullptr, arena);
    if (string_equal(name, "--version")) return puts("passbook " PASSBOOK_VERSION) >= 0;
    if (string_equal(name, SQL_WORKER_COMMAND) && invocation->argument_count == 3)
        return user_sql_serve(arena, invocation->arguments[2], error);
    if (string_equal(name, MODEL_WORKER_COMMAND) && invocation->argument_count == 2)
        return model_worker_serve(arena);
    if (string_equal(name, JOB_WORKER_COMMAND) && invocation->argument_count == 3)
        return job_run_worker(arena, invocation->arguments[2], error);
    const Subcommand *subcommand;
    Client client = {.arena = arena, .error = error};
    TRY(find_subcommand(name, &subcommand, error));
    TRY(options_parse(arena, invocation->argument_count - 1, invocation->arguments + 1,
                      subcommand->options | WITH(HELP), &client.options, error));
    if (client.options.values[OPT_HELP]) return print_help(subcommand, arena);
    if (client.options.values[OPT_DB] && client.options.values[OPT_URL])
        return fail(error, ERROR_INVALID, "give either --db or --url");
    if (client.options.arguments.count < subcommand->min_arguments ||
        client.options.arguments.count > subcommand->max_arguments)
        return fail(error, ERROR_INVALID, "usage: passbook %s %s [options]", subcommand->name,
                    subcommand->argument_usage);
    TRY(subcommand->run(&client));
    invocation->found_difference = client.found_difference;
    return true;
}

static bool print_error(void *context, Error *) {
    Arena *arena = arena_new();
    Buffer *line = buffer_new(arena);
    buffer_append_escaped(line, bytes_from_string(((const Error *)context)->message));
    fprintf(stderr, "passbook: %s\n", buffer_get_string(line));
    arena_free(arena);
    return true;
}

int cli_main(int argument_count, char **arguments) {
    json_init_library();
    // A write beyond RLIMIT_FSIZE then fails with EFBIG, and is cleaned up and reported.
    signal(SIGXFSZ, SIG_IGN);
    Invocation invocation = {.argument_count = argument_count, .arguments = arguments};
    Error error = {}, ignored;
    bool succeeded = error_try(run_subcommand, &invocation, &error);
    arena_free(invocation.arena);
    if (!succeeded) (void)error_try(print_error, &error, &ignored);
    return !succeeded ? EXIT_ERROR : invocation.found_difference ? EXIT_DIFFERENT : 0;
}
