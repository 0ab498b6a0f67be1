#include "formats/export.h"

#include "base/json_write.h"
#include "base/suggest.h"
#include "formats/archive/bundle.h"
#include "formats/json/json_graph.h"
#include "formats/onnx/onnx.h"
#include "formats/plan/plan_export.h"
#include "formats/text/dot.h"
#include "formats/text/text.h"
#include "ir/order.h"
#include "ir/plan/plan.h"

// A rank or a compiled model with more bytes of weights gets a data file, which a runtime maps instead of
// copying.
constexpr int64_t MAX_EMBEDDED_WEIGHT_BYTES = 256 << 20;
constexpr int EXPORT_ID_LENGTH = 32;

typedef struct {
    Graph *graph;
    const char *file_name;
    Weights *weights; // reads the payloads of the files
    Parts parts;
    RankSource *ranks;
    CompiledKernels *compiled;
    Arena *arena;
    ArchiveMembers members;
    Hasher hasher;
} Exporter;

static Rope *create_rope(const Exporter *exporter) {
    return rope_new(exporter->arena, exporter->weights);
}

static void add_file(Exporter *exporter, const char *name, const Rope *contents) {
    Digest digest = rope_compute_digest(contents);
    hasher_update(&exporter->hasher, &digest, sizeof digest);
    PUSH(exporter->arena, exporter->members,
         (ArchiveMember){.name = name, .contents = rope_open_stream(contents)});
}

static void prepend_file(Exporter *exporter, const char *name, const Rope *contents) {
    add_file(exporter, name, contents);
    ArchiveMember *members = exporter->members.items, last = LAST(exporter->members);
    memmove(members + 1, members, (exporter->members.count - 1) * sizeof *members);
    members[0] = last;
}

static bool add_model(Exporter *exporter, const char *name, const Part *part, bool has_data_file,
                      Error *error) {
    OnnxOutput output = {.model = create_rope(exporter),
                         .data = has_data_file ? create_rope(exporter) : nullptr,
                         .location = arena_printf(exporter->arena, "%s.data", name),
                         .part = part,
                         .compiled = exporter->compiled};
    TRY(onnx_write_model(exporter->graph, &output, error));
    add_file(exporter, name, output.model);
    if (has_data_file && rope_get_size(output.data)) add_file(exporter, output.location, output.data);
    return true;
}

static bool export_onnx(Exporter *exporter, Error *error) {
    return add_model(exporter, exporter->file_name, nullptr, false, error);
}

static bool export_bundle(Exporter *exporter, Error *error) {
    return add_model(exporter, exporter->file_name, nullptr, true, error);
}

static bool export_parts(Exporter *exporter, Error *error) {
    Rope *manifest = create_rope(exporter);
    Buffer *out = manifest->buffer;
    json_write_open(out, '{');
    json_write_open_field(out, "parts", '[');
    EACH (part, exporter->parts) {
        const char *name = arena_printf(exporter->arena, "part_%03td.onnx", part - exporter->parts.items);
        // Only a part that is too large for one file gets a data file.
        TRY(add_model(exporter, name, part, false, error) || add_model(exporter, name, part, true, error));
        json_write_newline(out, 1);
        json_write_open(out, '{');
        json_write_string_field(out, "file", name);
        json_write_bool_field(out, "supported", part->is_supported);
        json_write_open_field(out, "inputs", '[');
        EACH (node, part->nodes)
            if (node_get_opcode(*node) == OP_Data) json_write_string(out, (*node)->outputs->name->string);
        EACH (input, part->inputs) json_write_string(out, (*input)->name->string);
        json_write_close(out, ']');
        json_write_open_field(out, "outputs", '[');
        EACH (output, part->outputs) json_write_string(out, (*output)->name->string);
        json_write_close(out, ']');
        json_write_close(out, '}');
    }
    json_write_close(out, ']');
    json_write_close(out, '}');
    buffer_append_char(out, '\n');
    add_file(exporter, "manifest.json", manifest);
    return true;
}

static int64_t count_weight_bytes(const Graph *graph) {
    int64_t bytes = 0;
    EACH (node, graph->nodes) bytes += *node ? attrs_count_payload_bytes((*node)->attrs) : 0;
    return bytes;
}

