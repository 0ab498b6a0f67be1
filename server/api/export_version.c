// The handler of `export`.
#include "formats/export.h"

#include "api/preconditions.h"
#include "api/routes.h"
#include "backend/codegen/codegen.h"
#include "ir/plan/plan.h"
#include "transforms/partition/parts.h"
#include "transforms/ranks/ranks.h"

#include <inttypes.h>

static constexpr size_t MAX_FILE_NAME_LENGTH = 240;

// Sets `*version` to the last earlier version that is a compute graph, or to 0. A version that has the same
// Main node is an execution graph too, and is not loaded.
static bool find_compute_version(HandlerContext *handler, const GraphHead *head, const Node *main_node,
                                 int64_t *version) {
    Graph *owner_graph = graph_new(handler->arena, nullptr);
    for (uint32_t main_id = main_node->id; main_id && --*version;) {
        NodeRecord *record;
        Lease *lease;
        TRY(db_read_node(handler->session, head, *version, main_id, owner_graph, &record, handler->error));
        if (record && record->op->opcode == PB_Main) continue;
        TRY(lease_acquire_version(handler->session, head, *version, &lease, handler->error));
        main_node = plan_find_main(lease->graph);
        main_id = main_node ? main_node->id : 0;
        lease_release(lease);
    }
    return true;
}

static bool reject_onnx_export(HandlerContext *handler, const GraphHead *head, const Node *main_node,
                               int64_t version) {
    int64_t last = version;
    TRY(find_compute_version(handler, head, main_node, &last));
    const char *hint =
        last ? arena_printf(handler->arena, "the last version that can be exported is %" PRId64, last)
             : "no earlier version can be exported either";
    return fail(handler->error, ERROR_UNPROCESSABLE,
                "version %" PRId64
                " is an execution graph, which exports as \"plan\" or \"trace\" but not as ONNX; %s",
                version, hint);
}

bool api_handle_export(HandlerContext *handler) {
    GraphHead head;
    int64_t version;
    Lease *lease;
    Export export;
    const char *file_name = handler_get_query_string(handler, "file", EXPORT_DEFAULT_FILE_NAME);
    if (strpbrk(file_name, "/\\") || !path_normalize(handler->arena, file_name) ||
        strlen(file_name) > MAX_FILE_NAME_LENGTH || !bytes_are_valid_utf8(bytes_from_string(file_name)))
        return fail(
            handler->error, ERROR_INVALID,
            "\"file\" must be a UTF-8 file name of at most %zu bytes without a directory, not \"%.200s\"",
            MAX_FILE_NAME_LENGTH, file_name);
    TRY(handler_find_graph(handler, handler->name, &head) &&
        handler_read_query_version(handler, &head, "version", head.version, &version));
    TRY(lease_acquire_version(handler->session, &head, version, &lease, handler->error));
    ExportOptions options = {.format = handler_get_query_string(handler, "format", "onnx"),
                             .file_name = file_name};
    const Node *main_node = export_format_is_onnx(options.format) ? plan_find_main(lease->graph) : nullptr;
    if (main_node) return reject_onnx_export(handler, &head, main_node, version);
    if (string_equal(options.format, "parts")) {
        lease->version = 0; // splitting modifies the graph in memory
        TRY(partition_split_into_parts(lease->graph, handler->arena, &options.parts, handler->error));
    }
    if (string_equal(options.format, "ranks"))
        TRY(ranks_open_source(lease->graph, handler->arena, &options.ranks, handler->error));
    if (string_equal(options.format, "c"))
        options.compiled = codegen_generate_source(lease->graph, handler->arena);
    TRY(export_graph(lease->graph, options, handler->arena, &export, handler->error));
    TRY(preconditions_check_read(
        handler, arena_printf(handler->arena, "\"%s\"", digest_to_hex(&export.digest).string)));
    handler_add_header(
        handler, "Content-Disposition",
        arena_printf(handler->arena, "attachment; filename=\"%s.%s\"", handler->name, export.extension));
    handler->response->media_type = export.media_type;
    handler->response->body = export.contents;
    return true;
}
