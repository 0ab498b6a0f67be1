#include "base/hash_map.h"
#include "formats/archive/gzip.h"
#include "formats/archive/lazy_archive.h"
#include "formats/graphengine/ge_dump.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

constexpr size_t BLOCK_SIZE = 256 << 10;

typedef struct {
    InputStream contents; // of the current member
    struct archive *archive;
    InputStream *decompressed; // the archive, without its gzip layer if it has one
    char *block;
    int64_t packed_size, unpacked_size;
    bool is_too_large, has_keys;
} Unpacker;

// Counts the bytes that are read from `inner`.
typedef struct {
    InputStream stream;
    InputStream *inner;
    int64_t *byte_count;
} CountingStream;

static size_t read_and_count_bytes(InputStream *stream, void *destination, size_t size) {
    CountingStream *counter = (CountingStream *)stream;
    size = counter->inner->read(counter->inner, destination, size);
    *counter->byte_count += (int64_t)size;
    stream->failure_reason = counter->inner->failure_reason;
    return size;
}

static la_ssize_t read_archive_block(struct archive *archive, void *context, const void **data) {
    Unpacker *unpacker = context;
    size_t size = stream_read_fully(unpacker->decompressed, unpacker->block, BLOCK_SIZE);
    *data = unpacker->block;
    if (!unpacker->decompressed->failure_reason) return (la_ssize_t)size;
    archive_set_error(archive, EIO, "%s", unpacker->decompressed->failure_reason);
    return -1;
}

static const char *get_failure_reason(const Unpacker *unpacker) {
    if (unpacker->decompressed->failure_reason) return unpacker->decompressed->failure_reason;
    const char *message = archive_error_string(unpacker->archive);
    return message ? message : "the archive is truncated";
}

static size_t read_member(InputStream *stream, void *destination, size_t size) {
    Unpacker *unpacker = (Unpacker *)stream;
    la_ssize_t read_size = archive_read_data(unpacker->archive, destination, size);
    unpacker->unpacked_size += MAX(read_size, 0);
    unpacker->is_too_large = unpacker->unpacked_size >
                             MIN(BUNDLE_LIMIT, BUNDLE_MAX_EXPANSION * (unpacker->packed_size + (16 << 10)));
    if (read_size < 0 || unpacker->is_too_large) stream->failure_reason = get_failure_reason(unpacker);
    return stream->failure_reason ? 0 : (size_t)read_size;
}

static void release_archive(void *archive) {
    archive_read_free(archive);
}

static bool visit_entry(Arena *arena, Unpacker *unpacker, struct archive_entry *entry,
                        ArchiveMemberReader *read, void *context, Error *error) {
    const char *path = archive_entry_pathname(entry);
    if (archive_entry_filetype(entry) == AE_IFDIR) return true;
    ArchiveMember member = {.name = path_normalize(arena, path ? path : ""), .contents = &unpacker->contents};
    if (unpacker->has_keys && path) member.name = arena_strdup(arena, path);
    if (!member.name)
        return fail(error, ERROR_INVALID, "the path \"%.200s\" leaves the bundle", path ? path : "");
    if (archive_entry_filetype(entry) != AE_IFREG || archive_entry_hardlink(entry))
        return fail(error, ERROR_INVALID,
                    "\"%.200s\" in the bundle is a link or a device; pack the file itself (tar -h)", path);
    if (read(context, &member, error)) return true;
    if (unpacker->is_too_large)
        return fail(error, ERROR_TOO_LARGE,
                    "the bundle unpacks to more than the limit of %d GiB, or of %d times its size",
                    (int)(BUNDLE_LIMIT >> 30), BUNDLE_MAX_EXPANSION);
    return fail_with_context(error, "\"%.200s\" in the bundle", member.name);
}

static locale_t utf8_locale;

static void load_utf8_locale() {
    utf8_locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
}

locale_t bundle_use_utf8_locale() {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_utf8_locale);
    return uselocale(utf8_locale);
}

static int read_next_header(struct archive *archive, struct archive_entry **entry) {
    locale_t previous_locale = bundle_use_utf8_locale();
    int status = archive_read_next_header(archive, entry);
    uselocale(previous_locale);
    return status;
}

static bool visit_members(Arena *arena, InputStream *archive, bool has_keys, ArchiveMemberReader *read,
                          void *context, Error *error) {
    Unpacker *unpacker = NEW(arena, Unpacker);
    *unpacker = (Unpacker){.contents = {.read = read_member, .size = -1, .failure_reason = nullptr},
                           .block = arena_alloc_raw(arena, BLOCK_SIZE),
                           .has_keys = has_keys};
    Bytes magic;
    CountingStream packed = {.stream = {.read = read_and_count_bytes, .size = -1},
                             .inner = stream_peek(arena, archive, 2, &magic),
                             .byte_count = &unpacker->packed_size};
    // libarchive's own gzip filter does not verify the CRC.
    bool is_gzip = gzip_has_magic(magic);
    unpacker->decompressed = is_gzip ? gzip_open(arena, &packed.stream) : &packed.stream;
    unpacker->archive = arena_defer(arena, release_archive, archive_read_new());
    archive_read_support_format_tar(unpacker->archive);
    archive_read_support_format_zip_streamable(unpacker->archive);
    int status = archive_read_open(unpacker->archive, unpacker, nullptr, read_archive_block, nullptr);
    struct archive_entry *entry;
    for (int count = 0; status >= ARCHIVE_WARN; count++) {
        cancellation_check();
        status = read_next_header(unpacker->archive, &entry);
        if (status == ARCHIVE_EOF)
            return !is_gzip || gzip_verify_remainder(unpacker->decompressed, error) ||
                   fail_with_context(error, "the bundle cannot be read");
        if (count == BUNDLE_MAX_FILES)
            return fail(error, ERROR_TOO_LARGE, "the bundle has more than the limit of %d files",
                        BUNDLE_MAX_FILES);
        TRY(status < ARCHIVE_WARN || visit_entry(arena, unpacker, entry, read, context, error));
    }
    return fail(error, ERROR_INVALID, "the bundle cannot be read: %s", get_failure_reason(unpacker));
}