static void write_rank_entry(Buffer *out, const Rank *rank, const char *file_name, Arena *scratch) {
    json_write_newline(out, 1);
    json_write_open(out, '{');
    json_write_string_field(out, "file", file_name);
    json_write_open_field(out, "inputs", '[');
    Nodes inputs = scope_list_inputs(rank->graph->root, scratch);
    EACH (input, inputs) json_write_string(out, (*input)->outputs->name->string);
    json_write_close(out, ']');
    json_write_open_field(out, "outputs", '[');
    const Node *output = rank->graph->root->output;
    for (uint32_t i = 0; i < output->operand_count; i++)
        json_write_string(out, node_get_operand(output, i)->name->string);
    json_write_close(out, ']');
    json_write_integer_field(out, "weight_bytes", count_weight_bytes(rank->graph));
    json_write_open_field(out, "slices", '{');
    EACH (slice, rank->slices) {
        json_write_open_field(out, slice->name, '{');
        json_write_integer_field(out, "axis", slice->axis);
        json_write_integer_field(out, "start", slice->start);
        json_write_integer_field(out, "stop", slice->stop);
        json_write_close(out, '}');
    }
    json_write_close(out, '}');
    json_write_close(out, '}');
}

// Hashes the JSON export, which has the marks too, and refers to the weights by their digests.
static const char *compute_export_id(const Exporter *exporter, Arena *scratch) {
    Rope *json = rope_new(scratch, exporter->weights);
    json_graph_write(exporter->graph, json);
    Digest digest = rope_compute_digest(json);
    return arena_printf(exporter->arena, "%.*s", EXPORT_ID_LENGTH, digest_to_hex(&digest).string);
}

static bool export_ranks(Exporter *exporter, Error *error) {
    RankSource *source = exporter->ranks;
    Arena *scratch = arena_new_child(exporter->arena);
    source->export_id = compute_export_id(exporter, scratch);
    exporter->weights = source->weights;
    Rope *manifest = create_rope(exporter);
    Buffer *out = manifest->buffer;
    json_write_open(out, '{');
    json_write_integer_field(out, "devices", (int64_t)source->rank_count);
    json_write_string_field(out, "kind", source->kind);
    json_write_string_field(out, "export_id", source->export_id);
    json_write_open_field(out, "ranks", '[');
    for (size_t index = 0; index < source->rank_count; index++) {
        Rank rank;
        arena_clear(scratch);
        TRY(source->build(source, index, scratch, &rank, error));
        const char *name = arena_printf(exporter->arena, "rank%zu.onnx", index);
        exporter->graph = rank.graph;
        TRY(add_model(exporter, name, nullptr, count_weight_bytes(rank.graph) > MAX_EMBEDDED_WEIGHT_BYTES,
                      error));
        write_rank_entry(out, &rank, name, scratch);
    }
    json_write_close(out, ']');
    json_write_close(out, '}');
    buffer_append_char(out, '\n');
    // The manifest goes first, so that a reader of the stream can choose the files that it needs.
    prepend_file(exporter, "manifest.json", manifest);
    return true;
}

static void write_compiled_manifest(const Exporter *exporter, Buffer *out, bool has_data_file) {
    HashMap operators = hash_map_new(exporter->arena);
    int64_t kernel_count = 0;
    json_write_open(out, '{');
    json_write_string_field(out, "library_id", exporter->compiled->library_id);
    json_write_bool_field(out, "has_data_file", has_data_file);
    json_write_open_field(out, "skipped", '[');
    EACH (item, *exporter->compiled) {
        if (item->operator_name) {
            hash_map_get_or_add(&operators, HASH_KEY(item->operator_name));
            kernel_count++;
        } else if (item->kernel) {
            json_write_open(out, '{');
            json_write_string_field(out, "node", node_get_label(item->kernel));
            json_write_string_field(out, "reason", item->failure_reason);
            json_write_close(out, '}');
        }
    }
    json_write_close(out, ']');
    json_write_integer_field(out, "kernels", kernel_count);
    json_write_integer_field(out, "distinct_kernels", (int64_t)operators.count);
    json_write_close(out, '}');
    buffer_append_char(out, '\n');
}

