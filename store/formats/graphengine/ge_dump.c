#include "formats/graphengine/ge_dump.h"

#include <ctype.h>
#include <fts.h>
#include <stdlib.h>

#define PREFIX "ge_proto_"
#define SUFFIX ".txt"
constexpr char DIGITS[] = "0123456789";

bool ge_is_stage(const char *path) {
    return bytes_start_with(bytes_from_string(path_get_basename(path)), PREFIX) &&
           string_ends_with(path, SUFFIX);
}

static void close_traversal(void *traversal) {
    fts_close(traversal);
}

bool ge_dump_list_files(Arena *arena, const char *directory, Locations *paths, Error *error) {
    char *roots[] = {arena_printf(arena, "%s/.", directory), nullptr};
    FTS *traversal =
        arena_defer(arena, close_traversal, fts_open(roots, FTS_PHYSICAL | FTS_NOCHDIR, nullptr));
    for (const FTSENT *entry; (entry = fts_read(traversal));) {
        if (entry->fts_info == FTS_DNR || entry->fts_info == FTS_ERR)
            return fail(error, ERROR_INVALID, "cannot read %s: %s", entry->fts_path,
                        strerror(entry->fts_errno));
        if (ge_is_stage(entry->fts_name))
            PUSH(arena, *paths, arena_strdup(arena, entry->fts_path + strlen(*roots) + 1));
    }
    return paths->count ||
           fail(error, ERROR_INVALID,
                "directory %s has no " PREFIX "*.txt files; specify the path of a model file", directory);
}

static const char *skip_prefix(const char *string, const char *prefix) {
    return bytes_start_with(bytes_from_string(string), prefix) ? string + strlen(prefix) : string;
}

// Parses a file name of the form ge_proto_<number>_[aclop_][graph_<id>_]<Stage>.txt.
static bool parse_stage_name(Arena *arena, GeStage *stage) {
    const char *path = stage->file.name, *base = path_get_basename(path), *number = skip_prefix(base, PREFIX),
               *graph = number + strspn(number, DIGITS);
    MATCH(graph > number && *graph == '_' && bytes_are_valid_utf8(bytes_from_string(path)));
    graph++;
    const char *name = skip_prefix(graph, "aclop_"), *id = skip_prefix(name, "graph_"),
               *id_end = id + strspn(id, DIGITS);
    if (id > name && id_end > id && *id_end == '_') name = id_end + 1;
    stage->number = strtoll(number, nullptr, 10);
    stage->directory = arena_copy(arena, path, (size_t)(base - path));
    stage->graph = arena_copy(arena, graph, (size_t)MAX(name - graph - 1, 0));
    stage->name = arena_copy(arena, name, strlen(name) - strlen(SUFFIX));
    return *stage->name;
}

static int compare_stage_graphs(const GeStage *a, const GeStage *b) {
    return string_equal(a->directory, b->directory) ? strverscmp(a->graph, b->graph)
                                                    : strverscmp(a->directory, b->directory);
}

static int compare_stages(const void *left, const void *right) {
    const GeStage *a = left, *b = right;
    if (compare_stage_graphs(a, b)) return compare_stage_graphs(a, b);
    return a->number != b->number ? COMPARE(a->number, b->number) : strcmp(a->file.name, b->file.name);
}

// Returns the length of the directory prefix that all stages share.
static size_t get_common_directory_length(const GeStage *stages, size_t count) {
    size_t size = strlen(stages->directory);
    for (size_t i = 1; i < count; i++)
        while (size && (stages->directory[size - 1] != '/' ||
                        strncmp(stages->directory, stages[i].directory, size) != 0))
            size--;
    return size;
}

// The label includes the directory, since each process has its own and numbers its graphs from 0.
static const char *make_history_label(Arena *arena, const GeStage *stage, size_t prefix_length) {
    char *label =
        arena_printf(arena, "%s%s", stage->directory + prefix_length, *stage->graph ? stage->graph : "graph");
    for (char *cursor = label; *cursor; cursor++)
        if (!isalnum((unsigned char)*cursor) && !strchr("_.-", *cursor)) *cursor = *cursor == '/' ? '.' : '_';
    return label;
}

bool ge_dump_group_stages(Arena *arena, ArchiveMembers files, GeHistories *histories, Error *error) {
    GeStage *stages = NEW_ARRAY(arena, GeStage, files.count);
    for (size_t i = 0; i < files.count; i++) {
        stages[i].file = files.items[i];
        if (!parse_stage_name(arena, &stages[i]))
            return fail(error, ERROR_INVALID,
                        "%.300s: a stage's name must be UTF-8 and have the form " PREFIX
                        "00001_graph_0_Build" SUFFIX,
                        files.items[i].name);
    }
    qsort(stages, files.count, sizeof *stages, compare_stages);
    size_t prefix_length = get_common_directory_length(stages, files.count);
    *histories = (GeHistories){};
    for (size_t i = 0; i < files.count; i++) {
        if (!i || compare_stage_graphs(&stages[i - 1], &stages[i]))
            PUSH(arena, *histories,
                 (GeHistory){.label = make_history_label(arena, &stages[i], prefix_length),
                             .stages = {.items = &stages[i]}});
        LAST(*histories).stages.count++;
    }
    if (histories->count == 1) histories->items->label = "";
    return true;
}
