#include "formats/onnx/external_files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

const char *path_normalize(Arena *arena, const char *path) {
    if (*path == '/' || *path == '\\' || (*path && path[1] == ':')) return nullptr;
    Buffer *normalized = buffer_new(arena);
    for (const char *cursor = path; *cursor; cursor += *cursor != 0) {
        Bytes name = {cursor, strcspn(cursor, "/\\")};
        cursor += name.size;
        if (bytes_equal(name, bytes_from_string(".."))) return nullptr;
        if (!name.size || bytes_equal(name, bytes_from_string("."))) continue;
        if (normalized->size) buffer_append_char(normalized, '/');
        buffer_append(normalized, name.data, name.size);
    }
    return normalized->size ? buffer_get_string(normalized) : nullptr;
}

typedef struct {
    ExternalFiles files;
    Arena *arena; // owns the open file
    const char *model_path;
    const char *open_location; // of the open file, which most tensors share; nullptr if there is none
    FileSpan open_span;
} ModelDirectory;

static bool is_inside_directory(const char *resolved, const char *directory) {
    char resolved_directory[PATH_MAX];
    MATCH(realpath(directory, resolved_directory) &&
          bytes_start_with(bytes_from_string(resolved), resolved_directory));
    return resolved[strlen(resolved_directory)] == '/' || string_equal(resolved_directory, "/");
}

static bool open_directory_file(ModelDirectory *model_directory, const char *location, Error *error) {
    model_directory->open_location = nullptr;
    arena_clear(model_directory->arena);
    const char *directory = dirname(arena_strdup(model_directory->arena, model_directory->model_path));
    char resolved[PATH_MAX], resolved_model[PATH_MAX];
    if (!realpath(arena_printf(model_directory->arena, "%s/%s", directory, location), resolved))
        return fail(error, ERROR_INVALID, "the external data \"%.200s\" is missing: %s", location,
                    strerror(errno));
    // In a download cache, the model and its data are symbolic links into one other directory.
    if (!is_inside_directory(resolved, directory) &&
        !(realpath(model_directory->model_path, resolved_model) &&
          is_inside_directory(resolved, dirname(resolved_model))))
        return fail(error, ERROR_INVALID,
                    "the external data \"%.200s\" is a link that leaves the model's directory", location);
    struct stat status;
    int descriptor =
        arena_own_file(model_directory->arena, open(resolved, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (descriptor < 0 || fstat(descriptor, &status) || !S_ISREG(status.st_mode))
        return fail(error, ERROR_INVALID, "the external data \"%.200s\" is not a readable file", location);
    model_directory->open_span = (FileSpan){.descriptor = descriptor, .offset = 0, .size = status.st_size};
    model_directory->open_location = arena_strdup(model_directory->arena, location);
    return true;
}

static bool find_directory_file(ExternalFiles *files, const char *location, FileSpan *span, Error *error) {
    ModelDirectory *model_directory = (ModelDirectory *)files;
    bool is_open = model_directory->open_location && string_equal(model_directory->open_location, location);
    TRY(is_open || open_directory_file(model_directory, location, error));
    *span = model_directory->open_span;
    return true;
}

ExternalFiles *external_files_open(Arena *arena, const char *path) {
    ModelDirectory *model_directory = NEW(arena, ModelDirectory);
    *model_directory = (ModelDirectory){
        .files = {.find = find_directory_file}, .arena = arena_new_child(arena), .model_path = path};
    return &model_directory->files;
}