// The source precedes the model, so that a reader of the stream can compile it before it writes any file.
static bool export_compiled(Exporter *exporter, Error *error) {
    Rope *source = create_rope(exporter), *manifest = create_rope(exporter);
    TRY(add_model(exporter, EXPORT_DEFAULT_FILE_NAME, nullptr,
                  count_weight_bytes(exporter->graph) > MAX_EMBEDDED_WEIGHT_BYTES, error));
    write_compiled_manifest(exporter, manifest->buffer, exporter->members.count > 1);
    buffer_append(source->buffer, exporter->compiled->source.data, exporter->compiled->source.size);
    prepend_file(exporter, KERNEL_SOURCE_FILE_NAME, source);
    prepend_file(exporter, "manifest.json", manifest);
    return true;
}

static bool add_text_file(Exporter *exporter, bool (*write)(Graph *graph, Rope *out, Error *error),
                          Error *error) {
    Rope *rope = create_rope(exporter);
    TRY(write(exporter->graph, rope, error));
    add_file(exporter, "", rope);
    return true;
}

static bool export_plan(Exporter *exporter, Error *error) {
    return add_text_file(exporter, plan_export_tables, error) || fail_with_context(error, "format \"plan\"");
}

static bool export_trace(Exporter *exporter, Error *error) {
    return add_text_file(exporter, plan_export_trace, error) || fail_with_context(error, "format \"trace\"");
}

static const struct {
    const char *name, *media_type, *extension;
    void (*write_text)(Graph *graph, Rope *out); // for a format that is one file and cannot fail
    bool (*write_files)(Exporter *exporter, Error *error);
} formats[] = {
    {"onnx", "application/octet-stream", "onnx", nullptr, export_onnx},
    {"bundle", "application/x-tar", "tar", nullptr, export_bundle},
    {"parts", "application/x-tar", "tar", nullptr, export_parts},
    {"ranks", "application/x-tar", "tar", nullptr, export_ranks},
    {"c", "application/x-tar", "tar", nullptr, export_compiled},
    {"json", "application/json", "json", json_graph_write, nullptr},
    {"dot", "text/vnd.graphviz; charset=utf-8", "dot", dot_write_graph, nullptr},
    {"text", "text/plain; charset=utf-8", "txt", text_write_graph, nullptr},
    {"plan", "application/json", "plan.json", nullptr, export_plan},
    {"trace", "application/json", "trace.json", nullptr, export_trace},
};

bool export_format_is_onnx(const char *format) {
    return string_equal(format, "onnx") || string_equal(format, "bundle") || string_equal(format, "parts") ||
           string_equal(format, "ranks") || string_equal(format, "c");
}

static bool find_format(const char *format, size_t *index, Error *error) {
    const char *names[COUNT_OF(formats) + 1] = {};
    for (size_t i = 0; i < COUNT_OF(formats); i++) names[i] = formats[i].name;
    return suggestion_find_name(format, names, "format", index, error);
}

bool export_check_format(const char *format, Error *error) {
    return find_format(format, &(size_t){}, error);
}

bool export_graph(Graph *graph, ExportOptions options, Arena *arena, Export *export, Error *error) {
    size_t index;
    TRY(find_format(options.format, &index, error));
    TRY(!export_format_is_onnx(options.format) || plan_require_compute_graph(graph, error) ||
        fail_with_context(error, "an ONNX export"));
    Exporter exporter = {.graph = graph,
                         .file_name = options.file_name,
                         .weights = &graph->weights,
                         .parts = options.parts,
                         .ranks = options.ranks,
                         .compiled = options.compiled,
                         .arena = arena,
                         .hasher = hasher_new()};
    if (formats[index].write_text) {
        Rope *rope = create_rope(&exporter);
        formats[index].write_text(graph, rope);
        add_file(&exporter, "", rope);
    } else {
        TRY(formats[index].write_files(&exporter, error));
    }
    bool is_tar = string_equal(formats[index].extension, "tar");
    *export = (Export){.contents =
                           is_tar ? bundle_pack(arena, exporter.members) : exporter.members.items[0].contents,
                       .media_type = formats[index].media_type,
                       .extension = formats[index].extension,
                       .digest = hasher_finish(&exporter.hasher)};
    return true;
}
