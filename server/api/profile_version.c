// The handler of `profile`. The body is JSON, one .npz file, or a tar of them. Each input is run as it
// arrives, and then waits in a temporary file for the transaction, so memory use does not depend on their
// number.
#include "api/preconditions.h"
#include "api/routes.h"
#include "compare/profile_matching.h"
#include "compare/profiler.h"
#include "db/profiles/profiles.h"
#include "formats/archive/bundle.h"
#include "formats/archive/gzip.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

static constexpr size_t TAR_MAGIC_OFFSET = 257;
static constexpr size_t REPORTED_NODE_COUNT = 10;

typedef struct {
    HandlerContext *handler;
    GraphHead head;
    json_t *body;       // nullptr unless the request's body is JSON
    InputStream *files; // else that body
    bool is_tar;        // of `files`
    CompareSettings settings;
    Arena *arena, *scratch; // the second is cleared after each input
    TestModel model;
    Profiler *profiler;
    NewProfile profile;
    int64_t input_bytes; // in `profile.input_file`
} ProfileJob;

static bool add_inputs(ProfileJob *job, Bytes inputs, Error *error) {
    TRY(profiler_add_inputs(job->profiler, inputs, error) &&
        stream_copy_to_file(stream_from_bytes(job->scratch, inputs), job->profile.input_file,
                            &job->input_bytes, error));
    PUSH(job->arena, job->profile.input_sizes, inputs.size);
    arena_clear(job->scratch);
    return true;
}

static bool add_json_inputs(ProfileJob *job, const json_t *settings, Error *error) {
    return add_inputs(job, bytes_from_string(json_serialize_compact(job->scratch, settings)), error);
}

// A file that is not an archive is a JSON object of tensors, as for compare.
static bool add_file(void *context, const ArchiveMember *member, Error *error) {
    ProfileJob *job = context;
    Bytes contents;
    json_t *tensors;
    // macOS adds an AppleDouble file, prefixed "._", for each file of a tar.
    if (bytes_start_with(bytes_from_string(path_get_basename(member->name)), "._")) return true;
    TRY(stream_read_all(job->scratch, member->contents, MAX_STORED_INPUT_BYTES, "the file", &contents,
                        error));
    if (bytes_start_with(contents, "PK")) return add_inputs(job, contents, error);
    if (!json_parse(job->scratch, contents, &tensors, error) || !json_is_object(tensors))
        return fail(error, ERROR_INVALID, "the file is neither an .npz archive nor a JSON object of tensors");
    return add_json_inputs(job, json_own(job->scratch, json_pack("{sO}", "inputs", tensors)), error);
}

static bool add_body_inputs(ProfileJob *job, Error *error) {
    const json_t *inputs = json_get_field(job->body, "inputs");
    size_t count = json_count_items(inputs);
    for (size_t i = 0; i < count; i++) {
        handler_start_step(job->handler, i, count, "profile");
        const json_t *tensors = json_get_item(inputs, i);
        TRY(((json_is_object(tensors) ||
              fail(error, ERROR_INVALID, "expected an object of tensors by input name")) &&
             add_json_inputs(job, json_own(job->scratch, json_pack("{sO}", "inputs", tensors)), error)) ||
            fail_with_context(error, "item %zu of \"inputs\"", i));
    }
    if (inputs) return true;
    json_t *settings = json_own(job->arena, json_object());
    for (const char *const *key = STRINGS(COMPARE_INPUT_KEYS); *key; key++)
        if (json_get_field(job->body, *key))
            json_set_field(settings, *key, json_incref(json_get_field(job->body, *key)));
    return add_json_inputs(job, settings, error);
}

static bool open_input_file(ProfileJob *job, Error *error) {
    char *path = arena_printf(job->arena, "%s/.passbook-inputs-XXXXXX",
                              database_get_directory(job->handler->database));
    job->profile.input_file = arena_own_file(job->arena, mkostemp(path, O_CLOEXEC));
    if (job->profile.input_file < 0)
        return fail(error, ERROR_INTERNAL, "cannot create a temporary file for the inputs: %s",
                    strerror(errno));
    unlink(path);
    return true;
}

