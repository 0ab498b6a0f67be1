// Two renames are not atomic, so an existing data file is replaced while no model refers to it:
//
// 1. The new data is published under an interim name.
// 2. A copy of the new model that refers to the interim name replaces the old model.
// 3. The new data replaces the old data.
// 4. The new model replaces the copy, and the interim name is removed.
#include "cli/model_files.h"

#include "base/digest.h"
#include "formats/archive/bundle.h"
#include "formats/onnx/external_data.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr int LOCK_POLL_MS = 10;
constexpr int LOCK_TIMEOUT_MS = 10000;

static bool is_existing_path(const char *path) {
    return !lstat(path, &(struct stat){});
}

// The interim name is as long as the final one, so substituting it changes no length in the protobuf.
static const char *make_interim_path(const ModelFiles *files) {
    int prefix_length = (int)(strlen(files->data_path) - strlen("data"));
    for (;;) {
        Digest random = digest_generate_random();
        const char *path = arena_printf(files->model.arena, "%.*s~%.3s", prefix_length, files->data_path,
                                        digest_to_hex(&random).string);
        if (!is_existing_path(path)) return path;
    }
}

static bool create_interim_model(const ModelFiles *files, const char *location, AtomicFile *copy,
                                 Error *error) {
    TRY(atomic_file_copy(&files->model, copy, error));
    ExternalReferences references = external_data_list_references(copy->arena, files->model.descriptor);
    if (!references.count) return fail(error, ERROR_INTERNAL, "cannot list the model's external data");
    size_t length = strlen(location);
    EACH (reference, references)
        if (string_equal(reference->location, path_get_basename(files->data_path)) &&
            pwrite(copy->descriptor, location, length, reference->offset) != (ssize_t)length)
            return fail(error, ERROR_INTERNAL, "cannot write the interim model: %s", strerror(errno));
    copy->is_synced = false;
    return true;
}

// Publishes `data`, then `model`. If the model fails, nothing refers to the data, so it is removed.
static bool publish_pair(AtomicFile *model, const char *model_path, AtomicFile *data, const char *data_path,
                         Error *error) {
    TRY(atomic_file_publish(data, data_path, error));
    if (atomic_file_publish(model, model_path, error)) return true;
    unlink(data_path);
    return false;
}

static bool publish_files_locked(ModelFiles *files, Error *error) {
    if (!is_existing_path(files->data_path))
        return publish_pair(&files->model, files->model_path, &files->data, files->data_path, error);
    const char *interim_path = make_interim_path(files);
    AtomicFile interim_model;
    TRY(create_interim_model(files, path_get_basename(interim_path), &interim_model, error));
    TRY(publish_pair(&interim_model, files->model_path, &files->data, interim_path, error));
    TRY(publish_pair(&files->model, files->model_path, &files->data, files->data_path, error));
    unlink(interim_path);
    return true;
}

// Serializes concurrent exports. The wait is bounded because the caller itself may hold the lock, as under
// flock(1). Returns the descriptor that holds the lock.
static int lock_directory(const AtomicFile *file) {
    int directory = arena_own_file(file->arena, open(file->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    for (int waited_ms = 0;
         flock(directory, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK && waited_ms < LOCK_TIMEOUT_MS;
         waited_ms += LOCK_POLL_MS)
        usleep(1000 * LOCK_POLL_MS);
    return directory;
}

bool model_files_publish(ModelFiles *files, Error *error) {
    if (!files->model.size) return fail(error, ERROR_INVALID, "the bundle has no model");
    if (!files->data.size) return atomic_file_publish(&files->model, files->model_path, error);
    // The slow steps precede the lock, and can be interrupted.
    TRY(!is_existing_path(files->data_path) || atomic_file_stage(&files->data, error));
    TRY(!is_existing_path(files->model_path) ||
        (atomic_file_sync(&files->data, error) && atomic_file_sync(&files->model, error)));
    int directory = lock_directory(&files->model);
    // A signal that can be deferred then leaves no interim file.
    sigset_t all_signals, previous_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_BLOCK, &all_signals, &previous_mask);
    bool is_published = publish_files_locked(files, error);
    pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
    flock(directory, LOCK_UN);
    return is_published;
}
