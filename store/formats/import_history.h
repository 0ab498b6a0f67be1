// Imports the history that a submitted file carries, independently of its format: the origins that its nodes
// declare, and archives that contain several versions of one or more graphs.
//
// If import_graph sets ImportOptions.history_files, pass them to import_list_histories, and then call
// import_read_history for each result. GraphEngine's is the only format with either feature.
#pragma once

#include "formats/archive/bundle.h"
#include "ir/delta.h"
#include "ir/matching/assign_ids.h"

// The versions of one graph in an archive, before they are read.
typedef struct {
    const char *label;       // distinguishes the graph from the archive's others; empty if there are none
    const void *format_data; // private to the importer
} ImportHistory;
typedef VEC(ImportHistory) ImportHistories;

// One version of a history.
typedef struct {
    const char *stage_name; // the compiler stage that produced the version
    const char *file_name;  // the archive member from which it was read
    Delta delta;            // from the previous version, with the declared origins
    size_t node_count;      // after the delta
    double duration_ms;     // of reading the version
} ImportedVersion;
typedef VEC(ImportedVersion) ImportedVersions;

// Groups `files`, which must not be empty, by graph. The histories are allocated in `arena`.
[[nodiscard]] bool import_list_histories(Arena *arena, ArchiveMembers files, ImportHistories *histories,
                                         Error *error);
// Reads the versions of `history` in order, and fills the empty `graph` with the last one. The first is
// matched to `base`, which may be nullptr, and new nodes and scopes are numbered from `free_ids`. The deltas
// are allocated in the arena of `graph`, and `*versions` in `arena`.
[[nodiscard]] bool import_read_history(Arena *arena, const ImportHistory *history, Graph *base,
                                       FreeIds free_ids, Graph *graph, ImportedVersions *versions,
                                       Error *error);
// Adds to `delta` the origins that its nodes declare, such as the operators that another compiler fused into
// them. `base` is the graph from which `delta` starts.
void import_add_declared_origins(Arena *arena, Delta *delta, const Graph *base);