static ProfileNodeRow make_row(const Node *node, const Measurements *measurements, double flops) {
    double duration_us = measurements_find_duration_us(measurements, node->id);
    ProfileNodeRow row = {.node = node,
                          .duration_us = duration_us < 0 ? NAN : duration_us,
                          .flops = flops,
                          .output_bytes = NAN,
                          .min = NAN,
                          .max = NAN,
                          .non_finite_count = NAN};
    for (uint32_t port = 0; port < node->output_count; port++) {
        const TensorMeasurement *tensor = measurements_find_tensor(measurements, node->id, port);
        if (!tensor) continue;
        row.output_bytes = fmax(row.output_bytes, 0) + (double)tensor->max_bytes;
        row.non_finite_count = fmax(row.non_finite_count, 0) + (double)tensor->statistics.non_finite_count;
        if (!tensor->statistics.element_count) continue;
        row.min = fmin(row.min, tensor->statistics.min);
        row.max = fmax(row.max, tensor->statistics.max);
    }
    return row;
}

// The members of a partition have rows instead of its call, so that a sum counts each node once.
static bool make_rows(ProfileJob *job, const ProfilerResult *result, Error *error) {
    Measurements measurements;
    TRY(profile_match_graph(job->arena, result->statistics, &job->model, MEASURE_RANGES | MEASURE_DURATIONS,
                            &measurements, error));
    EACH (entry, job->model.stored->nodes) {
        const Node *node = *entry;
        if (!node || node_get_opcode(node) == OP_PartitionedCall) continue;
        bool is_input = node_get_opcode(node) == OP_Data && node->scope == job->model.stored->root;
        if (is_input || (node_is_operation(node) && test_model_find_layer(&job->model, node) == node))
            PUSH(job->arena, job->profile.rows, make_row(node, &measurements, result->flops[node->id]));
    }
    return true;
}

static bool measure_version(void *context, Error *error) {
    ProfileJob *job = context;
    HandlerContext *handler = job->handler;
    Lease *lease;
    ProfilerResult result;
    handler_enable_cancellation(handler);
    TRY(lease_acquire_version(handler->session, &job->head, job->profile.version, &lease, error));
    job->model = test_model_flatten(job->arena, lease->graph,
                                    arena_printf(job->arena, "version %" PRId64, job->profile.version));
    TRY(profiler_open(job->arena, job->settings, &job->model, &job->profiler, error) &&
        open_input_file(job, error));
    TRY(job->body     ? add_body_inputs(job, error)
        : job->is_tar ? bundle_visit_keyed_members(job->arena, job->files, add_file, job, error)
                      : add_file(job, &(ArchiveMember){"", job->files}, error));
    if (!job->profile.input_sizes.count)
        return fail(error, ERROR_INVALID,
                    "the request has no sample; give at least one, or no \"inputs\" for seeded ones");
    TRY(profiler_finish(job->profiler, &result, error));
    job->profile.statistics = result.statistics;
    job->profile.sample_count = result.sample_count;
    return make_rows(job, &result, error);
}

static int compare_durations(const void *left, const void *right) {
    const ProfileNodeRow *a = left, *b = right;
    int order = COMPARE(fmax(b->duration_us, -1), fmax(a->duration_us, -1));
    return order ? order : COMPARE(a->node->id, b->node->id);
}

static void write_known_count(Buffer *out, const char *key, double value) {
    if (fabs(value) < 0x1p63) json_write_integer_field(out, key, (int64_t)value);
}

