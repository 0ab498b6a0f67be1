// The subcommand `profile`. Input files are streamed as a tar, one at a time.
#include "api/handler.h"
#include "cli/compare_options.h"
#include "cli/requests.h"
#include "cli/terminal.h"
#include "formats/archive/bundle.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    Arena *arena;      // owns the file that is open
    Progress progress; // counts the files
} InputUpload;

// Opens its file when it is first read, and closes the previous one, since there may be thousands.
typedef struct {
    InputStream stream;
    InputUpload *upload;
    const char *path;
    InputStream *opened;
} InputFile;

static size_t read_input_file(InputStream *stream, void *destination, size_t size) {
    InputFile *self = (InputFile *)stream;
    Arena *arena = self->upload->arena;
    if (!self->opened) {
        arena_clear(arena);
        self->upload->progress.step++;
        self->upload->progress.pass = "profile";
        self->opened = stream_from_file(arena, arena_own_file(arena, open(self->path, O_RDONLY | O_CLOEXEC)),
                                        0, stream->size);
    }
    size = self->opened->read(self->opened, destination, size);
    stream->failure_reason = self->opened->failure_reason;
    return size;
}

// A tar needs each size in advance, so a pipe is read whole.
static bool add_member(Client *client, InputUpload *upload, const char *path, ArchiveMembers *members) {
    struct stat status = {};
    Bytes contents;
    if (!string_equal(path, "-") && (stat(path, &status) || access(path, R_OK)))
        return fail(client->error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    if (S_ISDIR(status.st_mode))
        return fail(client->error, ERROR_INVALID, "%s is a directory; give its files, as in %s/*.npz", path,
                    path);
    InputFile file = {
        .stream = {.read = read_input_file, .size = status.st_size}, .upload = upload, .path = path};
    TRY(S_ISREG(status.st_mode) || options_read_file(client->arena, path, &contents, client->error));
    PUSH(client->arena, *members,
         (ArchiveMember){path, S_ISREG(status.st_mode) ? CLONE(client->arena, &file, 1)
                                                       : stream_from_bytes(client->arena, contents)});
    return true;
}

static void format_profile(Buffer *out, const json_t *response, Arena *arena) {
    terminal_write_list(out, response, "slowest",
                        STRINGS("name", "op", "duration_us", "flops", "output_bytes"), arena);
    terminal_write_template(out,
                            "{graph}: profiled version {version}: samples {samples}, nodes {nodes}, "
                            "duration_us {duration_us}, flops {flops}\n",
                            response, arena);
}

static bool upload_inputs(Client *client, const char *path) {
    if (client_get_option(client, OPT_SEED) || client_get_option(client, OPT_SIZES) ||
        client_get_option(client, OPT_SAMPLES))
        return fail(
            client->error, ERROR_INVALID,
            "--seed, --sizes and --samples are for seeded inputs, and cannot be combined with --inputs");
    InputUpload *upload = NEW(client->arena, InputUpload);
    ArchiveMembers members = {};
    upload->arena = arena_new_child(client->arena);
    EACH (file, client->options.input_paths) TRY(add_member(client, upload, *file, &members));
    for (size_t i = 1; i < client->options.arguments.count; i++)
        TRY(add_member(client, upload, client_get_argument(client, i), &members));
    upload->progress.step_count = members.count;
    Request request = client_make_request(client, "POST", path, WITH(VERSION) | WITH(MESSAGE));
    request.body = bundle_pack(client->arena, members);
    request.progress = &upload->progress;
    return client_call_and_print(client, &request, format_profile, STDOUT_FILENO);
}

static bool run_profile_command(Client *client) {
    const char *path;
    TRY(client_make_graph_path(client, client_get_argument(client, 0), "/profile", &path));
    if (client->options.input_paths.count || client->options.arguments.count > 1)
        return upload_inputs(client, path);
    json_t *body = json_own(client->arena, json_object());
    return client_add_compare_settings(client, body) &&
           client_add_body_field(client, body, "version", client_get_option(client, OPT_VERSION), true) &&
           client_send_post(client, path, body, format_profile, STDOUT_FILENO);
}

const Subcommand profile_subcommands[] = {
    {"profile", "GRAPH [--inputs FILE...]",
     "run a version, and store each node's time, FLOPs and value range", 1, SIZE_MAX,
     WRITE_OPTIONS | WITH(VERSION) | WITH(INPUTS) | WITH(SEED) | WITH(SIZES) | WITH(SAMPLES),
     run_profile_command},
    {},
};
