#include "cli/options.h"

#include "api/handler.h"
#include "base/suggest.h"

#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <unistd.h>

// getopt_long() returns this plus the Option for a long option, which is above every short option's letter.
constexpr int FIRST_LONG_OPTION_CODE = 256;

const OptionInfo option_table[OPTION_COUNT] = {
    [OPT_DB] = {"db", 0, "FILE",
                "the database, or :memory: to store nothing (default: $PASSBOOK_DB, or passbook.db)"},
    [OPT_URL] = {"url", 0, "URL", "use a server instead of a file (default: $PASSBOOK_URL)"},
    [OPT_ACTOR] = {"actor", 0, "NAME", "the actor that the history records (default: $USER)"},
    [OPT_JSON] = {"json", 0, nullptr, "print the API's JSON response"},
    [OPT_HELP] = {"help", 'h', nullptr, "show this help"},
    [OPT_LISTEN] = {"listen", 0, "HOST:PORT",
                    "the address (default: 127.0.0.1:7277); a non-loopback one needs a token"},
    [OPT_NAME] = {"name", 0, "NAME", "the graph's name (default: the file name)"},
    [OPT_BASE] = {"base", 0, "N", "match the file against this version, not the head"},
    [OPT_EXPECT_VERSION] = {"expect-version", 0, "N", "fail unless the head is this version"},
    [OPT_MESSAGE] = {"message", 'm', "TEXT", "a message for the history"},
    [OPT_PASS] = {"pass", 'p', "NAME", "a pass to run; repeat it, or separate names with commas"},
    [OPT_PARAM] = {"param", 0, "KEY=VALUE",
                   "a parameter of the preceding pass; the value is JSON, text or @FILE"},
    [OPT_DRY_RUN] = {"dry-run", 0, nullptr, "report what would change, and add no version"},
    [OPT_OUTPUT] = {"output", 'o', "FILE", "the output file (default: standard output)"},
    [OPT_FORMAT] = {"format", 0, "FORMAT", "the format to write"},
    [OPT_VERSION] = {"version", 0, "N", "the version (default: the head)"},
    [OPT_EXTERNAL_DATA] = {"external-data", 0, nullptr,
                           "write weights to FILE.data, which is automatic above 2 GB"},
    [OPT_FROM] = {"from", 0, "N", "the earlier version (default: the one before --to)"},
    [OPT_TO] = {"to", 0, "N", "the later version (default: the head)"},
    [OPT_OTHER] = {"other", 0, "GRAPH", "take --to from another graph"},
    [OPT_GRAPH] = {"graph", 0, "GRAPH", "list only the runs of this graph"},
    [OPT_AFTER] = {"after", 0, "KEY", "continue a list after this item"},
    [OPT_LIMIT] = {"limit", 0, "N", "the maximum number of items to list"},
    [OPT_CSV] = {"csv", 0, nullptr, "print CSV"},
    [OPT_VERIFY] = {"verify", 0, nullptr, "roll back unless the outputs match in ONNX Runtime"},
    [OPT_INPUTS] = {"inputs", 0, "FILE",
                    "inputs to run the model on (default for a comparison: seeded random ones)"},
    [OPT_SEED] = {"seed", 0, "N", "the seed of the random inputs, or of the random order of a plan"},
    [OPT_TOLERANCE] = {"tolerance", 0, "X", "the largest error that counts as equal"},
    [OPT_SIZES] = {"sizes", 0, "JSON", "values for symbolic sizes, as {\"batch\": 2}"},
    [OPT_REPLAY] = {"replay", 0, nullptr, "also rerun the recorded passes"},
    [OPT_PIPELINE] = {"pipeline", 0, "NAME", "run a stored pipeline; NAME@N is its version N"},
    [OPT_TOKEN] = {"token", 0, "TOKEN", "the server's access token (default: $PASSBOOK_TOKEN)"},
    [OPT_CACERT] = {"cacert", 0, "FILE",
                    "trust only these certificates (default: $PASSBOOK_CACERT, or the system's)"},
    [OPT_TLS_CERT] = {"tls-cert", 0, "FILE", "serve HTTPS with this certificate chain, in PEM"},
    [OPT_TLS_KEY] = {"tls-key", 0, "FILE", "the certificate's private key, in PEM"},
    [OPT_READ_ONLY] = {"read-only", 0, nullptr, "refuse requests that write"},
    [OPT_MAX_JOBS] = {"max-jobs", 0, "N",
                      "the maximum number of concurrent writes, and of reads (default: 32)"},
    [OPT_DRAIN] = {"drain", 0, "SECONDS",
                   "the shutdown timeout, after which runs are cancelled (default: 60)"},
    [OPT_IDLE_TIMEOUT] = {"idle-timeout", 0, "SECONDS", "the timeout for idle connections (default: 120)"},
    [OPT_QUIET] = {"quiet", 0, nullptr, "log no requests"},
    [OPT_MAX_ERROR] = {"max-error", 0, "X",
                       "the largest relative L2 error of an output that counts as equal"},
    [OPT_LAYERS] = {"layers", 0, nullptr, "also report the error of each tensor"},
    [OPT_SAMPLES] = {"samples", 0, "N", "the number of seeded input sets (default: 3)"},
    [OPT_TRACE] = {"trace", 0, "FILE", "write the measured timeline, for Perfetto"},
    [OPT_RUNS] = {"runs", 0, "N", "the number of inferences (default: 1)"},
    [OPT_MARCH] = {"march", 0, "CPU",
                   "the CPU to compile for, as in the C compiler's -march (default: native)"},
    [OPT_HOSTFILE] = {"hostfile", 0, "FILE", "the hosts to run on, in mpirun's format (default: this one)"},
};

