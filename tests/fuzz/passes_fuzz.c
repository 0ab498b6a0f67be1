// Fuzzes the compiler: imports a model in any format, runs the passes that the first line lists, and exports
// the result. It needs no database, so it is the faster target. If the first line is "npz", the body is an
// archive of inputs instead.
#include "analysis/analysis.h"
#include "base/json_read.h"
#include "formats/archive/npz.h"
#include "formats/export.h"
#include "formats/import.h"
#include "fuzz.h"
#include "manager/runner.h"
#include "passes/builtin.h"

#include <stdio.h>

static bool read_model(Arena *arena, InputStream *stream, Graph **graph, Error *error) {
    *graph = graph_new(arena_new_child(arena), nullptr);
    TRY(import_graph(*graph, (ImportOptions){.stream = stream, .files = nullptr, .spool_directory = P_tmpdir},
                     arena, error));
    analysis_infer_missing_output_types(*graph, arena);
    return true;
}

static void export_all_formats(Arena *arena, Graph *graph) {
    for (const char *const *format = STRINGS("json", "onnx", "text", "dot"); *format; format++) {
        Export export;
        Error error = {};
        Graph *reimported;
        if (!export_graph(graph, (ExportOptions){.format = *format, .file_name = "model.onnx"}, arena,
                          &export, &error))
            fuzz_abort_if_bug(error.kind == ERROR_INTERNAL, error.message);
        else if (string_equal(*format, "json") && !read_model(arena, export.contents, &reimported, &error))
            fuzz_abort_if_bug(error.kind != ERROR_TOO_LARGE, error.message);
    }
}

static bool reject_sql(const SqlSelector *self, const json_t *request, json_t **rows, Error *error) {
    (void)self, (void)request, (void)rows;
    return fail(error, ERROR_INVALID, "the fuzz target has no database for a SQL selection");
}

// `edit` and `rewrite` apply the user's changes, which may be invalid. Any other pass whose result fails
// verification has a bug.
static bool run_step(Arena *arena, Graph *graph, const PassStep *step, Error *error) {
    PassResult result;
    if (runner_run_step(graph, step, &(SqlSelector){reject_sql}, arena, &result, error)) return true;
    const char *name = step->pass->name,
               *verifier_prefix = arena_printf(arena, "pass \"%s\": the result is not", name);
    fuzz_abort_if_bug(!string_equal(name, "edit") && !string_equal(name, "rewrite") &&
                          bytes_start_with(bytes_from_string(error->message), verifier_prefix),
                      error->message);
    return false;
}

bool fuzz_run_input(Arena *arena, const char *line, Bytes body, Error *error) {
    json_t *passes, *request;
    Graph *graph;
    size_t i;
    if (string_equal(line, "npz")) return npz_read(arena, body, 16 << 20, &request, error);
    TRY(json_parse(arena, bytes_from_string(line), &passes, error) &&
        read_model(arena, stream_from_bytes(arena, body), &graph, error));
    json_array_foreach(passes, i, request) {
        PassStep step;
        TRY(registry_parse_step(&builtin_passes, arena, request, &step, error) &&
            run_step(arena, graph, &step, error));
    }
    export_all_formats(arena, graph);
    return true;
}
