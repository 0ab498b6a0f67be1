#include "cli/destination.h"

#include "cli/model_files.h"
#include "formats/archive/bundle.h"
#include "formats/onnx/external_data.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/vfs.h>
#include <unistd.h>

constexpr int MAX_LINK_DEPTH = 40;

typedef VEC(const char *) Paths;

static const char *get_directory(Arena *arena, const char *path) {
    return dirname(arena_strdup(arena, path));
}

static const char *join_path(const Destination *destination, const char *name) {
    return arena_printf(destination->arena, "%s/%s", destination->directory, name);
}

static bool get_file_id(const char *path, FileId *id) {
    struct stat status;
    MATCH(!stat(path, &status));
    *id = (FileId){.device = status.st_dev, .inode = status.st_ino};
    return true;
}

static bool contains_file(FileIds ids, const char *path) {
    FileId file;
    MATCH(get_file_id(path, &file));
    EACH (id, ids)
        if (id->device == file.device && id->inode == file.inode) return true;
    return false;
}

bool destination_is_same_file(const char *path, const char *other_path) {
    FileId id;
    return get_file_id(path, &id) && contains_file((FileIds){&id, 1, 1}, other_path);
}

// Returns the path that the symbolic link `path` contains, or nullptr if it is not a link.
static const char *follow_link(Arena *arena, const char *path) {
    char target[PATH_MAX];
    ssize_t size = readlink(path, target, sizeof target - 1);
    if (size < 0) return nullptr;
    target[size] = 0;
    return *target == '/' ? arena_strdup(arena, target)
                          : arena_printf(arena, "%s/%s", get_directory(arena, path), target);
}

// Whether `path` names an open descriptor, as /dev/stdout and /dev/fd/3 do through procfs.
static bool is_descriptor_link(Arena *arena, const char *path) {
    for (int depth = 0; path && depth < MAX_LINK_DEPTH; depth++, path = follow_link(arena, path)) {
        struct statfs file_system;
        if (!statfs(get_directory(arena, path), &file_system) && file_system.f_type == PROC_SUPER_MAGIC)
            return true;
    }
    return false;
}

// Whether `path` is the destination's directory entry or a symbolic link to it, and so is replaced with it.
static bool is_destination_entry(const Destination *destination, Arena *arena, const char *path) {
    for (int depth = 0; path && depth < MAX_LINK_DEPTH; depth++, path = follow_link(arena, path))
        if (string_equal(path_get_basename(path), destination->name) &&
            destination_is_same_file(get_directory(arena, path), destination->directory))
            return true;
    return false;
}

bool destination_init(Arena *arena, const char *path, const InputFiles *input, Destination *destination,
                      Error *error) {
    *destination = (Destination){.arena = arena, .is_stream = true, .input = input};
    if (!path || string_equal(path, "-")) return true;
    struct stat status;
    bool exists = !stat(path, &status);
    if (!*path || string_ends_with(path, "/") || (exists && S_ISDIR(status.st_mode)))
        return fail(error, ERROR_INVALID, "cannot write \"%s\": -o takes a file, not a directory", path);
    destination->is_stream = (exists && !S_ISREG(status.st_mode)) || is_descriptor_link(arena, path);
    if (destination->is_stream) {
        // Reopening standard output would lose its offset and O_APPEND, and fails for a socket.
        bool is_stdout = is_descriptor_link(arena, path) && destination_is_same_file(path, "/proc/self/fd/1");
        destination->path = is_stdout ? nullptr : path;
        return true;
    }
    destination->path = path;
    destination->directory = get_directory(arena, path);
    destination->name = path_get_basename(path);
    return !access(destination->directory, W_OK | X_OK) ||
           fail(error, ERROR_INVALID, "cannot write %s: %s", path, strerror(errno));
}

