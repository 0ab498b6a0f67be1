#include "codec/json/decode_graph.h"
#include "formats/json/json_graph.h"
#include "formats/json/json_stream.h"
#include "formats/link.h"

static bool read_root_node(void *context, const json_t *item, size_t index) {
    GraphDecoder *decoder = context;
    arena_clear(decoder->json.scratch);
    return graph_decoder_read_node(decoder, item, index, decoder->json.graph->root);
}

static bool read_function(GraphDecoder *decoder, const json_t *object, size_t index) {
    Graph *graph = decoder->json.graph;
    ScopeInfo *info = NEW(graph->arena, ScopeInfo);
    info->position = (int64_t)index + 1;
    TRY(json_check_keys(object, STRINGS(BODY_KEYS), decoder->json.error) &&
        json_require_field(object, "name", decoder->json.error));
    return graph_decoder_read_scope(decoder, object, scope_create(graph, 0, nullptr, info));
}

// A top-level scope without "opsets" imports the default domain at `opset`, and version 1 of every other
// domain that it uses.
static void import_used_domains(Graph *graph, int64_t opset, Arena *scratch) {
    bool *has_implicit_opsets = NEW_ARRAY(scratch, bool, graph->scopes.count);
    EACH (scope, graph->scopes) {
        if (!*scope || (*scope)->owner || (*scope)->info->opsets.count) continue;
        has_implicit_opsets[(*scope)->id] = true;
        scope_import_domain(*scope, "", *scope == graph->root ? opset : scope_get_opset(graph->root, ""));
    }
    EACH (node, graph->nodes) {
        if (!*node || !*(*node)->op->domain) continue;
        if (has_implicit_opsets[scope_get_top_level((*node)->scope)->id])
            scope_import_domain((*node)->scope, (*node)->op->domain, 1);
        if (has_implicit_opsets[graph->root->id]) scope_import_domain(graph->root, (*node)->op->domain, 1);
    }
}

static int64_t get_default_ir_version(int64_t opset) {
    if (opset <= 22) return 10;
    return MIN(opset - 12, 13);
}

bool json_graph_read(Graph *graph, InputStream *stream, Arena *scratch, Error *error) {
    GraphDecoder decoder = graph_decoder_new(graph, scratch, error);
    ScopeInfo *info = NEW(graph->arena, ScopeInfo);
    Scope *root = scope_create(graph, 0, nullptr, info);
    Bytes text;
    json_t *object, *functions = nullptr, *function;
    int64_t opset = DEFAULT_OPSET;
    size_t i;
    TRY(stream_read_all(scratch, stream, JSON_GRAPH_MAX_SIZE, "the JSON graph", &text, error));
    TRY(json_stream_read_object(scratch, text, "nodes", read_root_node, &decoder, &object, error));
    TRY(json_check_keys(object, STRINGS(BODY_KEYS, "opset", "functions"), error) &&
        graph_decoder_read_scope(&decoder, object, root));
    TRY(json_read_integer_field(object, "opset", &opset, error) &&
        json_read_array_field(object, "functions", &functions, error));
    if (opset < 1)
        return fail(error, ERROR_INVALID, "\"opset\" must be positive, not %lld", (long long)opset);
    if (json_get_field(object, "opset") && info->opsets.count)
        return fail(error, ERROR_INVALID, "\"opset\" and \"opsets\" are mutually exclusive");
    if (!info->ir_version)
        info->ir_version = get_default_ir_version(info->opsets.count ? scope_get_opset(root, "") : opset);
    json_array_foreach(functions, i, function)
        TRY(read_function(&decoder, function, i) || fail_with_context(error, "functions[%zu]", i));
    import_used_domains(graph, opset, scratch);
    return graph_link(graph, scratch, error);
}
