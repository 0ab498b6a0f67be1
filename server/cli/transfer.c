#include "cli/transfer.h"

#include "cli/output_format.h"
#include "formats/archive/bundle.h"
#include "formats/export.h"
#include "formats/graphengine/ge_dump.h"
#include "formats/import.h"
#include "formats/onnx/onnx.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

// Records the files that the model refers to.
typedef struct {
    ExternalFiles files;
    ExternalFiles *delegate;
    Arena *arena;
    FileIds *used_files;
} RecordingFiles;

static bool find_and_record_file(ExternalFiles *files, const char *location, FileSpan *span, Error *error) {
    RecordingFiles *self = (RecordingFiles *)files;
    struct stat status;
    TRY(self->delegate->find(self->delegate, location, span, error));
    if (fstat(span->descriptor, &status))
        return fail(error, ERROR_INVALID, "cannot read %.200s: %s", location, strerror(errno));
    PUSH(self->arena, *self->used_files, (FileId){.device = status.st_dev, .inode = status.st_ino});
    return true;
}

// Opens its file when it is first read, since only one can be open at a time.
typedef struct {
    InputStream stream;
    ExternalFiles *files;
    const char *location;
    Arena *arena;
    InputStream *opened;
} LazyFile;

static size_t read_lazy_file(InputStream *stream, void *into, size_t size) {
    LazyFile *self = (LazyFile *)stream;
    FileSpan span;
    Error error;
    if (!self->opened && self->files->find(self->files, self->location, &span, &error))
        self->opened = stream_from_file(self->arena, span.descriptor, span.offset, stream->size);
    size = self->opened ? self->opened->read(self->opened, into, size) : 0;
    stream->failure_reason =
        self->opened ? self->opened->failure_reason : "an external data file can no longer be opened";
    return size;
}

static bool add_members(Client *client, ExternalFiles *files, Locations locations, ArchiveMembers *members) {
    EACH (location, locations) {
        FileSpan span;
        TRY(files->find(files, *location, &span, client->error));
        LazyFile file = {.stream = {.read = read_lazy_file, .size = span.size},
                         .files = files,
                         .location = *location,
                         .arena = client->arena};
        PUSH(client->arena, *members, (ArchiveMember){*location, CLONE(client->arena, &file, 1)});
    }
    return true;
}

static bool attach_dump(Client *client, const char *directory, Request *request) {
    Locations stages = {};
    ArchiveMembers members = {};
    ExternalFiles *files = external_files_open(client->arena, arena_printf(client->arena, "%s/.", directory));
    TRY(ge_dump_list_files(client->arena, directory, &stages, client->error) &&
        add_members(client, files, stages, &members));
    request->body = bundle_pack(client->arena, members);
    return true;
}

// A server cannot read the user's directory, so a model with external data is sent as a tar.
static bool pack_model_bundle(Client *client, int descriptor, Request *request) {
    Arena *arena = client->arena;
    InputStream *model = stream_from_file(arena, descriptor, 0, request->body->size);
    Locations locations = {};
    ArchiveMembers members = {};
    FileKind kind;
    TRY(import_detect_format(arena, &model, &kind, client->error));
    TRY(kind != FILE_ONNX || onnx_list_external_files(model, arena, &locations, client->error));
    PUSH(arena, members, (ArchiveMember){"model.onnx", request->body});
    TRY(add_members(client, request->files, locations, &members) ||
        fail_with_context(client->error, "the model"));
    if (locations.count) request->body = bundle_pack(arena, members);
    return true;
}