bool bundle_visit_members(Arena *arena, InputStream *archive, ArchiveMemberReader *read, void *context,
                          Error *error) {
    ArchiveMembers members;
    if (!bundle_get_packed_members(archive, &members))
        return visit_members(arena, archive, false, read, context, error);
    EACH (member, members)
        TRY(read(context, member, error) ||
            fail_with_context(error, "\"%.200s\" in the bundle", member->name));
    return true;
}

bool bundle_visit_keyed_members(Arena *arena, InputStream *archive, ArchiveMemberReader *read, void *context,
                                Error *error) {
    return visit_members(arena, archive, true, read, context, error);
}

typedef struct {
    ExternalFiles files;
    Arena *arena;
    int spool; // descriptor of the temporary file
    int64_t size;
    HashMap spans; // by member name: the FileSpan in `spool`
    Locations models, stages;
    const char *model_directory; // the model's directory, with a trailing slash
} Bundle;

const char *path_get_basename(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool spool_member(void *context, const ArchiveMember *member, Error *error) {
    Bundle *bundle = context;
    FileSpan *span = NEW(bundle->arena, FileSpan);
    *span = (FileSpan){.descriptor = bundle->spool, .offset = bundle->size, .size = 0};
    TRY(stream_copy_to_file(member->contents, bundle->spool, &span->size, error));
    bundle->size += span->size;
    HashMapEntry *entry = hash_map_get_or_add(&bundle->spans, bytes_from_string(member->name));
    // macOS adds an AppleDouble file, prefixed "._", for each file.
    const char *name = member->name;
    bool is_model = (string_ends_with(name, ".onnx") || string_ends_with(name, ".om") ||
                     string_ends_with(name, ".air")) &&
                    !bytes_start_with(bytes_from_string(path_get_basename(name)), "._");
    if (is_model && !entry->value) PUSH(bundle->arena, bundle->models, name);
    if (ge_is_stage(name) && !entry->value) PUSH(bundle->arena, bundle->stages, name);
    entry->value = span;
    return true;
}

static bool find_bundle_file(ExternalFiles *files, const char *location, FileSpan *span, Error *error) {
    Bundle *bundle = (Bundle *)files;
    const FileSpan *found = hash_map_get(
        &bundle->spans,
        bytes_from_string(arena_printf(bundle->arena, "%s%s", bundle->model_directory, location)));
    if (found) *span = *found;
    return found ||
           fail(error, ERROR_INVALID, "the external data \"%.200s\" is missing from the bundle", location);
}

static InputStream *open_member_stream(const Bundle *bundle, const char *name) {
    const FileSpan *span = hash_map_get(&bundle->spans, bytes_from_string(name));
    return stream_from_file(bundle->arena, span->descriptor, span->offset, span->size);
}

bool bundle_open(Arena *arena, InputStream *archive, const char *spool_directory, BundleContents *contents,
                 Error *error) {
    Bundle *bundle = NEW(arena, Bundle);
    char *path = arena_printf(arena, "%s/.passbook-upload-XXXXXX", spool_directory);
    *bundle = (Bundle){.files = {.find = find_bundle_file},
                       .arena = arena,
                       .spool = arena_own_file(arena, mkostemp(path, O_CLOEXEC)),
                       .spans = hash_map_new(arena)};
    if (bundle->spool < 0)
        return fail(error, ERROR_INTERNAL, "cannot create a temporary file to unpack the bundle: %s",
                    strerror(errno));
    unlink(path);
    TRY(bundle_visit_members(arena, archive, spool_member, bundle, error));
    *contents = (BundleContents){.files = &bundle->files};
    EACH (stage, bundle->stages)
        PUSH(arena, contents->stages,
             (ArchiveMember){.name = *stage, .contents = open_member_stream(bundle, *stage)});
    if (bundle->stages.count) return true;
    if (bundle->models.count != 1)
        return fail(error, ERROR_INVALID,
                    "expected ge_proto_*.txt files or exactly one .onnx file (or .om, or .air), but "
                    "the bundle has %zu model files",
                    bundle->models.count);
    const char *name = bundle->models.items[0];
    bundle->model_directory = arena_copy(arena, name, (size_t)(path_get_basename(name) - name));
    contents->model = open_member_stream(bundle, name);
    return true;
}
