// Reads and writes bundles: tar or zip archives with a model and its external data, or with a GraphEngine
// dump.
#pragma once

#include "base/vec.h"
#include "formats/onnx/external_files.h"

#include <locale.h>

// Limits on the unpacked size in bytes, the file count and the ratio of unpacked to packed size.
constexpr int64_t BUNDLE_LIMIT = INT64_C(64) << 30;
constexpr int BUNDLE_MAX_FILES = 100000;
constexpr int BUNDLE_MAX_EXPANSION = 1000;

// One regular file of an archive.
typedef struct {
    const char *name;      // the relative path
    InputStream *contents; // bundle_pack() requires a known size
} ArchiveMember;
typedef VEC(ArchiveMember) ArchiveMembers;

// Returns a stream that generates a tar of `members` on demand. The output is deterministic.
InputStream *bundle_pack(Arena *arena, ArchiveMembers members);
// Like bundle_pack(), for an uncompressed zip.
InputStream *bundle_pack_zip(Arena *arena, ArchiveMembers members);

// Sets `*members` if `stream` comes from bundle_pack() and has not been read, so that they need no unpacking.
bool bundle_get_packed_members(InputStream *stream, ArchiveMembers *members);

// Receives one regular file. Its name is normalized, and its stream may have an unknown size.
typedef bool ArchiveMemberReader(void *context, const ArchiveMember *member, Error *error);
// Calls `read` for each regular file of a tar, gzipped tar or zip. Fails on links, devices and paths outside
// the archive.
[[nodiscard]] bool bundle_visit_members(Arena *arena, InputStream *archive, ArchiveMemberReader *read,
                                        void *context, Error *error);
// Like bundle_visit_members(), for names that are keys and not paths: they are not normalized or checked.
[[nodiscard]] bool bundle_visit_keyed_members(Arena *arena, InputStream *archive, ArchiveMemberReader *read,
                                              void *context, Error *error);
// Makes this thread's locale UTF-8, and returns the previous one for uselocale(). libarchive converts a zip's
// names from and to that locale, and in "C" cannot convert any that is not ASCII.
locale_t bundle_use_utf8_locale();

// Returns the last component of `path`.
const char *path_get_basename(const char *path);

// Either one model with its external files, or the stages of a GraphEngine dump.
typedef struct {
    InputStream *model;    // nullptr for a dump
    ExternalFiles *files;  // resolves locations relative to the model's directory
    ArchiveMembers stages; // empty unless the bundle is a dump
} BundleContents;

// Unpacks `archive` into an unlinked temporary file in `spool_directory`, which `arena` owns.
[[nodiscard]] bool bundle_open(Arena *arena, InputStream *archive, const char *spool_directory,
                               BundleContents *contents, Error *error);
