// The subcommand `compile`. It fetches the format "c" through the API and runs the C compiler here, never in
// the server. Nothing is written to the output directory until the compiler has succeeded.
#include "base/atomic_file.h"
#include "cli/c_compiler.h"
#include "cli/requests.h"
#include "cli/transfer.h"
#include "formats/archive/bundle.h"
#include "formats/export.h"
#include "ir/compiled_kernels.h"

#include <errno.h>
#include <unistd.h>

#define LIBRARY_FILE_NAME "kernels.so"
#define DATA_FILE_NAME EXPORT_DEFAULT_FILE_NAME ".data"

typedef struct {
    const char *path;
    AtomicFile file;
} OutputFile;

typedef struct {
    Client *client;
    const char *directory; // --output
    bool has_created_directory, has_member_failed;
    json_t *manifest;
    VEC(OutputFile) files; // written, and not yet published
} Compilation;

static bool check_directory(const Client *client, const char *directory) {
    struct stat status;
    if (!directory || !*directory || string_equal(directory, "-"))
        return fail(client->error, ERROR_INVALID,
                    "compile writes several files; give their directory with -o");
    return stat(directory, &status) || S_ISDIR(status.st_mode) ||
           fail(client->error, ERROR_INVALID, "cannot write %s: -o takes a directory, not a file", directory);
}

static bool create_directory(Compilation *compilation) {
    compilation->has_created_directory = !mkdir(compilation->directory, 0777);
    return compilation->has_created_directory || errno == EEXIST ||
           fail(compilation->client->error, ERROR_INVALID, "cannot create the directory %s: %s",
                compilation->directory, strerror(errno));
}

static bool add_file(Compilation *compilation, const char *name, InputStream *contents) {
    Client *client = compilation->client;
    OutputFile output = {.path = arena_printf(client->arena, "%s/%s", compilation->directory, name)};
    Destination destination;
    TRY(destination_init(client->arena, output.path, &(InputFiles){}, &destination, client->error));
    if (destination.is_stream || destination_is_same_file(output.path, client_get_database_path(client)))
        return fail(client->error, ERROR_INVALID, "%s is the database or is not a regular file", output.path);
    if (string_equal(name, EXPORT_DEFAULT_FILE_NAME) &&
        json_is_true(json_get_field(compilation->manifest, "has_data_file")) &&
        !string_equal(destination_choose_data_stem(&destination), name))
        return fail(client->error, ERROR_INVALID,
                    "%s.data may belong to another model; give another directory with -o", output.path);
    TRY(atomic_file_create(client->arena, compilation->directory, output.path, contents, &output.file,
                           client->error) ||
        fail_with_context(client->error, "%s", output.path));
    PUSH(client->arena, compilation->files, output);
    return true;
}

static bool build_library(Compilation *compilation, InputStream *contents) {
    Client *client = compilation->client;
    Bytes source;
    InputStream *library;
    return stream_read_all(client->arena, contents, INT32_MAX, KERNEL_SOURCE_FILE_NAME, &source,
                           client->error) &&
           c_compiler_build_library(client->arena, source, client_get_option(client, OPT_MARCH), &library,
                                    client->error) &&
           create_directory(compilation) &&
           add_file(compilation, KERNEL_SOURCE_FILE_NAME, stream_from_bytes(client->arena, source)) &&
           add_file(compilation, LIBRARY_FILE_NAME, library);
}

// The server chooses the names in the tar, so only the expected ones are accepted. The source precedes the
// model.
static bool save_member(Compilation *compilation, const ArchiveMember *member, Error *error) {
    const char *name = member->name;
    if (string_equal(name, "manifest.json"))
        return client_read_json(compilation->client, member->contents, &compilation->manifest);
    if (string_equal(name, KERNEL_SOURCE_FILE_NAME)) return build_library(compilation, member->contents);
    if (compilation->files.count &&
        (string_equal(name, EXPORT_DEFAULT_FILE_NAME) || string_equal(name, DATA_FILE_NAME)))
        return add_file(compilation, name, member->contents);
    return fail(error, ERROR_INVALID, "the export has the unexpected member \"%.200s\"", name);
}

// The archive's reader prefixes its own error with the member's name, which would only mislead the user.
static bool visit_member(void *context, const ArchiveMember *member, Error *error) {
    Compilation *compilation = context;
    compilation->has_member_failed = !save_member(compilation, member, compilation->client->error);
    return !compilation->has_member_failed || fail(error, ERROR_INVALID, "the member was not saved");
}

static bool save_members(Compilation *compilation, InputStream *archive) {
    Error archive_error;
    if (bundle_visit_members(compilation->client->arena, archive, visit_member, compilation, &archive_error))
        return true;
    if (!compilation->has_member_failed) *compilation->client->error = archive_error;
    return false;
}

static bool publish_files(Compilation *compilation) {
    Error *error = compilation->client->error;
    EACH (output, compilation->files) TRY(atomic_file_stage(&output->file, error));
    EACH (output, compilation->files)
        TRY(atomic_file_publish(&output->file, output->path, error) ||
            fail_with_context(error, "%s", output->path));
    return true;
}

static void print_summary(const Compilation *compilation) {
    const Client *client = compilation->client;
    const json_t *skipped = json_get_field(compilation->manifest, "skipped");
    json_int_t kernel_count = json_integer_value(json_get_field(compilation->manifest, "kernels"));
    for (size_t i = 0; i < json_array_size(skipped); i++) {
        const char *node = json_string_value(json_get_field(json_array_get(skipped, i), "node"));
        const char *reason = json_string_value(json_get_field(json_array_get(skipped, i), "reason"));
        if (node && reason)
            client_warn(client,
                        arena_printf(client->arena, "kernel \"%.200s\" is not compiled: %s", node, reason));
    }
    if (!kernel_count && !json_array_size(skipped))
        client_warn(
            client,
            "the version has no kernels; \"fuse\" with target=cpu creates them where they are faster");
    printf("kernels: %lld\ndistinct: %lld\n", kernel_count,
           json_integer_value(json_get_field(compilation->manifest, "distinct_kernels")));
}

static bool run_compile_command(Client *client) {
    Compilation compilation = {.client = client, .directory = client_get_option(client, OPT_OUTPUT)};
    InputStream *archive;
    TRY(check_directory(client, compilation.directory) &&
        transfer_fetch_export(client, client_get_argument(client, 0), "c", nullptr, &archive));
    if (!save_members(&compilation, archive) || !publish_files(&compilation)) {
        if (compilation.has_created_directory) rmdir(compilation.directory);
        return false;
    }
    print_summary(&compilation);
    return true;
}

const Subcommand compile_subcommands[] = {
    {"compile", "GRAPH",
     "compile the kernels of a version to a library for ONNX Runtime, in the directory -o", 1, 1,
     (READ_OPTIONS & ~WITH(JSON)) | WITH(VERSION) | WITH(OUTPUT) | WITH(MARCH), run_compile_command},
    {},
};