// Lists the paths of the external data of the model `name` in the destination's directory. Consecutive
// duplicates are dropped.
static Paths list_data_paths(const Destination *destination, const char *name, Arena *scratch) {
    const char *path = arena_printf(scratch, "%s/%s", destination->directory, name), *previous = nullptr;
    struct stat status;
    Paths paths = {};
    // Opening a FIFO or a device has side effects.
    if (stat(path, &status) || !S_ISREG(status.st_mode)) return paths;
    int descriptor = arena_own_file(scratch, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    ExternalReferences references = external_data_list_references(scratch, descriptor);
    EACH (reference, references) {
        if (string_equal(reference->location, previous)) continue;
        previous = reference->location;
        const char *location = path_normalize(scratch, previous);
        PUSH(destination->arena, paths, join_path(destination, location ? location : previous));
    }
    return paths;
}

static void close_directory(void *directory) {
    closedir(directory);
}

static void scan_other_models(Destination *destination) {
    destination->is_scanned = true;
    DIR *directory = opendir(destination->directory);
    destination->is_unlistable = !directory;
    if (!directory) return;
    arena_defer(destination->arena, close_directory, directory);
    Arena *scratch = arena_new_child(destination->arena);
    for (const struct dirent *entry; (entry = readdir(directory)); arena_clear(scratch)) {
        Paths paths = list_data_paths(destination, entry->d_name, scratch);
        if (!paths.count || is_destination_entry(destination, scratch, join_path(destination, entry->d_name)))
            continue;
        FileId id;
        EACH (path, paths)
            if (get_file_id(*path, &id)) PUSH(destination->arena, destination->protected_files, id);
    }
}

static bool is_used_by_other_model(Destination *destination, const char *path) {
    const InputFiles *input = destination->input;
    if (contains_file(input->data_files, path) &&
        !is_destination_entry(destination, destination->arena, input->path))
        return true;
    if (!destination->is_scanned) scan_other_models(destination);
    return contains_file(destination->protected_files, path);
}

bool destination_check_unreferenced(Destination *destination, Error *error) {
    if (destination->is_stream || access(destination->path, F_OK)) return true;
    // The search reads every file of the directory, so it is skipped for a name that no data file has.
    bool may_be_data = fnmatch("*.@(onnx|json|txt|dot|tar)", destination->name, FNM_EXTMATCH | FNM_CASEFOLD);
    if (!contains_file(destination->input->data_files, destination->path) &&
        !(may_be_data && is_used_by_other_model(destination, destination->path)))
        return true;
    return fail(error, ERROR_INVALID, "%s is the external data of a model; give another file with -o",
                destination->path);
}

static Paths list_old_data_paths(const Destination *destination) {
    Arena *scratch = arena_new_child(destination->arena);
    Paths paths = list_data_paths(destination, destination->name, scratch);
    arena_clear(scratch);
    return paths;
}

static bool is_exclusive(Destination *destination, const char *data_path) {
    return !is_used_by_other_model(destination, data_path) && !destination->is_unlistable;
}

// A file to which the old model does not refer may belong to a model elsewhere, so it is never replaced.
const char *destination_choose_data_stem(Destination *destination) {
    Paths old_paths = list_old_data_paths(destination);
    const char *stem = destination->name;
    for (int number = 1;; stem = arena_printf(destination->arena, "%s.%d", destination->name, number++)) {
        const char *path = arena_printf(destination->arena, "%s.data", join_path(destination, stem));
        if (lstat(path, &(struct stat){})) return stem;
        EACH (old_path, old_paths)
            if (string_equal(*old_path, path) && is_exclusive(destination, path)) return stem;
    }
}

// Deletes the data files that an earlier export wrote for the replaced model, and that nothing else uses.
static void remove_superseded_data(Destination *destination, Paths old_paths, const char *new_path) {
    const char *prefix = arena_printf(destination->arena, "%s.", join_path(destination, destination->name));
    EACH (path, old_paths)
        if (bytes_start_with(bytes_from_string(*path), prefix) &&
            !fnmatch("?(+([0-9]).)@(data|~+([0-9a-f]))", *path + strlen(prefix), FNM_EXTMATCH) &&
            !string_equal(*path, new_path) && is_exclusive(destination, *path))
            unlink(*path);
}

static bool write_stream(const Destination *destination, InputStream *contents, Error *error) {
    const char *path = destination->path;
    int descriptor =
        path ? arena_own_file(destination->arena, open(path, O_WRONLY | O_TRUNC | O_CLOEXEC)) : STDOUT_FILENO;
    if (descriptor < 0) return fail(error, ERROR_INVALID, "cannot write %s: %s", path, strerror(errno));
    return stream_copy_to_file(contents, descriptor, &(int64_t){}, error) ||
           fail_with_context(error, "%s", path ? path : "standard output");
}

bool destination_write_file(Destination *destination, InputStream *contents, Error *error) {
    if (destination->is_stream) return write_stream(destination, contents, error);
    Paths old_paths = list_old_data_paths(destination);
    AtomicFile file;
    TRY((atomic_file_create(destination->arena, destination->directory, destination->path, contents, &file,
                            error) &&
         atomic_file_publish(&file, destination->path, error)) ||
        fail_with_context(error, "%s", destination->path));
    remove_superseded_data(destination, old_paths, nullptr);
    return true;
}

typedef struct {
    const Destination *destination;
    const char *stem;
    const char *data_template_path; // the file whose permissions the data file takes
    ModelFiles files;
} BundleReader;

// The server chooses the names in the tar, so only the two requested ones are accepted.
static bool read_bundle_member(void *context, const ArchiveMember *member, Error *error) {
    BundleReader *reader = context;
    const Destination *destination = reader->destination;
    bool is_model = string_equal(member->name, reader->stem);
    if (!is_model && !string_equal(member->name, path_get_basename(reader->files.data_path)))
        return fail(error, ERROR_INVALID,
                    "unexpected bundle member: only \"%.200s\" and its data file were requested",
                    reader->stem);
    return atomic_file_create(destination->arena, destination->directory,
                              is_model ? destination->path : reader->data_template_path, member->contents,
                              is_model ? &reader->files.model : &reader->files.data, error);
}

bool destination_write_bundle(Destination *destination, InputStream *bundle, const char *stem, Error *error) {
    Paths old_paths = list_old_data_paths(destination);
    const char *data_path = arena_printf(destination->arena, "%s.data", join_path(destination, stem));
    BundleReader reader = {.destination = destination,
                           .stem = stem,
                           .data_template_path = destination->path,
                           .files = {.model_path = destination->path, .data_path = data_path}};
    if (old_paths.count && !access(*old_paths.items, F_OK)) reader.data_template_path = *old_paths.items;
    if (!access(data_path, F_OK)) reader.data_template_path = data_path;
    TRY((bundle_visit_members(destination->arena, bundle, read_bundle_member, &reader, error) &&
         model_files_publish(&reader.files, error)) ||
        fail_with_context(error, "%s", destination->path));
    remove_superseded_data(destination, old_paths, reader.files.data.size ? data_path : nullptr);
    return true;
}
