// The subcommand `execute`. It fetches an export through the API and runs it here, never in the server.
#include "base/json_write.h"
#include "cli/requests.h"
#include "cli/transfer.h"
#include "executor/manifest.h"
#include "formats/archive/bundle.h"
#include "formats/export.h"
#include "formats/json/json_graph.h"
#include "formats/plan/plan_export.h"
#include "manager/runner.h"
#include "passes/builtin.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

static constexpr char PLAN_FILE_NAME[] = "plan.json";
constexpr int MAX_RUN_COUNT = 1000000;

typedef struct {
    Client *client;
    Job job;
    json_t *summary, *manifest;
} Execution;

static bool read_inputs(Client *client, NpzArrays *inputs) {
    const char *path = client_get_option(client, OPT_INPUTS);
    if (!path) return true;
    Bytes magic;
    int descriptor = string_equal(path, "-")
                         ? STDIN_FILENO
                         : arena_own_file(client->arena, open(path, O_RDONLY | O_CLOEXEC));
    if (descriptor < 0)
        return fail(client->error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    InputStream *file =
        stream_peek(client->arena, stream_from_file(client->arena, descriptor, 0, -1), 2, &magic);
    if (!bytes_start_with(magic, "PK"))
        return fail(client->error, ERROR_INVALID,
                    "%s is not a .npz file; write it with numpy.savez(FILE, NAME=ARRAY, ...)", path);
    return npz_read_arrays(client->arena, file, inputs, client->error) ||
           fail_with_context(client->error, "%s", path);
}

static bool resolve_hostfile(Client *client, Job *job) {
    const char *path = client_get_option(client, OPT_HOSTFILE);
    char absolute_path[PATH_MAX];
    if (!path) return true;
    if (!realpath(path, absolute_path) || access(absolute_path, R_OK))
        return fail(client->error, ERROR_INVALID, "cannot read the host file %s: %s", path, strerror(errno));
    job->hostfile = arena_strdup(client->arena, absolute_path);
    return true;
}

// Also fixes --version, so that the export is of the same version even if the head moves.
static bool fetch_summary(Client *client, json_t **summary) {
    const char *path;
    InputStream *body;
    TRY(client_make_graph_path(client, client_get_argument(client, 0), "", &path));
    Request request = client_make_request(client, "GET", path, WITH(VERSION));
    TRY(client_send_request(client, &request, &body) && client_read_json(client, body, summary));
    client->options.values[OPT_VERSION] =
        json_serialize_compact(client->arena, json_get_field(*summary, "version"));
    return true;
}

static bool save_member(void *context, const ArchiveMember *member, Error *) {
    Execution *execution = context;
    return string_equal(member->name, "manifest.json")
               ? client_read_json(execution->client, member->contents, &execution->manifest)
               : job_add_file(&execution->job, member->name, member->contents);
}

static bool has_error_text(const Client *client, const char *text) {
    return strstr(client->error->message, text);
}

// The tables of a version that `schedule` has not run on are computed here, and are not stored.
static bool schedule_plan(Client *client, InputStream **plan) {
    Arena *arena = client->arena;
    Graph *graph = graph_new(arena, nullptr);
    InputStream *json;
    PassStep step;
    Rope *rope = rope_new(arena, &graph->weights);
    TRY(transfer_fetch_export(client, client_get_argument(client, 0), "json", nullptr, &json) &&
        json_graph_read(graph, json, arena, client->error));
    TRY(registry_parse_step(&builtin_passes, arena, json_own(arena, json_string("schedule")), &step,
                            client->error) &&
        runner_run_step(graph, &step, nullptr, arena, &(PassResult){}, client->error) &&
        plan_export_tables(graph, rope, client->error));
    *plan = rope_open_stream(rope);
    return true;
}

// Sets `*contents` to the first export that the version has, of its ranks, its bundle and its plan.
static bool fetch_export(Execution *execution, InputStream **contents, bool *has_ranks) {
    Client *client = execution->client;
    const char *graph = client_get_argument(client, 0);
    *has_ranks = transfer_fetch_export(client, graph, "ranks", nullptr, contents);
    if (*has_ranks) return true;
    if (has_error_text(client, "format \"ranks\" requires") &&
        transfer_fetch_export(client, graph, "bundle", nullptr, contents))
        return true;
    TRY(has_error_text(client, "is an execution graph"));
    execution->job.is_plan = true;
    return transfer_fetch_export(client, graph, "plan", nullptr, contents) ||
           (has_error_text(client, "is not scheduled") && schedule_plan(client, contents));
}

// Writes the version's files to a new job in `parent_directory`, and sets the manifest.
static bool fetch_models(Execution *execution, const char *parent_directory) {
    Client *client = execution->client;
    Job *job = &execution->job;
    InputStream *contents;
    bool has_ranks;
    TRY(fetch_export(execution, &contents, &has_ranks) ||
        fail_with_context(client->error, "cannot execute version %s of \"%s\"",
                          client_get_option(client, OPT_VERSION), client_get_argument(client, 0)));
    if (job->hostfile && !has_ranks)
        return fail(client->error, ERROR_INVALID,
                    "--hostfile requires a version that \"shard\" or \"partition\" divided among devices, "
                    "before \"lower\"");
    if (job->is_random && !job->is_plan)
        return fail(client->error, ERROR_INVALID, "--seed requires a version after \"lower\"");
    if (!has_ranks)
        execution->manifest = manifest_from_summary(client->arena, execution->summary,
                                                    job->is_plan ? PLAN_FILE_NAME : EXPORT_DEFAULT_FILE_NAME);
    TRY((!has_ranks || job_require_mpi(job)) && job_create(job, parent_directory));
    return job->is_plan
               ? job_add_file(job, PLAN_FILE_NAME, contents)
               : bundle_visit_members(client->arena, contents, save_member, execution, client->error);
}

static bool run_ranks(Execution *execution, NpzArrays inputs, NpzArrays *outputs) {
    Arena *arena = execution->client->arena;
    Error *error = execution->client->error;
    const json_t *entries = json_get_field(execution->manifest, "ranks");
    size_t rank_count = json_array_size(entries);
    if (!rank_count) return fail(error, ERROR_INVALID, "the export has no manifest with ranks");
    // The executor supplies the device id of a sharded plan, so it is the one to report a missing input.
    if (execution->job.is_plan) {
        json_t *names = json_get_field(json_array_get(entries, 0), "inputs");
        json_array_clear(names);
        EACH (input, inputs) json_append_item(names, json_string(input->name));
    }
    JobRank *ranks = NEW_ARRAY(arena, JobRank, rank_count);
    for (size_t i = 0; i < rank_count; i++)
        TRY(manifest_prepare_rank(arena, execution->summary, json_array_get(entries, i), inputs, &ranks[i],
                                  error));
    return job_run(&execution->job, ranks, rank_count) &&
           manifest_assemble_outputs(arena, execution->summary, entries, ranks, outputs, error);
}

// The output's directory is writable, and unlike $TMPDIR it is often on a disk that the hosts share.
static const char *choose_parent_directory(const Destination *destination) {
    const char *temp_directory = getenv("TMPDIR");
    if (!destination->is_stream) return destination->directory;
    return temp_directory && *temp_directory ? temp_directory : "/tmp";
}

static bool read_run_options(Client *client, Job *job) {
    const char *runs = client_get_option(client, OPT_RUNS), *seed = client_get_option(client, OPT_SEED);
    job->run_count = 1;
    job->is_random = seed;
    job->is_traced = client_get_option(client, OPT_TRACE);
    if (runs && (!string_parse_integer(runs, &job->run_count) || job->run_count < 1 ||
                 job->run_count > MAX_RUN_COUNT))
        return fail(client->error, ERROR_INVALID, "--runs must be from 1 to %d, not \"%s\"", MAX_RUN_COUNT,
                    runs);
    return !seed || string_parse_integer(seed, &job->seed) ||
           fail(client->error, ERROR_INVALID, "--seed must be an integer, not \"%s\"", seed);
}

static bool is_same_destination(const Destination *a, const Destination *b) {
    if (!a->path || !b->path) return a->path == b->path;
    return !a->is_stream && !b->is_stream && string_equal(a->name, b->name) &&
           destination_is_same_file(a->directory, b->directory);
}

static bool prepare_trace(Client *client, const Destination *outputs, Destination *trace) {
    const char *path = client_get_option(client, OPT_TRACE);
    if (!path) return true;
    TRY(destination_init(client->arena, path, outputs->input, trace, client->error) &&
        destination_check_unreferenced(trace, client->error));
    const char *inputs = client_get_option(client, OPT_INPUTS);
    bool is_used = is_same_destination(outputs, trace) ||
                   (inputs && destination_is_same_file(path, inputs)) ||
                   transfer_is_database_file(client, trace);
    return !is_used ||
           fail(client->error, ERROR_INVALID,
                "%s holds the inputs, the outputs or the database; give another file with --trace", path);
}

static bool run_execute_command(Client *client) {
    Execution execution = {.client = client, .job = {.arena = client->arena, .error = client->error}};
    InputFiles no_input = {};
    Destination destination, trace;
    NpzArrays inputs = {}, outputs = {};
    TRY(transfer_prepare_destination(client, &no_input, &destination));
    if (!destination.path && isatty(STDOUT_FILENO))
        return fail(client->error, ERROR_INVALID, "the outputs are binary; give a .npz file with -o");
    TRY(destination_check_unreferenced(&destination, client->error) &&
        resolve_hostfile(client, &execution.job) && read_inputs(client, &inputs));
    TRY(read_run_options(client, &execution.job) && prepare_trace(client, &destination, &trace) &&
        fetch_summary(client, &execution.summary));
    TRY(manifest_check_inputs(client->arena, execution.summary, inputs, client->error) &&
        fetch_models(&execution, choose_parent_directory(&destination)));
    return run_ranks(&execution, inputs, &outputs) &&
           (!execution.job.is_traced ||
            destination_write_file(&trace, stream_from_bytes(client->arena, execution.job.trace),
                                   client->error)) &&
           destination_write_file(&destination, npz_write_arrays(client->arena, outputs), client->error);
}

const Subcommand execute_subcommands[] = {
    {"execute", "GRAPH", "run a version: in ONNX Runtime, under mpirun, or by the tables of its plan", 1, 1,
     (READ_OPTIONS & ~WITH(JSON)) | WITH(VERSION) | WITH(INPUTS) | WITH(OUTPUT) | WITH(HOSTFILE) |
         WITH(TRACE) | WITH(RUNS) | WITH(SEED),
     run_execute_command},
    {},
};