bool transfer_attach_model(Client *client, const char *path, Request *request, InputFiles *input) {
    Arena *arena = client->arena;
    struct stat status;
    int descriptor =
        string_equal(path, "-") ? STDIN_FILENO : arena_own_file(arena, open(path, O_RDONLY | O_CLOEXEC));
    if (descriptor < 0 || fstat(descriptor, &status))
        return fail(client->error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    if (S_ISDIR(status.st_mode)) return attach_dump(client, path, request);
    bool is_file = S_ISREG(status.st_mode) && !string_equal(path, "-");
    request->body = stream_from_file(arena, descriptor, 0, is_file ? status.st_size : -1);
    if (!is_file) return true;
    input->path = path;
    RecordingFiles files = {.files = {.find = find_and_record_file},
                            .delegate = external_files_open(arena, path),
                            .arena = arena_new_child(arena),
                            .used_files = &input->data_files};
    request->files = CLONE(arena, &files, 1);
    return !client_get_url(client) || pack_model_bundle(client, descriptor, request);
}

bool transfer_fetch_export(Client *client, const char *graph, const char *format, const char *file,
                           InputStream **body) {
    const char *path;
    TRY(client_make_graph_path(client, graph, "/export", &path));
    Request request = client_make_request(client, "GET", path, WITH(VERSION));
    PUSH(client->arena, request.query, (KeyValue){"format", format});
    if (file) PUSH(client->arena, request.query, (KeyValue){"file", file});
    return client_send_request(client, &request, body);
}

// SQLite keeps its other files beside the target of a symbolic link, and they may not exist yet.
bool transfer_is_database_file(Client *client, const Destination *destination) {
    char database[PATH_MAX], directory[PATH_MAX];
    MATCH(destination->path && realpath(client_get_database_path(client), database));
    if (destination_is_same_file(destination->path, database)) return true;
    MATCH(!destination->is_stream && realpath(destination->directory, directory));
    const char *path = arena_printf(client->arena, "%s/%s", directory, destination->name);
    MATCH(bytes_start_with(bytes_from_string(path), database));
    const char *suffix = path + strlen(database);
    return string_equal(suffix, "-wal") || string_equal(suffix, "-shm") || string_equal(suffix, "-journal");
}

static bool can_have_data_file(const ExportTarget *target) {
    return !target->destination.is_stream && string_equal(target->format, "onnx");
}

bool transfer_prepare_destination(Client *client, const InputFiles *input, Destination *destination) {
    TRY(destination_init(client->arena, client->options.values[OPT_OUTPUT], input, destination,
                         client->error));
    return !transfer_is_database_file(client, destination) ||
           fail(client->error, ERROR_INVALID, "%s is the database; give another file with -o",
                destination->path);
}

bool transfer_prepare_export(Client *client, const InputFiles *input, ExportTarget *target) {
    const char *const *values = client->options.values;
    Destination *destination = &target->destination;
    Error *error = client->error;
    TRY(transfer_prepare_destination(client, input, destination));
    TRY(output_format_choose(destination->path, values[OPT_FORMAT], &target->format, error) &&
        export_check_format(target->format, error));
    if (!destination->path && export_format_is_onnx(target->format) && isatty(STDOUT_FILENO))
        return fail(error, ERROR_INVALID, "%s is binary; give a file with -o", target->format);
    if (values[OPT_EXTERNAL_DATA] && !can_have_data_file(target))
        return fail(error, ERROR_INVALID, "--external-data needs an ONNX file as -o");
    return destination_check_unreferenced(destination, error);
}

static bool export_with_data_file(Client *client, const char *graph, Destination *destination) {
    const char *stem = destination_choose_data_stem(destination);
    InputStream *body;
    TRY(transfer_fetch_export(client, graph, "bundle", stem, &body) &&
        destination_write_bundle(destination, body, stem, client->error));
    if (!string_equal(stem, destination->name))
        client_warn(client,
                    arena_printf(client->arena,
                                 "%s.data may belong to another model, so the external data of %s is %s.data",
                                 destination->name, destination->path, stem));
    return true;
}

bool transfer_save_export(Client *client, const char *graph, ExportTarget *target) {
    Destination *destination = &target->destination;
    bool has_external_input = destination->input->data_files.count;
    // The input's data files are known only once it has been read.
    TRY(!has_external_input || destination_check_unreferenced(destination, client->error));
    if (!can_have_data_file(target) || !(has_external_input || client->options.values[OPT_EXTERNAL_DATA])) {
        InputStream *body;
        if (transfer_fetch_export(client, graph, target->format, nullptr, &body))
            return destination_write_file(destination, body, client->error);
        TRY(can_have_data_file(target) && client->error->kind == ERROR_TOO_LARGE);
    }
    return export_with_data_file(client, graph, destination);
}
