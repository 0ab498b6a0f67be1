#include "cli/help.h"

#include "base/suggest.h"
#include "cli/requests.h"
#include "passes/builtin.h"

#include <stdio.h>

#define EACH_OPTION(info, subcommand)                                                       \
    for (const OptionInfo *info = option_table; info < option_table + OPTION_COUNT; info++) \
        if ((subcommand)->options >> (info - option_table) & 1)

// Writes an option as in "-o, --output FILE".
static void write_option_syntax(Buffer *out, const OptionInfo *info) {
    if (info->letter) buffer_printf(out, "-%c, ", info->letter);
    buffer_printf(out, "--%s%s%s", info->name, info->value_name ? " " : "",
                  info->value_name ? info->value_name : "");
}

void help_write_usage(Buffer *out, const Subcommand *selected) {
    if (!selected) {
        buffer_append_string(out, "usage: passbook VERB [options]\n\n");
        EACH_SUBCOMMAND (subcommand)
            buffer_printf(out, "  %-10s %-17s %s\n", subcommand->name, subcommand->argument_usage,
                          subcommand->summary);
        buffer_append_string(out, "\n`passbook VERB --help` lists a verb's options.\n");
        return;
    }
    buffer_printf(out, "usage: passbook %s %s [options]\n\n%s\n\n", selected->name, selected->argument_usage,
                  selected->summary);
    EACH_OPTION (info, selected) {
        size_t start = out->size;
        buffer_append_string(out, info->letter ? "  " : "      ");
        write_option_syntax(out, info);
        buffer_printf(out, "%*s%s\n", (int)(28 - (out->size - start)), "", info->summary);
    }
}

static bool run_manual_command(Client *client) {
    Buffer *out = buffer_new(client->arena);
    buffer_append_string(
        out, ".TH PASSBOOK 1 \"\" \"Passbook " PASSBOOK_VERSION "\"\n.SH NAME\n"
             "passbook - keep ML compute graphs in SQLite, and rewrite them with compiler passes\n"
             ".SH SYNOPSIS\n.B passbook\n.I VERB\n[options]\n.SH DESCRIPTION\n"
             "A verb works on a database file, or with\n.B --url\ntalks to a server.\n.B passbook passes\n"
             "lists the passes.\n.SH VERBS\n");
    EACH_SUBCOMMAND (subcommand) {
        buffer_printf(out, ".SS %s %s\n%s\n", subcommand->name, subcommand->argument_usage,
                      subcommand->summary);
        EACH_OPTION (info, subcommand) {
            buffer_append_string(out, ".TP\n.B ");
            write_option_syntax(out, info);
            buffer_printf(out, "\n%s\n", info->summary);
        }
    }
    buffer_append_string(
        out,
        ".SH EXIT STATUS\n0 on success, 1 if a comparison or a check found a difference, and 2 on an error.\n"
        ".SH SEE ALSO\nThe manual, in\n.IR share/doc/passbook .\n");
    // To roff a plain dash is a hyphen, which would not paste into a shell.
    for (const char *cursor = buffer_get_string(out); *cursor; cursor++)
        printf(*cursor == '-' ? "\\%c" : "%c", *cursor);
    return true;
}

static void write_bash_completion(Buffer *out) {
    buffer_append_string(out, "_passbook() {\n  local word=${COMP_WORDS[COMP_CWORD]} choices=\n  case "
                              "$COMP_CWORD:${COMP_WORDS[1]}:$word in\n    1:*) choices='");
    EACH_SUBCOMMAND (subcommand) buffer_printf(out, "%s ", subcommand->name);
    buffer_append_string(out, "' ;;\n");
    EACH_SUBCOMMAND (subcommand) {
        buffer_printf(out, "    *:%s:-*) choices='", subcommand->name);
        EACH_OPTION (info, subcommand) buffer_printf(out, "--%s ", info->name);
        buffer_append_string(out, "--help' ;;\n");
    }
    buffer_append_string(out, "  esac\n  case $3 in -p | --pass) choices='");
    registry_list_names(&builtin_passes, out);
    buffer_append_string(out,
                         "' ;; esac\n  COMPREPLY=($(compgen -W \"$choices\" -- \"$word\"))\n}\ncomplete -o "
                         "default -F _passbook passbook\n");
}

static void write_zsh_completion(Buffer *out) {
    buffer_append_string(out, "#compdef passbook\nautoload -Uz bashcompinit && bashcompinit\n");
    write_bash_completion(out);
}

static void write_fish_completion(Buffer *out) {
    EACH_SUBCOMMAND (subcommand) {
        buffer_printf(out, "complete -c passbook -f -n __fish_use_subcommand -a %s\n", subcommand->name);
        EACH_OPTION (info, subcommand)
            buffer_printf(out, "complete -c passbook -n '__fish_seen_subcommand_from %s' -l %s%s\n",
                          subcommand->name, info->name, info->value_name ? " -r" : "");
    }
    buffer_append_string(out, "complete -c passbook -s p -l pass -x -a '");
    registry_list_names(&builtin_passes, out);
    buffer_append_string(out, "'\n");
}

static bool run_completion_command(Client *client) {
    static void (*const writers[])(Buffer *) = {write_bash_completion, write_zsh_completion,
                                                write_fish_completion};
    Buffer *out = buffer_new(client->arena);
    size_t shell;
    TRY(suggestion_find_name(client_get_argument(client, 0), STRINGS("bash", "zsh", "fish"), "shell", &shell,
                             client->error));
    writers[shell](out);
    return fputs(buffer_get_string(out), stdout) >= 0;
}

const Subcommand help_subcommands[] = {
    {.name = "completion",
     .argument_usage = "SHELL",
     .summary = "print the completion script for bash, zsh or fish",
     .min_arguments = 1,
     .max_arguments = 1,
     .options = 0,
     .run = run_completion_command},
    {.name = "manual",
     .argument_usage = "",
     .summary = "print the man page",
     .min_arguments = 0,
     .max_arguments = 0,
     .options = 0,
     .run = run_manual_command},
    {},
};
