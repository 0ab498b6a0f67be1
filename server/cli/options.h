// The command line's options, which all subcommands share. options_parse() accepts those in a subcommand's
// OptionSet, which is built with WITH().
#pragma once

#include "base/json_read.h"
#include "base/vec.h"

// In the order of the table in options.c.
typedef enum {
    OPT_DB,
    OPT_URL,
    OPT_ACTOR,
    OPT_JSON,
    OPT_HELP,
    OPT_LISTEN,
    OPT_NAME,
    OPT_BASE,
    OPT_EXPECT_VERSION,
    OPT_MESSAGE,
    OPT_PASS,
    OPT_PARAM,
    OPT_DRY_RUN,
    OPT_OUTPUT,
    OPT_FORMAT,
    OPT_VERSION,
    OPT_EXTERNAL_DATA,
    OPT_FROM,
    OPT_TO,
    OPT_OTHER,
    OPT_GRAPH,
    OPT_AFTER,
    OPT_LIMIT,
    OPT_CSV,
    OPT_VERIFY,
    OPT_INPUTS,
    OPT_SEED,
    OPT_TOLERANCE,
    OPT_SIZES,
    OPT_REPLAY,
    OPT_PIPELINE,
    OPT_TOKEN,
    OPT_CACERT,
    OPT_TLS_CERT,
    OPT_TLS_KEY,
    OPT_READ_ONLY,
    OPT_MAX_JOBS,
    OPT_DRAIN,
    OPT_IDLE_TIMEOUT,
    OPT_QUIET,
    OPT_HOSTFILE,
    OPT_MAX_ERROR,
    OPT_LAYERS,
    OPT_SAMPLES,
    OPT_TRACE,
    OPT_RUNS,
    OPT_MARCH,
    OPTION_COUNT
} Option;

typedef struct {
    const char *name;       // the long form, without dashes
    char letter;            // the short form, or 0
    const char *value_name; // the placeholder in the help; nullptr for a flag
    const char *summary;    // for the help
} OptionInfo;

// By Option.
extern const OptionInfo option_table[OPTION_COUNT];

// A bit set, by Option.
typedef uint64_t OptionSet;
#define WITH(option) ((OptionSet)1 << (OPT_##option))

typedef struct {
    const char *values[OPTION_COUNT]; // nullptr if absent, and "" for a flag that is set
    VEC(const char *) input_paths;    // each value of --inputs
    VEC(const char *) arguments;      // the positional arguments
    json_t *passes;                   // from --pass and --param
} Options;

// Parses `arguments`, which starts with the subcommand. Fails on an option that is not in `allowed`.
[[nodiscard]] bool options_parse(Arena *arena, int argument_count, char **arguments, OptionSet allowed,
                                 Options *options, Error *error);
// Returns the name of `option` in the API, such as "expect_version".
const char *options_get_api_key(Arena *arena, Option option);
// Parses `argument` as JSON, or else as a string. Fails if it is not UTF-8, or is a malformed array or
// object.
[[nodiscard]] bool options_parse_value(Arena *arena, const char *argument, json_t **value, Error *error);
// Reads the file `path`, or standard input for "-".
[[nodiscard]] bool options_read_file(Arena *arena, const char *path, Bytes *contents, Error *error);
// Like options_read_file(), and parses the contents as JSON.
[[nodiscard]] bool options_read_json_file(Arena *arena, const char *path, json_t **value, Error *error);
