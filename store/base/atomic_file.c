#include "base/atomic_file.h"

#include "base/digest.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

static constexpr char ACL_ATTRIBUTE[] = "system.posix_acl_access";

static bool report_errno(Error *error) {
    return fail(error, ERROR_INVALID, "%s", strerror(errno));
}

static char *make_temp_path(const AtomicFile *file) {
    Digest random = digest_generate_random();
    const char *slash = strrchr(file->template_path, '/');
    return arena_printf(file->arena, "%s/%.200s.%.16s.partial", file->directory,
                        slash ? slash + 1 : file->template_path, digest_to_hex(&random).string);
}

// The file starts with mode 0600, so a step that the file system refuses leaves it more restricted.
static void copy_permissions(const AtomicFile *file, const struct stat *template) {
    int descriptor = file->descriptor;
    mode_t mode = template->st_mode & ACCESSPERMS;
    char *acl = arena_alloc_raw(file->arena, XATTR_SIZE_MAX);
    ssize_t acl_size = getxattr(file->template_path, ACL_ATTRIBUTE, acl, XATTR_SIZE_MAX);
    fremovexattr(descriptor, ACL_ATTRIBUTE); // inherited from the directory
    bool has_same_group = !fchown(descriptor, template->st_uid, template->st_gid) ||
                          !fchown(descriptor, (uid_t)-1, template->st_gid);
    // The group bits apply to one group, or are the mask of one ACL.
    if (!has_same_group || (acl_size > 0 && fsetxattr(descriptor, ACL_ATTRIBUTE, acl, (size_t)acl_size, 0)))
        mode &= ~(mode_t)S_IRWXG | (mode & S_IRWXO) << 3;
    fchmod(descriptor, mode);
}

static bool open_and_write_file(AtomicFile *file, bool needs_name, InputStream *contents, Error *error) {
    struct stat template;
    bool has_template = !stat(file->template_path, &template) && S_ISREG(template.st_mode);
    mode_t mode = has_template ? 0600 : 0666;
    file->descriptor = needs_name ? -1 : open(file->directory, O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    if (file->descriptor < 0) {
        char *temp_path = make_temp_path(file);
        arena_own_temp_file(file->arena, temp_path);
        file->temp_path = temp_path;
        file->descriptor = open(temp_path, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
    }
    if (file->descriptor < 0) return report_errno(error);
    arena_own_file(file->arena, file->descriptor);
    if (has_template) copy_permissions(file, &template);
    // One extent is cheaper than an allocation for each block. If this fails, the writes report why.
    if (contents->size > 0) (void)!fallocate(file->descriptor, FALLOC_FL_KEEP_SIZE, 0, contents->size);
    TRY(stream_copy_to_file(contents, file->descriptor, &file->size, error));
    // A network file system reports a failed write only when the file is flushed.
    return !file->temp_path || atomic_file_sync(file, error);
}

bool atomic_file_create(Arena *arena, const char *directory, const char *template_path, InputStream *contents,
                        AtomicFile *file, Error *error) {
    *file = (AtomicFile){.arena = arena, .directory = directory, .template_path = template_path};
    return open_and_write_file(file, false, contents, error);
}

static bool copy_file(const AtomicFile *file, bool needs_name, AtomicFile *copy, Error *error) {
    *copy = (AtomicFile){
        .arena = file->arena, .directory = file->directory, .template_path = file->template_path};
    return open_and_write_file(copy, needs_name,
                               stream_from_file(file->arena, file->descriptor, 0, file->size), error);
}

bool atomic_file_copy(const AtomicFile *file, AtomicFile *copy, Error *error) {
    return copy_file(file, false, copy, error);
}

bool atomic_file_sync(AtomicFile *file, Error *error) {
    file->is_synced = file->is_synced || !fsync(file->descriptor);
    return file->is_synced || report_errno(error);
}

static bool create_link(const AtomicFile *file, const char *path) {
    const char *source = arena_printf(file->arena, "/proc/self/fd/%d", file->descriptor);
    return !linkat(AT_FDCWD, source, AT_FDCWD, path, AT_SYMLINK_FOLLOW);
}

// rename() needs a source path. Without hard links or /proc, only a copy can provide one.
static bool assign_temp_path(AtomicFile *file, Error *error) {
    char *temp_path = make_temp_path(file);
    arena_own_temp_file(file->arena, temp_path);
    if (create_link(file, temp_path)) {
        file->temp_path = temp_path;
        return true;
    }
    AtomicFile original = *file;
    return copy_file(&original, true, file, error);
}

bool atomic_file_stage(AtomicFile *file, Error *error) {
    return (file->temp_path || assign_temp_path(file, error)) && atomic_file_sync(file, error);
}

bool atomic_file_publish(AtomicFile *file, const char *path, Error *error) {
    if (!file->temp_path && create_link(file, path)) return true;
    // After a power failure, the path must not have lost both its old and its new contents.
    TRY(atomic_file_sync(file, error) && (file->temp_path || assign_temp_path(file, error)));
    if (rename(file->temp_path, path)) return report_errno(error);
    file->temp_path = nullptr;
    return true;
}
