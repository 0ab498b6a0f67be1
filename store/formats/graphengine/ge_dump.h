// Finds and orders the files of a GraphEngine dump: a directory with one file per graph and compiler stage,
// both of which are encoded in the file name.
#pragma once

#include "formats/archive/bundle.h"
#include "formats/onnx/onnx.h"

// Appends the relative paths of the stage files in and below `directory`. Fails if there are none.
[[nodiscard]] bool ge_dump_list_files(Arena *arena, const char *directory, Locations *paths, Error *error);

// One graph after one compiler stage.
typedef struct {
    ArchiveMember file;            // the path and contents
    const char *name;              // such as "PreRunBegin"
    int64_t number;                // the sequence number in the file name
    const char *directory, *graph; // as in "pid_12_deviceid_0" and "graph_3"; either may be empty
} GeStage;

// The stages of one graph, in order.
typedef struct {
    const char *label;   // distinguishes the graphs of a dump; empty if there is only one
    VEC(GeStage) stages; // in order of sequence number
} GeHistory;
typedef VEC(GeHistory) GeHistories;

// Returns whether the file name of `path` matches ge_proto_*.txt.
bool ge_is_stage(const char *path);
// Groups `files`, which must not be empty, by directory and graph. Fails on a malformed file name.
[[nodiscard]] bool ge_dump_group_stages(Arena *arena, ArchiveMembers files, GeHistories *histories,
                                        Error *error);