static const char *serialize_report(ProfileJob *job) {
    ProfileNodeRows rows = job->profile.rows;
    Buffer *out = buffer_new(job->handler->arena);
    double duration_us = 0, flops = 0;
    EACH (row, rows) {
        duration_us += fmax(row->duration_us, 0);
        flops += fmax(row->flops, 0);
    }
    json_write_open(out, '{');
    json_write_integer_field(out, "samples", job->profile.sample_count);
    json_write_integer_field(out, "nodes", (int64_t)rows.count);
    write_known_count(out, "duration_us", duration_us);
    write_known_count(out, "flops", flops);
    if (rows.count) qsort(rows.items, rows.count, sizeof *rows.items, compare_durations);
    rows.count = MIN(rows.count, REPORTED_NODE_COUNT);
    json_write_open_field(out, "slowest", '[');
    EACH (row, rows) {
        if (isnan(row->duration_us)) break;
        json_write_open(out, '{');
        json_write_integer_field(out, "node", row->node->id);
        json_write_string_field(out, "name", node_get_label(row->node));
        json_write_string_field(out, "op", row->node->op->name);
        write_known_count(out, "duration_us", row->duration_us);
        write_known_count(out, "flops", row->flops);
        write_known_count(out, "output_bytes", row->output_bytes);
        json_write_close(out, '}');
    }
    json_write_close(out, ']');
    json_write_close(out, '}');
    return buffer_get_string(out);
}

static bool read_json_body(ProfileJob *job, const char **message) {
    HandlerContext *handler = job->handler;
    Request request = *handler->request;
    request.body = job->files;
    TRY(request_body_parse(&request, handler->arena, &job->body, handler->error) &&
        json_check_keys(job->body, STRINGS("version", "message", COMPARE_INPUT_KEYS, COMPARE_LIMIT_KEYS),
                        handler->error));
    TRY(json_read_integer_field(job->body, "version", &job->profile.version, handler->error) &&
        json_read_string_field(job->body, "message", message, handler->error));
    json_t *settings = json_own(handler->arena, json_copy(job->body));
    json_object_del(settings, "inputs");
    for (const char *const *key = STRINGS("sizes", "seed", "samples"); *key; key++)
        if (json_get_field(job->body, "inputs") && json_get_field(job->body, *key))
            return fail(handler->error, ERROR_INVALID,
                        "\"%s\" is for seeded inputs, and cannot be combined with \"inputs\"", *key);
    return compare_parse_settings(settings, &job->settings, handler->error);
}

static bool read_request(ProfileJob *job, const char **message) {
    HandlerContext *handler = job->handler;
    Bytes start;
    TRY(handler_find_graph(handler, handler->name, &job->head) &&
        preconditions_check_graph(handler, &job->head));
    job->profile.version = job->head.version;
    *message = handler_get_query_string(handler, "message", nullptr);
    TRY(handler_read_query_integer(handler, "version", &job->profile.version));
    job->files =
        stream_peek(handler->arena, handler->request->body, TAR_MAGIC_OFFSET + sizeof "ustar", &start);
    bool is_npz = bytes_start_with(start, "PK\3\4") || bytes_start_with(start, "PK\5\6");
    job->is_tar =
        !is_npz && (gzip_has_magic(start) ||
                    (start.size == TAR_MAGIC_OFFSET + sizeof "ustar" && memchr(start.data, 0, start.size) &&
                     !memcmp(start.data + TAR_MAGIC_OFFSET, "ustar", strlen("ustar"))));
    TRY(is_npz || job->is_tar ? compare_parse_settings(nullptr, &job->settings, handler->error)
                              : read_json_body(job, message));
    return api_check_version(&job->head, job->profile.version, handler->error);
}

bool api_handle_profile(HandlerContext *handler) {
    ProfileJob job = {.handler = handler, .scratch = arena_new_child(handler->arena)};
    const char *message;
    Run run;
    int64_t run_id;
    TRY(read_request(&job, &message));
    json_t *record =
        json_own(handler->arena, json_pack("{s{sI}}", "profile", "version", (json_int_t)job.profile.version));
    if (message && bytes_are_valid_utf8(bytes_from_string(message)))
        json_set_field(record, "message", json_string(message));
    TRY(handler_start_run(handler, handler->name, record, message, &run));
    job.arena = arena_new_child(handler->arena);
    if (!error_try(measure_version, &job, handler->error)) return handler_fail_run(handler, &run, &job.head);
    cancellation_set_flag(nullptr);
    run.report = serialize_report(&job);
    TRY(profile_store(handler->session, &run, &job.head, &job.profile, &run_id, handler->error));
    arena_clear(job.arena);
    handler_write_run_fields(handler, &(GraphHead){.name = job.head.name, .version = job.profile.version},
                             run_id);
    json_write_members(handler->out, bytes_from_string(run.report));
    return true;
}