const char *options_get_api_key(Arena *arena, Option option) {
    char *key = arena_strdup(arena, option_table[option].name);
    for (char *dash = key; (dash = strchr(dash, '-'));) *dash = '_';
    return key;
}

bool options_parse_value(Arena *arena, const char *argument, json_t **value, Error *error) {
    if (!bytes_are_valid_utf8(bytes_from_string(argument)))
        return fail(error, ERROR_INVALID, "the argument \"%.200s\" is not UTF-8 text", argument);
    // An argument that starts like an array or an object must be valid JSON, and never becomes a string.
    if (json_parse(arena, bytes_from_string(argument), value, error)) return true;
    if (*argument == '[' || *argument == '{') return false;
    *value = json_own(arena, json_string(argument));
    return true;
}

bool options_read_file(Arena *arena, const char *path, Bytes *contents, Error *error) {
    int descriptor =
        string_equal(path, "-") ? STDIN_FILENO : arena_own_file(arena, open(path, O_RDONLY | O_CLOEXEC));
    if (descriptor < 0) return fail(error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    return stream_read_all(arena, stream_from_file(arena, descriptor, 0, -1), INPUTS_BODY_LIMIT, path,
                           contents, error);
}

bool options_read_json_file(Arena *arena, const char *path, json_t **value, Error *error) {
    Bytes contents;
    return options_read_file(arena, path, &contents, error) &&
           (json_parse(arena, contents, value, error) || fail_with_context(error, "%s", path));
}

static bool add_passes(Arena *arena, const char *names, json_t *passes, Error *error) {
    if (!bytes_are_valid_utf8(bytes_from_string(names)))
        return fail(error, ERROR_INVALID, "the pass name \"%.200s\" is not UTF-8 text", names);
    for (char *rest = arena_strdup(arena, names); rest;)
        json_append_item(passes, json_pack("{sss{}}", "name", strsep(&rest, ","), "params"));
    return true;
}

static bool add_param(Arena *arena, const char *argument, json_t *passes, Error *error) {
    char *value_string = arena_strdup(arena, argument), *key = strsep(&value_string, "=");
    json_t *pass = json_array_get(passes, json_array_size(passes) - 1), *value;
    if (!pass || !value_string || !bytes_are_valid_utf8(bytes_from_string(key)))
        return fail(error, ERROR_INVALID, "--param takes KEY=VALUE, after a --pass; got \"%.200s\"",
                    argument);
    TRY((*value_string == '@' ? options_read_json_file(arena, value_string + 1, &value, error)
                              : options_parse_value(arena, value_string, &value, error)) ||
        fail_with_context(error, "--param %s", key));
    json_set_field(json_object_get(pass, "params"), key, json_incref(value));
    return true;
}

static bool fail_invalid_option(const char *argument, bool lacks_value, OptionSet allowed, Error *error) {
    if (lacks_value) return fail(error, ERROR_INVALID, "%s needs a value", argument);
    Suggestion suggestion = {.input = argument + strspn(argument, "-")};
    for (Option option = 0; option < OPTION_COUNT; option++)
        if (allowed >> option & 1) suggestion_add_candidate(&suggestion, option_table[option].name);
    return fail_unknown(&suggestion, "option", error);
}

static Option option_from_code(int code) {
    Option option = 0;
    while (option < OPTION_COUNT && code != FIRST_LONG_OPTION_CODE + (int)option &&
           code != option_table[option].letter)
        option++;
    return option;
}

bool options_parse(Arena *arena, int argument_count, char **arguments, OptionSet allowed, Options *options,
                   Error *error) {
    struct option long_options[OPTION_COUNT + 1] = {{}}, *next = long_options;
    Buffer *short_options = buffer_new(arena);
    buffer_append_char(short_options, ':');
    for (Option option = 0; option < OPTION_COUNT; option++) {
        if (!(allowed >> option & 1)) continue;
        *next++ = (struct option){.name = option_table[option].name,
                                  .has_arg = option_table[option].value_name != nullptr,

                                  .val = FIRST_LONG_OPTION_CODE + (int)option};
        if (option_table[option].letter)
            buffer_printf(short_options, "%c%s", option_table[option].letter,
                          option_table[option].value_name ? ":" : "");
    }
    *options = (Options){.passes = json_own(arena, json_array())};
    for (int code; (code = getopt_long(argument_count, arguments, buffer_get_string(short_options),
                                       long_options, nullptr)) != -1;) {
        Option option = option_from_code(code);
        if (option == OPTION_COUNT)
            return fail_invalid_option(arguments[optind - 1], code == ':', allowed, error);
        const char *value = options->values[option] = option_table[option].value_name ? optarg : "";
        if (option == OPT_INPUTS) PUSH(arena, options->input_paths, value);
        TRY(option != OPT_PASS || add_passes(arena, value, options->passes, error));
        TRY(option != OPT_PARAM || add_param(arena, value, options->passes, error));
    }
    for (int i = optind; i < argument_count; i++) PUSH(arena, options->arguments, arguments[i]);
    return true;
}
