#include "formats/import_history.h"

#include "base/clock.h"
#include "formats/graphengine/ge_dump.h"
#include "formats/graphengine/ge_read.h"
#include "formats/graphengine/ge_stages.h"

bool import_list_histories(Arena *arena, ArchiveMembers files, ImportHistories *histories, Error *error) {
    GeHistories dumped_graphs;
    TRY(ge_dump_group_stages(arena, files, &dumped_graphs, error));
    *histories = (ImportHistories){};
    EACH (dumped, dumped_graphs)
        PUSH(arena, *histories, (ImportHistory){.label = dumped->label, .format_data = dumped});
    return true;
}

bool import_read_history(Arena *arena, const ImportHistory *history, Graph *base, FreeIds free_ids,
                         Graph *graph, ImportedVersions *versions, Error *error) {
    const GeHistory *dumped = history->format_data;
    Arena *scratch = arena_new_child(arena);
    GeStages *reader = ge_stages_new(scratch, graph, base, free_ids, error);
    *versions = (ImportedVersions){};
    EACH (stage, dumped->stages) {
        double started_ms = clock_get_ms();
        ImportedVersion version = {.stage_name = stage->name, .file_name = stage->file.name};
        TRY(ge_stages_read(reader, stage->file.contents, stage == &LAST(dumped->stages), &version.delta) ||
            fail_with_context(error, "%.300s", stage->file.name));
        version.node_count = reader->previous->node_count;
        version.duration_ms = clock_get_ms() - started_ms;
        PUSH(arena, *versions, version);
    }
    arena_clear(scratch);
    return true;
}

void import_add_declared_origins(Arena *arena, Delta *delta, const Graph *base) {
    ge_add_origins(arena, delta, base);
}
