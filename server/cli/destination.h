// The target of -o: call destination_init(), then destination_write_file() or destination_write_bundle(). At
// every instant the target is a complete model, the old one or the new one, and no file that another model
// uses is modified.
#pragma once

#include "base/stream.h"
#include "base/vec.h"

#include <sys/stat.h>

// Identifies a file, whichever path or link leads to it.
typedef struct {
    dev_t device; // st_dev
    ino_t inode;  // st_ino
} FileId;
typedef VEC(FileId) FileIds;

// The files from which a model was read.
typedef struct {
    const char *path;   // of the model; nullptr if there is no input file
    FileIds data_files; // its external data
} InputFiles;

typedef struct {
    Arena *arena;            // owns the paths and the open files
    const char *path;        // as given; nullptr for standard output
    bool is_stream;          // standard output, a device or a pipe: written in place, with no data file
    const char *directory;   // contains `path`; unset for a stream, as are the following fields
    const char *name;        // the last component of `path`
    const InputFiles *input; // may be filled in after destination_init
    FileIds protected_files; // the external data of other models in `directory`, once `is_scanned`
    bool is_scanned;         // `directory` has been searched for other models
    bool is_unlistable;      // that search failed, so any file may be another model's
} Destination;

// Whether both paths exist and lead to one file.
bool destination_is_same_file(const char *path, const char *other_path);
// Classifies `path`, which is nullptr or "-" for standard output. Fails if it cannot be written. Writes
// nothing.
[[nodiscard]] bool destination_init(Arena *arena, const char *path, const InputFiles *input,
                                    Destination *destination, Error *error);
// Fails if the destination is the external data of the input or of a model in its directory.
[[nodiscard]] bool destination_check_unreferenced(Destination *destination, Error *error);
// Returns the STEM for which "STEM.data" is unused, or used only by the model that is being replaced: the
// destination's name if possible, else "NAME.1", "NAME.2" and so on.
const char *destination_choose_data_stem(Destination *destination);
// Writes a single file.
[[nodiscard]] bool destination_write_file(Destination *destination, InputStream *contents, Error *error);
// Writes a tar whose members are `stem`, the model, and optionally "`stem`.data".
[[nodiscard]] bool destination_write_bundle(Destination *destination, InputStream *bundle, const char *stem,
                                            Error *error);
